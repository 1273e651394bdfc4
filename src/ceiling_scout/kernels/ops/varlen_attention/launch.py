"""When our variable-length kernels run, and with which tiles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ceiling_scout.kernels.ops.attention.op import dropout_scale_and_threshold, is_supported_rate
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.kernels.runtime.device import can_launch, is_hopper

HEAD_DIMS = (32, 64, 128)
_UNBOUNDED = 2**30  # as a window


class Config(NamedTuple):
    block_m: int  # queries in a tile
    block_n: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None


def _tuner(name: str, narrow: Config, wide: Config) -> Autotuner[Config]:
    """The configs for heads of up to 64 values, and of more."""
    return Autotuner(name, lambda head_dim: [narrow, wide] if head_dim <= 64 else [wide], __file__)


FORWARD = _tuner("varlen_forward", Config(64, 64, 4, 2, maxnreg=128), Config(64, 64, 4, 3))
BACKWARD_Q = _tuner("varlen_backward_q", Config(64, 32, 4, 3), Config(64, 64, 4, 2))
BACKWARD_KV = _tuner("varlen_backward_kv", Config(32, 64, 4, 3), Config(32, 64, 4, 3))


def takes(q: Tensor, dropout: float, scale: float) -> bool:
    """Before Hopper, FlashAttention-2 is at home."""
    return (
        q.dtype != torch.float32
        and q.shape[2] in HEAD_DIMS
        and (q.is_cpu or is_hopper(q.device))
        and can_launch(q)
        and scale > 0
        and (not dropout or is_supported_rate(dropout))
    )


def forward(q: Tensor, k: Tensor, v: Tensor, lse: Tensor, cu_seqlens: Tensor, seed: Tensor, *settings: Any) -> Tensor:
    """`settings` are the window's two sides, the dropout rate and the scale."""
    out = q.new_empty(q.shape)
    _launch(FORWARD, [q, k, v, out], [lse, cu_seqlens, seed], *settings)
    return out


def backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, cu_seqlens: Tensor, seed: Tensor,
    *settings: Any, into: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    grad_q, grad_k, grad_v = into or (x.new_empty(x.shape) for x in (q, k, v))
    rest = [lse, torch.empty_like(lse), cu_seqlens, seed]
    _launch(BACKWARD_Q, [q, k, v, grad_out, out, grad_q], rest, *settings)
    _launch(BACKWARD_KV, [q, k, v, grad_out, grad_k, grad_v], rest, *settings)
    return grad_q, grad_k, grad_v


def _launch(
    tuner: Autotuner[Config], rows: list[Tensor], rest: list[Tensor], left: int, right: int, dropout: float,
    scale: float,
) -> None:  # fmt: skip
    from ceiling_scout.kernels.ops.varlen_attention import kernel

    (tokens, heads, head_dim), kv_heads, sequences = rows[0].shape, rows[1].shape[1], len(rest[-2]) - 1
    window = [_UNBOUNDED if bound < 0 else min(bound, _UNBOUNDED) for bound in (left, right)]

    def run(config: Config) -> None:
        block, width = (config.block_n, kv_heads) if tuner is BACKWARD_KV else (config.block_m, heads)
        getattr(kernel, tuner.name)[((tokens // block + sequences) * width,)](
            *((x, *x.stride()[:2]) for x in rows), *rest, sequences, tokens, heads, heads // kv_heads, *window, scale,
            *dropout_scale_and_threshold(dropout), max(left, right) >= 0, dropout > 0, head_dim, config.block_m,
            config.block_n, num_warps=config.num_warps, num_stages=config.num_stages, maxnreg=config.maxnreg,
        )  # fmt: skip

    with torch.cuda.device(rows[0].get_device()):
        tuner.run(rows[0].device, (head_dim,), run)
