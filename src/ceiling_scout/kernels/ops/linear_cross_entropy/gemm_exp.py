"""The LM head's GEMM with the exponentials in its epilogue, so that nothing passes over the logits.

The GEMM stores exp(logit - shift), which is the loss's gradient but for a factor to each token. That factor is put on
the small operands of the dX and dW GEMMs. The values need float32's range, which bfloat16 has.

Scaling `x` rounds it. That would show in a class with one token, whose gradient eager PyTorch gets almost exactly. So
the one-hot term of each class's first token is left out of the GEMMs, and is added unrounded afterwards.
"""

import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.device import next_power_of_two, num_sms, tma_descriptor

BLOCK_M, BLOCK_N, BLOCK_K, STAGES = 128, 256, 64, 4


class GemmExp:
    """Call `fill` for each chunk of tokens, then `finish_weight_gradient` once."""

    def __init__(self, x: Tensor, weight: Tensor, target: Tensor, share: Tensor, ignore_index: int, use_gluon: bool):
        from ceiling_scout.kernels.ops.linear_cross_entropy.gemm_exp_kernel import target_logits

        self.x, self.weight, self.target = x, weight, target
        self.share, self.ignore_index, self.use_gluon = share, ignore_index, use_gluon
        self.shifts, self.scales, self.one_hot = (share.new_empty(len(x)) for _ in range(3))
        self.first_tokens = x.new_full(weight.shape[:1], len(x), dtype=torch.int32)
        target_logits[(len(x),)](x, weight, target, self.shifts, self.first_tokens, len(weight), x.shape[1], 1024)

    def fill(self, exps: Tensor, chunk: slice, count: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's loss, and the `x` that `exps` turns into the weight's gradient.

        Only the first `count` tokens have a label. The tiles of `exps` past them are left as they are.
        """
        from ceiling_scout.kernels.ops.linear_cross_entropy.gemm_exp_kernel import finalize_rows, gemm_exp

        x, classes = self.x[chunk], len(self.weight)
        tokens, hidden = x.shape
        tiles_n = -(-classes // BLOCK_N)
        losses, sums = self.share.new_empty((tokens, 1)), self.share.new_empty((tiles_n, tokens))
        excess, scaled = self.share.new_zeros(tokens + 1), torch.empty_like(x)
        grid = (min(tiles_n * -(-tokens // BLOCK_M), num_sms(x.device)),)
        for again in (0, 1):  # the second launch ends at once, unless the first found a logit too far above its shift
            use_gluon = self.use_gluon and not again
            kernel = gemm_exp
            if use_gluon:
                from ceiling_scout.kernels.ops.linear_cross_entropy.gemm_exp_kernel_sm90 import gemm_exp as kernel
            kernel[grid](
                tma_descriptor(x, [BLOCK_M, BLOCK_K], use_gluon),
                tma_descriptor(self.weight, [BLOCK_N, BLOCK_K], use_gluon),
                tma_descriptor(exps, [BLOCK_M, 64], use_gluon), self.shifts[chunk], excess, sums, count, tokens,
                classes, again, hidden, BLOCK_M, BLOCK_N, BLOCK_K, STAGES, num_warps=8, num_stages=STAGES,
            )  # fmt: skip
        finalize_rows[(-(-tokens // 8),)](
            exps, x, self.target[chunk], self.first_tokens, self.share, excess, sums, losses, self.scales[chunk],
            self.one_hot[chunk], scaled, chunk.start, tokens, self.ignore_index,
            classes, exps.shape[1], hidden, 8, BLOCK_N, min(256, next_power_of_two(tiles_n)),
        )  # fmt: skip
        return losses, scaled

    def finish_weight_gradient(self, grad: Tensor) -> None:
        from ceiling_scout.kernels.ops.linear_cross_entropy.gemm_exp_kernel import finish_weights

        finish_weights[(len(self.x),)](grad, self.x, self.target, self.one_hot, grad.shape[1], 1024)
