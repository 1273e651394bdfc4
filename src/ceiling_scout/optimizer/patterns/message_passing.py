"""Find message passing: rows gathered along edges, perhaps weighted, and reduced into zeros. Also edge softmax."""

import operator
import sys
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_run_at_the_last, is_written

_SCATTER = ("input", "dim", "index", "src")
_PARAMETERS = {
    "index_add": ("input", "dim", "index", "source"),
    "scatter_add": _SCATTER,
    "scatter_reduce": (*_SCATTER, "reduce", "include_self"),
}
_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max"}
_MAX_EPSILON = 1e-8  # beside a softmax's sum, which is at least 1, float32 rounds this away


class Gather(NamedTuple):
    x: Node
    source: Node
    wraps: bool  # whether a negative source counts from the end


class Scatter(NamedTuple):
    values: Node
    target: Node  # one value an edge, perhaps with further dimensions of 1
    zeros: Node
    reduce: str
    nodes: list[Node]  # any expansion of the index, and the scatter


class MessagePassing(NamedTuple):
    gather: Gather
    scatter: Scatter
    weight: Node | None  # one value an edge, or an edge and head
    reduce: str
    messages: list[Node]  # the gather, unless others read it, and the product with the weight
    nodes: list[Node]  # those, the scatter's, and any division by the degree, in order


class EdgeSoftmax(NamedTuple):
    scores: Node
    scatter: Scatter  # of the exponentials
    nodes: list[Node]


def has_graph_layers(model: torch.nn.Module) -> bool:
    """PyG's each take the self-loops out by a mask. Traced whole, they can share that and its host sync."""
    layer = getattr(sys.modules.get("torch_geometric.nn"), "MessagePassing", ())
    return any(isinstance(module, layer) for module in model.modules())


def match_message_passing(node: Node) -> MessagePassing | None:
    if not (scatter := match_scatter(node)) or len(fx.shape(node)) < 2:
        return None
    rows, weight = _before_weight(scatter.values)
    if not (gather := _gathered(rows)):
        return None
    division = _division_by_degree(scatter)
    messages = list(dict.fromkeys((rows, scatter.values)))
    nodes = sorted([*messages, *scatter.nodes, *division])
    if not can_run_at_the_last(nodes) or is_written(rows):
        return None
    if weight is not None and not _is_internal(rows, nodes):  # attention scores may read it too
        messages.remove(rows)
        nodes.remove(rows)
    fits = (
        all(_is_internal(each, nodes) for each in messages)
        and all(map(fx.only_user, scatter.nodes[:-1]))
        and len({fx.example(each).device for each in (gather.x, gather.source, scatter.target, node)}) == 1
    )
    reduce = "mean" if division else scatter.reduce
    return MessagePassing(gather, scatter, weight, reduce, messages, nodes) if fits else None


def match_edge_softmax(node: Node) -> EdgeSoftmax | None:
    """`exp(scores - maximum[target]) / total[target]`, where both are scattered by that target."""
    if not (quotient := _operands(node, "div", "truediv")) or not (of_total := _gathered(quotient[1])):
        return None
    powers, total, nodes = quotient[0], of_total.x, [node, *quotient, of_total.x]
    if fx.op_name(total) == "add" and not total.kwargs and isinstance(epsilon := total.args[1], float):
        if not 0 <= epsilon <= _MAX_EPSILON:
            return None
        total = total.all_input_nodes[0]
    if fx.op_name(powers) != "exp" or not (difference := _operands(powers.all_input_nodes[0], "sub")):
        return None
    scores, of_maximum = difference[0], _gathered(difference[1])
    sums, maxima = match_scatter(total), of_maximum and match_scatter(of_maximum.x)
    if not (sums and of_maximum and maxima and (sums.reduce, maxima.reduce) == ("sum", "max")):
        return None
    detached = [maxima.values] if fx.op_name(maxima.values) == "detach" else []
    nodes = sorted({*nodes, *powers.all_input_nodes, difference[1], *detached, *sums.nodes, *maxima.nodes})
    fits = (
        sums.values is powers
        and (maxima.values.all_input_nodes[0] if detached else maxima.values) is scores
        and _are_same(sums.target, maxima.target, of_total.source, of_maximum.source)
        and all(fx.only_user(each.zeros) for each in (sums, maxima))
        and fx.shape(node) == fx.shape(scores)
        and all(_is_internal(each, nodes) for each in nodes[:-1])
        and all(set(each.users) <= set(nodes) for each in nodes if fx.shape(each) != fx.shape(scores))
        and len({(fx.example(each).dtype, fx.example(each).device) for each in (scores, powers, node)}) == 1
        and fx.example(sums.target).device == fx.example(node).device
        and can_run_at_the_last(nodes)
    )
    return EdgeSoftmax(scores, sums, nodes) if fits else None


def identity_of(index: Node) -> object:
    """Equal for indices that are sure to hold the same values, as when each layer takes `edge_index[0]` anew."""
    if is_written(index):
        return object()
    if index.target is operator.getitem and index.all_input_nodes == [index.args[0]]:
        return identity_of(index.all_input_nodes[0]), repr(index.args[1])
    return index


def reads_only_the_shape(user: Node, tensor: Node) -> bool:
    """Or its dtype and device."""
    if user.target is getattr:
        return user.args[1] == "shape"
    return fx.op_name(user) in ("size", "new_zeros", "new_ones", "new_empty") and user.args[0] is tensor


def _is_internal(node: Node, nodes: list[Node]) -> bool:
    return all(user in nodes or reads_only_the_shape(user, node) for user in node.users)


def _are_same(*indices: Node) -> bool:
    return len(set(map(identity_of, indices))) == 1


def _operands(node: Node, *names: str) -> Any:
    """The two float tensors that it takes, if it is one of these ops."""
    is_binary = fx.op_name(node) in names and len(node.args) == 2 and not node.kwargs
    return node.args if is_binary and all(isinstance(x, Node) and fx.is_float_tensor(x) for x in node.args) else None


def match_scatter(node: Node) -> Scatter | None:
    name = fx.op_name(node).removesuffix("_")
    if name not in _PARAMETERS or not fx.is_float_tensor(node) or not fx.shape(node):
        return None
    given = fx.named_arguments(node, dict.fromkeys(_PARAMETERS[name]))
    zeros, dim, index, values, *options = given.values()
    # The maximum and the mean must leave the zeros out, as ours do.
    reduce = _REDUCTIONS.get(options[0]) if name == "scatter_reduce" and options[1] is False else None
    reduce = reduce if name == "scatter_reduce" else "sum"
    rank = len(fx.shape(node))
    if not reduce or len(given) > len(_PARAMETERS[name]) or dim not in (0, -rank) or not _is_zeros(zeros, node):
        return None
    if not fx.is_float_tensor(values) or len(fx.shape(values)) != rank or fx.shape(values)[1:] != fx.shape(node)[1:]:
        return None
    shape = fx.shape(values)[: 1 if name == "index_add" else None]
    expansion = [index] if fx.op_name(index) in ("expand", "expand_as") else []
    target = _spread_from(index) if fx.shape(index) == shape else None
    return Scatter(values, target, zeros, reduce, [*expansion, node]) if target else None


def _spread_from(node: Node) -> Node | None:
    """The tensor of one value a row that the node is a view of, if it is the same along each row."""
    column = (fx.shape(node)[0], *[1] * (len(fx.shape(node)) - 1))
    if fx.op_name(node) in ("expand", "expand_as"):
        node = node.all_input_nodes[0]
    if fx.shape(node) != column:
        return None
    while (
        _adds_dimensions(node) and fx.shape(source := node.all_input_nodes[0]) == column[: len(fx.shape(source)) or 1]
    ):
        node = source
    return node


def _adds_dimensions(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[1], tuple) and all(each in (None, ..., slice(None)) for each in node.args[1])
    return (
        fx.op_name(node) in ("view", "unsqueeze")
        and fx.example(node).dtype == fx.example(node.all_input_nodes[0]).dtype
    )


def _division_by_degree(scatter: Scatter) -> list[Node]:
    """Of `sums / scatter(ones).clamp(min=1)`, the division. It is the mean."""
    sums = scatter.nodes[-1]
    readers = [user for user in sums.users if fx.op_name(user) != "expand_as" or user.args[0] is sums]
    quotient = _operands(readers[0], "div", "truediv") if len(readers) == 1 else None
    if scatter.reduce != "sum" or not quotient or quotient[0] is not sums or not fx.only_user(scatter.zeros):
        return []
    division, divisor = readers[0], quotient[1]
    clamped = _spread_from(divisor) if len(fx.shape(divisor)) == len(fx.shape(sums)) else None
    if not clamped or fx.op_name(clamped) not in ("clamp", "clamp_min") or is_written(clamped):
        return []
    counts, *limits = fx.named_arguments(clamped, dict.fromkeys(("input", "min", "max"))).values()
    count = match_scatter(counts) if limits == [1, None] else None
    expansion = [divisor] if divisor in sums.users else []
    fits = (
        count
        and count.reduce == "sum"
        and fx.op_name(count.values) in ("ones", "new_ones", "ones_like")
        and all(map(fx.only_user, (count.values, count.zeros, counts, *expansion)))
        and len(sums.users) == 1 + len(expansion)
        and _are_same(count.target, scatter.target)
        and fx.shape(division) == fx.shape(sums)
    )
    return [*expansion, division] if fits else []


def _is_zeros(node: Node, scatter: Node) -> bool:
    """Any other reader comes after a scatter in place, and so reads its result."""
    if fx.op_name(node) not in ("zeros", "new_zeros", "zeros_like"):
        return False
    is_in_place = fx.op_name(scatter).endswith("_")
    return all(user is scatter or (is_in_place and user > scatter) for user in node.users)


def _before_weight(messages: Node) -> tuple[Node, Node | None]:
    shape = fx.shape(messages)
    weights = {(*shape[:varying], *[1] * (len(shape) - varying)) for varying in range(1, len(shape))}
    factors = _operands(messages, "mul")
    for rows, weight in (factors, factors[::-1]) if factors else ():
        if fx.shape(rows) == shape and fx.shape(weight) in weights and _gathered(rows):
            return rows, weight
    return messages, None


def _gathered(node: Node) -> Gather | None:
    """Of `x[index]` or `x.index_select(0, index)`."""
    if node.target is operator.getitem:
        (x, index), dim = node.args, 0
    elif fx.op_name(node) == "index_select":
        x, dim, index = list(fx.named_arguments(node, dict.fromkeys(("input", "dim", "index"))).values())[:3]
    else:
        return None
    if not (isinstance(x, Node) and isinstance(index, Node) and fx.is_float_tensor(x)):
        return None
    is_index = getattr(fx.example(index), "dtype", None) in (torch.int32, torch.int64) and len(fx.shape(index)) == 1
    return Gather(x, index, node.target is operator.getitem) if is_index and dim in (0, -len(fx.shape(x))) else None
