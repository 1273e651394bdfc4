import pytest
import torch
from kernel_checks import DEVICE, compiled_for_hopper

from ceiling_scout.kernels.ops.decode_prologue.op import NO_WINDOW, decode_mask, rotary_tables


@pytest.mark.parametrize("window", [1, 40, NO_WINDOW])
def test_the_mask_hides_padding_the_future_and_what_has_left_the_window(window):
    padding, keys = torch.randint(2, (300, 3), device=DEVICE).T, torch.arange(300, device=DEVICE)
    expected = padding.bool() & (keys <= 270) & (keys > 270 - window)
    assert torch.equal(decode_mask(padding, keys[270:271], window), expected[:, None, None])


@pytest.mark.parametrize("width", [24, 48])
def test_the_tables_hold_at_far_positions(width):
    positions, frequencies = torch.tensor([[0], [77], [999_983]], device=DEVICE), torch.rand(24, device=DEVICE)
    angles = (positions[..., None] * frequencies).repeat(1, 1, width // 24).double()
    found = rotary_tables(positions, frequencies, width, 1.2, torch.float32)
    torch.testing.assert_close(found, ((1.2 * angles.cos()).float(), (1.2 * angles.sin()).float()), atol=5e-7, rtol=0)


@pytest.mark.skipif(DEVICE == "cuda", reason="with a GPU they are compiled and run")
def test_they_compile():
    kernels = compiled_for_hopper(
        "from ceiling_scout.kernels.ops.decode_prologue.op import NO_WINDOW, decode_mask, rotary_tables\n"
        "decode_mask(torch.ones(2, 256).long(), torch.ones(1).long(), NO_WINDOW)\n"
        "rotary_tables(torch.ones(2, 1).long(), torch.ones(32).bfloat16(), 64, 1.0, torch.bfloat16)"
    )
    assert len(kernels) == 2 and "cos.approx" not in kernels[1]["ptx"]
