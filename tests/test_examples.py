import importlib.util
import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from model_configs import SMALL_LLAMA

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(tmp_path):
    """Its output on one line. A GPU is hidden, since the examples would then be of full size."""

    def run(name, *args):
        path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        result = subprocess.run([EXAMPLES / name, *args], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return " ".join(result.stdout.split())

    return run


def test_reading_a_trace_needs_no_torch(example, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert "Pad 50257" in example("read_a_trace.sh")
    assert "Pad 50257" in (tmp_path / "report.html").read_text()


def test_a_trainer_script_is_reported_on_and_then_learns_with_its_plan(example, tmp_path):
    output = example("speed_up_a_script.sh", "1")
    assert "from one optimizer step to the next" in output
    assert json.loads((tmp_path / "plan.json").read_text())["model"]["name"] == "LlamaForCausalLM"
    first, *_, last = map(float, re.findall(r"'loss': '?([\d.]+)", output))
    assert last < first


def test_only_the_sparse_product_and_the_norm_are_worth_a_kernel(example):
    dense, sparse, norm, _ = example("should_i_write_a_kernel.sh").split("Next: ")
    assert "at-ceiling" in dense and "custom-kernel" not in dense
    assert "custom-kernel" in sparse and "bsr_matmul" in sparse
    assert "custom-kernel" in norm and "kernels.norm" in norm


def test_a_model_is_split_over_each_kind_of_card(example, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_LLAMA | {"num_attention_heads": 8}))
    output = example("will_it_fit.sh", "config.json")
    assert re.findall(r"split over (\d) GPUs.*? of each (\w+)", output) == [("8", "H100"), ("4", "B200")]


def test_the_first_ci_run_keeps_its_baseline(example, tmp_path):
    assert "PASS" in example("fail_on_slowdown.sh")
    assert json.loads((tmp_path / "baseline.json").read_text())["totals"]["step_us"] > 0


LIBRARY_SCRIPTS = """
import json, runpy, sys
from ceiling_scout.optimizer.install import RemediedForward, install
from ceiling_scout.record.script.find_model import StepFinder

def deliver(found):
    plans.append(forward := RemediedForward(found.model, ["unpad"], strict=True))
    found.step(found.calls[0])
    install(found.model, forward)

examples, plans = sys.argv[1], []
sys.argv = ["", "bert", "gpt2"]
runpy.run_path(f"{examples}/make_stand_ins.py")
rows = [json.loads(line) for line in open("texts.jsonl")][:128]
with open("short.jsonl", "w") as file:
    file.writelines(json.dumps(row | {"text": row["text"][: 10 + at % 70]}) + "\\n" for at, row in enumerate(rows))
for script, model, steps in [("encode", "bert", 1), ("lightning_lm", "gpt2", 4)]:
    StepFinder(2, deliver, sys.exit)
    sys.argv = [script, model, "short.jsonl", f"--steps={steps}"]
    runpy.run_path(f"{examples}/{script}.py")
print([(len(each.tracer.graphs), bool(each.remedies[0].summary())) for each in plans])
"""


def test_sentence_transformers_and_lightning_lose_their_padding_with_one_trace(tmp_path):
    if not all(map(importlib.util.find_spec, ("sentence_transformers", "lightning"))):
        pytest.skip("needs sentence-transformers and lightning")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", LIBRARY_SCRIPTS, EXAMPLES]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["[(1, True), (1, True)]"], done.stderr
