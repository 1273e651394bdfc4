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
