"""Rotary embedding of neighbouring pairs, for inference, with the RMSNorms and the concatenation before it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.kernels.runtime.device import can_launch, next_power_of_two
from ceiling_scout.kernels.runtime.library import define_op, needs_grad

BLOCK_VALUES, VALUES_PER_WARP = 4096, 1024


def interleaved_rotary(
    parts: list[Tensor], weights: list[Tensor], cos: Tensor, sin: Tensor, eps: float, heads_dim: int, dtype: torch.dtype
) -> Tensor:
    """The parts have four dimensions, and are joined along their tokens. Each has an RMSNorm weight, or none has.

    The tables broadcast against the result, and are the same for all heads.
    """
    tensors = *parts, *weights, cos, sin
    is_ours = can_launch(*tensors) and not needs_grad(*tensors)
    return (_op if is_ours else reference)(cos, sin, parts, weights, eps, heads_dim, dtype)


def reference(
    cos: Tensor, sin: Tensor, parts: list[Tensor], weights: list[Tensor], eps: float, heads_dim: int, dtype: torch.dtype
) -> Tensor:
    parts = [part.to(torch.promote_types(part.dtype, torch.float32)) for part in parts]
    if weights:
        parts = [F.rms_norm(x, x.shape[-1:], eps=eps) * weight for x, weight in zip(parts, weights, strict=True)]
    x = torch.cat(parts, 3 - heads_dim)
    turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return (x * cos + turned * sin).to(dtype).contiguous()


def _allocate(
    cos: Tensor, sin: Tensor, parts: list[Tensor], weights: list[Tensor], eps: float, heads_dim: int, dtype: torch.dtype
) -> Tensor:
    shape = list(parts[0].shape)
    shape[3 - heads_dim] = sum(part.shape[3 - heads_dim] for part in parts)
    return parts[0].new_empty(shape, dtype=dtype)


def _launch(
    cos: Tensor, sin: Tensor, parts: list[Tensor], weights: list[Tensor], eps: float, heads_dim: int, dtype: torch.dtype
) -> Tensor:
    from ceiling_scout.kernels.ops.interleaved_rotary.kernel import rotate_pairs

    def strided(x: Tensor) -> tuple[Any, ...]:
        return x, x.stride(0), x.stride(3 - heads_dim), x.stride(heads_dim)

    out = _allocate(cos, sin, parts, weights, eps, heads_dim, dtype)
    heads, head_dim, lengths = out.shape[heads_dim], out.shape[3], [part.shape[3 - heads_dim] for part in parts]
    cos, sin, *parts = (x if x.stride(-1) == 1 else x.contiguous() for x in (cos, sin, *parts))
    pieces = (x.expand(out.shape).split(lengths, 3 - heads_dim) for x in (out, cos, sin))
    block_d = next_power_of_two(head_dim)
    block_h = min(next_power_of_two(heads), max(BLOCK_VALUES // block_d, 1))
    for index, tensors in enumerate(zip(parts, *pieces, strict=True)):
        rotate_pairs[(len(out) * lengths[index], -(-heads // block_h))](
            *map(strided, tensors), weights[index].contiguous() if weights else None, lengths[index], eps,
            heads, head_dim, block_h, block_d, num_warps=max(block_h * block_d // VALUES_PER_WARP, 1),
        )  # fmt: skip
    return out


_op = define_op(
    "interleaved_rotary(Tensor cos, Tensor sin, Tensor[] parts, Tensor[] weights, float eps, int heads_dim,"
    " ScalarType dtype) -> Tensor",
    _launch,
    _allocate,
)
