"""RMSNorm and RoPE on neighbouring pairs. A program takes BLOCK_H heads of one token, which share its tables' row.

A tensor [batch, length, heads, HEAD_DIM] comes as (pointer, batch stride, token stride, head stride).
"""

import triton
import triton.language as tl


@triton.jit
def _token(tensor, batch, position):
    return tensor[0] + batch * tensor[1] + position * tensor[2]


@triton.jit(do_not_specialize=["length"])
def rotate_pairs(
    X, Out, Cos, Sin, Weight, length, eps,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    batch, position = (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]).to(tl.int64)
    column = tl.arange(0, BLOCK_D)[None, :]
    in_head = column < HEAD_DIM
    mask = (head < HEADS) & in_head
    x = tl.load(_token(X, batch, position) + head * X[3] + column, mask, 0).to(tl.float32)
    cos = tl.load(_token(Cos, batch, position) + column, in_head, 0).to(tl.float32)
    sin = tl.load(_token(Sin, batch, position) + column, in_head, 0).to(tl.float32)
    if Weight is not None:
        rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + tl.cast(eps, tl.float32))
        # Loaded for each head: as one row, it would give the sum a layout with a shuffle for each value.
        x *= rstd * tl.load(Weight + tl.broadcast_to(column, x.shape), mask, 0).to(tl.float32)
    even, odd = x.reshape(BLOCK_H, BLOCK_D // 2, 2).split()
    turned = tl.join(-odd, even).reshape(BLOCK_H, BLOCK_D)
    tl.store(_token(Out, batch, position) + head * Out[3] + column, x * cos + turned * sin, mask)
