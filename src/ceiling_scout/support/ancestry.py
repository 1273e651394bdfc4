"""Walk autograd's graph."""

from typing import Any


def ancestors(grad_fn: Any) -> set[Any]:
    """The nodes that a backward pass goes on to from this one."""
    found: set[Any] = set()
    waiting = [grad_fn]
    while waiting:
        parents = {parent for parent, _ in waiting.pop().next_functions if parent is not None} - found
        found |= parents
        waiting += parents
    return found
