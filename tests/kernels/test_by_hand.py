"""Small calls of the public kernels run plain ops, which must answer and refuse as the ops do."""

import pickle

import pytest
import torch

from ceiling_scout import kernels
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
