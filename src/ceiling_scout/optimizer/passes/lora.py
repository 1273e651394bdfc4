"""Fold low-rank adapters into the GEMMs of the layers that they adapt, forward and backward.

The adapter's GEMM writes the result, and the layer's own adds to that as it stores its tiles. So no kernel scales,
casts or adds a tensor of the result's size. Adapters that read one input share their first GEMM. Our kernels take
low ranks on frozen 16-bit layers; the library's GEMMs take the rest.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.fx import is_erased
from ceiling_scout.kernels.ops.lora.launch import Dropout
from ceiling_scout.kernels.ops.lora.op import adapted_linear, adapted_mlp, is_supported
from ceiling_scout.kernels.runtime.library import define_op
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import no_side_effects_between
from ceiling_scout.optimizer.fx.layout import writable
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.patterns.lora import (
    NO_DROPOUT,
    LoraMlp,
    LoraSite,
    kernels_take,
    match_lora,
    match_mlp,
    unflatten_adapted_layers,
)
from ceiling_scout.optimizer.remedy import Remedy


def _accumulate(left: Tensor, right: Tensor, bias: Tensor | None, lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    total = _allocate(left, right)
    if bias is None:
        torch.mm(left, right, out=total)
    else:
        torch.addmm(bias, left, right, out=total)
    for pair in zip(lefts, rights, strict=True):
        total.addmm_(*pair)
    return total


def _allocate(left: Tensor, right: Tensor, *_: object) -> Tensor:
    return left.new_empty((left.shape[0], right.shape[1]))


# An op of its own, since a compiler would part each GEMM from its sum again.
_sum_of_gemms = define_op(
    "sum_of_gemms(Tensor left, Tensor right, Tensor? bias, Tensor[] lefts, Tensor[] rights) -> Tensor",
    _accumulate,
    _allocate,
)


@graph_op
def lora_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], downs: list[Tensor], narrow: Tensor | None,
    ups: list[Tensor], scales: list[float], seed: Tensor | None, stream: int, rate: float,
) -> list[Tensor]:  # fmt: skip
    """`linear(x, weight, bias) + linear(linear(x, down), up) * scale` for each layer, in the dtype of x.

    For a lone layer, `narrow` may be given in place of `downs`: it is then `linear(x, down)`. Only layers that our
    kernels take may have a dropout, which the last three arguments give.
    """
    rows = x.flatten(0, -2)
    if downs and is_supported(rows, weights, biases, downs, ups):
        results = adapted_linear(rows, weights, biases, downs, ups, scales, Dropout(seed, stream, rate))
    else:
        down = (torch.cat(downs) if len(downs) > 1 else downs[0]).to(x.dtype) if downs else None
        ups = [up if scale == 1 else up * scale for up, scale in zip(ups, scales, strict=True)]
        layers = [None if each is None else each.to(x.dtype) for each in (*weights, *ups, *biases)]
        results = _Lora.apply(rows, down, None if narrow is None else narrow.flatten(0, -2), *layers)
    return [_shaped_as(x, each) for each in results]


@graph_op
def lora_mlp(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], downs: list[Tensor], ups: list[Tensor],
    scales: list[float], seed: Tensor | None, stream: int, rate: float, activation: str,
) -> Tensor:  # fmt: skip
    dropout = Dropout(seed, stream, rate)
    return _shaped_as(x, adapted_mlp(x.flatten(0, -2), weights, biases, downs, ups, scales, dropout, activation))


def _shaped_as(x: Tensor, rows: Tensor) -> Tensor:
    return writable(rows.view(*x.shape[:-1], rows.shape[1]))


def _in_three(layers: Sequence[Any]) -> list[Sequence[Any]]:
    """What belongs to the weights, to the adapters' second matrices, and to the biases."""
    count = len(layers) // 3
    return [layers[start : start + count] for start in range(0, len(layers), count)]


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor | None, narrow: Any, *layers: Tensor | None) -> tuple[Tensor, ...]:
        weights, ups, biases = _in_three(layers)
        narrow = narrow if down is None else x @ down.T
        needs_x = ctx.needs_input_grad[1] or any(_in_three(ctx.needs_input_grad[3:])[0])
        ctx.save_for_backward(x if needs_x else None, down, narrow, *layers)
        parts = narrow.split([up.shape[1] for up in ups], 1)
        return tuple(
            _sum_of_gemms(part, up.T, bias, [x], [weight.T])
            for part, up, bias, weight in zip(parts, ups, biases, weights, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, down, narrow, *layers), (for_x, for_down, for_narrow, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        (weights, ups, _), (for_weights, for_ups, for_biases) = _in_three(layers), _in_three(wanted)
        grads, parts = tuple(grad.contiguous() for grad in grads), narrow.split([up.shape[1] for up in ups], 1)
        with torch.autocast(narrow.device.type, enabled=False):
            of_parts = [grad @ up for grad, up in zip(grads, ups, strict=True)]
            grad_narrow = torch.cat(of_parts, 1) if len(of_parts) > 1 else of_parts[0]
            lefts, rights = (grads, weights) if down is None else ((grad_narrow, *grads), (down, *weights))
            return (
                _sum_of_gemms(lefts[0], rights[0], None, lefts[1:], rights[1:]) if for_x else None,
                grad_narrow.T @ x if for_down else None,
                grad_narrow if for_narrow else None,
                *(grad.T @ x if want else None for grad, want in zip(grads, for_weights, strict=True)),
                *(grad.T @ part if want else None for grad, part, want in zip(grads, parts, for_ups, strict=True)),
                *(grad.sum(0) if want else None for grad, want in zip(grads, for_biases, strict=True)),
            )


class Lora(Remedy):
    name = "lora"
    needs_gpu = True
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        unflatten_adapted_layers(graph)
        sites = _sites(graph)
        for mlp in reversed([mlp for site in sites.values() if (mlp := match_mlp(site, sites))]):
            if not any(map(is_erased, mlp.nodes)):
                _replace_mlp(mlp)
                self.num_matches += len(mlp.sites)
        groups: list[list[LoraSite]] = []
        latest: dict[object, list[LoraSite]] = {}
        for site in _sites(graph).values():
            end = site.nodes[-1]
            key = (site.base.x, fx.layer_of(end), fx.example(end).requires_grad) if site.down else end
            if key not in latest or not _can_join(site, latest[key]):
                latest[key] = []
                groups.append(latest[key])
            latest[key].append(site)
        for group in reversed(groups):  # so that a group's input has not yet been replaced
            _replace(group)
            self.num_matches += len(group)

    def summary(self) -> str | None:
        return f"{self.num_matches} low-rank adapters are folded into their layers' GEMMs" if self.num_matches else None


def _sites(graph: GraphModule) -> dict[Node, LoraSite]:
    return {node: site for node in graph.graph.nodes if (site := match_lora(node))}


def _can_join(site: LoraSite, group: list[LoraSite]) -> bool:
    first = group[0]
    fits = kernels_take([*group, site]) or site.dropout == first.dropout == NO_DROPOUT
    return fits and max(site.weights) < first.nodes[-1] and no_side_effects_between(first.nodes[0], site.nodes[-1])


def _operands(sites: list[LoraSite]) -> tuple[list[Any], list[Any]]:
    """Those up to the adapters' first matrices, and those from their second. It may insert nodes."""
    layers = [site.base for site in sites]
    weights = [fx.call(each.weight.graph, "t", each.weight) if each.transposed else each.weight for each in layers]
    front = weights, [each.bias for each in layers]
    back = [site.up.weight for site in sites], [site.scale for site in sites], *sites[0].dropout
    return [sites[0].base.x, *front, [site.down for site in sites if site.down]], list(back)


def _replace_mlp(mlp: LoraMlp) -> None:
    with inserting_for(end := mlp.nodes[-1]):
        front, back = _operands(mlp.sites)
        substitute(end, fx.call(end.graph, lora_mlp, *front, *back, mlp.activation))
    fx.remove(mlp.nodes)


def _replace(sites: list[LoraSite]) -> None:
    first, graph = sites[0], sites[0].base.x.graph
    with inserting_for(first.nodes[-1]):
        front, back = _operands(sites)
        results = fx.call(graph, lora_linear, *front, None if first.down else first.up.x, *back)
        for index, site in enumerate(sites):
            substitute(site.nodes[-1], fx.call(graph, operator.getitem, results, index))
    fx.remove(node for site in sites for node in site.nodes)


REMEDY = Lora
