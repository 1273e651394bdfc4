import pytest
import torch
from kernel_checks import DTYPES, assert_close_as_eager, assert_matches_eager, compiled_for_hopper, random

from ceiling_scout.kernels.ops.norm_rotary.op import norm_rotary, reference

HALF = DTYPES[-1]


def contenders(cos, sin):
    def with_tables(function):
        return lambda q, k, *weights: function(q, k, *weights, cos, sin, 1e-6, q.dtype)

    return with_tables(norm_rotary), with_tables(reference)


@pytest.mark.parametrize(("size", "tables", "dtype"), [(128, 1, HALF), (32, 2, torch.float32)])
def test_heads_cut_from_one_projection(size, tables, dtype):
    torch.manual_seed(0)
    both = random(2, 37, 7, size, dtype=dtype)
    inputs = [both[:, :, :5], both[:, :, 5:], *(1 + random(size, dtype=HALF, scale=0.3) for _ in range(2))]
    assert_matches_eager(*contenders(random(tables, 37, size), random(tables, 37, size)), inputs)


def test_compiles_for_hopper_with_no_spills():
    kernels = compiled_for_hopper("""
from ceiling_scout.kernels.ops.norm_rotary.op import norm_rotary
q, weight = torch.ones(1, 9, 4, 128, dtype=torch.bfloat16, requires_grad=True), torch.ones(128, requires_grad=True)
results = norm_rotary(q, q, weight, weight, *[torch.ones(1, 9, 128)] * 2, 1e-6, q.dtype)
torch.autograd.backward(results, [q, q])
""")
    assert len(kernels) == 3
    assert all(kernel["spilled_bytes"] == 0 and "ld.global.b16" not in kernel["ptx"] for kernel in kernels)


@pytest.mark.gpu
def test_more_than_two_to_the_31_values():
    length = 2**19 + 5
    q, k = (torch.randn(1, length, heads, 128, device="cuda", dtype=HALF) for heads in (32, 1))
    weight, (cos, sin) = random(128), random(2, 1, length, 128)
    found = norm_rotary(q, k, weight, weight, cos, sin, 1e-6, HALF)[0][:, -9:]
    ends = q[:, -9:], k[:, -9:], weight, weight, cos[:, -9:], sin[:, -9:]
    exact = reference(*(each.double() for each in ends), 1e-6, torch.float64)[0]
    assert_close_as_eager(found, reference(*ends, 1e-6, HALF)[0], exact)
