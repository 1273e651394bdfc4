"""Choosing one token a row: our kernels, against transformers' processors and `torch.multinomial`."""

import torch
import transformers as T
from harness import Case, main

from ceiling_scout.kernels.ops.sampling import op

WARPERS = {"temperature": T.TemperatureLogitsWarper, "top_k": T.TopKLogitsWarper, "top_p": T.TopPLogitsWarper}


def case(rows, vocab, **options):
    logits = torch.randn(rows, vocab, device="cuda").bfloat16()
    state = op.new_state(rows, vocab, logits.device, samples=bool(options), penalizes=False)
    state.settings.copy_(op.settings_of(**{name: value for name, value in options.items() if name != "top_k"}))
    warpers = T.LogitsProcessorList([WARPERS[name](value) for name, value in options.items()])

    def ours():
        if options:
            state.noise.exponential_()
        op.sample(logits, state, options.get("top_k", 0))

    def eager():
        scores = warpers(None, logits.float())
        return torch.multinomial(scores.softmax(1), 1)[:, 0] if options else scores.argmax(1)

    def check():
        state.steps.zero_()
        torch.manual_seed(0)
        ours()
        torch.manual_seed(0)
        assert torch.equal(state.tokens[0], eager())

    name = ", ".join([f"{rows} x {vocab}", *([f"{name} {value}" for name, value in options.items()] or ["greedy"])])
    return Case(name, ours, {"eager": eager}, check, logits.nbytes)


def cases():
    yield case(1, 151936)
    yield case(1, 151936, temperature=0.6, top_k=20, top_p=0.95)
    yield case(32, 128256, temperature=0.7, top_p=0.9)
    yield case(32, 50257, top_p=0.3)


if __name__ == "__main__":
    main("sampling", cases)
