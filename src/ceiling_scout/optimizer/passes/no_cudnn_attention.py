"""Keep attention off cuDNN, which spends 0.1 to 1 s on a plan for each new shape. Timing old shapes hides that."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.fx import GraphModule

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.padding.sdpa import attention_calls
from ceiling_scout.optimizer.remedy import Remedy, model_device
from ceiling_scout.utils.runtime import undone_by

ADVICE = (
    "cuDNN's attention plans anew for each shape, which no time above includes. "
    "Call torch.backends.cuda.enable_cudnn_sdp(False) to spare your step that."
)


class NoCudnnAttention(Remedy):
    name = "no-cudnn-attention"

    def unsupported_reason(self) -> str | None:
        device = model_device(self.model)
        if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (9, 0):
            return "PyTorch prefers cuDNN's attention only from Hopper on"
        return None if torch.backends.cuda.math_sdp_enabled() else "you have chosen the attention backends yourself"

    @contextmanager
    def while_installed(self) -> Iterator[None]:
        """For the whole process, as torch has no narrower switch."""
        before = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        with undone_by(lambda: torch.backends.cuda.enable_cudnn_sdp(before)):
            yield

    def can_be_left_out(self) -> bool:
        return False

    def summary(self) -> str | None:
        return "attention avoids cuDNN, which plans anew for each shape, throughout the process"


def has_attention_of_varying_shape(graphs: Iterable[GraphModule]) -> bool:
    calls = (node for graph in graphs for node in attention_calls(graph.graph))
    return any(fx.example(node).element_size() == 2 and str in map(type, fx.shape(node)) for node in calls)


REMEDY = NoCudnnAttention
