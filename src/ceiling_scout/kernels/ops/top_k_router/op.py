"""A router's choices and their weights in one launch, where torch takes five or more. It has no backward."""

import torch
from torch import Tensor

from ceiling_scout.kernels.common.pdl import pdl_options, supports_pdl
from ceiling_scout.kernels.runtime.device import next_power_of_two
from ceiling_scout.kernels.runtime.library import define_op

MAX_EXPERTS, MAX_TOP_K = 1024, 32


def _allocate(scores: Tensor, top_k: int, softmax: bool, normalize: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    shape = (*scores.shape[:-1], top_k)
    return scores.new_empty(shape, dtype=dtype), scores.new_empty(shape, dtype=torch.int64)


def _launch(scores: Tensor, top_k: int, softmax: bool, normalize: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    from ceiling_scout.kernels.ops.top_k_router.kernel import top_k_router

    results, experts = _allocate(scores, top_k, softmax, normalize, dtype), scores.shape[-1]
    if scores.numel():
        top_k_router[(scores.numel() // experts,)](
            scores.contiguous(), *results, experts, top_k, softmax, normalize, next_power_of_two(experts), num_warps=1,
            **pdl_options(supports_pdl(scores.device)),
        )  # fmt: skip
    return results


# The largest come first, and of equal scores the first. With `softmax`, the scores are logits.
top_k_router = define_op(
    "top_k_router(Tensor scores, int top_k, bool softmax, bool normalize, ScalarType dtype) -> (Tensor, Tensor)",
    _launch,
    _allocate,
)
