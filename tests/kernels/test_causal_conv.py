from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DTYPES, assert_matches_eager, random

from ceiling_scout.kernels import causal_conv


def eager(x, weight, bias=None, silu=True):
    y = F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight))
    return F.silu(y) if silu else y


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_outputs_and_gradients_on_a_slice_of_a_projection(dtype):
    x = random(2, 71, 200, dtype=dtype)[..., 11:161].mT
    given = [x, random(150, 4, dtype=dtype), random(150, dtype=dtype)]
    assert_matches_eager(partial(causal_conv, silu=True), eager, given)


@pytest.mark.parametrize(("length", "taps"), [(2, 4), (40, 1), (33, 7)])
def test_channels_first_with_no_bias_or_activation(length, taps):
    given = [random(3, 20, length, dtype=DTYPES[-1]), random(taps, 20, dtype=DTYPES[-1]).T]
    assert_matches_eager(causal_conv, partial(eager, silu=False), given)


@pytest.mark.parametrize("kept", [3, 4])
def test_a_state_carries_the_last_tokens(kept):
    x, weight, bias = random(2, 9, 150).mT, random(150, 4), random(150)
    state = x.new_zeros(2, 150, kept)
    parts = [causal_conv(part, weight, bias, state, silu=True) for part in x.split([1, 5, 1, 1, 1], -1)]
    torch.testing.assert_close(torch.cat(parts, -1), eager(x, weight, bias))
    assert torch.equal(state, x[..., -kept:]) and state._version >= len(parts)


def test_unsupported_input_takes_the_reference():
    for given in (random(2, 8, 5).double(), random(8, 3).double()), (random(2, 8, 5), random(8, 40)):
        torch.testing.assert_close(causal_conv(*given, silu=True), eager(*given))


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ([torch.ones(8, 1, 4)], r"weight \(channels, taps\)"),
        ([torch.ones(8, 4), torch.ones(4)], "bias must have shape"),
        ([torch.ones(8, 4), None, torch.ones(2, 8, 2)], "3 or more"),
        ([torch.ones(8, 4).long()], "hold floats"),
    ],
)
def test_invalid_input_is_named(others, message):
    with pytest.raises(ValueError, match=message):
        causal_conv(torch.ones(2, 8, 5), *others)


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    x = torch.randn(1, 2**19 + 65, 4096, device="cuda", dtype=torch.bfloat16).mT
    weight = random(4096, 4, dtype=torch.bfloat16)
    assert torch.equal(causal_conv(x, weight)[..., -61:], causal_conv(x[..., -64:], weight)[..., 3:])

    def last_gradients(x):
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(causal_conv(leaf, weight, silu=True), leaf, x)[0][..., -61:]

    assert torch.equal(last_gradients(x), last_gradients(x[..., -64:]))
