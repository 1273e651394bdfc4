"""Gather rows along edges, weight them and reduce them into targets, with no tensor of messages between."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.kernels.ops.gather_scatter.launch import reduce_rows, weight_gradient
from ceiling_scout.kernels.ops.gather_scatter.sort import SortedEdges
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.kernels.runtime.library import define_op, direct, needs_grad, refuse_second_derivative

MAX_ROWS = catalog.GATHER_SCATTER.max_rows  # of edges, sources or targets
MAX_WIDTH = catalog.GATHER_SCATTER.max_width
_INDICES, _SIZES = (torch.int64, torch.int32), (int, torch.SymInt)
_UNSORTED = (None,) * len(SortedEdges._fields)
_SORT = ", ".join(f"Tensor? {field}" for field in SortedEdges._fields)


def gather_scatter(
    x: Tensor,
    source: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    size: int,
    reduce: Literal["sum", "mean", "max"] = "sum",
    is_sorted: bool = False,
) -> Tensor:
    """Row `t` of the `size` results reduces `x[source[e]] * weight[e]` over the edges `e` with `target[e] == t`.

    A row with no edges is zero. `is_sorted` promises that `target` ascends, which saves a sort. Indices are never
    read on the host, so wrong ones cannot raise: an edge whose target is out of range is left out, one whose source
    is out of range carries NaN, and a broken promise makes the kernel's whole result NaN.
    """
    check(x, source, target, weight, size, reduce)
    if not is_supported(x, source, weight, size):
        return reference(x, source, target, weight, size, reduce)
    return along_edges(x, source, target, weight, size, reduce, is_sorted)


def is_supported(x: Tensor, source: Tensor, weight: Tensor | None, size: int) -> bool:
    edges, (sources, width) = source.shape[0], x.shape
    fits = 0 < size < MAX_ROWS and 0 < edges < MAX_ROWS and sources < MAX_ROWS and width <= MAX_WIDTH
    return fits and can_launch(x, weight)


def result_dtype(x: Tensor, weight: Tensor | None) -> torch.dtype:
    return x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)


def along_edges(
    x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, size: int, reduce: str, is_sorted: bool = False,
    by_target: Sequence[Tensor] = (), by_source: Sequence[Tensor] = (),
) -> Tensor:  # fmt: skip
    """Unchecked. `weight` may be [edges, heads]. Sorts from `sort_edges` spare each pass its own."""
    dtype = result_dtype(x, weight)
    if not needs_grad(x, weight):
        return _forward_op(x, source, target, weight, size, reduce, is_sorted, dtype, *(by_target or _UNSORTED))
    # The backward finds each maximum's edges by their value, so that is kept unrounded.
    kept = torch.float32 if reduce == "max" else dtype
    sorts = (*(by_target or _UNSORTED), *(by_source or _UNSORTED))
    return _GatherScatter.apply(x, source, target, weight, size, reduce, is_sorted, kept, *sorts).to(dtype)


def reference(x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, size: int, reduce: str) -> Tensor:
    dtype = result_dtype(x, weight)
    wide = torch.promote_types(dtype, torch.float32)
    # One row more on each side takes the indices that are out of range.
    exists = (source >= 0) & (source < len(x))
    messages = torch.cat((x, x.new_zeros(1, x.shape[1]))).to(wide)[source.long().where(exists, len(x))]
    messages = (messages if weight is None else messages * weight[:, None]).where(exists[:, None], torch.nan)
    target = target.long().where((target >= 0) & (target < size), size)
    degree = target.new_zeros(size + 1).index_add(0, target, torch.ones_like(target))[:, None]
    if reduce == "max":
        lowest = messages.new_full((size + 1, x.shape[1]), -torch.inf)
        result = lowest.scatter_reduce(0, target[:, None].expand_as(messages), messages, "amax").where(degree > 0, 0)
    else:
        result = messages.new_zeros(size + 1, x.shape[1]).index_add(0, target, messages)
    return (result / degree.clamp(min=1) if reduce == "mean" else result)[:size].to(dtype)


def _allocate_forward(
    x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, size: int, reduce: str, is_sorted: bool,
    dtype: torch.dtype, *by_target: Any,
) -> Tensor:  # fmt: skip
    return x.new_empty((size, x.shape[1]), dtype=dtype)


def _launch_forward(
    x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, size: int, reduce: str, is_sorted: bool,
    dtype: torch.dtype, *by_target: Any,
) -> Tensor:  # fmt: skip
    return reduce_rows(reduce, x, source, target, weight, size, dtype, _given(by_target), is_sorted)


def _allocate_backward(
    grad: Tensor, x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, amax: Tensor | None,
    is_sorted: bool, for_x: bool, for_weight: bool, *by_source: Any,
) -> list[Tensor]:  # fmt: skip
    wanted = (x if for_x else None, weight if for_weight else None)
    return [tensor.new_empty(tensor.shape) for tensor in wanted if tensor is not None]


def _launch_backward(
    grad: Tensor, x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, amax: Tensor | None,
    is_sorted: bool, for_x: bool, for_weight: bool, *by_source: Any,
) -> list[Tensor]:  # fmt: skip
    if amax is not None:  # edges that tie share the gradient evenly, as in torch
        grad = grad / reduce_rows("ties", x, source, target, weight, len(grad), torch.float32, None, is_sorted, amax)
    grads = []
    if for_x:  # the same reduction, along reversed edges
        mode, own, edges = "grad" if amax is None else "max_grad", None if amax is None else x, _given(by_source)
        grads.append(reduce_rows(mode, grad, target, source, weight, len(x), x.dtype, edges, own=own, amax=amax))
    if for_weight and weight is not None:
        grads.append(weight_gradient(grad, x, source, target, weight, amax))
    return grads


def _given(sort: Sequence[Any]) -> SortedEdges | None:
    return None if sort[0] is None else SortedEdges(*sort)


_forward_op = direct(
    define_op(
        "gather_scatter(Tensor x, Tensor source, Tensor target, Tensor? weight, SymInt size, str reduce,"
        f" bool is_sorted, ScalarType dtype, {_SORT}) -> Tensor",
        _launch_forward,
        _allocate_forward,
    )
)
_backward_op = direct(
    define_op(
        "gather_scatter_backward(Tensor grad, Tensor x, Tensor source, Tensor target, Tensor? weight, Tensor? amax,"
        f" bool is_sorted, bool for_x, bool for_weight, {_SORT}) -> Tensor[]",
        _launch_backward,
        _allocate_backward,
    )
)


class _GatherScatter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, size: int, reduce: str,
        is_sorted: bool, dtype: torch.dtype, *sorts: Any,
    ) -> Tensor:  # fmt: skip
        by_target, by_source = sorts[: len(_UNSORTED)], sorts[len(_UNSORTED) :]
        result = _forward_op(x, source, target, weight, size, reduce, is_sorted, dtype, *by_target)
        ctx.is_sorted, ctx.reduce = is_sorted, reduce
        bounds = by_target[-1] if reduce == "mean" else None
        ctx.save_for_backward(x, source, target, weight, result if reduce == "max" else None, bounds, *by_source)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("gather_scatter")
        x, source, target, weight, amax, bounds, *by_source = ctx.saved_tensors
        if ctx.reduce == "mean":
            degree = _degrees(target, grad.shape[0]) if bounds is None else bounds[:-1, 1] - bounds[:-1, 0]
            grad = (grad / degree.clamp(min=1).float()[:, None]).to(grad.dtype)  # a degree can be past float16's range
        for_x, for_weight = ctx.needs_input_grad[0], weight is not None and ctx.needs_input_grad[3]
        grads = _backward_op(grad, x, source, target, weight, amax, ctx.is_sorted, for_x, for_weight, *by_source)
        unused = (None,) * 4 + _UNSORTED * 2
        return grads[0] if for_x else None, None, None, grads[-1] if for_weight else None, *unused


def _degrees(target: Tensor, size: int) -> Tensor:
    exists = (target >= 0) & (target < size)
    return target.new_zeros(size, dtype=torch.int32).index_add_(0, target.where(exists, 0), exists.int())


def check(x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, size: int, reduce: str) -> None:
    if x.ndim != 2 or not x.is_floating_point():
        raise ValueError(f"x must be a matrix of floats; it is {x.dtype} of shape {tuple(x.shape)}.")
    if reduce not in ("sum", "mean", "max"):
        raise ValueError(f"Unknown reduce {reduce!r}. Use one of: sum, mean, max.")
    if not isinstance(size, _SIZES) or size < 0:
        raise ValueError(f"size must be a whole number, zero or more, not {size!r}.")
    if source.dtype not in _INDICES or target.dtype not in _INDICES:
        raise ValueError(f"source and target must be int32 or int64, not {source.dtype} and {target.dtype}.")
    if weight is not None and not weight.is_floating_point():
        raise ValueError(f"weight must hold floats, not {weight.dtype}.")
    shape, device = (source.numel(),), x.device
    for name, tensor in (("source", source), ("target", target), ("weight", weight)):
        if tensor is not None and (tensor.shape != shape or tensor.device != device):
            raise ValueError(
                f"{name} must have one value an edge, shape ({source.numel()},), on {x.device}, "
                f"not {tuple(tensor.shape)} on {tensor.device}."
            )
