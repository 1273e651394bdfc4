import numpy as np
import pytest
import torch
from kernel_checks import DEVICE, DTYPES, random

from ceiling_scout.costs.quantized import schemes
from ceiling_scout.kernels import quantize_weight
from ceiling_scout.kernels.quant import layout
from ceiling_scout.kernels.quant.autograd import dense


def awkward_weight(rows=150, columns=300):
    """With outliers, a quiet row, zeros, a constant stretch, and ties from 16-bit values."""
    torch.manual_seed(0)
    weight = random(rows, columns, dtype=torch.bfloat16, scale=0.02).float()
    weight[3, 7], weight[70, 200] = 9.0, -30.0
    weight[5] *= 1e-4
    weight[6], weight[8, :128] = 0, 0.5
    return weight


def by_definition(weight, name):
    return schemes.dequantize(schemes.quantize(weight.float().cpu().numpy(), schemes.SCHEMES[name]))


@pytest.mark.parametrize("name", layout.FORMATS)
@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_agrees_bit_for_bit_with_the_format(name, scale, monkeypatch):
    monkeypatch.setattr(layout, "_VALUES_AT_ONCE", 1)  # so that it is made in pieces
    weight = awkward_weight() * scale
    np.testing.assert_array_equal(quantize_weight(weight, name).dequantize().cpu(), by_definition(weight, name))


@pytest.mark.parametrize("name", layout.FORMATS)
def test_tiny_transposed_and_empty_of_values(name):
    for weight in (random(5, 3, dtype=torch.float16).t(), random(1, 1), random(4, 40) * 0):
        np.testing.assert_array_equal(quantize_weight(weight, name).dequantize().cpu(), by_definition(weight, name))


@pytest.mark.parametrize("name", ["int4", "nvfp4", "mxfp4-ocp", "mxfp8-e4m3-up", "mxfp8-e5m2-ocp"])
def test_the_unpacking_kernel_reads_what_was_packed(name):
    weight = quantize_weight(awkward_weight(72, 208), name)
    for dtype in DTYPES[1:]:
        last_bit = torch.finfo(dtype).eps if name == "nvfp4" else 0  # its two scales are applied in the other order
        torch.testing.assert_close(dense(weight, dtype), weight.dequantize(dtype), rtol=2 * last_bit, atol=0)


@pytest.mark.parametrize("name", layout.FORMATS)
def test_size_is_the_formats(name):
    padding = 1.04 if name.startswith("mxfp8") else 1.001  # its two scales of a step take a whole word
    assert quantize_weight(random(256, 512), name).nbytes <= padding * schemes.SCHEMES[name].stored_bytes(256, 512)


@pytest.mark.parametrize(
    ("weight", "name", "message"),
    [
        (torch.ones(4, 4), "int3", "Choose from: int4, nvfp4"),
        (torch.ones(4), "int4", "must be a matrix"),
        (torch.ones(0, 4), "int4", "must be a matrix"),
        (torch.ones(4, 4).long(), "int4", "must be a matrix"),
        (torch.tensor([[1, torch.nan]]), "nvfp4", "must be finite"),
        (torch.tensor([[1, -torch.inf]]), "int4", "must be finite"),
    ],
)
def test_invalid_input_is_named(weight, name, message):
    with pytest.raises(ValueError, match=message):
        quantize_weight(weight, name)


def test_it_moves_between_devices():
    weight = awkward_weight()
    moved = quantize_weight(weight.cpu(), "nvfp4").to(DEVICE)
    assert torch.equal(moved.dequantize(), quantize_weight(weight, "nvfp4").dequantize())


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_int4_rounds_the_weights_of_large_inputs_more_closely(size):
    weight, importance = awkward_weight() * size, torch.ones(300, device=DEVICE)
    importance[::50], importance[1] = 1e4, 0
    plain, fitted = (
        ((quantize_weight(weight, "int4", each).dequantize() - weight).double().square() * importance).sum(1)
        for each in (None, importance)
    )
    assert fitted.median() < plain.median() / 2 and (fitted <= plain * 1.01).all()
    for format, bad in [("nvfp4", importance), ("int4", importance[1:]), ("int4", -importance)]:
        with pytest.raises(ValueError, match="importance"):
            quantize_weight(weight, format, bad)
