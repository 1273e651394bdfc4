"""Compute once the indices that several layers each compute alike, as a graph's self-loops and sorts are."""

from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from ceiling_scout.compat.torch import tree_leaves
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import written_by

_PURE = frozenset(
    {"getitem", "eq", "ne", "lt", "le", "gt", "ge", "invert", "add", "sub", "arange", "size", "sym_sum"}
    | {"view", "flatten", "unsqueeze", "repeat", "cat", "stack"}
)


def merge_repeated_indices(graph: GraphModule, pure_ops: Collection[object]) -> None:
    """A size that depends on the data then has two names among the examples, so match nothing by it afterwards."""
    nodes = list(graph.graph.nodes)
    written = [fx.example(each) for node in nodes for each in written_by(node)]
    seen = written + [fx.example(each) for each in nodes[-1].all_input_nodes]
    firsts: dict[object, Node] = {}
    for node in nodes:
        if not (fx.op_name(node) in _PURE or node.target in pure_ops) or fx.example(node) is None:
            continue
        results, inputs = _tensors([node]), _tensors(node.all_input_nodes)
        if any(each.dtype not in (torch.int64, torch.int32, torch.bool) for each in (*results, *inputs)):
            continue
        if any(fx.share_memory(seen, each) for each in results) or any(fx.share_memory(written, x) for x in inputs):
            continue
        if (first := firsts.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)) is not node:
            node.replace_all_uses_with(first)
            graph.graph.erase_node(node)


def _tensors(nodes: list[Node]) -> list[torch.Tensor]:
    return [each for each in tree_leaves(list(map(fx.example, nodes))) if isinstance(each, torch.Tensor)]
