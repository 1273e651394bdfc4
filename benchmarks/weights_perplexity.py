"""What narrow weights do to pretrained GPT-2's perplexity, on one CPU core, through the kernels' references.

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

MODEL = "openai-community/gpt2"
CASES = {
    name: (name, None) for name in ("fp8-e4m3-row", "fp8-e4m3-block", "mxfp8-e4m3-up", "int4", "nvfp4", "mxfp4-up")
}
CASES |= {f"fp8_linear, {sums}": (layout.FP8_BLOCKS, sums) for sums in ("fp32", "fp16")}  # these round activations too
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


def narrow(layer, weight, name, accumulate):
    """Where a kernel takes the format, its packed weights must hold the very same values."""
    rounded = torch.from_numpy(dequantize(quantize(weight, SCHEMES[name])))
    layer.weight.copy_(rounded.T)
    vars(layer).pop("forward", None)
    if name in layout.FORMATS:
        packed = quantize_weight(torch.from_numpy(weight), name)
        assert torch.equal(packed.dequantize(), rounded), name
        if accumulate:
            layer.forward = partial(fp8_linear, weight=packed, bias=layer.bias, accumulate=accumulate)


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    text = " ".join(" ".join(topics[page] for page in PAGES).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=WINDOWS * WINDOW).input_ids
    windows = torch.tensor(tokens).view(WINDOWS, WINDOW)
    # Conv1D keeps inputs × outputs, and groups must run along the inputs.
    originals = {layer: layer.weight.T.contiguous().numpy() for layer in model.modules() if isinstance(layer, Conv1D)}
    baseline, logits = predictions(model, windows)
    rows = [{"case": "fp32", "bytes": sum(w.nbytes for w in originals.values()), "perplexity": baseline.mean().exp()}]
    for case, (name, accumulate) in CASES.items():
        for layer, weight in originals.items():
            narrow(layer, weight, name, accumulate)
        narrowed, narrowed_logits = predictions(model, windows)
        changes = (narrowed - baseline).view(-1, STRETCH).mean(1)
        rows.append(
            {
                "case": case,
                "bytes": sum(SCHEMES[name].stored_bytes(*weight.shape) for weight in originals.values()),
                "perplexity": narrowed.mean().exp(),
                "change": changes.mean().expm1(),
                "standard_error": changes.std() / math.sqrt(len(changes)),
                "logits_error": (narrowed_logits - logits).norm() / logits.norm(),
            }
        )
    rows = [{key: round(x.item(), 4) if torch.is_tensor(x) else x for key, x in row.items()} for row in rows]
    lines = [
        "| Weights | Size of the linear layers | Perplexity | Change ± standard error | Error of the logits |",
        "|---|--:|--:|--:|--:|",
    ]
    for row in rows:
        change = f"{row['change']:+.1%} ± {row['standard_error']:.1%}" if "change" in row else ""
        error, size = f"{row['logits_error']:.3f}" if "change" in row else "", f"{row['bytes'] / 1e6:.0f} MB"
        lines.append(f"| `{row['case']}` | {size} | {row['perplexity']:.2f} | {change} | {error} |")
    versions = {"Python": platform.python_version()} | {name: version(name) for name in ("torch", "transformers")}
    facts = {
        "model": MODEL,
        "tokens": len(baseline),
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "cpu_s": round(time.process_time()),
    }
    publish("weights_perplexity", versions, rows, lines, **facts)


if __name__ == "__main__":
    main()
