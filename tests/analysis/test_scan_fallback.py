import pytest
import torch
import transformers as T
from made_up import TRACES, codes, findings, recorded

from ceiling_scout.hardware.gpus import named_gpu
from ceiling_scout.predict.prediction import predict
from ceiling_scout.schema.prediction import Request

SIZES = {"num_hidden_layers": 2, "hidden_size": 2048, "vocab_size": 1024}


def with_step(config, trains):
    model, ids = T.AutoModelForCausalLM.from_config(config).bfloat16(), torch.randint(1024, (2, 512))

    def step():
        with torch.set_grad_enabled(trains):
            logits = model(ids, use_cache=False).logits
        return logits.sum().backward() if trains else logits

    return model, step


def mamba2():
    return with_step(T.Mamba2Config(num_heads=64, n_groups=1, **SIZES), trains=False)


def delta_rule_training():
    config = T.Qwen3_5TextConfig(layer_types=["linear_attention"] * 2, intermediate_size=2048, **SIZES)
    return with_step(config, trains=True)


@pytest.mark.parametrize(("model", "name"), [("mamba2", "Mamba-2's scan"), ("delta_rule_training", "The gated delta")])
def test_the_fallback_is_named(model, name):
    report = predict(f"{__file__}:{model}", [named_gpu("H100")], Request())
    (finding,) = findings(report, "scan-fallback")
    assert finding is report.findings[0]
    assert finding.why.startswith(name) and "in 2 places" in finding.why and finding.remedy == "linear-scan"


def test_other_models_do_not_get_it():
    names = [path.name.removesuffix(".json.gz") for path in TRACES.glob("*.gz")]
    assert names and all("scan-fallback" not in codes(recorded(name)) for name in names)
