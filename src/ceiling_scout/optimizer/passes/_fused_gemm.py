"""What the remedies that use our GEMM have in common."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node

from ceiling_scout.kernels.ops.gemm_epilogue import convolution, launch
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
        k = size_hint(fx.example(layer.x).shape[-1])
        with _building(self):
            has_bias = layer.bias is not None
            return bool(launch.tiling_for(fusion, math.prod(rows), n, k, has_bias, result.device, for_any_m=True))


def plain_kernel_wins(remedy: Remedy, x: torch.Tensor, outputs: int) -> bool:
    """The same for a layer with a bias and nothing after it."""
    *rows, k = map(size_hint, x.shape)
    if x.dtype not in launch.DTYPES:
        return False
    with _building(remedy):
        plain = Epilogue(launch.DTYPES[x.dtype], None)
        return bool(launch.tiling_for(plain, math.prod(rows), outputs, k, True, x.device, for_any_m=True))


def convolution_wins(remedy: Remedy, x: torch.Tensor, weight_shape: Sequence[int], geometry: Any, addends: int) -> bool:
    conv = convolution.Convolution(list(map(size_hint, x.shape)), list(map(size_hint, weight_shape)), *geometry)
    with _building(remedy):
        return bool(convolution.tiling_for(conv, x.dtype, x.device, addends, for_any_m=True))


@contextmanager
def _building(remedy: Remedy) -> Iterator[None]:
    start_s = time.monotonic()
    yield
    remedy.one_time_s += time.monotonic() - start_s
