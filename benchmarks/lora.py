"""Llama-1B's frozen layers with float32 adapters of rank 16 under autocast, forward and backward, on 2,560 tokens."""

from functools import partial

import torch
import torch.nn.functional as F
from harness import Case, compiled, forward_and_backward, main
from kernel_checks import assert_matches_eager, random

from ceiling_scout.kernels.ops.lora.op import Dropout, adapted_linear, adapted_mlp

TOKENS, HIDDEN, INNER, RANK, SCALE = 2560, 2048, 8192, 16, 2.0
SHAPES = {
    "queries, keys and values": [(HIDDEN, HIDDEN), (512, HIDDEN), (512, HIDDEN)],
    "gated MLP": [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)],
}


def eager(weights, is_mlp, rate, x, *adapters):
    """As peft computes it."""

    def layer(index, x):
        down, up = adapters[index::3]
        with torch.autocast("cuda", torch.bfloat16):
            update = F.linear(F.linear(F.dropout(x.to(down.dtype), rate), down), up)
            return F.linear(x, weights[index].to(x.dtype)) + update * SCALE

    return [layer(2, F.silu(layer(0, x)) * layer(1, x))] if is_mlp else [layer(index, x) for index in range(3)]


def ours(weights, is_mlp, rate, x, *adapters):
    dropout = Dropout(torch.randint(2**62, (1,), device=x.device), 0, rate) if rate else Dropout()
    layers = x, weights, [None] * 3, adapters[:3], adapters[3:], [SCALE] * 3, dropout
    return [adapted_mlp(*layers, "silu")] if is_mlp else adapted_linear(*layers)


def cases():
    for name, shapes in SHAPES.items():
        weights = [random(*shape, dtype=torch.bfloat16, scale=0.02) for shape in shapes]
        adapters = [random(RANK, inputs, scale=0.02) for _, inputs in shapes]
        adapters += [random(outputs, RANK, scale=0.02) for outputs, _ in shapes]
        inputs = [each.requires_grad_() for each in (random(TOKENS, HIDDEN, dtype=torch.bfloat16), *adapters)]
        layers = weights, "MLP" in name
        seeds = [torch.randn_like(result) for result in eager(*layers, 0, *inputs)]
        frozen, learned = (sum(map(torch.numel, each)) for each in (weights, adapters))
        for rate in (0, 0.05):
            plain = partial(eager, *layers, rate)
            peers = {"eager": plain, "torch.compile": compiled(plain)}
            yield Case(
                name + ", with dropout" * bool(rate),
                forward_and_backward(partial(ours, *layers, rate), inputs, seeds),
                {name: forward_and_backward(peer, inputs, seeds) for name, peer in peers.items()},
                partial(assert_matches_eager, partial(ours, *layers, 0), partial(eager, *layers, 0), inputs),
                4 * frozen + 2 * sum(each.nbytes for each in (inputs[0], *seeds)),
                TOKENS * (4 * frozen + 6 * learned),
            )


if __name__ == "__main__":
    main("lora", cases)
