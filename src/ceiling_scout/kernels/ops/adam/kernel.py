"""One Adam step for many tensors. A program takes BLOCK values of one of them, which it finds through a table.

A row of the table: the addresses of weight, gradient, both moments and step counter, the length, and the first program.
"""

import triton
import triton.language as tl

COLUMNS = tl.constexpr(7)


@triton.jit(do_not_specialize=["rows", "log_beta1", "log_beta2"])
def adam_advance(Table, Corrections, FoundInf, rows, log_beta1, log_beta2, BLOCK: tl.constexpr):
    """Count the step on the device, and work out each row's two bias corrections."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = row < rows
    if FoundInf is not None:
        mask = row < tl.where(tl.load(FoundInf) == 0, rows, 0)
    Step = tl.load(Table + row * COLUMNS + 4, mask, 0).to(tl.pointer_type(tl.float32))
    step = tl.load(Step, mask, 0) + 1
    tl.store(Step, step, mask)
    tl.store(Corrections + 2 * row, 1 / (1 - tl.exp(step.to(tl.float64) * log_beta1)), mask)
    tl.store(Corrections + 2 * row + 1, 1 / tl.sqrt(1 - tl.exp(step.to(tl.float64) * log_beta2)), mask)


@triton.jit
def _tensor(address, Like, ALIGNED: tl.constexpr):
    Tensor = address.to(tl.pointer_type(Like.dtype.element_ty))
    if ALIGNED:
        Tensor = tl.multiple_of(Tensor, 16)
    return Tensor


@triton.jit
def _rounded(x, Like):
    return x.to(Like.dtype.element_ty).to(tl.float32)


@triton.jit
def _update(Like, addresses, index, mask, clip, stores_clipped, GradScale, steps, factors, ALIGNED: tl.constexpr):
    grad_sign, coupled_decay, decay_factor, one_minus_beta1, beta2, one_minus_beta2, eps, step_size, correction = (
        factors
    )
    Weight, Grad = _tensor(addresses[0], Like, ALIGNED) + index, _tensor(addresses[1], Like, ALIGNED) + index
    ExpAvg, ExpAvgSq = _tensor(addresses[2], Like, ALIGNED) + index, _tensor(addresses[3], Like, ALIGNED) + index
    weight, grad = tl.load(Weight, mask, 0).to(tl.float32), tl.load(Grad, mask, 0).to(tl.float32)
    exp_avg, exp_avg_sq = tl.load(ExpAvg, mask, 0).to(tl.float32), tl.load(ExpAvgSq, mask, 0).to(tl.float32)
    if clip is not None:
        grad = _rounded(grad * clip, Like)
        if (clip != 1) & (stores_clipped != 0):
            tl.store(Grad, grad, mask)
    mask &= steps
    if GradScale is not None:
        grad /= tl.load(GradScale)
        tl.store(Grad, grad, mask)  # as torch's fused kernel does
    grad = grad * grad_sign + weight * coupled_decay
    exp_avg += (grad - exp_avg) * one_minus_beta1
    exp_avg_sq = exp_avg_sq * beta2 + grad * grad * one_minus_beta2
    tl.store(Weight, weight * decay_factor - step_size * exp_avg / (tl.sqrt(exp_avg_sq) * correction + eps), mask)
    tl.store(ExpAvg, exp_avg, mask)
    tl.store(ExpAvgSq, exp_avg_sq, mask)


@triton.jit(do_not_specialize=range(7, 18))  # all but the tensors and BLOCK
def adam_update(
    Like, Owners, Table, Corrections, Norm, GradScale, FoundInf, max_norm, stores_clipped, grad_sign, coupled_decay,
    decay_factor, one_minus_beta1, beta2, one_minus_beta2, step_size, correction, eps, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.load(Owners + tl.program_id(0))
    Row = Table + row * COLUMNS
    addresses = tl.load(Row), tl.load(Row + 1), tl.load(Row + 2), tl.load(Row + 3)
    length, start = tl.load(Row + 5), (tl.program_id(0) - tl.load(Row + 6)) * BLOCK
    steps = length > 0 if FoundInf is None else tl.where(tl.load(FoundInf) == 0, 1, 0) > 0
    clip = None
    if Norm is not None:  # rounded where torch's own ops round it
        clip = _rounded(tl.div_rn(1.0, _rounded(_rounded(tl.load(Norm), Like) + 1e-6, Like)), Like)
        clip = tl.minimum(_rounded(clip * max_norm, Like), 1.0, propagate_nan=tl.PropagateNan.ALL)
    if Corrections is not None:
        step_size, correction = step_size * tl.load(Corrections + 2 * row), tl.load(Corrections + 2 * row + 1)
    factors = (
        grad_sign,
        coupled_decay,
        decay_factor,
        one_minus_beta1,
        beta2,
        one_minus_beta2,
        eps,
        step_size,
        correction,
    )
    if ((addresses[0] | addresses[1] | addresses[2] | addresses[3]) & 15 | length & 7) == 0:
        index = start + tl.arange(0, BLOCK)
        # The length is a multiple already; shown so, loads are 16 bytes wide.
        _update(Like, addresses, index, index < length // 8 * 8, clip, stores_clipped, GradScale, steps, factors, True)
    else:
        for offset in range(0, BLOCK, BLOCK // 4):  # in parts, so that this rare branch sets no register count
            part = start + offset + tl.arange(0, BLOCK // 4)
            _update(Like, addresses, part, part < length, clip, stores_clipped, GradScale, steps, factors, False)


@triton.jit
def block_norms(Like, Owners, Table, Norms, BLOCK: tl.constexpr):
    """Of a program's values of a gradient. The table holds no other address."""
    Row = Table + tl.load(Owners + tl.program_id(0)) * COLUMNS
    address, length = tl.load(Row), tl.load(Row + 5)
    index = (tl.program_id(0) - tl.load(Row + 6)) * BLOCK + tl.arange(0, BLOCK)
    if (address & 15 | length & 7) == 0:
        grad = tl.load(_tensor(address, Like, True) + index, index < length // 8 * 8, 0).to(tl.float32)
        total = tl.sum(grad * grad)
    else:
        grad = tl.load(_tensor(address, Like, False) + index, index < length, 0).to(tl.float32)
        total = tl.sum(grad * grad)
    tl.store(Norms + tl.program_id(0), tl.sqrt_rn(total))
