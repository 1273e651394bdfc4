"""The steps of the sorted route, as launches: portable ones, and the same in Gluon for Hopper."""

from typing import NamedTuple

import torch
from torch import Tensor

from ceiling_scout.kernels.common.pdl import pdl_options, supports_pdl
from ceiling_scout.kernels.ops.experts.routing import MAX_TILE, Sorted
from ceiling_scout.kernels.ops.experts.stack import Stack
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.kernels.runtime.device import is_tma_aligned, next_power_of_two, num_sms, tma_descriptor


class Config(NamedTuple):
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


def _gemm_configs(tile: int, value_bytes: int, two_tiles: bool) -> list[Config]:
    if value_bytes == 4:
        return [Config(64, 32, 4, 3), Config(32, 32, 4, 2)]
    if tile == MAX_TILE:
        return [Config(128 if two_tiles else 256, 64, 8, 3), Config(128, 32, 8, 4), Config(64, 32, 4, 3)]
    return [Config(64, 128, 4, 3), Config(32, 256, 4, 3), Config(128, 64, 4, 4), Config(64, 64, 4, 3)]


def _weight_grad_configs(value_bytes: int) -> list[Config]:
    return [Config(128, 64, 8, 3), Config(128, 32, 4, 3)] * (value_bytes == 2) + [Config(64, 32, 4, 2)]


_GEMM = Autotuner("experts_gemm", _gemm_configs, __file__)
_WEIGHT_GRAD = Autotuner("experts_weight_grad", _weight_grad_configs, __file__)


class Portable:
    """`by_token` says that `a` has a row for each token."""

    def __init__(self, order: Sorted, activation: str) -> None:
        self.order, self.activation, self.rows = order, activation, len(order.tokens)
        self.pdl = pdl_options(supports_pdl(order.rows.device))

    def gate(self, x: Tensor, by_token: bool, weight: Stack, hidden: Tensor, preact: Tensor | None) -> None:
        self._gemm("gate", x, weight, hidden, preact, by_token, hidden.shape[1], weight.shape[1] > hidden.shape[1])

    def linear(self, a: Tensor, weight: Stack) -> Tensor:
        out = a.new_empty((self.rows, weight.shape[1]))
        self._gemm("plain", a, weight, out, None, False, weight.shape[1], False)
        return out

    def gate_grad(self, a: Tensor, by_token: bool, weight: Stack, preact: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of `preact`, and that of the scales in parts."""
        out, width = torch.empty_like(preact), weight.shape[1]
        dots = self._gemm("gate_grad", a, weight, out, preact, by_token, width, preact.shape[1] > width)
        assert dots is not None
        return out, dots

    def gather(self, by_token: Tensor, out: Tensor) -> Tensor:
        """For a weight's gradient, whose GEMM would have to gather along K."""
        from ceiling_scout.kernels.ops.experts.kernel import gather_rows

        order, block = self.order, min(2048, next_power_of_two(out.shape[1]))
        gather_rows[(self.rows // 4,)](by_token, out, order.tokens, order.sizes, out.shape[1], order.tile, 4, block)
        return out

    def weight_grad(self, a: Tensor, b: Tensor, experts: int) -> Tensor:
        from ceiling_scout.kernels.ops.experts.kernel import weight_grad

        m, n = a.shape[1], b.shape[1]
        out = a.new_empty((experts, m, n))

        def run(config: Config) -> None:
            side = config.block_n
            weight_grad[(-(-m // side) * -(-n // side), experts)](
                a, b, out, self.order.groups, m, n, _precision(a), side, side, config.block_k,
                num_warps=config.num_warps, num_stages=config.num_stages,
            )  # fmt: skip

        _WEIGHT_GRAD.run(a.device, (a.element_size(),), run)
        return out

    def sum_rows(self, values: Tensor, tokens: int) -> Tensor:
        from ceiling_scout.kernels.ops.experts.kernel import sum_rows

        out, width = values.new_empty((tokens, values.shape[1])), values.shape[1]
        block, top_k = min(1024, next_power_of_two(width)), len(self.order.rows) // tokens
        sum_rows[(tokens, -(-width // block))](values, out, self.order.rows, width, top_k, block, **self.pdl)
        return out

    def sum_dots(self, dots: Tensor, like: Tensor) -> Tensor:
        from ceiling_scout.kernels.ops.experts.kernel import sum_dots

        out = like.new_empty(like.shape)
        sum_dots[(-(-out.numel() // 256),)](dots, out, self.order.rows, out.numel(), self.rows, len(dots), 256)
        return out

    def _gemm(
        self, kind: str, a: Tensor, weight: Stack, out: Tensor, preact: Tensor | None, by_token: bool, n: int,
        gated: bool,
    ) -> Tensor | None:  # fmt: skip
        from ceiling_scout.kernels.ops.experts.kernel import grouped_gemm

        order, pairs = self.order, len(self.order.rows)
        tiles = min(self.rows // order.tile, pairs // order.tile + min(pairs, weight.shape[0]))

        def run(config: Config) -> Tensor | None:
            tiles_n = -(-n // config.block_n)
            dots = order.scales.new_empty((tiles_n, self.rows)) if kind == "gate_grad" else None
            grouped_gemm[(tiles * tiles_n,)](
                a, *weight[:2], weight.bias, out, preact, order.tokens if by_token else None, order.scales, dots,
                order.tile_experts, order.sizes, self.rows, weight.strides[0], kind, n, a.shape[1], *weight.strides[1:],
                gated, self.activation, _precision(a), order.tile, config.block_n, config.block_k,
                num_warps=config.num_warps, num_stages=config.num_stages, **self.pdl,
            )  # fmt: skip
            return dots

        return _GEMM.run(a.device, (order.tile, a.element_size(), kind != "plain"), run)


class Hopper(Portable):
    @staticmethod
    def takes(x: Tensor, gate_up: Stack, down: Stack, tile: int) -> bool:
        _, width, inner = down.shape
        return (
            tile == MAX_TILE
            and gate_up.shape[1] == 2 * inner
            and all(each.addresses is None and each.bias is None for each in (gate_up, down))
            and all(each.is_contiguous() and is_tma_aligned(each) for each in (x, gate_up.base, down.base))
            and width % 128 == 0
            and inner % 64 == 0
            and width >= 1024  # fewer steps could not hide the epilogues
            and inner >= 256
        )

    def gate(self, x: Tensor, by_token: bool, weight: Stack, hidden: Tensor, preact: Tensor | None) -> None:
        n, k = hidden.shape[1], x.shape[1]
        saved = [None, None] if preact is None else [_tiles(half, 128, 64) for half in preact.chunk(2, 1)]
        b = _tiles(weight.base.flatten(0, 1), 128, 64)
        a = x if by_token else _tiles(x, 128, 64)
        self._launch("gate", [a, b, _tiles(hidden, 128, 64), None, *saved], by_token, None, 0, n, k, False)

    def linear(self, a: Tensor, weight: Stack) -> Tensor:
        _, n, k = weight.shape
        out, is_kn = a.new_empty((self.rows, n)), not weight.base.is_contiguous()
        b = _tiles(weight.base.mT.flatten(0, 1), 64, 256) if is_kn else _tiles(weight.base.flatten(0, 1), 256, 64)
        self._launch("plain", [_tiles(a, 128, 64), b, _tiles(out, 128, 64), *[None] * 3], False, None, 0, n, k, is_kn)
        return out

    def gate_grad(self, a: Tensor, by_token: bool, weight: Stack, preact: Tensor) -> tuple[Tensor, Tensor]:
        _, n, k = weight.shape
        out, dots = torch.empty_like(preact), self.order.scales.new_empty((-(-n // 256), self.rows))
        halves = [_tiles(half, 128, 32) for whole in (out, preact) for half in whole.chunk(2, 1)]
        operands = [a if by_token else _tiles(a, 128, 64), _tiles(weight.base.mT.flatten(0, 1), 64, 256), *halves]
        self._launch("gate_grad", operands, by_token, dots, 0, n, k, True)
        return out, dots

    def weight_grad(self, a: Tensor, b: Tensor, experts: int) -> Tensor:
        m, n = a.shape[1], b.shape[1]
        out = a.new_empty((experts, m, n))
        operands = [_tiles(a, 64, 128), _tiles(b, 64, 256), _tiles(out.view(-1, n), 128, 64), *[None] * 3]
        self._launch("weight_grad", operands, False, None, m, n, 0, True, experts)
        return out

    def _launch(
        self, kind: str, operands: list[object], by_token: bool, dots: Tensor | None, m: int, n: int, k: int,
        is_kn: bool, experts: int = 0,
    ) -> None:  # fmt: skip
        from ceiling_scout.kernels.ops.experts.kernel_sm90 import grouped_gemm

        order = self.order
        grouped_gemm[(num_sms(order.rows.device),)](
            *operands, order.tokens if by_token else None, order.scales, dots,
            order.groups if experts else order.tile_experts, order.sizes, self.rows, kind, m, n, k, experts, is_kn,
            self.activation if kind.startswith("gate") else "", num_warps=8,
        )  # fmt: skip


def _tiles(tensor: Tensor, *tile: int) -> object:
    return tma_descriptor(tensor, list(tile), use_gluon=True)


def _precision(a: Tensor) -> str:
    return "tf32" if a.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
