"""From a model to a proven plan, and from a stored plan back to a faster model."""

import hashlib
import importlib.metadata
import math
import re
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from typing import Any, cast

import torch

from ceiling_scout.compat.dynamo import UserCompile
from ceiling_scout.compat.transformers import note_output_capturing_hooks
from ceiling_scout.hardware.measure import software_stack
from ceiling_scout.hardware.timer import Timing
from ceiling_scout.optimizer import distributed
from ceiling_scout.optimizer.hooks import users_hooks_off
from ceiling_scout.optimizer.install import RemediedForward, plan_of
from ceiling_scout.optimizer.pipeline import known_remedies, make_remedies
from ceiling_scout.optimizer.remedy import model_device
from ceiling_scout.optimizer.search.generation import Shortener
from ceiling_scout.optimizer.search.strategy import Search
from ceiling_scout.optimizer.search.stream import Stream, stream_of
from ceiling_scout.optimizer.search.trials import WARMUP_CALLS, Trials, is_faster
from ceiling_scout.optimizer.verify.checker import AccuracyChecker, DifferentResults, tolerance_of
from ceiling_scout.optimizer.verify.snapshot import RandomState, preserved
from ceiling_scout.schema.plan import ModelIdentity, PlanRecord
from ceiling_scout.utils.errors import ScoutError
from ceiling_scout.utils.stages import Stages
from ceiling_scout.utils.text import did_you_mean

SEARCH_STAGES = 5  # two here, and three in `Search.run`


def find_plan(
    model: torch.nn.Module,
    step: Callable[..., Any],
    optimizer: torch.optim.Optimizer | None,
    batches: Iterable[Any] | None,
    allowed: Collection[str],
    budget_s: float,
    progress: Stages,
) -> tuple[PlanRecord, RemediedForward | None]:
    """Leaves the model as it was; the returned `forward` is warm and ready to be installed."""
    distributed.check_searchable(model)
    compiled = _checked(model)
    model, started_s, optimizer = compiled.model, time.monotonic(), _unwrapped(optimizer)
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        raise ScoutError("Some of this model's weights are on the meta device. Load them all onto one device first.")
    before_loading = RandomState()  # a loader that shuffles draws a seed
    stream = stream_of(step, batches)
    before_loading.restore()
    stream.spares_cudnn = stream.is_uneven and not compiled
    with ExitStack() as held:
        held.enter_context(compiled.suspended())
        progress.begin("Running the step in a wider float type, to check results against")
        trials, notes = _trials(model, stream, optimizer, held)
        search = Search(trials, optimizer, allowed, started_s, budget_s, progress)
        with ExitStack() as unless_kept:
            unless_kept.callback(search.forget)
            try:
                search.run()
                progress.begin("Timing the result")
                forward, before, after, error = _proven(search, compiled)
            except torch.OutOfMemoryError as failure:
                raise ScoutError(
                    "The GPU ran out of memory during the search. "
                    "Free some, or optimize with a smaller batch: the plan holds for any size."
                ) from failure
            if forward:
                unless_kept.pop_all()
        put_hooks_back = note_output_capturing_hooks(model)
    eager_error = max(checker.eager_error for checker in trials.checkers)
    saved_s = (before.median_us - after.median_us) / 1e6
    if not forward:
        notes += search.advice
    else:
        put_hooks_back()  # the traces are of a model that has them
        notes += forward.notices.reasons
        forward.notices.is_quiet = False
        distributed.watch_for_sharding(forward)
    stack = software_stack(model_device(model).type)
    record = PlanRecord(
        model=identify(model),
        device=stack.pop("device"),
        versions=stack | _library_versions(),
        batches=len(search.eager_trials.stream.steps),
        baseline="torch.compile" if compiled else "eager",
        before_us=before.median_us,
        after_us=after.median_us,
        spread_us=after.spread_us,
        speedup=before.median_us / after.median_us,
        error=error if forward else eager_error,
        eager_error=eager_error,
        reference_dtype=str(trials.checkers[0].dtype).removeprefix("torch."),
        tolerance=tolerance_of(forward) if forward else 0.0,
        remedies=search.kept(forward) if forward else [],
        rejected=search.rejected(),
        notes=[*after.warnings, *notes],
        search_s=time.monotonic() - started_s,
        compile_s=search.compile_s if forward else None,
        payback_steps=math.ceil(search.compile_s / saved_s) if forward else None,
    )
    return record, forward


def _trials(
    model: torch.nn.Module, stream: Stream, optimizer: torch.optim.Optimizer | None, held: ExitStack
) -> tuple[Trials, list[str]]:
    """With the user's hooks switched off, unless the step cannot do without them. `held` then puts everything back."""

    def prepared(stack: ExitStack) -> Trials:
        snapshot = stack.enter_context(preserved(model, optimizer))
        shortened = Shortener(None if optimizer else model)
        checkers = [AccuracyChecker(model, shortened(step), snapshot) for step in stream.to_check]
        stream.short_steps = list(map(shortened, stream.steps)) if shortened.has_cut else None
        return Trials(model, stream, checkers, snapshot)

    muted = 0
    try:
        with ExitStack() as stack:
            muted = stack.enter_context(users_hooks_off(model))
            trials = prepared(stack)
            held.enter_context(stack.pop_all())
    except Exception:
        if not muted:
            raise
    else:
        note = (
            f"Your hooks ({muted}) were off during the search. They run as before now, and may cost some of the gain."
        )
        return trials, [note] if muted else []
    return prepared(held), ["The step needs your hooks, so they ran in each step of the search."]


def _proven(search: Search, compiled: UserCompile) -> tuple[RemediedForward | None, Timing, Timing, float]:
    eager, forward = search.model.forward, search.winner()
    for _ in range(WARMUP_CALLS if compiled else 0):
        search.eager_trials.run(eager, compiled.resumed)
    try:
        before, after, error = search.prove(forward or eager, compiled.resumed)
        if not forward or (is_faster(after, before) and after.median_us < before.median_us):
            return forward, before, after if forward else before, error
        failure = (
            "the model's own torch.compile is as fast" if compiled else "its gain did not hold in the final timing"
        )
    except DifferentResults as difference:
        before, after, error = search.prove(eager, compiled.resumed)
        failure = f"in the final check, {difference}"
    cast(RemediedForward, forward).retire()
    search.reasons |= dict.fromkeys(search.recipe, failure)
    search.recipe = frozenset()
    return None, before, before, error


def follow_plan(
    model: torch.nn.Module, record: PlanRecord, optimizer: torch.optim.Optimizer | None
) -> tuple[RemediedForward | None, list[str]]:
    """The plan's `forward` for this model, and what the user should know about using it here."""
    given, compiled = model, _checked(distributed.within_ddp(model))
    model, optimizer = compiled.model, _unwrapped(optimizer)
    ours, cautions, options = identify(model), [], {}
    if ours.fingerprint != record.model.fingerprint and ours.architecture != record.model.architecture:
        raise ScoutError(
            f"This plan is for a {record.model.name} of {record.model.parameters:,} parameters, and this "
            f"{ours.name} of {ours.parameters:,} differs in modules, shapes or dtypes. Run optimize on it."
        )
    if ours.fingerprint != record.model.fingerprint:
        cautions.append("This plan was proven on a model of other sizes; here its gain may differ.")
    is_sharded = distributed.is_sharded(model)
    for remedy in record.remedies:
        name = remedy.name.strip().casefold()
        if name not in known_remedies():
            hint = did_you_mean(name, known_remedies()) or " Upgrade Ceiling Scout, or run optimize again."
            raise ScoutError(f"The plan names an unknown remedy, {name!r}.{hint}")
        unfit = known_remedies()[name].unfit_for_fsdp if is_sharded else None
        if reason := unfit or make_remedies([name], model, optimizer)[0].unsupported_reason():
            cautions.append(f"Leaving out {name}: {reason}.")
        else:
            options[name] = remedy.options
    device = software_stack(model_device(model).type)["device"]
    if device != record.device:
        cautions.append(f"This plan was proven on {record.device}; on {device} its gain may differ.")
    with compiled.suspended():
        forward = RemediedForward(model, options, strict=False, optimizer=optimizer, options=options)
    if not options:
        return None, cautions
    distributed.watch_for_sharding(forward)
    if distributed.within_ddp(given) is not given:  # the plan also takes the place of a compile around the wrapper
        forward.installation.enter_context(UserCompile(given).suspended())
    return forward, cautions


def identify(model: torch.nn.Module) -> ModelIdentity:
    modules = [f"{name} {distributed.own_class(module).__name__}" for name, module in model.named_modules()]
    parameters = [f"{name} {list(parameter.shape)} {parameter.dtype}" for name, parameter in model.named_parameters()]
    typed = [f"{name} {parameter.ndim} {parameter.dtype}" for name, parameter in model.named_parameters()]
    kinds = sorted({re.sub(r"(?<![^.])\d+(?=[. ])", "N", line) for line in modules + typed})
    return ModelIdentity(
        name=distributed.own_class(model).__name__,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        fingerprint=_digest(modules + parameters),
        architecture=_digest(kinds),
    )


def _digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def _unwrapped(optimizer: torch.optim.Optimizer | None) -> torch.optim.Optimizer | None:
    """Accelerate and Lightning hand out wrappers that pass each step on."""
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise ScoutError(f"The optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer


def _checked(model: torch.nn.Module) -> UserCompile:
    if not isinstance(model, torch.nn.Module):
        raise ScoutError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    compiled = UserCompile(model)
    if plan_of(model := compiled.model):
        raise ScoutError("This model already runs a plan. Call undo() on that plan first.")
    if isinstance(model, torch.jit.ScriptModule):
        raise ScoutError("A TorchScript model cannot be rewritten. Pass the torch.nn.Module that it was made from.")
    if any(torch.nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ScoutError("This model has lazy parameters with no shape yet. Call it once first.")
    distributed.check_wrappers(model)
    return compiled


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in ("ceiling-scout", "triton", "transformers"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
