"""What the LM head needs beside `GemmExp` to run on the labelled tokens alone, with their number on the device."""

import torch
from torch import Tensor

from ceiling_scout.kernels.ops.linear_cross_entropy.gemm_exp import GemmExp
from ceiling_scout.kernels.runtime.device import num_sms, tma_descriptor

BLOCK_M, BLOCK_N, BLOCK_K, STAGES = 128, 256, 64, 4
MAX_WAVES = 6  # of tiles that the splits of dX may come to, each kept in float32


def labelled_first(target: Tensor, ignore_index: int, chunk: int) -> tuple[Tensor, Tensor]:
    """The tokens' numbers in that order, and how many of each chunk of them have a label."""
    from ceiling_scout.kernels.ops.linear_cross_entropy.labelled_kernel import partition

    chunks = -(-len(target) // chunk)
    order, counts = target.new_empty(len(target), dtype=torch.int32), target.new_empty((chunks, 4), dtype=torch.int32)
    partition[(1,)](target, order, counts, len(target), chunk, ignore_index, 4096, num_warps=16)
    return order, counts  # a row takes 16 bytes, so that all are aligned alike


def input_gradient(head: GemmExp, exps: Tensor, chunk: slice, count: Tensor, order: Tensor, grad_x: Tensor) -> None:
    """For a chunk that `head` has filled. Each row goes back to its token's place, as zeros if that has no label."""
    from ceiling_scout.kernels.ops.linear_cross_entropy.labelled_kernel import finish_split_inputs, split_gemm

    (classes, hidden), programs = head.weight.shape, num_sms(exps.device)
    room = max(-(-len(exps) // BLOCK_M) * -(-hidden // BLOCK_N), MAX_WAVES * programs)
    parts, splits = exps.new_empty((room * BLOCK_M, BLOCK_N), dtype=torch.float32), torch.empty_like(count)
    split_gemm[(programs,)](
        tma_descriptor(exps, [BLOCK_M, BLOCK_K]), tma_descriptor(head.weight, [BLOCK_K, BLOCK_N]), parts, count, splits,
        classes, room, hidden, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=8, num_stages=STAGES,
    )  # fmt: skip
    finish_split_inputs[(len(exps),)](
        grad_x, parts, count, splits, order[chunk], head.weight, head.target[chunk], head.scales[chunk],
        head.one_hot[chunk], hidden, BLOCK_M, BLOCK_N, 1024,
    )  # fmt: skip
