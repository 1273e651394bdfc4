"""An empty tensor that is filled slice by slice becomes a `cat`, through which tokens can be followed."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.replace import cast, inserting_for
from ceiling_scout.optimizer.padding.sdpa import attention_calls
from ceiling_scout.optimizer.padding.subgraphs import with_ancestors
from ceiling_scout.optimizer.padding.tokenwise import index_by_dim


def concatenate_filled_buffers(flat: GraphModule) -> None:
    """As multi-head latent attention makes its keys."""
    buffers = [node for node in flat.graph.nodes if fx.op_name(node) in ("empty", "new_empty", "empty_like")]
    for buffer in sorted(with_ancestors(attention_calls(flat.graph)).intersection(buffers)) if buffers else ():
        if copies := _copies_that_fill(buffer):
            _concatenate(buffer, copies)


def _copies_that_fill(buffer: Node) -> list[Node]:
    """`buffer[..., start:stop].copy_(part)`, from first column to last, with no other call in between."""
    if not (fx.is_float_tensor(buffer) and fx.shape(buffer) and isinstance(width := fx.shape(buffer)[-1], int)):
        return []
    copies, filled, view = list[Node](), 0, buffer.next
    while filled < width:
        copy, columns = view.next, _columns(view, buffer, width)
        if not (columns and columns.start == filled and fx.only_user(view) is copy and _is_plain_copy(copy, view)):
            return []
        if copy.meta.get("checkpoint") is not buffer.meta.get("checkpoint") or copy.args[1] is buffer:
            return []
        copies, filled, view = [*copies, copy], columns.stop, copy.next
    is_plain = fx.example(buffer).is_contiguous() and "requires_grad" not in buffer.kwargs
    return copies if is_plain else []


def _columns(view: Node, buffer: Node, width: int) -> range | None:
    if view.target is not operator.getitem or view.all_input_nodes != [buffer]:
        return None
    *rows, last = index_by_dim(view.args[1], len(fx.shape(buffer))) or [None]
    is_plain = all(part == slice(None) for part in rows) and isinstance(last, slice) and last.step in (None, 1)
    return range(width)[last] if is_plain else None


def _is_plain_copy(copy: Node, view: Node) -> bool:
    """It neither broadcasts nor changes the device."""
    if fx.called(copy) != "copy_" or len(copy.args) != 2 or copy.args[0] is not view or copy.kwargs or copy.users:
        return False
    part = copy.args[1]
    if not isinstance(part, Node) or part is view or not fx.is_float_tensor(part):
        return False
    return fx.shape(part) == fx.shape(view) and fx.example(part).device == fx.example(view).device


def _concatenate(buffer: Node, copies: list[Node]) -> None:
    graph, dtype = buffer.graph, fx.example(buffer).dtype
    sources: list[Any] = [copy.args[1] for copy in copies]
    with inserting_for(buffer):
        parts = [each if fx.example(each).dtype == dtype else cast(each, dtype) for each in sources]
        joined = fx.call(graph, torch.cat, parts, -1)
        whole = fx.call(graph, "contiguous", joined)  # `cat` may keep channels last
    for node in {*parts, joined, whole} - set(sources):
        node.meta |= {key: value for key, value in buffer.meta.items() if key == "checkpoint"}
    for node in (joined, whole):
        node.meta["example_value"] = fx.example(buffer)  # the examples of its views share that memory
    fx.remove([*copies, *(copy.all_input_nodes[0] for copy in copies)])
    buffer.replace_all_uses_with(whole)
    graph.erase_node(buffer)
