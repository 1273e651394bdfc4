"""Weights' gradients stay where a CUDA graph wrote them, unless the caller still holds them at its next replay."""

import itertools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ceiling_scout.compat import torch as private
from ceiling_scout.kernels.runtime.device import span_of
from ceiling_scout.optimizer.runtime.recompute import copies_of

ALIGNMENT = 16  # bytes; optimizers' kernels load that many at once
MAX_RETURNS = 3  # loans in a row that had to be copied after all, as when `zero_grad` follows the forward pass


class GraphGradients:
    """What one backward graph leaves in its pool, for each of `inputs`. `others` is memory that is not the pool's."""

    def __init__(
        self, grads: Sequence[Tensor | None], inputs: Sequence[Tensor], others: Sequence[Tensor], graph: object
    ) -> None:
        self._grads, shared = list(grads), _overlapping([*grads, *others])
        self._places = [
            place
            for place, (grad, weight) in enumerate(zip(grads, inputs, strict=True))
            if grad is not None and place not in shared and _can_lend(grad, weight)
        ]
        self._rest = sorted({place for place, grad in enumerate(grads) if grad is not None} - set(self._places))
        self._weights = [weakref.ref(inputs[place]) for place in self._places]
        self._lendable = [_on_own_storage(self._grads[place], graph) for place in self._places]
        self._storages = list(map(private.storage_address, self._lendable))
        self._idle_users = self._users()
        self.own_users = dict(zip(self._storages, self._idle_users, strict=True))

    def handed_over(self, *, lend: bool) -> list[Tensor | None]:
        grads: list[Any] = self._grads.copy()
        copied = self._rest if lend else self._rest + self._places
        for place, grad in zip(copied, copies_of([grads[place] for place in copied]), strict=True):
            grads[place] = grad
        for place, grad in zip(self._places, map(Tensor.detach, self._lendable), strict=True) if lend else ():
            grads[place] = grad
        return grads

    def is_held(self) -> bool:
        return self._users() != self._idle_users

    def move_out(self) -> None:
        """Each `.grad` stays the same tensor, on new memory. One that has a view must go on sharing with it."""
        counts = zip(self._storages, self._users(), self._idle_users, strict=True)
        alone = {storage for storage, users, idle in counts if users == idle + 1}
        grads = (weight.grad for each in self._weights if (weight := each()) is not None)
        held = [grad for grad in grads if type(grad) is Tensor and private.has_storage(grad)]
        held = [grad for grad in held if private.storage_address(grad) in alone]
        for grad, copy in zip(held, copies_of(held), strict=True):
            grad.data = copy

    def _users(self) -> list[int]:
        return list(map(private.storage_use_count, self._storages))


class Lender:
    """For the graphs of one pool."""

    def __init__(self) -> None:
        self.loan: GraphGradients | None = None
        self._returns = 0
        _lenders.add(self)

    def hand_over(self, gradients: GraphGradients) -> list[Tensor | None]:
        self.loan = gradients if self._returns < MAX_RETURNS else None
        return gradients.handed_over(lend=self.loan is not None)

    def take_back(self) -> bool:
        """Before the pool is written to. False if something else still reads it, such as a view of a gradient."""
        loan, is_free = self.loan, True
        if loan and loan.is_held():
            loan.move_out()
            is_free = not loan.is_held()
            self._returns = self._returns + 1 if is_free else MAX_RETURNS
        elif loan:
            self._returns = 0
        self.loan = None  # last, so that an interrupted move is made again
        return is_free


_lenders: weakref.WeakSet[Lender] = weakref.WeakSet()


def users_of_our_own(storages: Collection[int]) -> int:
    """How many of the references to these storages are the lenders', which read no gradient."""
    loans = (loan for lender in list(_lenders) if (loan := lender.loan))
    return sum(sum(map(loan.own_users.get, storages, itertools.repeat(0))) for loan in loans)


def _can_lend(grad: Tensor, weight: Tensor) -> bool:
    is_dense = grad.is_contiguous() or grad.is_contiguous(memory_format=torch.channels_last)
    return type(weight) is torch.nn.Parameter and is_dense and grad.numel() > 0 and grad.data_ptr() % ALIGNMENT == 0


def _on_own_storage(grad: Any, graph: object) -> Tensor:
    storage = private.storage_from_pointer(grad.data_ptr(), grad.device, grad.nbytes)
    storage.graph = graph  # the pool then lives as long as any tensor on it
    return grad.new_empty(0).set_(storage, 0, grad.shape, grad.stride())


def _overlapping(tensors: Sequence[Tensor | None]) -> set[int]:
    """Two weights may get the very same gradient, and clipping would then scale it twice."""
    spans = sorted(
        (each.data_ptr(), each.data_ptr() + span_of(each) * each.element_size(), place)
        for place, each in enumerate(tensors)
        if each is not None and each.layout == torch.strided
    )
    found, last_end, last = set[int](), 0, 0
    for start, end, place in spans:
        found |= {last, place} if start < last_end else set()
        last_end, last = max((last_end, last), (end, place))
    return found
