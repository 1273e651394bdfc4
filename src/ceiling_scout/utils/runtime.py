"""Small reaches into the running process: its attributes, its collector, its forks and autograd's graph."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Thing = TypeVar("Thing")


@contextmanager
def patch_attr(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner).get(name) if isinstance(owner, type) else None
    original = own if isinstance(own, staticmethod) else getattr(owner, name)  # `getattr` would unwrap it
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def undone_by(undo: Callable[[], object]) -> Iterator[None]:
    """For a switch of the whole process, which stays if the block is collected while open.

    That happens to a model whose plan is on. Undoing it then would change other models at a random time.
    """
    try:
        yield
    finally:
        if sys.exc_info()[0] is not GeneratorExit:
            undo()


@contextmanager
def gc_disabled() -> Iterator[None]:
    """The collector would walk millions of new records again and again, or free something at a bad time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def find_instances(cls: type[Thing]) -> list[Thing]:
    """Objects that the user's code made and did not hand to us."""
    # Not `isinstance`: that reads `__class__`, which proxies and deprecated names act on.
    return [thing for thing in gc.get_objects() if issubclass(type(thing), cls)]


def after_fork(action: Callable[[], object]) -> None:
    """Run `action` in each child that is forked from now on: a script's workers inherit all that we have set up."""
    if hasattr(os, "register_at_fork"):  # Windows cannot fork
        os.register_at_fork(after_in_child=action)


def ancestors(grad_fn: Any) -> set[Any]:
    """The nodes that a backward pass goes on to from this one."""
    found: set[Any] = set()
    waiting = [grad_fn]
    while waiting:
        parents = {parent for parent, _ in waiting.pop().next_functions if parent is not None} - found
        found |= parents
        waiting += parents
    return found


class GraphSwitch:
    """A replayed CUDA graph shows no ops, so a live recording asks whoever can to launch the kernels one by one."""

    def __init__(self) -> None:
        self.is_off = False
        self.bypassed = 0

    def bypass(self) -> bool:
        """Ask just before a replay."""
        self.bypassed += self.is_off
        return self.is_off


CUDA_GRAPHS = GraphSwitch()
