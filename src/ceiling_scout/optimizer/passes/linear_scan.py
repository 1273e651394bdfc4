"""Run each Mamba-2 scan and gated delta rule as our kernels, which update a cache's state in place."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ceiling_scout.compat.torch import tree_leaves
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import has_no_external_users, no_side_effects_between
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.passes._whole_call_remedy import WholeCallRemedy
from ceiling_scout.optimizer.patterns.activations import is_cast
from ceiling_scout.optimizer.patterns.recurrences import scan, scan_


class LinearScan(WholeCallRemedy):
    name = "linear-scan"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        super().rewrite(graph)
        for node in [node for node in graph.graph.nodes if node.target in (scan, scan_)]:
            _share_heads(node)
            if node.args[0] is not None and not any(each.requires_grad for each in tree_leaves(fx.example(node))):
                (_write_in_place if node.target is scan else _skip_the_clone)(node)
        for node in [node for node in graph.graph.nodes if node.target is scan_]:
            _take_the_gates(node)

    def summary(self) -> str | None:
        return f"our Mamba-2 and delta rule kernels run {self.num_matches} scans" if self.num_matches else None


def _share_heads(node: Node) -> None:
    """The kernels give a head of q and k to several of v, so they need not be repeated."""
    state, q, k, *rest = node.args
    repeats: list[Any] = [q, k]
    if not all(fx.op_name(each) == "repeat_interleave" and no_side_effects_between(each, node) for each in repeats):
        return
    given = [fx.named_arguments(each, dict.fromkeys(("input", "repeats", "dim"))) for each in repeats]
    count = given[0]["repeats"]
    if type(count) is int and all(each["repeats"] == count and each["dim"] in (2, -2) for each in given):
        node.args = (state, given[0]["input"], given[1]["input"], *rest)
        fx.remove({each for each in repeats if not each.users})


def _take_the_gates(node: Node) -> None:
    """A delta rule's `g = rate * softplus(a + bias)` and `beta = sigmoid(b)`, which for one token are all launch."""
    args: Any = node.args
    state, q, k, v, g, beta, *_ = args
    if beta is None or fx.op_name(beta) != "sigmoid" or fx.shape(v)[1] != 1:
        return
    curve, rate = _with_a_vector(g, "mul")
    if curve is None or curve.target is not F.softplus or len(curve.args) != 1 or curve.kwargs:
        return
    total, b = curve.all_input_nodes[0], beta.all_input_nodes[0]
    a, bias = _with_a_vector(total, "add")
    if a is None or not fx.is_float_tensor(b):
        return
    nodes = [total, curve, g, beta]
    if is_cast(a) and fx.example(a).dtype == torch.float32 and len(a.users) == 1:
        a, nodes = a.all_input_nodes[0], [a, *nodes]
    if has_no_external_users([*nodes, node]) and no_side_effects_between(min(nodes), node):
        (scale, eps), dtype = args[9:11], args[-1]
        node.args = (state, q, k, v, a, b, rate, bias, None, scale, eps, True, -math.inf, math.inf, dtype)
        fx.remove(nodes)


def _with_a_vector(node: Node, op: str) -> tuple[Node, Node] | tuple[None, None]:
    """The op's operands, if one is shaped as its result and the other has a value for each head."""
    operands = node.all_input_nodes
    if fx.op_name(node) == op and not node.kwargs and len(operands) == 2 and all(map(fx.is_float_tensor, operands)):
        for full, vector in operands, reversed(operands):
            if (fx.shape(full), fx.shape(vector)) == (fx.shape(node), fx.shape(node)[-1:]):
                return full, vector
    return None, None


def _write_in_place(node: Node) -> None:
    """For `out, final = scan(state, ...)` and then `state.copy_(final)`."""
    parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    state: Any = node.args[0]
    if len(node.users) == 2 and (copy := _copy_back(parts[1], state, node)):
        with inserting_for(parts[0], before=node):
            out = fx.call(node.graph, scan_, *node.args)
        out.meta["example_value"] = fx.example(parts[0])
        parts[0].replace_all_uses_with(out)
        copy.replace_all_uses_with(state)
        fx.remove([node, *parts.values(), copy])


def _skip_the_clone(node: Node) -> None:
    """For `scratch = state.clone()`, `scan_(scratch, ...)` and then `state.copy_(scratch)`."""
    scratch: Any = node.args[0]
    if fx.op_name(scratch) == "clone" and no_side_effects_between(scratch, node):
        state = scratch.all_input_nodes[0]
        if copy := _copy_back(scratch, state, node):
            node.replace_input_with(scratch, state)
            copy.replace_all_uses_with(state)
            fx.remove([scratch, copy])


def _copy_back(result: Node, state: Node, scan_node: Node) -> Node | None:
    """The result's one reader, if that copies it to `state`, and nothing could tell if that were done by the scan."""
    readers, value = [user for user in result.users if user is not scan_node], fx.example(state)
    if len(readers) != 1 or fx.called(copy := readers[0]) != "copy_" or copy.args != (state, result):
        return None
    if copy < scan_node or not no_side_effects_between(scan_node.next, copy):
        return None
    read, node = [each for each in scan_node.all_input_nodes if each is not state], scan_node
    while (node := node.next) is not copy:
        read += node.all_input_nodes
    return None if fx.share_memory([fx.example(each) for each in read], value) else copy


REMEDY = LinearScan
