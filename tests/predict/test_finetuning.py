import json
import runpy
from pathlib import Path

import pytest
from model_configs import SMALL_HYBRID, SMALL_LLAMA, held

from ceiling_scout.hardware.gpus import named_gpu
from ceiling_scout.predict.prediction import predict, predict_layouts
from ceiling_scout.schema.prediction import Request
from ceiling_scout.utils.errors import ScoutError

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
H100 = [named_gpu("H100")]
WITH_PEFT = f"""
import peft, torch, transformers
def build():
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{SMALL_LLAMA}, use_cache=False)).bfloat16()
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, ids = torch.optim.AdamW(trained, fused=True), torch.ones(4, 128, dtype=torch.long)
    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model, step
"""


def gemm_flops(prediction):
    return sum(op.flops for op in prediction.ops if op.name == "aten::mm")


@pytest.mark.parametrize("case", ["lora_sft", "full_sft", "moe_train"])
def test_memory_and_time_are_close_to_the_published_runs(monkeypatch, case):
    pytest.importorskip("peft")
    monkeypatch.syspath_prepend(BENCHMARKS)
    benchmark = runpy.run_path(str(BENCHMARKS / "finetuning_prediction.py"))
    results = json.loads(benchmark["RESULTS"].read_text())
    assert benchmark["markdown"](results) in benchmark["PAGE"].read_text()
    today = benchmark["compared"](next(row for row in results["rows"] if row["case"] == case), results["gpu"])
    assert abs(today["memory_error"]) < 0.1 and abs(today["time_error"]) < 0.2


def test_training_leaves_more_room_for_fragmentation(predicted):
    prefill, train = (predicted(SMALL_LLAMA, mode=mode, length=2).gpus[0] for mode in ("prefill", "train"))
    assert (prefill.room_bytes, train.room_bytes) == pytest.approx(
        [0.95 * train.memory_bytes, 0.9 * train.memory_bytes]
    )


def test_lora_is_what_peft_runs(predicted, tmp_path):
    pytest.importorskip("peft")
    (tmp_path / "job.py").write_text(WITH_PEFT)
    theirs = predict(f"{tmp_path / 'job.py'}:build", H100, Request())
    ours = predicted(SMALL_LLAMA, lora=8, batch=4, length=128)
    assert ours.parameters + ours.trainable_parameters == theirs.parameters
    assert gemm_flops(ours) == gemm_flops(theirs)
    assert ours.totals.peak_memory_bytes == pytest.approx(theirs.totals.peak_memory_bytes, rel=0.01)
    assert ours.totals.step_us == pytest.approx(theirs.totals.step_us, rel=0.02)


def test_a_four_bit_base_is_smaller_and_is_dequantized_in_both_passes(predicted):
    wide, narrow = (predicted(SMALL_LLAMA, lora=8, dtype=dtype, length=8) for dtype in ("bf16", "int4"))
    assert held(wide) - held(narrow) == 2 * 256 * (768 + 3 * 512) * (16 - 4.25) / 8
    assert held(wide, "optimizer state") == held(narrow, "optimizer state")
    # The first layer's Q, K and V pass no gradient on.
    assert sum(op.calls for op in narrow.ops if op.name == "fused::dequantize") == 2 * 14 - 3


@pytest.mark.parametrize("lora", [None, 8])
def test_checkpointing_trades_time_for_memory(predicted, lora):
    config = SMALL_LLAMA | {"num_hidden_layers": 4, "vocab_size": 64}
    kept, redone = (predicted(config, mode="train", lora=lora, batch=8, checkpointing=on) for on in (False, True))
    assert redone.totals.peak_memory_bytes < 0.5 * kept.totals.peak_memory_bytes
    assert 1.2 < gemm_flops(redone) / gemm_flops(kept) < 1.6


def test_master_weights_take_sixteen_bytes_and_multiply_in_bf16(predicted):
    prediction = predicted(SMALL_LLAMA, master_weights=True, length=2)
    state = sum(held(prediction, name) for name in ("weights", "gradients", "optimizer state"))
    assert state == pytest.approx(16 * prediction.parameters, rel=0.001)
    assert {op.dtype for op in prediction.ops if op.name == "aten::mm"} == {"bfloat16"}


@pytest.mark.parametrize(
    "choices", [{"lora": 8, "dtype": "int4", "checkpointing": True}, {"master_weights": True}], ids=str
)
def test_layers_that_are_skipped_count_as_if_they_ran(predicted, monkeypatch, choices):
    layers = ["linear_attention"] * 4 + ["full_attention", "linear_attention"]
    config = SMALL_HYBRID | {"num_hidden_layers": 6, "layer_types": layers}
    predictions = []
    for min_ops in (10**6, 1):
        monkeypatch.setattr("ceiling_scout.predict.repeated_layers.MIN_OPS", min_ops)
        predictions.append(predicted(config, mode="train", batch=32, length=64, **choices))
    ran, copied = predictions
    assert (gemm_flops(copied), copied.active_parameters) == (gemm_flops(ran), ran.active_parameters)
    assert copied.totals.step_us == pytest.approx(ran.totals.step_us, rel=0.001)
    assert 0.9999 < copied.totals.peak_memory_bytes / ran.totals.peak_memory_bytes < 1.01


def test_layouts_of_lora_hold_the_narrow_base_and_transformers_activations(saved):
    prediction = predict_layouts(saved(SMALL_LLAMA), H100, 2, Request(lora=8, dtype="nf4", batch=2))
    whole = next(each for each in prediction.layouts.ranked if each.layout.zero == 1)
    expected = held(prediction) + 12 * prediction.trainable_parameters
    assert whole.state_bytes == pytest.approx(expected, rel=0.001)
    assert whole.activation_bytes >= held(prediction, "activations and cache") * 0.99
    assert all(each.layout.is_data_parallel_only for each in prediction.layouts.ranked)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"lora": 8, "mode": "decode"}, "for training"),
        ({"mode": "train", "dtype": "int4"}, "Add --lora"),
        ({"lora": 8, "dtype": "fp8"}, "not predicted"),
        ({"lora": 8, "master_weights": True}, "Leave out --master-weights"),
    ],
)
def test_options_that_do_not_go_together(predicted, choices, message):
    with pytest.raises(ScoutError, match=message):
        predicted(SMALL_LLAMA, **choices)


@pytest.mark.parametrize("name", ["", "adapter_config.json"])
def test_an_adapter_names_its_base_model_and_rank(tmp_path, name):
    fields = {"peft_type": "LORA", "r": 8, "base_model_name_or_path": "some/base", "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(fields))
    with pytest.raises(ScoutError, match=r"peft adapter.*'some/base'.*--lora 8\."):
        predict(str(tmp_path / name), H100, Request())
