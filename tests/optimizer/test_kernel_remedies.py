"""`gated-act`, `rotary`, `dropout-attention` and `padded-gemm`."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from kernel_checks import DEVICE, assert_close_as_eager, assert_matches_eager, random, results_and_gradients
from rewriting import applies, rewritten, without_code_generation
from small_models import VOCABULARY, decoder, randomized, remedied, tokens, training_step
from torch.utils._python_dispatch import TorchDispatchMode

from ceiling_scout import catalog
from ceiling_scout.optimizer.install import RemediedForward
from ceiling_scout.optimizer.verify.checker import AccuracyChecker
from ceiling_scout.optimizer.verify.snapshot import preserved


def half(*shape, scale=1.0):
    return random(*shape, dtype=torch.float16, scale=scale)


def gate_overwritten(gate, up):
    gate = gate.detach() * 1
    opened = F.silu(gate)
    gate += 1
    return opened * up


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda gate, up: F.silu(gate) * up, True),
        (lambda gate, up: up * (gate * gate.sigmoid()), True),
        (lambda gate, up: (F.gelu(gate, approximate="tanh") * up).view(-1), True),
        (lambda gate, up: F.silu(gate.transpose(0, 1)) * up.transpose(0, 1), True),
        (lambda gate, up: gate.sigmoid() * up, False),
        (lambda gate, up: F.silu(gate) * up[..., :1], False),
        (lambda gate, up: (opened := F.silu(gate)) * up + opened, False),
        (gate_overwritten, False),
    ],
)
def test_gated_activations_on_halves_of_one_projection(function, fused):
    assert applies("gated-act", lambda both: function(*both.chunk(2, -1)), half(3, 7, 48)) == fused


def swap_halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def front_only(x, cos, sin):
    return torch.cat((swap_halves(x[..., :8], cos, sin), x[..., 8:]), -1)


def by_pairs(x, cos, sin):
    low, high = x[..., :8], x[..., 8:]
    return torch.cat([low * cos[None] + high * sin[None], high * cos[None] - low * sin[None]], 3)


def no_rotation(x, cos, sin):
    return x * cos + torch.cat((x[..., 8:], x[..., :8]), -1) * sin


@pytest.mark.parametrize(
    ("turn", "heads_first", "table", "fused"),
    [
        (swap_halves, True, (2, 1, 5, 16), True),
        (swap_halves, False, (5, 1, 16), True),
        (front_only, True, (5, 8), True),
        (by_pairs, False, (5, 1, 8), True),
        (no_rotation, True, (5, 16), False),
        (swap_halves, True, (2, 5, 16), False),  # other angles for each head
    ],
)
def test_rotations_on_slices_of_one_projection(turn, heads_first, table, fused):
    cos, sin = half(*table), half(*table)

    def function(packed):
        q, k = packed.split([2, 2], 2) if len(table) == 3 and heads_first else packed.split([3, 1], 2)
        return [turn(x.transpose(1, 2) if heads_first else x, cos.to(x.dtype), sin.to(x.dtype)) for x in (q, k)]

    assert applies("rotary", function, half(2, 5, 4, 16)) == fused


def test_queries_and_keys_with_different_angles_are_left_alone():
    cos, sin = half(6, 16), half(6, 16)

    def function(q, k):
        return swap_halves(q, cos[1:], sin[1:]), swap_halves(k, cos[:-1], sin[:-1])

    assert not applies("rotary", function, half(2, 2, 5, 16), half(2, 2, 5, 16))


@pytest.mark.parametrize("family", ["Llama", "Phi3"])
@torch.no_grad()
def test_decoders_at_other_sizes(family):
    model = decoder(family, torch.float16).eval()
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    forward, _ = remedied(model, ["no-needless-mask", "gated-act", "rotary"])
    sizes = [(2, 8), (3, 5)] if family == "Llama" else [(2, 1)]
    for ids in (tokens(*size) for size in sizes):
        assert_close_as_eager(*(each(ids).logits for each in (model, eager, exact)))
    assert [remedy.num_matches for remedy in forward.remedies[1:]] == [2, 2]  # one trace serves both sizes


@pytest.mark.parametrize(("causal", "more"), [(True, ["torch-compile"]), (False, [])])
def test_dropout_attention_is_attention_under_the_mask_that_it_drew(causal, more, monkeypatch):
    def function(q, k, v):
        out = F.scaled_dot_product_attention(q, k, v, None, 0.25, causal, scale=0.2, enable_gqa=True)
        return out.view(2, 64, 64)

    def seeded(*inputs):
        torch.manual_seed(1)
        return forward(*inputs)

    def under_that_mask(q, k, v):
        weights = (q @ k.mT * 0.2).masked_fill(~visible, -torch.inf).softmax(-1)
        return (weights * kept / 0.75 @ v).view(2, 64, 64)

    without_code_generation(monkeypatch)
    forward = rewritten(function, "dropout-attention", *more)
    q, k, v = half(1, 2, 64, 64), half(1, 1, 64, 64), half(1, 1, 64, 64)
    visible = torch.ones(64, 64, dtype=torch.bool, device=DEVICE).tril(0 if causal else 64)
    showing = [x.requires_grad_() for x in (q * 0, k * 0, torch.eye(64).to(v).view_as(v).clone())]
    kept = seeded(*showing) != 0  # with these values, the output is the weights
    assert (kept[:, visible].float().mean() - 0.75).abs() < 0.03 and not kept[:, ~visible].any()
    assert not torch.equal(kept, forward(*showing) != 0)
    found, seeds = results_and_gradients(seeded, [q, k, v])
    expected, exact = (results_and_gradients(under_that_mask, [q, k, v], seeds, wide)[0] for wide in (False, True))
    for three in zip(found, expected, exact, strict=True):
        assert_close_as_eager(*three)
    assert forward.remedies[0].summary()


def test_attention_that_our_kernel_does_not_cover():
    def function(q, mask):
        attend = F.scaled_dot_product_attention
        return attend(q, q, q), attend(q, q, q, mask, 0.1), attend(q, q[:1], q[:1], None, 0.1)

    forward = rewritten(function, "dropout-attention")
    forward(half(2, 2, 8, 64), half(8, 8))
    assert forward.traced_anything and forward.remedies[0].summary() is None


@pytest.fixture
def any_size_is_padded(monkeypatch):
    monkeypatch.setattr(catalog, "UNALIGNED_LINEAR", replace(catalog.UNALIGNED_LINEAR, min_side=1, min_flops=1))


class GemmSizes(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.seen = {*getattr(self, "seen", ()), *args[-1].shape, *args[-2].shape}
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(("inputs", "outputs"), [(32, 37), (27, 40)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: F.linear(x, w, b).view(-1),
        lambda x, w, b: torch.addmm(b, x.flatten(0, 1), w.T.contiguous()),
        lambda x, w, b: x @ w.t() + b,
    ],
)
def test_padded_products(function, inputs, outputs, any_size_is_padded):
    operands = [half(2, 12, inputs), half(outputs, inputs), half(outputs)]
    forward = rewritten(function, "padded-gemm")
    assert_matches_eager(forward, function, operands)
    result = forward(*(operand.requires_grad_() for operand in operands))
    with GemmSizes() as gemms:
        result.sum().backward()
    assert all(size % 8 == 0 for size in gemms.seen)


def test_small_products_are_not_padded():
    assert not applies("padded-gemm", lambda x, w: F.linear(x, w), half(24, 27), half(37, 27))


def gpt2(dtype):
    config = T.GPT2Config(vocab_size=VOCABULARY + 3, n_embd=128, n_layer=2, n_head=2, use_cache=False)
    return randomized(T.GPT2LMHeadModel(config), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("more", [[], ["cuda-graph"], ["torch-compile", "cuda-graph"]], ids="+".join)
@pytest.mark.parametrize(
    ("build", "names"),
    [(decoder, ["gated-act", "rotary", "fused-loss"]), (gpt2, ["dropout-attention", "padded-gemm", "fused-loss"])],
    ids=["llama", "gpt2"],
)
def test_training_on_a_gpu(build, names, more, any_size_is_padded, monkeypatch):
    monkeypatch.setattr("ceiling_scout.optimizer.fx.size.MIN_OPS", 1)
    model = build(dtype=torch.bfloat16).train()
    optimizer = torch.optim.AdamW(model.parameters())
    step = training_step(model, optimizer, tokens(4, 128))
    names = ["no-needless-mask", *names, *more]
    with preserved(model, optimizer) as snapshot:
        forward = RemediedForward(model, names, strict=True)
        AccuracyChecker(model, step, snapshot).check(forward, calls=4)
        forward.forget()
    with preserved(model, optimizer):
        expected = torch.stack([step() for _ in range(12)])
    forward, _ = remedied(model, names)
    torch.testing.assert_close(torch.stack([step() for _ in range(12)]), expected, rtol=0.05, atol=0)
    assert all(remedy.summary() for remedy in forward.remedies)
