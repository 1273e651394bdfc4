"""The experts as two GEMVs, for so few tokens that hardly any expert is chosen twice. Nothing is sorted."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.activations_kernel import activate
from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait
from ceiling_scout.kernels.ops.experts.kernel import weight_of


@triton.jit
def _weights(Rows, k, is_row, K: tl.constexpr):
    return tl.load(Rows[:, None] + k, is_row[:, None] & (k < K), 0, eviction_policy="evict_first")


@triton.jit
def gate_gemv(
    X, Choices, Weights, GateUp, Addresses, Bias, Hidden, expert_stride,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    pair, n = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)  # after the wait, so that the next kernel may read the choices at once
    expert, scale = tl.load(Choices + pair).to(tl.int64), tl.load(Weights + pair).to(tl.float32)
    is_expert = (expert >= 0) & (expert < EXPERTS)
    PARTS: tl.constexpr = 2 if GATED else 1
    Gates = weight_of(GateUp, Addresses, expert, expert_stride, is_expert, PARTS, 0, 0) + n * K
    Ups = weight_of(GateUp, Addresses, expert, expert_stride, is_expert, PARTS, PARTS - 1, N * K) + n * K
    is_row = is_expert & (n < N)
    gate, up = tl.zeros([BLOCK_N, BLOCK_K], tl.float32), tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(X + pair // TOP_K * K + k, k < K, 0).to(tl.float32)
        gate += _weights(Gates, k, is_row, K).to(tl.float32) * x
        if GATED:
            up += _weights(Ups, k, is_row, K).to(tl.float32) * x
    gate, up = tl.sum(gate, 1), tl.sum(up, 1)
    if Bias is not None:
        Bias += expert * (PARTS * N) + n
        gate += tl.load(Bias, is_row, 0).to(tl.float32)
        up += tl.load(Bias + (PARTS - 1) * N, is_row, 0).to(tl.float32)
    hidden = activate(gate, ACTIVATION, X.dtype.element_ty == tl.float32) * scale
    if GATED:
        hidden *= up
    tl.store(Hidden + pair * N + n, tl.where(is_expert, hidden, 0), n < N)


@triton.jit
def down_gemv(
    Hidden, Choices, Down, Addresses, Y, expert_stride,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_CHOICES: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, AHEAD: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK_N rows of each of a token's experts. It loads AHEAD blocks of K before it waits."""
    token, line = tl.program_id(0), tl.arange(0, BLOCK_CHOICES * BLOCK_N)
    choice, n = line // BLOCK_N, tl.program_id(1) * BLOCK_N + line % BLOCK_N
    pdl_launch_dependents(USE_PDL)
    expert = tl.load(Choices + token * TOP_K + choice, choice < TOP_K, -1).to(tl.int64)
    is_row = (expert >= 0) & (expert < EXPERTS) & (n < N)
    Rows = weight_of(Down, Addresses, expert, expert_stride, is_row, 1, 0, 0) + n * K
    Hidden += (token * TOP_K + choice) * K
    k, early = tl.arange(0, BLOCK_K)[None, :], ()
    for step in tl.static_range(AHEAD):
        early += (_weights(Rows, step * BLOCK_K + k, is_row, K),)
    pdl_wait(USE_PDL)
    acc = tl.zeros([BLOCK_CHOICES * BLOCK_N, BLOCK_K], tl.float32)
    for step in tl.static_range((K + BLOCK_K - 1) // BLOCK_K):
        weights = early[step] if step < AHEAD else _weights(Rows, step * BLOCK_K + k, is_row, K)
        hidden = tl.load(Hidden[:, None] + step * BLOCK_K + k, is_row[:, None] & (step * BLOCK_K + k < K), 0)
        acc += weights.to(tl.float32) * hidden.to(tl.float32)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    tl.store(Y + token * N + column, tl.sum(tl.sum(acc, 1).reshape(BLOCK_CHOICES, BLOCK_N), 0), column < N)
