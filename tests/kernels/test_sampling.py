import pytest
import torch
import transformers as T
from kernel_checks import DEVICE, compiled_for_hopper

from ceiling_scout.kernels.ops.sampling import op


def sampled(logits, noise, top_k=0, **settings):
    state = op.new_state(*logits.shape, logits.device, samples=noise is not None, penalizes=False)
    state.settings.copy_(op.settings_of(**settings))
    if noise is not None:
        state.noise.copy_(noise)
    op.sample(logits, state, top_k)
    return state


def sorted_draw(logits, noise, top_k=0, top_p=1.0, min_p=0.0, temperature=1.0):
    scores = logits.double() / temperature
    scores = T.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    ranked, order = scores.softmax(1).sort(stable=True)
    dropped = (ranked.cumsum(1) <= 1 - top_p) | (ranked < min_p * ranked[:, -1:])
    dropped[:, -1] = False
    return (scores.softmax(1) / noise).masked_fill(dropped.scatter(1, order, dropped), -1).argmax(1)


FILTERS = [{"top_p": share} for share in (0.0, 0.03, 0.5, 0.9, 1.0)]
FILTERS += [{"top_k": 5}, {"min_p": 0.2}, {"top_k": 20, "top_p": 0.6, "min_p": 0.1, "temperature": 1.7}]


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("vocab", [1, 77, 300])
def test_it_draws_what_a_sort_does_among_ties_and_hidden_tokens(vocab, filters, monkeypatch):
    monkeypatch.setattr(op, "MAX_FILTER_BLOCK", 128)
    monkeypatch.setattr(op, "SCORE_BLOCK", 128)
    torch.manual_seed(vocab)
    logits = torch.randn(8, vocab, device=DEVICE) * 2
    logits[:4], logits[2:6, 1::3] = logits[:4].round(), -torch.inf
    noise = torch.empty_like(logits).exponential_()
    assert torch.equal(sampled(logits, noise, **filters).tokens[0], sorted_draw(logits, noise, **filters))


def test_greedy_takes_the_first_of_the_largest_as_argmax_does(monkeypatch):
    monkeypatch.setattr(op, "SCORE_BLOCK", 32)
    logits = torch.randn(4, 2, 90, device=DEVICE).round().half()[:, 1]
    logits[1], logits[2, 70] = -torch.inf, torch.nan
    assert torch.equal(sampled(logits, None).tokens[0], logits.argmax(1))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_with_no_distribution_ends_the_search_and_is_reported(value):
    logits = torch.full((1, 9), value, device=DEVICE)
    state = sampled(logits, torch.ones_like(logits), top_p=0.9)
    assert state.tokens[0].item() == 0 and not state.is_valid


def test_a_row_that_has_ended_is_padded_and_sees_one_key():
    state = op.new_state(2, 5, torch.device(DEVICE), samples=False, penalizes=False)
    state.is_end[3], logits = 1, torch.eye(5, device=DEVICE)[[3, 1]]
    state.pad.fill_(4)
    slots, ids, positions, position = (torch.ones(n, dtype=torch.int64, device=DEVICE) for n in (2, 2, (3, 2), 1))
    mask = torch.tensor([[1, 1, 0, 0], [0, 1, 0, 0]], device=DEVICE)
    for _ in range(3):  # the last has no slot left
        op.sample(logits, state)
        op.advance(state, slots, ids, positions, mask, position)
        assert mask[0].sum() <= 1 and mask[0, position.item() :].sum() == mask[0].sum()
    assert state.tokens[:3].T.tolist() == [[3, 4, 4], [1, 1, 1]] and ids.tolist() == [4, 1]
    assert mask[1].tolist() == [0, 1, 1, 1] and positions.unique().tolist() == position.tolist() == [4]


@pytest.mark.gpu
@pytest.mark.parametrize("filters", [{"top_p": 0.7}, FILTERS[-1]], ids=str)
@pytest.mark.parametrize("vocab", [50257, 128256])
def test_a_whole_vocabulary(vocab, filters):
    torch.manual_seed(0)
    logits = torch.randn(64, vocab, device=DEVICE).bfloat16()
    noise = torch.empty(64, vocab, device=DEVICE).exponential_()
    assert torch.equal(sampled(logits, noise, **filters).tokens[0], sorted_draw(logits, noise, **filters))


@pytest.mark.skipif(DEVICE == "cuda", reason="with a GPU it is compiled and run")
def test_it_compiles_without_spills():
    kernels = compiled_for_hopper(
        "from ceiling_scout.kernels.ops.sampling import op\n"
        "for vocab, samples, top_k in ((50257, False, 0), (50257, True, 0), (128256, True, 50)):\n"
        "    state = op.new_state(2, vocab, torch.device('cpu'), samples=samples, penalizes=top_k > 0)\n"
        "    op.sample(torch.ones(2, vocab).bfloat16(), state, top_k)\n"
        "op.advance(state, *(torch.ones(2, 256).long() for _ in range(5)))"
    )
    assert [kernel["spilled_bytes"] for kernel in kernels] == [0] * 7
