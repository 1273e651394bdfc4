"""Run message passing as our kernels, which make no tensor of messages. Layers share each sort of the edges."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.compat.fx import is_erased
from ceiling_scout.kernels.ops.gather_scatter.op import along_edges
from ceiling_scout.kernels.ops.gather_scatter.softmax import edge_softmax
from ceiling_scout.kernels.ops.gather_scatter.sort import SortedEdges, sort_edges
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, is_written
from ceiling_scout.optimizer.fx.layout import writable
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.repeated_indices import merge_repeated_indices
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.message_calls import (
    Messages,
    arguments_of,
    collapse_message_passing,
    flat,
    give_stand_in,
    message_calls,
    remove_with_leftovers,
    rows_of,
)
from ceiling_scout.optimizer.patterns.message_passing import (
    EdgeSoftmax,
    identity_of,
    match_edge_softmax,
)


@graph_op
def pass_messages(
    x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, size: int, reduce: str, by_target: list[Tensor],
    by_source: list[Tensor],
) -> Tensor:  # fmt: skip
    weight = None if weight is None else weight.flatten(1)
    result = along_edges(x.flatten(1), source, target, weight, size, reduce, False, by_target, by_source)
    return result if x.ndim == 2 else writable(result.unflatten(1, x.shape[1:]))


@graph_op
def softmax_by_target(scores: Tensor, target: Tensor, by_target: list[Tensor]) -> Tensor:
    edges, rows = SortedEdges(*by_target), scores[:, None] if scores.ndim == 1 else scores.flatten(1)
    result = edge_softmax(rows, target, edges.order, edges.bounds)
    return result if scores.ndim == 2 else result.view(scores.shape)


@graph_op
def counted_from_the_start(index: Tensor, rows: int) -> Tensor:
    return torch.where(index < 0, index + rows, index)


class GatherScatter(KernelRemedy):
    name = "gather-scatter"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        sorts = _Sorts()
        collapse_message_passing(graph, _is_ours)
        for node in message_calls(graph):
            if _is_ours(call := arguments_of(node), node):
                _replace(node, call, sorts)
                self.num_matches += 1
        for node in list(graph.graph.nodes) if sorts.made else ():
            softmax = not is_erased(node) and match_edge_softmax(node)
            if softmax and can_launch(fx.example(node)) and can_keep_for_backward(node, node):
                _replace_softmax(softmax, sorts)
        if sorts.made:
            merge_repeated_indices(graph, (sort_edges, counted_from_the_start))

    def summary(self) -> str | None:
        return f"our gather + scatter kernel runs in {self.num_matches} places" if self.num_matches else None


class _Sorts:
    """The graph's calls of `sort_edges`, each made where it is first needed."""

    def __init__(self) -> None:
        self.made: dict[tuple[object, ...], list[Node]] = {}
        self._wrapped: dict[object, Node] = {}

    def of(self, key: Node, index: Node, rows: Any, table_rows: Any, skips: bool) -> list[Node]:
        name = (identity_of(key), _name_of(rows), identity_of(index), _name_of(table_rows))
        if name not in self.made:
            sort = fx.call(key.graph, sort_edges, key, index, rows, table_rows, skips)
            self.made[name] = [fx.call(key.graph, operator.getitem, sort, i) for i in range(len(SortedEdges._fields))]
        return self.made[name]

    def before(self, place: Node, key: Node) -> list[Node] | None:
        """A sort by this key. It is moved up to `place` if it comes later, with what it needs of views and sizes."""
        parts = next((parts for name, parts in self.made.items() if name[0] == identity_of(key)), None)
        late = _late_sources(parts, place) if parts else set()
        if not all(map(_can_move_up, late)):
            return None
        for node in sorted(late):
            place.prepend(node)
            fx.put_in_module_of(place, node)
        return parts

    def from_the_start(self, index: Node, rows: Any) -> Node:
        name = (identity_of(index), _name_of(rows))
        if name not in self._wrapped:
            self._wrapped[name] = fx.call(index.graph, counted_from_the_start, index, rows)
        return self._wrapped[name]


def _name_of(size: Any) -> str:
    return str(fx.example(size) if isinstance(size, Node) else size)


def _late_sources(nodes: list[Node], place: Node) -> set[Node]:
    late = {node for node in nodes if node >= place}
    return late.union(*(_late_sources(node.all_input_nodes, place) for node in late))


def _can_move_up(node: Node) -> bool:
    is_pure = node.target in (sort_edges, counted_from_the_start, operator.getitem) and not any(
        map(is_written, node.all_input_nodes)
    )
    return is_pure or fx.op_name(node) == "size"


def _is_ours(call: Messages, result: Node) -> bool:
    x, weight = fx.example(call.x), fx.example(call.weight) if call.weight else None
    edges, row = _likely_edges(call.source), map(fx.size_hint, x.shape[1:])
    # Where a maximum is zero, torch's gradient counts the zero that it started from as a tie.
    return (
        (call.reduce != "max" or not fx.example(result).requires_grad)
        and can_launch(x, weight)
        and catalog.GATHER_SCATTER.accepts(rows=edges, width=math.prod(row))
        and can_keep_for_backward(call.x, result)
    )


def _likely_edges(index: Node) -> int:
    """Where the data decide their number, as many as in the edge list that they were picked from."""
    if isinstance(edges := fx.example(index).shape[0], int) or fx.size_hint(edges):
        return fx.size_hint(edges)
    inputs = map(fx.example, index.graph.find_nodes(op="placeholder"))
    lists = (each for each in inputs if isinstance(each, Tensor) and each.ndim and not each.is_floating_point())
    return max((fx.size_hint(each.shape[-1]) for each in lists), default=0)


def _replace(node: Node, call: Messages, sorts: _Sorts) -> None:
    x, source, target, weight, size, reduce, wraps, skips = call
    with inserting_for(node):
        sources = rows_of(x)
        source = sorts.from_the_start(source, sources) if wraps else source
        by_target = sorts.of(target, source, size, sources, skips)
        is_trained = fx.example(x).requires_grad and fx.example(node).requires_grad
        by_source = sorts.of(source, target, sources, size, skips) if is_trained else []
        operands = (x, source, target, weight, size, reduce, by_target, by_source)
        substitute(node, fx.call(node.graph, pass_messages, *operands))
    fx.remove([node])


def _replace_softmax(site: EdgeSoftmax, sorts: _Sorts) -> None:
    """Only beside message passing to the same targets, whose sort it shares."""
    last, target = site.nodes[-1], site.scatter.target
    if not (by_target := sorts.before(last, target)):
        return
    for node in site.nodes[:-1]:
        give_stand_in(node, site.nodes, site.scores, site.scores)
    with inserting_for(last):
        substitute(last, fx.call(last.graph, softmax_by_target, site.scores, flat(target), by_target))
    remove_with_leftovers(site.nodes)


REMEDY = GatherScatter
