"""The watch over the interpreter catches each fault that it is there for."""

import pytest
import torch
import triton
import triton.language as tl
from kernel_checks import DEVICE

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="it watches Triton's interpreter")


@triton.jit
def copy(X, Y, read_step, write_step):
    lane = tl.arange(0, 4)
    tl.store(Y + tl.program_id(0) * write_step + lane, tl.load(X + tl.program_id(0) * read_step + lane))


@triton.jit
def total(X, Y, count):
    lane = tl.arange(0, 4)
    tl.store(Y, tl.sum(tl.load(X + lane, lane < count)))


@pytest.mark.parametrize(
    ("source", "target", "steps", "fault"),
    [
        (slice(0, 7), slice(16, 24), (4, 4), "outside"),
        (slice(0, 8), slice(16, 23), (4, 4), "outside"),
        (slice(0, 8), slice(16, 24), (4, 3), "writes what another"),
        (slice(0, 8), slice(4, 12), (4, 4), "reads what another"),
        (slice(4, 12), slice(0, 8), (4, 4), "writes what another"),
    ],
)
def test_strays_and_races_fail(source, target, steps, fault):
    memory = torch.zeros(32)
    with pytest.raises(triton.TritonError, match=fault):
        copy[(2,)](memory[source], memory[target], *steps)


def test_masked_out_lanes_hold_junk():
    result = torch.zeros(1)
    total[(1,)](torch.ones(3), result, 3)
    assert result.isnan()
