"""Run float32 matmuls on the tensor cores, which read only 10 of each factor's 23 mantissa bits."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ceiling_scout.optimizer.remedy import Remedy, model_device
from ceiling_scout.utils.runtime import undone_by


class Tf32(Remedy):
    name = "tf32"
    precision = "tf32"
    tolerance = 0.01
    advertised = True

    def unsupported_reason(self) -> str | None:
        device = model_device(self.model)
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs a GPU with TF32"
        if not any(weight.dtype == torch.float32 and weight.ndim > 1 for weight in self.model.parameters()):
            return "the model has no float32 matrices"
        return "TF32 is on already" if torch.backends.cuda.matmul.fp32_precision == "tf32" else None

    @contextmanager
    def while_installed(self) -> Iterator[None]:
        """For the whole process, since the backward pass runs outside the model's `forward`."""
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision

        def restore() -> None:
            matmul.allow_tf32 = before == "tf32"
            matmul.fp32_precision = before

        # The older switch sets both of torch's flags. Its compiler raises an error if the two disagree.
        matmul.allow_tf32 = True
        with undone_by(restore):
            yield

    def summary(self) -> str | None:
        return "float32 matmuls run in TF32, throughout the process"


REMEDY = Tf32
