from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, DTYPES, ON_HOPPER, assert_matches_eager, compiled_for_hopper, random
from masked_attention import assert_last_heads_match, kept_weights, seeded, with_mask

from ceiling_scout.costs import count
from ceiling_scout.kernels import attention
from ceiling_scout.kernels.ops.attention import op
from ceiling_scout.schema.calls import Call, Tensor

HALF = DTYPES[-1]


def inputs(batch, heads, kv_heads, queries, keys, size, dtype=HALF):
    shapes = [(batch, heads, queries, size)] + [(batch, kv_heads, keys, size)] * 2
    return [random(*shape, dtype=dtype) for shape in shapes]


def assert_right(tensors, causal=True, dropout=0.1, scale=None, wrap=lambda function: function):
    """The gradients match only if the backward pass drops what the forward pass dropped."""
    ours = seeded(wrap(partial(attention, causal=causal, dropout=dropout, scale=scale)))
    assert_matches_eager(ours, with_mask(kept_weights(ours, *tensors[:2]), causal, dropout, scale), tensors)


def mask(batch=1, heads=1, queries=128, keys=128, dropout=0.1, seed=None):
    function = partial(attention, dropout=dropout)
    q, k, _ = inputs(batch, heads, 1, queries, keys, 128)
    return kept_weights(function if seed is None else seeded(function, seed), q, k)


def standardized(kept, dropout):
    return (kept.double() - (1 - dropout)) / (dropout * (1 - dropout)) ** 0.5


def assert_zero_mean(values):
    assert values.mean().abs() * values.numel() ** 0.5 < 4.5


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("causal", [True, False])
def test_outputs_and_gradients(causal, size, dtype):
    shape = (3, 6, 2, 1031, 1031) if DEVICE == "cuda" else (1, 2, 1, 67, 67)
    assert_right(inputs(*shape, size, dtype), causal)


@pytest.mark.parametrize(("queries", "keys", "size"), [(1, 70, 64), (130, 3, 128), (40, 150, 128), (128, 128, 64)])
def test_any_lengths_rate_and_scale(queries, keys, size):
    assert_right(inputs(1, 1, 1, queries, keys, size), causal=queries > 1, dropout=0.6, scale=0.2)


def test_strided_inputs():
    q, k, v = random(2, 20, 3, 2, 64, dtype=HALF).permute(2, 0, 3, 1, 4)
    assert_right([q, k, v])
    assert attention(q, k, v, dropout=0.1).transpose(1, 2).is_contiguous()
    assert_right([q.mT.contiguous().mT, k[:1].expand_as(k), random(2, 2, 20, 80, dtype=HALF)[..., 1:65]])


def test_scores_far_below_zero_stay_finite():
    q, k, v = inputs(1, 1, 1, 20, 20, 64)
    assert_right([q + 5, k - 5, v], causal=False)


@pytest.mark.parametrize("dropout", [0.01, 0.1, 0.5, 0.9])
def test_the_rate(dropout):
    assert_zero_mean(standardized(mask(queries=2**16 if DEVICE == "cuda" else 512, dropout=dropout), dropout))


@pytest.mark.parametrize("dropout", [2**-16, 0.1, 0.484, 0.485, 0.95])
def test_the_threshold_drops_its_share_of_all_bit_patterns(dropout):
    gain, threshold = op.dropout_scale_and_threshold(dropout)
    patterns = torch.arange(2**16).to(torch.uint16).view(torch.float16)
    share = (patterns < patterns[threshold]).double().mean().item()
    assert abs(share - dropout) <= 2**-17 and gain * (1 - share) == pytest.approx(1)


def test_weights_are_dropped_independently_of_their_neighbours():
    side = 2048 if DEVICE == "cuda" else 256
    values = standardized(mask(queries=side, keys=side, dropout=0.5, seed=1), 0.5)[0, 0]
    power = torch.fft.rfft2(values).abs() ** 2 / side**2
    correlations = torch.fft.irfft2(power).flatten()[1:] * side  # at every distance, in deviations
    assert power.max() < 25 and correlations.abs().max() < 6.5
    for down, across in ((8, 1), (1, 2), (16, 16)):  # the first are the four that share a hash
        pairs = values * values.roll(down, 0)
        assert_zero_mean(pairs * pairs.roll(across, 1))


def test_heads_batches_and_calls_are_independent():
    masks = torch.cat([standardized(mask(batch=2, heads=2), 0.1).flatten(0, 1) for _ in range(2)])
    for first, second in torch.combinations(torch.arange(len(masks))):
        assert_zero_mean(masks[first] * masks[second])


def test_the_mask_follows_manual_seed():
    assert torch.equal(mask(seed=1), mask(seed=1))
    assert_zero_mean(standardized(mask(seed=1), 0.1) * standardized(mask(seed=2), 0.1))


def test_checkpointing_draws_the_same_mask_again():
    assert_right(
        inputs(1, 1, 1, 30, 30, 64), wrap=lambda f: partial(torch.utils.checkpoint.checkpoint, f, use_reentrant=False)
    )


@pytest.mark.parametrize(
    ("size", "dtype", "dropout"), [(64, HALF, 0.0), (64, HALF, 0.99), (32, HALF, 0.1), (64, torch.float32, 0.1)]
)
def test_unsupported_input_takes_the_library(size, dtype, dropout):
    tensors = inputs(1, 4, 2, 9, 9, size, dtype)
    ours = partial(attention, causal=True, dropout=dropout)
    library = partial(F.scaled_dot_product_attention, is_causal=True, dropout_p=dropout, enable_gqa=True)
    assert torch.equal(seeded(ours)(*tensors), seeded(library)(*tensors))


def test_autocast_is_followed():
    q, k, v = inputs(1, 1, 1, 9, 9, 64, torch.float32)
    ours = seeded(partial(attention, dropout=0.1))
    with torch.autocast(DEVICE, torch.float16):
        found = ours(q, k, v.half())
    assert torch.equal(found, ours(q.half(), k.half(), v.half()))


@pytest.mark.parametrize(
    ("k", "dropout", "message"),
    [
        (torch.ones(1, 4, 5, 8), 1.5, "dropout must be"),
        (torch.ones(1, 4, 5, 8).half(), 0.1, "one dtype"),
        (torch.ones(4, 5, 8), 0.1, "fit each other"),
        (torch.ones(1, 4, 5, 16), 0.1, "fit each other"),
        (torch.ones(1, 3, 5, 8), 0.1, "must be a multiple"),
    ],
)
def test_invalid_input_is_named(k, dropout, message):
    with pytest.raises(ValueError, match=message):
        attention(torch.ones(1, 4, 5, 8), k, k, dropout=dropout)


def test_under_torch_compile():
    compiled = partial(torch.compile, backend="inductor" if DEVICE == "cuda" else "aot_eager", fullgraph=True)
    assert_right(inputs(1, 2, 1, 30, 30, 64), wrap=compiled)


def test_it_is_counted_as_the_library_is():
    q, kv = Tensor((2, 8, 512, 64), "bfloat16"), Tensor((2, 2, 512, 64), "bfloat16")
    library = count(Call("aten::scaled_dot_product_attention", (q, kv, kv, None, 0.1, True)))
    assert count(Call("ceiling_scout::attention", (q, kv, kv, None, 0.1, True, 0.125))) == library
    backward = count(Call("ceiling_scout::attention_backward", (q, q, kv, kv, q, None, None, 0.1, True, 0.125)))
    assert backward.flops == 2.5 * library.flops


def test_on_hopper_weights_share_hashes_and_use_the_tensor_cores():
    kernels = compiled_for_hopper("""
from ceiling_scout.kernels import attention
q = torch.ones(1, 2, 256, 64, dtype=torch.bfloat16, requires_grad=True)
attention(q, q, q, causal=True, dropout=0.1).backward(q)
""")
    forward, backward = (k["ptx"] for k in kernels if k["name"] in ("attention_forward", "attention_backward"))
    for ptx in (forward, backward):
        assert "wgmma" in ptx and 0 < ptx.count(str(0x2C9277B5)) <= ptx.count("ex2.approx") / 2


def test_on_hopper_the_backward_leaves_wgmmas_in_flight():
    kernels = compiled_for_hopper(
        """
from ceiling_scout.kernels import attention
q = torch.ones(1, 2, 256, 128, dtype=torch.bfloat16, requires_grad=True)
attention(q, q, q, causal=True, dropout=0.1).backward(q)
""",
        gluon=True,
    )
    (backward,) = (kernel for kernel in kernels if kernel["name"] == "attention_backward")
    assert backward["ptx"].count("wgmma.wait_group.sync.aligned 1") == 3 and backward["spilled_bytes"] <= 32


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_odd_sizes_on_a_gpu(size):
    assert_right(inputs(2, 4, 2, 203, 203, size))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tuner", "size", "config"),
    [
        pytest.param(tuner, size, config, id=f"{tuner.name}-{size}-{tuple(config)}")
        for tuner in (op._FORWARD, op._BACKWARD)
        for size in op.HEAD_DIMS
        for config in tuner.candidates(size, ON_HOPPER)
    ],
)
def test_every_config(tuner, size, config, monkeypatch):
    """Triton 3.4 to 3.7.0 has miscompiled a GEMM on a transposed 64 x 64 accumulator on Hopper, which dQ's can be.

    See fla-org/flash-linear-attention issue 640.
    """
    monkeypatch.setattr(tuner, "run", lambda device, key, run: run(config))
    for queries, keys in ((715, 715), (130, 300), (300, 5)):
        assert_right(inputs(2, 4, 2, queries, keys, size))


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys"), [(128, 2), (2, 128)])
def test_more_than_two_to_the_31_elements(queries, keys):
    batch, size = 2**17 + 8, 128
    rows = random(batch + queries, size, dtype=HALF)
    q = rows.as_strided((batch, 1, queries, size), (size, size, size, 1))  # batches overlap, to save memory
    k = torch.randn(batch, 1, keys, size, device="cuda", dtype=HALF)
    assert_last_heads_match(partial(attention, dropout=0.1), [q, k, k], q, causal=False, dropout=0.1)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew_and_follows_manual_seed():
    q, k, v = (x.requires_grad_() for x in inputs(2, 4, 2, 128, 128, 64))

    def step():
        out = attention(q, k, v, causal=True, dropout=0.1)
        return out.detach(), torch.autograd.grad(out, v, q.detach())[0]

    expected = seeded(step)()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    seeded(graph.replay)()
    assert all(map(torch.equal, found, expected))
    graph.replay()
    assert not any(map(torch.equal, found, expected))
