"""Tensors made from weights at some cost, such as quantized copies. They are graph inputs, and follow the weights.

Only a weight's values show every write: version counters miss those through `.data`, by fused optimizers and by CUDA
graphs. So each call takes a checksum of the weights, and waits for it.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat import torch as private
from ceiling_scout.compat.torch import unset_fake_temporarily
from ceiling_scout.kernels.ops.checksum.op import Checksums
from ceiling_scout.kernels.runtime.device import is_capturing
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_ever_written
from ceiling_scout.optimizer.remedy import Runnable

Make = Callable[..., Sequence[Tensor] | None]

_lock = threading.RLock()


class _Copies:
    """What one `make` gives for one set of weights."""

    def __init__(self, make: Make, memory: tuple[Any, ...]) -> None:
        self._make, self.memory = make, memory
        self.tensors: list[Tensor] = []
        self.layouts = _layouts(self.tensors)
        self._checksums: list[int] | None = None

    def follow(self, weights: Sequence[Tensor], checksums: list[int]) -> None:
        if checksums == self._checksums:
            return
        device, self._checksums = weights[0].device, None  # an interrupted update is made again
        with torch.autocast(device.type, enabled=False):
            made = self._make(*(weight.detach() for weight in weights)) or ()
        if _layouts(made) == self.layouts:
            for kept, new in zip(self.tensors, made, strict=True):
                kept.copy_(new)  # in place, so that a CUDA graph stays valid
        else:
            self.tensors = [torch.nn.Parameter(new.clone(), requires_grad=False) for new in made]
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # another stream may be the next to read them
        self.layouts, self._checksums = _layouts(made), checksums


_in_use: weakref.WeakValueDictionary[tuple[Any, ...], _Copies] = weakref.WeakValueDictionary()


def _shared_copies(make: Make, weights: Sequence[Tensor]) -> _Copies:
    """Graphs that read the same weights, such as those for a prompt and for one token, hold one copy."""
    memory = _memory_of(weights)
    return _in_use.get((make, memory)) or _in_use.setdefault((make, memory), _Copies(make, memory))


def _memory_of(weights: Sequence[Tensor]) -> tuple[Any, ...]:
    """A weight is known by this, since in training each call brings new aliases."""
    return tuple((each.data_ptr(), each.shape, each.stride(), each.dtype, each.device) for each in weights)


_CHECKED: ContextVar[set[object] | None] = ContextVar("checked", default=None)


@contextmanager
def sharing_checks(checked: set[object] | None) -> Iterator[None]:
    """For calls between which nothing can write to a weight: copies that are in `checked` are not checked again."""
    entered = _CHECKED.set(checked)
    try:
        yield
    finally:
        _CHECKED.reset(entered)


def has_copies(model: torch.nn.Module) -> bool:
    with _lock:
        copied = {address for _, memory in list(_in_use) for address, *_ in memory}
    plain = (each for each in (*model.parameters(), *model.buffers()) if each.layout == torch.strided) if copied else ()
    return any(each.data_ptr() in copied for each in plain)


def _bring_up_to_date(wanted: Sequence[tuple[_Copies, Sequence[Tensor]]], checksums: Checksums) -> None:
    checked = _CHECKED.get()
    if checked and checked.issuperset(copies for copies, _ in wanted):
        return
    with _on_real_tensors():
        sums = iter(checksums([weight for _, weights in wanted for weight in weights]).tolist())
        for copies, weights in wanted:
            copies.follow(weights, [next(sums) for _ in weights])
    if checked is not None:
        checked.update(copies for copies, _ in wanted)


@contextmanager
def _on_real_tensors() -> Iterator[None]:
    with unset_fake_temporarily(), torch.inference_mode(False), torch.no_grad():
        yield


_Held = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, _Copies]]  # by a weight's storage and offset


@dataclass
class _Derivation:
    make: Make
    places: list[int]  # of the weights among the graph's inputs
    copies: _Copies


def derive(make: Make, *weights: Node) -> list[Node]:
    """New graph inputs that hold `make(*weights)`, or none if that is None. Each weight needs a `stored_tensor`.

    No gradient flows through them. If `make` later gives None or other shapes, the graph runs as it was traced.
    `make` is a key of the cache, so pass a plain function or a frozen dataclass.
    """
    graph, stored = weights[0].graph, [weight.meta["stored"] for weight in weights]
    if any(type(each) not in (Tensor, torch.nn.Parameter) or each.layout != torch.strided for each in stored):
        return []
    if any(map(is_written_in_graph, weights)):
        return []  # a write within the graph would be seen too late
    with _lock:
        copies = _shared_copies(make, stored)
        _bring_up_to_date([(copies, stored)], Checksums())
    inputs, tensors = list(graph.find_nodes(op="placeholder")), copies.tensors
    if tensors:
        derivation = _Derivation(make, [inputs.index(weight) for weight in weights], copies)
        inputs[0].meta.setdefault("derivations", []).append(derivation)
    mode, added = fx.example(weights[0]).fake_mode, []
    for tensor in tensors:
        added.append(node := fx.add_input(graph, "derived", mode.from_tensor(tensor, static_shapes=True)))
        tracing = private.TracingContext.try_get()
        if tracing and tracing.fake_mode:  # else it would make their sizes symbolic
            node.meta["compilers_example"] = tracing.fake_mode.from_tensor(tensor, static_shapes=True)
    return added


def is_written_in_graph(weight: Node) -> bool:
    """`.data` and other aliases count their writes apart from the weight's."""
    meta = next(iter(weight.graph.nodes)).meta
    if "written" not in meta:
        meta["written"] = [fx.example(node) for node in weight.graph.nodes if is_ever_written(node)]
    return fx.share_memory(meta["written"], fx.example(weight))


class DerivedInputs:
    """Takes over what the remedies have asked of `derive` for one graph."""

    def __init__(self, graph: GraphModule) -> None:
        first = next(iter(graph.graph.nodes))
        derivations: list[_Derivation] = first.meta.pop("derivations", [])
        self.examples = [tensor for each in derivations for tensor in each.copies.tensors]
        self._first_copies = [each.copies for each in derivations]
        self._wanted = [(d.make, d.places, d.copies.layouts, _Held()) for d in derivations]

    def supplied_to(self, run: Runnable, as_traced: Runnable) -> Runnable:
        """The result waits for the GPU, so it must stay outside any CUDA graph of ours."""
        wanted, first_copies, checksums = self._wanted, self._first_copies, Checksums()

        def with_derived(args: Sequence[Any]) -> list[Any] | None:
            found = []
            for make, places, _, held in wanted:
                weights = [args[place] for place in places]
                by_offset, offset = held.setdefault(weights[0].untyped_storage(), {}), weights[0].storage_offset()
                if (copies := by_offset.get(offset)) is None or copies.memory != _memory_of(weights):
                    copies = by_offset[offset] = _shared_copies(make, weights)
                found.append((copies, weights))
            _bring_up_to_date(found, checksums)
            first_copies.clear()  # from here on they live as long as their weights
            extended = list(args)
            for (_, _, layouts, _), (copies, _) in zip(wanted, found, strict=True):
                if copies.layouts != layouts:
                    return None
                extended += copies.tensors
            return extended

        def supply(*args: Any) -> Any:
            if is_capturing():
                return as_traced(*args)  # the user's own CUDA graph would go on replaying stale copies
            with _lock:
                extended = with_derived(args)
            return as_traced(*args) if extended is None else run(*extended)

        return supply


def _layouts(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
