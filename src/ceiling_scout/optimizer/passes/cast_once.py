"""In training under autocast, keep the 16-bit copies of float32 weights from call to call.

Only a weight's values show every write, so each call reads them all. It does so anyway, for their checksums, and that
pass now writes the copies of whatever has changed. So a weight is cast once for each update, and a frozen one once.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.kernels.common.kept_casts import KEPT_CASTS, KeptCasts, cast_weight
from ceiling_scout.kernels.ops.checksum.recast import Recast, is_supported
from ceiling_scout.kernels.runtime.device import can_launch, is_capturing
from ceiling_scout.optimizer.experts.layer import stacked_experts
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.dataflow import written_inputs
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.padding.flat_graph import flattened, with_checkpoints_restored
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.remedy import Build, Runnable
from ceiling_scout.optimizer.runtime.fallback import watch_for_backward
from ceiling_scout.optimizer.runtime.fingerprints import pass_over_the_weights
from ceiling_scout.optimizer.runtime.weight_casts import must_stay

MIN_VALUES = 2**16

Casts = dict[int, list[Node]]  # autocast's, by the place of their weight among the graph's inputs

# Graphs that read the same weights hold one set of copies. They cannot go stale, so addresses serve as the key.
_in_use: weakref.WeakValueDictionary[tuple[Any, ...], Recast] = weakref.WeakValueDictionary()


@graph_op
def kept_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return cast_weight(weight, dtype)


class CastOnce(KernelRemedy):
    name = "cast-once"
    holds_memory = True
    unfit_for_fsdp = "it would keep whole copies of sharded weights"

    _num_frozen = 0

    def dispatch(self, graph: GraphModule, build: Build) -> Runnable | None:
        inputs = graph.graph.find_nodes(op="placeholder")
        trains = any(fx.is_float_tensor(node) and fx.example(node).requires_grad for node in inputs)
        if not (trains and torch.is_grad_enabled() and any(map(self._is_worth_a_copy, inputs))):
            return None
        flat, written = flattened(graph), written_inputs(graph)
        inputs = list(flat.graph.find_nodes(op="placeholder"))
        frozen = _casts(inputs, written, lambda node: self._is_worth_a_copy(node) and not _is_trained(node))
        trained = _casts(inputs, written, lambda node: self._is_worth_a_copy(node) and _is_trained(node))
        trained = {place: casts for place, casts in trained.items() if any(map(_is_for_gemms, casts))}
        biases = {layer.args[2] for casts in trained.values() for cast in casts for layer in _layers_on(cast)}
        trained |= _casts(inputs, written, lambda node: _can_copy(node) and not biases.isdisjoint(node.users))
        frozen = {place: casts for place, casts in frozen.items() if place not in trained}
        examples = [fx.example(node) for nodes in (frozen | trained).values() for node in nodes]
        if len({(each.dtype, each.device) for each in examples}) != 1:
            return None
        of_frozen = _Copies(examples[0].dtype, list(frozen), joined=False)
        of_trained = _Copies(examples[0].dtype, list(trained), joined=True)
        stored = [node.meta.get("stored") for node in inputs]
        for casts, copy in zip(frozen.values(), of_frozen.of(stored)[0], strict=True):
            given = _add_copy(casts[0], copy)
            for node in casts:
                node.replace_all_uses_with(given)
                flat.graph.erase_node(node)
        # A trained weight stays the operand, so that the later remedies give it its gradient in float32. They find its
        # copy as they run. One copy is an input all the same: a CUDA graph then sees if they have moved.
        for casts, copy in zip(trained.values(), of_trained.of(stored)[0][:1], strict=False):
            _add_copy(casts[0], copy)
        for node in (node for casts in trained.values() for node in casts):
            node.op, node.target = "call_function", kept_cast
        restored = with_checkpoints_restored(flat)
        restored.meta.update(graph.meta)
        run = build(restored)
        fx.let_go_of_weights(graph)
        self.num_matches += len(frozen) + len(trained)
        self._num_frozen += len(frozen)
        return lambda *args: _with_copies(run, args, of_frozen, of_trained)

    def _is_worth_a_copy(self, node: Node) -> bool:
        """A compiler casts a trained weight in its own code, and our kernels cast a low-rank adapter's in theirs."""
        if not _can_copy(node) or (weight := fx.example(node)).numel() < MIN_VALUES:
            return False
        return not weight.requires_grad or not (self.before_a_compiler or _is_adapter(weight))

    def summary(self) -> str | None:
        counts = {"frozen": self._num_frozen, "trained": self.num_matches - self._num_frozen}
        weights = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        return f"{weights} weights are cast only when they change" if weights else None


class _Copies:
    """For one graph, which may serve several layers' weights in turn. Copies live as long as their weights."""

    def __init__(self, dtype: torch.dtype, places: list[int], *, joined: bool) -> None:
        self._dtype, self._places, self._joined = dtype, places, joined
        self._held = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, tuple[list[int], Recast, KeptCasts]]]()

    def of(self, args: Sequence[Any]) -> tuple[Sequence[Tensor], KeptCasts | None]:
        if not self._places:
            return (), None
        weights, read = list(map(args.__getitem__, self._places)), pass_over_the_weights()
        addresses, held = list(map(Tensor.data_ptr, weights)), self._held.setdefault(weights[0].untyped_storage(), {})
        known, recast, kept = held.get(addresses[0], (None, None, None))
        is_fresh = known == addresses and read is not None and recast in read.recasts
        if recast is None or known != addresses or (not is_fresh and must_stay(recast)):
            if not (all(addresses) and all(map(is_supported, weights))) or is_capturing():
                return [weight.detach().to(self._dtype) for weight in weights[: 1 if self._joined else None]], None
            key = self._dtype, self._joined, *addresses, *(weight.shape for weight in weights)
            if (recast := _in_use.get(key)) is None or must_stay(recast):
                recast = _in_use[key] = Recast(weights, self._dtype, joined=self._joined)
            kept = KeptCasts(addresses, recast.copies)
            held[addresses[0]] = addresses, recast, kept
        if not is_fresh:
            recast()
            if read:
                read.maker.adopt(recast, read.weights)
        recast.readers.append(watch_for_backward())
        return recast.copies, kept


def _with_copies(run: Runnable, args: Sequence[Any], of_frozen: _Copies, of_trained: _Copies) -> Any:
    (frozen, _), (trained, kept) = of_frozen.of(args), of_trained.of(args)
    entered = KEPT_CASTS.set(kept)
    try:
        return run(*args, *frozen, *trained[:1])
    finally:
        KEPT_CASTS.reset(entered)


def _add_copy(cast: Node, copy: Tensor) -> Node:
    example = fx.example(cast)
    node = fx.add_input(cast.graph, "cast", example.detach() if example.requires_grad else example)
    node.meta["stored"] = copy
    return node


def _casts(inputs: list[Node], written: Sequence[int], is_wanted: Callable[[Node], bool]) -> Casts:
    return {
        place: found
        for place, node in enumerate(inputs)
        if place not in written and is_wanted(node) and (found := list(filter(_is_autocast, node.users)))
    }


def _layers_on(cast: Node) -> list[Node]:
    """The linear layers whose weight this is."""
    forms = [cast, *(user for user in cast.users if user.meta.get("canonical") == "transpose")]
    return [user for form in forms for user in form.users if user.target is F.linear and user.args[1] is form]


def _is_for_gemms(cast: Node) -> bool:
    return bool(_layers_on(cast)) or _is_for_experts(cast)


def _is_for_experts(node: Node) -> bool:
    """Our layer of experts spells out what autocast would do to their stacked weights."""
    if fx.op_name(node) != "to" or node.kwargs or node.args[1:] not in ((torch.float16,), (torch.bfloat16,)):
        return False
    forms = [user if user.target is getattr and user.args[1] == "mT" else node for user in node.users]
    readers = [user for form in forms for user in form.users if user not in forms]
    return bool(readers) and all(reader.target is stacked_experts for reader in readers)


def _can_copy(node: Node) -> bool:
    weight = fx.stored_tensor(node)
    return type(weight) is torch.nn.Parameter and can_launch(weight) and is_supported(weight)


def _is_trained(node: Node) -> bool:
    return bool(fx.example(node).requires_grad)


def _is_adapter(weight: Tensor) -> bool:
    rank = min(weight.shape)
    return weight.ndim == 2 and catalog.LORA.accepts(width=rank) and 8 * rank <= max(weight.shape)


def _is_autocast(node: Node) -> bool:
    return fx.before_autocast(node) is not node or _is_for_experts(node)


REMEDY = CastOnce
