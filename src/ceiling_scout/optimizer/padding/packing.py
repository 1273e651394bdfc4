"""Where one batch's real tokens lie, and moving tensors between the padded and the packed form."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.device import next_power_of_two
from ceiling_scout.optimizer.padding.tokenwise import Axes

BUCKETS_PER_DOUBLING = 8
TOKEN_MULTIPLE = {"cuda": 128, "cpu": 8}
MAX_OVERSIZE = 4  # of a bound on the sequences' number or length. A loose one costs only idle thread blocks


class Buckets:
    """Rounds a batch's sizes up, so that few shapes reach the core."""

    def __init__(self, device: torch.device) -> None:
        self._multiple = TOKEN_MULTIPLE[device.type]
        self._bounds: tuple[tuple[int, int], ...] = ()

    def tokens(self, count: int) -> int:
        step = max(self._multiple, next_power_of_two(count) // (2 * BUCKETS_PER_DOUBLING))
        return -(-count // step) * step

    def bounds(self, sequences: int, longest: int) -> tuple[int, int]:
        """The capacity for sequences, the filler's included, and `max_seqlen`. Earlier ones are reused if they fit."""
        needed = next_power_of_two(sequences), max(self._multiple, next_power_of_two(longest))
        fitting = (
            bounds
            for bounds in self._bounds
            if all(least <= bound <= MAX_OVERSIZE * least for least, bound in zip(needed, bounds, strict=True))
        )
        rows, max_seqlen = next(fitting, needed)
        if (rows, max_seqlen) not in self._bounds:
            self._bounds += (needed,)  # last, so that a recomputed call gets the same again
        return rows + rows // BUCKETS_PER_DOUBLING + 1, max_seqlen


class Packing:
    """Filler tokens round the count up. They repeat a real token, and form sequences of their own."""

    def __init__(
        self, shape: tuple[int, int], positions: np.ndarray, offsets: np.ndarray, buckets: Buckets, device: torch.device
    ) -> None:
        """`positions` are the real tokens' in the flattened batch, and `offsets` their sequences' bounds among them."""
        self.shape, self.count = shape, len(positions)
        tokens = buckets.tokens(self.count)
        capacity, max_seqlen = buckets.bounds(len(offsets) - 1, int(np.diff(offsets).max()))
        index = np.full((1, tokens), positions[0], np.int64)
        index[0, : self.count] = positions
        spare = capacity + 1 - len(offsets)  # sequences; the shorter the filler's are, the less they cost
        filler = self.count + (tokens - self.count) * np.arange(1, spare + 1) // spare
        self._index = torch.from_numpy(index).to(device, non_blocking=True)
        self.cu_seqlens = torch.from_numpy(np.concatenate([offsets, filler], dtype=np.int32)).to(
            device, non_blocking=True
        )
        # A size, unlike a number, stays symbolic for a compiler and is part of a CUDA graph's key.
        self.longest = torch.empty(max_seqlen, 0, dtype=torch.int32, device=device)

    def pack(self, x: Tensor, axes: Axes, filler: int | None = None) -> Tensor:
        if axes.flat or (x.ndim == 1 and self.shape[0] == 1):
            packed = x.index_select(axes.length, self._index[0])
        elif x.ndim == 2 and axes.length == 1 and (axes.batch == 0 or len(x) == 1) and not x.requires_grad:
            packed = x.expand(self.shape).take(self._index)
        else:
            grid = self.as_grid(x, axes)
            rows = grid.expand(*self.shape, *grid.shape[2:]).flatten(0, 1).index_select(0, self._index[0])
            packed = _from_grid(rows[None], axes).contiguous()
        if filler is not None:
            packed.narrow(axes.length, self.count, packed.shape[axes.length] - self.count).fill_(filler)
        return packed

    def unpack(self, packed: Tensor, axes: Axes, padding: Tensor | float, order: Sequence[int]) -> Tensor:
        """`padding` gives the other positions. `order` lists the result's dimensions from the outermost in memory."""
        rows = self._real_rows(packed, axes)
        index, size = self._index[0, : self.count], (self.shape[0] * self.shape[1], *rows.shape[1:])
        if isinstance(padding, Tensor):
            whole = self.as_grid(padding, axes).flatten(0, 1).index_copy(0, index, rows)
        else:
            whole = rows.new_full(size, padding).index_copy_(0, index, rows)
        result = _from_grid(whole.unflatten(0, self.shape), axes)
        return result.permute(*order).contiguous().permute(*map(order.index, range(len(order))))

    def pick(self, packed: Tensor, places: np.ndarray) -> Tensor:
        """The tokens at these places of [1, tokens, ...], in the shape of `places`."""
        index = torch.from_numpy(places.reshape(-1)).to(packed.device, non_blocking=True)
        picked = packed.squeeze(0).index_select(0, index)
        return picked if places.ndim == 1 else picked.view((*places.shape, *packed.shape[2:]))

    def unpack_into(self, target: Tensor, packed: Tensor, axes: Axes) -> None:
        """The padding stays as it is."""
        self.as_grid(target, axes)[self._rows_and_columns] = self._real_rows(packed, axes)

    @functools.cached_property
    def _rows_and_columns(self) -> tuple[Tensor, Tensor]:
        index = self._index[0, : self.count]
        return index // self.shape[1], index % self.shape[1]

    def _real_rows(self, packed: Tensor, axes: Axes) -> Tensor:
        return self.as_grid(packed, axes._replace(flat=False)).squeeze(0)[: self.count]

    def unpack_all(self, packed: list[Tensor], axes: Axes) -> Sequence[Tensor]:
        """With zeros for padding, in whatever layout takes the fewest copies."""
        if self.shape == (1, self.count):
            return [each.narrow(axes.length, 0, self.count) for each in packed]
        stacked = torch.stack(packed)
        axes = axes._replace(batch=None if axes.batch is None else axes.batch + 1, length=axes.length + 1)
        order = [*axes.dims, *(dim for dim in range(stacked.ndim) if dim not in axes.dims)]
        return self.unpack(stacked, axes, 0, order).unbind()

    def kept(self) -> Tensor:
        """Which positions of [batch, length] are real."""
        kept = self._index.new_zeros(self.shape[0] * self.shape[1], dtype=torch.bool)
        return kept.index_fill_(0, self._index[0], True).view(self.shape)

    def padded_shape(self, packed: Tensor, axes: Axes) -> list[int]:
        batch, length = self.shape
        sizes = {axes.batch: batch, axes.length: batch * length if axes.flat else length}
        return [sizes.get(dim, size) for dim, size in enumerate(packed.shape)]

    def as_grid(self, x: Tensor, axes: Axes) -> Tensor:
        return as_grid(x, axes, self.shape)


def as_grid(x: Tensor, axes: Axes, shape: tuple[int, int]) -> Tensor:
    """A view as [batch or 1, length or 1, ...]."""
    if axes.batch is not None:
        return x.movedim((axes.batch, axes.length), (0, 1))
    x = x.movedim(axes.length, 0)
    return x.unflatten(0, shape) if axes.flat else x[None]


def _from_grid(grid: Tensor, axes: Axes) -> Tensor:
    return grid.flatten(0, 1).movedim(0, axes.length) if axes.batch is None else grid.movedim((0, 1), axes.dims)
