"""Mixtures of experts as people write them."""

import torch
import torch.nn.functional as F
from torch import nn


class Mlp(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.w1, self.w2, self.w3 = (
            nn.Linear(*sides, bias=False) for sides in [(width, inner), (inner, width), (width, inner)]
        )
        self.act = nn.SiLU()

    def forward(self, x):
        return self.w2(self.act(self.w3(x)) * self.w1(x))


def plain_mlp(width, inner):
    return nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))


class Loop(nn.Module):
    """Its router and its loop are in one `forward`."""

    def __init__(self, width=64, inner=40, count=4, expert=Mlp, skips=False):
        super().__init__()
        self.width, self.top_k, self.skips = width, 2, skips
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(expert(width, inner) for _ in range(count))

    def route(self, rows):
        logits, choices = self.router(rows).topk(self.top_k)
        return logits.softmax(-1), choices

    def tokens_of(self, choices, index):
        return torch.where(choices == index)

    def forward(self, x):
        rows = x.reshape(-1, self.width)
        (weights, choices), y = self.route(rows), torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, choice = self.tokens_of(choices, index)
            if len(token) or not self.skips:
                y.index_add_(0, token, (expert(rows[token]) * weights[token, choice, None]).to(y.dtype))
        return y.view(x.shape)


class WithShared(Loop):
    def __init__(self):
        super().__init__()
        self.shared = Mlp(64, 100)

    def forward(self, x):
        return super().forward(x) + self.shared(x)


class Stacks(nn.Module):
    """Every expert on every token, with weights as (inputs, outputs) and its own order of arguments."""

    def __init__(self, width=64, inner=40, count=4):
        super().__init__()
        self.first = nn.Parameter(torch.randn(count, width, 2 * inner) / width**0.5)
        self.second = nn.Parameter(torch.randn(count, inner, width) / inner**0.5)

    def forward(self, rows, weights, choices):
        gate, up = (rows @ self.first).chunk(2, -1)
        dense = (F.one_hot(choices, len(self.first)) * weights[..., None]).sum(1)
        return (((F.gelu(gate, approximate="tanh") * up) @ self.second) * dense.T[..., None]).sum(0).to(rows.dtype)


class Routed(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.router, self.experts = nn.Linear(width, 4, bias=False), Stacks(width)

    def forward(self, x):
        rows = x.flatten(0, -2)
        weights, choices = self.router(rows).softmax(-1, dtype=torch.float32).topk(2)
        weights = weights / weights.sum(-1, keepdim=True)
        return self.experts(rows, weights.to(x.dtype), choices=choices).view(x.shape)
