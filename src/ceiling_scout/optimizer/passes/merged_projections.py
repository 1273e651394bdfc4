"""Run the linear layers that read one input, such as queries, keys and values, as one GEMM.

Their weights are concatenated on each call, and never moved: every alias of one stays live, and every write is seen.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.compat.torch import is_fake
from ceiling_scout.kernels.common.column_sums import bias_gradient
from ceiling_scout.kernels.common.kept_casts import cast_and_join, cast_weight
from ceiling_scout.kernels.common.linear_operands import weight_gradient
from ceiling_scout.kernels.common.neighbours import rejoined
from ceiling_scout.kernels.runtime.library import needs_grad
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward
from ceiling_scout.optimizer.fx.layout import views_if_laid_out_as
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.patterns.linear import Linear
from ceiling_scout.optimizer.patterns.projections import input_of, projections
from ceiling_scout.optimizer.remedy import Remedy

# Past both, copying the weights takes longer than a GEMM or two fewer save. A cast would copy them anyway.
_MAX_COPIED_BYTES = 2**23
_MIN_ROWS_TO_COPY_MORE = 2048


@graph_op
def merged_linear(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> list[Tensor]:
    """Each layer's result, as slices of one tensor. All have a bias, or none. They are cast to the dtype of x."""
    if needs_grad(x, *weights, *biases):
        return list(_MergedLinear.apply(len(weights), x, *weights, *biases))
    return _split_linear(x, concatenated(weights, x.dtype), weights, biases)


def concatenated(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Without autograd. A compiler makes one pass of the casts and the copy, and so does `copy_`."""
    if len(parts) == 1:
        return cast_weight(parts[0], dtype)
    if (joined := cast_and_join(parts, dtype)) is not None:
        return joined
    if all(part.dtype == dtype for part in parts) or is_fake(parts[0]):
        return torch.cat([part.to(dtype) for part in parts])
    whole = parts[0].new_empty((sum(map(len, parts)), *parts[0].shape[1:]), dtype=dtype)
    for target, part in zip(whole.split(list(map(len, parts))), parts, strict=True):
        target.copy_(part)
    return whole


def _split_linear(x: Tensor, weight: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    rows = F.linear(x.reshape(-1, x.shape[-1]), weight, concatenated(biases, x.dtype) if biases else None)
    return list(rows.view(*x.shape[:-1], len(weight)).split(list(map(len, weights)), -1))


class _MergedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        weights, biases, ctx.dtypes = parameters[:count], parameters[count:], [each.dtype for each in parameters]
        weight, is_cast = concatenated(weights, x.dtype), any(each.dtype != x.dtype for each in weights)
        kept = weight.split(list(map(len, weights))) if is_cast else weights  # the copy only where eager keeps one too
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2 : 2 + count]) else None, *kept)
        return tuple(_split_linear(x, weight, weights, biases))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        """Copying the gradients together would cost more than one GEMM saves. But attention writes them so."""
        (x, *weights), (_, x_wanted, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        rows = {index: grad.reshape(-1, grad.shape[-1]) for index, grad in enumerate(grads) if grad is not None}
        if not rows:
            return (None,) * (2 + len(wanted))
        count, sizes, given = len(weights), list(map(len, weights)), grads[next(iter(rows))]
        whole = rejoined(list(rows.values()), 1) if len(rows) == count > 1 else None

        def of_layers(first: int, gradient: Callable[[Tensor, torch.dtype], Tensor]) -> Sequence[Tensor | None]:
            wants, dtypes = wanted[first : first + count], ctx.dtypes[first : first + count]
            if whole is not None and wants and all(wants) and len(set(dtypes)) == 1:
                return gradient(whole, dtypes[0]).split(sizes)
            return [gradient(rows[at], dtypes[at]) if want and at in rows else None for at, want in enumerate(wants)]

        with torch.autocast(given.device.type, enabled=False):
            grad_x = (
                _input_gradient(rows, whole, weights).view(*given.shape[:-1], weights[0].shape[1]) if x_wanted else None
            )
            of_weights = of_layers(0, lambda grad, dtype: weight_gradient(grad, x, dtype))
        return None, grad_x, *of_weights, *of_layers(count, bias_gradient)


def _input_gradient(rows: dict[int, Tensor], whole: Tensor | None, weights: Sequence[Tensor]) -> Tensor:
    """Where they lie apart, each GEMM adds to the last one's result."""
    if whole is not None and (weight := rejoined(weights, 0)) is not None:
        return whole @ weight
    (first, grad), *others = rows.items()
    total = grad @ weights[first]
    for index, grad in others:
        total.addmm_(grad, weights[index])
    return total


class MergedProjections(Remedy):
    name = "merged-projections"
    needs_gpu = True
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for group in projections(graph):
            for layers in _alike(group):
                weights = [layer.weight for layer in layers.values()]
                biases = [layer.bias for layer in layers.values() if layer.bias is not None]
                if len(set(weights)) == len(weights) > 1 and _is_worth_copying(input_of(layers), weights):
                    self.num_matches += _merge(list(layers), weights, biases)

    def summary(self) -> str | None:
        return (
            f"linear layers that read one input run as one GEMM in {self.num_matches} places"
            if self.num_matches
            else None
        )


def _alike(group: dict[Node, Linear]) -> list[dict[Node, Linear]]:
    kinds: dict[tuple[bool, bool], dict[Node, Linear]] = {}
    for node, layer in group.items():
        if catalog.SHARED_INPUT.accepts(outputs=fx.example(layer.weight).shape[0]) and _can_share_a_backward(node):
            kinds.setdefault((layer.bias is None, fx.example(node).requires_grad), {})[node] = layer
    return list(kinds.values())


def _is_worth_copying(x: Node, weights: list[Node]) -> bool:
    rows, dtype = math.prod(map(fx.size_hint, fx.example(x).shape[:-1])), fx.example(x).dtype
    copied = sum(fx.example(weight).nbytes for weight in weights if fx.example(weight).dtype == dtype)
    return copied <= _MAX_COPIED_BYTES or rows >= _MIN_ROWS_TO_COPY_MORE


def _can_share_a_backward(linear: Node) -> bool:
    """Layers on an input that needs no gradient, such as two critics, may each be given a backward pass of its own."""
    x = input_of([linear])
    return (fx.example(x).requires_grad or not fx.example(linear).requires_grad) and can_keep_for_backward(x, linear)


def _merge(linears: list[Node], weights: list[Node], biases: list[Node]) -> bool:
    graph, examples = linears[0].graph, dict[Node, Any]()
    with inserting_for(linears[0]):
        merged = fx.call(graph, merged_linear, input_of(linears), weights, biases)
        parts = [fx.call(graph, operator.getitem, merged, index) for index in range(len(linears))]
    for linear, part in zip(linears, parts, strict=True):
        with torch.enable_grad():
            value = fx.example(part).detach().requires_grad_(fx.example(linear).requires_grad)
            views = views_if_laid_out_as(linear, value)
        if views is None:
            fx.remove([merged, *parts])
            return False
        examples |= views
    for node, value in examples.items():
        node.meta["example_value"] = value
    for linear, part in zip(linears, parts, strict=True):
        part.meta["example_value"] = fx.example(linear)
        linear.replace_all_uses_with(part)
    fx.remove(linears)
    return True


REMEDY = MergedProjections
