"""What a channels-last convolution needs around it, where torch's strided loops reach a fifth of the memory roof."""

import triton
import triton.language as tl


@triton.jit
def add_bias(Image, Bias, Residual, size, channels, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * BLOCK
    lanes = tl.arange(0, BLOCK)
    mask = lanes < size - first
    channel = (tl.program_id(0) % channels * (BLOCK % channels) + lanes) % channels
    total = tl.load(Image + first + lanes, mask).to(tl.float32) + tl.load(Bias + channel).to(tl.float32)
    if Residual is not None:
        total += tl.load(Residual + first + lanes, mask).to(tl.float32)
    tl.store(Image + first + lanes, total, mask)


@triton.jit
def transpose_filters(Source, Target, channels, TAPS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_T: tl.constexpr):
    """From [filters, channels, TAPS] to [filters, TAPS, channels]."""
    tiles = tl.cdiv(channels, BLOCK_C)
    start = (tl.program_id(0) // tiles).to(tl.int64) * channels * TAPS
    channel = tl.program_id(0) % tiles * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    tap = tl.arange(0, BLOCK_T)[None, :]
    mask = (channel < channels) & (tap < TAPS)
    tl.store(Target + start + tap * channels + channel, tl.load(Source + start + channel * TAPS + tap, mask), mask)


@triton.jit
def _sum_of_taps(taps, FIRST: tl.constexpr, STEP: tl.constexpr, PLACE: tl.constexpr, TAP: tl.constexpr):
    """Of three taps in a line, those that meet one pixel of the small image."""
    total = taps[FIRST + 2 * TAP * STEP]
    if PLACE != TAP:
        total += taps[FIRST + STEP]
    return total


@triton.jit
def sum_filters(Source, Target, strides, FILTERS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    """From [FILTERS, CHANNELS, 3, 3] to [4 places, FILTERS, 4 taps, CHANNELS]."""
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channel < CHANNELS
    Source += row * strides[0] + channel.to(tl.int64) * strides[1]
    taps = ()
    for tap in tl.static_range(9):
        taps += (tl.load(Source + tap // 3 * strides[2] + tap % 3 * strides[3], mask).to(tl.float32),)
    for down in tl.static_range(4):
        line = ()
        for column in tl.static_range(3):
            line += (_sum_of_taps(taps, column, 3, down // 2, down % 2),)
        for across in tl.static_range(4):
            place, tap = down // 2 * 2 + across // 2, down % 2 * 2 + across % 2
            total = _sum_of_taps(line, 0, 1, across // 2, across % 2)
            tl.store(Target + ((place * FILTERS + row) * 4 + tap) * CHANNELS + channel, total, mask)


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def shuffle_places(
    Places, Bias, Y, pixels, height, width, FILTERS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """From [images, height + 1, width + 1, 4 places, FILTERS] to [images, 2 * height, 2 * width, FILTERS]."""
    tiles = tl.cdiv(FILTERS, BLOCK_N)
    pixel = (tl.program_id(0) // tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channel = tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    line, x = pixel // (2 * width), pixel % (2 * width)
    image, y, mask = line // (2 * height), line % (2 * height), (pixel < pixels) & (channel < FILTERS)
    source = ((image * (height + 1) + (y + 1) // 2) * (width + 1) + (x + 1) // 2) * 4 + y % 2 * 2 + x % 2
    values = tl.load(Places + source * FILTERS + channel, mask).to(tl.float32)
    if Bias is not None:
        values += tl.load(Bias + channel, channel < FILTERS).to(tl.float32)
    tl.store(Y + pixel * FILTERS + channel, values, mask)
