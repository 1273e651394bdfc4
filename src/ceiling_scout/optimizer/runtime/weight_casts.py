"""Keep 16-bit copies of float32 weights up to date, in the pass over them that a training call makes anyway."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ceiling_scout.kernels.ops.checksum.op import Checksums
from ceiling_scout.kernels.ops.checksum.recast import Recast
from ceiling_scout.kernels.runtime.device import is_capturing


def must_stay(recast: Recast) -> bool:
    """Whether a weight has changed since a call whose backward pass is yet to read the old values."""
    recast.readers = [is_waiting for is_waiting in recast.readers if is_waiting()]
    return bool(recast.readers) and not is_capturing() and recast.is_stale()


class _Adopted(NamedTuple):
    addresses: list[int]  # of all the call's weights
    places: list[int]  # of those that it casts; none if it cannot be served
    slots: Tensor  # the same, on the device
    nothing: Tensor  # stands in for each of them among the rest


class ChecksumsWithCasts:
    """Of one graph's contiguous weights. Those whose copies it has adopted are cast as they are read."""

    def __init__(self) -> None:
        self._checksums = Checksums()
        self._adopted = weakref.WeakKeyDictionary[Recast, _Adopted]()

    def __call__(self, weights: Sequence[Tensor]) -> "WeightPass":
        addresses = list(map(Tensor.data_ptr, weights)) if self._adopted else []
        rest, chosen, covered = list(weights), dict[Recast, Tensor](), set[int]()
        for recast, (known, places, slots, nothing) in list(self._adopted.items()):
            if places and known == addresses and covered.isdisjoint(places) and not must_stay(recast):
                chosen[recast] = slots
                covered.update(places)
                for place in places:
                    rest[place] = nothing
        sums = self._checksums(rest)
        for recast, slots in chosen.items():
            recast(sums, slots)
        return WeightPass(weights, sums, list(chosen), self)

    def adopt(self, recast: Recast, weights: Sequence[Tensor]) -> None:
        """For later calls on these weights."""
        addresses = list(map(Tensor.data_ptr, weights))
        if recast in self._adopted and self._adopted[recast].addresses == addresses:
            return
        by_span = {(each.data_ptr(), each.nbytes): place for place, each in enumerate(weights)}
        places = [by_span[span] for span in recast.spans if span in by_span]
        if len(set(places)) < len(recast.spans) or len({each.device for each in weights}) > 1:
            places = []
        slots = torch.tensor(places, dtype=torch.int32, device="cpu").to(weights[0].device, non_blocking=True)
        self._adopted[recast] = _Adopted(addresses, places, slots, slots.new_empty(0))


class WeightPass(NamedTuple):
    weights: Sequence[Tensor]
    sums: Tensor
    recasts: list[Recast]  # that it has brought up to date
    maker: ChecksumsWithCasts
