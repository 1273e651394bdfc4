"""Adaptive norm with its gated residual. A program takes one row.

A tensor [samples, length, WIDTH] comes as (pointer, sample stride, row stride). A vector has strides of 0.
"""

import triton
import triton.language as tl


@triton.jit
def _load(tensor, sample, position, column, mask):
    return tl.load(tensor[0] + sample * tensor[1] + position * tensor[2] + column, mask, 0).to(tl.float32)


@triton.jit(do_not_specialize=["length"])
def adaptive_norm(
    X, Gate, Residual, Weight, Bias, Scale, Shift, Total, Y, length, offset, eps,
    RMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sample, position = (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)
    column = tl.arange(0, BLOCK)
    mask, place = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    x = _load(X, sample, position, column, mask)
    if Gate is not None:
        x *= _load(Gate, sample, position, column, mask)
    if Residual is not None:
        x += _load(Residual, sample, position, column, mask)
    if Total is not None:
        tl.store(Total + place, x, mask)
    if Y is not None:
        if not RMS:
            x = tl.where(mask, x - tl.sum(x) / WIDTH, 0)
        x *= tl.div_rn(1.0, tl.sqrt_rn(tl.sum(x * x) / WIDTH + tl.cast(eps, tl.float32)))
        if Weight is not None:
            x *= _load(Weight, sample, position, column, mask)
        if Bias is not None:
            x += _load(Bias, sample, position, column, mask)
        x *= _load(Scale, sample, position, column, mask) + tl.cast(offset, tl.float32)
        if Shift is not None:
            x += _load(Shift, sample, position, column, mask)
        tl.store(Y + place, x, mask)
