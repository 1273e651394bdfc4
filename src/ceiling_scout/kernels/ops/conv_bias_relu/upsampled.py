"""A 3x3 convolution of an image that was enlarged twofold by repeating its pixels, in 4/9 of the FLOPs.

Each pixel of the result sees only 2x2 different ones. So each of the four places in a block has 2x2 filters, which are
sums of the given ones. All four run on the small image as one convolution, whose channels are then shuffled to pixels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.kernels.ops.conv_bias_relu.op import conv_add
from ceiling_scout.kernels.runtime.device import can_launch, next_power_of_two
from ceiling_scout.kernels.runtime.library import define_op

FILTERS_BLOCK, SHUFFLE_BLOCK = 256, 4096
STEPS = [1, 1], [1, 1], [1, 1], 1  # stride, padding, dilation, groups


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape = x.shape[0], weight.shape[0], 2 * x.shape[2], 2 * x.shape[3]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = _allocate(x, weight, bias)
    if not can_launch(x, weight):
        return y.copy_(F.conv2d(F.interpolate(x, scale_factor=2), weight, bias, *STEPS))
    from ceiling_scout.kernels.ops.conv_bias_relu.kernel import shuffle_places, sum_filters

    (filters, channels), pixels = weight.shape[:2], y.numel() // y.shape[1]
    summed = weight.new_empty((4 * filters, 2, 2, channels))
    sum_filters[(filters, -(-channels // FILTERS_BLOCK))](
        weight, summed, weight.stride(), filters, channels, FILTERS_BLOCK
    )
    places = conv_add(x.contiguous(memory_format=torch.channels_last), summed.permute(0, 3, 1, 2), None, None, *STEPS)
    block_n = min(next_power_of_two(filters), 128)
    block_m = SHUFFLE_BLOCK // block_n
    shuffle_places[(-(-pixels // block_m) * -(-filters // block_n),)](
        places, None if bias is None else bias.contiguous(), y, pixels, *x.shape[2:], filters, block_m, block_n
    )
    return y


upsampled_conv = define_op("upsampled_conv(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _launch, _allocate)
