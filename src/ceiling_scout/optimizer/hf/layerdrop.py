"""LayerDrop compares a draw on the host with its rate, which ends the trace at every layer, also at a rate of zero.

No draw is below zero, so the trace takes that answer. The draws are still made, but outside any CUDA graph.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.dynamo import settling_less_than
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.dataflow import is_random
from ceiling_scout.optimizer.fx.effects import is_ever_written


def tracing_through_idle_layerdrop() -> AbstractContextManager[object]:
    return settling_less_than(lambda node, rate: _is_host_draw(node) and not is_ever_written(node) and rate == 0)


def take_out_unread_draws(graph: GraphModule) -> Callable[[], object] | None:
    """The result makes them. They stay if anything else in the graph draws from the host's generator."""
    draws = [node for node in graph.graph.find_nodes(op="call_function", target=torch.rand) if _is_host_draw(node)]
    others = (node for node in graph.graph.nodes if node not in draws and is_random(node)) if draws else ()
    if not draws or any(node.users for node in draws) or not all(map(_is_on_a_gpu, others)):
        return None
    dtypes = [fx.example(node).dtype for node in draws]
    fx.remove(draws)
    return lambda: [torch.rand((), dtype=dtype, device="cpu") for dtype in dtypes]


def _is_host_draw(node: Node) -> bool:
    value = fx.example(node)
    return node.target is torch.rand and not node.kwargs and value.ndim == 0 and value.is_cpu


def _is_on_a_gpu(node: Node) -> bool:
    if node.op == "get_attr":
        body = getattr(node.graph.owning_module, str(node.target))
        return all(map(_is_on_a_gpu, filter(is_random, body.graph.nodes)))
    return isinstance(value := fx.example(node), Tensor) and value.is_cuda
