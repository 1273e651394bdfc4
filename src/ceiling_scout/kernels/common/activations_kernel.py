"""Activations and their derivatives, in float32. PRECISE is for float32 results; 16-bit ones take cheaper routes."""

import triton
import triton.language as tl


@triton.jit
def _normal_tail(magnitude):
    """P(Z > magnitude) within 2.2e-6, as 2 to a fitted polynomial: a third of the instructions of erf."""
    power = -0.0004922517053 * magnitude + 0.007224445440
    power = power * magnitude - 0.05219757153
    power = power * magnitude - 0.4595645502
    power = power * magnitude - 1.150995489
    return tl.exp2(power * magnitude - 1.000006100)


@triton.jit
def _normal_cdf(x, PRECISE: tl.constexpr):
    if PRECISE:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        tail = _normal_tail(tl.abs(x))
        cdf = tl.where(x > 0, 1 - tail, tail)
    return cdf


@triton.jit
def _sigmoid(x, PRECISE: tl.constexpr):
    denominator = 1 + tl.exp(-x)
    return tl.div_rn(tl.full(x.shape, 1, tl.float32), denominator) if PRECISE else 1 / denominator


@triton.jit
def _tanh_gelu_gate(x, PRECISE: tl.constexpr):
    # (1 + tanh(u)) / 2 is sigmoid(2u)
    return _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x), PRECISE)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr):
    if ACTIVATION == "gelu":
        x = x * _normal_cdf(x, PRECISE) if PRECISE else tl.maximum(x, 0) - tl.abs(x) * _normal_tail(tl.abs(x))
    elif ACTIVATION == "gelu_tanh":
        x = x * _tanh_gelu_gate(x, PRECISE)
    elif ACTIVATION == "silu":
        x = x * _sigmoid(x, PRECISE)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0, x)  # unlike `maximum`, this keeps NaN
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0, x * x)
    return x


@triton.jit
def activate_grad(x, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr):
    if ACTIVATION == "gelu":
        result = _normal_cdf(x, PRECISE) + x * 0.3989422804014327 * tl.exp2(-0.7213475204444817 * x * x)
    elif ACTIVATION == "gelu_tanh":
        gate = _tanh_gelu_gate(x, PRECISE)
        rest = _tanh_gelu_gate(-x, PRECISE) if PRECISE else 1 - gate  # the difference cancels for large x
        result = gate + x * gate * rest * (1.5957691216057308 + 0.21406444881780073 * x * x)
    elif ACTIVATION == "silu":
        gate = _sigmoid(x, PRECISE)
        result = gate + x * gate * (1 - gate)
    elif ACTIVATION == "relu2":
        result = tl.where(x < 0, 0, 2 * x)
    else:
        result = tl.where(x > 0, 1.0, 0.0)
    return result
