import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from rewriting import rewritten
from small_models import DEVICE, VOCABULARY, padding_mask, randomized, remedied, tokens

HEADS = 3


class Biased(torch.nn.Module):
    def __init__(self, hiding):
        super().__init__()
        self.hiding = hiding

    def forward(self, q, k, v, table, seen):
        bias = table.permute(2, 0, 1)[None]
        hiding = torch.finfo(bias.dtype).min if self.hiding is None else self.hiding
        for _ in range(2):
            q = F.scaled_dot_product_attention(q, k, v, torch.where(seen, bias, hiding))
        return q


def inputs_of(queries, keys, dtype, bias_dtype):
    q, k, v = (torch.randn(3, length, HEADS, 16, device=DEVICE).transpose(1, 2) for length in (queries, keys, keys))
    table = torch.randn(queries, keys, HEADS, device=DEVICE) * 4
    seen = torch.arange(keys, device=DEVICE) < torch.tensor([keys, 4, 0], device=DEVICE).view(3, 1, 1, 1)
    return [q.to(dtype), k.to(dtype), v.to(dtype), table.to(bias_dtype)], seen


def results_of(run, floats, seen, seed):
    leaves = [each.detach().requires_grad_() for each in floats]
    result = run(*leaves, seen)
    return [result, *torch.autograd.grad(result, leaves, seed.to(result.dtype))]


def errors_of(run, plain, floats, seen, seed):
    found, exact = results_of(run, floats, seen, seed), results_of(plain, [x.double() for x in floats], seen, seed)
    return torch.stack([(each - right).norm() / right.norm() for each, right in zip(found, exact, strict=True)])


def graphs_of(forward):
    forward.rewriter.rewritten = []
    return forward.rewriter.rewritten


@pytest.mark.parametrize("hiding", [None, -math.inf, -1e4], ids=["lowest", "-inf", "-1e4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_values_and_gradients_with_a_row_that_sees_no_key(dtype, hiding):
    torch.manual_seed(0)
    model = Biased(torch.finfo(dtype).min if hiding is None else hiding)
    forward, _ = remedied(model, ["contiguous-mask"])
    graphs = graphs_of(forward)
    for queries, keys in ((37, 41), (19, 23)):
        floats, seen = inputs_of(queries, keys, dtype, dtype)
        seed = torch.randn(3, HEADS, queries, 16, device=DEVICE).to(dtype)
        ours, eagers = (errors_of(run, forward.original, floats, seen, seed) for run in (model, forward.original))
        # The math backend rounds only its results. So eager's fused kernel counts too, where it is right.
        dense = [*floats[:3], floats[3].permute(2, 0, 1).contiguous().permute(1, 2, 0)]
        fused = errors_of(forward.original, forward.original, dense, seen[[0, 1, 0]], seed)
        assert (ours <= 2 * torch.maximum(eagers, fused) + 1e-6).all(), (ours, eagers, fused)
    assert [graph.code.count(".contiguous_mask.") for graph in graphs] == [1] * len(graphs)
    assert forward.remedies[0].summary()


@pytest.mark.parametrize("autocast", [False, True])
def test_a_float32_mask_is_cast_only_under_autocast(autocast):
    """The cast makes the lowest float32 minus infinity, and so the last text's result zero."""
    model = Biased(None)
    forward, _ = remedied(model, ["contiguous-mask"])
    floats, seen = inputs_of(9, 9, torch.bfloat16, torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        found, expected = (run(*floats, seen) for run in (model, forward.original))
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.05)
    assert bool(found[2].any()) != autocast
    assert forward.remedies[0].summary()


@pytest.mark.parametrize("checkpoints", [False, True])
def test_t5_trains_as_in_eager(checkpoints, monkeypatch):
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = T.T5Config(decoder_start_token_id=0, dropout_rate=0, use_cache=False, **sizes)
    model = randomized(T.T5ForConditionalGeneration(config), torch.float32).train()
    if checkpoints:
        model.gradient_checkpointing_enable()
    eager, ids = copy.deepcopy(model), tokens()
    forward, _ = remedied(model, ["contiguous-mask"])
    losses = [each(ids, padding_mask(), labels=ids).loss for each in (model, eager)]
    torch.testing.assert_close(*losses)
    grads = [
        torch.autograd.grad(loss, list(each.parameters())) for loss, each in zip(losses, (model, eager), strict=True)
    ]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-3)
    attend, strided = F.scaled_dot_product_attention, []

    def noting(*args, attn_mask, **options):
        strided.append(attn_mask is not None and attn_mask.stride(-1) > 1)
        return attend(*args, attn_mask=attn_mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    eager(ids, padding_mask(), labels=ids)
    # Later releases of transformers copy the mask themselves. Dynamo cannot trace the first decoder's checkpoint.
    assert len(strided) == 6 and sum(strided) - checkpoints <= forward.remedies[0].num_matches <= sum(strided)


def test_a_contiguous_mask_is_left_alone():
    model = Biased(None)
    forward, _ = remedied(model, ["contiguous-mask"])
    (*qkv, table), seen = inputs_of(9, 9, torch.float32, torch.float32)
    model(*qkv, table.permute(2, 0, 1).contiguous().permute(1, 2, 0), seen)
    assert not forward.remedies[0].summary()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("through_its_base", [False, True])
def test_a_mask_that_is_written_between_layers_is_copied_again(mode, through_its_base):
    def layers(q, k, v, table):
        base = table.clone()
        mask = base.permute(2, 0, 1)[None]
        q = F.scaled_dot_product_attention(q, k, v, mask)
        (base if through_its_base else mask).neg_()
        return F.scaled_dot_product_attention(q, k, v, mask)

    torch.manual_seed(0)
    forward, (floats, _) = rewritten(layers, "contiguous-mask"), inputs_of(9, 9, torch.float32, torch.float32)
    with mode():
        torch.testing.assert_close(forward(*floats), layers(*floats), atol=1e-4, rtol=1e-3)
    assert forward.remedies[0].num_matches == 2


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_view_made_under_no_grad_shares_no_copy_with_one_that_is_trained(order):
    def layers(q, k, v, table, _):
        bias = table.permute(2, 0, 1)
        with torch.no_grad():
            frozen = bias[None]
        masks = frozen, bias[None]
        for index in order:
            q = F.scaled_dot_product_attention(q, k, v, masks[index])
            for _ in range(8):  # a trifling graph is left alone
                q = q.sin()
        return q

    torch.manual_seed(0)
    forward, inputs = rewritten(layers, "contiguous-mask"), inputs_of(9, 9, torch.float32, torch.float32)
    seed = torch.randn_like(inputs[0][0])
    torch.testing.assert_close(*(results_of(run, *inputs, seed) for run in (forward, layers)), atol=1e-4, rtol=1e-3)
    assert forward.remedies[0].num_matches == 2


@pytest.mark.parametrize("name", ["contiguous-mask", "library-attention"])
def test_attention_that_trains_only_its_bias_gets_no_fused_kernel(name):
    """As the first of these layers does. The second one's queries depend on the bias."""

    def layers(q, k, v, table):
        bias = table.permute(2, 0, 1)[None]
        for _ in range(2):
            is_written_out = name == "library-attention"
            q = (q @ k.mT + bias).softmax(-1) @ v if is_written_out else F.scaled_dot_product_attention(q, k, v, bias)
            for _ in range(8):  # a trifling graph is left alone
                q = q.sin()
        return q

    torch.manual_seed(0)
    forward, ((*qkv, table), _) = rewritten(layers, name), inputs_of(9, 9, torch.float32, torch.float32)
    grads = [torch.autograd.grad(run(*qkv, table.requires_grad_()).sum(), table) for run in (forward, layers)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-3)
    assert forward.remedies[0].num_matches == 1
