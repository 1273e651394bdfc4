"""Side effects and aliasing: whether work may move, and whether one kernel may stand in for several nodes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ceiling_scout.compat.fx import schema_of
from ceiling_scout.compat.torch import OperatorBase, OpOverloadPacket, set_grad_enabled, tree_leaves, version_of
from ceiling_scout.optimizer.fx import nodes as fx

_AUGMENTED = {getattr(operator, name) for name in dir(operator) if name[0] == "i" and hasattr(operator, name[1:])}


def has_no_external_users(nodes: Sequence[Node]) -> bool:
    """Whether nothing else reads any of the nodes but the last."""
    return all(set(nodes).issuperset(node.users) for node in nodes[:-1])


def no_side_effects_between(first: Node, last: Node) -> bool:
    """Whether inputs read at `first` can be read just before `last`: nothing between writes or switches a mode."""
    while first is not last:
        if _has_effects(first):
            return False
        first = first.next
    return True


def can_run_at_the_last(nodes: Sequence[Node]) -> bool:
    """Like `no_side_effects_between`, but allowing writes to tensors that the nodes have not read so far."""
    node, read = nodes[0], list[Any]()
    while node is not nodes[-1]:
        if node in nodes:
            read += tree_leaves([fx.example(source) for source in node.all_input_nodes])
        elif _has_effects(node):
            written = [fx.example(each) for each in written_by(node)] if fx.called(node) else []
            if not written or any(_may_change(read, each) for each in written):
                return False
        node = node.next
    return True


def _may_change(values: list[Any], written: Any) -> bool:
    return not isinstance(written, Tensor) or written.layout != torch.strided or fx.share_memory(values, written)


def _target_name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def written_by(node: Node) -> list[Node]:
    """The inputs that the call may write to."""
    inputs, name = node.all_input_nodes, _target_name(node)
    if fx.is_our_op(node):
        given = zip(schema_of(node.target).arguments, node.args, strict=False)
        return [each for parameter, value in given if parameter.is_write for each in tree_leaves(value) if each]
    if node.target in (F.embedding, F.embedding_bag):  # `max_norm` rescales the rows that it reads
        named = fx.named_arguments(node, dict.fromkeys(("input", "weight", "padding_idx or offsets", "max_norm")))
        return [] if named["max_norm"] is None else [named["weight"]]
    is_in_place = name.endswith("_") and node.target not in (operator.and_, operator.or_, "__abs__")
    if is_in_place or name == "setitem" or node.target in _AUGMENTED or fx.is_told_in_place(node):
        return [each for each in tree_leaves(node.args[:1]) if isinstance(each, Node)] or inputs[:1]  # or a list
    if fx.is_registered_op(node) or name in ("autograd_function_apply", "triton_kernel_wrapper_mutation"):
        return inputs[:1] + list(filter(is_ever_written, inputs[1:]))
    is_foreign = not fx.called(node) and fx.package_of(node) not in ("", "builtins", "ceiling_scout")
    return list(filter(is_ever_written, inputs)) if is_foreign or "out" in node.kwargs else []


def is_ever_written(node: Node) -> bool:
    """Tracing has counted the writes to each tensor and its views."""
    value = fx.example(node)
    return isinstance(value, Tensor) and (value.is_inference() or version_of(value) > 0)


def is_written(tensor: Node, after: Node | None = None) -> bool:
    """Whether a call in the graph may write to its memory. `is_ever_written` must say so of any inference tensor."""
    calls = (node for node in tensor.graph.nodes if after is None or node > after)
    written = [fx.example(each) for node in calls for each in written_by(node)]
    return isinstance(fx.example(tensor), Tensor) and fx.share_memory(written, fx.example(tensor))


def can_keep_for_backward(kept: Node, place: Node) -> bool:
    """A kernel may save another tensor than the ops that it replaces did, so nothing later must write to that."""
    return not (fx.example(place).requires_grad and is_ever_written(kept) and is_written(kept, after=place))


def stops_gradients(source: Node, result: Node, reader: Node | None = None) -> bool:
    """Whether `no_grad` cuts `result` off from `source`, from which it is made by way of each call's first input.

    Using `source` in its stead would let a gradient through, unless that is for a `reader` under the same `no_grad`.
    """
    if not fx.example(source).requires_grad:
        return False
    if reader:
        switches = source.graph.find_nodes(op="call_function", target=set_grad_enabled)
        if not any(source < switch < reader for switch in switches):
            return False
    while result is not source and fx.example(result).grad_fn is not None:
        result = result.all_input_nodes[0]
    return result is not source


def _has_effects(node: Node) -> bool:
    name = _target_name(node)
    return node.op not in ("placeholder", "get_attr") and (
        bool(written_by(node))
        or (fx.example(node) is None and not any(user.target is operator.getitem for user in node.users))
        or name.startswith("_")
        or (isinstance(node.target, OperatorBase | OpOverloadPacket) and not fx.is_our_op(node))
    )


def is_replaceable(like: Node, nodes: Sequence[Node]) -> bool:
    """Whether one kernel, with a result shaped as `like`, can stand in for the nodes at the place of the last."""
    inside, end = set(nodes), nodes[-1]
    return (
        fx.shape(end) == fx.shape(like)
        and all(node.users and inside.issuperset(node.users) for node in nodes[:-1])
        and no_side_effects_between(nodes[0], end)
    )


def is_dead_after(node: Node) -> bool:
    """Whether the node is a linear layer's own result, which nothing but its one reader can ever see."""
    while node.target is torch.nn.functional.dropout and len(node.users) == 1:  # switched off, it returns its input
        node = node.all_input_nodes[0]
    return node.target is torch.nn.functional.linear and len(node.users) == 1
