"""Find a linear layer with a low-rank adapter, `base(x) + up(down(x)) * scale`, and a gated MLP of three of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ceiling_scout import catalog
from ceiling_scout.kernels.ops.lora.launch import Dropout
from ceiling_scout.kernels.ops.lora.op import dropped, is_supported
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, has_no_external_users, no_side_effects_between
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.values import number_in
from ceiling_scout.optimizer.patterns.activations import activations_after
from ceiling_scout.optimizer.patterns.linear import Linear, match_linear

NO_DROPOUT = None, 0, 0.0


@graph_op
def masked_input(x: Tensor, seed: Tensor, stream: int, rate: float) -> Tensor:
    """Dropout with a mask that the adapters' kernels can work out again."""
    return dropped(x, Dropout(seed, stream, rate))


class LoraSite(NamedTuple):
    base: Linear
    down: Node | None  # LoRA's A. None if its GEMM must stay, as where it reads x through torch's dropout
    up: Linear  # LoRA's B, and what it reads
    scale: float
    dropout: tuple[Any, ...]  # the last three arguments of `masked_input`
    nodes: list[Node]  # in the graph's order; the last is the sum

    @property
    def weights(self) -> list[Node]:
        return [each for each in (self.base.weight, self.base.bias, self.down, self.up.weight) if each]


class LoraMlp(NamedTuple):
    sites: list[LoraSite]  # the gate's, the other factor's, and the one that reads their product
    activation: str
    nodes: list[Node]


def match_lora(total: Node) -> LoraSite | None:
    name, addends = fx.op_name(total), total.all_input_nodes
    if name not in ("add", "iadd", "add_") or total.kwargs or not len(addends) == len(total.args) == 2:
        return None
    orders = (addends, addends[::-1]) if name == "add" else (addends,)
    return next(filter(None, (_match(total, *order) for order in orders)), None)


def match_mlp(gate: LoraSite, sites: Mapping[Node, LoraSite]) -> LoraMlp | None:
    """`sites` are by their sums."""
    for activation, nodes in activations_after(gate.nodes[-1]):
        product = fx.only_user(nodes[-1])
        if not product or fx.op_name(product) != "mul" or product.kwargs:
            continue
        value = next((sites.get(each) for each in product.all_input_nodes if each is not nodes[-1]), None)
        last = next((site for site in sites.values() if site.base.x is product), None)
        if not value or not last or value is gate or value.base.x is not gate.base.x:
            continue
        stretch = sorted({*gate.nodes, *value.nodes, *nodes, product, *last.nodes})
        if (
            len({(fx.shape(each), fx.example(each).dtype) for each in (gate.nodes[-1], value.nodes[-1], product)}) == 1
            and kernels_take([gate, value, last])
            and has_no_external_users(stretch)
            and no_side_effects_between(stretch[0], stretch[-1])
        ):
            return LoraMlp([gate, value, last], activation, stretch)
    return None


def kernels_take(sites: Sequence[LoraSite]) -> bool:
    """In one call, whose adapters' masks come from one seed and from streams in a row."""
    seed, stream, rate = sites[0].dropout
    for index, site in enumerate(sites):
        if not site.down or site.dropout != ((seed, stream + index, rate) if seed else NO_DROPOUT):
            return False
    layers = ([each and fx.example(each) for each in (*site.base[1:3], site.down, site.up.weight)] for site in sites)
    return is_supported(fx.example(sites[0].base.x), *zip(*layers, strict=True))


def plain_layer(node: Node) -> Linear | None:
    layer = match_linear(node) if node.target is F.linear else None
    return layer if layer and not layer.transposed else None


def _match(total: Node, base_node: Node, update: Node) -> LoraSite | None:
    up_node, scale = _unscaled(update)
    base, up = plain_layer(base_node), plain_layer(up_node)
    if not base or not up or up.bias or not (down := plain_layer(up.x)):
        return None
    nodes, rank = {base_node, up_node, update, total}, fx.example(up.weight).shape[1]
    is_low_rank = catalog.LORA.accepts(width=rank) and rank < fx.example(base.weight).shape[1]
    if not is_low_rank or len({(fx.shape(node), fx.example(node).dtype) for node in nodes}) > 1:
        return None
    is_masked = down.x.target is masked_input and len(down.x.users) == 1
    if (down.x.args[0] if is_masked else down.x) is base.x and not down.bias and len(up.x.users) == 1:
        nodes |= {up.x, down.x} - {base.x}
        site = LoraSite(base, down.weight, up, scale, down.x.args[1:] if is_masked else NO_DROPOUT, sorted(nodes))
    else:
        site = LoraSite(base, None, up, scale, NO_DROPOUT, sorted(nodes))
    can_fold = (
        has_no_external_users(site.nodes)
        and no_side_effects_between(site.nodes[0], total)
        and all(can_keep_for_backward(each, total) for each in (base.x, up.x, *site.weights))
    )
    return site if can_fold else None


def _unscaled(node: Node) -> tuple[Node, float]:
    if fx.op_name(node) == "mul" and len(node.args) == 2 and not node.kwargs:
        for inner, factor in (node.args, node.args[::-1]):
            if isinstance(inner, Node) and (scale := number_in(factor)) is not None and math.isfinite(scale):
                return inner, scale
    return node, 1.0
