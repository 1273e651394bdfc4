"""Run attention with dropout as our kernel, whose random numbers cost less than the library's."""

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from ceiling_scout import catalog
from ceiling_scout.kernels.ops.attention.op import attention
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.padding.sdpa import arguments_of
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.attention import heads_line_up


@graph_op
def dropout_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, scale: float | None) -> Tensor:
    return attention(q, k, v, causal=causal, dropout=dropout, scale=scale)


class DropoutAttention(KernelRemedy):
    name = "dropout-attention"
    redraws = True
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in graph.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            q, k, v, mask, dropout, causal, scale, _ = arguments_of(node).values()
            dtype = fx.example(node).dtype
            if (
                mask is None
                and all(setting is None or isinstance(setting, int | float) for setting in (dropout, causal, scale))
                and 0 < dropout < 1
                and catalog.DROPOUT_ATTENTION.accepts(dtype)
                and all(fx.is_float_tensor(each) and can_launch(fx.example(each)) for each in (q, k, v))
                and heads_line_up(q, k, v)
                and catalog.DROPOUT_ATTENTION.accepts(width=int(fx.shape(q)[3]))
            ):
                with inserting_for(node):
                    substitute(node, fx.call(graph, dropout_attention, q, k, v, dropout, bool(causal), scale))
                fx.remove([node])
                self.num_matches += 1

    def summary(self) -> str | None:
        return f"our attention kernel draws the dropout in {self.num_matches} places" if self.num_matches else None


REMEDY = DropoutAttention
