"""A depthwise causal convolution of a few taps. Results are channels-last, as the layers around it are."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.activations_kernel import activate, activate_grad
from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait


@triton.jit
def _place(length, CHANNELS: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_C: tl.constexpr):
    """A program's number among the blocks of tokens, and its row of the batch, tokens and channels."""
    PARTS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    block, blocks = tl.program_id(0).to(tl.int64) // PARTS, tl.cdiv(length, BLOCK_L)
    channels = tl.program_id(0) % PARTS * BLOCK_C + tl.arange(0, BLOCK_C)
    return block, block // blocks, block % blocks * BLOCK_L + tl.arange(0, BLOCK_L), channels


@triton.jit
def _tile(X, tokens, channels, token_stride, channel_stride, length, CHANNELS: tl.constexpr):
    mask = ((tokens >= 0) & (tokens < length))[:, None] & (channels < CHANNELS)[None, :]
    offsets = tokens[:, None] * token_stride + channels.to(tl.int64)[None, :] * channel_stride
    return tl.load(X + offsets, mask, 0).to(tl.float32)


@triton.jit
def _tap(Weight, channels, tap, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    return tl.load(Weight + channels * TAPS + tap, channels < CHANNELS, 0).to(tl.float32)


@triton.jit(do_not_specialize=["length"])
def causal_conv_forward(
    X, Weight, Bias, GradY, Y, x_batch, x_channel, x_token, length,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """With `GradY`, it writes the gradient before the activation."""
    PRECISE: tl.constexpr = X.dtype.element_ty == tl.float32
    _, batch, tokens, channels = _place(length, CHANNELS, BLOCK_L, BLOCK_C)
    acc = tl.zeros((BLOCK_L, BLOCK_C), tl.float32)
    for tap in tl.static_range(TAPS):
        x = _tile(X + batch * x_batch, tokens - (TAPS - 1 - tap), channels, x_token, x_channel, length, CHANNELS)
        acc += x * _tap(Weight, channels, tap, CHANNELS, TAPS)[None, :]
    if Bias is not None:
        acc += _tap(Bias, channels, 0, CHANNELS, 1)[None, :]
    place = (batch * length + tokens)[:, None] * CHANNELS + channels[None, :]
    mask = (tokens < length)[:, None] & (channels < CHANNELS)[None, :]
    if GradY is not None:
        acc = tl.load(GradY + place, mask, 0) * activate_grad(acc, "silu", PRECISE)
    elif SILU:
        acc = activate(acc, "silu", PRECISE)
    tl.store(Y + place, acc, mask)


@triton.jit(do_not_specialize=["length"])
def causal_conv_backward(
    X, Weight, Grad, GradX, Partials, x_batch, x_channel, x_token, length,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """`Partials` gets each block's share of the gradients of the taps, and then of the bias."""
    block, batch, tokens, channels = _place(length, CHANNELS, BLOCK_L, BLOCK_C)
    x = _tile(X + batch * x_batch, tokens, channels, x_token, x_channel, length, CHANNELS)
    Partials += block * (TAPS + 1) * CHANNELS + channels
    acc = tl.zeros((BLOCK_L, BLOCK_C), tl.float32)
    for tap in tl.static_range(TAPS):
        grad = _tile(
            Grad + batch * length * CHANNELS, tokens + (TAPS - 1 - tap), channels, CHANNELS, 1, length, CHANNELS
        )
        acc += grad * _tap(Weight, channels, tap, CHANNELS, TAPS)[None, :]
        tl.store(Partials + tap * CHANNELS, tl.sum(grad * x, 0), channels < CHANNELS)
    tl.store(Partials + TAPS * CHANNELS, tl.sum(grad, 0), channels < CHANNELS)
    place = (batch * length + tokens)[:, None] * CHANNELS + channels[None, :]
    tl.store(GradX + place, acc, (tokens < length)[:, None] & (channels < CHANNELS)[None, :])


@triton.jit
def causal_conv_step(
    X, Weight, Bias, State, Y, x_batch, x_channel, state_batch, state_channel, state_token,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, KEPT: tl.constexpr, SILU: tl.constexpr, BLOCK_C: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """One token. The state's KEPT tokens move up by one, and the new token goes last."""
    PARTS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    batch = tl.program_id(0).to(tl.int64) // PARTS
    channels = tl.program_id(0) % PARTS * BLOCK_C + tl.arange(0, BLOCK_C)
    mask = channels < CHANNELS
    State += batch * state_batch + channels.to(tl.int64) * state_channel
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)

    window = ()
    for token in tl.static_range(KEPT):
        window += (tl.load(State + token * state_token, mask, 0),)
    window += (tl.load(X + batch * x_batch + channels.to(tl.int64) * x_channel, mask, 0),)
    acc = tl.zeros((BLOCK_C,), tl.float32)
    for tap in tl.static_range(TAPS):
        acc += window[KEPT + 1 - TAPS + tap].to(tl.float32) * _tap(Weight, channels, tap, CHANNELS, TAPS)
    if Bias is not None:
        acc += _tap(Bias, channels, 0, CHANNELS, 1)
    if SILU:
        acc = activate(acc, "silu", X.dtype.element_ty == tl.float32)
    for token in tl.static_range(KEPT):
        tl.store(State + token * state_token, window[token + 1], mask)
    tl.store(Y + batch * CHANNELS + channels, acc, mask)
