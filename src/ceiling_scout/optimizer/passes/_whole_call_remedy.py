"""What the remedies share that put a kernel in place of a whole function of the model."""

import functools
from typing import Any

from torch.fx import GraphModule, Node

from ceiling_scout.compat.dynamo_calls import SYMBOLS
from ceiling_scout.compat.torch import require_symbols
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.layout import examples_if_laid_out_as, have_one_order, with_gaps
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.whole_calls import WholeCall, whole_call


class WholeCallRemedy(KernelRemedy):
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in list(graph.graph.nodes):
            if (whole := whole_call(node)) and whole.match.form.remedy == self.name:
                _replace(node, whole)
                self.num_matches += 1


def _replace(node: Node, whole: WholeCall) -> None:
    parts = whole.parts(node)
    if not (tensors := [part for part, _ in parts if fx.is_float_tensor(part)]):
        return
    with inserting_for(tensors[0], before=node):
        results = whole.lowered(functools.partial(_call, node), node.args)
    for part, index in parts:
        if part in tensors:
            substitute(part, _in_place_of(part, results[index], whole.kinds[index]))
    fx.remove({node, *(part for part, _ in parts)})


def _in_place_of(part: Node, ours: Node, kind: Any) -> Node:
    """Our layout stays where nothing can tell, as when a convolution is transposed for a scan. Else it is copied."""
    if not kind.gap and have_one_order(fx.example(ours), fx.example(part)):
        return ours
    examples = examples_if_laid_out_as(part, fx.example(ours)) or {}
    for node, value in examples.items():
        node.meta["example_value"] = value
    with inserting_for(part, before=ours.next):
        return fx.call(part.graph, with_gaps, ours, list(kind.order), *kind.gap) if kind.gap and not examples else ours


def _call(place: Node, target: object, first: Node, *rest: object) -> Node:
    is_idle = target == "to" and fx.example(first).dtype == rest[0]
    return first if is_idle else fx.call(place.graph, target, first, *rest)  # type: ignore[arg-type]


require_symbols(*SYMBOLS)
