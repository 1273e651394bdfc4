"""Find a LayerNorm or RMSNorm over rows, with the add before it and the activation after it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ceiling_scout.kernels.runtime.device import FLOATS
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_replaceable, no_side_effects_between
from ceiling_scout.optimizer.patterns.activations import activations_after, casts_after, is_cast

_SHARED: dict[str, Any] = {"input": None, "normalized_shape": None, "weight": None}
_PARAMETERS: dict[object, dict[str, Any]] = {
    F.layer_norm: _SHARED | {"bias": None, "eps": 1e-5},
    F.rms_norm: _SHARED | {"eps": None},
}


@dataclass(frozen=True)
class NormSite:
    input: Node
    nodes: list[Node]  # from the input to the result, which is the last, and contiguous
    weight: Node | None
    bias: Node | None
    eps: float
    rms: bool
    activation: str = ""
    addends: tuple[Node, Node] | None = None  # if the input is a sum that the kernel can take over


def match_norm(node: Node) -> NormSite | None:
    """The casts around it are taken in, since a kernel reads and writes any dtype."""
    if node.target not in _PARAMETERS or not fx.is_float_tensor(node) or fx.example(node).dtype not in FLOATS:
        return None
    given = fx.named_arguments(node, _PARAMETERS[node.target])
    x, sizes, eps = given["input"], given["normalized_shape"], given["eps"]
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    width = fx.shape(node)[-1]
    if not isinstance(width, int) or width == 1 or not isinstance(eps, float) or not eps > 0:
        return None
    if not isinstance(sizes, tuple | list) or len(sizes) != 1 or not fx.example(node).is_contiguous():
        return None
    nodes = [node]
    while _widens(x) and len(x.users) == 1 and is_replaceable(node, [x, *nodes]):
        x, nodes = x.all_input_nodes[0], [x, *nodes]
    for each in casts_after(node):
        if not _ends_well(node, [*nodes, each]):
            break
        nodes.append(each)
    weight, bias = (_as_stored(given.get(name)) for name in ("weight", "bias"))
    return _with_residual(_with_activation(NormSite(x, nodes, weight, bias, eps, node.target is F.rms_norm)))


def norm_ending_at(end: Node) -> NormSite | None:
    """One with no activation, whose result `end` is."""
    node = end
    while is_cast(node):
        node = node.all_input_nodes[0]
    site = match_norm(node)
    return site if site and site.nodes[-1] is end and not site.activation else None


def _widens(node: Node) -> bool:
    return is_cast(node) and fx.example(node).dtype == torch.float32


def _as_stored(vector: Node | None) -> Node | None:
    return vector.all_input_nodes[0] if vector and vector.meta.get("canonical") == "cast" else vector


def _ends_well(norm: Node, nodes: list[Node]) -> bool:
    return is_replaceable(norm, nodes) and fx.example(nodes[-1]).is_contiguous()


def _with_activation(site: NormSite) -> NormSite:
    for name, nodes in activations_after(site.nodes[-1]):
        if _ends_well(site.input, site.nodes + nodes):
            return replace(site, nodes=site.nodes + nodes, activation=name)
    return site


def _with_residual(site: NormSite) -> NormSite:
    total, end = site.input, site.nodes[-1]
    addends = [arg for arg in total.args if isinstance(arg, Node) and fx.is_float_tensor(arg)]
    can_take_over = (
        fx.op_name(total) == "add"
        and not total.kwargs
        and len(addends) == len(total.args) == 2
        and all(fx.shape(addend) == fx.shape(total) and fx.example(addend).dtype in FLOATS for addend in addends)
        and fx.example(total).is_contiguous()
        and fx.example(total).requires_grad == fx.example(end).requires_grad
        and all(user in site.nodes or user > end for user in total.users)  # the sum will be made at the end
        and no_side_effects_between(total, end)
    )
    return replace(site, addends=(addends[0], addends[1])) if can_take_over else site
