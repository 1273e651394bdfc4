"""Cut a graph into regions that are compiled apart, so that a repeated layer is compiled once.

In training a region also holds only nodes that reach the same outputs. AOTAutograd feeds zeros to an output that got
no gradient, where eager does not go down that branch at all; and zero times infinity is NaN.
"""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ceiling_scout.compat.torch import HigherOrderOperator, tree_leaves
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.checkpoints import is_checkpoint, with_real_checkpoints
from ceiling_scout.optimizer.remedy import Runnable

MIN_LAYER_OPS = 8  # smaller modules are better fused with their neighbours
MAX_DISTINCT_SHARE = 0.4  # of the graph's ops, or compiling by layers saves too little for the fusions that it costs
_INDEXED = re.compile(r".*?(\.\d+\b|\['?\d+'?\])")
_MODE_SWITCH = re.compile(
    r"_(set_|enter_|exit_|sdpa_kernel|backend_from)|set_autocast|autocast_(in|de)crement|clear_autocast"
)


@dataclass
class Region:
    graph: GraphModule
    symbolic_dims: list[list[int]]  # of each input
    key: Hashable  # equal for regions that one compiled function can serve


def by_regions(graph: GraphModule, compile_region: Callable[[Region], Runnable]) -> GraphModule:
    """The same computation, with a call in place of each region. What lies between them runs as it is."""
    runs = _cut(graph)
    outer, env = Graph(), dict[Node, Node]()
    for node in graph.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            env[node] = outer.node_copy(node)
    for run in runs:
        if _stays_outside(run[0]) or (len(runs) > 1 and sum(map(_weight, run)) < 2):
            env |= {node: env.setdefault(node, outer.node_copy(node, env.__getitem__)) for node in run}
            continue
        region, inputs, outputs = _extract(graph, run)
        given = (outer.call_function(_as_long_as, (env[node],)) if _is_length(node) else env[node] for node in inputs)
        call = outer.call_function(_named(compile_region(region)), tuple(given))
        env |= {node: outer.call_function(operator.getitem, (call, index)) for index, node in enumerate(outputs)}
    outer.node_copy(graph.graph.output_node(), env.__getitem__)
    return with_real_checkpoints(GraphModule(graph, outer))


def compiled_ops(graph: GraphModule) -> int:
    """How many a compiler would see."""
    return _distinct_ops(_cut(graph))


def _cut(graph: GraphModule) -> list[list[Node]]:
    body = [node for node in graph.graph.nodes if node.op.startswith("call")]
    runs = _runs(body, _layers(body), reached := _outputs_reached(graph))
    return _runs(body, {}, reached) if _distinct_ops(runs) > MAX_DISTINCT_SHARE * len(body) else runs


def _distinct_ops(runs: list[list[Node]]) -> int:
    return sum(map(len, {tuple(map(_signature, run)) for run in runs}))


def _named(run: Runnable) -> Runnable:
    def region(*args: Any) -> Any:  # FX needs a name to call it by
        return run(*args)

    return region


def _runs(body: list[Node], layers: dict[Node, str], reached: dict[Node, int]) -> list[list[Node]]:
    runs: list[list[Node]] = []
    run_of: dict[Node, list[Node]] = {}
    layer, outputs = None, 0  # of the last run
    for node in body:
        source: Any = node.args[0] if node.target is operator.getitem else None
        if node.all_input_nodes == [source] and source in run_of and not isinstance(fx.example(source), Tensor):
            run_of[node] = run_of[source]  # a tuple is taken apart where it is made
            run_of[node].append(node)
            continue
        own_layer, own_outputs = layers.get(node, layer), reached.get(node, 0)
        is_other_branch = bool(own_outputs and outputs and own_outputs != outputs)
        if not runs or _stays_outside(node) or _stays_outside(runs[-1][0]) or own_layer != layer or is_other_branch:
            runs.append([])
            outputs = 0
        layer, outputs = own_layer, own_outputs or outputs
        run_of[node] = runs[-1]
        runs[-1].append(node)
    return runs


def _layers(body: list[Node]) -> dict[Node, str]:
    """The outermost numbered module that each node was traced in, such as `layers.3`; empty for none."""
    layers = {}
    for node in body:
        paths = (_INDEXED.match(path) for path, _ in node.meta.get("nn_module_stack", {}).values())
        if is_checkpoint(node):
            layers[node] = node.name
        elif "nn_module_stack" in node.meta or "stack_trace" in node.meta:  # else a pass made it, among its kin
            layers[node] = next((match[0] for match in paths if match), "")
    sizes = Counter[str]()
    for node, layer in layers.items():
        sizes[layer] += _weight(node)
    return {node: layer if sizes[layer] >= MIN_LAYER_OPS else "" for node, layer in layers.items()}


def _outputs_reached(graph: GraphModule) -> dict[Node, int]:
    """For each node that needs a gradient, the outputs that give it one, as a bit mask."""
    results = graph.graph.output_node().all_input_nodes
    reached = {node: 1 << place for place, node in enumerate(results) if _needs_grad(node)}
    for node in reversed(graph.graph.nodes):
        for source in filter(_needs_grad, node.all_input_nodes if node in reached else ()):
            reached[source] = reached.get(source, 0) | reached[node]
    return reached


def _needs_grad(node: Node) -> bool:
    return any(isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(fx.example(node)))


def _weight(node: Node) -> int:
    return MIN_LAYER_OPS if is_checkpoint(node) else int(isinstance(fx.example(node), Tensor))


def _stays_outside(node: Node) -> bool:
    """Dynamo cannot trace its own higher-order ops again, nor half of a `with` block. It would unroll a whole call."""
    if hasattr(node.target, "whole_call"):
        return True
    is_higher_order = isinstance(node.target, HigherOrderOperator) and not is_checkpoint(node)
    return is_higher_order or bool(_MODE_SWITCH.match(getattr(node.target, "__name__", "")))


def _signature(node: Node) -> Hashable:
    return node.target, _description(fx.example(node))


def _description(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return str(value.shape), value.dtype, value.device, value.requires_grad
    return type(value).__name__


def _extract(root: GraphModule, run: list[Node]) -> tuple[Region, list[Node], list[Node]]:
    """Names are by position, so that like layers give the same code."""
    graph, inside, env = Graph(), set(run), dict[Node, Node]()
    needed = list(dict.fromkeys(each for node in run for each in node.all_input_nodes if each not in inside))
    bodies = {node: getattr(root, str(node.target)) for node in needed if _is_body(root, node)}
    # A size that came in as a number would be another symbol than that of the tensor it was read from.
    found_in = {
        str(size): (node, dim)
        for node in reversed(needed)
        for dim, size in enumerate(fx.example(node).shape if isinstance(fx.example(node), Tensor) else ())
    }
    sizes = {node: found_in[name] for node in needed if _is_size(node) and (name := str(fx.example(node))) in found_in}
    inputs = [node for node in needed if node not in sizes and node not in bodies]
    for index, node in enumerate(inputs):
        env[node] = graph.placeholder(f"input_{index}")
    for node in filter(_is_length, inputs):
        env[node] = graph.call_method("size", (env[node], 0))
    for node, (tensor, dim) in sizes.items():
        env[node] = graph.call_method("size", (env[tensor], dim))
    for index, node in enumerate(bodies):
        env[node] = graph.create_node("get_attr", f"body_{index}")
    for index, node in enumerate(run):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), env.__getitem__)
        env[node] = graph.create_node(node.op, node.target, args, kwargs, name=f"value_{index}")
    outputs = [node for node in run if not inside.issuperset(node.users)]
    graph.output(tuple(env[node] for node in outputs))
    attributes = {f"body_{index}": _renamed(body) for index, body in enumerate(bodies.values())}
    module = GraphModule(attributes, graph)
    examples = list(map(fx.example, inputs))
    targets = tuple(node.target for each in (module, *attributes.values()) for node in each.graph.nodes)
    key = module.code, *(body.code for body in attributes.values()), targets, tuple(map(_description, examples))
    dims = [[0] if _is_length(node) else _symbolic_dims(fx.example(node)) for node in inputs]
    return Region(module, dims, key), inputs, outputs


def _is_body(root: GraphModule, node: Node) -> bool:
    return node.op == "get_attr" and isinstance(getattr(root, str(node.target), None), GraphModule)


def _is_size(node: Node) -> bool:
    return isinstance(fx.example(node), torch.SymInt)


def _is_length(node: Node) -> bool:
    return _is_size(node) and bool(fx.example(node).node.expr.is_positive)


def _as_long_as(length: int) -> Tensor:
    """A number would be compiled for its first value, and then again. A size can be symbolic at once."""
    return torch.empty(length, 0, device="meta")


def _renamed(body: GraphModule) -> GraphModule:
    graph, env, count = Graph(), dict[Node, Node](), itertools.count()
    for node in body.graph.nodes:
        name = f"value_{next(count)}"
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), env.__getitem__)
        env[node] = graph.create_node(
            node.op, name if node.op == "placeholder" else node.target, args, kwargs, name=name
        )
    renamed = GraphModule(body, graph)
    renamed.meta.update(body.meta)
    return renamed


def _symbolic_dims(value: Any) -> list[int]:
    shape = value.shape if isinstance(value, Tensor) else ()
    return [dim for dim, size in enumerate(shape) if not str(size).isdigit()]
