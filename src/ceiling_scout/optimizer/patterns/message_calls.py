"""Give message passing one spelling, a call of `reduce_messages`, and clear away what only the old one needed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.fx import is_erased
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.patterns.message_passing import match_message_passing, match_scatter

# What only the replaced ops read: their zeros, the views of their indices, and a mean's count.
_LEFT_OVER = frozenset(
    {"zeros", "new_zeros", "zeros_like", "ones", "new_ones", "ones_like", "view", "unsqueeze", "expand", "expand_as"}
    | {"getitem", "size", "Size", "clamp", "clamp_min", "scatter_add", "scatter_add_", "index_add", "index_add_"}
)


class Messages(NamedTuple):
    """The arguments of `reduce_messages`."""

    x: Node
    source: Node
    target: Node
    weight: Node | None
    size: Any
    reduce: str
    wraps: bool  # whether a negative source counts from the end
    skips: bool = False  # whether an edge from -1 to -1 is left out


@graph_op
def reduce_messages(
    x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, size: int, reduce: str, wraps: bool, skips: bool
) -> Tensor:
    if skips:
        source, target = source.clamp(min=0), target.where(target >= 0, size)
    messages = x[source] if wraps else x.index_select(0, source)
    messages = messages if weight is None else messages * weight
    zeros = messages.new_zeros((size + int(skips), *x.shape[1:]))
    if reduce == "sum":
        result = zeros.index_add(0, target, messages)
    else:
        index = target.long().view(-1, *[1] * (x.ndim - 1)).expand_as(messages)
        result = zeros.scatter_reduce(0, index, messages, "amax" if reduce == "max" else reduce, include_self=False)
    return result[:size] if skips else result


@graph_op
def shaped_as_messages(x: Tensor, source: Tensor, dtype: torch.dtype) -> Tensor:
    """It takes no memory."""
    return x.new_empty((), dtype=dtype).expand(source.shape[0], *x.shape[1:])


def collapse_message_passing(graph: GraphModule, is_wanted: Callable[[Messages, Node], bool]) -> None:
    """`is_wanted` is also told the node that gives the result, and nothing of the size."""
    for scatter in filter(None, map(match_scatter, graph.graph.nodes)):  # later readers of the zeros read its result
        scatter.zeros.replace_all_uses_with(scatter.nodes[-1], scatter.nodes[-1].__lt__)
    for node in list(graph.graph.nodes):
        if is_erased(node) or not (site := match_message_passing(node)):
            continue
        (x, source, wraps), last = site.gather, site.nodes[-1]
        call = Messages(x, source, site.scatter.target, site.weight, None, site.reduce, wraps)
        if not is_wanted(call, last):
            continue
        for messages in site.messages:
            give_stand_in(messages, site.nodes, x, source)
        with inserting_for(last):
            call = call._replace(target=flat(call.target), size=rows_of(site.scatter.zeros))
            substitute(last, fx.call(graph, reduce_messages, *call))
        remove_with_leftovers(site.nodes)


def message_calls(graph: GraphModule) -> list[Node]:
    return [node for node in graph.graph.nodes if node.target is reduce_messages]


def arguments_of(call: Node) -> Messages:
    return Messages._make(call.args)


def give_stand_in(messages: Node, nodes: list[Node], x: Node, source: Node) -> None:
    """To those who read only their shape."""
    if readers := [user for user in messages.users if user not in nodes]:
        with inserting_for(messages):
            shaped = fx.call(messages.graph, shaped_as_messages, x, source, fx.example(messages).dtype)
        for reader in readers:
            reader.replace_input_with(messages, shaped)


def flat(index: Node) -> Node:
    return index if len(fx.shape(index)) == 1 else fx.call(index.graph, "flatten", index)


def rows_of(tensor: Node) -> Any:
    """From the first node that has this size, so that the tensor itself need not be made."""
    if isinstance(rows := fx.shape(tensor)[0], int):
        return rows
    first = next(node for node in tensor.graph.nodes if rows in _sizes_in(node))
    is_tensor = isinstance(fx.example(first), Tensor)
    return fx.call(tensor.graph, "size", first, fx.shape(first).index(rows)) if is_tensor else first


def _sizes_in(node: Node) -> tuple[int | str, ...]:
    value = fx.example(node)
    return fx.shape(node) if isinstance(value, Tensor) else (str(value),) if isinstance(value, torch.SymInt) else ()


def remove_with_leftovers(nodes: list[Node]) -> None:
    sources = {source for node in nodes for source in node.all_input_nodes}
    fx.remove(nodes)
    for node in sorted((each for each in sources if not is_erased(each)), reverse=True):
        if not is_erased(node) and not node.users and _is_left_over(node):
            remove_with_leftovers([node])


def _is_left_over(node: Node) -> bool:
    name = fx.op_name(node)
    if name in _LEFT_OVER and name.endswith("_"):  # only a write to its own zeros cannot show
        written = node.all_input_nodes[0]
        return "zeros" in fx.op_name(written) and bool(fx.only_user(written))
    return node.target is shaped_as_messages or name in _LEFT_OVER
