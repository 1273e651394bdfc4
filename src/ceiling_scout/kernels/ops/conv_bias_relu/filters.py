"""A convolution's weight in the layout that cuDNN reads. A U-Net has a gigabyte of them to turn on each call."""

import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.device import can_launch, next_power_of_two
from ceiling_scout.kernels.runtime.library import define_op, needs_grad

MIN_CHANNELS, MAX_TAPS = 64, 64
TILE, NUM_WARPS = 4096, 4


def channels_last_filters(weight: Tensor) -> Tensor:
    channels, taps = weight.shape[1], weight.shape[2] * weight.shape[3]
    is_ours = channels >= MIN_CHANNELS and 1 < taps <= MAX_TAPS and weight.is_contiguous()
    if is_ours and can_launch(weight) and not needs_grad(weight):
        return _op(weight)
    return weight.contiguous(memory_format=torch.channels_last)


def _allocate(weight: Tensor) -> Tensor:
    return torch.empty_like(weight, memory_format=torch.channels_last)


def _launch(weight: Tensor) -> Tensor:
    from ceiling_scout.kernels.ops.conv_bias_relu.kernel import transpose_filters

    turned, (filters, channels, height, width) = _allocate(weight), weight.shape
    block_t = next_power_of_two(height * width)
    block_c = TILE // block_t
    transpose_filters[(filters * -(-channels // block_c),)](
        weight.contiguous(), turned, channels, height * width, block_c, block_t, num_warps=NUM_WARPS
    )
    return turned


_op = define_op("transpose_filters(Tensor weight) -> Tensor", _launch, _allocate)
