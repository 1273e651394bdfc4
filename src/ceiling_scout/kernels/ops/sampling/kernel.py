"""From logits to tokens with no sort. Tokens rank by score and then index, as in a stable sort."""

import triton
import triton.language as tl

_INF = tl.constexpr(float("inf"))


@triton.jit
def _best(keys, index):
    """The largest key, and the first index that has it."""
    best = tl.max(keys, 0)
    return best, tl.min(tl.where(keys == best, index, 2**31 - 1), 0)


@triton.jit
def score_blocks(
    Logits, Settings, HiddenUntil, Seen, Noise, Steps, Ended, Scores, Peaks, Winners, row_stride, vocab,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Of each block of a row: Peaks takes its largest score and key, and Winners that key's token."""
    row, block = tl.program_id(1).to(tl.int64), tl.program_id(0)
    if tl.load(Ended + row) == 0:
        index = block * BLOCK + tl.arange(0, BLOCK)
        inside, place = index < vocab, row * vocab + index
        scores = tl.load(Logits + row * row_stride + index, inside, 0).to(tl.float32)
        if Seen is not None:
            penalty = tl.load(Settings)
            penalized = tl.where(scores < 0, scores * penalty, tl.div_rn(scores, penalty))
            scores = tl.where(tl.load(Seen + place, inside, 0) != 0, penalized, scores)
        scores = tl.where(scores != scores, _INF, scores)  # argmax takes a NaN for the largest
        scores = tl.where(inside & (tl.load(Steps + row) >= tl.load(HiddenUntil + index, inside, 0)), scores, -_INF)
        slot = row * tl.num_programs(0) + block
        keys = scores
        if Noise is not None:
            scores *= tl.load(Settings + 1)
            tl.store(Scores + place, scores, inside)
            tl.store(Peaks + 2 * slot, tl.max(scores, 0))
            keys = scores - tl.log(tl.load(Noise + place, inside, 1))
        best, winner = _best(keys, index)
        tl.store(Peaks + 2 * slot + 1, best)
        tl.store(Winners + slot, winner)


@triton.jit
def _filtered(Scores, Noise, token, peak, kth, floor, max_dropped, vocab, BLOCK: tl.constexpr):
    """Each pass sums the mass up to the candidate, and finds the next one among the tokens that outrank it."""
    searching = (max_dropped > 0) | (tl.load(Scores + token) < floor)
    while searching:
        score = tl.load(Scores + token)
        below, above = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        keys, winners = tl.full([BLOCK], -1, tl.float32), tl.zeros([BLOCK], tl.int32)
        for start in range(0, vocab, BLOCK):
            index = start + tl.arange(0, BLOCK)
            scores, noise = tl.load(Scores + index, index < vocab, -_INF), tl.load(Noise + index, index < vocab, 1)
            weights = tl.where(scores >= kth, tl.exp(scores - peak), 0)
            outranks = (scores > score) | ((scores == score) & (index > token))
            below, above = below + tl.where(outranks, 0, weights), above + tl.where(outranks, weights, 0)
            ratio = tl.where(outranks & (scores >= floor), weights / noise, -1)
            keys, winners = tl.maximum(ratio, keys), tl.where(ratio > keys, index, winners)
        best, winner = _best(keys, winners)
        mass = tl.sum(below, 0)
        searching = (best >= 0) & ((score < floor) | (mass <= max_dropped * (mass + tl.sum(above, 0))))
        token = tl.where(searching, winner, token)
    return token


@triton.jit(do_not_specialize=["rows"])
def choose(
    Peaks, Winners, Scores, Noise, Kth, Settings, IsEnd, Pad, Seen, Steps, Ended, Valid, Tokens,
    blocks, vocab, history, rows, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    token, step = tl.load(Pad), tl.load(Steps + row)
    if tl.load(Ended + row) == 0:
        block = tl.arange(0, BLOCKS)
        inside, slot = block < blocks, row * blocks + block
        _, winner = _best(tl.load(Peaks + 2 * slot + 1, inside, -_INF), tl.load(Winners + slot, inside, vocab))
        if Noise is not None:
            peak = tl.max(tl.load(Peaks + 2 * slot, inside, -_INF), 0)
            if tl.abs(peak) < _INF:
                kth = -_INF if Kth is None else tl.load(Kth + row)
                floor = tl.maximum(kth, peak + tl.load(Settings + 3))
                winner = _filtered(
                    Scores + row * vocab, Noise + row * vocab, winner, peak, kth, floor, tl.load(Settings + 2), vocab,
                    BLOCK,
                )  # fmt: skip
            else:
                tl.store(Valid, 0)
        token = winner.to(tl.int64)
        if Seen is not None:
            tl.store(Seen + row * vocab + token, 1)
        tl.debug_barrier()  # every warp has read the row's state
        tl.store(Ended + row, tl.load(IsEnd + token))
    tl.debug_barrier()
    tl.store(Tokens + step % history * rows + row, token)
    tl.store(Steps + row, step + 1)


@triton.jit(do_not_specialize=["rows", "capacity"])
def advance(
    Tokens, Steps, Ended, Slots, Ids, Positions, Mask, Position, history, rows, capacity,
    AXES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot, has_ended = tl.load(Slots + row) + 1, tl.load(Ended + row) != 0
    tl.store(Ids + row, tl.load(Tokens + (tl.load(Steps + row) - 1) % history * rows + row))
    tl.store(Slots + row, slot)
    tl.store(Position, slot, row == 0)
    if Positions is not None:
        for axis in tl.static_range(AXES):
            tl.store(Positions + axis * rows + row, tl.load(Positions + axis * rows + row) + 1)
    if Mask is not None:
        if has_ended:  # attention then has one key to read
            for start in range(0, capacity, BLOCK):
                index = start + tl.arange(0, BLOCK)
                tl.store(Mask + row * capacity + index, index == slot, index < capacity)
        else:
            tl.store(Mask + row * capacity + slot, 1, slot < capacity)
