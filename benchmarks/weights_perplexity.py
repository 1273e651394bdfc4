"""What narrow weights do to two pretrained models' perplexity, on one CPU core, through the kernels' references.

The results go to benchmarks/results/weights_perplexity.json, and their table into docs/speed.md.
"""

import hashlib
import math
import platform
import time
from functools import partial
from importlib.metadata import version
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D
from weights import publish

from ceiling_scout.costs.quantized.schemes import SCHEMES, dequantize, quantize
from ceiling_scout.kernels import fp8_linear, quantize_weight
from ceiling_scout.kernels.quant import layout
from ceiling_scout.optimizer.runtime.calibration import calibrate, importance_for

REMEDY = "int4, calibrated"
CASES = {
    name: (name, None) for name in ("fp8-e4m3-row", "fp8-e4m3-block", "mxfp8-e4m3-up", "int4", "nvfp4", "mxfp4-up")
}
CASES |= {f"fp8_linear, {sums}": (layout.FP8_BLOCKS, sums) for sums in ("fp32", "fp16")}  # these round activations too
CASES[REMEDY] = ("int4", None)
MODELS = {
    "openai-community/gpt2": list(CASES),
    "HuggingFaceTB/SmolLM2-135M": ["fp8-e4m3-block", "fp8_linear, fp32", "int4", REMEDY],
}
PAGES = ("execmodel", "objects", "exceptions", "customization")  # prose from Python's language reference
WINDOWS, WINDOW = 3, 1024
STRETCH = 93  # tokens. Neighbours' losses are not independent, so the error is worked out from stretches of them


def predictions(model, windows):
    """Each token's loss, and a sample of the logits."""
    losses, sample = [], []
    for tokens in windows:
        logits = model(tokens[None], use_cache=False).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none"))
        sample.append(logits[::8].clone())
    return torch.cat(losses).double(), torch.cat(sample).double()


def matrix_of(layer):
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def narrow(layer, weight, name, accumulate, importance):
    """Where a kernel takes the format, its packed weights must hold the very same values."""
    if importance is None:
        rounded = torch.from_numpy(dequantize(quantize(weight, SCHEMES[name])))
    else:
        rounded = quantize_weight(torch.from_numpy(weight), name, importance).dequantize()
    matrix_of(layer).copy_(rounded)
    vars(layer).pop("forward", None)
    if name in layout.FORMATS and importance is None:
        packed = quantize_weight(torch.from_numpy(weight), name)
        assert torch.equal(packed.dequantize(), rounded), name
        if accumulate:
            layer.forward = partial(fp8_linear, weight=packed, bias=layer.bias, accumulate=accumulate)


def linear_layers(model):
    """All but the head, as outputs × inputs: groups must run along the inputs."""
    layers = [each for each in model.base_model.modules() if isinstance(each, Conv1D | torch.nn.Linear)]
    return {layer: matrix_of(layer).contiguous().numpy().copy() for layer in layers}


def measure(name, cases, text):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(name)(text, truncation=True, max_length=WINDOWS * WINDOW).input_ids
    windows, originals = torch.tensor(tokens).view(WINDOWS, WINDOW), linear_layers(model)
    calibrate(model)
    baseline, logits = predictions(model, windows)
    size = sum(weight.nbytes for weight in originals.values())
    yield {"model": name, "case": "fp32", "bytes": size, "perplexity": baseline.mean().exp()}
    for case in cases:
        format, accumulate = CASES[case]
        for layer, weight in originals.items():
            narrow(layer, weight, format, accumulate, importance_for(model, layer.weight) if case == REMEDY else None)
        narrowed, narrowed_logits = predictions(model, windows)
        changes = (narrowed - baseline).view(-1, STRETCH).mean(1)
        yield {
            "model": name,
            "case": case,
            "bytes": sum(SCHEMES[format].stored_bytes(*weight.shape) for weight in originals.values()),
            "perplexity": narrowed.mean().exp(),
            "change": changes.mean().expm1(),
            "standard_error": changes.std() / math.sqrt(len(changes)),
            "logits_error": (narrowed_logits - logits).norm() / logits.norm(),
        }


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    text = " ".join(" ".join(topics[page] for page in PAGES).split())
    rows = [row for name, cases in MODELS.items() for row in measure(name, cases, text)]
    rows = [{key: round(x.item(), 4) if torch.is_tensor(x) else x for key, x in row.items()} for row in rows]
    lines = [
        "| Model | Weights | Size of the linear layers | Perplexity | Change ± standard error | Error of the logits |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for row in rows:
        change = f"{row['change']:+.1%} ± {row['standard_error']:.1%}" if "change" in row else ""
        error, size = f"{row['logits_error']:.3f}" if "change" in row else "", f"{row['bytes'] / 1e6:.0f} MB"
        model = "" if "change" in row else row["model"].partition("/")[2]
        lines.append(f"| {model} | `{row['case']}` | {size} | {row['perplexity']:.2f} | {change} | {error} |")
    versions = {"Python": platform.python_version()} | {name: version(name) for name in ("torch", "transformers")}
    facts = {
        "tokens": WINDOWS * (WINDOW - 1),
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "cpu_s": round(time.process_time()),
    }
    publish("weights_perplexity", versions, rows, lines, **facts)


if __name__ == "__main__":
    main()
