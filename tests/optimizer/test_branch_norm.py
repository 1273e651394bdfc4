"""In training, the norm's kernel takes over the dropout, the bias gradient and the casts around it."""

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, DTYPES, assert_close_as_eager, compiled_for_hopper, random
from rewriting import rewritten, without_code_generation

from ceiling_scout.kernels.common import column_sums
from ceiling_scout.kernels.common.activations import ACTIVATIONS

HALF, WIDTH = DTYPES[-1], 72


def post_norm(drop, x, weight, bias, gain, shift):
    y = F.layer_norm(drop(F.linear(x, weight, bias)) + x, (WIDTH,), gain, shift)
    return (y + F.linear(y, weight),)


def pre_norm(drop, x, weight, bias, gain, shift):
    total = x + drop(torch.addmm(bias, x.view(-1, WIDTH), weight).view(x.shape))
    return F.linear(F.rms_norm(total, (WIDTH,), gain, 1e-6), weight, shift), total


def branch_read_twice(drop, x, weight, bias, gain, shift):
    branch = F.linear(x, weight, bias)
    return F.layer_norm(drop(branch) + x, (WIDTH,), gain, shift), branch


def results(function, inputs, dtype, used):
    leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
    torch.manual_seed(1)
    with torch.autocast(DEVICE, HALF, enabled=dtype == torch.float32):
        outputs = function(*leaves)
    loss = sum(each.double().sin().sum() for each in outputs[used])
    return [*outputs, *torch.autograd.grad(loss, leaves, allow_unused=True)]


@pytest.mark.parametrize(
    ("formula", "rate", "dtype", "used", "names"),
    [
        (post_norm, 0.25, torch.float32, slice(None), []),
        (post_norm, 0.25, torch.float32, slice(None), ["torch-compile"]),
        (post_norm, 0.0, HALF, slice(None), []),
        (pre_norm, 0.0, torch.float32, slice(None), ["float32-gradients"]),
        (pre_norm, 0.5, HALF, slice(None), []),
        (pre_norm, 0.5, torch.float32, slice(1, None), []),
        (branch_read_twice, 0.25, torch.float32, slice(None), []),
    ],
)
def test_outputs_and_gradients_under_eagers_dropout(formula, rate, dtype, used, names, monkeypatch, capsys):
    without_code_generation(monkeypatch)
    monkeypatch.setenv("CEILING_SCOUT_PRINT_GRAPHS", "1")
    torch.manual_seed(0)
    inputs = [random(3, 7, WIDTH), random(WIDTH, WIDTH, scale=0.1), *(random(WIDTH) for _ in range(3))]
    inputs = [each.to(dtype) for each in inputs]
    torch.manual_seed(1)
    kept = F.dropout(torch.ones(3, 7, WIDTH, dtype=HALF, device=DEVICE), rate) != 0

    def model(*given):
        return formula(lambda branch: F.dropout(branch, rate), *given)

    found, expected = (results(each, inputs, dtype, used) for each in (rewritten(model, "fused-norm", *names), model))
    exact = results(lambda *given: formula(lambda y: y * kept / (1 - rate), *given), inputs, torch.float64, used)
    assert "add_norm_to_branch" in capsys.readouterr().err
    assert [each is None for each in found] == [each is None for each in expected]
    for index, three in enumerate(zip(found, expected, exact, strict=True)):
        if three[0] is not None:
            assert_close_as_eager(*three, label=str(index))


@pytest.mark.parametrize("activation", ["", *ACTIVATIONS])
def test_a_bias_gradient_through_an_activation(activation):
    rows = 37 if DEVICE == "cpu" else 4099
    grad, preact = random(rows, 300, dtype=HALF)[:, 3:263], random(rows, 260, dtype=HALF, scale=2)

    def by_torch(dtype):
        leaf = preact.detach().to(dtype).requires_grad_()
        (through,) = torch.autograd.grad(ACTIVATIONS.get(activation, torch.clone)(leaf), leaf, grad.to(dtype))
        return through.sum(0), through

    found = column_sums.gradient_op(grad, preact if activation else None, activation, HALF)
    for three in zip(found, by_torch(HALF), by_torch(torch.float64), strict=False):
        assert_close_as_eager(*three)


@pytest.mark.gpu
def test_a_bias_gradient_past_two_to_the_31_elements():
    grad = torch.zeros(2**31 // 1024 + 5, 1024, device="cuda", dtype=HALF)
    grad[-3:] = random(3, 1024, dtype=HALF)
    with torch.no_grad():
        torch.testing.assert_close(column_sums.bias_gradient(grad, torch.float32), grad[-3:].float().sum(0))


def test_on_hopper_nothing_spills():
    kernels = compiled_for_hopper("""
from ceiling_scout.kernels.common.column_sums import gradient_op
from ceiling_scout.kernels.ops.norm.branch import branch_norm
for width in (768, 4096):
    x, vector = torch.ones(64, width, requires_grad=True), torch.ones(width, requires_grad=True)
    half = x.bfloat16()
    found = branch_norm(half, vector, half.detach(), x > 0, 0.1, x, vector, vector, 1e-5, False, torch.float32, True)
    torch.autograd.backward(found, [each.detach() for each in found])
gradient_op(half.detach(), half.detach(), "gelu", torch.float32)
""")
    assert len(kernels) >= 7 and not any(each["spilled_bytes"] for each in kernels)
