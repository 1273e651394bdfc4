"""Two runs on one screen."""

import shlex
from typing import TextIO

from rich.text import Text

from ceiling_scout.render.screen import Screen, styled
from ceiling_scout.schema.comparison import Comparison, Measure
from ceiling_scout.schema.report import Finding, op_label
from ceiling_scout.utils.text import duration

OPS_SHOWN = 10
FINDINGS_SHOWN = 3  # of those that grew, and of those that shrank
MIN_SHOWN = 0.001  # of the device's time
MIN_EXPLAINED = 0.5  # of the change, for a finding to be called its cause
_MEASURES = {"step_us": "step time", "step_gpu_us": "device time"}


def print_diff(comparison: Comparison, *, next_command: str, file: TextIO | None = None) -> None:
    screen = Screen(file)
    _step(screen, comparison)
    if comparison.before.step_gpu_us or comparison.after.step_gpu_us:
        _device(screen, comparison)
    _cause(screen, comparison)
    if comparison.before.step_gpu_us or comparison.after.step_gpu_us:
        _ops(screen, comparison, OPS_SHOWN)
    _findings(screen, comparison)
    screen.notes(comparison.notes)
    screen.next_command(next_command)


def print_check(comparison: Comparison, *, file: TextIO | None = None) -> None:
    screen = Screen(file)
    outcome = styled("FAIL", "bold red") if comparison.slower else styled("PASS", "bold green")
    screen.paragraph(
        outcome, f": the run is {'slower' if comparison.slower else 'not clearly slower'} than the baseline."
    )
    for measure in comparison.measures:
        screen.paragraph(_measure(measure, comparison), lead="  ")
    if comparison.slower:
        _cause(screen, comparison)
        _ops(screen, comparison, OPS_SHOWN // 2)
    screen.notes(comparison.notes)
    screen.next_command(shlex.join(["ceiling-scout", "diff", comparison.before.source, comparison.after.source]))


def likely_cause(comparison: Comparison) -> tuple[str, Finding | None] | None:
    """A sentence on the finding that explains the change, and the finding itself if the second run still has it."""
    change_us = comparison.step_change_us or comparison.gpu_change_us
    suspects = comparison.worse if change_us > 0 else comparison.better
    cause = next((each for each in suspects if (each.step_saves_us or 0) >= MIN_EXPLAINED * abs(change_us)), None)
    if cause is None:
        return None
    if change_us > 0:
        return f"The likely cause: {cause.why}", cause
    return f"The likely cause, in the first run: {cause.why}", None


def idle_change_us(comparison: Comparison) -> float | None:
    before_us, after_us = comparison.before.step_idle_us, comparison.after.step_idle_us
    return None if comparison.step_change_us is None or before_us is None or after_us is None else after_us - before_us


def idle_as_cause(comparison: Comparison) -> str:
    """A sentence, if idle time changed more than device time did."""
    idle_us = idle_change_us(comparison)
    if not idle_us or abs(idle_us) <= abs(comparison.gpu_change_us):
        return ""
    return f"Idle time accounts for {signed(idle_us)} of {signed(comparison.step_change_us or 0)}: {_idle(comparison)}."


def _idle(comparison: Comparison) -> str:
    return " → ".join(duration(run.step_idle_us or 0) for run in (comparison.before, comparison.after))


def codes_alone(comparison: Comparison) -> list[str]:
    """Sentences for a diff of an earlier version, which has only its findings' codes."""
    if comparison.worse or comparison.better:
        return []
    codes = {"Findings gone": comparison.findings_gone, "New findings": comparison.findings_new}
    return [f"{words}: {', '.join(listed)}." for words, listed in codes.items() if listed]


def _cause(screen: Screen, comparison: Comparison) -> None:
    if cause := likely_cause(comparison):
        sentence, to_fix = cause
        screen.paragraph(sentence)
        if to_fix:
            _fix(screen, to_fix, indent=0)


def _fix(screen: Screen, finding: Finding, indent: int) -> None:
    advice, _, code = finding.fix.partition("\n")
    screen.paragraph(advice, lead=" " * indent)
    screen.code(code, indent=indent + 2)


def _findings(screen: Screen, comparison: Comparison) -> None:
    _, told = likely_cause(comparison) or ("", None)
    for heading, findings in (("New or worse", comparison.worse), ("Gone or better", comparison.better)):
        if findings:
            screen.line()
            of = f" ({FINDINGS_SHOWN} of {len(findings)})" * (len(findings) > FINDINGS_SHOWN)
            screen.line(styled(f"{heading}{of}", "bold"))
        for finding in findings[:FINDINGS_SHOWN]:
            worth = f": worth {duration(finding.step_saves_us)} a step" if finding.step_saves_us else ""
            screen.paragraph(f"{finding.title}{worth} ", styled(f"[{finding.code}]", "dim"), lead="  ")
            if findings is comparison.worse and finding is not told:
                screen.paragraph(finding.why, lead="    ")
                _fix(screen, finding, indent=4)
    for sentence in codes_alone(comparison):
        screen.paragraph(sentence)


def _step(screen: Screen, comparison: Comparison) -> None:
    before, after = comparison.before, comparison.after
    if comparison.step_change_us is not None and before.step_us and after.step_us:
        within = f", within the noise of {duration(comparison.noise_us)}"
        noisy = abs(comparison.step_change_us) <= comparison.noise_us and comparison.step_change_us
        screen.paragraph(
            "The step: ", styled(from_to(before.step_us, after.step_us), "bold"), within if noisy else "", "."
        )


def _device(screen: Screen, comparison: Comparison) -> None:
    device = f"Device time: {from_to(comparison.before.step_gpu_us, comparison.after.step_gpu_us)}."
    if cause := idle_as_cause(comparison):
        screen.paragraph(f"{cause} {device}")
    else:
        screen.paragraph(device, "" if idle_change_us(comparison) is None else f" Idle: {_idle(comparison)}.")


def _ops(screen: Screen, comparison: Comparison, most: int) -> None:
    least_us = MIN_SHOWN * max(comparison.before.step_gpu_us, comparison.after.step_gpu_us)
    changed = [op for op in comparison.ops if abs(op.change_us) >= least_us]
    screen.line()
    if not changed:
        screen.line("No op's time changed by more than a thousandth of the device's.")
        return
    rows: list[list[Text | str]] = [
        [
            op_label(op.name, op.shapes),
            duration(op.before_us) if op.calls_before else "-",
            styled(signed(op.change_us), "red" if op.change_us > 0 else "green"),
            op.why,
        ]
        for op in changed[:most]
    ]
    screen.table((f"{len(rows)} of {len(changed)} changes, per step", "before", "change", "why"), rows, align="<>><")


def _measure(measure: Measure, comparison: Comparison) -> str:
    before, after = (getattr(run, measure.name) for run in (comparison.before, comparison.after))
    limit = f"threshold {comparison.threshold * 100:g}%, noise {duration(measure.noise_us)}"
    return f"{_MEASURES[measure.name]}: {from_to(before, after)}; {limit}"


def from_to(before_us: float, after_us: float) -> str:
    share = f" ({after_us / before_us - 1:+.1%})" if before_us else ""
    return f"{duration(before_us)} → {duration(after_us)}{share}"


def signed(us: float) -> str:
    return ("+" if us > 0 else "") + duration(us)
