"""A model with remedies installed behaves as the model did."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers as T
from kernel_checks import assert_close_as_eager
from rewriting import without_code_generation
from small_models import DEVICE, bert, decoder, padding_mask, remedied, small_net, tokens, training_step
from torch.autograd import forward_ad

from ceiling_scout.optimizer.install import RemediedForward
from ceiling_scout.optimizer.tracer import Tracer
from ceiling_scout.optimizer.verify.checker import AccuracyChecker
from ceiling_scout.optimizer.verify.snapshot import preserved

QUICK = ["no-needless-mask", "fused-norm"]
RECIPES = [
    QUICK,
    pytest.param([*QUICK, "cuda-graph"], marks=pytest.mark.gpu),
    pytest.param([*QUICK, "torch-compile", "cuda-graph"], marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("names", RECIPES, ids="+".join)
@pytest.mark.parametrize("build", [bert, decoder])
@torch.no_grad()
def test_other_masks_and_sizes_stay_right(build, names):
    model = build().eval()
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    forward, _ = remedied(model, names)
    cases = [(2, 16, None)] * 4 + [(2, 16, torch.ones_like(padding_mask())), (3, 11, None)]
    cases += [(2, 16, mask) for mask in (padding_mask(), padding_mask().flip(0)) * 2]
    results = []
    for batch, length, mask in cases:
        ids = tokens(batch, length)
        results.append([each(ids, attention_mask=mask)[0] for each in (model, eager, exact)])
    for three in results:  # checked at the end, so that an output overwritten by a later call shows
        assert_close_as_eager(*three)
    assert all(remedy.summary() for remedy in forward.remedies)


@pytest.mark.parametrize("names", RECIPES, ids="+".join)
def test_training_gives_the_same_gradients(names):
    model = decoder(attention_dropout=0.1).train()
    optimizer = torch.optim.AdamW(model.parameters())
    step = training_step(model, optimizer, tokens(4, 32))
    with preserved(model, optimizer) as snapshot:
        checker = AccuracyChecker(model, step, snapshot)
        forward = RemediedForward(model, names, strict=True)
        assert checker.check(forward, calls=4 if DEVICE == "cuda" else 1) <= 2 * checker.eager_error
    assert all(remedy.summary() for remedy in forward.remedies)


def test_a_mask_reaches_attention_only_when_it_masks_something(monkeypatch):
    model, masks = bert(), []
    forward = RemediedForward(model, ["no-needless-mask", "fused-norm"], strict=True)

    def note_masks(graph):
        attention = [node for node in graph.graph.nodes if "scaled_dot_product" in str(node.target)]
        masks.extend(node.kwargs["attn_mask"] is not None for node in attention)

    monkeypatch.setattr(forward.remedies[1], "rewrite", note_masks)
    forward(tokens(), attention_mask=torch.ones_like(padding_mask()))
    forward(tokens(), attention_mask=padding_mask())
    assert masks == [False, False, True, True]


def test_only_forward_changes_and_undo_restores_it():
    import transformers.models.bert.modeling_bert as modeling

    model = bert()
    before = (list(model.parameters()), list(model.state_dict()), inspect.signature(model.forward))
    builder, limit = modeling.create_bidirectional_mask, torch._dynamo.config.recompile_limit
    _, undo = remedied(model, QUICK)
    model(tokens())
    assert all(a is b for a, b in zip(before[0], model.parameters(), strict=True))
    assert (list(model.state_dict()), inspect.signature(model.forward)) == before[1:]
    assert (modeling.create_bidirectional_mask, torch._dynamo.config.recompile_limit) == (builder, limit)
    undo()
    undo()
    assert "forward" not in vars(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights(clone):
    model, x = small_net()
    remedied(model, ["fused-norm"])
    twin = clone(model)
    torch.nn.init.zeros_(twin[-1].weight)
    torch.testing.assert_close(twin(x), twin[-1].bias.expand(8, 32))


def test_a_hook_added_later_runs():
    model, x = small_net()
    forward, _ = remedied(model, ["fused-norm"])
    model(x)
    assert forward.traced_anything
    model[-1].register_forward_hook(lambda module, args, output: output * 0)
    assert not model(x).any()


def test_checkpointing_repeats_its_dropout_in_the_backward():
    class Checkpointed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Dropout(0.5), torch.nn.Linear(64, 32))

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.block, x, use_reentrant=False)

    def gradients():
        torch.manual_seed(0)
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    model, x = Checkpointed().to(DEVICE), small_net()[1]
    expected = gradients()
    forward, _ = remedied(model, ["fused-norm"])
    torch.testing.assert_close(gradients(), expected)
    assert forward.traced_anything


@pytest.mark.parametrize("compiles", [False, True])
def test_checkpointed_layers_are_rewritten(compiles, monkeypatch):
    without_code_generation(monkeypatch)
    model, ids = decoder().train(), tokens(2, 9)
    model.gradient_checkpointing_enable()
    names = ["no-needless-mask", "fused-norm", "rotary", "merged-projections", *["torch-compile"] * compiles]
    tracer = None if compiles else Tracer(model.forward)
    with preserved(model, None) as snapshot:
        checker = AccuracyChecker(model, lambda: model(ids, labels=ids).loss.backward(), snapshot)
        for _ in range(1 if compiles else 2):  # a second trial must find the traced layers as they were
            forward = RemediedForward(model, names, strict=True, tracer=tracer)
            checker.check(forward)
            assert all(remedy.summary() for remedy in forward.remedies)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_checkpointed_layer_may_keep_a_result_for_another_loss(compiles, monkeypatch):
    class Keeping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(32, 32), torch.nn.LayerNorm(32)

        def block(self, x):
            self.kept = self.linear(x)
            return self.norm(self.kept + x)

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.block, x, use_reentrant=False)

    def gradients():
        return torch.autograd.grad(model(x).sin().sum() + model.kept.square().sum(), list(model.parameters()))

    without_code_generation(monkeypatch)
    model, x = Keeping().to(DEVICE), small_net()[1]
    expected = gradients()
    forward, _ = remedied(model, ["fused-norm", *["torch-compile"] * compiles])
    torch.testing.assert_close(gradients(), expected, rtol=1e-4, atol=1e-4)
    assert all(remedy.summary() for remedy in forward.remedies)


def test_forward_mode_derivatives_are_those_of_the_plain_model():
    def tangent():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent

    model, x = small_net()
    model.requires_grad_(False)
    expected = tangent()
    remedied(model, ["fused-norm"])
    model(x)
    torch.testing.assert_close(tangent(), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*:DeprecationWarning")
@pytest.mark.parametrize("export", [torch.jit.trace, lambda *args: torch.export.export(*args).module()])
def test_an_export_holds_the_plain_model(export):
    model, x = small_net()
    forward, _ = remedied(model, ["fused-norm"])
    torch.testing.assert_close(export(model, (x,))(x), forward.original(x), rtol=0, atol=0)


@pytest.mark.parametrize("undone", [False, True])
@pytest.mark.parametrize("names", [["fused-norm"], pytest.param(["fused-norm", "cuda-graph"], marks=pytest.mark.gpu)])
def test_a_model_that_is_let_go_of_is_freed(names, undone):
    model, x = small_net()
    undo = remedied(model, names)[1]
    for _ in range(4):
        model(x).sum().backward()
    if undone:
        undo()
    weight = weakref.ref(model[1].weight)
    del model, undo
    gc.collect()
    assert weight() is None
    other, x = small_net()
    torch.testing.assert_close(torch._dynamo.run(other.forward)(x), other(x))  # it meets what the first left cached


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_gets_the_plain_model():
    model, x = small_net()
    remedied(model, ["fused-norm"])
    torch.testing.assert_close(torch.jit.script(model)(x), model(x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(torch.jit.script(copy.deepcopy(model))(x), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("in_the_config", [False, True])
def test_a_fresh_model_that_records_its_layers_outputs_is_one_trace(in_the_config):
    asked = {"output_hidden_states": True}
    model, ids = decoder(dtype=torch.float32, **asked if in_the_config else {}), tokens()
    forward, _ = remedied(model, ["no-needless-mask"])
    found, expected = (run(ids, **{} if in_the_config else asked).hidden_states for run in (model, forward.original))
    torch.testing.assert_close(found, expected)
    assert len(found) == 3 and len(forward.tracer.graphs) == 1


def test_a_layer_that_a_wrapper_reaches_by_two_paths_is_recorded_once():
    class Wrapper(T.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert = T.BertModel(config)
            self.top = self.bert.encoder.layer[-1]

        def forward(self, ids, output_hidden_states=False):
            return self.bert(ids, output_hidden_states=output_hidden_states).hidden_states

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, ids = Wrapper(T.BertConfig(**sizes)).to(DEVICE).eval(), tokens()
    eager = copy.deepcopy(model)
    remedied(model, ["no-needless-mask"])
    torch.testing.assert_close(*(each(ids, output_hidden_states=True) for each in (model, eager)), atol=1e-4, rtol=1e-4)
