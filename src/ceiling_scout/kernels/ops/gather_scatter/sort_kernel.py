"""Each key's range of edges: found where the keys ascend, or made by a counting sort in three launches.

The counting sort keeps each key's edges together, but orders neither them nor the keys. So it needs no global scan.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["edges", "rows"])
def find_bounds(Key, Bounds, edges, rows, BLOCK: tl.constexpr):
    """Bounds starts as zeros. It gets each key's first and past-the-last edge, and then whether Key is out of order."""
    edge = tl.max_contiguous(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1)  # one layout for loads and stores
    live = edge <= edges
    key = tl.load(Key + edge, edge < edges, 0).to(tl.int64)
    previous = tl.load(Key + edge - 1, live & (edge > 0), 0).to(tl.int64)
    starts = (edge < edges) & ((edge == 0) | (key != previous))
    ends = live & (edge > 0) & ((edge == edges) | (key != previous))
    tl.store(Bounds + 2 * key, edge, starts & (key >= 0) & (key < rows))
    tl.store(Bounds + 2 * previous + 1, edge, ends & (previous >= 0) & (previous < rows))
    tl.store(Bounds + 2 * rows.to(tl.int64) + 0 * edge, 1, starts & ends & (key < previous))


@triton.jit
def _in_range(Values, edge, edges, rows):
    values = tl.load(Values + edge, edge < edges, -1)
    return values, (values >= 0) & (values < rows)


@triton.jit(do_not_specialize=["edges", "rows", "table_rows"])
def count_edges(Key, Index, Counts, SortedKey, edges, rows, table_rows, BLOCK: tl.constexpr):
    """Counts starts as zeros. It gets each key's degree, and two places further, whether any edge is out of range.

    If SortedKey is given, a key of -1 skips its edge. It is cleared, since the others will then not fill it.
    """
    edge = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key, has_key = _in_range(Key, edge, edges, rows)
    _, has_index = _in_range(Index, edge, edges, table_rows)
    tl.atomic_add(Counts + key, 1, has_key, sem="relaxed")
    is_bad = (edge < edges) & ~(has_key & has_index)
    if SortedKey is not None:
        tl.store(SortedKey + edge, -1, edge < edges)
        is_bad &= key != -1
    tl.store(Counts + rows + 1 + 0 * edge, 1, is_bad)


@triton.jit(do_not_specialize=["rows"])
def allot_ranges(Counts, Bounds, Valid, rows, BLOCK: tl.constexpr):
    """Each degree turns into the start of a range. The place after them counts the edges that are allotted."""
    key = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    degree = tl.load(Counts + key, key < rows, 0)
    end = tl.cumsum(degree, 0) + tl.atomic_add(Counts + rows, tl.sum(degree), sem="relaxed")
    tl.store(Counts + key, end - degree, key < rows)
    tl.store(Bounds + 2 * key, tl.where(key < rows, end - degree, 0), key <= rows)
    tl.store(Bounds + 2 * key + 1, tl.where(key < rows, end, 0), key <= rows)
    if tl.program_id(0) == 0:
        tl.store(Valid, tl.load(Counts + rows + 1) == 0)


@triton.jit(do_not_specialize=["edges", "rows"])
def place_edges(Key, Index, Cursors, SortedKey, SortedIndex, Order, edges, rows, BLOCK: tl.constexpr):
    edge = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key, has_key = _in_range(Key, edge, edges, rows)
    place = tl.atomic_add(Cursors + key, 1, has_key, sem="relaxed")
    tl.store(SortedKey + place, key, has_key)
    tl.store(SortedIndex + place, tl.load(Index + edge, has_key, 0), has_key)
    tl.store(Order + place, edge, has_key)
