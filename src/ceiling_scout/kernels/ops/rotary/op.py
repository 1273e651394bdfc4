"""Rotary position embedding (RoPE) of queries and keys, in one launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.kernels.runtime.device import can_launch, next_power_of_two
from ceiling_scout.kernels.runtime.library import define_op, needs_grad, refuse_second_derivative

MAX_HEAD_DIM = catalog.ROTARY.max_width


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for q and k, as `apply_rotary_pos_emb` of transformers' Llama.

    q and k are (batch, heads, length, head_dim). cos and sin are (length, width) or (batch or 1, length, width).
    Columns past `width` are left as they are.
    """
    _check(q, k, cos, sin)
    return rotated(q, k, cos, sin, torch.promote_types(q.dtype, cos.dtype))


def rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With no checks, for rewritten graphs. The kernel writes `dtype`."""
    unusual = q.dtype != k.dtype or cos.dtype != sin.dtype or q.shape[-1] > MAX_HEAD_DIM
    if unusual or not can_launch(q, k, cos, sin) or needs_grad(cos, sin):
        return reference(q, k, cos, sin)
    return _Rotary.apply(q, k, cos, sin, dtype) if needs_grad(q, k) else _op(q, k, cos, sin, dtype, False)


def reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    width = cos.shape[-1]

    def rotate(x: Tensor) -> Tensor:
        swapped = torch.cat((-x[..., width // 2 : width], x[..., : width // 2]), dim=-1)
        rotated = x[..., :width] * cos.unsqueeze(-3) + swapped * sin.unsqueeze(-3)
        return rotated if width == x.shape[-1] else torch.cat((rotated, x[..., width:]), dim=-1)

    return rotate(q), rotate(k)


class Config(NamedTuple):
    block_h: int
    block_m: int
    num_warps: int
    whole: bool = False  # load whole rows and their partners, not two halves
    eviction_policy: str = ""


def _configs(row_bytes: int) -> list[Config]:
    """Each thread takes 16 bytes of both halves of each of the tile's heads."""
    halves = [
        Config(block_h, max(1, num_warps * 1024 // row_bytes), num_warps, False, eviction_policy)
        for block_h, num_warps in ((2, 4), (4, 2), (4, 1), (1, 4), (2, 2))
        for eviction_policy in ("", "evict_first")
    ]
    return halves + [
        Config(block_h, max(1, num_warps * 512 // row_bytes), num_warps, True, eviction_policy)
        for block_h, num_warps in ((2, 4), (4, 4), (4, 2))
        for eviction_policy in ("", "evict_first")
    ]


_TUNER = Autotuner("rotary", _configs, __file__)


def _allocate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool
) -> tuple[Tensor, Tensor]:
    return _empty_like(q, dtype), _empty_like(k, dtype)


def _launch(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool
) -> tuple[Tensor, Tensor]:
    from ceiling_scout.kernels.ops.rotary.kernel import rotate

    new_q, new_k = _allocate(q, k, cos, sin, dtype, backward)
    q, k, cos, sin = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, cos, sin))
    batch, q_heads, length, head_dim = q.shape
    k_heads, width = k.shape[1], cos.shape[-1]
    tensors = (q, k, new_q, new_k, cos.expand(batch, length, width), sin.expand(batch, length, width))
    strides = [x.stride()[:-1] for x in tensors]

    def run(config: Config) -> None:
        head_tiles = -(-q_heads // config.block_h) + -(-k_heads // config.block_h)
        rotate[(batch * -(-length // config.block_m) * head_tiles,)](
            *tensors, *strides, length, q_heads, k_heads, head_dim, width // 2, backward,
            config.block_h, config.block_m, config.whole, config.eviction_policy, num_warps=config.num_warps,
        )  # fmt: skip

    _TUNER.run(q.device, (next_power_of_two(head_dim) * q.element_size(),), run)
    return new_q, new_k


_op = define_op(
    "rotary(Tensor q, Tensor k, Tensor cos, Tensor sin, ScalarType dtype, bool backward) -> (Tensor, Tensor)",
    _launch,
    _allocate,
)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = q.dtype
        return _op(q, k, cos, sin, dtype, False)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("rotary")
        cos, sin = ctx.saved_tensors
        grad_q, grad_k = _op(grad_q, grad_k, cos, sin, ctx.dtype, True)
        return grad_q, grad_k, None, None, None


def _empty_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Heads and positions keep their order in memory, so that a transposed view stays free to undo."""
    _, heads, length, head_dim = x.shape
    if x.stride(1) >= x.stride(2):
        return x.new_empty(x.shape, dtype=dtype)
    return x.new_empty_strided(x.shape, (length * heads * head_dim, head_dim, heads * head_dim, 1), dtype=dtype)


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("cos", cos), ("sin", sin)):
        if not tensor.is_floating_point() or tensor.device != q.device:
            raise ValueError(f"{name} must hold floats on {q.device}, not {tensor.dtype} on {tensor.device}.")
    if q.ndim != 4 or k.ndim != 4 or q.shape[0] != k.shape[0] or q.shape[2:] != k.shape[2:]:
        raise ValueError(
            "q and k must be (batch, heads, length, size) and differ only in heads, "
            f"not {tuple(q.shape)} and {tuple(k.shape)}."
        )
    batch, _, length, size = q.shape
    fits = cos.ndim == 2 or (cos.ndim == 3 and (cos.shape[0] == 1 or cos.shape[0] == batch))
    if not fits or cos.shape != sin.shape or cos.shape[-2] != length or cos.shape[-1] > size or cos.shape[-1] % 2:
        raise ValueError(
            f"cos and sin must both be ({length}, width) or (1 or {batch}, {length}, width), with an even width of at "
            f"most {size}, not {tuple(cos.shape)} and {tuple(sin.shape)}."
        )
