"""16-bit copies of float32 tensors, of which only the blocks whose checksum has changed are written again."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from ceiling_scout.kernels.ops.checksum.op import BLOCK, KERNELS, NUM_WARPS, TILES, random_factors
from ceiling_scout.kernels.runtime.launcher import kernels_in, launch_kernel

ALIGNMENT = 64  # values, for each copy among joined ones


def is_supported(tensor: Tensor) -> bool:
    is_dense = tensor.dtype == torch.float32 and tensor.is_contiguous()
    return is_dense and tensor.numel() % 8 == 0 and tensor.data_ptr() % 16 == 0


class Recast:
    """For tensors on one device. It holds only their addresses, so call it only while they are there.

    `joined` copies follow one another in memory, so that neighbours can be read as one matrix.
    """

    def __init__(self, tensors: Sequence[Tensor], dtype: torch.dtype, *, joined: bool = False) -> None:
        with torch.no_grad():
            copies = _joined(tensors, dtype) if joined else [torch.empty_like(each, dtype=dtype) for each in tensors]
        self.copies = [torch.nn.Parameter(each, False) for each in copies]
        self.spans = [(each.data_ptr(), each.nbytes) for each in tensors]
        rows = np.array([(a.data_ptr(), b.data_ptr(), a.numel(), 0) for a, b in zip(tensors, self.copies, strict=True)])
        programs, device = -(-rows[:, 2] // (BLOCK * TILES)), tensors[0].device
        rows[:, 3] = programs.cumsum() - programs
        owners = np.arange(len(rows), dtype=np.int32).repeat(programs)
        self._owners, self._table = (torch.from_numpy(each).to(device) for each in (owners, rows))
        self._factors = random_factors(int(rows[:, 2].max()), device)
        self._sums = torch.empty_like(self._owners, dtype=torch.int64)
        self.readers: list[Callable[[], bool]] = []  # for its users: each says whether it may still read the copies
        self._launch(self._sums, is_first=True)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # another stream may be the next to read them

    def __call__(self, totals: Tensor | None = None, slots: Tensor | None = None) -> None:
        """One launch, which reads every value once. It adds each tensor's checksum to `totals`, at its slot."""
        self._launch(self._sums, totals, slots)

    def is_stale(self) -> bool:
        """Whether a call would write to the copies. This waits for the GPU."""
        self._launch(sums := self._sums.clone(), copies=False)
        return not torch.equal(sums, self._sums)

    def _launch(
        self, sums: Tensor, totals: Tensor | None = None, slots: Tensor | None = None, *, is_first: bool = False,
        copies: bool = True,
    ) -> None:  # fmt: skip
        tensors = self.copies[0], self._owners, self._table, self._factors, sums, totals, slots
        with torch.cuda.device(self._sums.device) if self._sums.is_cuda else nullcontext():
            launch_kernel(
                kernels_in(KERNELS).recast, (len(sums), 1), tensors, int(is_first), int(copies), BLOCK, TILES,
                num_warps=NUM_WARPS,
            )  # fmt: skip


def _joined(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    sizes = [each.numel() + -each.numel() % ALIGNMENT for each in tensors]
    parts = tensors[0].new_empty(sum(sizes), dtype=dtype).split(sizes)
    return [part[: each.numel()].view(each.shape) for part, each in zip(parts, tensors, strict=True)]
