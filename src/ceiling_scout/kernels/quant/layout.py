"""Quantized weights, laid out for the kernels.

A band of 64 rows is cut into steps of 16 words a row, and each step is stored whole. A row's 16 words go to four
threads, and each half of a word holds one code for each of 4 (or, at 8 bits, 2) slots. The column in the step is
`word × 8 × slots + slot × 8 + thread × 2 + half`: the order in which wgmma takes operand A.

The kernels read a code as a bfloat16 that is too small by a power of two. The stored scales make up for most of that,
and one `factor` for the whole matrix makes up for the rest. FP8 blocks need none of this, and are stored plainly.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ceiling_scout.costs.quantized.schemes import SCHEMES
from ceiling_scout.kernels.common.split_k import prepare_counters
from ceiling_scout.kernels.quant import quantize

FP8_BLOCKS = "fp8-e4m3-block"
BLOCK, BAND = 128, 64

_VALUES_AT_ONCE = 2**24  # bounds the memory that quantizing and the reference take
_MAX_WEIGHT = 2.0**100


class Layout(NamedTuple):
    element: str
    moves: tuple[tuple[tuple[int, int], ...], ...]  # for each slot: (shift left, mask), from a half word to bfloat16
    shrink: int  # the bfloat16 is the code's value over 2 to this power

    @property
    def step(self) -> int:
        return 32 * len(self.moves)


_INT4 = Layout("int4", tuple(((-4 * slot, 0x000F),) for slot in range(4)), 133)
_E2M1 = Layout("e2m1", (((0, 0x81C0),), ((3, 0x81C0),), ((6, 0x81C0),), ((1, 0x8000), (-5, 0x100), (-4, 0xC0))), 126)
_E4M3 = Layout("e4m3", (((0, 0x87F0),), ((1, 0x8000), (-3, 0x700), (4, 0xF0))), 120)
_E5M2 = Layout("e5m2", (((0, 0x8FE0),), ((1, 0x8000), (-2, 0xC00), (5, 0x3E0))), 112)
LAYOUTS = {"int4": _INT4, "nvfp4": _E2M1} | {
    f"{name}-{rule}": layout
    for name, layout in (("mxfp4", _E2M1), ("mxfp8-e4m3", _E4M3), ("mxfp8-e5m2", _E5M2))
    for rule in ("ocp", "up")
}
FORMATS = (*LAYOUTS, FP8_BLOCKS)


def group_of(format: str) -> int:
    """How many of a row's values share a scale."""
    return SCHEMES[format].group[1] or 0


class QuantizedWeight(NamedTuple):
    """Made by `quantize_weight`. The tensors' layout is private to one version, so do not save them."""

    format: str
    shape: tuple[int, int]  # outputs, inputs
    codes: Tensor
    scales: Tensor
    factor: Tensor

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.factor.nbytes

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        return QuantizedWeight(self.format, self.shape, *(tensor.to(device) for tensor in self[2:]))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """In plain PyTorch."""
        if self.format == FP8_BLOCKS:
            blocks = self.codes.view(len(self.scales), BLOCK, -1, BLOCK).float() * self.scales[:, None, :, None]
            matrix = blocks.view(self.codes.shape).to(dtype)
        else:
            bands = max(1, _VALUES_AT_ONCE // (BAND * self.shape[1]))
            parts = zip(self.codes.split(bands), self.scales.split(bands), strict=True)
            matrix = torch.cat([_unpacked(*part, self.factor, self.format).to(dtype) for part in parts])
        return matrix[: self.shape[0], : self.shape[1]]


@torch.no_grad()
def quantize_weight(weight: Tensor, format: str, importance: Tensor | None = None) -> QuantizedWeight:
    """Round a matrix of outputs × inputs to a format of `ceiling-scout weights --formats`, and pack it.

    For `int4`, `importance` is the mean square of each input. The large inputs' weights are then rounded more closely.
    """
    if format not in FORMATS:
        raise ValueError(f"No kernel takes the format {format!r}. Choose from: {', '.join(FORMATS)}.")
    if weight.ndim != 2 or not weight.numel() or not weight.is_floating_point() or weight.element_size() < 2:
        raise ValueError(
            f"weight must be a matrix of 16-bit or wider floats, not {weight.dtype} {tuple(weight.shape)}."
        )
    amax = torch.stack(weight.aminmax()).abs().max().float()
    if not amax < _MAX_WEIGHT:
        raise ValueError(f"weight must be finite and under 2^100, but its largest magnitude is {amax.item()}.")
    if importance is not None:
        importance = _padded_importance(importance, weight, format)
    prepare_counters(weight.device)
    height, width = (BLOCK, BLOCK) if format == FP8_BLOCKS else (BAND, LAYOUTS[format].step)
    factor, parts = _factor(amax, format), []
    for rows in weight.split(height * max(1, _VALUES_AT_ONCE // (height * weight.shape[1]))):
        edges = (0, -rows.shape[1] % width, 0, -len(rows) % height)  # repeating the edge changes no group's range
        whole = pad(rows[None].float(), edges, "replicate")[0].contiguous()
        groups = quantize.quantize_groups(whole, format, amax, importance)
        if format == FP8_BLOCKS:
            parts.append((groups.codes, groups.scales))
        else:
            parts.append((_packed_codes(groups.codes, format), _packed_scales(groups, factor, format)))
    codes, scales = (torch.cat(tensors).contiguous() for tensors in zip(*parts, strict=True))
    codes = codes.view(torch.float8_e4m3fn) if format == FP8_BLOCKS else codes
    return QuantizedWeight(format, (weight.shape[0], weight.shape[1]), codes, scales, factor)


def _padded_importance(importance: Tensor, weight: Tensor, format: str) -> Tensor:
    """No input counts for nothing: other data may use it."""
    if (
        format != "int4"
        or importance.shape != weight.shape[1:]
        or not (importance.isfinite() & (importance >= 0)).all()
    ):
        raise ValueError(f"importance is for int4, and must be {weight.shape[1]} finite values, none negative.")
    relative = (importance.double() / importance.max().double()).nan_to_num().to(weight.device, torch.float32)
    return pad(relative, (0, -len(relative) % group_of(format))) + (relative.median() / 100).clamp_min(1e-12)


def _factor(amax: Tensor, format: str) -> Tensor:
    """Chosen so that the largest stored scale is near the top of bfloat16's range."""
    if format == FP8_BLOCKS:
        return torch.ones_like(amax)
    if format == "nvfp4":
        return quantize.nvfp4_outer_scale(amax) * 2.0**8
    amax = amax.clamp_min(1 / _MAX_WEIGHT)
    if format == "int4":
        return ((amax.view(torch.int32) & 0x7F800000) + (5 << 23)).view(torch.float32)
    return quantize.mx_scales(amax, format)


def _shifted(bits: Tensor, left: int) -> Tensor:
    return bits << left if left >= 0 else bits >> -left


def _packed_codes(codes: Tensor, format: str) -> Tensor:
    layout, bits = LAYOUTS[format], codes.int()
    if format != "int4":
        element = quantize.element_of(format)
        sign = element.exponent_bits + element.mantissa_bits
        bits = (bits >> sign << 15) | ((bits & ((1 << sign) - 1)) << (7 - element.mantissa_bits))
    bits = bits.view(len(codes) // BAND, BAND, -1, 4, len(layout.moves), 4, 2)  # ..., step, word, slot, thread, half
    halves = torch.zeros_like(bits[:, :, :, :, 0])
    for slot, moves in enumerate(layout.moves):
        for shift, mask in moves:
            halves |= _shifted(bits[:, :, :, :, slot] & mask, -shift)
    return (halves[..., 0] | (halves[..., 1] << 16)).permute(0, 2, 1, 4, 3).flatten(3)


def _packed_scales(groups: quantize.Groups, factor: Tensor, format: str) -> Tensor:
    """Band, step, word, row. A word is INT4's scale and offset, or else a byte for each of a thread's words."""
    layout, rows = LAYOUTS[format], len(groups.scales)
    if groups.offsets is not None:
        both = torch.stack([groups.scales.double() * 2.0 ** (layout.shrink - 4), groups.offsets.double()], -1)
        words = (both / factor.double()).bfloat16().view(torch.int32)
    elif format == "nvfp4":  # five bits of exponent, so that no scale is subnormal
        codes = ((groups.scales * 2.0 ** (layout.shrink - 8)).view(torch.int32) >> 20) & 0xFF
        words = codes.to(torch.uint8).view(rows, -1, 4, 2).transpose(2, 3).contiguous().view(torch.int32)[..., 0]
    else:
        exponents = torch.frexp(groups.scales)[1] - torch.frexp(factor)[1] + layout.shrink + 127
        codes = exponents.clamp(0, 254).to(torch.uint8).view(rows, -1, layout.step // 32)
        words = pad(codes, (0, 4 - codes.shape[2])).contiguous().view(torch.int32)
    return words.view(rows // BAND, BAND, *words.shape[1:]).permute(0, 2, 3, 1)


def _as_float(bfloat16_bits: Tensor) -> Tensor:
    return (bfloat16_bits << 16).view(torch.float32)


def _unpacked(codes: Tensor, scales: Tensor, factor: Tensor, format: str) -> Tensor:
    layout, rows = LAYOUTS[format], len(codes) * BAND
    halves = torch.stack([codes, codes >> 16], -1).unflatten(3, (4, 4)).permute(0, 2, 1, 4, 3, 5)
    pieces = ((_shifted(halves, shift) & mask for shift, mask in moves) for moves in layout.moves)
    slots = [functools.reduce(torch.bitwise_or, each) for each in pieces]
    values = _as_float(torch.stack(slots, 4)).view(rows, -1, group_of(format))
    words = scales.permute(0, 3, 1, 2).reshape(rows, -1, scales.shape[2])
    if format == "int4":
        return ((values * (_as_float(words) * 16) + _as_float(words >> 16)) * factor).flatten(1)
    groups = torch.stack([(words >> 8 * byte) & 0xFF for byte in range(layout.step // 32)], 2).view(rows, -1, 1)
    if format == "nvfp4":  # the two levels are multiplied first, as the format's definition rounds them
        inner = _as_float((groups << 4) + 0x7000) * 2.0**-layout.shrink
        return (values * 2.0**layout.shrink * (inner * factor)).flatten(1)
    return (values * _as_float(groups << 7) * factor).flatten(1)
