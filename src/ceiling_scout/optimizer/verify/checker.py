"""Same results: against a run in a wider type, each output, gradient and buffer errs at most twice as much as eager's.

A remedy that lowers precision may instead err by the tolerance that it states.
"""

import functools
import gc
import math
import re
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from ceiling_scout.compat.patches import backward_within
from ceiling_scout.optimizer.install import remedied_within
from ceiling_scout.optimizer.remedy import Runnable, model_device
from ceiling_scout.optimizer.verify.reference import reference_dtype, widened
from ceiling_scout.optimizer.verify.routing import Routing
from ceiling_scout.optimizer.verify.run import DeterministicRun, Inputs, Outcome, Step
from ceiling_scout.optimizer.verify.snapshot import Snapshot
from ceiling_scout.utils.errors import ScoutError
from ceiling_scout.utils.runtime import patch_attr
from ceiling_scout.utils.user_code import describe_failure

ERROR_FACTOR = 2
MIN_ROUNDING = 1.2e-6  # ten of float32's epsilon, which long sums made in that very type can come to
EAGER_RUNS = 3  # where its error varies, as with atomics
USELESS_ERROR = 0.3  # twice this would let almost anything pass
NOISY_GRADIENTS = 0.7  # up to here, as BatchNorm's are in 16 bits, torch's own kernels may still be tried
MOSTLY_ROUNDING = 0.2
FEW_VALUES, MAX_LUCK = 16, 4
_CHUNK = 2**24


class DifferentResults(Exception):
    pass


@dataclass(frozen=True)
class Distance:
    error: float  # both are Euclidean norms
    size: float


class AccuracyChecker:
    """Holds the reference run, in host memory, and eager's distance from it."""

    def __init__(self, model: torch.nn.Module, step: Step, snapshot: Snapshot) -> None:
        self._runner, self._snapshot, self._routing = DeterministicRun(model, step), snapshot, Routing()
        self.autocast: torch.dtype | None = None
        eager = self._results(self._settle(model.forward))
        self.dtype = reference_dtype(model, self.autocast)
        dtypes = {x.dtype for name, x in eager.items() if not _is_buffer(name)} | {x.dtype for x in _floats(model)}
        # Eager can be nearly exact by luck, so it is credited with that much error.
        self._rounding = max(MIN_ROUNDING, *(torch.finfo(each).eps / 2 for each in (*dtypes, self.autocast) if each))
        try:
            self._reference = self._run_wide(model, trains=any(map(_is_gradient, eager)))
            snapshot.restore()  # else optimizer state made in the wider type would stay
            torch.cuda.empty_cache()  # no later run has a use for blocks of those sizes
            self._eager = self._eagers_distances(model.forward, eager)
        except (RuntimeError, TypeError, ValueError, DifferentResults) as error:
            way_out = (
                "Optimize with a smaller batch: the plan holds for any size."
                if isinstance(error, torch.OutOfMemoryError)
                else "Leave that part out of the step, or pass a part of the model that does without it."
            )
            raise ScoutError(
                f"The step could not be run in {self.dtype} to check results ({describe_failure(error)}). {way_out}"
            ) from error
        self.eager_error = _overall(self._eager)
        self.can_judge_gradients = self.eager_error < USELESS_ERROR
        of_outputs = _overall({name: each for name, each in self._eager.items() if not _is_gradient(name)})
        if not (of_outputs < USELESS_ERROR and self.eager_error < NOISY_GRADIENTS):
            raise ScoutError(
                f"Eager's own results are {self.eager_error:.0%} off those in {self.dtype}, so no change could be "
                "shown to keep them. Check the step for overflow, and for randomness other than dropout. "
                "Give an nn.TransformerEncoder enable_nested_tensor=False."
            )

    @property
    def checks_what_is_timed(self) -> bool:
        """Not if dropout had to be switched off, or routing held: that makes another graph."""
        return not (self._runner.dropout_rates_zeroed or self._routing)

    def check(self, forward: Runnable, calls: int = 1) -> float:
        """The relative error after that many calls of the step. Raises DifferentResults if it is too large."""
        self._snapshot.serve_signals()
        self._snapshot.restore()
        for _ in range(calls - 1):
            self._run(forward)
        if calls > 1:
            self._snapshot.restore()
        results, remedied = self._run(forward), remedied_within(forward)
        if remedied and any(remedy.options.get("zeros") and remedy.summary() for remedy in remedied.remedies):
            results = {name: self._with_padding_filled(name, found) for name, found in results.items()}
        distances = self._distances(results)
        tolerance = tolerance_of(forward)
        for name, found in distances.items():
            eager = self._eager[name]
            by_luck = self._rounding * eager.size
            if eager.error > MOSTLY_ROUNDING * eager.size:  # close to zero, so a ratio of two errors would be chance
                by_luck = self._rounding * self._size_to_go_by(name)
            if _is_gradient(name) and (count := self._reference[name].numel()) < FEW_VALUES:
                # Of two errors in so few values, one is often twice the other.
                by_luck = max(by_luck, min(MAX_LUCK * eager.error, self._worst_error_of_a_value * math.sqrt(count)))
            tolerated = tolerance * self._size_to_go_by(name) if tolerance else 0
            if tolerance and found.error > tolerated and _error_over_calls(name, distances) <= tolerance:
                continue  # with INT4 weights, one token's logits in a few dozen err far more than the rest
            if not found.error <= max(ERROR_FACTOR * max(eager.error, by_luck), tolerated):
                scale = eager.size or 1
                limit = f"the tolerance is {tolerance:.2g}" if tolerance else f"eager's is {eager.error / scale:.2g}"
                raise DifferentResults(f"{name} has an error of {found.error / scale:.2g}, and {limit}")
        error = _overall(distances)
        if tolerance and not error <= max(tolerance, ERROR_FACTOR * self.eager_error):
            raise DifferentResults(f"the gradients have an error of {error:.2g}, and the tolerance is {tolerance:.2g}")
        return error

    def _run(self, forward: Runnable) -> dict[str, Tensor]:
        remedied = remedied_within(forward)
        if self._routing and remedied and remedied.needs_tracing:
            with patch_attr(remedied.rewriter, "prepare", self._routing.hold_in):
                return self._results(self._runner.run(forward))
        holding = self._routing.holding() if self._routing else None
        with backward_within(holding) if holding else nullcontext():  # a checkpointed layer routes again there
            return self._results(self._runner.run(forward, around_call=holding))

    def _with_padding_filled(self, name: str, found: Tensor) -> Tensor:
        """An output's rows of zeros are padding that the user has let go of."""
        reference = self._reference.get(name)
        if not name.startswith("output") or found.ndim < 3 or reference is None or reference.shape != found.shape:
            return found
        return torch.where(found.any(-1, keepdim=True), found, reference.to(found.device))

    def _eagers_distances(self, forward: Runnable, first: dict[str, Tensor]) -> dict[str, Distance]:
        runs = [] if self._routing else [self._distances(first)]
        first.clear()  # it can take gigabytes
        while len(runs) < 2 or (len(runs) < EAGER_RUNS and runs[0] != runs[1]):
            runs.append(self._distances(self._run(forward)))
            self._snapshot.restore()
        return {name: max((run[name] for run in runs), key=lambda each: each.error) for name in runs[0]}

    def _size_to_go_by(self, name: str) -> float:
        """A gradient can be zero but for rounding, as a key bias's is. It counts as no smaller than the average one."""
        if not _is_gradient(name):
            return self._eager[name].size
        return max(self._eager[name].size, self._typical_gradient * math.sqrt(self._reference[name].numel()))

    @functools.cached_property
    def _worst_error_of_a_value(self) -> float:
        """Eager's, as the root mean square over a gradient."""
        sizes = {name: each.numel() for name, each in self._reference.items() if _is_gradient(name) and each.numel()}
        return max((self._eager[name].error / math.sqrt(size) for name, size in sizes.items()), default=0)

    @functools.cached_property
    def _typical_gradient(self) -> float:
        names = list(filter(_is_gradient, self._reference))
        values = sum(self._reference[name].numel() for name in names)
        return math.hypot(*(self._eager[name].size for name in names)) / math.sqrt(values or 1)

    def _run_wide(self, model: torch.nn.Module, trains: bool) -> dict[str, Tensor]:
        def run(offloaded: bool) -> dict[str, Tensor]:
            self._snapshot.restore()
            with widened(model, self.dtype, offloaded, trains):
                outcome = self._runner.run(model.forward, around_call=self._routing.recording())
            return {name: x.cpu() for name, x in self._results(outcome).items()}

        with suppress(torch.OutOfMemoryError):  # left before the second try, since the error holds the first's tensors
            return run(offloaded=False)
        gc.collect()
        return run(offloaded=True)

    def _settle(self, forward: Runnable) -> Outcome:
        """Find how this step must be run so that two runs can be compared."""
        runner = self._runner
        called: list[torch.nn.Module] = []
        device = model_device(runner.model).type

        def note_call(module: torch.nn.Module, _: object) -> None:
            called.append(module)
            if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device).itemsize == 2:
                self.autocast = torch.get_autocast_dtype(device)

        with (
            register_module_forward_pre_hook(_refuse_ddp),
            register_module_forward_pre_hook(note_call),
            self._snapshot.first_step(),
        ):
            first = runner.run(forward, self._snapshot.add_arguments)
        if not first.model_inputs:
            names = {module: name for name, module in runner.model.named_modules()}
            part = next((f", such as its `{names[module]}`" for module in called if module in names), "")
            raise ScoutError(f"The step never calls the model. Pass the module whose forward() the step runs{part}.")
        runner.dropout_rates_zeroed = first.drew_random_numbers
        first = Outcome(model_inputs=first.model_inputs)  # its results can take gigabytes
        self._snapshot.restore()
        outcome = runner.run(forward)
        if not _same_tensors(first.model_inputs[0], outcome.model_inputs[0]):
            raise ScoutError(
                "The step gives the model a new batch each time. Have it take the batch as its argument, "
                "and pass the loader as batches=."
            )
        runner.in_eval_mode = outcome.drew_random_numbers
        if not any(x.is_floating_point() for x in (*outcome.returned.values(), *outcome.gradients.values())):
            runner.forced_inputs = outcome.model_inputs  # tokens or labels: compare the logits behind them
        if runner.in_eval_mode or runner.forced_inputs:
            self._snapshot.restore()
            outcome = runner.run(forward)
        if all(map(_is_buffer, self._results(outcome))):
            raise ScoutError("Neither the step nor the model returns floats to compare. Return the output or the loss.")
        return outcome

    def _results(self, outcome: Outcome) -> dict[str, Tensor]:
        found = outcome.returned | outcome.gradients | outcome.model_outputs
        floats = {name: tensor for name, tensor in found.items() if tensor.is_floating_point()}
        return floats | {name: x if x.is_floating_point() else x.double() for name, x in outcome.buffers.items()}

    def _distances(self, results: dict[str, Tensor]) -> dict[str, Distance]:
        for name in (name for name in results if _is_gradient(name) and name not in self._reference):
            raise DifferentResults(f"there is a {name}, where eager has none")
        for name, reference in self._reference.items():
            if name not in results or results[name].shape != reference.shape:
                raise DifferentResults(f"{name} is missing or has another shape")
        return {name: _distance(results[name], reference) for name, reference in self._reference.items()}


def tolerance_of(forward: Runnable) -> float:
    """The relative error that its remedies may add between them. One that has changed nothing may add none."""
    remedies = remedied.remedies if (remedied := remedied_within(forward)) else []
    return sum((remedy.tolerance for remedy in remedies if remedy.tolerance and remedy.summary()), 0.0)


def _refuse_ddp(module: torch.nn.Module, _: object) -> None:
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        raise ScoutError(
            "The step runs DistributedDataParallel, whose ranks would fall out of step in a search. "
            "Call the model itself in the step, or optimize it before wrapping it."
        )


def _is_gradient(name: str) -> bool:
    return name.startswith("gradient")


def _is_buffer(name: str) -> bool:
    return name.startswith("buffer")


def _floats(model: torch.nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.is_floating_point()]


def _same_tensors(first: Inputs, second: Inputs) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(tensor.nan_to_num(), second[name].nan_to_num()) for name, tensor in first.items()
    )


def _distance(found: Tensor, reference: Tensor) -> Distance:
    error = size = 0.0
    for ours, theirs in zip(found.reshape(-1).split(_CHUNK), reference.reshape(-1).split(_CHUNK), strict=True):
        theirs = theirs.to(ours.device).double()
        difference = theirs - ours
        if not math.isfinite(squares := float(difference @ difference)):
            masked = (theirs.isnan() & ours.isnan()) | (theirs.isinf() & (ours == theirs))  # such as logits at -inf
            difference, theirs = difference.masked_fill(masked, 0), theirs.masked_fill(masked, 0)
            squares = float(difference @ difference)
        error += squares
        size += float(theirs @ theirs)
    return Distance(math.sqrt(error), math.sqrt(size))


def _error_over_calls(name: str, distances: dict[str, Distance]) -> float:
    """Of that output in all the model's calls, taken as one long vector."""
    kind = functools.partial(re.sub, r"^output of call \d+", "")
    if kind(name) == name:
        return math.inf
    return _overall({other: each for other, each in distances.items() if kind(other) == kind(name) != other})


def _overall(distances: dict[str, Distance]) -> float:
    """The worse of the outputs' and the gradients' relative error, each taken as one long vector."""
    errors = []
    for of_gradients in (False, True):
        group = [
            distance
            for name, distance in distances.items()
            if _is_gradient(name) == of_gradients and not _is_buffer(name)
        ]
        error, size = (math.hypot(*(getattr(distance, part) for distance in group)) for part in ("error", "size"))
        errors.append(error / (size or 1))
    return max(errors, key=lambda error: math.inf if math.isnan(error) else error)
