"""`hoist-constants`. With no GPU, the meta device stands in for one, and only shapes are compared."""

import pytest
import torch
from small_models import DEVICE, remedied
from torch import nn

from ceiling_scout.optimizer.fx import nodes as fx

AWAY = "meta" if DEVICE == "cpu" else DEVICE


class Relative(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.table = formula, nn.Embedding(64, 8, device=AWAY).requires_grad_(False)

    def forward(self, ids):
        return self.formula(self.table(ids), torch.arange(ids.shape[1]))


def doubled(at):
    view = at[1:]
    view *= 2
    return at


def idle(x):
    return nn.functional.dropout(x, training=False)


HOISTED = {
    "positions that are updated": lambda x, at: x + doubled(at).to(x.device)[:, None],
    "positions": lambda x, at: x + (at + 1).log().to(x.device)[:, None],
    "a scale": lambda x, at: x / torch.tensor(8.0).sqrt(),
    "a list": lambda x, at: x * torch.tensor([1.0, 2.0] * 4, device=x.device),
    "a scalar that is copied": lambda x, at: torch.where(x > 0, x, torch.tensor(-3).type_as(x)),
}
LEFT = {
    "a draw in place": lambda x, at: x + torch.ones(8).uniform_().to(x.device),
    "a draw": lambda x, at: x + torch.rand(8).to(x.device),
    "a copy that is written to": lambda x, at: torch.ones(8).to(x.device).add_(x[0, 0].detach()) + x,
    "a copy that is returned": lambda x, at: (x * 2, at.to(x.device)),
    "a copy that is written to through .data": lambda x, at: x + torch.ones(8).to(x.device).data.mul_(2),
    "a copy that is written to after dropout": lambda x, at: x + idle(torch.ones(8).to(x.device)).mul_(2),
    "a copy that is a running mean": lambda x, at: nn.functional.batch_norm(
        x[0], torch.zeros(8).to(x.device), x[0, 0].detach().abs(), training=True
    ),
    "a copy that is returned after dropout": lambda x, at: (x * 2, idle(torch.ones(8).to(x.device))),
}


@pytest.mark.parametrize("name", HOISTED | LEFT)
@torch.no_grad()
def test_only_what_is_the_same_on_every_call_is_made_ahead(name):
    if (name, AWAY) == ("a list", "meta"):
        pytest.skip("Dynamo cannot trace it for the meta device")
    model = Relative((HOISTED | LEFT)[name])
    forward, _ = remedied(model, ["hoist-constants"])
    forward.rewriter.rewritten = graphs = []
    for length in (5, 9, 5):
        ids, found = torch.randint(64, (2, length)).to(AWAY), []
        for call in (model, forward.original):
            torch.manual_seed(0)
            found.append(call(ids))
        torch.testing.assert_close(*found)
    assert bool(forward.remedies[0].summary()) == (name in HOISTED)
    values = [fx.example(node) for graph in graphs for node in graph.graph.nodes if node.users]
    assert any(getattr(each, "is_cpu", False) for each in values) == (name in LEFT)
