"""Attention for one new token over a KV cache: keys are read once for each GQA group, and only if unmasked."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.kernels.common.pdl import pdl_options, supports_pdl
from ceiling_scout.kernels.common.split_k import counters_on
from ceiling_scout.kernels.runtime.device import can_launch, is_tma_aligned, next_power_of_two, num_sms
from ceiling_scout.kernels.runtime.library import define_op, needs_grad

MAX_HEAD_BYTES = 512
MAX_GROUP = 64
MAX_SPLITS = 64


def attend(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """`scaled_dot_product_attention` with `enable_gqa` and no checks, for a q of (batch, heads, 1, head_dim).

    keys and values are (batch, kv_heads, length, head_dim). mask is boolean, (batch or 1, 1, 1, length).
    """
    if not is_supported(q, keys, values):
        return reference(q, keys, values, mask, scale)
    return _op(q, keys, values, mask, scale)


def store_and_attend(
    q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float,
    new_key: Tensor, new_value: Tensor, position: Tensor,
) -> Tensor:  # fmt: skip
    """First writes the token's own key and value into the KV cache, at `position`, which holds one index."""
    if is_supported(q, keys, values, new_key, new_value):
        return _storing_op(q, keys, values, mask, scale, new_key, new_value, position)
    return reference(q, keys.index_copy_(2, position, new_key), values.index_copy_(2, position, new_value), mask, scale)


def reference(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None = None) -> Tensor:
    return F.scaled_dot_product_attention(q, keys, values, mask, scale=scale, enable_gqa=True)


def is_supported(q: Tensor, keys: Tensor, *others: Tensor) -> bool:
    tensors = (q, keys, *others)
    return (
        can_launch(*tensors)
        and all(each.dtype == q.dtype and each.device == q.device and each.stride(3) == 1 for each in tensors)
        and q.shape[3] * q.element_size() <= MAX_HEAD_BYTES
        and q.shape[1] <= MAX_GROUP * keys.shape[1]
        and not needs_grad(*tensors)
    )


def _allocate(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


class Config(NamedTuple):
    block_n: int  # keys
    num_warps: int
    num_stages: int
    splits: int  # at most: a row with few keys uses fewer
    prefetch_bytes: int  # of all programs together
    late: int = 0
    trust: bool = False
    min_group: int = 1


def _config(pairs: int, length: int, head_bytes: int, device: torch.device) -> Config:
    splits = max(1, min(-(-length // 64), 3 * num_sms(device) // pairs, MAX_SPLITS))
    return Config(64, 4, 3 if head_bytes <= 256 else 1, splits, 2**24)


def _launch(
    q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float,
    new_key: Tensor | None = None, new_value: Tensor | None = None, position: Tensor | None = None,
    cos: Tensor | None = None, sin: Tensor | None = None, q_weight: Tensor | None = None,
    key_weight: Tensor | None = None, eps: float | None = None,
) -> Tensor:  # fmt: skip
    from ceiling_scout.kernels.ops.decode_attention import kernel

    (batch, kv_heads, length, head_dim), heads = keys.shape, q.shape[1]
    group, block_d, pairs = heads // kv_heads, max(16, next_power_of_two(head_dim)), batch * kv_heads
    config = _config(pairs, length, block_d * q.element_size(), q.device)
    result = _allocate(q)
    partials = q.new_empty(batch * heads * config.splits * (block_d + 16), dtype=torch.float32)
    if mask is not None:
        mask = (mask if mask.stride(3) == 1 else mask.contiguous()).expand(batch, 1, 1, length)
    cos, sin, q_weight, key_weight = (
        None if each is None else each.contiguous() for each in (cos, sin, q_weight, key_weight)
    )
    width = 0 if cos is None else cos.shape[-1]
    strides = [(0, 0) if each is None else each.stride()[:2] for each in (q, keys, values, new_key, new_value)]
    is_dense = all(each.stride(2) == head_dim and is_tma_aligned(each) for each in (keys, values))
    prefetch_keys = config.prefetch_bytes // (2 * pairs * config.splits * head_dim * q.element_size()) * is_dense
    kernel.decode_attention[pairs, config.splits](
        q, keys, values, mask, new_key, new_value, position, cos, sin, q_weight, key_weight, result, partials,
        counters_on(q.device), *strides, 0 if mask is None else mask.stride(0),
        width if cos is not None and cos.numel() > width else 0, length, scale, eps or 0.0, prefetch_keys, config.late,
        kv_heads, group, head_dim, width // 2, keys.stride(2), values.stride(2), eps is not None,
        max(config.min_group, next_power_of_two(group)), block_d,
        config.block_n, max(1, min(16, 1024 * config.num_warps // (next_power_of_two(group) * block_d))), config.trust,
        num_warps=config.num_warps, num_stages=config.num_stages, **pdl_options(supports_pdl(q.device)),
    )  # fmt: skip
    return result


_STORING = (
    "Tensor q, Tensor(a!) keys, Tensor(b!) values, Tensor? mask, float scale, Tensor new_key, Tensor new_value, "
    "Tensor position"
)
_op = define_op(
    "decode_attention(Tensor q, Tensor keys, Tensor values, Tensor? mask, float scale) -> Tensor", _launch, _allocate
)
_storing_op = define_op(f"store_and_attend({_STORING}) -> Tensor", _launch, _allocate)
rotate_store_attend = define_op(
    f"rotate_store_attend({_STORING}, Tensor cos, Tensor sin, Tensor? q_weight, Tensor? key_weight, float? eps) "
    "-> Tensor",
    _launch,
    _allocate,
)
"""`store_and_attend`, after RoPE of q and the new key. cos and sin hold one row, or one for each of the batch.

With an `eps`, each head first goes through an RMSNorm with those weights. Ask `is_supported` first.
"""
