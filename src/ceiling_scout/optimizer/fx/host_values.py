"""Tensors that a graph makes on the host from constants and sizes. No CUDA graph could copy them to the GPU.

A scalar that scales a tensor becomes a number. What is copied is made ahead of the call, and becomes an input.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.aliases import aliases_of
from ceiling_scout.optimizer.fx.dataflow import statistics_updated_by
from ceiling_scout.optimizer.fx.effects import is_ever_written, written_by
from ceiling_scout.optimizer.padding.subgraphs import Part, is_repeatable, with_ancestors

MAX_KEPT_SIZES = 32
_FROM_PYTHON = ("tensor", "as_tensor")
_UPDATES = (operator.iadd, operator.isub, operator.imul)
_SCALING = ("mul", "div", "truediv", "add", "sub")


def has_host_values(graph: GraphModule) -> bool:
    bodies = (each for each in graph.modules() if isinstance(each, GraphModule))
    nodes = [node for body in bodies for node in body.graph.nodes if isinstance(fx.example(node), Tensor)]
    return not all(map(_is_on_the_host, nodes)) and any(
        _is_on_the_host(node) or fx.called(node) in _FROM_PYTHON for node in nodes
    )


def made_on_the_host(graph: GraphModule) -> set[Node]:
    """With the sizes. Each is the same whenever the sizes are."""
    found = set[Node]()
    for node in graph.graph.nodes:
        is_tensor = node.op.startswith("call") and _is_on_the_host(node) and _is_the_same_each_time(node)
        if (is_tensor or isinstance(fx.example(node), torch.SymInt)) and found.issuperset(node.all_input_nodes):
            found.add(node)
        elif any(map(_is_on_the_host, written_by(node))):
            return set()
    return found


def take_out_host_values(flat: GraphModule) -> Callable[[Sequence[Any]], Sequence[Tensor]] | None:
    """The result gives the new inputs for a call's arguments. None if there was nothing to take out."""
    graph, on_host = flat.graph, made_on_the_host(flat)
    inputs, returned = list(graph.find_nodes(op="placeholder")), graph.output_node().all_input_nodes
    copies = [node for node in graph.nodes if _is_copy(node, on_host) and aliases_of(node).isdisjoint(returned)]
    scalars = [node for node in graph.nodes if node in on_host and _only_scales(node, on_host)]
    if not (copies or scalars):
        return None
    for node, value in zip(scalars, Part(flat, scalars)({}), strict=True):
        for user in [user for user in node.users if user not in on_host and user not in copies]:
            user.update_arg(1, float(value))
    updates = [node for node in on_host if node.target in _UPDATES]
    part = Part(flat, copies, effects=updates)
    places, make = list(map(inputs.index, part.inputs)), functools.lru_cache(MAX_KEPT_SIZES)(part.run)
    for node in copies:
        node.replace_all_uses_with(fx.add_input(graph, "from_host", fx.example(node)))
    tensors = set(filter(_is_on_the_host, on_host))
    is_still_read = any(not {*on_host, *copies}.issuperset(node.users) for node in tensors)
    for node in sorted(with_ancestors([*copies, *scalars, *updates]), reverse=True):
        if not node.users and node.op != "placeholder" and not (is_still_read and node in updates):
            graph.erase_node(node)
    return lambda args: make(*map(args.__getitem__, places))


def _is_on_the_host(node: Node) -> bool:
    return isinstance(value := fx.example(node), Tensor) and value.is_cpu


def _is_the_same_each_time(node: Node) -> bool:
    is_defined = "empty" not in fx.called(node) and "pin_memory" not in (fx.called(node), *node.kwargs)
    return is_defined and (is_repeatable(node) or node.target in _UPDATES) and not fx.example(node).requires_grad


def _is_copy(node: Node, on_host: set[Node]) -> bool:
    is_moved = fx.called(node) in ("to", "cuda", *_FROM_PYTHON) and not _is_on_the_host(node)
    return (
        is_moved
        and 0 not in fx.shape(node)
        and on_host.issuperset(node.all_input_nodes)
        and _is_the_same_each_time(node)
        and not any(map(_is_updated, aliases_of(node)))
    )


def _is_updated(node: Node) -> bool:
    return is_ever_written(node) or any(node in statistics_updated_by(user) for user in node.users)


def _only_scales(node: Node, on_host: set[Node]) -> bool:
    """Whether it is a constant that the GPU's ops read as they would a Python float."""
    users = [user for user in node.users if user not in on_host and not _is_copy(user, on_host)]
    if not (users and fx.is_float_tensor(node)) or fx.shape(node):
        return False
    return all(each.op != "placeholder" and not is_ever_written(each) for each in with_ancestors([node])) and all(
        fx.op_name(user) in _SCALING and user.args[1:] == (node,) and _is_floats(user.args[0]) for user in users
    )


def _is_floats(operand: Any) -> bool:
    return isinstance(operand, Node) and fx.is_float_tensor(operand) and bool(fx.shape(operand))
