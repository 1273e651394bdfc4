"""Linear layers with the activation in the GEMM's epilogue."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.compat import torch as private
from ceiling_scout.kernels.common import column_sums
from ceiling_scout.kernels.common.activations import ACTIVATIONS, Activation, check_activation
from ceiling_scout.kernels.common.kept_casts import cast_weight
from ceiling_scout.kernels.common.linear_operands import weight_gradient
from ceiling_scout.kernels.ops.gated_act.op import reference as gated_act_reference
from ceiling_scout.kernels.ops.gemm_epilogue import launch
from ceiling_scout.kernels.ops.gemm_epilogue.heuristic import Epilogue
from ceiling_scout.kernels.ops.gemm_epilogue.launch import DTYPES, Operands
from ceiling_scout.kernels.runtime.library import define_op, needs_grad, refuse_second_derivative


def linear_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = "gelu",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.linear(x, weight, bias)) + residual`."""
    check_activation(activation)
    _check_layer(x, weight, bias)
    if residual is not None:
        _check_like("residual", residual, (*x.shape[:-1], weight.shape[0]), x)
    stored, (x, weight, bias) = weight, _autocast(x, weight, bias)
    if not launch.is_supported(x, weight, bias):
        return reference(x, weight, bias, activation, residual)
    if residual is not None and residual.dtype != x.dtype:
        return linear_act(x, stored, bias, activation) + residual
    if needs_grad(x, weight, bias, residual):
        return _LinearAct.apply(x, stored, bias, residual, activation, weight.detach())
    return _linear_act_op(x, weight, bias, residual, activation, False)[0]


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    activation: Activation = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    """`activation(F.linear(x, gate_weight, gate_bias)) * F.linear(x, up_weight, up_bias)`. No weight is copied."""
    check_activation(str(activation))  # None is no activation here
    _check_layer(x, gate_weight, gate_bias)
    _check_like("up_weight", up_weight, tuple(gate_weight.shape), x)
    _check_layer(x, up_weight, up_bias)
    gate_stored, up_stored = gate_weight, up_weight
    x, gate_weight, gate_bias, up_weight, up_bias = _autocast(x, gate_weight, gate_bias, up_weight, up_bias)
    if not launch.is_supported(x, gate_weight, gate_bias, up_weight, up_bias):
        return gated_reference(x, gate_weight, up_weight, activation, gate_bias, up_bias)
    if needs_grad(x, gate_weight, gate_bias, up_weight, up_bias):
        cast = gate_weight.detach(), up_weight.detach()
        return _GatedLinear.apply(x, gate_stored, gate_bias, up_stored, up_bias, activation, *cast)
    return _gated_linear_op(x, gate_weight, gate_bias, up_weight, up_bias, activation, False)[0]


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = "gelu",
    residual: Tensor | None = None,
) -> Tensor:
    y = F.linear(x, weight, bias)
    y = y if activation is None else ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


def gated_reference(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    activation: str = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    return gated_act_reference(F.linear(x, gate_weight, gate_bias), F.linear(x, up_weight, up_bias), activation)


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None, save_preact: bool
) -> list[Tensor]:
    return launch.allocate(x, weight, 1 + save_preact)


def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None, save_preact: bool
) -> list[Tensor]:
    epilogue = Epilogue(DTYPES[x.dtype], activation, adds_residual=residual is not None, save_preact=save_preact)
    operands = Operands(x, weight, bias, residual=residual)
    if tiling := launch.tiling_for_operands(epilogue, operands):
        return launch.launch(epilogue, tiling, operands)
    if bias is not None and x.is_cuda and launch.library_fuses(epilogue):
        rows = private.addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.t(), use_gelu=activation != "relu")
        y = preact = rows.view(*x.shape[:-1], weight.shape[0])
    else:
        preact = F.linear(x, weight, bias).contiguous()
        y = preact if activation is None else ACTIVATIONS[activation](preact)
    if residual is not None:
        y += residual
    return [y, preact] if save_preact else [y]


def _allocate_gated(x: Tensor, gate_weight: Tensor, *rest: Any) -> list[Tensor]:
    return launch.allocate(x, gate_weight, 3 if rest[-1] else 1)


def _launch_gated(
    x: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    up_weight: Tensor,
    up_bias: Tensor | None,
    activation: str,
    save_preact: bool,
) -> list[Tensor]:
    epilogue = Epilogue(DTYPES[x.dtype], activation, gated=True, save_preact=save_preact)
    operands = Operands(x, gate_weight, gate_bias, up_weight, up_bias)
    if tiling := launch.tiling_for_operands(epilogue, operands):
        return launch.launch(epilogue, tiling, operands)
    gate, up = F.linear(x, gate_weight, gate_bias).contiguous(), F.linear(x, up_weight, up_bias).contiguous()
    y = torch.ops.ceiling_scout.gated_act.default(gate, up, activation)
    return [y, gate, up] if save_preact else [y]


# Each gives its output and, with `save_preact`, the pre-activations.
_linear_act_op = define_op(
    "linear_act(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, str? activation, bool save_preact)"
    " -> Tensor[]",
    _launch,
    _allocate,
)
_gated_linear_op = define_op(
    "gated_linear(Tensor x, Tensor gate_weight, Tensor? gate_bias, Tensor up_weight, Tensor? up_bias, str activation, "
    "bool save_preact) -> Tensor[]",
    _launch_gated,
    _allocate_gated,
)


class _LinearAct(torch.autograd.Function):
    """`stored` is the weight before autocast. It gets the gradient, in its own dtype."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, stored: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None,
        weight: Tensor,
    ) -> Tensor:  # fmt: skip
        y, *preact = _linear_act_op(x, weight, bias, residual, activation, activation is not None)
        ctx.save_for_backward(x if stored.requires_grad else None, weight, *preact)
        ctx.activation, ctx.dtype = activation, stored.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_act")
        x, weight, *preact = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_residual, *_ = ctx.needs_input_grad
        if preact and needs_bias and column_sums.takes(grad):
            grad_bias, grad_preact = column_sums.gradient_op(grad, preact[0], ctx.activation, grad.dtype)
        else:
            grad_preact = _through_activation(grad, preact[0], ctx.activation) if preact else grad
            grad_bias = column_sums.bias_gradient(grad_preact, grad.dtype) if needs_bias else None
        return (
            grad_preact @ weight if needs_x else None,
            weight_gradient(grad_preact, x, ctx.dtype) if needs_weight else None,
            grad_bias,
            grad if needs_residual else None,
            None,
            None,
        )


class _GatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_stored: Tensor,
        gate_bias: Tensor | None,
        up_stored: Tensor,
        up_bias: Tensor | None,
        activation: str,
        gate_weight: Tensor,
        up_weight: Tensor,
    ) -> Tensor:
        y, gate, up = _gated_linear_op(x, gate_weight, gate_bias, up_weight, up_bias, activation, True)
        trains_weights = gate_stored.requires_grad or up_stored.requires_grad
        ctx.save_for_backward(x if trains_weights else None, gate_weight, up_weight, gate, up)
        ctx.activation, ctx.dtypes = activation, (gate_stored.dtype, up_stored.dtype)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("gated_linear")
        x, gate_weight, up_weight, gate, up = ctx.saved_tensors
        needs_x, needs_gate_weight, needs_gate_bias, needs_up_weight, needs_up_bias, *_ = ctx.needs_input_grad
        grad_gate, grad_up = torch.ops.ceiling_scout.gated_act_backward.default(grad, gate, up, ctx.activation)
        grad_x = None
        if needs_x:
            grad_x = (_rows(grad_gate) @ gate_weight).addmm_(_rows(grad_up), up_weight)
            grad_x = grad_x.view(*grad.shape[:-1], gate_weight.shape[1])
        return (
            grad_x,
            *_layer_gradients(grad_gate, x, ctx.dtypes[0], needs_gate_weight, needs_gate_bias),
            *_layer_gradients(grad_up, x, ctx.dtypes[1], needs_up_weight, needs_up_bias),
            *[None] * 3,
        )


def _through_activation(grad: Tensor, preact: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, preact, 0)
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, preact)
    return torch.ops.aten.gelu_backward(grad, preact, approximate="none" if activation == "gelu" else "tanh")


def _layer_gradients(
    grad: Tensor, x: Tensor, dtype: torch.dtype, of_weight: bool, of_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    return weight_gradient(grad, x, dtype) if of_weight else None, column_sums.bias_gradient(
        grad, grad.dtype
    ) if of_bias else None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _autocast(x: Tensor, *others: Tensor | None) -> list[Any]:
    """As autocast treats the operands of `F.linear`."""
    if not (x.is_cuda or x.is_cpu) or not torch.is_autocast_enabled(x.device.type):
        return [x, *others]
    dtype = torch.get_autocast_dtype(x.device.type)
    return [each if each is None or each.dtype == torch.float64 else cast_weight(each, dtype) for each in (x, *others)]


def _check_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if x.ndim == 0 or weight.ndim != 2 or not x.is_floating_point():
        raise ValueError(
            f"Expected floats x[..., k] and weight[n, k], not {x.dtype} {tuple(x.shape)} and {tuple(weight.shape)}."
        )
    _check_like("weight", weight, (weight.shape[0], x.shape[-1]), x)
    if bias is not None:
        _check_like("bias", bias, (weight.shape[0],), x)


def _check_like(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor.shape != shape or tensor.device != x.device or not tensor.is_floating_point():
        raise ValueError(
            f"{name} must hold floats of shape {shape} on {x.device}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
        )
