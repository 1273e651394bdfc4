import itertools
from collections import Counter
from collections.abc import Iterator

from ceiling_scout import catalog
from ceiling_scout.analysis.evidence import Evidence
from ceiling_scout.analysis.findings._wording import counted
from ceiling_scout.analysis.op_stats import Row
from ceiling_scout.analysis.rule import Claim, Rule
from ceiling_scout.utils.text import duration

# Our kernels' time, as that of so many passes over the scan's output in 16 bits.
PASSES = {"forward": 12, "backward": 40}

_FIX = "plan = ceiling_scout.optimize(model, step)  # or install fla for the delta rule, mamba-ssm for Mamba-2"


def detect(evidence: Evidence) -> Iterator[Claim]:
    ops, row_of, roofs = evidence.workload.ops, evidence.row_of, evidence.roofs
    if not roofs or not (decays := _pairwise_decays(evidence.rows)):
        return
    on_decays = {row for row in evidence.rows if any(tensor.shape in decays for tensor in row.tensors)}
    projections = [place for place, row in enumerate(row_of) if row.gemm and not row.is_batched]
    saved_us: dict[Row, float] = Counter()  # type: ignore[assignment]
    now_us, scans, is_delta_rule = 0.0, 0, False
    for before, after in itertools.pairwise(projections):
        if on_decays.isdisjoint(row_of[before:after]):
            continue
        inside = [place for place in range(before, after) if _is_by_head(row_of[place])]
        times_us = [
            (row_of[place], sum(kernel.duration_us for kernel in ops[place].kernels))
            for place in range(inside[0], inside[-1] + 1)
        ]
        phase, total_us = ops[inside[0]].phase, sum(us for _, us in times_us)
        # The projection of the scan's output. Its GEMMs of the backward pass have the same three sides.
        gemm = row_of[before if phase == "backward" else after].gemm
        assert gemm
        values = gemm.m * gemm.k if phase == "forward" else max(gemm.m * gemm.k, gemm.k * gemm.n)
        if (ours_us := PASSES.get(phase, 0) * roofs.memory_us(2 * values)) < total_us:
            for row, us in times_us:
                saved_us[row] += us * (1 - ours_us / total_us)
            now_us, scans = now_us + total_us, scans + (phase == "forward")
            is_delta_rule |= any("triangular" in row.name or row.name == "triu" for row, _ in times_us)
    if scans:
        steps, name = evidence.timeline.steps, "The gated delta rule" if is_delta_rule else "Mamba-2's scan"
        yield Claim(
            title="Use a fused scan",
            why=f"{name} runs as plain PyTorch ops in {counted(max(1, round(scans / steps)), 'place')}, as transformers "
            f"does when no kernel package is installed: {duration(now_us / steps)}.",
            fix=f"Put kernels in its place:\n{_FIX}",
            device_us=dict(saved_us),
            pattern=catalog.LINEAR_SCAN,
        )


def _pairwise_decays(rows: list[Row]) -> set[tuple[int, ...]]:
    """Shapes (batch, heads, chunks, size, size) that are exponentiated, where the log decays were summed by chunk."""

    def shapes(name: str) -> set[tuple[int, ...]]:
        return {row.tensors[0].shape for row in rows if row.name == name and row.tensors}

    return {(*shape, shape[-1]) for shape in shapes("cumsum") if len(shape) == 4} & shapes("exp")


def _is_by_head(row: Row) -> bool:
    return row.family != "conv" and (row.is_batched or any(len(tensor.shape) >= 4 for tensor in row.tensors))


RULE = Rule(
    code="scan-fallback",
    summary="A Mamba-2 scan or gated delta rule runs as plain PyTorch ops.",
    cause="Without mamba-ssm or fla, transformers falls back to float32 ops that write a decay for each pair of tokens "
    "in a chunk, and much else, to memory. A fused scan keeps all that, and the state, on the chip.",
    test="Values are summed along chunks for each head, and a square of each chunk's size is exponentiated.",
    saving="The time of the ops on heads between the projections around it, less that of our kernels.",
    fix=f"Put kernels in its place.\n{_FIX}",
    derive="attention-traffic",
    reading="nemotron-h",
    detect=detect,
    gpu_only=False,
)
