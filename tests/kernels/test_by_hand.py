"""Small calls of the public kernels run plain ops, which must answer and refuse as the ops do."""

import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, assert_close_as_eager, random

from ceiling_scout import kernels
from ceiling_scout.kernels.common.activations import ACTIVATIONS
from ceiling_scout.kernels.ops.bsr_matmul import op as bsr_op
from ceiling_scout.kernels.runtime import small

torch.manual_seed(0)
X, OTHER = torch.randn(2, 2, 3, 16)
W, UP = torch.randn(2, 16, 16)
BIAS, TARGET, Q, KV = torch.randn(16), torch.randint(16, (2, 3)), torch.randn(2, 4, 5, 16), torch.randn(2, 2, 7, 16)

VALID = [
    ("softmax", (X,), {}),
    ("softmax", (X, 1), {"log": True}),
    ("norm", (X, BIAS, BIAS), {"residual": OTHER, "activation": "gelu", "return_sum": True}),
    ("norm", (X, BIAS), {"rms": True, "eps": 0.5}),
    ("gated_act", (X, OTHER, "gelu_tanh"), {}),
    ("linear_act", (X, W, BIAS, "relu", OTHER), {}),
    ("gated_linear", (X, W, UP), {"up_bias": BIAS}),
    ("cross_entropy", (X, TARGET), {"reduction": "none", "ignore_index": int(TARGET[0, 0])}),
    ("cross_entropy", (X[0], TARGET[0]), {"label_smoothing": 0.1}),
    ("linear_cross_entropy", (X, W, TARGET, BIAS), {"reduction": "sum"}),
    ("attention", (Q, KV, KV), {"causal": True, "scale": 0.3}),
    ("sparse24_matmul", (X, kernels.pack_two_four(W * (torch.arange(16) % 4 < 2)), BIAS), {}),
]
INVALID = [
    ("softmax", (X, 3), {}),
    ("norm", (X,), {"residual": BIAS}),
    ("norm", (X,), {"eps": -1.0}),
    ("norm", (X, BIAS[:3]), {}),
    ("gated_act", (X, BIAS), {}),
    ("gated_act", (X, X, "tanh"), {}),
    ("linear_act", (X, W, BIAS[:1]), {}),
    ("linear_act", (X, BIAS), {}),
    ("gated_linear", (X, W, UP[:1]), {}),
    ("cross_entropy", (X[0], X[0]), {}),
    ("linear_cross_entropy", (X, W, TARGET), {"reduction": "none"}),
    ("attention", (Q, KV[:1], KV[:1]), {}),
    ("sparse24_matmul", (X, W), {}),
]


@pytest.fixture
def everything_is_small(monkeypatch):
    monkeypatch.setattr(small, "is_small", lambda *_: True)


def reference(gate, up, activation):
    return ACTIVATIONS[activation](gate) * up


def gated_reference(x, gate_weight, up_weight, activation):
    return reference(F.linear(x, gate_weight), F.linear(x, up_weight), activation)


def ours_among_the_ops(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = work()
    return result, any(event.name.startswith("ceiling_scout::") for event in profile.events())


@pytest.mark.parametrize(("name", "args", "options"), VALID)
def test_the_plain_ops_give_what_the_op_gives(everything_is_small, name, args, options):
    public = getattr(kernels, name)
    found, took_the_kernel = ours_among_the_ops(lambda: public(*args, **options))
    assert not took_the_kernel
    torch.testing.assert_close(found, public.__wrapped__(*args, **options), rtol=1e-4, atol=1e-4)
    assert pickle.loads(pickle.dumps(public)) is public


@pytest.mark.parametrize(("name", "args", "options"), INVALID)
def test_invalid_input_is_refused_as_the_op_refuses_it(everything_is_small, name, args, options):
    with pytest.raises(ValueError, match=r"\.$"):
        getattr(kernels, name)(*args, **options)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "silu"])
def test_what_is_written_in_place_is_no_input_and_nothing_that_a_backward_needs(everything_is_small, activation):
    def both(gated_act, gated_linear, x):
        return (gated_act(x, OTHER, activation) + gated_linear(x, W, UP, activation)).sum()

    ours, ops = (partial(both, kernels.gated_act, kernels.gated_linear), partial(both, reference, gated_reference))
    x = X.clone()
    torch.testing.assert_close(ours(x), ops(x))
    assert torch.equal(x, X)
    expected = torch.func.grad(ops)(X)
    torch.testing.assert_close(torch.autograd.grad(ours(x.requires_grad_()), x)[0], expected)
    torch.testing.assert_close(torch.func.grad(lambda x: torch.vmap(ours)(x[None]).sum())(X), expected)


@pytest.mark.parametrize(("shape", "block"), [((40, 72), 16), ((128, 200), 64)])
def test_a_small_block_sparse_call_takes_a_kernel_with_no_descriptors(everything_is_small, monkeypatch, shape, block):
    monkeypatch.setattr(bsr_op, "tma_descriptor", None)
    weight = random(*shape, dtype=torch.float16)
    weight[:block, block:] = weight[block : 2 * block] = 0
    x, bias = random(5, 7, 2 * shape[1], dtype=torch.float16)[..., : shape[1]], random(shape[0], dtype=torch.float16)
    found = kernels.bsr_matmul(x, kernels.pack_blocks(weight, block), bias)
    assert_close_as_eager(found, F.linear(x, weight, bias), F.linear(x.double(), weight.double(), bias.double()))


def test_a_profiler_sees_an_op_that_is_otherwise_called_past_the_dispatcher():
    x, edges = random(3, 4), torch.arange(3, device=DEVICE)
    assert ours_among_the_ops(lambda: kernels.gather_scatter(x, edges, edges, size=3))[1]


@pytest.mark.gpu
def test_a_binary_is_launched_again_only_on_tensors_that_it_was_compiled_for():
    edges = torch.arange(8, device="cuda")
    for dtype in (torch.float32, torch.float16):
        for start in (0, 0, 1, 1, 0):
            x = random(8 * 64 + 1, dtype=dtype)[start:][: 8 * 64].view(8, 64)
            for count in (8, 1, 3):
                found = kernels.gather_scatter(x, edges[start:][:count], edges[start:][:count], size=8)
                assert torch.equal(found, x * ((edges >= start) & (edges < start + count))[:, None])


@pytest.mark.gpu
def test_large_and_captured_calls_take_the_kernel(monkeypatch):
    monkeypatch.setattr(small, "EAGER_BELOW", 1000)
    x = torch.randn(20, 50, device="cuda")
    assert ours_among_the_ops(lambda: kernels.softmax(x))[1]
    assert not ours_among_the_ops(lambda: kernels.gated_act(x[:5], x[:5]))[1]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the warm-up did not load the kernel
        assert not small.is_small(x[:5])
        y = kernels.gated_act(x[:5], x[:5])
    graph.replay()
    torch.testing.assert_close(y, kernels.gated_act(x[:5], x[:5]))
