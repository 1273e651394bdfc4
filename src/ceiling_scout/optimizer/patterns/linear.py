"""A linear layer, and the same GEMM on padded operands."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ceiling_scout import catalog
from ceiling_scout.compat.fx import is_erased
from ceiling_scout.kernels.common.kept_casts import cast_weight
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.ops import graph_op


class Linear(NamedTuple):
    """`x` has the result's dtype. The weight and bias are as they were before autocast: `as_layer` casts them."""

    x: Node
    weight: Node
    bias: Node | None
    transposed: bool  # the weight is (inputs, outputs)


def match_linear(node: Node) -> Linear | None:
    args: tuple[Any, ...] = node.args
    if is_erased(node) or node.target not in (F.linear, padded_linear):
        return None
    if node.target is padded_linear:
        return Linear(*args[:4])
    x, weight, bias = fx.named_arguments(node, dict.fromkeys(("input", "weight", "bias"))).values()
    fits = (
        all(fx.is_float_tensor(operand) for operand in (x, weight, bias) if operand)
        and len(fx.shape(x)) >= 2
        and [type(size) for size in fx.shape(weight)] == [int, int]
        and (bias is None or fx.shape(bias) == fx.shape(node)[-1:])
    )
    transposed = weight.meta.get("canonical") == "transpose"
    weight = weight.args[0] if transposed else weight
    return Linear(x, fx.before_autocast(weight), bias and fx.before_autocast(bias), transposed) if fits else None


def as_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The operands of `F.linear`, in the dtype that autocast would give them."""
    weight = cast_weight(weight.T if transposed else weight, dtype)
    return x.to(dtype), weight, None if bias is None else cast_weight(bias, dtype)


@graph_op
def padded_linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype) -> Tensor:
    """Autograd pads the incoming gradient, so the two GEMMs of the backward pass are aligned as well."""
    x, weight, bias = as_layer(x, weight, bias, transposed, dtype)
    outputs = len(weight)
    more_outputs, more_inputs = (0 if catalog.is_aligned(n) else catalog.padded_size(n) - n for n in weight.shape)
    if weight.stride(0) < weight.stride(1):  # padding it as it lies saves a transposing copy
        weight = F.pad(weight.T, (0, more_outputs, 0, more_inputs)).T
    else:
        weight = F.pad(weight, (0, more_inputs, 0, more_outputs))
    x = F.pad(x, (0, more_inputs)) if more_inputs else x
    if not more_outputs:
        return F.linear(x, weight, bias)
    return F.linear(x, weight, None if bias is None else F.pad(bias, (0, more_outputs)))[..., :outputs].contiguous()
