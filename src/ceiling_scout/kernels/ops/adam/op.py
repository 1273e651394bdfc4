"""An Adam or AdamW step over many tensors, in one launch and one pass over memory."""

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ceiling_scout.compat import torch as private
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.kernels.runtime.launcher import kernels_in, launch_kernel

# Not tuned at run time: the kernel works in place, so no trial could be repeated.
BLOCK, NORM_BLOCK = 2048, 8192
NUM_WARPS = 8
MAX_UNPINNED_BYTES = 2**16  # CUDA copies that much at once, and lets the host go on
ROWS = 128  # step counters that one program advances

MAX_TABLES = 64  # gradients come back to the same addresses, such as those of each CUDA graph
_KERNELS = "ceiling_scout.kernels.ops.adam.kernel"

Row = Sequence[Tensor]  # a weight, its gradient and its moments: dense, and alike in device, dtype and strides


def adam_update(rows: Sequence[Row], step: float, settings: Mapping[str, Any]) -> None:
    """Take step number `step` in place. All rows share a device and dtype; `settings` is a parameter group."""
    if not is_supported(rows[0][0], settings):
        reference(rows, step, settings)
        return
    launch = AdamLaunch([row[0] for row in rows])
    launch.point_at(np.array([[tensor.data_ptr() for tensor in row] for row in rows]))
    launch(step, settings)


def is_supported(weight: Tensor, settings: Mapping[str, Any]) -> bool:
    return not settings["amsgrad"] and can_launch(weight if weight.numel() else weight.new_empty(1))


def reference(rows: Sequence[Row], step: float, settings: Mapping[str, Any]) -> None:
    weights, grads, exp_avg, exp_avg_sq, *maxima = map(list, zip(*rows, strict=True))
    update = private.fused_adamw if settings["decoupled_weight_decay"] else private.fused_adam
    steps = [torch.full((), step, dtype=torch.float32, device=weights[0].device)] * len(weights)
    options = {name: settings[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    options["beta1"], options["beta2"] = settings["betas"]
    update(weights, grads, exp_avg, exp_avg_sq, maxima[0] if maxima else [], steps, **options)


class Clip(NamedTuple):
    """What `clip_grad_norm_` has yet to do to some gradients."""

    norm: Tensor  # in float32
    max_norm: float
    is_stored: bool = True  # by the update. If not, the gradients are left as they were

    def factor(self, dtype: torch.dtype) -> Tensor:
        return (self.max_norm / (self.norm.to(dtype) + 1e-6)).clamp(max=1.0)


class _TableLaunch:
    """For tensors of one device and dtype. It holds none of them, and serves any others of the same lengths."""

    def __init__(self, weights: Sequence[Tensor], block: int) -> None:
        self._like = weights[0].new_empty(1)
        lengths = np.array([weight.numel() for weight in weights])
        programs = -(-lengths // block)
        self._owners = _owners(tuple(programs.tolist()), self._like.device)
        self._rows = np.zeros((len(weights), 7), np.int64)
        self._rows[:, 5], self._rows[:, 6] = lengths, programs.cumsum() - programs

    def point_at(self, addresses: np.ndarray) -> None:
        """For each weight: its address, its gradient's, its moments' and, if that is on the device, its counter's."""
        self._rows[:, : addresses.shape[1]] = addresses
        table = torch.from_numpy(self._rows)
        if self._like.is_cuda and table.nbytes > MAX_UNPINNED_BYTES:
            table = table.pin_memory()
        self.table = table.to(self._like.device, non_blocking=True, copy=True)

    def _on_device(self) -> AbstractContextManager[object]:
        is_elsewhere = self._like.is_cuda and self._like.get_device() != torch.cuda.current_device()
        return torch.cuda.device(self._like.device) if is_elsewhere else nullcontext()


class NormLaunch(_TableLaunch):
    """The 2-norm of all the tensors together, in float32."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__(tensors, NORM_BLOCK)
        self._tables: dict[tuple[int, ...], Tensor] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __call__(self, addresses: list[int]) -> Tensor:
        if (table := self._tables.get(key := tuple(addresses))) is None:
            if len(self._tables) >= MAX_TABLES:
                self._tables.clear()
            self.point_at(np.array(addresses)[:, None])
            table = self._tables[key] = self.table
        norms = torch.empty_like(self._owners, dtype=torch.float32)
        with self._on_device():
            tensors = self._like, self._owners, table, norms
            launch_kernel(kernels_in(_KERNELS).block_norms, (len(norms), 1), tensors, NORM_BLOCK, num_warps=NUM_WARPS)
        return torch.linalg.vector_norm(norms)


class AdamLaunch(_TableLaunch):
    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__(weights, BLOCK)
        self._corrections = self._like.new_empty((len(weights), 2), dtype=torch.float32)

    def __call__(
        self, step: float | None, settings: Mapping[str, Any], grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None, clip: Clip | None = None,
    ) -> None:  # fmt: skip
        """With no `step`, it advances the float32 counters on the device.

        `grad_scale` and `found_inf` are a `GradScaler`'s. A `clip` is applied first.
        """
        kernel = kernels_in(_KERNELS)
        (beta1, beta2), lr, decay = settings["betas"], settings["lr"], settings["weight_decay"]
        coupled_decay, decay_factor = (0, 1 - lr * decay) if settings["decoupled_weight_decay"] else (decay, 1)
        factors = (-1 if settings["maximize"] else 1, coupled_decay, decay_factor, 1 - beta1, beta2, 1 - beta2)
        corrected = (lr, 1) if step is None else (lr / (1 - beta1**step), (1 - beta2**step) ** -0.5)
        device, rows = self._like.device, len(self._rows)
        grad_scale, found_inf = (t if t is None else t.to(device, non_blocking=True) for t in (grad_scale, found_inf))
        norm, max_norm, is_stored = clip or (None, 0.0, False)
        with self._on_device():
            if step is None:
                logs = (math.log(max(beta, sys.float_info.min)) for beta in (beta1, beta2))
                tensors = self.table, self._corrections, found_inf
                launch_kernel(kernel.adam_advance, (-(-rows // ROWS), 1), tensors, rows, *logs, ROWS)
            corrections = self._corrections if step is None else None
            launch_kernel(
                kernel.adam_update, (len(self._owners), 1),
                (self._like, self._owners, self.table, corrections, norm, grad_scale, found_inf), float(max_norm),
                int(is_stored), *map(float, (*factors, *corrected, settings["eps"])), BLOCK, num_warps=NUM_WARPS,
            )  # fmt: skip


@functools.lru_cache(maxsize=64)
def _owners(programs: tuple[int, ...], device: torch.device) -> Tensor:
    """For each program, the row that it works on."""
    rows = torch.arange(len(programs), dtype=torch.int32, device="cpu")
    return rows.repeat_interleave(torch.tensor(programs, device="cpu")).to(device)
