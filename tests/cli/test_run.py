import json
import signal
import subprocess
import sys
import textwrap

import pytest

PREAMBLE = """
import os, sys
assert "torch" not in sys.modules  # so the script's own environment settings still take effect
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.Linear(96, 8)).to(device)
x = torch.randn(32, 64, device=device)
"""
TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with torch.no_grad():
    for _ in range(12):  # validation comes first, and must not be taken for the step
        model(x[:5])
for step in range(12):
    for _ in range(2):
        model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "job.py").write_text(PREAMBLE + textwrap.dedent(body))
        return tmp_path / "job.py"

    return write


def calls_of(report, shape):
    return sum(op["calls"] for op in report["ops"] if op["family"] == "gemm" and shape in op["shapes"])


def test_arguments_output_and_exit_code_pass_through(cli, script):
    path = script("""
        for _ in range(12):
            model(x)
        print(__name__, sys.argv[1:], sys.path[0] == os.path.dirname(__file__))
        sys.exit(7)
    """)
    done = cli("run", path, "--steps", "9", "--json", "-h")
    assert done.returncode == 7
    assert done.stdout.startswith("The step takes")  # reported before the script's end
    assert done.stdout.endswith("__main__ ['--steps', '9', '--json', '-h'] True\n")


SERVING = """
import threading
def serve(rows):
    thread = threading.Thread(target=torch.no_grad()(model), args=(x[:rows],))
    thread.start()
    thread.join()
"""


@pytest.mark.parametrize(
    ("body", "rows", "calls"),
    [
        ("model(x)\nlist(map(serve, [7] * 6))", 7, 1),  # the main thread only warms the server up
        ("for _ in range(6):\n    serve(7)", 7, 1),  # it only hands out the work
        ("for _ in range(12):\n    serve(7)\n    model(x)", 32, 4),  # the thread only helps
    ],
)
def test_a_model_on_worker_threads_is_the_step_if_the_main_thread_has_none(cli, script, body, rows, calls):
    report = json.loads(cli("run", "--json", script(SERVING + body)).stdout)
    assert (calls_of(report, [rows, 64]), report["totals"]["step_clock"]) == (calls, "timed")


def test_a_training_step_runs_from_optimizer_step_to_optimizer_step(cli, script, tmp_path):
    done = cli("run", "--json", "--steps", 3, "-o", tmp_path / "r.json", script(TRAINING + "print('done')"))
    report = json.loads(done.stdout)
    assert done.returncode == 0 and "done" in done.stderr
    assert report == json.loads((tmp_path / "r.json").read_text())
    assert (report["totals"]["steps"], report["totals"]["step_clock"], calls_of(report, [5, 64])) == (3, "timed", 0)
    sites = [site for op in report["ops"] if op["name"] == "aten::gelu_backward" for site in op["sites"]]
    assert [(site["module"], site["source"][-9:], site["calls"]) for site in sites] == [
        ("Sequential.1", "job.py:15", 6)
    ]


def test_a_plain_loop_is_a_step_and_set_up_loops_are_not(cli, script):
    path = script("""
        pieces = []
        for _ in range(20):
            pieces.append(torch.ones(3, device=device))
        a = torch.randn(600, 600, device=device)
        for _ in range(11):
            for _ in range(3):
                a @ a
    """)
    report = json.loads(cli("run", "--json", path).stdout)
    assert calls_of(report, [600, 600]) == 12


def test_a_compiled_function_is_a_step_and_is_compiled_once(cli, script):
    path = script("""
        graphs = []
        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward, fullgraph=True)
        def step():
            return model(x)
        for _ in range(14):
            step()
        sys.exit(len(graphs) - 1)
    """)
    done = cli("run", "--json", path)
    assert done.returncode == 0 and calls_of(json.loads(done.stdout), [32, 64]) == 4


def test_a_script_that_dies_is_still_reported_on(cli, script):
    done = cli("run", "--json", script("for i in range(9):\n    model(x)\n    assert i < 3, 'the loss is NaN'"))
    report = json.loads(done.stdout)
    assert done.returncode == 1 and "the loss is NaN" in done.stderr and "ceiling_scout" not in done.stderr
    assert calls_of(report, [32, 64]) == 2 and any("ended early" in note for note in report["notes"])


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_script_is_still_reported_on(cli, script, stop):
    path = script(f"for i in range(99):\n    model(x)\n    if i == 4: os.kill(os.getpid(), {int(stop)})")
    done = cli("run", path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    assert done.returncode == 128 + stop and "The step takes" in done.stdout


def test_exit_after_stops_an_endless_script(cli, script):
    done = cli("run", "--exit-after", script("while True:\n    model(x)"))
    assert done.returncode == 0 and "The step takes" in done.stdout


def test_no_step_and_no_script(cli, tmp_path):
    (tmp_path / "plain.py").write_text("print('hello')")
    done = cli("run", tmp_path / "plain.py")
    assert (done.returncode, done.stdout) == (0, "hello\n") and "saw no PyTorch step" in done.stderr
    done = cli("run", sys.executable, "plain.py")
    assert done.returncode == 2 and "Leave out `python`" in done.stderr


def test_two_ranks_under_torchrun_give_one_report(script):
    path = script("""
        import time
        torch.distributed.init_process_group("gloo")
        model, x = torch.nn.parallel.DistributedDataParallel(model.cpu()), x.cpu()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(12):
            time.sleep(0.1 * torch.distributed.get_rank())
            model(x).sum().backward()
            optimizer.step()
        torch.distributed.destroy_process_group()
        time.sleep(0.5)  # gloo aborts if Python exits while its thread is still freeing tensors
    """)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*launcher, *rendezvous, "-m", "ceiling_scout", "run", "--json", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1]
    assert "straggler" in [finding["code"] for finding in report["findings"]]
    assert "all_reduce" in [collective["kind"] for collective in report["collectives"]]


def test_what_follows_the_last_optimizer_step_is_no_step(cli, script):
    report = json.loads(cli("run", "--json", script(TRAINING.replace("step in range(12)", "step in range(3)"))).stdout)
    assert report["totals"]["steps"] == 1


def test_a_script_with_its_own_profiler_runs_to_its_end(cli, script):
    done = cli(
        "run", script("for _ in range(4):\n    model(x)\nwith torch.profiler.profile():\n    model(x)\nprint('end')")
    )
    assert (done.returncode, done.stdout) == (2, "end\n") and "profiler of its own" in done.stderr


def test_an_evaluation_among_the_recorded_steps_is_left_out(cli, script):
    path = script("""
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1, 14):
            model(x).sum().backward()
            optimizer.step()
            for _ in range(3 * (step in (2, 5))):
                model(x[:5])
    """)
    report = json.loads(cli("run", "--json", path).stdout)
    assert (report["totals"]["steps"], report["totals"]["step_clock"], calls_of(report, [5, 64])) == (2, "timed", 0)
    assert any(note.startswith("Only 2 of 4 steps") for note in report["notes"])


def test_what_follows_the_warm_up_alone_is_no_step(cli, script):
    path = script("""
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
        x.sum()
    """)
    done = cli("run", path)
    assert (done.returncode, done.stdout) == (0, "") and "saw no PyTorch step" in done.stderr


def test_the_habits_of_real_scripts_go_on_working(cli, script):
    path = script("""
        import multiprocessing, signal, tempfile, threading
        from torch.utils.flop_counter import FlopCounterMode
        assert __builtins__.len is len
        assert isinstance(torch.compile(type("Net", (torch.nn.Module,), {}), backend="eager"), type)

        class Waiting(torch.nn.Module):
            def forward(self):
                entered.set()
                threading.Event().wait()

        def worker():
            os._exit(sys.gettrace() is not None or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)

        entered = threading.Event()
        threading.Thread(target=Waiting(), daemon=True).start()
        entered.wait()
        with FlopCounterMode(display=False) as counter:
            for _ in range(12):
                model(x[:5])
        assert counter.get_total_flops() == 12 * 2 * 5 * 96 * (64 + 8)
        for _ in range(12):
            torch.func.vmap(model)(x[:5])
        for _ in range(2):
            model(x)
        torch.jit.trace(model, x[:5])
        model.parameters = lambda: [model[0].weight]
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            for _ in range(3):
                model(x)
            child = multiprocessing.get_context("fork").Process(target=worker)
            child.start()
            child.join()
        sys.exit(child.exitcode)
    """)
    done = cli("run", "--json", path)
    assert done.returncode == 0, done.stderr
    assert calls_of(json.loads(done.stdout), [32, 64]) == 3


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_a_script_sees_what_python_shows_it(cli, tmp_path, target):
    (tmp_path / "job.py").write_text(
        "import atexit, sys\n"
        "print(sys.argv, sys.path, sorted(name for name in globals() if 'scout' not in name), type(__loader__))\n"
        "atexit.register(lambda: print(vars(sys.modules['__main__']) is globals()))\n"
        "sys.exit('failed')"
    )
    plain = subprocess.run([sys.executable, *target, "--", ""], capture_output=True, text=True, cwd=tmp_path)
    done = cli("run", *target, "--", "", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (plain.returncode, plain.stdout, plain.stderr)
