"""How long a new process takes from `apply` to full speed, with the remedies that `models.py` kept for a workload.

Run it after that, which has filled the caches on disk. It replaces its row of results/applying.json.
"""

import argparse

import torch
import workloads
from harness import now, save, saved_rows
from sharing import clock_s

import ceiling_scout as cs
from ceiling_scout.hardware.timer import synchronize
from ceiling_scout.schema.plan import KeptRemedy, PlanRecord

STEPS = 4  # the last runs at full speed


def plan_of(model, names):
    """It has only what `apply` reads."""
    from ceiling_scout.optimizer.plan import identify  # late, so that the import is timed as `apply`'s would be

    figures = dict.fromkeys(("before_us", "after_us", "spread_us", "speedup", "error", "eager_error", "search_s"), 0.0)
    return PlanRecord(
        model=identify(model),
        device=torch.cuda.get_device_name(),
        remedies=[KeptRemedy(name=name, change="", gain=None, error=0) for name in names],
        versions={},
        reference_dtype="",
        rejected=[],
        notes=[],
        **figures,
    )


def took_us(work):
    started_s = clock_s()
    work()
    synchronize()
    return round((clock_s() - started_s) * 1e6)


def measure(case, names):
    model, step, *optimizer = getattr(workloads, case)()
    apply_us = took_us(lambda: cs.apply(model, plan_of(model, names), *optimizer))
    steps_us = [took_us(step) for _ in range(STEPS)]
    row = {"case": case, "ours_us": apply_us + sum(steps_us), "peer": None, "peer_us": None, "floor_us": None}
    return row | {"measured": now(), "gpu": torch.cuda.get_device_name(), "apply_us": apply_us, "steps_us": steps_us}


def rows_of(name):
    return {row["case"]: row for row in saved_rows(name)}


def main():
    searched = rows_of("models")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=searched)
    case = parser.parse_args().case
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(row := measure(case, searched[case]["remedies"]))
    rows = rows_of("applying") | {case: row}
    save("applying", [rows[name] for name in searched if name in rows], "python benchmarks/applying.py CASE")


if __name__ == "__main__":
    main()
