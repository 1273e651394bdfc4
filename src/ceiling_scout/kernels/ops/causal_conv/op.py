"""The short depthwise causal convolution before a Mamba or delta-rule scan, with its SiLU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.catalog import CAUSAL_CONV
from ceiling_scout.kernels.common.pdl import pdl_options, supports_pdl
from ceiling_scout.kernels.runtime.device import as_contiguous, can_launch
from ceiling_scout.kernels.runtime.launcher import launch_kernel
from ceiling_scout.kernels.runtime.library import define_op, direct, needs_grad, refuse_second_derivative

_FORWARD_TILE = {"BLOCK_L": 32, "BLOCK_C": 256}
_BACKWARD_TILE = {"BLOCK_L": 16, "BLOCK_C": 256}
_STEP_CHANNELS = 128  # one for each thread


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, state: Tensor | None = None, *, silu: bool = False
) -> Tensor:
    """x is (batch, channels, length) and weight (channels, taps). The result has x's dtype, and is channels-last.

    `state` is (batch, channels, taps - 1 or more): the tokens before x. It is updated in place.
    """
    _check(x, weight, bias, state)
    is_ours = can_launch(x, weight, bias, state) and CAUSAL_CONV.accepts(width=weight.shape[1])
    has_grad = needs_grad(x, weight, bias, state)
    if state is not None:
        kept = state.shape[2]
        if is_ours and not has_grad and x.shape[2] == 1 and CAUSAL_CONV.accepts(width=kept):
            return _step_op(x, weight, bias, state, silu)
        joined = torch.cat([state.mT, x.mT], 1).mT
        state.copy_(joined[..., x.shape[2] :])
        return causal_conv(joined, weight, bias, silu=silu)[..., kept:].to(x.dtype).mT.contiguous().mT
    if not is_ours:
        return reference(x, weight, bias, silu)
    return _CausalConv.apply(x, weight, bias, silu) if has_grad else _direct_op(x, weight, bias, silu)


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    taps, wide = weight.shape[1], x.mT.to(torch.promote_types(x.dtype, torch.float32))
    padded = F.pad(wide, (0, 0, taps - 1, 0))
    y: Any = sum(padded[:, tap : tap + x.shape[2]] * weight[:, tap] for tap in range(taps))
    y = y if bias is None else y + bias
    return (F.silu(y) if silu else y).to(x.dtype).contiguous().mT


def _allocate(x: Tensor, *others: Any) -> Tensor:
    _, channels, length = x.shape
    return x.new_empty_strided(x.shape, (length * channels, 1, channels))  # no view, so that it can be written to


def _num_blocks(x: Tensor, tile: dict[str, int]) -> int:
    return x.shape[0] * -(-x.shape[2] // tile["BLOCK_L"])


def _run(kernel: Any, tile: dict[str, int], x: Tensor, weight: Tensor, *tensors: Tensor | None, silu: bool) -> None:
    (channels, taps), length = weight.shape, x.shape[2]
    launch_kernel(
        kernel, (_num_blocks(x, tile) * -(-channels // tile["BLOCK_C"]), 1), (x, as_contiguous(weight), *tensors),
        *x.stride(), length, channels, taps, silu, tile["BLOCK_L"], tile["BLOCK_C"],
    )  # fmt: skip


def _launch_forward(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    from ceiling_scout.kernels.ops.causal_conv.kernel import causal_conv_forward

    y = _allocate(x)
    _run(causal_conv_forward, _FORWARD_TILE, x, weight, as_contiguous(bias), y, silu=silu)
    return y


def _launch_step(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, silu: bool) -> Tensor:
    from ceiling_scout.kernels.ops.causal_conv.kernel import causal_conv_step

    y, (channels, taps) = _allocate(x), weight.shape
    causal_conv_step[(x.shape[0] * -(-channels // _STEP_CHANNELS),)](
        x, as_contiguous(weight), as_contiguous(bias), state, y, *x.stride()[:2], *state.stride(),
        channels, taps, state.shape[2], silu, _STEP_CHANNELS, **pdl_options(supports_pdl(x.device)),
    )  # fmt: skip
    torch.autograd.graph.increment_version(state)
    return y


def _allocate_backward(grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _allocate(x), x.new_empty(weight.shape[1] + 1, weight.shape[0], dtype=torch.float32)


def _launch_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> tuple[Tensor, Tensor]:
    """The second result has a row for each tap's gradient, and then the bias's."""
    from ceiling_scout.kernels.ops.causal_conv.kernel import causal_conv_backward

    grad_x, sums = _allocate_backward(grad, x, weight)
    partials = sums.new_empty(_num_blocks(x, _BACKWARD_TILE), *sums.shape)
    tensors = as_contiguous(bias), grad.mT.contiguous(), grad_x, partials
    _run(causal_conv_backward, _BACKWARD_TILE, x, weight, *tensors, silu=silu)
    return grad_x, torch.sum(partials, 0, out=sums)


_forward_op = define_op(
    "causal_conv(Tensor x, Tensor weight, Tensor? bias, bool silu) -> Tensor", _launch_forward, _allocate
)
_direct_op = direct(_forward_op)
_step_op = define_op(
    "causal_conv_step(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) state, bool silu) -> Tensor",
    _launch_step,
    _allocate,
)
_backward_op = define_op(
    "causal_conv_backward(Tensor grad, Tensor x, Tensor weight, Tensor? bias, bool silu) -> (Tensor, Tensor)",
    _launch_backward,
    _allocate_backward,
)


class _CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.silu = silu
        return _forward_op(x, weight, bias, silu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("causal_conv")
        x, weight, bias = ctx.saved_tensors
        grad_x, sums = _backward_op(grad, x, weight, bias, ctx.silu)
        return (
            grad_x,
            sums[:-1].T.to(weight.dtype).contiguous(),
            None if bias is None else sums[-1].to(bias.dtype),
            None,
        )


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None) -> None:
    if x.ndim != 3 or weight.ndim != 2 or weight.shape[0] != x.shape[1] or not weight.shape[1]:
        raise ValueError(
            "x must be (batch, channels, length) and weight (channels, taps), "
            f"not {tuple(x.shape)} and {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape ({weight.shape[0]},), not {tuple(bias.shape)}.")
    if state is not None and (
        state.ndim != 3 or state.shape[:2] != x.shape[:2] or state.shape[2] < weight.shape[1] - 1
    ):
        raise ValueError(
            f"state must be ({x.shape[0]}, {x.shape[1]}, {weight.shape[1] - 1} or more), not {tuple(state.shape)}."
        )
    if any(
        not each.is_floating_point() or each.device != x.device for each in (x, weight, bias, state) if each is not None
    ):
        raise ValueError(f"x, weight, bias and state must all hold floats on {x.device}.")
