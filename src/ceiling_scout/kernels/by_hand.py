"""The public kernels that replace only a few of torch's ops, and so leave small calls to those.

Anything unusual or invalid goes to the op, which knows the answer or the message. Plans call the ops directly.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ceiling_scout.compat import torch as private
from ceiling_scout.kernels.common.activations import ACTIVATIONS
from ceiling_scout.kernels.ops.attention import op as attention_op
from ceiling_scout.kernels.ops.cross_entropy import op as cross_entropy_op
from ceiling_scout.kernels.ops.gated_act import op as gated_act_op
from ceiling_scout.kernels.ops.gemm_epilogue import op as gemm_op
from ceiling_scout.kernels.ops.linear_cross_entropy import op as linear_cross_entropy_op
from ceiling_scout.kernels.ops.norm import op as norm_op
from ceiling_scout.kernels.ops.softmax import op as softmax_op
from ceiling_scout.kernels.ops.sparse24_matmul import op as sparse24_op
from ceiling_scout.kernels.runtime import small

Op = TypeVar("Op", bound=Callable[..., Any])

_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
# Our checks are paid for by skipping torch's Python, and by writing over what we have just made.
_QUICK = ACTIVATIONS | {"relu": torch.relu, "silu": lambda x: private.silu(x)}
_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: private.gelu_(x),
    "gelu_tanh": lambda x: private.gelu_(x, approximate="tanh"),
    "relu": torch.relu_,
    "silu": lambda x: private.silu_(x),
}


def _in_front_of(op: Op) -> Callable[[Callable[..., Any]], Op]:
    """The decorated function takes the op's arguments, and returns None to leave a call to it."""

    def decorate(plain: Callable[..., Any]) -> Op:
        @functools.wraps(op)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return op(*args, **kwargs)
            try:
                result = plain(*args, **kwargs)
            except (RuntimeError, TypeError, ValueError, LookupError, AttributeError):
                result = None  # torch's own checks cost a valid call nothing more
            return op(*args, **kwargs) if result is None else result

        call.__module__ = __name__  # so that pickle finds it
        # Dynamo counts recompiles by code object.
        call.__code__ = call.__code__.replace(co_name=op.__name__)  # type: ignore[attr-defined]
        return cast(Op, call)

    return decorate


@_in_front_of(softmax_op.softmax)
def softmax(x: Tensor, dim: int = -1, *, log: bool = False) -> Tensor | None:
    if not small.is_small(x):
        return None
    return (private.log_softmax if log else private.softmax)(x, dim, False)  # which autocast leaves alone


@_in_front_of(norm_op.norm)
def norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, residual: Tensor | None = None,
    eps: float = 1e-5, rms: bool = False, activation: str | None = None, return_sum: bool = False,
) -> Any:  # fmt: skip
    if not (small.is_small(x) and eps >= 0) or small.is_autocast() or not _is_like(residual, x):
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
    y = y if activation is None else _activated(y, activation)
    return (y, x) if return_sum else y


@_in_front_of(gated_act_op.gated_act)
def gated_act(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor | None:
    return _times(_QUICK[activation](gate), up) if small.is_small(gate) and _is_like(up, gate) else None


@_in_front_of(gemm_op.linear_act)
def linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = "gelu",
    residual: Tensor | None = None,
) -> Tensor | None:  # fmt: skip
    if (y := _small_linear(x, weight, bias)) is None or not _is_like(residual, y):
        return None
    y = y if activation is None else _activated(y, activation)
    return y if residual is None else y + residual


@_in_front_of(gemm_op.gated_linear)
def gated_linear(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str = "silu", gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
) -> Tensor | None:  # fmt: skip
    if not (_is_like(up_weight, gate_weight) and _is_bias(up_bias, up_weight)):
        return None
    gate = _small_linear(x, gate_weight, gate_bias)
    return None if gate is None else _times(_activated(gate, activation), F.linear(x, up_weight, up_bias))


@_in_front_of(cross_entropy_op.cross_entropy)
def cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, label_smoothing: float = 0.0, reduction: str = "mean"
) -> Tensor | None:
    if not small.is_small(logits) or logits.dtype == torch.float64 or not 0 <= label_smoothing <= 1:
        return None
    if target.shape != logits.shape[:-1] or target.dtype != torch.int64 or reduction not in _REDUCTIONS:
        return None
    if logits.ndim != 2:
        return cross_entropy_op.reference(logits, target, ignore_index, label_smoothing, reduction)
    return private.cross_entropy(logits.float(), target, None, _REDUCTIONS[reduction], ignore_index, label_smoothing)


@_in_front_of(linear_cross_entropy_op.linear_cross_entropy)
def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor | None:
    if options.get("reduction") == "none" or (logits := _small_linear(x, weight, bias)) is None:
        return None
    return cross_entropy(logits, target, **options)


@_in_front_of(attention_op.attention)
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, dropout: float = 0.0, scale: float | None = None
) -> Tensor | None:
    (batch, heads, _, size), (k_batch, k_heads, keys, _) = q.shape, k.shape
    # Scores stay on the chip, so eight of them cost about what one value in memory does.
    if not (small.is_small(q, keys / (8 * size or 1)) and batch == k_batch and k.shape == v.shape and 0 <= dropout < 1):
        return None
    return F.scaled_dot_product_attention(q, k, v, None, dropout, causal, scale=scale, enable_gqa=heads != k_heads)


@_in_front_of(sparse24_op.sparse24_matmul)
def sparse24_matmul(x: Tensor, weight: sparse24_op.TwoFour, bias: Tensor | None = None) -> Tensor | None:
    # A large weight takes long to read however few the rows are, and ours reads half of it.
    return _small_linear(x, weight.dense, bias) if small.is_small(weight.dense, 1 / 16) else None


def _activated(fresh: Tensor, activation: str) -> Tensor:
    return (_QUICK if _is_tracked(fresh) else _IN_PLACE)[activation](fresh)


def _times(fresh: Tensor, other: Tensor) -> Tensor:
    return fresh * other if other.requires_grad or _is_tracked(fresh) else fresh.mul_(other)


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad or private.functorch_transforms_active()


def _small_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    outputs, inputs = weight.shape
    return F.linear(x, weight, bias) if small.is_small(x, outputs / (inputs or 1)) and _is_bias(bias, weight) else None


def _is_bias(bias: Tensor | None, weight: Tensor) -> bool:
    return bias is None or (bias.ndim == 1 and bias.numel() == weight.shape[0])


def _is_like(tensor: Tensor | None, other: Tensor) -> bool:
    """Torch would broadcast or promote where the op refuses."""
    return tensor is None or (tensor.shape == other.shape and tensor.dtype == other.dtype)
