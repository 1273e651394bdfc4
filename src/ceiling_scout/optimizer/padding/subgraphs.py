"""Cutting a part out of a graph, to run it alone."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ceiling_scout.compat.torch import OperatorBase, enter_autocast, exit_autocast, set_grad_enabled
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import written_by

_RANDOM = ("rand", "dropout", "bernoulli", "multinomial", "poisson", "gumbel", "rrelu", "attention")
_UPDATES_STATISTICS = ("batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant")


def is_mode_switch(node: Node) -> bool:
    return node.target in (set_grad_enabled, enter_autocast, exit_autocast)


def overrides_grad_mode(graph: Graph) -> bool:
    """Whether it turns autograd on, or leaves it off. What is moved in and out of it would then lose its gradient."""
    modes = [node.args[0] for node in graph.find_nodes(op="call_function", target=set_grad_enabled)]
    return not all(modes[-1:]) if torch.is_grad_enabled() else any(modes)


def is_pure(node: Node) -> bool:
    """Whether running it once more, or not at all, changes nothing but the random state."""
    if node.op in ("placeholder", "get_attr") or node.target is getattr:
        return True
    name, module = fx.op_name(node), getattr(node.target, "__module__", None) or ""
    if isinstance(node.target, OperatorBase) or module.startswith("torch.distributed"):
        return False
    is_symbolic = isinstance(fx.example(node), torch.SymInt | torch.SymFloat | torch.SymBool)
    is_plain = bool(name) and name[0] != "_" and name not in _UPDATES_STATISTICS
    return is_symbolic or (is_plain and not written_by(node))


def is_repeatable(node: Node) -> bool:
    name = fx.called(node)
    return is_pure(node) and name != "normal" and not any(word in name for word in _RANDOM)


def with_ancestors(nodes: Iterable[Node], given: Collection[Node] = ()) -> set[Node]:
    """The search stops short of the `given` nodes."""
    found, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and node not in given:
            found.add(node)
            waiting.extend(node.all_input_nodes)
    return found


def in_order_with_modes(graph: Graph, nodes: Collection[Node], grad_enabled: bool) -> list[Node]:
    """The nodes, and the switches of autocast and autograd that act on them. `grad_enabled` holds at the start."""
    ordered, at_start = list[Node](), grad_enabled
    switch: Node | None = None  # of autograd, not yet needed
    for node in graph.nodes:
        if node.target is set_grad_enabled:
            switch = node
        elif node.target is exit_autocast and ordered and ordered[-1] is node.args[0]:
            ordered.pop()
        elif node.target in (enter_autocast, exit_autocast):
            ordered.append(node)
        elif node in nodes:
            if switch and switch.args[0] != grad_enabled:
                ordered.append(switch)
                grad_enabled = not grad_enabled
            ordered.append(node)
    return [*ordered, switch] if switch and grad_enabled != at_start else ordered


class Part:
    """Computes `outputs`, and runs `effects`, from the graph's inputs and the values of the `given` nodes."""

    def __init__(
        self, root: GraphModule, outputs: Sequence[Any], given: Collection[Node] = (), effects: Iterable[Node] = (),
        edit: Callable[[Graph], None] = lambda _: None,
    ) -> None:  # fmt: skip
        needed = with_ancestors([*(each for each in outputs if isinstance(each, Node)), *effects], given)
        self.nodes = {node for node in needed if node.op != "placeholder"}
        read = {each for node in self.nodes for each in node.all_input_nodes}
        self.inputs = sorted((read | {each for each in outputs if isinstance(each, Node)}) - self.nodes)
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs}
        for node, placeholder in copies.items():
            placeholder.meta["example_value"] = fx.example(node)
        for node in in_order_with_modes(root.graph, self.nodes, torch.is_grad_enabled()):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[each] if isinstance(each, Node) else each for each in outputs))
        edit(graph)
        self.module = GraphModule(root, graph)
        self.run: Callable[..., tuple[Any, ...]] = self.module.forward

    def __call__(self, values: dict[Node, Any]) -> tuple[Any, ...]:
        return self.run(*map(values.__getitem__, self.inputs))


class Size:
    """Where a call's inputs give the value of a size."""

    def __init__(self, fixed: int | None, source: Node | None = None, dim: int | None = None) -> None:
        self._fixed, self._source, self._dim = fixed, source, dim

    @classmethod
    def find(cls, graph: Graph, size: int | str) -> "Size | None":
        if isinstance(size, int):
            return cls(size)
        for node in graph.find_nodes(op="placeholder"):
            if isinstance(fx.example(node), torch.SymInt) and str(fx.example(node)) == size:
                return cls(None, node)
            if isinstance(fx.example(node), torch.Tensor) and size in fx.shape(node):
                return cls(None, node, fx.shape(node).index(size))
        return None

    def of(self, values: dict[Node, Any]) -> Any:
        if self._source is None:
            return self._fixed
        return values[self._source] if self._dim is None else values[self._source].shape[self._dim]
