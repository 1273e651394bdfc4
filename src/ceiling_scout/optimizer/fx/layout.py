"""Strides: giving a result the memory order that its readers expect, and whether it may be a slice of a wider one."""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ceiling_scout.compat.torch import enable_python_dispatcher
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import no_side_effects_between, written_by
from ceiling_scout.optimizer.fx.ops import graph_op

_READS_THE_LAYOUT = ("strid", "storage", "is_contiguous", "data_ptr")


def views_if_laid_out_as(start: Node, value: Any) -> dict[Node, Any] | None:
    """New examples for `start` and its views. None if one would fail or copy, is written to, or is returned."""
    values, waiting = {start: value}, set(start.users)
    while waiting:
        waiting.remove(node := min(waiting))
        if not _only_reads(node, values):
            return None
        if fx.share_memory(fx.example(node), fx.example(start)):
            values[node] = evaluate(node, values, value.fake_mode)
            if not fx.share_memory(values[node], value):
                return None
            waiting.update(node.users)
    return values


def _only_reads(node: Node, views: dict[Node, Any]) -> bool:
    name = fx.op_name(node)
    if (fx.is_our_op(node) or node.op == "call_method") and (written := written_by(node)):
        return views.keys().isdisjoint(written)
    if name == "dropout":  # switched off, it returns its input, though its example may be a copy
        return False
    is_ours = fx.is_our_op(node) or fx.package_of(node) == "ceiling_scout"  # our kernels take any strides
    is_known = is_ours or (name and not any(word in name for word in _READS_THE_LAYOUT))
    return bool(is_known) and no_side_effects_between(node, node.next)


def evaluate(node: Node, values: dict[Node, Any], mode: Any) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), lambda other: values.get(other, fx.example(other)))
    try:
        with mode, mode.shape_env.suppress_guards() if mode.shape_env else nullcontext(), enable_python_dispatcher():
            if isinstance(node.target, str):
                return getattr(args[0], node.target)(*args[1:], **kwargs)
            return node.target(*args, **kwargs)
    except (RuntimeError, ValueError):
        return None


@graph_op
def in_memory_order(x: Tensor, order: list[int]) -> Tensor:
    """By way of a flat view: `contiguous` keeps the strides of sizes of 1, from which later ops take their layout."""
    dense = x.permute(order).contiguous()
    return writable(dense.view(-1).view(dense.shape).permute([order.index(dim) for dim in range(x.ndim)]))


def writable(view: Tensor) -> Tensor:
    """For a view that stands in for a new tensor: one made without autograd could not be written to with it."""
    return view if torch.is_grad_enabled() else view.detach()


def order_of_rows(node: Node) -> list[int] | None:
    """The permutation that makes the tensor contiguous, if there is one that keeps its last dimension last."""
    x = fx.example(node)
    if x.is_contiguous():
        return list(range(x.ndim))
    order = [*memory_order(x, range(x.ndim - 1)), x.ndim - 1]
    return order if x.permute(order).is_contiguous() else None


def memory_order(x: Tensor, dims: Collection[int]) -> list[int]:
    return sorted(dims, key=lambda dim: -fx.size_hint(x.stride()[dim]))
