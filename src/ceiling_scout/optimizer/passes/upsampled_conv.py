"""In inference, convolve an image before it is enlarged by repeating its pixels, which spares 5/9 of the FLOPs."""

import math

from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.compat.fx import is_erased
from ceiling_scout.kernels.ops.conv_bias_relu.upsampled import STEPS, upsampled_conv
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import no_side_effects_between
from ceiling_scout.optimizer.fx.replace import cast, inserting_for, substitute
from ceiling_scout.optimizer.passes._fused_gemm import convolution_wins
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.activations import casts_after
from ceiling_scout.optimizer.patterns.convolutions import before_relayout, conv_arguments, is_channels_last, pair

MAX_FILTERS_PER_PIXEL = 2  # with fewer pixels, summing the filters takes as long as was saved
_INTERPOLATE = {"input": None, "size": None, "scale_factor": None, "mode": "nearest"}


class UpsampledConv(KernelRemedy):
    name = "upsampled-conv"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in [node for node in graph.graph.nodes if _doubles(node)]:
            nodes = [node, *casts_after(node)]  # autocast's, or a change of layout
            user = fx.only_user(nodes[-1])
            if user and _pays(user, nodes[-1]) and no_side_effects_between(node, user):
                filters, channels = fx.example(conv_arguments(user)["weight"]).shape[:2]
                image = _replace(nodes, user)
                convolution_wins(self, fx.example(image), (4 * filters, channels, 2, 2), STEPS, 0)  # builds it
                self.num_matches += 1

    def summary(self) -> str | None:
        return f"{self.num_matches} convolutions run before their image is enlarged" if self.num_matches else None


def _doubles(node: Node) -> bool:
    if fx.op_name(node) != "interpolate" or not fx.is_float_tensor(node) or len(fx.shape(node)) != 4:
        return False
    x, size, factor, mode = list(fx.named_arguments(node, _INTERPOLATE).values())[:4]
    is_twofold = pair(factor) == [2, 2] or pair(size) == [2 * side for side in fx.shape(x)[2:]]
    return is_twofold and mode in ("nearest", "nearest-exact")


def _pays(conv: Node, image: Node) -> bool:
    if fx.op_name(conv) != "conv2d":
        return False
    (x, weight, _, *steps, groups), result = conv_arguments(conv).values(), fx.example(conv)
    images, filters, height, width = map(fx.size_hint, result.shape)
    pixels, taps = images * height * width // 4, math.prod(map(fx.size_hint, fx.example(weight).shape[1:]))
    return (
        x is image
        and (*map(pair, steps), groups) == STEPS
        and fx.shape(weight)[2:] == (3, 3)
        and all(fx.is_float_tensor(each) and fx.example(each).dtype == result.dtype for each in conv.all_input_nodes)
        and can_launch(result)
        and is_channels_last(result)
        and not result.requires_grad
        and catalog.UPSAMPLED_CONV.accepts(rows=4 * pixels, width=taps, outputs=filters)
        and filters <= MAX_FILTERS_PER_PIXEL * pixels
    )


def _replace(enlarging: list[Node], conv: Node) -> Node:
    """Gives the small image."""
    x, (_, turned, bias, *_) = enlarging[0].all_input_nodes[0], conv_arguments(conv).values()
    weight = before_relayout(turned) if no_side_effects_between(turned, conv) else turned
    with inserting_for(conv):
        x = x if fx.example(x).dtype == fx.example(conv).dtype else cast(x, fx.example(conv).dtype)
        substitute(conv, fx.call(conv.graph, upsampled_conv, x, weight, bias))
    fx.remove([*enlarging, conv])
    if weight is not turned and not turned.users and not is_erased(turned):
        fx.remove([turned])
    return x


REMEDY = UpsampledConv
