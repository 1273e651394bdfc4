"""What the remedies that put one of our Triton kernels into a graph have in common."""

import torch

from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.remedy import Remedy, model_device


class KernelRemedy(Remedy):
    def unsupported_reason(self) -> str | None:
        usable = can_launch(torch.empty(1, dtype=torch.float32, device=model_device(self.model)))
        return None if usable else "it needs a GPU and Triton"
