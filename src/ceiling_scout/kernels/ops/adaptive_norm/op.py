"""The adaptive norm (adaLN) of diffusion transformers, and the gated residual before it, for inference.

x and the residual are (samples, length, width). The other tensors broadcast against them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.kernels.runtime.device import can_launch, next_power_of_two
from ceiling_scout.kernels.runtime.library import define_op, needs_grad

VALUES_PER_WARP, MAX_WARPS = 1024, 16


def adaptive_norm(
    x: Tensor, gate: Tensor | None, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, scale: Tensor,
    shift: Tensor | None, offset: float, eps: float, rms: bool, dtype: torch.dtype, sum_dtype: torch.dtype | None,
) -> list[Tensor]:  # fmt: skip
    """`norm(residual + gate * x) * (offset + scale) + shift` in `dtype`; then the sum, if it has a dtype."""
    tensors = x, gate, residual, weight, bias, scale, shift
    return (_op if _is_ours(*tensors) else reference)(*tensors, offset, eps, rms, dtype, sum_dtype)


def gated_residual(x: Tensor, gate: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    if _is_ours(x, gate, residual):
        return _residual_op(x, gate, residual, dtype)
    return _sum(x, gate, residual).to(dtype).contiguous()


def reference(
    x: Tensor, gate: Tensor | None, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, scale: Tensor,
    shift: Tensor | None, offset: float, eps: float, rms: bool, dtype: torch.dtype, sum_dtype: torch.dtype | None,
) -> list[Tensor]:  # fmt: skip
    total = _sum(x, gate, residual)
    y = (F.rms_norm if rms else F.layer_norm)(total, total.shape[-1:], eps=eps)
    y = _sum(_sum(y, weight, bias), offset + scale.to(y.dtype), shift)
    return [y.to(dtype).contiguous(), *([total.to(sum_dtype).contiguous()] if sum_dtype else [])]


def _sum(x: Tensor, factor: Tensor | None, addend: Tensor | None) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = x if factor is None else x * factor
    return x if addend is None else x + addend


def _is_ours(x: Tensor, *others: Tensor | None) -> bool:
    return can_launch(x, *others) and not needs_grad(x, *others) and catalog.ADAPTIVE_NORM.accepts(width=x.shape[-1])


def _run(
    tensors: tuple[Any, ...], total: Tensor | None, y: Tensor | None, offset: float = 0, eps: float = 0,
    rms: bool = False,
) -> None:  # fmt: skip
    from ceiling_scout.kernels.ops.adaptive_norm.kernel import adaptive_norm as kernel

    samples, length, width = shape = tensors[0].shape

    def strided(tensor: Tensor) -> tuple[Any, ...]:
        tensor = tensor.expand(shape)
        tensor = tensor if tensor.stride(2) == 1 else tensor.contiguous()
        return tensor, *tensor.stride()[:2]

    block = next_power_of_two(width)
    kernel[(samples * length,)](
        *(None if each is None else strided(each) for each in tensors), total, y, length, offset, eps, rms, width,
        block, num_warps=min(max(block // VALUES_PER_WARP, 1), MAX_WARPS),
    )  # fmt: skip


def _allocate(x: Tensor, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=dtype) for dtype in rest[-2:] if dtype]


def _launch(*args: Any) -> list[Tensor]:
    y, *total = _allocate(*args)
    _run(args[:7], total[0] if total else None, y, *args[7:10])
    return [y, *total]


def _allocate_residual(x: Tensor, gate: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _launch_residual(x: Tensor, gate: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    _run((x, gate, residual, *[None] * 4), total := _allocate_residual(x, gate, residual, dtype), None)
    return total


_op = define_op(
    "adaptive_norm(Tensor x, Tensor? gate, Tensor? residual, Tensor? weight, Tensor? bias, Tensor scale, Tensor? shift,"
    " float offset, float eps, bool rms, ScalarType dtype, ScalarType? sum_dtype) -> Tensor[]",
    _launch,
    _allocate,
)
_residual_op = define_op(
    "gated_residual(Tensor x, Tensor gate, Tensor residual, ScalarType dtype) -> Tensor",
    _launch_residual,
    _allocate_residual,
)
