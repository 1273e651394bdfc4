import ast
import importlib
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from ceiling_scout.hardware.timer import Timing
from ceiling_scout.kernels import ops
from ceiling_scout.kernels.runtime import autotune
from ceiling_scout.kernels.runtime.autotune import SHIPPED_NAME, Autotuner, CheckedAutotuner

SAMPLE = Path(__file__).parents[1] / "samples" / "launches_v1.json"
CPU = torch.device("cpu")


class Config(NamedTuple):
    num_passes: int  # "passes" in the sample


def tuner(op_file=None):
    return Autotuner("example", lambda width: [Config(40), Config(0), Config(1), Config(20)], op_file)


def parsed(word):
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(word)
    return word


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CEILING_SCOUT_CACHE", str(tmp_path))


@pytest.mark.parametrize(
    "path", sorted(Path(ops.__file__).parent.glob(f"*/{SHIPPED_NAME}")), ids=lambda p: p.parent.name
)
def test_every_shipped_config_is_a_candidate(path):
    hosts = (file.stem for file in path.parent.glob("*.py") if file.stem in ("op", "launch"))
    modules = [importlib.import_module(f"{ops.__name__}.{path.parent.name}.{name}") for name in hosts]
    tuners = {each.name: each for module in modules for each in vars(module).values() if isinstance(each, Autotuner)}
    for name, entries in json.loads(path.read_text()).items():
        assert entries
        for label, entry in entries.items():
            chosen = tuners[name].run(CPU, tuple(map(parsed, label.split())), lambda config: config)
            assert list(chosen._asdict().items()) == list(entry.items()), (name, label)


@pytest.mark.parametrize(("width", "passes"), [(1024, 20), (2048, 40), (4096, 40)], ids=["listed", "stale", "absent"])
def test_shipped_configs_are_used_with_no_search(tmp_path, width, passes):
    (tmp_path / SHIPPED_NAME).write_text(json.dumps({"example": json.loads(SAMPLE.read_text())["launches"]}))
    tried = []
    tuner(tmp_path / "op.py").run(CPU, (width,), tried.append)
    assert tried == [Config(passes)]


def test_retuning_rewrites_one_shipped_entry(tmp_path, monkeypatch):
    others = {"other": {"8": {"block": 1}}, "example": {"512": {"num_passes": 20}}}
    (tmp_path / SHIPPED_NAME).write_text(json.dumps(others))
    monkeypatch.setattr(Autotuner, "retune_shipped", True)
    monkeypatch.setattr(Autotuner, "_search", lambda *_: (Config(1), True))
    tuner(tmp_path / "op.py").run(CPU, (1024,), str)
    others["example"]["1024"] = {"num_passes": 1}
    assert json.loads((tmp_path / SHIPPED_NAME).read_text()) == others


def test_a_version_1_cache_is_used_though_its_fields_have_other_names(tmp_path, monkeypatch):
    monkeypatch.setattr(autotune, "software_stack", lambda device: {"device": "A100"})
    monkeypatch.setattr(autotune, "is_hopper", lambda device: False)
    folder = tmp_path / "launches" / "8843e3ba3a5bc81e"
    folder.mkdir(parents=True)
    shutil.copy(SAMPLE, folder / "example.json")
    tried = []
    tuner(tmp_path / "op.py").run(torch.device("cuda"), (1024,), tried.append)
    assert tried == [Config(20)]


@pytest.mark.gpu
def test_another_gpu_tunes_once_and_passes_over_what_does_not_fit(monkeypatch):
    monkeypatch.setattr(autotune, "is_hopper", lambda device: False)
    x, tried = torch.randn(2**24, device="cuda"), []

    def launch(config):
        tried.append(config)
        if not config.num_passes:
            raise RuntimeError("out of shared memory")
        for _ in range(config.num_passes):
            x.neg()
        return config

    assert tuner(__file__).run(x.device, (1024,), launch) == Config(1)
    tried.clear()
    tuner(__file__).run(x.device, (1024,), launch)
    assert tried == [Config(1)]


def test_of_many_candidates_the_fastest_that_is_right_wins(monkeypatch):
    rounds_run = []

    def timer(calls, rounds):
        rounds_run.append((len(calls), rounds))
        return {name: Timing((1 / (1 + int(name[:-1].partition("=")[2])),)) for name in calls}

    monkeypatch.setattr(autotune, "time_kernels", timer)
    many = CheckedAutotuner("example", lambda: [Config(passes) for passes in range(30)], lambda: 1)
    result = many.run(CPU, (), lambda config: torch.tensor([1000.0 * (1 + (config.num_passes > 24)), *config]))
    assert result.tolist() == [1000, 20] and rounds_run == [(21, 2), (4, 7)]


@pytest.mark.parametrize(("name", "is_shipped"), [("NVIDIA H200", True), ("NVIDIA H20", False)])
def test_a_much_slower_hopper_card_tunes_for_itself(monkeypatch, name, is_shipped):
    monkeypatch.setattr(autotune, "is_hopper", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert autotune._runs_like_an_h100(CPU) == is_shipped
