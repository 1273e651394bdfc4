"""Side effects that would not survive cutting a graph into parts."""

import operator
from collections.abc import Set
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.fx import is_assertion
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_ever_written, written_by
from ceiling_scout.optimizer.padding.partition import Partition, Unpackable
from ceiling_scout.optimizer.padding.subgraphs import is_pure, overrides_grad_mode, with_ancestors


def add_to_losses_out_of_place(flat: GraphModule) -> None:
    """`loss += other`, as with a router's balancing loss, would write to a result of the core."""
    for node in flat.graph.find_nodes(op="call_function", target=operator.iadd):
        loss, other = node.args
        if isinstance(loss, Node) and loss.target is F.cross_entropy and len(loss.users) == 1:
            value = fx.example(other) if isinstance(other, Node) else None
            if isinstance(value, Tensor) and value.dtype == fx.example(loss).dtype:
                node.target = operator.add


def check_returned_views(cut: Partition, slices: Set[int]) -> None:
    """But for the `slices` along the length, each result gets memory of its own, where no write to another shows."""
    returned: Any = cut.graph.graph.output_node().args[0]
    results = [each for place, each in enumerate(returned) if isinstance(each, Node) and place not in slices]
    seen = (each for each in results if not each.meta.get("is_hidden_result"))
    bases = [each for each in seen if each in cut.core and isinstance(fx.example(each), Tensor)]
    shared = ((base, view) for base in bases for view in results if fx.share_memory(fx.example(view), fx.example(base)))
    if any(base is not view and base in with_ancestors([view]) for base, view in shared):
        raise Unpackable(
            "it returns a padded tensor and a view of it. Clone the view, or pass --allow padding (allow='padding')"
        )


def check_effects(cut: Partition, ahead: Set[Node]) -> None:
    """`ahead` is all that the prologue computes or reads, and the core's inputs."""
    if overrides_grad_mode(cut.graph.graph):
        raise Unpackable("it turns autograd on, or leaves it off")
    if not all(map(is_pure, ahead)):  # the prologue runs again if the call is not packed
        raise Unpackable("it has side effects before its attention")
    if any(node.op == "placeholder" and is_ever_written(node) for node in ahead):
        raise Unpackable("it writes to an input")
    for node in cut.effects:
        if fx.example(node) is None and not written_by(node) and not is_assertion(node):
            raise Unpackable(f"{node.name} may change how the rest runs")
        if not all(_stays_in_its_part(node, _views(written), cut, ahead) for written in written_by(node)):
            raise Unpackable(f"{node.name} writes to a tensor that is both packed and padded")


def _views(node: Node) -> set[Node]:
    value = fx.example(node)
    if not isinstance(value, Tensor):
        return set()
    return {each for each in node.graph.nodes if fx.share_memory(fx.example(each), value)}


def _stays_in_its_part(write: Node, views: set[Node], cut: Partition, ahead: Set[Node]) -> bool:
    """The epilogue gets copies of the core's results, as they are at its end."""
    if write not in cut.core:
        return views.isdisjoint(cut.core) and views.isdisjoint(ahead)
    return all(view in cut.core or not view.users for view in views) and all(
        cut.is_only_packed(view) and min(cut.outside_users(view)) > write for view in views & cut.outside
    )
