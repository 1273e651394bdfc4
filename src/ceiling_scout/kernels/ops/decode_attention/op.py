"""Attention for one new token over a KV cache: keys are read once for each GQA group, and only if unmasked."""

import operator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.kernels.common.pdl import pdl_options, supports_pdl
from ceiling_scout.kernels.common.split_k import counters_on
from ceiling_scout.kernels.runtime.device import can_launch, next_power_of_two, num_sms
from ceiling_scout.kernels.runtime.library import define_op, needs_grad

MAX_HEAD_BYTES = 512
MAX_GROUP = 64
MAX_SPLITS = 64
_MAX_SHORT_SPLITS = 8
_MAX_SHORT_HEADS = 48  # of all rows
_MAX_SHORT_BYTES = 2**24  # of keys, if each query head had its own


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
    is_short: bool = False


def _config(batch: int, heads: int, kv_heads: int, length: int, block_d: int, q: Tensor) -> Config:
    """Only the splits follow the batch and the length within one kernel, so that a new size compiles nothing."""
    sms, head_bytes = num_sms(q.device), block_d * q.element_size()
    if batch * heads <= _MAX_SHORT_HEADS and batch * heads * length * head_bytes <= _MAX_SHORT_BYTES:
        # With no more threads than a head has values, Triton would move the keys to the query's layout.
        block_n, num_warps = 128 if head_bytes == 256 == 2 * block_d else 64, max(4, block_d // 16)
        splits = min(-(-length // block_n), (2 if num_warps == 4 else 1) * sms // (batch * heads), _MAX_SHORT_SPLITS)
        return Config(block_n, num_warps, 1, max(1, splits), True)
    splits = min(-(-length // 64), 3 * sms // (batch * kv_heads), MAX_SPLITS)
    return Config(64, 4, 3 if head_bytes <= 256 else 1, max(1, splits))


def _launch(
    q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float,
    new_key: Tensor | None = None, new_value: Tensor | None = None, position: Tensor | None = None,
    cos: Tensor | None = None, sin: Tensor | None = None, q_weight: Tensor | None = None,
    key_weight: Tensor | None = None, eps: float | None = None, is_settled: bool = False,
) -> Tensor:  # fmt: skip
    from ceiling_scout.kernels.ops.decode_attention import kernel, short_kernel

    (batch, kv_heads, length, head_dim), heads = keys.shape, q.shape[1]
    group, block_d = heads // kv_heads, max(16, next_power_of_two(head_dim))
    config = _config(batch, heads, kv_heads, length, block_d, q)
    splits, result = config.splits + (config.is_short and position is not None), _allocate(q)
    partials = q.new_empty(batch * heads * splits * (block_d + 16), dtype=torch.float32)
    vectors = [None if each is None else each.contiguous() for each in (cos, sin, q_weight, key_weight)]
    is_settled &= all(map(operator.is_, vectors, (cos, sin, q_weight, key_weight)))  # a copy is only just written
    if mask is not None:
        is_settled &= mask.stride(3) == 1
        mask = (mask if mask.stride(3) == 1 else mask.contiguous()).expand(batch, 1, 1, length)
    width = 0 if cos is None else cos.shape[-1]
    strides = [(0, 0) if each is None else each.stride()[:2] for each in (q, keys, values, new_key, new_value)]
    arguments = (
        q, keys, values, mask, new_key, new_value, position, *vectors, partials, *strides,
        0 if mask is None else mask.stride(0), width if cos is not None and cos.numel() > width else 0,
        length, scale, eps or 0.0, kv_heads, group, head_dim, width // 2, keys.stride(2), values.stride(2),
        eps is not None, block_d, config.block_n,
    )  # fmt: skip
    pdl = pdl_options(supports_pdl(q.device))
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages, **pdl}
    if config.is_short:
        short_kernel.short_attention[batch * heads, splits](*arguments, int(is_settled), **options)
        short_kernel.join_splits[(batch * heads,)](
            partials, result, splits, head_dim, block_d, _MAX_SHORT_SPLITS + 1, **pdl
        )
    else:
        block_group = next_power_of_two(group)
        chunk = max(1, min(16, 4096 // (block_group * block_d)))
        kernel.decode_attention[batch * kv_heads, splits](
            *arguments, result, counters_on(q.device), max(block_group, 256 // block_d), chunk, **options
        )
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
    f"rotate_store_attend({_STORING}, Tensor cos, Tensor sin, Tensor? q_weight, Tensor? key_weight, float? eps, "
    "bool is_settled=False) -> Tensor",
    _launch,
    _allocate,
)
"""`store_and_attend`, after RoPE of q and the new key. cos and sin hold one row, or one for each of the batch.

With an `eps`, each head first goes through an RMSNorm with those weights. `is_settled` promises a `pdl_fence`
since the last write to anything but q and the new key and value. Ask `is_supported` first.
"""
