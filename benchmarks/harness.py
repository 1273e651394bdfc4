"""What every kernel benchmark does: check, then time ours and every peer in turns, with a cold L2."""

import argparse
import functools
import importlib.metadata
import json
import logging
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import torch
from torch.autograd import DeviceType

from ceiling_scout.hardware.measure import measured_roofs, software_stack
from ceiling_scout.hardware.timer import profiling, time_kernels
from ceiling_scout.kernels.runtime import small
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.utils.files import write_atomically
from ceiling_scout.utils.user_code import describe_failure

RESULTS = Path(__file__).with_name("results")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # kernels are checked as the tests check them


@dataclass
class Case:
    name: str
    ours: Callable[[], object]
    peers: dict[str, Callable[[], object]]
    check: Callable[[], None]  # raises unless ours is as close to float64 as it must be
    least_bytes: int
    flops: int = 0  # of 16-bit matrix work
    further: Callable[[], dict] = field(default=dict)  # more fields for the row, such as peak memory
    rounds: int = 20


def compiled(function):
    """Compiled for each shape by itself, as a user with that one shape would have it."""
    torch._dynamo.config.recompile_limit = 256
    torch._functorch.config.donated_buffer = False  # so that its backward can be run more than once
    return torch.compile(function, dynamic=False)


def forward_and_backward(function, inputs, seed=None):
    def work():
        return torch.autograd.grad(function(*inputs), [x for x in inputs if getattr(x, "requires_grad", False)], seed)

    return work


def backward_alone(function, inputs, seeds):
    """The forward pass is run once, outside the timing."""
    leaves, outputs = [x.detach().requires_grad_() for x in inputs], []

    def work():
        outputs[:] = outputs or [function(*leaves)]
        return torch.autograd.grad(outputs[0], leaves, seeds, retain_graph=True)

    return work


@functools.cache
def card_roofs():
    """Once a run, even on a shared card, whose roofs are not cached on disk."""
    return measured_roofs("cuda")


def measure(case):
    case.ours()
    case.check()
    torch.cuda.empty_cache()
    peers, absent = {}, {}
    for name, work in case.peers.items():
        try:
            work()
            peers[name] = work
        except Exception as error:  # not installed, out of memory, or it refuses this shape
            absent[name] = describe_failure(error)
    roofs = card_roofs()
    peak_us = case.flops / roofs.gpu.tflops["bf16"] / 1e6 if roofs.gpu else 0
    timings = time_kernels({"ours": case.ours} | peers, rounds=case.rounds, peak_us=peak_us)
    ours = timings.pop("ours")
    peer = min(timings, key=lambda name: timings[name].median_us)
    return {
        "case": case.name,
        "ours_us": round(ours.median_us, 2),
        "peer": peer,
        "peer_us": round(timings[peer].median_us, 2),
        "floor_us": round(max(roofs.memory_us(case.least_bytes), roofs.compute_us(case.flops, "bf16") or 0), 2),
        "spread_us": round(ours.spread_us, 2),
        "peers_us": {name: round(timing.median_us, 2) for name, timing in timings.items()},
        "absent": absent,
        "warnings": list(ours.warnings),
    } | case.further()


def save(name, rows, command, **further):
    versions = software_stack("cuda")
    for library in ("triton", "transformers", "liger-kernel"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    results = {"gpu": versions.pop("device"), "versions": versions, "command": command, **further, "rows": rows}
    write_atomically(RESULTS / f"{name}.json", json.dumps(results, indent=2) + "\n")


def now():
    return datetime.now(UTC).isoformat(timespec="minutes")


def saved_rows(name):
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text())["rows"] if path.exists() else []


def print_kernels(work):
    with profiling() as profiler:
        work()
    for event in profiler.key_averages():
        if event.device_type == DeviceType.CUDA:
            print(f"  {event.device_time_total:9.1f} us in {event.count} x {event.key[:90]}")


def main(name, cases):
    """`cases` yields each Case in turn, so that only one's tensors are held at a time. A failure loses no other."""
    parser = argparse.ArgumentParser(description=f"Check and time {name} against its peers.")
    parser.add_argument("--tune", action="store_true", help="first autotune the configs, and ship the best")
    parser.add_argument("--profile", action="store_true", help="also list the kernels of one call of ours")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    sys.stdout.reconfigure(line_buffering=True)
    small.EAGER_BELOW = 0  # device time is what counts here
    Autotuner.retune_shipped = options.tune
    tuning_log = logging.getLogger(Autotuner.__module__)
    tuning_log.setLevel(logging.DEBUG)
    tuning_log.addHandler(logging.StreamHandler(sys.stdout))
    rows, failed = [], {}
    for case in cases():
        try:
            rows.append(row := measure(case))
            print(f"{case.name}: {row['ours_us']} us, floor {row['floor_us']} us, peers {row['peers_us']}")
            if options.profile:
                print_kernels(case.ours)
        except Exception as error:
            traceback.print_exc()
            failed[case.name] = describe_failure(error)
        if rows:
            further = {"copy_gb_per_s": round(card_roofs().memory_gb_per_s)} | ({"failed": failed} if failed else {})
            save(name, rows, f"python benchmarks/{name}.py", **further)
        del case
        torch.cuda.empty_cache()
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")
