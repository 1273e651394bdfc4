"""How a kernel finds each expert's weight: in one tensor, or in tensors of their own through a table."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ceiling_scout.catalog import ALIGNMENT_BYTES
from ceiling_scout.kernels.runtime.device import is_capturing

_MAX_TABLES = 1024
_tables: dict[tuple[torch.device, tuple[int, ...]], Tensor] = {}
_captured: set[Tensor] = set()  # CUDA graphs read these for as long as they live


class Stack(NamedTuple):
    base: Tensor
    addresses: Tensor | None
    shape: tuple[int, ...]  # experts, outputs, inputs
    strides: tuple[int, ...]
    bias: Tensor | None = None  # dense, with a row for each expert


def stacked(weight: Tensor, bias: Tensor | None = None) -> Stack:
    return Stack(weight, None, weight.shape, weight.stride(), bias if bias is None else bias.contiguous())


def left_apart(parts: Sequence[Tensor], experts: int, bias: Tensor | None = None) -> Stack:
    """`parts` has each expert's matrices in turn. They are copied only if no table can serve."""
    first = parts[0]
    shape = (experts, len(parts) // experts * first.shape[0], first.shape[1])
    key = first.device, tuple(part.data_ptr() for part in parts)
    table = _tables.get(key)
    is_regular = all(part.is_contiguous() and part.data_ptr() % ALIGNMENT_BYTES == 0 for part in parts)
    if not is_regular or (table is None and is_capturing()):
        return stacked(torch.stack(list(parts)).view(shape), bias)
    if table is None:
        if len(_tables) >= _MAX_TABLES:
            _tables.clear()
        table = _tables[key] = torch.tensor(key[1], device=first.device)
    if is_capturing():
        _captured.add(table)
    return Stack(first, table, shape, (0, shape[2], 1), bias if bias is None else bias.contiguous())
