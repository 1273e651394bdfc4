"""What `matrix-vector`, `decode-attention`, `int4` and `fp8` make of a decode step."""

import pytest
import torch
import transformers as T
from optimizer.test_generate import BOTH_HALVES, KERNELS, TOKENS, assert_same, graphs, last_step, pair  # noqa: F401
from quantized_checks import relative_error, round_as_a_gpu_does
from small_models import DEVICE, decoder, padding_mask, randomized, remedied, tokens

from ceiling_scout.kernels import quantize_weight
from ceiling_scout.kernels.ops.gemv import launch
from ceiling_scout.optimizer.passes import _quantize_linear
from ceiling_scout.optimizer.pipeline import known_remedies

pytestmark = pytest.mark.filterwarnings("ignore:Ceiling Scout")

SHORT = {"max_new_tokens": 3, "min_new_tokens": 3}
LOGITS = SHORT | {"return_dict_in_generate": True, "output_logits": True}
LAYER = ["matrix_vector", "rotate_store_attend", *["matrix_vector"] * 3]


def launches(model):
    """Our ops in the last step from its first linear layer on, and torch's that compute anything."""
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run, args = last_step(model)._graph
        run(*args)
    computing = {f"aten::{name}" for name in ("linear", "mul", "add", "cat", "rms_norm", "layer_norm", "index_copy_")}
    ours = [event for event in profile.events() if event.name.startswith("ceiling_scout")]
    leaves = [event for event in ours if not any(child in ours for child in event.cpu_children)]
    found = leaves + [event for event in profile.events() if event.name in computing and not event.cpu_parent]
    names = [event.name.split("::")[1] for event in sorted(found, key=lambda event: event.time_range.start)]
    return names[next(index for index, name in enumerate(names) if "matrix_vector" in name) :]


@pytest.mark.parametrize("family", ["Qwen3", "Qwen2"])
def test_a_layer_is_five_ops_and_the_head_one(family):
    model, eager, _ = pair(decoder(family, torch.float32, use_cache=True, num_hidden_layers=1), KERNELS)
    assert_same(model, eager, tokens(2, 6), attention_mask=padding_mask(2, 6).flip(1), **SHORT)
    assert launches(model) == [*LAYER, "matrix_vector"]


@pytest.mark.parametrize(
    ("family", "options"),
    [("Gemma3Text", {"sliding_window": 4}), ("Phi", {}), ("Olmo2", {}), ("Cohere", {})],
    ids=["norm after the transpose", "partial RoPE", "norm across heads", "interleaved RoPE"],
)
def test_other_ways_to_prepare_heads(family, options):
    model, eager, _ = pair(decoder(family, torch.float32, use_cache=True, num_hidden_layers=1, **options), KERNELS)
    assert_same(model, eager, tokens(1, 6), **SHORT)
    assert ("rotate_store_attend" in launches(model)) == (family != "Cohere")


def test_whispers_layer_leaves_nothing_unfused():
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None, "suppress_tokens": None}
    model = T.WhisperForConditionalGeneration(T.WhisperConfig(**sizes, **BOTH_HALVES, **TOKENS))
    model, eager, _ = pair(randomized(model, torch.float32), KERNELS)
    features = torch.randn(2, 8, 20, device=DEVICE)
    found, expected = (torch.stack(each.generate(features, **LOGITS).logits) for each in (model, eager))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
    assert [name for name in launches(model) if name != "matrix_vector"] == ["store_and_attend", "decode_attention"]


def test_one_trace_takes_each_batch_to_its_kernel(monkeypatch):
    batches, kernel = set(), launch.skinny_gemm
    monkeypatch.setattr(launch, "skinny_gemm", lambda x, *rest: batches.add(len(x)) or kernel(x, *rest))
    model = decoder(dtype=torch.float16, use_cache=True, num_hidden_layers=1)
    model, eager, _ = pair(model, ["matrix-vector", "static-cache"])
    for batch in (96, 1, 8):
        ids = tokens(batch, 3)
        found, expected = (each.generate(ids, **LOGITS).logits[1] for each in (model, eager))
        assert relative_error(found[:, 3:], expected[:, 3:].double()) < 0.01
    assert batches == {8}


@pytest.mark.parametrize("name", ["int4", "fp8"])
@torch.no_grad()
def test_quantized_layers_are_fused_too(name, monkeypatch):
    monkeypatch.setattr(_quantize_linear, "MIN_WEIGHTS", 2**10)
    round_as_a_gpu_does(monkeypatch)
    model = decoder("Qwen2", torch.float16, use_cache=True, num_hidden_layers=1, intermediate_size=96)
    layer, format = model.model.layers[0], known_remedies()[name].format
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    for group in (qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]):
        rounded = quantize_weight(torch.cat([each.weight for each in group]), format).dequantize()
        for each, part in zip(group, rounded.split([each.out_features for each in group]), strict=True):
            each.weight.copy_(part)  # so that rounding again changes little
    model, eager, _ = pair(model, [name, *KERNELS])
    for batch in (3, 1):
        ids = tokens(batch, 4)
        found, expected = (each.generate(ids, **LOGITS).logits[1] for each in (model, eager))
        assert relative_error(found[:, 3:], expected[:, 3:].double()) < 0.02
    assert launches(model) == [*(op.replace("matrix", "quantized_matrix") for op in LAYER), "matrix_vector"]


class OnAHalf(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.tanh().chunk(2, -1)[0])


@torch.no_grad()
def test_a_layer_that_reads_one_of_several_results():
    model, x = OnAHalf(32, 32).to(DEVICE), torch.randn(1, 64, device=DEVICE)
    forward, _ = remedied(model, ["matrix-vector"])
    torch.testing.assert_close(model(x), forward.original(x))
    assert forward.remedies[0].summary()
