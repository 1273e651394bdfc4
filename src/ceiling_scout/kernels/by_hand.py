"""The public kernels that replace only a few of torch's ops. A small call is one prepared launch, or else those ops.

Anything unusual or invalid goes to the op, which knows the answer or the message. Plans call the ops directly.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ceiling_scout.compat import torch as private
from ceiling_scout.kernels import small_calls
from ceiling_scout.kernels.common.activations import ACTIVATIONS
from ceiling_scout.kernels.ops.attention import op as attention_op
from ceiling_scout.kernels.ops.bsr_matmul import op as bsr_op
from ceiling_scout.kernels.ops.bsr_matmul.format import BlockSparse
from ceiling_scout.kernels.ops.cross_entropy import op as cross_entropy_op
from ceiling_scout.kernels.ops.gated_act import op as gated_act_op
from ceiling_scout.kernels.ops.gather_scatter import op as gather_scatter_op
from ceiling_scout.kernels.ops.gemm_epilogue import op as gemm_op
from ceiling_scout.kernels.ops.linear_cross_entropy import op as linear_cross_entropy_op
from ceiling_scout.kernels.ops.norm import op as norm_op
from ceiling_scout.kernels.ops.softmax import op as softmax_op
from ceiling_scout.kernels.ops.sparse24_matmul import op as sparse24_op
from ceiling_scout.kernels.runtime import small
from ceiling_scout.utils.errors import MissingSymbol

Op = TypeVar("Op", bound=Callable[..., Any])

# Torch's own checks cost a valid call nothing more.
_REFUSALS = RuntimeError, TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError, MissingSymbol
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}  # as ATen numbers them


def _published_as(op: Op) -> Callable[[Op], Op]:
    """Adds no frame. Where eager is a single op, `_in_front_of` would cost a tenth of the call."""

    def decorate(function: Op) -> Op:
        functools.update_wrapper(function, op)
        function.__module__ = __name__  # so that pickle finds it
        return function

    return decorate


def _in_front_of(op: Op) -> Callable[[Callable[..., Any]], Op]:
    """The decorated function takes the op's arguments, and returns None to leave a call to it."""

    def decorate(plain: Callable[..., Any]) -> Op:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return op(*args, **kwargs)
            try:
                result = plain(*args, **kwargs)
            except _REFUSALS:
                result = None
            return op(*args, **kwargs) if result is None else result

        # Dynamo counts recompiles by code object.
        call.__code__ = call.__code__.replace(co_name=op.__name__)
        return _published_as(op)(cast(Op, call))

    return decorate


@_published_as(softmax_op.softmax)
def softmax(x: Tensor, dim: int = -1, *, log: bool = False) -> Tensor:
    if small.is_small(x):
        try:  # autocast leaves these two alone
            return private.log_softmax(x, dim, False) if log else private.softmax(x, dim, False)
        except _REFUSALS:
            pass
    return softmax_op.softmax(x, dim, log=log)


@_in_front_of(norm_op.norm)
def norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, residual: Tensor | None = None,
    eps: float = 1e-5, rms: bool = False, activation: str | None = None, return_sum: bool = False,
) -> Any:  # fmt: skip
    if not small.is_small(x):
        return None
    if not return_sum and (y := small_calls.norm((eps, rms, activation), x, residual, weight, bias)) is not None:
        return y
    if not eps >= 0 or small.is_autocast() or not small.is_like(residual, x):
        return None
    if weight is not None and weight.dtype != x.dtype:
        return None
    x = x if residual is None else x + residual
    if not rms:
        y = torch.layer_norm(x, (x.shape[-1],), weight, bias, eps)
    elif bias is None:
        y = torch.rms_norm(x, (x.shape[-1],), weight, eps)
    else:
        return None
    y = y if activation is None else ACTIVATIONS[activation](y)
    return (y, x) if return_sum else y


@_in_front_of(gated_act_op.gated_act)
def gated_act(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor | None:
    if not small.is_small(gate):
        return None
    if (y := small_calls.gated_act((activation,), gate, up)) is not None:
        return y
    return ACTIVATIONS[activation](gate) * up if small.is_like(up, gate) else None


@_in_front_of(gemm_op.linear_act)
def linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = "gelu",
    residual: Tensor | None = None,
) -> Tensor | None:  # fmt: skip
    if not _is_small_linear(x, weight):
        return None
    if (y := small_calls.linear((activation, None), x, weight, bias, None, None, residual)) is not None:
        return y
    if (y := _linear(x, weight, bias)) is None or not small.is_like(residual, y):
        return None
    y = y if activation is None else ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


@_in_front_of(gemm_op.gated_linear)
def gated_linear(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str = "silu", gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
) -> Tensor | None:  # fmt: skip
    if not _is_small_linear(x, gate_weight) or activation is None or up_weight is None:
        return None
    if (y := small_calls.linear((activation, None), x, gate_weight, gate_bias, up_weight, up_bias, None)) is not None:
        return y
    if not (small.is_like(up_weight, gate_weight) and _is_bias(up_bias, up_weight)):
        return None
    gate = _linear(x, gate_weight, gate_bias)
    return None if gate is None else ACTIVATIONS[activation](gate) * F.linear(x, up_weight, up_bias)


@_published_as(cross_entropy_op.cross_entropy)
def cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:  # fmt: skip
    if small.is_small(logits) and logits.dtype is not torch.float64:
        try:
            if target.dtype is torch.int64 and 0 <= label_smoothing <= 1:
                number = _REDUCTIONS[reduction]
                if logits.ndim == 2:  # torch then checks the target's shape
                    if label_smoothing:
                        wide = logits.float()
                        return private.cross_entropy_loss(wide, target, None, number, ignore_index, label_smoothing)
                    return private.nll_loss(logits.log_softmax(1, torch.float32), target, None, number, ignore_index)
                if target.shape == logits.shape[:-1]:
                    return cross_entropy_op.reference(logits, target, ignore_index, label_smoothing, reduction)
        except _REFUSALS:
            pass
    return cross_entropy_op.cross_entropy(
        logits, target, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction
    )


@_in_front_of(linear_cross_entropy_op.linear_cross_entropy)
def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor | None:
    if options.get("reduction") == "none" or not _is_small_linear(x, weight):
        return None
    logits = small_calls.linear((None, torch.float32), x, weight, bias, None, None, None)
    logits = _linear(x, weight, bias) if logits is None else logits
    return None if logits is None else cross_entropy(logits, target, **options)


@_published_as(attention_op.attention)
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, dropout: float = 0.0, scale: float | None = None
) -> Tensor:
    if not is_dynamo_compiling():
        try:
            batch, heads, _, size = q.shape
            k_batch, k_heads, keys, _ = k_shape = k.shape
            # Scores stay on the chip, so eight of them cost about what one value in memory does.
            is_small = small.is_small(q, keys / (8 * size or 1))
            if is_small and batch == k_batch and k_shape == v.shape and 0 <= dropout < 1:
                if scale is None and heads == k_heads:  # torch is slow to parse keywords
                    return F.scaled_dot_product_attention(q, k, v, None, dropout, causal)
                is_gqa = heads != k_heads
                return F.scaled_dot_product_attention(q, k, v, None, dropout, causal, scale=scale, enable_gqa=is_gqa)
        except _REFUSALS:
            pass
    return attention_op.attention(q, k, v, causal=causal, dropout=dropout, scale=scale)


@_in_front_of(sparse24_op.sparse24_matmul)
def sparse24_matmul(x: Tensor, weight: sparse24_op.TwoFour, bias: Tensor | None = None) -> Tensor | None:
    # A large weight takes long to read however few the rows are, and ours reads half of it.
    if not (_is_small_linear(x, dense := weight.dense) and small.is_small(dense, 1 / 16)):
        return None
    y = small_calls.linear((None, None), x, dense, bias, None, None, None)
    return _linear(x, dense, bias) if y is None else y


@_in_front_of(bsr_op.bsr_matmul)
def bsr_matmul(x: Tensor, weight: BlockSparse, bias: Tensor | None = None) -> Tensor | None:
    if not bsr_op.is_small(x, values := weight.values):
        return None
    return small_calls.bsr_matmul((weight.shape, weight.places.shape), x, values, bias, weight.by_row)


@_in_front_of(gather_scatter_op.gather_scatter)
def gather_scatter(
    x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None = None, *, size: int, reduce: str = "sum",
    is_sorted: bool = False,
) -> Tensor | None:  # fmt: skip
    if type(size) is not int or not small.is_small(x):
        return None
    return small_calls.gather_scatter((size, reduce, is_sorted), x, source, target, weight, None, None)


def _is_small_linear(x: Tensor, weight: Tensor) -> bool:
    outputs, inputs = weight.shape
    return small.is_small(x, outputs / (inputs or 1))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    return F.linear(x, weight, bias) if _is_bias(bias, weight) else None


def _is_bias(bias: Tensor | None, weight: Tensor) -> bool:
    return bias is None or (bias.ndim == 1 and bias.numel() == weight.shape[0])
