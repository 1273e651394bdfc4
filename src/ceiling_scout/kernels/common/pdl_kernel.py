"""Programmatic dependent launch (PDL): a kernel starts while the one before it still runs, which hides launch gaps."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_launch_dependents(USE_PDL: tl.constexpr):
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr):
    """Until then a program may write nothing, and read nothing that earlier kernels write."""
    if USE_PDL:
        gdc_wait()


@triton.jit
def fence(USE_PDL: tl.constexpr):
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)


@triton.jit
def prefetch(Lines):
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [Lines], tl.int32, False, 1)


@triton.jit
def prefetch_then_wait(Lines, USE_PDL: tl.constexpr):
    """`Lines` points into each cache line to prefetch. L2 is coherent, so earlier kernels may still write them."""
    if USE_PDL:
        pdl_launch_dependents(USE_PDL)
        prefetch(Lines)
        pdl_wait(USE_PDL)


@triton.jit
def prefetch_vector(Vector, size, USE_PDL: tl.constexpr):
    """A norm's weight or a bias is read after the wait, and must not come from DRAM then."""
    if USE_PDL and Vector is not None:
        for first in range(0, size, 128 * 16):
            prefetch(Vector + tl.minimum(first + tl.arange(0, 128) * 16, size - 1))
