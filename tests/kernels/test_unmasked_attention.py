import pytest
import torch
from kernel_checks import DEVICE, DTYPES, ON_HOPPER, assert_close_as_eager, compiled_for_hopper, random

from ceiling_scout.kernels.ops.unmasked_attention import op

BF16 = torch.bfloat16
on_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")


def heads(batch, count, kv_heads, queries, keys, size, dtype=BF16):
    """As slices of one projection."""
    q = random(batch, queries, 2 * count, size, dtype=dtype)[:, :, :count]
    return [x.transpose(1, 2) for x in (q, *random(batch, keys, 2 * kv_heads, size, dtype=dtype).chunk(2, 2))]


def assert_right(found, q, k, v, scale):
    assert_close_as_eager(found, op.reference(q, k, v, scale), op.reference(q.double(), k.double(), v.double(), scale))


def test_only_tiles_with_a_flagged_row_are_redone():
    q, k, v = heads(2, 2, 1, 131, 70, 40, DTYPES[-1])
    out, overflowed = torch.zeros_like(q), torch.zeros(q.shape[:3], dtype=torch.bool, device=DEVICE)
    overflowed[1, :, [5, 127, 128]] = True
    op.redo(q, k, v, out, overflowed, 0.2)
    assert not out[0].any()
    assert_right(out[1:], q[1:], k[1:], v[1:], 0.2)


def test_the_kernel_is_chosen_only_where_it_should_win():
    def wins(*shape, keys, dtype=BF16):
        return op.kernel_wins(shape, keys, dtype, 132)

    assert wins(8, 8, 4096, 40, keys=4096) and wins(1, 24, 4608, 128, keys=4608) and wins(64, 12, 512, 64, keys=512)
    assert not wins(8, 8, 4096, 40, keys=77) and not wins(8, 8, 4096, 40, keys=4096, dtype=torch.float16)
    assert not wins(64, 12, 577, 64, keys=577) and not wins(1, 9, 4096, 64, keys=4096)  # part of a tile, or of a wave


def test_it_compiles_for_hopper_with_no_spills():
    code = """
from ceiling_scout.kernels.ops.unmasked_attention import op
for size in (40, 128):
    q = torch.empty(1, 2, 256, size, dtype=torch.bfloat16)
    op._attend(q, q, q, 1.0, True)
"""
    kernels = [each for each in compiled_for_hopper(code, gluon=True) if each["name"] == "unmasked_attention"]
    assert len(kernels) == 2 and all(
        each["spilled_bytes"] == 0 and each["shared_bytes"] <= 227 * 1024 for each in kernels
    )


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("size", [40, 64, 120])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (333, 65), (2100, 1031)])
def test_ragged_tiles_and_grouped_heads(size, queries, keys):
    q, k, v = heads(5, 6, 2, queries, keys, size)
    assert_right(op._attend(q, k, v, 0.3, True), q, k, v, 0.3)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("size", [40, 128])
@pytest.mark.parametrize(("lead", "values"), [(-300, 1), (40, 1), (80, 1), (300, 1), (40, 1e30)])
def test_a_late_key_whose_score_is_far_from_the_first_ones(size, lead, values):
    q, k, v = heads(2, 3, 3, 300, 700, size)
    q[:, :, ::7, 0], k[..., 0] = 10, 0
    k[:, :, 500:503, 0], v = lead, v * values
    assert_right(op._attend(q, k, v, 0.1, True), q, k, v, 0.1)


@pytest.mark.gpu
@on_hopper
def test_past_two_to_the_31_elements():
    q = torch.randn(2**31 // (512 * 8 * 64) + 3, 8, 512, 64, device=DEVICE, dtype=BF16)
    assert op.kernel_wins(q.shape, 512, BF16, 132)
    assert_right(op.unmasked_attention(q, q, q, 0.02)[-2:], *[q[-2:]] * 3, 0.02)
