import pytest
import torch
import transformers as T
from small_models import decoder, padding_mask, remedied, tokens

from ceiling_scout.optimizer.fx import fake_memo
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_ever_written, is_written
from ceiling_scout.optimizer.install import RemediedForward

pytestmark = pytest.mark.filterwarnings("ignore:Ceiling Scout")  # the graphs run as traced


def examples(model, inputs):
    """Of each node: its layout, and the first node on the same memory."""
    forward, memories = RemediedForward(model, ["rotary"], strict=True), {}
    forward.rewriter.run = lambda graph, args: graph(*args)
    forward(**inputs)
    found = [
        (
            node.name,
            str((x.shape, x.stride(), x.storage_offset())),
            x.dtype,
            x.requires_grad,
            x.is_leaf,
            x._version,
            first,
        )
        for node in forward.tracer.graphs[0].graph.nodes
        if isinstance(x := fx.example(node), torch.Tensor)
        for first in [memories.setdefault(x.untyped_storage(), node.name)]
    ]
    forward.forget()
    return found


@pytest.mark.parametrize(
    "build",
    [
        lambda: decoder(dtype=torch.float32, num_hidden_layers=2),
        lambda: T.GPT2Model(T.GPT2Config(n_layer=2, n_embd=16, n_head=2, use_cache=False)),
    ],
    ids=["llama", "gpt2"],
)
@pytest.mark.parametrize("trains", [False, True])
def test_a_trace_has_the_examples_that_it_would_have_without(build, trains, monkeypatch):
    inputs, remade = {"input_ids": tokens(2, 8), "attention_mask": padding_mask(2, 8)}, []
    model, remaker = build().requires_grad_(trains).to(inputs["input_ids"].device), fake_memo._remaker

    def counting(*args):
        remake = remaker(*args)
        return remake and (lambda given: remade.append(1) or remake(given))

    monkeypatch.setattr(fake_memo, "_remaker", counting)
    found = examples(model, inputs)
    monkeypatch.setattr(fake_memo, "_is_pure", lambda *call: False)
    assert found == examples(model, inputs) and len(remade) > 15


def test_a_trace_that_starts_again_after_a_graph_break_keeps_its_guards():
    class Truncating(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(128, 8)

        def forward(self, ids):
            states = self.embedding(ids) * 2
            if states.shape[1] > 10:
                states = states[:, :10]
            return states.sum(1) * (ids.sum().item() > 0)

    model = Truncating().to(tokens(1, 1).device)
    forward, _ = remedied(model, ["rotary"])
    for length in (6, 8, 20):
        ids = tokens(2, length) % 128
        torch.testing.assert_close(model(ids), forward.original(ids))


def test_a_write_after_an_idle_dropout_is_a_write_to_its_input():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            torch.nn.functional.dropout(hidden, training=False).mul_(2)
            return hidden

    forward = RemediedForward(Doubling(4, 4), ["rotary"], strict=True)
    forward(torch.randn(3, 4))
    (result,) = forward.tracer.graphs[0].graph.output_node().all_input_nodes
    assert is_ever_written(result) and is_written(result)
