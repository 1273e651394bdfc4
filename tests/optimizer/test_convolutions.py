import copy
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DTYPES, assert_close_as_eager, assert_matches_eager, random
from rewriting import rewritten
from small_models import DEVICE, remedied
from torch import nn

from ceiling_scout import catalog
from ceiling_scout.kernels.ops.conv_bias_relu.filters import channels_last_filters
from ceiling_scout.kernels.ops.conv_bias_relu.op import conv_add, routes

ALL = ["batch-norm-fold", "channels-last", "conv-epilogue"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16, affine=False), nn.ReLU(True))
        self.last = nn.Sequential(nn.Conv2d(16, 8, 3, 2, 1, groups=2), nn.BatchNorm2d(8))
        self.shortcut = nn.Sequential(nn.Conv2d(8, 8, 1, 2), nn.BatchNorm2d(8))

    def forward(self, x):
        x = self.stem(x)
        y = self.last(self.body(x))
        y += self.shortcut(x)
        y = F.relu(y, inplace=True)
        return y, y.view(len(y), -1).cumsum(1)


def block():
    model = Block().to(DEVICE, torch.float64)
    for _ in range(3):
        model(images())
    return model


def images(batch=2):
    return torch.randn(batch, 3, 10, 14, device=DEVICE, dtype=torch.float64) * 3 + 1


def test_inference_follows_new_statistics_and_keeps_the_outputs_layout():
    model = block().eval()
    forward, _ = remedied(model, ALL)
    for batch in (2, 2, 3):
        with torch.no_grad():
            found, expected = model(x := images(batch)), forward.original(x)
        torch.testing.assert_close(found, expected, check_stride=True)
        model.stem[1].running_var.data.mul_(2)
    assert [remedy.summary().split()[0] for remedy in forward.remedies] == ["8", "8", "8"]  # in two graphs


def test_training_gives_the_same_gradients_and_statistics():
    model, x = block(), images()
    plain = copy.deepcopy(model)
    forward, _ = remedied(model, ALL)
    for each in (model, plain):
        each(x)[1].square().sum().backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert [bool(remedy.summary()) for remedy in forward.remedies] == [False, True, False]


def test_a_write_through_a_view_leaves_the_layout_alone():
    class Marking(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            y.view(-1)[:5] = 7
            return y + 1

    model, x = Marking(3, 4, 3).to(DEVICE, torch.float64), images()
    forward, _ = remedied(model, ALL)
    with torch.no_grad():
        torch.testing.assert_close(model(x), forward.original(x))


@pytest.mark.parametrize(("size", "adds"), [(1, False), (1, True), (3, False), (3, True)])
def test_every_route_gives_the_same_values(size, adds):
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    shapes = [(3, 16, 7, 9), (24, 16, size, size), (3, 24, 7, 9)]
    x, weight, residual = (torch.randn(s).to(DEVICE, dtype, memory_format=torch.channels_last) for s in shapes)
    bias, geometry = torch.randn(24).to(x), ([1, 1], [size // 2] * 2, [1, 1], 1)
    exact = (F.conv2d(x.double(), weight.double(), bias.double(), *geometry) + residual * adds).relu()
    arguments = (x, weight, bias, residual if adds else None, geometry)
    errors = [(route(*arguments) - exact).norm() for route in routes(*arguments)]
    assert max(errors) <= 2 * errors[0] < 0.02 * exact.norm()
    assert not any(route(*arguments)._is_view() for route in routes(*arguments))  # autograd may have to write to it


def test_a_view_still_writes_to_its_image_after_a_graph_break():
    class Doubling(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            half = y[:, :2]
            torch._dynamo.graph_break()
            half.mul_(2)
            return y + 1

    model, x = Doubling(3, 4, 3).to(DEVICE, torch.float64), images()
    forward, _ = remedied(model, ["channels-last"])
    torch.testing.assert_close(model(x), forward.original(x))
    assert forward.remedies[0].summary()


def test_autocast_switched_on_within_the_model():
    class Mixed(Block):
        def forward(self, x):
            with torch.autocast(DEVICE, torch.bfloat16):
                return super().forward(x)[0].float()

    model, x = Mixed().to(DEVICE).eval(), images().float()
    forward, _ = remedied(model, ALL)
    with torch.no_grad():
        torch.testing.assert_close(model(x), forward.original(x), atol=0.03, rtol=0.03)
    assert all(remedy.summary() for remedy in forward.remedies)


class Spatial(nn.Module):
    """A U-Net's way from an image to tokens and back, between residual convolutions."""

    def __init__(self):
        super().__init__()
        self.wide, self.into, self.out = nn.Conv2d(72, 72, 3, padding=1), nn.Conv2d(72, 8, 1), nn.Conv2d(8, 72, 1)
        self.mix = nn.Linear(8, 8)

    def forward(self, x):
        x = (x + self.wide(x)) / 1.0
        batch, _, height, width = x.shape
        tokens = self.into(x).permute(0, 2, 3, 1).reshape(batch, height * width, 8)
        tokens = self.mix(tokens) / 1.0 + tokens
        return self.out(tokens.reshape(batch, height, width, 8).permute(0, 3, 1, 2).contiguous()) + x


def test_an_image_goes_to_tokens_and_back_with_no_copy(capsys, monkeypatch):
    monkeypatch.setenv("CEILING_SCOUT_PRINT_GRAPHS", "1")
    model, x = Spatial().to(DEVICE), random(3, 72, 5, 7, dtype=DTYPES[-1])
    with torch.no_grad():
        exact, expected = model.to(x.dtype).double()(x.double()), model.to(x.dtype)(x)
        remedied(model, ALL)
        found = model(x)
    assert_close_as_eager(found, expected, exact)
    graph = capsys.readouterr().err
    assert found.stride() == expected.stride() and "/ 1.0" not in re.sub("#.*", "", graph)
    assert (graph.count("scout.conv_add"), graph.count("scout.in_memory_order")) == (3, 1)


@pytest.mark.parametrize("dim", [1, 2])
def test_a_skip_connection_is_joined_as_rows_of_channels(dim):
    def joined(x, weight):
        y = F.conv2d(x, weight)
        return torch.cat([y, y.relu()], dim=dim).relu_()

    forward, operands = rewritten(joined, "channels-last"), (images(), random(8, 3, 3, 3).double())
    graphs = forward.rewriter.rewritten = []
    torch.testing.assert_close(forward(*operands), joined(*operands), check_stride=True)
    assert ("join_channels" in graphs[0].code) == (dim == 1)


def test_tokens_whose_layout_shows_keep_it():
    class Tokens(nn.Conv2d):
        def forward(self, x):
            rows = super().forward(x).flatten(2).transpose(1, 2)
            return (rows * 2).transpose(1, 2).view(len(x), -1), super().forward(x).permute(0, 2, 3, 1)

    model, x = Tokens(3, 4, 3).to(DEVICE, torch.float64), images()
    forward, _ = remedied(model, ["channels-last"])
    torch.testing.assert_close(model(x), forward.original(x), check_stride=True)


@pytest.mark.parametrize("shape", [(5, 67, 3, 3), (2, 700, 1, 2), (3, 64, 7, 7), (3, 8, 3, 3)])
def test_turned_filters_hold_the_same_values(shape):
    turned = channels_last_filters(weight := random(*shape, dtype=DTYPES[-1]))
    assert torch.equal(turned, weight) and turned.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("size", "names"), [((4, 4), []), ((7, 2), ["channels-last"])])
def test_patches_with_a_ragged_edge(size, names):
    def embedded(x, weight, bias):
        return F.conv2d(x, weight, bias, size).flatten(2).transpose(1, 2).sin()

    forward = rewritten(embedded, "patch-gemm", *names)
    operands = [random(*shape, dtype=DTYPES[-1]) for shape in [(2, 3, 23, 17), (24, 3, *size), (24,)]]
    assert_matches_eager(forward, embedded, operands)
    assert forward.remedies[-1].summary()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("options", "padding", "applies"),
    [
        ({"scale_factor": 2.0}, 1, True),
        ({"size": (6, 10), "mode": "nearest-exact"}, 1, True),
        ({"scale_factor": 2.1}, 1, False),
        ({"scale_factor": 2, "mode": "bilinear"}, 1, False),
        ({"scale_factor": 2}, 0, False),
    ],
)
def test_a_convolution_of_an_enlarged_image(options, padding, applies, dtype, monkeypatch):
    def enlarged(x, weight, bias):
        return F.conv2d(F.interpolate(x, **options), weight, bias, padding=padding)

    monkeypatch.setattr(catalog, "UPSAMPLED_CONV", replace(catalog.UPSAMPLED_CONV, min_flops=1))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    forward = rewritten(enlarged, "channels-last", "upsampled-conv")
    operands = [random(*shape, dtype=dtype) for shape in [(2, 72, 3, 5), (20, 72, 3, 3), (20,)]]
    with torch.no_grad():
        found, expected = forward(*operands), enlarged(*operands)
    forward.forget()
    if applies or dtype != torch.float32:
        assert_close_as_eager(found, expected, enlarged(*(each.double() for each in operands)))
    else:  # both are the library's, whose two layouts sum in other orders
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
    assert bool(forward.remedies[1].summary()) == applies and found.stride() == expected.stride()


@torch.no_grad()
def test_an_enlarged_image_that_only_lends_its_dtype_is_not_convolved(monkeypatch):
    def other(x, image, weight):
        return F.conv2d(image.type_as(F.interpolate(x, scale_factor=2)), weight, padding=1)

    monkeypatch.setattr(catalog, "UPSAMPLED_CONV", replace(catalog.UPSAMPLED_CONV, min_flops=1))
    given = random(2, 8, 3, 5), random(2, 6, 10, 8).half().permute(0, 3, 1, 2), random(8, 8, 3, 3)
    torch.testing.assert_close(rewritten(other, "upsampled-conv")(*given), other(*given))


@pytest.mark.gpu
def test_the_bias_past_two_to_the_31_elements():
    x = torch.randn(2**31 // (72 * 1024) + 3, 32, 32, 72, device="cuda", dtype=torch.bfloat16).permute(0, 3, 1, 2)
    weight, bias, steps = random(72, 1, 1, 1, dtype=x.dtype), random(72, dtype=x.dtype), ([1, 1], [0, 0], [1, 1], 72)
    expected, exact = (
        F.conv2d(*(t.to(d) for t in (x[-2:], weight, bias)), *steps) + x[-2:] for d in (x.dtype, torch.float64)
    )
    assert_close_as_eager(conv_add(x, weight, bias, x, *steps)[-2:], expected, exact)
