"""exp(x @ weight.T - shift), where a token's shift is the logit of its target.

A logit over HEADROOM above it could overflow the sums that follow. Then Excess gets the distance, its last entry says
that some token has one, and the GEMM is run again with the two added.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.constants_kernel import LOG2_E
from ceiling_scout.kernels.common.tiles_kernel import halves

HEADROOM = tl.constexpr(40.0)


@triton.jit(do_not_specialize=["classes"])
def target_logits(X, Weight, Target, Shifts, FirstTokens, classes, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    target = tl.load(Target + token).to(tl.int64)
    is_class = (target >= 0) & (target < classes)
    tl.atomic_min(FirstTokens + target, tl.program_id(0), is_class, sem="relaxed")
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, HIDDEN, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(X + token * HIDDEN + column, column < HIDDEN, 0).to(tl.float32)
        total += x * tl.load(Weight + target * HIDDEN + column, is_class & (column < HIDDEN), 0).to(tl.float32)
    tl.store(Shifts + token, tl.where(is_class, tl.sum(total), float("inf")))


@triton.jit
def report_excess(Excess, token, tokens, excess):
    too_far = (excess > HEADROOM) & (token < tokens)
    bits = Excess.to(tl.pointer_type(tl.int32))  # positive floats are in the order of their bits
    tl.atomic_max(bits + token, excess.to(tl.int32, bitcast=True), too_far, sem="relaxed")
    tl.store(Excess + tokens + 0 * token, 1.0, too_far)


@triton.jit
def _store_exps(logits, shift, Exps, top, left, classes):
    """Returns each row's max and the sum of its exponentials."""
    if logits.shape[1] > Exps.block_shape[1]:
        first, second = halves(logits)
        row_max, row_sum = _store_exps(first, shift, Exps, top, left, classes)
        other_max, other_sum = _store_exps(second, shift, Exps, top, left + first.shape[1], classes)
        row_max, row_sum = tl.maximum(row_max, other_max), row_sum + other_sum
    else:
        logits = tl.where(tl.arange(0, logits.shape[1])[None, :] < classes - left, logits, -float("inf"))
        exps = tl.exp2(logits * LOG2_E - (shift * LOG2_E)[:, None])
        Exps.store([top, left], exps.to(Exps.dtype))
        row_max, row_sum = tl.max(logits, 1), tl.sum(exps, 1)
    return row_max, row_sum


@triton.jit(do_not_specialize=["tokens", "classes", "again"])
def gemm_exp(
    X, Weight, Exps, Shifts, Excess, Sums, Count, tokens, classes, again,
    HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Sums is [tile of classes, token]. Tokens are the fast axis, so that each tile of Weight leaves memory once.

    The tiles past Count tokens are skipped.
    """
    if tl.load(Excess + tokens, again != 0, 1.0) == 0:
        return
    tiles_m = tl.cdiv(tl.load(Count), BLOCK_M)
    if tiles_m == 0:
        return
    for tile in tl.range(tl.program_id(0), tiles_m * tl.cdiv(classes, BLOCK_N), tl.num_programs(0), flatten=True):
        top, left = tile % tiles_m * BLOCK_M, tile // tiles_m * BLOCK_N
        logits = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, HIDDEN, BLOCK_K):
            logits = tl.dot(X.load([top, start]), Weight.load([left, start]).T, logits)
        token = top + tl.arange(0, BLOCK_M)
        shift = tl.load(Shifts + token, token < tokens, 0) + tl.load(Excess + token, (token < tokens) & (again != 0), 0)
        row_max, row_sum = _store_exps(logits, shift, Exps, top, left, classes)
        tl.store(Sums + tile // tiles_m * tokens + token, row_sum, token < tokens)
        report_excess(Excess, token, tl.where(again == 0, tokens, 0), row_max - shift)


@triton.jit(do_not_specialize=["before", "tokens", "ignore_index"])
def finalize_rows(
    Exps, X, Target, FirstTokens, Share, Excess, Sums, Losses, Scales, OneHot, Scaled, before, tokens, ignore_index,
    CLASSES: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Each token's loss and factor. Its target's entry becomes minus the others' sum, or else its one-hot term."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    live = token < tokens
    target = tl.load(Target + token, live, -1).to(tl.int64)
    counts = (target != ignore_index) & (target >= 0) & (target < CLASSES)

    # The target's tile is summed again without it: taking it off the total would cancel where the model is sure.
    column = target // BLOCK_N * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    near = tl.load(Exps + token * WIDTH + column, counts & (column < CLASSES) & (column != target), 0)
    others = tl.sum(near.to(tl.float32), 1, keep_dims=True)
    for start in range(0, tl.cdiv(CLASSES, BLOCK_N), BLOCK):
        tile = start + tl.arange(0, BLOCK)[None, :]
        wanted = counts & (tile * BLOCK_N < CLASSES) & (tile != target // BLOCK_N)
        others += tl.sum(tl.load(Sums + tile * tokens + token, wanted, 0), 1, keep_dims=True)
    excess, share = tl.load(Excess + token, live, 0), tl.load(Share)
    row_sum = others + tl.exp(-excess)
    tl.store(Losses + token, tl.where(counts, tl.log(row_sum) + excess, 0) * share, live)

    is_first = counts & (tl.load(FirstTokens + target, counts, -1) == before + token)
    rounded = tl.where(is_first, 0, others).to(Exps.dtype.element_ty).to(tl.float32)
    # The factor makes up for that rounding of the largest entry.
    scale = tl.where(counts, share / row_sum * tl.where(rounded > 1e-30, others / rounded, 1), 0)
    tl.store(Exps + token * WIDTH + target, -rounded, counts)
    tl.store(OneHot + token, tl.where(is_first, -others / row_sum * share, 0), live)
    tl.store(Scales + token, scale, live)
    for start in range(0, HIDDEN, 256):
        feature = start + tl.arange(0, 256)[None, :]
        x = tl.load(X + token * HIDDEN + feature, live & (feature < HIDDEN)).to(tl.float32)
        tl.store(Scaled + token * HIDDEN + feature, x * scale, live & (feature < HIDDEN))


@triton.jit
def finish_weights(Grad, X, Target, OneHot, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    """A class has one token with a one-hot term at most, so no two programs write the same row."""
    token = tl.program_id(0).to(tl.int64)
    target, one_hot = tl.load(Target + token).to(tl.int64), tl.load(OneHot + token)
    for start in range(0, HIDDEN, BLOCK):
        column = start + tl.arange(0, BLOCK)
        mask = column < tl.where(one_hot != 0, HIDDEN, 0)
        grad = tl.load(Grad + target * HIDDEN + column, mask).to(tl.float32)
        grad += one_hot * tl.load(X + token * HIDDEN + column, mask).to(tl.float32)
        tl.store(Grad + target * HIDDEN + column, grad, mask)
