"""Add up many reports' totals, rows and findings. Figures for a step are means over the reports."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from ceiling_scout.analysis.sums import merged_row, sums, weighted
from ceiling_scout.schema.report import Finding, OpRow, Report, StageTime, Totals

Places = list[list[int]]  # for each report, where each of its rows went


def merged_totals(reports: Sequence[Report]) -> Totals:
    every = [report.totals for report in reports]
    working = [report.totals for report in reports if report.ops] or every  # an idle trace has no floor to lack
    stepping = [totals for totals in every if totals.step_us] or every
    clocks = {totals.step_clock for totals in stepping}
    return Totals(
        **sums(every, "kernel_count kernel_us gpu_busy_us span_us"),
        **sums(working, "floor_us fused_floor_us"),
        **sums(stepping, "steps"),
        **sums(stepping, "step_us step_spread_us step_busy_us step_fused_floor_us step_uncounted_us", len(stepping)),
        counted_share=weighted((totals.counted_share, totals.kernel_us) for totals in every),
        at_ceiling_share=weighted((totals.at_ceiling_share, totals.step_busy_us or 0) for totals in working),
        peak_memory_bytes=max((totals.peak_memory_bytes or 0 for totals in every), default=0) or None,
        step_clock=clocks.pop() if len(clocks) == 1 else "recording",
        **sums(stepping, "tokens_per_s samples_per_s mfu", len(stepping)),
    )


def merged_stages(reports: Sequence[Report]) -> list[StageTime]:
    groups: dict[str, list[StageTime]] = defaultdict(list)
    for stage in (stage for report in reports for stage in report.stages):
        groups[stage.stage].append(stage)
    fields = "step_calls step_us step_gpu_us step_tokens"
    return [replace(group[0], **sums(group, fields, len(reports))) for group in groups.values()]


def merged_rows(reports: Sequence[Report]) -> tuple[list[OpRow], Places]:
    """Rows judged against different GPUs stay apart."""
    groups: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    for number, report in enumerate(reports):
        for place, op in enumerate(report.ops):
            key = (report.device.judged_as, op.name, repr(op.shapes), repr(op.strides), op.dtype, op.roof, op.flag)
            groups[key, op.flops is None].append((number, place))
    ordered = sorted(groups.values(), key=lambda group: -sum(reports[n].ops[place].gpu_us for n, place in group))
    places = [[0] * len(report.ops) for report in reports]
    for merged_place, group in enumerate(ordered):
        for number, place in group:
            places[number][place] = merged_place
    mixed = len({report.device.judged_as for report in reports if report.ops}) > 1
    rows = []
    for group in ordered:
        row = merged_row([reports[number].ops[place] for number, place in group], len(reports))
        row.feeds = sorted({places[number][fed] for number, place in group for fed in reports[number].ops[place].feeds})
        if mixed:
            row.test = f"On {reports[group[0][0]].device.judged_as or 'an unknown GPU'}: {row.test}"
        rows.append(row)
    return rows, places


def merged_findings(reports: Sequence[Report], names: list[str], weights: list[float], places: Places) -> list[Finding]:
    """Ranks run side by side, so `weights` gives each one's share of its job's wall time."""
    groups: dict[Hashable, list[tuple[int, Finding]]] = defaultdict(list)
    for number, report in enumerate(reports):
        for finding in report.findings:
            groups[finding.code, finding.verdict, finding.title, finding.kernel].append((number, finding))
    merged = []
    for group in groups.values():
        number, largest = max(group, key=lambda pair: pair[1].saves_us)
        where = f"In {len(group)} of {len(reports)}, saving most in {names[number]}: " if len(reports) > 1 else ""
        merged.append(
            replace(
                largest,
                **sums([finding for _, finding in group], "step_saves_us step_adds_us", len(reports)),
                saves_us=sum(weights[n] * finding.saves_us for n, finding in group),
                why=where + largest.why,
                ops=sorted({places[n][place] for n, finding in group for place in finding.ops}),
            )
        )
    return merged


def merged_stragglers(findings: list[Finding], jobs: int) -> list[Finding]:
    """A schedule that repeats finds the same rank in each of its recordings."""
    groups: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.title].append(finding)
    return [
        replace(
            max(group, key=lambda finding: finding.saves_us),
            **sums(group, "saves_us"),
            **sums(group, "step_saves_us", jobs),
        )
        for group in groups.values()
    ]


def mean_of_all(values: Sequence[float | None]) -> float | None:
    return None if None in values else statistics.fmean(value or 0.0 for value in values)
