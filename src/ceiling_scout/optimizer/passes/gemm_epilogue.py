"""Let cuBLASLt apply a 16-bit layer's GELU or ReLU as it writes the result. It has no backward, so inference only.

Its epilogue can also add to a result, which spares a layer the concatenation of its inputs.
"""

import math

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout import catalog
from ceiling_scout.compat.torch import addmm_activation
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_replaceable, no_side_effects_between
from ceiling_scout.optimizer.fx.layout import writable
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.patterns.activations import activations_after
from ceiling_scout.optimizer.remedy import Remedy

MIN_CONCATENATED = 2**23  # values; the copy of fewer costs no more than a second launch


@graph_op
def linear_with_epilogue(x: Tensor, weight: Tensor, bias: Tensor, gelu: bool) -> Tensor:
    rows = addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.t(), use_gelu=gelu)
    return writable(rows.view(*x.shape[:-1], weight.shape[0]))


@graph_op
def linear_of_two(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear(torch.cat([first, second], -1), weight, bias)`."""
    width = first.shape[-1]
    rows = torch.addmm(bias, first.reshape(-1, width), weight[:, :width].t())
    rows = rows.addmm_(second.reshape(-1, second.shape[-1]), weight[:, width:].t())
    return writable(rows.view(*first.shape[:-1], weight.shape[0]))


class GemmEpilogue(Remedy):
    name = "gemm-epilogue"
    needs_gpu = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for linear in filter(_takes_an_epilogue, list(graph.graph.nodes)):
            for name, nodes in activations_after(linear):
                stretch, end = [linear, *nodes], nodes[-1]
                is_alike = fx.example(linear).dtype == fx.example(end).dtype and fx.example(end).is_contiguous()
                if (
                    catalog.has_library_epilogue(name, fx.example(end).dtype)
                    and is_alike
                    and is_replaceable(linear, stretch)
                ):
                    with inserting_for(end):
                        substitute(end, fx.call(graph, linear_with_epilogue, *linear.args, name != "relu"))
                    fx.remove(stretch)
                    self.num_matches += 1
                    break
            else:
                self.num_matches += _split(linear)

    def summary(self) -> str | None:
        return f"cuBLASLt applies an activation or a sum inside {self.num_matches} GEMMs" if self.num_matches else None


def _split(linear: Node) -> bool:
    """Where the result, which is then written twice, is much narrower than the input that is no longer copied."""
    cat, weight, bias = linear.all_input_nodes
    if fx.op_name(cat) not in ("cat", "concat") or not fx.only_user(cat) or not no_side_effects_between(cat, linear):
        return False
    parts, dim = list(fx.named_arguments(cat, {"tensors": None, "dim": 0}).values())[:2]
    *rows, width = map(fx.size_hint, fx.example(cat).shape)
    fits = (
        isinstance(parts, list | tuple)
        and len(parts) == 2
        and dim in (-1, len(rows))
        and all(fx.is_float_tensor(part) and fx.example(part).dtype == fx.example(cat).dtype for part in parts)
        and all(
            len(fx.shape(part)) > 1 and catalog.is_aligned(fx.size_hint(fx.example(part).shape[-1])) for part in parts
        )
        and width >= 2 * fx.size_hint(fx.example(linear).shape[-1])
        and math.prod(rows) * width >= MIN_CONCATENATED
    )
    if fits:
        with inserting_for(linear):
            substitute(linear, fx.call(linear.graph, linear_of_two, *parts, weight, bias))
        fx.remove([linear, cat])
    return fits


def _takes_an_epilogue(node: Node) -> bool:
    operands = [arg for arg in node.args if isinstance(arg, Node) and fx.is_float_tensor(arg)]
    return (
        node.target is torch.nn.functional.linear
        and len(operands) == len(node.args) == 3
        and [len(fx.shape(operand)) for operand in operands[1:]] == [2, 1]
        and catalog.LIBRARY_EPILOGUE.accepts(fx.example(node).dtype)
        and not fx.example(node).requires_grad
    )


REMEDY = GemmEpilogue
