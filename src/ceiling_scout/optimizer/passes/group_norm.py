"""In inference, run each channels-last GroupNorm as our kernel, with the per-channel adds before it and SiLU after."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.kernels.ops.group_norm.op import group_norm
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import no_side_effects_between
from ceiling_scout.optimizer.fx.layout import in_memory_order
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.activations import is_cast
from ceiling_scout.optimizer.patterns.convolutions import conv_arguments, is_channels_last

_DEFAULTS = {"input": None, "num_groups": None, "weight": None, "bias": None, "eps": 1e-5}


@graph_op
def group_norm_act(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, activation: str,
    conv_bias: Tensor | None, shift: Tensor | None, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    return group_norm(x, groups, weight, bias, eps, activation, conv_bias, shift, dtype)


class GroupNorm(KernelRemedy):
    name = "group-norm"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in [node for node in graph.graph.nodes if fx.op_name(node) == "group_norm"]:
            if _is_ours(node):
                _replace(node)
                self.num_matches += 1

    def summary(self) -> str | None:
        return f"our channels-last GroupNorm runs in {self.num_matches} places" if self.num_matches else None


def _is_ours(norm: Node) -> bool:
    x, groups, weight, bias, eps = list(fx.named_arguments(norm, _DEFAULTS).values())[:5]
    tensors = [node for node in (norm, x, weight, bias) if node]
    return (
        all(fx.is_float_tensor(node) and can_launch(fx.example(node)) for node in tensors)
        and not fx.example(norm).requires_grad
        and isinstance(groups, int)
        and isinstance(eps, float)
        and len(fx.shape(x)) == 4
        and is_channels_last(fx.example(x))
        and catalog.GROUP_NORM.accepts(width=fx.size_hint(fx.example(x).shape[1]))
    )


def _replace(norm: Node) -> None:
    given, groups, weight, bias, eps = list(fx.named_arguments(norm, _DEFAULTS).values())[:5]
    following, activation = _following(norm)
    x, shift = _before_shift(given, norm)
    end, conv_bias = (following or [norm])[-1], _take_bias(x, given, norm)
    with inserting_for(norm):
        operands = (x, groups, weight, bias, eps, activation, conv_bias, shift, fx.example(end).dtype)
        fused = fx.call(norm.graph, group_norm_act, *operands)
    if all(fx.op_name(user) == "conv2d" and is_channels_last(fx.example(user)) for user in end.users):
        end.replace_all_uses_with(fused)  # torch's GroupNorm gives NCHW on a GPU, which these would only turn back
    else:
        substitute(end, fused)
    fx.remove([norm, *following, *[given] * (shift is not None)])


def _following(norm: Node) -> tuple[list[Node], str]:
    """The run of sole readers that change only the dtype or layout, but for one activation; and its name."""
    nodes, activation = [norm], ""
    while (user := fx.only_user(nodes[-1])) and user.all_input_nodes == nodes[-1:] and fx.is_float_tensor(user):
        if fx.called(user) in ("silu", "relu") and not activation:
            activation = fx.called(user)
        elif not (is_cast(user) or user.target is in_memory_order or fx.is_idle_dropout(user)):
            break
        nodes.append(user)
    return nodes[1:], activation


def _before_shift(add: Node, norm: Node) -> tuple[Node, Node | None]:
    """The image, and the one value to a channel that is added to it, if any."""
    is_add = fx.op_name(add) == "add" and len(add.args) == len(add.all_input_nodes) == 2 and not add.kwargs
    if is_add and fx.only_user(add) and no_side_effects_between(add, norm):
        (images, channels, *_), operands = fx.shape(add), add.all_input_nodes
        for x, shift in (operands, operands[::-1]):
            are_ours = all(fx.is_float_tensor(each) and can_launch(fx.example(each)) for each in operands)
            is_shift = are_ours and fx.shape(shift) in ((images, channels, 1, 1), (1, channels, 1, 1))
            if is_shift and fx.shape(x) == fx.shape(add) and is_channels_last(fx.example(x)):
                return x, shift
    return add, None


def _take_bias(conv: Node, given: Node, norm: Node) -> Node | None:
    """From a convolution that only the norm reads: cuDNN leaves it to a pass of its own over the image."""
    is_internal = fx.op_name(conv) == "conv2d" and fx.only_user(conv) in (given, norm)
    if not (is_internal and (bias := conv_arguments(conv)["bias"]) and no_side_effects_between(conv, norm)):
        return None
    if "bias" in conv.kwargs:
        conv.update_kwarg("bias", None)
    else:
        conv.update_arg(2, None)
    return bias


REMEDY = GroupNorm
