"""Runs one call of a graph with its lengths rounded up: inputs are extended, and outputs cut back."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.kernels.runtime.device import next_power_of_two
from ceiling_scout.optimizer.buckets.edges import EdgeExclusion, counts_in
from ceiling_scout.optimizer.buckets.exclusion import Exclusion
from ceiling_scout.optimizer.buckets.filler import Filler, NotExtensible
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.dataflow import written_inputs
from ceiling_scout.optimizer.fx.layout import in_memory_order, is_dense_in, memory_order
from ceiling_scout.optimizer.padding.flat_graph import flattened, with_checkpoints_restored
from ceiling_scout.optimizer.padding.subgraphs import overrides_grad_mode
from ceiling_scout.optimizer.padding.tokenwise import sizes_of
from ceiling_scout.optimizer.patterns.message_calls import collapse_message_passing, reduce_messages
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.lazy_logits import LazyIndexing, LazyLogits

BUCKETS_PER_DOUBLING = 4  # few, since each combination of two lengths is a graph of its own
LENGTH_MULTIPLE = {"cuda": 32, "cpu": 8}
MAX_REMEMBERED_SIZES = 4096

Dims = list[tuple[int, int, int]]  # a dimension, the place of its length among all, and what it has more than that


def lengths_in(graph: GraphModule) -> list[sympy.Symbol]:
    """The sizes that vary, but for the batch's."""
    sizes = (size for node in graph.graph.find_nodes(op="placeholder") for size in sizes_of(node)[1:])
    return list(dict.fromkeys(size for size in sizes if isinstance(size, sympy.Symbol)))


class ExtendedGraph:
    """Raises `NotExtensible` if filler could change a result. `graph` takes the real lengths as its last input."""

    def __init__(self, traced: GraphModule) -> None:
        flat = flattened(traced)
        if overrides_grad_mode(flat.graph):
            raise NotExtensible("it turns autograd on, or leaves it off")
        with fx.no_guards(flat):
            collapse_message_passing(flat, lambda _, result: "checkpoint" not in result.meta)
        nodes, inputs = list(flat.graph.nodes), list(flat.graph.find_nodes(op="placeholder"))
        counts = (count for count in counts_in(flat) if any(count in sizes_of(node) for node in inputs))
        lengths = list(dict.fromkeys([*lengths_in(flat), *counts]))
        like = next(fx.example(node) for node in inputs if lengths[0] in sizes_of(node))
        self._device = like.device
        with fx.no_guards(flat):
            self._filler = filler = Filler(flat, lengths, like)
            extended = {place: node for place, node in enumerate(inputs) if filler.is_in(fx.example(node))}
            self._inputs = {place: self._dims_of(node) for place, node in extended.items()}
            if any(place in extended for place in written_inputs(flat)) or not all(
                map(self._is_plain, extended.values())
            ):
                raise NotExtensible("an input with a length is written to, strided or on another device")
            self._outputs = self._outputs_to_cut(nodes[-1], inputs)
            exclusion, of_edges = Exclusion(filler), EdgeExclusion(filler)
            for node in nodes[len(inputs) : -1]:
                (of_edges if node.target is reduce_messages else exclusion).apply_to(node)
        if sympy.false in filler.conditions:
            raise NotExtensible("it reshapes across positions, or shifts a causal mask")
        symbols = {_expression(node): place for place, node in enumerate(inputs) if _expression(node) is not None}
        self._symbols = {**dict.fromkeys(lengths, 0), **symbols}
        conditions, self._count = filler.conditions - {sympy.true}, len(lengths)
        self._rounded = functools.lru_cache(MAX_REMEMBERED_SIZES)(
            functools.partial(_rounded, list(self._symbols), self._count, conditions, self._device)
        )
        self.graph = with_checkpoints_restored(flat)
        self.graph.meta["bucketed"] = True
        fx.let_go_of_weights(flat)

    def call(self, run: Runnable, args: Sequence[Any]) -> tuple[Any, ...]:
        sizes = tuple(args[place] for place in self._symbols.values())
        real, rounded, given = sizes[: self._count], self._rounded(sizes), list(args)
        # The filler repeats the last position, since zeros could give a NaN, and zero times that is not zero.
        indices = [
            None if length == size else torch.arange(size, device=self._device).clamp_(max=length - 1)
            for length, size in zip(real, rounded, strict=True)
        ]
        for place, dims in self._inputs.items():
            for dim, at, _ in dims:
                if not isinstance(given[place], Tensor):
                    given[place] = rounded[at]
                elif (index := indices[at]) is not None:
                    given[place] = given[place].index_select(dim, index)
        real_lengths = torch.from_numpy(np.array(real, np.int64)).to(self._device, non_blocking=True)
        outputs, cut = list(run(*given, real_lengths)), dict[Node, Tensor]()
        for place, (node, dims, order) in self._outputs.items() if real != rounded else ():
            if node not in cut:
                ends = {dim: real[at] + more for dim, at, more in dims}
                cut[node] = _cut(outputs[place], tuple(slice(ends.get(dim)) for dim in range(len(order))), order)
            outputs[place] = cut[node]
        return tuple(outputs)

    def _dims_of(self, node: Node) -> Dims:
        sizes = sizes_of(node) or [_expression(node)]
        runs = self._filler.runs(node) or sizes
        if any(run not in (None, size) for run, size in zip(runs, sizes, strict=True)):
            raise NotExtensible("it takes or returns rows that are laid end to end")
        parts = ((dim, *run.as_coeff_Add()) for dim, run in enumerate(runs) if run is not None)
        lengths = self._filler.lengths
        found = [(dim, lengths.index(length) if length in lengths else -1, int(more)) for dim, more, length in parts]
        if not found or any(at < 0 or (more and node.op == "placeholder") for _, at, more in found):
            raise NotExtensible("one input's size is computed from another's")
        return found

    def _is_plain(self, node: Node) -> bool:
        if not isinstance(value := fx.example(node), Tensor):
            return True
        return value.is_contiguous() and value.device == self._device and fx.stored_tensor(node) is None

    def _outputs_to_cut(self, output: Node, inputs: list[Node]) -> dict[int, tuple[Node, Dims, list[int]]]:
        results: Any = output.args[0]
        found = {}
        for place, node in enumerate(results):
            if isinstance(node, Node) and self._filler.is_in(value := fx.example(node)):
                others = [fx.example(each) for each in (*inputs, *output.all_input_nodes) if each is not node]
                if not isinstance(value, Tensor) or node in inputs or fx.share_memory(others, value):
                    raise NotExtensible("it returns a length or a view")
                if not is_dense_in(value, order := memory_order(value, range(value.ndim))):
                    raise NotExtensible("it returns a slice, whose gaps would be lost")
                found[place] = node, self._dims_of(node), order
        return found


def _expression(node: Node) -> Any:
    return value.node.expr if isinstance(value := fx.example(node), torch.SymInt) else None


def _rounded(
    symbols: list[Any], count: int, conditions: set[Any], device: torch.device, sizes: tuple[int, ...]
) -> tuple[int, ...]:
    """Of the sizes alone, so that a call that is recomputed draws the same dropout."""
    steps = [max(LENGTH_MULTIPLE[device.type], next_power_of_two(size) // (2 * BUCKETS_PER_DOUBLING)) for size in sizes]
    rounded = tuple(-(-size // step) * step for size, step in zip(sizes[:count], steps, strict=False))
    for values in (sizes, rounded + sizes[count:]):
        known = dict(zip(symbols, map(sympy.Integer, values), strict=True))
        if not all(condition.xreplace(known) is sympy.true for condition in conditions):
            return sizes[:count]
    return rounded


def _cut(output: Tensor, index: tuple[slice, ...], order: list[int]) -> Tensor:
    return _CutUnread.apply(output, index) if isinstance(output, LazyLogits) else in_memory_order(output[index], order)


class _CutUnread(LazyIndexing):
    """fused-loss's logits are to stay uncomputed."""

    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, index: tuple[slice, ...]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.index = logits.shape, index
        shape = [part.stop or size for part, size in zip(index, logits.shape, strict=True)]
        return LazyLogits(lambda: logits.read_values()[index].contiguous(), shape, logits.dtype, logits.device)
