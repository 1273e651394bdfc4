"""The per-file work in real processes, on a real Dask cluster on loopback, and on real gloo ranks."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from made_traces import training_rank, write

from ceiling_scout.analysis.distributed import workers
from ceiling_scout.analysis.distributed.folders import report_traces
from ceiling_scout.analysis.settings import Settings
from ceiling_scout.utils.errors import ScoutError

GLOO_RANK = """
import os, sys, time, torch, torch.distributed as dist
folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", init_method=f"file://{folder}/.store", rank=rank, world_size=2)
x = torch.ones(256, 256)
with torch.profiler.profile(record_shapes=True) as profile:
    dist.barrier()
    for step in range(3):
        with torch.profiler.record_function(f"ProfilerStep#{step}"):
            time.sleep(0.3 * rank)
            dist.all_reduce(x @ x)
profile.export_chrome_trace(f"{folder}/rank{rank}.json")
dist.destroy_process_group()
os._exit(0)  # gloo's threads now and then abort an interpreter that is shutting down
"""


@pytest.fixture
def ranks(tmp_path):
    for rank, compute_us in enumerate((600, 600, 1000)):
        write(tmp_path / f"rank{rank}.json", training_rank(compute_us), rank=rank, world_size=3)
    (tmp_path / "rank3.json").write_text("not a trace")
    return tmp_path


@pytest.fixture
def cluster(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path_factory.mktemp("dask")}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as started:
        yield started


def holds_open(pid, path):
    try:
        return any(link.resolve() == path.resolve() for link in Path(f"/proc/{pid}/fd").iterdir())
    except OSError:
        return False


def with_reader_killed(path, candidates, work):
    """Make the file a pipe, so that the process which opens it stalls there. Put the file back, and kill that one."""
    if not Path("/proc/self/fd").is_dir():
        pytest.skip("needs /proc to see which process has the file open")
    saved = path.rename(path.with_name(".saved"))
    os.mkfifo(path)
    with ThreadPoolExecutor() as thread:
        result = thread.submit(work)
        with path.open("wb"):  # returns once a reader has come
            while not (readers := [pid for pid in candidates() if holds_open(pid, path)]):
                time.sleep(0.01)
            saved.replace(path)
            os.kill(readers[0], signal.SIGKILL)
        return result.result()


def test_one_bad_file_does_not_lose_the_others(ranks):
    report = report_traces([ranks, ranks / "missing.json", ranks / "rank0.json"], None, Settings())
    assert [(row.rank, row.straggler) for row in report.ranks] == [(0, False), (1, False), (2, True)]
    assert [Path(failure.source).name for failure in report.failed] == ["rank3.json", "missing.json"]
    assert "rank3.json" in report.notes[0]


def test_a_killed_local_process_loses_nothing(ranks, monkeypatch):
    # Forked from a side thread of a process that earlier tests have filled with threads, a child can deadlock.
    spawning = partial(workers.ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))
    monkeypatch.setattr(workers, "ProcessPoolExecutor", spawning)

    def work():
        return report_traces([ranks], None, Settings())

    expected = work()
    assert (
        with_reader_killed(ranks / "rank1.json", lambda: [p.pid for p in multiprocessing.active_children()], work)
        == expected
    )


def test_dask_gives_the_local_result_even_when_a_worker_is_killed(ranks, cluster):
    def on_dask():
        return report_traces([ranks], None, Settings(), cluster.scheduler_address)

    expected = report_traces([ranks], None, Settings())
    assert on_dask() == expected
    pids = [nanny.pid for nanny in cluster.workers.values()]
    assert with_reader_killed(ranks / "rank1.json", lambda: pids, on_dask) == expected


def test_a_cluster_with_no_workers_is_given_up_on(ranks, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "WAIT_FOR_WORKERS_S", 0.2)
    with (
        distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as empty,
        pytest.raises(ScoutError, match="no worker"),
    ):
        report_traces([ranks], None, Settings(), empty.scheduler_address)


def test_a_scheduler_that_does_not_answer_is_named(ranks, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "CONNECT_S", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # held, but not listening
        with pytest.raises(ScoutError, match="Cannot reach a Dask scheduler"):
            report_traces([ranks], None, Settings(), f"tcp://127.0.0.1:{ours.getsockname()[1]}")


def test_two_real_gloo_ranks(tmp_path):
    pytest.importorskip("torch")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    started = [subprocess.Popen([sys.executable, "-c", GLOO_RANK, tmp_path, rank], env=environment) for rank in "01"]
    assert [process.wait(timeout=300) for process in started] == [0, 0]
    report = report_traces([tmp_path], None, Settings())
    assert [(row.rank, row.straggler) for row in report.ranks] == [(0, False), (1, True)]
    assert report.ranks[0].step_exposed_us > report.ranks[1].step_exposed_us and report.ranks[0].compute_us > 0
    (reduced,) = (row for row in report.collectives if row.kind == "all_reduce")
    assert (reduced.bytes, reduced.group_size, reduced.calls) == (256 * 256 * 4, 2, 3)
