"""Where the filler lies in a graph's tensors once its lengths are rounded up, and the masks that say so in a call."""

import functools
import operator
from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.torch import tree_leaves
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.padding.flat_graph import size_inputs
from ceiling_scout.optimizer.padding.tokenwise import sizes_of

Run = Any  # a length plus a constant, in SymPy. Its real positions come first, and then the filler


class NotExtensible(Exception):
    """Says why filler could change a graph's results."""


class Filler:
    """Gives the graph one more input, which holds the real value of each of the `lengths`."""

    def __init__(self, graph: GraphModule, lengths: list[sympy.Symbol], like: Tensor) -> None:
        self.graph, self.lengths = graph.graph, lengths
        self.conditions: set[Any] = set()  # on the sizes, without which a call gets no filler
        self._sizes, self._positions = size_inputs(graph), dict[Run, tuple[Node, Node]]()
        self._hidden: dict[tuple[Any, ...], Node] = {}
        if not all(str(length) in self._sizes for length in lengths):
            raise NotExtensible("a length is no input of the graph")
        with like.fake_mode:  # type: ignore[attr-defined]
            example = torch.empty(len(lengths), dtype=torch.int64, device=like.device)
        self._real = self._last_shared = fx.add_input(self.graph, "real_lengths", example)

    def runs(self, node: Node) -> list[Run | None]:
        """For each dimension. One that a reshape has merged holds its run several times over."""
        return [self._run_in(size) for size in sizes_of(node)]

    def is_in(self, value: Any) -> bool:
        """Whether a length is part of this example's value or shape."""
        sizes = (size for each in tree_leaves(value) for size in (each.shape if isinstance(each, Tensor) else [each]))
        symbolic = (size for size in sizes if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool))
        return any(size.node.expr.has(*self.lengths) for size in symbolic)

    def tie(self, one: Run | None, other: Run | None) -> None:
        """Two dimensions that meet must have their filler in the same places."""
        if one != other:
            if one is None or other is None:
                raise NotExtensible("a length meets a size that is none")
            self.conditions.add(sympy.Eq(one, other))

    def real_length(self, run: Run) -> Node:
        return self._along(run)[0]

    def last(self, run: Run, count: int) -> Node:
        """The last real positions."""
        if (key := ("last", run, count)) not in self._hidden:
            real = self.real_length(run)
            offsets = self._shared(torch.arange, -count, 0, device=fx.example(real).device)
            self._hidden[key] = self._shared(operator.add, offsets, real)
        return self._hidden[key]

    def is_filler(self, run: Run, dims_after: int) -> Node:
        return self.hidden([run, *[None] * dims_after], 0)

    def hidden(self, runs: list[Run | None], dim: int) -> Node:
        """Filler along `dim`, where it is real along the others. A row that is all hidden would give NaN."""
        key = *runs, dim
        if key not in self._hidden:
            masks = []
            for at, run in ((at, run) for at, run in enumerate(runs) if run is not None):
                mask = self._along(run)[1] if at == dim else self._shared(operator.invert, self._along(run)[1])
                masks.append(self._shared(operator.getitem, mask, (..., *[None] * (len(runs) - 1 - at))))
            self._hidden[key] = functools.reduce(functools.partial(self._shared, operator.and_), masks)
        return self._hidden[key]

    def filled(self, node: Node, dims: Collection[int], value: Any) -> Node:
        """With `value` in the filler along these dimensions. New nodes go where the graph is inserting."""
        sizes, runs = sizes_of(node), self.runs(node)
        for dim in (dim % len(runs) for dim in dims if runs[dim] is not None):
            mask = self.is_filler(runs[dim], len(runs) - 1 - dim)
            if sizes[dim] == runs[dim]:
                node = fx.call(self.graph, "masked_fill", node, mask, value)
            else:
                rows = fx.call(self.graph, "unflatten", node, dim, (-1, fx.call(self.graph, "size", mask, 0)))
                node = fx.call(
                    self.graph, "flatten", fx.call(self.graph, "masked_fill", rows, mask, value), dim, dim + 1
                )
        return node

    def _run_in(self, size: Any) -> Run | None:
        if isinstance(size, int) or not size.has(*self.lengths):
            return None
        return _run_in(size, tuple(self.lengths))

    def _along(self, run: Run) -> tuple[Node, Node]:
        """The real length, and which positions are filler."""
        if run not in self._positions:
            more, length = run.as_coeff_Add()
            real = self._shared(operator.getitem, self._real, self.lengths.index(length))
            size = self._sizes[str(length)]
            real, size = (self._shared(operator.add, each, int(more)) if more else each for each in (real, size))
            positions = self._shared(torch.arange, size, device=fx.example(real).device)
            self._positions[run] = real, self._shared(operator.ge, positions, real)
        return self._positions[run]

    def _shared(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Made once, ahead of the layers, so that they stay alike."""
        with self.graph.inserting_after(self._last_shared), fx.example(self._real).fake_mode:
            self._last_shared = fx.call(self.graph, target, *args, **kwargs)
        self._last_shared.meta.pop("nn_module_stack", None)
        return self._last_shared


@functools.lru_cache(1024)
def _run_in(size: Any, lengths: tuple[sympy.Symbol, ...]) -> Run:
    _, run = sympy.factor(size).as_independent(*lengths, as_Add=False)
    more, length = run.as_coeff_Add()
    if length not in lengths or not more.is_Integer:
        raise NotExtensible(f"a size of {size} does not simply grow with a length")
    return run
