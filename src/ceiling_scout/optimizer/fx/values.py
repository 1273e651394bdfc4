"""What can be told of a node's value from the graph alone: that it is a constant, or the same as another's."""

from typing import Any

import torch
from torch.fx import Node

from ceiling_scout.compat.fx import is_erased
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx import probe
from ceiling_scout.optimizer.fx.effects import is_ever_written

_REPEATABLE = fx.CASTS | {"getitem", "unsqueeze", "view", "reshape"}
_REPEATABLE |= {"bool", "invert", "logical_not", "eq", "ne", "where"}
_PLACE_OF_VALUE = {"tensor": 0, "scalar_tensor": 0, "full": 1}


def number_in(value: Any) -> float | None:
    """A Python number, or a tensor with no dimensions that was made from one."""
    if isinstance(value, int | float):
        return float(value)
    if not isinstance(value, Node) or not fx.is_float_tensor(value) or fx.shape(value) or is_ever_written(value):
        return None
    place = 0 if fx.op_name(value) in fx.CASTS else _PLACE_OF_VALUE.get(fx.op_name(value))
    number = None if place is None or place >= len(value.args) else number_in(value.args[place])
    if number is None:
        return None
    with probe.probing():
        return torch.tensor(number, dtype=fx.example(value).dtype, device="cpu").item()


def is_same_value(one: Any, other: Any) -> bool:
    """Models often make the same view of a table or a mask each time they need it. Writes are not looked for."""
    if one is other:
        return True
    if isinstance(one, Node) and isinstance(other, Node):
        alike = fx.op_name(one) in _REPEATABLE and one.target == other.target and one.kwargs == other.kwargs
        return alike and _has_history(one) == _has_history(other) and is_same_value(one.args, other.args)
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return type(one) is type(other) and len(one) == len(other) and all(map(is_same_value, one, other))
    return type(one) is type(other) and bool(one == other)


def _has_history(node: Node) -> bool:
    """A view made under `no_grad` says that it requires a gradient, but passes none on."""
    return getattr(fx.example(node), "grad_fn", None) is not None


def are_interchangeable(one: Node, other: Node) -> bool:
    """When read at one place in the graph."""
    return one is other or (is_same_value(one, other) and is_steady(one) and is_steady(other))


def is_steady(node: Node) -> bool:
    """Whether nothing in the graph writes to it, nor to what `is_same_value` traces it back to."""
    sources = node.all_input_nodes if fx.op_name(node) in _REPEATABLE else []
    return not is_ever_written(node) and all(map(is_steady, sources))


def origin_of(node: Node) -> Node:
    """The node whose memory this one's result is a view of, or else itself."""
    value = fx.example(node)  # a node on the way, such as a split, may give several tensors
    while node.all_input_nodes and fx.share_memory(fx.example(node.all_input_nodes[0]), value):
        node = node.all_input_nodes[0]
    return node


def remove_if_unused(node: Node) -> None:
    """With the views and constants that only it has read. Each would cost a launch, or a copy from the host."""
    if not is_erased(node) and not node.users and fx.op_name(node) in _REPEATABLE | set(_PLACE_OF_VALUE):
        sources = node.all_input_nodes
        fx.remove([node])
        for source in sources:
            remove_if_unused(source)
