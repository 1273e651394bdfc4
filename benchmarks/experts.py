"""The expert layer of Qwen3-30B-A3B: 128 experts of 2048 x 768, and 8 for each token."""

from functools import cache, partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from harness import Case, forward_and_backward, main
from kernel_checks import assert_close_as_eager, assert_matches_eager, random
from transformers.integrations.moe import batched_mm_experts_forward, grouped_mm_experts_forward

from ceiling_scout.kernels import experts
from ceiling_scout.kernels.ops.experts.op import reference

EXPERTS, TOP_K, WIDTH, INNER = 128, 8, 2048, 768
CHECKED = 8  # experts whose gradients are checked in float64, which takes 16 times their memory


def transformers(forward, x, choices, weights, gate_up, down):
    module = SimpleNamespace(gate_up_proj=gate_up, down_proj=down, num_experts=len(down))
    module.has_gate, module.has_bias, module.is_transposed = True, False, False
    module._apply_gate = lambda both: F.silu(both[:, :INNER]) * both[:, INNER:]
    return forward(module, x, choices, weights)


@cache
def narrow_ligers_tuners():
    """Its whole search takes over four minutes. The larger tiles are left, and it chooses among those."""
    from liger_kernel.ops import fused_moe_kernels
    from triton.runtime import Autotuner

    def is_large(config):
        tile = config.kwargs
        if "BLOCK_H" in tile:
            return tile["BLOCK_H"] == 512 and config.num_warps == 4
        if "BLOCK_M" in tile:
            return tile["BLOCK_K"] == 32 and tile["BLOCK_N"] == 128
        return tile["BLOCK_K"] == 64 and config.num_stages in (3, 4)

    for tuner in vars(fused_moe_kernels).values():
        if isinstance(tuner, Autotuner):
            tuner.configs = list(filter(is_large, tuner.configs))


def liger(x, choices, weights, gate_up, down):
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    narrow_ligers_tuners()
    return LigerFusedMoEFunction.apply(x, gate_up, down, choices.int(), weights)


def routed(tokens):
    weights, choices = random(tokens, EXPERTS).softmax(1).topk(TOP_K)
    return [random(tokens, WIDTH, dtype=torch.bfloat16), choices, weights.bfloat16()]


def stacks():
    shapes = (EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER)
    return [random(*shape, dtype=torch.bfloat16, scale=shape[2] ** -0.5) for shape in shapes]


@torch.no_grad()
def check_forward(given):
    x, choices, weights = given[:3]
    exact = sum(
        reference(x.double(), choices - at, weights.double(), *(w[at : at + 16].double() for w in given[3:]), "silu")
        for at in range(0, EXPERTS, 16)
    )
    assert_close_as_eager(experts(*given), transformers(grouped_mm_experts_forward, *given), exact)


def check_backward(given):
    x, choices, weights, gate_up, down = given
    few = [x[:1024], choices[:1024] % CHECKED, weights[:1024], gate_up[:CHECKED], down[:CHECKED]]
    assert_matches_eager(experts, partial(reference, activation="silu"), few)


def cases():
    weights, grouped = stacks(), partial(transformers, grouped_mm_experts_forward)
    for tokens in (1, 8, 64, 512, 8192):
        given = routed(tokens) + weights
        peers = {"grouped_mm": grouped}
        peers |= {"batched_mm": partial(transformers, batched_mm_experts_forward)} if tokens <= 8 else {}
        peers |= {"Liger": liger} if tokens == 8192 else {}
        flops = 6 * tokens * TOP_K * WIDTH * INNER
        least_bytes = 6 * len(given[1].unique()) * WIDTH * INNER + 2 * given[0].nbytes
        timed = {name: partial(peer, *given) for name, peer in peers.items()}
        check = partial(check_forward, given)
        yield Case(f"forward, {tokens} tokens", partial(experts, *given), timed, check, least_bytes, flops)
    given, seed = [each.requires_grad_(each.is_floating_point()) for each in given], torch.randn_like(given[0])
    yield Case(
        f"forward + backward, {tokens} tokens",
        forward_and_backward(experts, given, seed),
        {name: forward_and_backward(peer, given, seed) for name, peer in peers.items()},
        partial(check_backward, given),
        3 * least_bytes,
        3 * flops,
    )


if __name__ == "__main__":
    main("experts", cases)
