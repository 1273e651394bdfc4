"""Run each Mamba-2 scan and gated delta rule as our kernels, which update a cache's state in place."""

import operator
from typing import Any

from torch.fx import GraphModule, Node

from ceiling_scout.compat.torch import tree_leaves
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import no_side_effects_between
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.passes._whole_call_remedy import WholeCallRemedy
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
