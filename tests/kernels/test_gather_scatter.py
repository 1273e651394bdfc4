from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_checks import DEVICE, DTYPES, assert_close_as_eager, assert_matches_eager, compiled_for_hopper, random

from ceiling_scout.costs import count
from ceiling_scout.kernels import gather_scatter
from ceiling_scout.kernels.ops.gather_scatter import launch, op
from ceiling_scout.kernels.ops.gather_scatter.softmax import edge_softmax
from ceiling_scout.kernels.ops.gather_scatter.sort import SortedEdges, sort_edges
from ceiling_scout.schema.calls import Call, Tensor

REDUCTIONS = ["sum", "mean", "max"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on infinities and NaN


def eager(x, source, target, weight=None, *, size, reduce="sum"):
    messages = x[source] if weight is None else x[source] * weight[:, None]
    degree = target.bincount(minlength=size)[:, None]
    if reduce == "max":
        lowest = messages.new_full((size, x.shape[1]), -torch.inf)
        return lowest.scatter_reduce(0, target.long()[:, None].expand_as(messages), messages, "amax").where(
            degree > 0, 0
        )
    total = messages.new_zeros(size, x.shape[1]).index_add(0, target, messages)
    return total / degree.clamp(min=1) if reduce == "mean" else total


def graph(degrees, sources=23, width=40, dtype=torch.float32, shuffled=False):
    target = torch.repeat_interleave(torch.tensor(degrees, device=DEVICE))
    target = target[torch.randperm(len(target))] if shuffled else target
    source = torch.randint(sources, target.shape, device=DEVICE)
    return [random(sources, width, dtype=dtype), source, target, random(len(target), dtype=dtype)]


def check(inputs, size, reduce="sum", is_sorted=False, ours=gather_scatter):
    options = {"size": size, "reduce": reduce}
    assert_matches_eager(partial(ours, **options, is_sorted=is_sorted), partial(eager, **options), inputs)


def reference(x, source, target, weight, size, reduce):
    return gather_scatter(x.double(), source, target, weight, size=size, reduce=reduce).float()


DEGREES = [0, 3, 17, 0, 0, 1, 9, 30, 8, 0]


@pytest.fixture(autouse=True)
def seeded_and_sorted(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(launch, "MAX_SCANNED_EDGES", 0)


@pytest.fixture(params=[0, launch.MAX_SCANNED_EDGES], ids=["sorted", "scanned"])
def either_route(request, monkeypatch, seeded_and_sorted):
    monkeypatch.setattr(launch, "MAX_SCANNED_EDGES", request.param)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_outputs_and_gradients(reduce, dtype, either_route):
    check(graph(DEGREES, dtype=dtype, shuffled=True), len(DEGREES), reduce)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_hubs_that_span_chunks_and_groups_of_them(reduce):
    degrees = [128, 5, 1787, 0, 400, 256, 2]
    inputs = graph(degrees, sources=30, width=12)
    inputs[1][::3] = 4  # a hub for the backward too
    check(inputs, len(degrees), reduce, is_sorted=True)


@settings(max_examples=8)
@given(
    st.lists(st.sampled_from([0, 1, 2, 7, 127, 128, 129, 256]), min_size=1, max_size=5).filter(any),
    st.sampled_from([1, 7, 128, 300]),
    st.sampled_from(REDUCTIONS),
)
def test_any_degrees_and_width(degrees, width, reduce):
    inputs = graph(degrees, width=width)
    found = gather_scatter(*inputs, size=len(degrees), reduce=reduce, is_sorted=True)
    torch.testing.assert_close(found, reference(*inputs, len(degrees), reduce), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("config", launch._configs(128, 2, False), ids=str)
def test_every_config(config, monkeypatch):
    monkeypatch.setattr(launch._TUNER, "run", lambda device, key, run: run(config))
    inputs = graph([3, 0, 270, 9, 1], width=100)
    found = gather_scatter(*inputs, size=5, is_sorted=True)
    torch.testing.assert_close(found, reference(*inputs, 5, "sum"), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_without_weights(reduce, either_route):
    """With so few sources most maxima are ties, which share their gradient."""
    check(graph(DEGREES, sources=5)[:3], len(DEGREES), reduce, is_sorted=True)


def test_strided_inputs_mixed_dtypes_and_32_bit_indices(either_route):
    x, source, target, weight = graph(DEGREES, width=60)
    source, target = torch.stack((source, target), dim=1).int().unbind(1)
    check([x.half()[:, 3:50], source, target, weight.repeat_interleave(2)[::2]], len(DEGREES), is_sorted=True)


def test_only_the_weights_need_a_gradient():
    x, source, target, weight = graph(DEGREES)
    ours, theirs = (partial(function, x, source, target, size=len(DEGREES)) for function in (gather_scatter, eager))
    assert_matches_eager(ours, theirs, [weight])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "reference"])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_targets_out_of_range_are_left_out(reduce, dtype, either_route):
    x, source, target, weight = graph([2, 4, 0, 6, 300], sources=6, width=8, dtype=dtype)
    target = torch.tensor([-(2**40), 0, 1, 2, 2**32], device=DEVICE)[target]
    leaves = [x.requires_grad_(), weight.requires_grad_()]
    expected = eager(x, source[2:12], target[2:12], weight[2:12], size=3, reduce=reduce)
    expected_grads = torch.autograd.grad(expected.sum(), leaves)
    for is_sorted in (False, True):
        found = gather_scatter(x, source, target, weight, size=3, reduce=reduce, is_sorted=is_sorted)
        torch.testing.assert_close((found, torch.autograd.grad(found.sum(), leaves)), (expected, expected_grads))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "reference"])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_nan_and_sources_out_of_range_spoil_their_own_target_alone(reduce, dtype, either_route):
    x, source, target, weight = graph([2, 2, 2, 300, 2, 2], dtype=dtype)
    source[0], source[2], source[200], weight[-1] = -1, len(x), 2**40, torch.nan
    spoiled = gather_scatter(x, source, target, weight, size=6, reduce=reduce).isnan()
    assert spoiled.all(dim=1).tolist() == spoiled.any(dim=1).tolist() == [True, True, False, True, False, True]


def test_a_broken_promise_of_order_gives_nan(either_route):
    assert gather_scatter(*graph([200, 300, 5], shuffled=True), size=4, is_sorted=True).isnan().all()


def test_unsupported_input_takes_the_reference():
    x, source, target, _ = graph(DEGREES)
    assert torch.equal(gather_scatter(x, source[:0], target[:0], size=3, reduce="max"), x.new_zeros(3, 40))
    assert gather_scatter(x, source, target, size=0).shape == (0, 40)
    assert gather_scatter(x[:0], source, target, size=2)[1].isnan().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(4)}, "x must be a matrix"),
        ({"source": torch.zeros(3)}, "must be int32 or int64"),
        ({"source": torch.zeros(3, 1).long()}, "source must have one value an edge"),
        ({"target": torch.zeros(2).long()}, "target must have one value an edge"),
        ({"weight": torch.ones(3, 2)}, "weight must have one value an edge"),
        ({"weight": torch.ones(3).long()}, "weight must hold floats"),
        ({"size": -1}, "size must be"),
        ({"reduce": "min"}, "Unknown reduce"),
    ],
)
def test_invalid_input_is_named(change, message):
    arguments = {"x": torch.ones(4, 2), "source": torch.arange(3), "target": torch.arange(3), "size": 3}
    with pytest.raises(ValueError, match=message):
        gather_scatter(**arguments | change)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_under_torch_compile(reduce):
    compiled = torch.compile(gather_scatter, backend="inductor" if DEVICE == "cuda" else "aot_eager", fullgraph=True)
    check(graph(DEGREES, shuffled=True), len(DEGREES), reduce, ours=compiled)


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_sort_lists_each_edge_once_in_its_key_s_range(is_deterministic):
    key, index = torch.randint(600, (2, 1300), device=DEVICE)
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        edges = SortedEdges(*sort_edges(key, index, 1024, 600))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(edges.order.sort().values, torch.arange(1300, device=DEVICE))
    assert torch.equal(edges.key, key[edges.order]) and torch.equal(edges.index, index[edges.order])
    assert torch.equal(edges.bounds.diff()[:, 0], key.bincount(minlength=1025)) and not edges.bounds[-1].any()
    assert all((edges.key[start:end] == row).all() for row, (start, end) in enumerate(edges.bounds.tolist()))
    assert not is_deterministic or torch.equal(edges.order, key.argsort(stable=True))


@pytest.mark.parametrize(("heads", "head_dim", "reduce"), [(3, 5, "sum"), (2, 150, "mean"), (4, 8, "max")])
def test_a_weight_for_each_head_along_shared_sorts(heads, head_dim, reduce):
    x, source, target, _ = graph([3, 0, 280, 9], sources=90, width=heads * head_dim, shuffled=True)
    sorts = sort_edges(target, source, 4, 90), sort_edges(source, target, 90, 4)

    def by_heads(x, weight):
        parts = zip(x.chunk(heads, 1), weight.T, strict=True)
        return torch.cat([eager(rows, source, target, each, size=4, reduce=reduce) for rows, each in parts], 1)

    def ours(x, weight):
        return op.along_edges(x, source, target, weight, 4, reduce, False, *sorts)

    assert_matches_eager(ours, by_heads, [x, random(len(source), heads)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("heads", [1, 11])
def test_a_softmax_over_each_target_s_edges(heads, dtype):
    degrees = [3, 0, 128, 129, 1, 17, 0, 0, 0, 600]
    _, source, target, _ = graph(degrees, shuffled=True)
    edges = SortedEdges(*sort_edges(target, source, len(degrees), 23))

    def by_rows(scores):
        zeros = scores.new_zeros(len(degrees), heads)
        amax = zeros.scatter_reduce(0, target[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
        powers = (scores - amax[target]).exp()
        return powers / zeros.index_add(0, target, powers)[target]

    ours = partial(edge_softmax, target=target, order=edges.order, bounds=edges.bounds)
    assert_matches_eager(ours, by_rows, [random(len(target), heads, dtype=dtype) - 100])


def test_its_bytes_are_counted():
    x, index, weight = Tensor((10, 8), "float32"), Tensor((100,), "int64"), Tensor((100,), "float32")
    assert count(Call("ceiling_scout::gather_scatter", (x, index, index, weight, 5))).bytes == 320 + 2000 + 160
    backward = (Tensor((5, 8), "float32"), x, index, index, weight, None, True, True, False)
    assert count(Call("ceiling_scout::gather_scatter_backward", backward)).bytes == 160 + 2000 + 320


def test_compiles_for_hopper_with_wide_accesses_and_no_spills():
    kernels = compiled_for_hopper("""
from ceiling_scout.kernels import gather_scatter
from ceiling_scout.kernels.ops.gather_scatter import op, softmax, sort
x, index = torch.ones(64, 128, dtype=torch.bfloat16), torch.zeros(2**15, dtype=torch.int64)
gather_scatter(x, index, index, index.bfloat16(), size=64, is_sorted=True)
gather_scatter(x, index[:99], index[:99], size=64, reduce="mean", is_sorted=True)
sort.private.assert_async = lambda *_: None
edges = sort.sort_edges(index, index, 64, 64)
shares = softmax.edge_softmax(torch.ones(2**15, 4), index, *edges[2:])
op.along_edges(torch.ones(64, 256), index, index, shares, 64, "sum", False, edges)
""")
    assert [kernel["name"] for kernel in kernels] == [
        *("find_bounds", "reduce_chunks", "reduce_edges", "scan_edges"),
        *("count_edges", "allot_ranges", "place_edges", "edge_softmax", "reduce_chunks", "reduce_edges"),
    ]
    assert all(kernel["spilled_bytes"] == 0 for kernel in kernels)
    assert all("ld.global.v4" in kernel["ptx"] for kernel in kernels if kernel["name"] == "reduce_edges")


@pytest.mark.gpu
def test_odd_sizes_on_a_gpu(either_route):
    degrees = [3, 0, 2500, 131, 1]
    x, source, target, weight = inputs = graph(degrees, width=77, shuffled=True)
    check(inputs, len(degrees), "max")
    source[::5], source[1::5], target[:300], target[-300:] = -1, 2**40, -7, 5
    for is_sorted in (False, True):
        leaves = [x.detach().requires_grad_(), weight.detach().requires_grad_()]
        result = gather_scatter(leaves[0], source, target, leaves[1], size=5, is_sorted=is_sorted)
        result.sum().backward()
        assert result[2].isnan().all()


@pytest.mark.gpu
def test_a_hub_of_half_a_million_edges_gives_the_same_bits_each_time():
    inputs = graph([5, 2**19 + 77, 0, 9000], sources=5000, width=128, dtype=torch.bfloat16, shuffled=True)
    found = gather_scatter(*inputs, size=4)
    exact = eager(inputs[0].double(), *inputs[1:3], inputs[3].double(), size=4)
    assert_close_as_eager(found, exact.bfloat16(), exact)
    assert torch.equal(found, gather_scatter(*inputs, size=4))


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    rows = 2**23 + 64
    x = torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    source = torch.arange(rows - 500, rows, device="cuda")
    y = gather_scatter(x, source, source.flip(0), size=rows)
    (grad,) = torch.autograd.grad(y, x, x.detach())
    for found in (y, grad):
        assert torch.equal(found[-500:], x[-500:].flip(0)) and not found[:1000].any()


@pytest.mark.gpu
def test_in_a_cuda_graph(either_route):
    inputs = graph([300, 0, 7, 5000], shuffled=True)
    work = partial(gather_scatter, *inputs, size=4)
    work()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        y = work()
    inputs[2].random_(4)
    captured.replay()
    assert torch.equal(y, work())
