from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import (
    DEVICE,
    DTYPES,
    ON_HOPPER,
    assert_close_as_eager,
    assert_matches_eager,
    compiled_for_hopper,
    random,
    results_and_gradients,
)

from ceiling_scout.kernels import linear_cross_entropy
from ceiling_scout.kernels.ops.linear_cross_entropy import op

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes masked rows too


def eager(x, weight, target, bias=None, **options):
    logits = F.linear(x, weight, bias).flatten(0, -2)
    return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), target.flatten(), **options)


def contenders(**options):
    """The loss is rounded as the logits are: beyond that, its error is a single draw of their rounding noise."""

    def rounded(function, x, *rest):
        return function(x, *rest, **options).to(x.dtype)

    return partial(rounded, linear_cross_entropy), partial(rounded, eager)


def inputs(*tokens, hidden=40, classes=211, dtype=torch.float32):
    target = torch.randint(classes, tokens, device=DEVICE)
    target.view(-1)[1::5] = -100
    weight = random(classes, hidden, dtype=dtype, scale=2 / hidden**0.5)
    return [random(*tokens, hidden, dtype=dtype), weight, target, random(classes, dtype=dtype)]


def gradients(function, inputs, scale=1.0, widen=False):
    return results_and_gradients(function, inputs, [torch.full((), scale, device=DEVICE)], widen)[0][1:]


def assert_gradients_match(ours, theirs, inputs):
    all_three = gradients(ours, inputs), gradients(theirs, inputs), gradients(theirs, inputs, widen=True)
    for three in zip(*all_three, strict=True):
        assert_close_as_eager(*three)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(op, "CHUNK_BYTES", 1)  # 128 tokens each


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"reduction": "sum", "label_smoothing": 0.1}], ids=["plain", "smoothed sum"])
def test_loss_and_gradients(options, dtype, small_chunks):
    assert_matches_eager(*contenders(**options), inputs(3, 101, dtype=dtype))
    assert_gradients_match(*contenders(**options), inputs(3, 101, dtype=dtype))


@pytest.mark.parametrize("classes", [256, 9001])
def test_one_chunk_without_bias(classes):
    assert_matches_eager(*contenders(), inputs(3, classes=classes, dtype=DTYPES[-1])[:3])


@pytest.mark.skipif(DEVICE == "cuda" and not ON_HOPPER, reason="the fused route is for Hopper")
@pytest.mark.parametrize("model", ["untrained", "sure", "far wrong", "far below zero"])
def test_exponentials_in_the_gemm_epilogue(model, small_chunks, monkeypatch):
    monkeypatch.setattr(op, "_skips_ignored", lambda *_: True)
    tokens, hidden, classes, dtype = (403, 328, 30011, torch.bfloat16) if ON_HOPPER else (130, 40, 301, torch.float32)
    x, weight, target, _ = inputs(tokens, hidden=hidden, classes=classes, dtype=dtype)
    if model == "sure":
        x = weight[target.clamp(min=0)] * 5
    elif model == "far wrong":
        x[::7] *= 40
    elif model == "far below zero":
        x[:, 0], weight[:, 0] = 12, -12
    ours, theirs = contenders()
    arguments, seeds = [x, weight, target], [torch.ones((), device=DEVICE)]
    runs = ((ours, False), (theirs, False), (theirs, True))
    for three in zip(*(results_and_gradients(f, arguments, seeds, widen)[0] for f, widen in runs), strict=True):
        assert_close_as_eager(*three)


@pytest.fixture
def skipping(monkeypatch):
    if DEVICE == "cuda" and not ON_HOPPER:
        pytest.skip("the route is for Hopper")
    monkeypatch.setattr(op, "_skips_ignored", lambda *_: True)
    return (1403, 328, 30011, torch.bfloat16) if ON_HOPPER else (300, 40, 301, torch.float32)


@pytest.mark.parametrize("labelled", [1, 0.55, 0.02])
@pytest.mark.parametrize("learned", [2, 1], ids=["learned", "frozen"])
def test_only_labelled_tokens_are_multiplied(labelled, learned, skipping, small_chunks):
    tokens, hidden, classes, dtype = skipping
    x, weight, target, _ = inputs(tokens, hidden=hidden, classes=classes, dtype=dtype)
    target = target.abs().masked_fill(torch.rand(tokens, device=DEVICE) >= labelled, -100)
    x[::7] *= 40  # some logits far above their targets'
    ours, theirs = (lambda x, w=None, f=f: f(x, weight.to(x.dtype) if w is None else w, target) for f in contenders())
    assert_gradients_match(ours, theirs, [x, weight][:learned])
    assert_close_as_eager(ours(x), theirs(x), theirs(x.double()))


def test_with_no_label_the_gradients_are_zero(skipping):
    _, hidden, classes, dtype = skipping
    x, weight, target, _ = inputs(130, hidden=hidden, classes=classes, dtype=dtype)
    arguments = [x, weight, torch.full_like(target, -100)]
    assert not any(grad.any() for grad in gradients(linear_cross_entropy, arguments))
    assert linear_cross_entropy(*arguments).isnan() and linear_cross_entropy(*arguments, reduction="sum") == 0


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_number_of_labels(skipping):
    tokens, hidden, classes, dtype = skipping
    arguments = inputs(tokens, hidden=hidden, classes=classes, dtype=dtype)[:3]
    gradients(linear_cross_entropy, arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        grads = gradients(linear_cross_entropy, arguments)
    for first in (0, 1000, 77):
        arguments[2].random_(classes)[:first] = -100
        graph.replay()
        assert all(map(torch.equal, grads, gradients(linear_cross_entropy, arguments)))


@pytest.mark.gpu
def test_classes_with_one_token_where_eager_is_almost_exact():
    x, weight, _, _ = inputs(128, hidden=768, classes=50257, dtype=torch.bfloat16)
    assert_gradients_match(*contenders(), [x, weight / 4, torch.randint(50257, (128,), device=DEVICE)])


def test_many_chunks_lose_no_accuracy(small_chunks, monkeypatch):
    arguments = inputs(128 * 24, hidden=16, classes=32, dtype=DTYPES[-1])[:3]
    chunked = gradients(linear_cross_entropy, arguments)[1]
    exact = gradients(eager, arguments, widen=True)[1]
    monkeypatch.undo()
    whole = gradients(linear_cross_entropy, arguments)[1]
    assert (chunked - exact).norm() < 1.1 * (whole - exact).norm()


def test_nan_survives_the_sum_over_chunks(small_chunks):
    arguments = inputs(300, dtype=DTYPES[-1])
    arguments[0][0, 0] = torch.nan
    assert gradients(linear_cross_entropy, arguments)[1].isnan().all()


def test_strided_inputs():
    x, weight, target, bias = inputs(40, hidden=48, classes=128, dtype=DTYPES[-1])
    strided = [x[::2, 3:43], weight.t().contiguous().t()[:, :40], target[::2], bias[:1].expand(128)]
    assert_matches_eager(*contenders(), strided)


@pytest.mark.parametrize("learned", [0, 1, 3], ids=["x", "weight", "bias"])
def test_only_one_input_is_learned_and_backward_runs_twice(learned):
    arguments = inputs(9)
    leaf = arguments[learned].requires_grad_()
    loss = linear_cross_entropy(*arguments)
    first, second = (torch.autograd.grad(loss * scale, leaf, retain_graph=True)[0] for scale in (1, 3))
    torch.testing.assert_close(first, torch.autograd.grad(eager(*arguments), leaf)[0])
    torch.testing.assert_close(second, 3 * first)


@pytest.mark.parametrize("tokens", [50, 300])
def test_under_autocast(tokens, small_chunks):
    def autocast(function, *arguments):
        with torch.autocast(DEVICE, DTYPES[-1]):
            return function(*arguments)

    assert_gradients_match(partial(autocast, linear_cross_entropy), partial(autocast, eager), inputs(tokens))


def test_unsupported_input_takes_the_reference():
    for arguments in (inputs(5, dtype=torch.float64), inputs(5, hidden=13)):
        assert torch.equal(linear_cross_entropy(*arguments), eager(*arguments))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.ones(5, 7)}, "weight must have shape"),
        ({"weight": torch.ones(5, 8).half()}, "weight must be torch.float32"),
        ({"bias": torch.ones(4)}, "bias must have shape"),
        ({"target": torch.zeros(3).long()}, "target must have shape"),
        ({"reduction": "none"}, "Unknown reduction"),
    ],
)
def test_invalid_input_is_named(arguments, message):
    valid = {"x": torch.ones(2, 8), "weight": torch.ones(5, 8), "target": torch.zeros(2).long()}
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**valid | arguments)


@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[-1]], ids=str)
def test_under_torch_compile(dtype):
    ours = torch.compile(linear_cross_entropy, backend="inductor" if DEVICE == "cuda" else "aot_eager", fullgraph=True)
    assert_matches_eager(lambda *arguments: ours(*arguments).to(dtype), contenders()[1], inputs(30, dtype=dtype))


def test_compiles_for_hopper_with_no_spills():
    kernels = compiled_for_hopper("""
from ceiling_scout.kernels import linear_cross_entropy
from ceiling_scout.kernels.ops.linear_cross_entropy import op
torch._assert_async = torch.mm = lambda *_, **__: None  # only our own kernels matter here
op.CHUNK_BYTES = 1
x, weight = (torch.ones(rows, 256, dtype=torch.bfloat16, requires_grad=True) for rows in (384, 50257))
linear_cross_entropy(x, weight, torch.ones(384).long()).backward()
""")
    assert all(kernel["spilled_bytes"] == 0 for kernel in kernels)
    assert all("st.global.v4" in kernel["ptx"] for kernel in kernels if kernel["name"] != "count_targets")


def test_the_fused_route_compiles_for_hopper():
    kernels = compiled_for_hopper(
        """
from ceiling_scout.kernels import linear_cross_entropy
from ceiling_scout.kernels.ops.linear_cross_entropy import op
torch._assert_async = lambda *_: None
torch.Tensor.index_select = lambda x, *_: x
op.is_hopper = lambda device: True
x, weight = (torch.ones(rows, 768, dtype=torch.bfloat16, requires_grad=True) for rows in (128, 1001))
linear_cross_entropy(x, weight, torch.ones(128).long())
""",
        gluon=True,
    )
    gemms = [kernel for kernel in kernels if kernel["name"] == "gemm_exp"]
    assert len(gemms) == 2
    assert all(kernel["spilled_bytes"] < 128 and kernel["shared_bytes"] <= 227 * 1024 for kernel in gemms)


@pytest.mark.gpu
def test_more_than_two_to_the_31_logits_in_little_memory():
    x, weight, target, _ = inputs(43000, hidden=256, classes=50257, dtype=torch.bfloat16)
    target[1000:-2000] = -100
    kept = target != -100
    ours, theirs = contenders(reduction="sum")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    grad_x, grad_weight = gradients(ours, [x, weight, target])
    assert torch.cuda.max_memory_allocated() - before < 1.25 * 2**30
    expected = (gradients(theirs, [x[kept], weight, target[kept]], widen=widen) for widen in (False, True))
    for three in zip((grad_x[kept], grad_weight), *expected, strict=True):
        assert_close_as_eager(*three)


@pytest.mark.gpu
def test_in_a_cuda_graph(small_chunks):
    arguments = inputs(303, dtype=torch.bfloat16)
    gradients(linear_cross_entropy, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        grads = gradients(linear_cross_entropy, arguments)
    arguments[0].normal_()
    graph.replay()
    torch.testing.assert_close(grads, gradients(linear_cross_entropy, arguments))


@pytest.mark.gpu
def test_odd_sizes_on_a_gpu(small_chunks):
    assert_matches_eager(*contenders(), inputs(3, 101, dtype=torch.bfloat16))
