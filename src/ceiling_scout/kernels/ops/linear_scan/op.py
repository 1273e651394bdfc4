"""Mamba-2's scan (SSD) and the gated delta rule: linear attention whose state decays by one factor a token and head."""

import math
from typing import Any

import torch
from torch import Tensor

from ceiling_scout.catalog import LINEAR_SCAN
from ceiling_scout.kernels.ops.linear_scan.launch import NUM_TENSORS, Scan, backward_op, forward_op, step_op
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.kernels.runtime.library import needs_grad, refuse_second_derivative


def mamba2_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, dt_bias: Tensor | None = None,
    state: Tensor | None = None, *, dt_softplus: bool = False, dt_limit: tuple[float, float] = (-math.inf, math.inf),
    out_dtype: torch.dtype | None = None, in_place: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """For each token, `state = exp(dt A) state + dt x B'` and `y = state C + D x`. Returns y and the last state.

    x is (batch, length, heads, head_dim), B and C (batch, length, groups, state_dim), and the state (batch, heads,
    head_dim, state_dim). With `in_place`, the last state is written over `state`.
    """
    low, high = map(float, dt_limit)
    scan = Scan(C, B, x, dt, None, A, dt_bias, D, state, 1.0, None, dt_softplus, low, high, out_dtype or x.dtype)
    return run_scan(scan, in_place=in_place)


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None, *,
    scale: float | None = None, l2norm_eps: float | None = None, in_place: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """For each token, `state *= exp(g)`, `state += beta k (v - k state)'` and `o = scale q state`.

    Returns o and the last state. q and k are (batch, length, groups, key_dim), v (batch, length, heads, value_dim),
    and the state (batch, heads, key_dim, value_dim). With `l2norm_eps`, q and k are first scaled to unit length.
    """
    scale = max(1, q.shape[-1]) ** -0.5 if scale is None else float(scale)
    scan = Scan(q, k, v, g, beta, None, None, None, state, scale, l2norm_eps, False, 0.0, 0.0, v.dtype)
    return run_scan(scan, in_place=in_place)


def run_scan(scan: Scan, *, in_place: bool = False) -> tuple[Tensor, Tensor]:
    _check(scan, in_place)
    tensors: Any = scan[:NUM_TENSORS]
    is_ours, has_grad = can_launch(*tensors) and LINEAR_SCAN.accepts(width=scan.k.shape[-1]), needs_grad(*tensors)
    if is_ours and in_place and not has_grad and scan.v.shape[1] == 1:
        return step_op(*scan), tensors[-1]
    scan = scan.with_gates_applied()
    if not is_ours:
        out, final = reference(scan)
    elif has_grad:
        out, final = _Scan.apply(*(scan._replace(state=tensors[-1].clone()) if in_place else scan))
    else:
        out, final = forward_op(*scan)
    return out, tensors[-1].copy_(final) if in_place else final


def reference(scan: Scan) -> tuple[Tensor, Tensor]:
    """Token by token, in float32 at least."""
    dtype, heads = torch.promote_types(scan.v.dtype, torch.float32), scan.v.shape[2]
    q, k = (each.to(dtype).repeat_interleave(heads // each.shape[2], 2) for each in (scan.q, scan.k))
    v, log_decay = scan.v.to(dtype), scan.gate.to(dtype)
    if scan.eps is not None:
        q, k = (each * (each.square().sum(-1, keepdim=True) + scan.eps).rsqrt() for each in (q, k))
    state = v.new_zeros(scan.state_shape) if scan.state is None else scan.state.to(dtype, copy=True)
    if scan.rate is not None:
        step = scan.time_step()
        state, log_decay, k = state.mT, step * scan.rate, k * step[..., None]
    outs = [v[:, :0]]
    for token in range(v.shape[1]):
        key, update = k[:, token, :, :, None], v[:, token]
        state = state * log_decay[:, token, :, None, None].exp()
        if scan.beta is not None:
            update = scan.beta[:, token, :, None] * (update - (key * state).sum(-2))
        state = state + key * update[:, :, None]
        outs.append((q[:, token, :, :, None] * state).sum(-2)[:, None])
    out = torch.cat(outs, 1) * scan.scale
    out = out if scan.skip is None else out + scan.skip[:, None] * v
    return out.to(scan.dtype).contiguous(), (state if scan.rate is None else state.mT).contiguous()


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*args[:NUM_TENSORS])
        ctx.options = args[NUM_TENSORS:]
        ctx.set_materialize_grads(False)
        return forward_op(*args)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_final: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("scan")
        scan = Scan(*ctx.saved_tensors, *ctx.options)
        # An optimizer skips a weight with no gradient, but decays one whose gradient is zero.
        unreached = ("q", "skip") if grad_out is None else ()
        grad_out = scan.v.new_zeros(scan.v.shape, dtype=scan.dtype) if grad_out is None else grad_out
        grad_final = scan.v.new_zeros(scan.state_shape, dtype=torch.float32) if grad_final is None else grad_final
        given = [name for name in Scan._fields[:NUM_TENSORS] if getattr(scan, name) is not None]
        grads = dict(zip(given, backward_op(grad_out, grad_final, *scan), strict=True))
        return tuple(None if name in unreached else grads.get(name) for name in Scan._fields)


def _check(scan: Scan, in_place: bool) -> None:
    k, v = scan.k, scan.v
    names = ("C B x dt - A dt_bias D state" if scan.beta is None else "q k v g beta A dt_bias - state").split()
    if k.ndim != 4 or v.ndim != 4 or not k.shape[2] or v.shape[2] % k.shape[2]:
        raise ValueError(
            f"{names[1]} and {names[2]} must be (batch, length, heads, dim), the second with a multiple of the first's "
            f"heads, not {tuple(k.shape)} and {tuple(v.shape)}."
        )
    if in_place and scan.state is None:
        raise ValueError("in_place needs a state to write to. Start from one of zeros.")
    keys, tokens, heads = (*v.shape[:2], *k.shape[2:]), v.shape[:3], v.shape[2:3]
    shapes = keys, keys, v.shape, tokens, tokens, heads, heads, heads, scan.state_shape
    for name, tensor, shape in zip(names, scan[:NUM_TENSORS], shapes, strict=True):
        if isinstance(tensor, Tensor) and (
            tuple(tensor.shape) != tuple(shape) or tensor.device != v.device or not tensor.is_floating_point()
        ):
            raise ValueError(
                f"{name} must hold floats of shape {tuple(shape)} on {v.device}, "
                f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
            )
