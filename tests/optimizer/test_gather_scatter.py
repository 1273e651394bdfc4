from dataclasses import replace

import pytest
import torch
from kernel_checks import DEVICE, random
from rewriting import rewritten, without_code_generation
from small_models import remedied
from torch.utils._pytree import tree_leaves

from ceiling_scout import catalog
from ceiling_scout.optimizer.passes.pad_to_buckets import PadToBuckets

NODES, EDGES, WIDTH = 9, 40, 6


@pytest.fixture(autouse=True)
def any_size_pays(monkeypatch):
    monkeypatch.setattr(catalog, "GATHER_SCATTER", replace(catalog.GATHER_SCATTER, min_values=1))
    torch.manual_seed(0)


def graph(nodes=NODES, edges=EDGES):
    """The last node receives nothing."""
    return [random(nodes, WIDTH), torch.randint(nodes - 1, (2, edges), device=DEVICE), random(edges)]


def applies(function, inputs=None, names=("gather-scatter",)):
    inputs, forward = inputs or graph(), rewritten(function, *names)
    try:
        found, expected = (run(*(each.clone() for each in inputs)) for run in (forward, function))
    finally:
        forward.forget()
    torch.testing.assert_close(found, expected, check_stride=True)
    return forward.remedies[0].summary() is not None


def expanded(index, messages):
    return index.view(-1, 1).expand_as(messages)


def weighted_sum(x, edges, weight):
    messages = weight.view(-1, 1) * x.index_select(-2, edges[0])
    return messages.new_zeros((x.size(0), messages.size(1))).scatter_add_(0, expanded(edges[1], messages), messages)


def mean_by_counting(x, edges, weight):
    messages = x.index_select(0, edges[0])
    count = messages.new_zeros(NODES).scatter_add_(0, edges[1], messages.new_ones(messages.size(0))).clamp(min=1)
    return messages.new_zeros(NODES, WIDTH).scatter_add_(0, expanded(edges[1], messages), messages) / count[:, None]


def reduced(reduce, **options):
    def function(x, edges, weight):
        messages = x[edges[0]]
        return torch.zeros_like(x).scatter_reduce(0, expanded(edges[1], messages), messages, reduce, **options)

    return function


def read_through_the_zeros(x, edges, weight):
    out = torch.zeros(NODES + 2, WIDTH, device=x.device)
    out.index_add_(0, edges[1], x[edges[0]] * weight[:, None])
    return out.relu_(), out


def negative_sources(x, edges, weight):
    return torch.index_add(torch.zeros_like(x.T.contiguous().T), 0, edges[1], x[edges[0] - 4])


def narrow_rows_and_wide_weights(x, edges, weight):
    return torch.zeros_like(x).index_add(0, edges[1].int(), x.half()[edges[0].int()] * weight[:, None])


@pytest.mark.parametrize(
    "function",
    [
        weighted_sum,
        mean_by_counting,
        reduced("amax", include_self=False),
        reduced("mean", include_self=False),
        read_through_the_zeros,
        negative_sources,
        narrow_rows_and_wide_weights,
    ],
)
def test_spellings(function):
    assert applies(function)


def returned_messages(x, edges, weight):
    messages = x[edges[0]]
    return torch.zeros_like(x).index_add(0, edges[1], messages), messages


def overwritten_rows(x, edges, weight):
    messages = x[edges[0]]
    x.zero_()
    return torch.zeros_like(x).index_add(0, edges[1], messages)


def zeros_no_more(x, edges, weight):
    out = torch.zeros_like(x)
    out[0] = 1
    return out.index_add_(0, edges[1], x[edges[0]])


def two_sums_into_one_tensor(x, edges, weight):
    out = torch.zeros_like(x)
    out.index_add_(0, edges[1], x[edges[0]].sin())
    return out.index_add_(0, edges[0], x[edges[1]])


@pytest.mark.parametrize(
    "function",
    [
        returned_messages,
        overwritten_rows,
        zeros_no_more,
        two_sums_into_one_tensor,
        reduced("amax"),
        reduced("amin", include_self=False),
        lambda x, edges, weight: x.index_add(0, edges[1], x[edges[0]]),
        lambda x, edges, weight: torch.zeros_like(x).index_add(0, edges[1], x[edges[0]], alpha=2),
        lambda x, edges, weight: torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * x[0]),
        lambda x, edges, weight: torch.zeros_like(x).scatter_add(0, edges[1, :WIDTH].expand(EDGES, -1), x[edges[0]]),
        lambda x, edges, weight: torch.zeros_like(x).scatter_add(0, edges[1, :, None], x[edges[0]]),
    ],
)
def test_near_misses_are_left_alone(function):
    assert not applies(function)


@pytest.mark.parametrize("function", [weighted_sum, mean_by_counting, reduced("mean", include_self=False)])
@pytest.mark.parametrize("names", [["gather-scatter"], ["gather-scatter", "torch-compile"]])
def test_gradients_are_eagers(function, names, monkeypatch):
    without_code_generation(monkeypatch)
    (x, edges, weight), forward = graph(), rewritten(function, *names)
    leaves = [x.requires_grad_(), weight.requires_grad_()]
    losses = [run(x, edges, weight).sin().sum() for run in (forward, function)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves, allow_unused=True) for loss in losses))
    assert forward.remedies[0].summary()
    forward.forget()


def test_a_trained_maximum_and_small_graphs_are_left_alone(monkeypatch):
    x, edges, weight = graph()
    assert not applies(reduced("amax", include_self=False), [x.clone().requires_grad_(), edges, weight])
    monkeypatch.undo()
    assert not applies(weighted_sum)


def test_one_compiled_graph_serves_any_size(monkeypatch):
    without_code_generation(monkeypatch)
    forward = rewritten(weighted_sum, "gather-scatter", "torch-compile")
    for nodes, edges in ((9, 40), (11, 50), (13, 300), (5, 7), (4, 1), (4, 0)):
        inputs = graph(nodes, edges)
        torch.testing.assert_close(forward(*inputs), weighted_sum(*inputs))
    assert forward.remedies[0].summary()
    forward.forget()


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device would end the process's use of it")
@pytest.mark.parametrize(("side", "index"), [(0, -1), (0, NODES), (1, -1), (1, NODES)])
def test_an_index_out_of_range_is_still_an_error(side, index):
    forward, (x, edges, weight) = rewritten(weighted_sum, "gather-scatter"), graph()
    forward(x, edges, weight)
    edges[side, 5] = index
    with pytest.raises((RuntimeError, IndexError), match=r"out of (range|bounds)"):
        forward(x, edges, weight)
    assert forward.remedies[0].summary()
    forward.forget()


@pytest.mark.parametrize(("layer", "reduce"), [("GCNConv", "add"), ("SAGEConv", "mean"), ("GraphConv", "max")])
def test_pyg_layers(layer, reduce):
    model = getattr(pytest.importorskip("torch_geometric.nn"), layer)(WIDTH, 8, aggr=reduce)
    model, inputs = model.to(DEVICE), graph()[:2]
    with torch.no_grad():
        expected = model(*inputs)
        forward, _ = remedied(model, ["gather-scatter"])
        torch.testing.assert_close(model(*inputs), expected)
    assert forward.remedies[0].summary()


def calls_left(forward):
    """In the last graph that passes messages."""
    graphs = [[str(node.target) for node in each.graph.nodes] for each in forward.rewriter.rewritten]
    return " ".join([calls for calls in graphs if any("pass_messages" in call for call in calls)][-1])


@pytest.mark.parametrize(
    ("name", "options", "softmaxes"),
    [("GraphSAGE", {}, 0), ("GIN", {}, 0), ("GAT", {"heads": 2}, 2), ("GAT", {"heads": 2, "v2": True}, 2)],
)
def test_pyg_networks_train_with_one_sort_each_way_and_no_scatter_left(name, options, softmaxes):
    model = getattr(pytest.importorskip("torch_geometric.nn"), name)(WIDTH, 8, 2, **options).to(DEVICE)
    batches = [graph(nodes, edges)[:2] for nodes, edges in ((9, 40), (12, 33))]

    def results():
        outputs = [model(*batch) for batch in batches]
        return outputs, torch.autograd.grad(sum(each.sin().sum() for each in outputs), list(model.parameters()))

    expected = results()
    forward, _ = remedied(model, ["gather-scatter"])
    forward.rewriter.rewritten = []
    torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    calls = calls_left(forward)
    assert len(forward.tracer.graphs) == 1
    forward.forget()
    assert (calls.count("sort_edges"), calls.count("softmax_by_target")) == (2, softmaxes)
    assert "scatter" not in calls and "zeros" not in calls


def attention(epsilon=0.0, total_by=1, leaks=False):
    def function(x, edges, weight):
        amax = weight.new_zeros(NODES).scatter_reduce(0, edges[1], weight, "amax", include_self=False)
        powers = (weight - amax[edges[1]]).exp()
        total = powers.new_zeros(NODES).index_add(0, edges[total_by], powers) + epsilon
        shares = powers / total[edges[1]]
        return torch.zeros_like(x).index_add(0, edges[1], shares[:, None] * x[edges[0]]), powers if leaks else x

    return function


@pytest.mark.parametrize(
    ("function", "is_softmax"),
    [(attention(), True), (attention(0.1), False), (attention(total_by=0), False), (attention(leaks=True), False)],
)
def test_only_a_whole_softmax_by_target_is_replaced(function, is_softmax):
    forward, inputs = rewritten(function, "gather-scatter"), graph()
    forward.rewriter.rewritten = []
    torch.testing.assert_close(forward(*inputs), function(*inputs), equal_nan=True)
    assert ("softmax_by_target" in calls_left(forward)) == is_softmax
    forward.forget()


def edges_rewired_between_layers(x, edges, weight):
    x = torch.zeros_like(x).index_add(0, edges[1], x.index_select(0, edges[0]))
    edges[1, :20] = 3
    return torch.zeros_like(x).index_add(0, edges[1], x.index_select(0, edges[0]))


def divided_by(side, least):
    def function(x, edges, weight):
        count = x.new_zeros(NODES).index_add(0, edges[side], torch.ones_like(weight)).clamp(min=least)
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]) / count[:, None]

    return function


@pytest.mark.parametrize(
    "function", [edges_rewired_between_layers, divided_by(1, 1), divided_by(0, 1), divided_by(1, 5)]
)
def test_sorts_and_degrees_are_taken_only_from_the_same_edges(function):
    assert applies(function)


class Layers(torch.nn.Module):
    """A node that received nothing would be normalized to NaN."""

    def __init__(self, passing):
        super().__init__()
        self.first, self.second, self.passing = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 3), passing

    def forward(self, x, edges, weight):
        x = self.passing(self.first(x), edges, weight)
        return self.second(self.passing(x / (x * x).sum(-1, keepdim=True).sqrt(), edges, weight))


def from_the_end(x, edges, weight):
    messages = x[edges[0] - 2]
    return torch.zeros_like(x).scatter_reduce(0, expanded(edges[1], messages), messages, "mean", include_self=False)


def in_buckets(model, names, monkeypatch):
    monkeypatch.setattr(PadToBuckets, "needs_gpu", False)
    forward, _ = remedied(model, ["pad-to-buckets", *names])
    forward.rewriter.rewritten = []
    return forward


@pytest.mark.parametrize(
    ("passing", "names"),
    [
        (weighted_sum, []),
        (weighted_sum, ["gather-scatter"]),
        (from_the_end, []),
        (from_the_end, ["gather-scatter"]),
        (None, ["gather-scatter", "torch-compile"]),
    ],
)
def test_filler_nodes_and_edges_change_no_result(passing, names, monkeypatch):
    without_code_generation(monkeypatch)
    model = Layers(passing) if passing else pytest.importorskip("torch_geometric.nn").GraphSAGE(WIDTH, 8, 2)
    model, batches = model.to(DEVICE), [graph(*sizes) for sizes in ((9, 41), (11, 130), (32, 64), (13, 50))]
    for x, edges, weight in batches:
        edges[1, : len(x)] = torch.arange(len(x))
        x.requires_grad_(), weight.requires_grad_()

    def results(x, edges, weight):
        y = model(x, edges, weight) if passing else model(x, edges)
        return y, torch.autograd.grad(y.sin().sum(), [x, weight, *model.parameters()], allow_unused=True)

    expected, forward = [results(*batch) for batch in batches], in_buckets(model, names, monkeypatch)
    torch.testing.assert_close([results(*batch) for batch in batches], expected, atol=1e-4, rtol=1e-4)
    calls = " ".join(str(node.target) for node in forward.rewriter.rewritten[-1].graph.nodes)
    forward.forget()
    assert "repeating_the_last_node" in calls and all(remedy.summary() for remedy in forward.remedies)
    sorts = 4 if passing is from_the_end else 2  # each layer computes its own sources
    assert calls.count("sort_edges") == (sorts if names else 0)


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device would end the process's use of it")
@pytest.mark.parametrize("names", [[], ["gather-scatter"]])
def test_an_edge_to_a_filler_node_is_still_an_error(names, monkeypatch):
    model = Layers(weighted_sum)
    forward = in_buckets(model, names, monkeypatch)
    for sizes in ((9, 41), (11, 50)):
        model(*(batch := graph(*sizes)))
    batch[1][1, 5] = 11
    with pytest.raises((RuntimeError, IndexError), match=r"out of (range|bounds)"):
        model(*batch)
    assert forward.remedies[0].summary()
    forward.forget()


class Attending(torch.nn.Module):
    def __init__(self, use):
        super().__init__()
        layers = pytest.importorskip("torch_geometric.nn")
        self.first, self.second, self.use = layers.GATConv(WIDTH, WIDTH), layers.GCNConv(WIDTH, WIDTH), use
        self.loopless = layers.GATConv(WIDTH, WIDTH, add_self_loops=False)

    def forward(self, x, edges):
        return self.use(self, x, edges)


def three_layers(self, x, edges):
    return self.second(self.first(self.first(x, edges), edges), edges)


def returns_its_edges(self, x, edges):
    x, (first, _) = self.first(x, edges, return_attention_weights=True)
    x, (second, _) = self.first(x, edges, return_attention_weights=True)
    return x, first, second


def asks_how_many_are_left(self, x, edges):
    edges = edges[:, edges[0] > 6]
    return self.first(x, edges) if edges.shape[1] else x


def may_keep_no_edge(self, x, edges):
    return self.loopless(x, edges[:, edges[0] != edges[1]])


@pytest.mark.parametrize("use", [three_layers, may_keep_no_edge, returns_its_edges, asks_how_many_are_left])
def test_layers_that_each_take_the_self_loops_out(use, monkeypatch):
    without_code_generation(monkeypatch)
    model, batches = Attending(use).to(DEVICE), [graph(*sizes)[:2] for sizes in ((9, 40), (12, 33), (7, 20))]
    batches.append([batches[0][0], batches[0][1][[0, 0]]])  # only self-loops

    def results(x, edges):
        y, *others = tree_leaves(model(x, edges))
        assert len({each.data_ptr() for each in others}) == len(others)
        return y, others, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()], allow_unused=True)

    expected = [results(x.requires_grad_(), edges) for x, edges in batches]
    forward = in_buckets(model, ["gather-scatter", "torch-compile"], monkeypatch)
    torch.testing.assert_close([results(*batch) for batch in batches], expected, atol=1e-4, rtol=1e-4)
    calls = calls_left(forward)
    forward.forget()
    assert use is not three_layers or (calls.count("pass_messages"), calls.count("sort_edges")) == (3, 2)


def test_a_write_whose_result_only_gave_a_shape_is_kept():
    def tallied(x, edges, total):
        zeros = torch.zeros_like(total.index_add_(0, edges[1], x[edges[0]].sin()))
        return zeros.index_add(0, edges[1], x[edges[0]])

    (x, edges, _), forward = graph(), rewritten(tallied, "gather-scatter")
    forward(x, edges, found := x.clone())
    tallied(x, edges, expected := x.clone())
    torch.testing.assert_close(found, expected)
    assert forward.remedies[0].summary()


def test_heads_that_were_summed_under_no_grad_can_be_written_to():
    def shifted(x, edges, bias):
        with torch.no_grad():
            out = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])
        return out.add_(bias)

    assert applies(shifted, [random(NODES, 2, 3), graph()[1], random(3).requires_grad_()])
