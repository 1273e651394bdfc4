"""Float32 weights under autocast."""

import pytest
import torch
from kernel_checks import DEVICE, assert_close_as_eager
from small_models import decoder, remedied, tokens
from torch.utils._python_dispatch import TorchDispatchMode

REMEDIES = ["fused-norm", "merged-projections", "gated-act", "rotary", "fused-loss", "float32-gradients"]


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._to_copy.default:
            self.shapes.append(args[0].shape)
        return op(*args, **(kwargs or {}))


def gradients(run, model, ids, autocast=True):
    with torch.autocast(DEVICE, torch.float16, enabled=autocast):
        loss = run(ids, labels=ids).loss
    with Casts() as casts:
        return torch.autograd.grad(loss * 256, list(model.parameters())), casts.shapes


@pytest.mark.parametrize("names", [REMEDIES, REMEDIES[1:]], ids=["all", "norms as traced"])
def test_no_gradient_of_a_weight_or_of_a_head_is_cast(names):
    model, ids, codes = decoder("Qwen3", torch.float32, num_hidden_layers=1, num_key_value_heads=2), tokens(2, 40), []
    forward, _ = remedied(model.train(), names)
    forward.remedies[0].build = lambda run, graph, _: codes.append(graph.code) or run
    (found, casts), (expected, eagers_casts) = (gradients(run, model, ids) for run in (model, forward.original))
    exact, _ = gradients(forward.original, model.double(), ids, autocast=False)
    for three in zip(found, expected, exact, strict=True):
        assert_close_as_eager(*three)
    shapes = {weight.shape for weight in model.parameters()} | {(2, 2, 40, 32), (2, 40, 2, 32)}
    assert not shapes.intersection(casts) and shapes.intersection(eagers_casts)
    assert ".norm_and_rotate_both." in codes[0] and ".layer_and_loss." in codes[0]
