"""The remedies, in the order in which they act. Each is the file of its name in `passes`."""

import functools
import importlib
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ceiling_scout.optimizer.remedy import Remedy
from ceiling_scout.utils.errors import MissingSymbol

PIPELINE = [
    "keep-activations",
    "unpad",
    "no-needless-mask",
    "pad-to-buckets",
    "hoist-constants",
    "cast-once",
    "no-cudnn-attention",
    "tf32",
    "bf16-autocast",
    "contiguous-mask",
    "library-attention",
    "batch-norm-fold",
    "channels-last",
    "patch-gemm",
    "group-norm",
    "upsampled-conv",
    "conv-epilogue",
    "gather-scatter",
    "causal-conv",
    "linear-scan",
    "experts",
    "sparse-weights",
    "int4",
    "fp8",  # where int4 is allowed too, this takes the layers with many tokens
    "lora-dropout",
    "lora",
    "matrix-vector",
    "decode-attention",
    "adaptive-norm",
    "interleaved-rotary",
    "fused-norm",
    "gated-linear",
    "linear-act",
    "gemm-epilogue",
    "merged-projections",
    "gated-act",
    "rotary",
    "dropout-attention",
    "unmasked-attention",
    "padded-gemm",
    "linear-bias",
    "batched-weights",
    "fused-optimizer",
    "torch-compile",
    "cuda-graph",
    "fused-loss",  # lazy logits can pass through no compiler or CUDA graph, so its `build` comes after theirs
    "embedding-gradient",  # of the tables that the loss does not share
    "float32-gradients",  # of the linear layers that all the others have left
    "static-cache",
]


@functools.cache
def known_remedies() -> dict[str, type[Remedy]]:
    return {name: _load(name) for name in PIPELINE}


def _load(name: str) -> type[Remedy]:
    try:
        return importlib.import_module(f"ceiling_scout.optimizer.passes.{name.replace('-', '_')}").REMEDY
    except MissingSymbol as missing:
        reason = missing.reason
        return type("Unavailable", (Remedy,), {"name": name, "unsupported_reason": lambda _: reason})


def make_remedies(
    names: Collection[str],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[Remedy]:
    """`options` are by the remedy's name. The remedies share their notices, so that each is said once."""
    remedies = [remedy(model) for name, remedy in known_remedies().items() if name in names]
    for remedy in remedies:
        remedy.optimizer, remedy.notices = optimizer, remedies[0].notices
        remedy.options = (options or {}).get(remedy.name, {})
        remedy.before_a_compiler = any(other.compiles for other in remedies)
    return remedies
