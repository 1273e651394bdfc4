"""`linear_act` and `gated_linear`. With no GPU, the kernel's source runs on a stand-in for one."""

import shutil
from functools import partial

import hopper_on_cpu
import pytest
import torch
from kernel_checks import DEVICE, assert_close_as_eager, assert_matches_eager, random, results_and_gradients

from ceiling_scout.costs import count
from ceiling_scout.cutlass import building
from ceiling_scout.kernels import gated_linear, linear_act
from ceiling_scout.kernels.common.activations import ACTIVATIONS
from ceiling_scout.kernels.ops.conv_bias_relu.op import conv_add
from ceiling_scout.kernels.ops.gemm_epilogue import convolution
from ceiling_scout.kernels.ops.gemm_epilogue import launch as fused_gemm
from ceiling_scout.kernels.ops.gemm_epilogue.heuristic import MEDIUM, NARROW, TILINGS, WIDE, Epilogue, best_tiling
from ceiling_scout.kernels.ops.gemm_epilogue.op import gated_reference, reference
from ceiling_scout.schema.calls import Call, Tensor
from ceiling_scout.utils.errors import ScoutError

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture
def kernel(monkeypatch):
    """`kernel(tiling)` makes every aligned shape take our kernel, and gives the list of its launches."""
    if DEVICE == "cuda" and (reason := fused_gemm.unsupported_reason(torch.device(DEVICE))):
        pytest.skip(reason)
    if DEVICE == "cpu":
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        hopper_on_cpu.stand_in(monkeypatch)
    launches, launch = [], fused_gemm.launch
    monkeypatch.setattr(fused_gemm, "launch", lambda *args: launches.append(args[0]) or launch(*args))
    return lambda tiling=WIDE: monkeypatch.setattr(fused_gemm, "best_tiling", lambda *_: tiling) or launches


def layer(rows, n, k, dtype=BF16):
    return [random(*rows, k, dtype=dtype), random(n, k, dtype=dtype, scale=k**-0.5), random(n, dtype=dtype)]


def gated_layer(rows, n, k, dtype=BF16):
    (x, gate, gate_bias), (_, up, up_bias) = (layer(rows, n, k, dtype) for _ in range(2))
    return [x, gate, up, "silu", gate_bias, up_bias]


def assert_same_forward(ours, eager, inputs):
    """Row by row too, so that one bad tile cannot hide."""
    found, expected = ours(*inputs), eager(*inputs)
    exact = eager(*(each.double() if torch.is_tensor(each) else each for each in inputs))
    assert_close_as_eager(found, expected, exact)
    assert (found - exact).abs().max() <= 2 * (expected - exact).abs().max() + torch.finfo(found.dtype).eps


@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: tiling.label)
def test_every_tiling_with_ragged_edges_and_several_tiles_a_block(kernel, tiling, monkeypatch):
    launches = kernel(tiling)
    monkeypatch.setattr(fused_gemm, "BAND", 2)
    rows, n = ((4100,), 2056) if DEVICE == "cuda" else ((2, 261), 264)
    assert_same_forward(linear_act, reference, layer(rows, n, 72))
    assert_same_forward(gated_linear, gated_reference, gated_layer(rows, n // 16 * 8 + 8, 72))
    assert len(launches) == 2


def test_the_medium_tiling(kernel):
    launches = kernel(MEDIUM)
    assert_same_forward(linear_act, reference, [*layer((2, 261), 328, 72), None])
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("tiling", "taps", "stride", "padding", "addends"),
    [
        (MEDIUM, (3, 3), [1, 1], [1, 1], (True, True)),
        (MEDIUM, (1, 1), [1, 1], [0, 0], (False, True)),
        (MEDIUM, (2, 2), [1, 1], [1, 1], (False, False)),
        (NARROW, (3, 2), [2, 3], [2, 0], (True, False)),
    ],
)
def test_a_convolution_whose_tiles_cross_lines_and_images(kernel, monkeypatch, tiling, taps, stride, padding, addends):
    kernel(tiling)
    monkeypatch.setattr(torch.nn.functional, "conv2d", None)  # so that cuDNN cannot stand in
    monkeypatch.setattr(convolution, "MIN_IMAGE_BYTES", convolution.MIN_IMAGE_BYTES * (DEVICE == "cuda"))
    images, steps = 301 if DEVICE == "cuda" else 3, (stride, padding, [1, 1], 1)
    x, weight = random(images, 9, 11, 128, dtype=BF16).permute(0, 3, 1, 2), random(168, 128, *taps, dtype=BF16) / 16
    residual = torch.randn_like(torch.conv2d(x, weight, None, *steps))
    added = [
        each if is_given else None for each, is_given in zip((random(168, dtype=BF16), residual), addends, strict=True)
    ]

    def eager(x, weight, bias, residual):
        return torch.conv2d(x, weight, bias, *steps) + (0 if residual is None else residual)

    assert_same_forward(lambda *operands: conv_add(*operands, *steps), eager, [x, weight, *added])


@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (3, 200, 64), (130, 16, 456)])
def test_small_shapes_without_a_bias(kernel, m, n, k):
    launches = kernel()
    assert_same_forward(linear_act, reference, layer((m,), n, k)[:2])
    assert_same_forward(gated_linear, gated_reference, [*gated_layer((m,), n, k)[:4], None, random(n, dtype=BF16)])
    assert len(launches) == 2


@pytest.mark.parametrize("activation", ["gelu_tanh", "relu", None])
def test_the_other_activations_with_a_residual(kernel, activation):
    launches = kernel(NARROW)
    residual = random(37, 2 * 200, dtype=FP16)[:, 200:]
    assert_same_forward(linear_act, reference, [*layer((37,), 200, 40, FP16), activation, residual])
    assert launches == [Epilogue("float16", activation, adds_residual=True)]


def test_gradients_from_the_saved_preactivations(kernel):
    launches = kernel()
    assert_matches_eager(linear_act, reference, layer((2, 35), 200, 72))
    inputs = gated_layer((2, 35), 104, 72, FP16)
    expected, seeds = results_and_gradients(gated_reference, inputs)
    found, exact = (
        results_and_gradients(gated_linear, inputs, seeds),
        results_and_gradients(gated_reference, inputs, seeds, True),
    )
    for three in zip(found[0], expected, exact[0], strict=True):
        assert_close_as_eager(*three)
    assert [epilogue.save_preact for epilogue in launches] == [True, False, True]


def test_strided_and_misaligned_inputs(kernel):
    launches = kernel()
    x, weight, bias = layer((20,), 48, 80)
    both = torch.cat([weight, weight.flip(0)])[:, 8:72]  # two weights with gaps between their rows
    for rows in (x[:, 16:], x[:, 1:65], x.T.contiguous().T[:, :64], x[:1, :64].expand(9, 64), x[0, :64]):
        assert_same_forward(linear_act, reference, [rows, both[:40], bias[1:41]])
    assert_same_forward(gated_linear, gated_reference, [x[:, :64], *reversed(both.chunk(2))])
    assert len(launches) == 6


def test_what_the_kernel_cannot_take_goes_to_the_library(kernel):
    launches = kernel()
    x, weight, bias = layer((20,), 48, 64)
    for inputs in (layer((20,), 44, 64), layer((20,), 48, 61), [x, weight.T.contiguous().T, bias]):
        assert_same_forward(linear_act, reference, inputs)
    for inputs in (layer((20,), 48, 64, torch.float32), layer((0,), 48, 64), layer((4,), 0, 64)):
        assert torch.equal(linear_act(*inputs), reference(*inputs))
    assert not launches


def test_nan_is_kept_and_large_values_stay_finite(kernel):
    kernel()
    x, weight = torch.zeros(4, 8, dtype=BF16, device=DEVICE), torch.eye(8, dtype=BF16, device=DEVICE)
    x[:, 0] = torch.tensor([1e30, -1e30, -100, torch.nan])
    torch.testing.assert_close(linear_act(x, weight), reference(x.double(), weight.double()).to(BF16), equal_nan=True)
    up = weight * 1e-30
    expected = gated_reference(x.double(), weight.double(), up.double()).to(BF16)
    torch.testing.assert_close(gated_linear(x, weight, up), expected, equal_nan=True)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, None])
def test_the_library_route_and_its_gradients(activation):
    assert_matches_eager(
        linear_act, reference, [*layer((3, 11), 24, 40, FP16), activation, random(3, 11, 24, dtype=FP16)]
    )
    if activation:
        x, gate, up, *_ = gated_layer((3, 11), 24, 40, FP16)
        assert_matches_eager(gated_linear, gated_reference, [x, gate, up, activation])


def test_a_failed_build_warns_and_calls_the_library(kernel, monkeypatch):
    def fail(build):
        raise ScoutError("nvcc could not build it.")

    launches = kernel()
    monkeypatch.setattr(building, "load", fail)
    monkeypatch.setattr(fused_gemm, "entry_point", fused_gemm.entry_point.__wrapped__)
    with pytest.warns(UserWarning, match="calls the library.*could not build"):
        assert_same_forward(linear_act, reference, layer((20,), 48, 64))
    assert not launches


def test_under_the_compiler(kernel):
    def block(first, second, x, weight, bias):
        return second(first(x, weight, bias), weight, weight * 2)

    launches = kernel(WIDE if DEVICE == "cuda" else None)  # the compiler cannot see which route the op takes
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(partial(block, linear_act, gated_linear), backend=backend, fullgraph=True, dynamic=True)
    for rows in (9, 14):
        assert_matches_eager(compiled, partial(block, reference, gated_reference), layer((2, rows), 64, 64, FP16))
    assert len(launches) == 8 * (DEVICE == "cuda")


def test_autocast_and_a_wider_residual():
    x, weight, bias = layer((9,), 32, 64, torch.float32)
    with torch.autocast(DEVICE, FP16):
        assert_matches_eager(linear_act, reference, [x, weight, bias, "gelu", random(9, 32)])
        assert gated_linear(x, weight, weight).dtype == FP16


def test_invalid_input_is_named():
    x, weight, bias = layer((4,), 16, 8)
    calls = {
        "Unknown activation": lambda: gated_linear(x, weight, weight, None),
        r"weight must hold floats of shape \(8, 8\)": lambda: linear_act(x, weight.T),
        "bias must": lambda: linear_act(x, weight, bias[:8]),
        "residual must": lambda: linear_act(x, weight, residual=x),
        "up_weight must": lambda: gated_linear(x, weight, weight[:8]),
        "Expected floats": lambda: linear_act(x.long(), weight),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_the_kernel_is_chosen_only_where_it_should_win():
    def chosen(shape, activation="gelu", library_fuses=False, **options):
        return best_tiling(Epilogue("bfloat16", activation, **options), *shape, 132, library_fuses)

    assert chosen((32768, 3072, 768)) == chosen((8192, 8192, 2048), "silu", gated=True) == WIDE
    assert chosen((512, 3072, 768)) == chosen((32768, 3072, 768), adds_residual=True) == NARROW
    assert not chosen((300, 64, 64), "silu", gated=True)
    assert not chosen((1, 8192, 2048), "silu", gated=True) and not chosen((256, 256, 65536))
    assert not chosen((32768, 768, 3072), None) and not chosen((4096, 14336, 4096), "relu", library_fuses=True)


def test_plain_layers_and_convolutions_are_taken_where_they_were_faster():
    plain, conv = Epilogue("bfloat16", None), Epilogue("bfloat16", None, convolves=True)
    shapes = [(32768, 2304, 768), (32768, 320, 320), (4608, 3072, 3072), (2048, 1280, 5120)]
    assert [best_tiling(plain, *shape, 132, False, 1) for shape in shapes] == [WIDE, MEDIUM, None, None]
    shapes = [(32768, 320, 2880), (8192, 640, 11520), (2048, 1280, 11520), (512, 1280, 11520)]
    assert [best_tiling(conv, *shape, 132, False, 0) for shape in shapes] == [MEDIUM, MEDIUM, MEDIUM, None]


def test_the_cost_counts_both_weights_and_what_is_kept():
    x, weight = Tensor((2, 5, 8), "bfloat16"), Tensor((16, 8), "bfloat16")
    plain = count(Call("ceiling_scout::linear_act", (x, weight, None, None, "gelu", False)))
    gated = count(Call("ceiling_scout::gated_linear", (x, weight, None, weight, None, "silu", True)))
    assert (plain.flops, plain.bytes) == (2 * 10 * 16 * 8, 2 * (80 + 128 + 160))
    assert (gated.flops, gated.bytes) == (2 * plain.flops, 2 * (80 + 2 * 128 + 3 * 160))


@pytest.mark.gpu
def test_graph_capture(kernel):
    kernel()
    inputs, graph = layer((1000,), 512, 256), torch.cuda.CUDAGraph()
    linear_act(*inputs)
    with torch.cuda.graph(graph):
        y = linear_act(*inputs)
    inputs[0].normal_()
    graph.replay()
    assert torch.equal(y, linear_act(*inputs))


@pytest.mark.gpu
def test_past_two_to_the_31_elements(kernel):
    launches = kernel()
    x, weight, bias = layer((2**19 + 300,), 4096, 64)
    found = linear_act(x, weight, bias)
    for rows in (slice(0, 300), slice(-600, None)):
        assert_same_forward(lambda *_, rows=rows: found[rows], reference, [x[rows], weight, bias])
    narrow = layer((1,), 64, 4096)[1]
    assert_same_forward(lambda *_: linear_act(found, narrow)[-600:], reference, [found[-600:], narrow])
    weights = gated_layer((1,), 4096, 64)[1:]
    assert_same_forward(lambda *_: gated_linear(x, *weights)[-600:], gated_reference, [x[-600:], *weights])
    assert len(launches) == 3


@pytest.mark.gpu
def test_a_convolution_past_two_to_the_31_elements(kernel):
    kernel(NARROW)
    x = torch.randn(2**31 // (64 * 1024) + 3, 32, 32, 64, device="cuda", dtype=BF16).permute(0, 3, 1, 2)
    weight, bias, steps = random(64, 64, 3, 3, dtype=BF16) / 16, random(64, dtype=BF16), ([1, 1], [1, 1], [1, 1], 1)
    found = conv_add(x, weight, bias, x, *steps)[-2:]
    assert_same_forward(
        lambda *_: found, lambda *given: torch.conv2d(*given, *steps) + given[0], [x[-2:], weight, bias]
    )
