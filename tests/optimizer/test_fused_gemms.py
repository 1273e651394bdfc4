"""The remedies `linear-act` and `gated-linear`. With no GPU, the functions they insert take their library route."""

import time

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, random
from rewriting import applies, rewritten

from ceiling_scout.kernels.ops.gemm_epilogue import launch
from ceiling_scout.optimizer.passes._fused_gemm import FusedGemmRemedy


@pytest.fixture
def asked(monkeypatch):
    """The kernel is said to win wherever a remedy asks. These are the questions."""
    questions = []

    def tiling_for(fusion, *shape, for_any_m):
        questions.append((fusion, shape[:3]))
        time.sleep(0.01)
        return "any"

    monkeypatch.setattr(FusedGemmRemedy, "unsupported_reason", lambda self: None)
    monkeypatch.setattr(launch, "tiling_for", tiling_for)
    monkeypatch.setattr(launch, "tiling_for_operands", lambda *_: None)
    return questions


def inputs(dtype=torch.float16):
    weights = [random(96, 64, dtype=dtype, scale=0.12) for _ in range(2)]
    return random(3, 17, 64, dtype=dtype), *weights, random(96, dtype=dtype)


def every_input(y, *others):
    return y + sum(each.mean() for each in others)


def flattening_layer(x, w, v, b):
    y = torch.addmm(b, x.view(-1, 64), w.T.contiguous()).view(3, 17, 96)
    return every_input(0.5 * y * (1 + torch.tanh(0.7978845608028654 * (y + 0.044715 * torch.pow(y, 3.0)))), v)


def test_a_layer_is_fused_however_it_is_spelled(asked):
    assert applies("linear-act", lambda x, w, v, b: F.gelu(F.linear(x, w, b)) @ v, *inputs())
    assert applies("linear-act", flattening_layer, *inputs())
    found = [(fusion.activation, fusion.save_preact, shape) for fusion, shape in asked]
    assert found == [(name, keeps, (51, 96, 64)) for name in ("gelu", "gelu_tanh") for keeps in (True, False)]


def test_a_gated_mlp_is_fused_in_either_order(asked):
    assert applies("gated-linear", lambda x, w, v, b: F.silu(F.linear(x, w, b)) * F.linear(x, v), *inputs())
    assert applies("gated-linear", lambda x, w, v, b: F.linear(x, v, b) * F.gelu(x @ w.T), *inputs())
    assert {(fusion.activation, fusion.gated) for fusion, _ in asked} == {("silu", True), ("gelu", True)}


def test_a_gated_mlp_with_one_weight_is_fused(asked):
    def mlp(x, w, v, b):
        up, gate = F.linear(x, w, b).chunk(2, dim=-1)
        return every_input(up * F.silu(gate), v)

    assert applies("gated-linear", mlp, *inputs())
    assert asked[0][1] == (51, 48, 64)


def halves_of_rows(x, w, v, b):
    gate, up = F.linear(x[:2], w, b).chunk(2)
    return F.silu(gate) * up


def written_between(x, w, v, b):
    x = x.clone()
    gate = F.silu(F.linear(x, w, b))
    if not torch.is_grad_enabled():
        x.mul_(1.0)
    return gate * F.linear(x, v)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("linear-act", lambda x, w, v, b: (F.gelu(y := F.linear(x, w, b)) * y.flip(0)) @ v),
        ("linear-act", lambda x, w, v, b: every_input(F.gelu(F.linear(x, w, b).float()), v)),
        ("gated-linear", lambda x, w, v, b: F.silu(F.linear(x, w, b)) * F.linear(x.flip(0), v)),
        ("gated-linear", lambda x, w, v, b: F.silu(F.linear(x, w, b)) * (up := F.linear(x, v)) + up),
        ("gated-linear", lambda x, w, v, b: every_input(F.silu(y := F.linear(x, w, b)) * y, v)),
        ("gated-linear", written_between),
        ("gated-linear", halves_of_rows),
    ],
)
def test_what_must_be_left_alone(asked, name, function):
    forward, given = rewritten(function, name), inputs()
    with torch.no_grad():
        assert torch.equal(forward(*given), function(*given))
    assert forward.remedies[0].summary() is None


@pytest.mark.parametrize("name", ["linear-act", "gated-linear"])
def test_a_transposed_input_may_be_written_later(asked, name):
    def block(x, w, v, b):
        x = x.transpose(0, 1) * 1
        return x.add_((F.silu(F.linear(x, w, b)) * F.linear(x, v)) @ v)

    applies(name, block, *inputs())


def test_a_layout_asked_for_after_the_activation_is_kept(asked):
    def layer(x, w, v, b):
        y = F.gelu(F.linear(x[None], w, b)).contiguous(memory_format=torch.channels_last)
        return every_input(y.permute(0, 2, 3, 1).view(-1), v)

    assert applies("linear-act", layer, *inputs())


def test_float32_is_fused_only_under_autocast_and_builds_are_timed(asked):
    def mlp(x, w, v, b):
        return F.silu(F.linear(x, w, b)) * F.linear(x, v)

    forward, given = rewritten(mlp, "gated-linear"), inputs(torch.float32)
    forward(*given)
    assert not asked
    with torch.autocast(DEVICE, torch.float16):
        torch.testing.assert_close(forward(*given), mlp(*given), atol=1e-2, rtol=1e-2)
    assert forward.remedies[0].summary() and forward.remedies[0].one_time_s >= 0.01


def test_nothing_changes_where_the_library_wins(monkeypatch):
    monkeypatch.setattr(FusedGemmRemedy, "unsupported_reason", lambda self: None)
    assert not applies("linear-act", lambda x, w, v, b: F.gelu(F.linear(x, w, b)) @ v, *inputs())
