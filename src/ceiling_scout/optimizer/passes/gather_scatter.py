"""Run message passing as our kernel, which makes no tensor of messages and uses no atomics."""

import torch
from torch import Tensor
from torch.fx import GraphModule

from ceiling_scout import catalog
from ceiling_scout.compat.fx import is_erased
from ceiling_scout.compat.torch import assert_async
from ceiling_scout.kernels.ops.gather_scatter.op import gather_scatter
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.message_passing import MessagePassing, match_message_passing


@graph_op
def pass_messages(
    x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None, zeros: Tensor, reduce: str, wraps: bool
) -> Tensor:
    """An index out of range trips an assertion on the device, as in torch. The kernel alone would pass over it."""
    target, size = target.flatten(), zeros.shape[0]
    if wraps:
        source = torch.where(source < 0, source + x.shape[0], source)
    is_valid = (source >= 0) & (source < x.shape[0]) & (target >= 0) & (target < size)
    assert_async(is_valid.all(), "An edge's index is out of range.")
    weight = None if weight is None else weight.flatten()
    return gather_scatter(x, source, target, weight, size=size, reduce=reduce)  # type: ignore[arg-type]


@graph_op
def shaped_as_messages(x: Tensor, source: Tensor, dtype: torch.dtype) -> Tensor:
    """It takes no memory."""
    return x.new_empty((), dtype=dtype).expand(source.shape[0], x.shape[1])


class GatherScatter(KernelRemedy):
    name = "gather-scatter"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in list(graph.graph.nodes):
            if not is_erased(node) and (site := match_message_passing(node)) and _is_ours(site):
                _replace(site)
                self.num_matches += 1

    def summary(self) -> str | None:
        return f"our gather + scatter kernel runs in {self.num_matches} places" if self.num_matches else None


def _is_ours(site: MessagePassing) -> bool:
    edges, width = map(fx.size_hint, fx.example(site.messages[-1]).shape)
    # Where a maximum is zero, torch's gradient counts the zero that it started from as a tie.
    return (
        (site.reduce != "max" or not any(fx.example(node).requires_grad for node in site.nodes))
        and can_launch(fx.example(site.x), fx.example(site.weight) if site.weight else None)
        and catalog.GATHER_SCATTER.accepts(rows=edges, width=width)
    )


def _replace(site: MessagePassing) -> None:
    scatter = site.nodes[-1]
    for messages in site.messages:
        if readers := [user for user in messages.users if user not in site.nodes]:
            with inserting_for(messages):
                shaped = fx.call(scatter.graph, shaped_as_messages, site.x, site.source, fx.example(messages).dtype)
            for reader in readers:
                reader.replace_input_with(messages, shaped)
    site.zeros.replace_all_uses_with(scatter, lambda user: user > scatter)
    with inserting_for(scatter):
        operands = (site.x, site.source, site.target, site.weight, site.zeros, site.reduce, site.wraps)
        substitute(scatter, fx.call(scatter.graph, pass_messages, *operands))
    fx.remove(site.nodes)


REMEDY = GatherScatter
