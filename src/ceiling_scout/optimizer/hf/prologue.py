"""Replaces the two dozen tiny kernels ahead of a decode step's first layer: its masks, and its rotary tables.

Each is matched by running it, and only if its ops are too simple to behave otherwise on other inputs.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.torch import tree_leaves
from ceiling_scout.kernels.ops.decode_prologue.op import NO_WINDOW, decode_mask, rotary_tables
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import written_by
from ceiling_scout.optimizer.fx.probe import probing
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.padding.subgraphs import Part, is_repeatable, with_ancestors

MAX_WINDOW = 2**18
_MOVES = fx.CASTS | {"", "getitem", "expand", "unsqueeze", "view", "reshape", "size"}  # an input has no name
_MASK_OPS = _MOVES | {"arange", "new_ones", "bool", "add", "sub", "le", "lt", "ge", "gt", "and_"}
_ANGLE_OPS = _MOVES | {"matmul", "mul", "transpose", "cat"}
_ROWS = 3


def fuse_prologue(graph: GraphModule) -> None:
    with probing():
        for node in list(graph.graph.nodes):
            if fx.op_name(node) == "expand" and fx.example(node).dtype == torch.bool:
                _fuse_mask(graph, node)
            elif fx.op_name(node) == "cos":
                _fuse_tables(graph, node)
    for node in reversed(graph.graph.nodes):
        if not node.users and node.op != "placeholder" and fx.op_name(node) and is_repeatable(node):
            graph.graph.erase_node(node)


def _fuse_mask(graph: GraphModule, mask: Node) -> None:
    found = _made_of(mask, _MASK_OPS)
    if [len(fx.shape(each)) for each in found] != [1, 2] or fx.shape(found[0]) != (1,):
        return
    position, padding = found
    (rows, capacity), device = map(fx.size_hint, fx.example(padding).shape), fx.example(mask).device
    numbers = {abs(each) for node in with_ancestors([mask]) for each in tree_leaves(node.args) if type(each) is int}
    if tuple(map(fx.size_hint, fx.example(mask).shape)) != (rows, 1, 1, capacity) or max(numbers) > MAX_WINDOW:
        return
    if not can_launch(torch.empty(1, device=device)):
        return
    length = 2 * sum(numbers) + 16
    keys = torch.arange(length, device=device)
    kept = torch.stack([keys >= 0, keys % 3 != 0, keys % 7 != 1])
    sizes = {fx.shape(mask)[0]: _ROWS, fx.shape(mask)[3]: length}
    window = None
    for at in (length - 2, length // 2, 1):
        given = {position: keys[at : at + 1], padding: kept.to(fx.example(padding).dtype)}
        if (seen := _probe(graph, [mask], given, sizes)) is None:
            return
        window = window or (count if (count := int(seen[0][0].sum())) <= at else NO_WINDOW)
        if not torch.equal(seen[0], (kept & (keys <= at) & (at - keys < window))[:, None, None]):
            return
    with inserting_for(mask):
        substitute(mask, fx.call(graph, decode_mask, padding, position, window))


def _fuse_tables(graph: GraphModule, cos: Node) -> None:
    angles = cos.all_input_nodes[0]
    sines, found = [user for user in angles.users if fx.op_name(user) == "sin"], _made_of(angles, _ANGLE_OPS)
    if len(sines) != 1 or [len(fx.shape(each)) for each in found] != [1, 2] or fx.shape(found[1])[1] != 1:
        return
    (frequencies, positions), ends = found, [list(_scalings(each))[-1] for each in (cos, sines[0])]
    like, (count,), width = fx.example(ends[0]), fx.shape(frequencies), fx.shape(angles)[-1]
    if not (isinstance(count, int) and isinstance(width, int) and can_launch(fx.example(frequencies), like)):
        return
    factors: list[Any] = [node.args[1] for node in _scalings(cos) if fx.op_name(node) == "mul"]
    scale = float(math.prod(factors))
    given = {
        frequencies: torch.linspace(1, 1e-3, count, device=like.device).to(fx.example(frequencies).dtype),
        positions: torch.tensor([[0], [7], [389]], device=like.device).to(fx.example(positions).dtype),
    }
    seen = _probe(graph, ends, given, {})
    expected = rotary_tables(given[positions], given[frequencies], width, scale, like.dtype)
    if seen is None or _is_written([*_scalings(cos), *_scalings(sines[0])]) or not all(map(_is_close, seen, expected)):
        return
    with inserting_for(min(ends)):
        tables = fx.call(graph, rotary_tables, positions, frequencies, width, scale, like.dtype)
        for index, end in enumerate(ends):
            substitute(end, fx.call(graph, operator.getitem, tables, index))


def _scalings(node: Node) -> Iterator[Node]:
    yield node
    user = fx.only_user(node)
    if not user or fx.op_name(user) not in fx.CASTS | {"mul"} or user.all_input_nodes != [node]:
        return
    if node not in user.args[1:] and fx.example(user).device == fx.example(node).device:
        yield from _scalings(user)


def _made_of(node: Node, ops: frozenset[str]) -> list[Node]:
    """The graph's tensor inputs behind the node, by their number of dimensions. Empty if it takes other ops."""
    nodes = with_ancestors([node])
    if not all(fx.op_name(each) in ops and is_repeatable(each) for each in nodes):
        return []
    inputs = [each for each in nodes if each.op == "placeholder" and isinstance(fx.example(each), Tensor)]
    return [] if _is_written(list(nodes)) else sorted(inputs, key=lambda each: len(fx.shape(each)))


def _probe(graph: GraphModule, ends: list[Node], given: dict[Node, Tensor], sizes: dict[Any, int]) -> Any:
    """Their values, or None if they do not run on these."""
    for node, tensor in given.items():
        sizes = sizes | dict(zip(fx.shape(node), tensor.shape, strict=True))
    part = Part(graph, ends)
    try:
        return part({node: given[node] if node in given else sizes[str(fx.example(node))] for node in part.inputs})
    except (KeyError, IndexError, RuntimeError):
        return None


def _is_close(seen: Tensor, ours: Tensor) -> bool:
    is_alike = (seen.shape, seen.dtype, seen.device) == (ours.shape, ours.dtype, ours.device)
    return is_alike and torch.allclose(seen, ours, rtol=0, atol=4 * torch.finfo(ours.dtype).eps)


def _is_written(nodes: list[Node]) -> bool:
    written = [fx.example(each) for node in nodes[0].graph.nodes for each in written_by(node)] if nodes else []
    return any(fx.share_memory(written, fx.example(node)) for node in nodes if isinstance(fx.example(node), Tensor))
