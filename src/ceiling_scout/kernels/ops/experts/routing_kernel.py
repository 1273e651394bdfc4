"""A stable counting sort of (token, choice) pairs by expert. Each program takes one chunk of `chunk` pairs."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait


@triton.jit
def _experts_of(Choices, pair, pairs, EXPERTS: tl.constexpr):
    """And whether each choice names one: under expert parallelism, some do not."""
    expert = tl.load(Choices + pair, pair < pairs, -1)
    is_expert = (expert >= 0) & (expert < EXPERTS)
    return tl.where(is_expert, expert, 0).to(tl.int32), is_expert


@triton.jit
def _count(
    Choices, Tokens, Scales, pairs, chunk, rows, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK: tl.constexpr
):
    """It also marks all rows as padding."""
    for start in range(tl.program_id(0) * 1024, rows, tl.num_programs(0) * 1024):
        row = start + tl.arange(0, 1024)
        tl.store(Tokens + row, -1, row < rows)
        tl.store(Scales + row, 0, row < rows)
    counts = tl.zeros([BLOCK_E], tl.int32)
    for start in range(tl.program_id(0) * chunk, (tl.program_id(0) + 1) * chunk, BLOCK):
        expert, is_expert = _experts_of(Choices, start + tl.arange(0, BLOCK), pairs, EXPERTS)
        counts += tl.histogram(expert, BLOCK_E, is_expert)
    return counts


@triton.jit(do_not_specialize=["pairs", "chunk", "rows"])
def count_choices(
    Choices,
    Counts,
    Tokens,
    Scales,
    pairs,
    chunk,
    rows,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK: tl.constexpr,
):
    counts = _count(Choices, Tokens, Scales, pairs, chunk, rows, EXPERTS, BLOCK_E, BLOCK)
    tl.store(Counts + tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E), counts)


@triton.jit(do_not_specialize=["pairs", "chunk", "rows", "tile"])
def sort_choices(
    Choices, Weights, Counts, Rows, Tokens, Scales, TileExperts, Groups, Sizes, pairs, chunk, rows, tile,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """With no `Counts` it is one program, which counts for itself."""
    program, every = tl.program_id(0), tl.arange(0, BLOCK_E)
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    earlier = tl.zeros([BLOCK_E], tl.int32)
    if Counts is None:
        counts = _count(Choices, Tokens, Scales, pairs, chunk, rows, EXPERTS, BLOCK_E, BLOCK)
        tl.debug_barrier()
    else:
        counts = tl.zeros([BLOCK_E], tl.int32)
        CHUNKS: tl.constexpr = min(128, 16384 // BLOCK_E)
        for start in range(0, tl.num_programs(0), CHUNKS):
            other = start + tl.arange(0, CHUNKS)[:, None]
            theirs = tl.load(Counts + other * BLOCK_E + every[None, :], other < tl.num_programs(0), 0)
            counts += tl.sum(theirs, 0)
            earlier += tl.sum(tl.where(other < program, theirs, 0), 0)
    tiles = tl.cdiv(counts, tile)
    starts = (tl.cumsum(tiles, 0) - tiles) * tile
    tl.store(Sizes, tl.sum(tiles), program == 0)

    if Groups is not None:  # the longest first, so that the programs of the weights' gradient finish together
        for own in range(program, EXPERTS, tl.num_programs(0)):
            count = tl.sum(tl.where(every == own, counts, 0))
            group = Groups + 3 * tl.sum(((counts > count) | ((counts == count) & (every < own))).to(tl.int32))
            tl.store(group, own)
            tl.store(group + 1, tl.sum(tl.where(every == own, starts, 0)))
            tl.store(group + 2, count)

    cursor = starts + earlier
    for start in range(program * chunk, (program + 1) * chunk, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        weight = tl.load(Weights + pair, pair < pairs, 0)
        expert, is_expert = _experts_of(Choices, pair, pairs, EXPERTS)
        is_ahead = (expert[None, :] == expert[:, None]) & is_expert[None, :] & (pair[None, :] < pair[:, None])
        row = tl.where(is_expert, tl.gather(cursor, expert, 0) + tl.sum(is_ahead.to(tl.int32), 1), -1)
        cursor += tl.histogram(expert, BLOCK_E, is_expert)
        tl.store(Rows + pair, row, pair < pairs)
        tl.store(Tokens + row, pair // TOP_K, row >= 0)
        tl.store(Scales + row, weight, row >= 0)
        tl.store(TileExperts + row // tile, expert, (row >= 0) & (row % tile == 0))
