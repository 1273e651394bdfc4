"""How each value leaves the core, and what a call must satisfy so that nothing reads its padded positions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from torch import Tensor
from torch.fx import Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_ever_written, is_written, stops_gradients
from ceiling_scout.optimizer.fx.layout import memory_order
from ceiling_scout.optimizer.fx.values import number_in
from ceiling_scout.optimizer.padding.partition import Partition, Unpackable
from ceiling_scout.optimizer.padding.reads import Gathered, Indexed, Read, Unless
from ceiling_scout.optimizer.padding.subgraphs import is_repeatable, with_ancestors
from ceiling_scout.optimizer.padding.tokenwise import RESHAPES, Axes, index_by_dim, sizes_of

_KEEPS_ZEROS = fx.CASTS | RESHAPES | {"bool", "double", "expand", "getitem", "transpose", "permute"}


class Returned(NamedTuple):
    """An output whose padding is computed if it is read. It is `source[index]`."""

    place: int
    source: Node
    axes: Axes
    index: Any = ...


@dataclass
class Exits:
    outputs: list[Node] = field(default_factory=list)  # of the core
    fills: dict[Node, float] = field(default_factory=dict)  # of the padding of those that the epilogue reads
    returned: list[Returned] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)  # first one for each loss in the core
    picks: dict[Node, Indexed] = field(default_factory=dict)  # that take whole tokens, and so need no padded tensor


def find_exits(cut: Partition) -> Exits:
    exits, output = Exits(), cut.graph.graph.output_node()
    exits.reads += [Unless(node, axes, value or 0) for node, axes, value in cut.targets.values() if axes]
    for node in sorted(each for each in cut.outside if cut.is_only_packed(each)):
        if not isinstance(fx.example(node), Tensor):
            raise Unpackable("several tensors of tokens are read as one")
        exits.outputs.append(node)
        axes, users = cut.core[node].axes, cut.outside_users(node)
        masked = axes and _masked(node, cut)
        if axes is None:
            exits.fills[node] = 0
        elif masked and (users != [output] or not fx.example(masked[0].node).is_floating_point()):
            exits.reads.append(masked[0])
            exits.fills[node] = masked[1]
        else:
            for user in users:
                _add_use(exits, user, node, axes, cut)
    return exits


def _add_use(exits: Exits, user: Node, node: Node, axes: Axes, cut: Partition) -> None:
    read, results = _positions_read(user, node, axes, cut), cast(Any, node.graph.output_node().args[0])
    if user.op == "output" or (_is_returned_slice(user, read) and not stops_gradients(node, user)):
        result, index = (node, ...) if user.op == "output" else (user, user.args[1])
        exits.returned += [Returned(place, node, axes, index) for place, each in enumerate(results) if each is result]
    elif read := read or _counted_under_a_mask(user, node, axes, cut):
        exits.reads.append(read)
        if isinstance(read, Indexed) and _takes_whole_tokens(user, node, axes):
            exits.picks[user] = read
        else:
            exits.fills[node] = 0
    else:
        raise Unpackable(f"{fx.called(user) or user.name} reads the padding")


def _masked(node: Node, cut: Partition) -> tuple[Unless, float] | None:
    """If a mask can replace the padding with a number: what the mask must be there, and that number."""
    name, call = fx.op_name(node), cut.core[node]
    args: tuple[Any, ...] = node.args
    if is_ever_written(node) or (node.kwargs and name not in _KEEPS_ZEROS):
        return None
    if name in _KEEPS_ZEROS:
        masked = _masked(args[0], cut) if cut.is_only_packed(args[0]) else None
        return masked if masked and masked[1] == 0 else None
    options: list[tuple[Any, int, float | None]] = []
    if name == "mul":
        options = [(each, 0, 0.0) for each in args]
    elif name == "masked_fill":
        options = [(args[1], 1, number_in(args[2]))]
    elif name == "where" and node.op == "call_function":
        options = [(args[0], 0, number_in(args[2])), (args[0], 1, number_in(args[1]))]
    for mask, value, fill in options:
        axes = call.operands.get(mask) if isinstance(mask, Node) and mask not in cut.downstream else None
        if axes and fill is not None and _can_run_twice(mask):
            while mask in cut.core and fx.op_name(mask) in _KEEPS_ZEROS and _is_tensor(mask.args[0]):
                mask, axes = mask.args[0], cut.core[mask].operands[mask.args[0]]
            return Unless(mask, axes, value), fill  # type: ignore[arg-type]
    return None


def _counted_under_a_mask(user: Node, node: Node, axes: Axes, cut: Partition) -> Unless | None:
    """`counts.scatter_add(0, choices.flatten(), mask.repeat_interleave(k))`, as in a router's balancing loss."""
    count = fx.only_user(user)
    if not (count and fx.called(count).rstrip("_") == "scatter_add" and fx.op_name(user) in RESHAPES):
        return None
    given = fx.named_arguments(count, dict.fromkeys(("input", "dim", "index", "src")))
    if given["index"] is not user or fx.op_name(repeated := given["src"]) != "repeat_interleave" or repeated.kwargs:
        return None
    mask, sizes = repeated.args[0], sizes_of(node)
    is_by_token = axes == Axes(None, 0, flat=True) and list(repeated.args[1:]) == sizes[1:]
    is_plain = len(sizes_of(user)) == len(sizes_of(mask)) == 1 and mask not in cut.downstream and _can_run_twice(mask)
    return Unless(mask, axes, 0) if is_by_token and is_plain else None


def _is_tensor(node: Any) -> bool:
    return isinstance(fx.example(node), Tensor)


def _can_run_twice(mask: Node) -> bool:
    return not fx.example(mask).requires_grad and all(map(is_repeatable, with_ancestors([mask])))


def _positions_read(user: Node, node: Node, axes: Axes, cut: Partition) -> Read | None:
    if axes.flat or user.args[:1] != (node,) or not cut.downstream.isdisjoint(user.all_input_nodes[1:]):
        return None
    if fx.op_name(user) == "gather":
        given = fx.named_arguments(user, dict.fromkeys(("input", "dim", "index")))
        is_along_length = axes.length == 1 and given["dim"] in (1, 1 - len(fx.shape(node)))
        return Gathered(given["index"]) if is_along_length and (axes.batch == 0 or fx.shape(node)[0] == 1) else None
    index = index_by_dim(user.args[1], len(fx.shape(node))) if fx.op_name(user) == "getitem" else None
    if index is None:
        return None
    parts = [part for part in index if part is not None]
    return Indexed(slice(None) if axes.batch is None else parts[axes.batch], parts[axes.length])


def _takes_whole_tokens(user: Node, node: Node, axes: Axes) -> bool:
    """A first or last token. In eager mode it may be a view, so neither must be written to."""
    index = index_by_dim(user.args[1], len(fx.shape(node))) or []
    is_plain = all(part is not None for part in index) and all(part == slice(None) for part in index[2:])
    if not (axes == Axes(0, 1) and is_plain and not isinstance(index[1], slice)) or stops_gradients(node, user):
        return False
    dims = list(range(len(fx.shape(user))))  # a pick is contiguous, and a later view may count on eager's order
    return memory_order(fx.example(user), dims) == dims and not (is_written(user) or is_written(node))


def _is_returned_slice(user: Node, read: Read | None) -> bool:
    """As the KV cache of a sliding window is."""
    is_slice = isinstance(read, Indexed) and isinstance(read.columns, slice) and len(user.all_input_nodes) == 1
    return is_slice and [each.op for each in user.users] == ["output"]
