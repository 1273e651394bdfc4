"""Sums over rows, as a bias's gradient is: first a few partial sums for each column, then their total."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.activations_kernel import activate_grad


@triton.jit(do_not_specialize=["rows"])
def bias_partials(
    Grad, Preact, GradPreact, Partials, grad_stride, rows,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """With an activation, of the gradient before it, which is stored too."""
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for tile in tl.range(tl.program_id(1), tl.cdiv(rows, BLOCK_M), tl.num_programs(1)):
        row = tl.cast(tile, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        mask = (column < WIDTH) & (row < rows)
        grad = tl.load(Grad + row * grad_stride + column, mask, 0).to(tl.float32)
        if Preact is not None:
            grad *= activate_grad(tl.load(Preact + row * WIDTH + column, mask, 0).to(tl.float32), ACTIVATION, False)
            tl.store(GradPreact + row * WIDTH + column, grad, mask)
        total += grad
    tl.store(Partials + tl.program_id(1) * WIDTH + column, tl.sum(total, axis=0, keep_dims=True), column < WIDTH)


@triton.jit(do_not_specialize=["parts"])
def add_up_partials(Partials, Totals, parts, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, PARTS: tl.constexpr):
    """Both are tuples of tensors."""
    for index in tl.static_range(len(Partials)):
        if tl.program_id(1) == index:
            sum_columns(Partials[index], Totals[index], parts, WIDTH, BLOCK_N, PARTS)


@triton.jit
def sum_columns(Partials, Total, parts, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, PARTS: tl.constexpr):
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    part = tl.arange(0, PARTS)[:, None]
    values = tl.load(Partials + part * WIDTH + column[None, :], (part < parts) & (column[None, :] < WIDTH), 0)
    tl.store(Total + column, tl.sum(values, axis=0), column < WIDTH)
