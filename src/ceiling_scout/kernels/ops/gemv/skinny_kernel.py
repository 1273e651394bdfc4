"""A GEMM of up to 64 rows on the tensor cores, with the weights as wgmma's tall operand, and split-K."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait, prefetch_then_wait
from ceiling_scout.kernels.common.split_k_kernel import split_k_range
from ceiling_scout.kernels.ops.gemv.layers_kernel import finish, load_residual, locate, prefetch_vectors
from ceiling_scout.kernels.ops.weight_only.kernel import as_dealt, dequantize_step, wait_for_wgmma


@triton.jit
def _stacked_rows(index, before, first, size, GATED: tl.constexpr):
    """A gate's rows alternate with their partners', so that a thread holds both results."""
    if GATED:
        before, index = index % 2 * size, index // 2
    return (before + tl.minimum(first + index, size - 1)).to(tl.int64)


@triton.jit(do_not_specialize=["rows"])
def skinny_gemm(
    X, Weights, Scales, Factor, Biases, Ys, sizes, Residual, Partials, Counters, rows, width, BITS: tl.constexpr,
    BIASED: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, LINES: tl.constexpr, MAX_SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """For 4 warps. Quantized weights are stacked, so all of `Weights` are one, and a step is one group of them."""
    DTYPE: tl.constexpr = X.dtype.element_ty
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    tile, split, splits, steps = tl.program_id(0), tl.program_id(1), tl.num_programs(1), tl.cdiv(width, BLOCK_K)
    layer, W, Y, size, before, first = locate(tile, Weights, Ys, sizes, OUTPUTS)
    start, end = split_k_range(steps)
    index = tl.arange(0, BLOCK_N)
    stacked = _stacked_rows(index, before, first, size, GATED)
    if BITS == 4:  # see `kernels/quant/layout.py`
        dealt = _stacked_rows(as_dealt(index, 4), before, first, size, GATED)
        Rows, RowScales = (
            W + (dealt // 64 * steps * 64 + dealt % 64) * 16,
            Scales + stacked // 64 * steps * 64 + stacked % 64,
        )
    elif BITS == 8:
        Rows, RowScales = W + stacked * steps * 128, Scales + stacked // 128 * steps
    elif GATED:
        Rows = tl.where(index % 2 == 0, W, Weights[1]) + (stacked - index % 2 * size) * width
    else:
        Rows = W + (stacked - before) * width
    Rows = Rows[:, None]
    prefetch_vectors(None, None, Biases, sizes, width, BIASED, USE_PDL)
    if LINES > 0:
        ahead = tl.minimum(start * BLOCK_K + tl.arange(0, LINES)[None, :] * 64, tl.minimum(end * BLOCK_K, width) - 1)
        prefetch_then_wait(Rows + ahead, USE_PDL)
    else:
        pdl_launch_dependents(USE_PDL)
        pdl_wait(USE_PDL)

    row, n = tl.arange(0, BLOCK_M)[:, None], first + tl.arange(0, OUTPUTS)[None, :]
    mask = (row < rows) & (n < size)
    residual = None if Residual is None else load_residual(Residual, row, n, size, mask)
    factor = tl.load(Factor) if BITS == 4 else None
    transposed = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(start, end):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(X + row * width + k, (row < rows) & (k < width), 0)
        if BITS == 4:
            words = tl.load(Rows + step * 1024 + tl.arange(0, 16)[None, :])
            weights = dequantize_step(
                words, RowScales, None if DTYPE.is_bf16() else factor, step, "int4", 128, DTYPE, 4
            )
            transposed = wait_for_wgmma(tl.dot(weights, x.T, transposed))
        elif BITS == 8:
            scales = tl.load(RowScales + step)
            weights = tl.load(Rows + k).to(tl.float16).to(tl.float32).to(DTYPE)  # Hopper's direct cast is slow
            transposed += tl.dot(weights, x.T) * scales[:, None]
        else:
            transposed = tl.dot(tl.load(Rows + k, k < width, 0), x.T, transposed)
    if BITS == 4 and DTYPE.is_bf16():
        transposed *= factor

    acc, is_last = transposed.T, splits == 1
    if splits > 1:
        Sums = Partials + (tile * splits * rows + row) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        tl.store(Sums + split * rows * BLOCK_N, acc, row < rows)
        tl.debug_barrier()  # one thread arrives for all
        is_last = tl.atomic_add(Counters + tile, 1, sem="acq_rel") == splits - 1
        if is_last:  # it adds all in a fixed order: deterministic
            acc = tl.zeros_like(acc)
            for each in tl.static_range(MAX_SPLITS):  # unrolled, so that the reads overlap
                acc += tl.load(Sums + each * rows * BLOCK_N, (row < rows) & (each < splits), 0, cache_modifier=".cg")
            tl.store(Counters + tile, 0)
    if is_last:
        if GATED:
            y, up = tl.split(acc.reshape(BLOCK_M, OUTPUTS, 2))
            finish(y, up, Y, Biases, residual, layer, row, n, size, mask, BIASED, ACTIVATION)
        else:
            finish(acc, None, Y, Biases, residual, layer, row, n, size, mask, BIASED, ACTIVATION)
