"""Run each residual + norm + activation as one kernel of ours."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.compat.fx import is_erased
from ceiling_scout.kernels.ops.norm.branch import MAX_WIDTH, branch_norm
from ceiling_scout.kernels.ops.norm.op import fused_norm, fused_norm_inplace
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, is_dead_after
from ceiling_scout.optimizer.fx.needless_copies import attend_to_heads_in_place, make_residuals_contiguous
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.branches import Branch, match_branch
from ceiling_scout.optimizer.patterns.norms import NormSite, match_norm


@graph_op
def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool,
    activation: str, keep_sum: bool, dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    y, total = fused_norm(x, residual, weight, bias, eps, rms, activation, keep_sum, dtype)
    return [y, total] if keep_sum else [y]


@graph_op
def add_norm_(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool, activation: str
) -> list[Tensor]:
    return list(fused_norm_inplace(x, residual, weight, bias, eps, rms, activation))


@graph_op
def add_norm_to_branch(
    branch: Tensor, branch_bias: Tensor | None, dropped: Tensor | None, kept: Tensor | None, rate: float,
    residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool, dtype: torch.dtype,
    copies: bool,
) -> list[Tensor]:  # fmt: skip
    return list(branch_norm(branch, branch_bias, dropped, kept, rate, residual, weight, bias, eps, rms, dtype, copies))


class FusedNorm(KernelRemedy):
    name = "fused-norm"
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        make_residuals_contiguous(graph)
        attend_to_heads_in_place(graph)
        for node in list(reversed(graph.graph.nodes)):  # of several norms of one sum, only the first can take it over
            if is_erased(node) or not (site := match_norm(node)):
                continue
            if self.before_a_compiler and not site.addends:
                continue  # the compiler fuses a bare norm into whatever makes its input, which we cannot
            x = fx.example(site.input)
            fits = can_launch(x) and catalog.NORM.accepts(width=fx.size_hint(x.shape[-1]))
            if fits and can_keep_for_backward(site.input, site.nodes[-1]):
                branch = (
                    match_branch(site) if fx.size_hint(x.shape[-1]) <= MAX_WIDTH and _has_plain_vectors(site) else None
                )
                _replace_with_branch(site, branch) if branch else _replace(site)
                self.num_matches += 1

    def summary(self) -> str | None:
        return f"our residual + norm kernel runs in {self.num_matches} places" if self.num_matches else None


def _replace(site: NormSite) -> None:
    graph, end = site.nodes[-1].graph, site.nodes[-1]
    x, residual = site.addends or (site.input, None)
    keep_sum = site.addends is not None and not set(site.input.users) <= set(site.nodes)
    if residual and is_dead_after(residual):
        x, residual = residual, x
    operands, dtype = (x, residual, site.weight, site.bias, site.eps, site.rms, site.activation), fx.example(end).dtype
    can_overwrite = (
        residual
        and not keep_sum
        and is_dead_after(x)
        and not fx.example(end).requires_grad
        and fx.example(x).dtype == dtype == fx.example(site.input).dtype
        and fx.layer_of(x) == fx.layer_of(end)  # a layer that is compiled alone would copy an input that it writes to
    )
    with inserting_for(end):
        fused = (
            fx.call(graph, add_norm_, *operands)
            if can_overwrite
            else fx.call(graph, add_norm, *operands, keep_sum, dtype)
        )
        _hand_out(fused, [[end], [site.input] * keep_sum])
    fx.remove([site.input, *site.nodes] if site.addends else site.nodes)


def _has_plain_vectors(site: NormSite) -> bool:
    return all(can_launch(fx.example(each)) for each in (site.weight, site.bias) if each)


def _replace_with_branch(site: NormSite, branch: Branch) -> None:
    graph, end = site.nodes[-1].graph, site.nodes[-1]
    x, bias, drawn = branch.end, None, list[Node | None]([None, None])
    if branch.linear:
        given: Any = branch.linear.args[2]
        bias = fx.before_autocast(given)
        with inserting_for(branch.linear):
            branch.linear.update_arg(2, fx.call(graph, "detach", given))
    if branch.dropout:
        x = branch.dropout.all_input_nodes[0]
        with inserting_for(branch.dropout):
            both = fx.call(graph, torch.native_dropout, fx.call(graph, "detach", x), branch.rate, True)
            drawn = [fx.call(graph, operator.getitem, both, index) for index in range(2)]
    norm = site.weight, site.bias, site.eps, site.rms, fx.example(end).dtype, bool(branch.copies)
    keep_sum = not set(site.input.users) <= set(site.nodes)
    with inserting_for(end):
        fused = fx.call(graph, add_norm_to_branch, x, bias, *drawn, branch.rate, branch.residual, *norm)
        _hand_out(fused, [[end], [site.input] * keep_sum, branch.copies])
    fx.remove([site.input, *site.nodes, *branch.copies, *filter(None, [branch.dropout])])


def _hand_out(fused: Node, replaced: Sequence[Sequence[Node]]) -> None:
    """`replaced` lists the nodes that each result stands in for."""
    for index, nodes in enumerate(replaced):
        for node in nodes:
            result = fx.call(fused.graph, operator.getitem, fused, index)
            result.meta["example_value"] = fx.example(node)
            node.replace_all_uses_with(result)


REMEDY = FusedNorm
