"""Add each token's row to its id's row of a table, in a fixed order and with no atomics.

The tokens are sorted by id. A run of equal ids is summed in pieces that end with each CHUNK of places. A run in one
piece goes straight to the table. The others' pieces go to Partials, at [chunk, 1 if the run starts there else 0].
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(32)


@triton.jit(do_not_specialize=["tokens"])
def sort_by_rank(Ids, Sorted, Order, tokens, OWN: tl.constexpr, OTHERS: tl.constexpr):
    """A token's place is the number of those before it. For thousands, one such launch beats a radix sort's twenty."""
    token = tl.program_id(0) * OWN + tl.arange(0, OWN)
    own = tl.load(Ids + token, token < tokens, 0).to(tl.int32)
    before = tl.zeros((OWN, OTHERS), tl.int32)
    for start in range(0, tokens, OTHERS):
        other = start + tl.arange(0, OTHERS)
        ids = tl.load(Ids + other, other < tokens, 2**31 - 1).to(tl.int32)
        before += (ids[None, :] < own[:, None] + (other[None, :] < token[:, None]).to(tl.int32)).to(tl.int32)
    place = tl.sum(before, 1)
    tl.store(Sorted + place, own, token < tokens)
    tl.store(Order + place, token, token < tokens)


@triton.jit
def _id_at(Sorted, place, tokens):
    return tl.load(Sorted + place, (place >= 0) & (place < tokens), -1)


@triton.jit
def _add_to_row(Table, row, column, total, WIDTH: tl.constexpr):
    Row = Table + row.to(tl.int64) * WIDTH + column
    tl.store(Row, tl.load(Row, column < WIDTH, 0).to(tl.float32) + total, column < WIDTH)


@triton.jit(do_not_specialize=["tokens", "padding"])
def sum_pieces(Rows, Sorted, Order, Table, Partials, tokens, padding, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    place = tl.program_id(0)
    own, end = tl.load(Sorted + place), place // CHUNK * CHUNK + CHUNK
    starts = _id_at(Sorted, place - 1, tokens) != own
    if (own != padding) & (starts | (place % CHUNK == 0)):
        ahead = place + tl.arange(0, CHUNK)
        count = tl.sum(((_id_at(Sorted, ahead, tokens) == own) & (ahead < end)).to(tl.int32))
        column, total = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
        for done in range(0, count, 4):
            for step in tl.static_range(4):
                token = tl.load(Order + place + done + step, done + step < count, 0).to(tl.int64)
                mask = column < tl.where(done + step < count, WIDTH, 0)
                total += tl.load(Rows + token * WIDTH + column, mask, 0).to(tl.float32)
        if starts & (_id_at(Sorted, end, tokens) != own):
            _add_to_row(Table, own, column, total, WIDTH)
        else:
            slot = (place // CHUNK * 2 + starts.to(tl.int32)).to(tl.int64)
            tl.store(Partials + slot * WIDTH + column, total, column < WIDTH)


@triton.jit(do_not_specialize=["tokens", "padding"])
def sum_long_runs(Sorted, Table, Partials, tokens, padding, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A program takes the run that starts in its chunk and goes on past it, if there is one."""
    chunk = tl.program_id(0)
    first, end = chunk * CHUNK, chunk * CHUNK + CHUNK
    own = _id_at(Sorted, end, tokens)
    crosses = (own >= 0) & (own != padding) & (_id_at(Sorted, end - 1, tokens) == own)
    if crosses & (_id_at(Sorted, first - 1, tokens) != own):
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        total = tl.load(Partials + (chunk * 2 + 1).to(tl.int64) * WIDTH + column, column < WIDTH, 0)
        done = chunk + 1
        while _id_at(Sorted, done * CHUNK, tokens) == own:
            later = done + tl.arange(0, 32)
            mask = (_id_at(Sorted, later * CHUNK, tokens) == own)[:, None] & (column < WIDTH)[None, :]
            total += tl.sum(tl.load(Partials + (later * 2).to(tl.int64)[:, None] * WIDTH + column[None, :], mask, 0), 0)
            done += 32
        _add_to_row(Table, own, column, total, WIDTH)
