"""A linear layer on FP8 tensor cores: weights scaled in blocks of 128 × 128, activations in groups of 128."""

from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ceiling_scout.compat import torch as private
from ceiling_scout.costs.quantized.elements import E4M3
from ceiling_scout.kernels.common.pdl import supports_pdl
from ceiling_scout.kernels.common.split_k import max_splits, plan_split_k
from ceiling_scout.kernels.quant import quantize
from ceiling_scout.kernels.quant.autograd import check, has_kernel, with_gradients
from ceiling_scout.kernels.quant.layout import BLOCK, FP8_BLOCKS, QuantizedWeight
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.kernels.runtime.device import as_rows, next_power_of_two, num_sms, tma_descriptor
from ceiling_scout.kernels.runtime.gluon_route import GluonRoute
from ceiling_scout.kernels.runtime.launcher import kernels_in, launch_kernel
from ceiling_scout.kernels.runtime.library import define_op, direct

Accumulate = Literal["fp32", "fp16"]

# What each group's largest activation is scaled to. 128 × 448 × 0.875 is under float16's largest, so no sum overflows.
MAX_ACTIVATION = {"fp32": E4M3.largest, "fp16": 0.875}
MAX_FUSED_TOKENS = 64  # each tile of outputs quantizes the tokens again, which is free only while memory is the limit

_KERNELS = "ceiling_scout.kernels.ops.fp8_linear.kernel"
_FP8_CORES = (8, 9)
_LARGE_RESULT = 2**21
_LIBRARY_HAS_BLOCKS = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)


def fp8_linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, accumulate: Accumulate = "fp32"
) -> Tensor:
    """`F.linear` with the weight from `quantize_weight(weight, "fp8-e4m3-block")`. `x` is rounded to FP8 on the way.

    The tensor cores sum each group of 128 products in `accumulate`. The groups are scaled and added in float32.
    """
    check(x, weight, bias, (FP8_BLOCKS,))
    if accumulate not in MAX_ACTIVATION:
        raise ValueError(f"accumulate must be 'fp32' or 'fp16', not {accumulate!r}.")

    def gemm(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        return _direct_op(x, weight.codes, weight.scales, bias, weight.shape[0], accumulate)

    return with_gradients(gemm, x, weight, bias)


def rounded_activations(x: Tensor, accumulate: str = "fp32") -> Tensor:
    """The values that the GEMM really takes, in float32."""
    inputs = x.shape[-1]
    groups = pad(x.float(), (0, -inputs % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = quantize.fitted_scales(groups.abs().amax(-1, keepdim=True), MAX_ACTIVATION[accumulate])
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)[..., :inputs]


def is_supported(x: Tensor) -> bool:
    """Whether the kernel runs, and not the reference."""
    return has_kernel(x, _FP8_CORES)


def reference(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, accumulate: str = "fp32") -> Tensor:
    """It rounds the operands as the kernel does, but not the sums."""
    with torch.autocast(x.device.type, enabled=False):
        y = linear(rounded_activations(x, accumulate), weight.dequantize(), None if bias is None else bias.float())
    return y.to(x.dtype)


class FewTokensConfig(NamedTuple):
    block_n: int
    num_warps: int
    num_stages: int
    programs_per_sm: int


class ManyTokensConfig(NamedTuple):
    route: str
    block_m: int = 256  # tokens in a tile, which has 128 outputs
    num_warps: int = 4
    num_stages: int = 4


def _few_tokens_configs(tokens: int) -> list[FewTokensConfig]:
    wide = [FewTokensConfig(128, 8, 4, 2), FewTokensConfig(128, 8, 4, 1)]
    narrow = [FewTokensConfig(128, 4, 3, 4), FewTokensConfig(128, 4, 3, 2), FewTokensConfig(64, 4, 4, 4)]
    return wide + narrow if tokens > 16 else narrow + wide


def _many_tokens_configs(routes: str, size: str) -> list[ManyTokensConfig]:
    """`routes` is the most that the call allows: "triton", "gluon" or "library"."""
    plain = [ManyTokensConfig("triton", 128, 8), ManyTokensConfig("triton", 64, 4, 3)]
    if routes == "triton":
        return plain
    own = [ManyTokensConfig("gluon")]
    library = [ManyTokensConfig("library")] * (routes == "library")
    return own + library if size == "large" else library + plain + own


_FEW = Autotuner("fp8_linear_few", _few_tokens_configs, __file__)
_MANY = Autotuner("fp8_linear_many", _many_tokens_configs, __file__)
_ROUTE = GluonRoute("fp8_linear", __file__)


def _allocate(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, outputs: int, accumulate: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


def _launch(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, outputs: int, accumulate: str) -> Tensor:
    if not is_supported(x):
        weight = QuantizedWeight(FP8_BLOCKS, (outputs, x.shape[-1]), codes, scales, scales.new_ones(()))
        return reference(x, weight, bias, accumulate).contiguous()
    rows, bias = as_rows(x), None if bias is None else bias.contiguous()
    allocate = partial(_allocate, x, codes, scales, bias, outputs, accumulate)
    if len(rows) <= MAX_FUSED_TOKENS:
        return _few_tokens(rows, codes, scales, bias, allocate(), accumulate)
    is_plain = bias is None and accumulate == "fp32" and x.dtype == torch.bfloat16
    is_whole = len(rows) % 16 == outputs % BLOCK == scales.shape[1] % 4 == 0
    is_32_bit = len(rows) * max(codes.shape[1], outputs) < 2**31
    routes = "library" if is_plain and is_whole and is_32_bit and _LIBRARY_HAS_BLOCKS else "gluon"
    size = "large" if len(rows) * outputs > _LARGE_RESULT else "small"

    def launch(use_gluon: bool) -> Tensor:
        key = (routes if use_gluon else "triton", size)
        return _many_tokens(rows, codes, scales, bias, allocate(), accumulate, key)

    return _ROUTE.run(x.device, (x.dtype, accumulate, bias is None, routes, size), rows.numel() * outputs, launch)


def _few_tokens(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor, accumulate: str) -> Tensor:
    (tokens, inputs), outputs, steps = x.shape, y.shape[-1], scales.shape[1]
    tile_tokens, use_pdl = max(16, next_power_of_two(tokens)), supports_pdl(x.device)

    def run(config: FewTokensConfig) -> None:
        grid, partials, counters = plan_split_k(
            y, -(-outputs // config.block_n), steps, tile_tokens, config.programs_per_sm
        )
        launch_kernel(
            kernels_in(_KERNELS).fp8_gemm_split_k, grid, (x, codes, scales, bias, y, partials, counters),
            x.stride(0), tokens, outputs, inputs, steps, MAX_ACTIVATION[accumulate], accumulate == "fp16", tile_tokens,
            config.block_n, max_splits(tile_tokens), use_pdl, num_warps=config.num_warps, num_stages=config.num_stages,
            **{"launch_pdl": True} if use_pdl else {},
        )  # fmt: skip

    _FEW.run(x.device, (tile_tokens,), run)
    return y


def quantized_activations(x: Tensor, accumulate: str) -> tuple[Tensor, Tensor]:
    """Codes, padded to whole groups, and scales as groups × tokens, padded to whole tiles."""
    from ceiling_scout.kernels.ops.fp8_linear.kernel import fp8_quantize

    (tokens, inputs), steps, tile = x.shape, -(-x.shape[1] // BLOCK), 32
    padded = tokens + -tokens % 256
    codes = x.new_empty((tokens, steps * BLOCK), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((steps, padded), dtype=torch.float32)
    fp8_quantize[(padded // tile * steps,)](
        x, codes, scales, x.stride(0), tokens, padded, inputs, steps, MAX_ACTIVATION[accumulate], tile, num_warps=4
    )
    return codes, scales


def _many_tokens(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor, accumulate: str, key: tuple[str, str]
) -> Tensor:
    from ceiling_scout.kernels.ops.fp8_linear.kernel import fp8_gemm

    x_codes, x_scales = quantized_activations(x, accumulate)
    tokens, outputs, (blocks, steps) = len(x), y.shape[-1], scales.shape
    rest = (scales, bias, y, tokens, x_scales.shape[1], outputs, steps, accumulate == "fp16")

    def run(config: ManyTokensConfig) -> None:
        tiles = -(-tokens // config.block_m) * blocks
        if config.route == "library":
            by_token = x_scales[:, :tokens].contiguous().t()
            private.scaled_mm(x_codes, codes.t(), by_token, scales.t(), out_dtype=y.dtype, out=y.view(tokens, outputs))
        elif config.route == "triton":
            left, right = tma_descriptor(x_codes, [config.block_m, BLOCK]), tma_descriptor(codes, [BLOCK, BLOCK])
            fp8_gemm[(tiles,)](
                left, x_scales, right, *rest, config.block_m, num_warps=config.num_warps, num_stages=config.num_stages
            )
        else:
            from ceiling_scout.kernels.ops.fp8_linear.kernel_sm90 import fp8_gemm_sm90

            fp8_gemm_sm90[(min(tiles, num_sms(x.device)),)](
                tma_descriptor(x_codes, [64, BLOCK], use_gluon=True), x_scales,
                tma_descriptor(codes, [BLOCK, BLOCK], use_gluon=True), *rest, num_warps=config.num_warps,
            )  # fmt: skip

    _MANY.run(x.device, key, run)
    return y


_op = define_op(
    "fp8_linear(Tensor x, Tensor codes, Tensor scales, Tensor? bias, SymInt outputs, str accumulate) -> Tensor",
    _launch,
    _allocate,
)
_direct_op = direct(_op)
