"""In training under autocast, keep the 16-bit copies of frozen float32 weights from step to step.

Only a weight's values show every write, so each call still reads them all, in one launch: 4 bytes a value, where a cast
moves 6, and a checkpointed layer's two casts 12.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.kernels.ops.checksum.recast import Recast, is_supported
from ceiling_scout.kernels.runtime.device import can_launch, is_capturing
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.dataflow import written_inputs
from ceiling_scout.optimizer.padding.flat_graph import flattened, with_checkpoints_restored
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.remedy import Build, Runnable
from ceiling_scout.optimizer.runtime.fallback import watch_for_backward

MIN_VALUES = 2**16

# Graphs that read the same weights hold one set of copies. They cannot go stale, so addresses serve as the key.
_in_use: weakref.WeakValueDictionary[tuple[Any, ...], Recast] = weakref.WeakValueDictionary()


class CastOnce(KernelRemedy):
    name = "cast-once"
    holds_memory = True

    def dispatch(self, graph: GraphModule, build: Build) -> Runnable | None:
        inputs = graph.graph.find_nodes(op="placeholder")
        trains = any(fx.is_float_tensor(node) and fx.example(node).requires_grad for node in inputs)
        if not (trains and torch.is_grad_enabled() and any(map(_is_frozen_and_wide, inputs))):
            return None
        flat, written = flattened(graph), written_inputs(graph)
        inputs = list(flat.graph.find_nodes(op="placeholder"))
        casts = {
            place: found
            for place, node in enumerate(inputs)
            if place not in written and _is_frozen_and_wide(node) and (found := list(filter(_is_autocast, node.users)))
        }
        examples = [fx.example(node) for nodes in casts.values() for node in nodes]
        if len({(each.dtype, each.device) for each in examples}) != 1:
            return None
        copies = _Copies(examples[0].dtype)
        for nodes, copy in zip(
            casts.values(), copies.of([inputs[place].meta["stored"] for place in casts]), strict=True
        ):
            with flat.graph.inserting_after(inputs[-1]):
                inputs.append(flat.graph.placeholder(f"cast_{len(inputs)}"))
            inputs[-1].meta = {"example_value": fx.example(nodes[0]), "stored": copy}
            for node in nodes:
                node.replace_all_uses_with(inputs[-1])
                flat.graph.erase_node(node)
        restored, places = with_checkpoints_restored(flat), list(casts)
        restored.meta.update(graph.meta)
        run = build(restored)
        for node in graph.graph.find_nodes(op="placeholder"):
            node.meta.pop("stored", None)  # a weight that the user replaces must be freed
        self.num_matches += len(places)
        return lambda *args: run(*args, *copies.of([args[place] for place in places]))

    def summary(self) -> str | None:
        return f"{self.num_matches} frozen weights are cast only when they change" if self.num_matches else None


class _Copies:
    """For one graph, which may serve several layers' weights in turn. Copies live as long as their weights."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._held = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, tuple[list[int], Recast]]]()

    def of(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        addresses, held = list(map(Tensor.data_ptr, weights)), self._held.setdefault(weights[0].untyped_storage(), {})
        known, recast = held.get(addresses[0], (None, None))
        is_outdated = recast is not None and known == addresses and _must_stay(recast)
        if recast is None or known != addresses or is_outdated:
            if not (all(addresses) and all(map(is_supported, weights))) or is_capturing():
                return [weight.to(self._dtype) for weight in weights]
            key = self._dtype, *addresses, *(weight.shape for weight in weights)
            if (recast := _in_use.get(key)) is None or _must_stay(recast):
                recast = _in_use[key] = Recast(weights, self._dtype)
            held[addresses[0]] = addresses, recast
        recast()
        recast.readers.append(watch_for_backward())
        return recast.copies


def _must_stay(recast: Recast) -> bool:
    """Whether a weight has changed since a call whose backward pass is yet to read the old values."""
    recast.readers = [is_waiting for is_waiting in recast.readers if is_waiting()]
    return bool(recast.readers) and not is_capturing() and recast.is_stale()


def _is_frozen_and_wide(node: Node) -> bool:
    weight = fx.stored_tensor(node)
    is_frozen = type(weight) is torch.nn.Parameter and not weight.requires_grad and weight.numel() >= MIN_VALUES
    return bool(weight is not None and is_frozen and can_launch(weight) and is_supported(weight))


def _is_autocast(node: Node) -> bool:
    return fx.before_autocast(node) is not node


REMEDY = CastOnce
