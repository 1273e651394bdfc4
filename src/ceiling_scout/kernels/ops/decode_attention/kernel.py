"""Flash-decoding (split-KV). A program takes one GQA group of heads, and a share of the keys that its row can see."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait, prefetch_span, prefetch_vector

_SCAN = tl.constexpr(1024)  # places of the mask at a time
_LOWEST = tl.constexpr(-1e30)  # finite, so that a block with no key gives zeros


@triton.jit
def _start(Tensor, strides, batch, head):
    return Tensor + batch * strides[0] + head * strides[1]


@triton.jit
def _load_block(Cache, start, column, mask, STRIDE: tl.constexpr):
    place = tl.arange(0, mask.shape[0])[:, None]
    offset = place.to(tl.int64) * STRIDE if STRIDE >= 2**22 else place * STRIDE
    return tl.load(Cache + tl.cast(start, tl.int64) * STRIDE + (offset + column), mask, 0)


@triton.jit
def _own_keys(Mask, length, BLOCK_N: tl.constexpr):
    """Splits the range from the row's first unmasked key to its last.

    Gives this split's part, how many splits have one, and whether the range holds masked keys.
    """
    first, end, count = 0, length, length
    if Mask is not None:
        counts = tl.zeros((_SCAN,), tl.int32)
        firsts, ends = counts + length, counts
        for start in tl.range(0, length, _SCAN, num_stages=1):
            index = start + tl.arange(0, _SCAN)
            seen = tl.load(Mask + index, index < length, 0) != 0
            firsts, ends = tl.minimum(firsts, tl.where(seen, index, length)), tl.where(seen, index + 1, ends)
            counts += seen.to(tl.int32)
        negated, end = tl.split(tl.max(tl.join(-firsts, ends), 0))
        first, count = tl.minimum(-negated, end), tl.sum(counts)
    share = tl.maximum(tl.cdiv(end - first, tl.num_programs(1) * BLOCK_N), 1) * BLOCK_N
    own = first + tl.program_id(1) * share
    return own, tl.minimum(own + share, end), tl.maximum(tl.cdiv(end - first, share), 1), count < end - first


@triton.jit
def _prepared(
    Heads, is_head, column, Weight, Cos, Sin, eps, HEAD_DIM: tl.constexpr, HALF: tl.constexpr, RMS: tl.constexpr
):
    """Queries or a key, after their RMSNorm and RoPE."""
    x = tl.load(Heads + column, is_head & (column < HEAD_DIM), 0).to(tl.float32)
    rstd = 1 / tl.sqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps) if RMS else 1.0
    if Weight is not None:
        x *= tl.load(Weight + column, column < HEAD_DIM, 0).to(tl.float32)
    if Cos is not None:
        rotates = column < 2 * HALF
        RUN: tl.constexpr = HALF & -HALF  # Triton 3.8 cannot tell by itself, and would load value by value
        partner = tl.max_contiguous(tl.multiple_of(column + tl.where(column < HALF, HALF, -HALF), [1, RUN]), [1, RUN])
        other = tl.load(Heads + partner, is_head & rotates, 0).to(tl.float32)
        if Weight is not None:
            other *= tl.load(Weight + partner, rotates, 0).to(tl.float32)
        cos, sin = tl.load(Cos + column, rotates, 1).to(tl.float32), tl.load(Sin + column, rotates, 0).to(tl.float32)
        x = x * cos + other * tl.where(column < HALF, -sin, sin)
    return (x * rstd).to(Heads.dtype.element_ty)


@triton.jit
def _combine(
    Partials, Out, splits, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, CHUNK: tl.constexpr
):
    """In a fixed order: deterministic."""
    BLOCK_G: tl.constexpr = triton.next_power_of_2(GROUP)
    member, column = tl.arange(0, BLOCK_G)[None, :, None], tl.arange(0, BLOCK_D)[None, None, :]
    top, total = tl.full((1, BLOCK_G, 1), _LOWEST, tl.float32), tl.zeros((1, BLOCK_G, 1), tl.float32)
    acc = tl.zeros((1, BLOCK_G, BLOCK_D), tl.float32)
    for first in tl.range(0, splits, CHUNK, num_stages=1):
        split = first + tl.arange(0, CHUNK)[:, None, None]
        Rows, is_there = Partials + (split * GROUP + member) * (BLOCK_D + 16), (split < splits) & (member < GROUP)
        partials = tl.load(Rows + column, is_there, 0, cache_modifier=".cg")
        lse = tl.load(Rows + BLOCK_D, is_there, _LOWEST, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(lse, 0, keep_dims=True))
        weights, alpha = tl.exp2(lse - new_top), tl.exp2(top - new_top)
        acc = acc * alpha + tl.sum(partials * weights, 0, keep_dims=True)
        top, total = new_top, total * alpha + tl.sum(weights, 0, keep_dims=True)
    tl.store(Out + member * HEAD_DIM + column, acc / total, (member < GROUP) & (column < HEAD_DIM))


@triton.jit(do_not_specialize=["prefetch_keys", "late"])
def decode_attention(
    Q, Keys, Values, Mask, NewKey, NewValue, Position, Cos, Sin, QWeight, KeyWeight, Out, Partials, Counters,
    q_strides, key_strides, value_strides, new_key_strides, new_value_strides, mask_stride, angle_stride, length, scale,
    eps, prefetch_keys, late, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, HALF: tl.constexpr,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, RMS: tl.constexpr, BLOCK_GROUP: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr,
    TRUST: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each split's result and logsumexp, in base 2, go to Partials. The last to arrive combines them."""
    pair, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    batch, kv_head = pair // KV_HEADS, pair % KV_HEADS
    Keys, Values = _start(Keys, key_strides, batch, kv_head), _start(Values, value_strides, batch, kv_head)
    if Mask is not None:
        Mask += batch * mask_stride
    if Cos is not None:
        Cos, Sin = Cos + batch * angle_stride, Sin + batch * angle_stride
    if late == 0:
        pdl_launch_dependents(USE_PDL)
    if USE_PDL or TRUST:  # the mask may not be written yet, which would only waste the prefetch
        first, end, splits, has_holes = _own_keys(Mask, length, BLOCK_N)
    if USE_PDL:
        thread = tl.arange(0, 256)
        span = tl.minimum(end - first, prefetch_keys) * HEAD_DIM * (Keys.dtype.element_ty.primitive_bitwidth // 8)
        Starts = tl.where(thread == 0, Keys, Values) + first.to(tl.int64) * HEAD_DIM
        prefetch_span(Starts, tl.where(thread < 2, span, 0))
        if pair + split == 0:
            prefetch_vector(QWeight, HEAD_DIM, USE_PDL)
            prefetch_vector(KeyWeight, HEAD_DIM, USE_PDL)
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)

    member, column = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_D)[None, :]
    in_head = column < HEAD_DIM
    Heads = _start(Q, q_strides, batch, kv_head * GROUP + member)
    q = _prepared(Heads, member < GROUP, column, QWeight, Cos, Sin, eps, HEAD_DIM, HALF, RMS)
    if Position is not None:
        position = tl.load(Position)
        new_value = tl.load(_start(NewValue, new_value_strides, batch, kv_head) + column, in_head)
        NewKey = _start(NewKey, new_key_strides, batch, kv_head)
        new_key = _prepared(NewKey, True, column, KeyWeight, Cos, Sin, eps, HEAD_DIM, HALF, RMS)
    if not TRUST:
        first, end, splits, has_holes = _own_keys(Mask, length, BLOCK_N)
    if Position is not None:
        is_ours = ((position >= first) | (split == 0)) & ((position < end) | (split == splits - 1)) & (split < splits)
        is_ours &= (position >= 0) & (position < length)
        tl.store(Keys + position * KEY_STRIDE + column, new_key, in_head & is_ours)
        tl.store(Values + position * VALUE_STRIDE + column, new_value, in_head & is_ours)
        tl.debug_barrier()  # only this program reads that place

    if split < splits:
        row_max = tl.full((BLOCK_GROUP, 1), _LOWEST, tl.float32)
        sums = tl.zeros((BLOCK_GROUP, BLOCK_N), tl.float32)
        acc = tl.zeros((BLOCK_GROUP, BLOCK_D), tl.float32)
        for start in range(first, end, BLOCK_N):
            index = start + tl.arange(0, BLOCK_N)
            seen = index < end
            keys = _load_block(Keys, start, column, seen[:, None] & in_head, KEY_STRIDE)
            values = _load_block(Values, start, column, seen[:, None] & in_head, VALUE_STRIDE)
            if Mask is not None:
                seen &= tl.load(Mask + index, seen & has_holes, 1) != 0
            scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * (scale * 1.4426950408889634)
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
