"""Questions about the nodes of a Dynamo graph, which holds torch calls as the model spelled them."""

import functools
import operator
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ceiling_scout.compat.fx import is_erased, mark_sourceless
from ceiling_scout.compat.torch import (
    FakeTensor,
    FakeTensorMode,
    LazyGraphModule,
    OpOverload,
    OpOverloadPacket,
    enable_python_dispatcher,
    tree_leaves,
)
from ceiling_scout.optimizer.fx.fake_memo import FakeMemo, drops_nothing

CASTS = frozenset({"to", "type", "type_as", "float", "half", "bfloat16", "contiguous"})
# Only smooth ops may be probed: a clamp or a `where` could act on values that no probe happens to hold.
ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "addcmul"}
)
ROW_STATISTICS = frozenset({"mean", "sum", "var", "std", "norm", "linalg_vector_norm", "layer_norm", "rms_norm"})
CURVES = frozenset({"gelu", "silu", "relu", "tanh", "sigmoid", "erf"})


def called(node: Node) -> str:
    """The same name for `a + b`, `a.add(b)` and `torch.add(a, b)`; empty for a foreign call or a registered op."""
    if node.op == "call_method":
        return "abs" if node.target == "__abs__" else str(node.target)  # as some releases trace `abs(x)`
    is_torchs = package_of(node) in ("torch", operator.add.__module__)
    return getattr(node.target, "__name__", "") if is_torchs and not is_registered_op(node) else ""


def op_name(node: Node) -> str:
    """What is `called`, unless an option makes it write in place or round."""
    return "" if is_told_in_place(node) or "out" in node.kwargs or node.kwargs.get("rounding_mode") else called(node)


def package_of(node: Node) -> str:
    return (getattr(node.target, "__module__", None) or "").split(".")[0] if node.op == "call_function" else ""


def is_registered_op(node: Node) -> bool:
    return isinstance(node.target, OpOverload | OpOverloadPacket)


def is_our_op(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "ceiling_scout"


def is_told_in_place(node: Node) -> bool:
    names = node.target.__code__.co_varnames if isinstance(node.target, FunctionType) else ()
    return bool(node.kwargs.get("inplace") or dict(zip(names, node.args, strict=False)).get("inplace"))


def is_idle_dropout(node: Node) -> bool:
    """Whether it is switched off, or drops nothing. It then returns its input."""
    return drops_nothing(node.target, node.args, node.kwargs)


def is_transposing_attribute(node: Node) -> bool:
    return node.target is getattr and node.args[1] in ("T", "mT")


def is_lookup(node: Node) -> bool:
    """An embedding that leaves its weights alone, and whose gradient is dense and does not count the ids."""
    if node.target is not F.embedding:
        return False
    names = "input", "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"
    given = named_arguments(node, dict.fromkeys(names))
    return given["max_norm"] is None and not (given["scale_grad_by_freq"] or given["sparse"])


def example(node: Node) -> Any:
    """The fake tensor, or other value, that Dynamo worked out for the node."""
    return node.meta.get("example_value")


def stored_tensor(node: object) -> torch.Tensor | None:
    """The real parameter or buffer behind an input of the graph. Later calls may pass another of the same shape."""
    return node.meta.get("stored") if isinstance(node, Node) else None


def let_go_of_weights(*graphs: GraphModule) -> None:
    """Once nothing more is built from these. A weight that the user replaces must be freed."""
    for node in (node for graph in graphs for node in graph.graph.find_nodes(op="placeholder")):
        node.meta.pop("stored", None)


def before_autocast(node: Node) -> Node:
    return node.all_input_nodes[0] if node.meta.get("canonical") == "autocast" else node


def layer_of(node: Node) -> str:
    """The path of the innermost numbered module around the node's own, such as one of `layers`; empty if none."""
    *around, _ = [path for path, _ in node.meta.get("nn_module_stack", {}).values()] or [""]
    return next((path for path in reversed(around) if re.search(r"\W\d+\W*$", path)), "")


def put_in_module_of(old: Node, new: Node) -> None:
    new.meta.pop("nn_module_stack", None)
    if "nn_module_stack" in old.meta:
        new.meta["nn_module_stack"] = old.meta["nn_module_stack"]


def call(graph: Graph | GraphModule, target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Node:
    """Add a call where the graph is inserting, with an example and the next node's module. A method goes by name."""
    values, options = map_arg(args, example), map_arg(kwargs, example)
    mode = _fake_mode_of((values, options))
    # Without the Python dispatcher, some meta kernels refuse symbolic sizes.
    with mode or nullcontext(), _suppressing_guards(mode), enable_python_dispatcher():
        function = getattr(torch.Tensor, target) if isinstance(target, str) else target
        memo = vars(mode).setdefault("ceiling_scout_memo", FakeMemo()) if mode else FakeMemo()  # it ends with the mode
        value = memo(target, values, options, lambda: function(*values, **options))
    graph = graph.graph if isinstance(graph, GraphModule) else graph
    node = graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args, kwargs)
    node.meta["example_value"] = value
    put_in_module_of(node.next, node)
    return node


def add_input(graph: Graph, prefix: str, value: torch.Tensor) -> Node:
    """A new last input, with `value` as its example."""
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]):
        node = graph.placeholder(f"{prefix}_{len(inputs)}")
    node.meta["example_value"] = value
    mark_sourceless(node)
    return node


def no_guards(graph: GraphModule) -> AbstractContextManager[object]:
    """A rewrite may run after Dynamo has fixed its guards. So what it inserts must be right for any size."""
    return _suppressing_guards(_fake_mode_of([example(node) for node in graph.graph.find_nodes(op="placeholder")]))


def adds_no_guards(rewrite: Callable[[Any, GraphModule], None]) -> Callable[[Any, GraphModule], None]:
    """For a remedy's `rewrite`."""

    @functools.wraps(rewrite)
    def guardless(remedy: Any, graph: GraphModule) -> None:
        with no_guards(graph):
            rewrite(remedy, graph)

    return guardless


def _suppressing_guards(mode: FakeTensorMode | None) -> AbstractContextManager[object]:
    return mode.shape_env.suppress_guards() if mode and mode.shape_env else nullcontext()


def _fake_mode_of(values: object) -> FakeTensorMode | None:
    return next((leaf.fake_mode for leaf in tree_leaves(values) if isinstance(leaf, FakeTensor)), None)


def copy_of(graph: GraphModule) -> GraphModule:
    nodes = Graph()
    nodes.output(nodes.graph_copy(graph.graph, {}))
    return LazyGraphModule(graph, nodes)  # its Python is generated only if it runs


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_float_tensor(node: Node) -> bool:
    """A plain one, so not sparse, a subclass or under `torch.func`; and of 16 bits or more, since fewer quantize."""
    value = example(node)
    is_plain = isinstance(value, FakeTensor) and value.layout == torch.strided and not value.is_nested
    return is_plain and value.is_floating_point() and value.element_size() > 1


def share_memory(results: Any, tensor: torch.Tensor) -> bool:
    memory = tensor.untyped_storage()
    dense = (each for each in tree_leaves(results) if isinstance(each, FakeTensor) and each.layout == torch.strided)
    return any(each.untyped_storage() is memory for each in dense)


def shape(node: Node) -> tuple[int | str, ...]:
    """Sizes that may still vary are given by name, since comparing them would add a guard."""
    return tuple(int(name) if name.isdigit() else name for name in map(str, example(node).shape))


def remove(nodes: Iterable[Node]) -> None:
    """With the casts and transposes that `canonicalize` made for them alone."""
    sources = set[Node]()
    for node in sorted(nodes, reverse=True):
        sources.update(node.all_input_nodes)
        node.graph.erase_node(node)
    for source in sources:
        if "canonical" in source.meta and not source.users and not is_erased(source):
            remove([source])


def named_arguments(node: Node, defaults: dict[str, Any]) -> dict[str, Any]:
    """`defaults` lists the call's parameters in order."""
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def size_hint(size: int | torch.SymInt) -> int:
    """A size as it was when traced. It adds no guard, so it may only choose between routes that are both right."""
    return size if isinstance(size, int) else size.node.hint or 0
