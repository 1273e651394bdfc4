"""Residual + LayerNorm or RMSNorm + activation, in one pass over memory."""

from functools import partial
from typing import Any, Literal, NamedTuple, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.kernels.common.activations import ACTIVATIONS, Activation, check_activation
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.kernels.runtime.device import (
    as_contiguous,
    as_rows,
    can_launch,
    is_tma_aligned,
    next_power_of_two,
    num_sms,
    tma_descriptor,
)
from ceiling_scout.kernels.runtime.gluon_route import GluonRoute
from ceiling_scout.kernels.runtime.library import define_op, needs_grad, refuse_second_derivative

MAX_WIDTH = catalog.NORM.max_width
SEPARATE_PARTIALS = 16  # shares of the rows, where the weight's gradient is summed by a kernel of its own


@overload
def norm(
    x: Tensor, weight: Tensor | None = ..., bias: Tensor | None = ..., *, residual: Tensor | None = ...,
    eps: float = ..., rms: bool = ..., activation: Activation | None = ..., return_sum: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def norm(
    x: Tensor, weight: Tensor | None = ..., bias: Tensor | None = ..., *, residual: Tensor | None = ...,
    eps: float = ..., rms: bool = ..., activation: Activation | None = ..., return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    rms: bool = False,
    activation: Activation | None = None,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`activation(normalize(x + residual) * weight + bias)` over the last dimension, in the dtype of the sum.

    With `return_sum` it also returns `x + residual`, which a pre-norm block carries on to the next.
    """
    _check(x, residual, weight, bias, eps)
    check_activation(activation)
    y, total = fused_norm(x, residual, weight, bias, eps, rms, activation or "", return_sum, _sum_dtype(x, residual))
    return (y, total) if return_sum else y


def reference(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool,
    activation: str, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    total = x if residual is None else x + residual
    wide = total.to(torch.promote_types(total.dtype, torch.float32))
    y = F.rms_norm(wide, x.shape[-1:], eps=eps) if rms else F.layer_norm(wide, x.shape[-1:], eps=eps)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return (ACTIVATIONS[activation](y) if activation else y).to(dtype), total


def fused_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool,
    activation: str, keep_sum: bool, dtype: torch.dtype,
) -> tuple[Tensor, Any]:  # fmt: skip
    """`norm` with no checks, for rewritten graphs. The second result is the sum only if `keep_sum`."""
    if not can_launch(x, residual, weight, bias) or x.shape[-1] > MAX_WIDTH or dtype == torch.float64:
        return reference(x, residual, weight, bias, eps, rms, activation, dtype)
    if needs_grad(x, residual, weight, bias):
        results = _Norm.apply(x, residual, weight, bias, eps, rms, activation, dtype)
    else:
        results = _forward_op(
            x, residual, weight, bias, eps, rms, activation, keep_sum and residual is not None, dtype, False
        )
    return results[0], (x if residual is None else results[1] if keep_sum else None)


def fused_norm_inplace(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool, activation: str
) -> tuple[Tensor]:
    """For inference, when nothing else will read `x`: the result replaces it, so L2 never has to write `x` back."""
    _in_place_op(x, residual, weight, bias, eps, rms, activation)
    return (x,)


class Config(NamedTuple):
    block_m: int
    num_warps: int


class BackwardConfig(NamedTuple):
    block_m: int
    num_warps: int
    num_stages: int
    programs_per_sm: int = 1
    use_gluon: bool = False  # `kernel_sm90.py`, which keeps the widest rows in shared memory


def _tiles(block: int, per_thread: tuple[int, ...]) -> list[tuple[int, int]]:
    """(rows, warps) that give each thread that many values."""
    sizes = dict.fromkeys(max(block, size) for size in (2048, 4096))
    return [(size // block, size // (32 * each)) for size in sizes for each in per_thread if size <= 1024 * each]


def _forward_configs(block: int, value_bytes: int) -> list[Config]:
    return [Config(*tile) for tile in _tiles(block, (16, 32, 8) if block < 16384 else (32, 16))]


def _backward_configs(block: int, value_bytes: int, has_activation: bool, use_gluon: bool) -> list[BackwardConfig]:
    if block == MAX_WIDTH:
        return (
            [BackwardConfig(1, 8, 2, use_gluon=True)]
            if use_gluon
            else [BackwardConfig(1, 16, 1), BackwardConfig(1, 16, 2)]
        )
    return [
        BackwardConfig(rows, num_warps, 3 if block * value_bytes <= 16384 else 1, max(1, in_flight // (rows * block)))
        for rows, num_warps in _tiles(block, (16,))
        for in_flight in ((8192, 4096) if block < 8192 else (block,))
    ]


_FORWARD = Autotuner("norm_forward", _forward_configs, __file__)
_BACKWARD = Autotuner("norm_backward", _backward_configs, __file__)
_BACKWARD_ROUTE = GluonRoute("norm_backward", __file__)


def _allocate_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool,
    activation: str, keep_sum: bool, dtype: torch.dtype, keep_stats: bool,
) -> list[Tensor]:  # fmt: skip
    results = [x.new_empty(x.shape, dtype=dtype)]
    if keep_sum:
        results.append(x.new_empty(x.shape, dtype=_sum_dtype(x, residual)))
    if keep_stats:
        results.append(x.new_empty((*x.shape[:-1], 2), dtype=torch.float32))  # rstd and mean
    return results


def _launch_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool,
    activation: str, keep_sum: bool, dtype: torch.dtype, keep_stats: bool,
) -> list[Tensor]:  # fmt: skip
    results = _allocate_forward(x, residual, weight, bias, eps, rms, activation, keep_sum, dtype, keep_stats)
    targets = (results[0], results[1] if keep_sum else None, results[-1] if keep_stats else None)
    forward_into(targets, x, residual, weight, bias, eps, rms, activation)
    return results


def _launch_in_place(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool, activation: str
) -> None:
    # Tuning launches many times, so it needs its input whole.
    can_overwrite = x.is_contiguous() and _FORWARD.has_chosen(x.device, _forward_key(x, residual))
    y = x if can_overwrite else x.new_empty(x.shape)
    forward_into((y, None, None), x, residual, weight, bias, eps, rms, activation)
    if y is not x:
        x.copy_(y)


def _forward_key(x: Tensor, residual: Tensor | None) -> tuple[int, int]:
    return next_power_of_two(x.shape[-1]), _value_bytes(x, residual)


def forward_into(
    targets: tuple[Tensor, Tensor | None, Tensor | None], x: Tensor, residual: Tensor | None, weight: Tensor | None,
    bias: Tensor | None, eps: float, rms: bool, activation: str, copy: Tensor | None = None,
) -> None:  # fmt: skip
    from ceiling_scout.kernels.ops.norm.kernel import norm_forward

    x, residual = as_rows(x), None if residual is None else as_rows(residual)
    rows, width = x.shape

    def run(config: Config) -> None:
        norm_forward[(-(-rows // config.block_m),)](
            x, residual, as_contiguous(weight), as_contiguous(bias), *targets, x.stride(0), row_stride(residual),
            rows, eps, width, next_power_of_two(width), config.block_m, rms, activation, copy,
            num_warps=config.num_warps,
        )  # fmt: skip

    _FORWARD.run(x.device, _forward_key(x, residual), run)


def _allocate_backward(
    grad_y: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor,
    rms: bool, activation: str, for_weight: bool, for_bias: bool,
) -> list[Tensor]:  # fmt: skip
    wanted = (x, weight if for_weight else None, bias if for_bias else None)
    return [tensor.new_empty(tensor.shape) for tensor in wanted if tensor is not None]


def _launch_backward(
    grad_y: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor,
    rms: bool, activation: str, for_weight: bool, for_bias: bool,
) -> list[Tensor]:  # fmt: skip
    shape, width = x.shape, x.shape[-1]
    grad_y, grad_sum, x = as_rows(grad_y), None if grad_sum is None else as_rows(grad_sum), as_rows(x)
    weight, bias = as_contiguous(weight), as_contiguous(bias)
    launch = partial(_backward, grad_y, grad_sum, x, weight, bias, stats, rms, activation, for_weight, for_bias, shape)
    is_widest = next_power_of_two(width) == MAX_WIDTH and width % 64 == 0
    if not (is_widest and all(map(_in_whole_vectors, (grad_y, x, weight, bias)))):
        return launch(False)
    variant = (x.dtype, width, rms, activation, for_weight, for_bias, *(t is None for t in (grad_sum, weight, bias)))
    return _BACKWARD_ROUTE.run(x.device, variant, x.numel(), launch)


def _backward(
    grad_y: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor,
    rms: bool, activation: str, for_weight: bool, for_bias: bool, shape: torch.Size, use_gluon: bool,
) -> list[Tensor]:  # fmt: skip
    from ceiling_scout.kernels.ops.norm.kernel import norm_backward, norm_partials, sum_partials

    grads = _allocate_backward(
        grad_y, grad_sum, x.view(shape), weight, bias, stats, rms, activation, for_weight, for_bias
    )
    rows, width = x.shape
    block, given = next_power_of_two(width), (x, weight, bias, stats)

    def run(config: BackwardConfig) -> None:
        max_programs = config.programs_per_sm * num_sms(x.device)
        programs = min(-(-rows // config.block_m), max_programs)
        separate = block == MAX_WIDTH and not config.use_gluon
        count, max_count = (SEPARATE_PARTIALS, SEPARATE_PARTIALS) if separate else (programs, max_programs)
        partials = [stats.new_empty((count, width)) if wanted else None for wanted in (for_weight, for_bias)]
        kernel, lined = norm_backward, [grad_y, x]
        if config.use_gluon:
            from ceiling_scout.kernels.ops.norm.kernel_sm90 import norm_backward as kernel

            lined = [
                tma_descriptor(matrix.unflatten(1, (-1, 64)), [1, block // 64, 64], use_gluon=True) for matrix in lined
            ]
        kernel[(programs,)](
            lined[0], grad_sum, lined[1], *given[1:], grads[0], *((None, None) if separate else partials),
            grad_y.stride(0), row_stride(grad_sum), x.stride(0), rows,
            width, block, config.block_m, rms, activation, config.num_stages, num_warps=config.num_warps,
        )  # fmt: skip
        if not (for_weight or for_bias):
            return
        if separate:
            norm_partials[(count, -(-width // 256))](
                grad_y, *given, *partials, grad_y.stride(0), x.stride(0), rows, width, 256, 8, rms, activation,
                num_warps=8,
            )  # fmt: skip
        columns = 8 if width <= 4096 else 32
        sum_partials[(-(-width // columns),)](
            *partials, grads[1] if for_weight else None, grads[-1] if for_bias else None,
            count, width, columns, next_power_of_two(max_count), num_warps=4 if config.use_gluon else 8,
        )  # fmt: skip

    _BACKWARD.run(x.device, (block, _value_bytes(x, grad_y), bool(activation), use_gluon), run)
    return grads


_forward_op = define_op(
    "norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool rms, str activation,"
    " bool keep_sum, ScalarType dtype, bool keep_stats) -> Tensor[]",
    _launch_forward,
    _allocate_forward,
)
_in_place_op = define_op(
    "norm_(Tensor(a!) x, Tensor residual, Tensor? weight, Tensor? bias, float eps, bool rms, str activation) -> ()",
    _launch_in_place,
    lambda *args: None,
)
_backward_op = define_op(
    "norm_backward(Tensor grad_y, Tensor? grad_sum, Tensor x, Tensor? weight, Tensor? bias, Tensor stats, bool rms,"
    " str activation, bool for_weight, bool for_bias) -> Tensor[]",
    _launch_backward,
    _allocate_backward,
)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float,
        rms: bool, activation: str, dtype: torch.dtype,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.added, ctx.rms, ctx.activation = residual is not None, rms, activation
        *results, stats = _forward_op(x, residual, weight, bias, eps, rms, activation, ctx.added, dtype, True)
        ctx.save_for_backward(results[1] if ctx.added else x, weight, bias, stats)
        if not torch.compiler.is_dynamo_compiling():
            ctx.set_materialize_grads(False)  # else an unread sum costs a fill and a read of zeros
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_sum: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("norm")
        x, weight, bias, stats = ctx.saved_tensors
        for_weight, for_bias = (grad_y is not None and needed for needed in ctx.needs_input_grad[2:4])
        grads = [grad_sum]
        if grad_y is not None:
            grads = _backward_op(
                grad_y, grad_sum, x, weight, bias, stats, ctx.rms, ctx.activation, for_weight, for_bias
            )
        return (
            grads[0], grads[0] if ctx.added else None,
            grads[1] if for_weight else None, grads[-1] if for_bias else None,
            None, None, None, None,
        )  # fmt: skip


def _check(x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    if x.ndim == 0 or not x.is_floating_point():
        raise ValueError(f"x must hold floats in at least one dimension; it is {x.dtype} of shape {tuple(x.shape)}.")
    if not eps >= 0:
        raise ValueError(f"eps must be zero or more, not {eps}.")
    for name, tensor, shape in (
        ("residual", residual, x.shape),
        ("weight", weight, x.shape[-1:]),
        ("bias", bias, x.shape[-1:]),
    ):
        if tensor is not None and (tensor.shape != shape or tensor.device != x.device):
            raise ValueError(
                f"{name} must have shape {tuple(shape)} on {x.device}, not {tuple(tensor.shape)} on {tensor.device}."
            )


def _sum_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)


def row_stride(rows: Tensor | None) -> int:
    return 0 if rows is None else rows.stride(0)


def _in_whole_vectors(tensor: Tensor | None) -> bool:
    """Of 16-bit values, and aligned for TMA."""
    return tensor is None or (tensor.element_size() == 2 and is_tma_aligned(tensor, 32))


def _value_bytes(*tensors: Tensor | None) -> int:
    return max(tensor.element_size() for tensor in tensors if tensor is not None)
