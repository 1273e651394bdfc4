"""The softmax of graph attention: over the edges that go to each node."""

from typing import Any

import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.device import next_power_of_two
from ceiling_scout.kernels.runtime.launcher import launch_kernel
from ceiling_scout.kernels.runtime.library import define_op, direct, needs_grad

_BLOCK_E, _BLOCK_M, _MAX_BLOCK_H, _NUM_WARPS = 16, 8, 8, 4


def edge_softmax(scores: Tensor, target: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
    """`scores` are [edges, heads]. `order` and `bounds` come from `sort_edges`, with `target` as the key."""
    return _EdgeSoftmax.apply(scores, target, order, bounds) if needs_grad(scores) else _op(scores, order, bounds)


def _allocate(scores: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
    return scores.new_empty(scores.shape)


def _launch(scores: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
    from ceiling_scout.kernels.ops.gather_scatter import softmax_kernel

    result, rows, heads = _allocate(scores, order, bounds), bounds.shape[0] - 1, scores.shape[1]
    block_h = min(next_power_of_two(heads), _MAX_BLOCK_H)
    launch_kernel(
        softmax_kernel.edge_softmax, (-(-rows // _BLOCK_M), -(-heads // block_h)),
        (scores.contiguous(), order, bounds, result), rows, heads, _BLOCK_E, _BLOCK_M, block_h, num_warps=_NUM_WARPS,
    )  # fmt: skip
    return result


_op = direct(define_op("edge_softmax(Tensor scores, Tensor order, Tensor bounds) -> Tensor", _launch, _allocate))


class _EdgeSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, target: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
        result = _op(scores, order, bounds)
        ctx.save_for_backward(result, target, bounds)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        result, target, bounds = ctx.saved_tensors
        weighted = grad.float() * result
        sums = weighted.new_zeros(bounds.shape[0] - 1, result.shape[1]).index_add(0, target, weighted)
        return (weighted - result * sums.index_select(0, target)).to(result.dtype), None, None, None
