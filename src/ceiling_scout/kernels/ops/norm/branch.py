"""The end of a residual branch in training: its dropout and bias, the add, the norm, and autocast's casts around them.

The backward pass of all these is one kernel. Dropout's mask is torch's own, so the random numbers are eager's.
"""

from typing import Any

import torch
from torch import Tensor

from ceiling_scout.kernels.common.column_sums import add_up
from ceiling_scout.kernels.ops.norm.op import BackwardConfig, forward_into, row_stride
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.kernels.runtime.device import as_contiguous, as_rows, next_power_of_two, num_sms
from ceiling_scout.kernels.runtime.library import define_op, refuse_second_derivative

MAX_WIDTH = 4096  # past it, a third accumulator would spill


def _configs(block: int) -> list[BackwardConfig]:
    """Eight values a thread: with more, the programs that are launched on an SM do not all fit its registers."""
    rows = max(1, 1024 // block)
    return [BackwardConfig(rows, rows * block // 256, stages, MAX_WIDTH // (rows * block)) for stages in (3, 1)]


BACKWARD = Autotuner("branch_norm_backward", _configs, __file__)


def branch_norm(
    branch: Tensor, branch_bias: Tensor | None, dropped: Tensor | None, kept: Tensor | None, rate: float,
    residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool, dtype: torch.dtype,
    copies: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The norm in `dtype`, the sum, and with `copies` the norm in the branch's dtype too.

    `branch` holds `branch_bias` already, which only gets its gradient here. `dropped` and `kept` are what
    `native_dropout` made of the branch, outside autograd.
    """
    return _BranchNorm.apply(branch, branch_bias, residual, weight, bias, dropped, kept, rate, eps, rms, dtype, copies)


def _allocate(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool, dtype: torch.dtype,
    copies: bool,
) -> list[Tensor]:  # fmt: skip
    dtypes = dtype, torch.promote_types(x.dtype, residual.dtype), *[x.dtype] * copies
    return [
        x.new_empty((*x.shape[:-1], 2), dtype=torch.float32),
        *(x.new_empty(x.shape, dtype=each) for each in dtypes),
    ]


def _launch(x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> list[Tensor]:
    stats, y, total, *copy = results = _allocate(x, residual, weight, bias, *settings)
    forward_into((y, total, stats), x, residual, weight, bias, settings[0], settings[1], "", *copy)
    return results


def _allocate_backward(
    grad_y: Tensor, grad_sum: Tensor | None, total: Tensor, weight: Tensor | None, grad_copy: Tensor | None,
    stats: Tensor, kept: Tensor | None, gain: float, rms: bool, dtype: torch.dtype, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    """The sum's gradient; the branch's, if that is another; and the wanted of weight, bias and the branch's bias."""
    of_branch = [total.new_empty(total.shape, dtype=dtype)] if kept is not None or dtype != total.dtype else []
    return [total.new_empty(total.shape), *of_branch, *(stats.new_empty(total.shape[-1]) for _ in range(sum(wanted)))]


def _launch_backward(
    grad_y: Tensor, grad_sum: Tensor | None, total: Tensor, weight: Tensor | None, grad_copy: Tensor | None,
    stats: Tensor, kept: Tensor | None, gain: float, rms: bool, dtype: torch.dtype, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    from ceiling_scout.kernels.ops.norm.kernel import norm_backward

    grads = _allocate_backward(grad_y, grad_sum, total, weight, grad_copy, stats, kept, gain, rms, dtype, wanted)
    of_rows, of_columns = grads[: len(grads) - sum(wanted)], grads[len(grads) - sum(wanted) :]
    grad_y, grad_sum, total = as_rows(grad_y), None if grad_sum is None else as_rows(grad_sum), as_rows(total)
    (rows, width), block = total.shape, next_power_of_two(total.shape[1])

    def run(config: BackwardConfig) -> None:
        max_programs = config.programs_per_sm * num_sms(total.device)
        programs = min(-(-rows // config.block_m), max_programs)
        partials = [stats.new_empty((programs, width)) if is_wanted else None for is_wanted in wanted]
        norm_backward[(programs,)](
            grad_y, grad_sum, total, as_contiguous(weight), None, stats, of_rows[0], *partials[:2],
            grad_y.stride(0), row_stride(grad_sum), total.stride(0), rows, width, block, config.block_m, rms, "",
            config.num_stages, as_contiguous(grad_copy), as_contiguous(kept), of_rows[1] if len(of_rows) > 1 else None,
            partials[2], gain, num_warps=config.num_warps,
        )  # fmt: skip
        add_up([each for each in partials if each is not None], of_columns, max_programs)

    BACKWARD.run(total.device, (block,), run)
    return grads


_forward_op = define_op(
    "branch_norm(Tensor x, Tensor residual, Tensor? weight, Tensor? bias, float eps, bool rms, ScalarType dtype,"
    " bool copies) -> Tensor[]",
    _launch,
    _allocate,
)
_backward_op = define_op(
    "branch_norm_backward(Tensor grad_y, Tensor? grad_sum, Tensor total, Tensor? weight, Tensor? grad_copy,"
    " Tensor stats, Tensor? kept, float gain, bool rms, ScalarType dtype, bool[] wanted) -> Tensor[]",
    _launch_backward,
    _allocate_backward,
)


class _BranchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, branch: Tensor, branch_bias: Tensor | None, residual: Tensor, weight: Tensor | None,
        bias: Tensor | None, dropped: Tensor | None, kept: Tensor | None, rate: float, *settings: Any,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        stats, *results = _forward_op(branch if dropped is None else dropped, residual, weight, bias, *settings)
        ctx.save_for_backward(results[1], weight, stats, kept)
        ctx.settings = 1 / (1 - rate), settings[1], branch.dtype
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_sum: Tensor | None, *grad_copy: Tensor | None) -> Any:
        refuse_second_derivative("norm")
        total, weight, stats, kept = ctx.saved_tensors
        of_norm = [each for each in (grad_y, *grad_copy) if each is not None]
        if not of_norm and grad_sum is None:
            return (None,) * 12
        _, for_branch_bias, _, for_weight, for_bias = ctx.needs_input_grad[:5]
        wanted = [for_weight and bool(of_norm), for_bias and bool(of_norm), for_branch_bias]
        first, second, *_ = *(of_norm or [torch.zeros_like(total)]), None
        grads = list(_backward_op(first, grad_sum, total, weight, second, stats, kept, *ctx.settings, wanted))
        of_branch_bias, of_bias, of_weight = (grads.pop() if is_wanted else None for is_wanted in reversed(wanted))
        return grads[-1], of_branch_bias, grads[0], of_weight, of_bias, *[None] * 7
