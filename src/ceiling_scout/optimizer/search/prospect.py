"""What a compiler would cost, and the most that it could gain, judged from the graphs that the other remedies leave."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.checkpoints import checkpoints_in
from ceiling_scout.optimizer.fx.effects import written_by
from ceiling_scout.optimizer.fx.regions import compiled_ops

START_S, S_PER_OP = 12, 0.06  # of Inductor from cold caches
BYTES_PER_US, LAUNCH_US = 2e6, 2  # of an unfused op on a data-centre card, in a CUDA graph
BACKWARD = 2  # as much again, twice over
_LIBRARY_CALLS = ("linear", "conv", "matmul", "mm", "attention", "einsum", "dropout")  # with eager's random numbers


class Prospect(NamedTuple):
    compile_s: float
    fusible_us: float  # in one call of each graph

    def repays(self, step_us: float, within_s: float) -> bool:
        """Fusion seldom saves more than a third of the passes over memory."""
        return self.fusible_us / 3 / step_us * within_s >= self.compile_s


def prospect_of(graphs: Iterable[GraphModule]) -> Prospect:
    ops = fusible_us = 0.0
    for graph in graphs:
        trains = any(
            getattr(fx.example(node), "requires_grad", False) for node in graph.graph.output_node().all_input_nodes
        )
        bodies = [getattr(graph, str(node.all_input_nodes[0].target)) for node in checkpoints_in(graph)]
        ops += sum(map(compiled_ops, [graph, *bodies[:1]])) * (1 + trains)
        nodes = (node for each in (graph, *bodies) for node in each.graph.nodes)
        fusible_us += sum(map(_unfused_us, nodes)) * (1 + BACKWARD * trains)
    return Prospect(START_S + S_PER_OP * ops, fusible_us)


def _unfused_us(node: Node) -> float:
    """Of writing its result and reading it again."""
    result, name = fx.example(node), fx.called(node)
    if not (name and isinstance(result, Tensor)) or any(call in name for call in _LIBRARY_CALLS):
        return 0
    sources = [fx.example(each) for each in node.all_input_nodes]
    is_view = result.layout == torch.strided and fx.share_memory(sources, result)
    if (is_view and not written_by(node)) or (name == "getitem" and not isinstance(sources[0], Tensor)):
        return 0
    return LAUNCH_US + 2 * math.prod(map(fx.size_hint, result.shape)) * result.element_size() / BYTES_PER_US
