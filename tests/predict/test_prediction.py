import json
import runpy
from pathlib import Path

import model_configs as configs
import pytest

from ceiling_scout.hardware.gpus import named_gpu
from ceiling_scout.predict.configs import load_config
from ceiling_scout.predict.prediction import predict, predict_layouts
from ceiling_scout.schema.prediction import Request
from ceiling_scout.utils.errors import ScoutError

ROOT = Path(__file__).parents[2]
H100 = named_gpu("H100")


@pytest.fixture(scope="module")
def benchmark():
    return runpy.run_path(str(ROOT / "benchmarks" / "prediction.py"))


@pytest.mark.parametrize(
    ("name", "parameters", "active", "kv_bytes"),
    [
        ("LLAMA_8B", 8_030_261_248, None, 131_072),
        ("LLAMA_70B", 70_553_706_496, None, 327_680),
        ("MIXTRAL", 46_702_792_704, 46_702_792_704 - 32 * 6 * 3 * 4096 * 14336, 131_072),
        ("DEEPSEEK_V3", 671_026_419_200, 671_026_419_200 - 58 * 248 * 3 * 7168 * 2048, 70_272),
        ("NEMOTRON_H", 8_100_852_736, None, 16_384),
        ("MINITRON", 8_271_699_968, None, 131_072),
        ("OPT_13B", 12_853_473_280, None, 819_200),
    ],
)
def test_published_models(predicted, name, parameters, active, kv_bytes):
    prediction = predicted(getattr(configs, name), length=2)
    assert (prediction.parameters, prediction.active_parameters) == (parameters, active or parameters)
    assert prediction.kv_bytes_per_token == kv_bytes
    # Each Mamba layer: a [128, 64, 128] state in fp32, and 4 steps of its 10,240 channels.
    state_bytes = 24 * (128 * 64 * 128 * 4 + 4 * 10_240 * 2) if name == "NEMOTRON_H" else 0
    assert prediction.state_bytes_per_sequence == state_bytes
    assert prediction.fits == (2 * parameters < H100.memory_bytes)


@pytest.mark.parametrize("case", ["bert_infer", "llama_prefill", "llama_train", "gpt2_train"])
def test_gpu_time_is_within_a_fifth_of_the_traces(benchmark, case):
    assert abs(benchmark["from_source"](case)["error"]) < 0.2


def test_the_docs_show_the_saved_errors(benchmark):
    results = json.loads((ROOT / "benchmarks" / "results" / "prediction.json").read_text())
    assert benchmark["markdown"](results) in (ROOT / "docs" / "speed.md").read_text()


def test_modes(predicted):
    config = configs.SMALL_LLAMA
    prefill, decode, train = (predicted(config, mode=m, batch=4, length=256) for m in ("prefill", "decode", "train"))
    flops = [sum(op.flops for op in each.ops if op.name == "aten::mm") for each in (prefill, decode, train)]
    assert flops == [256 * flops[1], flops[1], 3 * 256 * flops[1]]
    assert decode.tokens_per_s == pytest.approx(4e6 / decode.totals.step_us)
    assert prefill.tokens_per_s == pytest.approx(1024e6 / prefill.totals.step_us)
    held = {holder.name: holder.bytes for holder in train.memory_holders}
    assert held["optimizer state"] == pytest.approx(2 * held["weights"], rel=0.01)
    assert decode.totals.peak_memory_bytes > held["weights"] + 4 * 256 * decode.kv_bytes_per_token
    assert {each.basis for each in (train, *train.findings)} == {"estimated"}


@pytest.mark.parametrize(
    ("config", "mode", "length"),
    [
        ({"model_type": "bert", "num_hidden_layers": 1}, "train", 512),
        ({"model_type": "t5", "num_layers": 1}, "train", 2048),
        ({"model_type": "t5", "num_layers": 1}, "decode", 2048),
        ({"model_type": "gpt2", "n_layer": 1}, "decode", 1023),
        ({"model_type": "vit", "num_hidden_layers": 1}, "prefill", None),
        (configs.MIXTRAL | {"num_hidden_layers": 1, "torch_dtype": "float16"}, "train", 2048),
    ],
)
def test_other_kinds_of_model(predicted, config, mode, length):
    prediction = predicted(config, mode=mode)
    assert (prediction.length, prediction.totals.counted_share) == (length, pytest.approx(1))


def test_positions_that_start_after_the_padding(predicted):
    config = {"model_type": "roberta", "num_hidden_layers": 1, "max_position_embeddings": 514}
    assert predicted(config).length == 512
    with pytest.raises(ScoutError, match="positions for 512"):
        predicted(config, length=513)


def test_a_head_that_only_the_checkpoint_would_untie(predicted):
    config = {"model_type": "t5", "num_layers": 1, "d_model": 64, "vocab_size": 1000}
    tied, untied = (predicted(config | {"tie_word_embeddings": tie}, length=2) for tie in (True, False))
    assert untied.parameters - tied.parameters == 64 * 1000


def test_a_model_of_text_and_images_decodes_and_says_what_is_idle(predicted):
    tower = {"model_type": "clip_vision_model", "num_hidden_layers": 1}
    prediction = predicted(
        {"model_type": "llava", "text_config": configs.SMALL_LLAMA, "vision_config": tower}, mode="decode", length=4
    )
    assert prediction.kv_bytes_per_token == 2 * 2 * 2 * 64 * 2
    assert "vision_tower" in prediction.notes[0]
    assert prediction.active_parameters == predicted(configs.SMALL_LLAMA, length=4).parameters


def test_an_unknown_model_type_is_built_as_its_architecture(predicted):
    renamed = predicted(configs.SMALL_LLAMA | {"model_type": "mine", "architectures": ["LlamaForCausalLM"]}, length=2)
    assert renamed.parameters == predicted(configs.SMALL_LLAMA, length=2).parameters
    assert "built as llama" in renamed.notes[0]


def test_an_encoder_is_handed_over_as_its_decoder_expects(predicted):
    config = {"model_type": "t5gemma"} | {key: {"num_hidden_layers": 1} for key in ("encoder", "decoder")}
    assert predicted(config, mode="decode", length=4).tokens_per_s


def test_decoding_attends_to_the_whole_cache_or_is_refused(predicted, monkeypatch):
    (row,) = [op for op in predicted(configs.SMALL_LLAMA, mode="decode", length=99).ops if op.family == "attention"]
    assert row.shapes[1][-2] == 100

    def forward_without_cache(model, inputs, use_cache, **_):
        return model(**inputs, use_cache=use_cache)

    monkeypatch.setattr("ceiling_scout.predict.steps.forward", forward_without_cache)
    with pytest.raises(ScoutError, match="did not decode from the cache"):
        predicted(configs.SMALL_LLAMA, mode="decode", length=99)


def test_decoding_holds_no_more_than_the_sliding_window(predicted):
    config = configs.SMALL_LLAMA | {"model_type": "mistral", "sliding_window": 32}
    short, long = (predicted(config, mode="decode", length=length).totals.peak_memory_bytes for length in (64, 1024))
    assert long == pytest.approx(short, rel=0.01)


def test_caches_of_other_kinds_are_counted_or_unknown(predicted):
    linear = predicted(configs.SMALL_LLAMA | {"model_type": "minimax", "head_dim": 64}, length=2)
    assert (linear.kv_bytes_per_token, linear.state_bytes_per_sequence) == (2 * 2 * 64 * 2, 4 * 64 * 64 * 2)
    compressed = {"model_type": "deepseek_v4", "num_hidden_layers": 1, "hc_sinkhorn_iters": 1}
    assert predicted(compressed, length=2).kv_bytes_per_token is None


def test_each_card_has_its_own_rates_and_formats(predicted):
    config = configs.LLAMA_8B | {"num_hidden_layers": 2}
    wide = predicted(config, "B200", "RTX5090", "GB10", mode="decode")
    b200, geforce, gb10 = (card.step_us for card in wide.gpus)
    assert b200 < geforce < gb10
    assert gb10 == pytest.approx((wide.parameters - 128256 * 4096) * 2 / 273e3, rel=0.3)  # the weights, read once
    narrow = predicted(config, "H100", "GB10", mode="decode", dtype="fp4")
    assert (narrow.gpus[0].lacks, narrow.gpus[0].step_us, narrow.device.name) == (["fp4"], None, "NVIDIA GB10")
    linear_weights = 2 * (3 * 4096 * 14336 + 2 * 4096 * 5120)
    assert wide.totals.peak_memory_bytes - narrow.totals.peak_memory_bytes == linear_weights * (16 - 4.5) / 8
    assert narrow.gpus[1].step_us < gb10
    assert sum(op.flops for op in narrow.ops if op.dtype.startswith("float4")) == 2 * linear_weights


def test_layouts_get_the_models_shape(saved):
    config = saved(configs.MIXTRAL | {"num_hidden_layers": 2})
    job = predict_layouts(config, [H100], 8, Request(batch=64, length=512)).layouts.job
    assert (job.layers, job.kv_heads, job.head_size, job.mlp_width, job.experts, job.batch) == (2, 8, 128, 28672, 8, 64)
    assert job.gated_mlp and not job.tied_embeddings


def test_layouts_say_when_a_size_was_left_to_its_default(saved):
    search = predict_layouts(saved({"model_type": "llama", "num_hidden_layers": 1}), [H100], 8, Request()).layouts
    assert "hidden_size = 4096" in search.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    text = json.dumps(configs.SMALL_LLAMA | {"model_type": "Llama"}, indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    config, notes = load_config(str(tmp_path))
    assert (config.hidden_size, notes) == (256, [])


def test_a_misspelled_size_is_pointed_out(predicted):
    config = {key.replace("vocab_size", "Vocab_Size"): value for key, value in configs.SMALL_LLAMA.items()}
    assert "vocab_size = 32000" in predicted(config, length=8).notes[0]


def test_experts_in_a_batched_product_are_narrowed(predicted):
    config = configs.SMALL_LLAMA | {"model_type": "llama4_text", "num_local_experts": 16}
    wide, narrow = (predicted(config, dtype=dtype, length=2).totals.peak_memory_bytes for dtype in ("bf16", "fp8"))
    assert narrow < 0.55 * wide


def test_experts_are_narrowed_too(predicted):
    wide, narrow = (predicted(configs.MIXTRAL | {"num_hidden_layers": 1}, dtype=dtype) for dtype in ("bf16", "fp8"))
    experts = [[op for op in each.ops if "grouped_mm" in op.name] for each in (wide, narrow)]
    assert [sum(op.flops for op in ops) for ops in experts] == [2 * 2 * 2048 * 3 * 4096 * 14336] * 2
    assert {op.dtype for op in experts[1]} == {"float8_e4m3fn"}


@pytest.mark.parametrize("model_type", ["llama", "homemade"])
def test_a_models_own_code_never_runs(tmp_path, predicted, model_type):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = configs.SMALL_LLAMA | {"model_type": model_type, "auto_map": code}
    if model_type == "llama":
        assert predicted(config, length=8).parameters
    else:
        with pytest.raises(ScoutError, match="own code is never run"):
            predicted(config)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "choices", "message"),
    [
        ("", {}, "not valid JSON"),
        ("[" * 100_000, {}, "not valid JSON"),
        ("[1]", {}, "model_type"),
        ({"model_type": "lama"}, {}, "Did you mean llama"),
        (configs.SMALL_LLAMA | {"hidden_size": "wide"}, {}, "hidden_size"),
        (configs.SMALL_LLAMA | {"vocab_size": -5}, {}, "cannot run without data"),
        (configs.SMALL_LLAMA | {"num_hidden_layers": 10**9}, {}, "limit is 1,024"),
        (configs.SMALL_LLAMA, {"batch": 2**20, "length": 2048}, "over the limit"),
        (configs.SMALL_LLAMA, {"dtype": "fp4"}, "H100 has no known rate for fp4"),
        (configs.SMALL_LLAMA, {"dtype": "fp8", "mode": "train"}, "not predicted"),
        ({"model_type": "gpt2"}, {"length": 4096}, "positions for 1,024"),
        ({"model_type": "bert", "num_hidden_layers": 1}, {"mode": "decode"}, "no decode step"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_configs_and_choices(predicted, config, choices, message):
    with pytest.raises(ScoutError, match=message):
        predicted(config, **choices)


def test_experts_that_are_sized_from_the_data_are_refused_and_never_left_out(predicted):
    try:
        prediction = predicted(configs.SMALL_LLAMA | {"model_type": "aria_text"}, length=2)
    except ScoutError as error:
        assert "needs a real run" in str(error)
    else:  # later versions of transformers group them
        assert any(op.name == "aten::_grouped_mm" for op in prediction.ops)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return model", "must return"),
        ("return model, lambda: None", "ran no tensor ops"),
        ("return model, lambda: model.weight[model.weight > 0]", r"line 4.*need a real run"),
    ],
)
def test_bad_functions(tmp_path, body, message):
    (tmp_path / "job.py").write_text(f"import torch\ndef build():\n    model = torch.nn.Linear(2, 2)\n    {body}\n")
    with pytest.raises(ScoutError, match=message):
        predict(f"{tmp_path / 'job.py'}:build", [H100], Request())


def test_a_position_bias_that_all_sequences_share_does_not_grow_with_the_batch(predicted):
    config = {"model_type": "t5", "num_layers": 1, "num_heads": 12, "vocab_size": 512}
    largest = predicted(config).gpus[0].largest_batch
    assert [predicted(config, batch=largest + more).gpus[0].fits for more in (0, 1)] == [True, False]
