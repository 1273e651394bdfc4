"""What follows the core. Its end, such as a pooler and a loss, has no length in any size: a CUDA graph can take it."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.padding.subgraphs import Part
from ceiling_scout.optimizer.remedy import Build


class Epilogue:
    """As a `Part`. `batch` is the size of the batch, which seldom changes."""

    def __init__(
        self, flat: GraphModule, results: Sequence[Any], given: Collection[Node], effects: Collection[Node], batch: Any
    ) -> None:
        whole, head = Part(flat, results, given, effects), set[Node]()
        for node in () if effects else sorted(whole.nodes, reverse=True):
            is_last = all(user in head for user in node.users if user in whole.nodes)
            if is_last and all(_has_no_length(each, batch) for each in (node, *node.all_input_nodes)):
                head.add(node)
        self.inputs, self._results = whole.inputs, results
        self._from_head = [node for node in sorted(head) if node in results]
        self._head = Part(flat, self._from_head, {*given, *whole.nodes - head})
        wanted = {*self._head.inputs, *(each for each in results if isinstance(each, Node))}
        self._from_rest = sorted(wanted & whole.nodes - head)
        self._rest = Part(flat, self._from_rest, given, effects)

    def build(self, build: Build) -> None:
        if self._from_head and not self._head.module.meta.get("is_head"):
            self._head.module.meta["is_head"] = True
            for copy, node in zip(self._head.module.graph.find_nodes(op="placeholder"), self._head.inputs, strict=True):
                copy.meta |= {} if (stored := fx.stored_tensor(node)) is None else {"stored": stored}
            self._head.run = build(self._head.module)

    def __call__(self, values: dict[Node, Any]) -> list[Any]:
        values.update(zip(self._from_rest, self._rest(values), strict=True))
        values.update(zip(self._from_head, self._head(values), strict=True))
        return [values[each] if isinstance(each, Node) else each for each in self._results]


def _has_no_length(node: Node, batch: Any) -> bool:
    value = fx.example(node)
    if node.op == "get_attr" or isinstance(value, tuple | list):  # a CUDA graph takes its tensors one by one
        return False
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not any(_varies(size, batch) for size in value.shape)
    return not _varies(value, batch)


def _varies(size: Any, batch: Any) -> bool:
    is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbolic and not size.node.expr.free_symbols <= {batch}
