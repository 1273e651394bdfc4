"""Residual + LayerNorm or RMSNorm + activation. A tile is BLOCK_M whole rows, held in registers: each is read once."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.activations_kernel import activate, activate_grad
from ceiling_scout.kernels.common.column_sums_kernel import sum_columns


@triton.jit
def _row_mean(values, WIDTH: tl.constexpr, PRECISE: tl.constexpr):
    total = tl.sum(values, axis=1, keep_dims=True)
    return tl.div_rn(total, tl.full(total.shape, WIDTH, tl.float32)) if PRECISE else total * (1 / WIDTH)


@triton.jit
def _affine(values, Weight, Bias, column, in_row):
    if Weight is not None:
        values *= tl.load(Weight + column, in_row, 0, eviction_policy="evict_last").to(tl.float32)
    if Bias is not None:
        values += tl.load(Bias + column, in_row, 0, eviction_policy="evict_last").to(tl.float32)
    return values


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    X, Residual, Weight, Bias, Y, Sum, Stats, x_stride, residual_stride, rows, eps,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, RMS: tl.constexpr, ACTIVATION: tl.constexpr,
    Copy=None,
):  # fmt: skip
    PRECISE: tl.constexpr = Y.dtype.element_ty == tl.float32
    # Last rows first: those are what the kernel before us left in L2, and the next one starts at the first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    row = tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    in_row = column < WIDTH
    mask = in_row & (row < rows)

    x = tl.load(X + row * x_stride + column, mask, 0).to(tl.float32)
    if Residual is not None:
        x += tl.load(Residual + row * residual_stride + column, mask, 0).to(tl.float32)
        if X.dtype.element_ty == Residual.dtype.element_ty:
            # Rounded as eager rounds it, so that the backward sees the very values that were normalized.
            x = x.to(X.dtype.element_ty).to(tl.float32)
        if Sum is not None:
            tl.store(Sum + row * WIDTH + column, x, mask)
    if not RMS:
        mean = _row_mean(x, WIDTH, PRECISE)
        x = tl.where(in_row, x - mean, 0)
        if Stats is not None:
            tl.store(Stats + 2 * row + 1, mean, row < rows)
    variance = _row_mean(x * x, WIDTH, PRECISE) + eps
    rstd = tl.div_rn(tl.full(variance.shape, 1, tl.float32), tl.sqrt_rn(variance)) if PRECISE else tl.rsqrt(variance)
    if Stats is not None:
        tl.store(Stats + 2 * row, rstd, row < rows)
    y = activate(_affine(x * rstd, Weight, Bias, column, in_row), ACTIVATION, PRECISE)
    tl.store(Y + row * WIDTH + column, y, mask)
    if Copy is not None:
        tl.store(Copy + row * WIDTH + column, y, mask)


@triton.jit
def _normalized_and_gradient(
    GradY, X, Weight, Bias, Stats, grad_y_stride, x_stride, row, rows, column, in_row,
    RMS: tl.constexpr, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr,
):  # fmt: skip
    """The gradient is the one before the activation."""
    mask = in_row & (row < rows)
    x = tl.load(X + row * x_stride + column, mask, 0).to(tl.float32)
    grad = tl.load(GradY + row * grad_y_stride + column, mask, 0).to(tl.float32)
    rstd = tl.load(Stats + 2 * row, row < rows, 0)
    if not RMS:
        x -= tl.load(Stats + 2 * row + 1, row < rows, 0)
    x *= rstd
    if ACTIVATION != "":
        grad *= activate_grad(_affine(x, Weight, Bias, column, in_row), ACTIVATION, PRECISE)
    return x, grad, rstd


@triton.jit
def _store_partials(WeightPartials, BiasPartials, grad_weight, grad_bias, column, in_row, WIDTH: tl.constexpr):
    part = tl.program_id(0) * WIDTH + column
    if WeightPartials is not None:
        tl.store(WeightPartials + part, tl.sum(grad_weight, axis=0, keep_dims=True), in_row)
    if BiasPartials is not None:
        tl.store(BiasPartials + part, tl.sum(grad_bias, axis=0, keep_dims=True), in_row)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    GradY, GradSum, X, Weight, Bias, Stats, GradX, WeightPartials, BiasPartials,
    grad_y_stride, grad_sum_stride, x_stride, rows,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, RMS: tl.constexpr, ACTIVATION: tl.constexpr,
    STAGES: tl.constexpr, GradCopy=None, Kept=None, GradBranch=None, BranchPartials=None, GAIN: tl.constexpr = 1.0,
):  # fmt: skip
    """Persistent: each program leaves its share of the weight and bias gradients as one row of partials.

    The optional arguments are those of `branch.py`.
    """
    PRECISE: tl.constexpr = GradX.dtype.element_ty == tl.float32
    column = tl.arange(0, BLOCK_N)[None, :]
    in_row = column < WIDTH
    grad_weight = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    grad_bias = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    grad_branch_bias = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(tile, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        mask = in_row & (row < rows)
        if GradSum is not None:
            grad_sum = tl.load(GradSum + row * grad_sum_stride + column, mask, 0)
        if Kept is not None:
            is_kept = tl.load(Kept + row * WIDTH + column, mask, 0)
        x, grad, rstd = _normalized_and_gradient(
            GradY, X, Weight, Bias, Stats, grad_y_stride, x_stride, row, rows, column, in_row, RMS, ACTIVATION, PRECISE
        )
        if GradCopy is not None:
            grad += tl.load(GradCopy + row * WIDTH + column, mask, 0).to(tl.float32)
        if WeightPartials is not None:
            grad_weight += grad * x
        if BiasPartials is not None:
            grad_bias += grad
        grad = _affine(grad, Weight, None, column, in_row)
        grad_x = grad - x * _row_mean(grad * x, WIDTH, PRECISE)
        if not RMS:
            grad_x -= _row_mean(grad, WIDTH, PRECISE)
        grad_x *= rstd
        if GradSum is not None:
            grad_x += grad_sum.to(tl.float32)
        tl.store(GradX + row * WIDTH + column, grad_x, mask)
        if Kept is not None:
            grad_x *= tl.where(is_kept, GAIN, 0.0)
        if GradBranch is not None:
            tl.store(GradBranch + row * WIDTH + column, grad_x, mask)
        if BranchPartials is not None:
            grad_branch_bias += grad_x
    _store_partials(WeightPartials, BiasPartials, grad_weight, grad_bias, column, in_row, WIDTH)
    _store_partials(None, BranchPartials, grad_weight, grad_branch_bias, column, in_row, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def norm_partials(
    GradY, X, Weight, Bias, Stats, WeightPartials, BiasPartials, grad_y_stride, x_stride, rows,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, RMS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """The partials alone, a strip of columns at a time: a second read, for rows whose accumulators would spill."""
    PRECISE: tl.constexpr = X.dtype.element_ty == tl.float32
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    in_row = column < WIDTH
    grad_weight = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    grad_bias = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.num_programs(0), num_stages=3):
        row = tl.cast(tile, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        x, grad, _ = _normalized_and_gradient(
            GradY, X, Weight, Bias, Stats, grad_y_stride, x_stride, row, rows, column, in_row, RMS, ACTIVATION, PRECISE
        )
        grad_weight += grad * x
        grad_bias += grad
    _store_partials(WeightPartials, BiasPartials, grad_weight, grad_bias, column, in_row, WIDTH)


@triton.jit(do_not_specialize=["parts"])
def sum_partials(
    WeightPartials,
    BiasPartials,
    GradWeight,
    GradBias,
    parts,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
):
    if WeightPartials is not None:
        sum_columns(WeightPartials, GradWeight, parts, WIDTH, BLOCK_N, PARTS)
    if BiasPartials is not None:
        sum_columns(BiasPartials, GradBias, parts, WIDTH, BLOCK_N, PARTS)
