"""A router's softmax, top-k and normalization. One warp takes a token."""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait


@triton.jit
def top_k_router(
    Scores, Weights, Choices, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    scores = tl.load(Scores + token * EXPERTS + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
    # Integers in the order of the floats, with NaN on top as in torch, and room beneath for those already taken.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(scores != scores, 0x7FFFFFFF, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))
    rank = tl.full([BLOCK], TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        is_best = expert == tl.min(tl.where(keys == tl.max(keys), expert, BLOCK))
        rank, keys = tl.where(is_best, place, rank), tl.where(is_best, -0x7FFFFFFF, keys)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores = tl.div_rn(scores, tl.sum(scores))
    if NORMALIZE:
        scores = tl.div_rn(scores, tl.sum(tl.where(rank < TOP_K, scores, 0)))
    tl.store(Weights + token * TOP_K + rank, scores, rank < TOP_K)
    tl.store(Choices + token * TOP_K + rank, expert, rank < TOP_K)
