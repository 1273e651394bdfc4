"""Whole models after `optimize`, against eager, torch.compile, Liger and hand fixes, taking turns in one process.

python benchmarks/models.py bert_infer llama_prefill     # replaces those rows of results/models.json
"""

import argparse
import time

import msgspec
import torch
import unseen_workloads
import workloads
from filelock import FileLock
from harness import now, save, saved_rows
from model_peers import EXPERTS, PEERS
from sharing import time_steps
from torch._inductor.cudagraph_trees import reset_cudagraph_trees

import ceiling_scout as cs
from ceiling_scout.hardware.memory import held_bytes, peak_bytes
from ceiling_scout.schema.plan import KeptRemedy
from ceiling_scout.utils.files import cache_dir

REFERENCE = (
    *("bert_infer", "bert_padded", "llama_prefill", "llama_generate"),
    *("llama_train", "gpt2_train", "resnet50_infer"),
)
CASES = {
    "models": {name: getattr(workloads, name) for name in REFERENCE},
    "unseen_models": unseen_workloads.WORKLOADS,
}
NEED_NVCC = {"linear-act", "gated-linear"}
OUR_KERNELS = NEED_NVCC | {
    *("fused-norm", "fused-loss", "gated-act", "rotary", "dropout-attention"),
    *("matrix-vector", "decode-attention"),
}
VARIANTS = {"applied again": set(), "without nvcc": NEED_NVCC, "without our kernels": OUR_KERNELS}
# What takes the places of a remedy that is left out.
STAND_INS = {"linear-act": {"gemm-epilogue"}, "gated-linear": {"merged-projections", "gated-act"}}
WARMUP_CALLS = 4
TIMING_S = 1.2  # for each pair
MIN_ROUNDS = 3


class Contest:
    """Each rival takes turns with ours and is then freed, since the card could not hold them all."""

    def __init__(self, build, budget_s):
        self.build, self.budget_s = build, budget_s
        self.peaks, self.ready_s, self.pairs = {}, {}, {}
        self.ours = self._ready("ours", self._optimized)

    def meet(self, name, prepare):
        if (step := self._ready(name, prepare)) is None:
            return
        steps = {"ours": self.ours, name: step}
        timings = time_steps(steps, rounds=MIN_ROUNDS, warmup=1)
        rounds = min(30, round(TIMING_S * 1e6 / sum(timing.median_us for timing in timings.values())))
        if rounds > MIN_ROUNDS:
            timings = time_steps(steps, rounds=rounds, warmup=0)
        self.pairs[name] = ours, theirs = tuple(timings.values())
        print(f"{name}: {theirs.median_us:.0f} us, ours {ours.median_us:.0f} us", flush=True)
        del step, steps
        reset_cudagraph_trees()

    def speedup(self, name):
        ours, theirs = self.pairs[name]
        return theirs.median_us / ours.median_us

    def _optimized(self, build):
        model, step, *optimizer = build()
        self.plan = cs.optimize(model, step, *optimizer, budget_s=self.budget_s, verbose=True)
        return step

    def _ready(self, name, prepare):
        torch.manual_seed(0)
        torch._C._cuda_clearCublasWorkspaces()  # so that each pays for its own
        before, started_s = held_bytes(), time.perf_counter()
        if (step := prepare(self.build)) is None:
            return None
        for _ in range(WARMUP_CALLS):
            step()
        self.ready_s[name] = round(time.perf_counter() - started_s, 1)
        self.peaks[name] = held_bytes() - before + peak_bytes(step)
        print(f"{name} is ready after {self.ready_s[name]} s, and peaks at {self.peaks[name]:,} bytes", flush=True)
        return step


def applying(plan, without):
    names = {remedy.name for remedy in plan.remedies}
    left = names.union(*(STAND_INS.get(name, ()) for name in names & without)) - without
    remedies = [KeptRemedy(name=name, change="", gain=None, error=0) for name in left]

    def prepare(build):
        if without and left == names:
            return None  # nothing to leave out
        model, step, *optimizer = build()
        cs.apply(model, msgspec.structs.replace(plan, remedies=remedies), *optimizer)
        return step

    return prepare


def row_of(case, contest, floor_us):
    peer, plan = min(PEERS.keys() & contest.pairs, key=contest.speedup), contest.plan
    ours = contest.pairs[peer][0]
    times = {name: round(theirs.median_us, 1) for name, (_, theirs) in contest.pairs.items()}
    return {
        "case": case,
        "measured": now(),
        "gpu": torch.cuda.get_device_name(),
        "ours_us": round(ours.median_us, 1),
        "peer": peer,
        "peer_us": times[peer],
        "floor_us": round(floor_us, 1),
        "spread_us": round(ours.spread_us, 1),
        "peers_us": {name: us for name, us in times.items() if name not in VARIANTS},
        "variants_us": {name: us for name, us in times.items() if name in VARIANTS},
        "ours_beside_us": {name: round(pair[0].median_us, 1) for name, pair in contest.pairs.items()},
        "peak_bytes": contest.peaks,
        "ready_s": contest.ready_s,
        "remedies": {remedy.name: remedy.gain and round(remedy.gain, 3) for remedy in plan.remedies},
        "error": plan.error,
        "eager_error": plan.eager_error,
        "budget_s": contest.budget_s,
        "search_s": round(plan.search_s),
        "warnings": sorted({warning for pair in contest.pairs.values() for warning in pair[0].warnings}),
    }


def measure(case, build, budget_s, breakdown, left_out):
    """Yields the row once the peers are timed, and again after each variant."""
    torch._dynamo.reset()
    contest = Contest(build, budget_s)
    for name, prepare in (PEERS | EXPERTS).items():
        if name not in left_out:
            contest.meet(name, prepare)
    floor_us = cs.scout(build()[1], skip=1, steps=1, quiet=True).totals.step_fused_floor_us
    yield row_of(case, contest, floor_us)
    for name, without in VARIANTS.items() if breakdown else ():
        contest.meet(name, applying(contest.plan, without))
        yield row_of(case, contest, floor_us)


def keep(file, row):
    with FileLock(cache_dir() / "models.lock"):  # cases may be run as separate processes
        rows = {each["case"]: each for each in saved_rows(file)}
        rows[row["case"]] = row
        save(file, [rows[name] for name in CASES[file] if name in rows], "python benchmarks/models.py CASE")


def main():
    files = {case: file for file, cases in CASES.items() for case in cases}
    parser = argparse.ArgumentParser(description="Time optimized models against their peers.")
    parser.add_argument("cases", nargs="+", choices=files)
    parser.add_argument("--budget", type=float, default=180, help="seconds for the search")
    parser.add_argument("--breakdown", action="store_true", help="also apply the plan again, whole and in part")
    rivals = [name for name in PEERS | EXPERTS if name != "eager"]
    parser.add_argument("--without", nargs="+", default=[], choices=rivals, help="their cells stay empty")
    options = parser.parse_args()
    torch._dynamo.config.recompile_limit = 64  # the peers share their functions, and so this limit
    for case in options.cases:
        for row in measure(case, CASES[files[case]][case], options.budget, options.breakdown, options.without):
            keep(files[case], row)
        print(row, flush=True)


if __name__ == "__main__":
    main()
