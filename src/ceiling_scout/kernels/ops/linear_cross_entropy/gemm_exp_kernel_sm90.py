"""`gemm_exp` of `gemm_exp_kernel.py` in Gluon, with the epilogue overlapped with the next mainloop.

A finished tile is held as 16-bit logits, and is exponentiated a quarter at a time while the next is being multiplied.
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
from ceiling_scout.kernels.common.gluon_sm90 import alloc_mbarriers, alloc_stages, invalidate, mma_layout, wait_stage
from ceiling_scout.kernels.common.tiles_kernel import halves
from ceiling_scout.kernels.ops.linear_cross_entropy.gemm_exp_kernel import report_excess


@gluon.jit
def _tile_of(step_id, STEPS: gl.constexpr):
    """Steps are numbered through all of this program's tiles."""
    return gl.program_id(0) + step_id // STEPS * gl.num_programs(0)


@gluon.jit
def _issue_load(X, Weight, stages, step_id, tiles_m, tiles, STEPS: gl.constexpr):
    xs, weights, mbarriers = stages
    tile, start = _tile_of(step_id, STEPS), step_id % STEPS * X.block_shape[1]
    stage, pred = step_id % mbarriers.shape[0], tile < tiles
    bar = mbarriers.index(stage)
    mbarrier.expect(bar, X.block_type.nbytes + Weight.block_type.nbytes, pred)
    tma_load(X, [tile % tiles_m * X.block_shape[0], start], bar, xs.index(stage), pred)
    tma_load(Weight, [tile // tiles_m * Weight.block_shape[0], start], bar, weights.index(stage), pred)


@gluon.jit
def _mma_step(X, Weight, stages, step_id, tiles_m, tiles, logits, STEPS: gl.constexpr, USE_ACC: gl.constexpr):
    """Issue one step's wgmma, refill the stage of the step before, and wait for that of the next.

    That wait is a branch, which keeps ptxas from putting the work that follows before the wgmma.
    """
    xs, weights, mbarriers = stages
    stage = step_id % mbarriers.shape[0]
    logits = warpgroup_mma(
        xs.index(stage), weights.index(stage).permute([1, 0]), logits, use_acc=USE_ACC, is_async=True
    )
    logits = warpgroup_mma_wait(1, [logits])
    barrier()
    _issue_load(X, Weight, stages, step_id + mbarriers.shape[0] - 1, tiles_m, tiles, STEPS)
    wait_stage(mbarriers, step_id + 1, _tile_of(step_id + 1, STEPS) < tiles)
    return logits


@gluon.jit
def _epilogue(quarter, shift, row_max, row_sum, Exps, buffer, top, left, classes):
    layout: gl.constexpr = row_max.type.layout.parent
    columns = gl.arange(0, quarter.shape[1], gl.SliceLayout(0, layout))[None, :]
    logits = gl.convert_layout(quarter, layout, assert_trivial=True).to(gl.float32)
    logits = gl.where(columns < classes - left, logits, -float("inf"))
    exps = gl.exp2(logits * LOG2_E - (shift * LOG2_E)[:, None])
    buffer.store(exps.to(Exps.dtype))
    fence_async_shared()
    tma.store_wait(0)  # for the other buffer, which is filled next
    barrier()
    tma_store(Exps, [top, left], buffer)
    return gl.maximum(row_max, gl.max(logits, 1)), row_sum + gl.sum(exps, 1)


@gluon.jit
def _quarters(tile):
    """As bfloat16. Left to itself, the compiler would sink the rounding to its use, and spill."""
    tile = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [tile], gl.bfloat16, False, 2)
    first, second = halves(tile)
    return halves(first) + halves(second)


@gluon.jit(do_not_specialize=["tokens", "classes", "again"])
def gemm_exp(
    X, Weight, Exps, Shifts, Excess, Sums, Count, tokens, classes, again,
    HIDDEN: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """For the first launch alone. It takes four steps of BLOCK_K or more."""
    STEPS: gl.constexpr = (HIDDEN + BLOCK_K - 1) // BLOCK_K
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(BLOCK_N // 4, gl.num_warps()))
    tiles_m = gl.cdiv(gl.load(Count), BLOCK_M)
    tiles = tiles_m * gl.cdiv(classes, BLOCK_N)
    if gl.program_id(0) >= tiles:
        return
    stages, out_smem = (
        (alloc_stages(X, STAGES), alloc_stages(Weight, STAGES), alloc_mbarriers(STAGES)),
        alloc_stages(Exps, 2),
    )
    fence_async_shared()
    for early in gl.static_range(STAGES - 1):
        _issue_load(X, Weight, stages, early, tiles_m, tiles, STEPS)

    logits = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, mma_layout(BLOCK_N, gl.num_warps()))
    wait_stage(stages[2], 0)
    logits = _mma_step(X, Weight, stages, 0, tiles_m, tiles, logits, STEPS, False)
    step_id = 1
    for _ in range(1, STEPS):
        logits = _mma_step(X, Weight, stages, step_id, tiles_m, tiles, logits, STEPS, True)
        step_id += 1
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        top, left, has_next = tile % tiles_m * BLOCK_M, tile // tiles_m * BLOCK_N, tile + gl.num_programs(0) < tiles
        token = top + gl.arange(0, BLOCK_M, BY_ROW)
        shift = gl.load(Shifts + token, token < tokens, 0.0)
        logits = warpgroup_mma_wait(0, [logits])
        held = _quarters(logits)
        row_max, row_sum = (
            gl.full([BLOCK_M], -float("inf"), gl.float32, BY_ROW),
            gl.zeros([BLOCK_M], gl.float32, BY_ROW),
        )
        for part in gl.static_range(4):  # after the last tile, these steps multiply stale buffers for nothing
            logits = _mma_step(X, Weight, stages, step_id + part, tiles_m, tiles, logits, STEPS, part > 0)
            start = left + part * (BLOCK_N // 4)
            row_max, row_sum = _epilogue(
                held[part], shift, row_max, row_sum, Exps, out_smem.index(part % 2), top, start, classes
            )
        gl.store(Sums + tile // tiles_m * tokens + token, row_sum, token < tokens)
        report_excess(Excess, token, tokens, row_max - shift)
        for step in range(4, gl.where(has_next, STEPS, 0)):
            logits = _mma_step(X, Weight, stages, step_id + step, tiles_m, tiles, logits, STEPS, True)
        step_id += STEPS
    warpgroup_mma_wait(0, [logits])
    tma.store_wait(0)
    barrier()
    out_smem._keep_alive()
    invalidate(stages[2], STAGES)
