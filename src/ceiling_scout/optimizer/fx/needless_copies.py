"""Copies that a model in inference makes only to change a layout, in every layer."""

import operator

import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_ever_written, no_side_effects_between, stops_gradients
from ceiling_scout.optimizer.fx.layout import evaluate, order_of_rows
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.fx.values import remove_if_unused

_MOVING_HEADS: dict[str, list[object]] = {
    "transpose": [(1, 2), (2, 1), (-3, -2), (-2, -3)],
    "permute": [(0, 2, 1, 3), ((0, 2, 1, 3),)],
}
_KEEPING_THE_LAYOUT = ("add", "dropout", "clamp")
_NORMS = ("layer_norm", "rms_norm")  # their result is contiguous, whatever their input


def make_residuals_contiguous(graph: GraphModule) -> None:
    """A residual stream that starts from a convolution stays transposed, so each norm copies it. Copy it once."""
    for start in list(graph.graph.nodes):
        if fx.op_name(start) != "add" or not fx.is_float_tensor(start) or fx.example(start).is_contiguous():
            continue
        stream, norms = _stream_from(start)
        if norms < 2 or any(fx.example(node).requires_grad for node in stream):
            continue
        with inserting_for(start, before=start.next):
            dense = fx.call(graph, "contiguous", start)
        for user in [user for user in start.users if user is not dense]:
            user.replace_input_with(start, dense)
        for node in stream[1:]:
            node.meta["example_value"] = evaluate(node, {}, fx.example(dense).fake_mode)


def _stream_from(start: Node) -> tuple[list[Node], int]:
    """The nodes that inherit its layout, and how many norms read them. No norms if anything else does."""
    stream, waiting, norms = [start], set(start.users), 0
    while waiting:
        waiting.remove(node := min(waiting))
        if fx.op_name(node) in _NORMS and node.args[:1] and node.args[0] in stream:
            norms += 1
        elif fx.op_name(node) in _KEEPING_THE_LAYOUT and fx.shape(node) == fx.shape(start):
            stream.append(node)
            waiting.update(node.users)
        else:
            return stream, 0
    return stream, norms


def attend_to_heads_in_place(graph: GraphModule) -> None:
    """Attention takes heads in any order. Its result may follow theirs, so that must be made contiguous anyway."""
    for attention in graph.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        if not merges_its_heads(attention) or fx.example(attention).requires_grad:
            continue
        for copy in [each for each in attention.args[:3] if isinstance(each, Node)]:
            if fx.op_name(copy) != "contiguous" or copy.kwargs or set(copy.users) != {attention}:
                continue
            heads = copy.all_input_nodes[0]
            is_moved = order_of_rows(heads) and not fx.example(heads).is_contiguous()
            if is_moved and no_side_effects_between(copy, attention):
                copy.replace_all_uses_with(heads)
                graph.graph.erase_node(copy)


def merges_its_heads(attention: Node) -> bool:
    """Whether its result is only moved to [batch, length, heads, head_dim] and made dense, so no layout can show."""
    moved = fx.only_user(attention)
    if moved and fx.op_name(moved) == "reshape" and fx.shape(moved) == fx.shape(attention):
        moved = fx.only_user(moved)
    if not (moved and moved.args[1:] in _MOVING_HEADS.get(fx.op_name(moved), ())):
        return False
    dense = fx.only_user(moved)
    return bool(
        dense and fx.op_name(dense) in ("contiguous", "reshape", "flatten") and fx.example(dense).is_contiguous()
    )


def skip_rejoining(graph: GraphModule) -> None:
    """As where each block concatenates text and image, which the last one has just sliced apart."""
    for cat in list(graph.graph.nodes):
        if (whole := _sliced_and_rejoined(cat)) and all(map(_gives_a_new_tensor, cat.users)):
            parts = cat.all_input_nodes
            cat.replace_all_uses_with(whole)
            fx.remove([cat])
            for part in parts:
                remove_if_unused(part)


def _sliced_and_rejoined(cat: Node) -> Node | None:
    if fx.op_name(cat) not in ("cat", "concat") or not fx.is_float_tensor(cat) or fx.example(cat).requires_grad:
        return None
    parts, dim = list(fx.named_arguments(cat, {"tensors": None, "dim": 0}).values())[:2]
    if not isinstance(parts, list | tuple) or not all(part.target is operator.getitem for part in parts):
        return None
    whole = parts[0].args[0]
    if not fx.is_float_tensor(whole) or set(cat.kwargs) - {"dim"} or is_ever_written(whole) or is_ever_written(cat):
        return None
    if stops_gradients(whole, cat):
        return None
    value, strides = fx.example(whole), str(fx.example(cat).stride())
    offset = value.storage_offset()
    for part in map(fx.example, parts):
        is_next = str(part.stride()) == strides and str(part.storage_offset()) == str(offset)
        if not (is_next and fx.share_memory(part, value)):
            return None
        offset += part.shape[dim] * part.stride(dim)
    return whole if (fx.shape(whole), str(value.stride())) == (fx.shape(cat), strides) else None


def _gives_a_new_tensor(node: Node) -> bool:
    return fx.op_name(node) in ("add", *_NORMS, "linear")
