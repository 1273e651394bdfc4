import json
import shutil
import subprocess
import sys

import pytest
from made_traces import RECORDED, kernel, training_rank, write

REPORT_FIELDS = {"schema", "device", "notes", "totals", "ops", "findings"}


@pytest.fixture
def ranks(tmp_path):
    for rank in range(12):
        events = training_rank(1000 if rank == 10 else 600)
        write(tmp_path / "my job" / f"rank{rank}.json", events, rank=rank, world_size=12)
    return tmp_path / "my job"


def test_one_trace_gives_the_report_and_saves_it(cli, tmp_path):
    done = cli("trace", RECORDED / "bert_infer.json.gz", "--json", "--out", tmp_path / "report.json")
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    assert report.keys() >= REPORT_FIELDS and "ranks" not in report
    assert (report["totals"]["kernel_count"], round(report["totals"]["kernel_us"], 3)) == (154, 14640.723)
    assert json.loads((tmp_path / "report.json").read_text()) == report


def test_reading_a_trace_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "ceiling_scout", "trace", RECORDED / "gpt2_train.json.gz"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "msgspec" in imported and not imported & {"torch", "numpy", "distributed"}


def test_an_unknown_gpu_is_said_to_be_and_can_be_named(cli, tmp_path):
    path = write(tmp_path / "a.json", training_rank(600), device="Future 9000")
    assert cli("trace", path).stdout.rstrip().endswith("--gpu NAME")
    assert json.loads(cli("trace", path, "--gpu", "h100", "--json").stdout)["totals"]["floor_us"] > 0


def test_a_folder_adds_the_ranks_to_the_same_fields(cli, ranks):
    (ranks / "notes.txt").write_text("not looked at")
    (ranks / "config.json").write_text("{}")
    done = cli("trace", ranks, "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0 and "config.json" in done.stderr
    assert report.keys() >= REPORT_FIELDS | {"cluster", "ranks", "collectives", "failed"}
    assert (report["totals"]["kernel_count"], report["totals"]["step_us"], len(report["failed"])) == (72, 1100, 1)
    assert [row["rank"] for row in report["ranks"]] == list(range(12))
    assert "straggler" in [finding["code"] for finding in report["findings"]]


def test_a_folder_with_one_trace_shows_what_that_trace_does(cli, tmp_path):
    shutil.copy(RECORDED / "bert_infer.json.gz", tmp_path)
    assert cli("trace", tmp_path).stdout == cli("trace", tmp_path / "bert_infer.json.gz").stdout


def test_ranks_with_no_finding_show_their_ops(cli, tmp_path):
    for name in "ab":
        shutil.copy(RECORDED / "clean_gemms.json.gz", tmp_path / f"{name}.json.gz")
    assert "at-ceiling" in cli("trace", tmp_path).stdout


def test_many_ranks_fit_a_screen_that_ends_with_the_stragglers_trace(cli, ranks):
    lines = cli("trace", ranks, env={"COLUMNS": "100"}).stdout.splitlines()
    assert lines[0].startswith("On 12 ranks the step takes 1.1 ms")
    assert any("wait for rank 10" in line for line in lines) and len(lines) <= 40
    assert lines[-1] == f"Next: ceiling-scout trace '{ranks / 'rank10.json'}'"


def test_text_from_a_trace_stays_text(cli, tmp_path):
    for name in ("a", "b"):
        write(tmp_path / f"{name}\x1b[2J.json", [kernel("\x1b[31mk", 0, 9)], device="[bold]\x1b[31mGPU")
    shown = cli("trace", tmp_path).stdout
    assert "[bold]" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["missing.json"], "Cannot read missing.json"),
        (["empty"], "no .json or .json.gz file"),
        (["nsight"], "Nsight Systems report"),
        (["a.json.gz", "--gpu", "H10"], "Did you mean H100?"),
        (["a.json.gz", "--out", "a.json.gz"], "overwrite"),
        ([".", "--out", "a.json.gz"], "overwrite"),
        (["a.json.gz", "--scheduler", ""], "no Dask scheduler's address"),
        (["a.json.gz", "--scheduler", "nope://127.0.0.1:x"], "no Dask scheduler's address"),
    ],
)
def test_bad_input_gets_one_message_and_loses_nothing(cli, tmp_path, args, said):
    for name in ("empty", "nsight"):
        (tmp_path / name).mkdir()
    (tmp_path / "nsight/a.nsys-rep").write_bytes(b"\0")
    shutil.copyfile(RECORDED / "clean_gemms.json.gz", tmp_path / "a.json.gz")
    done = cli("trace", *args, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr and "Traceback" not in done.stderr
    assert (tmp_path / "a.json.gz").read_bytes() == (RECORDED / "clean_gemms.json.gz").read_bytes()
