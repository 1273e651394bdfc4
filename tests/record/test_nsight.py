import csv
import io
import json
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from ceiling_scout.analysis.distributed import report_trace
from ceiling_scout.hardware.gpus import named_gpu
from ceiling_scout.schema.stored import to_json
from ceiling_scout.utils.errors import ScoutError

SECRET = "HF_TOKEN=hf_not_a_real_one"
HOSTILE = "'); DROP TABLE StringIds; --"
MM = "aten::mm, seq = 7, op_id = 9, sizes = [[4096, 1024], [1024, 2048]], input_op_ids = [(1,0), (2,0)]"
SCHEMA = """
CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value);
CREATE TABLE META_DATA_CAPTURE (name, value);
CREATE TABLE TARGET_INFO_GPU (id, name, smCount);
CREATE TABLE NVTX_EVENTS (start, end, text, textId, globalTid);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL
    (start, end, deviceId, streamId, correlationId, globalPid, demangledName, gridX, gridY, gridZ);
"""


def export(path, processes=(5,), nvtx=MM):
    """Each GPU runs two marked steps of a GEMM and another kernel."""
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(SCHEMA)

        def insert(table, *row):
            database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)

        for row in enumerate([SECRET, "cudaLaunchKernel_v7000", "nvjet_tst_128x256", HOSTILE, nvtx]):
            insert("StringIds", *row)
        insert("META_DATA_CAPTURE", "PROCESS_0:ENVIRONMENT_VARIABLE", SECRET)
        for gpu, process in enumerate(processes):
            insert("TARGET_INFO_GPU", gpu, "NVIDIA H100 80GB HBM3", 132)
            thread = (process << 24) + 1 + gpu
            for step, start in enumerate((1000, 101_000)):
                if processes.index(process) == gpu:
                    insert("NVTX_EVENTS", start, start + 100_000, f"step {step}", None, thread)
                insert("NVTX_EVENTS", start + 10, start + 5000, None, 4, thread)
                for name, at in ((2, start + 1000), (3, start + 50_000)):
                    insert("CUPTI_ACTIVITY_KIND_RUNTIME", at, at + 1000, thread, at + gpu, 1)
                    insert(
                        "CUPTI_ACTIVITY_KIND_KERNEL", at, at + 30_000, gpu, 7, at + gpu, process << 24, name, 132, 1, 1
                    )
    return path


@pytest.mark.parametrize(("nvtx", "flops"), [(MM, 2 * 2 * 4096 * 1024 * 2048), ("aten::mm, op_id = 9", None)])
def test_nvtx_gives_ops_and_perhaps_shapes(tmp_path, nvtx, flops):
    report = report_trace(export(tmp_path / "a.sqlite", nvtx=nvtx))
    rows = {row.name: row for row in report.ops}
    assert (rows["aten::mm"].flops, rows["aten::mm"].family, rows[HOSTILE].gpu_us) == (flops, "gemm", 60)
    assert (report.totals.steps, report.totals.step_us, rows["aten::mm"].roof) == (2, 100, flops and "bf16")


@pytest.mark.parametrize("processes", [(5, 6), (5, 5)])
def test_each_gpu_is_a_rank(tmp_path, processes):
    report = report_trace(export(tmp_path / "a.sqlite", processes))
    assert [row.totals.kernel_us for row in report.ranks] == [120, 120]
    assert not any("lost" in note for note in report.notes)


def test_the_file_is_only_read_and_its_environment_stays_in_it(cli, tmp_path):
    path = export(tmp_path / "a?mode=rw#.sqlite")
    before = path.read_bytes()
    done = cli("trace", path, "--json", "--html", tmp_path / "r.html")
    assert json.loads(done.stdout)["totals"]["kernel_count"] == 4
    assert "hf_not" not in done.stdout + done.stderr + (tmp_path / "r.html").read_text()
    assert path.read_bytes() == before and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("DROP TABLE CUPTI_ACTIVITY_KIND_KERNEL", "no CUDA work"),
        ("ALTER TABLE StringIds RENAME TO other; CREATE VIEW StringIds AS SELECT * FROM other", "no CUDA work"),
        ("ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL DROP COLUMN gridX", "not as Nsight Systems writes it"),
        (f"UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET globalPid = '{SECRET}'", "not as Nsight Systems writes it"),
    ],
)
def test_another_database_gets_one_message(tmp_path, change, message):
    with closing(sqlite3.connect(export(tmp_path / "a.sqlite"))) as database:
        database.executescript(change)
    with pytest.raises(ScoutError, match=message) as raised:
        report_trace(tmp_path / "a.sqlite")
    assert SECRET not in str(raised.value)


def test_a_report_is_exported_by_nsys(tmp_path, monkeypatch):
    (tmp_path / "a.nsys-rep").write_bytes(export(tmp_path / "made.sqlite").read_bytes()[::-1])
    reverses = "import sys; open(sys.argv[5], 'wb').write(open(sys.argv[6], 'rb').read()[::-1])"
    (tmp_path / "nsys").write_text(f"#!{sys.executable}\n{reverses}")
    (tmp_path / "nsys").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert report_trace(tmp_path / "a.nsys-rep").totals.kernel_count == 4


def ncu_table(path, raw=False, time=("us", "30.5"), delimiter=","):
    ranges = f'77  "<default domain>:{MM}:none:none:none:none:none:none" '
    shared = {"ID": "0", "Host Name": SECRET, "thread Domain:Push/Pop_Range:Msg": ranges, "Kernel Name": "nvjet_tst"}
    metrics = [
        ("gpu__time_duration.sum", *time),
        ("dram__bytes.sum", "byte", "31,000,000"),
        ("DRAM Throughput", "%", "30"),
    ]
    names, units, values = zip(*metrics, strict=True)
    rows = [[*shared, "Metric Name", "Metric Unit", "Metric Value"], *([*shared.values(), *each] for each in metrics)]
    if raw:
        rows = [[*shared, *names], [""] * len(shared) + [*units], [*shared.values(), *values]]
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL, delimiter=delimiter).writerows(rows)
    path.write_text(f"==PROF== Connected to process 1 ({SECRET})\nloss, 0.5\n{text.getvalue()}")
    return path


@pytest.mark.parametrize(
    "options", [{}, {"raw": True}, {"time": ("nsecond", "30,500")}, {"time": ("us", "30,5"), "delimiter": ";"}]
)
def test_measured_bytes_stand_beside_the_floor(tmp_path, options):
    report = report_trace(ncu_table(tmp_path / "ncu.log", **options), named_gpu("H100"))
    (row,) = report.ops
    assert (row.gpu_us, row.bytes, row.roof) == (pytest.approx(30.5), 2 * (4096 * 3072 + 1024 * 2048), "bf16")
    assert (row.measured.dram_bytes, row.measured.dram_share) == (31_000_000, pytest.approx(0.3))
    assert "hf_not" not in to_json(report)


@pytest.mark.parametrize("options", [{"time": ("ns", "30.500")}, {"time": ("us", "30,500"), "delimiter": ";"}])
def test_a_number_that_could_be_two_is_refused(tmp_path, options):
    with pytest.raises(ScoutError, match=r"line 4: gpu__time_duration\.sum is '30.500'"):
        report_trace(ncu_table(tmp_path / "ncu.csv", **options))


def test_a_table_recorded_on_an_h100():
    report = report_trace(Path(__file__).parents[1] / "traces" / "linear_gelu_norm.ncu.csv", named_gpu("H100"))
    gemm = report.ops[0]
    assert (gemm.flops, gemm.bytes) == (2 * 8192 * 4096 * 4096, 2 * (2 * 8192 + 4096) * 4096)
    assert (gemm.gpu_us, gemm.measured.dram_bytes) == (pytest.approx(345, abs=1), pytest.approx(324e6, abs=1e6))


def test_other_peoples_files_add_up(shared):
    folder = shared / "traces/nsight"
    for row in csv.DictReader((folder / "index.tsv").read_text().splitlines(), delimiter="\t"):
        totals = report_trace(folder / row["file"]).totals
        assert totals.kernel_count == int(row["kernel_events"])
        assert totals.kernel_us == pytest.approx(float(row["kernel_time_us"]), abs=0.06)


def test_run_sends_a_recording_to_trace(cli, tmp_path):
    done = cli("run", export(tmp_path / "a.sqlite"))
    assert done.returncode == 2 and "ceiling-scout trace" in " ".join(done.stderr.split())


def test_run_sends_a_saved_plan_to_view(cli):
    done = cli("run", Path(__file__).parents[1] / "samples" / "plan_v1.json")
    assert done.returncode == 2 and "ceiling-scout view" in " ".join(done.stderr.split())
