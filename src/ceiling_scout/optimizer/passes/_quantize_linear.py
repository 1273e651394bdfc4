"""What the remedies that quantize linear layers share. The model keeps its own weights; the copies are derived."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.kernels import quantize_weight
from ceiling_scout.kernels.ops.gemv.launch import QUANTIZED_TILE
from ceiling_scout.kernels.ops.gemv.op import QUANTIZED_LINEARS
from ceiling_scout.kernels.quant.layout import QuantizedWeight
from ceiling_scout.kernels.runtime.library import define_op
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import no_side_effects_between
from ceiling_scout.optimizer.fx.layout import views_if_laid_out_as
from ceiling_scout.optimizer.fx.nodes import size_hint
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes._few_rows import few_rows_groups, fuse
from ceiling_scout.optimizer.patterns.linear import Linear, as_layer, match_linear
from ceiling_scout.optimizer.remedy import Remedy, model_device
from ceiling_scout.optimizer.runtime.weight_cache import derive

MIN_WEIGHTS = 2**18  # smaller layers, such as routers, gain nothing and can least afford the error


class QuantizedLinears(Remedy):
    format: ClassVar[str]
    max_tokens: ClassVar[int | None] = None
    is_supported: ClassVar[Callable[[Tensor], bool]]

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._quantized: set[int] = set()  # several graphs may read one weight

    def unsupported_reason(self) -> str | None:
        usable = type(self).is_supported(torch.empty(1, dtype=torch.float16, device=model_device(self.model)))
        return None if usable else f"it needs Triton and a GPU that our {self.name} kernel runs on"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        linears = {node: linear for node in graph.graph.nodes if (linear := match_linear(node))}
        if any(fx.example(node).requires_grad for node in linears):
            return
        tables = {tuple(each.weight.shape) for each in self.model.modules() if isinstance(each, torch.nn.Embedding)}
        layers = {node: linear for node, linear in linears.items() if self._takes(node, linear, tables)}
        for few in few_rows_groups(graph):
            fits = all(node in layers and _is_whole_tiles(linear) for node, linear in few.items())
            if fits and fuse(few, partial(self.copy_of, False), format=self.format, max_quantized_rows=self.max_tokens):
                self._quantized.update(id(fx.stored_tensor(layers.pop(node).weight)) for node in few)
        for group in _reading_one_input(layers):
            together = len(group) > 1 and _replace_together(group, self)
            replaced = [node for node in group if together or _replace(node, self)]
            self._quantized.update(id(fx.stored_tensor(layers[node].weight)) for node in replaced)

    def copy_of(self, transposed: bool, *weights: Node) -> list[Node]:
        """The tensors of the weights, stacked and quantized."""
        importance = self.importance_for(weights[0])
        fits = importance is not None and len(importance) == fx.example(weights[0]).shape[not transposed]
        return derive(_Quantized(self.format, transposed, fits, importance if fits else None), *weights)

    def importance_for(self, weight: Node) -> Tensor | None:
        return None

    def _takes(self, node: Node, linear: Linear, tables: set[tuple[int, ...]]) -> bool:
        """A layer shaped as an embedding table makes the logits, where an error goes straight into the answer."""
        weight = fx.stored_tensor(linear.weight)
        return (
            weight is not None
            and type(weight) in (Tensor, torch.nn.Parameter)
            and weight.numel() >= MIN_WEIGHTS
            and _layer_shape(linear) not in tables
            and self._has_few_tokens(node)
            and type(self).is_supported(fx.example(node))
            and all(no_side_effects_between(user, user.next) for user in linear.weight.users)
        )

    def _has_few_tokens(self, node: Node) -> bool:
        """As traced. Where the count varies, the op looks again on each call."""
        return self.max_tokens is None or math.prod(map(size_hint, fx.example(node).shape[:-1])) <= self.max_tokens

    def summary(self) -> str | None:
        count = len(self._quantized)
        return f"{count} linear layers run on weights rounded to {self.format}" if count else None


def _launch(
    x: Tensor, weights: list[Tensor], bias: Tensor | None, transposed: bool, dtype: torch.dtype, format: str,
    max_tokens: int | None, quantized: list[Tensor],
) -> Tensor:  # fmt: skip
    """`F.linear` with the weights stacked. Up to `max_tokens` it reads their quantized copy."""
    if max_tokens is not None and math.prod(x.shape[:-1]) > max_tokens:
        results = [F.linear(*as_layer(x, weight, bias, transposed, dtype)) for weight in weights]
        return torch.cat(results, -1) if len(results) > 1 else results[0].contiguous()
    weight = QuantizedWeight(format, (_width(weights, transposed), x.shape[-1]), *quantized)
    return QUANTIZED_LINEARS[format](x.to(dtype), weight, None if bias is None else bias.to(dtype))


def _allocate(
    x: Tensor, weights: list[Tensor], bias: Tensor | None, transposed: bool, dtype: torch.dtype, *_: object
) -> Tensor:
    return x.new_empty((*x.shape[:-1], _width(weights, transposed)), dtype=dtype)


def _width(weights: list[Tensor], transposed: bool) -> int:
    return sum(weight.shape[int(transposed)] for weight in weights)


_quantized_linear = define_op(
    "quantized_linear(Tensor x, Tensor[] weights, Tensor? bias, bool transposed, ScalarType dtype, str format, "
    "int? max_tokens, Tensor[] quantized) -> Tensor",
    _launch,
    _allocate,
)


@dataclass(frozen=True)
class _Quantized:
    format: str
    transposed: bool
    is_calibrated: bool
    importance: Tensor | None = field(compare=False)

    def __call__(self, *weights: Tensor) -> tuple[Tensor, ...] | None:
        try:
            stacked = torch.cat([weight.T if self.transposed else weight for weight in weights])
            return quantize_weight(stacked, self.format, self.importance)[2:]
        except ValueError:  # not finite, which no format holds
            return None


def _layer_shape(linear: Linear) -> tuple[int, int]:
    rows, columns = fx.example(linear.weight).shape
    return (columns, rows) if linear.transposed else (rows, columns)


def _is_whole_tiles(linear: Linear) -> bool:
    return _layer_shape(linear)[0] % QUANTIZED_TILE == 0


def _reading_one_input(layers: dict[Node, Linear]) -> list[list[Node]]:
    """Such layers share a launch, and their quantized copy with the graphs for a few rows."""
    groups: list[list[Node]] = []
    latest: dict[object, list[Node]] = {}
    for node, linear in layers.items():
        can_share = _is_whole_tiles(linear) and (linear.bias is None or linear.bias.op == "placeholder")
        key = (linear.x, linear.transposed, linear.bias is None, fx.example(node).dtype) if can_share else node
        if key not in latest or not no_side_effects_between(latest[key][-1], node):
            latest[key] = []
            groups.append(latest[key])
        latest[key].append(node)
    return groups


def _quantized_call(nodes: list[Node], remedy: QuantizedLinears) -> Node | None:
    # Read afresh, since an earlier replacement may have changed a layer's input.
    linears = [linear for node in nodes if (linear := match_linear(node))]
    (x, _, bias, transposed), weights = linears[0], [linear.weight for linear in linears]
    tensors = remedy.copy_of(transposed, *weights)
    if not tensors:
        return None
    options, graph = (transposed, fx.example(nodes[0]).dtype, remedy.format, remedy.max_tokens), nodes[0].graph
    with inserting_for(nodes[0]):
        if bias is not None and len(linears) > 1:
            bias = fx.call(graph, torch.cat, [linear.bias for linear in linears])
        return fx.call(graph, _quantized_linear, x, weights, bias, *options, tensors)


def _replace(node: Node, remedy: QuantizedLinears) -> bool:
    if call := _quantized_call([node], remedy):
        substitute(node, call)
        fx.remove([node])
    return call is not None


def _replace_together(nodes: list[Node], remedy: QuantizedLinears) -> bool:
    """Each layer's result becomes a slice of one, if its readers allow that."""
    widths, first = [fx.example(node).shape[-1] for node in nodes], fx.example(nodes[0])
    with first.fake_mode:
        slices = first.new_empty((*first.shape[:-1], sum(widths))).split(widths, -1)
    views = [views_if_laid_out_as(node, value) for node, value in zip(nodes, slices, strict=True)]
    call = None if None in views else _quantized_call(nodes, remedy)
    if call is None:
        return False
    for examples in filter(None, views):
        for view, value in examples.items():
            view.meta["example_value"] = value
    with inserting_for(nodes[0]):
        parts = fx.call(call.graph, torch.split, call, widths, -1)
        for index, node in enumerate(nodes):
            part = fx.call(call.graph, operator.getitem, parts, index)
            part.meta["example_value"] = fx.example(node)
            node.replace_all_uses_with(part)
    fx.remove(nodes)
    return True
