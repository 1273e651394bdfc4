"""A long prompt's keys and values stay packed until they are copied into the static cache, so they are padded once."""

import functools

from torch import Tensor

from ceiling_scout.optimizer.padding.packing import Packing
from ceiling_scout.optimizer.padding.tokenwise import Axes
from ceiling_scout.optimizer.runtime.lazy_logits import LazyLogits


class ZeroPadded(LazyLogits):
    _source: tuple[Packing, Tensor, Axes] | None = None  # a cast of it has none


def zero_padded(packing: Packing, packed: Tensor, axes: Axes) -> Tensor:
    unpack = functools.partial(packing.unpack, packed, axes, 0, range(packed.ndim))
    lazy = ZeroPadded(unpack, packing.padded_shape(packed, axes), packed.dtype, packed.device)
    lazy._source = packing, packed, axes
    return lazy


def copy_onto_zeros(target: Tensor, source: Tensor) -> bool:
    """False, with nothing done, unless `source` is still packed. Once it is read, it may have been written to."""
    if type(source) is not ZeroPadded or source._source is None or source._computed is not None:
        return False
    packing, packed, axes = source._source
    packing.unpack_into(target, packed, axes)
    return True
