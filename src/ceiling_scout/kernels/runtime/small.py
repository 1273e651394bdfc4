"""When a call is too small for a kernel of ours to pay.

Python takes several times as long to launch a kernel as one of torch's own ops does. Where the GPU's work is shorter
than that, the host sets the pace, and the plain ops are faster though they are more.
"""

import os

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ceiling_scout.compat import torch as private

# Values in the result. A few passes over this many take even a slow GPU no longer than our launch takes the host.
EAGER_BELOW = int(os.environ.get("CEILING_SCOUT_EAGER_BELOW", 2**20))
_PLAIN = (Tensor, torch.nn.Parameter)


def is_small(first: Tensor, scale: float = 1) -> bool:
    """Whether a call that writes `scale` times the values of `first` should run the plain ops.

    Never in a compiled or captured graph, where the host pays once.
    """
    return (
        not is_dynamo_compiling()
        and type(first) in _PLAIN  # and so not one of a tracer's
        and first.is_cuda
        and first.numel() * scale < EAGER_BELOW
        and first.is_floating_point()
        and not private.is_stream_capturing()
    )


def is_autocast() -> bool:
    return torch.is_autocast_enabled("cuda")


def is_like(tensor: Tensor | None, other: Tensor) -> bool:
    """Torch would broadcast or promote where our ops refuse."""
    return tensor is None or (tensor.shape == other.shape and tensor.dtype == other.dtype)
