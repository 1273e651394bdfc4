"""Fused updates for torch's own optimizers, switched on and off without touching their settings or their state.

For each group, `step` has `_init_group` list the tensors, and then updates what is in the lists. We update at that
point, after hooks and closures have run, and leave in the lists only what the fused kernels cannot take.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, Optimizer

from ceiling_scout.compat.modules import INIT_GROUP
from ceiling_scout.compat.torch import foreach_add_, fused_adagrad, fused_sgd
from ceiling_scout.kernels.ops.adam.op import Row, adam_update, is_supported
from ceiling_scout.kernels.runtime.device import lie_alike, span_of
from ceiling_scout.optimizer.runtime.adam_step import AdamStep, Group, is_being_recorded
from ceiling_scout.optimizer.runtime.clipping import Clipping, step_with_clip
from ceiling_scout.optimizer.runtime.method_override import MethodOverride

Update = Callable[[list[Row], float, Group], None]


def _sgd_update(rows: list[Row], step: float, group: Group) -> None:
    weights, grads, *momenta = map(list, zip(*rows, strict=True))
    options = {name: group[name] for name in ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize")}
    fused_sgd(weights, grads, momenta[0] if momenta else [], is_first_step=False, **options)


def _adagrad_update(rows: list[Row], step: float, group: Group) -> None:
    weights, grads, sums = map(list, zip(*rows, strict=True))
    steps = [torch.full((), step, dtype=torch.float32, device=weights[0].device)] * len(weights)
    options = {name: group[name] for name in ("lr", "lr_decay", "weight_decay", "eps", "maximize")}
    fused_adagrad(weights, grads, sums, steps, **options)


_UPDATES: dict[type[Optimizer], Update] = {Adam: adam_update, SGD: _sgd_update, Adagrad: _adagrad_update}


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """accelerate and Lightning hand out wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    return optimizer


def plain_class(optimizer: Optimizer) -> type[Optimizer] | None:
    """The class of torch's whose update this optimizer runs unchanged, if we can fuse that. AdamW's is Adam."""

    def methods(cls: Any) -> list[object]:
        return [inspect.unwrap(getattr(cls, name, cls.step)) for name in ("step", INIT_GROUP)]

    return next((cls for cls in _UPDATES if methods(type(optimizer)) == methods(cls)), None)


def can_fuse(group: Group, cls: type[Optimizer]) -> bool:
    numbers = (group["lr"], group["weight_decay"], group.get("eps", 0), *group.get("betas", ()))
    return (
        all(isinstance(number, Real) for number in numbers)  # no tensors or arrays
        and not (group.get("capturable") or group.get("differentiable"))
        and (not group.get("fused") or (cls is Adam and any(is_supported(each, group) for each in group["params"])))
    )


class FusedUpdates(MethodOverride):
    def __init__(self, optimizer: Optimizer, cls: type[Optimizer]) -> None:
        super().__init__(optimizer, INIT_GROUP)
        self.has_updated = False
        self._cls = cls
        self._steps: dict[int, AdamStep] = {}  # by the group's place
        self._clipping = Clipping(optimizer) if cls is Adam else None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with super().installed(), self._clipping.installed() if self._clipping else nullcontext():
            yield

    def call(self, group: Group, *lists: list[Any]) -> Any:
        if is_being_recorded() or not can_fuse(group, self._cls):
            return self.original(group, *lists)
        optimizer = self.owner
        place = next((index for index, each in enumerate(optimizer.param_groups) if each is group), -1)
        # Whoever wrapped the listing before us must still be called.
        step = None if self._was_own else self._steps.get(place)
        unscales = getattr(optimizer, "grad_scale", None) is not None
        if step_with_clip(group["params"], lambda clip: bool(step and step.take(optimizer, group, clip)), unscales):
            return False  # no tensor is complex
        flags = self.original(group, *lists)
        filled = [each for each in lists if each]
        entries: list[Row] = list(zip(*filled, strict=True))
        chosen = _fusible(self._cls, group, entries)
        if not chosen:
            return flags
        if self._cls is Adam and all(is_supported(entries[index][0], group) for index in chosen):
            columns = [[each[index] for index in chosen] for each in filled]
            step = self._steps[place] = AdamStep(columns, group)
            is_taken = step.take_on(columns, optimizer, group)
        else:
            is_taken = False
        if not is_taken:
            _update_in_batches(self._cls, group, [entries[index] for index in chosen])
        self.has_updated, taken = True, set(chosen)
        for each in filled:
            each[:] = [value for index, value in enumerate(each) if index not in taken]
        return flags


def _fusible(cls: type[Optimizer], group: Group, entries: list[Row]) -> list[int]:
    """Entries that share memory, as a weight listed twice does, are updated one after the other: by torch."""
    plain = ((index, t) for index, entry in enumerate(entries) for t in entry if _is_plain(t))
    spans = [(index, t.data_ptr(), span_of(t) * t.element_size()) for index, t in plain]
    owners, starts, sizes = np.array(spans, np.int64).reshape(-1, 3).T
    shared = set(owners[_overlapping(starts, sizes)].tolist())
    return [index for index, entry in enumerate(entries) if index not in shared and _kernel_takes(cls, group, entry)]


def _overlapping(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For each run of bytes, whether it shares any with another."""
    order = starts.argsort()
    order = order[sizes[order] > 0]
    first, end = starts[order], (starts + sizes)[order]
    found = np.zeros(len(starts), bool)
    found[order[1:][first[1:] < np.maximum.accumulate(end)[:-1]]] = True
    found[order[:-1][end[:-1] > first[1:]]] = True
    return found


def _kernel_takes(cls: type[Optimizer], group: Group, entry: Row) -> bool:
    if cls is SGD:  # on the CPU, torch's fused SGD leaves most 16-bit weights as they were
        return _are_alike(entry) and not (entry[0].is_cpu and entry[0].element_size() == 2)
    *row, counter = entry
    if not (_are_alike(row) and _is_plain(counter) and counter.numel() == 1):
        return False
    if group.get("fused"):
        return is_supported(row[0], group) and (counter.device, counter.dtype) == (row[0].device, torch.float32)
    return counter.is_cpu


def _update_in_batches(cls: type[Optimizer], group: Group, entries: list[Row]) -> None:
    """One call for each device, dtype and step number. All but SGD's entries end in a counter on the host."""
    batches: dict[tuple[torch.device, torch.dtype, float], list[Row]] = defaultdict(list)
    for entry in entries:
        row, step = (entry, 0) if cls is SGD else (entry[:-1], entry[-1].item() + 1)
        batches[row[0].device, row[0].dtype, step].append(row)
    for (_, _, step), rows in batches.items():
        _UPDATES[cls](rows, step, group)
        torch.autograd.graph.increment_version([t for weight, _, *state in rows for t in (weight, *state)])
    if cls is not SGD:
        foreach_add_([entry[-1] for entry in entries], 1)


def _is_plain(tensor: object) -> bool:
    """Not sparse or sharded, nor the None of a momentum that this step will start."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter) and isinstance(tensor, Tensor) and tensor.layout == torch.strided
    )


def _are_alike(row: Row) -> bool:
    """Fused kernels walk all of a row's tensors as one flat run of memory."""
    if not all(map(_is_plain, row)):
        return False
    weight = row[0]
    return (
        weight.dtype.is_floating_point
        and (weight.is_cuda or weight.is_cpu)
        and (weight.is_contiguous() or torch.empty_like(weight, device="meta").stride() == weight.stride())  # no gaps
        and all(
            (each.dtype, each.device) == (weight.dtype, weight.device) and lie_alike(each, weight) for each in row[1:]
        )
    )
