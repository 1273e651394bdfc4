"""A softmax over the edges of each key, for each head."""

import triton
import triton.language as tl


@triton.jit
def _scores(Scores, Order, first, end, head, HEADS: tl.constexpr, BLOCK_E: tl.constexpr):
    """[edges, keys, heads], with where they lie and which exist."""
    edge = first + tl.arange(0, BLOCK_E)[:, None, None]
    place = tl.load(Order + edge, edge < end, 0).to(tl.int64) * HEADS + head
    mask = (edge < end) & (head < HEADS)
    return tl.load(Scores + place, mask, float("-inf")).to(tl.float32), place, mask


@triton.jit
def _softmax(Scores, Order, Result, start, end, head, HEADS: tl.constexpr, BLOCK_E: tl.constexpr):
    longest = tl.max(end - start)
    row_max = tl.full((1, start.shape[1], head.shape[2]), float("-inf"), tl.float32)
    row_sum = tl.zeros_like(row_max)
    for done in range(0, longest, BLOCK_E):
        scores, _, _ = _scores(Scores, Order, start + done, end, head, HEADS, BLOCK_E)
        row_max = tl.maximum(row_max, tl.max(scores, 0, keep_dims=True))
    for done in range(0, longest, BLOCK_E):
        scores, _, _ = _scores(Scores, Order, start + done, end, head, HEADS, BLOCK_E)
        row_sum += tl.sum(tl.exp(scores - row_max), 0, keep_dims=True)
    for done in range(0, longest, BLOCK_E):
        scores, place, mask = _scores(Scores, Order, start + done, end, head, HEADS, BLOCK_E)
        tl.store(Result + place, tl.exp(scores - row_max) / row_sum, mask)


@triton.jit(do_not_specialize=["rows"])
def edge_softmax(
    Scores, Order, Bounds, Result, rows,
    HEADS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    """Keys go side by side, BLOCK_E edges at a time. A hub would hold them up, so it gets the whole tile afterwards."""
    MAX_DEGREE: tl.constexpr = BLOCK_E * BLOCK_M
    first = tl.program_id(0).to(tl.int64) * BLOCK_M
    key = first + tl.arange(0, BLOCK_M)[None, :, None]
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[None, None, :]
    start, end = tl.load(Bounds + 2 * key, key < rows, 0), tl.load(Bounds + 2 * key + 1, key < rows, 0)
    _softmax(Scores, Order, Result, start, tl.where(end - start > MAX_DEGREE, start, end), head, HEADS, BLOCK_E)
    if tl.max(end - start) > MAX_DEGREE:
        for step in range(BLOCK_M):
            hub = first + step + tl.zeros((1, 1, 1), tl.int64)
            hub_start, hub_end = tl.load(Bounds + 2 * hub, hub < rows, 0), tl.load(Bounds + 2 * hub + 1, hub < rows, 0)
            if tl.max(hub_end - hub_start) > MAX_DEGREE:
                _softmax(Scores, Order, Result, hub_start, hub_end, head, HEADS, 4 * MAX_DEGREE)
