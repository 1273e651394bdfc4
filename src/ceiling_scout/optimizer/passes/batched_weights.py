"""Run the same small ops on every layer's vector, such as `1 + weight.float()`, once on all of them together.

They stay in the graph, so they follow the weights.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.dataflow import written_inputs
from ceiling_scout.optimizer.fx.effects import written_by
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.remedy import Remedy
from ceiling_scout.optimizer.runtime.cudagraph import DECODE_STEP

MIN_VECTORS = 3
_ELEMENTWISE = {"float", "to", "add", "sub", "mul", "neg", "exp"}


class BatchedWeights(Remedy):
    name = "batched-weights"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        if torch.is_grad_enabled() or (self.before_a_compiler and not DECODE_STEP.get()):
            return  # a compiler fuses them into their readers, unless those are our kernels
        exposed = _written_or_returned(graph)
        groups: dict[Hashable, list[list[Node]]] = defaultdict(list)
        for weight in filter(_is_vector, graph.graph.find_nodes(op="placeholder")):
            for chain in filter(None, (_chain(weight, user) for user in weight.users)):
                if not any(fx.example(each).untyped_storage() in exposed for each in (weight, *chain)):
                    value = fx.example(weight)
                    groups[value.dtype, value.device, *map(_spelling, chain)].append([weight, *chain])
        for chains in (each for each in groups.values() if len(each) >= MIN_VECTORS):
            _run_together(chains)
            self.num_matches += len(chains)

    def summary(self) -> str | None:
        return f"small ops on {self.num_matches} weight vectors run together" if self.num_matches else None


def _written_or_returned(graph: GraphModule) -> set[Any]:
    nodes = [each for node in graph.graph.nodes for each in written_by(node)]
    inputs = graph.graph.find_nodes(op="placeholder")
    nodes += [inputs[place] for place in written_inputs(graph)]  # also running statistics, and in checkpoints
    nodes += graph.graph.output_node().all_input_nodes
    return {fx.example(node).untyped_storage() for node in nodes if fx.is_float_tensor(node)}


def _is_vector(node: Node) -> bool:
    """Of whole 16-byte words, so that its part of the result is aligned."""
    if fx.stored_tensor(node) is None or not fx.is_float_tensor(node):
        return False
    shape = fx.shape(node)
    return len(shape) == 1 and isinstance(shape[0], int) and shape[0] % 4 == 0


def _chain(source: Node, node: Node | None) -> list[Node]:
    """Ops with no other tensor. They give float32, which autocast leaves alone."""
    if node is None or fx.op_name(node) not in _ELEMENTWISE or node.all_input_nodes != [source] or node.kwargs:
        return []
    value = fx.example(node)
    is_plain = all(isinstance(arg, Node | int | float | torch.dtype) for arg in node.args) and fx.is_float_tensor(node)
    if not is_plain or value.dtype != torch.float32 or value.device != fx.example(source).device:
        return []
    is_widened_by_autocast = fx.example(source).dtype != torch.float32 and fx.op_name(node) not in fx.CASTS
    if value.requires_grad or is_widened_by_autocast:
        return []
    return [node, *_chain(node, fx.only_user(node))]


def _spelling(node: Node) -> Any:
    return node.target, map_arg(node.args, lambda _: None)


def _run_together(chains: list[list[Node]]) -> None:
    graph, (_, *steps) = chains[0][0].graph, chains[0]
    start = next(node for node in graph.nodes if node.op != "placeholder")
    with inserting_for(steps[-1], before=start):
        joined = fx.call(graph, torch.cat, [chain[0] for chain in chains])
        for step in steps:
            joined = fx.call(graph, step.target, *(joined if isinstance(arg, Node) else arg for arg in step.args))
        parts = fx.call(graph, "split", joined, [fx.shape(chain[0])[0] for chain in chains])
        for index, chain in enumerate(chains):
            chain[-1].replace_all_uses_with(fx.call(graph, operator.getitem, parts, index))
    for node in (node for node in graph.nodes if node < start and node.op != "placeholder"):
        fx.put_in_module_of(start, node)  # else the first layer would differ from the others
    fx.remove([node for chain in chains for node in chain[1:]])


REMEDY = BatchedWeights
