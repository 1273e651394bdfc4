"""A bias's gradient, in the pass that takes the gradient through the layer's activation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.device import as_rows, can_launch_on_dense, next_power_of_two, num_sms
from ceiling_scout.kernels.runtime.library import define_op

BLOCK_M, BLOCK_N, NUM_WARPS = 64, 64, 4
PROGRAMS_PER_SM = 4
MAX_PARTS = 256


def takes(grad: Tensor) -> bool:
    return can_launch_on_dense(grad) and grad.element_size() == 2 and not torch.is_grad_enabled()


def bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    if takes(grad):
        return gradient_op(grad, None, "", dtype)[0]
    return grad.reshape(-1, grad.shape[-1]).sum(0, dtype=dtype)


def add_up(partials: Sequence[Tensor], totals: Sequence[Tensor], max_parts: int) -> None:
    from ceiling_scout.kernels.common.column_sums_kernel import add_up_partials

    if partials:
        parts, width = partials[0].shape
        add_up_partials[(-(-width // 8), len(partials))](
            tuple(partials), tuple(totals), parts, width, 8, next_power_of_two(max_parts), num_warps=8
        )


def _allocate(grad: Tensor, preact: Tensor | None, activation: str, dtype: torch.dtype) -> list[Tensor]:
    return [grad.new_empty(grad.shape[-1], dtype=dtype), *([] if preact is None else [grad.new_empty(grad.shape)])]


def _launch(grad: Tensor, preact: Tensor | None, activation: str, dtype: torch.dtype) -> list[Tensor]:
    from ceiling_scout.kernels.common.column_sums_kernel import bias_partials

    results, grad = _allocate(grad, preact, activation, dtype), as_rows(grad)
    (rows, width), strips = grad.shape, -(-grad.shape[1] // BLOCK_N)
    max_parts = min(MAX_PARTS, max(1, PROGRAMS_PER_SM * num_sms(grad.device) // strips))
    partials = grad.new_empty((min(max_parts, -(-rows // BLOCK_M)), width), dtype=torch.float32)
    bias_partials[(strips, len(partials))](
        grad, None if preact is None else preact.contiguous(), None if preact is None else results[1], partials,
        grad.stride(0), rows, width, BLOCK_M, BLOCK_N, activation, num_warps=NUM_WARPS,
    )  # fmt: skip
    add_up([partials], results[:1], max_parts)
    return results


# The bias's gradient and, given the pre-activations, theirs.
gradient_op = define_op(
    "bias_gradient(Tensor grad, Tensor? preact, str activation, ScalarType dtype) -> Tensor[]", _launch, _allocate
)
