"""The same kernel as a channels-last convolution (implicit GEMM), which starts its sums from the bias and residual."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ceiling_scout.kernels.ops.gemm_epilogue import launch
from ceiling_scout.kernels.ops.gemm_epilogue.heuristic import BLOCK_K, Epilogue, Tiling

MAX_TAPS, MAX_STRIDE = 16, 8  # each way, within what TMA's im2col mode can count
MIN_IMAGE_BYTES = 2**17  # some drivers encode the tensor map of a smaller batch wrongly


class Convolution(NamedTuple):
    x_shape: Sequence[int]
    weight_shape: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @property
    def out_size(self) -> list[int]:
        sides = zip(self.x_shape[2:], self.weight_shape[2:], self.stride, self.padding, strict=True)
        return [(size + 2 * padding - taps) // stride + 1 for size, taps, stride, padding in sides]

    @property
    def gemm_shape(self) -> tuple[int, int, int]:
        return self.x_shape[0] * math.prod(self.out_size), self.weight_shape[0], math.prod(self.weight_shape[1:])


def tiling_for(
    conv: Convolution, dtype: torch.dtype, device: torch.device, addends: int, *, for_any_m: bool = False
) -> Tiling | None:
    """None where cuDNN is to do the work. `addends` counts the bias and the residual."""
    fits = (
        dtype in launch.DTYPES
        and (conv.groups, *conv.dilation) == (1, 1, 1)
        and conv.x_shape[1] % BLOCK_K == 0
        and max(conv.stride) <= MAX_STRIDE
        and all(padding < taps <= MAX_TAPS for padding, taps in zip(conv.padding, conv.weight_shape[2:], strict=True))
        and math.prod(conv.x_shape) * dtype.itemsize >= MIN_IMAGE_BYTES
    )
    return launch.tiling_for(_epilogue(dtype), *conv.gemm_shape, addends, device, for_any_m=for_any_m) if fits else None


def convolve(
    conv: Convolution, tiling: Tiling, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    pixels, filters, added = (
        None if each is None else each.permute(0, 2, 3, 1).contiguous() for each in (x, weight, residual)
    )
    assert pixels is not None and filters is not None
    pairs = conv.x_shape[2:], conv.out_size, conv.weight_shape[2:], conv.stride, conv.padding
    sizes = [*conv.x_shape[:2], *(value for pair in pairs for value in reversed(pair))]
    y = torch.empty(
        (len(x), len(weight), *conv.out_size), dtype=x.dtype, device=x.device, memory_format=torch.channels_last
    )
    operands = launch.Operands(pixels, filters.flatten(1), bias, residual=added)
    launch.launch_into([y], _epilogue(x.dtype), tiling, operands, conv.gemm_shape, (ctypes.c_int * len(sizes))(*sizes))
    return y


def _epilogue(dtype: torch.dtype) -> Epilogue:
    return Epilogue(launch.DTYPES[dtype], None, convolves=True)
