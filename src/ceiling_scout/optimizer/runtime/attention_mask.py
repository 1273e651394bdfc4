"""Attention's masks as one bias for the library's fused kernels, with eager's results where a query sees no key.

Such a query is blind: its scores were overwritten, or lost in rounding beside a huge bias. It weighs the keys that are
hidden least, all alike. If they are all at minus infinity, the row is empty: NaN where attention is written out,
and zero in the library's math backend.
"""

import json
import math
from typing import Any

import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.library import needs_grad
from ceiling_scout.optimizer.fx.ops import graph_op

_USUAL_SCORE = 256  # at most
_LOST_SPACING = 32  # between neighbouring floats: no usual score moves a sum so coarse


@graph_op
def shifted_mask(
    tensors: list[Tensor | None], steps: str, heads: int | None, dtype: torch.dtype, device: torch.device, trains: bool
) -> list[Tensor]:
    """The bias, which queries are blind, which rows are empty and, if `trains`, what `blind_queries` needs.

    `steps` is JSON: the kind, number, scores' dimensions and dtype of each `Term`. They are run on scores of zero.
    Each row is then shifted to peak at zero, which a softmax cannot tell. Else 16 bits would lose a large bias such as
    ALiBi's, and a blind query would get far too large a gradient.
    """
    mask = torch.zeros((1, 1, 1, 1), dtype=dtype, device=device)
    lost, gate = torch.zeros_like(mask, dtype=torch.bool), torch.ones_like(mask)  # the gate is d(mask) / d(score)
    for tensor, (kind, number, scores_ndim, name) in zip(tensors, json.loads(steps), strict=True):
        if heads and tensor is not None and tensor.ndim == scores_ndim == 3 and tensor.shape[0] > 1:
            tensor = tensor.unflatten(0, (-1, heads))
        step_dtype = getattr(torch, name)
        mask, limits = mask.to(step_dtype), torch.finfo(step_dtype)
        score = number if number >= limits.min else -math.inf
        if kind == "scale":
            mask = mask if number == 1 else mask * number
        elif tensor is None:
            gate = gate * ((mask > score) + (mask == score) * (0.5 if kind == "max" else 1))
            mask = torch.maximum(mask, mask.new_full((), score)) if kind == "max" else mask.clamp_min(score)
        elif kind == "add":
            mask = torch.add(mask, tensor, alpha=number).to(step_dtype)
            lost = lost | (mask < -_LOST_SPACING / limits.eps)
        else:
            hidden = tensor if kind == "hide" else ~tensor
            mask, lost, gate = torch.where(hidden, score, mask), lost | hidden, torch.where(hidden, 0, gate)
    mask = mask.to(torch.promote_types(mask.dtype, torch.float32))
    peak = mask.detach().amax(-1, keepdim=True)
    blind, empty = (lost | (mask < peak)).all(-1, keepdim=True), peak == -math.inf
    weights = [torch.where(blind & (gate > 0), mask.detach().softmax(-1) * gate, 0).to(dtype)] if trains else []
    mask = _NanGradient.apply(mask, empty) if needs_grad(mask) else mask
    lowest = torch.finfo(dtype).min / 2  # the kernels multiply it by log2(e)
    return [torch.where(empty, 0, mask - peak).clamp_min(lowest).to(dtype).contiguous(), blind, empty, *weights]


@graph_op
def contiguous_mask(mask: Tensor, dtype: torch.dtype, trains: bool) -> list[Tensor]:
    """As `shifted_mask`, for a mask that the math backend would have added in float32."""
    mask = (mask.to(dtype) if torch.is_autocast_enabled(mask.device.type) else mask).contiguous()
    peak = mask.detach().amax(-1, keepdim=True)
    mask = torch.where(empty := peak == -math.inf, 0, mask)
    shifted, blind, _, *weights = shifted_mask([mask], '[["add", 1, 4, "float32"]]', None, dtype, mask.device, trains)
    if mask.dtype == dtype:  # shifting rounds it, so that is only for rows that need it
        shifted = torch.where(peak.abs() > _USUAL_SCORE, shifted, mask)
    return [shifted, blind, empty, *weights]


@graph_op
def masked_operands(q: Tensor, k: Tensor, v: Tensor, shifted: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, values and mask for the library. A blind query is zero; an empty row spoils all values' gradients."""
    mask, blind, empty, *_ = shifted
    v = _NanGradient.apply(v, empty.any(-2, keepdim=True)) if needs_grad(v) else v
    return torch.where(blind, 0, q), v, mask.expand(*mask.shape[:2], q.shape[2], k.shape[2])


@graph_op
def blind_queries(
    result: Tensor, q: Tensor, k: Tensor, v: Tensor, shifted: list[Tensor], scale: float, fill: float
) -> Tensor:
    """The library's result with `fill` in the empty rows, and with the gradient that passes through an added mask."""
    _, _, empty, *weights = shifted
    if weights and needs_grad(q, k):
        return _BlindQueries.apply(result, q, k, v, empty, weights[0], scale, fill)
    return result.masked_fill(empty, fill)


class _NanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, where: Tensor) -> Tensor:
        ctx.save_for_backward(where)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.saved_tensors[0], math.nan, grad), None


class _BlindQueries(torch.autograd.Function):
    """Autograd does not know that a sum lost its scores, so eager's gradient reaches them. The library's cannot.

    Under dropout, these rows' part is taken over all keys. That leaves its mean as it is.
    """

    @staticmethod
    def forward(
        ctx: Any, result: Tensor, q: Tensor, k: Tensor, v: Tensor, empty: Tensor, weights: Tensor, scale: float,
        fill: float,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(result, q, k, v, empty, weights)
        ctx.scale = scale
        return result.masked_fill(empty, fill)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        result, q, k, v, empty, weights = ctx.saved_tensors
        grad = torch.where(empty, 0, grad)
        scale = ctx.scale / k.shape[2] if weights.shape[-1] == 1 else ctx.scale  # one weight stands for all keys
        scores = (grad @ v.mT - (grad * result).sum(-1, keepdim=True).to(v.dtype)) * weights
        grad_q = scores @ k * scale if ctx.needs_input_grad[1] else None
        grad_k = scores.mT @ q * scale if ctx.needs_input_grad[2] else None
        return grad, grad_q, grad_k, None, None, None, None, None
