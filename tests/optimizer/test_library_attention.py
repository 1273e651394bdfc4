import math

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from small_models import DEVICE, VOCABULARY, decoder, padding_mask, randomized, remedied, tokens

LENGTH = 7


class Attending(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.register_buffer("seen", torch.ones(1, 1, 9, 9, device=DEVICE).tril())

    def forward(self, q, k, v, mask):
        return self.formula(self, q, k, v, mask)


def by_buffer(self, q, k, v, mask):
    scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(8))
    scores = scores.masked_fill(self.seen[:, :, :LENGTH, :LENGTH] == 0, float("-inf"))
    return F.dropout(F.softmax(scores, dim=-1), 0.5, False) @ v


def by_triangle(self, q, k, v, mask):
    return (q @ k.mT + torch.full((LENGTH, LENGTH), -math.inf, device=q.device).triu(1)).softmax(-1) @ v


def by_input(self, q, k, v, mask):
    return (q @ k.mT / 3).masked_fill(mask, -1e9).softmax(3) @ v


def by_two_inputs(self, q, k, v, mask):
    return (q @ k.mT).masked_fill(mask & (mask | mask.T), -1e9).softmax(3) @ v


def by_einsum(self, q, k, v, mask):
    scores = (torch.einsum("bid,bjd->bij", q[0], k[0]) + v[1, :, :, :LENGTH]) / 2
    return torch.einsum("bij,bjd->bid", scores.softmax(-1), v[0]).view(-1)


def in_place(self, q, k, v, mask):
    scores = q @ k.mT
    scores /= torch.tensor(3.0, device=q.device)
    bias = v[..., :LENGTH] * 2
    bias += 1
    scores += bias
    scores.masked_fill_(mask, -math.inf)
    return torch.nn.Softmax(-1)(scores + 0).type_as(scores) @ v


def by_where(self, q, k, v, mask):
    lowest = torch.tensor(torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device)
    return (torch.where(self.seen[..., :LENGTH, :LENGTH].bool(), q @ k.mT, lowest) / 12).softmax(-1) @ v


def by_where_then_bias(self, q, k, v, mask):
    return (torch.where(mask, -1e30, q @ k.mT) - v[..., :LENGTH]).softmax(-1) @ v


def with_heads_in_the_batch(self, q, k, v, mask):
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    scores = torch.baddbmm(v[:, :1, :LENGTH], q, k.mT, beta=0.5, alpha=0.25).view(2, 3, LENGTH, -1)
    scores = (scores + v[:3, :, 1:]).masked_fill(mask, -math.inf).clamp(min=-1e30)
    return torch.bmm(scores.softmax(-1).view(6, LENGTH, LENGTH), v)


def onto_garbage(self, q, k, v, mask):
    garbage = q.new_full((3, LENGTH, LENGTH), math.nan)
    return torch.baddbmm(garbage, q[0], k[0].mT, beta=0, alpha=0.3).softmax(-1) @ v[0]


def less_its_peak(self, q, k, v, mask):
    scores = (q @ k.mT).masked_fill(mask, -1e9)
    return (scores - scores.max(-1, keepdim=True).values.detach()).softmax(-1) @ v


def with_a_second_mask_edited(self, q, k, v, mask):
    hidden = mask == 0
    hidden[:, 0] = False
    return by_input(self, by_input(self, q, k, v, mask == 0), k, v, hidden)


def with_a_bias_first_frozen(self, q, k, v, mask):
    bias = v[..., :LENGTH].float()
    with torch.no_grad():
        frozen = bias.to(q.dtype)
    return (((q @ k.mT + frozen).softmax(-1) @ v) @ k.mT + bias.to(q.dtype)).softmax(-1) @ v


def added_to_its_own_input(self, q, k, v, mask):
    tokens = (q + k + v).transpose(1, 2).contiguous()
    heads = tokens.transpose(1, 2)
    return tokens.add_(by_input(self, heads, heads, heads, mask).transpose(1, 2))


def less_the_peak_of_columns(self, q, k, v, mask):
    scores = q @ k.mT
    return (scores - scores.amax(-2, keepdim=True)).softmax(-1) @ v


def biased_by_itself(self, q, k, v, mask):
    scores = q @ k.mT
    return (scores * 2 + scores).softmax(-1) @ v


def with_keys_written_meanwhile(self, q, k, v, mask):
    keys = k.detach().clone()
    scores = q.detach() @ keys.mT + (q * k)[..., :LENGTH]
    keys[0].mul_(2)
    return scores.softmax(-1) @ v


def added_into_the_bias(self, q, k, v, mask):
    bias = v[..., :LENGTH] * 2
    return bias.add_(q @ k.mT).softmax(-1) @ v + bias.sum()


def floored(self, q, k, v, mask):
    return (q @ k.mT).clamp(min=-1.0).softmax(-1) @ v


def with_the_mask_scaled_away(self, q, k, v, mask):
    return ((q @ k.mT).masked_fill(mask, -1e9) * 1e-9).softmax(-1) @ v


def over_columns(self, q, k, v, mask):
    return (q @ k.mT).softmax(-2) @ v


def returning_weights(self, q, k, v, mask):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights.square().sum()


def weakly_masked(self, q, k, v, mask):
    return (q @ k.mT).masked_fill(mask, -3.0).softmax(-1) @ v


def assert_same(model, forward, mask):
    inputs = [torch.randn(2, 3, LENGTH, 8, dtype=torch.float64, device=DEVICE, requires_grad=True) for _ in "qkv"]
    found, expected = model(*inputs, mask), forward.original(*inputs, mask)
    torch.testing.assert_close(found, expected)
    seed = torch.randn_like(found)
    torch.testing.assert_close(torch.autograd.grad(found, inputs, seed), torch.autograd.grad(expected, inputs, seed))


@pytest.mark.parametrize(
    ("formula", "causal"),
    [
        *[(formula, [True]) for formula in (by_buffer, by_triangle, by_where)],
        *[(formula, [False]) for formula in (by_input, by_two_inputs, by_einsum, in_place, by_where_then_bias)],
        *[(formula, [False]) for formula in (with_heads_in_the_batch, onto_garbage, less_its_peak)],
        *[(formula, [False, False]) for formula in (with_a_second_mask_edited, with_a_bias_first_frozen)],
        (added_to_its_own_input, [False]),
        *[(formula, []) for formula in (over_columns, returning_weights, weakly_masked, less_the_peak_of_columns)],
        *[(formula, []) for formula in (biased_by_itself, with_keys_written_meanwhile, added_into_the_bias)],
        *[(formula, []) for formula in (floored, with_the_mask_scaled_away)],
    ],
)
def test_spellings(formula, causal):
    model, calls = Attending(formula).to(DEVICE), []
    forward, _ = remedied(model, ["library-attention"])

    def note_calls(run, graph, _):
        calls.extend(node.kwargs["is_causal"] for node in graph.graph.nodes if "is_causal" in node.kwargs)
        return run

    forward.remedies[0].build = note_calls
    future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
    assert_same(model, forward, future)
    model.seen.fill_(1)
    assert_same(model, forward, future.T.contiguous())
    assert calls == causal


def test_a_transformers_model_with_eager_attention():
    model, ids = decoder(dtype=torch.float32, attn_implementation="eager").eval(), tokens()
    forward, _ = remedied(model, ["library-attention"])
    with torch.no_grad():
        found, expected = model(ids, padding_mask()).logits, forward.original(ids, padding_mask()).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert "2 places" in forward.remedies[0].summary()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Bloom", {}),
        ("XGLM", {"ffn_dim": 64}),
        ("GPTNeo", {"attention_types": [[["global", "local"], 1]], "window_size": 4}),
        ("CodeGen", {"n_head": 4, "rotary_dim": 8}),
        ("MPNet", {}),
        ("DebertaV2", {}),
        ("DebertaV2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}),
    ],
)
def test_models_that_only_write_attention_out(family, options):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = getattr(T, f"{family}Config")(**sizes, **options)
    model = randomized(T.AutoModel.from_config(config, attn_implementation="eager"), torch.float32)
    forward, _ = remedied(model.eval(), ["library-attention"])
    ids = tokens()
    for mask in (padding_mask(), padding_mask().flip(1)):
        found, expected = (run(ids, attention_mask=mask)[0] for run in (model, forward.original))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        seed, embedding = torch.randn_like(found) * mask[..., None], model.get_input_embeddings().weight
        grads = [torch.autograd.grad(result, embedding, seed) for result in (found, expected)]
        torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)
    # Scores for relative positions are made from the queries, and a library kernel would have to store them.
    assert ("2 places" in (forward.remedies[0].summary() or "")) != ("relative_attention" in options)


@pytest.mark.parametrize(("changes", "masks"), [(False, 1), (True, 2)])
def test_layers_share_a_mask_unless_it_changes_between_them(changes, masks):
    def twice(self, q, k, v, mask):
        mask = mask.clone()
        q = by_input(self, q, k, v, ~mask[None])
        if changes:
            mask[:, 0] = True
        return by_input(self, q, k, v, ~mask[None])

    model, made = Attending(twice), []
    forward, _ = remedied(model, ["library-attention"])
    forward.remedies[0].build = lambda run, graph, _: made.append(graph.code.count(".shifted_mask.")) or run
    assert_same(model, forward, torch.eye(LENGTH, dtype=torch.bool, device=DEVICE))
    assert made == [masks]


def test_float16_hides_keys_with_its_own_lowest_number():
    def formula(self, q, k, v, mask):
        return (q @ k.mT).masked_fill(mask, torch.finfo(q.dtype).min).softmax(-1) @ v

    model, padded = Attending(formula), torch.arange(LENGTH, device=DEVICE) > 3
    forward, _ = remedied(model, ["library-attention"])
    inputs = [*torch.randn(3, 2, 3, LENGTH, 8, device=DEVICE).half(), padded[:, None] | padded]
    torch.testing.assert_close(model(*inputs), forward.original(*inputs), atol=1e-2, rtol=1e-2)
    assert forward.remedies[0].summary()


def test_a_product_with_a_wider_result_is_left_alone():
    model = Attending(lambda self, q, k, v, mask: torch.bmm(q, k.mT, out_dtype=torch.float32).softmax(-1).half() @ v)
    forward, _ = remedied(model, ["library-attention"])
    model(*torch.empty(3, 2, LENGTH, 8, dtype=torch.float16, device="meta"), None)  # the CPU has no such product
    assert not forward.remedies[0].summary()


def test_a_length_that_could_vary_until_it_met_the_mask():
    def twice(self, q, k, v, mask):
        return by_input(self, by_input(self, q, k, v, mask), k, v, mask)

    model, inputs = Attending(twice), [torch.randn(2, 3, LENGTH, 8, device=DEVICE) for _ in "qkv"]
    forward, _ = remedied(model, ["library-attention"])
    for each in inputs:
        torch._dynamo.maybe_mark_dynamic(each, (0, 2))
    mask = torch.rand(2, 1, LENGTH, LENGTH, device=DEVICE) < 0.5
    torch.testing.assert_close(model(*inputs, mask), forward.original(*inputs, mask))
    assert "2 places" in forward.remedies[0].summary()


def test_a_large_float32_bias_is_not_lost_in_16_bits():
    def alibi(self, q, k, v, future):
        scores = q @ k.mT / 4 + torch.arange(-511, 1, device=q.device) / 2
        return scores.masked_fill(future, -math.inf).softmax(-1).to(v.dtype) @ v

    model, future = Attending(alibi), torch.ones(512, 512, dtype=torch.bool, device=DEVICE).triu(1)
    forward, _ = remedied(model, ["library-attention"])
    inputs = torch.randn(3, 1, 1, 512, 16, device=DEVICE).bfloat16()
    exact = forward.original(*inputs.double(), future)
    ours, eagers = ((run(*inputs, future) - exact).norm() for run in (model, forward.original))
    assert forward.remedies[0].summary()
    assert ours <= 2 * eagers


def lowest(x):
    return torch.finfo(x.dtype).min


MASKINGS = {
    "filled with -inf": lambda z, hide, future: z.masked_fill(hide, -math.inf),
    "-inf added": lambda z, hide, future: z + torch.where(hide, -math.inf, 0.0),
    "-1e9 added": lambda z, hide, future: z + hide * -1e9,
    "-1e9 added to whole rows": lambda z, hide, future: z + hide.all(-1, keepdim=True) * -1e9,
    "added, then scaled": lambda z, hide, future: (z + hide * -1e9).masked_fill(future, -1e9) / 16,
    "filled, then added": lambda z, hide, future: torch.where(future, lowest(z), z) + hide[..., -1:, :] * lowest(z),
    "added twice": lambda z, hide, future: z + hide * lowest(z) + hide * lowest(z),
    "added, then floored": lambda z, hide, future: torch.max(z + hide * lowest(z), torch.tensor(lowest(z))),
    "clamped": lambda z, hide, future: z.masked_fill(hide, -math.inf).clamp(min=lowest(z)),
}


@pytest.mark.parametrize("masking", MASKINGS.values(), ids=MASKINGS)
def test_queries_that_see_no_key_have_eagers_values_and_gradients(masking):
    def formula(self, q, k, v, mask):
        return torch.nan_to_num(masking(q @ k.mT / 3 + mask[0], *mask[1:]).softmax(-1) @ v)

    model, positions = Attending(formula), torch.arange(LENGTH, device=DEVICE)
    forward, _ = remedied(model, ["library-attention"])
    padded = positions < torch.tensor([0, 3], device=DEVICE).view(2, 1, 1, 1)
    inputs = [torch.randn(2, 3, LENGTH, size, device=DEVICE, requires_grad=True) for size in (8, 8, 8, LENGTH)]
    masks = inputs[3], padded | padded.mT, positions > positions[:, None]
    found, expected = (run(*inputs[:3], masks) for run in (model, forward.original))
    torch.testing.assert_close(found, expected)
    seed = torch.randn_like(found)
    grads = (torch.autograd.grad(result, inputs, seed) for result in (found, expected))
    torch.testing.assert_close(*grads, equal_nan=True, atol=1e-5, rtol=1e-4)
    assert forward.remedies[0].summary()


def by_positions(q):
    positions = torch.arange(q.shape[2], device=q.device)
    return positions > positions[:, None]


@pytest.mark.parametrize(
    ("hidden", "causal"),
    [
        (lambda self, q: self.seen[:, :, : q.shape[2], : q.shape[2]] == 0, True),
        (lambda self, q: by_positions(q).expand(q.shape[0], 1, -1, -1), True),
        (lambda self, q: torch.ones(q.shape[2], q.shape[2], device=q.device).tril() == 0, True),
        (lambda self, q: torch.ones(q.shape[2], q.shape[2], device=q.device).tril().triu(-20) == 0, False),
        (lambda self, q: self.seen.triu(-4)[:, :, : q.shape[2], : q.shape[2]] == 0, False),
    ],
    ids=["buffer", "positions", "triangle", "long window", "short window"],
)
def test_a_mask_is_causal_only_if_it_is_at_every_length(hidden, causal):
    model = Attending(lambda self, q, k, v, mask: by_input(self, q, k, v, hidden(self, q)))
    forward, calls = remedied(model, ["library-attention"])[0], []
    forward.remedies[0].build = lambda run, graph, _: calls.append("is_causal = True" in graph.code) or run
    for length in (4, 9):
        q = torch.randn(2, 3, length, 8, device=DEVICE)
        torch._dynamo.maybe_mark_dynamic(q, (0, 2))
        torch.testing.assert_close(model(q, q, q, None), forward.original(q, q, q, None))
    assert calls[0] == causal


def test_padded_queries_that_see_no_key_and_a_result_written_in_place():
    model, padded = Attending(lambda *args: by_input(*args).mul_(2)), torch.arange(LENGTH, device=DEVICE) > 3
    forward, _ = remedied(model, ["library-attention"])
    assert_same(model, forward, padded[:, None] | padded)
    assert forward.remedies[0].summary()
