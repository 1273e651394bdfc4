"""How long eager PyTorch's kernel for a call takes. Each constant belongs to a kind of kernel, none to a model.

The constants were read off H100 traces and kernel timings; `docs/speed.md` has the resulting errors.
"""

from ceiling_scout import catalog
from ceiling_scout.costs import count, element_bytes, number_format
from ceiling_scout.costs.cost import Attention, Conv, Cost
from ceiling_scout.hardware.gpus import Gpu
from ceiling_scout.hardware.roofs import Roofs
from ceiling_scout.schema.calls import Call, Tensor

# What a kernel takes however little it has to do.
LATENCY_US = 1.7
_LATENCY_US_OF = {"gemm": 3.0, "conv": 4.0, "attention": 8.0, "norm": 4.0, "reduction": 3.0}

# Shares of the roof.
GEMM_SHARE = 0.92
FP32_GEMM_SHARE = 0.75
FP32_ATTENTION_SHARE = 0.55
CONV_MEMORY_SHARE = 0.45  # cuDNN converts layouts in passes of their own, so this time adds to the implicit GEMM's

# Cards on which the best published 16-bit GEMM falls short of the usual roof, and its share of their peak.
_BEST_SHARE_OF_PEAK = {"MI300X": 0.51, "L4": 0.59, "T4": 0.66, "L40S": 0.74}

# With rows that are not a multiple of 16 bytes, cuBLAS falls back to kernels that load one element at a time.
UNALIGNED_TFLOPS_PER_SM = 0.8

# Attention's work on each score besides the GEMMs, in picoseconds on one SM.
SOFTMAX_PS, SOFTMAX_BACKWARD_PS, DROPOUT_PS, MASK_PS = 37, 160, 105, 65
ATTENTION_TILE = 128

# Kernels that are held back by their own instructions before they are by memory: GB/s of least bytes on one SM.
_GB_PER_S_PER_SM = {
    "strided elementwise": 12.5,
    "strided copy": 9.5,
    "converting copy": 18.0,
    "cat": 7.5,
    "row reduction": 19.0,
    "column reduction": 9.0,
    "softmax": 12.0,
    "softmax backward": 16.5,
    "norm": 10.5,
    "norm backward": 5.5,
    "training batch norm": 3.0,
    "pool": 8.5,
    "pool backward": 3.0,
    "gather-scatter backward": 7.0,
    "optimizer": 18.0,
}


def kernel_us(call: Call, rate_format: str, roofs: Roofs, gpu: Gpu) -> float | None:
    """None for an op with no formula. `rate_format` is the number format that a GEMM runs in."""
    cost = count(call)
    if cost is None:
        return None
    latency_us, memory_us = _LATENCY_US_OF.get(cost.family, LATENCY_US), roofs.memory_us(cost.bytes)
    if cost.problem is None:
        per_sm = _GB_PER_S_PER_SM.get(_kind(call, cost))
        return latency_us + max(memory_us, cost.bytes / (per_sm * gpu.sms) / 1e3 if per_sm else 0.0)
    tflops = min(roofs.tflops[rate_format], gpu.tflops[rate_format] * _BEST_SHARE_OF_PEAK.get(gpu.name, 1.0))
    compute_us = cost.flops / tflops / 1e6
    gemm_us = compute_us / (FP32_GEMM_SHARE if rate_format == "fp32" else GEMM_SHARE)
    if isinstance(cost.problem, Conv):
        return latency_us + gemm_us + memory_us / CONV_MEMORY_SHARE
    if isinstance(cost.problem, Attention):
        gemm_us = _attention_us(cost.problem, cost, compute_us, gpu)
    elif not _is_aligned(call, cost):
        gemm_us = max(gemm_us, cost.flops / (UNALIGNED_TFLOPS_PER_SM * gpu.sms) / 1e6)
    return latency_us + max(gemm_us, memory_us / GEMM_SHARE)


def rate_format(call: Call, allows_tf32: bool, gpu: Gpu) -> str:
    cost = count(call)
    if cost is None or cost.problem is None:
        return "fp32"
    written = number_format(cost.dtype)
    may_round = written == "fp32" and allows_tf32 and not isinstance(cost.problem, Attention)
    return "tf32" if may_round and "tf32" in gpu.tflops else written


def _attention_us(problem: Attention, cost: Cost, compute_us: float, gpu: Gpu) -> float:
    scores = problem.batch * problem.heads * problem.query_length * problem.key_length / (2 if problem.causal else 1)
    per_score_ps = SOFTMAX_BACKWARD_PS if problem.backward else SOFTMAX_PS
    per_score_ps += DROPOUT_PS * bool(problem.dropout) + MASK_PS * problem.masked
    share = FP32_ATTENTION_SHARE if cost.dtype == "float32" else 1.0
    diagonal_tiles = (
        min(ATTENTION_TILE / problem.key_length, 1.0) if problem.causal else 0.0
    )  # computed whole, though half is masked
    return (compute_us / share + scores * per_score_ps / gpu.sms / 1e6) * (1 + diagonal_tiles)


def _is_aligned(call: Call, cost: Cost) -> bool:
    matrices = [tensor for tensor in _tensors(call) if len(tensor.shape) > 1 and tensor.strides][-2:]
    rows = [max(matrix.strides[-2:]) for matrix in matrices if matrix.strides] + list(cost.outputs[0].shape[-1:])
    return all(catalog.is_aligned(row, element_bytes(cost.dtype)) for row in rows)


def _kind(call: Call, cost: Cost) -> str:
    tensors = [tensor for tensor in _tensors(call) if tensor.shape]
    backward = "backward" in call.name
    if call.name == "aten::cat":
        return "cat"
    if cost.family in ("elementwise", "copy") and not _is_vectorized(tensors):
        return f"strided {cost.family}"
    if cost.family == "copy" and len({tensor.dtype for tensor in tensors}) > 1:
        return "converting copy"
    if cost.family == "reduction":
        keeps_columns = tensors and cost.outputs and cost.outputs[0].shape[-1:] == tensors[0].shape[-1:]
        return "column reduction" if keeps_columns else "row reduction"
    if "batch_norm" in call.name and (backward or any(arg is True for arg in call.args or ())):
        return "training batch norm"
    return f"{cost.family} backward" if backward else cost.family


def _is_vectorized(tensors: list[Tensor]) -> bool:
    """Torch vectorizes a loop only when all its operands are dense and laid out alike."""
    layouts = {_layout(tensor) for tensor in tensors}
    return len(layouts) <= 1 and all(map(_is_dense, layouts))


def _layout(tensor: Tensor) -> tuple[tuple[int, int | None], ...]:
    strides = tensor.strides or (None,) * len(tensor.shape)
    return tuple((size, stride) for size, stride in zip(tensor.shape, strides, strict=True) if size > 1)


def _is_dense(layout: tuple[tuple[int, int | None], ...]) -> bool:
    expected = 1
    for size, stride in sorted(layout, key=lambda axis: axis[1] or 0):
        if stride not in (expected, None):
            return False
        expected *= size
    return True


def _tensors(call: Call) -> list[Tensor]:
    return [arg for arg in call.args or () if isinstance(arg, Tensor)]
