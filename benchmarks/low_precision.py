"""What the remedies `int4` and `fp8` do to the speed of Llamas of 1B and 8B weights.

They are applied directly, with no search, beside the 16-bit remedies in SIXTEEN_BITS. The weights are random, so the
error of the logits says little about a trained model: `weights_perplexity.py` does.
"""

import argparse
from functools import partial

import jobs
import torch
import workloads
from harness import save, saved_rows
from sharing import time_steps

from ceiling_scout.optimizer.install import RemediedForward, running
from ceiling_scout.optimizer.tracer import Tracer
from ceiling_scout.utils.runtime import patch_attr

SIXTEEN_BITS = [
    "no-needless-mask", "matrix-vector", "fused-norm", "gated-act", "rotary", "decode-attention",
    "unpad", "cuda-graph", "static-cache",
]  # fmt: skip
VARIANTS = {"bf16": [], "fp8": ["fp8"], "int4": ["int4"]}


def chat_8b_1():
    job = jobs.chat_8b_1()
    batch = jobs._padded(job.model.config.vocab_size, torch.tensor([200]), 200, "left", 1)
    return job.model, partial(job.run, batch)


CASES = {each.__name__: each for each in (workloads.llama_generate, workloads.llama_prefill, chat_8b_1)}


def run(model, forward, step):
    with running(model, forward):
        return step()


def logits_of(model, step):
    """At the prompt's last token, or in `generate` at the next: `int4` leaves the prompt alone."""
    config = model.generation_config
    with (
        patch_attr(config, "return_dict_in_generate", True),
        patch_attr(config, "output_logits", True),
        patch_attr(config, "sequence_bias", [[[1], 1e4]]),  # so that all go on from the same token
    ):
        logits = step().logits
    return (logits[1] if isinstance(logits, tuple) else logits[:, -1]).double()


def measure(case):
    model, step = CASES[case]()
    tracer = Tracer(model.forward)
    forwards = {
        name: RemediedForward(model, [*SIXTEEN_BITS, *more], strict=True, tracer=tracer)
        for name, more in VARIANTS.items()
    }
    steps = {name: partial(run, model, forward, step) for name, forward in forwards.items()}
    logits = {name: logits_of(model, work) for name, work in steps.items()}
    timings = time_steps(steps, rounds=3, warmup=2)
    return [
        {
            "case": case,
            "precision": name,
            "ours_us": round(timings[name].median_us),
            "spread_us": round(timings[name].spread_us),
            "peer": "bf16",
            "peer_us": round(timings["bf16"].median_us),
            "error": round(((logits[name] - logits["bf16"]).norm() / logits["bf16"].norm()).item(), 3),
            "change": next(remedy.summary() for remedy in forwards[name].remedies if remedy.name == name),
        }
        for name in VARIANTS
        if name != "bf16"
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    case = parser.parse_args().case
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    rows = measure(case)
    print(*rows, sep="\n")
    others = [row for row in saved_rows("low_precision") if row["case"] != case]
    save("low_precision", sorted(others + rows, key=lambda row: row["case"]), "python benchmarks/low_precision.py CASE")


if __name__ == "__main__":
    main()
