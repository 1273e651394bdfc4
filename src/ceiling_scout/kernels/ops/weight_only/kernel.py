"""Weight-only quantized GEMMs (W4A16, W8A16), dequantized in registers.

The weights are operand A, which wgmma takes from registers, and the few tokens are operand B. A tile has room for 16
tokens at least. With fewer it can hold several SLICES of K side by side, each with its own copy of the rows and the
tokens: split-K inside one program.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait, prefetch_then_wait
from ceiling_scout.kernels.common.split_k_kernel import split_k_range, split_k_reduce
from ceiling_scout.kernels.ops.weight_only.dequant import dequantize

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _first_step(index, first_row, steps, rows, BLOCK_N: tl.constexpr, SLICES: tl.constexpr):
    """For each of a tile's rows: how many steps are stored ahead of its first, and its place in the band."""
    row = first_row + index % (BLOCK_N // SLICES)
    band = tl.minimum(row // 64, (rows - 1) // 64).to(tl.int64)
    return band * steps + index // (BLOCK_N // SLICES) * (steps // SLICES), row % 64


@triton.jit
def as_dealt(index, NUM_WARPS: tl.constexpr):
    """Triton deals a load's rows to the warps in eights, and wgmma wants them in sixteens."""
    return (
        index // (16 * NUM_WARPS) * (16 * NUM_WARPS)
        + index // 8 % NUM_WARPS * 16
        + index // (8 * NUM_WARPS) % 2 * 8
        + index % 8
    )


@triton.jit
def _pointers(
    Words, Scales, first_row, steps, rows,
    GROUP: tl.constexpr, BLOCK_N: tl.constexpr, NUM_WARPS: tl.constexpr, SLICES: tl.constexpr,
):  # fmt: skip
    """To a tile's first step. Each thread reads the very words that wgmma wants from it, so none changes hands."""
    index = tl.arange(0, BLOCK_N)
    ahead, row = _first_step(as_dealt(index, NUM_WARPS), first_row, steps, rows, BLOCK_N, SLICES)
    Words += ((ahead * 64 + row) * 16)[:, None] + tl.arange(0, 16)[None, :]
    ahead, row = _first_step(index, first_row, steps, rows, BLOCK_N, SLICES)
    return Words, Scales + ahead * (128 if GROUP == 16 else 64) + row


@triton.jit
def dequantize_step(
    words,
    Scales,
    factor,
    step,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    NUM_WARPS: tl.constexpr,
):
    BLOCK_N: tl.constexpr = words.shape[0]
    words = (
        words.reshape(BLOCK_N // (16 * NUM_WARPS), 2, NUM_WARPS, 8, 4, 4)
        .permute(0, 2, 1, 3, 4, 5)
        .reshape(BLOCK_N, 4, 4)
    )
    early = tl.load(Scales + step * (128 if GROUP == 16 else 64))
    late = tl.load(Scales + step * 128 + 64) if GROUP == 16 else early
    return dequantize(words, early, late, tl.arange(0, 4)[None, None, :], factor, ELEMENT, GROUP, DTYPE)


@triton.jit
def wait_for_wgmma(acc):
    """Triton 3.6 lets the next step overwrite registers that wgmma is still reading, unless acc is touched.

    See triton-lang/triton issue 9433. This emits no instruction.
    """
    return acc if _INTERPRETED else tl.inline_asm_elementwise("", "=r,0", [acc], tl.float32, True, 1)


@triton.jit
def _add_slices(acc, SLICES: tl.constexpr):
    """Where one slice's weights met another's inputs, the sums mean nothing."""
    BLOCK_N: tl.constexpr = acc.shape[0] // SLICES
    BLOCK_M: tl.constexpr = acc.shape[1] // SLICES
    is_own = (tl.arange(0, BLOCK_N * SLICES) // BLOCK_N)[:, None] == (tl.arange(0, BLOCK_M * SLICES) // BLOCK_M)[
        None, :
    ]
    return tl.sum(tl.sum(tl.where(is_own, acc, 0).reshape(SLICES, BLOCK_N, SLICES, BLOCK_M), 2), 0)


@triton.jit(do_not_specialize=["tokens", "steps"])
def weight_only_gemm(
    X, Words, Scales, Factor, Bias, Y, Partials, Counters, x_stride, tokens, outputs, inputs, steps,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    NUM_WARPS: tl.constexpr, SLICES: tl.constexpr, MAX_SPLITS: tl.constexpr, STREAMED: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = X.dtype.element_ty
    PAIRED: tl.constexpr = DTYPE.is_bf16()
    column_id, first_row = tl.arange(0, BLOCK_M)[:, None], tl.program_id(0) * (BLOCK_N // SLICES)
    token = column_id % (BLOCK_M // SLICES)
    first_column = column_id // (BLOCK_M // SLICES) * (steps // SLICES * BLOCK_K) if SLICES > 1 else 0
    X += token.to(tl.int64) * x_stride
    start, end = split_k_range(steps // SLICES)
    if STREAMED:  # a prefetch would give the lines the usual priority
        pdl_launch_dependents(USE_PDL)
        pdl_wait(USE_PDL)
    else:
        line = tl.arange(0, 2 * BLOCK_N)  # those of four steps
        ahead, row = _first_step(line % (BLOCK_N // 2) * 2, first_row, steps, outputs, BLOCK_N, SLICES)
        ahead += tl.minimum(start + line // (BLOCK_N // 2), end - 1)
        prefetch_then_wait(Words + (ahead * 64 + row) * 16, USE_PDL)
    Own, OwnScales = _pointers(Words, Scales, first_row, steps, outputs, GROUP, BLOCK_N, NUM_WARPS, SLICES)
    if STREAMED:  # Triton's own pipeline would drop the hint
        prefetched = tl.load(Own + start * 1024, eviction_policy="evict_first")
    factor = tl.load(Factor)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(start, end):
        column = first_column + step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(X + column, (token < tokens) & (column < inputs), 0)
        if STREAMED:
            words, prefetched = (
                prefetched,
                tl.load(Own + (step + 1) * 1024, step + 1 < end, eviction_policy="evict_first"),
            )
        else:
            words = tl.load(Own + step * 1024)
        weights = dequantize_step(words, OwnScales, None if PAIRED else factor, step, ELEMENT, GROUP, DTYPE, NUM_WARPS)
        acc = wait_for_wgmma(tl.dot(weights, x.T, acc))
    if PAIRED:
        acc *= factor
    if SLICES > 1:
        acc = _add_slices(acc, SLICES)
    output = first_row + tl.arange(0, BLOCK_N // SLICES)
    split_k_reduce(
        acc, Bias, Y, Partials, Counters, tl.arange(0, BLOCK_M // SLICES), output, tokens, outputs, MAX_SPLITS
    )


@triton.jit(do_not_specialize=["steps"])
def dequantize_weights(
    Words, Scales, Factor, Y, rows, columns, steps, ELEMENT: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr
):
    step, first_row = tl.program_id(0) % steps, tl.program_id(0) // steps * 64
    Own, OwnScales = _pointers(Words, Scales, first_row, steps, rows, GROUP, 64, 4, 1)
    factor, words = tl.load(Factor), tl.load(Own + step * 1024)
    weights = dequantize_step(words, OwnScales, factor, step, ELEMENT, GROUP, Y.dtype.element_ty, 4)
    row, column = first_row + tl.arange(0, 64)[:, None], step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tl.store(Y + row.to(tl.int64) * columns + column, weights, (row < rows) & (column < columns))
