"""Small calls of the public kernels as one prepared launch each. Where one returns None, `by_hand` goes on."""

import torch
from torch import Tensor

from ceiling_scout.kernels.common.activations import ACTIVATIONS
from ceiling_scout.kernels.common.linear_operands import check_linear, is_half
from ceiling_scout.kernels.ops.bsr_matmul import op as bsr_op
from ceiling_scout.kernels.ops.gather_scatter import launch as gather_scatter_launch
from ceiling_scout.kernels.ops.gather_scatter import op as gather_scatter_op
from ceiling_scout.kernels.runtime import small
from ceiling_scout.kernels.runtime.device import can_launch, next_power_of_two
from ceiling_scout.kernels.runtime.prepared import Launch, prepared

_BLOCK = 1024  # values for a program of an elementwise kernel
_MAX_NORM_WIDTH = 8192
_TILE = 32, 32, 128  # of a linear layer: tokens, outputs and inputs
# With no split-K, a deeper or larger GEMM would take the GPU longer than the library takes the host.
_MAX_INPUTS, _MAX_WEIGHTS_READ = 4096, 2**23


@prepared
def gated_act(gate: Tensor, up: Tensor, activation: str) -> Launch | None:
    if not (can_launch(gate) and small.is_like(up, gate) and activation in ACTIVATIONS):
        return None
    from ceiling_scout.kernels.ops.gated_act.kernel import gated_act_forward

    scalars = (0, 0, gate.numel(), 0, activation, _BLOCK, "")
    return Launch(gated_act_forward, (-(-gate.numel() // _BLOCK), 1), scalars, tuple(gate.shape), gate.dtype)


@prepared
def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool,
    activation: str | None,
) -> Launch | None:  # fmt: skip
    width = x.shape[-1]
    are_rows = all(each is None or each.shape == (width,) for each in (weight, bias))
    fits = are_rows and width <= _MAX_NORM_WIDTH and small.is_like(residual, x) and activation in (None, *ACTIVATIONS)
    if not (fits and eps >= 0 and can_launch(x, weight, bias)):
        return None
    from ceiling_scout.kernels.ops.norm.kernel import norm_forward

    rows, block_n = x.numel() // width, next_power_of_two(width)
    block_m = max(1, _BLOCK // block_n)
    scalars = (None, None, width, width, rows, float(eps), width, block_n, block_m, bool(rms), activation or "", None)
    return Launch(norm_forward, (-(-rows // block_m), 1), scalars, tuple(x.shape), x.dtype)


@prepared
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, up: Tensor | None, up_bias: Tensor | None, residual: Tensor | None,
    activation: str | None, dtype: torch.dtype | None,
) -> Launch | None:  # fmt: skip
    (outputs, inputs), (block_m, block_n, _) = weight.shape, _TILE
    shape = (*x.shape[:-1], outputs)
    shapes = ((weight, weight.shape), (up, weight.shape), (bias, (outputs,)), (up_bias, (outputs,)), (residual, shape))
    agree = all(each is None or (each.shape == right and each.dtype == x.dtype) for each, right in shapes)
    if not (agree and x.shape[-1] == inputs and is_half(x) and can_launch(x, weight)) or small.is_autocast():
        return None
    strips = -(-(tokens := x.numel() // inputs) // block_m)
    if inputs > _MAX_INPUTS or strips * weight.numel() > _MAX_WEIGHTS_READ or activation not in (None, *ACTIVATIONS):
        return None
    from ceiling_scout.kernels.ops.small_linear.kernel import small_linear

    scalars = (tokens, inputs, outputs, activation or "", *_TILE)
    return Launch(small_linear, (-(-outputs // block_n), strips), scalars, shape, dtype or x.dtype)


@prepared
def bsr_matmul(
    x: Tensor, values: Tensor, bias: Tensor | None, by_row: Tensor, shape: tuple[int, int], places: torch.Size
) -> Launch | None:
    side = values.shape[-1]
    down, across = (-(-size // side) for size in shape)
    is_whole = values.shape == (*places, side, side) and by_row.shape == (down, across + 2, 2)
    check_linear(x, values, shape, bias)
    is_served = is_whole and bsr_op.is_supported(x, values, shape)
    return bsr_op.small_launch(x, by_row, shape[0], side) if is_served else None


@prepared
def gather_scatter(
    x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, own: None, amax: None, size: int, reduce: str,
    is_sorted: bool,
) -> Launch | None:  # fmt: skip
    gather_scatter_op.check(x, source, target, weight, size, reduce)
    if not gather_scatter_op.is_supported(x, source, weight, size):
        return None
    dtype = gather_scatter_op.result_dtype(x, weight)
    return gather_scatter_launch.scan(reduce, x, len(source), size, 1, dtype, bool(is_sorted))
