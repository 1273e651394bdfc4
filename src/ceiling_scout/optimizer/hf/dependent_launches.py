"""Makes dependent launches of the sums, gates and norms that no layer of a decode step has taken in.

A plain launch waits for all before it, and until it ends the next layer cannot fetch its weights.
"""

import operator
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from ceiling_scout.kernels.ops.gemv.op import MAX_WIDTH, add_or_gate, decode_norm
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.kernels.runtime.library import needs_grad
from ceiling_scout.optimizer.passes._few_rows import few_rows_linear
from ceiling_scout.optimizer.passes.fused_norm import add_norm
from ceiling_scout.optimizer.passes.gated_act import activate_gate


def launch_as_dependents(graph: GraphModule) -> None:
    """For a graph that no pass or compiler will see again."""
    is_among_layers = False
    for node in graph.graph.nodes:
        is_among_layers |= node.target is few_rows_linear
        if is_among_layers and node.target in _TWINS and not node.kwargs:
            node.target = _TWINS[node.target]


def dependent_add(a: Any, b: Any) -> Any:
    return add_or_gate(a, b, "") if _are_alike(a, b) else a + b


def dependent_gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return add_or_gate(gate, up, activation) if _are_alike(gate, up) else activate_gate(gate, up, activation)


def dependent_norm(*args: Any) -> list[Tensor]:
    x, residual, weight, bias, eps, rms, activation, keep_sum, dtype = args
    is_plain = residual is None and not activation and not keep_sum and dtype == x.dtype and x.shape[-1] <= MAX_WIDTH
    if not (is_plain and _are_dense(x, weight, bias)):
        return add_norm(*args)
    return [decode_norm(x, "rms" if rms else "layer", weight, bias, eps)]


def _are_alike(a: Any, b: Any) -> bool:
    are_tensors = type(a) is Tensor and type(b) is Tensor
    return are_tensors and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and _are_dense(a, b)


def _are_dense(*tensors: Tensor | None) -> bool:
    is_dense = all(each is None or each.is_contiguous() for each in tensors)
    return is_dense and can_launch(*tensors) and not needs_grad(*tensors)


_TWINS: dict[Any, Any] = {operator.add: dependent_add, activate_gate: dependent_gate, add_norm: dependent_norm}
