"""What the fused and the sparse linear layers ask of their operands."""

import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.device import is_tma_aligned
from ceiling_scout.kernels.runtime.library import define_op


def is_half(x: Tensor) -> bool:
    return x.dtype in (torch.float16, torch.bfloat16)


def aligned_rows(tensor: Tensor) -> Tensor:
    """A TMA-aligned matrix, given a width that allows it."""
    rows = tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
    return rows if is_tma_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)


def check_linear(x: Tensor, values: Tensor, shape: tuple[int, ...], bias: Tensor | None) -> None:
    """`values` stand for a weight of this shape."""
    if x.ndim == 0 or x.shape[-1] != shape[1]:
        raise ValueError(f"x must end in the weight's {shape[1]} inputs; its shape is {tuple(x.shape)}.")
    if bias is not None and bias.shape != (shape[0],):
        raise ValueError(f"bias must have shape ({shape[0]},), not {tuple(bias.shape)}.")
    for name, tensor in (("x", x), ("bias", bias)):
        if tensor is not None and (tensor.dtype != values.dtype or tensor.device != values.device):
            raise ValueError(
                f"{name} must be {values.dtype} on {values.device} like the weight, "
                f"not {tensor.dtype} on {tensor.device}."
            )


def mm_into(total: Tensor, left: Tensor, right: Tensor, accumulate: bool = False) -> Tensor:
    """`total` may be float32 where the operands have 16 bits. Their product is then never rounded to those."""
    if total.dtype == left.dtype or not total.is_cuda:
        return total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=accumulate)
    if accumulate:
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    return torch.mm(left, right, out_dtype=total.dtype, out=total)


def _allocate_wide(rows: Tensor, x: Tensor) -> Tensor:
    return rows.new_empty((rows.shape[1], x.shape[1]), dtype=torch.float32)


_wide_gradient = define_op(
    "weight_gradient(Tensor rows, Tensor x) -> Tensor",
    lambda rows, x: mm_into(_allocate_wide(rows, x), rows.T, x),
    _allocate_wide,
)


def weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a linear layer whose weight is stored in `dtype`. Under autocast, the GEMM writes float32 itself."""
    rows, x = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
    is_widened = dtype == torch.float32 and is_half(x) and not torch.is_grad_enabled()
    return _wide_gradient(rows, x) if is_widened else rows.T @ x
