"""Finding the labelled tokens, and the LM head's input gradient (dX) for a number of them that only the device knows.

dX has few tiles and a long K, so it is split along K, as often as fills the last wave of programs best.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.tiles_kernel import halves

EPILOGUE_STEPS = tl.constexpr(14)  # storing a tile in float32 and reading it again takes as long as so many steps


@triton.jit(do_not_specialize=["tokens", "chunk", "ignore_index"])
def partition(Target, Order, Counts, tokens, chunk, ignore_index, BLOCK: tl.constexpr):
    """Labelled tokens keep their order at the front, and the others fill in from the back."""
    count = 0
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        is_labelled = (token < tokens) & (tl.load(Target + token, token < tokens) != ignore_index)
        so_far = count + tl.cumsum(is_labelled.to(tl.int32), 0)
        tl.store(Order + tl.where(is_labelled, so_far - 1, tokens - 1 - (token - so_far)), token, token < tokens)
        count = tl.max(so_far)
    for index in range(tl.cdiv(tokens, chunk)):
        tl.store(Counts + 4 * index, tl.minimum(tl.maximum(count - index * chunk, 0), chunk))


@triton.jit(do_not_specialize=["classes", "room"])
def split_gemm(
    Exps, Weight, Parts, Count, Splits, classes, room,
    HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Parts of Exps[:Count] @ Weight, as [split, tile of tokens, tile of features]. It has `room` for so many tiles."""
    TILES_N: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    tiles, steps = tl.cdiv(tl.load(Count), BLOCK_M) * TILES_N, tl.cdiv(classes, BLOCK_K)
    choice = 1 + tl.arange(0, 32)
    cost = tl.cdiv(tiles * choice, tl.num_programs(0)) * (tl.cdiv(steps, choice) + EPILOGUE_STEPS)
    splits = 1 + tl.argmin(tl.where((tiles * choice <= room) & (choice <= steps), cost, 2**31 - 1), 0)
    tl.store(Splits, splits, tl.program_id(0) == 0)
    for part in range(tl.program_id(0), splits * tiles, tl.num_programs(0)):
        split, top, left = part // tiles, part % tiles // TILES_N * BLOCK_M, part % TILES_N * BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(split * steps // splits, (split + 1) * steps // splits):
            acc = tl.dot(Exps.load([top, step * BLOCK_K]), Weight.load([step * BLOCK_K, left]), acc)
        row = tl.cast(part, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        Part = Parts + row * BLOCK_N + tl.arange(0, BLOCK_N // 2)[None, :]
        first, second = halves(acc)
        tl.store(Part, first)
        tl.store(Part + BLOCK_N // 2, second)


@triton.jit
def finish_split_inputs(
    Grad, Parts, Count, Splits, Order, Weight, Target, Scales, OneHot,
    HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    TILES_N: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    token, count = tl.program_id(0).to(tl.int64), tl.load(Count)
    splits, tiles = tl.where(token < count, tl.load(Splits), 0), tl.cdiv(count, BLOCK_M) * TILES_N
    target, scale, one_hot = tl.load(Target + token).to(tl.int64), tl.load(Scales + token), tl.load(OneHot + token)
    Grad += tl.load(Order + token).to(tl.int64) * HIDDEN
    for start in range(0, HIDDEN, BLOCK):
        column = start + tl.arange(0, BLOCK)
        tile, total = token // BLOCK_M * TILES_N + column // BLOCK_N, tl.zeros((BLOCK,), tl.float32)
        for split in range(splits):
            row = (split * tiles + tile) * BLOCK_M + token % BLOCK_M
            total += tl.load(Parts + row * BLOCK_N + column % BLOCK_N, column < HIDDEN, 0)
        weight = tl.load(Weight + target * HIDDEN + column, column < tl.where(one_hot != 0, HIDDEN, 0), 0)
        tl.store(Grad + column, total * scale + one_hot * weight.to(tl.float32), column < HIDDEN)
