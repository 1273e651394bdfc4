"""`pad-to-buckets` gives eager's values at every position, whatever the masks are, or leaves the lengths alone."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from imitated_graphs import imitate_graphs
from small_models import DEVICE, VOCABULARY, randomized, remedied
from torch import nn
from torch.utils._pytree import tree_leaves

from ceiling_scout.optimizer.runtime.lazy_logits import LazyLogits

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)]
}
RELATIVE = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"], "conv_kernel_size": 3}


def without_dropout(model):
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and (name == "p" or "dropout" in name):
                setattr(module, name, 0.0)
    return model


def bart():
    return T.BartForConditionalGeneration(T.BartConfig(vocab_size=VOCABULARY, d_model=32, **SIDES))


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return T.T5ForConditionalGeneration(T.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes))


def deberta():
    return T.DebertaV2ForTokenClassification(T.DebertaV2Config(intermediate_size=32, **SIZES, **RELATIVE))


def mpnet():
    """Its positions are counted from the tokens, and its table is barely long enough."""
    return T.MPNetForMaskedLM(T.MPNetConfig(intermediate_size=32, max_position_embeddings=23, **SIZES))


def gptj():
    return T.GPTJForCausalLM(T.GPTJConfig(use_cache=False, rotary_dim=8, **SIZES))


def batch_for(model, length):
    """With a full row, a padded one, one with holes and an empty one."""
    mask = torch.ones(4, length, dtype=torch.long, device=DEVICE)
    mask[1, length // 2 :] = mask[2, 1::3] = mask[3] = 0
    shape = (4, 25 - length) if model.config.is_encoder_decoder else mask.shape
    labels = torch.randint(3, model.config.num_labels + 3, shape, device=DEVICE) - 3
    labels[1, 2:] = -100
    return {"input_ids": torch.randint_like(mask, 3, VOCABULARY), "attention_mask": mask, "labels": labels}


def results(model, batch):
    model.zero_grad()
    output = model(**batch)
    output["loss"].backward()
    tensors = [each for each in tree_leaves(dict(output)) if torch.is_tensor(each)]
    return (
        [each.detach() for each in tensors],
        [each.stride() for each in tensors],
        [p.grad for p in model.parameters()],
    )


@pytest.mark.parametrize("make", [bart, t5, deberta, mpnet, gptj])
def test_a_few_graphs_give_eagers_outputs_and_gradients(make, monkeypatch):
    imitate_graphs(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = without_dropout(randomized(make(), torch.float32)).train()
    eager = copy.deepcopy(model)
    forward, _ = remedied(model, ["pad-to-buckets", "hoist-constants", "cuda-graph"])
    for length in (11, 13, 10, 14, 21, 16, 12, 19):
        batch = batch_for(model, length)
        torch.testing.assert_close(results(model, batch), results(eager, batch), rtol=1e-3, atol=2e-5)
    (runner,) = forward.remedies[2]._runners
    assert len(forward.tracer.graphs) == 1 and 1 <= len(runner.replays) <= 2


def test_logits_stay_uncomputed_and_checkpoints_stay():
    model = without_dropout(randomized(bart(), torch.float32)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    eager = copy.deepcopy(model)
    forward, _ = remedied(model, ["pad-to-buckets", "fused-loss"])
    batch, grads = batch_for(model, 14), []
    for each in (model, eager):
        output = each(**batch)
        assert each is eager or (isinstance(output.logits, LazyLogits) and output.logits._computed is None)
        (output.loss + output.logits.square().mean()).backward()
        grads.append([p.grad for p in each.parameters()])
    torch.testing.assert_close(*grads, rtol=1e-3, atol=2e-5)
    assert forward.remedies[0].summary()


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.table, self.conv = formula, nn.Embedding(20, 4), nn.Conv1d(4, 4, 3, padding=1)

    def forward(self, ids):
        return self.formula(self, self.table(ids), ids)


def scores(x):
    return x @ x.mT


def written(x, index):
    y = x.clone()
    y[:, index] = 1
    return y


def heads(x):
    return [x[:, None]] * 3


def positions_left(ids):
    return (ids >= 0).sum(1, keepdim=True) - torch.arange(ids.shape[1], device=DEVICE)


def within(ids):
    return torch.arange(ids.shape[1], device=DEVICE) < (ids >= 0).sum(1, keepdim=True)


def in_a_window(x, ids):
    """The last position is padding, so all keys near a late row of the filler are."""
    at, kept = torch.arange(x.shape[1], device=DEVICE), positions_left(ids) > 1
    return scores(x).masked_fill(~(kept[:, None] & ((at[:, None] - at).abs() < 3)), -torch.inf).softmax(-1) @ x


def tokens_left(ids):
    return ((ids >= 0).sum(1, keepdim=True) - (ids >= 0).cumsum(1) + 1)[..., None]


EXTENDED = {
    "a window with padding": lambda m, x, ids: in_a_window(x, ids),
    "differences": lambda m, x, ids: ((x[:, 1:] - x[:, :-1]).square() + 1e-6).sqrt(),
    "a sum": lambda m, x, ids: x.exp().sum(1),
    "a count of tokens": lambda m, x, ids: x * ids[:, :1, None].clone().add_(x.shape[1]),
    "a split at the end": lambda m, x, ids: x.tensor_split([x.shape[1]], 1)[0] * 2,
    "a sum of all": lambda m, x, ids: x.flatten(0, 1).exp().sum(),
    "attention with no mask": lambda m, x, ids: F.scaled_dot_product_attention(*heads(x)),
    "causal attention": lambda m, x, ids: F.scaled_dot_product_attention(*heads(x), is_causal=True),
    "a bias": lambda m, x, ids: F.scaled_dot_product_attention(*heads(x), attn_mask=scores(x)[:, None]),
    "written-out attention": lambda m, x, ids: scores(x).softmax(-1) @ x,
    "a softmax over queries": lambda m, x, ids: scores(x).softmax(1).mT @ x,
    "a Gram matrix": lambda m, x, ids: x.mT @ x,
    "two convolutions": lambda m, x, ids: m.conv(m.conv(x.mT)),
    "a class token": lambda m, x, ids: torch.cat([x[:, :1], x], 1).cumsum(1),
    "a shift": lambda m, x, ids: F.pad(x, (0, 0, 0, 2), value=3.0)[:, 1:] * 2,
    "all but the last": lambda m, x, ids: (x[:, :-1] * x[:, 1:]).sum(1),
    "a short table": lambda m, x, ids: x + m.table.weight[: x.shape[1]],
    "a short lookup": lambda m, x, ids: x + m.table(torch.arange(x.shape[1], device=DEVICE)),
    "negative positions": lambda m, x, ids: x[torch.arange(len(x), device=DEVICE), ids[:, 0] % 3 - 2],
    "a shifted loss": lambda m, x, ids: F.cross_entropy(x[:, :-1].flatten(0, 1), ids[:, 1:].flatten() % 4),
    "the last few": lambda m, x, ids: x[:, -3:] * 2,
    "all, from the end": lambda m, x, ids: x[:, -ids.shape[1] :].sum(1),
    "heads as rows": lambda m, x, ids: F.rms_norm(x.unflatten(2, (2, 2)).reshape(-1, 2), (2,)).view(x.shape).sum(1),
    "a write from the start": lambda m, x, ids: written(x, slice(2, None)),
    "a tail that may be empty": lambda m, x, ids: x[:, 12:].sum(1) + x.sum(1),
    "a head that may be empty": lambda m, x, ids: x[:, :-12].sum(1) + x.sum(1),
    "the last few, viewed in their order": lambda m, x, ids: x.mT[:, :, -3:].mT.view(len(x), -1) * 2,
    "a square mask from lengths": lambda m, x, ids: (
        scores(x).masked_fill(~(within(ids)[:, None] & within(ids)[:, :, None]), -torch.inf).softmax(-1) @ x
    ),
    "a norm under a mask from lengths": lambda m, x, ids: (y := x * within(ids)[..., None]) / y.norm(dim=-1)[..., None],
    "a division by the positions left": lambda m, x, ids: x / positions_left(ids)[..., None],
    "a loose clamp": lambda m, x, ids: x + m.table(torch.arange(x.shape[1], device=DEVICE).clamp(0, 511)),
}
LEFT_ALONE = {
    "a division by the tokens left": lambda m, x, ids: x / tokens_left(ids),
    "a logarithm of what is left": lambda m, x, ids: (20 - x.sigmoid().cumsum(1)).log().mT @ x,
    "a mean": lambda m, x, ids: x.mean(1),
    "a division by the length": lambda m, x, ids: x.sum(1) / x.shape[1],
    "a fill with the length": lambda m, x, ids: x + torch.full((4,), x.shape[1], device=DEVICE),
    "positions from the end": lambda m, x, ids: x + torch.arange(x.shape[1], 0, -1, device=DEVICE)[:, None],
    "the last": lambda m, x, ids: x[:, -1] * 2,
    "a view of the last few": lambda m, x, ids: x[:, -3:],
    "a slice with gaps": lambda m, x, ids: (x * 2)[..., :3],
    "a sum of heads' rows": lambda m, x, ids: x.unflatten(2, (2, 2)).reshape(-1, 2).exp().sum(0),
    "a split before the end": lambda m, x, ids: x.tensor_split([x.shape[1] - 2], 1)[1] * 2,
    "a flip": lambda m, x, ids: x.flip(1),
    "a roll": lambda m, x, ids: x.roll(1, 1),
    "a token at the end": lambda m, x, ids: torch.cat([x, x[:, :1]], 1),
    "a repeat": lambda m, x, ids: x.repeat(1, 2, 1).cumsum(1).sum(1),
    "a reshape across positions": lambda m, x, ids: x.reshape(len(x), 4, -1).cumsum(1).sum(2),
    "rows end to end": lambda m, x, ids: x.flatten(0, 1).cumsum(0).sum(),
    "a norm over positions": lambda m, x, ids: F.normalize(x, dim=1),
    "an entropy": lambda m, x, ids: scores(x).softmax(-1).log().sum(-1),
    "a write to all but the last": lambda m, x, ids: written(x, slice(None, -1)),
    "a maximum": lambda m, x, ids: x.cumsum(1).max(1).values,
    "a division by a window's sum": lambda m, x, ids: (w := scores(x).exp().tril().triu(-2)) / w.sum(-1, keepdim=True),
    "a logarithm of a product": lambda m, x, ids: (scores(x).exp().triu() @ x.exp()).log(),
    "a normalized convolution": lambda m, x, ids: (y := F.conv1d(x.mT, m.conv.weight)) / y.norm(dim=1, keepdim=True),
    "padded channels last": lambda m, x, ids: (
        F.pad(x.unflatten(2, (2, 2)).movedim(3, 1), (0, 0, 0, 1)).movedim(1, 3).view(len(x), -1, 4) * 2
    ),
}


def compared_with_eager(model, lengths):
    eager = copy.deepcopy(model.to(DEVICE, torch.float64))
    forward, _ = remedied(model, ["pad-to-buckets"])
    for length in lengths:
        ids, found = torch.randint(20, (3, length), device=DEVICE), []
        for each in (model, eager):
            output = each(ids)
            found.append([output, torch.autograd.grad(output.sin().sum(), list(each.parameters()), allow_unused=True)])
        torch.testing.assert_close(*found)
    return forward.remedies[0]


@pytest.mark.parametrize("name", EXTENDED | LEFT_ALONE)
def test_the_filler_reaches_no_result(name):
    remedy = compared_with_eager(Formula((EXTENDED | LEFT_ALONE)[name]), lengths=(5, 11, 16, 19))
    assert bool(remedy.summary()) == (name in EXTENDED), remedy.obstacle()


class Series(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.linear = formula, nn.Linear(4, 4, device=DEVICE)

    def forward(self, x):
        return self.formula(self.linear(x), x[..., :1]).mT @ x


def repulsion(x, times):
    at = torch.arange(x.shape[1], device=DEVICE)
    return (1 / (times - times.mT).abs().masked_fill(at[:, None] == at, 1)) @ x


def of_neighbours(formula):
    return lambda x, times: F.pad(formula(x[:, 1:], x[:, :-1], times[:, 1:], times[:, :-1]), (0, 0, 1, 0))


SERIES = {
    "a negative power": of_neighbours(lambda x, _, now, then: x * (now - then) ** -1),
    "a root as a power": of_neighbours(lambda x, before, *_: (x - before).square() ** 0.5),
    "a negated sum": of_neighbours(lambda x, _, now, then: x / (now + -then)),
    "a ratio": of_neighbours(lambda x, _, now, then: x / (now / then - 1)),
    "a sine": of_neighbours(lambda x, _, now, then: x / (now - then).sin()),
    "a decay": of_neighbours(lambda x, _, now, then: x / ((now - then).exp() - 1)),
    "speeds": lambda x, times: F.pad(x[:, 1:] / (times[:, 1:] - times[:, :-1]), (0, 0, 1, 0)),
    "speeds by padding": lambda x, times: x / (times - F.pad(times, (0, 0, 1, -1))),
    "repulsion": repulsion,
    "positions left": lambda x, times: x / positions_left(times[..., 0].abs())[..., None],
}


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("name", SERIES)
def test_positions_that_differ_in_the_data_give_no_nan_in_the_filler(name, trains):
    eager = copy.deepcopy(model := Series(SERIES[name]).double())
    remedied(model, ["pad-to-buckets"])
    for length in (10, 11):  # the second makes it symbolic
        x, found = torch.randn(2, length, 4, device=DEVICE, dtype=torch.float64), []
        for each in (model, eager):
            with torch.set_grad_enabled(trains):
                output = each(x)
            found.append([output, *(torch.autograd.grad(output.sum(), each.linear.weight) if trains else ())])
        torch.testing.assert_close(*found)


def turning_autograd_on(m, x, ids):
    with torch.enable_grad():
        return m.table(ids).sin()


def leaving_autograd_off(m, x, ids):
    y = x.sin()
    torch.set_grad_enabled(False)
    return y


@pytest.mark.parametrize("formula", [turning_autograd_on, leaving_autograd_off])
def test_a_model_that_overrides_the_grad_mode_keeps_its_gradients(formula):
    model = Formula(formula).to(DEVICE)
    remedied(model, ["pad-to-buckets"])
    for length in (5, 11):
        with torch.set_grad_enabled(formula is leaving_autograd_off):
            assert model(torch.randint(20, (3, length), device=DEVICE)).grad_fn


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_layerdrop_draws_and_drops_as_in_eager(rate):
    model = without_dropout(randomized(bart(), torch.float32)).train()
    model.model.encoder.layerdrop = model.model.decoder.layerdrop = rate
    eager, batch, found = copy.deepcopy(model), batch_for(model, 12), []
    forward, _ = remedied(model, ["fused-norm"])
    for each in (model, eager):
        torch.manual_seed(0)
        found.append([*(each(**batch).loss for _ in range(3)), torch.rand(())])
    torch.testing.assert_close(*found)
    assert (len(forward.tracer.graphs) == 1) == (rate == 0)


def test_a_new_cache_follows_a_changed_config():
    model = randomized(t5(), torch.float32).eval()
    remedied(model, ["fused-norm"])
    batch = batch_for(model, 12)
    for layers in (1, 3):
        model.config.num_layers = model.decoder.config.num_layers = layers
        with torch.no_grad():
            assert len(model(**batch).past_key_values) == len(copy.deepcopy(model)(**batch).past_key_values) == layers


STEPS = [
    lambda m, x: x[:, 1:],
    lambda m, x: x[:, :-1],
    lambda m, x: x[:, :12],
    lambda m, x: x.cumsum(1),
    lambda m, x: x + x.sum(1, keepdim=True) / 9,
    lambda m, x: F.pad(x, (0, 0, 1, 2), value=0.5),
    lambda m, x: torch.cat([x[:, :2], x], 1),
    lambda m, x: torch.stack([x, x.sin()], 2).flatten(1, 2),
    lambda m, x: scores(x).softmax(-1) @ x,
    lambda m, x: scores(x).tril() @ x / 9,
    lambda m, x: F.scaled_dot_product_attention(x, x[:, 1:], x[:, 1:]),
    lambda m, x: F.conv1d(x.mT, m.conv.weight, padding=2).mT,
    lambda m, x: x[:, -torch.arange(x.shape[1], device=DEVICE)],
    lambda m, x: x.transpose(0, 1).reshape(-1, 4).tanh().view(-1, len(x), 4).transpose(0, 1),
    lambda m, x: x.reshape(-1, 4).softmax(-1).view(x.shape),
    lambda m, x: written(x, slice(None, 2)),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_of_ops_give_eagers_results(seed):
    first, second, third = random.Random(seed).choices(STEPS, k=3)
    compared_with_eager(Formula(lambda m, x, ids: 2 * third(m, second(m, first(m, x)))), lengths=(11, 13, 19))
