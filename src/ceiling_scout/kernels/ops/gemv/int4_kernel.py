"""An INT4 GEMV for bfloat16 on the tensor cores. On the CUDA cores, its instructions take longer than its loads.

It is written thread by thread: every tensor has one value a thread. A warp takes 16 rows x 8 groups at a time. Each of
mma.sync's eight columns holds one group's part of x, and of a group's products only that column is kept.
`kernels/quant/layout.py` stores the codes as operand A wants them. Masked in place, they are subnormal bfloat16.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait
from ceiling_scout.kernels.ops.gemv.layers_kernel import finish, load_residual, locate, prefetch_vectors
from ceiling_scout.kernels.ops.weight_only.dequant import fma_pairs

_LOAD = tl.constexpr("ld.global.v4.b32 {$0, $1, $2, $3}, [$4];")
_STREAM = tl.constexpr(
    "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
    "ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {$0, $1, $2, $3}, [$4], policy; }"
)
_MMA = tl.constexpr(
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)


@triton.jit
def _load_words(Words, INSTRUCTION: tl.constexpr):
    return tl.inline_asm_elementwise(
        INSTRUCTION, "=r,=r,=r,=r,l", [Words], (tl.uint32, tl.uint32, tl.uint32, tl.uint32), False, 1
    )


@triton.jit
def _mma(a, b, acc):
    """Not marked pure, or Triton might compute it again with other threads holding the values."""
    operands = [a[0], a[1], a[2], a[3], b[0], b[1], acc[0], acc[1], acc[2], acc[3]]
    return tl.inline_asm_elementwise(
        _MMA, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", operands, (tl.float32, tl.float32, tl.float32, tl.float32), False, 1
    )


@triton.jit
def _shuffle(value, distance):
    return tl.inline_asm_elementwise(
        "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=r,r,r", [value, distance], tl.uint32, False, 1
    )


@triton.jit
def _exchange(first, second, thread, DISTANCE: tl.constexpr):
    """One step of a transpose among four threads."""
    is_upper = (thread & DISTANCE) != 0
    other = _shuffle(tl.where(is_upper, first, second), tl.full(thread.shape, DISTANCE, tl.uint32))
    return tl.where(is_upper, other, first), tl.where(is_upper, second, other)


@triton.jit
def _load_x(X, NormWeight, group, thread, K: tl.constexpr):
    """A pair of bfloat16 for each word and slot, scaled to make up for the codes' place. Then the sum of squares."""
    negative_zero = tl.full(thread.shape, 0x80008000, tl.uint32)
    boost = ((127 + 48 - thread % 2 * 4) * 0x00800080).to(tl.uint32)
    pairs, squares = (), 0.0
    for word in tl.static_range(4):
        k = group * 128 + word * 32 + thread % 4 * 8
        given, scaled = _load_words(X + tl.minimum(k, K - 8), _LOAD), ()
        if NormWeight is not None:
            weights = _load_words(NormWeight + tl.minimum(k, K - 8), _LOAD)
        for index in tl.static_range(4):
            pair = tl.where(k < K, given[index], 0)
            low, high = (pair << 16).to(tl.float32, bitcast=True), (pair & 0xFFFF0000).to(tl.float32, bitcast=True)
            squares += low * low + high * high
            if NormWeight is not None:
                pair = fma_pairs(pair, weights[index], negative_zero)
            scaled += (fma_pairs(pair, boost, negative_zero),)
        a, b = _exchange(scaled[0], scaled[1], thread, 1)  # type: ignore[misc]
        c, d = _exchange(scaled[2], scaled[3], thread, 1)  # type: ignore[misc]
        a, c = _exchange(a, c, thread, 2)
        b, d = _exchange(b, d, thread, 2)
        pairs += ((a, b), (c, d))
    return pairs, squares


@triton.jit
def _load_group(W, rows, group, thread, GROUPS: tl.constexpr):
    """Past the last group it reads that one again, and x is zero."""
    place = tl.minimum(group, GROUPS - 1) * 1024 + thread % 4 * 4
    return _load_words(W + rows[0] * 16 + place, _STREAM), _load_words(W + rows[1] * 16 + place, _STREAM)


@triton.jit
def _load_scales(Scales, rows, first_group, thread, GROUPS: tl.constexpr):
    """In the order of an accumulator's values."""
    scales = ()
    for index in tl.static_range(4):
        group = tl.minimum(first_group + thread % 4 * 2 + index % 2, GROUPS - 1)
        scales += (tl.load(Scales + rows[index // 2] + group * 64),)
    return scales


@triton.jit
def _group_products(words, x, zero):
    acc = (zero, zero, zero, zero)
    for step in tl.static_range(8):
        upper, lower = words[0][step // 2] >> step % 2 * 8, words[1][step // 2] >> step % 2 * 8
        acc = _mma((upper & 0x000F000F, lower & 0x000F000F, upper & 0x00F000F0, lower & 0x00F000F0), x[step], acc)
    return acc


@triton.jit
def _group_sums(x, zero):
    """Times 2^44, as the scaled products are."""
    sixteenth, one = tl.full(zero.shape, 0x3D803D80, tl.uint32), tl.full(zero.shape, 0x3F803F80, tl.uint32)
    acc = (zero, zero, zero, zero)
    for step in tl.static_range(8):
        acc = _mma((sixteenth, sixteenth, one, one), x[step], acc)
    return acc


@triton.jit(do_not_specialize=["is_settled"])
def int4_gemv(
    X, Weights, Scales, Factor, Biases, Ys, sizes, NormWeight, Residual, eps, is_settled,
    K: tl.constexpr, RMS: tl.constexpr, BIASED: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    WARPS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """For one row of X. A program has 16 rows of the stacked weights, which for a gate are 8 and their partners."""
    GROUPS: tl.constexpr = (K + 127) // 128
    STEPS: tl.constexpr = (GROUPS + 8 * WARPS - 1) // (8 * WARPS)
    OUTPUTS: tl.constexpr = 8 if GATED else 16
    layer, W, Y, size, before, first = locate(tl.program_id(0), Weights, Ys, sizes, OUTPUTS)
    thread = tl.arange(0, 32 * WARPS)
    own, rows = thread // 32 * 8, ()
    for half in tl.static_range(2):
        start = (before + first + half * (size if GATED else 8)).to(tl.int64)
        rows += (start // 64 * (GROUPS * 64) + start % 64 + thread % 32 // 4,)
    if is_settled == 0:
        pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    words = ()
    for group in tl.static_range(8):
        words += (_load_group(W, rows, own + group, thread, GROUPS),)
    scales = (_load_scales(Scales, rows, own, thread, GROUPS),)
    factor = tl.load(Factor) * 2.0**-44
    prefetch_vectors(NormWeight, None, Biases, sizes, K, BIASED, USE_PDL)
    pdl_wait(USE_PDL)

    n, zero = first + tl.arange(0, OUTPUTS), tl.zeros(thread.shape, tl.float32)
    residual = None if Residual is None else load_residual(Residual, 0, n, size, n < size)
    upper, lower, squares = zero, zero, zero
    for step in tl.static_range(STEPS):
        x, more_squares = _load_x(X, NormWeight, own + thread % 32 // 4, thread, K)
        own += 8 * WARPS
        if step + 1 < STEPS:
            scales += (_load_scales(Scales, rows, own, thread, GROUPS),)
        kept = (zero, zero, zero, zero)
        for quarter in tl.static_range(4):
            even = _group_products(words[8 * step + 2 * quarter], x, zero)
            odd = _group_products(words[8 * step + 2 * quarter + 1], x, zero)
            if step + 1 < STEPS:
                for group in tl.static_range(2 * quarter, 2 * quarter + 2):
                    words += (_load_group(W, rows, own + group, thread, GROUPS),)
            is_own = thread % 4 == quarter
            kept = (
                tl.where(is_own, even[0], kept[0]), tl.where(is_own, odd[1], kept[1]),
                tl.where(is_own, even[2], kept[2]), tl.where(is_own, odd[3], kept[3]),
            )  # fmt: skip
        sums, terms = _group_sums(x, zero), ()
        for index in tl.static_range(4):
            both = scales[step][index]
            scale, offset = (both << 16).to(tl.float32, bitcast=True), (both & -65536).to(tl.float32, bitcast=True)
            terms += (kept[index] * scale + offset * sums[index],)
        upper, lower, squares = upper + terms[0] + terms[1], lower + terms[2] + terms[3], squares + more_squares  # type: ignore[misc]
    if RMS:
        factor /= tl.sqrt(tl.sum(squares) / K + eps)
    totals = tl.sum(tl.sum(tl.join(upper, lower).reshape(WARPS, 8, 4, 2), 2), 0) * factor
    if GATED:
        y, up = tl.split(totals)
    else:
        y, up = totals.T.reshape(16), None
    finish(y, up, Y, Biases, residual, layer, 0, n, size, n < size, BIASED, ACTIVATION)
