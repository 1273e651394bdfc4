"""Results that are views of inputs or of one another. A write to one changes the gradients that pass through all."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.torch import HigherOrderOperator
from ceiling_scout.optimizer.fx import nodes as fx


def viewed_by(node: Node) -> Iterator[Node]:
    """What the node is a differentiable view of, nearest first, by way of ops that have no backward of the user's."""
    while node.all_input_nodes and not isinstance(node.target, HigherOrderOperator):
        view, source = fx.example(node), fx.example(node.all_input_nodes[0])
        if not (_is_dense_and_trained(view) and _is_dense_and_trained(source) and view.grad_fn):
            return
        if view.untyped_storage() is not source.untyped_storage() or _kind(view) != _kind(source):
            return
        if not (fx.called(node) or node.target is getattr or str(node.target).startswith("aten.")):  # `.T`
            return
        yield (node := node.all_input_nodes[0])


def return_shared_bases(graph: GraphModule) -> int:
    """Also return each tensor that several results are views of. Gives the number of results that there were."""
    end = graph.graph.output_node()
    results = list(end.all_input_nodes)
    bases = Counter(base for result in results for base in list(viewed_by(result))[-1:])
    known = {id(fx.example(node)) for node in (*results, *graph.graph.find_nodes(op="placeholder"))}
    before: tuple[Node, ...] = tuple(end.args[0])  # type: ignore[arg-type]
    if hidden := [base for base, views in bases.items() if views > 1 and id(fx.example(base)) not in known]:
        end.args = ((*before, *hidden),)
        for base in hidden:
            base.meta["is_hidden_result"] = True
        graph.recompile()
    return len(before)


def _is_dense_and_trained(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not (value.is_sparse or value.is_nested)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()
