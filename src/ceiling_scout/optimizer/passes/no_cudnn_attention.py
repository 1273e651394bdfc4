"""Keep attention off cuDNN, which spends 0.1 to 1 s on a plan for each new shape. Timing old shapes hides that."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.padding.sdpa import attention_calls
from ceiling_scout.optimizer.remedy import Remedy, Runnable, model_device
from ceiling_scout.utils.runtime import undone_by


class NoCudnnAttention(Remedy):
    name = "no-cudnn-attention"
    for_uneven_batches = True

    def unsupported_reason(self) -> str | None:
        device = model_device(self.model)
        if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (9, 0):
            return "PyTorch prefers cuDNN's attention only from Hopper on"
        is_default = torch.backends.cuda.math_sdp_enabled() and torch.backends.cuda.cudnn_sdp_enabled()
        return None if is_default else "you have chosen the attention backends yourself"

    @contextmanager
    def while_installed(self) -> Iterator[None]:
        """For the whole process, as torch has no narrower switch."""
        before = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        with undone_by(lambda: torch.backends.cuda.enable_cudnn_sdp(before)):
            yield

    def build(self, run: Runnable, graph: GraphModule, example_inputs: Sequence[Any]) -> Runnable:
        calls = attention_calls(graph.graph)
        self.num_matches += sum(
            fx.example(node).element_size() == 2 and str in map(type, fx.shape(node)) for node in calls
        )
        return run

    def can_be_left_out(self) -> bool:
        return False

    def summary(self) -> str | None:
        change = "attention avoids cuDNN, which plans anew for each shape, throughout the process"
        return change if self.num_matches else None

    def advice(self) -> str | None:
        advice = (
            "cuDNN's attention plans anew for each shape, which no time above includes. "
            "Call torch.backends.cuda.enable_cudnn_sdp(False) to spare your step that."
        )
        return advice if self.num_matches else None


REMEDY = NoCudnnAttention
