"""Score `cutlass`'s ranking against a fixed pool of kernels, and `--tune` against cuBLAS. The builds take minutes."""

import sys

import torch
from harness import save

from ceiling_scout.cutlass import tuning
from ceiling_scout.cutlass.architectures import ARCHITECTURES, sm_90
from ceiling_scout.cutlass.problems import checked_problem, named_dtypes
from ceiling_scout.cutlass.ranking import suggest
from ceiling_scout.hardware.limits import sm_limits

DTYPES = named_dtypes("bf16")
ALIGNED = [
    *[(32768, 768, 768), (32768, 3072, 768), (32768, 768, 3072)],  # BERT
    *[(8192, 2048, 2048), (8192, 512, 2048), (8192, 8192, 2048), (8192, 2048, 8192), (8192, 128256, 2048)],  # Llama
    *[(128, 2048, 2048), (128, 8192, 2048), (1, 8192, 2048), (1, 2048, 8192)],  # its prompt, and one token
    *[(8192, 2304, 768), (8192, 768, 768), (8192, 3072, 768)],  # GPT-2
    *[(12608, 1152, 384), (12608, 384, 1536)],  # ViT
    *[(4096, 50304, 768), (256, 256, 65536), (128, 4096, 14336)],  # hard for the library
]
UNALIGNED = [(4096, 50257, 768), (4096, 4096, 4095)]
# Rows and columns of the tile, then of the cluster.
POOL = {
    "ping-pong": [
        *[(128, 128, 2, 1), (128, 192, 2, 1), (128, 64, 1, 1), (128, 32, 1, 2), (128, 16, 1, 2), (64, 256, 2, 1)],
        *[(64, 192, 2, 1), (64, 128, 1, 1), (64, 64, 1, 1), (64, 64, 2, 1), (64, 32, 1, 1), (64, 32, 1, 2)],
        (64, 16, 1, 1),
    ],
    "cooperative": [
        *[(256, 192, 1, 2), (256, 192, 1, 1), (256, 128, 1, 2), (128, 256, 2, 1), (128, 192, 2, 1), (128, 128, 2, 1)],
        *[(128, 64, 1, 1), (128, 32, 1, 2), (128, 16, 1, 2), (128, 16, 1, 1)],
    ],
    "cooperative Stream-K": [(256, 16, 1, 2), (128, 64, 1, 2), (128, 32, 1, 2), (128, 16, 1, 2)],
}


def pool(gpu):
    offered = ARCHITECTURES["sm_90"].configs(DTYPES, sm_limits(gpu).shared_bytes_a_block)
    shallow = [each for each in offered if not sm_90.is_deep(each)]
    return [each for each in shallow if (*each.tile[:2], *each.cluster) in POOL.get(each.method, ())]


def suggestions(gpu):
    return [suggest(checked_problem(*shape, DTYPES), gpu) for shape in ALIGNED + UNALIGNED]


def configs(gpu):
    """The pool, and whatever else `--tune` would try."""
    tried = [suggestion.config for found in suggestions(gpu) for suggestion in found.ranked[: tuning.TUNED]]
    return list(dict.fromkeys(pool(gpu) + tried))


def variants(config):
    has = {"swapped": config.swapped, "split-K": config.split_k}
    has |= {"between": sm_90.is_between(config), "deep": sm_90.is_deep(config)}
    return " ".join(name for name in has if has[name]) or "plain"


def best_of_each_variant(trials):
    best = {}
    for trial in sorted((trial for trial in trials if trial.time_us), key=lambda trial: trial.time_us):
        best.setdefault(variants(trial.config), round(trial.time_us, 2))
    return best


def measure(found, kernels, device="cuda"):
    problem = found.problem
    trials = {trial.config: trial for trial in tuning.race(problem, kernels, device, rounds=3)}
    tried = [trials[suggestion.config] for suggestion in found.ranked[: tuning.TUNED]]
    tuned = tuning.final(problem, tried, kernels, device)
    assert tuned.best_us, f"No suggested kernel works: {tried}"
    return {
        "case": f"{problem.m}x{problem.n}x{problem.k}",
        "aligned": found.padded == problem,
        "ours_us": round(tuned.best_us, 2),
        "peer": tuned.peer,
        "peer_us": round(tuned.peer_us, 2),
        "floor_us": round(found.floor_us, 2),
        "peers_us": {name: round(us, 2) for name, us in tuned.peers_us.items()},
        "tuned": tried[tuned.best - 1].config.label,
        "first_three_us": round(min(trial.time_us for trial in tried[:3] if trial.time_us), 2),
        "estimated_us": {each.config.label: round(each.time_us, 2) for each in found.ranked[: tuning.TUNED]},
        "variants_us": best_of_each_variant(trials.values()),
        "pool_us": {trial.config.label: round(trial.time_us, 2) for trial in trials.values() if trial.time_us},
        "faults": {trial.config.label: trial.fault for trial in trials.values() if trial.fault},
        "warnings": tuned.notes,
    }


def main():
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("This needs a Hopper GPU.")
    gpu, rows = tuning.this_gpu(), []
    kernels = tuning.bound_kernels(configs(gpu))
    for found in suggestions(gpu):
        rows.append(row := measure(found, kernels))
        print(row, flush=True)
    save("cutlass", rows, "python benchmarks/cutlass_tuning.py", pool=len(kernels))


if __name__ == "__main__":
    main()
