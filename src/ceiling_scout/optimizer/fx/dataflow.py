"""Which inputs and other outputs each output of a graph depends on, and what the graph does besides computing."""

import functools
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.torch import has_storage, set_grad_enabled, tree_leaves, version_of
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.checkpoints import is_checkpoint
from ceiling_scout.optimizer.fx.effects import written_by
from ceiling_scout.optimizer.fx.views import viewed_by

_SAMPLERS = re.compile(r"rand|normal_?$|gumbel|uniform|stochastic|fractional|multi_head_attention")  # beside aten's
_SHAPED_LIKE = ("to", "type_as", "view_as", "reshape_as", "expand_as")  # only their first argument has a gradient
_SDPA = dict.fromkeys(("query", "key", "value", "attn_mask", "dropout_p"))


@dataclass
class Output:
    reads: set[int]  # inputs, by position
    alias_of: int  # the first output that is the very same tensor
    trains: set[int]  # those of them that its gradient reaches
    upstream: list[int]  # outputs that its gradient passes through, by position
    view_of: int | None  # the nearest that it is a view of: a position among the inputs and then the outputs


class Dataflow:
    """Errs on the side of a dependence. Sets of inputs and outputs are bit masks while it walks the graph."""

    def __init__(self, graph: GraphModule) -> None:
        self._nodes = nodes = list(graph.graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        self.tensors = [index for index, node in enumerate(inputs) if isinstance(fx.example(node), Tensor)]
        self.trained = [index for index, node in enumerate(inputs) if _requires_grad(node)]
        self.switches_grad_on = any(node.target is set_grad_enabled for node in nodes)
        self.is_random = any(map(is_random, nodes))
        last_writes = {memory: node for node in nodes for memory in _memory_written_by(node)}
        counted = [index for index in self.tensors if version_of(fx.example(inputs[index]))]  # whichever op wrote
        self.written = sorted({*written_inputs(graph), *counted})
        first_with = {id(fx.example(node)): node for node in reversed(nodes)}  # an op may return its very input
        results = {
            place: first_with[id(fx.example(node))]
            for place, node in enumerate(tree_leaves(nodes[-1].args))
            if isinstance(node, Node) and isinstance(fx.example(node), Tensor)
        }
        own_bits: dict[Node, int] = {node: 1 << index for index, node in enumerate(inputs)}
        for place, node in results.items():
            own_bits[node] = own_bits.get(node, 0) | 1 << (len(inputs) + place)
        reads, grads = self._propagate(own_bits, for_gradients=False), self._propagate(own_bits, for_gradients=True)
        final_at = {  # an output that is written to takes its place in autograd's graph from the last write
            place: max([node, *(last_writes[memory] for memory in _memory(node) if memory in last_writes)])
            for place, node in results.items()
        }
        order = {place: (final_at[place], node, place) for place, node in results.items()}
        positions = {id(fx.example(node)): len(inputs) + place for place, node in reversed(results.items())}
        positions |= {id(fx.example(inputs[index])): index for index in self.trained}

        def view_of(node: Node) -> int | None:
            return next(
                (positions[key] for base in viewed_by(node) if (key := id(fx.example(base))) in positions), None
            )

        self.outputs = {
            place: Output(
                reads={index for index in range(len(inputs)) if reads[results[place]] >> index & 1},
                alias_of=min(other for other in results if results[other] is results[place]),
                trains={index for index in self.trained if grads[results[place]] >> index & 1},
                upstream=[
                    other
                    for other in results
                    if grads[results[place]] >> (len(inputs) + other) & 1 and order[other] < order[place]
                ],
                view_of=view_of(results[place]),
            )
            for place in sorted(results, key=order.__getitem__)
        }

    def _propagate(self, own_bits: dict[Node, int], *, for_gradients: bool) -> dict[Node, int]:
        masks: dict[Node, int] = {}
        by_writes: dict[Any, int] = {}

        def mask_now(node: Node) -> int:
            return _union([masks[node], *(by_writes.get(memory, 0) for memory in _memory(node) if by_writes)])

        for node in self._nodes:
            is_cut = isinstance(fx.example(node), int | torch.SymInt | torch.Size) or (
                for_gradients and _detaches(node)
            )
            sources = node.all_input_nodes[: 1 if for_gradients and fx.called(node) in _SHAPED_LIKE else None]
            masks[node] = own_bits.get(node, 0) | (0 if is_cut else _union(map(mask_now, sources)))
            for memory in _memory_written_by(node):
                by_writes[memory] = by_writes.get(memory, 0) | masks[node]
        return {node: mask_now(node) for node in own_bits}


def written_inputs(graph: GraphModule) -> list[int]:
    written = {memory for node in graph.graph.nodes for memory in _memory_written_by(node)}
    inputs = graph.graph.find_nodes(op="placeholder")
    return [index for index, node in enumerate(inputs) if not written.isdisjoint(_memory(node))]


def is_random(node: Node) -> bool:
    if node.op == "get_attr":
        body = getattr(node.graph.owning_module, str(node.target), None)
        return isinstance(body, GraphModule) and any(map(is_random, body.graph.nodes))
    name = _name(node)
    if name == "scaled_dot_product_attention":
        return bool(fx.named_arguments(node, _SDPA)["dropout_p"])
    if "dropout" in name:
        given = fx.named_arguments(node, {"input": None, "p": 0.5, "training": True})
        return bool(given["p"] and given["training"])
    if fx.is_registered_op(node) and not str(node.target).startswith(("aten.", "ceiling_scout.")):
        return True  # it may well be, and few libraries tag their ops
    return _is_sampler(name.partition(".")[0]) or _is_seeded(node.target)


@functools.cache
def _is_sampler(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if op is not None and hasattr(op, "overloads") else ()
    return bool(_SAMPLERS.search(name)) or any(_is_seeded(getattr(op, overload)) for overload in overloads)


def _is_seeded(op: object) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _requires_grad(node: Node) -> bool:
    return isinstance(value := fx.example(node), Tensor) and value.requires_grad


def _detaches(node: Node) -> bool:
    """Believed only of torch's own ops, and only at the very op where the gradient stops. No integer has one."""
    if isinstance(value := fx.example(node), Tensor) and not (value.is_floating_point() or value.is_complex()):
        return True
    is_plain = fx.called(node) not in ("", "getitem") and isinstance(value, Tensor)
    is_plain = is_plain and has_storage(value)  # under vmap no tensor says that it needs a gradient
    return is_plain and not _requires_grad(node) and any(map(_requires_grad, node.all_input_nodes))


def _memory(node: Node) -> list[Any]:
    tensors = (each for each in tree_leaves(fx.example(node)) if isinstance(each, Tensor))
    return [
        each.untyped_storage() if each.layout == torch.strided and has_storage(each) else id(each) for each in tensors
    ]


def _memory_written_by(node: Node) -> list[Any]:
    if not node.op.startswith("call"):
        return []
    written = written_by(node)
    if fx.is_registered_op(node):  # its first argument is only under suspicion
        written = [each for each in written if isinstance(fx.example(each), Tensor) and version_of(fx.example(each))]
    return [
        memory for each in (*written, *statistics_updated_by(node), *_written_in_body(node)) for memory in _memory(each)
    ]


def statistics_updated_by(node: Node) -> list[Node]:
    """No version counter sees these writes."""
    if fx.called(node) == "fused_moving_avg_obs_fake_quant":  # an observer's range, scale and zero point
        return node.all_input_nodes[3:]
    if fx.called(node) not in ("batch_norm", "instance_norm"):
        return []
    switch, default = ("training", False) if fx.called(node) == "batch_norm" else ("use_input_stats", True)
    updates = node.args[5] if len(node.args) > 5 else node.kwargs.get(switch, default)
    return [each for each in node.all_input_nodes[1:] if updates and not _requires_grad(each)]


def _written_in_body(node: Node) -> list[Node]:
    """For a checkpoint, whose first argument is its body."""
    if not is_checkpoint(node):
        return []
    getter, *given = tree_leaves(node.args)
    return [given[index] for index in written_inputs(getattr(node.graph.owning_module, getter.target))]


def rebinds_data(graph: GraphModule) -> bool:
    """Since torch 2.14, `weight.data = ...` leaves a trace in which the weight seems to need no gradient."""
    return any(_name(node).startswith("shallow_copy_data_") for node in graph.graph.nodes)


def detaches_in_place(graph: GraphModule) -> bool:
    """The tensor's example then seems to need no gradient for its earlier readers either."""
    return any(_name(node).startswith("detach_") for node in graph.graph.nodes)


def writes_in_checkpoints(graph: GraphModule) -> bool:
    return any(map(_written_in_body, graph.graph.nodes))
