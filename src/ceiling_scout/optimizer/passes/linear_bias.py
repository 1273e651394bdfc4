"""In inference, run 16-bit linear layers with a short K as our GEMM: the library pauses to store each tile."""

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.kernels.ops.gemm_epilogue.op import linear_act
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.layout import writable
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.passes._fused_gemm import FusedGemmRemedy, plain_kernel_wins
from ceiling_scout.optimizer.passes.merged_projections import concatenated, merged_linear
from ceiling_scout.optimizer.patterns.linear import match_linear


@graph_op
def biased_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return writable(linear_act(x, weight, bias, None))


@graph_op
def biased_layers(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> list[Tensor]:
    """As `merged_linear`."""
    whole = linear_act(x, concatenated(weights, x.dtype), concatenated(biases, x.dtype), None)
    return list(whole.split(list(map(len, weights)), -1))


class LinearBias(FusedGemmRemedy):
    name = "linear-bias"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in graph.graph.nodes:
            is_merged = node.target is merged_linear
            if not (is_merged or (node.target is F.linear and _is_dense(node))) or not node.args[2]:
                continue
            results, x = fx.example(node) if is_merged else [fx.example(node)], fx.example(node.args[0])
            outputs = sum(fx.size_hint(result.shape[-1]) for result in results)
            if not results[0].requires_grad and x.dtype == results[0].dtype and plain_kernel_wins(self, x, outputs):
                node.target = biased_layers if is_merged else biased_layer
                self.num_matches += 1

    def summary(self) -> str | None:
        return f"our GEMM runs {self.num_matches} layers that have only a bias" if self.num_matches else None


def _is_dense(linear: Node) -> bool:
    layer = match_linear(linear)
    return bool(
        layer and not layer.transposed and all(fx.example(each).is_contiguous() for each in (linear, layer.weight))
    )


REMEDY = LinearBias
