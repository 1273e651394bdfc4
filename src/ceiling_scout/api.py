"""scout, optimize and apply."""

import os
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ceiling_scout.analysis.live import report_live
from ceiling_scout.analysis.settings import load_settings
from ceiling_scout.render.page.files import SUFFIXES, save_page, sections_of
from ceiling_scout.render.page.to_html import to_notebook
from ceiling_scout.render.plan import print_plan
from ceiling_scout.render.terminal import print_report
from ceiling_scout.schema import report as records
from ceiling_scout.schema import stored
from ceiling_scout.schema.plan import PLAN_SCHEMA, PlanRecord
from ceiling_scout.utils.errors import ScoutError, require
from ceiling_scout.utils.text import did_you_mean, printable, progress

if TYPE_CHECKING:
    import torch

_ALLOWABLE = ("tf32", "bf16", "fp8", "int4", "padding", "memory")


class Report(records.Report):
    """Has the fields of the JSON report, as attributes."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a page, Markdown or CSV if the name ends in .html, .md or .csv; else as JSON."""
        _save(self, Path(path))

    def _repr_html_(self) -> str:
        return to_notebook(sections_of([self]))


class Plan(PlanRecord, dict=True):
    """Has the fields of the JSON plan, as attributes."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """In the formats of `Report.save`. Only JSON can be applied."""
        _save(self, Path(path))

    def _repr_html_(self) -> str:
        return to_notebook(sections_of([self]))

    def undo(self) -> None:
        """Put back the model's `forward`, the optimizer's update and any process-wide setting."""
        vars(self).pop("_undo", lambda: None)()


def scout(
    step: Callable[[], Any],
    *,
    skip: int = 2,
    steps: int = 4,
    gpu: str | None = None,
    prove: bool = False,
    quiet: bool = False,
    shapes_from: Callable[[], Any] | None = None,
) -> Report:
    """Call `step` exactly `skip + 2 * steps` times: to warm up, under the profiler, and on the clock. Print the report.

    `gpu` names a datasheet to judge against, in place of this device's measured roofs.
    `prove` runs each finding's fix on random data of the real shapes, so that its saving is measured.
    `shapes_from` does the work of a CUDA graph that you captured earlier, without it. It is called once.
    """
    require("torch", extra="torch")
    from ceiling_scout.hardware.gpus import named_gpu
    from ceiling_scout.record.live.recorder import record_steps

    _check_step(step)
    if skip < 0 or steps < 1:
        raise ScoutError(f"skip must be 0 or more and steps 1 or more, not {skip} and {steps}.")
    named, settings = None if gpu is None else named_gpu(gpu), load_settings()
    start_s = time.monotonic()
    workload = record_steps(step, skip, steps, shapes_from)
    spent_s, tell = time.monotonic() - start_s, (lambda _: None) if quiet else progress
    judged = report_live(workload, named, settings, prove=prove, spent_s=spent_s, tell=tell)
    report = Report(**msgspec.structs.asdict(judged))
    if not quiet:
        print_report(report, next_command="plan = ceiling_scout.optimize(model, step)")
    return report


def optimize(
    model: "torch.nn.Module",
    step: Callable[..., Any],
    optimizer: "torch.optim.Optimizer | None" = None,
    allow: Iterable[str] = (),
    budget_s: float = 180,
    *,
    batches: Iterable[Any] | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> Plan:
    """Keep the remedies that make `step` faster with the same results, and apply them to `model` in place.

    With `batches`, a few are taken from it and the step is called as `step(batch)`; else as `step()`.
    Weights, buffers, gradients, optimizer state and random state end as they began, even after an error.
    `verbose` lists every remedy that was dropped.
    """
    plan = search(model, step, optimizer, allow, budget_s, quiet, batches)
    if not quiet:
        print_plan(plan, next_command='plan.save("plan.json")', verbose=verbose)
    return plan


def search(
    model: "torch.nn.Module",
    step: Callable[..., Any],
    optimizer: "torch.optim.Optimizer | None" = None,
    allow: Iterable[str] = (),
    budget_s: float = 180,
    quiet: bool = False,
    batches: Iterable[Any] | None = None,
) -> Plan:
    """`optimize` without its printed result, for commands that show it their own way."""
    require("torch", extra="torch")
    from ceiling_scout.optimizer.install import install
    from ceiling_scout.optimizer.plan import SEARCH_STAGES, find_plan
    from ceiling_scout.utils.stages import show_stages

    _check_step(step)
    allowed = check_search_settings(allow, budget_s)
    with show_stages(SEARCH_STAGES, quiet=quiet) as stages:
        record, forward = find_plan(model, step, optimizer, batches, allowed, budget_s, stages)
    return _plan(record, install(model, forward))


def apply(
    model: "torch.nn.Module",
    plan: "str | os.PathLike[str] | PlanRecord",
    optimizer: "torch.optim.Optimizer | None" = None,
) -> Plan:
    """Apply a saved plan to `model` in place, with no search. The first calls after it trace and compile."""
    require("torch", extra="torch")
    from ceiling_scout.optimizer.distributed import within_ddp
    from ceiling_scout.optimizer.install import install
    from ceiling_scout.optimizer.plan import follow_plan

    if not isinstance(plan, PlanRecord):
        plan = stored.load(Path(plan), PlanRecord, schema=PLAN_SCHEMA, noun="plan")
    forward, cautions = follow_plan(model, plan, optimizer)
    for caution in cautions:
        warnings.warn(printable(caution), stacklevel=2)
    return _plan(plan, install(within_ddp(model), forward))


def _save(record: Report | Plan, path: Path) -> None:
    if path.suffix.casefold() in SUFFIXES:
        save_page(path, record)
    else:
        stored.save(record, path)


def _plan(record: PlanRecord, undo: Callable[[], None]) -> Plan:
    plan = Plan(**msgspec.structs.asdict(record))
    vars(plan)["_undo"] = undo
    return plan


def _check_step(step: object) -> None:
    if not callable(step):
        raise ScoutError(f"The step must be a function that runs one iteration, not a {type(step).__name__}.")


def check_search_settings(allow: Iterable[str], budget_s: float) -> list[str]:
    """Returns the names in `allow`."""
    if not budget_s > 0:
        raise ScoutError(f"The budget must be a positive number of seconds, not {budget_s}.")
    names = ",".join([allow] if isinstance(allow, str) else allow).casefold().replace(",", " ").split()
    for name in names:
        if name not in _ALLOWABLE:
            raise ScoutError(f"Cannot allow {name!r}.{did_you_mean(name, _ALLOWABLE)} Known: {', '.join(_ALLOWABLE)}.")
    return names
