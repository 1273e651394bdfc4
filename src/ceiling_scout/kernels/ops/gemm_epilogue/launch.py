"""Launch the GEMM behind `linear_act` and `gated_linear`, where it can run and should beat the library."""

import ctypes
import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.compat import torch as private
from ceiling_scout.cutlass import toolchain
from ceiling_scout.cutlass.problems import MAX_DIM
from ceiling_scout.kernels.common.linear_operands import aligned_rows
from ceiling_scout.kernels.ops.gemm_epilogue.heuristic import Epilogue, Tiling, best_tiling, tilings_of
from ceiling_scout.kernels.runtime.device import can_launch, is_hopper, is_tma_aligned, num_sms
from ceiling_scout.utils.errors import ScoutError

DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
BAND = 8  # pairs of tiles, down the result, that share the weight's slices in L2

_MATRIX: list[Any] = [ctypes.c_void_p, ctypes.c_int64]
_ARGUMENTS: list[Any] = _MATRIX * 4 + [ctypes.c_void_p] * 5 + [ctypes.c_int] * 6 + [ctypes.c_void_p] * 2


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor  # the gate's, when gated
    bias: Tensor | None = None
    up_weight: Tensor | None = None
    up_bias: Tensor | None = None
    residual: Tensor | None = None


@functools.cache
def unsupported_reason(device: torch.device) -> str | None:
    if not is_hopper(device):
        return "it needs a Hopper GPU"
    return toolchain.missing_tool()


def is_supported(x: Tensor, *others: Tensor | None) -> bool:
    same_dtype = all(other is None or other.dtype == x.dtype for other in others)
    return x.dtype in DTYPES and same_dtype and can_launch(x, *others)


def tiling_for(
    epilogue: Epilogue, m: int, n: int, k: int, addends: int, device: torch.device, *, for_any_m: bool = False
) -> Tiling | None:
    """None where the library is to do the work. Builds the kernel if need be, and `for_any_m` the other tiling too."""
    if unsupported_reason(device) or not catalog.LINEAR_ACT.accepts(width=k, outputs=n) or max(m, n, k) > MAX_DIM:
        return None
    tiling = best_tiling(epilogue, m, n, k, num_sms(device), bool(addends) and library_fuses(epilogue), addends)
    if tiling and for_any_m:  # side by side, so that no later batch waits ten seconds for nvcc
        with ThreadPoolExecutor() as pool:
            list(pool.map(functools.partial(entry_point, epilogue), tilings_of(epilogue)))
    return tiling if tiling and entry_point(epilogue, tiling) else None


def library_fuses(epilogue: Epilogue) -> bool:
    """Whether cuBLASLt has this epilogue, for a layer with a bias. Its GELU is the tanh form."""
    return epilogue.activation in ("relu", "gelu_tanh") and not epilogue.gated and not epilogue.save_preact


def tiling_for_operands(epilogue: Epilogue, operands: Operands) -> Tiling | None:
    x, (n, k) = operands.x, operands.weight.shape
    if not all(weight is None or is_tma_aligned(weight) for weight in (operands.weight, operands.up_weight)):
        return None  # the library reads a transposed weight with no copy
    return tiling_for(epilogue, x.numel() // k, n, k, operands.bias is not None, x.device)


def launch(epilogue: Epilogue, tiling: Tiling, operands: Operands) -> list[Tensor]:
    """The output, then any saved pre-activations."""
    results = allocate(operands.x, operands.weight, 1 + epilogue.save_preact * (1 + epilogue.gated))
    n, k = operands.weight.shape
    launch_into(results, epilogue, tiling, operands, (operands.x.numel() // k, n, k))
    return results


def launch_into(
    results: list[Tensor], epilogue: Epilogue, tiling: Tiling, operands: Operands, shape: tuple[int, int, int],
    geometry: Any = None,
) -> None:  # fmt: skip
    entry, device = entry_point(epilogue, tiling), operands.x.device
    assert entry is not None
    held = [None if tensor is None else aligned_rows(tensor) for tensor in operands]  # copies must outlive the call
    x, weight, bias, up_weight, up_bias, residual = ((0, 0) if t is None else (t.data_ptr(), t.stride(0)) for t in held)
    outputs = [result.data_ptr() for result in results] + [0] * (3 - len(results))
    where = (device.index or 0, num_sms(device), _current_stream(device))
    if error := entry(
        *x, *weight, *up_weight, *residual, bias[0], up_bias[0], *outputs, *shape, BAND, *where, geometry
    ):
        raise RuntimeError(f"Ceiling Scout's {epilogue.name} failed on {shape}: {error.decode()}.")


def allocate(x: Tensor, weight: Tensor, count: int) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.shape[0])) for _ in range(count)]


@functools.cache
def entry_point(epilogue: Epilogue, tiling: Tiling) -> Callable[..., bytes | None] | None:
    """None, with a warning, if it cannot be built or used."""
    from ceiling_scout.cutlass.building import load
    from ceiling_scout.kernels.ops.gemm_epilogue.source import kernel_build

    try:
        library = load(kernel_build(epilogue, tiling))
        library.driver_is_new_enough.restype = ctypes.c_bool
        if not library.driver_is_new_enough():
            raise ScoutError("The GPU's driver is older than nvcc. Set CUDA_HOME to a toolkit that it supports.")
    except ScoutError as error:
        warnings.warn(f"{epilogue.name} calls the library instead of its own kernel. {error}", stacklevel=2)
        return None
    library.fused_linear.argtypes, library.fused_linear.restype = _ARGUMENTS, ctypes.c_char_p
    return library.fused_linear


def _current_stream(device: torch.device) -> int:
    return private.current_raw_stream(device.index)
