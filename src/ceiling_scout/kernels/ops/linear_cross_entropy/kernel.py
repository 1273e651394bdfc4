"""The LM head's weight gradient (dW), accumulated over chunks of tokens, and the scaling of finished gradients."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.tiles_kernel import halves


@triton.jit
def _epilogue(acc, Grad, Low, row, start, classes, HIDDEN: tl.constexpr, is_first, is_last):
    column = start + tl.arange(0, acc.shape[1])[None, :]
    offset = tl.max_contiguous(row * HIDDEN + column, [1, 8])  # so that both types take one layout
    mask = (row < classes) & (column < HIDDEN)
    High = Grad.to(tl.pointer_type(tl.uint16))
    adds = mask & (is_first == 0)
    if Grad.dtype.element_ty == tl.float32:
        tl.store(Grad + offset, acc + tl.load(Grad + offset, adds, 0), mask)
    elif Low is None:  # the only chunk
        tl.store(Grad + offset, acc, mask)
    else:
        bits = tl.load(High + offset, adds, 0).to(tl.uint32) << 16 | tl.load(Low + offset, adds, 0).to(tl.uint32) << 8
        acc += bits.to(tl.float32, bitcast=True)
        bits = acc.to(tl.uint32, bitcast=True)
        bits = tl.where(acc == acc, bits + 0x80, bits)  # rounding would carry a NaN over into zero
        finished = acc.to(Grad.dtype.element_ty).to(tl.uint16, bitcast=True)
        tl.store(High + offset, tl.where(is_last != 0, finished, (bits >> 16).to(tl.uint16)), mask)
        tl.store(Low + offset, (bits >> 8).to(tl.uint8), mask & (is_last == 0))


# One build serves every chunk, or the first batch long enough for two would stall for over a second.
@triton.jit(do_not_specialize=["tokens", "classes", "is_first", "is_last"])
def add_weight_gradient(
    grad_logits, x, Grad, Low, Count, tokens, classes, is_first, is_last,
    HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    """Grad += grad_logits.T @ x. Until the last chunk, a 16-bit Grad holds a float32 sum's top bits, Low the next 8.

    With a Count, only so many tokens are summed, up to a whole BLOCK_K.
    """
    if Count is not None:
        tokens = tl.load(Count)
        if (tokens | is_first | (0 if Low is None else is_last)) == 0:
            return
    TILES_N: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    for tile in tl.range(tl.program_id(0), tl.cdiv(classes, BLOCK_M) * TILES_N, tl.num_programs(0), flatten=FLATTEN):
        top, left = tile // TILES_N * BLOCK_M, tile % TILES_N * BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for token in range(0, tokens, BLOCK_K):
            acc = tl.dot(grad_logits.load([token, top]).T, x.load([token, left]), acc)
        row = tl.cast(top, tl.int64) + tl.arange(0, BLOCK_M)[:, None]
        first, second = halves(acc)
        _epilogue(first, Grad, Low, row, left, classes, HIDDEN, is_first, is_last)
        _epilogue(second, Grad, Low, row, left + BLOCK_N // 2, classes, HIDDEN, is_first, is_last)


@triton.jit
def scale_unless_one(Values, Scale, count, BLOCK: tl.constexpr):
    scale = tl.load(Scale)
    if scale != 1:
        for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
            index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            tl.store(Values + index, tl.load(Values + index, index < count).to(tl.float32) * scale, index < count)
