"""The gated delta rule at Qwen3.5-9B's shapes and Mamba-2's scan at 1.3B's, against fla and transformers."""

import sys
from functools import partial
from pathlib import Path

import torch
from harness import Case, forward_and_backward, main

from ceiling_scout.costs import count
from ceiling_scout.schema.calls import Call, Tensor

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "kernels"))
import test_linear_scan as scans

DELTA, MAMBA = (32, 32, 128, 128), (64, 1, 128, 64)  # heads, groups, key_dim, value_dim


def fla(q, k, v, g, beta, state):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    rule = fused_recurrent_gated_delta_rule if q.shape[1] == 1 else chunk_gated_delta_rule
    return rule(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)


def cost_of(name, batch, length, heads, groups, key_dim, value_dim):
    q, v = (Tensor((batch, length, *sizes), "bfloat16") for sizes in [(groups, key_dim), (heads, value_dim)])
    gate, state = Tensor((batch, length, heads), "float32"), Tensor((batch, heads, key_dim, value_dim), "float32")
    operands = q, q, v, gate, gate if name == "delta" else None, None, None, None, state
    calls = (
        Call("ceiling_scout::linear_scan", operands),
        Call("ceiling_scout::linear_scan_backward", (v, None, *operands)),
    )
    return list(map(count, calls))


def cases():
    shapes = [("delta", 1, 8192, DELTA), ("delta", 8, 1024, DELTA), ("delta", 8, 1, DELTA), ("mamba", 1, 1024, MAMBA)]
    for name, batch, length, sizes in shapes:
        ours, eager, inputs = scans.SCANS[name]
        given = [each.contiguous() for each in inputs(batch, length, *sizes, dtype=torch.bfloat16)]  # else fla copies
        check = partial(scans.assert_close, ours, eager, inputs(1, min(length, 130), *sizes, dtype=torch.bfloat16))
        peers = {"eager": eager} | ({"fla": fla} if name == "delta" else {})
        label, costs = f"{name}, {batch}x{length}, {sizes[0]} heads", cost_of(name, batch, length, *sizes)
        forwards = {peer: partial(function, *given) for peer, function in peers.items()}
        yield Case(
            f"forward, {label}", partial(ours, *given), forwards, check, costs[0].bytes, costs[0].flops, rounds=5
        )
        if length == 1024:  # fla refuses its backward on Hopper with this Triton
            leaves = [each.detach().requires_grad_() for each in given]
            seeds = [torch.randn_like(each) for each in ours(*given)]
            both = [forward_and_backward(function, leaves, seeds) for function in (ours, eager)]
            totals = sum(each.bytes for each in costs), sum(each.flops for each in costs)
            yield Case(f"forward and backward, {label}", both[0], {"eager": both[1]}, check, *totals, rounds=5)


if __name__ == "__main__":
    main("linear_scan", cases)
