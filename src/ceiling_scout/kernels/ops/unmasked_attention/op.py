"""Attention with no mask and no gradient, on Hopper, as encoders and diffusion models have it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.kernels.runtime.device import can_launch, is_tma_aligned, next_power_of_two, num_sms, tma_descriptor
from ceiling_scout.kernels.runtime.gluon_route import GluonRoute
from ceiling_scout.kernels.runtime.library import define_op, needs_grad

ROWS = 64  # queries of a warpgroup
MIN_KEYS, MIN_SCORES = 512, 2**26  # with fewer, starting and storing each tile costs what the softmax saves
MIN_FILL = 0.85  # of the tiles and of their waves
REDO_SPAN = 512
MAX_QUERIES = 2**30  # in all heads


class Config(NamedTuple):
    parts: int  # warpgroups that multiply
    block_n: int  # keys in a step
    num_stages: int
    q_stages: int
    pingpong: bool


CONFIGS = {64: Config(4, 64, 6, 2, pingpong=False), 128: Config(2, 128, 3, 1, pingpong=True)}  # by a padded head's size

_ROUTE = GluonRoute("unmasked_attention", __file__)


def unmasked_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """On [batch, heads, length, head_dim]. k and v have one shape, and perhaps fewer heads."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return (_op if can_launch(q, k, v) and not needs_grad(q, k, v) else reference)(q, k, v, scale)


def reference(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """The result has its heads inside its positions, so that merging them needs no copy."""
    out = F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=bool(q.shape[1] != k.shape[1]))
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def kernel_wins(q_shape: Sequence[int], key_length: int, dtype: torch.dtype, sms: int) -> bool:
    batch, heads, query_length, head_dim = q_shape
    queries = batch * heads * query_length
    fits = catalog.UNMASKED_ATTENTION.accepts(dtype, width=head_dim) and queries <= MAX_QUERIES
    if not fits or key_length < MIN_KEYS or queries * key_length < MIN_SCORES:
        return False
    block_m = CONFIGS[next_power_of_two(head_dim)].parts * ROWS
    waves = -(-batch * heads * -(-query_length // block_m) // sms)
    return queries >= MIN_FILL * waves * sms * block_m


def _allocate(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return q.new_empty(q.transpose(1, 2).shape).transpose(1, 2)


def _launch(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    wins = kernel_wins(q.shape, k.shape[2], q.dtype, num_sms(q.device))
    if not (wins and scale > 0 and all(map(is_tma_aligned, (q, k, v)))):
        return reference(q, k, v, scale)
    return _ROUTE.run(q.device, (q.shape[3],), q.numel() * k.shape[2], partial(_attend, q, k, v, scale))


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, use_gluon: bool) -> Tensor:
    if not use_gluon:
        return reference(q, k, v, scale)
    from ceiling_scout.kernels.ops.unmasked_attention.kernel_sm90 import unmasked_attention as kernel

    out, overflowed = _allocate(q, k, v, scale), q.new_empty(q.shape[:3], dtype=torch.bool)
    batch, heads, query_length, head_dim = q.shape
    width = next_power_of_two(head_dim)
    config, tail = CONFIGS[width], max(next_power_of_two(head_dim - width // 2), 16)
    works = batch * heads * (tiles := -(-query_length // (config.parts * ROWS)))
    tiled = zip((q, k, v, out), (ROWS, config.block_n, config.block_n, ROWS), strict=True)
    kernel[(min(works, num_sms(q.device)),)](
        *(tma_descriptor(x, [1, 1, rows, width], use_gluon=True) for x, rows in tiled), overflowed, works, tiles,
        heads, heads // k.shape[1], query_length, k.shape[2], scale, config.parts, config.num_stages, config.q_stages,
        tail if tail < width // 2 else 0, config.pingpong, num_warps=4,
    )  # fmt: skip
    redo(q, k, v, out, overflowed, scale)
    return out


def redo(q: Tensor, k: Tensor, v: Tensor, out: Tensor, overflowed: Tensor, scale: float) -> None:
    """Write each tile of `out` anew in which a row is flagged."""
    from ceiling_scout.kernels.ops.unmasked_attention.kernel import redo_overflowed

    def strided(x: Tensor) -> tuple[Any, ...]:
        return x, *x.stride()[:3]

    batch, heads, query_length, head_dim = q.shape
    tiles = -(-query_length // REDO_SPAN)
    redo_overflowed[(batch * heads * tiles,)](
        *map(strided, (q, k, v, out)), overflowed, tiles, heads, heads // k.shape[1], query_length, k.shape[2], scale,
        head_dim, next_power_of_two(head_dim), REDO_SPAN, ROWS, num_warps=4, num_stages=1,
    )  # fmt: skip


_op = define_op("unmasked_attention(Tensor q, Tensor k, Tensor v, float scale) -> Tensor", _launch, _allocate)
