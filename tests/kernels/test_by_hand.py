"""Small calls of the public kernels run plain ops, which must answer and refuse as the ops do."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, assert_close_as_eager, compiled_for_hopper, random
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from ceiling_scout import kernels
from ceiling_scout.kernels.ops.bsr_matmul import op as bsr_op
from ceiling_scout.kernels.ops.sparse24_matmul.op import TwoFour
from ceiling_scout.kernels.runtime import small
from ceiling_scout.kernels.runtime.prepared import Launch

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
    ("cross_entropy", (X[0], TARGET[0]), {"label_smoothing": 0.1, "reduction": "sum", "ignore_index": 3}),
    ("cross_entropy", (X[0].half(), TARGET[0]), {}),
    ("cross_entropy", (X[0], TARGET[0]), {"reduction": "none", "ignore_index": int(TARGET[0, 0])}),
    ("attention", (Q, Q, Q), {"causal": True}),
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
    *(
        ("cross_entropy", (X[0, :rows], target), {"label_smoothing": smoothing})
        for rows, target in [(3, TARGET[0, :1]), (1, TARGET[0, 0]), (3, TARGET.T[:, :1]), (3, X[0].long())]
        for smoothing in (0.0, 0.1)
    ),
    ("cross_entropy", (X[0], TARGET[0].byte()), {}),
    ("cross_entropy", (X, TARGET.T), {}),
    ("cross_entropy", (X[0], TARGET[0]), {"label_smoothing": -0.1}),
    ("cross_entropy", (X[0], TARGET[0]), {"reduction": "max"}),
    ("linear_cross_entropy", (X, W, TARGET), {"reduction": "none"}),
    ("attention", (Q, KV[:1], KV[:1]), {}),
    ("sparse24_matmul", (X, W), {}),
    ("bsr_matmul", (X, W), {}),
    ("bsr_matmul", (X.half(), kernels.pack_blocks(W.half(), 16)._replace(values=torch.ones(2, 16, 16).half())), {}),
    ("gather_scatter", (W, TARGET[0], TARGET[1, :2]), {"size": 16}),
    ("linear_act", (X.half(), W.half(), None, "tanh"), {}),
    ("gated_linear", (X.half(), W.half(), UP.half(), None), {}),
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


@pytest.mark.parametrize(
    ("name", "args"), [("softmax", (X,)), ("cross_entropy", (X, TARGET)), ("attention", (Q, Q, Q))]
)
def test_a_compiled_call_is_one_graph(name, args):
    public = getattr(kernels, name)
    found = torch.compile(public, fullgraph=True, backend="eager")(*args)
    torch.testing.assert_close(found, public(*args))


def half(*shape):
    return random(*shape, dtype=torch.float16, scale=0.3)


def edges(count):
    return torch.randint(5, (count,), device=DEVICE)


PREPARED = {
    "gated_act": lambda: ((half(3, 700), half(3, 700), "gelu"), {}),
    "norm": lambda: ((half(2, 19, 50), half(50), half(50)), {"residual": half(2, 19, 50), "activation": "silu"}),
    "linear_act": lambda: ((half(2, 19, 150), half(41, 150), half(41), "gelu_tanh", half(2, 19, 41)), {}),
    "gated_linear": lambda: ((half(150), half(41, 150), half(41, 150)), {"up_bias": half(41)}),
    "linear_cross_entropy": lambda: ((half(7, 16), half(9, 16), edges(7)), {}),
    "sparse24_matmul": lambda: ((half(3, 16), TwoFour(half(8, 16), None), half(8)), {}),
    "bsr_matmul": lambda: ((half(3, 40), kernels.pack_blocks(half(24, 40), 16), half(24)), {}),
    "gather_scatter": lambda: ((half(5, 9), edges(40), edges(40), random(40)), {"size": 6, "reduce": "mean"}),
}


@pytest.fixture
def launches(everything_is_small, monkeypatch):
    found, launch = [], Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda self, *tensors: found.append(self) or launch(self, *tensors))
    return found


@pytest.mark.parametrize("name", PREPARED)
def test_a_launch_is_prepared_once_and_is_as_exact_as_the_op(launches, name):
    public = getattr(kernels, name)
    for _ in range(3):
        args, options = PREPARED[name]()
        found, count = public(*args, **options), len(launches)
        wide_args, wide_options = tree_map_only(torch.Tensor, widened, (args, options))
        exact = public.__wrapped__(*wide_args, **wide_options)
        assert_close_as_eager(found, public.__wrapped__(*args, **options), exact)
        del launches[count:]
    assert len(launches) == 3 and launches[0] is launches[2]


def widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def test_a_prepared_launch_serves_no_other_layout_mode_or_gradient(launches):
    gate, up = random(2, 8, 8)
    kernels.gated_act(gate, up)
    others = [(gate, up.T), (gate.half(), up.half()), (gate[:4], up[:4]), (random(65)[1:].view(8, 8), up)]
    for each in others:
        torch.testing.assert_close(kernels.gated_act(*each), F.silu(each[0]) * each[1], atol=2e-3, rtol=2e-3)
    with pytest.raises(ValueError, match="up must have gate's shape"):
        kernels.gated_act(gate, up[:4])
    launches.clear()
    torch.testing.assert_close(kernels.gated_act(gate, gate), F.silu(gate) * gate)
    assert kernels.gated_act(gate, up.clone().requires_grad_()).requires_grad
    torch.vmap(kernels.gated_act)(gate[None], up[None])
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(kernels.gated_act(gate, forward_ad.make_dual(up, up))).tangent is not None
    with FlopCounterMode(display=False):
        kernels.gated_act(gate, up)
    assert not launches


@pytest.mark.parametrize(("shape", "block"), [((40, 72), 16), ((128, 200), 64)])
def test_a_small_block_sparse_call_takes_a_kernel_with_no_descriptors(everything_is_small, monkeypatch, shape, block):
    monkeypatch.setattr(bsr_op, "tma_descriptor", None)
    weight = random(*shape, dtype=torch.float16)
    weight[:block, block:] = weight[block : 2 * block] = 0
    x, bias = random(5, 7, 2 * shape[1], dtype=torch.float16)[..., : shape[1]], random(shape[0], dtype=torch.float16)
    found = kernels.bsr_matmul(x, kernels.pack_blocks(weight, block), bias)
    assert_close_as_eager(found, F.linear(x, weight, bias), F.linear(x.double(), weight.double(), bias.double()))


def test_the_small_kernels_compile_for_hopper():
    compiled = compiled_for_hopper("""
from ceiling_scout import kernels
kernels.runtime.small.is_small = lambda *_: True
x, w = torch.ones(16, 512, dtype=torch.bfloat16), torch.ones(512, 512, dtype=torch.bfloat16)
kernels.gated_linear(x, w, w.clone()), kernels.bsr_matmul(x, kernels.pack_blocks(w, 128))
""")
    assert [kernel["name"] for kernel in compiled] == ["small_linear", "bsr_gemm_small"]
    assert all(kernel["spilled_bytes"] == 0 and kernel["shared_bytes"] < 99_000 for kernel in compiled)


def test_a_profiler_sees_an_op_that_is_otherwise_called_past_the_dispatcher():
    x, edges = random(3, 4), torch.arange(3, device=DEVICE)
    assert ours_among_the_ops(lambda: kernels.gather_scatter(x, edges, edges, size=3))[1]


@pytest.mark.gpu
@pytest.mark.parametrize("eager_below", [0, 2**20], ids=["op", "prepared"])
def test_a_binary_is_launched_again_only_on_tensors_that_it_was_compiled_for(eager_below, monkeypatch):
    monkeypatch.setattr(small, "EAGER_BELOW", eager_below)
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
