"""Attention over packed sequences of log-normal lengths, forward and forward + backward."""

from functools import partial

import torch
import torch.nn.functional as F
from harness import Case, forward_and_backward, main
from kernel_checks import assert_matches_eager, random

from ceiling_scout.costs.attention import attention_flops
from ceiling_scout.kernels.ops.varlen_attention import launch
from ceiling_scout.kernels.ops.varlen_attention.op import varlen_attention
from ceiling_scout.utils.runtime import patch_attr

# Sequences, their median length, heads, KV heads, head size, causal, dropout.
SHAPES = [
    (64, 128, 12, 12, 64, False, 0.0),
    (32, 128, 12, 12, 64, False, 0.1),
    (8, 256, 32, 8, 64, True, 0.0),
    (16, 700, 16, 8, 128, True, 0.0),
    (4, 4096, 32, 8, 128, True, 0.0),
]


def by_flash_attention(work):
    def run():
        with patch_attr(launch, "takes", lambda *_: False):
            return work()

    return run


def one_by_one(lengths, causal, q, k, v):
    rows = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)), strict=True)
    each = [F.scaled_dot_product_attention(*qkv, is_causal=causal, enable_gqa=True) for qkv in rows]
    return torch.cat(each, 2)[0].transpose(0, 1)


def check(lengths, causal, inputs):
    """On the first two sequences and one group of heads, with no dropout."""
    lengths, group = lengths[:2], inputs[0].shape[1] // inputs[1].shape[1]
    starts = torch.tensor([0, lengths[0], sum(lengths)], dtype=torch.int32, device="cuda")
    ours = partial(varlen_attention, cu_seqlens=starts, max_seqlen=max(lengths), window=(None, 0 if causal else None))
    some = [x[: sum(lengths), :heads] for x, heads in zip(inputs, (group, 1, 1), strict=True)]
    assert_matches_eager(ours, partial(one_by_one, lengths, causal), some)


def cases():
    for count, median, heads, kv_heads, size, causal, dropout in SHAPES:
        lengths = (median * (0.6 * torch.randn(count)).exp()).clamp(8, 4 * median).long()
        starts, lengths = F.pad(lengths.cumsum(0), (1, 0)).int().cuda(), lengths.tolist()
        inputs = [random(sum(lengths), each, size, dtype=torch.bfloat16) for each in (heads, kv_heads, kv_heads)]
        window = None, 0 if causal else None
        ours = partial(varlen_attention, cu_seqlens=starts, max_seqlen=max(lengths), window=window, dropout=dropout)
        both = forward_and_backward(ours, [x.detach().requires_grad_() for x in inputs], torch.randn_like(inputs[0]))
        flops = sum(attention_flops(1, heads, each, each, size, causal=causal) for each in lengths)
        least_bytes = inputs[0].nbytes + sum(x.nbytes for x in inputs)
        name = f"{count} of about {median} tokens, {heads}x{size}" + ", causal" * causal + ", dropout" * bool(dropout)
        for title, work, passes, products in (("forward", partial(ours, *inputs), 1, 1), ("both", both, 3, 3.5)):
            yield Case(
                f"{title.replace('both', 'forward + backward')}, {name}",
                work,
                {"FlashAttention-2": by_flash_attention(work)},
                partial(check, lengths, causal, inputs),
                least_bytes * passes,
                int(flops * products),
                rounds=8,
            )


if __name__ == "__main__":
    torch.manual_seed(0)
    main("varlen_attention", cases)
