"""Reduce a row that is too wide for one program's registers, and still read it only once.

Each of the row's programs holds one part, posts two numbers that sum it up in a slot, and waits for the other slots.
A GPU starts neighbouring programs together, so the wait is short. But nothing promises that, so a program that has
waited too long fills the empty slots itself, and no schedule can deadlock.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.constants_kernel import LOG2_E

# Polls of the slots, each a round trip to L2. The interpreter runs one program at a time, so it waits in vain.
MAX_POLLS = tl.constexpr(1 if triton.knobs.runtime.interpret else 64)
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def tile_indices(WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, tile):
    """A tile is BLOCK_M whole rows, or one part of one row. Returns its rows, part and columns."""
    PARTS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    part = tile % PARTS
    row = tl.cast(tile // PARTS, tl.int64)
    if BLOCK_M > 1:  # a lone row's numbers stay scalars, which never move between layouts
        row = row * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    return row, part, part * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]


@triton.jit
def reduce_max(x):
    return tl.max(x) if x.shape[0] == 1 else tl.max(x, axis=1, keep_dims=True)


@triton.jit
def reduce_sum(x):
    return tl.sum(x) if x.shape[0] == 1 else tl.sum(x, axis=1, keep_dims=True)


@triton.jit
def aligned_body(row, stride, WIDTH: tl.constexpr, RAGGED: tl.constexpr):
    """The offset and length of what is moved in 16-byte vectors. A RAGGED row has a few values before and after."""
    if RAGGED:
        start = (row * WIDTH + 7) // 8 * 8
        length = ((row * WIDTH + WIDTH - start) // 8).to(tl.int32) * 8
    else:
        start, length = row * stride, WIDTH
    return start, length


@triton.jit
def ragged_ends(X, row, rows, WIDTH: tl.constexpr):
    """The values that a ragged row has outside its body, their offsets, and which of the 16 exist."""
    start, length = aligned_body(row, WIDTH, WIDTH, True)
    index = tl.arange(0, 16)[None, :] - 8
    offset = start + tl.where(index < 0, index, length + index)
    exists = (offset >= row * WIDTH) & (offset < row * WIDTH + WIDTH) & (row < rows)
    return tl.load(X + offset, exists, -float("inf")).to(tl.float32), offset, exists


@triton.jit
def exp(x, PRECISE: tl.constexpr):
    """The hardware's takes x / ln 2, whose rounding shows in float32. So there, whole powers of two come out first."""
    if PRECISE:
        x = tl.where(x < -104, -104, x)
        twos = tl.floor(x * LOG2_E + 0.5)
        result = tl.exp(x - twos * 0.693359375 + twos * 2.1219444005469057e-4) * tl.exp2(twos)
    else:
        result = tl.exp2(x * LOG2_E)
    return result


@triton.jit
def exponentials(x, PRECISE: tl.constexpr):
    """exp(x - max), the max, and their sum. The max is finite even where a whole part is masked with -inf."""
    row_max = tl.maximum(reduce_max(x), LOWEST)
    exps = exp(x - row_max, PRECISE)
    return exps, row_max, reduce_sum(exps)


@triton.jit
def post(Slot, signed, unsigned):
    """One 64-bit word needs no fence. The spare sign bit marks the slot as full, and the first to fill it wins."""
    high = unsigned.to(tl.int32, bitcast=True).to(tl.int64) | -0x80000000
    low = signed.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.atomic_cas(Slot, tl.zeros((), tl.int64), high << 32 | low, sem="relaxed")


@triton.jit
def _poll(Slots, PARTS: tl.constexpr, SLOTS: tl.constexpr):
    # SLOTS is at least the number of threads, so that no slot is read twice and all threads agree on what was seen.
    slot = tl.arange(0, SLOTS)[None, :]
    words = tl.load(Slots + slot, slot < PARTS, 0, volatile=True)
    return words, tl.sum((words != 0).to(tl.int32)) < PARTS


@triton.jit
def collect(Slots, summarize: tl.constexpr, row, PARTS: tl.constexpr, BLOCK_N: tl.constexpr, SLOTS: tl.constexpr):
    """Every part's two numbers, then zeros. `summarize(row, start, ...)` computes them for a part that is late."""
    words, waiting = _poll(Slots, PARTS, SLOTS)
    polls = 1
    while waiting:
        if polls == MAX_POLLS:
            for part in range(PARTS):
                signed, unsigned = summarize(row, part * BLOCK_N, BLOCK_N, BLOCK_N // 16)
                post(Slots + part, signed, unsigned)
        words, waiting = _poll(Slots, PARTS, SLOTS)
        polls += 1
    high = (words >> 32).to(tl.int32) & 0x7FFFFFFF
    return words.to(tl.int32).to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def online_softmax(row_max, row_sum, x):
    """One step of the online softmax."""
    new_max = tl.maximum(row_max, reduce_max(x))
    return new_max, row_sum * exp(row_max - new_max, True) + reduce_sum(exp(x - new_max, True))


@triton.jit
def _max_and_sum(row, start, BLOCK_N: tl.constexpr, STEP: tl.constexpr):
    """In small steps, since the program's own part fills its registers."""
    X, length = row
    row_max, row_sum = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    for offset in range(0, BLOCK_N, STEP):
        column = start + offset + tl.arange(0, STEP)[None, :]
        row_max, row_sum = online_softmax(
            row_max, row_sum, tl.load(X + column, column < length, -float("inf")).to(tl.float32)
        )
    return row_max, row_sum


@triton.jit
def reduce_across_parts(
    row_max, row_sum, X, x_stride, Slots,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, SLOTS: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """From the max and sum of this program's part to those of its row's body."""
    PARTS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    if PARTS > 1:
        row = tl.program_id(0).to(tl.int64) // PARTS
        start, length = aligned_body(row, x_stride, WIDTH, RAGGED)
        post(Slots + tl.program_id(0), row_max, row_sum)
        part_maxes, part_sums = collect(Slots + row * PARTS, _max_and_sum, (X + start, length), PARTS, BLOCK_N, SLOTS)
        part_maxes = tl.where(tl.arange(0, SLOTS)[None, :] < PARTS, part_maxes, LOWEST)
        row_max = tl.max(part_maxes)
        row_sum = tl.sum(part_sums * exp(part_maxes - row_max, True))
    return row_max, row_sum
