"""GEMV on the CUDA cores. A program owns BLOCK_N whole rows of a weight, so no sum is shared between programs.

Its first AHEAD blocks of K are loaded into registers while the kernel before still runs. In a block, each of the
THREADS reads 16 bytes of every row: a run of BITS-bit weights. Each load is shaped so that Triton deals a thread just
the values that go with its run, and none changes hands.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait
from ceiling_scout.kernels.ops.gemv.layers_kernel import finish, load_residual, locate, prefetch_vectors, row_statistics


@triton.jit
def _interleaved(pieces):
    """Their columns in turns, within each thread. Their number is a power of two."""
    ROWS: tl.constexpr = pieces[0].shape[0]
    HALF: tl.constexpr = len(pieces) // 2
    if HALF == 0:
        whole = pieces[0]
    else:
        pairs = ()
        for index in tl.static_range(HALF):
            pairs += (tl.join(pieces[index], pieces[HALF + index]).reshape(ROWS, 2 * pieces[0].shape[1]),)
        whole = _interleaved(pairs)
    return whole


@triton.jit
def _column(thread, place, BITS: tl.constexpr):
    """Within a block, of that place in the thread's run. `kernels/quant/layout.py` gives INT4's order."""
    interleaved = thread // 4 * 128 + thread % 4 * 2 + place // 2 * 8 + place % 2
    return interleaved if BITS == 4 else thread * (128 // BITS) + place


@triton.jit
def _load_runs(Vector, STEP: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, THREADS: tl.constexpr):
    """1 x threads x run."""
    RUN: tl.constexpr = 128 // BITS
    SPAN: tl.constexpr = 2 if BITS == 4 else min(RUN, 128 // Vector.dtype.element_ty.primitive_bitwidth)
    index = tl.arange(0, THREADS * SPAN)[None, :]
    first = STEP * THREADS * RUN + _column(index // SPAN, 0, BITS) + index % SPAN
    pieces = ()
    for place in tl.static_range(0, RUN, SPAN):
        k = first + (place * 4 if BITS == 4 else place)
        pieces += (tl.load(Vector + k) if (STEP + 1) * THREADS * RUN <= K else tl.load(Vector + k, k < K, 0),)
    return _interleaved(pieces).reshape(THREADS, SPAN, RUN // SPAN).permute(0, 2, 1).reshape(1, THREADS, RUN)


@triton.jit
def _load_block(
    W, Scales, first, size, STEP: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, BLOCK_N: tl.constexpr,
    THREADS: tl.constexpr,
):  # fmt: skip
    """Weights and their scales. Quantized ones are padded to whole tiles."""
    GROUPS: tl.constexpr = (K + 127) // 128
    BLOCK_K: tl.constexpr = THREADS * 128 // BITS
    row, first = tl.arange(0, BLOCK_N)[:, None], first.to(tl.int64)
    thread, word = (
        STEP * THREADS + tl.arange(0, THREADS)[None, :],
        STEP * THREADS * 4 + tl.arange(0, THREADS * 4)[None, :],
    )
    if BITS == 4:
        start = tl.multiple_of(first // 64 * (GROUPS * 64) + first % 64, BLOCK_N)
        W += start * 16 + (word // 16 * 1024 + word % 16) + row * 16
        weights = tl.load(W, word < GROUPS * 16, 0, eviction_policy="evict_first")
        Scales += start + thread // 4 * 64 + tl.arange(0, 4)[:, None]
        pieces = ()
        for four in tl.static_range(0, BLOCK_N, 4):
            pieces += (tl.load(Scales + four, thread < GROUPS * 4, 0),)
        scales = _interleaved(pieces).reshape(4, THREADS, BLOCK_N // 4).permute(2, 0, 1).reshape(BLOCK_N, THREADS)
    elif BITS == 8:
        W += first * (GROUPS * 32) + row * (GROUPS * 32) + word
        weights = tl.load(W, word < GROUPS * 32, 0, eviction_policy="evict_first")
        scales = tl.load(Scales + first // 128 * GROUPS + thread // 8, thread < GROUPS * 8, 0)
    else:
        k = STEP * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        weights = tl.load(W + first * K + row * K + k, (first + row < size) & (k < K), 0, eviction_policy="evict_first")
        scales = 1.0
    return weights, scales


@triton.jit
def _products(block, x, BITS: tl.constexpr):
    """Rows x threads. Those of INT4 lack the matrix's factor, and are 2^44 times too large."""
    weights, scales = block
    if BITS == 4:  # masked in place, a code is a subnormal float32, and x is scaled to make up for that
        words = weights.to(tl.uint32, bitcast=True)
        halves = tl.join(words, words >> 16)
        codes = tl.join(tl.join(halves & 0xF, halves & 0xF00), tl.join(halves & 0xF0, halves & 0xF000))
        codes = codes.permute(0, 1, 3, 4, 2).reshape(weights.shape[0], x.shape[1], 32).to(tl.float32, bitcast=True)
        boost = ((127 + 64 - tl.arange(0, 32)[None, None, :] // 2 % 4 * 4) << 23).to(tl.float32, bitcast=True)
        scale, offset = (scales << 16).to(tl.float32, bitcast=True), (scales & -65536).to(tl.float32, bitcast=True)
        sums = tl.sum(codes * (x * boost), 2) * scale + offset * (tl.sum(x, 2) * 2.0**44)
    elif BITS == 8:  # likewise a code is moved to where it reads 2^120 times too small
        tops = tl.join(tl.join(weights << 24, weights << 8), tl.join(weights << 16, weights))
        codes = ((tops >> 4) & -0x78100000).reshape(weights.shape[0], x.shape[1], 16).to(tl.float32, bitcast=True)
        sums = tl.sum(codes * (x * 2.0**64), 2) * (scales * 2.0**56)
    else:
        sums = tl.sum(weights.to(tl.float32).reshape(weights.shape[0], x.shape[1], x.shape[2]) * x, 2) * scales
    return sums


@triton.jit(do_not_specialize=["is_settled"])
def gemv(
    X, Weights, Scales, Factor, Biases, Ys, sizes, NormWeight, NormBias, Residual, eps, is_settled,
    K: tl.constexpr, BITS: tl.constexpr, NORM: tl.constexpr, BIASED: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, BLOCK_N: tl.constexpr, THREADS: tl.constexpr, AHEAD: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """The grid is tiles x rows of X. Quantized weights are stacked, so all of `Weights` are one."""
    RUN: tl.constexpr = 128 // BITS
    STEPS: tl.constexpr = (K + THREADS * RUN - 1) // (THREADS * RUN)
    row = tl.program_id(1)
    layer, W, Y, size, before, first = locate(tl.program_id(0), Weights, Ys, sizes, BLOCK_N)
    own, partner = before + first if BITS < 16 else first, size + first if BITS < 16 else first
    if is_settled == 0:
        pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    blocks, ups = (), ()
    for step in tl.static_range(AHEAD):
        blocks += (_load_block(W, Scales, own, size, step, K, BITS, BLOCK_N, THREADS),)
        if GATED:
            ups += (_load_block(Weights[1], Scales, partner, size, step, K, BITS, BLOCK_N, THREADS),)
    factor = tl.load(Factor) * 2.0**-44 if BITS == 4 else 1.0
    prefetch_vectors(NormWeight, NormBias, Biases, sizes, K, BIASED, USE_PDL)
    pdl_wait(USE_PDL)

    X += row * K
    n = first + tl.arange(0, BLOCK_N)
    residual = None if Residual is None else load_residual(Residual, row, n, size, n < size)
    IS_DEFERRED: tl.constexpr = NORM == "rms" and NormBias is None  # its scale can wait for the sums
    if NORM != "" and not IS_DEFERRED:
        mean, rstd = row_statistics(X, eps, K, NORM)
    sums, up_sums, squares = 0.0, 0.0, 0.0
    for step in tl.static_range(STEPS):
        if step + AHEAD < STEPS:
            blocks += (_load_block(W, Scales, own, size, step + AHEAD, K, BITS, BLOCK_N, THREADS),)
            if GATED:
                ups += (_load_block(Weights[1], Scales, partner, size, step + AHEAD, K, BITS, BLOCK_N, THREADS),)
        x = _load_runs(X, step, K, BITS, THREADS).to(tl.float32)
        if IS_DEFERRED:
            squares += tl.sum(x * x, 2)
        elif NORM != "":
            k = _column(step * THREADS + tl.arange(0, THREADS)[None, :, None], tl.arange(0, RUN)[None, None, :], BITS)
            x = tl.where(k < K, (x - mean) * rstd, 0)
        if NormWeight is not None:
            x *= _load_runs(NormWeight, step, K, BITS, THREADS).to(tl.float32)
        if NormBias is not None:
            x += _load_runs(NormBias, step, K, BITS, THREADS).to(tl.float32)
        sums += _products(blocks[step], x, BITS)
        if GATED:
            up_sums += _products(ups[step], x, BITS)
    if IS_DEFERRED:
        factor /= tl.sqrt(tl.sum(tl.sum(squares, 1)) / K + eps)
    if GATED:
        y, up = tl.split(tl.sum(tl.join(sums, up_sums), 1) * factor)
    else:
        y, up = tl.sum(sums, 1) * factor, None
    finish(y, up, Y, Biases, residual, layer, row, n, size, n < size, BIASED, ACTIVATION)
