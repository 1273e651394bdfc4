"""Grouped GEMMs over rows sorted by expert, as in `routing.py`, and the sum of each token's rows."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.activations_kernel import activate, activate_grad
from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait
from ceiling_scout.kernels.common.tiles_kernel import swizzle_tile


@triton.jit
def gate_gradients(grad, gate, up, scale, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr):
    """Of `scale * activation(gate) * up`: for the gate, for up, and the terms of the scale's."""
    activated = grad * activate(gate, ACTIVATION, PRECISE)
    return grad * scale * up * activate_grad(gate, ACTIVATION, PRECISE), activated * scale, activated * up


@triton.jit
def weight_of(
    Weight, Addresses, expert, stride, mask, PARTS: tl.constexpr, PART: tl.constexpr, PART_STRIDE: tl.constexpr
):
    """Where an expert's weight starts: in a stack, or with `Addresses` in an aligned tensor of its own."""
    if Addresses is None:
        Start = Weight + (expert.to(tl.int64) * stride + PART * PART_STRIDE)
    else:
        Start = tl.multiple_of(tl.load(Addresses + expert * PARTS + PART, mask, 0).to(Weight.dtype), 16)
    return Start


@triton.jit
def grouped_gemm(
    A, B, Addresses, Bias, Out, Preact, Tokens, Scales, Dots, TileExperts, Sizes, rows, expert_stride,
    KIND: tl.constexpr, N: tl.constexpr, K: tl.constexpr, N_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each row of A, or with `Tokens` its token's row, times its expert's B.

    "plain" stores that. "gate" stores the scaled hidden activations, and their inputs if there is a `Preact`.
    "gate_grad" turns the hidden activations' gradient into that of `Preact`, and this tile's share of the scales'.
    """
    PRECISE: tl.constexpr = Out.dtype.element_ty == tl.float32
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    tiles_m = tl.load(Sizes)
    if tl.program_id(0) >= tiles_m * TILES_N:
        return
    tile_m, tile_n = swizzle_tile(tl.program_id(0), tiles_m, TILES_N)
    row = tile_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n, k = tile_n * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    source = row if Tokens is None else tl.load(Tokens + row).to(tl.int64)
    A += source[:, None] * K + k[None, :]
    expert, in_b = tl.load(TileExperts + tile_m), n[None, :] * N_STRIDE + k[:, None] * K_STRIDE
    PARTS: tl.constexpr = 2 if KIND == "gate" and GATED else 1
    Up = weight_of(B, Addresses, expert, expert_stride, True, PARTS, PARTS - 1, N * N_STRIDE) + in_b
    B = weight_of(B, Addresses, expert, expert_stride, True, PARTS, 0, 0) + in_b
    in_n = (n < N)[None, :]
    acc, up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        in_k = k < (BLOCK_K if K % BLOCK_K == 0 else K - start)
        a = tl.load(A, (source >= 0)[:, None] & in_k[None, :], 0)
        acc = tl.dot(a, tl.load(B, in_n & in_k[:, None], 0), acc, input_precision=PRECISION)
        if PARTS == 2:
            up = tl.dot(a, tl.load(Up, in_n & in_k[:, None], 0), up, input_precision=PRECISION)
            Up += BLOCK_K * K_STRIDE
        A += BLOCK_K
        B += BLOCK_K * K_STRIDE

    in_preact = row[:, None] * (2 * N if GATED else N) + n[None, :]
    if KIND == "gate_grad":
        gate = tl.load(Preact + in_preact, in_n, 0).to(tl.float32)
        up = tl.load(Preact + in_preact + N, in_n, 0).to(tl.float32) if GATED else 1.0
        grad_gate, grad_up, terms = gate_gradients(acc, gate, up, tl.load(Scales + row)[:, None], ACTIVATION, PRECISE)
        tl.store(Out + in_preact, grad_gate, in_n)
        if GATED:
            tl.store(Out + in_preact + N, grad_up, in_n)
        tl.store(Dots + tile_n.to(tl.int64) * rows + row, tl.sum(terms, 1))
    else:
        if Bias is not None:
            Bias += expert * (PARTS * N) + n[None, :]
            acc += tl.load(Bias, in_n, 0).to(tl.float32)
            up += tl.load(Bias + (PARTS - 1) * N, in_n, 0).to(tl.float32)
        if KIND == "gate":
            if Preact is not None:
                tl.store(Preact + in_preact, acc, in_n)
                if GATED:
                    tl.store(Preact + in_preact + N, up, in_n)
            acc = activate(acc, ACTIVATION, PRECISE) * tl.load(Scales + row)[:, None]
            if GATED:
                acc *= up
        tl.store(Out + row[:, None] * N + n[None, :], acc, in_n)


@triton.jit
def weight_grad(
    A, B, Out, Groups, M: tl.constexpr, N: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """For each expert, its rows of A, transposed, times its rows of B."""
    tile_m, tile_n = swizzle_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N))
    m, n = tile_m * BLOCK_M + tl.arange(0, BLOCK_M), tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    Groups += 3 * tl.program_id(1)
    expert, first, count = tl.load(Groups), tl.load(Groups + 1), tl.load(Groups + 2)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, count, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[:, None]
        row = (first + k).to(tl.int64)
        a = tl.load(A + row * M + m[None, :], (k < count) & (m < M)[None, :], 0)
        b = tl.load(B + row * N + n[None, :], (k < count) & (n < N)[None, :], 0)
        acc = tl.dot(a.T, b, acc, input_precision=PRECISION)
    tl.store(Out + (expert.to(tl.int64) * M + m[:, None]) * N + n[None, :], acc, (m < M)[:, None] & (n < N)[None, :])


@triton.jit
def gather_rows(
    X, Out, Tokens, Sizes, WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Padding becomes zeros. Rows past the last expert's are left as they are."""
    if tl.program_id(0) * ROWS < tl.load(Sizes) * TILE:
        row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        token = tl.load(Tokens + row).to(tl.int64)
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            values = tl.load(
                X + token * WIDTH + column, (token >= 0) & (column < WIDTH), 0, eviction_policy="evict_last"
            )
            tl.store(Out + row * WIDTH + column, values, column < WIDTH, eviction_policy="evict_first")


@triton.jit
def sum_rows(Values, Out, Rows, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr):
    """The scatter, as a gather by token: it needs no atomics, and adds in a fixed order."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(Rows + token * TOP_K + choice).to(tl.int64)
        mask = (row >= 0) & (column < WIDTH)
        total += tl.load(Values + row * WIDTH + column, mask, 0, eviction_policy="evict_first").to(tl.float32)
    tl.store(Out + token * WIDTH + column, total, column < WIDTH)


@triton.jit(do_not_specialize=["pairs", "rows"])
def sum_dots(Dots, Out, Rows, pairs, rows, parts, BLOCK: tl.constexpr):
    """The routing weights' gradient, from each tile's share."""
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, total = tl.load(Rows + pair, pair < pairs, -1), tl.zeros([BLOCK], tl.float32)
    for _ in range(parts):
        total += tl.load(Dots + row, row >= 0, 0)
        Dots += rows
    tl.store(Out + pair, total, pair < pairs)
