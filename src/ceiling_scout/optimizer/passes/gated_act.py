"""Run each `activation(gate) * up` as one kernel of ours."""

from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.fx import is_erased
from ceiling_scout.compat.torch import is_view
from ceiling_scout.kernels.ops.gated_act.op import gated_act
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, has_no_external_users, no_side_effects_between
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import cast, inserting_for, substitute
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.activations import activations_after, casts_after


@graph_op
def activate_gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return gated_act(gate, up, activation)  # type: ignore[arg-type]


class GatedAct(KernelRemedy):
    name = "gated-act"
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for gate in list(graph.graph.nodes):
            if not is_erased(gate) and fx.is_float_tensor(gate) and self._is_ours(gate):
                for activation, nodes in activations_after(gate):
                    if up := _other_factor(gate, nodes):
                        _replace(gate, up, activation, nodes)
                        self.num_matches += 1
                        break

    def _is_ours(self, gate: Node) -> bool:
        """A compiler writes the gradients of two halves straight into one tensor, where we would need a copy."""
        value = fx.example(gate)
        is_half = bool(fx.shape(gate)) and fx.op_name(gate) == "getitem" and is_view(value)
        return not (self.before_a_compiler and value.requires_grad and is_half)

    def summary(self) -> str | None:
        return f"our gated activation kernel runs in {self.num_matches} places" if self.num_matches else None


def _replace(gate: Node, up: Node, activation: str, nodes: list[Node]) -> None:
    (product,), graph = nodes[-1].users, gate.graph
    # As after a gated norm, where the product is float32 only until it is cast back.
    narrowed = [each for each in casts_after(product)[:1] if fx.example(each).dtype == fx.example(up).dtype]
    end = narrowed[0] if narrowed and no_side_effects_between(product, narrowed[0]) else product
    dtype = fx.example(end).dtype
    with inserting_for(end):
        if dtype.itemsize > max(fx.example(each).dtype.itemsize for each in (gate, up)):
            up = cast(up, dtype)  # the kernel writes the wider of its inputs' types
        substitute(end, fx.call(graph, activate_gate, gate, up, activation))
    fx.remove({*nodes, product, end})


def _other_factor(gate: Node, nodes: list[Node]) -> Node | None:
    product = next(iter(nodes[-1].users), None)
    if (
        product is None
        or fx.op_name(product) != "mul"
        or product.kwargs
        or not has_no_external_users([*nodes, product])
    ):
        return None
    up = next((factor for factor in product.all_input_nodes if factor is not nodes[-1]), None)
    fits = (
        up is not None
        and up not in nodes
        and fx.is_float_tensor(up)
        and fx.shape(up) == fx.shape(gate) == fx.shape(product) != ()
        and can_launch(fx.example(gate), fx.example(up))
        and (no_side_effects_between(nodes[0], product) or _is_out_of_reach(gate, nodes, product))
        and all(can_keep_for_backward(each, product) for each in (gate, up))
    )
    return up if fits else None


def _is_out_of_reach(gate: Node, nodes: list[Node], product: Node) -> bool:
    """Of whatever runs between, such as a 4-bit layer's autograd function."""
    between = (node for node in gate.graph.nodes if nodes[0] < node < product and node not in nodes)
    read = [fx.example(each) for node in between for each in node.all_input_nodes]
    in_one_mode = len({fx.example(each).requires_grad for each in (gate, *nodes, product)}) == 1
    return in_one_mode and not fx.share_memory(read, fx.example(gate))


REMEDY = GatedAct
