"""Attention for inference, whose softmax is not online: each row is shifted by its maximum over the first tile of keys.

bfloat16 has float32's exponents, so any shift gives the same result until a sum overflows. That spares each step its
maximum and its rescaling. Rows that do overflow are flagged, for `kernel.py`.

Persistent and warp-specialized: one warp loads by TMA, which pads a head with zeros, and PARTS warpgroups take 64
queries each. A stage holds one step's keys and the values of the step before, whose P @ V overlaps the exponentials.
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

from ceiling_scout.compat.triton import barrier, tma_load, tma_store
from ceiling_scout.kernels.common.constants_kernel import LOG2_E
from ceiling_scout.kernels.common.gluon_sm90 import alloc_mbarriers, alloc_stages, mma_layout, wait_stage
from ceiling_scout.kernels.ops.unmasked_attention.kernel import SIZES

ROWS = gl.constexpr(64)
MAX_SUM = gl.constexpr(1e30)


@gluon.jit
def _matrix(smem, index):
    return smem.index(index).reshape([smem.shape[3], smem.shape[4]])


@gluon.jit
def _release(empty, step_id):
    barrier()  # one thread signals for all four warps
    mbarrier.arrive(empty.index(step_id % empty.shape[0]))


@gluon.jit
def _producer(Q, K, V, buffers, sizes, PARTS: gl.constexpr):
    qs, ks, vs, q_full, q_empty, full, empty = buffers
    works, tiles, heads, group, _, key_length = sizes
    STAGES: gl.constexpr = ks.shape[0]
    BLOCK_N: gl.constexpr = ks.shape[3]
    steps = gl.cdiv(key_length, BLOCK_N)
    step_id = 0
    for work in range(gl.program_id(0), works, gl.num_programs(0)):
        work_id = work // gl.num_programs(0)
        batch, head, q_stage = work // tiles // heads, work // tiles % heads, work_id % q_full.shape[0]
        wait_stage(q_empty, work_id + q_full.shape[0])  # the round before, by parity: the first passes at once
        mbarrier.expect(q_full.index(q_stage), PARTS * Q.block_type.nbytes)
        for part in gl.static_range(PARTS):
            first = (work % tiles * PARTS + part) * ROWS
            tma_load(Q, [batch, head, first, 0], q_full.index(q_stage), qs.index(q_stage * PARTS + part))
        head = head // group
        for step in range(steps + 1):
            stage = step_id % STAGES
            bar = full.index(stage)
            wait_stage(empty, step_id + STAGES)
            if (step > 0) & (step < steps):
                mbarrier.expect(bar, 2 * K.block_type.nbytes)
            else:
                mbarrier.expect(bar, K.block_type.nbytes)
            tma_load(K, [batch, head, step * BLOCK_N, 0], bar, ks.index(stage), step < steps)
            tma_load(V, [batch, head, (step - 1) * BLOCK_N, 0], bar, vs.index(stage), step > 0)
            step_id += 1


@gluon.constexpr_function
def _barrier_code(action, part):
    return f"bar.{action} {8 + part}, 256; mov.b32 $0, 0;"


@gluon.jit
def _turn(ACTION: gl.constexpr, PART: gl.constexpr, PINGPONG: gl.constexpr):
    """Named barriers hand the tensor cores from one warpgroup to the next."""
    if PINGPONG:
        gl.inline_asm_elementwise(_barrier_code(ACTION, PART), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _issue_scores(q, k, no_acc, TAIL: gl.constexpr):
    """With a TAIL, all but that many columns of a head's second half are padding."""
    if TAIL:
        HALF: gl.constexpr = k.shape[1] // 2
        front = warpgroup_mma(
            q.slice(0, HALF, 1), k.slice(0, HALF, 1).permute([1, 0]), no_acc, use_acc=False, is_async=True
        )
        scores = warpgroup_mma(q.slice(HALF, TAIL, 1), k.slice(HALF, TAIL, 1).permute([1, 0]), front, is_async=True)
    else:
        scores = warpgroup_mma(q, k.permute([1, 0]), no_acc, use_acc=False, is_async=True)
    return scores


@gluon.jit
def _masked(scores, keys_left):
    if keys_left < scores.shape[1]:
        keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        scores = gl.where(keys < keys_left, scores, -float("inf"))
    return scores


@gluon.jit
def _consumer(shared, PART: gl.constexpr, PARTS: gl.constexpr, TAIL: gl.constexpr, PINGPONG: gl.constexpr):
    Out, Overflowed, buffers, sizes, scale = shared
    qs, ks, vs, q_full, q_empty, full, empty = buffers
    works, tiles, heads, _, query_length, key_length = sizes
    STAGES: gl.constexpr = ks.shape[0]
    BLOCK_N: gl.constexpr = ks.shape[3]
    WIDTH: gl.constexpr = ks.shape[4]
    S_LAYOUT: gl.constexpr = mma_layout(BLOCK_N, 4)
    O_LAYOUT: gl.constexpr = mma_layout(WIDTH, 4)
    P_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, O_LAYOUT, 2)
    NEXT: gl.constexpr = (PART + 1) % PARTS
    no_acc = gl.zeros([ROWS, BLOCK_N], gl.float32, S_LAYOUT)
    step_id = 0
    if NEXT == 0:
        _turn("arrive", 0, PINGPONG)
    for work in range(gl.program_id(0), works, gl.num_programs(0)):
        work_id = work // gl.num_programs(0)
        slot = work_id % q_full.shape[0] * PARTS + PART
        wait_stage(q_full, work_id)
        if PARTS == 2 and not TAIL:  # there are registers to spare
            q = _matrix(qs, slot).load(gl.DotOperandLayout(0, S_LAYOUT, 2))
        else:
            q = _matrix(qs, slot)
        wait_stage(full, step_id)
        first_scores = warpgroup_mma_wait(0, [_issue_scores(q, _matrix(ks, step_id % STAGES), no_acc, TAIL)])
        _release(empty, step_id)
        first_scores = _masked(first_scores, key_length)
        shift = (gl.max(first_scores, 1) * scale)[:, None]
        first_weights = gl.exp2(first_scores * scale - shift)
        row_sum = gl.sum(first_weights, 1)
        narrow = gl.convert_layout(first_weights.to(Out.dtype), P_LAYOUT, assert_trivial=True)
        acc = gl.zeros([ROWS, WIDTH], gl.float32, O_LAYOUT)
        step_id += 1
        wait_stage(full, step_id)
        for first_key in range(BLOCK_N, key_length, BLOCK_N):
            _turn("sync", PART, PINGPONG)
            scores = _issue_scores(q, _matrix(ks, step_id % STAGES), no_acc, TAIL)
            pending = warpgroup_mma(narrow, _matrix(vs, step_id % STAGES), acc, is_async=True)
            _turn("arrive", NEXT, PINGPONG)
            scores = _masked(warpgroup_mma_wait(1, [scores]), key_length - first_key)
            weights = gl.exp2(scores * scale - shift)
            # The wait for a stage is a branch, which keeps ptxas from moving the last wait before the exponentials.
            weights, row_sum = warpgroup_mma_wait(1, [weights, row_sum + gl.sum(weights, 1)])
            wait_stage(full, step_id + 1)
            acc, narrow, weights = warpgroup_mma_wait(0, [pending, narrow, weights])
            _release(empty, step_id)
            narrow = gl.convert_layout(weights.to(Out.dtype), P_LAYOUT, assert_trivial=True)
            step_id += 1
        acc = warpgroup_mma(narrow, _matrix(vs, step_id % STAGES), acc)
        _release(empty, step_id)
        step_id += 1

        total, first = gl.convert_layout(row_sum, gl.SliceLayout(1, O_LAYOUT)), (work % tiles * PARTS + PART) * ROWS
        rows = first + gl.arange(0, ROWS, gl.SliceLayout(1, O_LAYOUT))
        fits = total + gl.sum(gl.abs(acc), 1) < MAX_SUM
        gl.store(Overflowed + (work // tiles).to(gl.int64) * query_length + rows, ~fits, rows < query_length)
        _matrix(qs, slot).store((acc * (1 / total)[:, None]).to(Out.dtype))
        fence_async_shared()
        barrier()
        tma_store(Out, [work // tiles // heads, work // tiles % heads, first, 0], qs.index(slot))
        tma.store_wait(0)
        _release(q_empty, work_id)
    if PART == 0:
        _turn("sync", 0, PINGPONG)  # the last arrival


@gluon.jit(do_not_specialize=["works", *SIZES])
def unmasked_attention(
    Q, K, V, Out, Overflowed, works, tiles, heads, group, query_length, key_length, scale,
    PARTS: gl.constexpr, STAGES: gl.constexpr, Q_STAGES: gl.constexpr, TAIL: gl.constexpr, PINGPONG: gl.constexpr,
):  # fmt: skip
    buffers = (
        alloc_stages(Q, Q_STAGES * PARTS), alloc_stages(K, STAGES), alloc_stages(V, STAGES),
        alloc_mbarriers(Q_STAGES), alloc_mbarriers(Q_STAGES, PARTS),
        alloc_mbarriers(STAGES), alloc_mbarriers(STAGES, PARTS),
    )  # fmt: skip
    fence_async_shared()
    sizes = (works, tiles, heads, group, query_length, key_length)
    shared = (Out, Overflowed, buffers, sizes, scale * LOG2_E)
    if PARTS == 2:
        gl.warp_specialize(
            [
                (_consumer, (shared, 0, PARTS, TAIL, PINGPONG)),
                (_consumer, (shared, 1, PARTS, TAIL, PINGPONG)),
                (_producer, (Q, K, V, buffers, sizes, PARTS)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.static_assert(PARTS == 4)
        gl.warp_specialize(
            [
                (_consumer, (shared, 0, PARTS, TAIL, PINGPONG)),
                (_consumer, (shared, 1, PARTS, TAIL, PINGPONG)),
                (_consumer, (shared, 2, PARTS, TAIL, PINGPONG)),
                (_consumer, (shared, 3, PARTS, TAIL, PINGPONG)),
                (_producer, (Q, K, V, buffers, sizes, PARTS)),
            ],
            [4, 4, 4, 1],
            [112, 112, 112, 32],
        )
