"""Before and after: the sections of a comparison, and of a plan."""

import math
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from ceiling_scout.render.comparison import codes_alone, from_to, idle_as_cause, idle_change_us, likely_cause, signed
from ceiling_scout.render.page.sections import Cell, Figure, Section, Table, bar, op_cell, time_cell, waterfall
from ceiling_scout.render.plan import plan_answer
from ceiling_scout.schema.comparison import Comparison
from ceiling_scout.schema.plan import PlanRecord
from ceiling_scout.schema.report import op_label
from ceiling_scout.utils.text import duration

CHANGES_CHARTED = 8
MIN_SHARE = 0.001  # of the longer run, to get a bar
IDLE = "Idle time"


def comparison_sections(comparison: Comparison) -> Iterator[Section]:
    before, after = comparison.before, comparison.after
    answer = [f"Device time: {from_to(before.step_gpu_us, after.step_gpu_us)}."]
    if comparison.step_change_us is not None and before.step_us and after.step_us:
        noisy = 0 < abs(comparison.step_change_us) <= comparison.noise_us
        within = f", within the noise of {duration(comparison.noise_us)}" if noisy else ""
        answer.insert(0, f"The step: {from_to(before.step_us, after.step_us)}{within}.")
    if idle := idle_as_cause(comparison):
        answer.insert(1, idle)
    cause, to_fix = likely_cause(comparison) or ("", None)
    if cause:
        answer.append(cause)
    yield Section(
        "Before and after",
        answer,
        f"Per step, from {before.source} to {after.source}.",
        [_step_by_step(comparison)],
        first_fix=to_fix,
        subject=" → ".join(PurePath(run.source).name for run in (before, after)),
    )
    if comparison.worse:
        yield Section("New or worse", caption="Findings of the second run.", findings=comparison.worse)
    if comparison.better:
        yield Section("Gone or better", caption="Findings of the first run.", findings=comparison.better)
    if rows := _change_rows(comparison):
        yield Section("Changes", table=Table(["Op", "Before", "After", "Change", "Why"], rows))
    if notes := [*codes_alone(comparison), *comparison.notes]:
        yield Section("Notes", notes=notes)


def _change_rows(comparison: Comparison) -> list[list[Cell]]:
    changes = [
        (
            op_cell(op.name, op.shapes),
            op.before_us if op.calls_before else None,
            op.after_us if op.calls_after else None,
            op.change_us,
            op.why,
        )
        for op in comparison.ops
    ]
    if idle_us := idle_change_us(comparison):
        changes.append((IDLE, comparison.before.step_idle_us, comparison.after.step_idle_us, idle_us, "no kernel runs"))
    return [
        [label, time_cell(before_us), time_cell(after_us), Figure(signed(us), us), why]
        for label, before_us, after_us, us, why in sorted(changes, key=lambda change: -abs(change[3]))
    ]


def _step_by_step(comparison: Comparison) -> dict[str, Any]:
    """From one step to the other where they were timed alike, else from one's device time to the other's."""
    changes = [(op_label(op.name, op.shapes), op.change_us) for op in comparison.ops[:CHANGES_CHARTED]]
    if comparison.ops[CHANGES_CHARTED:]:
        changes.append(("All other ops", comparison.gpu_change_us - sum(us for _, us in changes)))
    runs = {"before": comparison.before, "after": comparison.after}
    totals = [(f"Device time {when}", run.step_gpu_us) for when, run in runs.items()]
    if (idle_us := idle_change_us(comparison)) is not None:
        totals = [
            (f"The step {when} (device time {duration(run.step_gpu_us)})", run.step_us or 0)
            for when, run in runs.items()
        ]
        changes.insert(0 if abs(idle_us) > abs(comparison.gpu_change_us) else len(changes), (IDLE, idle_us))
        changes.append(
            ("Overlap, and steps that differ", totals[1][1] - totals[0][1] - idle_us - comparison.gpu_change_us)
        )
    bars, now_us = [bar(totals[0][0], "total", 0, totals[0][1])], totals[0][1]
    for label, us in changes:
        if abs(us) > MIN_SHARE * max(total_us for _, total_us in totals):
            bars.append(bar(label, "loss" if us > 0 else "gain", now_us, now_us + us, "+" if us > 0 else "−"))
        now_us += us
    return waterfall([*bars, bar(totals[1][0], "total", 0, totals[1][1])])


def plan_sections(plan: PlanRecord) -> Iterator[Section]:
    answer = ["".join(map(str, parts)) for parts in plan_answer(plan)]
    charts = [_over_a_stream(plan)] if plan.remedies else []
    rows: list[list[Cell]] = [
        [each.name, "kept", Figure("-" if each.gain is None else f"{each.gain:.2f}x", each.gain), each.change]
        for each in plan.remedies
    ]
    rows += [[each.name, "dropped", Figure("-", None), each.reason] for each in plan.rejected]
    table = Table(["Remedy", "Outcome", "Gain", "What happened"], rows) if rows else None
    caption = f"For {plan.model.name}." + " A gain is the step without that remedy over the step with it." * bool(
        charts
    )
    yield Section("Plan", answer, caption, charts, table=table, notes=plan.notes, subject=plan.model.name)


def _over_a_stream(plan: PlanRecord) -> dict[str, Any]:
    """A step before and after. Compiling is paid once, so its share of a step falls with the length of the run."""
    bars = [bar(f"Before ({plan.baseline})", "total", 0, plan.before_us), bar("After", "settled", 0, plan.after_us)]
    if plan.payback_steps and plan.compile_s:
        first_decade = math.ceil(math.log10(plan.payback_steps))
        for steps in (10**first_decade, 10 ** (first_decade + 1)):
            mean_us = plan.after_us + plan.compile_s * 1e6 / steps
            bars.append(bar(f"Over {steps:,} steps, compiling included", "gain", 0, mean_us))
    return waterfall(bars)
