"""A GEMM of up to 64 rows on the tensor cores, with the weights as wgmma's tall operand, and split-K."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait, prefetch_then_wait
from ceiling_scout.kernels.common.split_k_kernel import split_k_range
from ceiling_scout.kernels.ops.gemv.layers_kernel import finish, load_residual, locate, prefetch_vectors


@triton.jit(do_not_specialize=["rows"])
def skinny_gemm(
    X, Weights, Biases, Ys, sizes, Residual, Partials, Counters, rows, width, BIASED: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    LINES: tl.constexpr, MAX_SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """The first LINES cache lines of each row are prefetched."""
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    layer, W, Y, size, _, first = locate(tile, Weights, Ys, sizes, OUTPUTS)
    start, end = split_k_range(tl.cdiv(width, BLOCK_K))
    index = tl.arange(0, BLOCK_N)[:, None]
    if GATED:  # a gate's rows alternate with their partners', so that a thread holds both results
        W, index = tl.where(index % 2 == 0, W, Weights[1]), index // 2
    Rows = W + tl.minimum(first + index, size - 1).to(tl.int64) * width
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
    transposed = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(start, end):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        weights, x = tl.load(Rows + k, k < width, 0), tl.load(X + row * width + k, (row < rows) & (k < width), 0)
        transposed = tl.dot(weights, x.T, transposed)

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
