"""Attention with the online softmax, for the tiles in which `kernel_sm90.py` overflowed.

A tensor [batch, heads, length, HEAD_DIM] comes as (pointer, batch stride, head stride, row stride).
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.constants_kernel import LOG2_E

SIZES = ["tiles", "heads", "group", "query_length", "key_length"]  # one build serves all values


@triton.jit
def _tile(tensor, batch, head, first, length, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Its pointers and mask."""
    rows, columns = first + tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    start = tensor[0] + batch.to(tl.int64) * tensor[1] + head.to(tl.int64) * tensor[2]
    return start + rows.to(tl.int64) * tensor[3] + columns, (rows < length) & (columns < HEAD_DIM)


@triton.jit
def _any(Flags, first, length, BLOCK: tl.constexpr):
    rows = first + tl.arange(0, BLOCK)
    return tl.max(tl.load(Flags + rows, rows < length, 0).to(tl.int32)) != 0


@triton.jit
def _attend(
    Q, K, V, Out, batch, head, group, first_query, query_length, key_length, scale,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pointers, mask = _tile(Q, batch, head, first_query, query_length, HEAD_DIM, WIDTH, BLOCK)
    q = tl.load(pointers, mask, 0.0)
    row_max = tl.full([BLOCK], -1e38, tl.float32)  # finite, as all of a tile's scores may be -inf
    row_sum, acc = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    for first_key in range(0, key_length, BLOCK):
        keys, is_key = _tile(K, batch, head // group, first_key, key_length, HEAD_DIM, WIDTH, BLOCK)
        values, _ = _tile(V, batch, head // group, first_key, key_length, HEAD_DIM, WIDTH, BLOCK)
        scores = tl.dot(q, tl.load(keys, is_key, 0.0).T) * (scale * LOG2_E)
        scores = tl.where(tl.arange(0, BLOCK)[None, :] < key_length - first_key, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(weights, 1)
        acc = tl.dot(weights.to(q.dtype), tl.load(values, is_key, 0.0), acc * alpha[:, None])
    pointers, mask = _tile(Out, batch, head, first_query, query_length, HEAD_DIM, WIDTH, BLOCK)
    tl.store(pointers, acc / row_sum[:, None], mask)


@triton.jit(do_not_specialize=SIZES)
def redo_overflowed(
    Q, K, V, Out, Overflowed, tiles, heads, group, query_length, key_length, scale,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program looks at SPAN rows, since it will seldom find work."""
    batch_head, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * SPAN
    Overflowed += batch_head.to(tl.int64) * query_length
    if _any(Overflowed, first, query_length, SPAN):
        for first_query in range(first, first + SPAN, BLOCK):
            if _any(Overflowed, first_query, query_length, BLOCK):
                _attend(
                    Q, K, V, Out, batch_head // heads, batch_head % heads, group, first_query, query_length,
                    key_length, scale, HEAD_DIM, WIDTH, BLOCK,
                )  # fmt: skip
