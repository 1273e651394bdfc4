"""The remedies `int4` and `fp8`."""

import copy

import pytest
import torch
import transformers as T
from quantized_checks import relative_error, round_as_a_gpu_does
from small_models import DEVICE, decoder, remedied, tokens

import ceiling_scout as cs
from ceiling_scout.kernels import quantize_weight
from ceiling_scout.kernels.ops.fp8_linear import op as fp8_op
from ceiling_scout.optimizer.passes import _quantize_linear
from ceiling_scout.optimizer.pipeline import known_remedies
from ceiling_scout.optimizer.verify import checker

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
ROUNDING = 4 * torch.finfo(HALF).eps


@pytest.fixture(autouse=True)
def small_layers_count(monkeypatch):
    monkeypatch.setattr(_quantize_linear, "MIN_WEIGHTS", 2**12)
    round_as_a_gpu_does(monkeypatch)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(64, 128, bias=False) for _ in range(2))
        self.down, self.small = T.pytorch_utils.Conv1D(64, 128), torch.nn.Linear(64, 4)
        self.to(DEVICE, HALF)

    def forward(self, x):
        return self.small(self.down(self.gate(x).relu() * self.up(x)))


def by_hand(model, name):
    """A copy whose large layers hold the rounded weights, and for FP8 round their inputs."""
    rounded, format = copy.deepcopy(model), known_remedies()[name].format
    for layer in (rounded.gate, rounded.up, rounded.down):
        weight = layer.weight.data.T if layer is rounded.down else layer.weight.data
        weight.copy_(quantize_weight(weight, format).dequantize())
        if name == "fp8":
            layer.register_forward_pre_hook(lambda _, inputs: fp8_op.rounded_activations(*inputs).to(HALF))
    return rounded


def rows(count=6):
    return torch.randn(count, 64, device=DEVICE, dtype=HALF)


def changes(forward):
    return {remedy.name: remedy.summary() for remedy in forward.remedies}


@pytest.mark.parametrize("name", ["int4", "fp8"])
@torch.no_grad()
def test_layers_run_on_rounded_copies_that_follow_the_weights(name):
    model, x = Block(), rows()
    before = copy.deepcopy(model.state_dict())
    forward, undo = remedied(model, [name])
    limit = ROUNDING if name == "int4" else 0.03  # a rounding can tip an activation to the next FP8 value
    assert relative_error(model(x), by_hand(model, name)(x).double()) < limit
    assert not torch.equal(model(x), forward.original(x))
    assert changes(forward)[name].startswith("3 linear layers")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model.up.weight.neg_()
    assert relative_error(model(x), by_hand(model, name)(x).double()) < limit
    model.up.weight[0, 0] = torch.nan
    assert model(x).isnan().all()
    undo()


@torch.no_grad()
def test_layers_on_one_input_share_a_launch(monkeypatch):
    shapes, kernel = [], _quantize_linear.QUANTIZED_LINEARS["int4"]
    monkeypatch.setitem(
        _quantize_linear.QUANTIZED_LINEARS, "int4", lambda x, w, b: shapes.append(w.shape) or kernel(x, w, b)
    )
    model = Block()
    remedied(model, ["int4"])
    model(rows())
    assert shapes[-2:] == [(256, 64), (64, 128)]


@torch.no_grad()
def test_results_that_leave_the_graph_stay_dense():
    model = Block()
    model.forward = lambda x: (model.gate(x), model.up(x))
    forward, _ = remedied(model, ["int4"])
    assert all(result.is_contiguous() for result in model(rows()))
    assert changes(forward)["int4"].startswith("2 linear layers")


@pytest.mark.parametrize("change", ["same address", "inference tensor", "view in forward", "data in forward", "data"])
def test_copies_miss_no_change_of_the_weights(change):
    with torch.inference_mode(change == "inference tensor"), torch.no_grad():
        model, x = Block(), rows()
        model.forward, weight = lambda x: model.up(x), model.up.weight
        if change == "view in forward":
            model.up.register_forward_pre_hook(lambda *_: (weight[:100].neg_(), None)[1])
        if change == "data in forward":
            alias = weight.data
            model.up.register_forward_pre_hook(lambda *_: (alias.neg_(), None)[1])
        forward, _ = remedied(model, ["int4"])
        model(x)
        assert bool(changes(forward)["int4"]) == ("in forward" not in change)
        if change == "same address":  # as when an allocator hands out the block that it just got back
            weight.data = torch.from_dlpack(weight.data).neg_()
        elif change == "inference tensor":
            weight.neg_()
        elif change == "data":
            weight.data *= -1
        assert relative_error(model(x), (x @ weight.T).double()) < 0.2


def test_training_float32_and_many_tokens_are_left_alone():
    for model, x, training in [
        (Block(), rows(), True),
        (Block().float(), rows().float(), False),
        (Block(), rows(300), False),
    ]:
        forward, undo = remedied(model, ["int4"])
        with torch.set_grad_enabled(training):
            assert torch.equal(model(x), forward.original(x))
        assert changes(forward) == {"int4": None}
        undo()


@pytest.mark.parametrize("name", ["int4", "fp8"])
@pytest.mark.parametrize("others", [[], pytest.param(["torch-compile", "cuda-graph"], marks=pytest.mark.gpu)])
@torch.no_grad()
def test_a_llama_keeps_its_output_layer_and_stays_within_the_tolerance(name, others):
    model = decoder(dtype=HALF, num_hidden_layers=1, intermediate_size=256, num_key_value_heads=2).eval()
    ids = tokens(1, 8)
    forward, undo = remedied(model, ["no-needless-mask", "gated-act", name, *others])
    for _ in range(4 if others else 1):
        logits = model(ids).logits
    assert ROUNDING < relative_error(logits, forward.original(ids).logits.double()) < known_remedies()[name].tolerance
    assert changes(forward)[name].startswith("7 linear layers")
    undo()


def test_the_search_takes_neither_unless_allowed():
    model, x = Block().eval(), rows()
    plan = cs.optimize(model, torch.no_grad()(lambda: model(x)), budget_s=1, quiet=True)
    assert not {"int4", "fp8"} & {remedy.name for remedy in plan.remedies}


@torch.no_grad()
def test_int4_keeps_to_its_limit_once_the_length_varies():
    model = Block()
    exact = copy.deepcopy(model)
    remedied(model, ["int4"])
    for count, is_rounded in [(4, True), (7, True), (300, False), (256, True), (257, False)]:
        x = rows(count)
        assert (relative_error(model(x), exact(x)) > ROUNDING) == is_rounded


@torch.no_grad()
def test_int4_calibrates_a_language_model_unnoticed():
    errors, ids = [], tokens(1, 8)
    for is_hooked in (True, False):
        model, calls = decoder(dtype=HALF, num_hidden_layers=1, intermediate_size=96).eval(), []
        model.model.embed_tokens.weight[:, ::32] = 3  # as in trained models, a few channels are large on any token
        model.model.embed_tokens.weight[:, 0] *= -1
        exact, state = model(ids).logits.double(), torch.get_rng_state()
        hook = model.model.norm.register_forward_hook(lambda *_, calls=calls: calls.append(1)) if is_hooked else None
        remedied(model, ["int4"])
        assert not calls and torch.equal(state, torch.get_rng_state())
        hook and hook.remove()
        errors.append(relative_error(model(ids).logits, exact))
    assert errors[1] < 0.8 * errors[0]


def test_a_tolerance_holds_for_all_tokens_of_a_text_together():
    errors = {"output of call 1.logits": 0.1, "output of call 2.logits": 0.7, "output of call 2.state": 0.9, "x": 0.1}
    distances = {name: checker.Distance(error, 1.0) for name, error in errors.items()}
    found = [checker._error_over_calls(name, distances) for name in errors]
    assert found == pytest.approx([0.5, 0.5, 0.9, torch.inf])
