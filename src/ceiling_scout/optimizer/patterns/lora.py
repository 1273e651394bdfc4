"""Find a linear layer with a low-rank adapter, `base(x) + up(down(x)) * scale`, and a gated MLP of three of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.kernels.ops.lora.launch import Dropout
from ceiling_scout.kernels.ops.lora.op import dropped, is_supported
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, has_no_external_users, no_side_effects_between
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import cast, inserting_for, substitute
from ceiling_scout.optimizer.fx.values import number_in
from ceiling_scout.optimizer.patterns.activations import activations_after
from ceiling_scout.optimizer.patterns.linear import Linear, match_linear

NO_DROPOUT = None, 0, 0.0
_VIEWS = "view", "reshape"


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
    return next(filter(None, (_match(total, *order) for order in _addends(total))), None)


def unflatten_adapted_layers(graph: GraphModule) -> None:
    """Transformers' `Conv1D` flattens its batch for `addmm`, and restores it. Let it read what its adapter does."""
    for total in list(graph.graph.nodes):
        for restored, update in _addends(total):
            if fx.op_name(restored) in _VIEWS and _adapter_in(update):
                _unflatten(restored)


def _addends(total: Node) -> list[list[Node]]:
    """In each order that may be that of a layer's result and an update."""
    name, addends = fx.op_name(total), total.all_input_nodes
    if name not in ("add", "iadd", "add_") or total.kwargs or not len(addends) == len(total.args) == 2:
        return []
    return [addends, addends[::-1]] if name == "add" else [addends]


def _unflatten(restored: Node) -> None:
    linear = restored.all_input_nodes[0]
    if not (layer := _any_layer(linear)) or fx.op_name(rows := fx.before_autocast(layer.x)) not in _VIEWS:
        return
    x, nodes = rows.all_input_nodes[0], sorted({rows, layer.x, linear, restored})
    fits = (
        all(fx.example(a).dtype == fx.example(b).dtype for a, b in ((x, rows), (linear, restored)))
        and fx.shape(x)[-1:] == fx.shape(rows)[-1:]
        and fx.shape(restored) == (*fx.shape(x)[:-1], fx.shape(linear)[-1])
        and len(fx.shape(x)) >= 2
        and has_no_external_users(nodes)
        and no_side_effects_between(rows, restored)
    )
    if not fits:
        return
    with inserting_for(restored):
        if layer.x is not rows:
            x = _shared_cast(x, layer.x)
        substitute(restored, fx.call(linear.graph, F.linear, x, *linear.args[1:]))
    fx.remove(nodes)


def _shared_cast(x: Node, like: Node) -> Node:
    """Autocast's, which also takes the place of the adapter's own."""
    shared = cast(x, fx.example(like).dtype)
    for other in [each for each in x.users if each > shared and fx.before_autocast(each) is x]:
        is_alike = (fx.example(other).dtype, fx.example(other).requires_grad) == (
            fx.example(shared).dtype,
            fx.example(shared).requires_grad,
        )
        if is_alike and no_side_effects_between(shared, other):
            other.replace_all_uses_with(shared)
            x.graph.erase_node(other)
    shared.meta["canonical"] = "autocast"
    return shared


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
    return layer if (layer := _any_layer(node)) and not layer.transposed else None


def _any_layer(node: Node) -> Linear | None:
    return match_linear(node) if node.target is F.linear else None


def _adapter_in(update: Node) -> tuple[Linear, Linear] | None:
    """Its first layer and its second."""
    up = plain_layer(_unscaled(update)[0])
    if not up or up.bias or not (down := plain_layer(up.x)):
        return None
    return (down, up) if catalog.LORA.accepts(width=fx.example(up.weight).shape[1]) else None


def _match(total: Node, base_node: Node, update: Node) -> LoraSite | None:
    if not (base := _any_layer(base_node)) or not (adapter := _adapter_in(update)):
        return None
    (down, up), (up_node, scale) = adapter, _unscaled(update)
    nodes = {base_node, up_node, update, total}
    is_low_rank = fx.example(up.weight).shape[1] < fx.example(base.weight).shape[0 if base.transposed else 1]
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
