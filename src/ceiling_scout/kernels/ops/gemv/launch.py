"""The launches of the GEMV and the skinny GEMM. Their tiles follow rules, so that nothing is tuned while decoding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ceiling_scout.kernels.common.pdl import pdl_options, supports_pdl
from ceiling_scout.kernels.common.split_k import counters_on
from ceiling_scout.kernels.runtime.device import next_power_of_two, num_sms

QUANTIZED_TILE = 16  # each quantized layer's outputs are a multiple of this
_MAX_SPLITS = 8


class Norm(NamedTuple):
    kind: str = ""  # "rms", "layer" or none
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0


class Layers(NamedTuple):
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    activation: str
    gated: bool
    residual: Tensor | None
    quantized: Sequence[Tensor]  # the codes, scales and factor of the weights stacked, or nothing

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(weight) for weight in self.weights)

    @property
    def biased(self) -> int:
        return sum(1 << index for index, bias in enumerate(self.biases) if bias is not None)

    @property
    def bits(self) -> int:
        if self.quantized:
            return 4 if self.quantized[0].dtype == torch.int32 else 8
        return 8 * self.weights[0].element_size()

    def operands(self, codes_as: torch.dtype | None = None) -> tuple[tuple[Tensor, ...], Tensor | None, Tensor | None]:
        """The kernels' Weights, Scales and Factor."""
        if not self.quantized:
            return tuple(self.weights), None, None
        codes, scales, factor = self.quantized
        return (codes.view(codes_as or codes.dtype),) * len(self.weights), scales, factor

    def biases_or(self, stand_in: Tensor) -> tuple[Tensor, ...]:
        """Triton 3.6 cannot pass on a tuple that holds None."""
        return tuple(stand_in if bias is None else bias for bias in self.biases)


class GemvConfig(NamedTuple):
    block_n: int  # rows of each weight, in a program
    ahead: int  # blocks in flight
    num_warps: int


def gemv_config(width: int, bits: int, gated: bool) -> GemvConfig:
    """A thread reads 16 bytes of each row in a block, and holds about 256 bytes. Many unrolled blocks would spill."""
    run = 128 // bits
    threads = next_power_of_two(width) // run  # that one block would take
    num_warps = max(1, min(4, threads // 32), threads // (32 * (4 if bits == 4 else 8 if bits == 8 else 16)))
    block_k = 32 * run * num_warps
    ahead = min(-(-width // block_k), 2 if bits < 16 else 4)
    return GemvConfig(max(4 if bits == 4 else 1, 16 // next_power_of_two(ahead) // (1 + gated)), ahead, num_warps)


def int4_config(width: int) -> tuple[int, int | None]:
    """The warps, each of which takes 1024 columns at a time, and the most registers that a thread may have."""
    return (8, 128) if width > 8192 else (min(max(1, next_power_of_two(width) // 1024), 4), None)


def suits_int4_gemv(x: Tensor, norm: Norm, layers: Layers) -> bool:
    vectors = [x] if norm.weight is None else [x, norm.weight]
    return (
        (layers.bits, len(x), x.shape[1] % 8) == (4, 1, 0)
        and (norm.kind != "layer" and norm.bias is None)
        and all(each.dtype == torch.bfloat16 and each.data_ptr() % 16 == 0 for each in vectors)
        and supports_pdl(x.device)
    )


def int4_gemv(x: Tensor, norm: Norm, layers: Layers, results: Sequence[Tensor], is_settled: bool) -> None:
    from ceiling_scout.kernels.ops.gemv import int4_kernel

    num_warps, max_registers = int4_config(x.shape[1])
    int4_kernel.int4_gemv[(sum(layers.sizes) // QUANTIZED_TILE,)](
        x, *layers.operands(), layers.biases_or(x), tuple(results), layers.sizes, norm.weight, layers.residual,
        norm.eps, int(is_settled), x.shape[1], bool(norm.kind), layers.biased, layers.activation, layers.gated,
        num_warps, num_warps=num_warps, maxnreg=max_registers, **pdl_options(supports_pdl(x.device)),
    )  # fmt: skip


def gemv(x: Tensor, norm: Norm, layers: Layers, results: Sequence[Tensor], is_settled: bool) -> None:
    from ceiling_scout.kernels.ops.gemv import kernel

    (rows, width), sizes = x.shape, layers.sizes
    config = gemv_config(width, layers.bits, layers.gated)
    kernel.gemv[sum(-(-size // config.block_n) for size in sizes[: len(results)]), rows](
        x, *layers.operands(torch.int32), layers.biases_or(x), tuple(results), sizes, norm.weight, norm.bias,
        layers.residual, norm.eps, int(is_settled), width, layers.bits, norm.kind, layers.biased, layers.activation,
        layers.gated, config.block_n, 32 * config.num_warps, config.ahead, num_warps=config.num_warps,
        **pdl_options(supports_pdl(x.device)),
    )  # fmt: skip


class SkinnyConfig(NamedTuple):
    block_m: int
    block_n: int  # rows of the weights in a program, a gate's partners included
    block_k: int
    num_stages: int
    splits: int
    lines: int  # of each row, prefetched


def skinny_config(rows: int, outputs: int, width: int, bits: int, device: torch.device) -> SkinnyConfig:
    """One program for each SM, or two where each still has a long way along K."""
    block_m, block_k = max(16, next_power_of_two(rows)), 128 if bits < 16 or supports_pdl(device) else 64
    tiles, steps, sms = -(-outputs // 64), -(-width // block_k), num_sms(device)
    splits = max(1, sms // tiles)
    if bits < 16:  # a step is so few bytes that more programs must be in flight
        splits = max(1, min((2 if block_m == 64 else bits) * sms // tiles, steps // 4))
    elif tiles <= sms and (steps >= 16 * splits if block_m == 64 else splits > 1 and steps > 16 * splits):
        splits *= 2
    num_stages = (4 if block_m == 64 else 6) if bits == 4 else 3 if block_m == 64 else 4
    return SkinnyConfig(block_m, 64, block_k, num_stages, min(splits, steps, _MAX_SPLITS), 8 * (bits == 16 < block_m))


def skinny_gemm(x: Tensor, layers: Layers, results: Sequence[Tensor]) -> None:
    from ceiling_scout.kernels.ops.gemv import skinny_kernel

    (rows, width), sizes = x.shape, layers.sizes
    config = skinny_config(rows, sum(sizes), width, layers.bits, x.device)
    tiles = sum(-(-size * (1 + layers.gated) // config.block_n) for size in sizes[: len(results)])
    partials = x.new_empty(
        tiles * config.splits * rows * config.block_n if config.splits > 1 else 1, dtype=torch.float32
    )
    skinny_kernel.skinny_gemm[tiles, config.splits](
        x, *layers.operands(), layers.biases_or(x), tuple(results), sizes, layers.residual, partials,
        counters_on(x.device), rows, width, layers.bits, layers.biased, layers.activation, layers.gated, config.block_m,
        config.block_n, config.block_k, config.lines, _MAX_SPLITS, num_stages=config.num_stages,
        **pdl_options(supports_pdl(x.device)),
    )  # fmt: skip


def normalized(x: Tensor, norm: Norm) -> Tensor:
    """For many rows, a launch of its own takes less time than a norm within each tile of the GEMM."""
    from ceiling_scout.kernels.ops.gemv.layers_kernel import normalize_rows

    if not norm.kind:
        return x
    y, (rows, width) = torch.empty_like(x), x.shape
    normalize_rows[(rows,)](
        x, norm.weight, norm.bias, y, norm.eps, width, norm.kind,
        num_warps=max(1, min(16, next_power_of_two(width) // 512)), **pdl_options(supports_pdl(x.device)),
    )  # fmt: skip
    return y


def add_or_gate(a: Tensor, b: Tensor, activation: str) -> Tensor:
    """`activation(a) * b`, or with none `a + b`, for dense tensors alike."""
    from ceiling_scout.kernels.ops.gemv import layers_kernel

    y, count = torch.empty_like(a), a.numel()
    layers_kernel.add_or_gate[(-(-count // 256),)](
        a, b, y, count, activation, 256, **pdl_options(supports_pdl(a.device))
    )
    return y
