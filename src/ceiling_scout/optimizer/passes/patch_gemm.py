"""Run a patch embedding as one GEMM. With three channels, cuDNN pads the image and takes a slow kernel."""

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import no_side_effects_between
from ceiling_scout.optimizer.fx.layout import writable
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.patterns.convolutions import before_relayout, conv_arguments, pair
from ceiling_scout.optimizer.remedy import Remedy


@graph_op
def embed_patches(image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (height, width), (rows, columns) = weight.shape[2:], image.shape[2:]
    whole = image[:, :, : rows // height * height, : columns // width * width]
    patches = whole.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 1, 3, 5).flatten(3)
    filters = weight.flatten(1)
    if not catalog.is_aligned(filters.shape[1]):
        more = catalog.padded_size(filters.shape[1]) - filters.shape[1]
        patches, filters = F.pad(patches, (0, more)), F.pad(filters, (0, more))
    return writable(F.linear(patches, filters, bias).permute(0, 3, 1, 2))


class PatchGemm(Remedy):
    name = "patch-gemm"
    needs_gpu = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for conv in [node for node in graph.graph.nodes if fx.op_name(node) == "conv2d" and _cuts_patches(node)]:
            given = conv_arguments(conv)
            copies = [given["input"], given["weight"]]
            sources = [before_relayout(each) if no_side_effects_between(each, conv) else each for each in copies]
            with inserting_for(conv):
                substitute(conv, fx.call(graph, embed_patches, *sources, given["bias"]))
            fx.remove([conv, *(each for each in copies if each not in sources and list(each.users) == [conv])])
            self.num_matches += 1

    def summary(self) -> str | None:
        return "the patch embedding runs as one GEMM" if self.num_matches else None


def _cuts_patches(conv: Node) -> bool:
    image, weight, _, stride, padding, dilation, groups = conv_arguments(conv).values()
    if not all(fx.is_float_tensor(each) and len(fx.shape(each)) == 4 for each in (image, weight)):
        return False
    _, channels, *size = fx.shape(weight)
    return (
        all(isinstance(each, int) for each in fx.shape(weight))
        and catalog.PATCH_EMBEDDING.accepts(fx.example(conv).dtype, width=int(channels))
        and pair(stride) == size != [1, 1]
        and (pair(padding) in ([0, 0], ["valid"] * 2), pair(dilation), groups) == (True, [1, 1], 1)
    )


REMEDY = PatchGemm
