"""Turn each layer's queries and keys in one launch of our rotary kernel. In training it takes their RMSNorms too."""

import operator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.compat.fx import is_erased
from ceiling_scout.kernels.ops.norm_rotary.op import HEAD_DIMS, norm_rotary
from ceiling_scout.kernels.ops.rotary.op import rotated
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, has_no_external_users, no_side_effects_between
from ceiling_scout.optimizer.fx.layout import writable
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.fx.values import are_interchangeable
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.passes.fused_norm import add_norm
from ceiling_scout.optimizer.patterns.activations import is_cast
from ceiling_scout.optimizer.patterns.norms import NormSite, norm_ending_at
from ceiling_scout.optimizer.patterns.rotary import RotarySite, kernel_tables, match_rotary


@graph_op
def rotate_both(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, heads_dim: int, halved: bool, reverse: bool
) -> tuple[Tensor, Tensor]:
    """The tables broadcast against q and k, and are the same for all heads. The kernel writes `dtype`."""
    cos, sin = (table.to(torch.promote_types(table.dtype, dtype)) for table in (cos, sin))
    length = q.shape[3 - heads_dim]
    cos, sin = (_by_position(table, heads_dim, length) for table in kernel_tables(cos, sin, halved, reverse))
    if heads_dim == 1:
        return rotated(q, k, cos, sin, dtype)
    q, k = rotated(q.transpose(1, 2), k.transpose(1, 2), cos, sin, dtype)
    return writable(q.transpose(1, 2)), writable(k.transpose(1, 2))


@graph_op
def norm_and_rotate_both(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, cos: Tensor, sin: Tensor, dtype: torch.dtype,
    heads_dim: int, halved: bool, reverse: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """q and k have their heads in dimension 2. The tables and the results have them in `heads_dim`."""
    cos, sin = (_by_position(table, heads_dim, q.shape[1]) for table in kernel_tables(cos, sin, halved, reverse))
    q, k = norm_rotary(q, k, q_weight, k_weight, cos, sin, eps, dtype)
    return (q.transpose(1, 2), k.transpose(1, 2)) if heads_dim == 1 else (q, k)


def _by_position(table: Tensor, heads_dim: int, length: int) -> Tensor:
    return table[(None,) * (4 - table.ndim)].squeeze(heads_dim).expand(-1, length, -1)


class Rotary(KernelRemedy):
    name = "rotary"
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        unpaired: RotarySite | None = None
        for node in list(graph.graph.nodes):
            taken = is_erased(node) or (unpaired and node in unpaired.nodes)
            if taken or not (rotation := match_rotary(node)) or not can_launch(fx.example(node)):
                continue
            if unpaired and _fuse(unpaired, rotation):
                unpaired = None
                self.num_matches += 1
            elif not (unpaired and rotation.nodes[-1] in unpaired.nodes):
                unpaired = rotation

    def summary(self) -> str | None:
        return f"our rotary kernel runs in {self.num_matches} places" if self.num_matches else None


def _fuse(first: RotarySite, second: RotarySite) -> bool:
    nodes, ends = {*first.nodes, *second.nodes}, [first.nodes[-1], second.nodes[-1]]
    place = min([max(ends), *ends[0].users, *ends[1].users])
    heads_dim = _heads_dim(first, second.input)
    if not (
        heads_dim
        and catalog.ROTARY.accepts(width=fx.example(first.input).shape[-1])
        and len(nodes) == len(first.nodes) + len(second.nodes)
        and first.angles == second.angles
        and all(map(are_interchangeable, (first.cos, first.sin), (second.cos, second.sin)))
        and fx.example(first.input).dtype == fx.example(second.input).dtype
        and fx.example(ends[0]).requires_grad == fx.example(ends[1]).requires_grad
        and max(second.input, first.cos, first.sin) < place
        and no_side_effects_between(min(nodes), max(ends))
    ):
        return False
    graph, narrowed = place.graph, [_with_its_cast(end, min(nodes)) for end in ends]
    if all(fx.example(end).element_size() == 2 for end in narrowed):
        ends = narrowed
        nodes.update(ends)
    norms = [norm for site in (first, second) if (norm := _norm_before(site, heads_dim, place))]
    if len(norms) == 2 and norms[0].eps == norms[1].eps:
        nodes.update(node for norm in norms for node in norm.nodes)
        target: Any = norm_and_rotate_both
        front = [*(norm.input for norm in norms), *(norm.weight for norm in norms), norms[0].eps]
    else:
        target, front = rotate_both, [first.input, second.input]
    dtype = torch.promote_types(*(fx.example(end).dtype for end in ends))
    with inserting_for(ends[0], before=place):
        both = fx.call(graph, target, *front, first.cos, first.sin, dtype, heads_dim, *first.angles)
        for index, end in enumerate(ends):
            substitute(end, fx.call(graph, operator.getitem, both, index))
    fx.remove(nodes)
    return True


def _with_its_cast(end: Node, start: Node) -> Node:
    """Autocast's, for the attention that alone reads it."""
    user = fx.only_user(end)
    return user if user and is_cast(user) and no_side_effects_between(start, user) else end


def _norm_before(rotation: RotarySite, heads_dim: int, place: Node) -> NormSite | None:
    """A plain RMSNorm of whole heads, which nothing else reads. Its nodes run up to the rotation's input."""
    node, turns = rotation.input, []
    if heads_dim == 1:
        if fx.op_name(node) != "transpose" or node.args[1:] not in ((1, 2), (2, 1)):
            return None
        node, turns = node.all_input_nodes[0], [node]
    site, size = _norm_ending_in(node), fx.shape(node)[-1]
    if not site or not site.rms or not site.weight or site.bias or site.activation or site.addends:
        return None
    nodes = site.nodes + turns
    fits = (
        fx.example(node).requires_grad
        and size in HEAD_DIMS
        and size == int(fx.shape(rotation.cos)[-1]) * (1 + rotation.angles.halved)
        and fx.shape(site.weight) == (size,)
        and has_no_external_users(sorted({*nodes, *rotation.nodes}))
        and no_side_effects_between(nodes[0], place)
        and can_keep_for_backward(site.input, rotation.nodes[-1])
    )
    return replace(site, nodes=nodes) if fits else None


def _norm_ending_in(end: Node) -> NormSite | None:
    """As `fused-norm` has left it, or as it was traced."""
    if end.target is operator.getitem and (fused := end.all_input_nodes[0]).target is add_norm:
        x, residual, weight, bias, eps, rms, activation, *_ = cast(Any, fused.args)
        return NormSite(x, [fused, end], weight, bias, eps, rms, activation, residual and (x, residual))
    return norm_ending_at(end)


def _heads_dim(rotation: RotarySite, other: Node) -> int | None:
    """The dimension along which the tables are repeated, and in which alone the two inputs may differ."""
    table = (1, 1, *fx.shape(rotation.cos))[-4:]
    sizes = enumerate(zip(fx.shape(rotation.input), fx.shape(other), strict=True))
    differing = {dim for dim, (ours, theirs) in sizes if ours != theirs}
    return next((dim for dim in (1, 2) if table[dim] == 1 and differing <= {dim}), None)


REMEDY = Rotary
