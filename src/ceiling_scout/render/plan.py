"""A plan on one screen: the gain, the error, and what became of each remedy."""

import re
from typing import TextIO

from rich.text import Text

from ceiling_scout.render.screen import Screen, styled
from ceiling_scout.schema.plan import PlanRecord
from ceiling_scout.utils.text import duration

# Reasons to drop a remedy that the user can act on. A plan stores its reasons as text alone.
_WORTH_SHOWING = re.compile(
    "it would make the step|it failed with|it changed the results|in the final (check|timing)"
    "|time budget|could trace no part|own torch.compile is as fast|--allow padding"
)


def plan_answer(plan: PlanRecord) -> list[list[Text | str]]:
    """Paragraphs, which the page shows too."""
    if not plan.remedies:
        unchanged = f": the model is unchanged, at {duration(plan.before_us)} a step (measured) on {plan.device}."
        return [[styled("No remedy was kept", "bold"), unchanged]]
    gain: list[Text | str] = [
        styled(f"{plan.speedup:.2f}x faster", "bold green"),
        f": {duration(plan.before_us)} before, {duration(plan.after_us)} ±{duration(plan.spread_us / 2)} after",
        f" (measured{f' over {plan.batches} batches' if plan.batches > 1 else ''}) on {plan.device}.",
        " That is over the model's own torch.compile." if plan.baseline != "eager" else "",
        f" {plan.payback_steps:,} steps repay {plan.compile_s:.0f} s of compiling." if plan.payback_steps else "",
    ]
    verdict = f"Lower precision, within its tolerance of {plan.tolerance:.2g}" if plan.tolerance else "Same results"
    errors = f"the error against {plan.reference_dtype} is {plan.error:.2g}, and eager's is {plan.eager_error:.2g}"
    return [gain, [f"{verdict}: {errors}."]]


def print_plan(plan: PlanRecord, *, next_command: str, verbose: bool = False, file: TextIO | None = None) -> None:
    screen = Screen(file)
    for parts in plan_answer(plan):
        screen.paragraph(*parts)
    screen.line()
    by_reason: dict[str, list[str]] = {}
    shown = [each for each in plan.rejected if verbose or _WORTH_SHOWING.search(each.reason)]
    for rejected in shown:
        by_reason.setdefault(rejected.reason, []).append(rejected.name)
    alone = {names[0]: reason for reason, names in by_reason.items() if len(names) == 1}
    width = max(map(len, [*(remedy.name for remedy in plan.remedies), *alone]), default=0)
    for remedy in plan.remedies:
        gain = "not timed apart" if remedy.gain is None else f"{remedy.gain:.2f}x"
        screen.paragraph(f"{gain}: {remedy.change}", lead=styled(f"  kept     {remedy.name:{width}}  ", "green"))
    for name, reason in alone.items():
        screen.paragraph(reason, lead=styled(f"  dropped  {name:{width}}  ", "dim"))
    for reason, names in by_reason.items():
        if len(names) > 1:
            screen.paragraph(f"{', '.join(names)} (for each, {reason})", lead=styled("  dropped  ", "dim"))
    if hidden := len(plan.rejected) - len(shown):
        counted = f"{hidden}{' more' * bool(shown)} {'remedy' if hidden == 1 else 'remedies'}"
        where = "The plan's `rejected` says why, and so does --verbose (verbose=True)."
        screen.paragraph(styled(f"{counted}. {where}", "dim"), lead=styled("  dropped  ", "dim"))
    screen.notes(plan.notes)
    screen.next_command(next_command)
