"""Put a new result where an old one was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.fx import Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.layout import have_one_order, in_memory_order, memory_order


@contextmanager
def inserting_for(old: Node, before: Node | None = None) -> Iterator[None]:
    """New nodes go before `old`, unless told otherwise. They get its module, and examples made in its autograd mode.

    Autocast is off for those: in a canonical graph its casts are nodes.
    """
    place, value = before or old, fx.example(old)
    previous = place.prev
    no_autocast = torch.autocast(value.device.type if value.is_cuda else "cpu", enabled=False)
    with place.graph.inserting_before(place), torch.set_grad_enabled(value.requires_grad), no_autocast:
        yield
    while (previous := previous.next) is not place:
        fx.put_in_module_of(old, previous)


def substitute(old: Node, new: Node) -> None:
    """Give the readers of `old` the result of `new`, with the dtype and order in memory that they expect."""
    expected = fx.example(old)
    with inserting_for(old, before=new.next):
        if fx.example(new).dtype != expected.dtype:
            new = cast(new, expected.dtype)
        if not have_one_order(fx.example(new), expected):
            new = fx.call(old.graph, in_memory_order, new, memory_order(expected, range(expected.ndim)))
    new.meta["example_value"] = expected  # the examples of its views share this one's memory
    old.replace_all_uses_with(new)


def cast(node: Node, dtype: torch.dtype) -> Node:
    """A new node, where the graph is inserting."""
    return fx.call(node.graph, "to", node, dtype)
