"""One parameter group's Adam step, prepared once. Over hundreds of tensors, it is the host's time that counts."""

from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ceiling_scout.compat.torch import CompileContext, TensorGuards, foreach_add_
from ceiling_scout.kernels.ops.adam.op import MAX_TABLES, AdamLaunch, Clip
from ceiling_scout.kernels.runtime.device import is_capturing

Group = dict[str, Any]
Columns = Sequence[list[Tensor]]  # weights, gradients, first moments, second moments and step counters

_STATE = [itemgetter(name) for name in ("exp_avg", "exp_avg_sq", "step")]
grad_of = Tensor.grad.__get__  # type: ignore[union-attr]  # as it is, even while its clipping waits


def is_being_recorded() -> bool:
    """By the user's own torch.compile or CUDA graph, which would not repeat what we do on the host."""
    return torch.compiler.is_compiling() or CompileContext.try_get() is not None or is_capturing()


class AdamStep:
    """Holds no tensor of the optimizer's. It serves any that are laid out as these, wherever they lie."""

    def __init__(self, columns: Columns, group: Group) -> None:
        tensors = _flat(columns)
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._guards_of_grads = TensorGuards(*columns[1], dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._sizes = np.array([tensor.nbytes for tensor in tensors])
        self._counts_on_device = bool(group["fused"])
        self._one = torch.ones((), device="cpu")  # a number would be made a tensor for each counter
        self._addresses, self._table = [list[int]()] * 5, np.zeros((5, len(columns[0])), np.int64)
        # Tables, by the gradients' addresses.
        self._checked: dict[tuple[int, ...], tuple[np.ndarray, list[Tensor]]] = {}
        kinds = defaultdict(list)
        for index, weight in enumerate(columns[0]):
            kinds[weight.device, weight.dtype].append(index)
        self._launches = [(np.array(rows), AdamLaunch([columns[0][row] for row in rows])) for rows in kinds.values()]

    def take(self, optimizer: Optimizer, group: Group, clip: Clip | None = None) -> bool:
        """For the whole group. False, with nothing done, if its tensors are not as they were."""
        weights = group["params"]
        grads = list(map(grad_of, weights))
        if len(weights) * 5 != len(self._sizes):
            weights = [weight for weight, grad in zip(weights, grads, strict=True) if grad is not None]
            grads = [grad for grad in grads if grad is not None]
        try:
            states = list(map(optimizer.state.get, weights))
            columns = [weights, grads, *(list(map(part, states)) for part in _STATE)]  # type: ignore[arg-type]
        except (KeyError, TypeError):  # a state that this step will start
            return False
        return not group["amsgrad"] and self.take_on(columns, optimizer, group, clip)

    def take_on(self, columns: Columns, optimizer: Optimizer, group: Group, clip: Clip | None = None) -> bool:
        counters = columns[4]
        is_alike = 5 * len(counters) == len(self._sizes) and self._guards_of_grads.check(*columns[1])
        if not (is_alike and bool(group["fused"]) == self._counts_on_device and self._point_at(columns)):
            return False
        if self._counts_on_device:  # torch's fused kernel raises no version counter either
            for _, launch in self._launches:
                launch(None, group, getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None), clip)
            return True
        steps = set(map(Tensor.item, counters))
        if len(steps) > 1:
            return False
        for _, launch in self._launches:
            launch(max(steps) + 1, group, clip=clip)
        foreach_add_(counters, self._one, alpha=1)
        torch.autograd.graph.increment_version(columns[0] + columns[2] + columns[3])
        return True

    def _point_at(self, columns: Columns) -> bool:
        """Gradients are new on each step. The others are looked at again only if one has moved."""
        try:
            addresses = [list(map(Tensor.data_ptr, column)) for column in columns]
        except (TypeError, RuntimeError):  # no tensor, or none with memory
            return False
        moved = [index for index, column in enumerate(addresses) if column != self._addresses[index]]
        if not moved:
            return True
        if moved == [1] and (known := self._checked.get(tuple(addresses[1]))):
            self._addresses, self._table = addresses, known[0]
            for (_, launch), on_device in zip(self._launches, known[1], strict=True):
                launch.table = on_device
            return True
        if moved != [1] and not self._guards.check(*_flat(columns)):
            return False
        table = self._table.copy()
        table[moved] = [addresses[index] for index in moved]
        starts, ends = (np.sort(each[self._sizes > 0]) for each in (table.ravel(), table.ravel() + self._sizes))
        if (starts[1:] < ends[:-1]).any() or not starts[0]:  # two overlap, or one's storage was freed
            return False
        for rows, launch in self._launches:
            launch.point_at(table.T[rows])
        if moved != [1] or len(self._checked) >= MAX_TABLES:
            self._checked.clear()
        self._addresses, self._table = addresses, table
        self._checked[tuple(addresses[1])] = table, [launch.table for _, launch in self._launches]
        return True


def _flat(columns: Columns) -> list[Tensor]:
    weights, grads, exp_avgs, exp_avg_sqs, counters = columns
    return [*weights, *grads, *exp_avgs, *exp_avg_sqs, *counters]
