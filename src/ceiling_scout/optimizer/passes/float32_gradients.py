"""Under autocast, let a linear layer's GEMM write its float32 weight's gradient in float32, with no cast after it."""

import operator

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.aliases import aliases_of
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, is_ever_written
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes.merged_projections import merged_linear
from ceiling_scout.optimizer.patterns.linear import match_linear
from ceiling_scout.optimizer.remedy import Remedy


class Float32Gradients(Remedy):
    name = "float32-gradients"
    needs_gpu = True
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in graph.graph.find_nodes(op="call_function", target=F.linear):
            layer = match_linear(node)
            if not layer or layer.transposed or not fx.example(node).requires_grad:
                continue
            if any(map(is_ever_written, aliases_of(node))):  # autograd allows no write to our result
                continue
            weight, cast = fx.example(layer.weight), node.args[1]
            is_widened = weight.requires_grad and (weight.dtype, fx.example(node).element_size()) == (torch.float32, 2)
            # A weight that is read several times keeps its one cast.
            if is_widened and len(cast.users) == 1 and can_keep_for_backward(layer.x, node):
                with inserting_for(node):
                    results = fx.call(graph, merged_linear, layer.x, [layer.weight], [layer.bias] if layer.bias else [])
                    substitute(node, fx.call(graph, operator.getitem, results, 0))
                fx.remove([node])
                self.num_matches += 1

    def summary(self) -> str | None:
        return f"{self.num_matches} GEMMs write their weights' gradients in float32" if self.num_matches else None


REMEDY = Float32Gradients
