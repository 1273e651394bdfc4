"""A linear layer with its epilogue, for sizes at which the launch takes longer than the GEMM."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.activations_kernel import activate


@triton.jit
def _linear(X, W, Bias, token, column, tokens, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK_K: tl.constexpr):
    acc, step = tl.zeros((token.shape[0], column.shape[1]), tl.float32), tl.arange(0, BLOCK_K)
    for done in range(0, INPUTS, BLOCK_K):
        k = done + step
        x = tl.load(X + token * INPUTS + k[None, :], (token < tokens) & (k[None, :] < INPUTS), 0)
        acc = tl.dot(x, tl.load(W + column * INPUTS + k[:, None], (column < OUTPUTS) & (k[:, None] < INPUTS), 0), acc)
    if Bias is not None:
        acc += tl.load(Bias + column, column < OUTPUTS, 0).to(tl.float32)
    return acc


@triton.jit(do_not_specialize=["tokens"])
def small_linear(
    X, W, Bias, Up, UpBias, Residual, Y, tokens, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Y = activation(X @ W.T + Bias) * (X @ Up.T + UpBias) + Residual."""
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    token = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    y = activate(_linear(X, W, Bias, token, column, tokens, INPUTS, OUTPUTS, BLOCK_K), ACTIVATION, False)
    if Up is not None:
        y *= _linear(X, Up, UpBias, token, column, tokens, INPUTS, OUTPUTS, BLOCK_K)
    mask = (token < tokens) & (column < OUTPUTS)
    if Residual is not None:
        y += tl.load(Residual + token * OUTPUTS + column, mask, 0).to(tl.float32)
    tl.store(Y + token * OUTPUTS + column, y, mask)
