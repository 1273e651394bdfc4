"""Pad a large 16-bit GEMM whose odd sizes keep it off the fast tensor-core kernels. Nothing padded is kept."""

import math

from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.nodes import size_hint
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.patterns.linear import Linear, match_linear, padded_linear
from ceiling_scout.optimizer.remedy import Remedy


class PaddedGemm(Remedy):
    name = "padded-gemm"
    needs_gpu = True
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in list(graph.graph.nodes):
            if (linear := match_linear(node)) and _is_worth_padding(node, linear):
                with inserting_for(node):
                    substitute(node, fx.call(graph, padded_linear, *linear, fx.example(node).dtype))
                fx.remove([node])
                self.num_matches += 1

    def summary(self) -> str | None:
        return f"{self.num_matches} GEMMs with odd sizes run on padded copies" if self.num_matches else None


def _is_worth_padding(node: Node, linear: Linear) -> bool:
    result, sides = fx.example(node), fx.example(linear.weight).shape
    rows = math.prod(map(size_hint, result.shape[:-1]))
    fits = catalog.UNALIGNED_LINEAR.accepts(result.dtype, rows=rows, width=sides[1], outputs=sides[0])
    return fits and not all(map(catalog.is_aligned, sides))


REMEDY = PaddedGemm
