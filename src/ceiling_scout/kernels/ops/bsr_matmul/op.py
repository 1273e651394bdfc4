"""A linear layer whose weight is sparse in square blocks."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.kernels.common.linear_operands import aligned_rows, check_linear, is_half
from ceiling_scout.kernels.common.transpose import transposed_copy
from ceiling_scout.kernels.ops.bsr_matmul.format import BlockSparse, blocks_at
from ceiling_scout.kernels.runtime import small
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.kernels.runtime.device import as_rows, can_launch, num_sms, tma_descriptor
from ceiling_scout.kernels.runtime.gluon_route import GluonRoute
from ceiling_scout.kernels.runtime.library import define_op, needs_grad, refuse_second_derivative
from ceiling_scout.kernels.runtime.prepared import Launch

FEW_TOKENS = 128
_GLUON_BLOCK_M, _GLUON_GROUP_M, _GLUON_STAGES = 256, 4, {64: 5, 128: 4}  # stages by block
_SMALL_BLOCK_M, _READS_PER_VALUE = 32, 16  # a weight in L2 is read that much faster than a value is passed over
_MIN_FILL = 0.94
_MIN_GRADIENT_BLOCK = 64  # smaller ones reuse so little of what they load that the dense GEMM is quicker


def bsr_matmul(x: Tensor, weight: BlockSparse, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight from `pack_blocks`. `x`, `weight.values` and `bias` get gradients."""
    _check(x, weight, bias)
    if not is_supported(x, weight.values, weight.shape):
        return reference(x, weight, bias)
    return _matmul(
        x, weight.values, bias, weight.by_row, weight.by_column, weight.places, weight.shape[0],
        weight.values.shape[-1], False,
    )  # fmt: skip


def bsr_matmul_unpacked(
    x: Tensor, weight: Tensor, bias: Tensor | None, by_row: Tensor, by_column: Tensor, block: int, transposed: bool
) -> Tensor:
    """The same with no packed copy: the listed blocks are read where they lie in `weight`. `x @ weight` if transposed.

    The weight's gradient is right only in those blocks, so a weight that learns must be masked.
    """
    return _matmul(x, weight, bias, by_row, by_column, None, weight.shape[transposed], block, transposed)


def reference(x: Tensor, weight: BlockSparse, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight.to_dense(), bias)


def is_supported(x: Tensor, values: Tensor, shape: tuple[int, ...]) -> bool:
    """TMA needs rows of whole 16 bytes."""
    return can_launch(x, values) and is_half(x) and catalog.is_aligned(shape[0]) and catalog.is_aligned(shape[1])


class Config(NamedTuple):
    block_m: int  # tokens in a tile
    num_warps: int
    num_stages: int
    group_m: int = 4  # strips of tokens that are scheduled together
    bundled: int = 1  # rows of blocks for one program, at most
    swap_ab: bool = False  # swap A and B, so that the tokens are the wide side of each wgmma
    transpose_x: bool = False  # pays for a transposed copy, to read whole cache lines where a block is narrower


def _configs(block: int, few_tokens: bool) -> list[Config]:
    if few_tokens:
        return [Config(64, 4, 5), Config(64, 4, 2)]
    if block == 16:
        return [Config(512, 4, 3, 2, transpose_x=True), Config(256, 4, 4, transpose_x=True), Config(256, 4, 4)]
    if block == 32:
        return [Config(256, 4, 3), Config(128, 4, 4, 8)]
    wide = Config(256, 4, 5, swap_ab=True) if block == 64 else Config(256, 8, 4, swap_ab=True)
    bundles = [wide._replace(group_m=group_m, bundled=bundled) for bundled in (4, 2, 1, 8) for group_m in (4, 8)]
    return [*bundles, Config(128, 4, 3, 8), Config(128, 4, 2, 8)]


def _bundled(limit: int, lines: int, strips: int, device: torch.device) -> int:
    """Bundles take about equally long, so they pay only if their last wave fills the GPU."""
    for bundled in (size for size in (8, 4, 2) if size <= limit and lines % size == 0):
        waves = lines // bundled * strips / num_sms(device)
        if waves >= _MIN_FILL * math.ceil(waves):
            return bundled
    return 1


_TUNER = Autotuner("bsr_matmul", _configs, __file__)
_ROUTE = GluonRoute("bsr_matmul", __file__)


def _allocate(
    x: Tensor, values: Tensor, bias: Tensor | None, table: Tensor, outputs: int, block: int, transposed: bool
) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


def _launch(
    x: Tensor, values: Tensor, bias: Tensor | None, table: Tensor, outputs: int, block: int, transposed: bool
) -> Tensor:
    if values.ndim == 3 and not transposed and is_small(x, values):
        dense = (None if each is None else each.contiguous() for each in (x, values, bias, table))
        return small_launch(x, table, outputs, block)(*dense)
    from ceiling_scout.kernels.ops.bsr_matmul.kernel import bsr_gemm

    rows, weights, block_k = aligned_rows(x), aligned_rows(values), min(block, 64)
    bias, table = None if bias is None else bias.contiguous(), table.contiguous()
    weight_tile = [block_k, block] if transposed else [block, block_k]

    def run_gluon(y: Tensor) -> None:
        from ceiling_scout.kernels.ops.bsr_matmul.kernel_sm90 import bsr_gemm

        strips = -(-len(rows) // _GLUON_BLOCK_M)
        bsr_gemm[(min(len(table) * strips, num_sms(x.device)),)](
            tma_descriptor(rows, [_GLUON_BLOCK_M, block_k], True), tma_descriptor(weights, weight_tile, True),
            tma_descriptor(y.view(-1, outputs), [_GLUON_BLOCK_M // 2, block], True),
            bias, table, len(table), table.shape[1], strips, _GLUON_GROUP_M, block, _GLUON_BLOCK_M,
            _GLUON_STAGES[block], values.ndim == 3, transposed, num_warps=block // 16,
        )  # fmt: skip

    def run(y: Tensor, config: Config) -> None:
        block_m, subtile = config.block_m, config.block_m * block >= 2**14
        strips = -(-len(rows) // block_m)
        bundled = _bundled(config.bundled, len(table), strips, x.device)
        half = [block_m // 2, block] if config.swap_ab else [block_m, block // 2]
        x_tiles = (transposed_copy(rows), [block_k, block_m]) if config.transpose_x else (rows, [block_m, block_k])
        bsr_gemm[(len(table) // bundled * strips,)](
            tma_descriptor(*x_tiles), tma_descriptor(weights, weight_tile),
            tma_descriptor(y.view(-1, outputs), half if subtile else [block_m, block]),
            bias, table, len(table) // bundled, bundled, table.shape[1], strips, config.group_m,
            block, block_m, block_k, values.ndim == 3, transposed, config.transpose_x, config.swap_ab, subtile,
            num_warps=config.num_warps, num_stages=config.num_stages,
        )  # fmt: skip

    def launch(use_gluon: bool) -> Tensor:
        y = _allocate(x, values, bias, table, outputs, block, transposed)
        if use_gluon:
            run_gluon(y)
        else:
            _TUNER.run(x.device, (block, len(rows) <= FEW_TOKENS), partial(run, y))
        return y

    if block not in _GLUON_STAGES or len(rows) <= FEW_TOKENS:
        return launch(False)
    variant = (x.dtype, block, values.ndim, transposed, bias is None)
    return _ROUTE.run(x.device, variant, len(rows) * values.numel(), launch)


def is_small(x: Tensor, values: Tensor) -> bool:
    """By the weights that its tiles of tokens read."""
    return small.is_small(values, -(-x.numel() // x.shape[-1] // _SMALL_BLOCK_M) / _READS_PER_VALUE)


def small_launch(x: Tensor, table: Tensor, outputs: int, block: int) -> Launch:
    """It takes x, the values, the bias and the table, all contiguous."""
    from ceiling_scout.kernels.ops.bsr_matmul.kernel import bsr_gemm_small

    tokens, (lines, pairs, _) = x.numel() // x.shape[-1], table.shape
    scalars = (tokens, pairs, x.shape[-1], outputs, block, _SMALL_BLOCK_M)
    return Launch(bsr_gemm_small, (lines, -(-tokens // _SMALL_BLOCK_M)), scalars, (*x.shape[:-1], outputs), x.dtype)


def _allocate_gradient(rows: Tensor, columns: Tensor, values: Tensor, by_row: Tensor, block: int) -> Tensor:
    return values.new_empty(values.shape)


def _launch_gradient(rows: Tensor, columns: Tensor, values: Tensor, by_row: Tensor, block: int) -> Tensor:
    from ceiling_scout.kernels.ops.bsr_matmul.kernel import bsr_weight_gradient

    is_packed = values.ndim == 3
    grad = values.new_empty(values.shape) if is_packed else values.new_zeros(values.shape)
    rows, columns, pairs = aligned_rows(rows), aligned_rows(columns), by_row.shape[1]
    bsr_weight_gradient[(len(by_row) * (pairs - 2),)](
        tma_descriptor(rows, [64, block]), tma_descriptor(columns, [64, block]),
        tma_descriptor(as_rows(grad), [block, block]), by_row.contiguous(), pairs, len(rows), block, 64, is_packed,
        num_warps=4, num_stages=3,
    )  # fmt: skip
    return grad


_op = define_op(
    "bsr_matmul(Tensor x, Tensor values, Tensor? bias, Tensor table, SymInt outputs, int block, bool transposed)"
    " -> Tensor",
    _launch,
    _allocate,
)
_gradient_op = define_op(
    "bsr_weight_gradient(Tensor rows, Tensor columns, Tensor values, Tensor by_row, int block) -> Tensor",
    _launch_gradient,
    _allocate_gradient,
)


def _matmul(
    x: Tensor, values: Tensor, bias: Tensor | None, by_row: Tensor, by_column: Tensor, places: Tensor | None,
    outputs: int, block: int, transposed: bool,
) -> Tensor:  # fmt: skip
    if needs_grad(x, values, bias):
        return _Matmul.apply(x, values, bias, by_row, by_column, places, outputs, block, transposed)
    return _op(x, values, bias, by_column if transposed else by_row, outputs, block, transposed)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, values: Tensor, bias: Tensor | None, by_row: Tensor, by_column: Tensor,
        places: Tensor | None, outputs: int, block: int, transposed: bool,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(x if values.requires_grad else None, values, by_row, by_column, places)
        ctx.inputs, ctx.block, ctx.transposed = x.shape[-1], block, transposed
        return _op(x, values, bias, by_column if transposed else by_row, outputs, block, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("bsr_matmul")
        x, values, by_row, by_column, places = ctx.saved_tensors
        grad_x = grad_values = grad_bias = None
        if ctx.needs_input_grad[0]:
            table = by_row if ctx.transposed else by_column
            grad_x = _op(grad, values, None, table, ctx.inputs, ctx.block, not ctx.transposed)
        if ctx.needs_input_grad[1]:
            rows, columns = (x, grad) if ctx.transposed else (grad, x)
            if ctx.block >= _MIN_GRADIENT_BLOCK:
                grad_values = _gradient_op(rows, columns, values, by_row, ctx.block)
            else:
                whole = rows.reshape(-1, rows.shape[-1]).T @ columns.reshape(-1, columns.shape[-1])
                grad_values = whole if places is None else blocks_at(whole, places, ctx.block)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0)
        return grad_x, grad_values, grad_bias, None, None, None, None, None, None


def _check(x: Tensor, weight: BlockSparse, bias: Tensor | None) -> None:
    if not isinstance(weight, BlockSparse):
        raise ValueError(f"weight must come from pack_blocks(weight, block), not be a {type(weight).__name__}.")
    values, (outputs, inputs) = weight.values, weight.shape
    side, grid = (shape := values.shape)[-1], (weight.by_row.shape[0], weight.by_column.shape[0])
    if shape != (weight.places.shape[0], side, side) or grid != (-(-outputs // side), -(-inputs // side)):
        raise ValueError(f"weight.values of shape {tuple(values.shape)} are not the blocks that pack_blocks found.")
    if weight.by_row.device != values.device:
        raise ValueError(f"weight was packed on {weight.by_row.device}. Pack it again on {values.device}.")
    check_linear(x, values, weight.shape, bias)
