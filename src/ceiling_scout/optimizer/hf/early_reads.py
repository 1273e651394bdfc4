"""Lets a decode step's kernels load weights, keys and values while the kernels before them still run.

Any number of earlier kernels may be in flight then, ours or a library's. So one fence goes ahead of the first layer,
and a kernel reads early only what was written before that fence and is not written after it.
"""

import torch
from torch.fx import GraphModule, Node

from ceiling_scout.compat.torch import tree_leaves
from ceiling_scout.kernels.common.pdl import pdl_fence
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import written_by
from ceiling_scout.optimizer.passes._few_rows import few_rows_linear
from ceiling_scout.optimizer.passes.decode_attention import ROTATE_STORE_ATTEND

# The places of the arguments that each op reads early.
_EARLY = {few_rows_linear: (1, 3), ROTATE_STORE_ATTEND: (1, 2, 3, 7, 8, 9, 10, 11)}
_VIEWS = fx.CASTS | {"getitem", "unsqueeze", "squeeze", "view", "expand", "transpose", "t", "permute", "detach"}


def allow_early_reads(graph: GraphModule) -> None:
    """For a graph that runs in its own order: no pass or compiler may follow."""
    readers = [node for node in graph.graph.nodes if node.target in _EARLY]
    if not readers:
        return
    device: torch.device = fx.example(readers[0].all_input_nodes[0]).device
    with graph.graph.inserting_before(readers[0]):
        fence = graph.graph.call_function(pdl_fence, (device,))
    writes = [(node, fx.example(each)) for node in graph.graph.nodes if node > fence for each in written_by(node)]
    for reader in readers:
        operands = [each for each in tree_leaves([reader.args[at] for at in _EARLY[reader.target]]) if each]
        written = [value for node, value in writes if node is not reader]
        if all(_is_made_before(each, fence) and not fx.share_memory(written, fx.example(each)) for each in operands):
            reader.update_kwarg("is_settled", True)


def _is_made_before(node: Node, fence: Node) -> bool:
    while node > fence and node.op != "placeholder":
        if fx.op_name(node) not in _VIEWS or not fx.share_memory(fx.example(node.all_input_nodes[0]), fx.example(node)):
            return False
        node = node.all_input_nodes[0]
    return True
