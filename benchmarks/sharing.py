"""Let several benchmarks compile side by side on one machine, while only one at a time is timed.

Set CEILING_SCOUT_SHARED to one folder for all, and start each with `setsid`. Whoever is timing stops the others'
process groups. Each process's clock leaves out the time that it was stopped or waited for its turn.
"""

import fcntl
import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import torch

from ceiling_scout.hardware import timer
from ceiling_scout.optimizer import plan
from ceiling_scout.optimizer.search import strategy, trials

FOLDER = Path(os.environ["CEILING_SCOUT_SHARED"]) if "CEILING_SCOUT_SHARED" in os.environ else None
DRAIN_S, MAX_DRAIN_S = 0.1, 3  # for the kernels that the others have queued
IDLE_ROUND_TRIP_S = 5e-4  # of a kernel; beside another process's, it waits for a time slice

_last = SimpleNamespace(asked_s=0.0, stopped_s=0.0)


def _ledger(group):
    return FOLDER / f"{group}.stopped"


def clock_s():
    """A compile asks thousands of times, so the ledger is read only after a gap that could have been a stop."""
    now_s = time.monotonic()
    if FOLDER and now_s - _last.asked_s > DRAIN_S / 2:
        _last.stopped_s = sum(map(float, _ledger(os.getpgrp()).read_text().split()))
    _last.asked_s = now_s
    return now_s - _last.stopped_s


def _signal(groups, number):
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)


def _drain():
    time.sleep(DRAIN_S)
    until_s, quick = time.monotonic() + MAX_DRAIN_S, 0
    while torch.cuda.is_initialized() and quick < 10 and (started_s := time.monotonic()) < until_s:
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        quick = quick + 1 if time.monotonic() - started_s < IDLE_ROUND_TRIP_S else 0


@contextmanager
def alone():
    if FOLDER is None:
        yield
        return
    with (FOLDER / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # while we wait, the one who times has stopped us, and notes that
        others = {int(path.stem) for path in FOLDER.glob("*.stopped")} - {os.getpgrp()}
        started_s = time.monotonic()
        _signal(others, signal.SIGSTOP)
        try:
            _drain()
            yield
        finally:
            for group in others:
                with _ledger(group).open("a") as ledger:
                    ledger.write(f"{time.monotonic() - started_s}\n")
            _signal(others, signal.SIGCONT)


def go_on_while_compiling():
    """From now on nobody stops this process while torch.compile traces and compiles, which is work for the host."""
    from torch._dynamo import callback

    def moving(source, target):
        def move(event):
            if event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD"):
                with (FOLDER / "turn").open("w") as turn:
                    fcntl.flock(turn, fcntl.LOCK_EX)  # so it uses the GPU again only once nobody is timing
                    source.rename(target)

        return move

    if FOLDER:
        ledger = _ledger(os.getpgrp())
        callback.on_compile_start(moving(ledger, ledger.with_suffix(".compiling")))
        callback.on_compile_end(moving(ledger.with_suffix(".compiling"), ledger))


time_steps = alone()(timer.time_steps)

if FOLDER:
    FOLDER.mkdir(parents=True, exist_ok=True)
    _ledger(os.getpgrp()).touch()
    for method in ("compare", "compare_apart", "step_us"):
        setattr(trials.Trials, method, alone()(getattr(trials.Trials, method)))
    plan.time = strategy.time = SimpleNamespace(monotonic=clock_s)
