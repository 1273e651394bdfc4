"""FlashAttention with dropout. Scores are kept in base 2, and the dropout's scale is applied to the results alone.

A tensor [batch, heads, length, HEAD_DIM] comes as (pointer, batch stride, head stride, row stride) or a TMA descriptor.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.constants_kernel import LOG2_E
from ceiling_scout.kernels.ops.attention.dropout import drop, random_words, rng_stream

SIZES = ["heads", "group", "query_length", "key_length", "l2_heads", "threshold"]  # one build serves all values


@triton.jit
def schedule(tiles, l2_heads):
    """This program's head, over all batches, and its tile's rank in the head.

    As many heads as fit in L2 run together, their longest tiles first, so that the short ones fill the tail.
    """
    first = tl.program_id(0) // (l2_heads * tiles) * l2_heads
    width = tl.minimum(l2_heads, tl.num_programs(0) // tiles - first)
    index = tl.program_id(0) - first * tiles
    return first + index % width, index // width


@triton.jit
def _pointers(tensor, batch, head, first, rows, HEAD_DIM: tl.constexpr):
    start = tensor[0] + batch.to(tl.int64) * tensor[1] + head.to(tl.int64) * tensor[2] + first.to(tl.int64) * tensor[3]
    return start + (rows[:, None] * tensor[3] + tl.arange(0, HEAD_DIM)[None, :])


@triton.jit
def _load_rows(tensor, batch, head, first, rows, length, HEAD_DIM: tl.constexpr):
    return tl.load(_pointers(tensor, batch, head, first, rows, HEAD_DIM), (rows < length - first)[:, None], 0.0)


@triton.jit
def _store_rows(tensor, batch, head, first, rows, length, values):
    tl.store(_pointers(tensor, batch, head, first, rows, values.shape[1]), values, (rows < length - first)[:, None])


@triton.jit
def _load_tile(tensor, batch, head, first, length, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        tile = tensor.load([batch, head, first, 0]).reshape(ROWS, HEAD_DIM)
    else:
        tile = _load_rows(tensor, batch, head, first, tl.arange(0, ROWS), length, HEAD_DIM)
    return tile


@triton.jit
def mask_scores(scores, queries, first_key, keys, key_length, CAUSAL: tl.constexpr):
    last = tl.minimum(queries, key_length - 1) if CAUSAL else key_length - 1
    return tl.where(keys <= last - first_key, scores, -float("inf"))


@triton.jit(do_not_specialize=SIZES)
def attention_forward(
    Q, K, V, Out, lse, seed, heads, group, query_length, key_length, l2_heads, scale, dropout_scale, threshold,
    CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(query_length, BLOCK_M)
    batch_head, rank = schedule(tiles, l2_heads)
    batch, head, first_query = batch_head // heads, batch_head % heads, (tiles - 1 - rank) * BLOCK_M
    queries, keys = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    q = _load_tile(Q, batch, head, first_query, query_length, BLOCK_M, HEAD_DIM, TMA)
    stream = rng_stream(seed, batch_head)
    scale *= LOG2_E
    seen_by_all = tl.minimum(first_query + 1, key_length) if CAUSAL else key_length
    seen_by_any = tl.minimum(first_query + BLOCK_M, key_length) if CAUSAL else key_length

    row_max = tl.full([BLOCK_M], -float("inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for tile in tl.range(tl.cdiv(seen_by_any, BLOCK_N), disable_licm=True):
        first_key = tl.cast(tile * BLOCK_N, tl.int32)
        k = _load_tile(K, batch, head // group, first_key, key_length, BLOCK_N, HEAD_DIM, TMA)
        scores = tl.dot(q, k.T)
        if first_key + BLOCK_N > seen_by_all:
            scores = mask_scores(scores, first_query + queries[:, None], first_key, keys[None, :], key_length, CAUSAL)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        alpha, row_max = tl.exp2(row_max - new_max), new_max
        row_sum = row_sum * alpha + tl.sum(weights, 1)
        words = random_words(stream, first_query, first_key, queries[:, None], keys[None, :])
        kept = drop(weights.to(q.dtype), words, keys[None, :], threshold)
        v = _load_tile(V, batch, head // group, first_key, key_length, BLOCK_N, HEAD_DIM, TMA)
        acc = tl.dot(kept, v, acc * alpha[:, None])

    _store_rows(Out, batch, head, first_query, queries, query_length, acc * (dropout_scale / row_sum)[:, None])
    lse += batch_head.to(tl.int64) * query_length + first_query
    tl.store(lse + queries, row_max + tl.log2(row_sum), queries < query_length - first_query)


@triton.jit(do_not_specialize=["heads", "query_length"])
def attention_prepare(
    GradOut, Out, lse, stats, dq_acc, heads, query_length, dropout_scale, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr
):
    """For each tile of queries: its logsumexp, then delta = rowsum(out * grad_out), and a zeroed dQ accumulator."""
    tiles, tile = tl.cdiv(query_length, BLOCK_M), tl.program_id(0)
    batch_head, first = tile // tiles, tile % tiles * BLOCK_M
    batch, head, queries = batch_head // heads, batch_head % heads, tl.arange(0, BLOCK_M)
    grad_out = _load_rows(GradOut, batch, head, first, queries, query_length, HEAD_DIM).to(tl.float32)
    out = _load_rows(Out, batch, head, first, queries, query_length, HEAD_DIM).to(tl.float32)
    lse += batch_head.to(tl.int64) * query_length + first
    stats += tile.to(tl.int64) * 2 * BLOCK_M + queries
    tl.store(stats, tl.load(lse + queries, queries < query_length - first, 0.0))
    tl.store(stats + BLOCK_M, tl.sum(grad_out * out, 1) / dropout_scale)
    tl.store(dq_acc + tile.to(tl.int64) * BLOCK_M * HEAD_DIM + tl.arange(0, BLOCK_M * HEAD_DIM), 0.0)


@triton.jit(do_not_specialize=SIZES)
def attention_backward(
    Q, K, V, GradOut, GradK, GradV, stats, dq_acc, seed, heads, group, query_length, key_length, l2_heads, scale,
    dropout_scale, threshold, CAUSAL: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, TMA: tl.constexpr, TMA_REDUCE: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of keys, and adds its share of dQ to `dq_acc`. Scores are [key, query]."""
    batch_kv_head, rank = schedule(tl.cdiv(key_length, BLOCK_N), l2_heads)
    batch, kv_head, first_key = batch_kv_head // (heads // group), batch_kv_head % (heads // group), rank * BLOCK_N
    queries, rows = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    # A thread holds rows i and i + 8. In this order they are neighbouring keys, which share a random word.
    keys = (rows & ~15) | ((rows & 7) << 1) | ((rows >> 3) & 1)
    k = _load_rows(K, batch, kv_head, first_key, keys, key_length, HEAD_DIM)
    v = _load_rows(V, batch, kv_head, first_key, keys, key_length, HEAD_DIM)
    tiles = tl.cdiv(query_length, BLOCK_M)

    grad_k = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
    grad_v = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
    for member in range(group):
        head, batch_head = kv_head * group + member, batch_kv_head * group + member
        stream = rng_stream(seed, batch_head)
        for tile in tl.range(first_key // BLOCK_M if CAUSAL else 0, tiles, disable_licm=True):
            first_query, flat_tile = tl.cast(tile * BLOCK_M, tl.int32), batch_head * tiles + tile
            q = _load_tile(Q, batch, head, first_query, query_length, BLOCK_M, HEAD_DIM, TMA)
            grad_out = _load_tile(GradOut, batch, head, first_query, query_length, BLOCK_M, HEAD_DIM, TMA)
            grad_kept = tl.dot(v, grad_out.T)
            scores = tl.dot(k, q.T)
            if (first_key + BLOCK_N > key_length) | (CAUSAL and first_key + BLOCK_N > first_query):
                scores = mask_scores(
                    scores, first_query + queries[None, :], first_key, keys[:, None], key_length, CAUSAL
                )
            if TMA:
                row_lse = stats.load([2 * flat_tile, 0]).reshape(BLOCK_M)
                delta = stats.load([2 * flat_tile + 1, 0]).reshape(BLOCK_M)
            else:
                row_lse = tl.load(stats + flat_tile.to(tl.int64) * 2 * BLOCK_M + queries)
                delta = tl.load(stats + flat_tile.to(tl.int64) * 2 * BLOCK_M + BLOCK_M + queries)
            weights = tl.exp2(scores * (scale * LOG2_E) - row_lse[None, :])
            words = random_words(stream, first_query, first_key, queries[None, :], keys[:, None])
            kept = drop(weights, words, keys[:, None], threshold)
            grad_scores = (kept * grad_kept - weights * delta[None, :]).to(q.dtype)
            grad_v = tl.dot(kept.to(q.dtype), grad_out, grad_v)
            grad_k = tl.dot(grad_scores, q, grad_k)
            dq = tl.dot(k.T, grad_scores) if TRANSPOSED else tl.dot(grad_scores.T, k)
            if TMA_REDUCE:
                dq_acc.atomic_add([flat_tile * dq.shape[0], 0], dq)
            else:
                within = tl.arange(0, dq.shape[0])[:, None] * dq.shape[1] + tl.arange(0, dq.shape[1])[None, :]
                tl.atomic_add(dq_acc + flat_tile.to(tl.int64) * BLOCK_M * HEAD_DIM + within, dq, sem="relaxed")

    _store_rows(GradK, batch, kv_head, first_key, keys, key_length, grad_k * (scale * dropout_scale))
    _store_rows(GradV, batch, kv_head, first_key, keys, key_length, grad_v * dropout_scale)


@triton.jit(do_not_specialize=["heads", "query_length"])
def attention_finish(
    dq_acc, GradQ, heads, query_length, factor,
    HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, TRANSPOSED: tl.constexpr, BY_THREAD: tl.constexpr,
):  # fmt: skip
    """BY_THREAD says that each tile of the accumulator is in wgmma's register order."""
    LONG: tl.constexpr = HEAD_DIM if TRANSPOSED else BLOCK_M
    SHORT: tl.constexpr = BLOCK_M if TRANSPOSED else HEAD_DIM
    tiles, tile = tl.cdiv(query_length, BLOCK_M), tl.program_id(0)
    batch_head, queries = tile // tiles, tl.arange(0, BLOCK_M)
    grad_q = tl.load(dq_acc + tile.to(tl.int64) * BLOCK_M * HEAD_DIM + tl.arange(0, BLOCK_M * HEAD_DIM)) * factor
    if BY_THREAD:
        grad_q = grad_q.reshape(LONG // 16, SHORT // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
    grad_q = grad_q.reshape(LONG, SHORT)
    if TRANSPOSED:
        grad_q = grad_q.T
    _store_rows(GradQ, batch_head // heads, batch_head % heads, tile % tiles * BLOCK_M, queries, query_length, grad_q)
