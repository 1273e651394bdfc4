"""The checker keeps optimizers from stepping, so a fused update is checked apart, on random numbers."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ceiling_scout.optimizer.runtime.fused_optim import FusedUpdates, can_fuse

STEPS = 4
LENGTHS = (4096, 1001)  # one of them no multiple of a vector's width
MAX_NORM = 90  # it clips every other step
MIN_ERROR = 1e-4  # of the distance moved: a kernel may hold `1 - beta` in float32


def update_fault(optimizer: Optimizer, cls: type[Optimizer]) -> str | None:
    """What is wrong with the fused update, for any of this optimizer's settings, devices and dtypes."""
    cases = {}
    for group in (group for group in optimizer.param_groups if can_fuse(group, cls)):
        # A warm-up may start from a rate that moves nothing.
        settings = {name: group[name] for name in optimizer.defaults if name in group} | {"lr": 0.01}
        for device, dtype in {(weight.device, weight.dtype) for weight in group["params"] if weight.requires_grad}:
            cases[str(settings), device, dtype] = settings
    for (_, device, dtype), settings in cases.items():
        if dtype.is_floating_point:
            exact = _moves(cls, settings | {"fused": None}, torch.device("cpu"), dtype, torch.float64, fused=False)
            eager, ours = (
                float((_moves(cls, settings, device, dtype, dtype, fused) - exact).norm() / exact.norm())
                for fused in (False, True)
            )
            if not ours <= max(2 * eager, MIN_ERROR):
                return f"its {dtype} update has an error of {ours:.2g}, and eager's is {eager:.2g}"
    return None


@torch.no_grad()
def _moves(
    cls: Any, settings: dict[str, Any], device: torch.device, stored: torch.dtype, used: torch.dtype, fused: bool
) -> Tensor:
    generator = torch.Generator().manual_seed(0)

    def random(length: int) -> Tensor:
        return torch.randn(length, generator=generator, device="cpu").to(stored).to(device, used)

    weights: list[Tensor] = [torch.nn.Parameter(random(length)) for length in LENGTHS]
    start = torch.cat(weights).cpu().double()
    probe = cls([settings | {"params": weights}])
    with FusedUpdates(probe, cls).installed() if fused else nullcontext():
        for step in range(STEPS):
            for weight in weights:
                weight.grad = random(len(weight)) * 2 ** (step % 2)
            torch.nn.utils.clip_grad_norm_(weights, MAX_NORM)
            inspect.unwrap(cls.step)(probe)  # below the hooks, which would take this for the user's optimizer
    return torch.cat(weights).cpu().double() - start
