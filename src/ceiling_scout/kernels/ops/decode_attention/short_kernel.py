"""Decode attention over few keys in all, where the time is that of one chain of loads and instructions.

A program takes one query head and a share of its keys, which are in registers before the query is ready. It works on
the CUDA cores. The new token is a split of its own.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.constants_kernel import LOG2_E
from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait
from ceiling_scout.kernels.ops.decode_attention.parts_kernel import (
    LOWEST,
    load_block,
    load_heads,
    load_rotation,
    own_keys,
    rotated,
    start_of,
)


@triton.jit
def _load_keys(
    Keys, Values, Mask, start, end, position, column, HEAD_DIM: tl.constexpr, KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    index = start + tl.arange(0, BLOCK_N)[:, None]
    seen = (index < end) & (index != position)
    is_read = seen & (column < HEAD_DIM)
    keys, values = (
        load_block(Keys, start, column, is_read, KEY_STRIDE),
        load_block(Values, start, column, is_read, VALUE_STRIDE),
    )
    if Mask is not None:
        seen &= tl.load(Mask + index, seen, 0) != 0
    return keys, values, seen


@triton.jit
def _scores(block, q):
    return tl.where(block[2], tl.sum(block[0].to(tl.float32) * q, 1, keep_dims=True), -float("inf"))


@triton.jit
def _weighted(block, scores, top):
    weights = tl.exp2(scores - top)
    return tl.sum(weights * block[1].to(tl.float32), 0, keep_dims=True), tl.sum(weights, 0, keep_dims=True)


@triton.jit(do_not_specialize=["is_settled"])
def short_attention(
    Q, Keys, Values, Mask, NewKey, NewValue, Position, Cos, Sin, QWeight, KeyWeight, Partials,
    q_strides, key_strides, value_strides, new_key_strides, new_value_strides, mask_stride, angle_stride, length, scale,
    eps, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, HALF: tl.constexpr,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, RMS: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr, is_settled, USE_PDL: tl.constexpr,
):  # fmt: skip
    row, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    batch, head = row // (KV_HEADS * GROUP), row % (KV_HEADS * GROUP)
    Keys, Values = (
        start_of(Keys, key_strides, batch, head // GROUP),
        start_of(Values, value_strides, batch, head // GROUP),
    )
    Q, column = start_of(Q, q_strides, batch, head), tl.arange(0, BLOCK_D)[None, :]
    Row = Partials + (row * splits + split) * (BLOCK_D + 16)
    if Mask is not None:
        Mask += batch * mask_stride
    if Cos is not None:
        Cos, Sin = Cos + batch * angle_stride, Sin + batch * angle_stride
    if is_settled == 0:
        pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    rotation = load_rotation(QWeight, Cos, Sin, column, HEAD_DIM, HALF)
    position = -1 if Position is None else tl.load(Position)
    cached_splits = splits if Position is None else splits - 1
    if split < cached_splits:
        first, end, _, _ = own_keys(Mask, length, split, cached_splits, BLOCK_N)
        block = _load_keys(
            Keys, Values, Mask, first, end, position, column, HEAD_DIM, KEY_STRIDE, VALUE_STRIDE, BLOCK_N
        )
        pdl_wait(USE_PDL)
        q = rotated(load_heads(Q, True, column, HEAD_DIM, HALF), rotation, eps, HEAD_DIM, HALF, RMS)
        query = q.to(tl.float32) * (scale * LOG2_E)
        scores = _scores(block, query)
        top = tl.maximum(tl.max(scores, 0, keep_dims=True), LOWEST)
        acc, total = _weighted(block, scores, top)
        for start in tl.range(first + BLOCK_N, end, BLOCK_N, num_stages=1):
            more = _load_keys(
                Keys, Values, Mask, start, end, position, column, HEAD_DIM, KEY_STRIDE, VALUE_STRIDE, BLOCK_N
            )
            more_scores = _scores(more, query)
            new_top = tl.maximum(top, tl.max(more_scores, 0, keep_dims=True))
            part, weight = _weighted(more, more_scores, new_top)
            alpha = tl.exp2(top - new_top)
            acc, total, top = acc * alpha + part, total * alpha + weight, new_top
        total = tl.where(total == 0, 1, total)
        tl.store(Row + column, acc / total)
        tl.store(Row + BLOCK_D + tl.zeros((1, 1), tl.int32), top + tl.log2(total))
    elif Position is not None:
        key_rotation = load_rotation(KeyWeight, Cos, Sin, column, HEAD_DIM, HALF)
        is_inside = (position >= 0) & (position < length)
        is_seen = is_inside if Mask is None else tl.load(Mask + position, is_inside, 0) != 0
        pdl_wait(USE_PDL)
        heads = load_heads(Q, True, column, HEAD_DIM, HALF)
        new_head = load_heads(start_of(NewKey, new_key_strides, batch, head // GROUP), True, column, HEAD_DIM, HALF)
        value = tl.load(start_of(NewValue, new_value_strides, batch, head // GROUP) + column, column < HEAD_DIM, 0)
        key = rotated(new_head, key_rotation, eps, HEAD_DIM, HALF, RMS)
        score = tl.sum(rotated(heads, rotation, eps, HEAD_DIM, HALF, RMS).to(tl.float32) * key.to(tl.float32))
        is_written = is_inside & (head % GROUP == 0) & (column < HEAD_DIM)
        tl.store(Keys + position * KEY_STRIDE + column, key, is_written)
        tl.store(Values + position * VALUE_STRIDE + column, value, is_written)
        tl.store(Row + column, tl.where(is_seen, value, 0))
        tl.store(Row + BLOCK_D, tl.where(is_seen, score * (scale * LOG2_E), LOWEST))


@triton.jit(do_not_specialize=["splits"])
def join_splits(
    Partials,
    Out,
    splits,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """A dependent launch takes less time than counting arrivals. Each thread sums its own columns."""
    row, column, parts, top = tl.program_id(0), tl.arange(0, BLOCK_D), (), LOWEST
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    for split in tl.static_range(MAX_SPLITS):
        Row = Partials + (row * splits + split) * (BLOCK_D + 16)
        lse = tl.load(Row + BLOCK_D, split < splits, LOWEST, cache_modifier=".cg")
        parts += ((tl.load(Row + column, split < splits, 0, cache_modifier=".cg"), lse),)
        top = tl.maximum(top, lse)
    acc, total = 0.0, 0.0
    for split in tl.static_range(MAX_SPLITS):
        weight = tl.exp2(parts[split][1] - top)
        acc, total = acc + weight * parts[split][0], total + weight
    tl.store(Out + row * HEAD_DIM + column, acc / total, column < HEAD_DIM)
