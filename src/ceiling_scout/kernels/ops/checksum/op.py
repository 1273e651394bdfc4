"""A 64-bit checksum of each of many tensors, in one launch and one pass over memory.

It is the sum of the tensor's 32-bit words, in row-major order, each times two random odd factors: one for its tile, and
one for its place in the tile. So a change to one word always shows, and any other is missed about once in 2^32 at
worst. With 64-bit words, two flipped signs could cancel; with factors that rise evenly, a permuted mask could.
"""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from operator import attrgetter

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.kernels.runtime.device import can_launch, next_power_of_two
from ceiling_scout.kernels.runtime.launcher import kernels_in, launch_kernel

BLOCK = 2048  # words in a tile
TILES = 4  # that one program reads
NUM_WARPS = 4
REFERENCE_TILES = 2048  # taken at a time, which bounds the temporaries
KERNELS = "ceiling_scout.kernels.ops.checksum.kernel"

_LAYOUT = Tensor.data_ptr, attrgetter("nbytes"), Tensor.is_contiguous  # an address also tells the device


def reference(tensor: Tensor) -> Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    factors = random_factors(len(data) // 4, data.device)
    total = factors.new_zeros(())
    for tile in range(0, -(-len(data) // (4 * BLOCK)), REFERENCE_TILES):
        part = data[4 * BLOCK * tile : 4 * BLOCK * (tile + REFERENCE_TILES)]
        words = F.pad(part, (0, -len(part) % (4 * BLOCK))).view(torch.int32).view(-1, BLOCK)
        total = total + ((words * factors[:BLOCK]).sum(1) * factors[BLOCK + tile :][: len(words)]).sum()
    return total


class Checksums:
    """Keeps its table while the tensors stay where they are. It holds none of them, and never waits for the GPU."""

    def __init__(self) -> None:
        self._last: tuple[object, _Launch] | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """One int64 for each, on the device of the largest."""
        if not tensors:
            return torch.zeros(0, dtype=torch.int64, device="cpu")
        layout = [list(map(read, tensors)) for read in _LAYOUT]
        if (last := self._last) is None or last[0] != layout:
            last = self._last = layout, _Launch(tensors)
        return last[1](tensors)


class _Launch:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._device = device = max(tensors, key=lambda each: each.nbytes).device
        has_kernel = can_launch(torch.empty(1, dtype=torch.float32, device=device))
        rows, self._by_reference = np.zeros((len(tensors), 3), np.int64), []
        for index, each in enumerate(tensors):
            if not each.nbytes or not each.untyped_storage().nbytes():  # or freed, as FSDP leaves a weight
                continue
            if has_kernel and each.device == device and _is_whole_words(each):
                rows[index, :2] = each.data_ptr(), each.nbytes // 4
            else:
                self._by_reference.append(index)
        programs = -(-rows[:, 1] // (BLOCK * TILES))
        rows[:, 2] = programs.cumsum() - programs
        owners = np.arange(len(rows), dtype=np.int32).repeat(programs)
        self._programs, self._factors = len(owners), random_factors(int(rows[:, 1].max()), device)
        self._owners, self._table = (
            torch.from_numpy(each).to(device, non_blocking=device.type == "cuda") for each in (owners, rows)
        )

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        sums = torch.zeros(len(tensors), dtype=torch.int64, device=self._device)
        if self._programs:
            tables = self._owners, self._table, self._factors, sums
            with torch.cuda.device(self._device) if sums.is_cuda else nullcontext():
                launch_kernel(
                    kernels_in(KERNELS).checksum, (self._programs, 1), tables, BLOCK, TILES, num_warps=NUM_WARPS
                )
        for index in self._by_reference:
            sums[index] = reference(tensors[index])
        return sums


def _is_whole_words(tensor: Tensor) -> bool:
    is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and not (tensor.data_ptr() % 4 or tensor.nbytes % 4)


def random_factors(words: int, device: torch.device) -> Tensor:
    """Those of the places in a tile, and then those of the tiles."""
    return _random_odd(next_power_of_two(BLOCK + words // BLOCK + TILES), device)


@functools.cache
def _random_odd(count: int, device: torch.device) -> Tensor:
    """A longer list starts with a shorter one."""
    return torch.from_numpy(np.random.PCG64(0).random_raw(count).view(np.int64) | 1).to(device)
