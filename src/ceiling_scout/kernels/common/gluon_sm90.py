"""What the kernels in Gluon share. They run on Hopper alone, and not in Triton's interpreter.

TMA loads go through a multi-stage pipeline: load number n fills stage n % STAGES, and completes phase n // STAGES
of that stage's mbarrier.
"""

import functools

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def gluon_descriptor(tensor, tile):
    return TensorDescriptor.from_tensor(tensor, tile, _tile_layout(tensor.dtype, *tile))


@functools.cache  # it takes the host longer than the rest of a descriptor
def _tile_layout(dtype, *tile):
    name = str(dtype).removeprefix("torch.").replace("float8_e4m3fn", "float8e4nv")
    return gl.NVMMASharedLayout.get_default_for(list(tile), getattr(gl, name))


@gluon.constexpr_function
def mma_layout(columns, warps):
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def alloc_smem(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], dtype)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], layout)


@gluon.jit
def alloc_stages(descriptor, STAGES: gl.constexpr):
    return gl.allocate_shared_memory(descriptor.dtype, [STAGES] + descriptor.block_shape, descriptor.layout)  # noqa: RUF005


@gluon.jit
def alloc_mbarriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr = 1):
    mbarriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(mbarriers.index(stage), count=ARRIVALS)
    return mbarriers


@gluon.jit
def invalidate(mbarriers, STAGES: gl.constexpr):
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(mbarriers.index(stage))


@gluon.jit
def wait_stage(mbarriers, step_id, pred=True):
    mbarrier.wait(mbarriers.index(step_id % mbarriers.shape[0]), step_id // mbarriers.shape[0] & 1, pred)


@gluon.jit
def round_now(tile, DTYPE: gl.constexpr):
    """Left to itself, the compiler would sink the rounding to its use, and spill."""
    if DTYPE.is_bf16():
        pairs = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [tile], gl.bfloat16, False, 2)
    else:
        pairs = gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [tile], gl.float16, False, 2)
    return pairs


@gluon.jit
def materialize(values):
    """An optimization barrier: the values are computed here, where the compiler would sink them to their use."""
    PACK: gl.constexpr = 32 // values.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise("", "=r,0", [values], values.dtype, is_pure=False, pack=PACK)


@gluon.jit
def rematerialize(value):
    """An optimization barrier: what depends on the value is rematerialized, not kept live in scarce registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)
