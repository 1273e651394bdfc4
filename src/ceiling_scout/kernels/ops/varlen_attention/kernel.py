"""FlashAttention over sequences laid end to end. Scores are kept in base 2.

A tensor [tokens, heads, HEAD_DIM] is (pointer, token stride, head stride). Query i sees keys i - left to i + right.
dQ has a kernel of its own: on short sequences, computing the scores twice costs less than summing dQ by atomics.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.constants_kernel import LOG2_E
from ceiling_scout.kernels.ops.attention.dropout import drop, random_words, rng_stream

FANOUT = tl.constexpr(128)  # of the search for a tile's sequence
SIZES = ["sequences", "tokens", "heads", "group", "left", "right", "threshold"]  # one build serves all values


@triton.jit
def _own_tile(cu_seqlens, sequences, heads, BLOCK: tl.constexpr):
    """This program's head and sequence, that sequence's start and length, and the tile's rank in it.

    Sequence s has the slots from cu_seqlens[s] // BLOCK + s on, which leaves it at most one too many.
    """
    slot, low, span = tl.program_id(0) // heads, 0, sequences
    while span > 1:
        span = tl.cdiv(span, FANOUT)
        tried = tl.minimum(low + tl.arange(0, FANOUT) * span, sequences - 1)
        low = tl.max(tl.where(tl.load(cu_seqlens + tried) // BLOCK + tried <= slot, tried, 0))
    start = tl.load(cu_seqlens + low)
    return tl.program_id(0) % heads, low, start, tl.load(cu_seqlens + low + 1) - start, slot - start // BLOCK - low


@triton.jit
def _pointers(tensor, head, first, rows, HEAD_DIM: tl.constexpr):
    origin = tensor[0] + first.to(tl.int64) * tensor[1] + head.to(tl.int64) * tensor[2]
    return origin + (rows[:, None] * tensor[1] + tl.arange(0, HEAD_DIM)[None, :])


@triton.jit
def _load(tensor, head, start, length, first, rows, HEAD_DIM: tl.constexpr):
    return tl.load(_pointers(tensor, head, start + first, rows, HEAD_DIM), (rows < length - first)[:, None], 0.0)


@triton.jit
def _store(tensor, head, start, length, first, rows, values):
    tl.store(_pointers(tensor, head, start + first, rows, values.shape[1]), values, (rows < length - first)[:, None])


@triton.jit
def _tiles_in_reach(first, length, behind, ahead, OWN: tl.constexpr, OTHER: tl.constexpr):
    return tl.maximum(first - behind, 0) // OTHER, tl.cdiv(tl.minimum(first + OWN + ahead, length), OTHER)


@triton.jit
def _masked(
    scores, first_query, first_key, queries, keys, length, left, right,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BANDED: tl.constexpr,
):  # fmt: skip
    shift = first_key - first_query
    if BANDED:
        if (first_key + BLOCK_N > length) | (shift + BLOCK_N - 1 > right) | (BLOCK_M - 1 - shift > left):
            last = tl.minimum(queries + right - shift, length - 1 - first_key)
            scores = tl.where((keys >= queries - left - shift) & (keys <= last), scores, -float("inf"))
    elif first_key + BLOCK_N > length:
        scores = tl.where(keys < length - first_key, scores, -float("inf"))
    return scores


@triton.jit(do_not_specialize=SIZES)
def varlen_forward(
    Q, K, V, Out, lse, cu_seqlens, seed, sequences, tokens, heads, group, left, right, scale, dropout_scale, threshold,
    BANDED: tl.constexpr, DROPS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head, sequence, start, length, rank = _own_tile(cu_seqlens, sequences, heads, BLOCK_M)
    first_query = (tl.cdiv(length, BLOCK_M) - 1 - rank) * BLOCK_M  # under a causal mask, the longest first
    if first_query < 0:
        return
    queries, keys = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    q = _load(Q, head, start, length, first_query, queries, HEAD_DIM)
    if DROPS:
        stream = rng_stream(seed, sequence * heads + head)
    scale *= LOG2_E
    row_max = tl.full([BLOCK_M], -1e38, tl.float32)  # finite, as a window may hide a whole tile from a row
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    low, high = _tiles_in_reach(first_query, length, left, right, BLOCK_M, BLOCK_N)
    for tile in tl.range(low, high):
        first_key = tl.cast(tile * BLOCK_N, tl.int32)
        scores = tl.dot(q, _load(K, head // group, start, length, first_key, keys, HEAD_DIM).T)
        scores = _masked(
            scores, first_query, first_key, queries[:, None], keys[None, :], length, left, right, BLOCK_M, BLOCK_N,
            BANDED,
        )  # fmt: skip
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        alpha, row_max = tl.exp2(row_max - new_max), new_max
        row_sum = row_sum * alpha + tl.sum(weights, 1)
        kept = weights.to(q.dtype)
        if DROPS:
            words = random_words(stream, first_query, first_key, queries[:, None], keys[None, :])
            kept = drop(kept, words, keys[None, :], threshold)
        acc = tl.dot(kept, _load(V, head // group, start, length, first_key, keys, HEAD_DIM), acc * alpha[:, None])

    row_sum = tl.maximum(row_sum, 1e-30, tl.PropagateNan.ALL)  # rows past the end may have seen no key
    _store(Out, head, start, length, first_query, queries, acc * (dropout_scale / row_sum)[:, None])
    lse += head.to(tl.int64) * tokens + start + first_query
    tl.store(lse + queries, row_max + tl.log2(row_sum), queries < length - first_query)


@triton.jit(do_not_specialize=SIZES)
def varlen_backward_q(
    Q, K, V, GradOut, Out, GradQ, lse, deltas, cu_seqlens, seed, sequences, tokens, heads, group, left, right, scale,
    dropout_scale, threshold,
    BANDED: tl.constexpr, DROPS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Also leaves delta = rowsum(out * grad_out) for the next kernel."""
    head, sequence, start, length, rank = _own_tile(cu_seqlens, sequences, heads, BLOCK_M)
    first_query = (tl.cdiv(length, BLOCK_M) - 1 - rank) * BLOCK_M
    if first_query < 0:
        return
    queries, keys = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    q = _load(Q, head, start, length, first_query, queries, HEAD_DIM)
    grad_out = _load(GradOut, head, start, length, first_query, queries, HEAD_DIM)
    out = _load(Out, head, start, length, first_query, queries, HEAD_DIM)
    stats, is_real = head.to(tl.int64) * tokens + start + first_query + queries, queries < length - first_query
    row_lse = tl.load(lse + stats, is_real, 0.0)
    delta = tl.sum(grad_out.to(tl.float32) * out.to(tl.float32), 1) / dropout_scale
    tl.store(deltas + stats, delta, is_real)
    if DROPS:
        stream = rng_stream(seed, sequence * heads + head)
    grad_q = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    low, high = _tiles_in_reach(first_query, length, left, right, BLOCK_M, BLOCK_N)
    for tile in tl.range(low, high):
        first_key = tl.cast(tile * BLOCK_N, tl.int32)
        k = _load(K, head // group, start, length, first_key, keys, HEAD_DIM)
        v = _load(V, head // group, start, length, first_key, keys, HEAD_DIM)
        scores, grad_weights = tl.dot(q, k.T), tl.dot(grad_out, v.T)
        scores = _masked(
            scores, first_query, first_key, queries[:, None], keys[None, :], length, left, right, BLOCK_M, BLOCK_N,
            BANDED,
        )  # fmt: skip
        if DROPS:
            words = random_words(stream, first_query, first_key, queries[:, None], keys[None, :])
            grad_weights = drop(grad_weights, words, keys[None, :], threshold)
        grad_scores = tl.exp2(scores * (scale * LOG2_E) - row_lse[:, None]) * (grad_weights - delta[:, None])
        grad_q = tl.dot(grad_scores.to(q.dtype), k, grad_q)
    _store(GradQ, head, start, length, first_query, queries, grad_q * (scale * dropout_scale))


@triton.jit(do_not_specialize=SIZES)
def varlen_backward_kv(
    Q, K, V, GradOut, GradK, GradV, lse, deltas, cu_seqlens, seed, sequences, tokens, heads, group, left, right, scale,
    dropout_scale, threshold,
    BANDED: tl.constexpr, DROPS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Scores are [key, query]."""
    kv_head, sequence, start, length, rank = _own_tile(cu_seqlens, sequences, heads // group, BLOCK_N)
    first_key = rank * BLOCK_N
    if first_key >= length:
        return
    queries, keys = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    if DROPS:  # a thread holds rows i and i + 8. In this order they are neighbouring keys, which share a random word
        keys = (keys & ~15) | ((keys & 7) << 1) | ((keys >> 3) & 1)
    k = _load(K, kv_head, start, length, first_key, keys, HEAD_DIM)
    v = _load(V, kv_head, start, length, first_key, keys, HEAD_DIM)
    grad_k = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
    grad_v = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
    low, high = _tiles_in_reach(first_key, length, right, left, BLOCK_N, BLOCK_M)
    for member in range(group):
        head = kv_head * group + member
        if DROPS:
            stream = rng_stream(seed, sequence * heads + head)
        for tile in tl.range(low, high):
            first_query = tl.cast(tile * BLOCK_M, tl.int32)
            q = _load(Q, head, start, length, first_query, queries, HEAD_DIM)
            grad_out = _load(GradOut, head, start, length, first_query, queries, HEAD_DIM)
            stats, is_real = head.to(tl.int64) * tokens + start + first_query + queries, queries < length - first_query
            row_lse, delta = tl.load(lse + stats, is_real, 0.0), tl.load(deltas + stats, is_real, 0.0)
            scores, grad_kept = tl.dot(k, q.T), tl.dot(v, grad_out.T)
            scores = _masked(
                scores, first_query, first_key, queries[None, :], keys[:, None], length, left, right, BLOCK_M, BLOCK_N,
                BANDED,
            )  # fmt: skip
            weights = tl.exp2(scores * (scale * LOG2_E) - row_lse[None, :])
            kept = weights
            if DROPS:
                words = random_words(stream, first_query, first_key, queries[None, :], keys[:, None])
                kept = drop(weights, words, keys[:, None], threshold)
            grad_scores = kept * grad_kept - weights * delta[None, :]
            grad_v = tl.dot(kept.to(q.dtype), grad_out, grad_v)
            grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k)
    _store(GradK, kv_head, start, length, first_key, keys, grad_k * (scale * dropout_scale))
    _store(GradV, kv_head, start, length, first_key, keys, grad_v * dropout_scale)
