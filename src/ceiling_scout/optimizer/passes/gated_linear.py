"""Run the two projections of a gated MLP, and their product, as one GEMM of ours where that should pay."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.fx import is_erased
from ceiling_scout.kernels.ops.gemm_epilogue.op import gated_linear
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, has_no_external_users, no_side_effects_between
from ceiling_scout.optimizer.fx.nodes import named_arguments
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes._fused_gemm import FusedGemmRemedy
from ceiling_scout.optimizer.patterns.activations import activations_after
from ceiling_scout.optimizer.patterns.linear import Linear, match_linear


@graph_op
def gated_layers(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], halves: list[int], activation: str
) -> Tensor:
    """The lists hold the gate's, then the other factor's. `halves` says which half of each, or -1 for all."""

    def part(tensor: Any, half: int) -> Any:
        return tensor if tensor is None or half < 0 else tensor.chunk(2)[half]

    (gate, up), (gate_bias, up_bias) = map(part, weights, halves), map(part, biases, halves)
    with torch.autocast(x.device.type, x.dtype):
        return gated_linear(x, gate, up, activation, gate_bias, up_bias)  # type: ignore[arg-type]


class Projection(NamedTuple):
    layer: Linear
    half: int
    nodes: list[Node]


class GatedLinear(FusedGemmRemedy):
    name = "gated-linear"
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in list(graph.graph.nodes):
            if not is_erased(node) and (gate := _projection(node)):
                self.num_matches += any(self._fuse(gate, *found) for found in activations_after(node))

    def _fuse(self, gate: Projection, activation: str, nodes: list[Node]) -> bool:
        start, end = gate.nodes[-1], next(iter(nodes[-1].users), None)
        if end is None or fx.op_name(end) != "mul" or end.kwargs:
            return False
        factor = next((each for each in end.all_input_nodes if each not in (start, *nodes)), None)
        if factor is None or not (up := _projection(factor)) or up.layer.x is not gate.layer.x:
            return False
        stretch = sorted({*gate.nodes, *up.nodes, *nodes, end})
        fits = (
            len({(fx.shape(each), fx.example(each).dtype) for each in (start, factor, end)}) == 1
            and has_no_external_users(stretch)
            and no_side_effects_between(stretch[0], end)
            and can_keep_for_backward(gate.layer.x, end)
        )
        if not (fits and self.kernel_wins(start, gate.layer, end, activation, gated=True)):
            return False
        operands = zip(*((each.layer.weight, each.layer.bias, each.half) for each in (gate, up)), strict=True)
        with inserting_for(end):
            fused = fx.call(end.graph, gated_layers, gate.layer.x, *map(list, operands), activation)
        substitute(end, fused)
        fx.remove(stretch)
        return True

    def summary(self) -> str | None:
        return (
            f"our GEMM does both projections and the gating in {self.num_matches} places" if self.num_matches else None
        )


def _projection(node: Node) -> Projection | None:
    """A linear layer's result, or one half of its columns."""
    nodes, half = [node], -1
    if node.target is operator.getitem and isinstance(node.args[1], int) and _halves_columns(node.all_input_nodes[0]):
        nodes, half = [node.all_input_nodes[0].all_input_nodes[0], node.all_input_nodes[0], node], node.args[1] % 2
    layer = match_linear(nodes[0])
    is_plain = layer and not layer.transposed and fx.example(layer.weight).stride(1) == 1
    return Projection(layer, half, nodes) if layer and is_plain else None


def _halves_columns(node: Node) -> bool:
    if fx.op_name(node) != "chunk" or len(fx.example(node)) != 2:
        return False
    given, first = named_arguments(node, {"input": None, "chunks": None, "dim": 0}), fx.example(node)[0]
    return given["chunks"] == 2 and given["dim"] in (-1, first.ndim - 1)


REMEDY = GatedLinear
