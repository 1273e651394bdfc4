from collections import defaultdict
from collections.abc import Iterator

from ceiling_scout import catalog
from ceiling_scout.analysis.evidence import Evidence
from ceiling_scout.analysis.findings._scans import plain_scans
from ceiling_scout.analysis.findings._wording import counted
from ceiling_scout.analysis.op_stats import Row
from ceiling_scout.analysis.rule import Claim, Rule
from ceiling_scout.utils.text import duration

# Our kernels' time, as that of so many passes over the scan's output in 16 bits. Measured on an H200.
FORWARD_PASSES, BACKWARD_PASSES = 13, 66

_FIX = "plan = ceiling_scout.optimize(model, step)  # or install fla for the delta rule, mamba-ssm for Mamba-2"


def detect(evidence: Evidence) -> Iterator[Claim]:
    if not (roofs := evidence.roofs):
        return
    saved_us, now_us, count = defaultdict[Row, float](float), 0.0, 0
    for scan in plain_scans(evidence):
        times_us = [sum(kernel.duration_us for kernel in evidence.workload.ops[place].kernels) for place in scan.places]
        ours_us = (BACKWARD_PASSES if scan.is_backward else FORWARD_PASSES) * roofs.memory_us(2 * scan.values)
        if ours_us < (total_us := sum(times_us)):
            for place, us in zip(scan.places, times_us, strict=True):
                saved_us[evidence.row_of[place]] += us * (1 - ours_us / total_us)
            now_us, count = now_us + total_us, count + (not scan.is_backward)
    if count:
        is_delta_rule = any("triangular" in row.name or row.name == "triu" for row in saved_us)
        name, steps = "The gated delta rule" if is_delta_rule else "Mamba-2's scan", evidence.timeline.steps
        yield Claim(
            title="Use a fused scan",
            why=f"{name} runs as plain PyTorch ops in {counted(max(1, round(count / steps)), 'place')}, "
            f"as in transformers when no kernel package is installed: {duration(now_us / steps)}.",
            fix=f"Put kernels in its place:\n{_FIX}",
            device_us=dict(saved_us),
            pattern=catalog.LINEAR_SCAN,
        )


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
