"""One spelling for each thing that passes look for. It is made of public torch calls, and adds no guard.

- A GEMM with one matrix is `F.linear(x, weight, bias)`.
- A norm over rows is `F.layer_norm` or `F.rms_norm`; GELU, SiLU and ReLU are one call each.
- Autocast's casts of a GEMM's, convolution's or attention's operands are nodes, and casts and factors that do nothing
  are gone.
"""

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ceiling_scout.compat.fx import is_erased
from ceiling_scout.compat.torch import OpOverloadPacket, log_api_usage_once
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_dead_after, is_ever_written, no_side_effects_between
from ceiling_scout.optimizer.fx.replace import cast, inserting_for, substitute
from ceiling_scout.optimizer.fx.written_out import collapse_activation, collapse_norms

_COMPARISONS = {f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")}  # as torch 2.11 spells them
_ATTRIBUTES: dict[object, str] = {torch.ops.aten.numpy_T: "T", torch.ops.aten.mT: "mT"}  # as torch 2.14 does
_SIZES = int, torch.Size, torch.SymInt, torch.SymBool
_DTYPE_CASTS = fx.CASTS - {"contiguous"}
_AUTOCAST = frozenset(
    {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"}
    | {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
)


def canonicalize(graph: GraphModule) -> None:
    """In place. A second call changes nothing. The body of a checkpoint is a graph of its own, and needs a call too."""
    casts: dict[object, Node] = {}
    steps = _respell, _drop_idle_cast, _drop_unit_factor, _as_linear, collapse_norms, collapse_activation, _out_of_place
    _drop_unused_sizes(graph)
    with fx.no_guards(graph):
        for step in (*steps, lambda node: _cast_operands(node, casts)):
            for node in list(graph.graph.nodes):
                if not is_erased(node):
                    step(node)
    graph.recompile()


def _drop_unused_sizes(graph: GraphModule) -> None:
    """A model's checks of symbolic shapes became guards. What is left of them would count as readers of its tensors."""
    for node in reversed(graph.graph.nodes):
        inputs = [fx.example(each) for each in node.all_input_nodes]
        is_on_sizes = bool(inputs) and all(isinstance(each, _SIZES) for each in inputs)
        if not node.users and (fx.called(node) == "size" or (is_on_sizes and fx.package_of(node) == "_operator")):
            fx.remove([node])


def _respell(node: Node) -> None:
    if node.target is log_api_usage_once:  # where `forward` makes a module; it would part two ops
        fx.remove([node])
    elif node.op == "call_method" and node.target in _COMPARISONS:
        node.target = str(node.target).strip("_")
    elif node.target is torch.ops.aten.sym_size.int:  # as Dynamo reads a size that it has found equal to another
        node.op, node.target = "call_method", "size"
    elif isinstance(node.target, OpOverloadPacket) and node.target in _ATTRIBUTES:
        node.target, node.args = getattr, (*node.args, _ATTRIBUTES[node.target])


def _cast_source(node: Node) -> Node | None:
    """The input of a call that changes nothing but, perhaps, a float dtype."""
    if fx.op_name(node) not in _DTYPE_CASTS or "memory_format" in node.kwargs or not fx.is_float_tensor(node):
        return None
    source = node.all_input_nodes[0]
    return source if fx.is_float_tensor(source) and fx.example(source).device == fx.example(node).device else None


def _drop_idle_cast(node: Node) -> None:
    source = _cast_source(node)
    if source and "canonical" not in node.meta and fx.share_memory(fx.example(node), fx.example(source)):
        node.replace_all_uses_with(source)
        fx.remove([node])


def _drop_unit_factor(node: Node) -> None:
    """On a new tensor that nothing else reads, and that autograd does not save."""
    if fx.op_name(node) not in ("mul", "div", "truediv") or node.kwargs or len(node.args) != 2:
        return
    source, factor = node.args
    if not (isinstance(source, Node) and type(factor) in (int, float) and factor == 1 and fx.is_float_tensor(source)):
        return
    is_private = is_dead_after(source) or (fx.op_name(source) == "add" and fx.only_user(source))
    if is_private and fx.example(source).requires_grad == fx.example(node).requires_grad:
        source.meta["example_value"] = fx.example(node)  # the examples of its views share that memory
        node.replace_all_uses_with(source)
        fx.remove([node])


def _as_linear(node: Node) -> None:
    name, args = fx.op_name(node), node.args
    if node.target is F.linear:
        node.args, node.kwargs = (
            tuple(fx.named_arguments(node, dict.fromkeys(("input", "weight", "bias"))).values()),
            {},
        )
        return
    if node.kwargs or (name, len(args)) not in (("addmm", 3), ("matmul", 2), ("mm", 2)):
        return
    if not all(isinstance(arg, Node) and fx.is_float_tensor(arg) for arg in args):
        return
    operands: list[Node] = list(args)  # type: ignore[arg-type]
    x, matrix, bias = *operands[-2:], operands[0] if name == "addmm" else None
    is_layer = len(fx.shape(x)) >= 2 and [type(size) for size in fx.shape(matrix)] == [int, int]
    if not is_layer or (bias and fx.shape(bias) != fx.shape(node)[-1:]):
        return
    is_transpose = fx.op_name(matrix) == "t" or fx.is_transposing_attribute(matrix)
    if is_transpose and no_side_effects_between(matrix, node):
        weight = matrix.all_input_nodes[0]
    else:
        with inserting_for(node):
            weight = fx.call(node.graph, "t", matrix)
        weight.meta["canonical"] = "transpose"
    node.op, node.target, node.args = "call_function", F.linear, (x, weight, bias)
    if not matrix.users:
        fx.remove([matrix])


def _out_of_place(node: Node) -> None:
    """An activation that overwrites a linear layer's result, which nothing else reads."""
    if node.target not in (F.relu, F.silu) or not fx.is_told_in_place(node):
        return
    if is_dead_after(x := node.all_input_nodes[0]) and no_side_effects_between(x, node):
        with inserting_for(node):
            substitute(node, fx.call(node.graph, node.target, x))
        fx.remove([node])


def _cast_operands(node: Node, casts: dict[object, Node]) -> None:
    """Only autocast lets these ops give a 16-bit result from operands of another dtype."""
    if fx.op_name(node) not in _AUTOCAST or not fx.is_float_tensor(node) or fx.example(node).element_size() != 2:
        return
    dtype, operands = fx.example(node).dtype, node.all_input_nodes
    if node.target is F.scaled_dot_product_attention:  # its mask may be of any dtype
        given = fx.named_arguments(node, dict.fromkeys(("query", "key", "value")))
        operands = list(dict.fromkeys(list(given.values())[:3]))
    for operand in operands:
        if not fx.is_float_tensor(operand) or not fx.shape(operand) or fx.example(operand).dtype == dtype:
            continue
        if operand.meta.get("canonical") == "transpose":
            with inserting_for(operand):
                narrowed = fx.call(node.graph, "t", _cast_once(operand.all_input_nodes[0], dtype, operand, casts))
            narrowed.meta["canonical"] = "transpose"
        else:
            narrowed = _cast_once(operand, dtype, node, casts)
        node.replace_input_with(operand, narrowed)
        if not operand.users:
            fx.remove([operand])


def _cast_once(tensor: Node, dtype: torch.dtype, reader: Node, casts: dict[object, Node]) -> Node:
    """Once in each layer, so that layers stay alike, and no gradient is a long sum in 16 bits."""
    source = _cast_source(tensor)
    is_round_trip = source and (fx.example(source).dtype, fx.example(tensor).dtype) == (dtype, torch.float32)
    if source and is_round_trip and no_side_effects_between(tensor, reader) and not is_ever_written(source):
        return source
    key = tensor, dtype, fx.layer_of(reader)
    if key not in casts or not no_side_effects_between(casts[key], reader):
        with inserting_for(reader):
            casts[key] = cast(tensor, dtype)
        casts[key].meta["canonical"] = "autocast"
    return casts[key]
