"""Keeps filler nodes and edges out of message passing, where the numbers of both are lengths."""

from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.optimizer.buckets.filler import Filler, NotExtensible, Run
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.padding.tokenwise import sizes_of
from ceiling_scout.optimizer.patterns.message_calls import arguments_of, message_calls
from ceiling_scout.optimizer.patterns.message_passing import identity_of

_OUT_OF_RANGE = 2**31 - 1


@graph_op
def among_real_nodes(index: Tensor, is_filler: Tensor | None, nodes: Tensor | None, rows: int, wraps: bool) -> Tensor:
    """-1 for a filler edge. An index that is past the real nodes stays an error."""
    count: Any = rows if nodes is None else nodes
    index = index.where(index >= 0, index + count) if wraps else index
    index = index.where((index >= 0) & (index < count), _OUT_OF_RANGE)
    return index if is_filler is None else index.masked_fill(is_filler, -1)


@graph_op
def repeating_the_last_node(rows: Tensor, is_filler: Tensor, nodes: Tensor) -> Tensor:
    """As the inputs do. A filler node receives no messages, and its zeros could give a NaN."""
    return torch.where(is_filler, rows.detach().index_select(0, nodes.view(1) - 1), rows)


def counts_in(graph: GraphModule) -> list[sympy.Symbol]:
    """Of nodes and edges, where they vary."""
    tensors = (each for call in message_calls(graph) for each in (call, *arguments_of(call)[:2]))
    return [size for each in tensors if isinstance(size := sizes_of(each)[0], sympy.Symbol)]


class EdgeExclusion:
    def __init__(self, filler: Filler) -> None:
        self._filler = filler
        self._indices: dict[object, Node] = {}  # so that layers still share their sorts

    def apply_to(self, node: Node) -> None:
        call, filler = arguments_of(node), self._filler
        edges, sources, targets = (self._run_of(each) for each in (call.source, call.x, node))
        for each in filter(None, (call.target, call.weight)):
            filler.tie(self._run_of(each), edges)
        with inserting_for(node):
            source = self._real(call.source, edges, sources, call.x, call.wraps)
            target = self._real(call.target, edges, targets, node, False)
        node.args = tuple(call._replace(source=source, target=target, wraps=False, skips=True))
        if targets:
            users, is_filler = list(node.users), filler.is_filler(targets, len(sizes_of(node)) - 1)
            with inserting_for(node, before=node.next):
                repeated = fx.call(node.graph, repeating_the_last_node, node, is_filler, filler.real_length(targets))
            node.meta["example_value"], repeated.meta["example_value"] = fx.example(repeated), fx.example(node)
            for user in users:
                user.replace_input_with(node, repeated)

    def _run_of(self, node: Node) -> Run | None:
        first, *others = self._filler.runs(node)
        if any(others) or first not in (None, sizes_of(node)[0]):
            raise NotExtensible("its messages or nodes hold another length")
        return first

    def _real(self, index: Node, edges: Run | None, nodes: Run | None, table: Node, wraps: bool) -> Node:
        filler, rows = self._filler, sizes_of(table)[0]
        if not (nodes or isinstance(rows, int)):
            raise NotExtensible("its number of nodes is computed")
        if (key := (identity_of(index), rows, wraps)) not in self._indices:
            is_filler, real = edges and filler.is_filler(edges, 0), nodes and filler.real_length(nodes)
            self._indices[key] = fx.call(
                index.graph, among_real_nodes, index, is_filler, real, 0 if nodes else rows, wraps
            )
        return self._indices[key]
