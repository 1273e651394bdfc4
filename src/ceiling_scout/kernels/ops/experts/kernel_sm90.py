"""The grouped GEMMs of `kernel.py` in Gluon: persistent, with each epilogue overlapped with the next mainloop.

A finished 128 x 256 tile is held in 16 bits, and is written a part at a time while the next is being multiplied.
KIND is "plain", "gate" or "gate_grad", as there, or "weight_grad", which sums over an expert's rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ceiling_scout.compat.triton import barrier, cp_async, tma_load, tma_store
from ceiling_scout.kernels.common.activations_kernel import activate
from ceiling_scout.kernels.common.gluon_sm90 import (
    alloc_mbarriers,
    alloc_smem,
    alloc_stages,
    invalidate,
    mma_layout,
    rematerialize,
    round_now,
    wait_stage,
)
from ceiling_scout.kernels.common.tiles_kernel import halves, swizzle_tile
from ceiling_scout.kernels.ops.experts.kernel import gate_gradients

BLOCK_M, BLOCK_N, BLOCK_K, STAGES = gl.constexpr(128), gl.constexpr(256), gl.constexpr(64), gl.constexpr(4)
GATHERED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))


@gluon.jit
def _locate(job, tile, SHAPE: gl.constexpr):
    """A tile's expert, its first row and column, the start and end of its K range, and its number of steps."""
    KIND: gl.constexpr = SHAPE[0]
    M: gl.constexpr = SHAPE[1]
    WIDTH: gl.constexpr = BLOCK_N // 2 if KIND == "gate" else BLOCK_N
    TILES_N: gl.constexpr = (SHAPE[2] + WIDTH - 1) // WIDTH
    Table, tiles = job[3], job[4]
    tile = gl.minimum(tile, tiles - 1)
    if KIND == "weight_grad":
        group = Table + tile // (M // BLOCK_M * TILES_N) * 3
        m, n = swizzle_tile(tile % (M // BLOCK_M * TILES_N), M // BLOCK_M, TILES_N)
        expert, start, count = gl.load(group), gl.load(group + 1), gl.load(group + 2)
        return expert, m * BLOCK_M, n * WIDTH, start, start + count, gl.maximum(gl.cdiv(count, BLOCK_K), 4)
    m, n = swizzle_tile(tile, tiles // TILES_N, TILES_N)
    return (
        gl.load(Table + m),
        m * BLOCK_M,
        n * WIDTH,
        gl.to_tensor(0),
        gl.to_tensor(0),
        gl.to_tensor(SHAPE[3] // BLOCK_K),
    )


@gluon.jit
def _start_loading(job, tile, SHAPE: gl.constexpr):
    expert, top, left, k, end, steps = _locate(job, tile, SHAPE)
    if SHAPE[5]:
        top = gl.load(job[2] + top + gl.arange(0, BLOCK_M, gl.SliceLayout(1, GATHERED)))
    return tile, expert, top, left, k, end, rematerialize(steps)  # Triton 3.6 crashes on a load in a dead branch


@gluon.jit
def _issue_load(job, stages, ahead, step_id, SHAPE: gl.constexpr):
    """`ahead` is the tile being loaded, with what is left of its K range."""
    KIND: gl.constexpr = SHAPE[0]
    A, B = job[0], job[1]
    tile, expert, top, left, k, end, steps = ahead
    stage, pred = step_id % STAGES, tile < job[4]
    a, b, bar = stages[0].index(stage), stages[1].index(stage), stages[2].index(stage)
    mbarrier.expect(bar, (BLOCK_N if SHAPE[5] else BLOCK_M + BLOCK_N) * BLOCK_K * 2, pred)
    if KIND == "weight_grad":
        row = gl.where(k < end, k, A.shape[0])  # out of bounds, TMA gives zeros
        tma_load(A, [row, top], bar, a, pred)
        tma_load(B, [row, left], bar, b, pred)
    else:
        if KIND == "gate":
            tma_load(B, [2 * expert * SHAPE[2] + left, k], bar, b.slice(0, BLOCK_N // 2), pred)
            tma_load(B, [(2 * expert + 1) * SHAPE[2] + left, k], bar, b.slice(BLOCK_N // 2, BLOCK_N // 2), pred)
        elif SHAPE[4]:
            tma_load(B, [expert * SHAPE[3] + k, left], bar, b, pred)
        else:
            tma_load(B, [expert * SHAPE[2] + left, k], bar, b, pred)
        if SHAPE[5]:
            columns = gl.arange(0, BLOCK_K, gl.SliceLayout(0, GATHERED))[None, :]
            token = rematerialize(top)[:, None]
            cp_async(a, A + k + token.to(gl.int64) * SHAPE[3] + columns, token >= 0, ".cg")
            async_copy.commit_group()
        else:
            tma_load(A, [top, k], bar, a, pred)
    k, steps = k + BLOCK_K, steps - 1
    if steps == 0:
        tile, expert, top, left, k, end, steps = _start_loading(job, tile + gl.num_programs(0), SHAPE)
    return tile, expert, top, left, k, end, steps


@gluon.jit
def _mma_step(job, stages, ahead, step_id, acc, has_next, SHAPE: gl.constexpr, USE_ACC: gl.constexpr):
    """Issue one step's wgmma, refill the stage of the step before, and wait for that of the next."""
    a, b = stages[0].index(step_id % STAGES), stages[1].index(step_id % STAGES)
    if SHAPE[0] == "weight_grad":
        acc = warpgroup_mma(a.permute([1, 0]), b, acc, use_acc=USE_ACC, is_async=True)
    else:
        acc = warpgroup_mma(a, b if SHAPE[4] else b.permute([1, 0]), acc, use_acc=USE_ACC, is_async=True)
    acc = warpgroup_mma_wait(1, [acc])
    if SHAPE[5]:
        async_copy.wait_group(STAGES - 3)
    barrier()
    ahead = _issue_load(job, stages, ahead, step_id + STAGES - 1, SHAPE)
    wait_stage(stages[2], step_id + 1, has_next)
    return ahead, step_id + 1, acc


@gluon.jit
def _store(Out, buffer, part, top, left):
    buffer.store(part)
    fence_async_shared()
    tma.store_wait(0)  # for the other buffer, which is filled next
    barrier()
    tma_store(Out, [top, left], buffer)


@gluon.jit
def _widened(part):
    return gl.convert_layout(part, mma_layout(part.shape[1], 8), assert_trivial=True).to(gl.float32)


@gluon.jit
def _load_preact(Gate, Up, buffers, arrived, top, left, PART: gl.constexpr):
    bar = arrived.index(PART % 2)
    mbarrier.expect(bar, 2 * Gate.block_type.nbytes)
    tma_load(Gate, [top, left + PART * 32], bar, buffers.index(PART % 2 * 2))
    tma_load(Up, [top, left + PART * 32], bar, buffers.index(PART % 2 * 2 + 1))


@gluon.jit(do_not_specialize=["rows"])
def grouped_gemm(
    A, B, Out, Out2, Gate, Up, Tokens, Scales, Dots, Table, Sizes, rows,
    KIND: gl.constexpr, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr, EXPERTS: gl.constexpr,
    B_IS_KN: gl.constexpr, ACTIVATION: gl.constexpr,
):  # fmt: skip
    """With `Tokens`, A is a pointer to rows that are gathered. K takes no fewer steps than the epilogue: DONE."""
    GATHERS: gl.constexpr = Tokens is not None
    SHAPE: gl.constexpr = (KIND, M, N, K, B_IS_KN, GATHERS)
    EACH: gl.constexpr = 1 if Gate is None else 3  # stores for 64 of the gate's columns
    DONE: gl.constexpr = 16 if KIND == "gate_grad" else 2 * EACH if KIND == "gate" else 4
    TILES_N: gl.constexpr = (N + 127) // 128 if KIND == "gate" else (N + BLOCK_N - 1) // BLOCK_N
    tiles = gl.to_tensor(EXPERTS * (M // BLOCK_M) * TILES_N) if KIND == "weight_grad" else gl.load(Sizes) * TILES_N
    if gl.program_id(0) >= tiles:
        return
    job = (A, B, Tokens if GATHERS else Table, Table, tiles)
    a_stages = alloc_smem(B.dtype, STAGES, BLOCK_M, BLOCK_K) if GATHERS else alloc_stages(A, STAGES)
    b_stages = alloc_smem(B.dtype, STAGES, BLOCK_N, BLOCK_K) if KIND == "gate" else alloc_stages(B, STAGES)
    stages = (a_stages, b_stages, alloc_mbarriers(STAGES))
    buffers, arrived = alloc_stages(Out, 4 if KIND == "gate_grad" else 2), alloc_mbarriers(2)
    fence_async_shared()
    ahead = _start_loading(job, gl.program_id(0), SHAPE)
    first_steps = ahead[6]
    for early in gl.static_range(STAGES - 1):
        ahead = _issue_load(job, stages, ahead, early, SHAPE)

    acc = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, mma_layout(BLOCK_N, 8))
    if GATHERS:
        async_copy.wait_group(STAGES - 2)
        barrier()
    wait_stage(stages[2], 0)
    ahead, step_id, acc = _mma_step(job, stages, ahead, gl.to_tensor(0), acc, True, SHAPE, False)
    for step in range(1, first_steps):
        has_next = (step + 1 < first_steps) | (gl.program_id(0) + gl.num_programs(0) < tiles)
        ahead, step_id, acc = _mma_step(job, stages, ahead, step_id, acc, has_next, SHAPE, True)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        expert, top, left, _start, _end, _steps = _locate(job, tile, SHAPE)
        following = tile + gl.num_programs(0)
        steps = gl.where(following < tiles, _locate(job, following, SHAPE)[5], 0)
        loaded = steps + (following + gl.num_programs(0) < tiles).to(gl.int32)  # the steps that will have operands
        if KIND == "gate" or KIND == "gate_grad":
            row = top + gl.arange(0, BLOCK_M, gl.SliceLayout(1, mma_layout(Out.block_shape[1], 8)))
            scale = gl.load(Scales + row)[:, None]
        if KIND == "gate_grad":
            tma.store_wait(0)
            barrier()
            _load_preact(Gate, Up, buffers, arrived, top, left, 0)
        acc = warpgroup_mma_wait(0, [acc])
        first, second = halves(round_now(acc, Out.dtype))
        held = halves(first) + halves(second)
        # After the last tile, the steps below multiply stale buffers for nothing.
        if KIND == "gate_grad":
            eighths = halves(held[0]) + halves(held[1]) + halves(held[2]) + halves(held[3])
            dots = gl.zeros([BLOCK_M], gl.float32, gl.SliceLayout(1, mma_layout(32, 8)))
            for part in gl.static_range(8):
                ahead, step_id, acc = _mma_step(
                    job, stages, ahead, step_id, acc, 2 * part + 1 < loaded, SHAPE, part > 0
                )
                tma.store_wait(0)
                ahead, step_id, acc = _mma_step(job, stages, ahead, step_id, acc, 2 * part + 2 < loaded, SHAPE, True)
                if part < 7:
                    _load_preact(Gate, Up, buffers, arrived, top, left, part + 1)
                mbarrier.wait(arrived.index(part % 2), part // 2 % 2)
                gates, ups = buffers.index(part % 2 * 2), buffers.index(part % 2 * 2 + 1)
                gate, up = gates.load(mma_layout(32, 8)).to(gl.float32), ups.load(mma_layout(32, 8)).to(gl.float32)
                grad_gate, grad_up, terms = gate_gradients(_widened(eighths[part]), gate, up, scale, ACTIVATION, False)
                dots += gl.sum(terms, 1)
                gates.store(grad_gate.to(Out.dtype))
                ups.store(grad_up.to(Out.dtype))
                fence_async_shared()
                barrier()
                tma_store(Out, [top, left + part * 32], gates)
                tma_store(Out2, [top, left + part * 32], ups)
            gl.store(Dots + (left // BLOCK_N).to(gl.int64) * rows + row, dots)
        elif KIND == "gate":
            for part in gl.static_range(DONE):
                ahead, step_id, acc = _mma_step(job, stages, ahead, step_id, acc, part + 1 < loaded, SHAPE, part > 0)
                gate, up, column = held[part // EACH], held[2 + part // EACH], left + part // EACH * 64
                if part % EACH == EACH - 1:
                    hidden = activate(_widened(gate), ACTIVATION, False) * _widened(up) * scale
                    _store(Out, buffers.index(part % 2), hidden.to(Out.dtype), top, column)
                elif part % EACH == 0:
                    _store(Gate, buffers.index(part % 2), gate, top, column)
                else:
                    _store(Up, buffers.index(part % 2), up, top, column)
        else:
            for part in gl.static_range(4):
                ahead, step_id, acc = _mma_step(job, stages, ahead, step_id, acc, part + 1 < loaded, SHAPE, part > 0)
                _store(Out, buffers.index(part % 2), held[part], expert * M + top, left + part * 64)
        for step in range(DONE, steps):
            ahead, step_id, acc = _mma_step(job, stages, ahead, step_id, acc, step + 1 < loaded, SHAPE, True)
    warpgroup_mma_wait(0, [acc])
    if GATHERS:
        async_copy.wait_group(0)
    tma.store_wait(0)
    barrier()
    buffers._keep_alive()
    invalidate(stages[2], STAGES)
    invalidate(arrived, 2)
