"""Sort (token, choice) pairs by expert, with no host sync.

Each expert's rows start at a multiple of `tile`, so that a GEMM's tile has one expert. The rows between are padding.
Buffers are sized for the worst case, and the kernels read from `sizes` how much is in use.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ceiling_scout.kernels.common.pdl import pdl_options, supports_pdl
from ceiling_scout.kernels.runtime.device import next_power_of_two

MIN_TILE, MAX_TILE = 16, 128
_MAX_CHUNKS = 128
_BLOCK = 128  # pairs that a program ranks against each other


class Sorted(NamedTuple):
    tile: int
    rows: Tensor  # of each pair; -1 if it names no expert
    tokens: Tensor  # of each row; -1 for padding
    scales: Tensor  # each row's routing weight; 0 for padding
    tile_experts: Tensor
    groups: Tensor | None  # (expert, first row, rows), the longest first
    sizes: Tensor  # the number of tiles


def max_rows(pairs: int, experts: int) -> int:
    """It adds no guard on a symbolic size."""
    padding = torch.sym_min((MAX_TILE - 1) * experts, 2 * pairs + (MIN_TILE - 1) * experts)
    return (pairs + padding + MAX_TILE - 1) // MAX_TILE * MAX_TILE


def tile_for(pairs: int, experts: int, largest: int) -> int:
    """About twice an expert's mean share, so that most experts' weights are read once."""
    room = max_rows(pairs, experts) - pairs
    return max(tile for tile in (MIN_TILE, 32, 64, MAX_TILE) if tile <= largest and (tile - 1) * experts <= room)


def sort_by_expert(choices: Tensor, weights: Tensor, experts: int, tile: int, with_groups: bool = False) -> Sorted:
    from ceiling_scout.kernels.ops.experts.routing_kernel import count_choices, sort_choices

    def integers(*shape: int) -> Tensor:
        return choices.new_empty(shape, dtype=torch.int32)

    pairs, rows = choices.numel(), max_rows(choices.numel(), experts)
    scales, groups = choices.new_empty(rows, dtype=torch.float32), integers(experts, 3) if with_groups else None
    found = Sorted(tile, integers(pairs), integers(rows), scales, integers(rows // tile), groups, integers(1))
    block_e = max(32, next_power_of_two(experts))
    chunk = max(4, -(-pairs // (_BLOCK * _MAX_CHUNKS))) * _BLOCK
    chunks, counts = -(-pairs // chunk), None
    if chunks > 1:
        counts = integers(chunks, block_e)
        count_choices[(chunks,)](
            choices, counts, found.tokens, scales, pairs, chunk, rows, experts, block_e, _BLOCK, num_warps=8
        )
    sort_choices[(chunks,)](
        choices, weights, counts, *found[1:], pairs, min(chunk, pairs), rows, tile, experts, choices.shape[1], block_e,
        _BLOCK, num_warps=8, **pdl_options(supports_pdl(choices.device)),
    )  # fmt: skip
    return found
