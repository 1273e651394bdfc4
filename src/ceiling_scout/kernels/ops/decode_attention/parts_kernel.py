"""What both kernels for decode attention share: a row's range of keys, and the heads' norm and RoPE.

A split leaves its result in a row of Partials, followed by its logsumexp in base 2.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-1e30)  # finite, so that a block with no key gives zeros
_SCAN = tl.constexpr(1024)  # places of the mask at a time


@triton.jit
def start_of(Tensor, strides, batch, head):
    return Tensor + batch * strides[0] + head * strides[1]


@triton.jit
def load_block(Cache, start, column, mask, STRIDE: tl.constexpr):
    place = tl.arange(0, mask.shape[0])[:, None]
    offset = place.to(tl.int64) * STRIDE if STRIDE >= 2**22 else place * STRIDE
    return tl.load(Cache + tl.cast(start, tl.int64) * STRIDE + (offset + column), mask, 0)


@triton.jit
def own_keys(Mask, length, split, splits, BLOCK_N: tl.constexpr):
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
        end, count = tl.max(ends), tl.sum(counts)
        first = tl.minimum(tl.min(firsts), end)
    share = tl.maximum(tl.cdiv(end - first, splits * BLOCK_N), 1) * BLOCK_N
    own = first + split * share
    return own, tl.minimum(own + share, end), tl.maximum(tl.cdiv(end - first, share), 1), count < end - first


@triton.jit
def _partner(column, HALF: tl.constexpr):
    RUN: tl.constexpr = HALF & -HALF  # Triton 3.8 cannot tell by itself, and would load value by value
    return tl.max_contiguous(tl.multiple_of(column + tl.where(column < HALF, HALF, -HALF), [1, RUN]), [1, RUN])


@triton.jit
def load_rotation(Weight, Cos, Sin, column, HEAD_DIM: tl.constexpr, HALF: tl.constexpr):
    """The factors of a value and of its partner: RoPE's, times the norm's weight."""
    own, other = 1.0, 0.0
    if Cos is not None:
        rotates = column < 2 * HALF
        own, other = tl.load(Cos + column, rotates, 1).to(tl.float32), tl.load(Sin + column, rotates, 0).to(tl.float32)
        other = tl.where(column < HALF, -other, other)
        if Weight is not None:
            own *= tl.load(Weight + column, column < HEAD_DIM, 0).to(tl.float32)
            other *= tl.load(Weight + _partner(column, HALF), rotates, 0).to(tl.float32)
    return own, other


@triton.jit
def load_heads(Heads, is_head, column, HEAD_DIM: tl.constexpr, HALF: tl.constexpr):
    """Each value, and its partner."""
    x = tl.load(Heads + column, is_head & (column < HEAD_DIM), 0)
    return x, tl.load(Heads + _partner(column, HALF), is_head & (column < 2 * HALF), 0) if HALF > 0 else x


@triton.jit
def rotated(heads, rotation, eps, HEAD_DIM: tl.constexpr, HALF: tl.constexpr, RMS: tl.constexpr):
    """After the RMSNorm and RoPE, in the dtype that they came in."""
    result = heads[0]
    if HALF > 0:
        x = heads[0].to(tl.float32)
        rstd = 1 / tl.sqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps) if RMS else 1.0
        result = ((x * rotation[0] + heads[1].to(tl.float32) * rotation[1]) * rstd).to(heads[0].dtype)
    return result
