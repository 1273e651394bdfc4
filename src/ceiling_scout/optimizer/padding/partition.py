"""Cuts a graph into a padded prologue, a core that can run on packed tokens, and a padded epilogue.

The core grows from the attention calls, both ways, through calls that treat each token alone.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.padding.masks import Mask, find_masks
from ceiling_scout.optimizer.padding.sdpa import arguments_of, attention_calls, grouped_heads
from ceiling_scout.optimizer.padding.subgraphs import is_mode_switch, is_pure, is_repeatable
from ceiling_scout.optimizer.padding.tokenwise import (
    FILLED_LIKE,
    LOSS_PARAMETERS,
    Axes,
    Call,
    TokenGrid,
    has_fixed_size,
    sizes_of,
)


class Unpackable(Exception):
    """Says why a graph has to keep its padding."""


class Input(NamedTuple):
    """Of the core: a padded value, packed along `axes` if it has any."""

    node: Node
    axes: Axes | None
    filler: int | None = None  # for a loss's targets; other filler tokens repeat a real one


@dataclass
class Partition:
    graph: GraphModule
    grid: TokenGrid
    masks: dict[Node, Mask]  # of the attention calls
    core: dict[Node, Call] = field(default_factory=dict)
    downstream: set[Node] = field(default_factory=set)  # of attention, or otherwise only made packed
    outside: set[Node] = field(default_factory=set)  # needed as padded values; a few are also in the core
    inputs: list[Input] = field(default_factory=list)
    targets: dict[Node, Input] = field(default_factory=dict)  # of the losses in the core
    effects: list[Node] = field(default_factory=list)  # must run, whether or not their results are used

    def outside_users(self, node: Node) -> list[Node]:
        return [user for user in node.users if user in self.outside and not self.is_only_packed(user)]

    def is_only_packed(self, node: Node) -> bool:
        return node in self.core and node in self.downstream


def partition(flat: GraphModule) -> Partition:
    attentions, masks = attention_calls(flat.graph), find_masks(flat.graph)
    if any(node not in masks and arguments_of(node)["attn_mask"] is not None for node in attentions):
        raise Unpackable("an attention mask differs between heads, or cannot be computed ahead of the layers")
    if not attentions or len(masks) < len(attentions) or not all(mask.depends_on_data for mask in masks.values()):
        raise Unpackable("not every attention call has a padding mask")
    batch, _, length, _ = sizes_of(attentions[0])
    if length == 1:
        raise Unpackable("each row has one token")
    cut = Partition(flat, TokenGrid(batch, length), masks)
    calls = _after_attention(cut)
    cut.effects = [
        node for node in flat.graph.nodes if node.op != "output" and not is_pure(node) and not is_mode_switch(node)
    ]
    _claim(cut, calls)
    return cut


def _after_attention(cut: Partition) -> dict[Node, Call]:
    calls: dict[Node, Call] = {}
    device = fx.example(next(iter(cut.masks))).device

    def fits(call: Call | None) -> bool:
        sources = [(node, axes) for node, axes in call.operands.items() if node in cut.downstream] if call else []
        return bool(sources) and all(axes and node in calls and calls[node].axes == axes for node, axes in sources)

    for node in cut.graph.graph.nodes:
        if node in cut.masks:
            calls[node] = _attention(node, cut.grid)
            if not cut.downstream.isdisjoint(calls[node].operands) and not fits(calls[node]):
                raise Unpackable("positions are mixed between two attention calls")
        elif cut.downstream.isdisjoint(node.all_input_nodes):
            continue
        elif node.target is F.cross_entropy:
            if loss := _loss(node, calls, cut):
                calls[node] = loss
        elif getattr(fx.example(node), "device", device) == device:
            options = (cut.grid.packed_call(node, axes) for axes in cut.grid.possible_axes(node))
            if call := next(filter(fits, options), None):
                calls[node] = call
        cut.downstream.add(node)
    return calls


def _attention(node: Node, grid: TokenGrid) -> Call:
    given, axes = arguments_of(node), Axes(None if grid.batch == 1 else 0, 2)
    q, (k, v) = given["query"], grouped_heads(node) or (given["key"], given["value"])
    (_, heads, _, size), kv_heads, value_size = sizes_of(q), sizes_of(k)[1], sizes_of(v)[3]
    if not (
        all(has_fixed_size(each, axes) and fx.is_float_tensor(each) for each in (q, k, v))
        and sizes_of(q) == [grid.batch, heads, grid.length, size]
        and sizes_of(k) == [grid.batch, kv_heads, grid.length, size]
        and sizes_of(v) == [grid.batch, kv_heads, grid.length, value_size]
        and value_size <= size
        and heads % kv_heads == 0
        and not any(isinstance(given[name], Node) for name in ("dropout_p", "scale"))
    ):
        raise Unpackable("it has attention that is not among the tokens of one batch")
    return Call(axes, dict.fromkeys((q, k, v), axes), node.target, (q, k, v), {})


def _loss(node: Node, calls: dict[Node, Call], cut: Partition) -> Call | None:
    """Its result has no tokens. It is the padded one if the targets at the padding are ignored."""
    given = fx.named_arguments(node, LOSS_PARAMETERS)
    logits, target = given["input"], given["target"]
    axes = calls[logits].axes if logits in calls else None
    others = [each for each in node.all_input_nodes if each is not logits]
    if (
        axes is None
        or min(1, len(sizes_of(logits)) - 1) in axes.dims  # the classes
        or fx.example(target).dtype != torch.int64
        or given["reduction"] == "none"
        or given["reduce"] is not None
        or not isinstance(given["ignore_index"], int)
        or any(each in cut.downstream or each not in (target, given["weight"]) for each in others)
    ):
        return None
    batch, length = (dim and dim - 1 for dim in (axes.batch, axes.length))
    at = Axes(batch, length or 0, axes.flat)
    cut.targets[node] = Input(target, at, given["ignore_index"])
    return Call(None, dict.fromkeys(others) | {logits: axes, target: at}, node.target, node.args, dict(node.kwargs))


def _claim(cut: Partition, calls: dict[Node, Call]) -> None:
    """From the last node to the first, so that all the uses of each are known."""
    nodes, effects = list(cut.graph.graph.nodes), set(cut.effects)
    constants = _constants(nodes)
    wanted: dict[Node, dict[Input, None]] = defaultdict(dict)
    cut.outside.update([nodes[-1], *(effects - set(calls))])
    for node in reversed(nodes):
        call = calls.get(node) if node in wanted or node in cut.outside or node in effects else None
        if node in wanted and node not in cut.downstream:
            uses, users = list(wanted[node]), cut.outside_users(node)
            is_returned = bool(users and uses[0].axes and cut.grid.is_full(uses[0].axes)) and all(map(_returns, users))
            call = _before_attention(
                cut, uses, is_constant=node in constants, is_shared=bool(users) and not is_returned
            )
            if call is None:
                cut.inputs.extend(wanted[node])
                cut.outside.add(node)
            elif is_returned:  # as the first layer's keys and values are
                cut.downstream.add(node)
            elif not users:
                cut.outside.discard(node)
        if call:
            cut.core[node] = call
            for operand, axes in call.operands.items():
                target = cut.targets.get(node)
                wanted[operand][target if target and target.node is operand else Input(operand, axes)] = None
        if node in cut.outside and not cut.is_only_packed(node):
            cut.outside.update(node.all_input_nodes)
    cut.inputs.reverse()
    cut.targets = {node: target for node, target in cut.targets.items() if node in cut.core}
    if not all(isinstance(fx.example(node), Tensor) and has_fixed_size(node, axes) for node, axes, _ in cut.inputs):
        raise Unpackable("the tokens meet a value whose size varies")


def _returns(node: Node) -> bool:
    return node.op == "output" or (fx.op_name(node) == "getitem" and [user.op for user in node.users] == ["output"])


def _before_attention(cut: Partition, uses: list[Input], *, is_constant: bool, is_shared: bool) -> Call | None:
    """How to make the node in the core, if that is both right and worth it."""
    (node, axes, filler), value = uses[0], fx.example(uses[0].node)
    if len(uses) > 1 or filler is not None or node.op in ("placeholder", "get_attr"):
        return None
    tensors = [each for each in (value if isinstance(value, tuple | list) else [value]) if isinstance(each, Tensor)]
    if not tensors or (is_shared and (not is_repeatable(node) or any(each.requires_grad for each in tensors))):
        return None
    if axes is None:
        as_it_is = Call(None, dict.fromkeys(node.all_input_nodes), node.target, node.args, dict(node.kwargs))
        return as_it_is if is_constant else None
    is_ids = not tensors[0].is_floating_point() and tensors[0].ndim <= 2  # cheaper to pack than what they are made of
    if is_ids or sizes_of(node)[axes.length] == 1 or not (cut.grid.is_full(axes) or is_repeatable(node)):
        return None
    if fx.called(node) in {*FILLED_LIKE, "scatter"}:  # these make tables and masks, once a call
        return None
    call = cut.grid.packed_call(node, axes)
    moves = any(
        getattr(fx.example(each), "device", None) not in (None, tensors[0].device) for each in node.all_input_nodes
    )
    return call if call and not moves and any(call.operands.values()) else None


def _constants(nodes: list[Node]) -> set[Node]:
    """The tensors that have the same size in every call, as have all that they are made from."""
    found = set[Node]()
    for node in nodes:
        is_fixed = isinstance(fx.example(node), Tensor | tuple | list) and has_fixed_size(node, None)
        if is_fixed and is_pure(node) and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found
