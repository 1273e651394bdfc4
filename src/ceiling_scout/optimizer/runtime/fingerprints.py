"""What shows later whether a call's inputs have been written to. Version counters miss a write through `.data`."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ceiling_scout.kernels.ops.checksum.op import Checksums
from ceiling_scout.optimizer.runtime.weight_casts import ChecksumsWithCasts, WeightPass

# A copy costs the host less than a new table of addresses does. A model cut into many graphs has many activations.
MAX_COPIED_BYTES = {"activation": 2**20, "batch": 2**25}

_WHILE_WAITING: ContextVar[Callable[[], object] | None] = ContextVar("while_waiting", default=None)
_TAKEN: ContextVar[list[WeightPass] | None] = ContextVar("taken", default=None)


class Fingerprints:
    """Of the tensors among one graph's arguments. The `stored` ones, such as weights, are the same on each call."""

    def __init__(self, stored: Sequence[int], others: Sequence[int]) -> None:
        self._stored, self._others = stored, others
        self._of_stored, self._of_others, self._with_casts = Checksums(), Checksums(), ChecksumsWithCasts()
        self._are_plain: bool | None = None

    def __call__(self, args: Sequence[Any]) -> list[tuple[Sequence[int], Tensor]]:
        """Each is a tensor with an equal share of its elements for each of some arguments."""
        others = plain_tensors(args, self._others)
        copies = [([index], each.detach().clone()) for index, each in others if _is_small(each)]
        large = [(index, each) for index, each in others if not _is_small(each)]
        return copies + _summed(large, self._of_others) + self._summed_weights(args)

    def _summed_weights(self, args: Sequence[Any]) -> list[tuple[Sequence[int], Tensor]]:
        weights = list(map(args.__getitem__, self._stored))
        if self._are_plain is None:  # Dynamo's guards hold each one's class, device and strides
            self._are_plain = all(
                type(each) in (Tensor, torch.nn.Parameter)
                and each.layout is torch.strided
                and each.is_cuda
                and each.is_contiguous()
                for each in weights
            )
        if weights and self._are_plain:
            if (taken := _TAKEN.get()) is None:
                return [(self._stored, self._of_stored(weights))]
            taken.append(self._with_casts(weights))
            return [(self._stored, taken[-1].sums)]
        return _summed(plain_tensors(args, self._stored), self._of_stored)

    def changed(self, args: Sequence[Any], before: list[tuple[Sequence[int], Tensor]]) -> set[int]:
        found = set[int]()
        for (indices, then), (_, now) in zip(before, self(args), strict=True):
            if then.numel():
                differs = ((then != now) & ~(then.isnan() & now.isnan())).reshape(len(indices), -1).any(1)
                found |= {index for index, is_so in zip(indices, differs.tolist(), strict=True) if is_so}
        return found


def _is_small(tensor: Tensor) -> bool:
    return tensor.nbytes <= MAX_COPIED_BYTES["activation" if tensor.requires_grad else "batch"]


def plain_tensors(args: Sequence[Any], indices: Sequence[int]) -> list[tuple[int, Tensor]]:
    """A wrapper subclass, such as a quantized weight, has its values in other tensors."""
    found = []
    for index in indices:
        if hasattr(type(each := args[index]), "__tensor_flatten__"):
            inner = [part for name in each.__tensor_flatten__()[0] if isinstance(part := getattr(each, name), Tensor)]
            found += [(index, part) for _, part in plain_tensors(inner, range(len(inner)))]
        elif each.layout is torch.strided:
            found.append((index, each))
    return found


def _summed(tensors: list[tuple[int, Tensor]], checksums: Checksums) -> list[tuple[Sequence[int], Tensor]]:
    if not tensors:
        return []
    indices, dense = [index for index, _ in tensors], [_in_memory_order(each) for _, each in tensors]
    if all(each.is_cpu for each in dense):  # where our checksum has no quick route
        as_bytes = (each.detach().as_strided((each.numel(),), (1,)).view(torch.uint8) for each in dense)
        # `.numpy()` would fix the storage's size for good, and FSDP resizes its weights'.
        return [(indices, torch.tensor([zlib.crc32(np.from_dlpack(each).data) for each in as_bytes], device="cpu"))]
    return [(indices, checksums(dense))]


def _in_memory_order(tensor: Tensor) -> Tensor:
    """So that a channels-last tensor is read where it lies, and a broadcast one once."""
    if tensor.is_contiguous():
        return tensor
    steps = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
    shape = [size if stride else min(size, 1) for stride, size in steps]
    return tensor.detach().as_strided(shape, [stride for stride, _ in steps]).contiguous()


@contextmanager
def by_the_end(work: Callable[[], object]) -> Iterator[None]:
    """Runs `work` once: where the block waits for the GPU, which would then stand idle, or else at its end."""
    entered, taken = _WHILE_WAITING.set(work), _TAKEN.set([])
    try:
        yield
        use_the_wait()
    finally:
        _WHILE_WAITING.reset(entered)
        _TAKEN.reset(taken)


def use_the_wait() -> None:
    if work := _WHILE_WAITING.get():
        _WHILE_WAITING.set(None)
        work()


def pass_over_the_weights() -> WeightPass | None:
    """That of the running training call. It is made now, if it is still to come."""
    use_the_wait()
    return taken[-1] if (taken := _TAKEN.get()) else None


def checksums_taken(weights: Sequence[Tensor]) -> tuple[Tensor, list[int]] | None:
    """Those that this call has taken already, and the weights' places among them. Reading the weights again is slow."""
    for summed, sums, *_ in _TAKEN.get() or ():
        places = list(map(dict(zip(map(id, summed), itertools.count())).get, map(id, weights)))
        if None not in places:
            return sums, places  # type: ignore[return-value]
    return None
