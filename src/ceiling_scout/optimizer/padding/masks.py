"""What the graph alone tells of an attention mask.

A mask is split into the factors that it is the conjunction of. Comparisons of positions become a band, and a padding
mask stays a row for each sequence, so neither is ever built at [batch, length, length].
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ceiling_scout.compat.torch import has_storage
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import written_by
from ceiling_scout.optimizer.padding.sdpa import arguments_of, attention_calls, only_adds_dims
from ceiling_scout.optimizer.padding.subgraphs import Size, is_repeatable, with_ancestors

_QUERIES, _KEYS = -2, -1  # a mask's dimensions
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Band(NamedTuple):
    """Query i sees keys i - left to i + right. None is no bound."""

    left: int | None = None
    right: int | None = None

    def intersect(self, other: "Band") -> "Band":
        pairs = zip(self, other, strict=True)
        return Band(*(min((bound for bound in pair if bound is not None), default=None) for pair in pairs))


FULL, CAUSAL = Band(), Band(None, 0)


class Factor(NamedTuple):
    """A tensor, or a comparison of two that can be made for a few queries at a time."""

    operands: tuple[Node, ...]
    compare: Callable[[Any, Any], Any] | None = None


@dataclass(frozen=True)
class Mask:
    band: Band
    keys: tuple[Factor, ...]  # the same for every query
    pairs: tuple[Factor, ...]
    query_length: int | str
    key_length: int | str

    @property
    def operands(self) -> list[Node]:
        return [node for factor in (*self.keys, *self.pairs) for node in factor.operands]

    @property
    def depends_on_data(self) -> bool:
        inputs = (node for node in with_ancestors(self.operands) if node.op == "placeholder")
        return any(isinstance(fx.example(node), torch.Tensor) for node in inputs)


def find_masks(graph: Graph) -> dict[Node, Mask]:
    """For each attention call whose mask is the same for all heads and can be computed ahead of the graph."""
    written = [fx.example(each) for node in graph.nodes if node.op != "placeholder" for each in written_by(node)]
    masks, known = {}, dict[tuple[Any, ...], Mask | None]()
    for attention in attention_calls(graph):
        given = arguments_of(attention)
        if given["attn_mask"] is None or given["is_causal"] is not False:
            continue
        if any(len(fx.shape(given[name])) != 4 for name in ("query", "key", "value")):
            continue
        key = given["attn_mask"], fx.shape(given["query"])[2], fx.shape(given["key"])[2]
        if key not in known:
            known[key] = _describe(*key) if _can_run_ahead(key[0], written) else None
        if mask := known[key]:
            masks[attention] = mask
    return masks


def _can_run_ahead(mask: Node, written: list[Any]) -> bool:
    for node in with_ancestors([mask]):
        value = fx.example(node)
        if not is_repeatable(node) or isinstance(fx.stored_tensor(node), torch.nn.Parameter):
            return False
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and not has_storage(value):  # under `vmap`, which a part of the graph would not enter
            return False
        if is_tensor and (value.requires_grad or value.layout != torch.strided or fx.share_memory(written, value)):
            return False
    return True


def _describe(node: Node, query_length: int | str, key_length: int | str) -> Mask | None:
    band, keys, pairs = FULL, list[Factor](), list[Factor]()
    for each in _factors(node):
        *_, heads, queries, _ = 1, 1, 1, *fx.shape(each)
        if heads != 1:
            return None
        if (found := _as_band(each)) is not None:
            band = band.intersect(found)
        elif queries == 1:
            keys.append(Factor((each,)))
        elif fx.op_name(each) in _COMPARISONS and len(each.args) == 2 and all(map(_is_tensor, each.args)):
            pairs.append(Factor(tuple(each.args), getattr(operator, fx.op_name(each))))  # type: ignore[arg-type]
        else:
            pairs.append(Factor((each,)))
    needs_sizes = pairs or band not in (FULL, CAUSAL)
    if needs_sizes and not all(Size.find(node.graph, size) for size in (query_length, key_length)):
        return None
    return Mask(band, tuple(keys), tuple(pairs), query_length, key_length)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(fx.example(value), torch.Tensor)


def _factors(node: Node) -> Iterator[Node]:
    name, is_boolean = fx.op_name(node), fx.example(node).dtype == torch.bool
    source = node.args[0] if node.args and _is_tensor(node.args[0]) else None
    if name in ("and_", "logical_and") and len(node.args) == 2 and all(map(_is_boolean, node.args)):
        for each in node.all_input_nodes:
            yield from _factors(each)
    elif isinstance(source, Node) and _hides_the_same(node, source):
        yield from _factors(source)
    elif not (is_boolean and name in ("ones", "new_ones")):
        yield node


def _is_boolean(value: Any) -> bool:
    return _is_tensor(value) and fx.example(value).dtype == torch.bool


def _hides_the_same(node: Node, source: Node) -> bool:
    name, new, old = fx.op_name(node), fx.example(node), fx.example(source)
    if name in fx.CASTS | {"bool"}:
        return new.device == old.device and (
            new.dtype == old.dtype or (new.is_floating_point() and old.is_floating_point())
        )
    if name == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return fx.shape(node) == fx.shape(source) and all(part is ... or isinstance(part, slice) for part in index)
    return name == "expand"


def _as_band(node: Node) -> Band | None:
    name = fx.op_name(node)
    if name not in ("lt", "le", "gt", "ge") or len(node.args) != 2:
        return None
    low, high = node.args if name[0] == "l" else node.args[::-1]
    strict, below, above = int(name[1] == "t"), _position(low), _position(high)
    if below and above and below.dim != above.dim:
        slack = above.offset - below.offset - strict
        return Band(right=slack) if below.dim == _KEYS else Band(left=slack)
    if isinstance(low, int) and above and low + strict <= above.offset:
        return FULL
    if isinstance(high, int) and isinstance(low, Node) and fx.op_name(low) == "abs":
        difference = low.all_input_nodes[0]
        if fx.op_name(difference) == "sub" and len(difference.args) == 2 and not difference.kwargs:
            one, other = map(_position, difference.args)
            if one and other and one.dim != other.dim and one.offset == other.offset:
                return Band(high - strict, high - strict)
    return None


class _Position(NamedTuple):
    dim: int
    offset: int


def _position(value: Any) -> _Position | None:
    """If the tensor counts up along the queries or the keys alone."""
    if not _is_tensor(value):
        return None
    shape = fx.shape(value)
    wide = [dim - len(shape) for dim, size in enumerate(shape) if size != 1]
    offset = _first_of_range(value) if wide in ([_QUERIES], [_KEYS]) else None
    return None if offset is None else _Position(wide[0], offset)


def _first_of_range(node: Any) -> int | None:
    if not _is_tensor(node) or fx.example(node).dtype != torch.int64:
        return None
    name, args = fx.op_name(node), node.args
    if name == "arange" and not {"start", "end", "step"} & set(node.kwargs):
        return 0 if len(args) == 1 else args[0] if len(args) == 2 and isinstance(args[0], int) else None
    if name in ("add", "sub") and len(args) == 2 and isinstance(args[1], int) and not node.kwargs:
        first = _first_of_range(args[0])
        return None if first is None else first + (args[1] if name == "add" else -args[1])
    keeps_order = name in ("to", "view", "reshape", "unsqueeze") or (name == "getitem" and only_adds_dims(node))
    return _first_of_range(args[0]) if keeps_order and args else None
