from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, DTYPES, assert_close_as_eager, assert_matches_eager, compiled_for_hopper, random

from ceiling_scout.kernels.common.activations import ACTIVATIONS
from ceiling_scout.kernels.ops.lora import launch, op
from ceiling_scout.kernels.ops.lora.launch import Dropout

HALF = DTYPES[-1]
SCALES = [2.0, 0.3, 1.0]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_dropout(rate):
    return Dropout(torch.randint(2**62, (1,), device=DEVICE), 3, rate) if rate else Dropout()


class Layers:
    """Frozen layers. As a function of x and the adapters' matrices, ours and eager's under autocast."""

    def __init__(self, shapes, rank, bias=False, rate=0.0, activation=None, dtype=torch.float32):
        self.weights = [random(*shape, dtype=HALF, scale=shape[1] ** -0.5) for shape in shapes]
        self.biases = [random(outputs, dtype=HALF) if bias else None for outputs, _ in shapes]
        self.adapters = [random(rank, inputs, dtype=dtype, scale=inputs**-0.5) for _, inputs in shapes]
        self.adapters += [random(outputs, rank, dtype=dtype, scale=0.2) for outputs, _ in shapes]
        self.dropout, self.activation, self.count = with_dropout(rate), activation, len(shapes)

    def ours(self, x, *adapters):
        layers = self.weights, self.biases, adapters[: self.count], adapters[self.count :]
        assert op.is_supported(x, *layers)
        run = partial(op.adapted_mlp, activation=self.activation) if self.activation else op.adapted_linear
        return run(x, *layers, SCALES[: self.count], self.dropout)

    def eager(self, x, *adapters):
        def layer(index, x):
            parts = self.weights[index], self.biases[index], *adapters[index :: self.count]
            weight, bias, down, up = (each if each is None else each.to(x.dtype) for each in parts)
            dropout = self.dropout._replace(stream=self.dropout.stream + index)
            read = op.dropped(x, dropout) if dropout.rate else x
            return F.linear(x, weight, bias) + F.linear(F.linear(read, down), up) * SCALES[index]

        if self.activation:
            return layer(2, ACTIVATIONS[self.activation](layer(0, x)) * layer(1, x))
        return [layer(index, x) for index in range(self.count)]

    def check(self, x):
        assert_matches_eager(self.ours, self.eager, [x, *self.adapters])


@pytest.mark.parametrize(
    ("outputs", "rank", "options"),
    [
        ([264, 40, 136], 16, {}),
        ([40], 8, {"bias": True, "dtype": HALF}),
        ([136, 40], 24, {"bias": True, "rate": 0.3}),
    ],
    ids=["three", "one in 16 bits", "two with dropout"],
)
def test_layers_that_read_one_input(outputs, rank, options):
    Layers([(each, 136) for each in outputs], rank, **options).check(random(133, 136, dtype=HALF))


@pytest.mark.parametrize(
    ("activation", "rank", "options"), [("silu", 16, {}), ("gelu_tanh", 8, {"bias": True, "rate": 0.3})]
)
def test_a_gated_mlp(activation, rank, options):
    layers = Layers([(136, 40), (136, 40), (48, 136)], rank, activation=activation, **options)
    layers.check(random(133, 40, dtype=HALF))


def test_strided_operands_and_an_input_that_needs_no_gradient():
    layers, x = Layers([(40, 48)], 8), random(9, 96, dtype=HALF)[:, ::2]
    adapters = [each.T.contiguous().T for each in layers.adapters]
    assert_matches_eager(partial(layers.ours, x), lambda *given: layers.eager(x.to(_wide(given)), *given), adapters)


def _wide(adapters):
    return torch.float64 if adapters[0].dtype == torch.float64 else HALF


def test_masks_have_their_rate_and_are_independent():
    dropout, rows = with_dropout(0.25), torch.empty(256, 512, device=DEVICE)
    first, second = (launch.dropout_mask(rows, dropout._replace(stream=stream)).float() - 0.75 for stream in (0, 1))
    pairs = [(first, second), *((first, first.roll(step, dim)) for step in (1, 2, 8, 16) for dim in (0, 1))]
    assert first.mean().abs() < 0.005 and all((one * other).mean().abs() < 0.0025 for one, other in pairs)


def test_the_mlp_keeps_no_product():
    layers = Layers([(136, 40), (136, 40), (48, 136)], 8, activation="silu")
    y = layers.ours(random(5, 40, dtype=HALF), *(each.requires_grad_() for each in layers.adapters))
    assert [each.shape for each in y.grad_fn.next_functions[0][0].saved_tensors if each is not None].count(
        (5, 136)
    ) == 2


def test_compiles_for_hopper():
    kernels = compiled_for_hopper("""
from ceiling_scout.kernels.ops.lora import op
torch.addmm = lambda *_, **__: None  # only our own kernels matter here
x, weights = torch.ones(70, 256, dtype=torch.bfloat16, requires_grad=True), [torch.ones(256, 256)] * 3
downs, ups = ([torch.ones(shape, requires_grad=True)] * 3 for shape in ((16, 256), (256, 16)))
op.adapted_mlp(x, weights, [None] * 3, downs, ups, [2] * 3, op.Dropout(), "silu").sum().backward()
""")
    assert all(kernel["spilled_bytes"] < 64 and kernel["shared_bytes"] <= 2**17 for kernel in kernels)
    assert all("ld.global.b16" not in kernel["ptx"] for kernel in kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("rate", [0, 0.05])
@pytest.mark.parametrize("rank", [16, 32])
def test_at_a_models_sizes(rank, rate):
    x = random(1337, 1024, dtype=HALF)
    Layers([(1024, 1024), (256, 1024), (256, 1024)], rank, rate=rate).check(x)
    Layers([(2816, 1024), (2816, 1024), (1024, 2816)], rank, rate=rate, activation="silu").check(x)


@pytest.mark.gpu
def test_more_than_two_to_the_31_results():
    layers, x = Layers([(2**15, 64)], 16), random(2**16 + 77, 64, dtype=HALF)
    with torch.no_grad():
        (y,), wide = layers.ours(x, *layers.adapters), [each.double() for each in (x[-99:], *layers.adapters)]
        assert_close_as_eager(y[-99:], layers.eager(x[-99:], *layers.adapters)[0], layers.eager(*wide)[0])
