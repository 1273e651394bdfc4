"""The kernel behind `linear_act` and `gated_linear`: its variants, and which of them suits a shape.

The rates and fixed costs are fitted to 16 shapes timed on an H100.
"""

import functools
import math
from typing import NamedTuple

from ceiling_scout import catalog
from ceiling_scout.costs.gemm import gemm_flops

BLOCK_M = 128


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
LIBRARY_FLOPS_PER_US, LIBRARY_FIXED_US = 6.05e6, 4.5
LIBRARY_STORE_K = 130  # it pauses to store each tile, for as long as this much more k would take
PASS_VALUES_PER_US, PASS_FIXED_US = 1.5e6, 1.2  # of an elementwise kernel, reading or writing 16-bit values
MIN_GAIN = 1.03


@functools.lru_cache(maxsize=4096)
def best_tiling(epilogue: Epilogue, m: int, n: int, k: int, sms: int, library_fuses: bool) -> Tiling | None:
    """None where the library should be as fast. `library_fuses` says that it has this activation as an epilogue."""
    gemms = 1 + epilogue.gated
    if not (catalog.GATED_LINEAR if epilogue.gated else catalog.LINEAR_ACT).accepts(rows=m, width=k, outputs=n):
        return None

    def time_us(tiling: Tiling) -> float:
        pairs = math.ceil(m / (2 * BLOCK_M)) * math.ceil(gemms * n / tiling.block_n)
        waves = math.ceil(pairs / (sms // 2))
        return tiling.fixed_us + waves * gemm_flops(BLOCK_M, tiling.block_n, k) / tiling.flops_per_us

    best = NARROW if epilogue.adds_residual else min(TILINGS, key=time_us)  # the wide one has no registers left
    library_us = gemms * (LIBRARY_FIXED_US + gemm_flops(m, n, k + LIBRARY_STORE_K) / LIBRARY_FLOPS_PER_US / sms)
    if passes := _passes_saved(epilogue, library_fuses):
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
