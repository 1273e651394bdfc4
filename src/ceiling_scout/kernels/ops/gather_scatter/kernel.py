"""A segmented reduction of gathered rows, over edges sorted by the row they go to, their key. No atomics are used.

Each result is made in registers and written once. A key with many edges would hold its program up, so first each
aligned chunk of edges that has one key throughout is reduced to a partial, which `reduce_edges` reads in their place.

MODE says what an edge carries. "sum", "mean" and "max": its weighted row of Table, or NaN if there is no such row.
"ties": 1 where that equals the key's row of Own. "grad": its weighted row, or nothing if there is none. "max_grad": the
same, but only where the key's weighted row of Own equals its row of Amax.

A row is HEADS heads side by side, and an edge has a weight for each: at its place in Order, if there is one.
"""

import triton
import triton.language as tl

from ceiling_scout.compat.triton import second_lane_axis

CHUNK = tl.constexpr(128)  # edges
GROUP = tl.constexpr(16)  # chunks, over which a key's partials are a running total
RUN = tl.constexpr(32)  # edges that `scan_edges` loads the rows of together
# A tile's last axis is its columns. Lanes must spread over its rows, so that a thread sums its edges with no shuffle.
ROW_AXIS = tl.constexpr(second_lane_axis())
EDGE_AXIS = tl.constexpr(1 - second_lane_axis())


@triton.jit
def _arange(SIZE: tl.constexpr, AXIS: tl.constexpr):
    return tl.arange(0, SIZE)[:, None, None] if AXIS == 0 else tl.arange(0, SIZE)[None, :, None]


@triton.jit
def _identity(MODE: tl.constexpr):
    return float("-inf") if MODE == "max" else 0.0


@triton.jit
def _accumulate(acc, values, MODE: tl.constexpr):
    """Reduce the edges of the tile `values` into `acc`."""
    if MODE == "max":
        has_nan = tl.max((values != values).to(tl.int32), EDGE_AXIS, keep_dims=True) != 0  # which `tl.max` drops
        amax = tl.where(has_nan, float("nan"), tl.max(values, EDGE_AXIS, keep_dims=True))
        acc = tl.maximum(acc, amax, propagate_nan=tl.PropagateNan.ALL)
    else:
        acc += tl.sum(values, EDGE_AXIS, keep_dims=True)
    return acc


@triton.jit
def _columns(WIDTH: tl.constexpr, HEADS: tl.constexpr, BLOCK_N: tl.constexpr):
    """This program's head, its slice of that head's columns, and which of them exist."""
    HEAD_DIM: tl.constexpr = WIDTH // HEADS
    SLICES: tl.constexpr = (HEAD_DIM + BLOCK_N - 1) // BLOCK_N
    head, part = 0, tl.program_id(1)
    if HEADS > 1:
        head, part = part // SLICES, part % SLICES
    within = part * BLOCK_N + tl.arange(0, BLOCK_N)[None, None, :]
    return head, head * HEAD_DIM + within, within < HEAD_DIM


@triton.jit
def _own_row(Own, key, mask, column, WIDTH: tl.constexpr):
    own = 0.0
    if Own is not None:
        own = tl.load(Own + key * WIDTH + column, mask, 0).to(tl.float32)
    return own


@triton.jit
def _messages(
    Table, Index, Order, Weight, Amax, own, first, step, live, head, column, in_head, table_rows,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    """What the edges `first + step` carry. The two stay apart so that the steps share one address."""
    index = tl.load(Index + first + step, live, -1).to(tl.int64)
    weight = 1.0
    if Weight is not None:
        if Order is not None:
            Weight += tl.load(Order + first + step, live, 0).to(tl.int64) * HEADS
        elif HEADS > 1:
            Weight += (first + step).to(tl.int64) * HEADS
        else:
            Weight = Weight + first + step
        weight = tl.load(Weight + head, live, 0).to(tl.float32)
    exists = index.to(tl.uint64) < table_rows.to(tl.uint64)  # as unsigned, a negative index is too large
    weight = tl.where(exists, weight, 0.0 if MODE == "grad" else tl.where(live, float("nan"), 0.0))
    row, mask = index.to(tl.int32).to(tl.int64), exists & in_head
    values = tl.load(Table + row * STRIDE + column, mask, 0).to(tl.float32) * weight
    if MODE == "max":
        values += tl.where(exists, 0.0, float("-inf"))
    elif MODE == "ties":
        values = (mask & (values == own)).to(tl.float32)
    elif MODE == "max_grad":
        values = tl.where(mask & (own * weight == tl.load(Amax + row * WIDTH + column, mask, 0)), values, 0)
    return values


@triton.jit(do_not_specialize=["edges", "rows", "table_rows"])
def reduce_chunks(
    Table, Index, Order, Weight, Own, Amax, Key, Partials, edges, rows, table_rows,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, MODE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * GROUP
    starts = (first + tl.arange(0, GROUP)) * CHUNK
    full = starts + CHUNK <= edges
    keys = tl.load(Key + starts, full, -1)
    has_one_key = (keys == tl.load(Key + starts + CHUNK - 1, full, -1)) & (keys >= 0) & (keys < rows)
    wanted = tl.sum(has_one_key.to(tl.int32) << tl.arange(0, GROUP))  # a bit a chunk
    if wanted != 0:
        head, column, in_head = _columns(WIDTH, HEADS, BLOCK_N)
        acc = tl.zeros((1, 1, BLOCK_N), tl.float32)
        previous = tl.full((), -1, tl.int64)
        for step in range(GROUP):
            if (wanted >> step) & 1:
                chunk = first + step
                key = tl.load(Key + chunk * CHUNK).to(tl.int64)
                edge = _arange(CHUNK, EDGE_AXIS)
                own = _own_row(Own, key, in_head, column, WIDTH)
                values = _messages(
                    Table, Index, Order, Weight, Amax, own, chunk * CHUNK, edge, edge < CHUNK, head, column, in_head,
                    table_rows, STRIDE, WIDTH, HEADS, MODE,
                )  # fmt: skip
                acc = _accumulate(tl.where(key == previous, acc, _identity(MODE)), values, MODE)
                tl.store(Partials + chunk.to(tl.int64) * WIDTH + column, acc, in_head)
                previous = key


@triton.jit(do_not_specialize=["rows", "table_rows"])
def reduce_edges(
    Table, Index, Order, Weight, Own, Amax, Bounds, Partials, Result, rows, table_rows,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, MODE: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Columns are the grid's slow axis: while one slice of them is worked on, L2 holds that slice of Table alone."""
    key = tl.program_id(0).to(tl.int64) * BLOCK_M + _arange(BLOCK_M, ROW_AXIS)
    head, column, in_head = _columns(WIDTH, HEADS, BLOCK_N)
    start = tl.load(Bounds + 2 * key, key < rows, 0)
    end = tl.load(Bounds + 2 * key + 1, key < rows, 0)
    out_of_order = tl.load(Bounds + 2 * rows.to(tl.int64)) != 0
    own = _own_row(Own, key, (key < rows) & in_head, column, WIDTH)
    first_chunk = (start + CHUNK - 1) // CHUNK
    chunks = tl.maximum(end // CHUNK - first_chunk, 0)

    # The edges before the chunks, then those after them.
    lead_end = tl.where(chunks > 0, first_chunk * CHUNK, end)
    lead = (lead_end - start + BLOCK_E - 1) // BLOCK_E * BLOCK_E
    tail_shift = lead_end + chunks * CHUNK - lead
    acc = tl.full((key.shape[0], key.shape[1], BLOCK_N), _identity(MODE), tl.float32)
    step = _arange(BLOCK_E, EDGE_AXIS)
    for done in tl.range(0, tl.max(end - tail_shift), BLOCK_E, num_stages=1):
        first = tl.where(done < lead, start, tail_shift) + done
        live = step < tl.where(done < lead, lead_end, end) - first
        values = _messages(
            Table, Index, Order, Weight, Amax, own, first, step, live, head, column, in_head, table_rows,
            STRIDE, WIDTH, HEADS, MODE,
        )  # fmt: skip
        acc = _accumulate(acc, values, MODE)

    last_chunk = first_chunk + chunks - 1
    groups = tl.where(chunks > 0, last_chunk // GROUP - first_chunk // GROUP + 1, 0)
    for done in range(0, tl.max(groups), BLOCK_E // 2):
        group = done + _arange(BLOCK_E // 2, EDGE_AXIS)
        chunk = tl.minimum((first_chunk // GROUP + group) * GROUP + GROUP - 1, last_chunk).to(tl.int64)
        partials = tl.load(Partials + chunk * WIDTH + column, (group < groups) & in_head, _identity(MODE))
        acc = _accumulate(acc, partials, MODE)

    if MODE == "mean":
        acc = tl.div_rn(acc, tl.maximum(end - start, 1).to(tl.float32).broadcast_to(acc.shape))
    acc = tl.where(out_of_order, float("nan"), tl.where(end > start, acc, 0))
    tl.store(Result + key * WIDTH + column, acc, (key < rows) & in_head, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["edges", "table_rows"])
def scan_edges(
    Table, Index, Key, Weight, Own, Amax, Result, edges, table_rows,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, MODE: tl.constexpr, ASCENDS: tl.constexpr,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    """For a small graph, in one launch with no sort: each program looks through all the edges for those of its key."""
    key = tl.program_id(0).to(tl.int64)
    head, column, in_head = _columns(WIDTH, HEADS, BLOCK_N)
    own = _own_row(Own, key, in_head, column, WIDTH)
    acc = tl.full((1, 1, BLOCK_N), _identity(MODE), tl.float32)
    degree, descents = 0, 0
    step, runs = _arange(RUN, EDGE_AXIS), tl.arange(0, GROUP)
    for done in range(0, edges, GROUP * RUN):
        edge = done + runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
        keys = tl.load(Key + edge, edge < edges, -1)
        if ASCENDS:
            has_previous = (edge > 0) & (edge < edges)
            descents += tl.sum((has_previous & (keys < tl.load(Key + edge - 1, has_previous, 0))).to(tl.int32))
        found = tl.sum((keys == key).to(tl.int32), 1)
        degree += tl.sum(found)
        wanted = tl.sum((found > 0).to(tl.int32) << runs)  # a bit a run
        for run in range(GROUP):
            if (wanted >> run) & 1:
                first = done + run * RUN
                live = tl.load(Key + first + step, first + step < edges, -1) == key
                values = _messages(
                    Table, Index, None, Weight, Amax, own, first, step, live, head, column, in_head, table_rows,
                    STRIDE, WIDTH, HEADS, MODE,
                )  # fmt: skip
                acc = _accumulate(acc, values, MODE)
    if MODE == "mean":
        acc = tl.div_rn(acc, tl.maximum(degree, 1).to(tl.float32) + tl.zeros_like(acc))
    acc = tl.where(descents > 0, float("nan"), tl.where(degree > 0, acc, 0))
    tl.store(Result + key * WIDTH + column, acc, in_head)


@triton.jit(do_not_specialize=["edges", "sources", "targets"])
def weight_gradient(
    Grad, X, Source, Target, Weight, Amax, GradWeight, edges, sources, targets, grad_stride, x_stride,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    HEAD_DIM: tl.constexpr = WIDTH // HEADS
    edge = tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E)[:, None]
    source = tl.load(Source + edge, edge < edges, -1).to(tl.int64)
    target = tl.load(Target + edge, edge < edges, -1).to(tl.int64)
    exists = (source >= 0) & (source < sources) & (target >= 0) & (target < targets)
    acc = tl.zeros((BLOCK_E, 1), tl.float32)
    place = edge.to(tl.int64) * HEADS + tl.program_id(1)
    for done in range(0, HEAD_DIM, BLOCK_N):
        within = done + tl.arange(0, BLOCK_N)[None, :]
        column, mask = tl.program_id(1) * HEAD_DIM + within, exists & (within < HEAD_DIM)
        x = tl.load(X + source * x_stride + column, mask, 0).to(tl.float32)
        products = x * tl.load(Grad + target * grad_stride + column, mask, 0).to(tl.float32)
        if Amax is not None:
            weight = tl.load(Weight + place, edge < edges, 0).to(tl.float32)
            products = tl.where(x * weight == tl.load(Amax + target * WIDTH + column, mask, 0), products, 0)
        acc += tl.sum(products, 1, keep_dims=True)
    tl.store(GradWeight + place, acc, edge < edges)
