from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import (
    DEVICE,
    DTYPES,
    ON_HOPPER,
    assert_close_as_eager,
    assert_matches_eager,
    compiled_for_hopper,
    random,
)

from ceiling_scout.costs import count
from ceiling_scout.kernels import experts
from ceiling_scout.kernels.ops.experts import decode
from ceiling_scout.kernels.ops.experts.launch import Hopper
from ceiling_scout.kernels.ops.experts.op import ACTIVATIONS, experts_apart, reference
from ceiling_scout.kernels.ops.experts.routing import max_rows, sort_by_expert, tile_for
from ceiling_scout.kernels.ops.experts.stack import stacked
from ceiling_scout.schema.calls import Call, Tensor


def eager(x, choices, weights, gate_up, down, activation="silu"):
    """Each pair's result has a place of its own, so that a token's sum is rounded once."""
    results, inner = x.new_zeros((choices.numel(), x.shape[1])), down.shape[2]
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        (pair,) = torch.where(choices.flatten() == expert)
        both = F.linear(x[pair // choices.shape[1]], first)
        hidden = ACTIVATIONS[activation](both[:, :inner])
        results[pair] = F.linear(hidden * both[:, inner:] if len(first) > inner else hidden, second)
    return (results.view(*choices.shape, x.shape[1]) * weights[..., None]).sum(1).to(x.dtype)


def inputs(tokens, count, top_k, width, inner, dtype=torch.float32, gated=True, skew=0.0):
    """With a `skew`, the first experts are overloaded and the last are empty."""
    scores = random(tokens, count) - skew * torch.linspace(0, 1, count, device=DEVICE)
    weights, choices = scores.softmax(1).topk(top_k)
    gate_up = random(count, (1 + gated) * inner, width, dtype=dtype, scale=width**-0.5)
    down = random(count, width, inner, dtype=dtype, scale=inner**-0.5)
    return [random(tokens, width, dtype=dtype), choices, weights.to(dtype), gate_up, down]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "count", "top_k", "skew"), [(37, 5, 2, 0), (150, 4, 2, 30), (1, 6, 3, 0)])
def test_matches_eager_at_odd_sizes_with_empty_and_overloaded_experts(tokens, count, top_k, skew, dtype):
    assert_matches_eager(experts, eager, inputs(tokens, count, top_k, 70, 45, dtype, skew=skew))


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(
    ("activation", "gated"), [("gelu", False), ("relu2", False), ("relu", True), ("gelu_tanh", True)]
)
def test_other_activations_and_no_gate(activation, gated, tokens):
    ours, plain = partial(experts, activation=activation), partial(eager, activation=activation)
    assert_matches_eager(ours, plain, inputs(tokens, 3, 2, 32, 24, torch.float16, gated))


@pytest.mark.parametrize(("tokens", "gated"), [(1, True), (20, True), (20, False)])
def test_biases(tokens, gated):
    def with_biases(function):
        return lambda *given: function(*given[:5], "silu", *given[5:])

    given = inputs(tokens, 3, 2, 32, 24, torch.float16, gated)
    biases = [random(*each.shape[:2], dtype=torch.float16) for each in given[3:]]
    assert_matches_eager(with_biases(experts), with_biases(reference), given + biases)


def test_strided_inputs_and_transposed_weights():
    x, choices, weights, gate_up, down = inputs(40, 3, 2, 32, 24, torch.float16)
    given = [x[::2], choices[::2].int(), weights[::2].float(), gate_up.mT.contiguous().mT, down.mT.contiguous().mT]
    assert_matches_eager(experts, eager, given)


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_choice_of_no_expert_adds_nothing_and_a_repeated_one_counts_twice(tokens):
    given = inputs(tokens, 4, 4, 32, 16, torch.float16)
    given[1][:, 0], given[1][::2, 1], given[1][:, 2] = 4, -1, given[1][:, 3]
    assert_matches_eager(experts, eager, given)


@pytest.mark.parametrize("trained", [0, 2, 3, 4])
def test_only_the_wanted_gradient_is_made(trained):
    given = inputs(20, 3, 2, 32, 16)
    leaf, seed = given[trained].requires_grad_(), random(20, 32)
    ours, expected = (torch.autograd.grad(each(*given), leaf, seed) for each in (experts, eager))
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 20])
def test_weights_in_tensors_of_their_own_are_not_copied(tokens, dtype, monkeypatch):
    x, choices, weights, gate_up, down = inputs(tokens, 3, 2, 32, 16, dtype)
    first, second = [part.clone() for each in gate_up for part in each.chunk(2)], [each.clone() for each in down]
    monkeypatch.delattr(torch, "stack")
    found = experts_apart(x, choices, weights, first, second, "silu")
    monkeypatch.undo()
    assert torch.equal(found, experts(x, choices, weights, gate_up, down))


def test_a_second_derivative():
    x, choices, weights, gate_up, down = inputs(9, 3, 2, 32, 16)

    def curvature(function):
        y = function(x.requires_grad_(), choices, weights * x[:, :2], gate_up.requires_grad_(), down)
        return torch.autograd.grad(torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].norm(), gate_up)

    torch.testing.assert_close(curvature(experts), curvature(eager), atol=1e-4, rtol=1e-4)


def test_no_tokens():
    x, choices, weights, gate_up, down = inputs(0, 3, 2, 32, 16)
    y = experts(x, choices, weights, gate_up.requires_grad_(), down)
    assert y.shape == (0, 32) and not torch.autograd.grad(y.sum(), gate_up)[0].any()


def test_decoding_reads_only_the_chosen_experts():
    for tokens, takes_gemvs in ((2, True), (9, False)):
        x, choices, weights, gate_up, down = inputs(tokens, 8, 2, 32, 16, skew=40)
        expected, unused = eager(x, choices, weights, gate_up, down), choices.max() + 1
        gate_up[unused:], down[unused:] = torch.nan, torch.nan
        assert unused < 8 and decode.suits(choices, stacked(gate_up), stacked(down)) == takes_gemvs
        torch.testing.assert_close(experts(x, choices, weights, gate_up, down), expected)


@pytest.mark.parametrize(("tokens", "count"), [(3, 7), (200, 130), (700, 3)])
def test_the_sort_is_stable_and_pads_each_expert_to_whole_tiles(tokens, count):
    choices, weights = torch.randint(count, (tokens, 2), device=DEVICE), random(tokens, 2)
    tile = tile_for(2 * tokens, count, 128)
    order = sort_by_expert(choices, weights, count, tile, with_groups=True)
    rows, counts = order.rows.long(), choices.flatten().bincount(minlength=count)
    assert rows.argsort().equal(choices.flatten().argsort(stable=True))
    assert order.tile_experts[rows // tile].long().equal(choices.flatten())
    assert order.scales[rows].equal(weights.flatten()) and (order.tokens >= 0).sum() == 2 * tokens
    assert order.sizes * tile == (-(-counts // tile) * tile).sum() <= max_rows(2 * tokens, count)
    assert order.groups[:, 0].long().equal(counts.argsort(descending=True, stable=True))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[None], "x must be"),
        (3, lambda gate_up: gate_up[:, 1:], "gate_up must be"),
        (2, lambda weights: weights[:, :1], "must both be"),
        (1, torch.Tensor.float, "int32 or int64"),
        (4, torch.Tensor.half, "share a float dtype"),
    ],
)
def test_bad_input_is_named(index, change, message):
    given = inputs(4, 3, 2, 16, 8)
    given[index] = change(given[index])
    with pytest.raises(ValueError, match=message):
        experts(*given)


def test_its_work_is_counted():
    x, chosen, weights = Tensor((100, 64), "bfloat16"), Tensor((100, 2), "int64"), Tensor((100, 2), "bfloat16")
    given = (x, chosen, weights, Tensor((8, 96, 64), "bfloat16"), Tensor((8, 64, 48), "bfloat16"))
    forward, matrix = 200 * 6 * 64 * 48, Tensor((64, 48), "bfloat16")
    assert count(Call("ceiling_scout::experts", (*given, "silu", 3))).flops == forward
    assert count(Call("ceiling_scout::experts_apart", (*given[:3], (matrix,) * 16, (matrix,) * 8))).flops == forward
    for mask, passes in (((True,) * 4 + (False,), 2), ((True, True, False, False, False), 1)):
        assert count(Call("ceiling_scout::experts_backward", (*given, x, x, x, "silu", mask))).flops == passes * forward


def test_compiles_for_hopper():
    code = """
from ceiling_scout.kernels import experts
for tokens in (256, 1):
    shapes = (tokens, 1024), (tokens, 2), (4, 512, 1024), (4, 1024, 256)
    x, weights, gate_up, down = (torch.ones(shape, dtype=torch.bfloat16, requires_grad=tokens > 1) for shape in shapes)
    y = experts(x, torch.zeros(tokens, 2, dtype=torch.long), weights, gate_up, down)
    tokens == 1 or y.backward(y)
"""
    kernels = compiled_for_hopper(code, gluon=True)
    gemms = [kernel for kernel in kernels if kernel["name"] == "grouped_gemm"]
    assert len(gemms) == 6 and all("m64n256k16" in kernel["ptx"] and kernel["spilled_bytes"] < 256 for kernel in gemms)
    assert [kernel["name"] for kernel in kernels[-2:]] == ["gate_gemv", "down_gemv"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "width", "inner", "skew", "dtype"),
    [
        (3001, 24, 4, 1152, 320, 9, torch.bfloat16),
        (300, 24, 5, 1152, 320, 0, torch.bfloat16),
        (2100, 8, 2, 2048, 768, 0, torch.float16),
    ],
)
def test_many_tiles_on_a_gpu(tokens, count, top_k, width, inner, skew, dtype):
    given = inputs(tokens, count, top_k, width, inner, dtype, skew=skew)
    assert Hopper.takes(given[0], *map(stacked, given[3:]), tile_for(tokens * top_k, count, 128))
    assert_matches_eager(experts, eager, given)


@pytest.mark.gpu
def test_biases_with_many_tiles_on_a_gpu():
    given = inputs(700, 4, 2, 1024, 256, torch.bfloat16)
    bias = random(4, 512, dtype=torch.bfloat16)
    ours, plain = (lambda *given, f=f: f(*given[:5], "silu", given[5]) for f in (experts, reference))
    assert_matches_eager(ours, plain, [*given, bias])


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="needs the memory of an H100")
def test_more_than_two_to_the_31_elements():
    x, choices, weights, gate_up, down = inputs(2**19 + 99, 8, 2, 2048, 768, torch.bfloat16)
    y = experts(x.requires_grad_(), choices, weights, gate_up, down)
    (grad,) = torch.autograd.grad(y, x, x.detach())

    def last_rows(dtype):
        tail = x[-256:].detach().to(dtype).requires_grad_()
        out = eager(tail, choices[-256:], weights[-256:].to(dtype), gate_up.to(dtype), down.to(dtype))
        return out.detach(), *torch.autograd.grad(out, tail, tail.detach())

    for three in zip((y[-256:], grad[-256:]), last_rows(torch.bfloat16), last_rows(torch.float64), strict=True):
        assert_close_as_eager(*three)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_more_than_two_to_the_31_weights(tokens):
    x, choices, weights, gate_up, down = inputs(tokens, 4, 2, 2048, 1024, torch.bfloat16)
    stacks = [each.new_zeros(2**9 + 4, *each.shape[1:]) for each in (gate_up, down)]
    stacks[0][-4:], stacks[1][-4:] = gate_up, down
    assert stacks[0][:-4].numel() >= 2**31
    exact = eager(x.double(), choices, weights.double(), gate_up.double(), down.double())
    found = experts(x, choices + 2**9, weights, *stacks)
    assert_close_as_eager(found, eager(x, choices, weights, gate_up, down), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 2100])
def test_in_a_cuda_graph_with_new_routing(tokens):
    given = inputs(tokens, 8, 2, 2048, 768, torch.bfloat16)
    experts(*given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(*given)
    given[1].copy_(inputs(tokens, 8, 2, 16, 16, skew=20)[1])
    graph.replay()
    assert torch.equal(y, experts(*given))
