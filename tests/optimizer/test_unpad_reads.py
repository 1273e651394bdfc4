"""Whatever reads a packed model's padded positions gets eager's values, inside the graph or later."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from imitated_graphs import imitate_graphs
from padded_batches import Dispatched, texts
from small_models import DEVICE, VOCABULARY, decoder, remedied
from torch.utils.checkpoint import checkpoint

import ceiling_scout as cs
from ceiling_scout.kernels.ops.checksum.op import Checksums
from ceiling_scout.kernels.runtime import small
from ceiling_scout.optimizer.install import RemediedForward
from ceiling_scout.optimizer.padding import core, padded_call
from ceiling_scout.optimizer.runtime.fingerprints import Fingerprints
from ceiling_scout.optimizer.runtime.lazy_logits import LazyLogits
from ceiling_scout.optimizer.search import strategy
from ceiling_scout.optimizer.tracer import Tracer

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has no variable-length kernel in float64")
WIDTH = 8


class Toy(torch.nn.Module):
    """Two attention layers with `between` between them, and `head` after."""

    def __init__(self, head, between=lambda x: x):
        super().__init__()
        self.head, self.between = head, between
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH, dtype=torch.float64)
        self.layer, self.idle = (torch.nn.Linear(WIDTH, WIDTH, dtype=torch.float64) for _ in range(2))

    def attend(self, x, mask):
        heads = self.layer(x).unflatten(2, (2, -1)).transpose(1, 2)
        seen = mask.bool()[:, None, None]
        return x + F.scaled_dot_product_attention(heads, heads, heads, seen).transpose(1, 2).flatten(2)

    def forward(self, input_ids, attention_mask):
        x = self.attend(self.between(self.attend(self.embedding(input_ids), attention_mask)), attention_mask)
        return self.head(x, attention_mask, input_ids)


def first_token(x, mask, ids):
    return x[:, 0]


def first_token_and_states(x, mask, ids):
    return x[:, 0].sin().sum(), x


def gradients(model, *outputs):
    return torch.autograd.grad(sum(each.sin().sum() for each in outputs), list(model.parameters()), allow_unused=True)


def is_packed_and_right(model, batch, static=False):
    forward = Dispatched(model, "unpad", static=static)
    ours, eager = forward(**batch), model(**batch)
    torch.testing.assert_close((ours, gradients(model, ours)), (eager, gradients(model, eager)))
    return bool(forward.ran and forward.last_calls("varlen_attention"))


def shifted_loss(x, mask, ids):
    targets = (ids % WIDTH).masked_fill(mask == 0, -100)
    return F.cross_entropy(x[:, :-1].reshape(-1, WIDTH), targets[:, 1:].reshape(-1))


def against_a_target(x, mask, ids):
    with torch.no_grad():
        target = x[torch.arange(len(x)), mask.sum(1) - 1]
    return F.mse_loss(x[:, 0], target)


def with_a_detached_slice(x, mask, ids):
    with torch.no_grad():
        start = x[:, :2]
    return x[:, 0], start


HEADS = {
    "target-without-gradients": (against_a_target, True),
    "one-number": (lambda x, mask, ids: x.sum(-1)[0, 0], True),
    "viewed-in-its-own-order": (
        lambda x, mask, ids: (x.unflatten(2, (2, 4)).transpose(2, 3) * 2)[:, 0].transpose(1, 2).view(-1, WIDTH),
        True,
    ),
    "last-token": (lambda x, mask, ids: x[torch.arange(len(x)), mask.sum(1) - 1], True),
    "counted-from-the-end": (lambda x, mask, ids: x[torch.arange(len(x)), mask.sum(1) - 1 - x.shape[1], :], True),
    "two-of-each-row": (lambda x, mask, ids: x[:, torch.tensor([2, 0])], True),
    "one-token": (lambda x, mask, ids: x[1, 2], True),
    "first-token-and-mean": (lambda x, mask, ids: x[:, 0].tanh() * (x * mask[..., None]).sum(1).cos(), True),
    "written-through-a-view": (lambda x, mask, ids: ((y := x * 2)[:, 0].mul_(3), y[:, 0] + y[:, 1])[1], False),
    "scaled-by-the-length": (lambda x, mask, ids: x[:, 0].sin() * x.shape[1], True),
    "gathered": (lambda x, mask, ids: x.gather(1, (mask.sum(1) - 1)[:, None, None].expand(-1, 1, WIDTH)), True),
    "maximum": (lambda x, mask, ids: x.masked_fill(mask[..., None].expand_as(x) == 0, -torch.inf).amax(1), True),
    "where": (lambda x, mask, ids: torch.where(mask[..., None].bool(), x, 0.5).sum(1), True),
    "shifted-loss": (shifted_loss, True),
    "classes-second": (
        lambda x, mask, ids: F.cross_entropy(x.transpose(1, 2), ids % WIDTH * mask, ignore_index=0),
        True,
    ),
    "last-column": (lambda x, mask, ids: x[:, -1], False),
    "gathered-padding": (
        lambda x, mask, ids: x.gather(1, (mask.sum(1) % 4)[:, None, None].expand(-1, 1, WIDTH)),
        False,
    ),
    "plain-mean": (lambda x, mask, ids: x.mean(1), False),
    "other-mask": (lambda x, mask, ids: (x * mask.flip(1)[..., None]).sum(1), False),
    "shifted-after-mask": (lambda x, mask, ids: (x * mask[..., None] + 1).sum(1), False),
    "padding-in-loss": (lambda x, mask, ids: F.cross_entropy(x.flatten(0, 1), ids.flatten() % WIDTH), False),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_is_packed_only_if_it_reads_no_padding(name):
    head, packs = HEADS[name]
    assert is_packed_and_right(Toy(head), texts([7, 3, 5])) == packs


def in_place(x):
    y = x * 2
    y[..., :4].mul_(3)
    y += x
    return y


def written_across_positions(x):
    y = x * 2
    y[:, 1] = y[:, -1]
    return y


def chosen(x, dim):
    """As a router marks its choices."""
    marks = torch.zeros_like(x)
    marks.scatter_(dim, x.topk(2).indices, 1)
    return marks * x + torch.full_like(x, 0.5).scatter(dim, x.topk(3).indices, x[..., :3].sin())


def filled(x, *slices, then=lambda part: None):
    part = x.sin()
    parts = [part[..., : len(range(WIDTH)[each])] for each in slices]
    buffer = x.new_empty(x.shape)
    for each, source in zip(slices, parts, strict=True):
        buffer[..., each].copy_(source)
        then(part)
    return buffer


BETWEEN = {
    "scattered": (lambda x: chosen(x, -1), True),
    "scattered-along": (lambda x: chosen(x, 1), False),
    "filled": (lambda x: filled(x, slice(3), slice(3, -1), slice(-1, None)), True),
    "filled-twice": (lambda x: filled(x, slice(5), slice(3, None)), False),
    "changed-while-filled": (lambda x: filled(x, slice(3), slice(3, None), then=lambda part: part.mul_(2)), False),
    "features": (lambda x: torch.cat(x.softmax(-1).chunk(2, -1)[::-1], 2) / x.norm(2, -1, True), True),
    "moved": (lambda x: x.permute(2, 1, 0).cos().sum(0, keepdim=True).transpose(0, 2) * x, True),
    "flat": (lambda x: F.normalize(x.view(-1, WIDTH)).view(x.shape), True),
    "in-place": (in_place, True),
    "by-position": (lambda x: x * torch.arange(x.shape[1])[:, None] * torch.arange(len(x))[:, None, None], True),
    "softmax-along": (lambda x: x.softmax(1), False),
    "normalized-along": (F.normalize, False),
    "across-rows": (lambda x: x - x.mean(0, keepdim=True), False),
    "transposed": (lambda x: x + x.transpose(0, 1), False),
    "features-as-tokens": (lambda x: x + x.transpose(1, 2), False),
    "regrouped": (lambda x: x.view(WIDTH, -1, 2, 4).transpose(1, 2).reshape(x.shape), False),
    "shifted": (lambda x: F.pad(x[:, 1:], (0, 0, 0, 1)), False),
    "written-across": (written_across_positions, False),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_only_tokenwise_ops_are_packed_though_all_sizes_are_equal(name):
    between, packs = BETWEEN[name]
    assert is_packed_and_right(Toy(first_token, between), texts([8, 3, 5, 2, 8, 1, 4, 6]), static=True) == packs


@pytest.fixture
def toy():
    model = Toy(first_token_and_states)
    return model, copy.deepcopy(model), Dispatched(model, "unpad")


def test_a_returned_tensor_has_eagers_values_after_an_update(toy):
    model, eager, forward = toy
    batch = texts([7, 3, 5])
    (loss, states), (_, expected) = forward(**batch), eager(**batch)
    assert isinstance(states, LazyLogits) and states.shape == expected.shape and states.requires_grad
    loss.backward(retain_graph=True)
    torch.optim.AdamW(model.parameters(), lr=1, fused=True).step()
    batch["input_ids"].zero_()
    torch.testing.assert_close(states + 0, expected)


def test_gradients_flow_through_the_padding(toy):
    model, eager, forward = toy
    batch = texts([7, 3, 5])
    torch.testing.assert_close(gradients(model, *forward(**batch)), gradients(eager, *eager(**batch)))
    assert forward.last_calls("varlen_attention")


def test_dropped_outputs_cost_no_copy_and_no_new_table(toy, monkeypatch):
    model, _, forward = toy
    forward(**texts([7, 3, 5]))[0].backward()
    monkeypatch.setattr("ceiling_scout.kernels.ops.checksum.op._Launch", None)
    gc.collect()
    gc.disable()
    try:
        forward(**texts([7, 3, 5]))[0].backward()
        assert not padded_call._ALIVE
    finally:
        gc.enable()
    assert model.idle.weight.grad is None


@pytest.mark.parametrize("view", [torch.Tensor.detach, lambda weight: weight.data], ids=["counted", "data"])
def test_a_read_after_another_write_to_a_weight_is_refused(toy, view):
    model, _, forward = toy
    for _ in range(2):  # the second time, it is known to be training
        loss, states = forward(**texts([7, 3, 5]))
        loss.backward()
        view(model.layer.weight).mul_(1.01)
        with pytest.raises(RuntimeError, match='allow="padding"'):
            states.sum()


@pytest.mark.parametrize(
    "write", [lambda w: w.neg_(), lambda w: w.view(torch.uint8)[0, 0].bitwise_xor_(1)], ids=["signs", "bit"]
)
def test_a_write_that_keeps_the_norm_is_seen_even_before_the_backward_pass(toy, write):
    model, _, forward = toy
    forward(**texts([7, 3, 5]))[0].backward()
    _, states = forward(**texts([7, 3, 5]))
    write(model.layer.weight.data)
    with pytest.raises(RuntimeError, match='allow="padding"'):
        states.sum()


def test_a_training_call_reads_its_weights_once_to_see_later_writes(monkeypatch):
    sums, summed, start = [], Checksums.__call__, Fingerprints.__init__
    monkeypatch.setattr(Checksums, "__call__", lambda *args: sums.append(None) or summed(*args))
    monkeypatch.setattr(
        Fingerprints, "__init__", lambda self, *args: start(self, *args) or vars(self).update(_are_plain=True)
    )
    model, batch = decoder(num_hidden_layers=1).train(), texts([7, 3, 5])
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    forward, _ = remedied(model, ["unpad"])
    first, second = model(**batch).logits, model(**batch).logits
    assert isinstance(first, LazyLogits) and len(sums) == 2
    torch.testing.assert_close(first + 0, forward.original(**batch).logits, atol=0.1, rtol=0.1)
    model.model.norm.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match='allow="padding"'):
        second.sum()


@torch.inference_mode()
def test_packing_stops_if_the_padding_is_always_read(toy):
    _, eager, forward = toy
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for call in range(6):
            batch = texts([7, 3, 5])
            torch.testing.assert_close(forward(**batch)[1] + 0, eager(**batch)[1])
            assert bool(forward.last_calls("varlen_attention")) == (call < 3)
    assert sum("no longer removes" in str(each.message) for each in said) == 1
    assert forward.remedies[0].summary() is None


@pytest.mark.filterwarnings("ignore:Ceiling Scout. A backward pass")
def test_a_second_backward_pass_has_the_first_ones_dropout_though_packing_has_begun():
    model = Toy(first_token, between=lambda x: F.dropout(x, 0.5))
    forward, _ = remedied(model, ["unpad"])
    outputs = []
    for lengths in ([6, 6, 6], [7, 3, 5]):
        outputs.append(model(**texts(lengths)).sin().sum())
        assert bool(forward.remedies[0].summary()) == (len(outputs) == 2)
    for loss in outputs:
        torch.testing.assert_close(
            *(torch.autograd.grad(loss, model.layer.weight, retain_graph=True) for _ in range(2))
        )


@pytest.mark.filterwarnings("ignore:Ceiling Scout. A backward pass")
def test_a_returned_tensor_gets_its_gradient():
    model, batch = Toy(first_token_and_states), texts([7, 3, 5])
    expected = torch.autograd.grad(*model(**batch))
    forward, _ = remedied(model, ["unpad"])
    torch.testing.assert_close(torch.autograd.grad(*model(**batch)), expected)
    assert forward.remedies[0].summary()


def test_trials_share_one_core_and_leave_the_model_free(monkeypatch):
    write, writes = core._write, []
    monkeypatch.setattr(core, "_write", lambda *args: writes.append(1) or write(*args))
    model, batch = Toy(first_token), texts([7, 3, 5])
    tracer, weight = Tracer(model.forward), weakref.ref(model.layer.weight)
    for names in (["unpad"], ["unpad", "no-needless-mask"]):
        forward = RemediedForward(model, names, strict=True, tracer=tracer)
        torch.testing.assert_close(forward(**batch), model(**batch))
        assert forward.remedies[0].summary()
    forward.forget()
    del model, tracer, forward
    gc.collect()
    assert len(writes) == 1 and weight() is None


def test_zeros_if_allowed():
    model, batch = Toy(lambda x, mask, ids: x), texts([7, 3, 5])
    states = Dispatched(model, "unpad", allowed=["padding"])(**batch)
    expected = model(**batch) * batch["attention_mask"][..., None]
    assert type(states) is torch.Tensor
    torch.testing.assert_close((states, gradients(model, states)), (expected, gradients(model, expected)))


def test_logits_and_a_sliding_cache_are_computed_only_when_read(monkeypatch):
    model = decoder("Mistral", torch.float32, num_hidden_layers=1, sliding_window=4, use_cache=True)
    eager, batch = copy.deepcopy(model), texts([40, 13, 25])
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    forward, _ = remedied(model, ["unpad", "fused-loss"])
    with monkeypatch.context() as patch:
        patch.setattr(LazyLogits, "read_values", None)
        ours = model(**batch)
        ours.loss.backward()
    assert "padding is removed" in forward.remedies[0].summary() and "only if" in forward.remedies[1].summary()
    torch.optim.SGD(model.parameters(), lr=1).step()
    found, expected = ([each.loss, each.logits, each.past_key_values.layers[0].keys] for each in (ours, eager(**batch)))
    torch.testing.assert_close([each + 0 for each in found], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name, (_, packs) in HEADS.items() if packs])
def test_no_gradient_passes_through_a_head_under_no_grad(name):
    def head(x, mask, ids):
        with torch.no_grad():
            constant = HEADS[name][0](x, mask, ids)
        return x[:, 0] * constant.sum()

    is_packed_and_right(Toy(head), texts([7, 3, 5]))


def test_a_slice_that_is_returned_from_under_no_grad_passes_no_gradient():
    model, batch = Toy(with_a_detached_slice), texts([7, 3, 5])
    ours, eager = (first * start.sum(1) for first, start in (Dispatched(model, "unpad")(**batch), model(**batch)))
    torch.testing.assert_close((ours, gradients(model, ours)), (eager, gradients(model, eager)))


def test_a_head_after_an_op_with_two_results_is_captured_once(monkeypatch):
    def head(x, mask, ids):
        pooled = x.masked_fill(mask[..., None] == 0, -1e9).max(1)[0]
        for _ in range(9):
            pooled = (pooled * 1.1).sin()
        return pooled

    imitate_graphs(monkeypatch)
    model = Toy(head)
    eager, (forward, _) = copy.deepcopy(model), remedied(model, ["unpad", "cuda-graph"])
    for step in range(8):
        batch = texts([7 + step % 3, 3, 5])
        torch.testing.assert_close(*(gradients(each, each(**batch)) for each in (model, eager)))
    runner = forward.remedies[1]._runners[1]
    assert len(runner.replays) == 1 and len(runner._seen) <= 1


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("end", [lambda x: x, lambda x: x.view(x.shape)], ids=["own", "viewed"])  # as GPT-2 ends
@pytest.mark.parametrize("written", [0, 1], ids=["states", "view"])
@pytest.mark.parametrize(
    ("index", "packs"),
    [((slice(None), 0), False), ((..., slice(4)), False), ((slice(None), slice(-1)), True)],
    ids=["token", "features", "positions"],
)
def test_a_write_shows_in_both_the_returned_states_and_a_view_of_them(index, packs, written, end, trains):
    model, batch = Toy(lambda x, mask, ids: ((y := end(x)), y[index], x[:, 0].sum())), texts([7, 3, 5])
    (forward, _), found = remedied(model, ["unpad"]), []
    for run in (model, forward.original):
        with torch.set_grad_enabled(trains):
            results = run(**batch)
            results[written].mul_(2)
            read = results[1 - written] + 0
        found.append((read, gradients(model, read) if trains else ()))
    torch.testing.assert_close(*found)
    assert bool(forward.remedies[0].summary()) == packs


class ShortAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, seen):
        return F.scaled_dot_product_attention(x, x, x * self.scale, seen[:, None, None], dropout_p=0.5)


def test_a_few_ops_draw_the_same_dropout_in_both_passes_of_a_reentrant_checkpoint(monkeypatch):
    monkeypatch.setattr(small, "EAGER_BELOW", 2**20)
    model, seen = ShortAttention(), texts([7, 3, 5])["attention_mask"].bool()
    forward, _ = remedied(model, ["unpad"])
    forward.remedies[0].options = {"zeros": True}
    x = torch.randn(3, 2, 7, WIDTH, requires_grad=True)
    total = (checkpoint(model, x, seen, use_reentrant=True) * seen[:, None, :, None]).sum()
    total.backward()
    assert forward.remedies[0].summary()
    torch.testing.assert_close(model.scale.grad.sum(), total.detach(), atol=1e-4, rtol=1e-4)  # it is linear in them


class MaskedUnderVmap(Toy):
    """As transformers masks a text with images."""

    def attend(self, x, mask):
        heads, keys = self.layer(x)[:, None], torch.arange(x.shape[1])
        seen = torch.vmap(lambda row: row[keys] != 0)(mask)[:, None, None]
        return F.scaled_dot_product_attention(heads, heads, heads, seen)[:, 0]


def test_a_mask_made_under_vmap_stays():
    model, batch = MaskedUnderVmap(first_token), texts([7, 3, 5])
    expected, (forward, _) = model(**batch), remedied(model, ["unpad", "no-needless-mask"])
    ours = model(**batch)
    torch.testing.assert_close((ours, gradients(model, ours)), (expected, gradients(model, expected)))
    assert "cannot be computed ahead" in forward.remedies[0].obstacle()


def test_generate_keeps_its_padding():
    model, batch = decoder(dtype=torch.float32, num_hidden_layers=1, use_cache=True).eval(), texts([7, 3], "left")
    expected = model.generate(**batch, max_new_tokens=1)
    forward, _ = remedied(model, ["unpad"])
    assert torch.equal(model.generate(**batch, max_new_tokens=1), expected)
    assert forward.remedies[0].summary() is None


@pytest.mark.parametrize("head", [lambda x, mask, ids: (x,), lambda x, mask, ids: (x, x[:, 0])], ids=["bare", "pooled"])
def test_a_search_says_how_to_unpad_a_model_that_is_pooled_outside(head, monkeypatch, capsys):
    only_unpad = {"unpad": strategy.known_remedies()["unpad"]}
    monkeypatch.setattr(strategy, "known_remedies", lambda: only_unpad)
    model, mask = Toy(head).float(), torch.arange(12) < torch.tensor([[12], [3], [5]])
    ids = torch.randint(VOCABULARY, mask.shape)
    cs.optimize(model, torch.no_grad()(lambda: (model(ids, mask)[0] * mask[..., None]).sum(1)))
    printed = capsys.readouterr()
    assert "--allow padding" in " ".join((printed.out + printed.err).split())


class BrokenBeforeItsLayers(Toy):
    def forward(self, input_ids, attention_mask):
        x = self.embedding(input_ids)
        torch._dynamo.graph_break()
        return self.attend(x, attention_mask)


class BrokenAfterItsLayers(Toy):
    def forward(self, input_ids, attention_mask):
        x = self.attend(self.embedding(input_ids), attention_mask)
        torch._dynamo.graph_break()
        return self.head(x, attention_mask, input_ids)


@pytest.mark.parametrize(
    ("kind", "blamed"), [(BrokenAfterItsLayers, "a graph break"), (BrokenBeforeItsLayers, "outside the model")]
)
def test_a_graph_break_is_blamed_only_if_padded_tensors_cross_it(kind, blamed):
    model = kind(first_token)
    forward, _ = remedied(model, ["unpad"])
    for _ in range(2):
        model(**texts([7, 3, 5]))
    assert forward.remedies[0].summary() is None and blamed in forward.remedies[0].obstacle()


@pytest.mark.parametrize(
    ("head", "lengths", "cause"),
    [(shifted_loss, [7, 3], "label to -100"), (first_token, [7, 3], "other side"), (shifted_loss, [7, 0], "empty row")],
)
def test_a_batch_that_keeps_its_padding_says_why(head, lengths, cause):
    forward = Dispatched(Toy(head), "unpad")
    forward(**texts(lengths, "left"))
    assert forward.remedies[0].summary() is None and cause in forward.remedies[0].obstacle()


class Grouped(Toy):
    """One attention layer, whose one head of keys and values `between` repeats."""

    def forward(self, input_ids, attention_mask):
        heads = self.layer(self.embedding(input_ids)).unflatten(2, (2, -1)).transpose(1, 2)
        keys, seen = self.between(heads[:, :1] * 2), attention_mask.bool()[:, None, None]
        return F.scaled_dot_product_attention(heads, keys, keys, seen)[:, :, 0]


def repeated_without_gradients(keys):
    with torch.no_grad():
        return keys.repeat_interleave(2, 1)


def repeated_and_written(keys):
    keys = keys.repeat_interleave(2, 1)
    keys[:, 1] *= 2
    return keys


@pytest.mark.parametrize("repeat", [repeated_without_gradients, repeated_and_written])
def test_repeated_heads_that_differ_from_their_source_are_kept(repeat):
    is_packed_and_right(Grouped(None, repeat), texts([7, 3, 5]))


def test_a_model_that_turns_autograd_on_keeps_its_gradients():
    class Trained(Toy):
        def forward(self, input_ids, attention_mask):
            with torch.enable_grad():
                return super().forward(input_ids, attention_mask)

    model = Trained(first_token)
    remedied(model, ["unpad"])
    with torch.no_grad():
        assert model(**texts([7, 3, 5])).grad_fn
