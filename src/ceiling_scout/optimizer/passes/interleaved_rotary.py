"""In inference, turn neighbouring pairs in one kernel, with the heads' RMSNorms and the joining of text and image."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.compat.fx import is_erased
from ceiling_scout.kernels.ops.interleaved_rotary.op import interleaved_rotary
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import no_side_effects_between
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.activations import is_cast
from ceiling_scout.optimizer.patterns.norms import NormSite, norm_ending_at
from ceiling_scout.optimizer.patterns.rotary import RotarySite, match_interleaved


@graph_op
def norm_join_rotate(
    parts: list[Tensor], weights: list[Tensor], cos: Tensor, sin: Tensor, eps: float, heads_dim: int, dtype: torch.dtype
) -> Tensor:
    return interleaved_rotary(parts, weights, cos, sin, eps, heads_dim, dtype)


class InterleavedRotary(KernelRemedy):
    name = "interleaved-rotary"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in list(graph.graph.nodes):
            if not is_erased(node) and (site := match_interleaved(node)):
                self.num_matches += _replace(site)

    def summary(self) -> str | None:
        return f"our kernel for interleaved rotations runs in {self.num_matches} places" if self.num_matches else None


def _replace(site: RotarySite) -> bool:
    end, table = site.nodes[-1], (1, 1, *fx.shape(site.cos))[-4:]
    heads_dim = next((dim for dim in (2, 1) if table[dim] == 1 and isinstance(fx.shape(end)[dim], int)), None)
    if not (
        heads_dim
        and catalog.INTERLEAVED_ROTARY.accepts(width=int(table[3]))
        and can_launch(*map(fx.example, (site.input, site.cos, site.sin, end)))
        and not fx.example(end).requires_grad
        and no_side_effects_between(site.nodes[0], end)
    ):
        return False
    parts, nodes = [site.input], list(site.nodes)
    if is_cast(nodes[0]) and norm_ending_at(nodes[0]):
        parts = [nodes.pop(0)]
    elif _is_joined(site, 3 - heads_dim):
        parts = list(site.input.args[0])  # type: ignore[arg-type]
        nodes.append(site.input)
    norms = [norm for part in parts if (norm := _norm_of(part, nodes, end))]
    if len(norms) == len(set(parts)) == len(parts) and len({norm.eps for norm in norms}) == 1:
        parts, weights, eps = [norm.input for norm in norms], [norm.weight for norm in norms], norms[0].eps
        nodes += [node for norm in norms for node in norm.nodes]
    else:
        weights, eps = [], 0.0
    with inserting_for(end):
        operands = parts, weights, site.cos, site.sin, eps, heads_dim, fx.example(end).dtype
        substitute(end, fx.call(end.graph, norm_join_rotate, *operands))
    fx.remove(nodes)
    return True


def _is_joined(site: RotarySite, tokens_dim: int) -> bool:
    cat = site.input
    return (
        fx.op_name(cat) in ("cat", "concat")
        and isinstance(next(iter(cat.args), None), list | tuple)
        and fx.named_arguments(cat, {"tensors": None, "dim": 0})["dim"] in (tokens_dim, tokens_dim - 4)
        and all(fx.is_float_tensor(part) and len(fx.shape(part)) == 4 for part in cat.all_input_nodes)
        and set(cat.users) <= set(site.nodes)
        and no_side_effects_between(cat, site.nodes[-1])
    )


def _norm_of(part: Node, readers: list[Node], end: Node) -> NormSite | None:
    """A plain RMSNorm that only those read."""
    norm = norm_ending_at(part)
    is_plain = norm and norm.rms and norm.weight and fx.shape(norm.weight) == fx.shape(part)[-1:]
    is_private = norm and set(part.users) <= set(readers) and no_side_effects_between(norm.nodes[0], end)
    return norm if is_plain and is_private else None


REMEDY = InterleavedRotary
