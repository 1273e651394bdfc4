"""Gradient checkpointing keeps the remedies. With no GPU, CUDA graphs are imitated."""

import pytest
import torch
import torch.nn.functional as F
from imitated_graphs import imitate_graphs
from kernel_checks import DEVICE
from rewriting import rewritten
from small_models import decoder, padding_mask, remedied, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import ceiling_scout as cs
from ceiling_scout.compat.transformers import checkpoint_options
from ceiling_scout.hardware.timer import Timing
from ceiling_scout.kernels.ops.lora import op
from ceiling_scout.optimizer.fx import checkpoints
from ceiling_scout.optimizer.pipeline import known_remedies
from ceiling_scout.optimizer.runtime import cudagraph
from ceiling_scout.optimizer.search import strategy

REMEDIES = ["unpad", "lora", "fused-norm", "rotary", "cuda-graph", "fused-loss"]


def fine_tuned(reentrant):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(decoder(dtype=torch.float16, num_hidden_layers=1), config).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def gradients(run, model, ids):
    mask = padding_mask(*ids.shape)
    with torch.autocast(DEVICE, torch.float16):
        loss = run(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss
    model.zero_grad()
    (loss * 256).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_keeps_every_remedy(reentrant, monkeypatch):
    imitate_graphs(monkeypatch)
    model, last_layers, last_layer = fine_tuned(reentrant), [], op._last_op
    monkeypatch.setattr(op, "_last_op", lambda *args: last_layers.append(None) or last_layer(*args))
    forward, _ = remedied(model, REMEDIES)
    for step in range(4):
        ids, last_layers[:] = tokens(2, 12), []
        found, expected = (gradients(run, model, ids) for run in (model, forward.original))
        assert (found - expected).norm() < 0.02 * expected.norm()
        assert step == 0 or len(last_layers) <= 1  # it is not recomputed
    assert all(remedy.summary() for remedy in forward.remedies) and not forward.notices.reasons
    assert "last layer" in forward.remedies[-1].summary() and len(forward.tracer.graphs) == 1
    assert {options["use_reentrant"] for options in map(checkpoint_options, model.modules()) if options} == {reentrant}


def test_one_trace_serves_a_default_cache_and_a_hook_that_is_added_again_in_each_step():
    model = fine_tuned(reentrant=False)
    model.config.use_cache, embedding = True, model.get_input_embeddings()
    forward, _ = remedied(model, ["unpad"])
    for _ in range(3):
        model.gradient_checkpointing_enable({"use_reentrant": False})  # as TRL does after its reference pass
        ids, hooks = tokens(2, 12), list(embedding._forward_hooks)
        found, expected = (gradients(run, model, ids) for run in (model, forward.original))
        assert (found - expected).norm() < 0.02 * expected.norm() and list(embedding._forward_hooks) == hooks
    assert len(hooks) > 3 and len(forward.tracer.graphs) == 1 and forward.remedies[0].summary()


@pytest.mark.filterwarnings("ignore:Ceiling Scout")
@pytest.mark.parametrize("by_a_hook", [False, True])
def test_frozen_embeddings_that_the_caller_sees_have_a_gradient(by_a_hook):
    model, ids, seen = decoder(dtype=torch.float32, num_hidden_layers=1).train(), tokens(1, 4), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()
    model.get_input_embeddings().requires_grad_(False)
    forward, _ = remedied(model, ["no-needless-mask"])
    model(ids, labels=ids)
    if by_a_hook:
        model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))

    def saliency(run):
        seen.clear()
        output = run(ids, labels=ids, **{} if by_a_hook else {"output_hidden_states": True})
        return torch.autograd.grad(output.loss, (seen or output.hidden_states)[0])

    torch.testing.assert_close(saliency(model), saliency(forward.original))


@pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:Ceiling Scout")
@pytest.mark.parametrize("frozen", ["", "embed_tokens", "embed_tokens|layers"])
def test_a_reentrant_checkpoint_trains_its_weights_only_if_its_input_needs_a_gradient(frozen):
    model, ids = decoder(dtype=torch.float32, num_hidden_layers=1).train(), tokens(1, 4)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    for name in filter(None, frozen.split("|")):
        getattr(model.model, name).requires_grad_(False)
    (forward, _), found = remedied(model, ["no-needless-mask"]), []
    for run in (model, forward.original):
        model.zero_grad()
        run(ids, labels=ids).loss.backward()
        found.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*found)
    assert (len(forward.tracer.graphs) == 1) == (frozen != "embed_tokens")


@pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:Ceiling Scout")
def test_a_tower_without_the_hook_stays_reentrant():
    class Towers(nn.ModuleList):
        def forward(self, ids):
            return sum(tower(ids, labels=ids).loss for tower in self)

    model = Towers(decoder(dtype=torch.float32, num_hidden_layers=1).train() for _ in range(2))
    for tower in model:
        tower.gradient_checkpointing_enable({"use_reentrant": True})
        tower.get_input_embeddings().requires_grad_(False)
    model[1].disable_input_require_grads()
    remedied(model, ["no-needless-mask"])
    model(tokens(1, 4)).backward()
    assert [tower.model.layers[0].mlp.up_proj.weight.grad is None for tower in model] == [False, True]


def test_activations_are_kept_only_if_that_is_allowed():
    model, ids, codes = fine_tuned(reentrant=False), tokens(2, 12), []
    forward, _ = remedied(model, ["keep-activations", "unpad", "lora"])
    forward.remedies[-1].build = lambda run, graph, _: codes.append(graph.code) or run
    found, expected = (gradients(run, model, ids) for run in (model, forward.original))
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert all(remedy.summary() for remedy in forward.remedies) and "checkpoint" not in "".join(codes)
    assert forward.remedies[0].precision == "memory"


def test_the_plan_says_what_keeping_the_activations_would_gain(monkeypatch):
    def compare(trials, *forwards, **_):
        """As if a checkpoint doubled the time, and eager took four times as long again."""
        times = []
        for forward in forwards:
            recomputed.clear()
            trials.run(forward)
            times.append(Timing((1.0 + any(recomputed) if getattr(forward, "remedies", None) else 8.0,) * 8))
        return times

    kept = {name: known_remedies()[name] for name in ("keep-activations", "unpad")}
    monkeypatch.setattr(strategy, "known_remedies", lambda: kept)
    monkeypatch.setattr(strategy.Trials, "compare", compare)
    recomputed, run = [], checkpoints._checkpoint
    monkeypatch.setattr(
        checkpoints, "_checkpoint", lambda *args, **kwargs: recomputed.append(1) or run(*args, **kwargs)
    )
    model, ids = decoder(num_hidden_layers=1).train(), tokens(2, 12)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    plan = cs.optimize(model, lambda: gradients(model, model, ids), quiet=True)
    assert [remedy.name for remedy in plan.remedies] == ["unpad"], plan.rejected
    assert "allow='memory'; it would make the step 2.00x as fast" in plan.rejected[0].reason


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "fused dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "stochastic depth": lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.5).div_(0.5),
    "noise that is written to": lambda x: x * torch.rand_like(x).add_(0.5).floor_(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_captured_checkpoint_repeats_its_draws(draw, monkeypatch):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.rand(64, 32, device=DEVICE) + 1)

        def forward(self, x):
            return checkpoint(lambda x: draw(x * self.gain) * self.gain, x, use_reentrant=False)

    imitate_graphs(monkeypatch)
    if DEVICE == "cpu":
        monkeypatch.setattr(checkpoints, "is_capturing", cudagraph._IS_CAPTURING.get)
    model, masks = Checkpointed(), set()
    forward, _ = remedied(model, ["cuda-graph"])
    for _ in range(6):
        y = model(torch.rand(64, 32, device=DEVICE) + 1)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), model.gain)[0], 2 * y / model.gain)
        masks.add(str((y == 0).tolist()))
    assert forward.remedies[0].summary() and not forward.notices.reasons and len(masks) == 6


@pytest.mark.parametrize("breaks", [False, True])
def test_a_layer_that_a_graph_break_leaves_untraced_is_named(breaks, recwarn):
    def layer(x):
        if breaks:
            torch._dynamo.graph_break()
        return x.sin().cos()

    forward = rewritten(lambda x: checkpoint(layer, x * 2, use_reentrant=False).exp(), "fused-norm")
    x = torch.randn(3, 4, device=DEVICE, requires_grad=True)
    torch.testing.assert_close(forward(x), layer(x * 2).exp())
    assert any("A checkpointed layer runs without" in str(each.message) for each in recwarn) == breaks
