"""`kernel.py` in Gluon, with the softmax overlapped with the GEMMs.

Triton waits for each wgmma whose result is read. Here they are asynchronous, and waited for one at a time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ceiling_scout.compat.triton import barrier, tma_load, tma_reduce_add
from ceiling_scout.kernels.common.constants_kernel import LOG2_E
from ceiling_scout.kernels.common.gluon_sm90 import (
    alloc_mbarriers,
    alloc_smem,
    alloc_stages,
    invalidate,
    mma_layout,
    rematerialize,
    wait_stage,
)
from ceiling_scout.kernels.ops.attention.dropout import drop, negate_dropped, random_words, rng_stream
from ceiling_scout.kernels.ops.attention.kernel import SIZES, mask_scores, schedule


@gluon.jit
def _as_operand_a(tile, result):
    return gl.convert_layout(tile, gl.DotOperandLayout(0, result.type.layout, 2), assert_trivial=True)


@gluon.jit
def _issue_load(descriptor, smem, mbarriers, step_id, batch, head, first, pred):
    stage = step_id % smem.shape[0]
    mbarrier.expect(mbarriers.index(stage), descriptor.block_type.nbytes, pred)
    tma_load(descriptor, [batch, head, first, 0], mbarriers.index(stage), smem.index(stage), pred)


@gluon.jit
def _matrix(smem, step_id):
    return smem.index(step_id % smem.shape[0]).reshape([smem.shape[3], smem.shape[4]])


@gluon.jit
def _paired(rows):
    """A thread holds rows i and i + 8. In this order they are neighbouring keys, which share a random word."""
    return (rows & ~15) | ((rows & 7) << 1) | ((rows >> 3) & 1)


@gluon.jit
def _rows(tensor, batch, head, first, length, ROWS: gl.constexpr, HEAD_DIM: gl.constexpr, PAIRED: gl.constexpr):
    """Pointers to a tile, 16 bytes to a thread, and their mask."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // HEAD_DIM, HEAD_DIM // 8], [gl.num_warps(), 1], [1, 0])
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    if PAIRED:
        rows = _paired(rows)
    start = tensor[0] + batch.to(gl.int64) * tensor[1] + head.to(gl.int64) * tensor[2] + first.to(gl.int64) * tensor[3]
    return start + (
        rows * tensor[3] + gl.arange(0, HEAD_DIM, gl.SliceLayout(0, layout))[None, :]
    ), rows < length - first


@gluon.jit
def _store_rows(tensor, batch, head, first, length, values, PAIRED: gl.constexpr):
    pointers, mask = _rows(tensor, batch, head, first, length, values.shape[0], values.shape[1], PAIRED)
    gl.store(pointers, gl.convert_layout(values.to(tensor[0].dtype.element_ty), pointers.type.layout), mask)


@gluon.jit
def _online_softmax(scores, row_max, row_sum, first_key, tile, dtype: gl.constexpr, CAUSAL: gl.constexpr):
    """One step of the online softmax: the kept weights, the rescale factor, and the new row max and row sum."""
    first_query, seen_by_all, key_length, scale, stream, threshold = tile
    queries = gl.arange(0, scores.shape[0], gl.SliceLayout(1, scores.type.layout))[:, None]
    keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    if first_key + scores.shape[1] > seen_by_all:
        scores = mask_scores(scores, first_query + queries, first_key, keys, key_length, CAUSAL)
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    weights = gl.exp2(scores * scale - new_max[:, None])
    alpha = gl.exp2(row_max - new_max)
    kept = drop(weights.to(dtype), random_words(stream, first_query, first_key, queries, keys), keys, threshold)
    return kept, alpha, new_max, row_sum * alpha + gl.sum(weights, 1)


@gluon.jit(do_not_specialize=SIZES)
def attention_forward(
    Q, K, V, Out, lse, seed, heads, group, query_length, key_length, l2_heads, scale, dropout_scale, threshold,
    CAUSAL: gl.constexpr, HEAD_DIM: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """Each tile's softmax overlaps the P @ V of the tile before."""
    S_LAYOUT: gl.constexpr = mma_layout(BLOCK_N, gl.num_warps())
    O_LAYOUT: gl.constexpr = mma_layout(HEAD_DIM, gl.num_warps())
    BY_ROW: gl.constexpr = gl.SliceLayout(1, O_LAYOUT)
    tiles = gl.cdiv(query_length, BLOCK_M)
    batch_head, rank = schedule(tiles, l2_heads)
    batch, head, first_query = batch_head // heads, batch_head % heads, (tiles - 1 - rank) * BLOCK_M
    seen_by_all = gl.minimum(first_query + 1, key_length) if CAUSAL else key_length
    steps = gl.cdiv(gl.minimum(first_query + BLOCK_M, key_length) if CAUSAL else key_length, BLOCK_N)

    qs, ks, vs = alloc_stages(Q, 1), alloc_stages(K, STAGES), alloc_stages(V, STAGES)
    q_bars, k_bars, v_bars = alloc_mbarriers(1), alloc_mbarriers(STAGES), alloc_mbarriers(STAGES)
    fence_async_shared()
    _issue_load(Q, qs, q_bars, 0, batch, head, first_query, True)
    kv_head = head // group
    for early in gl.static_range(STAGES):
        _issue_load(K, ks, k_bars, early, batch, kv_head, early * BLOCK_N, early < steps)
        if early < STAGES - 1:
            _issue_load(V, vs, v_bars, early, batch, kv_head, early * BLOCK_N, early < steps)
    tile = (first_query, seen_by_all, key_length, scale * LOG2_E, rng_stream(seed, batch_head), threshold)

    q, no_acc = _matrix(qs, 0), gl.zeros([BLOCK_M, BLOCK_N], gl.float32, S_LAYOUT)
    row_max = gl.full([BLOCK_M], -float("inf"), gl.float32, gl.SliceLayout(1, S_LAYOUT))
    wait_stage(q_bars, 0)
    wait_stage(k_bars, 0)
    first_scores = warpgroup_mma(q, _matrix(ks, 0).permute([1, 0]), no_acc, use_acc=False)
    kept, alpha, row_max, row_sum = _online_softmax(
        first_scores, row_max, gl.zeros_like(row_max), gl.to_tensor(0), tile, Q.dtype, CAUSAL
    )
    acc = gl.zeros([BLOCK_M, HEAD_DIM], gl.float32, O_LAYOUT)
    kept = _as_operand_a(kept, acc)
    wait_stage(k_bars, 1, steps > 1)
    for step in range(1, steps):
        scores = warpgroup_mma(q, _matrix(ks, step).permute([1, 0]), no_acc, use_acc=False, is_async=True)
        acc *= gl.convert_layout(alpha, BY_ROW)[:, None]
        wait_stage(v_bars, step - 1)
        pending = warpgroup_mma(kept, _matrix(vs, step - 1), acc, is_async=True)
        barrier()  # every warp is done with the step before, so its buffers are free
        ahead = step + STAGES - 1
        _issue_load(K, ks, k_bars, ahead, batch, kv_head, ahead * BLOCK_N, ahead < steps)
        _issue_load(V, vs, v_bars, ahead - 1, batch, kv_head, (ahead - 1) * BLOCK_N, ahead <= steps)
        scores = warpgroup_mma_wait(1, [scores])
        newer, alpha, row_max, row_sum = _online_softmax(
            scores, row_max, row_sum, step * BLOCK_N, tile, Q.dtype, CAUSAL
        )
        # This wait is a branch, and only a branch keeps ptxas from moving the next one before the softmax.
        newer, row_sum = warpgroup_mma_wait(1, [_as_operand_a(newer, acc), row_sum])
        wait_stage(k_bars, step + 1, step + 1 < steps)
        acc, kept = warpgroup_mma_wait(0, [pending, kept])[0], newer
    wait_stage(v_bars, steps - 1)
    acc *= gl.convert_layout(alpha, BY_ROW)[:, None]
    acc = warpgroup_mma(kept, _matrix(vs, steps - 1), acc)
    barrier()
    invalidate(q_bars, 1)
    invalidate(k_bars, STAGES)
    invalidate(v_bars, STAGES)

    _store_rows(
        Out,
        batch,
        head,
        first_query,
        query_length,
        acc * gl.convert_layout(dropout_scale / row_sum, BY_ROW)[:, None],
        False,
    )
    queries = gl.arange(0, BLOCK_M, gl.SliceLayout(1, S_LAYOUT))
    lse += batch_head.to(gl.int64) * query_length + first_query
    gl.store(lse + queries, row_max + gl.log2(row_sum), queries < query_length - first_query)


@gluon.jit
def _issue_query_loads(Q, GradOut, Stats, stages, mbarriers, step_id, batch, head, tile, flat_tile, pred):
    BLOCK_M: gl.constexpr = Stats.block_shape[0]
    stage = step_id % mbarriers.shape[0]
    bar, coord = mbarriers.index(stage), [batch, head, tile * BLOCK_M, 0]
    mbarrier.expect(bar, 2 * (Q.block_type.nbytes + Stats.block_type.nbytes), pred)
    tma_load(Q, coord, bar, stages[0].index(stage), pred)
    tma_load(GradOut, coord, bar, stages[1].index(stage), pred)
    tma_load(Stats, [2 * flat_tile * BLOCK_M], bar, stages[2].index(stage), pred)
    tma_load(Stats, [(2 * flat_tile + 1) * BLOCK_M], bar, stages[3].index(stage), pred)


@gluon.jit
def _positive_part(signed, dtype: gl.constexpr):
    CODE: gl.constexpr = "cvt.rn.relu.bf16x2.f32" if dtype == gl.bfloat16 else "cvt.rn.relu.f16x2.f32"
    return gl.inline_asm_elementwise(CODE + " $0, $2, $1;", "=r,r,r", [signed], dtype.value, is_pure=True, pack=2)


@gluon.jit(do_not_specialize=SIZES)
def attention_backward(
    Q, K, V, GradOut, GradK, GradV, Stats, DqAcc, seed, heads, group, query_length, key_length, l2_heads, scale,
    dropout_scale, threshold, CAUSAL: gl.constexpr, HEAD_DIM: gl.constexpr, BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr, STAGES: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    """Five GEMMs a step. The exponentials overlap the second, dS the third, and dQ's TMA reduce-add the fifth."""
    S_LAYOUT: gl.constexpr = mma_layout(BLOCK_M, gl.num_warps())
    GRAD_LAYOUT: gl.constexpr = mma_layout(HEAD_DIM, gl.num_warps())
    LONG: gl.constexpr = HEAD_DIM if TRANSPOSED else BLOCK_M
    SHORT: gl.constexpr = BLOCK_M if TRANSPOSED else HEAD_DIM
    dtype: gl.constexpr = Q.dtype
    batch_kv_head, rank = schedule(gl.cdiv(key_length, BLOCK_N), l2_heads)
    batch, kv_head, first_key = batch_kv_head // (heads // group), batch_kv_head % (heads // group), rank * BLOCK_N
    tiles = gl.cdiv(query_length, BLOCK_M)
    first_tile = first_key // BLOCK_M if CAUSAL else 0

    stages = (
        alloc_stages(Q, STAGES),
        alloc_stages(GradOut, STAGES),
        alloc_stages(Stats, STAGES),
        alloc_stages(Stats, STAGES),
    )
    mbarriers = alloc_mbarriers(STAGES)
    kv_smem, ds_smem = alloc_smem(dtype, 2, BLOCK_N, HEAD_DIM), alloc_smem(dtype, 1, BLOCK_N, BLOCK_M)
    out_smem = alloc_smem(gl.float32, 1, HEAD_DIM * BLOCK_M // 32, 32).index(0)
    k_pointers, mask = _rows(K, batch, kv_head, first_key, key_length, BLOCK_N, HEAD_DIM, True)
    v_pointers = _rows(V, batch, kv_head, first_key, key_length, BLOCK_N, HEAD_DIM, True)[0]
    k_values, v_values = gl.load(k_pointers, mask, 0.0), gl.load(v_pointers, mask, 0.0)
    kv_smem.index(0).store(k_values)
    kv_smem.index(1).store(v_values)
    fence_async_shared()
    barrier()

    keys = _paired(gl.arange(0, BLOCK_N, gl.SliceLayout(1, S_LAYOUT)))[:, None]
    queries = gl.arange(0, BLOCK_M, gl.SliceLayout(0, S_LAYOUT))[None, :]
    no_acc = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, S_LAYOUT)
    no_dq = gl.zeros([LONG, SHORT], gl.float32, mma_layout(SHORT, gl.num_warps()))
    grad_k = gl.zeros([BLOCK_N, HEAD_DIM], gl.float32, GRAD_LAYOUT)
    grad_v = gl.zeros([BLOCK_N, HEAD_DIM], gl.float32, GRAD_LAYOUT)
    step = 0
    for member in range(group):
        head, batch_head = kv_head * group + member, batch_kv_head * group + member
        for early in gl.static_range(STAGES - 1):
            soon = first_tile + early
            _issue_query_loads(
                Q, GradOut, Stats, stages, mbarriers, step + early, batch, head, soon, batch_head * tiles + soon,
                soon < tiles,
            )  # fmt: skip
        stream = rng_stream(seed, batch_head)
        wait_stage(mbarriers, step, first_tile < tiles)
        for tile in range(first_tile, tiles):
            first_query, flat_tile, zero = (
                rematerialize(tile) * BLOCK_M,
                batch_head * tiles + tile,
                rematerialize(step) >> 31,
            )
            k, v, all_grad_scores = kv_smem.index(zero), kv_smem.index(zero + 1), ds_smem.index(zero)
            q, grad_out = _matrix(stages[0], step), _matrix(stages[1], step)
            scores = warpgroup_mma(k, q.permute([1, 0]), no_acc, use_acc=False, is_async=True)
            grad_kept = warpgroup_mma(v, grad_out.permute([1, 0]), no_acc, use_acc=False, is_async=True)
            barrier()  # every warp is done with the step before, so its buffers are free
            _issue_query_loads(
                Q, GradOut, Stats, stages, mbarriers, step + STAGES - 1, batch, head, tile + STAGES - 1,
                flat_tile + STAGES - 1, tile + STAGES - 1 < tiles,
            )  # fmt: skip
            row_lse = stages[2].index(step % STAGES).load(gl.SliceLayout(0, S_LAYOUT))
            scores = warpgroup_mma_wait(1, [scores])
            if (first_key + BLOCK_N > key_length) | (CAUSAL and first_key + BLOCK_N > first_query):
                scores = mask_scores(scores, first_query + queries, first_key, keys, key_length, CAUSAL)
            weights = gl.exp2(scores * (scale * LOG2_E) - row_lse[None, :])
            words = random_words(stream, first_query, first_key, queries, keys)
            signed = negate_dropped(weights, words, keys, threshold)
            kept = _as_operand_a(_positive_part(signed, dtype), grad_v)
            pending_v = warpgroup_mma(kept, grad_out, grad_v, is_async=True)

            delta = stages[3].index(step % STAGES).load(gl.SliceLayout(0, S_LAYOUT))
            grad_kept = warpgroup_mma_wait(1, [grad_kept])
            grad_scores = (gl.maximum(signed, 0.0) * grad_kept - gl.abs(signed) * delta[None, :]).to(dtype)
            all_grad_scores.store(grad_scores)
            tma.store_wait(0)
            fence_async_shared()
            barrier()
            if TRANSPOSED:
                dq = warpgroup_mma(k.permute([1, 0]), all_grad_scores, no_dq, use_acc=False, is_async=True)
            else:
                dq = warpgroup_mma(all_grad_scores.permute([1, 0]), k, no_dq, use_acc=False, is_async=True)
            grad_scores = _as_operand_a(grad_scores, grad_k)
            pending_k = warpgroup_mma(grad_scores, q, grad_k, is_async=True)

            dq, grad_v, kept = warpgroup_mma_wait(1, [dq, pending_v, kept])
            # In the order of the registers, 16 bytes to a thread, so that there is no bank conflict.
            dq = (
                dq.reshape(LONG // 16, 2, 8, SHORT // 8, 4, 2)
                .permute(0, 3, 2, 4, 1, 5)
                .reshape(HEAD_DIM * BLOCK_M // 32, 32)
            )
            out_smem.store(dq)
            fence_async_shared()
            barrier()
            tma_reduce_add(DqAcc, [flat_tile * dq.shape[0], 0], out_smem)
            wait_stage(mbarriers, step + 1, tile + 1 < tiles)
            grad_k, grad_scores = warpgroup_mma_wait(0, [pending_k, grad_scores])
            step += 1
    tma.store_wait(0)
    barrier()
    out_smem._keep_alive()
    invalidate(mbarriers, STAGES)

    _store_rows(GradK, batch, kv_head, first_key, key_length, grad_k * (scale * dropout_scale), True)
    _store_rows(GradV, batch, kv_head, first_key, key_length, grad_v * dropout_scale, True)
