"""Soft-DTW as a wavefront of square tiles, all in one launch.

One warp takes a tile, a row to a lane, and walks its anti-diagonals with shuffles. Only the tiles' edges reach memory.
Edges start out as PENDING, and a tile polls those it needs: each value is its own flag, so no fence is needed.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.constants_kernel import LOG2_E

PENDING = tl.constexpr(float("-inf"))
_INF = tl.constexpr(float("inf"))
_SIZES = ["pairs", "rows", "columns"]  # the unrolled sweeps are too slow to compile again for each


@triton.jit
def _next_tile(tile_counter, pairs, tile_rows, tile_columns):
    """Tiles go out by anti-diagonal, as programs start. So what one waits for is always running or done."""
    index = tl.atomic_add(tile_counter, 1, sem="relaxed")
    longest = tl.minimum(tile_rows, tile_columns)
    diagonal = index // pairs // longest
    tile_row = tl.maximum(diagonal - tile_columns + 1, 0) + index // pairs % longest
    return (index % pairs).to(tl.int64), tile_row, diagonal - tile_row


@triton.jit
def _receive(pointers, masks, otherwise):
    """Three vectors that other tiles send, once all have arrived."""
    first = tl.full(pointers[0].shape, PENDING, pointers[0].dtype.element_ty)
    second, third = first, first
    while tl.max(((first == PENDING) | (second == PENDING) | (third == PENDING)).to(tl.int32)) != 0:
        first = tl.load(pointers[0], masks[0], otherwise[0], volatile=True)
        second = tl.load(pointers[1], masks[1], otherwise[1], volatile=True)
        third = tl.load(pointers[2], masks[2], otherwise[2], volatile=True)
    return first, second, third


@triton.jit
def _send(pointers, values):
    tl.store(pointers, tl.where(values == PENDING, float("nan"), values))  # no input may leave a tile waiting


@triton.jit
def _points(sequence, at, length, feature, features):
    mask = (at < length)[:, None] & (feature < features)[None, :]
    return tl.load(sequence + at[:, None].to(tl.int64) * features + feature[None, :], mask, 0).to(tl.float64)


@triton.jit
def _split_columns(tile):
    if tile.shape[1] == 2:
        columns = tl.split(tile)
    else:
        first, second = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
        columns = _split_columns(first) + _split_columns(second)
    return columns


@triton.jit
def _join_columns(columns, START: tl.constexpr, COUNT: tl.constexpr):
    if COUNT == 2:
        tile = tl.join(columns[START], columns[START + 1])
    else:
        first = _join_columns(columns, START, COUNT // 2)
        second = _join_columns(columns, START + COUNT // 2, COUNT // 2)
        tile = tl.join(first, second).permute(0, 2, 1).reshape(first.shape[0], COUNT)
    return tile


@triton.jit
def _distances(x, y, row, column, height, width, features, TILE: tl.constexpr, BLOCK_K: tl.constexpr):
    """Squared distances as TILE vectors: vector k holds anti-diagonals k and k + TILE, which share no row.

    In float64, |x|^2 + |y|^2 - 2xy keeps its digits even for points that nearly coincide.
    """
    dots = tl.zeros((TILE, TILE), tl.float64)
    x_squares, y_squares = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    for start in tl.range(0, features, BLOCK_K, num_stages=1):
        xs = _points(x, row, height, start + tl.arange(0, BLOCK_K), features)
        ys = _points(y, column, width, start + tl.arange(0, BLOCK_K), features)
        dots = tl.dot(xs, ys.T, dots, out_dtype=tl.float64)
        x_squares += tl.sum(xs * xs, 1)
        y_squares += tl.sum(ys * ys, 1)
    tile = (x_squares[:, None] + y_squares[None, :] - 2 * dots).to(tl.float32)
    lane = tl.arange(0, TILE)
    return _split_columns(tl.gather(tile, (lane[None, :] - lane[:, None]) & (TILE - 1), 1))


@triton.jit
def _costs_around(edges, tile_row, tile_column, tile_columns, TILE: tl.constexpr):
    """The costs above the tile, to its left, and at the corner between them. `edges` is at the tile's own."""
    lane = tl.arange(0, TILE)
    above, left = edges - tile_columns * 2 * TILE, edges - TILE
    return _receive(
        (above + lane, left + lane, above - 1 + 0 * lane),
        (tile_row > 0, tile_column > 0, (tile_row > 0) & (tile_column > 0)),
        (_INF, _INF, tl.where(tile_row + tile_column == 0, 0, _INF)),
    )


@triton.jit
def _sweep(distances, above, left, corner, width, gamma, TILE: tl.constexpr):
    """The costs along the bottom and right edges, and each cell's odds of coming from the left, above and corner.

    A cost is held as `least - gamma * log(paths)`, so no step waits for a logarithm or an exponential of the last.
    `paths` is at most the number of paths through a tile, which fits float32 for tiles of up to 32.
    """
    lane = tl.arange(0, TILE)
    previous, last = tl.maximum(lane - 1, 0), tl.full((TILE,), TILE - 1, tl.int32)
    is_first = lane == 0
    gamma = tl.cast(gamma, tl.float32)
    scale = tl.div_rn(LOG2_E, gamma)
    least, paths = left, tl.full((TILE,), 1, tl.float32)
    corner_paths, bottom, bottom_paths = paths, left, paths
    odds = ()
    for step in tl.static_range(2 * TILE - 1):
        up, up_paths = tl.gather(least, previous, 0), tl.gather(paths, previous, 0)
        if step < TILE:
            up = tl.where(is_first, tl.gather(above, tl.full((TILE,), step, tl.int32), 0), up)
            up_paths = tl.where(is_first, 1, up_paths)
        best = tl.where(least < corner, least, corner)
        best = tl.where(up < best, up, best)
        by_left = tl.exp2((best - least).to(tl.float32) * scale) * paths
        by_up = tl.exp2((best - up).to(tl.float32) * scale) * up_paths
        by_corner = tl.exp2((best - corner).to(tl.float32) * scale) * corner_paths
        total = by_left + by_corner + by_up
        active = (step - lane).to(tl.uint32) < width.to(tl.uint32)
        least = tl.where(active, best + distances[step % TILE].to(tl.float64), least)
        paths = tl.where(active, total, paths)
        corner, corner_paths = up, up_paths
        share = 1 / total
        cell = (by_left * share, by_up * share, by_corner * share)
        if step >= TILE:  # shares registers with an earlier anti-diagonal, as the distances do
            earlier = odds[step - TILE]
            cell = (
                tl.where(active, cell[0], earlier[0]),
                tl.where(active, cell[1], earlier[1]),
                tl.where(active, cell[2], earlier[2]),
            )
        odds += (cell,)
        if step >= TILE - 1:
            done = lane == step - (TILE - 1)
            bottom = tl.where(done, tl.gather(least, last, 0), bottom)
            bottom_paths = tl.where(done, tl.gather(paths, last, 0), bottom_paths)
    gamma = gamma.to(tl.float64)
    return bottom - gamma * tl.log(bottom_paths), least - gamma * tl.log(paths), odds[TILE - 1 :]


@triton.jit(do_not_specialize=_SIZES)
def soft_dtw_forward(
    x, y, x_lengths, y_lengths, costs, edges, tile_counter, pairs, rows, columns, features, gamma,
    TILE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`edges` is (pairs, tile rows, tile columns, 2, TILE): each tile's bottom row and right column of costs."""
    tile_rows, tile_columns = tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)
    pair, tile_row, tile_column = _next_tile(tile_counter, pairs, tile_rows, tile_columns)
    height, width = tl.load(x_lengths + pair), tl.load(y_lengths + pair)
    if tile_column < 0 or tile_row * TILE >= height or tile_column * TILE >= width:
        return
    lane = tl.arange(0, TILE)
    row, column = tile_row * TILE + lane, tile_column * TILE + lane
    x, y = x + pair * rows * features, y + pair * columns * features
    edges += ((pair * tile_rows + tile_row) * tile_columns + tile_column) * 2 * TILE
    remaining = width - tile_column * TILE

    distances = _distances(x, y, row, column, height, width, features, TILE, BLOCK_K)
    above, left, corner = _costs_around(edges, tile_row, tile_column, tile_columns, TILE)
    bottom, right, _ = _sweep(distances, above, left, corner, tl.minimum(remaining, TILE), gamma, TILE)
    _send(edges + lane, bottom)
    _send(edges + TILE + lane, right)
    tl.store(costs + pair + 0 * lane, right, (row == height - 1) & (remaining <= TILE))


@triton.jit
def _sweep_back(odds, from_below, from_right, diagonal, width, TILE: tl.constexpr):
    """Each cell's share of the alignment, and what flows on through the top and, two ways, through the left edge.

    A lane hands the one above it, together, what goes straight up and what its last cell sent to the corner.
    """
    lane = tl.arange(0, TILE)
    following, first = tl.minimum(lane + 1, TILE - 1), tl.zeros((TILE,), tl.int32)
    is_last = lane == TILE - 1
    upward = tl.zeros((TILE,), tl.float32)
    top = upward
    shares = ()
    for step in tl.static_range(2 * TILE - 2, -1, -1):
        below = tl.gather(upward, following, 0)
        if step >= TILE - 1:
            below = tl.where(is_last, tl.gather(from_below, first + (step - TILE + 1), 0), below)
        cell = odds[(step + 1) % TILE]
        active = (step - lane).to(tl.uint32) < width.to(tl.uint32)
        share = from_right + below
        upward = share * cell[1] + diagonal
        from_right = tl.where(active, share * cell[0], from_right)
        diagonal = tl.where(active, share * cell[2], diagonal)
        shares = (tl.where(active, share, 0 if step >= TILE - 1 else shares[TILE - 1]),) + shares  # noqa: RUF005
        if step < TILE:
            top = tl.where(lane == step, tl.gather(upward, first, 0), top)
    return shares, top, from_right, diagonal


@triton.jit(do_not_specialize=_SIZES)
def soft_dtw_backward(
    x, y, x_lengths, y_lengths, edges, alignment, flows, tile_counter, pairs, rows, columns, features, gamma,
    TILE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Fills `alignment`, which is padded to whole tiles. `flows` is like `edges`, with three vectors to a tile."""
    tile_rows, tile_columns = tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)
    pair, rows_below, columns_after = _next_tile(tile_counter, pairs, tile_rows, tile_columns)
    tile_row, tile_column = tile_rows - 1 - rows_below, tile_columns - 1 - columns_after
    height, width = tl.load(x_lengths + pair), tl.load(y_lengths + pair)
    if tile_row < 0 or tile_row * TILE >= height or tile_column * TILE >= width:
        return
    lane = tl.arange(0, TILE)
    row, column = tile_row * TILE + lane, tile_column * TILE + lane
    x, y = x + pair * rows * features, y + pair * columns * features
    tile = (pair * tile_rows + tile_row) * tile_columns + tile_column
    tile_width = tl.minimum(width - tile_column * TILE, TILE)

    distances = _distances(x, y, row, column, height, width, features, TILE, BLOCK_K)
    above, left, corner = _costs_around(edges + tile * 2 * TILE, tile_row, tile_column, tile_columns, TILE)
    _, _, odds = _sweep(distances, above, left, corner, tile_width, gamma, TILE)

    flows += tile * 3 * TILE + lane
    has_below, has_right = (tile_row + 1) * TILE < height, (tile_column + 1) * TILE < width
    from_below, from_right, diagonal = _receive(
        (flows + tile_columns * 3 * TILE, flows + 4 * TILE, flows + 5 * TILE),
        (has_below, has_right, has_right),
        (0.0, tl.where(row == height - 1, 1.0, 0.0), 0.0),
    )
    shares, top, leftward, diagonal = _sweep_back(odds, from_below, from_right, diagonal, tile_width, TILE)
    _send(flows, top)
    _send(flows + TILE, leftward)
    _send(flows + 2 * TILE, diagonal)
    shares = tl.gather(_join_columns(shares, 0, TILE), (lane[None, :] + lane[:, None]) & (TILE - 1), 1)
    tl.store(alignment + (pair * tile_rows * TILE + row[:, None]) * tile_columns * TILE + column[None, :], shares)


@triton.jit(do_not_specialize=["own_size", "other_size"])
def soft_dtw_gradient(
    grad_costs, alignment, own, other, own_lengths, other_lengths, grad, own_size, other_size, features,
    pair_stride, own_stride, other_stride, TILE: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The gradient of one sequence: each point's differences from the other's points, weighted by the alignment."""
    tiles = tl.cdiv(own_size, TILE)
    pair, first = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * TILE
    length, other_length = tl.load(own_lengths + pair), tl.load(other_lengths + pair)
    lane, feature = tl.arange(0, TILE), tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    at = first + lane
    alignment += pair * pair_stride + at[:, None].to(tl.int64) * own_stride
    other += pair * other_size * features
    acc, masses = tl.zeros((TILE, BLOCK_K), tl.float64), tl.zeros((TILE, TILE), tl.float64)
    for start in tl.range(0, tl.where(first < length, other_length, 0), TILE, num_stages=STAGES):
        shares = tl.load(alignment + (start + lane)[None, :].to(tl.int64) * other_stride).to(tl.float64)
        others = _points(other, start + lane, other_length, feature, features)
        acc = tl.dot(shares, others, acc, out_dtype=tl.float64)
        masses += shares
    points = _points(own + pair * own_size * features, at, length, feature, features)
    result = (tl.sum(masses, 1)[:, None] * points - acc).to(tl.float32) * (2 * tl.load(grad_costs + pair))
    tl.store(
        grad + (pair * own_size + at[:, None]) * features + feature[None, :],
        tl.where((at < length)[:, None], result, 0),
        (at < own_size)[:, None] & (feature < features)[None, :],
    )
