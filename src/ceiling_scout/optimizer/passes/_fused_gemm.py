"""What the two remedies that use our GEMM have in common."""

import math
import time

import torch
from torch.fx import Node

from ceiling_scout.kernels.ops.gemm_epilogue import launch
from ceiling_scout.kernels.ops.gemm_epilogue.heuristic import Epilogue
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.nodes import size_hint
from ceiling_scout.optimizer.patterns.linear import Linear
from ceiling_scout.optimizer.remedy import Remedy, model_device


class FusedGemmRemedy(Remedy):
    def unsupported_reason(self) -> str | None:
        return launch.unsupported_reason(model_device(self.model))

    def kernel_wins(self, node: Node, layer: Linear, end: Node, activation: str, gated: bool) -> bool:
        """At the sizes that were traced, for the nodes from the GEMM to `end`. If so, the kernel is built now."""
        result: torch.Tensor = fx.example(node)
        if result.dtype not in launch.DTYPES or fx.example(end).dtype != result.dtype:
            return False
        fusion = Epilogue(launch.DTYPES[result.dtype], activation, gated, save_preact=fx.example(end).requires_grad)
        *rows, n = map(size_hint, result.shape)
        k, start_s = size_hint(fx.example(layer.x).shape[-1]), time.monotonic()
        tiling = launch.tiling_for(fusion, math.prod(rows), n, k, layer.bias is not None, result.device, for_any_m=True)
        self.one_time_s += time.monotonic() - start_s
        return tiling is not None
