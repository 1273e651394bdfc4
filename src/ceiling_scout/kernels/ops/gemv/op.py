"""Linear layers on a few rows, as in decoding, where the time is that of reading the weights once."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.kernels.common.activations import ACTIVATIONS
from ceiling_scout.kernels.ops.fp8_linear.op import fp8_linear
from ceiling_scout.kernels.ops.gated_act.op import gated_act
from ceiling_scout.kernels.ops.gemv import launch
from ceiling_scout.kernels.ops.gemv.launch import Layers, Norm
from ceiling_scout.kernels.ops.norm.op import reference as norm_reference
from ceiling_scout.kernels.ops.weight_only.op import int4_linear
from ceiling_scout.kernels.quant.layout import FP8_BLOCKS, QuantizedWeight
from ceiling_scout.kernels.runtime.device import as_contiguous, can_launch, is_tma_aligned
from ceiling_scout.kernels.runtime.library import define_op, needs_grad

MAX_ROWS = catalog.GEMV.max_rows
MAX_WEIGHTS = 4  # as a gated delta layer has on one input
MAX_WIDTH = catalog.GEMV.max_width
MAX_GEMV_ROWS = 2  # for weights that the tensor-core kernel does not take. Each row reads them again
QUANTIZED_LINEARS: dict[str, Any] = {"int4": int4_linear, FP8_BLOCKS: fp8_linear}


def fused_gemv(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], *, norm: str = "",
    norm_weight: Tensor | None = None, norm_bias: Tensor | None = None, eps: float = 0.0, activation: str = "",
    gated: bool = False, residual: Tensor | None = None, is_settled: bool = False, format: str = "",
    quantized: Sequence[Tensor] = (), max_quantized_rows: int | None = None,
) -> list[Tensor]:  # fmt: skip
    """`activation(linear(norm(x)))` for each weight, with no checks. `norm` is "rms", "layer" or empty.

    If `gated`, there are two weights and one result: the second's output multiplies the first's activation.
    `residual` is added to a lone result. `is_settled` promises a `pdl_fence` since the last write to the weights.
    `quantized` holds the tensors of the weights stacked, in that `format`, and is read in their place.
    """
    operands = [each for each in (x, *biases, residual, *(() if format else weights)) if each is not None]
    settings = (norm, norm_weight, norm_bias, eps, activation, gated, residual)
    usable = (
        can_launch(*operands, norm_weight, norm_bias)
        and all(each.dtype == x.dtype and each.device == x.device for each in operands)
        and all(weight.is_contiguous() for weight in weights)
        and x.shape[-1] <= MAX_WIDTH
        and not needs_grad(*operands, norm_weight, norm_bias)
    )
    if not usable:
        return reference(x, [weight.to(x.dtype) for weight in weights] if format else weights, biases, *settings)
    if format:
        return _quantized_op(x, weights, biases, *settings, is_settled, format, quantized, max_quantized_rows)
    return _op(x, weights, biases, *settings, is_settled)


def reference(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], norm: str, norm_weight: Tensor | None,
    norm_bias: Tensor | None, eps: float, activation: str, gated: bool, residual: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    if norm:
        x, _ = norm_reference(x, None, norm_weight, norm_bias, eps, norm == "rms", "", x.dtype)
    outputs = [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return _epilogue(outputs, activation, gated, residual, lambda gate, up, name: ACTIVATIONS[name](gate) * up)


def _epilogue(outputs: list[Tensor], activation: str, gated: bool, residual: Tensor | None, gate: Any) -> list[Tensor]:
    if gated:
        outputs = [gate(*outputs, activation)]
    elif activation:
        outputs = [ACTIVATIONS[activation](y) for y in outputs]
    return outputs if residual is None else [outputs[0] + residual]


def _allocate(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], norm: str, norm_weight: Tensor | None,
    norm_bias: Tensor | None, eps: float, activation: str, gated: bool, *_: object,
) -> list[Tensor]:  # fmt: skip
    return [x.new_empty((*x.shape[:-1], weight.shape[0])) for weight in (weights[:1] if gated else weights)]


def _launch(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], norm_kind: str, norm_weight: Tensor | None,
    norm_bias: Tensor | None, eps: float, activation: str, gated: bool, residual: Tensor | None,
    is_settled: bool = False, format: str = "", quantized: Sequence[Tensor] = (), max_quantized_rows: int | None = None,
) -> list[Tensor]:  # fmt: skip
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    norm = Norm(norm_kind, as_contiguous(norm_weight), as_contiguous(norm_bias), eps)
    if max_quantized_rows is not None and len(rows) > max_quantized_rows:
        weights, format, quantized = [weight.to(x.dtype) for weight in weights], "", ()
    layers = Layers(weights, list(map(as_contiguous, biases)), activation, gated, as_contiguous(residual), quantized)
    is_skinny = 1 < len(rows) <= MAX_ROWS and x.element_size() == 2 and all(map(is_tma_aligned, weights))
    if not is_skinny and len(rows) > MAX_GEMV_ROWS:
        return _separately(launch.normalized(rows, norm).view(x.shape), layers, format)
    results = _allocate(x, weights, biases, norm_kind, norm_weight, norm_bias, eps, activation, gated)
    if is_skinny:
        launch.skinny_gemm(launch.normalized(rows, norm), layers, results)
    elif launch.suits_int4_gemv(rows, norm, layers):
        launch.int4_gemv(rows, norm, layers, results, is_settled)
    else:
        launch.gemv(rows, norm, layers, results, is_settled)
    return results


def _separately(x: Tensor, layers: Layers, format: str) -> list[Tensor]:
    """Through the library, or the GEMM of the format."""
    with torch.autocast(x.device.type, enabled=False):
        if format:
            stacked = QuantizedWeight(format, (sum(layers.sizes), x.shape[-1]), *layers.quantized)
            parts = QUANTIZED_LINEARS[format](x, stacked).split(layers.sizes, -1)
            outputs = [y if bias is None else y + bias for y, bias in zip(parts, layers.biases, strict=True)]
        else:
            outputs = [F.linear(x, weight, bias) for weight, bias in zip(layers.weights, layers.biases, strict=True)]
        results = _epilogue(outputs, layers.activation, layers.gated, layers.residual, gated_act)
    return [y.clone(memory_format=torch.contiguous_format) if format and len(results) > 1 else y for y in results]


_ARGUMENTS = (
    "Tensor x, Tensor[] weights, Tensor?[] biases, str norm, Tensor? norm_weight, Tensor? norm_bias, float eps, "
    "str activation, bool gated, Tensor? residual"
)
_op = define_op(f"matrix_vector({_ARGUMENTS}, bool is_settled=False) -> Tensor[]", _launch, _allocate)
_quantized_op = define_op(
    f"quantized_matrix_vector({_ARGUMENTS}, bool is_settled, str format, Tensor[] quantized, int? max_quantized_rows) "
    "-> Tensor[]",
    _launch,
    _allocate,
)


def _launch_norm(x: Tensor, kind: str, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return launch.normalized(x.view(-1, x.shape[-1]), Norm(kind, weight, bias, eps)).view(x.shape)


def _like_first(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x)


# Dependent launches, for dense tensors between these layers.
add_or_gate = define_op("add_or_gate(Tensor a, Tensor b, str activation) -> Tensor", launch.add_or_gate, _like_first)
decode_norm = define_op(
    "decode_norm(Tensor x, str kind, Tensor? weight, Tensor? bias, float eps) -> Tensor", _launch_norm, _like_first
)
