"""Strides: giving a result the memory order that its readers expect, and whether it may be a slice of a wider one."""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ceiling_scout.compat.torch import enable_python_dispatcher, tree_leaves
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.aliases import aliases_of
from ceiling_scout.optimizer.fx.checkpoints import is_checkpoint
from ceiling_scout.optimizer.fx.dataflow import is_random
from ceiling_scout.optimizer.fx.effects import is_ever_written, is_written, no_side_effects_between, written_by
from ceiling_scout.optimizer.fx.ops import graph_op

_READS_THE_LAYOUT = ("strid", "storage", "is_contiguous", "data_ptr")
_COPYING_A_SLICE = ("contiguous", "reshape", "reshape_as", "flatten", "ravel", "to")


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


def examples_if_laid_out_as(start: Node, value: Any) -> dict[Node, Any] | None:
    """New examples for `start` and all that views it or inherits its strides. None if the program could tell."""
    values, waiting = {start: value}, set(start.users)
    while waiting:
        waiting.remove(node := min(waiting))
        sources = [each for each in node.all_input_nodes if each in values]
        if node.op == "output":
            is_hidden = all(_may_be_returned(each, values) for each in sources)
        elif hasattr(node.target, "whole_call"):  # the function may take views, and was probed in the plain order
            is_hidden = all(_has_the_plain_order(values[each]) for each in sources)
        elif is_random(node) or not (fx.is_transposing_attribute(node) or _only_reads(node, values)):
            return None  # draws go in memory's order
        elif written_by(node) or not (old := _tensors_in(fx.example(node))):
            continue
        else:
            no_autocast = torch.autocast("cuda" if value.is_cuda else "cpu", enabled=False)
            with torch.set_grad_enabled(any(each.grad_fn for each in old)), no_autocast:
                new = _tensors_in(result := evaluate(node, values, value.fake_mode))
            is_view = any(fx.share_memory([values[source] for source in sources], each) for each in new)
            if not is_view and list(map(_strides, new)) == list(map(_strides, old)):
                continue
            is_hidden = [each.dtype for each in new] == [each.dtype for each in old]  # so it did not fail, either
            values[node] = result
            waiting.update(node.users)
        if not is_hidden:
            return None
    # Strides decide whether `reshape` and `contiguous` copy, which a write would show.
    return None if any(is_ever_written(node) and is_written(node) for node in values) else values


def _may_be_returned(node: Node, values: dict[Node, Any]) -> bool:
    """With the strides that it had, and on memory that nothing else reads: the caller may write to it."""
    new, old = values[node], fx.example(node)
    if not isinstance(new, Tensor) or _strides(new) != _strides(old):
        return False
    return all(len(other.users) == 1 for other, each in values.items() if fx.share_memory(each, new))


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def _wide_dims(x: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(x.shape) if fx.size_hint(size) != 1]


def _strides(x: Tensor) -> list[int]:
    return [fx.size_hint(x.stride()[dim]) for dim in _wide_dims(x)]


def _has_the_plain_order(x: Tensor) -> bool:
    return memory_order(x, _wide_dims(x)) == _wide_dims(x)


def have_one_order(x: Tensor, other: Tensor) -> bool:
    """Of two tensors of one shape."""
    return memory_order(x, _wide_dims(other)) == memory_order(other, _wide_dims(other))


@graph_op
def with_gaps(x: Tensor, order: list[int], dim: int, gap: int) -> Tensor:
    """A copy, sliced from a tensor `gap` longer in `dim`. Whether `contiguous` and `reshape` copy depends on that."""
    longer = torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, gap))
    return writable(in_memory_order(longer, order).narrow(dim, 0, x.shape[dim]))


def would_gaps_show(start: Node) -> bool:
    """Whether the program could tell if this dense tensor were a slice of a larger one."""
    aliases = aliases_of(start)
    readers = {user for alias in aliases for user in alias.users}
    if any(user.op == "output" or is_checkpoint(user) or _reads_the_layout(user) for user in readers):
        return True
    return any(fx.called(alias) in _COPYING_A_SLICE for alias in aliases) and is_written(start)


def _reads_the_layout(node: Node) -> bool:
    return any(word in fx.called(node) for word in _READS_THE_LAYOUT)


def is_dense_in(x: Tensor, order: list[int] | tuple[int, ...]) -> bool:
    return x.permute(order).is_contiguous()


def _only_reads(node: Node, views: dict[Node, Any]) -> bool:
    name = fx.op_name(node)
    if (fx.is_our_op(node) or node.op == "call_method") and (written := written_by(node)):
        return views.keys().isdisjoint(written)
    if name == "dropout":  # switched off, it returns its input, though its example may be a copy
        return False
    is_ours = fx.is_our_op(node) or fx.package_of(node) == "ceiling_scout"  # our kernels take any strides
    is_known = is_ours or (name and not _reads_the_layout(node))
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
    return order if is_dense_in(x, order) else None


def memory_order(x: Tensor, dims: Collection[int]) -> list[int]:
    return sorted(dims, key=lambda dim: -fx.size_hint(x.stride()[dim]))
