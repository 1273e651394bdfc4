"""Fewer launches for the ops that make a mask's operands. The host runs them on each call, while the GPU waits."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.values import number_in
from ceiling_scout.optimizer.padding.subgraphs import is_mode_switch, is_repeatable
from ceiling_scout.optimizer.padding.tokenwise import RESHAPES, sizes_of


def simplify(graph: Graph) -> None:
    """For a graph whose results are only read: they may become views of its inputs, or one and the same."""
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    if any(is_mode_switch(node) or not is_repeatable(node) for node in calls):
        return
    firsts: dict[object, Node] = {}
    for node in calls:
        if arguments := _as_a_corner(node):
            node.target, node.args = corner, (node.args[0], *arguments)
        if (first := firsts.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)) is not node:
            node.replace_all_uses_with(first)
    for node in reversed(calls):
        if not node.users:
            graph.erase_node(node)


def corner(x: Tensor, counts: list[int], shape: list[int]) -> Tensor:
    for dim, count in enumerate(counts):
        x = x if x.shape[dim] == count else x.narrow(dim, 0, count)
    return x.reshape(shape)


def _as_a_corner(node: Node) -> tuple[list[Any], list[Any]] | None:
    """transformers spells `mask[:batch, None, None, :keys]` as a gather, by an `arange` along each dimension."""
    indices: Any
    source, indices = node.args if node.target is operator.getitem else (None, None)
    if not (isinstance(source, Node) and isinstance(indices, tuple) and len(indices) == len(sizes_of(source))):
        return None
    counts, shape, last = list(map(_count_of, indices)), list[Any]([1] * len(sizes_of(node))), -1
    if None in counts:
        return None
    for index, count in zip(indices, counts, strict=True):
        sizes = sizes_of(index)
        places = [dim + len(shape) - len(sizes) for dim, size in enumerate(sizes) if size != 1]
        if len(places) > 1 or (places and places[0] <= last):
            return None
        for last in places:
            shape[last] = count
    return counts, shape


def _count_of(node: Any) -> Any:
    """`n`, if the node holds `arange(n)` in any shape."""
    if not isinstance(node, Node) or getattr(fx.example(node), "dtype", None) != torch.int64:
        return None
    name, rest = fx.op_name(node), node.args[1:]
    if name == "arange" and len(node.args) == 1 and not {"end", "step"} & set(node.kwargs):
        count = fx.example(node.args[0]) if isinstance(node.args[0], Node) else node.args[0]
        return node.args[0] if isinstance(count, int | torch.SymInt) else None
    adds_dims = name == "getitem" and isinstance(rest[0], tuple) and all(x in (None, slice(None)) for x in rest[0])
    adds_zero = name == "add" and len(rest) == 1 and number_in(rest[0]) == 0
    return _count_of(node.args[0]) if adds_dims or adds_zero or name in RESHAPES else None
