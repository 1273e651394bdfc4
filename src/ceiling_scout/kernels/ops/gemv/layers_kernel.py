"""What the GEMV and the skinny GEMM share: which layer a tile belongs to, the norm before and the epilogue after."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.activations_kernel import activate
from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait, prefetch_vector


@triton.jit
def locate(tile, Weights, Ys, sizes, BLOCK_N: tl.constexpr):
    """The tile's layer: its number, weight, result and outputs, the outputs of those before, and the tile's first."""
    W, Y, size, layer, ahead = Weights[0], Ys[0], sizes[0], 0, 0
    for index in tl.static_range(1, len(Ys)):
        tiles = tl.cdiv(sizes[index - 1], BLOCK_N)
        is_past = (layer == index - 1) & (tile >= tiles)
        tile, ahead = tl.where(is_past, tile - tiles, tile), tl.where(is_past, ahead + size, ahead)
        W, Y = tl.where(is_past, Weights[index], W), tl.where(is_past, Ys[index], Y)
        size, layer = tl.where(is_past, sizes[index], size), tl.where(is_past, index, layer)
    return layer, W, Y, size, ahead, tile * BLOCK_N


@triton.jit
def prefetch_vectors(NormWeight, NormBias, Biases, sizes, width, BIASED: tl.constexpr, USE_PDL: tl.constexpr):
    if tl.program_id(0) + tl.program_id(1) == 0:
        prefetch_vector(NormWeight, width, USE_PDL)
        prefetch_vector(NormBias, width, USE_PDL)
        for index in tl.static_range(len(Biases)):
            if BIASED >> index & 1:
                prefetch_vector(Biases[index], sizes[index], USE_PDL)


@triton.jit
def finish(y, up, Y, Biases, residual, layer, row, n, size, mask, BIASED: tl.constexpr, ACTIVATION: tl.constexpr):
    """Stores `activation(y + bias) * (up + bias) + residual`. BIASED has a bit for each layer with a bias."""
    for index in tl.static_range(len(Biases) if up is None else 1):
        if BIASED >> index & 1:
            y += tl.load(Biases[index] + n, (n < size) & (layer == index), 0).to(tl.float32)
    y = activate(y, ACTIVATION, Y.dtype.element_ty == tl.float32)
    if up is not None:
        if BIASED & 2:
            up += tl.load(Biases[1] + n, n < size, 0).to(tl.float32)
        y *= up
    if residual is not None:
        y += residual
    tl.store(Y + row * size + n, y, mask)


@triton.jit
def load_residual(Residual, row, n, size, mask):
    return tl.load(Residual + row * size + n, mask, 0).to(tl.float32)


@triton.jit
def row_statistics(X, eps, K: tl.constexpr, NORM: tl.constexpr):
    """The mean, and the reciprocal of the deviation."""
    k = tl.arange(0, triton.next_power_of_2(K))
    x = tl.load(X + k, k < K, 0).to(tl.float32)
    mean = 0.0
    if NORM == "layer":
        mean = tl.sum(x) / K
        x = tl.where(k < K, x - mean, 0)
    return mean, 1 / tl.sqrt(tl.sum(x * x) / K + eps)


@triton.jit
def normalize_rows(X, NormWeight, NormBias, Y, eps, K: tl.constexpr, NORM: tl.constexpr, USE_PDL: tl.constexpr):
    """A dependent launch too, so the GEMM after it fetches weights meanwhile."""
    pdl_launch_dependents(USE_PDL)
    prefetch_vectors(NormWeight, NormBias, (), (), K, 0, USE_PDL)
    pdl_wait(USE_PDL)
    start, k = tl.program_id(0).to(tl.int64) * K, tl.arange(0, triton.next_power_of_2(K))
    x = tl.load(X + start + k, k < K, 0).to(tl.float32)
    weight = 1.0 if NormWeight is None else tl.load(NormWeight + k, k < K, 0).to(tl.float32)
    bias = 0.0 if NormBias is None else tl.load(NormBias + k, k < K, 0).to(tl.float32)
    mean, rstd = row_statistics(X + start, eps, K, NORM)
    tl.store(Y + start + k, (x - mean) * rstd * weight + bias, k < K)


@triton.jit(do_not_specialize=["count"])
def add_or_gate(A, B, Y, count, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    a, b = tl.load(A + index, index < count, 0).to(tl.float32), tl.load(B + index, index < count, 0).to(tl.float32)
    y = a + b if ACTIVATION == "" else activate(a, ACTIVATION, Y.dtype.element_ty == tl.float32) * b
    tl.store(Y + index, y, index < count)
