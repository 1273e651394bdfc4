"""A long prompt's keys and values stay packed until they are copied into the static cache, so they are padded once."""

import functools

from torch import Tensor

from ceiling_scout.optimizer.padding.packing import Packing
from ceiling_scout.optimizer.padding.tokenwise import Axes
from ceiling_scout.optimizer.runtime.lazy_logits import LazyLogits


class ZeroPadded(LazyLogits):
    _source: tuple[Packing, Tensor, Axes] | None = None  # a cast of it has none

    def unread_source(self) -> tuple[Packing, Tensor, Axes] | None:
        """Once it is read, it may have been written to."""
        return self._source if self._computed is None else None


def zero_padded(packing: Packing, packed: Tensor, axes: Axes) -> Tensor:
    unpack = functools.partial(packing.unpack, packed, axes, 0, range(packed.ndim))
    lazy = ZeroPadded(unpack, packing.padded_shape(packed, axes), packed.dtype, packed.device)
    lazy._source = packing, packed, axes
    return lazy


def copy_onto_zeros(target: Tensor, source: Tensor) -> bool:
    """False, with nothing done, unless `source` is still packed."""
    if not (unread := type(source) is ZeroPadded and source.unread_source()):
        return False
    packing, packed, axes = unread
    packing.unpack_into(target, packed, axes)
    return True
