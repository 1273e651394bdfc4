"""Which thread is inside which model, so that one can have a model to itself: a search changes it for a while."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch.nn import Module

from ceiling_scout.compat.modules import CALL_IMPL
from ceiling_scout.utils.errors import ScoutError

PATIENCE_S = 300  # for the calls that are under way


class ModelTraffic:
    """`lock` is held while a call is entered, and through `alone_with`."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._inside: dict[int, Module] = {}  # by thread
        self._holder: int | None = None

    def is_inside(self) -> bool:
        return threading.get_ident() in self._inside

    def enter(self, model: Module) -> bool:
        """False for a part of a model that another thread is in, as when a `forward` hands its branches to a pool."""
        if any(outer is not model and model in outer.modules() for outer in list(self._inside.values())):
            return False
        self.lock.wait_for(self._is_free)
        self._inside[threading.get_ident()] = model
        return True

    def leave(self) -> None:
        if self.is_inside():
            with self.lock:
                del self._inside[threading.get_ident()]
                self.lock.notify_all()

    @contextmanager
    def alone_with(self, model: Module) -> Iterator[None]:
        """Calls of the model that are under way finish first. New ones wait, even once the hooks are gone."""
        parts, me = set(model.modules()), threading.get_ident()

        def is_drained() -> bool:
            return all(thread == me or parts.isdisjoint(outer.modules()) for thread, outer in self._inside.items())

        with self.lock, ExitStack() as stack:
            self._holder = me
            stack.callback(self._release)
            for name in (CALL_IMPL, "generate") if hasattr(type(model), "generate") else (CALL_IMPL,):
                stack.enter_context(self._gated(model, name))
            if not self.lock.wait_for(is_drained, PATIENCE_S):
                raise ScoutError(f"Another thread has been in the {type(model).__name__} for {PATIENCE_S} s.")
            yield

    def _is_free(self) -> bool:
        return self._holder in (None, threading.get_ident())

    def _release(self) -> None:
        self._holder = None
        self.lock.notify_all()

    @contextmanager
    def _gated(self, model: Module, name: str) -> Iterator[None]:
        """On the instance, since Dynamo would trace a patch of the class into every submodule's call."""
        own: Callable[..., Any] | None = vars(model).get(name)

        @functools.wraps(getattr(type(model), name))
        def gate(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if not (self._is_free() or self.is_inside()):
                with self.lock:
                    self.lock.wait_for(self._is_free)
            return own(*args, **kwargs) if own else getattr(type(module), name)(module, *args, **kwargs)

        vars(model)[name] = MethodType(gate, model)
        try:
            yield
        finally:
            if own:
                vars(model)[name] = own
            else:
                del vars(model)[name]
