"""A mask is left out exactly when attention without it gives the same."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from kernel_checks import assert_close_as_eager
from padded_batches import Dispatched, texts
from rewriting import Function
from small_models import DEVICE, bert, decoder, remedied, tokens

from ceiling_scout.optimizer.padding import mask_reader
from ceiling_scout.optimizer.padding.masks import FULL, Band
from ceiling_scout.optimizer.runtime.cudagraph import DECODE_STEP


def attention_of(forward):
    """What the last call's attention was given: a mask, `is_causal`, `enable_gqa`."""
    (form,) = {
        (node.kwargs.get("attn_mask") is not None, node.kwargs.get("is_causal"), node.kwargs.get("enable_gqa", False))
        for node in forward.last_calls("scaled_dot_product")
    }
    return form


@pytest.fixture
def waits(monkeypatch):
    fetch, calls = mask_reader._fetch, []
    monkeypatch.setattr(mask_reader, "_fetch", lambda tensors: calls.append(len(tensors)) or fetch(tensors))
    return calls


@torch.no_grad()
def test_an_encoder_is_one_graph_and_decides_call_by_call(waits):
    model = bert(torch.float32)
    forward = Dispatched(model, "no-needless-mask")
    for lengths, masked in [([7, 7, 7], False), ([9, 4], True), ([5, 5], False)]:
        batch = texts(lengths)
        torch.testing.assert_close(forward(**batch)[0], model(**batch)[0])
        assert attention_of(forward) == (masked, False, False)
    assert (forward.traces, len(forward.built), waits) == (1, 2, [1, 1, 1])


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_decoder_gets_causal_attention_on_grouped_heads(checkpointed, waits):
    model = decoder().train()
    exact = copy.deepcopy(model).double()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    forward = Dispatched(model, "no-needless-mask")
    for _ in range(3):
        ids, runs = tokens(), [(forward, model), (model, model), (exact, exact)]
        grads = (torch.autograd.grad(run(ids)[0].sum(), each.parameters()) for run, each in runs)
        assert_close_as_eager(*map(torch.nn.utils.parameters_to_vector, grads))
    assert attention_of(forward) == (False, True, True)
    assert len(forward.last_calls("checkpoint")) == 4 * checkpointed  # each layer's body and its call
    assert len(waits) <= 1  # sizes alone make this mask


@torch.no_grad()
def test_packed_positions_and_a_window_keep_their_mask():
    model = decoder("Mistral", torch.float32, sliding_window=6).eval()
    forward = Dispatched(model, "no-needless-mask")
    for positions, masked in [([0, 1, 2, 3, 4], False), ([0, 1, 0, 1, 2], True), (range(6), False), (range(7), True)]:
        batch = {"input_ids": tokens(2, len(positions)), "position_ids": torch.tensor([positions] * 2, device=DEVICE)}
        torch.testing.assert_close(forward(**batch).logits, model(**batch).logits)
        assert attention_of(forward)[0] == masked


def attend(q, mask):
    return F.scaled_dot_product_attention(q, q, q, attn_mask=mask, is_causal=False)


def test_a_given_mask_is_dropped_only_if_it_is_plain(monkeypatch):
    monkeypatch.setattr(mask_reader, "MAX_PAIRS", 20)
    forward = Dispatched(Function(attend), "no-needless-mask", static=True)
    q, causal = torch.randn(2, 3, 5, 8, device=DEVICE), torch.ones(2, 1, 5, 5, device=DEVICE).tril().bool()
    nearly = causal.clone()
    nearly[1, 0, 4, 2] = False
    added = torch.zeros_like(causal, dtype=q.dtype)
    cases = [(causal, False), (nearly, True), (causal.mT.contiguous(), True), (causal | True, False), (added, False)]
    cases += [(added.masked_fill(~causal, value), value > -1e9) for value in (-torch.inf, -1e9, -3.0)]
    for mask, masked in cases:
        torch.testing.assert_close(forward(q, mask), attend(q, mask))
        assert attention_of(forward)[0] == masked


def test_a_causal_mask_stays_causal_behind_a_prefix():
    def prefixed(x, mask):
        q, seen = F.pad(x, (0, 0, 2, 0), value=1).unsqueeze(1), F.pad(mask, (2, 0), value=True)
        places = torch.arange(q.shape[2], device=DEVICE)
        return attend(q, (places <= places[:, None]) & seen[:, None, None])

    forward = Dispatched(Function(prefixed), "no-needless-mask")
    x, mask = torch.randn(3, 5, 8, device=DEVICE), torch.ones(3, 5, dtype=torch.bool, device=DEVICE)
    torch.testing.assert_close(forward(x, mask), prefixed(x, mask))
    assert attention_of(forward) == (False, True, False)


def test_a_mask_that_is_written_to_is_left_alone():
    def hide_first(q, mask):
        mask = mask.clone()
        mask[..., 0] = False
        return attend(q, mask)

    forward = Dispatched(Function(hide_first), "no-needless-mask", static=True)
    q, mask = torch.randn(2, 3, 5, 8, device=DEVICE), torch.ones(2, 1, 1, 5, dtype=torch.bool, device=DEVICE)
    torch.testing.assert_close(forward(q, mask), hide_first(q, mask))


def test_it_does_not_wait_in_a_decode_step_or_a_capture(monkeypatch, waits):
    forward = Dispatched(Function(attend), "no-needless-mask", static=True)
    q, mask = torch.randn(2, 3, 5, 8, device=DEVICE), torch.ones(2, 1, 1, 5, dtype=torch.bool, device=DEVICE)
    forward(q, mask)
    mask[..., 0] = False
    entered = DECODE_STEP.set(object())
    try:
        torch.testing.assert_close(forward(q, mask), attend(q, mask))
    finally:
        DECODE_STEP.reset(entered)
    monkeypatch.setattr(mask_reader, "is_capturing", lambda: True)
    torch.testing.assert_close(forward(q, mask), attend(q, mask))
    assert len(waits) == 1


@given(
    runs=st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=4),
    band=st.builds(Band, *[st.none() | st.integers(0, 3)] * 2),
    flips=st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=1),
)
def test_what_is_read_from_a_mask_rebuilds_it(runs, band, flips):
    def mask_of(sequence, kept, band):
        offset = np.arange(len(kept)) - np.arange(len(kept))[:, None]
        left, right = (np.inf if bound is None else bound for bound in band)
        return (sequence == sequence[:, None]) & kept & (-left <= offset) & (offset <= right)

    lengths, is_real = zip(*runs, strict=True)
    mask = mask_of(np.repeat(range(len(runs)), lengths), np.repeat(is_real, lengths), band)
    for query, key in flips:
        mask[query % len(mask), key % len(mask)] ^= True
    spans = mask.argmax(1), len(mask) - mask[:, ::-1].argmax(1), mask.sum(1)
    found = mask_reader._from_spans(FULL, *(each[None] for each in spans), len(mask))
    if found is None:
        assert flips or not any(is_real)
    else:
        kept = np.ones(len(mask), bool) if found.kept is None else found.kept[0]
        sequence = np.zeros(len(mask)) if found.starts is None else found.starts[0].cumsum()
        assert (mask_of(sequence, kept, found.band) == mask)[kept].all()


@torch.no_grad()
def test_where_every_batch_needs_its_mask_it_is_dropped_with_no_new_build_and_stops_waiting(waits):
    model, batch = bert(torch.float32).eval(), texts([9, 4])
    forward, _ = remedied(model, ["no-needless-mask", "fused-norm"])
    model(**batch)
    assert (forward.remedies[0].summary(), len(waits)) == (None, 1)
    assert "every batch needed" in forward.remedies[0].obstacle()
    assert forward.keep_only(["fused-norm"])
    for batch in (texts([8, 3]), texts([6, 6])):
        torch.testing.assert_close(model(**batch)[0], forward.original(**batch)[0])
    assert (forward.rewriter.builds, len(waits)) == (1, 1)
