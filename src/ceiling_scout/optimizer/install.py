"""Put remedies onto a model, and take them off. Parameters, hooks and `state_dict` stay as they were."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, cast

import torch

from ceiling_scout.compat.dynamo import UserCompile
from ceiling_scout.compat.torch import dispatch_stack_length, has_any_global_hook
from ceiling_scout.kernels.runtime.device import is_transformed
from ceiling_scout.optimizer.backend import Rewriter
from ceiling_scout.optimizer.pipeline import make_remedies
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.notices import Notices
from ceiling_scout.optimizer.tracer import Tracer, calling_rewriter


class RemediedForward:
    """Stands in for a model's `forward`. Unless `strict`, what fails to compile runs as it was written."""

    def __init__(
        self,
        model: torch.nn.Module,
        names: Iterable[str],
        *,
        strict: bool,
        optimizer: torch.optim.Optimizer | None = None,
        tracer: Tracer | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        functools.update_wrapper(self, model.forward, updated=())  # trainers read the signature to pick their inputs
        self.original = model.forward
        self.remedies = make_remedies(set(names), model, optimizer, options)
        self.notices = self.remedies[0].notices if self.remedies else Notices()
        self.rewriter, self.tracer = Rewriter(model, self.remedies, self.notices), tracer or Tracer(self.original)
        self.set_strict(strict)
        self.installation = ExitStack()  # held here, since it would unwind if the user let go of the plan
        self._wrap()

    def keep_only(self, names: Collection[str]) -> bool:
        """Drop remedies that have done nothing. False if what is built cannot do without one."""
        if any(remedy.name not in names and not remedy.goes_idle for remedy in self.rewriter.involved):
            return False
        for remedy in self.remedies:
            remedy.is_dropped = remedy.name not in names
        self.remedies[:] = [remedy for remedy in self.remedies if not remedy.is_dropped]
        self._wrap()
        return True

    def _wrap(self) -> None:
        self.needs_tracing = any(remedy.needs_tracing() for remedy in self.remedies)
        self._wrapped: Runnable = self._traced
        for remedy in self.remedies:
            self._wrapped = remedy.wrap(self._wrapped)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.needs_tracing and (reason := reason_not_to_trace()):
            self.notices.step_aside("The model runs", reason)
            return self.original(*args, **kwargs)
        return self._wrapped(*args, **kwargs)

    def _traced(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for remedy in self.remedies:
                stack.enter_context(remedy.around_call())
            return self.tracer(self.rewriter, args, kwargs) if self.needs_tracing else self.original(*args, **kwargs)

    def set_strict(self, strict: bool) -> None:
        self.rewriter.strict = strict
        for remedy in self.remedies:
            remedy.strict = strict

    @property
    def traced_anything(self) -> bool:
        return bool(self.tracer.graphs)

    def release(self) -> None:
        for remedy in self.remedies:
            remedy.release()

    def retire(self) -> None:
        """For a trial that will not run again."""
        self.release()
        self.rewriter.built.clear()

    def forget(self) -> None:
        self.retire()
        self.tracer.forget()


def reason_not_to_trace() -> str | None:
    if torch.jit.is_tracing() or is_transformed():
        return "torch.jit.trace, torch.func or forward-mode autograd is in charge of this call"
    if dispatch_stack_length():  # Dynamo would give up on the model's code for good
        return "a dispatch mode, such as FlopCounterMode, must see each op of this call"
    if has_any_global_hook():
        return "a global module hook must see each module's call"
    return None


class _Attributes(dict[str, Any]):
    """The `__dict__` of a model under a plan. Modules are copied, pickled and replicated by way of its `copy`."""

    forward: RemediedForward | None = None
    replaced: dict[str, tuple[Any, Any]]  # ours, and what stood there before, or None

    def copy(self) -> dict[str, Any]:
        return self.without_ours(self)

    def without_ours(self, state: Mapping[str, Any]) -> dict[str, Any]:
        plain = dict(state)
        for name, (ours, before) in self.replaced.items():
            if plain.get(name) is ours:
                del plain[name]
                plain |= {} if before is None else {name: before}
        return plain

    def __reduce__(self) -> tuple[Any, ...]:
        """For a module that copies its whole `__dict__`, as a parametrized one does."""
        return dict, (self.copy(),)


def plan_of(model: torch.nn.Module) -> RemediedForward | None:
    return getattr(vars(model), "forward", None)


def calls_its_plan_directly(model: torch.nn.Module) -> bool:
    """Whether nothing has been put around the plan's `forward`, such as a wrapper or a search's check."""
    attributes = vars(model)
    ours = attributes.replaced["forward"][0] if isinstance(attributes, _Attributes) else None
    forward = attributes.get("forward")
    is_ours = isinstance(forward, RemediedForward) or (forward is not None and forward is ours)
    return is_ours and type(model).__call__ is torch.nn.Module.__call__


def install(model: torch.nn.Module, forward: RemediedForward | None) -> Callable[[], None]:
    """Returns the way to take it out again, which may be called more than once."""
    if forward is None:
        return lambda: None
    stack, compiled = forward.installation, UserCompile(model)
    stack.callback(forward.forget)
    stack.enter_context(compiled.suspended())
    stack.enter_context(_attached(compiled.model, forward))
    for remedy in forward.remedies:
        stack.enter_context(remedy.while_installed())
    return stack.close


@contextmanager
def _attached(model: torch.nn.Module, forward: RemediedForward) -> Iterator[None]:
    attributes = _Attributes(vars(model))
    ours = {
        "forward": MethodType(_entry(model, forward.original), model),
        "__prepare_scriptable__": functools.partial(copy.copy, model),  # torch.jit.script gets the plain model
        "__getstate__": functools.partial(_plain_state, model),  # for a class that makes its own, as Lightning's does
    }
    attributes.forward, attributes.replaced = forward, {name: (ours[name], attributes.get(name)) for name in ours}
    attributes.update(ours)
    object.__setattr__(model, "__dict__", attributes)
    try:
        yield
    finally:
        # A wrapper that was put around ours since stays, and ours then passes each call on.
        attributes.forward = None
        if vars(model) is attributes:
            object.__setattr__(model, "__dict__", attributes.copy())


def _plain_state(model: torch.nn.Module) -> Any:
    state, attributes = type(model).__getstate__(model), vars(model)
    is_planned = isinstance(attributes, _Attributes) and isinstance(state, dict)
    return cast(_Attributes, attributes).without_ours(state) if is_planned else state


def _entry(model: torch.nn.Module, original: Runnable) -> Runnable:
    """A method, as `forward` was: wrappers take its `__func__`, and a deep copy binds that to the copy."""
    is_bound = getattr(original, "__self__", None) is model
    plain: Runnable = original.__func__ if is_bound else lambda _, *args, **kwargs: original(*args, **kwargs)  # type: ignore[attr-defined]
    home = weakref.ref(model)

    def own_plan() -> RemediedForward | None:
        planned = None if (model := home()) is None else plan_of(model)
        return planned if planned and planned.original is original else None  # not a later one, put around this

    @torch.compiler.assume_constant_result
    def say_that_it_is_compiled() -> None:
        planned, caller = own_plan(), calling_rewriter()
        if planned and not caller:
            planned.notices.step_aside("The model runs", "torch.compile or torch.export was applied after the plan")
        elif planned and caller is not planned.rewriter:  # else it calls itself
            planned.notices.say("The model is called by another that has a plan too. Those calls follow that plan.")

    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():  # is_compiling sees other threads
            say_that_it_is_compiled()
        elif self is home() and (planned := own_plan()):
            return planned(*args, **kwargs)
        return plain(self, *args, **kwargs)

    if is_bound:
        functools.update_wrapper(forward, plain)
    else:
        signature, first = inspect.signature(original), inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
    forward.__name__ = "forward"  # a method is pickled by its name
    return forward


@contextmanager
def running(model: torch.nn.Module, forward: Runnable) -> Iterator[None]:
    """For one step of a search: with `forward` as the model's, and with what its remedies change elsewhere."""
    own, remedied = vars(model).get("forward"), remedied_within(forward)
    with ExitStack() as stack:
        stack.callback(lambda: vars(model).update(forward=own) if own else vars(model).pop("forward", None))
        vars(model)["forward"] = forward
        for remedy in remedied.remedies if remedied else ():
            stack.enter_context(remedy.while_installed())
        yield


def remedied_within(forward: Runnable) -> RemediedForward | None:
    inner = inspect.unwrap(forward, stop=lambda each: isinstance(each, RemediedForward))
    return inner if isinstance(inner, RemediedForward) else None
