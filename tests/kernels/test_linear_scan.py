import inspect
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, DTYPES, compiled_for_hopper, distance, random, results_and_gradients
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5

from ceiling_scout.costs import count
from ceiling_scout.kernels import gated_delta_rule, mamba2_scan
from ceiling_scout.schema.calls import Call, Tensor

LIMITS = (0.02, 0.5)
SIZES = [(2, 21, 2, 1, 12, 20), (1, 1, 2, 2, 7, 5)]  # batch, length, heads, groups, key_dim, value_dim
GPU_SIZES = [(2, 333, 8, 2, 128, 128), (1, 200, 8, 1, 128, 64), (1, 130, 2, 2, 96, 192), (1, 70, 2, 1, 256, 64)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def delta_inputs(batch, length, heads, groups, key_dim, value_dim, dtype):
    """Slices of one projection, as in a model. The keys have a common part, so that each write undoes earlier ones."""
    widths = [groups * key_dim] * 2 + [heads * value_dim]
    q, k, v = (random(batch, length, sum(widths)) + 0.3).to(dtype).split(widths, -1)
    g = -(2 * random(heads) - 3).exp() * F.softplus(random(batch, length, heads))
    beta, state = random(batch, length, heads, dtype=dtype).sigmoid(), random(batch, heads, key_dim, value_dim) / 4
    return [q.unflatten(-1, (groups, -1)), k.unflatten(-1, (groups, -1)), v.unflatten(-1, (heads, -1)), g, beta, state]


def mamba_inputs(*sizes, dtype):
    C, B, x, g, _, state = delta_inputs(*sizes, dtype)
    A, D, bias = -(2 * random(sizes[2])).exp(), random(sizes[2], dtype=dtype), random(sizes[2], dtype=dtype) - 2
    return [x, random(*g.shape, dtype=dtype), A, B, C, D, bias, state.mT.contiguous()]


delta = partial(gated_delta_rule, l2norm_eps=1e-6)


def mamba(x, *rest, **options):
    wide = torch.promote_types(x.dtype, torch.float32)
    return mamba2_scan(x, *rest, dt_softplus=True, dt_limit=LIMITS, out_dtype=wide, **options)


def eager_delta(q, k, v, g, beta, state):
    q, k = (each.repeat_interleave(v.shape[2] // each.shape[2], 2) for each in (q, k))
    return inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)(q, k, v, g, beta, 64, state, True, True)


def eager_mamba(x, dt, A, B, C, D, bias, state):
    return inspect.unwrap(modeling_mamba2.mamba2_chunk_scan)(x, dt, A, B, C, 64, D, bias, state, True, LIMITS, True)


SCANS = {"delta": (delta, eager_delta, lambda *sizes, dtype: delta_inputs(*sizes, dtype))}
SCANS["mamba"] = (mamba, eager_mamba, mamba_inputs)
each_scan = pytest.mark.parametrize(("ours", "eager", "inputs"), SCANS.values(), ids=SCANS)


def errors(ours, eager, inputs):
    """Relative, of each result and gradient: ours and eager's. Float64 takes our token-by-token reference."""
    expected, seeds = results_and_gradients(eager, inputs)
    exact, found = (
        results_and_gradients(ours, inputs, seeds, widen=True)[0],
        results_and_gradients(ours, inputs, seeds)[0],
    )
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
    return [
        [distance(each, right) / max(right.norm().item(), 1e-30) for each in pair]
        for *pair, right in zip(found, expected, exact, strict=True)
    ]


def assert_close(ours, eager, inputs):
    """Eager widens 16-bit inputs to float32, and is credited with no less than a few roundings of that."""
    for index, (error, eager_error) in enumerate(errors(ours, eager, inputs)):
        assert eager_error < 0.2 and error <= 2 * max(eager_error, 2**-21), (index, error, eager_error)


@each_scan
@pytest.mark.parametrize(("sizes", "dtype"), [(SIZES[0], DTYPES[0]), (SIZES[0], DTYPES[-1]), (SIZES[1], DTYPES[0])])
def test_outputs_and_gradients(ours, eager, inputs, sizes, dtype):
    assert_close(ours, eager, inputs(*sizes, dtype=dtype))


def test_with_no_state_norm_or_time_step_options():
    q, k, v, g, beta, _ = delta_inputs(1, 21, 2, 1, 8, 8, torch.float32)
    x, dt, A, B, C, *_ = mamba_inputs(1, 21, 2, 1, 8, 8, dtype=torch.float32)
    for ours, given in (gated_delta_rule, [q, k / 4, v, g, beta]), (mamba2_scan, [x, dt.abs(), A, B, C]):
        found, seeds = results_and_gradients(ours, given)
        for each, exact in zip(found, results_and_gradients(ours, given, seeds, widen=True)[0], strict=True):
            assert distance(each, exact) <= 2e-6 * exact.norm()


@each_scan
@pytest.mark.parametrize("is_strided", [False, True])
def test_steps_in_place_continue_a_prefill(ours, eager, inputs, is_strided):
    *given, start = inputs(2, 7, 4, 2, 12, 20, dtype=torch.float32)
    whole, final = ours(*given, start)
    state = start.mT.contiguous().mT if is_strided else start.clone()
    for span in slice(0, 5), slice(5, 6), slice(6, 7):
        version = state._version
        out, same = ours(*(each[:, span] if each.ndim > 1 else each for each in given), state, in_place=True)
        assert same is state and state._version > version
        torch.testing.assert_close(out, whole[:, span], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(state, final, atol=1e-5, rtol=1e-5)


def test_no_tokens_leave_the_state():
    *given, state = delta_inputs(1, 0, 2, 2, 8, 8, torch.float32)
    out, final = delta(*given, state)
    assert out.shape == (1, 0, 2, 8) and torch.equal(final, state)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (2, lambda v: v[:, :, :3], "multiple of the first's heads"),
        (3, lambda g: g[..., None], r"g must hold floats of shape \(2, 5, 4\)"),
        (4, lambda beta: beta.long(), "beta must hold floats"),
        (5, lambda state: state.mT, r"state must hold floats of shape \(2, 4, 12, 20\)"),
        (5, lambda state: None, "in_place needs a state"),
    ],
)
def test_invalid_input_is_named(index, change, message):
    given = delta_inputs(2, 5, 4, 2, 12, 20, torch.float32)
    given[index] = change(given[index])
    with pytest.raises(ValueError, match=message):
        delta(*given, in_place=True)


def test_its_work_is_counted():
    q, v, g = Tensor((1, 10, 2, 8), "bfloat16"), Tensor((1, 10, 4, 16), "bfloat16"), Tensor((1, 10, 4), "float32")
    cost = count(Call("ceiling_scout::linear_scan", (q, q, v, g, g, None, None, None, None)))
    assert (cost.flops, cost.bytes) == (6 * 40 * 8 * 16, 2 * (320 + 1280 + 160) + 4 * 4 * 8 * 16)


def test_compiles_for_hopper_to_wgmma():
    kernels = compiled_for_hopper("""
from ceiling_scout.kernels import gated_delta_rule
from ceiling_scout.kernels.ops.linear_scan import launch
launch.is_hopper = lambda device: True
q, g = torch.ones(1, 80, 2, 128, dtype=torch.bfloat16), torch.ones(1, 80, 2)
gated_delta_rule(q, q, q, g, g, l2norm_eps=1e-6)
""")
    assert [kernel["name"] for kernel in kernels] == ["scan_prepare", "scan_forward"]
    assert all("wgmma" in kernel["ptx"] and kernel["spilled_bytes"] == 0 for kernel in kernels)
    assert kernels[1]["shared_bytes"] <= 227 * 1024


@pytest.mark.gpu
@each_scan
@pytest.mark.parametrize("sizes", GPU_SIZES, ids=str)
def test_the_sizes_of_real_models(ours, eager, inputs, sizes):
    assert_close(ours, eager, inputs(*sizes, dtype=torch.bfloat16))


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    v = torch.randn(2**5 + 1, 2**13, 64, 128, device=DEVICE, dtype=torch.bfloat16)
    q, g = v[:, :, :16], -torch.rand(v.shape[:3], device=DEVICE)
    assert math.prod(v.shape) > 2**31
    for scan, given in (delta, (q, q, v, g, -g)), (mamba2_scan, (v, -g, g[0, 0], q, q)):
        last = scan(*(each[-1:] if each.ndim > 1 else each for each in given))
        assert all(torch.equal(found[-1:], alone) for found, alone in zip(scan(*given), last, strict=True))


@pytest.mark.gpu
def test_gradients_through_more_than_two_to_the_31_values_of_state():
    """The backward pass keeps each chunk's state, of 256 x 128 values here."""
    v = torch.randn(2**4 + 1, 2**12, 32, 128, device=DEVICE, dtype=torch.bfloat16)
    q, g = torch.cat([v[:, :, :1], v[:, :, 1:2]], -1), -torch.rand(v.shape[:3], device=DEVICE)

    def gradients(rows):
        leaves = [each[rows].detach().requires_grad_() for each in (q, q, v, g, -g)]
        return [each[-1:].clone() for each in torch.autograd.grad(delta(*leaves)[0], leaves, v[rows])]

    torch.testing.assert_close(gradients(slice(None)), gradients(slice(-1, None)))


@pytest.mark.parametrize("used", [0, 1], ids=["output", "final state"])
@pytest.mark.parametrize(("scan", "make"), [(delta, delta_inputs), (mamba, mamba_inputs)], ids=["delta", "mamba"])
def test_what_reaches_only_an_unused_result_has_no_gradient(scan, make, used):
    given = make(*SIZES[0], dtype=torch.float32)
    found = []
    for dtype in (torch.float32, torch.float64):  # float64 goes token by token, in plain PyTorch
        leaves = [each.detach().to(dtype).requires_grad_() for each in given]
        found.append(torch.autograd.grad(scan(*leaves)[used].sum(), leaves, allow_unused=True))
    torch.testing.assert_close(*found, atol=2e-2, rtol=2e-2, check_dtype=False)
    assert any(grad is None for grad in found[0]) == bool(used)
