"""In inference, add a convolution's bias and residual and apply its ReLU as it writes the result, or in one pass."""

from typing import Any

from torch.fx import GraphModule, Node

from ceiling_scout.compat.torch import require_symbols
from ceiling_scout.kernels.ops.conv_bias_relu.op import conv_add, conv_relu, is_linear_layer
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import no_side_effects_between
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.passes._fused_gemm import convolution_wins, plain_kernel_wins
from ceiling_scout.optimizer.passes.channels_last import channels_last
from ceiling_scout.optimizer.patterns.convolutions import conv_arguments, is_channels_last, pair
from ceiling_scout.optimizer.remedy import Remedy


class ConvEpilogue(Remedy):
    name = "conv-epilogue"
    needs_gpu = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for conv in [node for node in graph.graph.nodes if fx.called(node) == "conv2d"]:
            following, residual = _epilogue(conv)
            x, weight, bias, *steps, groups = conv_arguments(conv).values()
            end = [conv, *following][-1]
            has_relu = fx.called(end) == "relu"
            if not _is_plain(conv, [x, weight, bias, residual, end], steps):
                continue
            saves_a_pass = bias and not self.before_a_compiler  # which fuses the adds into their readers
            if not (has_relu or self._kernel_wins(conv, residual is not None) or saves_a_pass):
                continue
            with inserting_for(end):
                x, weight, residual = (node and channels_last(node) for node in (x, weight, residual))
                op = conv_relu if has_relu else conv_add
                fused = fx.call(graph, op, x, weight, bias, residual, *map(pair, steps), groups)
            end.replace_all_uses_with(fused)
            fx.remove([conv, *following])
            self.num_matches += 1

    def _kernel_wins(self, conv: Node, adds_residual: bool) -> bool:
        """At the sizes that were traced. If so, our GEMM is built now."""
        x, weight, bias, *steps, groups = conv_arguments(conv).values()
        image, filters = fx.example(x), fx.example(weight)
        geometry: Any = (*map(pair, steps), groups)
        if is_linear_layer(filters, adds_residual, geometry):
            return bool(bias) and plain_kernel_wins(self, image.permute(0, 2, 3, 1), fx.size_hint(filters.shape[0]))
        return convolution_wins(self, image, filters.shape, geometry, bool(bias) + adds_residual)

    def summary(self) -> str | None:
        return f"{self.num_matches} convolutions apply their own bias, residual and ReLU" if self.num_matches else None


def _epilogue(conv: Node) -> tuple[list[Node], Node | None]:
    """The add and the ReLU that follow the convolution, if they do; and what is added."""
    add, residual = fx.only_user(conv), None
    if add and fx.called(add) in ("add", "iadd") and len(add.all_input_nodes) == len(add.args) == 2 and not add.kwargs:
        residual = next(node for node in add.all_input_nodes if node is not conv)
        writes_elsewhere = fx.called(add) == "iadd" and add.args[0] is residual
        if writes_elsewhere or not fx.is_float_tensor(residual) or fx.shape(residual) != fx.shape(conv):
            return [], None
    following = [add] if add and residual else []
    if (reader := fx.only_user([conv, *following][-1])) and fx.called(reader) == "relu":
        following.append(reader)
    in_a_row = all(
        no_side_effects_between(one.next, other) for one, other in zip([conv, *following], following, strict=False)
    )
    return (following, residual) if in_a_row else ([], None)


def _is_plain(conv: Node, others: list[Node | None], steps: list[Any]) -> bool:
    result, tensors = fx.example(conv), [fx.example(node) for node in others if node]
    return (
        fx.is_float_tensor(conv)
        and result.ndim == 4
        and all(tensor.dtype == result.dtype for tensor in tensors)
        and not tensors[-1].requires_grad
        and all(map(is_channels_last, (result, tensors[-1])))
        and all(isinstance(value, int) for step in steps for value in pair(step))
    )


require_symbols("addmm_activation")
REMEDY = ConvEpilogue
