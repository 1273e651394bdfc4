"""The last layer and its loss, forward and backward: time and peak memory, gradients included."""

from functools import partial

import torch
import torch.nn.functional as F
from harness import Case, compiled, forward_and_backward, main
from kernel_checks import assert_close_as_eager, random, results_and_gradients

from ceiling_scout.costs import count
from ceiling_scout.hardware.memory import peak_bytes
from ceiling_scout.kernels import linear_cross_entropy
from ceiling_scout.schema.calls import Call, Tensor

SHAPES = {  # tokens, those with a label, hidden and classes
    "llama_train": (8192, 8192, 2048, 128256),
    "gpt2_train": (8192, 8192, 768, 50257),
    "full_sft, 60% labelled": (2560, 1536, 1024, 151936),
}


def eager(x, weight, target):
    """As transformers computes it."""
    return F.cross_entropy(F.linear(x, weight).to(torch.promote_types(x.dtype, torch.float32)), target)


def eager_in_16_bits(x, weight, target):
    return F.cross_entropy(F.linear(x, weight), target)


def liger(x, weight, target):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(x, weight, target)


def exact_gradients(x, weight, target):
    """In float64, a few tokens at a time."""
    x, weight, count = x.detach().double(), weight.detach().double(), (target != -100).sum()
    grad_x, grad_weight = torch.empty_like(x), torch.zeros_like(weight)
    for tokens in torch.arange(len(x), device=x.device).split(512):
        logits = F.linear(x[tokens], weight).requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(logits, target[tokens], reduction="sum") / count, logits)
        grad_x[tokens] = grad @ weight
        grad_weight.addmm_(grad.T, x[tokens])
    return grad_x, grad_weight


def check(inputs):
    seeds = [torch.ones((), device=inputs[0].device)]
    expected, found = (results_and_gradients(f, inputs, seeds)[0] for f in (eager, linear_cross_entropy))
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=0)
    for three in zip(found[1:], expected[1:], exact_gradients(*inputs), strict=True):
        assert_close_as_eager(*three)


def peak_memory(works):
    return {"peak_bytes": {name: peak_bytes(work) for name, work in works.items()}}


def cases():
    for name, (tokens, labelled, hidden, classes) in SHAPES.items():
        x = random(tokens, hidden, dtype=torch.bfloat16).requires_grad_()
        weight = random(classes, hidden, dtype=torch.bfloat16, scale=0.02).requires_grad_()
        inputs = [x, weight, torch.randint(classes, (tokens,), device=x.device)]
        inputs[2][torch.randperm(tokens)[labelled:]] = -100
        functions = {"eager": eager, "eager, no upcast": eager_in_16_bits, "torch.compile": compiled(eager)}
        ours = forward_and_backward(linear_cross_entropy, inputs)
        peers = {name: forward_and_backward(function, inputs) for name, function in functions.items()}
        tensors = Tensor(tuple(x.shape), "bfloat16"), Tensor(tuple(weight.shape), "bfloat16")
        args = (*tensors, None, Tensor((labelled,), "int64"), -100, 0.0, "mean", None, (True, True, False))
        cost = count(Call("ceiling_scout::linear_cross_entropy", args))
        yield Case(
            f"forward + backward, {name}: {tokens}x{hidden}, {classes} classes",
            ours,
            peers | {"Liger": forward_and_backward(liger, inputs)},
            partial(check, inputs),
            cost.bytes,
            cost.flops,
            partial(peak_memory, {"ours": ours} | peers),
            rounds=7,
        )


if __name__ == "__main__":
    main("linear_cross_entropy", cases)
