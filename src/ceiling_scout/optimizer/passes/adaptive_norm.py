"""In inference, run each norm that is scaled and shifted by sample (adaLN) as one kernel, with its gated residual."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.compat.fx import is_erased
from ceiling_scout.kernels.ops.adaptive_norm.op import adaptive_norm, gated_residual
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_ever_written, no_side_effects_between, stops_gradients
from ceiling_scout.optimizer.fx.needless_copies import skip_rejoining
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.activations import casts_after
from ceiling_scout.optimizer.patterns.norms import NormSite, match_norm


@graph_op
def add_norm_modulate(
    x: Tensor, gate: Tensor | None, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, scale: Tensor,
    shift: Tensor | None, offset: float, eps: float, rms: bool, dtype: torch.dtype, sum_dtype: torch.dtype | None,
) -> list[Tensor]:  # fmt: skip
    return adaptive_norm(x, gate, residual, weight, bias, scale, shift, offset, eps, rms, dtype, sum_dtype)


@graph_op
def add_gated(x: Tensor, gate: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    return gated_residual(x, gate, residual, dtype)


class Sum(NamedTuple):
    x: Node
    gate: Node | None
    residual: Node | None
    nodes: list[Node]


class AdaptiveNorm(KernelRemedy):
    name = "adaptive-norm"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        if not (norms := [node for node in graph.graph.nodes if (site := match_norm(node)) and _is_adaptive(site)]):
            return
        skip_rejoining(graph)
        for norm in reversed(norms):  # of several norms of one sum, only the first can take it over
            if (site := match_norm(norm)) and _is_adaptive(site):
                self.num_matches += _replace(site)
        for node in list(graph.graph.nodes):
            if not is_erased(node) and (total := _gated_sum(node)):
                with inserting_for(node):
                    substitute(node, fx.call(graph, add_gated, *total[:3], fx.example(node).dtype))
                fx.remove(total.nodes)

    def summary(self) -> str | None:
        return f"our adaptive norm kernel runs in {self.num_matches} places" if self.num_matches else None


def _is_adaptive(site: NormSite) -> bool:
    return _is_ours(site.input) and not site.activation and _next_step(site.nodes[-1], "mul") is not None


def _is_ours(rows: Node) -> bool:
    """Rows of features, by sample."""
    return (
        fx.is_float_tensor(rows)
        and len(shape := fx.shape(rows)) == 3
        and isinstance(shape[2], int)
        and catalog.ADAPTIVE_NORM.accepts(width=shape[2])
        and can_launch(fx.example(rows))
        and not fx.example(rows).requires_grad
    )


def _operands(node: Node, op: str) -> list[tuple[Node, Node]]:
    """Both orders of them, if the node is that op on two tensors that our kernel can read."""
    nodes = node.all_input_nodes
    is_plain = fx.op_name(node) == op and not node.kwargs and len(node.args) == len(nodes) == 2 and _is_ours(node)
    are_ours = is_plain and all(fx.is_float_tensor(each) and can_launch(fx.example(each)) for each in nodes)
    return [(nodes[0], nodes[1]), (nodes[1], nodes[0])] if are_ours else []


def _is_vector(node: Node, rows: Node) -> bool:
    """One for each sample."""
    (samples, _, width), shape = fx.shape(rows), fx.shape(node)
    return shape in ((samples, 1, width), (1, 1, width))


def _next_step(rows: Node, op: str) -> tuple[Node, Node] | None:
    """The only reader, if it is that op with a vector; and the vector."""
    user = fx.only_user(rows)
    found = (vector for x, vector in (_operands(user, op) if user else []) if x is rows and _is_vector(vector, rows))
    return (user, vector) if user and (vector := next(found, None)) else None


def _without_offset(scale: Node) -> tuple[Node, float, list[Node]]:
    """As in `1 + scale`."""
    numbers = [arg for arg in scale.args if isinstance(arg, int | float)]
    if fx.op_name(scale) == "add" and not scale.kwargs and len(numbers) == 1 and (user := fx.only_user(scale)):
        (source,) = scale.all_input_nodes
        if fx.is_float_tensor(source) and not is_ever_written(source) and not stops_gradients(source, scale, user):
            return source, float(numbers[0]), [scale]
    return scale, 0.0, []


def _gated_sum(add: Node) -> Sum | None:
    for product, residual in _operands(add, "add"):
        for x, gate in _operands(product, "mul"):
            fits = fx.shape(x) == fx.shape(residual) == fx.shape(add) and _is_vector(gate, x)
            if fits and fx.only_user(product) and no_side_effects_between(product, add):
                return Sum(x, gate, residual, [product, add])
    return None


def _replace(site: NormSite) -> bool:
    scaling = _next_step(site.nodes[-1], "mul")
    assert scaling
    shifting = _next_step(scaling[0], "add")
    nodes = [*site.nodes, scaling[0], *(shifting or ())[:1]]
    nodes += casts_after(nodes[-1])
    end, (scale, offset, offsetting) = nodes[-1], _without_offset(scaling[1])
    if not no_side_effects_between(nodes[0], end):
        return False
    vectors = site.weight, site.bias, scale, shifting and shifting[1]
    others = set(site.input.users) - set(nodes)
    total = Sum(site.input, None, None, [])
    if site.addends and site.input not in vectors and all(user > end for user in others):
        total = _gated_sum(site.input) or Sum(site.addends[0], None, site.addends[1], [site.input])
    keeps_sum = bool(total.nodes and others)
    dtypes = fx.example(end).dtype, fx.example(site.input).dtype if keeps_sum else None
    with inserting_for(end):
        fused = fx.call(end.graph, add_norm_modulate, *total[:3], *vectors, offset, site.eps, site.rms, *dtypes)
        for index, old in enumerate([end, site.input][: 1 + keeps_sum]):
            substitute(old, fx.call(end.graph, operator.getitem, fused, index))
    fx.remove([*total.nodes, *nodes, *offsetting])
    return True


REMEDY = AdaptiveNorm
