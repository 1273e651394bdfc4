"""Tensors derived from weights follow them, whatever runs the graph."""

import gc

import pytest
import torch
from imitated_graphs import imitate_graphs
from small_models import DEVICE, decoder, remedied, tokens

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.hf import decode_step
from ceiling_scout.optimizer.pipeline import known_remedies
from ceiling_scout.optimizer.remedy import Remedy
from ceiling_scout.optimizer.runtime import weight_cache
from ceiling_scout.optimizer.runtime.weight_cache import derive

MADE = []


def transposed_unless_zero(weight):
    MADE.append(weight.shape)
    return (weight.t().contiguous(),) if weight.any() else None


class Transposing(Remedy):
    name = "transposing"

    def rewrite(self, graph):
        for node in graph.graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
            assert fx.stored_tensor(node.args[0]) is None
            (weight,) = derive(transposed_unless_zero, node.args[1])
            with graph.graph.inserting_before(node):
                product = fx.call(graph, torch.addmm, node.args[2], node.args[0], weight)
            assert fx.shape(product) == fx.shape(node)
            node.replace_all_uses_with(product)
            fx.remove([node])


class Watching(Remedy):
    name = "watching"

    def rewrite(self, graph):
        for node in graph.graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
            assert derive(transposed_unless_zero, node.args[1])


@pytest.fixture(autouse=True)
def known(monkeypatch):
    for remedy in (Transposing, Watching):
        monkeypatch.setitem(known_remedies(), remedy.name, remedy)
    remedies = {"transposing": Transposing, "watching": Watching} | known_remedies()
    monkeypatch.setattr("ceiling_scout.optimizer.pipeline.known_remedies", lambda: remedies)
    MADE.clear()


@pytest.mark.parametrize("others", [[], ["torch-compile"], pytest.param(["cuda-graph"], marks=pytest.mark.gpu)])
def test_they_are_made_once_for_each_change_of_the_weights(others):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(20 if "cuda-graph" in others else 2)))
    model, x = model.to(DEVICE), torch.randn(4, 8, device=DEVICE)
    forward, undo = remedied(model, [Transposing.name, *others])
    optimizer = torch.optim.Adam(model[-1].parameters(), lr=0.1, fused=True)
    model[-1].weight.grad = torch.ones_like(model[-1].weight)
    changes = [
        (lambda: None, len(model)),
        (lambda: None, 0),
        (lambda: model[-1].load_state_dict(torch.nn.Linear(8, 8).state_dict()), 1),
        (optimizer.step, 1),
        (lambda: setattr(model[-1].weight, "data", torch.randn(8, 8, device=DEVICE)), 1),
        (model[-1].weight.zero_, 1),
    ]
    with torch.no_grad():
        for change, remade in changes:
            MADE.clear()
            change()
            for _ in range(4):
                torch.testing.assert_close(model(x), forward.original(x))
            assert len(MADE) == remade
    undo()


def test_in_training_only_what_has_changed_is_made_again():
    model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 2)).to(DEVICE)
    remedied(model, ["watching"])
    optimizer = torch.optim.Adam(model[1].parameters(), fused=True)
    for _ in range(3):
        model(torch.randn(4, 8, device=DEVICE)).sum().backward()
        optimizer.step()
    assert MADE == [(4, 8), (2, 4), (2, 4), (2, 4)]


@torch.no_grad()
def test_copies_go_with_the_memory_of_their_weight():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 13)).to(DEVICE), torch.randn(4, 8, device=DEVICE)
    remedied(model, ["transposing"])
    for _ in range(3):
        model[0].weight.data = model[0].weight.data + 1
        model(x)
    gc.collect()
    assert sum(memory[0][1] == (13, 8) for _, memory in weight_cache._in_use) == 1


def test_generate_checks_the_weights_once(monkeypatch):
    imitate_graphs(monkeypatch)
    monkeypatch.setattr(decode_step, "CAPTURED_ON", (DEVICE,))
    model, ids = decoder(dtype=torch.float32, use_cache=True, num_hidden_layers=1).eval(), tokens(1, 5)
    remedied(model, ["watching", "static-cache"])
    model.generate(ids, max_new_tokens=12, min_new_tokens=12)
    checks, check = [], weight_cache.Checksums.__call__
    monkeypatch.setattr(weight_cache.Checksums, "__call__", lambda *args: checks.append(1) or check(*args))
    for count in (4, 12):
        checks.clear(), MADE.clear()
        model.lm_head.weight.data.neg_()
        model.generate(ids, max_new_tokens=count, min_new_tokens=count)
        assert (len(checks), len(MADE)) == (1, 1)
