"""The kernel behind `linear_act` and `gated_linear`: its variants, and which of them suits a shape.

The rates and fixed costs are fitted to 40 shapes timed on an H100.
"""

import functools
import math
from typing import NamedTuple

from ceiling_scout import catalog
from ceiling_scout.costs.gemm import gemm_flops

BLOCK_M, BLOCK_K = 128, 64


class Tiling(NamedTuple):
    block_n: int  # of the accumulator; a gated result has half as many
    num_stages: int
    flops_per_us: float  # of one SM
    fixed_us: float  # to start, and to store the last tile

    @property
    def label(self) -> str:
        return f"ping-pong {BLOCK_M}x{self.block_n}"


class Epilogue(NamedTuple):
    """What follows the GEMM. With a tiling, it decides the source."""

    dtype: str
    activation: str | None
    gated: bool = False
    adds_residual: bool = False
    save_preact: bool = False  # for the backward pass
    convolves: bool = False

    @property
    def name(self) -> str:
        return "convolution" if self.convolves else "gated_linear" if self.gated else "linear_act"


WIDE, NARROW = TILINGS = (Tiling(192, 5, 6.05e6, 6.8), Tiling(128, 6, 5.25e6, 5.5))
MEDIUM = Tiling(160, 5, 6.0e6, 6.2)  # for the multiples of 320 that U-Nets have, and fuller waves
LIBRARY_FLOPS_PER_US, LIBRARY_FIXED_US = 6.05e6, 4.5
LIBRARY_STORE_K = 130  # it pauses to store each tile, for as long as this much more k would take
LIBRARY_BIAS_K = 90  # and this much more with a bias
CUDNN_FLOPS_PER_US, CUDNN_FIXED_US = 5.45e6, 5
PASS_VALUES_PER_US, PASS_FIXED_US = 1.5e6, 1.2  # of an elementwise kernel, reading or writing 16-bit values
MIN_GAIN = 1.03


def tilings_of(epilogue: Epilogue) -> tuple[Tiling, ...]:
    """Few, since each is a build."""
    if epilogue.convolves:
        return MEDIUM, NARROW
    if epilogue.adds_residual:
        return (NARROW,)  # the wide one has no registers left
    return TILINGS if epilogue.activation else (WIDE, MEDIUM)


@functools.lru_cache(maxsize=4096)
def best_tiling(
    epilogue: Epilogue, m: int, n: int, k: int, sms: int, library_fuses: bool, addends: int = 0
) -> Tiling | None:
    """None where the library should be as fast. `library_fuses` says that it has this activation as an epilogue.

    `addends` counts the bias and a convolution's residual.
    """
    gemms = 1 + epilogue.gated
    if not (catalog.GATED_LINEAR if epilogue.gated else catalog.LINEAR_ACT).accepts(rows=m, width=k, outputs=n):
        return None

    def time_us(tiling: Tiling) -> float:
        pairs = math.ceil(m / (2 * BLOCK_M)) * math.ceil(gemms * n / tiling.block_n)
        waves = math.ceil(pairs / (sms // 2))
        return tiling.fixed_us + waves * gemm_flops(BLOCK_M, tiling.block_n, k) / tiling.flops_per_us

    best = min(tilings_of(epilogue), key=time_us)
    if epilogue.convolves:
        library_us, passes = CUDNN_FIXED_US + gemm_flops(m, n, k) / CUDNN_FLOPS_PER_US / sms, addends and addends + 1.0
    else:
        depth = k + LIBRARY_STORE_K + LIBRARY_BIAS_K * (addends and not epilogue.activation)
        library_us = gemms * (LIBRARY_FIXED_US + gemm_flops(m, n, depth) / LIBRARY_FLOPS_PER_US / sms)
        passes = _passes_saved(epilogue, library_fuses)
    if passes:
        library_us += PASS_FIXED_US + passes * m * n / PASS_VALUES_PER_US
    return best if MIN_GAIN * time_us(best) < library_us else None


def _passes_saved(epilogue: Epilogue, library_fuses: bool) -> float:
    """Reads and writes of a matrix of the result's size that the library's route makes, less what ours cannot hide."""
    if epilogue.gated:
        return 2 if epilogue.save_preact else 3
    if epilogue.activation is None:
        activation = 0.0
    elif library_fuses:
        activation = 0.0 if epilogue.activation == "relu" else 0.5  # its GELU is not free
    else:
        activation = 1 if epilogue.save_preact else 2
    return activation + 1.5 * epilogue.adds_residual
