import pytest
import torch
import triton
import triton.language as tl
from kernel_checks import ON_HOPPER, random

from ceiling_scout.kernels.common.pdl import pdl_fence, pdl_options
from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait
from ceiling_scout.kernels.ops.gemv.op import fused_gemv


@triton.jit
def negate_late(X, USE_PDL: tl.constexpr):
    """Lets the next kernels start a long time before it writes, as a library's may."""
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    for _ in range(20):
        tl.inline_asm_elementwise("nanosleep.u32 10000; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
    Row = X + tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(Row, -tl.load(Row))


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="needs dependent launches")
@pytest.mark.parametrize(("is_settled", "is_fenced"), [(False, False), (True, True), (True, False)])
def test_weights_that_a_running_kernel_writes_are_stale_only_with_a_broken_promise(is_settled, is_fenced):
    x, weight = (random(rows, 1024, dtype=torch.bfloat16) for rows in (1, 64))

    def run():
        negate_late[(len(weight),)](weight, **pdl_options(True))
        if is_fenced:
            pdl_fence(x.device)
        return fused_gemv(x, [weight], [None], is_settled=is_settled)[0]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run()
    graph.replay()
    assert torch.equal(found, fused_gemv(x, [weight], [None])[0]) == (is_fenced or not is_settled)
