"""The route for decoding: each (token, choice) pair reads its expert's weights where they lie."""

from typing import NamedTuple

from torch import Tensor

from ceiling_scout.kernels.common.pdl import pdl_options, supports_pdl
from ceiling_scout.kernels.ops.experts.stack import Stack
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.kernels.runtime.device import next_power_of_two

MAX_PAIRS = 32  # with more, the multiplies outlast the read of the weights, and tensor cores win
MAX_WIDTH = 32768  # the K loops are unrolled


class Config(NamedTuple):
    block_n: int
    block_k: int
    num_warps: int


_GATE = Autotuner("experts_gate_gemv", lambda: [Config(2, 2048, 4), Config(2, 1024, 4), Config(8, 512, 4)], __file__)
_DOWN = Autotuner("experts_down_gemv", lambda: [Config(16, 256, 4), Config(32, 256, 8), Config(8, 256, 4)], __file__)


def suits(choices: Tensor, gate_up: Stack, down: Stack) -> bool:
    tokens, top_k = choices.shape
    seldom_twice = tokens == 1 or 2 * tokens * top_k <= down.shape[0]
    has_dense_rows = all(each.strides[1:] == (each.shape[2], 1) for each in (gate_up, down))
    return seldom_twice and tokens * top_k <= MAX_PAIRS and has_dense_rows and max(down.shape[1:]) <= MAX_WIDTH


def run(x: Tensor, choices: Tensor, weights: Tensor, gate_up: Stack, down: Stack, activation: str) -> Tensor:
    from ceiling_scout.kernels.ops.experts.decode_kernel import down_gemv, gate_gemv

    (tokens, top_k), (experts, width, inner) = choices.shape, down.shape
    hidden, y, pdl = x.new_empty((tokens * top_k, inner)), x.new_empty(x.shape), pdl_options(supports_pdl(x.device))

    def run_gate(config: Config) -> None:
        gate_gemv[(tokens * top_k, -(-inner // config.block_n))](
            x, choices, weights, *gate_up[:2], gate_up.bias, hidden, gate_up.strides[0], inner, width, experts, top_k,
            gate_up.shape[1] > inner, activation, config.block_n, min(config.block_k, next_power_of_two(width)),
            num_warps=config.num_warps, **pdl,
        )  # fmt: skip

    def run_down(config: Config) -> None:
        block_choices = next_power_of_two(top_k)
        block_n, block_k = max(1, config.block_n // block_choices), config.block_k
        if inner > 8 * block_k:  # fewer and longer rows, so that there are programs for every SM
            block_n, block_k = max(1, block_n // 4), 4 * block_k
        down_gemv[(tokens, -(-width // block_n))](
            hidden, choices, *down[:2], y, down.strides[0], width, inner, experts, top_k, block_choices, block_n,
            block_k, min(3, -(-inner // block_k)), num_warps=config.num_warps, **pdl,
        )  # fmt: skip

    _GATE.run(x.device, (), run_gate)
    _DOWN.run(x.device, (), run_down)
    return y
