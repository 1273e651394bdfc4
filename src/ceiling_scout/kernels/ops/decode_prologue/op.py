"""What a decode step computes ahead of its layers, in two launches. As models write it, it takes two dozen."""

import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.device import next_power_of_two
from ceiling_scout.kernels.runtime.library import define_op

NO_WINDOW = 2**31 - 1
BLOCK = 256


def _allocate_mask(padding: Tensor, *_: object) -> Tensor:
    return padding.new_empty((padding.shape[0], 1, 1, padding.shape[1]), dtype=torch.bool)


def _launch_mask(padding: Tensor, position: Tensor, window: int) -> Tensor:
    from ceiling_scout.kernels.ops.decode_prologue import kernel

    mask, (rows, capacity) = _allocate_mask(padding), padding.shape
    kernel.decode_mask[-(-capacity // BLOCK), rows](padding.contiguous(), position, mask, capacity, window, BLOCK)
    return mask


def _allocate_tables(positions: Tensor, _: Tensor, width: int, __: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    cos = positions.new_empty((*positions.shape, width), dtype=dtype)
    return cos, torch.empty_like(cos)


def _launch_tables(
    positions: Tensor, frequencies: Tensor, width: int, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    from ceiling_scout.kernels.ops.decode_prologue import kernel

    tables = _allocate_tables(positions, frequencies, width, scale, dtype)
    kernel.rotary_tables[(positions.numel(),)](
        positions.contiguous(), frequencies.contiguous(), *tables, scale, len(frequencies), width,
        next_power_of_two(width),
    )  # fmt: skip
    return tables


# The keys that `padding` keeps, from `position` back through `window` of them.
decode_mask = define_op(
    "decode_mask(Tensor padding, Tensor position, int window) -> Tensor", _launch_mask, _allocate_mask
)
# The cosines and sines of positions x frequencies, repeated to `width`.
rotary_tables = define_op(
    "rotary_tables(Tensor positions, Tensor frequencies, int width, float scale, ScalarType dtype) -> (Tensor, Tensor)",
    _launch_tables,
    _allocate_tables,
)
