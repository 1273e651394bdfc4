"""Run each linear layer and its activation as one GEMM of ours, where that should beat the library."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.torch import require_symbols
from ceiling_scout.kernels.common.kept_casts import cast_weight
from ceiling_scout.kernels.ops.gemm_epilogue.op import linear_act
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, has_no_external_users, no_side_effects_between
from ceiling_scout.optimizer.fx.layout import writable
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.passes._fused_gemm import FusedGemmRemedy
from ceiling_scout.optimizer.patterns.activations import activations_after
from ceiling_scout.optimizer.patterns.linear import match_linear


@graph_op
def activated_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype, activation: str
) -> Tensor:
    weight = cast_weight(weight.T, dtype) if transposed else weight
    with torch.autocast(x.device.type, dtype):
        return writable(linear_act(x, weight.contiguous(), bias, activation))  # type: ignore[arg-type]


class LinearAct(FusedGemmRemedy):
    name = "linear-act"
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in list(graph.graph.nodes):
            if not (layer := match_linear(node)) or not can_keep_for_backward(layer.x, node):
                continue
            views = _views_after(node)
            for activation, nodes in activations_after([node, *views][-1]):
                end = nodes[-1]
                if _can_move_up([node, *views], nodes) and self.kernel_wins(node, layer, end, activation, gated=False):
                    with inserting_for(node):
                        fused = fx.call(graph, activated_layer, *layer, fx.example(node).dtype, activation)
                    fused.meta["example_value"] = fx.example(node)  # the examples of its views share that memory
                    node.replace_all_uses_with(fused)
                    end.replace_all_uses_with([fused, *views][-1])
                    fx.remove([node, *nodes])
                    self.num_matches += 1
                    break

    def summary(self) -> str | None:
        return f"our GEMM applies the activation in {self.num_matches} places" if self.num_matches else None


def _views_after(node: Node) -> list[Node]:
    """As where a layer flattens its batch for `addmm`, and then restores it."""
    user = next(iter(node.users), None)
    if user is None or fx.op_name(user) not in ("view", "reshape") or fx.example(user).dtype != fx.example(node).dtype:
        return []
    return [user, *_views_after(user)]


def _can_move_up(linear: list[Node], activation: list[Node]) -> bool:
    return (
        has_no_external_users([*linear, *activation])
        and no_side_effects_between(linear[0], activation[-1])
        and fx.shape(activation[-1]) == fx.shape(linear[-1])
        and all(fx.example(each).is_contiguous() for each in (linear[0], activation[-1]))
    )


require_symbols("addmm_activation")
REMEDY = LinearAct
