"""Find scans that run as plain ops. Each lies between two projections, and is told by the decays within its chunks."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ceiling_scout.analysis.evidence import Evidence
from ceiling_scout.analysis.op_stats import Row


class PlainScan(NamedTuple):
    places: range  # among the workload's ops
    is_backward: bool
    values: int  # in its output


def plain_scans(evidence: Evidence) -> Iterator[PlainScan]:
    if not (decays := _pairwise_decays(evidence.rows)):
        return
    row_of = evidence.row_of
    on_decays = {row for row in evidence.rows if any(tensor.shape in decays for tensor in row.tensors)}
    projections = [(place, row.gemm) for place, row in enumerate(row_of) if row.gemm and not row.is_batched]
    for (start, before), (end, after) in itertools.pairwise(projections):
        if not on_decays.isdisjoint(row_of[start:end]):
            inside = [place for place in range(start, end) if _is_by_head(row_of[place])]
            is_backward = evidence.workload.ops[inside[0]].phase == "backward"
            # From the output's projection. In the backward pass either of its GEMMs may come last.
            values = before.n * max(before.m, before.k) if is_backward else after.m * after.k
            yield PlainScan(range(inside[0], inside[-1] + 1), is_backward, values)


def rows_in_plain_scans(evidence: Evidence) -> set[Row]:
    return {evidence.row_of[place] for scan in plain_scans(evidence) for place in scan.places}


def _pairwise_decays(rows: list[Row]) -> set[tuple[int, ...]]:
    """Shapes (batch, heads, chunks, size, size) that are exponentiated, where the log decays were summed by chunk."""

    def shapes(name: str) -> set[tuple[int, ...]]:
        return {row.tensors[0].shape for row in rows if row.name == name and row.tensors}

    summed = shapes("cumsum")
    return {shape for shape in shapes("exp") if len(shape) == 5 and shape[:4] in summed and shape[3] == shape[4]}


def _is_by_head(row: Row) -> bool:
    return row.is_batched or any(len(tensor.shape) >= 4 for tensor in row.tensors)
