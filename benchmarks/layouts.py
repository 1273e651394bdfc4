"""Compare the layout model with three rows of Table 1 in Narayanan et al. (2021). Needs no GPU."""

import argparse
from pathlib import Path
from typing import NamedTuple

import msgspec

from ceiling_scout.hardware.gpus import named_gpu
from ceiling_scout.learn.deriving import derive
from ceiling_scout.predict.layouts import search_layouts
from ceiling_scout.schema.layouts import TrainingJob
from ceiling_scout.schema.stored import save

LENGTH, VOCABULARY = 2048, 51200


class Published(NamedTuple):
    hidden: int
    heads: int
    layers: int
    tensor: int
    pipeline: int
    gpus: int
    batch: int
    tflops: int  # for each GPU, recomputation included


TABLE_1 = (
    Published(2304, 24, 24, 1, 1, 32, 512, 137),
    Published(12288, 96, 80, 8, 8, 1536, 2304, 148),
    Published(25600, 160, 128, 8, 64, 3072, 3072, 163),
)


def compare(row: Published) -> dict:
    given = ("hidden", "layers", "gpus", "batch", "tflops")
    derivation = derive("training-flops", {name: str(getattr(row, name)) for name in given})
    paper = {step.symbol: step.value for step in derivation.steps}
    parameters = round(paper["parameters"])
    # The software of 2021: attention written out, every layer recomputed, and no sharded optimizer.
    job = TrainingJob(
        name=f"{parameters / 1e9:.1f}B",
        parameters=parameters,
        active_parameters=parameters,
        layers=row.layers,
        hidden=row.hidden,
        heads=row.heads,
        kv_heads=row.heads,
        head_size=row.hidden // row.heads,
        vocabulary=VOCABULARY,
        mlp_width=4 * row.hidden,
        gated_mlp=False,
        tied_embeddings=True,
        length=LENGTH,
        batch=row.batch,
        dtype="fp16",
        fused_attention=False,
        shard_optimizer=False,
    )
    cluster = [(named_gpu("A100"), row.gpus)]

    def of_its_time(layout) -> bool:
        return layout.recompute == "full" and layout.context == 1 and not layout.sequence_parallel

    def as_published(layout) -> bool:
        return of_its_time(layout) and (layout.tensor, layout.pipeline) == (row.tensor, row.pipeline)

    estimate = search_layouts(job, cluster, only=as_published).ranked[0]
    favourite = search_layouts(job, cluster, only=of_its_time).ranked[0]
    return {
        "case": job.name,
        "gpus": row.gpus,
        "published_us": paper["step"] * 1e6,
        "predicted_us": estimate.step_us,
        "error": estimate.step_us / (paper["step"] * 1e6) - 1,
        "estimate": estimate,
        "favourite": favourite,
    }


def markdown(results: dict) -> str:
    """The table in docs/speed.md, from the saved JSON."""
    lines = [
        "| Model | GPUs | Paper's TP, PP | Paper's step | Predicted | Error | Our first choice of TP, PP | Its step |",
        "|---|---:|---:|---:|---:|---:|---:|---:|",
    ]
    for row in results["rows"]:
        theirs, ours = row["estimate"]["layout"], row["favourite"]["layout"]
        lines.append(
            f"| {row['case']} | {row['gpus']} | {theirs['tensor']}, {theirs['pipeline']} "
            f"| {row['published_us'] / 1e6:.2f} s | {row['predicted_us'] / 1e6:.2f} s | {row['error']:+.1%} "
            f"| {ours['tensor']}, {ours['pipeline']} | {row['favourite']['step_us'] / 1e6:.2f} s |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results", metavar="DIR")
    rows = [compare(row) for row in TABLE_1]
    results = msgspec.to_builtins(
        {"gpu": "A100", "basis": "estimated", "command": "python benchmarks/layouts.py", "rows": rows}
    )
    save(results, parser.parse_args().results / "layouts.json")
    print(markdown(results))


if __name__ == "__main__":
    main()
