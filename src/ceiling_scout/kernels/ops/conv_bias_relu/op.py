"""Convolution + bias + residual for inference. With a ReLU, by the fastest library route; else perhaps by our GEMM."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.compat import torch as private
from ceiling_scout.kernels.ops.gemm_epilogue import convolution
from ceiling_scout.kernels.ops.gemm_epilogue.op import linear_act
from ceiling_scout.kernels.runtime.autotune import CheckedAutotuner
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.kernels.runtime.library import define_op

BLOCK = 2048

Geometry = tuple[list[int], list[int], list[int], int]  # stride, padding, dilation, groups
Route = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Geometry], Tensor]


class Config(NamedTuple):
    route: str


def _separately(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, geometry: Geometry) -> Tensor:
    y = F.conv2d(x, weight, bias, *geometry)
    return (y if residual is None else y.add_(residual)).relu_()


def _in_cudnn(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, geometry: Geometry) -> Tensor:
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
    return torch.cudnn_convolution_add_relu(x, weight, residual, 1.0, bias, *geometry)


def _as_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, geometry: Geometry) -> Tensor:
    assert bias is not None
    pixels = x.permute(0, 2, 3, 1)
    rows = private.addmm_activation(bias, pixels.flatten(0, 2), weight.flatten(1).t())
    return rows.view(*pixels.shape[:3], -1).permute(0, 3, 1, 2).detach()  # autograd refuses writes to such a view


def _is_pointwise(weight: Tensor, geometry: Geometry) -> bool:
    stride, padding, _, groups = geometry
    return (weight.shape[2:], stride, padding, groups) == ((1, 1), [1, 1], [0, 0], 1)


def routes(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, geometry: Geometry) -> list[Route]:
    found: list[Route] = [_separately]
    if x.is_cuda and torch.backends.cudnn.enabled:
        found.append(_in_cudnn)
    if _is_pointwise(weight, geometry) and bias is not None and residual is None:
        found.append(_as_gemm)
    return found


def _configs(names: str, *problem: object) -> list[Config]:
    return [Config(name) for name in names.split()]


_TUNER = CheckedAutotuner("conv_bias_relu", _configs, torch.backends.cudnn.version, wall_time=True)


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *geometry: Any) -> Tensor:
    by_name = {route.__name__: route for route in routes(x, weight, bias, residual, geometry)}

    def run(config: Config) -> Tensor:
        return by_name[config.route](x, weight, bias, residual, geometry).contiguous(memory_format=torch.channels_last)

    if not x.is_cuda or not x.numel() or torch.are_deterministic_algorithms_enabled():
        return run(Config(_separately.__name__))
    shapes = (x.shape[0].bit_length(), *x.shape[1:], *weight.shape)
    key = (" ".join(by_name), *shapes, x.dtype, bias is None, residual is None, str(geometry))
    return _TUNER.run(x.device, key, run)


def is_linear_layer(weight: Tensor, adds_residual: bool, geometry: Geometry) -> bool:
    return not adds_residual and weight.element_size() == 2 and _is_pointwise(weight, geometry)  # cuBLAS has no TF32


def _launch_add(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *geometry: Any) -> Tensor:
    if is_linear_layer(weight, residual is not None, geometry):
        return linear_act(x.permute(0, 2, 3, 1), weight.flatten(1), bias, None).permute(0, 3, 1, 2).detach()
    conv = convolution.Convolution(x.shape, weight.shape, *geometry)
    if tiling := convolution.tiling_for(conv, x.dtype, x.device, (bias is not None) + (residual is not None)):
        return convolution.convolve(conv, tiling, x, weight, bias, residual)
    y = F.conv2d(x, weight, None, *geometry).contiguous(memory_format=torch.channels_last)
    if bias is None or not can_launch(y) or y.shape[1] >= 2**19:
        y = y if bias is None else y.add_(bias[:, None, None])
        return y if residual is None else y.add_(residual)
    from ceiling_scout.kernels.ops.conv_bias_relu.kernel import add_bias

    residual = None if residual is None else residual.contiguous(memory_format=torch.channels_last)
    add_bias[(-(-y.numel() // BLOCK),)](y, bias.contiguous(), residual, y.numel(), y.shape[1], BLOCK)
    return y


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *geometry: object) -> Tensor:
    y = F.conv2d(x, weight, None, *geometry)  # type: ignore[call-overload]
    return torch.empty(y.shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


_SCHEMA = (
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int[] stride, int[] padding, int[] dilation, "
    "int groups) -> Tensor"
)
conv_relu = define_op("conv_relu" + _SCHEMA, _launch, _allocate)
conv_add = define_op("conv_add" + _SCHEMA, _launch_add, _allocate)
