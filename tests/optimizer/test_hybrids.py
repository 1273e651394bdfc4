"""Scans and causal convolutions in transformers' hybrids, and in functions that only look like them."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from imitated_graphs import imitate_graphs
from kernel_checks import DEVICE, random
from rewriting import rewritten, without_code_generation
from small_models import remedied

from ceiling_scout.optimizer.hf import decode_step, static_cache

REMEDIES = ["causal-conv", "linear-scan"]
SMALL = {"vocab_size": 64, "hidden_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ATTENTION = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
MAMBA = {"mamba_n_heads": 2, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 8}
DELTA = {
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "layer_types": ["linear_attention", "full_attention"],
}
CONFIGS = {
    "mamba2": lambda: T.Mamba2Config(
        num_hidden_layers=1, num_heads=2, head_dim=16, state_size=8, n_groups=1, chunk_size=8, **SMALL
    ),
    "qwen3_5": lambda: T.Qwen3_5TextConfig(head_dim=32, **SMALL, **ATTENTION, **DELTA),
    "qwen3_next": lambda: T.Qwen3NextConfig(head_dim=8, mlp_only_layers=[0, 1], **SMALL, **ATTENTION, **DELTA),
    "olmo_hybrid": lambda: T.OlmoHybridConfig(**SMALL, **ATTENTION, **DELTA),
    "bamba": lambda: T.BambaConfig(attn_layer_indices=[1], **SMALL, **ATTENTION, **MAMBA),
    "falcon_h1": lambda: T.FalconH1Config(mamba_d_ssm=32, **SMALL, **ATTENTION | {"num_hidden_layers": 1}, **MAMBA),
    "granite": lambda: T.GraniteMoeHybridConfig(
        layer_types=["mamba", "attention"], num_local_experts=0, shared_intermediate_size=32,
        **SMALL, **ATTENTION, **MAMBA,
    ),
    "nemotron_h": lambda: T.NemotronHConfig(
        layers_block_type=["mamba", "attention"], mamba_num_heads=4, mamba_head_dim=8, ssm_state_size=8, n_groups=2,
        chunk_size=8, head_dim=8, num_attention_heads=2, num_key_value_heads=2, **SMALL,
    ),
    "zamba2": lambda: T.Zamba2Config(
        layers_block_type=["mamba", "hybrid"], n_mamba_heads=2, mamba_d_state=8, chunk_size=8, **SMALL, **ATTENTION
    ),
}  # fmt: skip


def hybrid(name):
    torch.manual_seed(0)
    model = T.AutoModelForCausalLM.from_config(CONFIGS[name]()).to(DEVICE).eval()
    for parameter in model.parameters():  # as initialized, a scan adds too little to the result to be seen in it
        parameter.data.normal_(std=0.3) if parameter.ndim > 1 else None
    return model


def tokens(*shape):
    return torch.randint(3, 64, shape, device=DEVICE)


def assert_near(found, expected):
    assert found.dtype == expected.dtype and (found - expected).norm() <= 1e-4 * expected.norm() + 1e-7


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_one_trace_serves_any_length_with_no_copy_for_a_layout(name, monkeypatch, capsys):
    monkeypatch.setenv("CEILING_SCOUT_PRINT_GRAPHS", "1")
    forward, _ = remedied(model := hybrid(name), REMEDIES)
    for ids in tokens(2, 11), tokens(2, 16):
        assert_near(model(ids, use_cache=False).logits, forward.original(ids, use_cache=False).logits)
    assert all(remedy.summary() for remedy in forward.remedies) and len(forward.tracer.graphs) == 1
    assert "scout.scan." in (printed := capsys.readouterr().err) and "in_memory_order" not in printed


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5"])
def test_gradients_with_checkpointing(name, monkeypatch, capsys):
    monkeypatch.setenv("CEILING_SCOUT_PRINT_GRAPHS", "1")
    model, ids = hybrid(name).train(), tokens(2, 19)
    model.gradient_checkpointing_enable()
    forward, _ = remedied(model, REMEDIES)
    found, expected = (
        torch.autograd.grad(run(ids, labels=ids, use_cache=False).loss, list(model.parameters()))
        for run in (model, forward.original)
    )
    for pair in zip(found, expected, strict=True):
        assert_near(*pair)
    assert all(remedy.summary() for remedy in forward.remedies) and "in_memory_order" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5"])
def test_decoding_updates_the_state_in_place(name, monkeypatch, capsys):
    monkeypatch.setenv("CEILING_SCOUT_PRINT_GRAPHS", "1")
    model, ids = hybrid(name), tokens(2, 6)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **options)
    remedied(model, REMEDIES)
    assert_near(torch.stack(model.generate(ids, **options).logits), torch.stack(expected.logits))
    step = (printed := capsys.readouterr().err).split("class ")[-1]
    assert "scout.scan_." in step and "scout.short_conv_." in step and "as_written" not in step
    assert "in_memory_order" not in printed and "with_gaps" not in printed
    assert "nn.softplus(" not in step and "repeat_interleave(2" not in step
    assert ".clone()" not in step.partition("scout.scan_.")[0].partition("scout.short_conv_.")[2]


@pytest.fixture
def graphs(monkeypatch):
    imitate_graphs(monkeypatch)
    monkeypatch.setattr(static_cache, "MIN_CAPACITY", 16)
    monkeypatch.setattr(decode_step, "CAPTURED_ON", (DEVICE,))


def assert_generates_alike(model, eager, batch, length, **options):
    ids, mask = tokens(batch, length), torch.ones(batch, length, dtype=torch.int64, device=DEVICE)
    mask[1:, :2] = 0
    options |= {"attention_mask": mask, "max_new_tokens": 7, "min_new_tokens": 7}
    found, expected = (each.generate(ids * mask, **options) for each in (model, eager))
    if options.get("return_dict_in_generate"):
        assert_near(torch.stack(found.logits), torch.stack(expected.logits))
    else:
        assert torch.equal(found, expected)
    return found, expected


@pytest.mark.filterwarnings("error:Ceiling Scout")
@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "falcon_h1"])
def test_generate_replays_a_captured_step(name, graphs):
    eager = copy.deepcopy(model := hybrid(name))
    forward, _ = remedied(model, ["unpad", *REMEDIES, "static-cache"])
    full = {"return_dict_in_generate": True, "output_logits": True}
    results = assert_generates_alike(model, eager, 3, 6, **full)
    assert_generates_alike(model, eager, 3, 13)
    assert_generates_alike(model, eager, 1, 5)
    assert_generates_alike(model, eager, 2, 5, num_beams=2)
    decoder = forward.remedies[-1].decoder
    assert decoder.steps_taken == 4 * 6 and all(step.replay for step in decoder.steps.values())
    assert len(forward.tracer.graphs) == 2
    ours, theirs = (each[decode_step.CACHE] for each in results)  # later calls have not written to it
    assert ours.get_seq_length() == theirs.get_seq_length()
    for pair in zip(static_cache.tensors_of(ours), static_cache.tensors_of(theirs), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5"])
def test_a_compiler_on_top_in_training_under_autocast_and_in_decoding(name, monkeypatch):
    without_code_generation(monkeypatch)
    eager, ids = copy.deepcopy(model := hybrid(name)), tokens(2, 9)
    forward, _ = remedied(model, [*REMEDIES, "torch-compile"])
    assert_generates_alike(model, eager, 2, 6)
    grads = []
    for each in model, eager:
        with torch.autocast(DEVICE, torch.float16):
            loss = each.train()(ids, labels=ids, use_cache=False).loss
        grads.append(torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(each.parameters()))]))
    assert (grads[0] - grads[1]).norm() < 0.02 * grads[1].norm() and all(each.summary() for each in forward.remedies)


@pytest.mark.filterwarnings("error:Ceiling Scout")
def test_a_step_with_all_the_decoding_kernels(graphs):
    eager = copy.deepcopy(model := hybrid("qwen3_5"))
    others = ["matrix-vector", "fused-norm", "gated-act", "rotary", "decode-attention", "batched-weights"]
    forward, _ = remedied(model, [*REMEDIES, *others, "static-cache"])
    assert_generates_alike(model, eager, 2, 4, return_dict_in_generate=True, output_logits=True)
    assert all(remedy.summary() for remedy in forward.remedies)


@pytest.mark.parametrize("name", ["qwen3_5", "bamba"])
def test_prompts_of_nearby_lengths_share_a_graph(name, graphs):
    eager = copy.deepcopy(model := hybrid(name))
    forward, _ = remedied(model, ["pad-to-buckets", "no-needless-mask", *REMEDIES, "cuda-graph", "static-cache"])
    for length in (9, 11, 13, 14):
        results = assert_generates_alike(model, eager, 2, length, return_dict_in_generate=True, output_logits=True)
    for pair in zip(*(static_cache.tensors_of(each[decode_step.CACHE]) for each in results), strict=True):
        assert_near(*pair)
    remedies = {remedy.name: remedy for remedy in forward.remedies}
    assert remedies["pad-to-buckets"].obstacle() is None
    # Newer transformers counts tokens in a tensor of the cache, and a graph that writes to an input is not captured.
    counts = any(hasattr(layer, "cumulative_length_linear") for layer in results[1][decode_step.CACHE].layers)
    assert sum(len(runner.replays) for runner in remedies["cuda-graph"]._runners) == (0 if counts else 1)


SEGMENT = 64


def convolved(x, weight):
    return F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], groups=len(weight))


def in_segments(x, weight, size=None):
    return torch.cat([convolved(part, weight) for part in x.split(size or SEGMENT, -1)], -1)


@pytest.mark.parametrize(("size", "length"), [(None, 70), (1024, 1030)])
def test_a_convolution_that_starts_anew_in_each_segment(size, length):
    def function(x, weight):
        return in_segments(x, weight, size).sin()

    given = random(1, 8, length), random(8, 4)
    torch.testing.assert_close(rewritten(function, "causal-conv")(*given), function(*given), atol=1e-2, rtol=1e-2)


def delta_rule_of_any_sign(q, k, v, g, beta):
    state, outs = 0, []
    for token in range(q.shape[1]):
        state, key = state * (-g[:, token, :, None, None].abs()).exp(), k[:, token, :, :, None]
        state = state + key * (beta[:, token, :, None] * (v[:, token] - (key * state).sum(-2)))[:, :, None]
        outs.append((q[:, token, :, :, None] * state).sum(-2))
    return torch.stack(outs, 1) * q.shape[-1] ** -0.5


def test_a_scan_that_takes_the_size_of_its_decay():
    def function(*given):
        return delta_rule_of_any_sign(*given), None

    given = *random(3, 2, 3, 2, 8), *random(2, 2, 3, 2).sigmoid()
    torch.testing.assert_close(rewritten(function, "linear-scan")(*given), function(*given))


def test_a_convolution_under_no_grad_can_be_written_to_without_its_remedy():
    def shifted(x, weight):
        with torch.no_grad():
            out = convolved(x.sin(), weight)
        return out.add_(x)

    given = random(2, 8, 9).requires_grad_(), random(8, 4)
    torch.testing.assert_close(rewritten(shifted, "fused-norm")(*given), shifted(*given))
