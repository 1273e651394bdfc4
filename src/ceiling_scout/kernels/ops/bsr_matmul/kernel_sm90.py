"""`bsr_gemm` of `kernel.py` in Gluon: persistent, with the epilogue overlapped with the next mainloop.

A finished tile is held in 16 bits, and is written a half at a time while the next is being multiplied.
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
from ceiling_scout.kernels.common.gluon_sm90 import (
    alloc_mbarriers,
    alloc_stages,
    invalidate,
    mma_layout,
    round_now,
    wait_stage,
)
from ceiling_scout.kernels.common.tiles_kernel import halves

BLOCK_K = gl.constexpr(64)


@gluon.jit
def _schedule(grid, tile, BLOCK: gl.constexpr, BLOCK_M: gl.constexpr):
    """A tile's line of the table, its first token, its first output and its steps, of which there are two at least.

    A `group` of strips stays in L2 for every line. Groups go through the lines back and forth, and the last ends with
    the shortest, so that the programs finish together.
    """
    Table, lines, pairs, strips, group = grid
    tile = gl.minimum(tile, lines * strips - 1)
    turn = tile // (group * lines)
    width, within = gl.minimum(group, strips - turn * group), tile - turn * group * lines
    is_back = ((strips - 1) // group - turn) % 2 == 1
    line = Table + gl.where(is_back, lines - 1 - within // width, within // width) * pairs * 2
    steps = gl.maximum(gl.load(line + 1) * (BLOCK // BLOCK_K), 2)
    return line, (turn * group + within % width) * BLOCK_M, gl.load(line) * BLOCK, steps


@gluon.jit
def _issue_load(X, W, stages, grid, ahead, BLOCK: gl.constexpr, PACKED: gl.constexpr, TRANSPOSED: gl.constexpr):
    """`ahead` is the tile and the step to load, and the count of loads so far."""
    xs, ws, mbarriers = stages
    tile, step, loads = ahead
    line, token, own, steps = _schedule(grid, tile, BLOCK, X.block_shape[0])
    pair, part = line + 2 + step // (BLOCK // BLOCK_K) * 2, step % (BLOCK // BLOCK_K) * BLOCK_K
    k, packed = gl.load(pair) * BLOCK + part, gl.load(pair + 1) * BLOCK
    in_packed = [packed + part, 0] if TRANSPOSED else [packed, part]
    in_place = [k, own] if TRANSPOSED else [own, k]
    stage, pred = loads % mbarriers.shape[0], tile < grid[1] * grid[3]
    bar = mbarriers.index(stage)
    mbarrier.expect(bar, X.block_type.nbytes + W.block_type.nbytes, pred)
    tma_load(X, [token, k], bar, xs.index(stage), pred)
    tma_load(W, in_packed if PACKED else in_place, bar, ws.index(stage), pred)
    tile = gl.where(step + 1 == steps, tile + gl.num_programs(0), tile)
    return tile, gl.where(step + 1 == steps, 0, step + 1), loads + pred.to(gl.int32)


@gluon.jit
def _mma_step(
    X, W, stages, grid, ahead, step_id, acc, PACKED: gl.constexpr, TRANSPOSED: gl.constexpr, USE_ACC: gl.constexpr
):
    """Issue one step's wgmma, refill the stage of the step before, and wait for that of the next."""
    xs, ws, mbarriers = stages
    stage = step_id % mbarriers.shape[0]
    w = ws.index(stage).permute([1, 0]) if TRANSPOSED else ws.index(stage)
    acc = warpgroup_mma(w, xs.index(stage).permute([1, 0]), acc, use_acc=USE_ACC, is_async=True)
    acc = warpgroup_mma_wait(1, [acc])
    barrier()
    ahead = _issue_load(X, W, stages, grid, ahead, acc.shape[0], PACKED, TRANSPOSED)
    wait_stage(mbarriers, step_id + 1, step_id + 1 < ahead[2])
    return ahead, step_id + 1, acc


@gluon.jit
def _store(Y, buffer, half, token, own):
    tma.store_wait(0)
    barrier()
    buffer.permute([1, 0]).store(half)
    fence_async_shared()
    barrier()
    tma_store(Y, [token, own], buffer)


@gluon.jit(do_not_specialize=["lines", "pairs", "strips", "group"])
def bsr_gemm(
    X, W, Y, Bias, Table, lines, pairs, strips, group,
    BLOCK: gl.constexpr, BLOCK_M: gl.constexpr, STAGES: gl.constexpr, PACKED: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    """It takes no more programs than there are tiles."""
    LAYOUT: gl.constexpr = mma_layout(BLOCK_M, gl.num_warps())
    grid = (Table, lines, pairs, strips, group)
    stages, out_smem = (alloc_stages(X, STAGES), alloc_stages(W, STAGES), alloc_mbarriers(STAGES)), alloc_stages(Y, 1)
    fence_async_shared()
    zero = gl.to_tensor(0)
    ahead = (gl.program_id(0), zero, zero)
    for _ in gl.static_range(STAGES - 1):
        ahead = _issue_load(X, W, stages, grid, ahead, BLOCK, PACKED, TRANSPOSED)

    acc = gl.zeros([BLOCK, BLOCK_M], gl.float32, LAYOUT)
    wait_stage(stages[2], 0)
    ahead, step_id, acc = _mma_step(X, W, stages, grid, ahead, zero, acc, PACKED, TRANSPOSED, False)
    for _step in range(1, _schedule(grid, gl.program_id(0), BLOCK, BLOCK_M)[3]):
        ahead, step_id, acc = _mma_step(X, W, stages, grid, ahead, step_id, acc, PACKED, TRANSPOSED, True)
    for tile in range(gl.program_id(0), lines * strips, gl.num_programs(0)):
        _line, token, own, _steps = _schedule(grid, tile, BLOCK, BLOCK_M)
        following = tile + gl.num_programs(0)
        steps = gl.where(following < lines * strips, _schedule(grid, following, BLOCK, BLOCK_M)[3], 0)
        if Bias is not None:
            output = own + gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))
            bias = gl.load(Bias + output, output < Y.shape[1], 0.0).to(gl.float32)
        acc = warpgroup_mma_wait(0, [acc])
        if Bias is not None:
            acc += bias[:, None]
        held = halves(round_now(acc, Y.dtype))
        for part in gl.static_range(2):  # after the last tile, these steps multiply stale buffers for nothing
            ahead, step_id, acc = _mma_step(X, W, stages, grid, ahead, step_id, acc, PACKED, TRANSPOSED, part > 0)
            _store(Y, out_smem.index(0), held[part], token + part * (BLOCK_M // 2), own)
        for _step in range(2, steps):
            ahead, step_id, acc = _mma_step(X, W, stages, grid, ahead, step_id, acc, PACKED, TRANSPOSED, True)
    warpgroup_mma_wait(0, [acc])
    tma.store_wait(0)
    barrier()
    out_smem._keep_alive()
    invalidate(stages[2], STAGES)
