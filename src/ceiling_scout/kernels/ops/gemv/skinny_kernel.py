"""A GEMM of up to 64 rows on the tensor cores, with split-K. It prefetches weights while the kernel before runs."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait, prefetch_span
from ceiling_scout.kernels.common.split_k_kernel import split_k_range
from ceiling_scout.kernels.ops.gemv.layers_kernel import finish, load_residual, locate, prefetch_vectors


@triton.jit
def _weight_rows(W, Weights, first, index, size, width, GATED: tl.constexpr):
    """A gate's rows alternate with their partners', so that a thread holds both results."""
    if GATED:
        W, index = tl.where(index % 2 == 0, W, Weights[1]), index // 2
    return W + tl.minimum(first + index, size - 1).to(tl.int64) * width


@triton.jit(do_not_specialize=["rows", "prefetch_bytes", "late"])
def skinny_gemm(
    X, Weights, Biases, Ys, sizes, NormWeight, Residual, Partials, Counters, rows, width, eps, prefetch_bytes, late,
    RMS: tl.constexpr, BIASED: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SWAP: tl.constexpr, MAX_SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    layer, W, Y, size, _, first = locate(tile, Weights, Ys, sizes, OUTPUTS)
    start, end = split_k_range(tl.cdiv(width, BLOCK_K))
    if late == 0:
        pdl_launch_dependents(USE_PDL)
    if USE_PDL:
        index = tl.arange(0, 256)
        span = tl.minimum(prefetch_bytes, 2 * (tl.minimum(end * BLOCK_K, width) - start * BLOCK_K))
        Rows = _weight_rows(W, Weights, first, index // (256 // BLOCK_N), size, width, GATED)
        prefetch_span(Rows + start * BLOCK_K, tl.where(index % (256 // BLOCK_N) == 0, span, 0))
    prefetch_vectors(NormWeight, None, Biases, sizes, width, BIASED, USE_PDL)
    pdl_wait(USE_PDL)
    if late == 1:
        pdl_launch_dependents(USE_PDL)

    row, n = tl.arange(0, BLOCK_M)[:, None], first + tl.arange(0, OUTPUTS)[None, :]
    mask = (row < rows) & (n < size)
    residual = None if Residual is None else load_residual(Residual, row, n, size, mask)
    Rows = _weight_rows(W, Weights, first, tl.arange(0, BLOCK_N)[:, None], size, width, GATED)
    acc = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K // 8), tl.float32)
    for step in range(start, end):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        weights, x = tl.load(Rows + k, k < width, 0), tl.load(X + row * width + k, (row < rows) & (k < width), 0)
        if RMS:
            wide = x.to(tl.float32)
            squares += tl.sum((wide * wide).reshape(BLOCK_M, BLOCK_K // 8, 8), 2)
            x *= tl.load(NormWeight + k, k < width, 0)
        acc = tl.dot(weights, x.T, acc) if SWAP else tl.dot(x, weights.T, acc)
    pdl_launch_dependents(USE_PDL)
    acc = acc.T if SWAP else acc
    total = tl.sum(squares, 1, keep_dims=True)

    is_last = splits == 1
    if splits > 1:
        STRIDE: tl.constexpr = BLOCK_N + 16
        Sums = Partials + (tile * splits * rows + row) * STRIDE
        column = tl.arange(0, BLOCK_N)[None, :]
        tl.store(Sums + split * rows * STRIDE + column, acc, row < rows)
        if RMS:
            tl.store(Sums + split * rows * STRIDE + BLOCK_N, total, row < rows)
        tl.debug_barrier()  # one thread arrives for all
        is_last = tl.atomic_add(Counters + tile, 1, sem="acq_rel") == splits - 1
        if is_last:  # it adds all in a fixed order: deterministic
            acc, total = tl.zeros_like(acc), tl.zeros_like(total)
            for each in tl.static_range(MAX_SPLITS):  # unrolled, so that the reads overlap
                Part, is_there = Sums + each * rows * STRIDE, (row < rows) & (each < splits)
                acc += tl.load(Part + column, is_there, 0, cache_modifier=".cg")
                if RMS:
                    total += tl.load(Part + BLOCK_N, is_there, 0, cache_modifier=".cg")
            tl.store(Counters + tile, 0)
    if is_last:
        if RMS:
            acc *= 1 / tl.sqrt(total / width + eps)
        if GATED:
            y, up = tl.split(acc.reshape(BLOCK_M, OUTPUTS, 2))
            finish(y, up, Y, Biases, residual, layer, row, n, size, mask, BIASED, ACTIVATION)
        else:
            finish(acc, None, Y, Biases, residual, layer, row, n, size, mask, BIASED, ACTIVATION)
