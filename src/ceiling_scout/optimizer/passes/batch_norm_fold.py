"""In inference, scale a convolution's weights instead of its far larger result.

The folding is part of the graph, so it follows any change of the weights or statistics.
"""

import operator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import no_side_effects_between
from ceiling_scout.optimizer.fx.nodes import named_arguments
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.patterns.convolutions import CONVOLUTIONS, conv_arguments
from ceiling_scout.optimizer.remedy import Remedy

_DEFAULTS = dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias", "training", "momentum"))


@graph_op
def fold_batch_norm(
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """`dtype` is the one that autocast would give the operands."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    scale = (var.to(wide) + eps).rsqrt()
    scale = scale if gain is None else scale * gain
    offset = -mean * scale if bias is None else (bias.to(wide) - mean) * scale
    offset = offset if shift is None else offset + shift
    return (weight * scale.view(-1, *[1] * (weight.ndim - 1))).to(dtype), offset.to(dtype)


class BatchNormFold(Remedy):
    name = "batch-norm-fold"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in list(graph.graph.find_nodes(op="call_function", target=torch.nn.functional.batch_norm)):
            norm = named_arguments(node, _DEFAULTS | {"eps": 1e-5})
            if norm["training"] or not _can_take_it(norm["input"], node):
                continue
            conv, dtype = conv_arguments(norm["input"]), fx.example(norm["input"]).dtype
            statistics = (norm[name] for name in ("running_mean", "running_var", "weight", "bias", "eps"))
            weights = [each and fx.before_autocast(each) for each in (conv["weight"], conv["bias"])]
            with inserting_for(node):
                both = fx.call(graph, fold_batch_norm, *weights, *statistics, dtype)
                conv["weight"], conv["bias"] = (fx.call(graph, operator.getitem, both, index) for index in (0, 1))
                result = fx.call(graph, norm["input"].target, *conv.values())
            substitute(node, result)
            fx.remove([norm["input"], node])
            self.num_matches += 1

    def summary(self) -> str | None:
        return f"{self.num_matches} BatchNorms are folded into their convolutions" if self.num_matches else None


def _can_take_it(conv: Node, norm: Node) -> bool:
    return (
        fx.called(conv) in CONVOLUTIONS
        and fx.is_float_tensor(conv)
        and len(conv.users) == 1
        and fx.example(conv).ndim == fx.example(conv_arguments(conv)["weight"]).ndim  # it has a batch
        and not fx.example(norm).requires_grad
        and no_side_effects_between(conv, norm)
    )


REMEDY = BatchNormFold
