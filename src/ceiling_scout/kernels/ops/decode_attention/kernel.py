"""Flash-decoding (split-KV). A program takes one GQA group of heads, and a share of the keys that its row can see."""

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
def _combine(
    Partials, Out, splits, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, CHUNK: tl.constexpr
):
    """For splits x GROUP rows, in a fixed order: deterministic."""
    BLOCK_G: tl.constexpr = triton.next_power_of_2(GROUP)
    member, column = tl.arange(0, BLOCK_G)[None, :, None], tl.arange(0, BLOCK_D)[None, None, :]
    top, total = tl.full((1, BLOCK_G, 1), LOWEST, tl.float32), tl.zeros((1, BLOCK_G, 1), tl.float32)
    acc = tl.zeros((1, BLOCK_G, BLOCK_D), tl.float32)
    for first in tl.range(0, splits, CHUNK, num_stages=1):
        split = first + tl.arange(0, CHUNK)[:, None, None]
        Rows, is_there = Partials + (split * GROUP + member) * (BLOCK_D + 16), (split < splits) & (member < GROUP)
        partials = tl.load(Rows + column, is_there, 0, cache_modifier=".cg")
        lse = tl.load(Rows + BLOCK_D, is_there, LOWEST, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(lse, 0, keep_dims=True))
        weights, alpha = tl.exp2(lse - new_top), tl.exp2(top - new_top)
        acc = acc * alpha + tl.sum(partials * weights, 0, keep_dims=True)
        top, total = new_top, total * alpha + tl.sum(weights, 0, keep_dims=True)
    tl.store(Out + member * HEAD_DIM + column, acc / total, (member < GROUP) & (column < HEAD_DIM))


@triton.jit
def decode_attention(
    Q, Keys, Values, Mask, NewKey, NewValue, Position, Cos, Sin, QWeight, KeyWeight, Partials,
    q_strides, key_strides, value_strides, new_key_strides, new_value_strides, mask_stride, angle_stride, length, scale,
    eps, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, HALF: tl.constexpr,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, RMS: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr, Out, Counters, BLOCK_GROUP: tl.constexpr, CHUNK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """The last split to arrive combines them all."""
    pair, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    batch, kv_head = pair // KV_HEADS, pair % KV_HEADS
    Keys, Values = start_of(Keys, key_strides, batch, kv_head), start_of(Values, value_strides, batch, kv_head)
    if Mask is not None:
        Mask += batch * mask_stride
    if Cos is not None:
        Cos, Sin = Cos + batch * angle_stride, Sin + batch * angle_stride
    member, column = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_D)[None, :]
    in_head = column < HEAD_DIM
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)

    heads = load_heads(start_of(Q, q_strides, batch, kv_head * GROUP + member), member < GROUP, column, HEAD_DIM, HALF)
    rotation = load_rotation(QWeight, Cos, Sin, column, HEAD_DIM, HALF)
    if Position is not None:
        position = tl.load(Position)
        new_value = tl.load(start_of(NewValue, new_value_strides, batch, kv_head) + column, in_head)
        new_head = load_heads(start_of(NewKey, new_key_strides, batch, kv_head), True, column, HEAD_DIM, HALF)
        key_rotation = load_rotation(KeyWeight, Cos, Sin, column, HEAD_DIM, HALF)
    first, end, splits, has_holes = own_keys(Mask, length, split, tl.num_programs(1), BLOCK_N)
    if split < splits:
        if Position is not None:
            is_ours = ((position >= first) | (split == 0)) & ((position < end) | (split == splits - 1))
            is_ours &= (position >= 0) & (position < length)
            new_key = rotated(new_head, key_rotation, eps, HEAD_DIM, HALF, RMS)
            tl.store(Keys + position * KEY_STRIDE + column, new_key, in_head & is_ours)
            tl.store(Values + position * VALUE_STRIDE + column, new_value, in_head & is_ours)
            tl.debug_barrier()  # only this program reads that place
        q = rotated(heads, rotation, eps, HEAD_DIM, HALF, RMS)
        row_max = tl.full((BLOCK_GROUP, 1), LOWEST, tl.float32)
        sums = tl.zeros((BLOCK_GROUP, BLOCK_N), tl.float32)
        acc = tl.zeros((BLOCK_GROUP, BLOCK_D), tl.float32)
        for start in range(first, end, BLOCK_N):
            index = start + tl.arange(0, BLOCK_N)
            seen = index < end
            keys = load_block(Keys, start, column, seen[:, None] & in_head, KEY_STRIDE)
            values = load_block(Values, start, column, seen[:, None] & in_head, VALUE_STRIDE)
            if Mask is not None:
                seen &= tl.load(Mask + index, seen & has_holes, 1) != 0
            scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
            scores = tl.where(seen[None, :], scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
            weights, alpha = tl.exp2(scores - new_max), tl.exp2(row_max - new_max)
            sums = sums * alpha + weights
            acc = tl.dot(weights.to(values.dtype), values, acc * alpha, input_precision="ieee")
            row_max = new_max

        row_sum = tl.sum(sums, 1, keep_dims=True)
        row_sum = tl.where(row_sum == 0, 1, row_sum)
        acc /= row_sum
        Out += pair * (GROUP * HEAD_DIM)
        if splits == 1:
            tl.store(Out + member * HEAD_DIM + column, acc, (member < GROUP) & in_head)
        else:
            Partials += pair * tl.num_programs(1) * (GROUP * (BLOCK_D + 16))
            Rows = Partials + (split * GROUP + member) * (BLOCK_D + 16)
            tl.store(Rows + column, acc, member < GROUP)
            tl.store(Rows + BLOCK_D, row_max + tl.log2(row_sum), member < GROUP)
            tl.debug_barrier()  # one thread arrives for all
            if tl.atomic_add(Counters + pair, 1, sem="acq_rel") == splits - 1:
                _combine(Partials, Out, splits, GROUP, HEAD_DIM, BLOCK_D, CHUNK)
                tl.store(Counters + pair, 0)
