"""The formats of `costs.quantized` on torch tensors, bit for bit, on any device.

Every divisor is a tensor: CUDA multiplies by the reciprocal of a plain number, which rounds differently.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ceiling_scout.costs.quantized import elements
from ceiling_scout.costs.quantized.elements import E2M1, E4M3, FloatFormat, bits_of, exponent_of
from ceiling_scout.costs.quantized.schemes import SCHEMES

MIN_SCALE = torch.finfo(torch.float32).tiny  # for groups of zeros

_INT4_STEPS = 15
_FITTING_ROUNDS = 8
_E8M0_RANGE = 127
_FP32_MANTISSA_BITS = 23


class Groups(NamedTuple):
    codes: Tensor  # uint8, shaped as the matrix
    scales: Tensor  # float32, one a group; for NVFP4, the inner level
    offsets: Tensor | None = None


def quantize_groups(matrix: Tensor, name: str, tensor_amax: Tensor, importance: Tensor | None = None) -> Groups:
    """For finite float32 that holds whole groups. INT4's ranges are fitted to the columns' `importance`, if given."""
    scheme, (rows, columns) = SCHEMES[name], matrix.shape
    height, width = scheme.group[0], scheme.group[1] or columns
    groups = matrix.view(rows // height, height, columns // width, width)
    if scheme.floats is None:
        offsets = groups.amin((1, 3), keepdim=True).bfloat16().float()
        scales = fitted_scales(groups.amax((1, 3), keepdim=True) - offsets, _INT4_STEPS).bfloat16().float()
        if importance is not None:
            scales, offsets = _fitted_ranges(groups, scales, offsets, importance.view(1, 1, -1, width))
        steps = torch.minimum((groups - offsets).clamp_min(0), _INT4_STEPS * scales) / scales
        return Groups(steps.round().to(torch.uint8).view_as(matrix), scales[:, 0, :, 0], offsets[:, 0, :, 0])
    element, amax = scheme.floats[0], groups.abs().amax((1, 3), keepdim=True)
    if name == "nvfp4":
        outer = nvfp4_outer_scale(tensor_amax)
        scales = decode(encode(amax / (E2M1.largest * outer), E4M3), E4M3).clamp_min(E4M3.least)
        divisors = scales * outer
    else:
        scales = divisors = mx_scales(amax, name) if name.startswith("mx") else fitted_scales(amax, element.largest)
    return Groups(encode(groups / divisors, element).view_as(matrix), scales[:, 0, :, 0])


def _fitted_ranges(groups: Tensor, scales: Tensor, offsets: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """In turns: round to the grid, then fit the grid to those codes by weighted least squares. The best one stays."""
    share, first = importance / importance.sum(3, keepdim=True), scales
    mean = (groups * share).sum(3, keepdim=True)
    weighted, best = (groups - mean).mul_(share), torch.stack([torch.full_like(scales, math.inf), scales, offsets])
    for _ in range(_FITTING_ROUNDS):
        steps = (groups - offsets).div_(scales)
        codes = steps.round().clamp_(0, _INT4_STEPS)
        error = steps.sub_(codes).square_().mul_(share).sum(3, keepdim=True) * (scales / first).square()
        best = torch.where(error < best[0], torch.stack([error, scales, offsets]), best)
        mean_code = (codes * share).sum(3, keepdim=True)
        covariance = (codes.sub_(mean_code) * weighted).sum(3, keepdim=True)
        slope = covariance / codes.square_().mul_(share).sum(3, keepdim=True)
        slope = slope.clamp(first / 2, first * 1.5).clamp_min(MIN_SCALE)  # the layout has that much room
        scales = torch.where(slope.isnan(), scales, slope).bfloat16().float()
        offsets = (mean - scales * mean_code).bfloat16().float()
    return best[1], best[2]


def fitted_scales(amax: Tensor, largest: float) -> Tensor:
    return (amax / amax.new_full((), largest)).clamp_min(MIN_SCALE)


def nvfp4_outer_scale(tensor_amax: Tensor) -> Tensor:
    return fitted_scales(tensor_amax, E2M1.largest * E4M3.largest)


def mx_scales(amax: Tensor, name: str) -> Tensor:
    largest = element_of(name).largest
    fraction, exponent = torch.frexp(amax)
    exponent = exponent - 1 - exponent_of(largest)
    if name.endswith("-up"):
        exponent = exponent + (fraction > math.frexp(largest)[0])
    biased = exponent.clamp(-_E8M0_RANGE, _E8M0_RANGE) + _E8M0_RANGE
    return (biased << _FP32_MANTISSA_BITS).view(torch.float32).clamp_min(2.0**-_E8M0_RANGE)


def element_of(name: str) -> FloatFormat:
    floats = SCHEMES[name].floats
    assert floats is not None
    return floats[0]


def encode(values: Tensor, element: FloatFormat) -> Tensor:
    """Looks each float32 up by its top 16 bits. A sticky last bit stands for the rest, so that ties stay ties."""
    bits = values.view(torch.int32)
    index = (bits >> 16) & 0xFFFF | ((bits & 0xFFFF) != 0)
    return torch.from_numpy(_codes_of(element)).to(values.device)[index]


@functools.cache
def _codes_of(element: FloatFormat) -> np.ndarray:
    return elements.encode(np.nan_to_num((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)), element)


def decode(codes: Tensor, element: FloatFormat) -> Tensor:
    return torch.tensor(_values_of(element), dtype=torch.float32, device=codes.device)[codes.int()]


@functools.cache
def _values_of(element: FloatFormat) -> list[float]:
    return elements.decode(np.arange(1 << bits_of(element)), element).tolist()
