"""`run --optimize` and `run --plan` on scripts that know nothing of them."""

import json
import os
import subprocess
import sys

import pytest

TRAINING = """
import os, time, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 8))
net, rank = model, int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for step in range(5):
    for _ in range(2):
        with torch.autocast("cpu"):
            loss = net(torch.randn(16, 8) + rank).float().square().mean()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
fused = "_init_group" in vars(optimizer)
os.write(1, f"RESULT {fused} {sum(weight.double().sum().item() for weight in model.parameters())}\\n".encode())
"""


RANKS_TRAINING = """
import os, sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.early = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()), torch.nn.Linear(8, 8)

    def forward(self, x, is_early):
        if case == "collective":
            dist.all_reduce(x := x.clone())
        return self.always(self.early(x) if is_early else x)

case, rank = sys.argv[1], dist.get_rank()
torch.manual_seed(0)
model = Net()
if case == "fsdp":
    net = fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
else:  # a reducer that had seen the search's backward passes would miss the gradient of `early`
    net = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
torch.manual_seed(rank)
for step in range(4):
    loss = net(torch.randn(16, 8), step < 2).square().mean()
    loss.backward(retain_graph=case == "one_refuses" and rank == 1)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
weights = [weight.full_tensor() if case == "fsdp" else weight for weight in model.parameters()]
flat = torch.cat([each.flatten() for each in weights]).tolist()
sys.outcomes.append(("_init_group" in vars(optimizer), losses, flat))
"""

# Each case runs as written, and then under the command. Timing would keep any remedies, so the plan is given one.
RANKS_DRIVER = """
import contextlib, io, json, os, runpy, sys, torch.distributed as dist
from ceiling_scout import api
from ceiling_scout.cli.main import main
from ceiling_scout.schema.plan import KeptRemedy

def search(*args, **kwargs):
    plan = real_search(*args, **kwargs)
    plan.remedies = [KeptRemedy(name="fused-optimizer", change="", gain=None, error=0.0)]
    return plan

def apply(model, plan, optimizer):
    return real_apply(model, plan, None if (case, dist.get_rank()) == ("one_cannot_apply", 1) else optimizer)

real_search, real_apply, api.search, api.apply, report = api.search, api.apply, search, apply, {}
dist.init_process_group("gloo")
for case in ["ddp", "collective", "one_refuses", "one_cannot_apply", "fsdp"]:
    os.environ["TORCHELASTIC_RESTART_COUNT"], sys.argv, sys.outcomes = case, ["train.py", case], []
    runpy.run_path("train.py")
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        sys.argv = ["ceiling-scout", "run", "--optimize", "--budget=0.001", f"--out={case}.json", "train.py", case]
        try:
            main()
        except SystemExit as end:
            code = end.code or 0
    report[case] = {"code": code, "out": out.getvalue(), "err": err.getvalue(), "outcomes": sys.outcomes}
with open(f"rank{dist.get_rank()}.json", "w") as file:
    json.dump(report, file)
dist.destroy_process_group()
"""


def results(output):
    return [line.split()[1:] for line in output.splitlines() if line.startswith("RESULT")]


def torchrun(ranks, *arguments, cwd):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    command = [
        *launcher,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=600, cwd=cwd, env=environment)


@pytest.fixture(scope="module")
def tuned(cli, tmp_path_factory):
    """With no budget nothing is kept, so the script must end exactly as it does alone."""
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "train.py").write_text(TRAINING)
    done = cli("run", "--optimize", "--json", "--budget", 0.001, "train.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder, done


def test_the_script_goes_on_as_if_nothing_had_happened(tuned, capfd):
    folder, done = tuned
    exec(TRAINING, {})
    [(_, expected)], [(_, found)] = results(capfd.readouterr().out), results(done.stderr)
    assert float(found) == pytest.approx(float(expected), rel=1e-9)
    plan = json.loads(done.stdout)
    assert plan == json.loads((folder / "plan.json").read_text())
    assert "2 forward and backward passes and the optimizer's update" in plan["notes"][-1]


def test_a_plan_reaches_every_rank_and_they_stay_in_step(tuned):
    folder, done = tuned
    names = "fused-optimizer", "static-cache"  # the second cannot serve this model
    remedies = [{"name": name, "change": "", "gain": None, "error": 0} for name in names]
    (folder / "fused.json").write_text(json.dumps(json.loads(done.stdout) | {"remedies": remedies}))
    done = torchrun(2, "-m", "ceiling_scout", "run", "--plan", "fused.json", "train.py", cwd=folder)
    assert done.returncode == 0 and done.stderr.count("Applied the plan") == 1, done.stderr
    assert ": fused-optimizer.\nLeaving out static-cache" in done.stderr
    first, second = results(done.stdout)
    assert first == second and first[0] == "True"


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "train.py").write_text(RANKS_TRAINING)
    (folder / "driver.py").write_text(RANKS_DRIVER)
    done = torchrun(2, "driver.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def test_one_rank_searches_and_all_train_on_with_its_plan(two_ranks):
    folder, reports = two_ranks
    first, second = (report["ddp"] for report in reports)
    for rank in (first, second):
        (_, want_losses, want), (is_fused, losses, weights) = rank["outcomes"]
        assert rank["code"] == 0 and is_fused, rank["err"]
        assert losses == pytest.approx(want_losses, rel=1e-5) and weights == pytest.approx(want, abs=1e-6)
    assert first["outcomes"][1][2] == second["outcomes"][1][2]
    assert "--plan ddp.json" in first["out"] and second["out"] == second["err"] == ""
    assert json.loads((folder / "ddp.json").read_text())["model"]["name"] == "Net"


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("collective", "its step needs the other ranks (allreduce)"),
        ("one_refuses", "on rank 1, and the script goes on: The Net was left as it is"),
        ("one_cannot_apply", "on rank 1, and the script goes on: It cannot run the whole plan"),
        ("fsdp", "Search in one process, without fully_shard"),
    ],
)
def test_a_failure_on_any_rank_leaves_all_running_as_written(two_ranks, case, message):
    ranks = [report[case] for report in two_ranks[1]]
    said = "".join(rank["err"] for rank in ranks)
    assert message in said and said.count("Ceiling Scout stopped") == 1, said
    for rank in ranks:
        as_written, under_the_command = rank["outcomes"]
        assert (rank["code"], rank["out"], under_the_command) == (0, "", as_written)


LIGHTNING = """
import os, lightning, torch

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 8))

    def training_step(self, batch, index):
        steps.append(index)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

torch.manual_seed(0)
steps, quiet = [], dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(8, 8)))
os.write(1, f"RESULT {len(steps)}\\n".encode())
"""


def test_under_lightnings_ddp_the_model_is_what_the_training_step_calls(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "train.py").write_text(LIGHTNING)
    done = torchrun(2, "-m", "ceiling_scout", "run", "--optimize", "--budget=0.001", "train.py", cwd=tmp_path)
    assert results(done.stdout) == [["4"], ["4"]] and "Ceiling Scout stopped" not in done.stderr, done.stderr
    assert json.loads((tmp_path / "plan.json").read_text())["model"]["name"] == "Sequential"


def test_a_plan_for_another_model_is_refused_and_the_script_still_runs(cli, tuned):
    folder, _ = tuned
    (folder / "other.py").write_text(
        "import torch\ntorch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(2))\nprint(7)"
    )
    done = cli("run", "--plan", "plan.json", "other.py", cwd=folder)
    assert (done.returncode, done.stdout) == (2, "7\n") and "This plan is for a Sequential of" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--optimize", "--allow", "tf23"], "Did you mean tf32"),
        (["--optimize", "--gpu", "H100"], "are for a report"),
        (["--optimize", "--plan", "plan.json"], "only applies a plan"),
        (["--plan", "job.py"], "not a Ceiling Scout plan"),
    ],
)
def test_bad_requests_are_refused_before_the_script_starts(cli, tmp_path, options, message):
    (tmp_path / "job.py").write_text("print('started')")
    done = cli("run", *options, "job.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


SERVER = """
import threading, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4)).requires_grad_(False)

def serve():
    threading.main_thread().join(1)
    print("RESULT", len([model(torch.ones(4)) for _ in range(4)]))

threading.Thread(target=serve).start()
"""


@pytest.mark.parametrize(("options", "served"), [([], [["4"]]), (["--exit-after"], [])])
def test_a_model_that_only_a_worker_thread_calls_is_optimized(cli, tmp_path, options, served):
    (tmp_path / "server.py").write_text(SERVER)
    done = cli("run", "--optimize", "--budget", 0.001, *options, "server.py", cwd=tmp_path)
    assert (done.returncode, results(done.stdout)) == (0, served), done.stderr
    assert json.loads((tmp_path / "plan.json").read_text())["model"]["name"] == "Sequential"
