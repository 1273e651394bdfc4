"""The report on one screen: the answer first, then the fixes, then the ops behind them."""

from typing import TextIO

from rich.text import Text

from ceiling_scout.render.screen import Screen, styled
from ceiling_scout.schema.report import Finding, OpRow, Report, StageTime, Totals, Verdict, op_label
from ceiling_scout.schema.workload import PARTIAL_PEAK, Counters
from ceiling_scout.utils.text import duration, size

FINDINGS_IN_FULL = 3
FINDINGS_IN_BRIEF = 2
OPS_SHOWN = 5
NOTES_SHOWN = 2
HOLDERS_SHOWN = 3
FAMILIES_SHOWN = 5
# Of the step, for it to be called healthy.
MAX_IDLE = 0.2
MAX_UNCOUNTED = 0.02

_COLOURS: dict[Verdict, str] = {
    "not-counted": "dim",
    "use-library": "yellow",
    "custom-kernel": "magenta",
    "tune-cutlass": "blue",
    "at-ceiling": "green",
    "headroom": "",
}
_CLOCKS = {
    "timed": "measured",
    "corrected": "estimated",
    "marked": "profiled",
    "recording": "profiled",
    "predicted": "estimated",
}


def print_report(report: Report, *, next_command: str | None = None, file: TextIO | None = None) -> None:
    screen = Screen(file)
    screen.paragraph(*step_and_floor(report))
    if report.ops:
        screen.paragraph(*gap_and_ceiling(report))
    if stages := by_stage(report):
        screen.paragraph(stages)
    show_findings(screen, report.findings)
    if report.ops:
        screen.line()
        show_ops(screen, report)
    _notes(screen, report)
    screen.next_command(next_command or "ceiling-scout rule " + (report.findings[0].code if report.findings else ""))


def step_and_floor(report: Report) -> list[Text | str]:
    totals, device = report.totals, report.device
    if not report.ops or totals.step_us is None or totals.step_clock is None:
        step = f" A step takes {duration(totals.step_us or 0)} (profiled)." if totals.step_clock == "marked" else ""
        return [f"The recording spans {duration(totals.span_us)} and holds no work on a GPU.{step}"]
    spread = f" ±{duration(totals.step_spread_us / 2)}" if totals.step_spread_us else ""
    parts: list[Text | str] = [
        "The step takes ",
        _bold(duration(totals.step_us)),
        f"{spread} ({_CLOCKS[totals.step_clock]}) on {device.name or 'an unknown GPU'}. ",
    ]
    if whole_step_floor_us(totals) is None:
        why = "" if device.roofs_basis is None else ": most of its work is not counted"
        return [*parts, "Its floor is ", _bold("unknown"), f"{why}.", by_family(report)]
    other = f" of {device.judged_as}" if device.judged_as != device.name else ""
    parts += [
        "Its floor is ",
        _bold(duration(whole_step_floor_us(totals) or 0)),
        f" ({device.roofs_basis} roofs{other})",
    ]
    if (totals.step_uncounted_us or 0) >= 0.005 * totals.step_us:
        parts.append(f", leaving out {duration(totals.step_uncounted_us or 0)} of work that is not counted")
    return [*parts, "."]


def by_stage(report: Report) -> str:
    def described(stage: StageTime) -> str:
        rate = (
            f", {stage.step_tokens / stage.step_us * 1e6:,.0f} tokens/s" if stage.step_tokens and stage.step_us else ""
        )
        return f"{stage.stage} {duration(stage.step_us)} ({duration(stage.step_gpu_us)} busy{rate})"

    return f"By stage: {'; '.join(map(described, report.stages))}." if report.stages else ""


def throughput(totals: Totals) -> str:
    """With a trailing space, unless it is empty."""
    rates = ((totals.tokens_per_s, "tokens/s"), (totals.samples_per_s, "samples/s"))
    parts = [f"{rate:,.{0 if rate >= 10 else 2}f} {unit}" for rate, unit in rates if rate]
    parts += [f"MFU {totals.mfu:.1%}"] if totals.mfu else []
    return f"Throughput: {', '.join(parts)}. " if parts else ""


def by_family(report: Report) -> str:
    """With a leading space."""
    all_us = sum(each.step_gpu_us for each in report.families)
    named = [each for each in report.families if each.family and each.step_gpu_us >= 0.005 * all_us][:FAMILIES_SHOWN]
    shares = ", ".join(f"{each.family} {each.step_gpu_us / all_us:.0%}" for each in named)
    return f" Device time by family: {shares}." if named else ""


def whole_step_floor_us(totals: Totals) -> float | None:
    """The floor of less than half of the work says nothing about the step."""
    mostly_counted = (totals.step_uncounted_us or 0) <= (totals.step_busy_us or 0) / 2
    return totals.step_fused_floor_us if mostly_counted else None


def gap_and_ceiling(report: Report) -> list[Text | str]:
    totals, unit = report.totals, "CPU" if report.device.on_cpu else "GPU"
    parts = _gain(_main_findings(report.findings), totals)
    if totals.at_ceiling_share is not None and whole_step_floor_us(totals) is not None:
        parts += [_bold(f"{totals.at_ceiling_share:.0%}"), f" of {unit} time is at the ceiling already. "]
    if totals.step_us and totals.step_busy_us is not None and totals.step_busy_us < 0.9 * totals.step_us:
        idle = f"{1 - totals.step_busy_us / totals.step_us:.0%} of the step"
        parts.append(f"No op runs for {idle}." if report.device.on_cpu else f"The GPU is idle for {idle}.")
    return parts


def _gain(findings: list[Finding], totals: Totals) -> list[Text | str]:
    if not findings:
        if whole_step_floor_us(totals) is None:
            return ["No fix was found, but most of the work could not be judged. "]
        if (totals.step_uncounted_us or 0) > MAX_UNCOUNTED * (totals.step_us or 0):
            return ["No fix was found in the work that was counted. "]
        if (totals.step_busy_us or 0) < (1 - MAX_IDLE) * (totals.step_us or 0):
            return ["No fix was found, but the idle time is unexplained. "]
        if (totals.at_ceiling_share or 0) < 0.5:
            return ["No fix was found, though most of the time is short of the ceiling. "]
        return ["Nothing was found that is worth fixing. "]
    saved_us = sum(finding.step_adds_us or 0 for finding in findings)
    subject = ("One fix saves", "Two fixes save", "Three fixes save")[len(findings) - 1]
    basis = "a measured" if all(finding.basis == "measured" for finding in findings) else "an estimated"
    parts: list[Text | str] = [f"{subject} {basis} ", _bold(duration(saved_us))]
    if (floor_us := whole_step_floor_us(totals)) is not None and totals.step_us:
        gap_us = totals.step_us - floor_us
        if saved_us < gap_us:
            parts.append(f", {saved_us / gap_us:.0%} of the gap")
        elif any(finding.code == "fp32-matmul" for finding in findings):  # the one fix that raises a roof
            parts.append(", which would lower the floor too")
    return [*parts, ". "]


def _main_findings(findings: list[Finding]) -> list[Finding]:
    """The largest, passing over those that a larger one all but covers."""
    return [finding for finding in findings if not _is_covered(finding)][:FINDINGS_IN_FULL]


def _is_covered(finding: Finding) -> bool:
    return finding.step_adds_us is not None and finding.step_adds_us < 0.1 * (finding.step_saves_us or 0)


def show_findings(screen: Screen, findings: list[Finding]) -> None:
    main = _main_findings(findings)
    for rank, finding in enumerate(main, start=1):
        screen.line()
        screen.paragraph(*_heading(finding, "bold"), lead=f"{rank}. ")
        screen.paragraph(finding.why, f" At {finding.source}." if finding.source else "", lead="   ")
        advice, _, code = finding.fix.partition("\n")
        screen.paragraph(advice, lead="   ")
        screen.code(code, indent=5)
    others = [finding for finding in findings if finding not in main]
    if others:
        screen.line()
    for finding in others[:FINDINGS_IN_BRIEF]:
        screen.paragraph(*_heading(finding, ""), ", within the above" if _is_covered(finding) else "", lead=" + ")
    if (more := len(others) - FINDINGS_IN_BRIEF) > 0:
        screen.line(styled(f"   and {more} more in the JSON report", "dim"))


def _heading(finding: Finding, style: str) -> list[Text | str]:
    return [
        styled(f"{duration(finding.step_saves_us or finding.saves_us)}  {finding.title}", style),
        f"  {finding.code}, ",
        styled_verdict(finding.verdict),
        ", measured" if finding.basis == "measured" else "",
    ]


def show_ops(screen: Screen, report: Report) -> None:
    ops = sorted(report.ops, key=lambda op: -(op.step_gpu_us or 0))
    if any(op.measured for op in ops):
        header = (f"{min(OPS_SHOWN, len(ops))} of {len(ops)} ops", "time", "floor", "least", "DRAM", "of peak", "SM")
        screen.table(header, [_measured_cells(op) for op in ops[:OPS_SHOWN]], align="<>>>>>>", elastic=0)
        return
    screen.table(
        (f"{min(OPS_SHOWN, len(ops))} of {len(ops)} ops, per step", "calls", "time", "floor", "of roof", "verdict"),
        [_op_cells(op, label) for op, label in zip(ops, _labels(ops[:OPS_SHOWN]), strict=False)],
        align="<>>>><",
        elastic=0,
    )


def _measured_cells(op: OpRow) -> list[Text | str]:
    measured = op.measured or Counters()
    return [
        op_label(op.name, op.shapes),
        duration(op.gpu_us),
        "-" if op.floor_us is None else duration(op.floor_us),
        *("-" if count is None else size(count) for count in (op.bytes, measured.dram_bytes)),
        *("-" if share is None else f"{share:.0%}" for share in (measured.dram_share, measured.sm_share)),
    ]


def _labels(ops: list[OpRow]) -> list[str]:
    """Rows that would read alike get their phase or dtype, if that tells them apart."""
    labels = [op_label(op.name, op.shapes) + (f" +{op.variants - 1}" if op.variants > 1 else "") for op in ops]
    phases = [op.sites[0].phase if op.sites else None for op in ops]
    for details in (phases, [op.dtype for op in ops]):
        pairs = list(zip(labels, details, strict=True))
        labels = [
            f"{label}, {detail}" if detail and pairs.count((label, detail)) < labels.count(label) else label
            for label, detail in pairs
        ]
    return labels


def _op_cells(op: OpRow, label: str) -> list[Text | str]:
    calls = op.step_calls or 0
    return [
        label,
        f"{round(calls, 1):g}",
        duration(op.step_gpu_us or 0),
        "-" if op.floor_us is None else duration(op.floor_us / op.calls * calls),
        op.flag or ("-" if op.share_of_roof is None else f"{op.share_of_roof:.0%}"),
        styled_verdict(op.verdict),
    ]


def _notes(screen: Screen, report: Report) -> None:
    peak = report.totals.peak_memory_bytes
    rates = throughput(report.totals)
    if peak is not None or report.notes or rates:
        screen.line()
    if peak is None and rates:
        screen.paragraph(rates.rstrip())
    if peak is not None:
        holders = "; ".join(f"{size(holder.bytes)} {holder.name}" for holder in report.memory_holders[:HOLDERS_SHOWN])
        caveat = f" {PARTIAL_PEAK}" if PARTIAL_PEAK in report.notes else ""
        screen.paragraph(rates, f"Peak memory is {size(peak)}", f": {holders}." if holders else ".", caveat)
    notes = [note for note in report.notes if note != PARTIAL_PEAK]
    screen.notes(notes[:NOTES_SHOWN])
    if (more := len(notes) - NOTES_SHOWN) > 0:
        screen.line(styled(f"      and {more} more in the JSON report", "dim"))


def styled_verdict(verdict: Verdict) -> Text:
    return styled(verdict, _COLOURS[verdict])


def _bold(text: str) -> Text:
    return styled(text, "bold")
