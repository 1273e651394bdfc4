"""Find rotary position embeddings, by running stretches of the graph on random numbers."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ceiling_scout.kernels.ops.interleaved_rotary import op as interleaved
from ceiling_scout.kernels.ops.rotary.op import reference
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx import probe
from ceiling_scout.optimizer.fx.effects import has_no_external_users
from ceiling_scout.optimizer.fx.values import are_interchangeable

_JOINS = frozenset({"cat", "concat", "concatenate"})
_SPLITS = frozenset({"chunk", "split", "tensor_split"})
_STEPS = fx.CASTS | _JOINS | _SPLITS | {"getitem", "neg", "mul", "add", "sub", "addcmul"}
_RESHAPES = frozenset({"reshape", "view", "unflatten", "flatten"})
_INTERLEAVED_STEPS = _STEPS | _RESHAPES | {"unbind", "stack"}
_MAX_NODES = 24


class Angles(NamedTuple):
    """How a model's tables differ from those that the kernel takes."""

    halved: bool  # one column for each pair
    reversed: bool  # they turn the other way


@dataclass(frozen=True)
class RotarySite:
    input: Node
    nodes: list[Node]  # the last is the result
    cos: Node
    sin: Node
    angles: Angles


_Probe = Callable[[Node, list[Node], dict[Node, Node]], RotarySite | None]


def kernel_tables(cos: Tensor, sin: Tensor, halved: bool, reverse: bool) -> tuple[Tensor, Tensor]:
    sin = -sin if reverse else sin
    return (torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)) if halved else (cos, sin)


def match_rotary(start: Node) -> RotarySite | None:
    """The longest stretch from `start` that turns the two halves of its last dimension, or of the front of that."""
    return _match(start, _STEPS, _JOINS, _probe)


def match_interleaved(start: Node) -> RotarySite | None:
    """The same for neighbouring pairs, of the whole last dimension."""
    return _match(start, _INTERLEAVED_STEPS, frozenset({"stack"}), _probe_interleaved)


def _match(start: Node, steps: frozenset[str], joins: frozenset[str], test: _Probe) -> RotarySite | None:
    if not fx.is_float_tensor(start) or len(fx.shape(start)) != 4 or not isinstance(fx.shape(start)[-1], int):
        return None
    region = _region(start, steps)
    if not any(fx.op_name(node) in joins for node in region):
        return None
    for end in reversed(region):
        nodes = probe.needed_for(end, region)
        outside = sorted({other for node in nodes for other in _operands(node)} - {start, *nodes})
        table_of = {node: next(other for other in outside if are_interchangeable(node, other)) for node in outside}
        tables = set(table_of.values())
        if (
            len(tables) == 2
            and any(fx.op_name(node) in joins for node in nodes)
            and fx.is_float_tensor(end)
            and fx.shape(end) == fx.shape(start)
            and has_no_external_users(nodes)
            and all(_is_table(table) and fx.shape(table) == fx.shape(outside[0]) for table in tables)
            and (rotation := test(start, nodes, table_of))
        ):
            return rotation
    return None


def rotary_ending_at(end: Node) -> RotarySite | None:
    sources, waiting = set[Node](), {end}
    while waiting and len(sources) < _MAX_NODES:
        waiting.remove(node := max(waiting))
        if fx.op_name(node) in _STEPS:
            sources.update(node.all_input_nodes)
            waiting.update(node.all_input_nodes)
    starts = (node for node in sorted(sources) if fx.is_float_tensor(node) and fx.shape(node) == fx.shape(end))
    return next((site for site in map(match_rotary, starts) if site and site.nodes[-1] is end), None)


def _operands(node: Node) -> list[Node]:
    """Without the sizes that a reshape is given."""
    return node.all_input_nodes[: 1 if fx.op_name(node) in _RESHAPES else None]


def _region(start: Node, steps: frozenset[str]) -> list[Node]:
    region, waiting = list[Node](), set(start.users)
    while waiting and len(region) < _MAX_NODES:
        node = min(waiting)
        waiting.remove(node)
        if fx.op_name(node) in steps and _stays_in_its_row(node, start):
            region.append(node)
            waiting.update(node.users)
    return region


def _stays_in_its_row(node: Node, start: Node) -> bool:
    if fx.before_autocast(node) is not node:  # that cast may be far off
        return False
    if fx.op_name(node) in _RESHAPES and fx.example(node).dtype != fx.example(node.all_input_nodes[0]).dtype:
        return False
    if node.target is operator.getitem and fx.is_float_tensor(node.all_input_nodes[0]):
        index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        if not all(part is ... or isinstance(part, slice) for part in index):
            return False
    results = fx.example(node) if fx.op_name(node) in _SPLITS | {"unbind"} else [fx.example(node)]
    return all(
        isinstance(result, Tensor)
        and result.device == fx.example(start).device
        and result.is_floating_point()
        and result.element_size() > 1
        and result.ndim > 3
        and list(map(str, result.shape[:3])) == list(map(str, fx.shape(start)[:3]))
        for result in results or [None]
    )


def _is_table(node: Node) -> bool:
    return (
        fx.is_float_tensor(node)
        and len(fx.shape(node)) >= 2
        and isinstance(fx.shape(node)[-1], int)
        and not fx.example(node).requires_grad
    )


def _probe(start: Node, nodes: list[Node], table_of: dict[Node, Node]) -> RotarySite | None:
    tables = sorted(set(table_of.values()))
    size, width = int(fx.shape(start)[-1]), int(fx.shape(tables[0])[-1])
    with probe.probing() as random:
        x = random(2, 2, 2, size)
        values = {table: random(2, 1, 2, width) for table in tables}
        if (found := _result(nodes, {start: x} | {node: values[table] for node, table in table_of.items()})) is None:
            return None
        for (cos, sin), *form in itertools.product(itertools.permutations(tables), (False, True), (False, True)):
            full = kernel_tables(values[cos][:, 0], values[sin][:, 0], *form)
            fits = full[0].shape[-1] <= size and full[0].shape[-1] % 2 == 0
            if fits and probe.agree(found, reference(x, x, *full)[0]):
                return RotarySite(start, nodes, cos, sin, Angles(*form))
    return None


def _probe_interleaved(start: Node, nodes: list[Node], table_of: dict[Node, Node]) -> RotarySite | None:
    tables, size = sorted(set(table_of.values())), int(fx.shape(start)[-1])
    if size % 2 or fx.shape(tables[0])[-1] != size or len(fx.shape(tables[0])) > 4:
        return None
    with probe.probing() as random:
        x, values = random(2, 2, 2, size), {table: random(2, 2, 2, size) for table in tables}
        if (found := _result(nodes, {start: x} | {node: values[table] for node, table in table_of.items()})) is None:
            return None
        for cos, sin in itertools.permutations(tables):
            if probe.agree(found, interleaved.reference(values[cos], values[sin], [x], [], 0, 2, x.dtype)):
                return RotarySite(start, nodes, cos, sin, Angles(halved=False, reversed=False))
    return None


def _result(nodes: list[Node], given: dict[Node, Tensor]) -> Tensor | None:
    """On two rows in each of the first three dimensions, which every node keeps."""
    values = {node: value.expand(2, 2, 2, -1) for node, value in given.items()}
    try:
        for node in nodes:
            if fx.op_name(node) in _RESHAPES:
                values[node] = values[node.all_input_nodes[0]].reshape(2, 2, 2, *map(int, fx.shape(node)[3:]))
            else:
                values[node] = probe.evaluate([node], values)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None
    return values[nodes[-1]]
