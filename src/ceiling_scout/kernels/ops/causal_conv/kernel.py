"""A depthwise causal convolution of a few taps. Results are channels-last, as the layers around it are.

A thread keeps its channels and slides along the tokens, so it reads each value once and shares nothing with others.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.activations_kernel import activate, activate_grad
from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait


@triton.jit
def _place(length, CHANNELS: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_C: tl.constexpr):
    """A program's number among the blocks of tokens, and its row of the batch, first token and channels."""
    PARTS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    block, blocks = tl.program_id(0) // PARTS, tl.cdiv(length, BLOCK_L)
    channels = tl.program_id(0) % PARTS * BLOCK_C + tl.arange(0, BLOCK_C)
    return block.to(tl.int64), (block // blocks).to(tl.int64), block % blocks * BLOCK_L, channels


@triton.jit
def _tokens(Channels, first, stride, length, mask, COUNT: tl.constexpr):
    """A vector for each token. All are read before anything is written, so that the loads overlap."""
    Channels += first.to(tl.int64) * stride
    tokens = ()
    for index in tl.static_range(COUNT):
        tokens += (tl.load(Channels, mask & (first + index >= 0) & (first + index < length), 0),)
        Channels += stride
    return tokens


@triton.jit
def _parameters(Weight, Bias, channels, mask, TAPS: tl.constexpr):
    taps = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(Weight + channels * TAPS + tap, mask, 0).to(tl.float32),)
    bias = tl.zeros(channels.shape, tl.float32) if Bias is None else tl.load(Bias + channels, mask, 0).to(tl.float32)
    return taps, bias


@triton.jit
def _convolve(tokens, FIRST: tl.constexpr, taps, acc):
    for tap in tl.static_range(len(taps)):
        acc += tokens[FIRST + tap].to(tl.float32) * taps[tap]
    return acc


@triton.jit(do_not_specialize=["length"])
def causal_conv_forward(
    X, Weight, Bias, Y, x_batch, x_channel, x_token, length,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    _, batch, start, channels = _place(length, CHANNELS, BLOCK_L, BLOCK_C)
    mask = channels < CHANNELS
    X += batch * x_batch + channels.to(tl.int64) * x_channel
    Y += (batch * length + start) * CHANNELS + channels
    x = _tokens(X, start - (TAPS - 1), x_token, length, mask, BLOCK_L + TAPS - 1)
    taps, bias = _parameters(Weight, Bias, channels, mask, TAPS)
    for token in tl.static_range(BLOCK_L):
        y = activate(_convolve(x, token, taps, bias), "silu" if SILU else "", Y.dtype.element_ty == tl.float32)
        tl.store(Y + token * CHANNELS, y, mask & (start + token < length))


@triton.jit(do_not_specialize=["length"])
def causal_conv_backward(
    X, Weight, Bias, GradY, GradX, Partials, x_batch, x_channel, x_token, length,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """`Partials` gets each block's share of the gradients of the taps, and then of the bias."""
    block, batch, start, channels = _place(length, CHANNELS, BLOCK_L, BLOCK_C)
    mask = channels < CHANNELS
    X += batch * x_batch + channels.to(tl.int64) * x_channel
    GradX += (batch * length + start) * CHANNELS + channels
    Partials += block * (TAPS + 1) * CHANNELS + channels
    x = _tokens(X, start - (TAPS - 1), x_token, length, mask, BLOCK_L + 2 * (TAPS - 1))
    grad_y = _tokens(GradY + batch * length * CHANNELS + channels, start, CHANNELS, length, mask, BLOCK_L + TAPS - 1)
    taps, bias = _parameters(Weight, Bias, channels, mask, TAPS)
    zeros, grads, flipped = tl.zeros_like(bias), (), ()
    for tap in tl.static_range(TAPS):
        flipped += (taps[TAPS - 1 - tap],)
    for token in tl.static_range(BLOCK_L + TAPS - 1):
        grad = grad_y[token].to(tl.float32)
        if SILU:
            grad *= activate_grad(_convolve(x, token, taps, bias), "silu", GradX.dtype.element_ty == tl.float32)
        grads += (grad,)
    for token in tl.static_range(BLOCK_L):
        tl.store(GradX + token * CHANNELS, _convolve(grads, token, flipped, zeros), mask & (start + token < length))
    for tap in tl.static_range(TAPS + 1):
        acc = zeros
        for token in tl.static_range(BLOCK_L):
            acc += grads[token] * x[token + tap].to(tl.float32) if tap < TAPS else grads[token]
        tl.store(Partials + tap * CHANNELS, acc, mask)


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
    taps, bias = _parameters(Weight, Bias, channels, mask, TAPS)
    y = activate(
        _convolve(window, KEPT + 1 - TAPS, taps, bias), "silu" if SILU else "", X.dtype.element_ty == tl.float32
    )
    for token in tl.static_range(KEPT):
        tl.store(State + token * state_token, window[token + 1], mask)
    tl.store(Y + batch * CHANNELS + channels, y, mask)
