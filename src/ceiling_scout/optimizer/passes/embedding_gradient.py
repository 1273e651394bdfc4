"""Let our kernels make an embedding table's gradient."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from ceiling_scout import catalog
from ceiling_scout.kernels.ops.embedding.op import MAX_TOKENS, add_embedding_gradient
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.kernels.runtime.library import refuse_second_derivative
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.embedding import match_trained_lookup


@graph_op
def look_up(ids: Tensor, table: Tensor, padding: int) -> Tensor:
    return _Lookup.apply(ids, table, padding)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding = table.shape, padding
        return F.embedding(ids, table).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, None]:
        if grad is None:
            return None, None, None
        refuse_second_derivative("embedding")
        (ids,) = ctx.saved_tensors
        if ids.numel() > MAX_TOKENS:
            return None, torch.ops.aten.embedding_dense_backward(grad, ids, ctx.shape[0], ctx.padding, False), None
        return None, add_embedding_gradient(grad.new_zeros(ctx.shape), ids, grad, ctx.padding), None


class EmbeddingGradient(KernelRemedy):
    name = "embedding-gradient"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in () if self.before_a_compiler else graph.graph.find_nodes(op="call_function", target=F.embedding):
            if not (lookup := match_trained_lookup(node)) or not can_launch(fx.example(node)):
                continue
            tokens = math.prod(map(fx.size_hint, fx.example(lookup.ids).shape))
            if catalog.EMBEDDING.accepts(rows=tokens):
                with inserting_for(node):
                    substitute(node, fx.call(graph, look_up, *lookup))
                fx.remove([node])
                self.num_matches += 1

    def summary(self) -> str | None:
        return f"our kernels make the gradients of {self.num_matches} embedding tables" if self.num_matches else None


REMEDY = EmbeddingGradient
