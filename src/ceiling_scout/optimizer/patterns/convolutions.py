"""What the remedies for convolutional networks ask of a graph."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ceiling_scout.kernels.ops.conv_bias_relu.filters import channels_last_filters
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import written_by
from ceiling_scout.optimizer.fx.nodes import named_arguments
from ceiling_scout.optimizer.fx.ops import graph_op

CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d"})
# They give the same values in any memory layout, and a new tensor unless told to work in place.
LAYOUT_BLIND = frozenset(
    {"conv2d", "conv_transpose2d", "batch_norm", "group_norm", "interpolate", "cat", "mean"}
    | {"max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d"}
    | {"relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "sigmoid", "tanh"}
    | {"hardtanh", "hardswish", "hardsigmoid", "add", "sub", "mul", "truediv", "iadd", "imul"}
)

_DEFAULTS = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def conv_arguments(node: Node) -> dict[str, Any]:
    return named_arguments(node, _DEFAULTS)


def pair(step: Any) -> list[Any]:
    values = list(step) if isinstance(step, list | tuple) else [step]
    return values * 2 if len(values) == 1 else values


def before_relayout(node: Node) -> Node:
    """What a copy that changes only the layout was made from."""
    is_copy = fx.op_name(node) == "contiguous" or node.target is turned_filters
    return node.all_input_nodes[0] if is_copy else node


@graph_op
def turned_filters(weight: Tensor) -> Tensor:
    return channels_last_filters(weight)


def is_channels_last(image: Tensor) -> bool:
    """Both strides count: an image of one pixel has either layout, and hands it on when it is enlarged."""
    return (fx.size_hint(image.stride(1)), fx.size_hint(image.stride(3))) == (1, fx.size_hint(image.shape[1]))


def writes_are_private(graph: Graph) -> bool:
    """Whether each write in place goes to a result that nothing else reads, so that copies can stand in for views."""
    return all(_is_private(target) for node in graph.nodes for target in written_by(node))


def _is_private(target: Node) -> bool:
    if target.op == "placeholder":
        return getattr(fx.example(target), "ndim", 0) == 0  # a count of batches
    return fx.called(target) in LAYOUT_BLIND | {"linear"} and len(target.users) == 1
