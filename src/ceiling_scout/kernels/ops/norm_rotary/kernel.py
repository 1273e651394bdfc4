"""RMSNorm and RoPE of q and k. A row is one head of one token, held in halves. The grid's second axis is q or k."""

import triton
import triton.language as tl


@triton.jit
def _halves(Rows, mask, HALF: tl.constexpr):
    column = tl.arange(0, HALF)[None, :]
    return tl.load(Rows + column, mask, 0).to(tl.float32), tl.load(Rows + HALF + column, mask, 0).to(tl.float32)


@triton.jit
def _one_side(
    X, Weight, Grad, Out, Part, Cos, Sin, x_strides, grad_strides, table_strides, tokens, length, eps,
    HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, HALF)[None, :]
    weight_low, weight_high = _halves(Weight, column < HALF, HALF)
    sum_low = tl.zeros((BLOCK, HALF), tl.float32)
    sum_high = sum_low
    for top in range(tl.program_id(0) * BLOCK, tokens * HEADS, tl.num_programs(0) * BLOCK):
        row = top + tl.arange(0, BLOCK)[:, None]
        live, head = row < tokens * HEADS, (row % HEADS).to(tl.int64)
        batch, position = (row // HEADS // length).to(tl.int64), (row // HEADS % length).to(tl.int64)
        low, high = _halves(X + batch * x_strides[0] + position * x_strides[1] + head * x_strides[2], live, HALF)
        if Grad is not None:
            offset = batch * grad_strides[0] + position * grad_strides[1] + head * grad_strides[2]
            grad_low, grad_high = _halves(Grad + offset, live, HALF)
        cos_low, cos_high = _halves(Cos + batch * table_strides[0] + position * table_strides[1], live, HALF)
        sin_low, sin_high = _halves(Sin + batch * table_strides[0] + position * table_strides[1], live, HALF)
        rstd = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low, high = low * rstd, high * rstd
        if Grad is None:
            low, high = low * weight_low, high * weight_high
            low, high = low * cos_low - high * sin_low, high * cos_high + low * sin_high
        else:
            grad_low, grad_high = grad_low * cos_low + grad_high * sin_high, grad_high * cos_high - grad_low * sin_low
            sum_low, sum_high = sum_low + grad_low * low, sum_high + grad_high * high
            grad_low, grad_high = grad_low * weight_low, grad_high * weight_high
            along = tl.sum(grad_low * low + grad_high * high, 1, keep_dims=True) / (2 * HALF)
            low, high = (grad_low - low * along) * rstd, (grad_high - high * along) * rstd
        tl.store(Out + row.to(tl.int64) * 2 * HALF + column, low, live)
        tl.store(Out + row.to(tl.int64) * 2 * HALF + HALF + column, high, live)
    if Part is not None:
        Part += (tl.program_id(0) * 2 + tl.program_id(1)) * 2 * HALF + column
        tl.store(Part, tl.sum(sum_low, 0, keep_dims=True))
        tl.store(Part + HALF, tl.sum(sum_high, 0, keep_dims=True))


@triton.jit(do_not_specialize=["tokens", "length"])
def norm_rotate(
    Q, K, QWeight, KWeight, GradQ, GradK, OutQ, OutK, Parts, Cos, Sin, q_strides, k_strides, grad_q_strides,
    grad_k_strides, table_strides, tokens, length, eps,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Given the results' gradients, it writes those of Q and K, and perhaps parts of those of the weights."""
    if tl.program_id(1) == 0:
        _one_side(
            Q, QWeight, GradQ, OutQ, Parts, Cos, Sin, q_strides, grad_q_strides, table_strides, tokens, length, eps,
            Q_HEADS, HALF, BLOCK,
        )  # fmt: skip
    else:
        _one_side(
            K, KWeight, GradK, OutK, Parts, Cos, Sin, k_strides, grad_k_strides, table_strides, tokens, length, eps,
            K_HEADS, HALF, BLOCK,
        )  # fmt: skip
