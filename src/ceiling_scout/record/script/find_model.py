"""Find, in a running script, the model worth tuning and a step that repeats its work on a real batch."""

import functools
import inspect
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ceiling_scout.record.script.calls import Call, as_step, outside_the_scripts_modes
from ceiling_scout.record.script.model_hooks import ModelHooks
from ceiling_scout.record.script.sorted_batches import shortened
from ceiling_scout.utils.errors import ScoutError
from ceiling_scout.utils.runtime import find_instances

MAX_PASSES = 4  # of a step with gradient accumulation; more would use up the search's budget
MAX_CALLS = 6  # that are kept as the search's batches
# The search would not see this, and would claim a gain that the script does not get.
_KEEPS_GRAPH = (
    "goes back through it with create_graph or retain_graph, which a plan would answer by recomputing its forward pass"
)
_SEVERAL_THREADS = "trains it on several threads, whose updates a search would undo"


@dataclass(frozen=True)
class FoundStep:
    model: Module
    step: Callable[[Call], Any]
    calls: list[Call]  # the step's batches, the latest first
    optimizer: Optimizer | None
    note: str


@dataclass
class _History:
    weights: int
    calls: int = 0
    updates: int = 0
    optimizer: Optimizer | None = None
    latest: Call | None = None
    trained: Call | None = None  # the latest that a backward pass went through
    recent: deque[Call] = field(default_factory=lambda: deque(maxlen=MAX_CALLS))
    batches: int = 0  # since the last update
    batches_a_step: int = 1
    keeps_graph: bool = False
    trainers: set[int] = field(default_factory=set)  # the threads whose calls a backward pass went through

    def saw_kept_graph(self) -> None:
        self.keeps_graph = True

    def settle(self) -> None:
        if self.latest and self.latest.seeds:
            self.trained, self.latest = self.latest, None
            self.batches += 1
            self.trainers.add(self.trained.thread)


class StepFinder:
    """Calls `deliver` once, between two steps, when the model is about to be called as it was before."""

    def __init__(self, skip: int, deliver: Callable[[FoundStep], None], fail: Callable[[Exception], None]) -> None:
        self._skip, self._deliver = max(skip, 1), deliver
        self._histories: dict[Module, _History] = {}
        self._expects_training = False
        self._hooks = ModelHooks(self._enter, fail)
        self._hooks.patches.enter_context(register_optimizer_step_post_hook(self._after_update))
        self._hooks.patches.callback(self._histories.clear)

    def _enter(self, model: Module, method: str, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        if model not in self._histories:
            self._histories[model] = _History(sum(weight.numel() for weight in Module.parameters(model)))
        history = self._histories[model]
        history.settle()
        is_onlooker = history.trained and history.trained.thread != threading.get_ident()
        if (self._expects_training or is_onlooker) and not torch.is_grad_enabled():
            return None
        call = Call(model, method, args, kwargs)
        if found := self._for_training(history, call) or self._without_optimizer(history, call):
            with self._hooks.traffic.alone_with(model), outside_the_scripts_modes():
                self._hooks.close()
                _agree_on_unread(found.calls)
                self._deliver(_with_shorter_batches(found))
            return None
        history.latest = call
        history.recent.appendleft(call)
        history.calls += 1
        return functools.partial(call.watch, on_kept_graph=history.saw_kept_graph)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        updated = {weight for group in optimizer.param_groups for weight in group["params"]}
        for model, history in self._histories.copy().items():  # another thread may add one
            history.settle()
            if history.batches and not updated.isdisjoint(Module.parameters(model)):
                # A fused optimizer is stepped even when a scaled loss has overflowed.
                history.updates += not getattr(optimizer, "found_inf", False)
                history.optimizer, history.batches_a_step, history.batches = optimizer, history.batches, 0

    def _for_training(self, history: _History, now: Call) -> FoundStep | None:
        call = history.trained
        if not call or history.batches or call.was_training != now.was_training:
            return None
        if call.thread != now.thread and len(history.trainers) == 1:  # the trainer may be in the middle of a step
            return None
        if not self._is_due(history, lambda each: each.updates):
            return None
        batches = min(history.batches_a_step, MAX_PASSES)
        passes = "a forward and backward pass" if batches == 1 else f"{batches} forward and backward passes"
        if batches < history.batches_a_step:
            passes += f" (the script makes {history.batches_a_step})"
        if _needs_closure(history.optimizer):
            return _found(history, call, passes, batches)
        return _found(history, call, f"{passes} and the optimizer's update", batches, history.optimizer)

    def _without_optimizer(self, history: _History, now: Call) -> FoundStep | None:
        generates = now.method == "generate"  # which is many calls in one, and may be the script's only one
        if self._expects_training or not (generates or self._is_due(history, lambda each: each.calls)):
            return None
        self._expects_training = bool(find_instances(Optimizer))
        if self._expects_training:
            return None
        trained = history.trained
        call = trained if trained and trained.was_training == now.was_training and not generates else now
        what = "a call of generate" if generates else "a forward and backward pass" if call.seeds else "a forward pass"
        return _found(history, call, what)

    def _is_due(self, history: _History, count: Callable[[_History], int]) -> bool:
        """Of the models that have been through their warm-up, the largest is taken."""
        ready = [each for each in self._histories.values() if count(each) >= self._skip]
        return history is max(ready, key=lambda each: each.weights, default=None)


def _found(history: _History, call: Call, what: str, batches: int = 1, optimizer: Optimizer | None = None) -> FoundStep:
    reason = _KEEPS_GRAPH if history.keeps_graph else call.unsupported_reason
    if reason := _SEVERAL_THREADS if len(history.trainers) > 1 else reason:
        raise ScoutError(f"The {type(call.model).__name__} was left as it is, since the script {reason}.")
    calls = [call, *(each for each in history.recent if each is not call and each.is_like(call))][:MAX_CALLS]
    return FoundStep(call.model, as_step(optimizer, batches), calls, optimizer, _note(what, calls))


def _agree_on_unread(calls: list[Call]) -> None:
    unread = set.intersection(*(each.unread for each in calls[1:] or calls))  # the first may be yet to be made
    for each in calls:
        each.unread = unread


def _with_shorter_batches(found: FoundStep) -> FoundStep:
    if not (shorter := shortened(found.calls)):
        return found
    calls = found.calls[: MAX_CALLS - len(shorter)]
    note = _note("a forward pass", calls)
    note += f" Its batches are sorted, the longest first, so {len(shorter)} shortened copies were timed too."
    return replace(found, calls=calls + shorter, note=note)


def _note(what: str, calls: list[Call]) -> str:
    timed = f"The step that was timed is {what}, on {len(calls)} of the script's batches."
    return f"{timed} The rest of its loop is not in it."


def _needs_closure(optimizer: Any) -> bool:
    """As L-BFGS does. Its update is the script's own code, and we are called in the middle of it."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
