"""An RMSNorm of each head of the queries and keys, then their rotary embedding, in one pass over memory each way."""

from typing import Any

import torch
from torch import Tensor

from ceiling_scout.kernels.common.column_sums import add_up
from ceiling_scout.kernels.ops.rotary.op import reference as rotary_reference
from ceiling_scout.kernels.runtime.device import can_launch, num_sms
from ceiling_scout.kernels.runtime.library import define_op, refuse_second_derivative

HEAD_DIMS = (16, 32, 64, 128, 256)
MAX_ROWS = 2**30  # heads of all tokens
PROGRAMS_PER_SM, BACKWARD_PROGRAMS_PER_SM = 8, 2  # for each of q and k
BLOCK_VALUES, NUM_WARPS = 2048, 4  # a thread takes 16 bytes of each half of a row


def norm_rotary(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """q and k are (batch, length, heads, head_dim), and the tables (batch or 1, length, head_dim)."""
    operands = q, k, q_weight, k_weight, cos, sin
    if not can_launch(*operands) or q.shape[-1] not in HEAD_DIMS:
        return reference(*operands, eps, dtype)
    return _NormRotary.apply(*operands, eps, dtype)


def reference(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    def normed(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (torch.nn.functional.rms_norm(wide, x.shape[-1:], eps=eps) * weight).transpose(1, 2)

    q, k = (x.transpose(1, 2) for x in rotary_reference(normed(q, q_weight), normed(k, k_weight), cos, sin))
    return q.to(dtype).contiguous(), k.to(dtype).contiguous()


def _run(
    operands: tuple[Tensor, ...], grads: tuple[Any, Any], results: list[Tensor], eps: float, for_weights: bool
) -> Tensor | None:
    """Returns the two weights' gradients, if they are wanted."""
    from ceiling_scout.kernels.ops.norm_rotary.kernel import norm_rotate

    q, k, q_weight, k_weight, cos, sin, *grads = (  # type: ignore[assignment]
        x if x is None or x.stride(-1) == 1 else x.contiguous() for x in (*operands, *grads)
    )
    (batch, length, q_heads, size), k_heads = q.shape, k.shape[2]
    if cos.stride() != sin.stride():
        cos, sin = cos.contiguous(), sin.contiguous()
    if (rows := batch * length * max(q_heads, k_heads)) > MAX_ROWS:
        raise ValueError(f"There are {rows:,} heads in all tokens, and at most {MAX_ROWS:,} can be rotated at once.")
    block = BLOCK_VALUES // size
    max_programs = (BACKWARD_PROGRAMS_PER_SM if for_weights else PROGRAMS_PER_SM) * num_sms(q.device)
    programs = min(-(-rows // block), max_programs)
    parts = q.new_empty((programs, 2, size), dtype=torch.float32) if for_weights else None
    strides = [(0,) if x is None else x.stride()[:-1] for x in (q, k, *grads, cos.expand(batch, length, size))]
    norm_rotate[(programs, 2)](
        q, k, q_weight, k_weight, *grads, *results, parts, cos, sin, *strides, batch * length, length, eps, q_heads,
        k_heads, size // 2, block, num_warps=NUM_WARPS,
    )  # fmt: skip
    if parts is None:
        return None
    add_up([parts.flatten(1)], [totals := torch.empty_like(parts[0])], max_programs)
    return totals


def _allocate(q: Tensor, k: Tensor, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=rest[-1]) for x in (q, k)]


def _launch(*args: Any) -> list[Tensor]:
    results = _allocate(*args)
    _run(args[:6], (None, None), results, args[6], for_weights=False)
    return results


def _allocate_backward(q: Tensor, k: Tensor, *rest: Any) -> list[Tensor]:
    of_weights = [q.new_empty((2, q.shape[-1]), dtype=torch.float32)] if rest[-1] else []
    return [q.new_empty(q.shape), k.new_empty(k.shape), *of_weights]


def _launch_backward(*args: Any) -> list[Tensor]:
    (grad_q, grad_k, eps, for_weights), results = args[6:], _allocate_backward(*args[:2], False)
    of_weights = _run(args[:6], (grad_q, grad_k), results, eps, for_weights)
    return results if of_weights is None else [*results, of_weights]


_OPERANDS = "Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin"
_op = define_op(f"norm_rotary({_OPERANDS}, float eps, ScalarType dtype) -> Tensor[]", _launch, _allocate)
_backward_op = define_op(
    f"norm_rotary_backward({_OPERANDS}, Tensor grad_q, Tensor grad_k, float eps, bool for_weights) -> Tensor[]",
    _launch_backward,
    _allocate_backward,
)


class _NormRotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*args[:6])
        ctx.eps = args[6]
        return tuple(_op(*args))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("norm_rotary")
        grad_q, grad_k, *of_weights = _backward_op(*ctx.saved_tensors, *grads, ctx.eps, any(ctx.needs_input_grad[2:4]))
        return grad_q, grad_k, *(of_weights[0].unbind() if of_weights else (None, None)), *[None] * 4
