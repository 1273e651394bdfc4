"""Keep images channels-last from one convolution to the next, the layout in which tensor cores read them.

Parameters keep their own layout, and every op that could tell the difference gets the one it had.
"""

from typing import cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.layout import in_memory_order, views_if_laid_out_as, writable
from ceiling_scout.optimizer.fx.nodes import size_hint
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.patterns.convolutions import (
    LAYOUT_BLIND,
    before_relayout,
    turned_filters,
    writes_are_private,
)
from ceiling_scout.optimizer.remedy import Remedy


def channels_last(x: Node) -> Node:
    """A new node, where the graph is inserting."""
    return fx.call(x.graph, "contiguous", x, memory_format=torch.channels_last)


@graph_op
def join_channels(images: list[Tensor]) -> Tensor:
    """Torch's `cat` copies 16 bytes at a time only where it sees contiguous tensors."""
    return writable(torch.cat([image.permute(0, 2, 3, 1) for image in images], -1).permute(0, 3, 1, 2))


class ChannelsLast(Remedy):
    name = "channels-last"
    redraws = True  # dropout draws in the order of memory
    needs_gpu = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        if not writes_are_private(graph.graph):
            return
        restored: dict[Node, Node] = {}  # one copy for all readers, so that their views still share memory
        first_examples: dict[Node, Tensor] = {}  # of the results whose layout may have changed
        for node in list(graph.graph.nodes):
            if fx.called(node) == "size":
                continue
            changed = [source for source in node.all_input_nodes if source in first_examples]
            starts = fx.called(node) in ("conv2d", "conv_transpose2d") and _is_image(node) and len(node.args) >= 2
            if starts and (changed or not _is_channels_last(node)):
                _turn_operands(node)
                self.num_matches += 1
            elif changed and _read_as_rows(node):
                continue
            elif not (changed and _is_layout_blind(node) and _is_image(node)):
                for source in changed:
                    if source not in restored:
                        restored[source] = _laid_out_as(first_examples[source], source)
                    node.replace_input_with(source, restored[source])
                continue
            first_examples[node] = fx.example(node)
            node.meta["example_value"] = _example_now(node)
            if parts := _channels_joined_by(node):
                node.target, node.args, node.kwargs = join_channels, (parts,), {}

    def summary(self) -> str | None:
        return f"{self.num_matches} convolutions run channels-last" if self.num_matches else None


def _turn_operands(conv: Node) -> None:
    given, weight = cast(tuple[Node, Node], conv.args[:2])
    with inserting_for(conv):
        image = channels_last(before_relayout(given))
        conv.args = (image, fx.call(conv.graph, turned_filters, weight), *conv.args[2:])
    if not given.users:
        fx.remove([given])


def _channels_joined_by(node: Node) -> list[Node]:
    if node.target is not torch.cat or set(node.kwargs) - {"tensors", "dim"}:
        return []
    parts, dim = fx.named_arguments(node, {"tensors": None, "dim": 0}).values()
    are_images = isinstance(parts, list | tuple) and all(_is_image(part) and _is_channels_last(part) for part in parts)
    return list(parts) if are_images and dim in (1, -3) and not fx.example(node).requires_grad else []


def _read_as_rows(node: Node) -> bool:
    """If the node turns an image into rows of channels, whose readers cannot tell: give it the image as it lies."""
    if fx.op_name(node) not in ("permute", "flatten", "view", "reshape") or not node.args:
        return False
    source = cast(Node, node.args[0])
    with inserting_for(node):
        image = channels_last(source)
    image.meta["example_value"], turned = fx.example(node), fx.example(image)  # so that its views are known as such
    node.replace_input_with(source, image)
    views = views_if_laid_out_as(image, turned) or {}
    reads = [(view, user) for view in views for user in view.users if user not in views]
    if views and all(views[view].is_contiguous() and _is_dense(user) for view, user in reads):
        for view, value in views.items():
            view.meta["example_value"] = value
        return True
    node.replace_input_with(image, source)
    fx.remove([image])
    return False


def _is_dense(node: Node) -> bool:
    return not isinstance(fx.example(node), Tensor) or fx.example(node).is_contiguous()


def _laid_out_as(first: Tensor, source: Node) -> Node:
    order = sorted(range(4), key=lambda dim: -size_hint(first.stride()[dim]))
    with inserting_for(source, before=source.next):  # in the autograd mode that holds there
        copy = fx.call(source.graph, in_memory_order, source, order)
    copy.meta["example_value"] = first
    return copy


def _is_layout_blind(node: Node) -> bool:
    return fx.called(node) in LAYOUT_BLIND or fx.before_autocast(node) is not node


def _is_image(node: Node) -> bool:
    return fx.is_float_tensor(node) and fx.example(node).ndim == 4


def _is_channels_last(node: Node) -> bool:
    return size_hint(fx.example(node).stride(1)) == 1


def _example_now(node: Node) -> Tensor:
    """Most ops hand on their input's layout. Only speed depends on this guess."""
    inputs: list[Node] = []
    map_arg(node.args, inputs.append)
    first = fx.example(node)
    if "conv" not in fx.called(node) and not any(_is_image(each) and _is_channels_last(each) for each in inputs):
        return first
    with first.fake_mode:
        return torch.empty_like(first, memory_format=torch.channels_last, requires_grad=first.requires_grad)


REMEDY = ChannelsLast
