"""Linear layers on a few rows as one op, with the norm before them and the activation, gate or sum after."""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.kernels.ops.gemv.op import MAX_WEIGHTS, fused_gemv
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import has_no_external_users, no_side_effects_between
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.patterns.activations import activations_after
from ceiling_scout.optimizer.patterns.linear import Linear
from ceiling_scout.optimizer.patterns.norms import norm_ending_at
from ceiling_scout.optimizer.patterns.projections import input_of, projections
from ceiling_scout.optimizer.runtime.cudagraph import DECODE_STEP

_ALWAYS_FEW = 4  # rows. More are taken only as a batch of single tokens

Ending = tuple[list[Node], dict[str, Any]]  # nodes that follow the layers, and the options that stand for them


@graph_op
def few_rows_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], quantized: list[Tensor], norm: str = "",
    norm_weight: Tensor | None = None, norm_bias: Tensor | None = None, eps: float = 0.0, activation: str = "",
    gated: bool = False, residual: Tensor | None = None, is_settled: bool = False, format: str = "",
    max_quantized_rows: int | None = None,
) -> list[Tensor]:  # fmt: skip
    """The op chooses its kernel by the rows that each call brings."""
    if not format and any(each.dtype != x.dtype for each in weights):
        weights, is_settled = [each.to(x.dtype) for each in weights], False
    return fused_gemv(
        x, weights, [each if each is None else each.to(x.dtype) for each in biases], norm=norm, norm_weight=norm_weight,
        norm_bias=norm_bias, eps=eps, activation=activation, gated=gated, residual=residual, is_settled=is_settled,
        format=format, quantized=quantized, max_quantized_rows=max_quantized_rows,
    )  # fmt: skip


def few_rows_groups(graph: GraphModule) -> list[dict[Node, Linear]]:
    """Layers that can share a launch. The last come first, so that no group's input has been replaced before it."""
    groups = [list(group.items()) for group in reversed(projections(graph)) if _is_few_rows(group)]
    return [dict(group[at : at + MAX_WEIGHTS]) for group in groups for at in range(0, len(group), MAX_WEIGHTS)]


def _is_few_rows(layers: dict[Node, Linear]) -> bool:
    """A length that varies is soon long, and left to other remedies."""
    x = input_of(layers)
    batch, *lengths, width = map(fx.size_hint, fx.example(x).shape)
    rows, is_decoding = batch * math.prod(lengths), bool(DECODE_STEP.get())
    is_batch = is_decoding or (set(lengths) == {1} and catalog.GEMV.accepts(rows=rows))
    return (
        all(isinstance(size, int) for size in fx.shape(x)[1:])
        and (rows <= _ALWAYS_FEW or (is_batch and math.prod(lengths) == 1))
        and can_launch(fx.example(x))
        and catalog.GEMV.accepts(width=width)
        and not any(fx.example(linear).requires_grad for linear in layers)
    )


def fuse(layers: dict[Node, Linear], quantize: Callable[..., list[Node]] | None = None, **format: Any) -> bool:
    """`quantize` gives the tensors of the weights, stacked and in that format. If it gives none, nothing changes."""
    linears, x = list(layers), input_of(layers)
    ending, options = _ending(linears)
    if options.get("gated") and ending[0].all_input_nodes[0] is not linears[0]:
        linears.reverse()
    weights, biases = [layers[each].weight for each in linears], [layers[each].bias for each in linears]
    quantized = quantize(*weights) if quantize else []
    if quantize and not quantized:
        return False
    place, replaced = ending[-1] if ending else min(linears), [*linears, *ending]
    source, steps = _before_idle_steps(x)
    if (norm := norm_ending_at(source)) and _can_take_norm(norm.input, norm.nodes + steps, linears, place):
        kind = "rms" if norm.rms else "layer"
        options |= {"norm": kind, "norm_weight": norm.weight, "norm_bias": norm.bias, "eps": norm.eps}
        x, replaced = norm.input, replaced + norm.nodes + steps
    options |= format
    with inserting_for(place):
        fused = fx.call(place.graph, few_rows_linear, x, weights, biases, quantized, **options)
        for index, result in enumerate(ending[-1:] or linears):
            part = fx.call(place.graph, operator.getitem, fused, index)
            part.meta["example_value"] = fx.example(result)
            result.replace_all_uses_with(part)
    fx.remove(replaced)
    return True


def _before_idle_steps(x: Node) -> tuple[Node, list[Node]]:
    """Such as the slice that takes the last of one token, ahead of the logits."""
    steps: list[Node] = []
    while fx.is_idle_dropout(x) or _is_whole_slice(x):
        x, steps = x.all_input_nodes[0], [x, *steps]
    return x, steps


def _is_whole_slice(node: Node) -> bool:
    if node.target is not operator.getitem or not fx.is_float_tensor(source := node.all_input_nodes[0]):
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
    return all(part is ... or isinstance(part, slice) for part in index) and fx.shape(node) == fx.shape(source)


def _can_take_norm(x: Node, nodes: list[Node], linears: list[Node], place: Node) -> bool:
    return (
        fx.example(x).dtype == fx.example(nodes[-1]).dtype
        and has_no_external_users(nodes)
        and set(nodes[-1].users) == set(linears)
        and no_side_effects_between(nodes[0], place)
    )


def _ending(linears: list[Node]) -> Ending:
    found = None
    if len(linears) == 1:
        found = _activation(linears[0]) or _residual(linears[0])
    elif len(linears) == 2:
        found = _gate(*linears) or _gate(*reversed(linears))
    if found is None:
        return [], {}
    end, like = fx.example(found[0][-1]), fx.example(linears[0])
    fits = (
        fx.shape(found[0][-1]) == fx.shape(linears[0])
        and end.dtype == like.dtype
        and end.is_contiguous()
        and not end.requires_grad
    )
    return found if fits and no_side_effects_between(linears[0], found[0][-1]) else ([], {})


def _activation(linear: Node) -> Ending | None:
    private = (
        (nodes, {"activation": name})
        for name, nodes in activations_after(linear)
        if has_no_external_users([linear, *nodes])
    )
    return next(private, None)


def _gate(gate: Node, up: Node) -> Ending | None:
    found = _activation(gate)
    if found is None or len(up.users) != 1:
        return None
    (nodes, options), product = found, next(iter(up.users))
    is_gate = _other_operand(up, "mul") is nodes[-1] and len(nodes[-1].users) == 1
    return ([*nodes, product], options | {"gated": True}) if is_gate else None


def _residual(linear: Node) -> Ending | None:
    chain = [linear]
    while len(chain[-1].users) == 1 and fx.is_idle_dropout(user := next(iter(chain[-1].users))):
        chain.append(user)
    residual = _other_operand(chain[-1], "add")
    return None if residual is None else ([*chain[1:], *chain[-1].users], {"residual": residual})


def _other_operand(node: Node, op: str) -> Node | None:
    """If the node's only reader is that op, on it and a tensor like it."""
    user = next(iter(node.users), None)
    if user is None or len(node.users) > 1 or fx.op_name(user) != op or user.kwargs or len(user.all_input_nodes) != 2:
        return None
    other = next(each for each in user.all_input_nodes if each is not node)
    alike = fx.is_float_tensor(other) and fx.shape(other) == fx.shape(node)
    return other if alike and fx.example(other).dtype == fx.example(node).dtype else None
