"""Where the LM head is the embedding table, the tokens' rows are added to the head's gradient in place.

Torch would fill a second gradient of the table's size with zeros, and then add the two.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ceiling_scout.kernels.ops.embedding.op import add_embedding_gradient
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_ever_written
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.patterns.embedding import match_trained_lookup


@graph_op
def embed_and_share(ids: Tensor, table: Tensor, padding: int) -> list[Tensor]:
    """The rows, and the table again. Whoever reads that must give it a gradient that nobody else holds."""
    return list(_Shared.apply(ids, table, padding))


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.padding = padding
        return F.embedding(ids, table), table.detach()

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor, of_table: Tensor) -> tuple[None, Tensor, None]:
        return None, add_embedding_gradient(of_table, ctx.saved_tensors[0], of_rows, ctx.padding), None


def share_with_embedding(head: Node, table: Node) -> None:
    lookups = [node for node in table.users if node.target is F.embedding]
    if len(lookups) != 1 or not (found := match_trained_lookup(lookup := lookups[0])):
        return
    if lookup > head or is_ever_written(lookup):
        return
    with inserting_for(lookup):
        both = fx.call(table.graph, embed_and_share, *found)
        rows, shared = (fx.call(table.graph, operator.getitem, both, index) for index in (0, 1))
    substitute(lookup, rows)
    fx.remove([lookup])
    head.replace_input_with(table, shared)
