"""The example scripts, unedited, from their first import to their last line. Each run adds to results/scripts.json.

python benchmarks/whole_scripts.py trl eager optimize plan     # a process each, in turn; `plan` follows `optimize`
"""

import argparse
import functools
import json
import os
import runpy
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

STARTED_S = time.monotonic()
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
SCRIPTS = {  # the file, its model, and its steps
    "encode": ("encode.py", "bert", 32),
    "Trainer": ("classify.py", "bert", 200),
    "TRL": ("trl_lora.py", "llama", 120),
    "Lightning": ("lightning_lm.py", "gpt2", 200),
}
CASES = {name.lower(): name for name in SCRIPTS}
OPTIONS = {"eager": [], "optimize": ["run", "--optimize", "--verbose"], "plan": ["run", "--plan", "plan.json"]}


class Stopwatch:
    """Times the last quarter of the steps, up to the start of the last one."""

    def __init__(self, steps):
        self.first, self.last, self.step = steps - max(2, steps // 4), steps, 0
        self._turn, self.step_us = ExitStack(), None

    def before(self, function):
        @functools.wraps(function)
        def counted(*args, **kwargs):
            self._tick()
            return function(*args, **kwargs)

        return counted

    def _tick(self):
        import sharing

        from ceiling_scout.hardware.timer import synchronize

        self.step += 1
        if self.step == self.first:
            self._turn.enter_context(sharing.alone())
            synchronize()
            self._started_s = time.perf_counter()
        elif self.step == self.last:
            synchronize()
            self.step_us = round((time.perf_counter() - self._started_s) * 1e6 / (self.last - self.first))
            self._turn.close()


def a_step_of(case):
    """A function that is called once a step, and never by the search."""
    if case == "encode":
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer, "encode"
    if case == "Lightning":
        from lightning import LightningModule

        return LightningModule, "on_train_batch_start"
    from transformers import Trainer

    return Trainer, "training_step"


def run_here(case, variant, steps, budget):
    import harness  # noqa: F401  (`run` puts the script's folder in the place of ours)
    import sharing
    import torch

    from ceiling_scout.cli.main import main

    stopped_s, (file, model, _), watch = time.monotonic() - sharing.clock_s(), SCRIPTS[case], Stopwatch(steps)
    owner, name = a_step_of(case)
    setattr(owner, name, watch.before(getattr(owner, name)))
    sys.argv = [str(EXAMPLES / file), f"../{model}", "../texts.jsonl", f"--steps={steps}"]
    if variant == "eager":
        torch.backends.cuda.enable_cudnn_sdp(False)  # else it pays for a cuDNN plan at each new length
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        sys.argv = ["ceiling-scout", *OPTIONS[variant], *[f"--budget={budget}"] * (variant == "optimize"), *sys.argv]
        try:
            main()
        except SystemExit as end:
            if end.code:
                raise
    found = {"whole_s": round(sharing.clock_s() + stopped_s - STARTED_S, 1), "step_us": watch.step_us}
    if variant == "optimize":
        plan = json.loads(Path("plan.json").read_text())
        found |= {"search_s": round(plan["search_s"]), "claimed_speedup": round(plan["speedup"], 2)}
        found["budget_s"] = budget
        found["remedies"] = [remedy["name"] for remedy in plan["remedies"]]
    print(case, variant, found, flush=True)
    if torch.cuda.is_available():
        keep(case, steps, variant, found)


def keep(case, steps, variant, found):
    import torch
    from harness import now, save, saved_rows

    from ceiling_scout.utils.files import cache_dir

    setting = {"case": case, "steps": steps, "gpu": torch.cuda.get_device_name()}
    with FileLock(cache_dir() / "scripts.lock"):
        rows = {row["case"]: row for row in saved_rows("scripts")}
        row = rows[case] if setting.items() <= rows.get(case, {}).items() else setting | {"floor_us": None}
        rows[case] = row = row | {variant: found}
        if variant == "eager":
            row |= {"peer": "eager", "peer_us": found["step_us"]}
        elif variant == "optimize":
            row |= {"ours_us": found["step_us"], "measured": now()}
            row.pop("plan", None)  # it was an earlier plan
        command = "python benchmarks/whole_scripts.py SCRIPT eager optimize plan"
        save("scripts", [rows[name] for name in SCRIPTS if name in rows], command)


def main():
    parser = argparse.ArgumentParser(description="Time an example script as it is written, and under `run`.")
    parser.add_argument("script", choices=CASES)
    parser.add_argument("variants", nargs="+", choices=OPTIONS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--budget", type=float, default=180, metavar="SECONDS", help="for the search")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    case = CASES[options.script]
    steps = options.steps or SCRIPTS[case][2]
    if options.here:
        return run_here(case, options.variants[0], steps, options.budget)
    from ceiling_scout.utils.files import cache_dir

    folder = cache_dir() / "scripts" / options.script
    (folder / "run").mkdir(parents=True, exist_ok=True)
    paths = os.pathsep.join(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    environment["HF_DATASETS_CACHE"] = str(folder / "datasets")
    with FileLock(folder / "making.lock"):  # `eager` may be started beside the others
        if not (folder / SCRIPTS[case][1] / "tokenizer.json").exists():
            making = [sys.executable, EXAMPLES / "make_stand_ins.py", SCRIPTS[case][1]]
            subprocess.run(making, cwd=folder, env=environment, check=True)
    command = [sys.executable, Path(__file__).resolve(), options.script, "--here", f"--steps={steps}"]
    command.append(f"--budget={options.budget}")
    runs = [subprocess.run([*command, each], cwd=folder / "run", env=environment) for each in options.variants]
    sys.exit(any(each.returncode for each in runs))


if __name__ == "__main__":
    main()
