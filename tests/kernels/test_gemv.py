import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, DTYPES, assert_close_as_eager, assert_matches_eager, compiled_for_hopper, random
from quantized_checks import round_as_a_gpu_does
from torch.utils._pytree import tree_map_only

from ceiling_scout.kernels import quantize_weight
from ceiling_scout.kernels.ops.gemv import launch
from ceiling_scout.kernels.ops.gemv.op import fused_gemv, reference

PLAIN = {"norm": "", "norm_weight": None, "norm_bias": None, "eps": 0.0, "activation": "", "gated": False}


def matrix_vector(x, weight, bias=None):
    return fused_gemv(x, [weight], [bias])[0]


def check(x, weights, biases, found=None, **options):
    arguments = (x, weights, biases, *(PLAIN | {"residual": None} | options).values())
    exact = reference(*tree_map_only(torch.Tensor, torch.Tensor.double, arguments))
    found = found or fused_gemv(x, weights, biases, **options)
    eager = reference(x, [weight.to(x.dtype) for weight in weights], *arguments[2:])
    for three in zip(found, eager, exact, strict=True):
        assert_close_as_eager(*three)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "outputs"), [((1, 1, 256), 96), ((3, 75), 131), ((4, 1, 1000), 33), ((2048,), 1)])
def test_odd_sizes_and_gradients(shape, outputs, dtype):
    inputs = [random(*shape, dtype=dtype), random(outputs, shape[-1], dtype=dtype), random(outputs, dtype=dtype)]
    assert_matches_eager(matrix_vector, F.linear, inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_a_norm_and_three_weights(norm, dtype):
    weights = [random(outputs, 200, dtype=dtype) for outputs in (130, 17, 64)]
    x, scale, shift = random(2, 400, dtype=dtype)[:, ::2] + 1, random(200, dtype=dtype), random(200, dtype=dtype)
    biases = [None, random(17, dtype=dtype), None]
    check(x, weights, biases, norm=norm, norm_weight=scale, norm_bias=shift if norm == "layer" else None, eps=0.1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gate_an_activation_and_a_residual(dtype):
    x, weights = random(2, 96, dtype=dtype), [random(150, 96, dtype=dtype, scale=0.1) for _ in range(2)]
    check(x, weights, [None, random(150, dtype=dtype)], activation="silu", gated=True)
    check(x, weights[:1], [None], activation="gelu")
    check(x, weights[:1], [None], residual=random(150, 2, dtype=dtype).T)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("rows", "width"), [(2, 40), (17, 1048), (64, 520), (65, 72)])
def test_batches_with_split_k(rows, width, dtype, monkeypatch):
    monkeypatch.setattr(launch, "num_sms", lambda _: 132)
    x, scale = random(rows, 1, width, dtype=dtype) + 1, random(width, dtype=dtype)
    weights = [random(outputs, width, dtype=dtype, scale=width**-0.5) for outputs in (70, 70, 9)]
    biases = [None, random(70, dtype=dtype), random(9, dtype=dtype)]
    check(x, weights, biases, norm="layer", norm_weight=scale, norm_bias=scale.flip(0), eps=0.1)
    check(x, weights[:2], biases[:2], norm="rms", norm_weight=scale, eps=0.1, activation="silu", gated=True)
    check(x, weights[2:], biases[2:], residual=random(rows, 1, 9, dtype=dtype))
    check(x, weights[1:2], biases[1:2], activation="gelu")


@pytest.mark.parametrize("format", ["int4", "fp8-e4m3-block"])
@pytest.mark.parametrize(("rows", "width"), [(1, 200), (1, 8500), (3, 200), (33, 1096)])
def test_quantized_weights(rows, width, format, monkeypatch):
    round_as_a_gpu_does(monkeypatch)
    dtype, size = DTYPES[-1], 48 if width < 1000 else 16
    weights = [random(size, width, dtype=dtype, scale=width**-0.5) for _ in range(3)]
    x, scale = random(rows, width, dtype=dtype) + 1, random(width, dtype=dtype)
    for count, options in [
        (3, {"norm": "layer", "eps": 0.1}),
        (2, {"norm": "rms", "norm_weight": scale, "eps": 0.1, "activation": "silu", "gated": True}),
        (1, {"residual": random(rows, size, dtype=dtype)}),
    ]:
        stacked, biases = quantize_weight(torch.cat(weights[:count]), format), [random(size, dtype=dtype)] * count
        found = fused_gemv(x, weights[:count], biases, format=format, quantized=stacked[2:], **options)
        check(x, stacked.dequantize().split(size), biases, found, **options)


def test_what_the_kernel_does_not_take():
    weight = random(40, 24)
    for x, matrix in [(random(65, 24), weight), (random(1, 40), weight.T), (random(0, 24), weight)]:
        assert torch.equal(matrix_vector(x, matrix), F.linear(x, matrix))


def test_under_the_compiler():
    x, weight = random(1, 64), random(32, 64)
    compiled = torch.compile(matrix_vector, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x, weight), matrix_vector(x, weight))


@pytest.mark.gpu
def test_in_a_graph():
    weights = [random(2048, 2048, dtype=torch.bfloat16, scale=2048**-0.5) for _ in range(3)]
    x = random(1, 2048, dtype=torch.bfloat16)

    def chain():
        y = x
        for weight in weights:
            (y,) = fused_gemv(y, [weight], [None], norm="rms", eps=1e-6, residual=y)
        return y

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(result, chain())


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8])
def test_over_two_to_the_31_weights(rows):
    weight = torch.empty(2**20 + 8, 2048, dtype=torch.bfloat16, device=DEVICE).normal_()
    x, last = random(rows, 2048, dtype=torch.bfloat16), weight[-512:]
    assert_close_as_eager(matrix_vector(x, weight)[:, -512:], F.linear(x, last), F.linear(x.double(), last.double()))


def test_it_compiles_for_hopper_with_wide_loads():
    kernels = compiled_for_hopper(
        """
from ceiling_scout.kernels.ops.gemv.op import fused_gemv
def run(width, outputs, **options):
    x, *weights = (torch.empty(size, width, dtype=torch.bfloat16) for size in (1, *outputs))
    options |= {"norm_weight": x[0]} if "norm" in options else {}
    fused_gemv(x, weights, [None] * len(weights), **options)
run(2048, [64, 32, 32], norm="rms")
run(2048, [64, 64], norm="rms", activation="silu", gated=True)
run(14336, [64], residual=torch.empty(1, 64, dtype=torch.bfloat16))
"""
    )
    assert len(kernels) == 3
    for kernel in kernels:
        assert not kernel["spilled_bytes"] and "evict_first.L2::cache_hint.v4" in kernel["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [200, 2312, 4096, 14336])
def test_int4_on_the_tensor_cores(width):
    weights = [random(80, width, dtype=torch.bfloat16, scale=width**-0.5) for _ in range(3)]
    x, scale, bias, residual = (
        random(*each, dtype=torch.bfloat16) + 1 for each in ((1, width), (width,), (80,), (1, 80))
    )
    rms = {"norm": "rms", "norm_weight": scale, "eps": 0.1}
    for count, options in (3, rms), (2, rms | {"activation": "silu", "gated": True}), (1, {"residual": residual}):
        stacked = quantize_weight(torch.cat(weights[:count]), "int4")
        found = fused_gemv(x, weights[:count], [bias] * count, format="int4", quantized=stacked[2:], **options)
        check(x, stacked.dequantize().split(80), [bias] * count, found, **options)


def test_int4_compiles_with_each_value_in_its_own_thread():
    """mma.sync and the shuffles would be wrong if Triton moved values between them."""
    (kernel,) = compiled_for_hopper("""
from ceiling_scout.kernels import quantize_weight
from ceiling_scout.kernels.ops.gemv import launch, op
launch.supports_pdl = lambda device: True
weight = torch.ones(16, 4096, dtype=torch.bfloat16)
op.fused_gemv(weight[:1], [weight], [None], format="int4", quantized=quantize_weight(weight, "int4")[2:])
""")
    body = kernel["ptx"].rpartition("mma.sync")[0]
    assert kernel["name"] == "int4_gemv" and not kernel["spilled_bytes"]
    assert body.count("mma.sync") == 71 and body.count("shfl.sync") == 16 and "st.shared" not in body
