"""Activation checkpointing in a traced graph, where each checkpointed part is a graph of its own.

Dynamo's op for it only leaves tags for a compiler. Run directly, it draws new dropout masks in the backward pass, so
the gradients are wrong.
"""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from ceiling_scout.compat.fx import checkpoint_context_fn
from ceiling_scout.compat.torch import tag_activation_checkpoint
from ceiling_scout.kernels.runtime.device import is_capturing
from ceiling_scout.optimizer.fx.kept_draws import keeping_and_repeating
from ceiling_scout.optimizer.fx.nodes import copy_of, stored_tensor


def is_checkpoint(node: Node) -> bool:
    return node.target is tag_activation_checkpoint


def checkpoints_in(graph: GraphModule) -> list[Node]:
    return list(filter(is_checkpoint, graph.graph.nodes))


def own_bodies(graph: GraphModule) -> Iterator[GraphModule]:
    """Gives the graph a copy of each checkpointed part, to be edited: other trials share the traced one."""
    for node in checkpoints_in(graph):
        getter, *given = cast(list[Any], node.args)
        traced = getattr(graph, getter.target)
        body = copy_of(traced)
        body.meta.update(traced.meta)
        setattr(graph, getter.target, body)
        for inner, outer in zip(body.graph.find_nodes(op="placeholder"), given, strict=True):
            inner.meta["stored"] = stored_tensor(outer)
        yield body


def with_real_checkpoints(graph: GraphModule) -> GraphModule:
    """A copy, since a compiler needs the tags."""
    if not checkpoints_in(graph):
        return graph
    copy = copy_of(graph)
    for node in checkpoints_in(copy):
        node.target = _checkpoint
    copy.recompile()
    return copy


def _checkpoint(body: GraphModule, *args: Any, **options: Any) -> Any:
    options |= {"use_reentrant": False, "context_fn": checkpoint_context_fn(body)}
    if is_capturing():
        options["preserve_rng_state"] = False
        if body.meta.get("keeps_draws"):
            options["context_fn"] = keeping_and_repeating
    run = with_real_checkpoints(body).forward
    # It would refuse arguments that the body writes to, such as running statistics, and needs only their devices.
    return checkpoint(lambda *_: run(*args), *(each.new_empty(0) for each in _one_per_device(args)), **options)


def _one_per_device(values: Iterable[Any]) -> list[torch.Tensor]:
    return list({each.device: each for each in values if isinstance(each, torch.Tensor)}.values())
