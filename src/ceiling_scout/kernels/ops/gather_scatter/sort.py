"""Edges sorted by the row that they go to, their key. Nothing is read on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.compat import torch as private
from ceiling_scout.kernels.runtime.launcher import launch_kernel
from ceiling_scout.kernels.runtime.library import define_op

_BLOCK = 512
_OUT_OF_RANGE = "An edge's index is out of range."


class SortedEdges(NamedTuple):
    key: Tensor
    index: Tensor  # type: ignore[assignment]  # the row that each comes from
    order: Any  # the place that each had before; None if it is the same
    bounds: Tensor  # each key's first and past-the-last edge; then a row that says whether the keys are out of order


def refuse_past_32_bits(edges: int, rows: int, table_rows: int) -> None:
    """For a graph that was traced on a smaller one."""
    if max(edges, rows, table_rows) >= (limit := catalog.GATHER_SCATTER.max_rows):
        raise ValueError(f"gather_scatter's kernel takes fewer than {limit:,} edges and nodes. Call it eagerly.")


def sort_stably(key: Tensor, index: Tensor, rows: int, is_sorted: bool) -> SortedEdges:
    """Sums along these edges are the same each time. An edge whose key is out of range is in no row's bounds."""
    from ceiling_scout.kernels.ops.gather_scatter.sort_kernel import find_bounds

    order = None
    if not is_sorted:
        key, order = key.clamp(-1, rows).int().sort(stable=True)
        index = index[order]
    key, bounds = key.contiguous(), key.new_zeros((rows + 1, 2), dtype=torch.int32)
    launch_kernel(find_bounds, (len(key) // 1024 + 1, 1), (key, bounds), len(key), rows, 1024)
    return SortedEdges(key, index.contiguous(), order, bounds)


def _allocate(key: Tensor, index: Tensor, rows: int, table_rows: int, skips: bool = False) -> list[Tensor]:
    return [key.new_empty(shape, dtype=torch.int32) for shape in (*[key.shape] * 3, (rows + 1, 2))]


def _launch(key: Tensor, index: Tensor, rows: int, table_rows: int, skips: bool = False) -> list[Tensor]:
    """A counting sort. Like torch's scatter, it leaves the order of a sum to chance, and asserts on the device.

    With `skips`, an edge whose key is -1 is left out.
    """
    from ceiling_scout.kernels.ops.gather_scatter import sort_kernel as kernel

    count, key, index = key.shape[0], key.contiguous(), index.contiguous()
    refuse_past_32_bits(count, rows, table_rows)
    if torch.are_deterministic_algorithms_enabled():
        is_valid = (key >= 0) & (key < rows) & (index >= 0) & (index < table_rows)
        private.assert_async((is_valid | (key == -1) if skips else is_valid).all(), _OUT_OF_RANGE)
        return [each.int() for each in sort_stably(key, index, rows, False)]
    *edges, bounds = _allocate(key, index, rows, table_rows)
    counts, valid, grid = bounds.new_zeros(rows + 2), key.new_empty((), dtype=torch.bool), (-(-count // _BLOCK), 1)
    launch_kernel(
        kernel.count_edges, grid, (key, index, counts, edges[0] if skips else None), count, rows, table_rows, _BLOCK
    )
    launch_kernel(kernel.allot_ranges, (rows // _BLOCK + 1, 1), (counts, bounds, valid), rows, _BLOCK)
    private.assert_async(valid, _OUT_OF_RANGE)
    launch_kernel(kernel.place_edges, grid, (key, index, counts, *edges), count, rows, _BLOCK)
    return [*edges, bounds]


sort_edges = define_op(
    "sort_edges(Tensor key, Tensor index, SymInt rows, SymInt table_rows, bool skips=False) -> Tensor[]",
    _launch,
    _allocate,
)
