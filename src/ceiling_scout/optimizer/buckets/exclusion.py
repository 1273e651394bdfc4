"""Keeps the filler out of every real position's value, whatever the data and the model's own masks are.

Only the calls listed here may touch a length. Most leave positions where they are; one that reduces along a length
gets a neutral value in the filler. So the filler gets no gradient either.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from ceiling_scout.compat.torch import tree_leaves
from ceiling_scout.optimizer.buckets.filler import Filler, NotExtensible
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_ever_written, written_by
from ceiling_scout.optimizer.fx.layout import memory_order
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.fx.values import number_in
from ceiling_scout.optimizer.padding import tokenwise
from ceiling_scout.optimizer.padding.sdpa import arguments_of
from ceiling_scout.optimizer.padding.subgraphs import with_ancestors
from ceiling_scout.optimizer.padding.tokenwise import RESHAPES, index_by_dim, sizes_of
from ceiling_scout.optimizer.patterns.whole_calls import whole_call

_ELEMENTWISE = tokenwise.ELEMENTWISE | tokenwise.FILLED_LIKE | {
    *("ceil", "floor", "round", "floordiv", "floor_divide", "mod", "remainder", "iand", "ior", "xor", "copy", "fill"),
    "zero",
}  # fmt: skip
_REARRANGING = frozenset({"transpose", "swapaxes", "permute", "movedim", "t"})
# The arguments that may hold a length, by place and by keyword.
_SIZED: dict[str, tuple[slice, str]] = {
    **dict.fromkeys((*RESHAPES, "expand", "repeat", "new_zeros", "new_ones"), (slice(1, None), "size")),
    **dict.fromkeys(("zeros", "ones"), (slice(None), "size")),
    **{"full": (slice(1), "size"), "new_full": (slice(1, 2), "size"), "arange": (slice(2), "end")},
    **dict.fromkeys(("getitem", "setitem", "tensor_split"), (slice(1, 2), "")),
}
_PRODUCTS = frozenset({"matmul", "bmm", "baddbmm"})
_WEIGHING = fx.CASTS | RESHAPES | {"dropout", "mul", "masked_fill", "getitem"}  # finite slopes at zero
_KEEPS_ZEROS = _WEIGHING | _PRODUCTS | fx.CURVES - {"sigmoid"} | fx.ROW_STATISTICS | {
    *("abs", "neg", "pow", "square", "double", "clone", "expand", "linear", "amax", "cumsum"),
}  # fmt: skip
_DIVISIONS = frozenset({"div", "truediv", "itruediv", "divide", "true_divide"})
_SINGULAR = frozenset({"log", "log1p", "sqrt", "rsqrt", "reciprocal"})
_SOFTMAXES = frozenset({"softmax", "log_softmax", "scaled_dot_product_attention"})
_SUBTRACTIONS = frozenset({"sub", "isub", "rsub", "subtract"})
_REFORMING = fx.CASTS | RESHAPES | {"getitem", "long", "double", "clone", "expand"}


class Exclusion:
    def __init__(self, filler: Filler) -> None:
        self._filler, self._graph = filler, filler.graph
        self._masks: dict[tuple[Node, Node], Node] = {}
        # Tensors with several rows a position, such as one for each head, and the steps that they had before.
        self._folded: dict[Node, list[tuple[Any, Any]]] = {}
        self._compared: set[Node] = set()  # what is computed from several positions' values, short of a softmax
        self._may_hide_rows = any(map(self._hides_by_data, self._graph.nodes))

    def apply_to(self, node: Node) -> None:
        self._count_the_real_length(node)
        filler, name, value = self._filler, fx.called(node).rstrip("_"), fx.example(node)
        operands = [each for each in node.all_input_nodes if filler.is_in(fx.example(each))]
        is_size = isinstance(value, int | torch.Size | torch.SymInt | torch.SymFloat | torch.SymBool)
        if not operands or (is_size and (name in ("size", "dim", "numel") or not any(map(_has_tensors, operands)))):
            return
        filler.runs(node)  # refuses any other kind of size
        places, keyword = _SIZED.get(name, (slice(0), ""))
        others = [*node.args[: places.start or 0], *node.args[len(node.args) if places.stop is None else places.stop :]]
        others += [each for key, each in node.kwargs.items() if key != keyword]
        if any(each in operands and not _has_tensors(each) for each in _nodes_in(others)):
            raise NotExtensible(f"`{name or node.name}` computes with a length")
        before = node.prev
        self._keep_off_singularities(node, name)
        if "out" in node.kwargs or not (rule := self._rule_for(node, name)) or rule(node) is False:
            raise NotExtensible(f"`{name or node.name}` may mix positions")
        while (before := before.next) is not node and "checkpoint" in node.meta:
            before.meta["checkpoint"] = node.meta["checkpoint"]

    def _keep_off_singularities(self, node: Node, name: str) -> None:
        """The filler repeats the last position, so comparing positions gives it values that no real one need have."""
        is_downstream = not self._compared.isdisjoint(node.all_input_nodes)
        for operand in self._compared.intersection(_singular_operands(node)):
            if operand in written_by(node):
                raise NotExtensible(f"`{name}` could meet a zero in the filler")
            with inserting_for(operand, before=node):
                node.replace_input_with(operand, self._filler.filled(operand, range(len(sizes_of(operand))), 1))
        if (is_downstream or self._compares_positions(node, name)) and name not in _SOFTMAXES:
            self._compared.add(node)

    def _count_the_real_length(self, node: Node) -> None:
        """Where a length is added to integers, as to a cache's count of its tokens."""
        if fx.called(node) not in ("add", "add_", "iadd") or len(node.args) != 2 or node.kwargs:
            return
        count, length = map(_value, node.args)
        is_length = isinstance(length, torch.SymInt) and length.node.expr in self._filler.lengths
        if is_length and isinstance(count, Tensor) and count.dtype == torch.int64:
            real = self._filler.real_length(length.node.expr)
            if fx.example(real).device == count.device:
                node.update_arg(1, real)

    def _rule_for(self, node: Node, name: str) -> Callable[[Node], bool | None] | None:
        if name not in RESHAPES and not self._folded.keys().isdisjoint(node.all_input_nodes):
            return self._on_folded_rows if name in _ELEMENTWISE | {"layer_norm", "rms_norm"} else None
        if _rearranges(node) or name in ("zeros", "ones", "full", "new_zeros", "new_ones", "new_full"):
            return lambda _: True
        if name in _ELEMENTWISE or (name in ("min", "max") and len(node.all_input_nodes) == 2) or name == "expand":
            return self._elementwise
        if whole_call(node):
            return self._recurrence
        if name in RESHAPES:
            return self._reshape
        if name in _PRODUCTS:
            return self._product
        if name in tokenwise.ALONG:
            return self._along
        return {
            **dict.fromkeys(("arange", "tril", "triu", "cumsum"), self._by_position),
            **dict.fromkeys(("getitem", "setitem"), self._index),
            **dict.fromkeys(("cat", "concat", "stack"), self._join),
            **dict.fromkeys(("linear", "layer_norm", "rms_norm"), self._by_row),
            "repeat": self._repeat,
            "tensor_split": _splits_at_the_end,
            "embedding": self._embedding,
            "gather": self._gather,
            "pad": self._pad,
            "conv1d": self._convolution,
            "cross_entropy": self._loss,
            "scaled_dot_product_attention": self._attention,
        }.get(name)

    def _elementwise(self, node: Node) -> bool:
        self._broadcast(node.all_input_nodes, self._filler.runs(node))
        subtracts = fx.called(node).rstrip("_") in _SUBTRACTIONS
        if subtracts and any(map(self._is_running_total, node.all_input_nodes)):
            self._check_readers_of_zeros(node, of_any_sign=True)
        if torch.is_grad_enabled() or subtracts:
            self._repeat_the_last_position(node)
        return isinstance(fx.example(node), Tensor)

    def _is_running_total(self, node: Node) -> bool:
        """It goes on growing in the filler, past the real total."""
        return any(fx.called(each) == "cumsum" and _comes_from_data(each) for each in _forms_of(node))

    def _compares_positions(self, node: Node, name: str) -> bool:
        """Neighbours, or all pairs."""
        operands = [each for each in node.all_input_nodes if any(self._filler.runs(each))]
        if len(operands) < 2 or name not in _ELEMENTWISE | _PRODUCTS:
            return False
        are_pairs = fx.is_float_tensor(node) and sum(run is not None for run in self._filler.runs(node)) > 1
        is_shifted = any(self._shifts(each) for operand in operands for each in _forms_of(operand))
        return (are_pairs or is_shifted) and sum(map(_comes_from_data, operands)) > 1

    def _shifts(self, node: Node) -> bool:
        sources = {run for each in node.all_input_nodes for run in self._filler.runs(each)}
        return any(self._filler.runs(node)) and (
            fx.called(node) == "pad" or any(run and run not in sources for run in self._filler.runs(node))
        )

    def _hides_by_data(self, node: Node) -> bool:
        """With minus infinity, as padding is. Along with a window, that may hide all from a row of the filler."""
        if (name := fx.called(node).rstrip("_")) not in ("masked_fill", "where"):
            return False
        masks = (each for each in node.all_input_nodes if getattr(fx.example(each), "dtype", None) == torch.bool)
        values = (*node.args, *node.kwargs.values())[1 + (name == "masked_fill") :]
        return -math.inf in map(number_in, values) and any(
            each.op == "placeholder" and _has_tensors(each) and fx.stored_tensor(each) is None
            for each in with_ancestors(masks)
        )

    def _repeat_the_last_position(self, node: Node) -> None:
        """In `arange(length) < lengths`, filler would pass for padding, which a model may never have had to survive."""
        operands = [each for each in node.all_input_nodes if _has_tensors(each)]
        if len(operands) != 2:
            return
        counts, positions = sorted(operands, key=lambda each: self._filler.is_in(fx.example(each)))
        if self._filler.is_in(fx.example(counts)) or fx.is_float_tensor(counts) or positions in written_by(node):
            return
        if not self._is_unmerged(positions) or not _comes_from_data(counts) or _comes_from_data(positions):
            return
        runs, repeated = self._filler.runs(positions), positions
        with inserting_for(node):
            for dim, run in enumerate(runs):
                if run is not None:
                    last = fx.call(self._graph, "index_select", repeated, dim, self._filler.last(run, 1))
                    is_filler = self._filler.is_filler(run, len(runs) - 1 - dim)
                    repeated = fx.call(self._graph, torch.where, is_filler, last, repeated)
        node.replace_input_with(positions, repeated)

    def _broadcast(self, operands: Iterable[Node], runs: list[Any], skipped: int = 0) -> None:
        """But for the last `skipped` dimensions."""
        for operand in operands:
            dims = zip(sizes_of(operand)[::-1], self._filler.runs(operand)[::-1], runs[::-1], strict=False)
            for size, own, run in list(dims)[skipped:]:
                if size != 1:
                    self._filler.tie(own, run)

    def _reshape(self, node: Node) -> bool:
        """A run outlives a reshape if as many elements follow each of its positions."""
        source = node.all_input_nodes[0]
        old, new = (
            [(run, math.prod(sizes_of(each)[dim + 1 :])) for dim, run in enumerate(self._filler.runs(each)) if run]
            for each in (source, node)
        )
        old, ends = self._folded.get(source, old), (sizes_of(source)[-1], sizes_of(node)[-1])
        are_rows = len(sizes_of(node)) == 2 and isinstance(ends[0], int) and ends[0] == ends[1]
        if are_rows and len(old) == len(new) == 1 and old != new and not self._is_unmerged(node):
            self._folded[node] = new = old
        for (one, one_step), (other, other_step) in zip(old, new, strict=False):
            self._filler.tie(one, other)
            self._filler.conditions.add(sympy.Eq(one_step, other_step))
        return len(old) == len(new) and fx.example(source).dtype == fx.example(node).dtype

    def _on_folded_rows(self, node: Node) -> bool:
        operands = [each for each in node.all_input_nodes if self._filler.is_in(fx.example(each))]
        self._folded[node] = steps = self._folded.get(operands[0], [])
        is_by_row = "norm" not in fx.called(node) or self._by_row(node)
        return is_by_row and all(
            (self._folded.get(each), sizes_of(each)) == (steps, sizes_of(node)) for each in operands
        )

    def _by_position(self, node: Node) -> bool:
        starts = node.args[:1] if fx.called(node) == "arange" and len(node.args) + ("end" in node.kwargs) > 1 else ()
        return self._is_unmerged(node) and not any(self._filler.is_in(fx.example(each)) for each in _nodes_in(starts))

    def _is_unmerged(self, *nodes: Node) -> bool:
        dims = (dim for node in nodes for dim in zip(self._filler.runs(node), sizes_of(node), strict=True))
        return all(run in (None, size) for run, size in dims)

    def _by_row(self, node: Node) -> bool:
        x, *weights = node.all_input_nodes
        width = node.args[1] if len(node.args) > 1 and isinstance(node.args[1], tuple | list) else [None]
        return not any(self._filler.runs(x)[-len(width) :]) and not any(any(self._filler.runs(w)) for w in weights)

    def _repeat(self, node: Node) -> bool:
        old = [*sizes_of(node.all_input_nodes[0])[::-1], *[1] * len(sizes_of(node))]
        dims = zip(old, sizes_of(node)[::-1], self._filler.runs(node)[::-1], strict=False)
        return all(run is None or before in (1, size) for before, size, run in dims)

    def _join(self, node: Node) -> bool:
        given = fx.named_arguments(node, {"tensors": (), "dim": node.kwargs.get("axis", 0)})
        if not isinstance(given["tensors"], tuple | list) or not isinstance(given["dim"], int):
            return False
        parts, runs = [each for each in given["tensors"] if sizes_of(each) != [0]], self._filler.runs(node)
        along = None if fx.called(node) == "stack" else given["dim"] % len(runs)
        for part in parts:
            for dim, pair in enumerate(zip(self._filler.runs(part), self._filler.runs(parts[0]), strict=True)):
                if dim != along:
                    self._filler.tie(*pair)
        if along is None or runs[along] is None:
            return True
        return self._is_unmerged(node, parts[-1]) and not any(self._filler.runs(each)[along] for each in parts[:-1])

    def _along(self, node: Node) -> bool:
        name, x = fx.called(node), node.all_input_nodes[0]
        place, default = tokenwise.ALONG[name.rstrip("_")]
        along = node.args[place] if len(node.args) > place else node.kwargs.get("dim", node.kwargs.get("axis", default))
        runs, is_whole = self._filler.runs(x), along in (None, (), [])
        dims: list[Any] = (
            list(range(len(runs))) if is_whole else list(along) if isinstance(along, tuple | list) else [along]
        )
        if len(node.all_input_nodes) > 1 or not all(type(dim) is int for dim in dims):
            return False
        if not any(runs[dim] for dim in dims):
            return True
        if name != "sum" and not (name == "softmax" and not is_whole and self._is_unmerged(x) and _only_weighs(node)):
            return False
        with inserting_for(node):
            if name == "sum":
                node.replace_input_with(x, self._filler.filled(x, dims, 0))
                self._check_readers_of_zeros(node)
            else:
                hidden = self._filler.hidden(runs, dims[0] % len(runs))
                rows = [dim for dim in range(len(runs)) if self._may_hide_rows and dim != dims[0] % len(runs)]
                finite = self._filler.filled(x, rows, 0)
                node.replace_input_with(x, fx.call(self._graph, "masked_fill", finite, hidden, -math.inf))
        return True

    def _check_readers_of_zeros(self, node: Node, of_any_sign: bool = False) -> None:
        """A filler position that sums only filler is zero. Dividing by it, say, would make the gradients NaN.

        If the filler may be negative too, adding a number is no protection.
        """
        seen, waiting = {node}, [node]
        while waiting:
            zeros = waiting.pop()
            for user in zeros.users if self._filler.is_in(fx.example(zeros)) else ():
                name = fx.called(user).rstrip("_")
                if zeros in _singular_operands(user):
                    raise NotExtensible(f"`{name}` could meet a zero in the filler")
                is_offset = of_any_sign and name in _SUBTRACTIONS | {"add", "iadd"} and len(user.all_input_nodes) == 1
                if user not in seen and (name in _KEEPS_ZEROS or name in _DIVISIONS or _rearranges(user) or is_offset):
                    seen.add(user)
                    waiting.append(user)

    def _product(self, node: Node) -> bool:
        place = int(fx.called(node).startswith("baddbmm"))
        given = fx.named_arguments(node, dict.fromkeys(("input", "batch1", "batch2") if place else ("input", "other")))
        left, right = list(given.values())[place : place + 2]
        if not all(isinstance(each, Node) and len(sizes_of(each)) > 1 for each in (left, right)):
            return False
        self._broadcast([left, right], self._filler.runs(node), skipped=2)
        self._broadcast([given["input"]] * place, self._filler.runs(node))
        self._filler.tie(self._filler.runs(left)[-1], summed := self._filler.runs(right)[-2])
        if summed:  # the right one is the smaller in attention
            with inserting_for(node):
                given[list(given)[place + 1]] = self._filler.filled(right, [-2], 0)
            node.args, node.kwargs = tuple(given.pop(key) for key in list(given)[: place + 2]), given
            self._check_readers_of_zeros(node)
        return True

    def _attention(self, node: Node) -> bool:
        given, filler = arguments_of(node), self._filler
        q, k, v, mask = (given.pop(key) for key in ("query", "key", "value", "attn_mask"))
        (*outer, queries, width), keys = filler.runs(q), filler.runs(k)[-2]
        if width or any(outer) or filler.runs(v)[-1] or not self._is_unmerged(q, k):
            return False
        self._broadcast([k, v], [*outer, keys, None])
        self._broadcast([mask] if mask else [], [*outer, queries, keys])
        if given["is_causal"] is True and not mask:
            filler.tie(queries, keys)
        elif keys and (given["is_causal"] is not False or (mask and sizes_of(mask)[-1:] != sizes_of(k)[-2:-1])):
            return False
        elif keys:
            node.args, node.kwargs = (q, k, v), given | {"attn_mask": self._attention_mask(node, mask, keys)}
        return True

    def _attention_mask(self, node: Node, mask: Node | None, keys: Any) -> Node:
        if mask is None:
            with inserting_for(node):
                seen = fx.call(self._graph, operator.invert, self._filler.is_filler(keys, 0))
                return fx.call(self._graph, operator.getitem, seen, (None,) * (len(sizes_of(node)) - 1))
        hidden = self._filler.hidden(self._filler.runs(mask), len(sizes_of(mask)) - 1)
        is_shared = mask.op != "placeholder" and not is_ever_written(mask)
        if not is_shared or (mask, hidden) not in self._masks:
            value = False if fx.example(mask).dtype == torch.bool else -math.inf
            with inserting_for(mask, before=mask.next) if is_shared else inserting_for(node):
                # `masked_fill` would change the strides, so the kernel, and so the result for a row that is all masked.
                self._masks[mask, hidden] = fx.call(self._graph, torch.where, hidden, value, mask)
            if is_shared and "checkpoint" in mask.meta:
                self._masks[mask, hidden].meta["checkpoint"] = mask.meta["checkpoint"]
        return self._masks[mask, hidden]

    def _loss(self, node: Node) -> bool:
        given = fx.named_arguments(node, tokenwise.LOSS_PARAMETERS)
        runs, target, ignored = self._filler.runs(given["input"]), given["target"], given["ignore_index"]
        if len(runs) < 2 or runs.pop(1) or fx.example(target).dtype != torch.int64 or not isinstance(ignored, int):
            return False
        self._broadcast([target], runs)
        with inserting_for(node):
            node.replace_input_with(target, self._filler.filled(target, range(len(runs)), ignored))
        return True

    def _pad(self, node: Node) -> bool:
        given = fx.named_arguments(node, {"input": None, "pad": (), "mode": "constant", "value": None})
        x, after = given["input"], given["pad"][1::2] if isinstance(given["pad"], tuple | list) else None
        if after is None or len(node.all_input_nodes) > 1 or given["mode"] != "constant" or not self._is_unmerged(x):
            return False
        with inserting_for(node):
            dims = [-1 - dim for dim, count in enumerate(after) if count > 0]
            node.replace_input_with(x, self._filler.filled(x, dims, given["value"] or 0))
        return node.all_input_nodes == [x] or fx.example(node).is_contiguous()  # the fill loses channels last

    def _convolution(self, node: Node) -> bool:
        x, *weights = node.all_input_nodes
        if any(self._filler.runs(x)[:-1]) or any(any(self._filler.runs(each)) for each in weights):
            return False
        with inserting_for(node):
            node.replace_input_with(x, self._filler.filled(x, [-1], 0))
        self._check_readers_of_zeros(node)
        return self._is_unmerged(x, node)

    def _recurrence(self, node: Node) -> bool:
        """Each is causal. A scan's last state stays as it is through tokens that neither decay nor write."""
        whole: Any = whole_call(node)
        match, operands = whole.match, dict(zip(whole.names, node.all_input_nodes, strict=False))
        if match.writes or len(operands) < len(node.args) or not self._is_unmerged(*operands.values()):
            return False
        runs = [
            pair
            for role, x in operands.items()
            for pair in zip(match.form.roles[role], self._filler.runs(x), strict=True)
        ]
        if len({run for dim, run in runs if dim == "l"}) != 1 or any(run for dim, run in runs if dim != "l"):
            return False
        if "dt" in operands and not (
            match.limits[0] <= 0 <= match.limits[1] and (match.option or "dt_bias" not in operands)
        ):
            return False
        with inserting_for(next(iter(operands.values())), before=node):
            for role, value in {"g": 0, "beta": 0, "dt": -math.inf if match.option else 0}.items():
                if role in operands:
                    node.replace_input_with(operands[role], self._filler.filled(operands[role], [1], value))
        return True

    def _embedding(self, node: Node) -> bool:
        given = fx.named_arguments(node, dict.fromkeys(("input", "weight")))
        if not fx.is_lookup(node) or any(self._filler.runs(given["weight"])):
            return False
        with inserting_for(node):
            node.replace_input_with(given["input"], self._in_range(given["input"], sizes_of(given["weight"])[0]))
        return True

    def _gather(self, node: Node) -> bool:
        given = fx.named_arguments(node, dict.fromkeys(("input", "dim", "index")))
        x, index = given["input"], given["index"]
        if not isinstance(given["dim"], int) or x is index or not self._is_unmerged(x, index):
            return False
        for dim, sizes in enumerate(zip(sizes_of(index), sizes_of(x), strict=True)):
            if dim != given["dim"] % len(sizes_of(x)):
                self._filler.conditions.add(sympy.Le(*sizes))
        with inserting_for(node):
            node.replace_input_with(index, self._in_range(index, sizes_of(x)[given["dim"]]))
        return True

    def _in_range(self, index: Node, size: Any) -> Node:
        """The filler's positions, say, could be past the end of a table."""
        source = index
        while fx.op_name(source) in RESHAPES | {"expand", "long"}:
            source = source.all_input_nodes[0]
        bounds: Any = source.args[1:] if fx.op_name(source) == "clamp" else ()
        is_clamped = [*map(type, (*bounds, size))] == [int] * 3 and all(0 <= bound < size for bound in bounds)
        if (is_clamped or source.op == "placeholder") and not is_ever_written(source):
            return index
        return self._filler.filled(index, range(len(sizes_of(index))), 0)

    def _index(self, node: Node) -> bool:
        x: Any = node.args[0]
        if not isinstance(fx.example(x), Tensor):
            return isinstance(node.args[1], int)
        parts, writes = index_by_dim(node.args[1], len(sizes_of(x))), fx.called(node) == "setitem"
        if parts is None or (writes and any(map(_has_tensors, _nodes_in(parts)))):
            return False
        if not writes and self._takes_the_end(node, x, parts):
            return True
        dims, kept = iter(zip(sizes_of(x), self._filler.runs(x), strict=True)), list[Any]()
        for place, part in enumerate(parts):
            size, run = (1, None) if part is None else next(dims)
            if part is None or (isinstance(part, slice) and part == slice(None)):
                kept.append(run)
            elif run not in (None, size):
                return False
            elif isinstance(part, slice):
                if not self._is_from_the_start(part, size, run, writes or is_ever_written(node)):
                    return False
                kept.append(run - (part.start or 0) if run and part.stop is None else None)
            elif isinstance(part, Node) and _has_tensors(part):
                parts[place] = self._positions(node, part, size, run)
            elif self._filler.is_in(_value(part)) or (run and not (type(part) is int and part >= 0)):
                return False
        if writes:
            self._broadcast(_nodes_in(node.args[2:]), kept)
        elif tensors := list(filter(_has_tensors, _nodes_in(parts))):
            self._broadcast(tensors, self._widest(tensors))
            node.args = x, tuple(parts)
        return True

    def _takes_the_end(self, node: Node, x: Node, parts: list[Any]) -> bool:
        """`x[:, -count:]`, as for a prompt's last logits. It then takes the last real positions."""
        cuts = [(dim, part) for dim, part in enumerate(parts) if not (isinstance(part, slice) and part == slice(None))]
        if len(cuts) != 1 or not isinstance(part := cuts[0][1], slice) or (part.stop, part.step) != (None, None):
            return False
        dim, start = cuts[0][0], _value(part.start)
        if (run := self._filler.runs(x)[dim]) != sizes_of(x)[dim]:
            return False
        if isinstance(start, torch.SymInt):
            return bool(start.node.expr == -run)
        if start >= 0 or sizes_of(node)[dim] != -start or is_ever_written(node):
            return False
        if fx.share_memory(list(map(fx.example, self._graph.output_node().all_input_nodes)), fx.example(node)):
            return False
        self._filler.conditions.add(sympy.Ge(run, -start))
        last, dims = self._filler.last(run, -start), list(range(len(sizes_of(x))))
        if fx.example(x).is_contiguous() or (order := memory_order(fx.example(x), dims)) == dims:
            node.target, node.args = torch.index_select, (x, dim, last)
        else:  # a later view may count on eager's order
            with inserting_for(node):
                dense = fx.call(self._graph, "permute", x, order)
                picked = fx.call(self._graph, "index_select", dense, order.index(dim), last)
            node.target, node.args = torch.permute, (picked, list(map(order.index, dims)))
        node.op = "call_function"
        return True

    def _is_from_the_start(self, part: slice, size: Any, run: Any, is_written: bool) -> bool:
        start, stop, step = (_value(each) for each in (part.start, part.stop, part.step))
        if not (run or self._filler.is_in((start, stop, step))):
            return True
        if step not in (None, 1) or not (start is None or (type(start) is int and start >= 0)):
            return False
        # A slice that is empty at the real length must not gain filler.
        if isinstance(stop, torch.SymInt):
            self._filler.conditions |= {sympy.Le(stop.node.expr, size), sympy.Gt(stop.node.expr, start or 0)}
        elif stop is not None and stop >= 0:
            self._filler.conditions.add(sympy.Le(stop, size))
        else:
            self._filler.conditions.add(sympy.Gt(size + (stop or 0), start or 0))
        # A write to all but the last position would reach the last real one.
        return stop is None or not is_written or (type(stop) is int and stop >= 0)

    def _positions(self, node: Node, index: Node, size: Any, run: Any) -> Node:
        """A negative one counts from the real end."""
        with inserting_for(node):
            index = self._in_range(index, size)
            if run is None:
                return index
            from_the_end = fx.call(self._graph, operator.add, index, self._filler.real_length(run))
            return fx.call(self._graph, torch.where, fx.call(self._graph, operator.lt, index, 0), from_the_end, index)

    def _widest(self, tensors: list[Node]) -> list[Any]:
        runs = [self._filler.runs(each)[::-1] for each in tensors]
        return [
            next((each[dim] for each in runs if dim < len(each) and each[dim]), None)
            for dim in range(max(map(len, runs)))
        ][::-1]


def _splits_at_the_end(node: Node) -> bool:
    """Into all and nothing, as a scan does that keeps no states to roll back to."""
    given = fx.named_arguments(node, {"input": None, "indices": None, "dim": 0})
    ends = list(map(_value, given["indices"])) if isinstance(given["indices"], tuple | list) else []
    if len(ends) != 1 or not isinstance(ends[0], torch.SymInt) or not isinstance(given["dim"], int):
        return False
    return bool(ends[0].node.expr == sizes_of(given["input"])[given["dim"]])


def _rearranges(node: Node) -> bool:
    return fx.called(node) in _REARRANGING or fx.is_transposing_attribute(node)


def _only_weighs(node: Node) -> bool:
    """The filler's weights are zeros, at which a logarithm, say, would make the gradients NaN."""
    return all(
        user.op == "output"
        or fx.op_name(user) in _PRODUCTS | {"sum", "size"}
        or ((fx.op_name(user) in _WEIGHING or _rearranges(user)) and _only_weighs(user))
        for user in node.users
    )


def _singular_operands(node: Node) -> list[Node]:
    """Those that can make the op's value or slope infinite. A 1 does not."""
    name = fx.called(node).rstrip("_")
    if name == "pow":
        exponent = number_in([*node.args, *node.kwargs.values()][1])
        return _nodes_in(node.args[:1]) if exponent is None or exponent < 1 else []
    return _nodes_in(node.args[1:]) if name in _DIVISIONS else node.all_input_nodes if name in _SINGULAR else []


def _forms_of(node: Node) -> list[Node]:
    """Itself, and what it is cast, reshaped or sliced from."""
    is_reformed = fx.called(node) in _REFORMING or _rearranges(node)
    return [node, *(_forms_of(node.all_input_nodes[0]) if is_reformed else ())]


def _comes_from_data(node: Node) -> bool:
    return any(each.op == "placeholder" and _has_tensors(each) for each in with_ancestors([node]))


def _has_tensors(node: Node) -> bool:
    return any(isinstance(each, Tensor) for each in tree_leaves(fx.example(node)))


def _nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.map_arg(arguments, found.append)
    return found


def _value(argument: Any) -> Any:
    return fx.example(argument) if isinstance(argument, Node) else argument
