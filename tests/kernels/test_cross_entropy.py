from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_checks import DEVICE, DTYPES, assert_close_as_eager, assert_matches_eager, compiled_for_hopper, random

from ceiling_scout.kernels import cross_entropy

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes masked rows too


def eager(logits, target, **options):
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(wide, target.flatten().long(), **options)
    return loss.view(target.shape) if loss.ndim else loss


def contenders(**options):
    return partial(cross_entropy, **options), partial(eager, **options)


def inputs(*shape, dtype=torch.float32, ignored=-100):
    target = torch.randint(shape[-1], shape[:-1], device=DEVICE)
    target.view(-1)[1::3] = ignored
    return [random(*shape, dtype=dtype, scale=3), target]


def gradient(function, logits, target, scale=1.0):
    leaf = logits.detach().requires_grad_()
    return torch.autograd.grad(function(leaf, target) * scale, leaf)[0]


def assert_gradient_matches(ours, theirs, logits, target, scale=1.0):
    exact = gradient(theirs, logits.double(), target, scale)
    assert_close_as_eager(gradient(ours, logits, target, scale), gradient(theirs, logits, target, scale), exact)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("reduction", "smoothing"), [("mean", 0.0), ("sum", 0.1), ("none", 0.1)])
@pytest.mark.parametrize("shape", [(3, 11, 777), (3, 9001)], ids=["whole rows", "rows in parts"])
def test_loss_and_gradient(shape, reduction, smoothing, dtype):
    ours, theirs = contenders(reduction=reduction, label_smoothing=smoothing)
    assert_matches_eager(ours, theirs, inputs(*shape, dtype=dtype))
    if reduction != "none":  # an upstream gradient of 1 takes what the forward formed
        assert_gradient_matches(ours, theirs, *inputs(*shape, dtype=dtype))


@settings(max_examples=8)
@given(st.integers(1, 40), st.integers(2, 300))
def test_any_size(rows, classes):
    torch.manual_seed(rows * classes)
    assert_gradient_matches(*contenders(), *inputs(rows, classes, dtype=DTYPES[-1]))


def test_targets_at_the_ends_of_rows_and_of_parts():
    logits, _ = inputs(6, 8195, dtype=DTYPES[-1])
    target = torch.tensor([8194, 0, 8193, 8192, 4096, 3], device=DEVICE)
    assert_gradient_matches(*contenders(), logits, target)


def test_strided_inputs_and_a_class_as_the_ignored_index():
    _, target = inputs(40, 400, ignored=7)
    for logits in (random(40, 600)[::2, 3:403], random(400, 20).t()):
        assert_matches_eager(*contenders(ignore_index=7), [logits, target.int()[::2]])


def test_loss_scaling_rescues_small_float16_gradients():
    logits, target = inputs(64, 2000, dtype=torch.float16)
    ours, theirs = (gradient(function, logits, target, 65536.0) for function in contenders())
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=1e-7)


def test_a_second_backward_leaves_the_first_gradient_alone():
    logits, target = inputs(5, 64)
    loss = cross_entropy(logits.requires_grad_(), target)
    first, second = (torch.autograd.grad(loss * scale, logits, retain_graph=True)[0] for scale in (1, 3))
    torch.testing.assert_close(first, gradient(eager, logits, target))
    torch.testing.assert_close(second, 3 * first)


def test_masked_classes_and_nothing_but_ignored_rows():
    logits, _ = inputs(2, 9000)
    logits[:, :8500] = -torch.inf
    for value in (8999, -100):
        target = torch.full((2,), value, device=DEVICE)
        torch.testing.assert_close(cross_entropy(logits, target), eager(logits, target), equal_nan=True)
        torch.testing.assert_close(gradient(cross_entropy, logits, target), gradient(eager, logits, target))


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device ends the process's use of it")
@pytest.mark.parametrize("wrong", [-1, 8, 2**32 + 1])
def test_a_target_out_of_range_is_refused(wrong):
    with pytest.raises(RuntimeError, match="neither a class nor ignore_index"):
        cross_entropy(random(2, 8), torch.tensor([0, wrong]))


def test_unsupported_input_takes_the_reference():
    logits, target = inputs(2, 3, 32, dtype=torch.float64)
    assert torch.equal(cross_entropy(logits, target, reduction="none"), eager(logits, target, reduction="none"))
    assert cross_entropy(*inputs(0, 32), reduction="sum") == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": torch.ones(2, 8).long()}, "logits must hold floats"),
        ({"target": torch.zeros(3).long()}, "target must have shape"),
        ({"target": torch.zeros(2)}, "target must hold class numbers"),
        ({"label_smoothing": 1.5}, "label_smoothing must be"),
        ({"reduction": "max"}, "Unknown reduction"),
    ],
)
def test_invalid_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        cross_entropy(**{"logits": torch.ones(2, 8), "target": torch.zeros(2).long()} | arguments)


def test_under_torch_compile():
    ours = torch.compile(cross_entropy, backend="inductor" if DEVICE == "cuda" else "aot_eager", fullgraph=True)
    assert_matches_eager(ours, eager, inputs(6, 200))


def test_compiles_for_hopper_with_wide_accesses_and_no_spills():
    kernels = compiled_for_hopper("""
from ceiling_scout.kernels import cross_entropy
torch._assert_async = lambda *_: None  # no kernel runs, so nothing sets the flag
cross_entropy(torch.ones(2, 128256, dtype=torch.bfloat16, requires_grad=True), torch.ones(2).long()).backward()
""")
    assert len(kernels) == 3 and all(kernel["spilled_bytes"] == 0 for kernel in kernels)
    assert all("st.global.v4" in kernel["ptx"] for kernel in kernels[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_more_than_two_to_the_31_elements(scale):
    logits = torch.randn(16800, 128256, device="cuda", dtype=torch.bfloat16)
    target = torch.randint(128256, (16800,), device="cuda")
    ours, theirs = contenders(reduction="sum")
    tails = (gradient(theirs, logits[-64:].to(dtype), target[-64:], scale) for dtype in (logits.dtype, torch.float64))
    assert_close_as_eager(gradient(ours, logits, target, scale)[-64:], *tails)


@pytest.mark.gpu
def test_in_a_cuda_graph():
    logits, target = inputs(64, 128256, dtype=torch.bfloat16)
    scale = torch.ones((), device="cuda")
    gradient(cross_entropy, logits, target, scale)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        grad = gradient(cross_entropy, logits, target, scale)
    for value in (1.0, 0.3):
        logits.normal_()
        scale.fill_(value)
        graph.replay()
        torch.testing.assert_close(grad, gradient(eager, logits, target, value), atol=0, rtol=0.01)


@pytest.mark.gpu
def test_odd_sizes_on_a_gpu():
    for shape in ((33, 777), (3, 9001)):
        assert_matches_eager(*contenders(label_smoothing=0.1), inputs(*shape, dtype=torch.bfloat16))
