import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, DTYPES, assert_close_as_eager, compiled_for_hopper, random

from ceiling_scout.kernels.common.pdl import pdl_fence
from ceiling_scout.kernels.ops.decode_attention import op
from ceiling_scout.kernels.ops.decode_attention.op import attend, reference, rotate_store_attend, store_and_attend
from ceiling_scout.kernels.ops.gemv.op import fused_gemv
from ceiling_scout.kernels.ops.rotary.op import reference as rotary


@pytest.fixture(autouse=True, params=["short", "tensor cores"])
def each_kernel(request, monkeypatch):
    monkeypatch.setattr(op, "_MAX_SHORT_HEADS", 64 * (request.param == "short"))


def decode_attention(q, keys, values, mask=None, scale=None):
    return attend(q, keys, values, mask, scale or q.shape[-1] ** -0.5)


def problem(batch, heads, kv_heads, length, size, dtype):
    q = random(batch, 1, heads, size, dtype=dtype).transpose(1, 2)
    keys = random(batch, kv_heads, length + 5, size, dtype=dtype)[:, :, 5:]
    return q, keys, random(batch, length, kv_heads, size, dtype=dtype).transpose(1, 2)


def check(found, q, keys, values, mask, scale=None):
    exact = reference(q.double(), keys.double(), values.double(), mask, scale)
    assert_close_as_eager(found, reference(q, keys, values, mask, scale), exact)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(1, 8, 2, 200, 64), (3, 6, 6, 70, 24), (2, 18, 1, 333, 40), (2, 4, 2, 1, 64)])
@pytest.mark.parametrize("masked", [False, True])
def test_odd_sizes_and_strides(sizes, dtype, masked):
    inputs, mask = problem(*sizes, dtype), None
    if masked:
        mask = torch.rand(sizes[0], 1, 1, sizes[3], device=DEVICE) < 0.6
        mask[..., 64:128], mask[..., 0] = False, True
    check(decode_attention(*inputs, mask), *inputs, mask)


def test_what_is_masked_is_not_read():
    q, keys, values = problem(2, 4, 1, 256, 32, torch.float32)
    mask = (torch.arange(256, device=DEVICE) < 70).view(1, 1, 1, 256)
    expected = reference(q, keys, values, mask, 0.3)
    keys[:, :, 70:] = values[:, :, 70:] = torch.nan
    torch.testing.assert_close(decode_attention(q, keys, values, mask, scale=0.3), expected)
    assert not decode_attention(q, keys, values, torch.zeros_like(mask)).any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("place", [0, 130, 255])
def test_storing_the_new_token(place, dtype):
    q, keys, values = problem(1, 8, 2, 256, 64, dtype)
    new, position = [random(1, 2, 1, 64, dtype=dtype) for _ in range(2)], torch.tensor([place], device=DEVICE)
    expected = [cache.index_copy(2, position, each) for cache, each in zip((keys, values), new, strict=True)]
    mask = (torch.arange(256, device=DEVICE) <= place).view(1, 1, 1, 256)
    found = store_and_attend(q, keys, values, mask, 0.125, *new, position)
    assert torch.equal(keys, expected[0]) and torch.equal(values, expected[1])
    check(found, q, *expected, mask)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "width", "eps"), [(32, 32, 0.1), (40, 12, None)])
def test_norm_and_rotary_on_rows_of_many_lengths(size, width, eps, dtype, monkeypatch):
    monkeypatch.setattr(op, "num_sms", lambda _: 132)
    q, keys, values = problem(4, 3, 1, 1300, size, dtype)
    key, value = (random(4, 1, 1, size, dtype=dtype) for _ in range(2))
    cos, sin = (random(4, 1, width, dtype=dtype) for _ in range(2))
    weights, position = [eps and random(size, dtype=dtype) for _ in range(2)], torch.tensor([1200], device=DEVICE)
    places, firsts = torch.arange(1300, device=DEVICE), torch.tensor([0, 1031, 1200, 300], device=DEVICE)
    mask = ((places >= firsts[:, None]) & (places <= 1200)).view(4, 1, 1, 1300)
    mask[3, ..., 500:] = False  # its new key is stored, though not seen

    def unfused(dtype):
        pair = [each.to(dtype) for each in (q, key)]
        pair = [F.rms_norm(x, (size,), w.to(dtype), eps) for x, w in zip(pair, weights, strict=True)] if eps else pair
        query, new_key = rotary(*pair, cos.to(dtype), sin.to(dtype))
        caches = keys.to(dtype).index_copy(2, position, new_key), values.index_copy(2, position, value).to(dtype)
        return reference(query, *caches, mask, 0.2), *caches

    eager, exact = unfused(dtype), unfused(torch.float64)
    keys[1, :, :1031] = values[1, :, :1031] = eager[1][1, :, :1031] = torch.nan  # padding is not read
    found = rotate_store_attend(q, keys, values, mask, 0.2, key, value, position, cos, sin, *weights, eps, False)
    assert_close_as_eager(found, eager[0], exact[0])
    assert_close_as_eager(*(each[:, :, 1200] for each in (keys, eager[1], exact[1])))
    assert torch.equal(values[:, :, 1031:], eager[2][:, :, 1031:]) and torch.equal(
        keys[0, :, :1200], eager[1][0, :, :1200]
    )


def test_gradients_and_the_compiler():
    q, keys, values = problem(2, 4, 2, 20, 16, torch.float32)
    compiled = torch.compile(decode_attention, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(q, keys, values), decode_attention(q, keys, values))
    assert decode_attention(q.requires_grad_(), keys, values).grad_fn is not None


@pytest.mark.gpu
def test_over_two_to_the_31_values():
    keys = torch.empty(65, 8, 32768, 128, dtype=torch.bfloat16, device=DEVICE).normal_()
    q = random(65, 16, 1, 128, dtype=torch.bfloat16)
    check(decode_attention(q, keys, keys)[-1:], q[-1:], keys[-1:], keys[-1:], None)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads", "size"), [(1, 16, 128), (2, 8, 64), (32, 32, 64), (8, 8, 64)])
def test_layers_of_dependent_launches_in_a_graph(batch, heads, size):
    """Keys and values lie gigabytes apart, as they can in a real cache."""
    dtype, width = torch.bfloat16, heads * size
    memory = torch.empty(2**31 + 2**25, dtype=dtype, device=DEVICE)
    keys, values = (part[: batch * 8 * 768 * size].view(batch, 8, 768, size).normal_() for part in memory.split(2**31))
    weights = [random(outputs, width, dtype=dtype, scale=width**-0.5) for outputs in (width, 8 * size, 8 * size)]
    x, cos, sin = (random(batch, each, dtype=dtype) for each in (width, size, size))
    mask, position = torch.ones(batch, 1, 1, 768, dtype=torch.bool, device=DEVICE), torch.tensor([500], device=DEVICE)

    def layers(wait):
        y = x.clone()
        pdl_fence(x.device)
        for _ in range(4):
            found = fused_gemv(y, weights, [None] * 3, norm="rms", eps=1e-6, is_settled=True)
            q, key, value = (each.view(batch, -1, 1, size) for each in found)
            wait()
            seen = rotate_store_attend(
                q, keys, values, mask, 0.1, key, value, position, cos, sin, None, None, 0.1, True
            )
            wait()
            (y,) = fused_gemv(seen.view(batch, -1), weights[:1], [None], residual=y, is_settled=True)
            wait()
        return y

    layers(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layers(lambda: None)
    for step in range(10):
        x.normal_(), position.add_(7), mask.copy_(torch.arange(768, device=DEVICE) <= position)
        mask[::2, ..., : 37 * step] = False
        graph.replay()
        assert result.isfinite().all() and torch.equal(result, layers(torch.cuda.synchronize))


@pytest.mark.parametrize("each_kernel", ["both"])
def test_it_compiles_for_hopper(each_kernel):
    kernels = compiled_for_hopper(
        """
from ceiling_scout.kernels.ops.decode_attention.op import store_and_attend
for batch, size in [(1, 64), (1, 256), (16, 64), (16, 256)]:
    q, keys, new = (torch.empty(batch, *each, size, dtype=torch.bfloat16) for each in ((8, 1), (2, 256), (2, 1)))
    mask, position = torch.empty(1, 1, 1, 256, dtype=torch.bool), torch.zeros(1, dtype=torch.int64)
    store_and_attend(q, keys, keys, mask, 0.1, new, new, position)
"""
    )
    assert len(kernels) == 6
    for kernel in kernels:
        assert not kernel["spilled_bytes"] and kernel["shared_bytes"] < 99 * 1024
