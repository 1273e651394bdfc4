"""Run the last layer and its cross-entropy as one kernel that never holds all the logits.

Logits that the model returns are computed if and when they are read. Where something else in the graph needs them,
only the cross-entropy is ours.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.compat.fx import is_erased
from ceiling_scout.compat.torch import require_symbols, tree_leaves, version_of
from ceiling_scout.kernels.ops.cross_entropy.op import cross_entropy
from ceiling_scout.kernels.ops.linear_cross_entropy.op import layer_loss
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, no_side_effects_between
from ceiling_scout.optimizer.fx.nodes import size_hint
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.passes._tied_embedding import share_with_embedding
from ceiling_scout.optimizer.patterns.linear import Linear
from ceiling_scout.optimizer.patterns.losses import LastLayer, Loss, match_last_layer, match_loss, repeat_step
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.lazy_logits import lazy_logits


@graph_op
def layer_and_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype, target: Tensor,
    ignore_index: int, smoothing: float, reduction: str,
) -> Tensor:  # fmt: skip
    weight, bias = weight.T if transposed else weight, None if bias is None else bias.flatten().to(dtype)
    return layer_loss(x.to(dtype), weight, bias, target, ignore_index, smoothing, reduction)


@graph_op
def loss_alone(logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, reduction: str) -> Tensor:
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": smoothing, "reduction": reduction}
    return cross_entropy(logits, target, **options)


@graph_op
def own_copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).clone(memory_format=torch.contiguous_format)


@graph_op
def sized_as_logits(x: Tensor, classes: int) -> Tensor:
    return x.detach()[..., :1].expand(*x.shape[:-1], classes)


class Deferred(NamedTuple):
    """An output of a graph that holds the layer's input in place of the logits. The numbers are positions."""

    output: int
    weight: int
    bias: int | None
    transposed: bool
    dtype: torch.dtype


class FusedLoss(KernelRemedy):
    name = "fused-loss"
    saves_memory = True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._with_layer = 0
        self._deferred: list[Deferred] = []  # of the graph being built

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        self._deferred = []
        for node in list(graph.graph.nodes):
            loss = match_loss(node)
            if loss and can_launch(fx.example(loss.source)) and can_keep_for_backward(loss.source, node):
                layer = match_last_layer(loss.source)
                with inserting_for(node):
                    if layer and _can_skip_logits(loss, layer):
                        fused = self._fuse_with_layer(loss, layer)
                    else:
                        fused = _fuse_alone(loss)
                substitute(node, fused)
                for replaced in (node, loss.turn, *reversed([*(layer.nodes if layer else [loss.source]), *loss.steps])):
                    if replaced and not replaced.users and not is_erased(replaced):
                        fx.remove([replaced])
                if fused.target is layer_and_loss and not self.before_a_compiler:
                    share_with_embedding(fused, cast(Node, fused.args[1]))
                self.num_matches += 1

    def _fuse_with_layer(self, loss: Loss, layer: LastLayer) -> Node:
        linear = layer.linear
        graph, dtype, rows = loss.node.graph, fx.example(layer.nodes[0]).dtype, linear.x
        inputs, output = list(graph.find_nodes(op="placeholder")), graph.output_node()
        for step in (loss.source, *loss.steps):
            with inserting_for(step):
                if step is not loss.source:
                    rows = repeat_step(step, rows)
                elif layer.scale != 1:
                    rows = fx.call(graph, torch.mul, rows, layer.scale)
                for query in filter(_is_size_query, list(step.users)):
                    query.replace_input_with(step, fx.call(graph, sized_as_logits, rows, fx.shape(step)[-1]))
                if output in step.users:
                    place, bias = _results(output).index(step), inputs.index(linear.bias) if linear.bias else None
                    self._deferred.append(
                        Deferred(place, inputs.index(linear.weight), bias, linear.transposed, fx.example(step).dtype)
                    )
                    output.replace_input_with(step, fx.call(graph, own_copy, rows, dtype))
        self._with_layer += 1
        options = loss.ignore_index, loss.smoothing, loss.reduction
        return fx.call(graph, layer_and_loss, rows, *linear[1:], dtype, loss.target, *options)

    def build(self, run: Runnable, graph: GraphModule, example_inputs: Sequence[Any]) -> Runnable:
        return functools.partial(_with_lazy_logits, run, self._deferred) if self._deferred else run

    def summary(self) -> str | None:
        if self._with_layer:
            return "our kernel runs the last layer and its loss together; logits are computed only if they are read"
        return "our kernel computes the cross-entropy" if self.num_matches else None


def _with_lazy_logits(run: Runnable, deferred: list[Deferred], *args: Any) -> tuple[Any, ...]:
    outputs = list(run(*args))
    with torch.enable_grad():  # the graph may have switched it off since
        for each in deferred:
            weight, bias = args[each.weight], None if each.bias is None else args[each.bias].flatten()
            weight = weight.T if each.transposed else weight
            outputs[each.output] = lazy_logits(outputs[each.output], weight, bias, each.dtype)
    return tuple(outputs)


def _fuse_alone(loss: Loss) -> Node:
    logits = functools.reduce(lambda rows, step: repeat_step(step, rows), loss.steps, loss.source)
    return fx.call(loss.node.graph, loss_alone, logits, loss.target, loss.ignore_index, loss.smoothing, loss.reduction)


def _can_skip_logits(loss: Loss, layer: LastLayer) -> bool:
    linear = layer.linear
    chain, output = [loss.source, *loss.steps, *filter(None, [loss.turn])], loss.node.graph.output_node()
    readers = {user for node in chain for user in node.users if node is loss.turn or not _is_size_query(user)}
    returned = [node for node in _results(output) if node in chain]
    return (
        loss.reduction != "none"
        and catalog.LINEAR_LOSS.accepts(width=size_hint(fx.example(linear.x).shape[-1]))
        and readers <= {*chain, loss.node, output}
        and no_side_effects_between(layer.nodes[0], loss.node)
        and all(can_keep_for_backward(each, loss.node) for each in (linear.x, linear.weight, linear.bias) if each)
        and not _could_overflow(layer)
        and (not returned or (returned != [loss.turn] and len(returned) == 1 and _can_defer(loss, linear)))
    )


def _could_overflow(layer: LastLayer) -> bool:
    """In float16: x if it is scaled up, or a wider constant added afterwards, which may ban classes with -1e9."""
    if fx.example(layer.nodes[0]).dtype != torch.float16:
        return False
    is_widened = fx.example(layer.nodes[-1]).dtype != torch.float16
    bias = layer.linear.bias
    return abs(layer.scale) > 1 or bool(is_widened and bias and not fx.example(bias).requires_grad)


def _can_defer(loss: Loss, linear: Linear) -> bool:
    """In evaluation they are nearly always read. With few tokens, they are smaller than the copy of the weight.

    A number of tokens that varies counts as many: the first batch says little of the rest.
    """
    *tokens, _ = fx.shape(linear.x)
    counts = [count for count in tokens if isinstance(count, int)]
    weights = [weight for weight in (linear.weight, linear.bias) if weight]
    return (
        fx.example(loss.source).requires_grad
        and (counts != tokens or math.prod(counts) >= size_hint(fx.example(linear.x).shape[-1]))
        and all(weight.op == "placeholder" and not version_of(fx.example(weight)) for weight in weights)
    )


def _results(output: Node) -> list[Any]:
    return tree_leaves(output.args)


def _is_size_query(node: Node) -> bool:
    return fx.op_name(node) == "size"


require_symbols("assert_async", "make_wrapper_subclass")
REMEDY = FusedLoss
