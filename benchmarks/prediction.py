"""Compare predicted GPU time with the kernel time in real H100 traces. Needs no GPU."""

import argparse
from importlib.metadata import version
from pathlib import Path

from ceiling_scout.costs import count
from ceiling_scout.hardware.gpus import Gpu, named_gpu
from ceiling_scout.hardware.kernel_time import kernel_us, rate_format
from ceiling_scout.hardware.roofs import estimated_roofs
from ceiling_scout.predict.prediction import predict
from ceiling_scout.record.kineto import read_trace
from ceiling_scout.schema.prediction import Request
from ceiling_scout.schema.stored import save
from ceiling_scout.schema.workload import Op

HERE = Path(__file__).parent
TRACES = HERE.parent / "tests" / "traces"
H100 = named_gpu("H100")

# These traces are of the functions in workloads.py, so the whole prediction can be checked.
WORKLOADS = ("bert_infer", "llama_prefill", "llama_train", "gpt2_train")
# For these only the timing model can, on the ops that the trace recorded.
OTHER_TRACES = (
    "bert_written_out_attention", "clean_gemms", "llama_generate", "llama_token", "mobilenetv3_batch1",
    "resnet18_amp_train", "resnet50_nchw", "vit_fp32",
)  # fmt: skip


def from_source(case: str) -> dict:
    predicted_us = predict(f"{HERE / 'workloads.py'}:{case}", [H100], Request()).totals.kernel_us
    measured_us = sum(map(_kernel_us, read_trace(TRACES / f"{case}.json.gz").ops))
    return _row(case, H100, "source", predicted_us, measured_us)


def from_shapes(path: Path) -> dict:
    """Over the ops that have a formula."""
    workload = read_trace(path)
    gpu = named_gpu(workload.device_name or "")
    roofs = estimated_roofs(gpu)
    ops = [op for op in workload.ops if _kernel_us(op) and count(op.call)]
    predicted_us = sum(kernel_us(op.call, rate_format(op.call, "conv" in op.call.name, gpu), roofs, gpu) for op in ops)
    return _row(path.name.partition(".")[0], gpu, "recorded shapes", predicted_us, sum(map(_kernel_us, ops)))


def _kernel_us(op: Op) -> float:
    return sum(kernel.duration_us for kernel in op.kernels if kernel.kind == "kernel")


def _row(case: str, gpu: Gpu, origin: str, predicted_us: float, measured_us: float) -> dict:
    times = {"predicted_us": round(predicted_us, 1), "measured_us": round(measured_us, 1)}
    return {"case": case, "gpu": gpu.name, "from": origin, **times, "error": round(predicted_us / measured_us - 1, 4)}


def markdown(results: dict) -> str:
    """The table in docs/speed.md, from the saved JSON."""
    lines = ["| Trace | GPU | Predicted from | Measured | Predicted | Error |", "|---|---|---|---:|---:|---:|"]
    lines += [
        f"| `{row['case']}` | {row['gpu']} | {row['from']} | {row['measured_us'] / 1e3:.2f} ms "
        f"| {row['predicted_us'] / 1e3:.2f} ms | {row['error']:+.1%} |"
        for row in results["rows"]
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "results", metavar="DIR")
    parser.add_argument("more", type=Path, nargs="*", metavar="TRACE", help="more traces with shapes, of any card")
    args = parser.parse_args()
    traces = [*(TRACES / f"{case}.json.gz" for case in OTHER_TRACES), *args.more]
    results = {
        "gpu": H100.driver_names[0],
        "versions": {name: version(name) for name in ("torch", "transformers")},
        "command": " ".join(["python benchmarks/prediction.py", *(path.name for path in args.more)]),
        "rows": [*map(from_source, WORKLOADS), *map(from_shapes, traces)],
    }
    save(results, args.results / "prediction.json")
    print(markdown(results))


if __name__ == "__main__":
    main()
