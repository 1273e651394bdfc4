"""Keep each call of a scan or causal convolution whole in the trace, as one node that calls the model's function.

Traced into, a scan's loop over chunks would make a long graph that holds for one length. This way the graph as traced
still runs the model's own code, and a pass swaps that node for our kernel. The node's results lie in memory in
the order of the function's own, so the trace sees what eager code does.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ceiling_scout.compat.dynamo_calls import SYMBOLS, TracedCall, breaking_at_stride_queries, intercepting_calls
from ceiling_scout.compat.torch import FakeTensor, require_symbols
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx.layout import in_memory_order, is_dense_in, with_gaps, would_gaps_show
from ceiling_scout.optimizer.fx.nodes import example, share_memory
from ceiling_scout.optimizer.patterns import call_probes, recurrences
from ceiling_scout.optimizer.patterns.pure_functions import helpers_if_pure
from ceiling_scout.utils.errors import MissingSymbol


@dataclass
class WholeCall:
    function: FunctionType
    constants: dict[str, Any]
    names: dict[str, str]  # each role's parameter, in the order of the node's arguments
    match: recurrences.Match
    kinds: tuple[call_probes.Kind | None, ...]  # of the function's results
    is_tuple: bool
    keeps_strides: bool = False  # the function's own, though the trace has others

    def lowered(self, call: recurrences.Call, tensors: Sequence[Any]) -> list[Any]:
        """The function's results from our kernel, in the kernel's layout, with None where it has None."""
        dtypes = [kind and kind.dtype for kind in self.kinds]
        operands = dict(zip(self.names, tensors, strict=True))
        results = iter(self.match.form.lower(call, operands, self.match, next(filter(None, dtypes))))
        return [dtype and call("to", next(results), dtype) for dtype in dtypes]

    def as_written(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        result = self.function(**dict(zip(self.names.values(), tensors, strict=True)), **self.constants)
        return list(result) if self.is_tuple else [result]

    def laid_out(self, results: Sequence[Any]) -> list[Tensor | None]:
        """As the function's own are, but for gaps that only some lengths have."""
        return [kind and _laid_out(each, kind) for each, kind in zip(results, self.kinds, strict=True)]

    def parts(self, node: Node) -> list[tuple[Node, Any]]:
        """The node of each result that is used, and its place among the results."""
        return [(user, user.args[1]) for user in node.users] if self.is_tuple else [(node, 0)]


def _laid_out(result: Tensor, kind: call_probes.Kind) -> Tensor:
    if kind.gap:
        return with_gaps(result, list(kind.order), *kind.gap)
    return result if is_dense_in(result, kind.order) else in_memory_order(result, list(kind.order))


def whole_call(node: Node) -> WholeCall | None:
    return getattr(node.target, "whole_call", None)


def keep_gaps_if_they_show(graph: GraphModule) -> bool:
    """Whether the program could tell that a slice is traced as contiguous. The graph must then run as traced."""
    graphs = [each.graph for each in graph.modules() if isinstance(each, GraphModule)]
    if not any(would_gaps_show(part) for each in graphs for part in _traced_without_gaps(each)):
        return False
    for whole in filter(None, (whole_call(node) for each in graphs for node in each.nodes)):
        whole.keeps_strides = True
    return True


def _traced_without_gaps(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if whole := whole_call(node):
            yield from (
                part for part, place in whole.parts(node) if (kind := whole.kinds[place]) and kind.has_gaps_at_times
            )


def _has_other_strides(node: Node) -> bool:
    return any(share_memory(example(part), example(node)) for part in _traced_without_gaps(node.graph))


@contextmanager
def keeping_calls_whole() -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(MissingSymbol):  # the passes then say so
            require_symbols(*SYMBOLS)
            stack.enter_context(intercepting_calls(_intercept))
            stack.enter_context(breaking_at_stride_queries(_has_other_strides))
        yield


def _intercept(call: TracedCall) -> Any:
    if (helpers := helpers_if_pure(call.function)) is None:
        return None
    tensors = call.tensors()
    if not all(type(each) is FakeTensor for each in tensors.values()):
        return None
    if not (guesses := list(recurrences.guesses(tensors))) or not can_launch(*tensors.values()):
        return None
    if (given := call.constants()) is None or (constants := _hashable(given)) is None:
        return None
    for guess in guesses:
        depends_on = call.function.__code__, *helpers.values()
        if match := call_probes.confirmed(call.function, constants, guess, depends_on):
            break
    else:
        return None
    for module, name in helpers:
        call.guard_global(module, name)
    device, kinds = next(iter(tensors.values())).device, tuple(map(call_probes.Kind.of, tensors.values()))
    autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
    results = call_probes.result_kinds(call.function, constants, guess, kinds, device, depends_on, autocast)
    names = dict(sorted(guess.names, key=lambda pair: pair[0] != "state"))  # what a node writes to comes first
    return call.as_node(_target(WholeCall(call.function, given, names, match, *results)), list(names.values()))


def _hashable(constants: dict[str, Any]) -> tuple[tuple[str, Any], ...] | None:
    """Only plain values: an object could be written to, or called."""
    frozen = {name: tuple(value) if type(value) is list else value for name, value in constants.items()}
    parts = (part for value in frozen.values() for part in (value if type(value) is tuple else [value]))
    is_plain = all(isinstance(part, int | float | str | torch.dtype | None) for part in parts)
    return tuple(frozen.items()) if is_plain else None


def _target(whole: WholeCall) -> Callable[..., Any]:
    def target(*tensors: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling() or not isinstance(tensors[0], FakeTensor):
            results = whole.as_written(tensors)
        else:  # the function's own loops would fix the length
            results = whole.lowered(recurrences.call_now, tensors)
            if whole.match.writes:
                torch.autograd.graph.increment_version(tensors[0])
        results = results if whole.keeps_strides else whole.laid_out(results)
        return tuple(results) if whole.is_tuple else results[0]

    target.__name__ = f"{whole.match.form.name}_as_written" + "_" * whole.match.writes
    target.whole_call = whole  # type: ignore[attr-defined]
    return target
