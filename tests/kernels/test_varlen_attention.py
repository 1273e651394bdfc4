"""Variable-length attention against one dense attention with a block-diagonal mask."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import (
    DEVICE,
    DTYPES,
    assert_close_as_eager,
    assert_matches_eager,
    compiled_for_hopper,
    results_and_gradients,
)
from masked_attention import seeded

from ceiling_scout.kernels.ops.varlen_attention.op import forward_op, is_supported, varlen_attention

WINDOWS = [(None, None), (None, 0), (5, 0), (3, 2)]
PLACES = [("cpu", torch.float32), ("cpu", torch.float16), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]
LENGTHS = [37, 1, 0, 130, 8, 0, 0]


def offsets(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def operands(device, dtype, kv_heads=2, size=64, lengths=LENGTHS):
    """Slices of one projection, as merged linear layers give them."""
    torch.manual_seed(0)
    merged = torch.randn(sum(lengths), 4 + 2 * kv_heads, size, device=device, dtype=dtype)
    return merged.split([4, kv_heads, kv_heads], 1)


def block_mask(lengths, window, device):
    sequence = torch.arange(len(lengths), device=device).repeat_interleave(torch.tensor(lengths, device=device))
    left, right = (len(sequence) if bound is None else bound for bound in window)
    return (sequence == sequence[:, None]).tril(right).triu(-left)


def dense(window, lengths=LENGTHS, scale=None):
    def eager(q, k, v):
        q, k, v = (x.repeat_interleave(4 // x.shape[1], 1).transpose(0, 1)[None] for x in (q, k, v))
        mask = block_mask(lengths, window, q.device)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)[0].transpose(0, 1)

    return eager


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize(("window", "kv_heads"), list(zip(WINDOWS, [4, 2, 1, 4], strict=True)))
def test_outputs_and_gradients(device, dtype, window, kv_heads):
    cu_seqlens = offsets(LENGTHS, device)
    assert is_supported(torch.device(device), dtype, 64, window, 0.0, trains=True)
    assert_matches_eager(
        lambda *qkv: varlen_attention(*qkv, cu_seqlens, 256, window=window, scale=0.2),
        dense(window, scale=0.2),
        [x.detach().requires_grad_() for x in operands(device, dtype, kv_heads)],
    )


@pytest.mark.parametrize(("size", "window"), [(32, (70, 70)), (128, (None, 0)), (48, (9, 0))])
def test_other_head_sizes_and_windows_that_skip_tiles(size, window):
    lengths = [3, 210] if DEVICE == "cpu" else [3, 1210, 64, 128, 777]
    assert_matches_eager(
        lambda *qkv: varlen_attention(*qkv, offsets(lengths, DEVICE), 2048, window=window),
        dense(window, lengths),
        operands(DEVICE, DTYPES[-1], 2, size, lengths),
    )


def test_more_sequences_than_one_round_of_the_search_finds():
    lengths = [0] * 127 + [2, 70, 0, 5] + [0] * 170 + [3]
    qkv = operands(DEVICE, DTYPES[-1], 4, 32, lengths)
    ours = varlen_attention(*(x[:, :1] for x in qkv), offsets(lengths, DEVICE), 128)
    eager = dense((None, None), lengths)
    assert_close_as_eager(ours, eager(*qkv)[:, :1], eager(*(x.double() for x in qkv))[:, :1])


def test_on_hopper_it_uses_the_tensor_cores_and_hardly_spills():
    kernels = compiled_for_hopper("""
from ceiling_scout.kernels.ops.varlen_attention.op import varlen_attention
q = torch.ones(256, 2, 64, dtype=torch.bfloat16, requires_grad=True)
varlen_attention(q, q, q, torch.tensor([0, 256], dtype=torch.int32), 256, window=(None, 0), dropout=0.1).backward(q)
""")
    assert len(kernels) == 3 and all("wgmma" in each["ptx"] and each["spilled_bytes"] <= 32 for each in kernels)


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    lengths, last = [64] * (2**17 + 1) + [101], slice(-101, None)
    q = torch.randn(sum(lengths), 4, 64, device="cuda", dtype=torch.bfloat16).requires_grad_()
    out = varlen_attention(q, q, q, offsets(lengths, "cuda"), 128)
    found = out[last].detach(), torch.autograd.grad(out, q, q.detach())[0][last]
    eager, tail = dense((None, None), [101]), q[last].detach()
    expected, exact = (results_and_gradients(lambda x: eager(x, x, x), [tail], [tail], wide)[0] for wide in (0, 1))
    for three in zip(found, expected, exact, strict=True):
        assert_close_as_eager(*three)


@pytest.mark.gpu
@pytest.mark.parametrize("window", WINDOWS[:2])
def test_float32_inference(window):
    qkv = operands("cuda", torch.float32)
    assert is_supported(torch.device("cuda"), torch.float32, 64, window, 0.0, trains=False)
    ours = varlen_attention(*qkv, offsets(LENGTHS, "cuda"), 256, window=window)
    assert_close_as_eager(ours, dense(window)(*qkv), dense(window)(*(x.double() for x in qkv)))


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_dropout_is_attention_under_the_mask_that_it_drew(device, dtype):
    lengths, rate = [23, 0, 41], 0.25
    cu_seqlens, seen = offsets(lengths, device), block_mask(lengths, (None, 0), device)
    ours = seeded(lambda *qkv: varlen_attention(*qkv, cu_seqlens, 128, window=(None, 0), dropout=rate))
    q, k, v = (x.detach().requires_grad_() for x in operands(device, dtype, 4, lengths=lengths))
    one_hot = torch.eye(64, device=device, dtype=dtype)[:, None].expand_as(v)
    kept = ours(q * 0, k * 0, one_hot).transpose(0, 1) != 0  # with equal scores, the result is the weights
    assert abs(kept.sum() / (4 * seen.sum()) - (1 - rate)) < 0.03

    def eager(q, k, v):
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(~seen, -torch.inf) / 8
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1) * kept / (1 - rate), v)

    assert_matches_eager(ours, eager, [q, k, v])


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_a_compiler_can_trace_it(device, dtype):
    qkv = [x.detach().requires_grad_() for x in operands(device, dtype)]
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    arguments = *qkv, offsets(LENGTHS, device), 256, -1, 0, 0.0, 0.125
    torch.library.opcheck(forward_op(0.0), arguments, test_utils=checks)

    def ours(q, k, v):
        return varlen_attention(q, k, v, arguments[3], 256, window=(None, 0))

    compiled = torch.compile(
        ours, backend="inductor" if device == "cuda" else "aot_eager", dynamic=True, fullgraph=True
    )
    expected, seeds = results_and_gradients(ours, qkv)
    torch.testing.assert_close(results_and_gradients(compiled, qkv, seeds)[0], expected, atol=0.02, rtol=0.02)


@pytest.mark.gpu
def test_a_captured_graph_follows_new_lengths_and_draws_anew():
    q, k, v = (x.detach().requires_grad_() for x in operands("cuda", torch.bfloat16))
    cu_seqlens, other = offsets(LENGTHS, "cuda"), [100, 0, 6, 30, 30, 10, 0]

    def step():
        out = varlen_attention(q, k, v, cu_seqlens, 256)
        return (
            out.detach(),
            *torch.autograd.grad(out.sum(), v),
            varlen_attention(q, k, v, cu_seqlens, 256, dropout=0.5).detach(),
        )

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        out, grad, dropped = step()
    cu_seqlens.copy_(offsets(other, "cuda"))
    graph.replay()
    first = dropped.clone()
    graph.replay()
    expected = dense((None, None), other)(q, k, v)
    torch.testing.assert_close((out, grad), (expected, *torch.autograd.grad(expected.sum(), v)), atol=0.05, rtol=0.05)
    assert dropped.isfinite().all() and not torch.equal(first, dropped)
