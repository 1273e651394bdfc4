"""Run attention with dropout as our kernel, whose random numbers cost less than the library's."""

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from ceiling_scout import catalog
from ceiling_scout.kernels.ops.attention.op import attention
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.nodes import named_arguments
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy

_PARAMETERS = {
    "query": None, "key": None, "value": None, "attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None,
    "enable_gqa": False,
}  # fmt: skip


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
            q, k, v, mask, dropout, causal, scale, _ = named_arguments(node, _PARAMETERS).values()
            dtype = fx.example(node).dtype
            if (
                mask is None
                and all(setting is None or isinstance(setting, int | float) for setting in (dropout, causal, scale))
                and 0 < dropout < 1
                and catalog.DROPOUT_ATTENTION.accepts(dtype)
                and all(fx.is_float_tensor(each) and can_launch(fx.example(each)) for each in (q, k, v))
                and _fit_the_kernel(*map(fx.shape, (q, k, v)))
            ):
                with inserting_for(node):
                    substitute(node, fx.call(graph, dropout_attention, q, k, v, dropout, bool(causal), scale))
                fx.remove([node])
                self.num_matches += 1

    def summary(self) -> str | None:
        return f"our attention kernel draws the dropout in {self.num_matches} places" if self.num_matches else None


def _fit_the_kernel(q: tuple[int | str, ...], k: tuple[int | str, ...], v: tuple[int | str, ...]) -> bool:
    """The library also broadcasts, which we do not."""
    if not (len(q) == len(k) == 4 and k == v and isinstance(q[1], int) and isinstance(k[1], int)):
        return False
    return (
        q[0] == k[0]
        and q[3] == k[3]
        and isinstance(q[3], int)
        and catalog.DROPOUT_ATTENTION.accepts(width=q[3])
        and q[1] % k[1] == 0
    )


REMEDY = DropoutAttention
