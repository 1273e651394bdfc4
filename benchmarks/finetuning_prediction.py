"""Set the model command's predictions beside what finetuning_runs.py measured, and update the docs. Needs no GPU."""

import argparse
import json
import re
import tempfile
from pathlib import Path

from ceiling_scout.hardware.gpus import named_gpu
from ceiling_scout.predict.prediction import predict
from ceiling_scout.predict.recorder import recorder
from ceiling_scout.schema.prediction import Request
from ceiling_scout.schema.stored import save
from ceiling_scout.utils.files import write_atomically

HERE = Path(__file__).parent
RESULTS = HERE / "results" / "finetuning_prediction.json"
PAGE = HERE.parent / "docs" / "speed.md"
OPTIONS = {"lora_sft": {"lora": 16}, "full_sft": {"master_weights": True}, "moe_train": {}}
MEASURED = ("case", "variant", "batch", "length", "peak_bytes", "reserved_bytes", "gpu_us")
HEADER = "| Job | Variant | Tokens | Peak memory | Predicted | Error | GPU time | Predicted | Error |"


def predicted(run, gpu):
    """From the job's config and the command's options alone, which know of no padding."""
    import jobs

    with recorder():
        config = getattr(jobs, run["case"])().model.config
    step = {"batch": run["batch"], "length": run["length"], "checkpointing": run["variant"] == "checkpointing"}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return predict(folder, [named_gpu(gpu)], Request(mode="train", **step, **OPTIONS[run["case"]]))


def compared(run, gpu):
    totals = predicted(run, gpu).totals
    return {key: run[key] for key in MEASURED} | {
        "predicted_bytes": totals.peak_memory_bytes,
        "memory_error": round(totals.peak_memory_bytes / run["peak_bytes"] - 1, 4),
        "predicted_us": round(totals.step_us, 1),
        "time_error": round(totals.step_us / run["gpu_us"] - 1, 4),
    }


def markdown(results):
    rows = [
        f"| `{row['case']}` | {row['variant']} | {row['batch']} × {row['length']} | {row['peak_bytes'] / 1e9:.2f} GB "
        f"| {row['predicted_bytes'] / 1e9:.2f} GB | {row['memory_error']:+.1%} | {row['gpu_us'] / 1e3:.1f} ms "
        f"| {row['predicted_us'] / 1e3:.1f} ms | {row['time_error']:+.1%} |"
        for row in results["rows"]
    ]
    return "\n".join([HEADER, "|---|---|---|---:|---:|---:|---:|---:|---:|", *rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="?", default=RESULTS, metavar="FILE", help="default: the last ones")
    runs = json.loads(parser.parse_args().runs.read_text())
    results = {
        "gpu": runs["gpu"],
        "versions": runs["versions"],
        "command": "python benchmarks/finetuning_runs.py FILE && python benchmarks/finetuning_prediction.py FILE",
        "rows": [compared(run, runs["gpu"]) for run in runs["rows"]],
    }
    save(results, RESULTS)
    write_atomically(PAGE, re.sub(rf"{re.escape(HEADER)}(\n\|.*)*", markdown(results), PAGE.read_text()))
    print(markdown(results))


if __name__ == "__main__":
    main()
