"""The launches of `kernel.py`, on dense 16-bit matrices."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.device import next_power_of_two, num_sms


class Config(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    programs_per_sm: int


# The best on Hopper. They are not tuned at run time, since one kernel works in place.
CONFIGS = {
    "down": Config(64, 128, 4, 3, 1),
    "down backward": Config(64, 128, 8, 3, 1),
    "up": Config(64, 128, 4, 2, 4),
    "up backward": Config(64, 128, 4, 3, 2),
    "gated": Config(32, 64, 2, 3, 6),
    "gated backward": Config(32, 64, 2, 3, 4),
}
MAX_NARROW_PARTS, NARROW_TILE = 128, 8192  # the most parts that a program loads at once, and as how many values
WIDE_TILE = 8, 512  # parts and values


class Dropout(NamedTuple):
    """Of the adapters' inputs. The first adapter takes the random stream of this number, and each other the next."""

    seed: Tensor | None = None
    stream: int = 0
    rate: float = 0.0

    @property
    def threshold(self) -> int:
        return round(self.rate * 2**16)


class _Grid(NamedTuple):
    blocks: list[int]  # of each matrix's columns
    splits: int  # of the rows
    options: dict[str, Any]

    def launch(self, kernel: Any, *args: Any) -> None:
        kernel[(sum(self.blocks), self.splits)](*args, **self.options)


@functools.cache
def _has_little_shared_memory(device: torch.device) -> bool:
    properties: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return properties is not None and properties.shared_memory_per_block_optin < 2**17


def _grid(name: str, wides: Sequence[Tensor], rank: int, stacked: int = 1) -> _Grid:
    config = CONFIGS[name]
    blocks, tiles = [-(-each.shape[1] // config.block_n) for each in wides], -(-len(wides[0]) // config.block_m)
    tiles_each = -(-tiles // max(1, config.programs_per_sm * num_sms(wides[0].device) // sum(blocks)))
    options = {"RANK": rank, "BLOCK_R": max(16, next_power_of_two(stacked * rank))}
    is_wide = options["BLOCK_R"] > (64 if stacked > 1 else 16)
    stages = max(1, config.num_stages - is_wide - _has_little_shared_memory(wides[0].device))
    options |= {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "STAGES": stages}
    return _Grid(blocks, -(-tiles // tiles_each), options | {"num_warps": config.num_warps})


Sums = list[tuple[Tensor, Tensor]]  # parts, and the tensor that is to get their sum


def add_up(sums: Sums) -> None:
    from ceiling_scout.kernels.ops.lora.kernel import sum_parts

    parts, results = zip(*sums, strict=True)
    most = max((len(each) for each in parts if each.element_size() == 2), default=0)
    narrow_parts = min(MAX_NARROW_PARTS, next_power_of_two(max(16, most)))
    blocks = {2: min(256, NARROW_TILE // narrow_parts), 4: WIDE_TILE[1]}
    programs = sum(-(-result.numel() // blocks[each.element_size()]) for each, result in sums)
    shapes = tuple((16 * len(each), 2 * result.numel()) for each, result in sums)
    sum_parts[(programs,)](parts, results, shapes, narrow_parts, blocks[2], *WIDE_TILE)


def _parts(count: int, result: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return result.new_empty((count, *result.shape), dtype=dtype)


def _narrow_parts(count: int, narrow: Tensor) -> Tensor:
    """In 16 bits: together their roundings come to about one of the sum."""
    return _parts(count, narrow, narrow.dtype)


def dropout_mask(rows: Tensor, dropout: Dropout) -> Tensor:
    from ceiling_scout.kernels.ops.lora.kernel import dropout_mask

    kept, (count, width) = rows.new_empty(rows.shape, dtype=torch.bool), rows.shape
    dropout_mask[(-(-count // 32), -(-width // 128))](
        kept, dropout.seed, dropout.stream, dropout.threshold, count, width, 32, 128
    )
    return kept


def down(x: Tensor, downs: Sequence[Tensor], dropout: Dropout, narrow: Tensor) -> None:
    from ceiling_scout.kernels.ops.lora.kernel import down_products

    grid = _grid("down", [x], len(downs[0]), len(downs))
    parts = _narrow_parts(grid.blocks[0], narrow)
    grid.launch(
        down_products, x, tuple(downs), dropout.seed, None, None, parts, dropout.stream, dropout.threshold, *x.shape
    )
    add_up([(parts, narrow)])


def down_backward(
    grad_narrow: Tensor, x: Tensor, downs: Sequence[Tensor], dropout: Dropout, grad_x: Tensor | None, grad_downs: Tensor
) -> Sums:
    """Fills `grad_x`. The gradients of the `downs` lie one above the other."""
    from ceiling_scout.kernels.ops.lora.kernel import down_products

    grid = _grid("down backward", [x], len(downs[0]), len(downs))
    parts = _parts(grid.splits, grad_downs)
    grid.launch(
        down_products, x, tuple(downs), dropout.seed, grad_narrow, grad_x, parts, dropout.stream, dropout.threshold,
        *x.shape,
    )  # fmt: skip
    return [(parts, grad_downs)]


def up(
    narrow: Tensor, ups: Sequence[Tensor], scales: Sequence[float], biases: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    from ceiling_scout.kernels.ops.lora.kernel import up_products

    _grid("up", results, narrow.shape[2]).launch(
        up_products, tuple(results), tuple(ups), tuple(biases) or None, narrow, None, None, tuple(map(len, ups)),
        tuple(scales), narrow.shape[1],
    )  # fmt: skip


def up_backward(
    grads: Sequence[Tensor], narrow: Tensor, ups: Sequence[Tensor], scales: Sequence[float], grad_narrow: Tensor,
    grad_ups: Sequence[Tensor],
) -> Sums:  # fmt: skip
    from ceiling_scout.kernels.ops.lora.kernel import up_products

    grid = _grid("up backward", grads, narrow.shape[2])
    narrow_parts = tuple(map(_narrow_parts, grid.blocks, grad_narrow))
    up_parts = tuple(_parts(grid.splits, each) for each in grad_ups)
    grid.launch(
        up_products, tuple(grads), tuple(ups), None, narrow, narrow_parts, up_parts, tuple(map(len, ups)),
        tuple(scales), narrow.shape[1],
    )  # fmt: skip
    return [*zip(narrow_parts, grad_narrow, strict=True), *zip(up_parts, grad_ups, strict=True)]


class Gate(NamedTuple):
    """`activation(gate) * value`, between the adapters of those two and that of the layer which reads it."""

    factors: Sequence[Tensor]  # without their adapters' updates
    narrow: Tensor
    ups: Sequence[Tensor]
    scales: Sequence[float]
    activation: str
    down: Tensor
    dropout: Dropout

    def forward(self, narrow: Tensor) -> Tensor:
        """Returns the product, and fills the last adapter's `narrow`."""
        hidden, grid = torch.empty_like(self.factors[0]), _grid("gated", self.factors[:1], len(self.down))
        parts = _narrow_parts(grid.blocks[0], narrow)
        self._launch(grid, hidden, None, None, (parts,), None, None)
        add_up([(parts, narrow)])
        return hidden

    def backward(
        self, grad_hidden: Tensor, grad_last: Tensor, grad_narrow: Tensor, grad_ups: Sequence[Tensor], grad_down: Tensor
    ) -> tuple[tuple[Tensor, Tensor], Sums]:
        """From the gradients of what `forward` gives, those of the factors. `grad_hidden` is used up."""
        grads, grid = (
            (grad_hidden, torch.empty_like(grad_hidden)),
            _grid("gated backward", [grad_hidden], len(self.down)),
        )
        narrow_parts = tuple(_narrow_parts(grid.blocks[0], each) for each in grad_narrow)
        *up_parts, down_parts = (_parts(grid.splits, each) for each in (*grad_ups, grad_down))
        self._launch(grid, grad_hidden, grad_last, grads, narrow_parts, tuple(up_parts), down_parts)
        parts, results = (*narrow_parts, *up_parts, down_parts), (*grad_narrow, *grad_ups, grad_down)
        return grads, list(zip(parts, results, strict=True))

    def _launch(self, grid: _Grid, hidden: Tensor, *rest: Any) -> None:
        from ceiling_scout.kernels.ops.lora.kernel import gated_products

        grid.launch(
            gated_products, tuple(self.factors), tuple(self.ups), self.narrow, self.down, self.dropout.seed, hidden,
            *rest, tuple(self.scales), self.dropout.stream, self.dropout.threshold, *hidden.shape, self.activation,
        )  # fmt: skip
