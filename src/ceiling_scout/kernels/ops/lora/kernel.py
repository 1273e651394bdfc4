"""The thin GEMMs of low-rank adapters. Each kernel takes all the products that one wide matrix is part of.

A program holds BLOCK_N columns, and a share of the tiles of rows. So a sum over columns comes out in one
part for each block of columns, a sum over rows in one for each program of a block, and `sum_parts` adds them.
Narrow tensors are [layer, row, rank].
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.activations_kernel import activate, activate_grad
from ceiling_scout.kernels.ops.attention.dropout import random_words, rng_stream


@triton.jit
def _is_kept(stream, threshold, top, left, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    columns = tl.arange(0, BLOCK_N)[None, :]
    words = random_words(stream, tl.cast(top, tl.int32), left, tl.arange(0, BLOCK_M)[:, None], columns)
    return tl.where(columns & 1 == 0, words & 0xFFFF, words >> 16).to(tl.int32) >= threshold


@triton.jit(do_not_specialize=["stream", "threshold", "rows"])
def dropout_mask(Kept, Seed, stream, threshold, rows, width, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    top, left = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    offset, mask = _tile(top, rows, left + tl.arange(0, BLOCK_N), width, BLOCK_M)
    tl.store(Kept + offset, _is_kept(rng_stream(Seed, stream), threshold, top, left, BLOCK_M, BLOCK_N), mask)


@triton.jit
def _tile(top, rows, column, width, BLOCK_M: tl.constexpr):
    """The offsets and the mask of some rows of a dense matrix."""
    row = top + tl.arange(0, BLOCK_M)[:, None]
    return row.to(tl.int64) * width + column[None, :], (row < rows) & (column[None, :] < width)


@triton.jit
def _up_block(Up, scale, left, width, Like, RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr):
    offset, mask = _tile(left, width, tl.arange(0, BLOCK_R), RANK, BLOCK_N)
    return (tl.load(Up + offset, mask, 0).to(tl.float32) * scale).to(Like.dtype.element_ty)


@triton.jit
def _down_block(Downs, column, width, Like, RANK: tl.constexpr, BLOCK_R: tl.constexpr):
    """The first matrices of all the layers, one above the other."""
    block = tl.zeros((BLOCK_R, column.shape[0]), Like.dtype.element_ty)
    for layer in tl.static_range(len(Downs)):
        rank = tl.arange(0, BLOCK_R)[:, None] - layer * RANK
        mask = (rank >= 0) & (rank < RANK) & (column[None, :] < width)
        block += tl.load(Downs[layer] + rank * width + column[None, :], mask, 0).to(block.dtype)
    return block


@triton.jit(do_not_specialize=["streams", "threshold", "rows"])
def down_products(
    X, Downs, Seed, GradNarrow, GradX, Parts, streams, threshold, rows, width,
    RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Parts of dropout(X) @ Down.T. Given that one's gradient: parts of Down's, and perhaps X's.

    Layer i takes the random stream `streams + i`.
    """
    LAYERS: tl.constexpr = len(Downs)
    left, rank = tl.program_id(0) * BLOCK_N, tl.arange(0, BLOCK_R)
    column, owner = left + tl.arange(0, BLOCK_N), rank // RANK
    down = _down_block(Downs, column, width, X, RANK, BLOCK_R)
    grad_down = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    for top in tl.range(tl.program_id(1) * BLOCK_M, rows, tl.num_programs(1) * BLOCK_M, num_stages=STAGES):
        offset, mask = _tile(top, rows, column, width, BLOCK_M)
        row = top + tl.arange(0, BLOCK_M)[:, None]
        narrow_offset = (owner[None, :].to(tl.int64) * rows + row) * RANK + rank[None, :] % RANK
        narrow_mask = (row < rows) & (rank[None, :] < LAYERS * RANK)
        x = tl.load(X + offset, mask, 0)
        narrow, grad_x = tl.zeros((BLOCK_M, BLOCK_R), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if GradNarrow is not None:
            grad_narrow = tl.load(GradNarrow + narrow_offset, narrow_mask, 0)
        for layer in tl.static_range(1 if Seed is None else LAYERS):
            read = x
            if Seed is not None:
                is_kept = _is_kept(rng_stream(Seed, streams + layer), threshold, top, left, BLOCK_M, BLOCK_N)
                read = tl.where(is_kept, x, tl.zeros_like(x))
            if GradNarrow is None:
                product = tl.dot(read, down.T)
                narrow = product if Seed is None else tl.where(owner[None, :] == layer, product, narrow)
            else:
                own = grad_narrow
                if Seed is not None:
                    own = tl.where(owner[None, :] == layer, grad_narrow, tl.zeros_like(grad_narrow))
                grad_down = tl.dot(read.T, own, grad_down)
                if GradX is not None:
                    product = tl.dot(own, down)
                    grad_x = product if Seed is None else grad_x + tl.where(is_kept, product, 0)
        if GradNarrow is None:
            tl.store(Parts + tl.program_id(0).to(tl.int64) * rows * LAYERS * RANK + narrow_offset, narrow, narrow_mask)
        elif GradX is not None:
            tl.store(GradX + offset, grad_x, mask)
    if GradNarrow is not None:
        offset, mask = _tile(0, LAYERS * RANK, column, width, BLOCK_R)
        tl.store(Parts + tl.program_id(1) * LAYERS * RANK * width + offset, grad_down.T, mask)


@triton.jit
def _pick(values, layer):
    value = values[0]
    for other in tl.static_range(1, len(values)):
        if layer == other:
            value = values[other]
    return value


@triton.jit(do_not_specialize=["rows"])
def up_products(
    Wides, Ups, Biases, Narrow, NarrowParts, UpParts, widths, scales, rows,
    RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Wide = Narrow @ Up.T * scale + Bias, for each layer. With parts to fill, Wide holds that one's gradient."""
    block, layer = tl.program_id(0), 0
    for before in tl.static_range(len(Wides) - 1):
        blocks = tl.cdiv(widths[before], BLOCK_N)
        is_past = (layer == before) & (block >= blocks)
        block, layer = tl.where(is_past, block - blocks, block), layer + is_past.to(tl.int32)
    Wide, width, scale = _pick(Wides, layer), _pick(widths, layer), _pick(scales, layer)
    column, rank = block * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_R)
    up = _up_block(_pick(Ups, layer), scale, block * BLOCK_N, width, Wide, RANK, BLOCK_R, BLOCK_N)
    Narrow += tl.cast(layer, tl.int64) * rows * RANK
    if UpParts is not None:
        NarrowPart = _pick(NarrowParts, layer) + block.to(tl.int64) * rows * RANK
    if Biases is not None:
        bias = tl.load(_pick(Biases, layer) + column, column < width).to(tl.float32)[None, :]
    grad_up = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    for top in tl.range(tl.program_id(1) * BLOCK_M, rows, tl.num_programs(1) * BLOCK_M, num_stages=STAGES):
        offset, mask = _tile(top, rows, column, width, BLOCK_M)
        narrow_offset, narrow_mask = _tile(top, rows, rank, RANK, BLOCK_M)
        narrow = tl.load(Narrow + narrow_offset, narrow_mask, 0)
        if UpParts is None:
            update = tl.dot(narrow, up.T)
            tl.store(Wide + offset, update if Biases is None else update + bias, mask)
        else:
            grad = tl.load(Wide + offset, mask, 0)
            tl.store(NarrowPart + narrow_offset, tl.dot(grad, up), narrow_mask)
            grad_up = tl.dot(grad.T, narrow, grad_up)
    if UpParts is not None:
        offset, mask = _tile(block * BLOCK_N, width, rank, RANK, BLOCK_N)
        tl.store(_pick(UpParts, layer) + tl.program_id(1) * width * RANK + offset, grad_up * scale, mask)


@triton.jit(do_not_specialize=["stream", "threshold", "rows"])
def gated_products(
    Factors, Ups, Narrow, Down, Seed, Hidden, GradNarrow, Grads, NarrowParts, UpParts, DownParts, scales, stream,
    threshold, rows, width,
    ACTIVATION: tl.constexpr, RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """The middle of a gated MLP. The two Factors lack their adapters' updates, which are added here.

    Forward: Hidden = activation(gate) * value, and parts of dropout(Hidden) @ Down.T. Given the gradient of that,
    Hidden holds the rest of its own. Then come the Grads of the factors, and parts of those of Narrow, Ups and Down.
    """
    left, rank = tl.program_id(0) * BLOCK_N, tl.arange(0, BLOCK_R)
    column, layer_size = left + tl.arange(0, BLOCK_N), rows.to(tl.int64) * RANK
    gate_up = _up_block(Ups[0], scales[0], left, width, Hidden, RANK, BLOCK_R, BLOCK_N)
    value_up = _up_block(Ups[1], scales[1], left, width, Hidden, RANK, BLOCK_R, BLOCK_N)
    down = _down_block((Down,), column, width, Hidden, RANK, BLOCK_R)
    grad_gate_up = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    grad_value_up, grad_down = grad_gate_up, grad_gate_up
    for top in tl.range(tl.program_id(1) * BLOCK_M, rows, tl.num_programs(1) * BLOCK_M, num_stages=STAGES):
        offset, mask = _tile(top, rows, column, width, BLOCK_M)
        narrow_offset, narrow_mask = _tile(top, rows, rank, RANK, BLOCK_M)
        part_offset = tl.program_id(0) * layer_size + narrow_offset
        gate_narrow = tl.load(Narrow + narrow_offset, narrow_mask, 0)
        value_narrow = tl.load(Narrow + layer_size + narrow_offset, narrow_mask, 0)
        gate = tl.dot(gate_narrow, gate_up.T, tl.load(Factors[0] + offset, mask, 0).to(tl.float32))
        value = tl.dot(value_narrow, value_up.T, tl.load(Factors[1] + offset, mask, 0).to(tl.float32))
        activated = activate(gate, ACTIVATION, False)
        hidden = (activated * value).to(down.dtype)
        if GradNarrow is None:
            tl.store(Hidden + offset, hidden, mask)
        if Seed is not None:
            is_kept = _is_kept(rng_stream(Seed, stream), threshold, top, left, BLOCK_M, BLOCK_N)
            hidden = tl.where(is_kept, hidden, tl.zeros_like(hidden))
        if GradNarrow is None:
            tl.store(NarrowParts[0] + part_offset, tl.dot(hidden, down.T), narrow_mask)
        else:
            grad_narrow = tl.load(GradNarrow + narrow_offset, narrow_mask, 0)
            grad_down = tl.dot(hidden.T, grad_narrow, grad_down)
            grad = tl.load(Hidden + offset, mask, 0).to(tl.float32)
            if Seed is None:
                grad = tl.dot(grad_narrow, down, grad)
            else:
                grad += tl.where(is_kept, tl.dot(grad_narrow, down), 0)
            grad_value = (grad * activated).to(down.dtype)
            grad_gate = (grad * value * activate_grad(gate, ACTIVATION, False)).to(down.dtype)
            tl.store(Grads[0] + offset, grad_gate, mask)
            tl.store(Grads[1] + offset, grad_value, mask)
            tl.store(NarrowParts[0] + part_offset, tl.dot(grad_gate, gate_up), narrow_mask)
            tl.store(NarrowParts[1] + part_offset, tl.dot(grad_value, value_up), narrow_mask)
            grad_gate_up = tl.dot(grad_gate.T, gate_narrow, grad_gate_up)
            grad_value_up = tl.dot(grad_value.T, value_narrow, grad_value_up)
    if GradNarrow is not None:
        part = tl.program_id(1) * width * RANK
        offset, mask = _tile(left, width, rank, RANK, BLOCK_N)
        tl.store(UpParts[0] + part + offset, grad_gate_up * scales[0], mask)
        tl.store(UpParts[1] + part + offset, grad_value_up * scales[1], mask)
        down_offset, down_mask = _tile(0, RANK, column, width, BLOCK_R)
        tl.store(DownParts + part + down_offset, grad_down.T, down_mask)


@triton.jit
def _sum_block(Parts, Sum, shape, block, BLOCK_P: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the block's number among those of the tensors that follow."""
    count, size = shape[0] // 16, shape[1] // 16 * 8
    blocks = tl.cdiv(size, BLOCK)
    if (block >= 0) & (block < blocks):
        index = block * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, count, BLOCK_P):
            offset, mask = _tile(first, count, index, size, BLOCK_P)
            total += tl.sum(tl.load(Parts + offset, mask, 0).to(tl.float32), 0)
        tl.store(Sum + index, total, index < size)
    return block - blocks


@triton.jit
def sum_parts(
    Parts, Sums, shapes, NARROW_P: tl.constexpr, NARROW: tl.constexpr, WIDE_P: tl.constexpr, WIDE: tl.constexpr
):
    """For several tensors. Narrow ones have many parts, in 16 bits, and so another tile than the others.

    A shape holds the number of parts and an eighth of a part's size, both times 16. So scaled, all are alike to Triton,
    which would else compile again for each mix of their divisors.
    """
    block = tl.program_id(0)
    for which in tl.static_range(len(Parts)):
        if Parts[which].dtype.element_ty == tl.float32:
            block = _sum_block(Parts[which], Sums[which], shapes[which], block, WIDE_P, WIDE)
        else:
            block = _sum_block(Parts[which], Sums[which], shapes[which], block, NARROW_P, NARROW)
