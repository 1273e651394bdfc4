"""Whether a graph is too short for a remedy to repay what it costs the host on each call."""

import math

from torch import Tensor
from torch.fx import GraphModule

from ceiling_scout.kernels.runtime import small
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.checkpoints import checkpoints_in
from ceiling_scout.optimizer.fx.dataflow import is_random

MIN_OPS = 16  # forward and backward. With fewer, a CUDA graph's copies in and out cost more than the launches did


def has_few_ops(graph: GraphModule) -> bool:
    made = (fx.example(node) for node in graph.graph.nodes if node.op != "placeholder")
    launches = sum(1 + each.requires_grad for each in made if isinstance(each, Tensor))
    return launches < MIN_OPS and not checkpoints_in(graph)


def is_trifling(graph: GraphModule) -> bool:
    """A few ops on small tensors in training, such as a classifier's loss after a graph break."""
    tensors = [each for each in map(fx.example, graph.graph.nodes) if isinstance(each, Tensor)]
    return (
        has_few_ops(graph)
        and not any(map(is_random, graph.graph.nodes))  # a reentrant checkpoint's two passes must draw alike
        and any(getattr(fx.example(node), "requires_grad", False) for node in graph.graph.output_node().all_input_nodes)
        and all(MIN_OPS * math.prod(map(fx.size_hint, each.shape)) < small.EAGER_BELOW for each in tensors)
    )
