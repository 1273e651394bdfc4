"""Checksums of many tensors. A program takes TILES tiles of BLOCK words of one of them, which it finds through a table.

A row of the table: the tensor's address, its length in 32-bit words, and its first program.
"""

import triton
import triton.language as tl

COLUMNS = tl.constexpr(3)


@triton.jit
def _tiles_and_sum(Words, Factors, length, first, BLOCK: tl.constexpr, TILES: tl.constexpr):
    """All the loads come first, so that they are in flight together."""
    lane, by_lane, tiles = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int64), ()
    for tile in tl.static_range(TILES):
        index = (first + tile) * BLOCK + lane
        tiles = tiles + (tl.load(Words + index, index < length, 0),)  # noqa: RUF005
    for tile in tl.static_range(TILES):
        by_lane += tiles[tile].to(tl.int64) * tl.load(Factors + BLOCK + first + tile)
    return tiles, tl.sum(by_lane * tl.load(Factors + lane))


@triton.jit
def checksum(Owners, Table, Factors, Sums, BLOCK: tl.constexpr, TILES: tl.constexpr):
    row = tl.load(Owners + tl.program_id(0))
    Row = Table + row * COLUMNS
    address, length = tl.load(Row), tl.load(Row + 1)
    first = (tl.program_id(0) - tl.load(Row + 2)) * TILES
    if (address & 15 | length & 3) == 0:
        # The length is a multiple already; shown so, loads are 16 bytes wide.
        Aligned = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
        total = _tiles_and_sum(Aligned, Factors, length // 4 * 4, first, BLOCK, TILES)[1]
    else:
        total = tl.zeros((), tl.int64)
        for tile in range(TILES):  # in turn, so that this rare branch sets no register count
            total += _tiles_and_sum(address.to(tl.pointer_type(tl.int32)), Factors, length, first + tile, BLOCK, 1)[1]
    tl.atomic_add(Sums + row, total, sem="relaxed")


@triton.jit(do_not_specialize=["is_first", "copies"])
def recast(
    Like, Owners, Table, Factors, Sums, Totals, Slots, is_first, copies, BLOCK: tl.constexpr, TILES: tl.constexpr
):
    """A row of this table: the addresses of a float32 tensor and of its copy, the length, and the first program.

    A program holds its values in registers, and writes them if their sum has changed. Each row's sums add up to what
    `checksum` gives, at its slot in `Totals`.
    """
    row = tl.load(Owners + tl.program_id(0))
    Row = Table + row * 4
    Words, length = tl.multiple_of(tl.load(Row).to(tl.pointer_type(tl.int32)), 16), tl.load(Row + 2) // 8 * 8
    Copy = tl.multiple_of(tl.load(Row + 1).to(tl.pointer_type(Like.dtype.element_ty)), 16)
    first, lane = (tl.program_id(0) - tl.load(Row + 3)) * TILES, tl.arange(0, BLOCK)
    before = tl.load(Sums + tl.program_id(0))
    held, total = _tiles_and_sum(Words, Factors, length, first, BLOCK, TILES)
    if Totals is not None:
        tl.atomic_add(Totals + tl.load(Slots + row), total, sem="relaxed")
    if (total != before) | (is_first != 0):
        if copies != 0:
            for tile in tl.static_range(TILES):
                index = (first + tile) * BLOCK + lane
                tl.store(Copy + index, held[tile].to(tl.float32, bitcast=True), index < length)
        tl.debug_barrier()  # every warp has read the old sum
        tl.store(Sums + tl.program_id(0), total)
