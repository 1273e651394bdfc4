"""Where the LM head is the embedding table, the tokens' rows are added to the head's gradient in place.

Torch would fill a second gradient of the table's size with zeros, and then add the two.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, is_ever_written
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute

_PLAIN = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}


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
        """Each class's rows are first summed at its first token, so that no result depends on the order of atomics."""
        ids = ctx.saved_tensors[0].flatten().long()
        count, tokens = len(ids), torch.arange(len(ids), device=ids.device)
        first = ids.new_full(of_table.shape[:1], count).scatter_reduce_(0, ids, tokens, "amin")
        if ctx.padding >= 0:
            first[ctx.padding].fill_(count)
        sums = torch.ops.aten.embedding_dense_backward(of_rows.reshape(count, -1), first[ids], count + 1, count, False)
        return None, of_table.index_add_(0, ids, sums[:count]), None


def share_with_embedding(head: Node, table: Node) -> None:
    lookups = [node for node in table.users if node.target is F.embedding]
    if len(lookups) != 1 or is_ever_written(table) or not fx.example(lookup := lookups[0]).requires_grad:
        return
    given = fx.named_arguments(lookup, dict.fromkeys(("input", "weight", "padding_idx")) | _PLAIN)
    padding = given["padding_idx"]
    if any(given[name] != value for name, value in _PLAIN.items()) or not isinstance(padding, int | None):
        return
    if lookup > head or is_ever_written(lookup) or not can_keep_for_backward(given["input"], lookup):
        return
    padding = -1 if padding is None else padding % fx.example(table).shape[0]
    with inserting_for(lookup):
        both = fx.call(table.graph, embed_and_share, given["input"], table, padding)
        rows, shared = (fx.call(table.graph, operator.getitem, both, index) for index in (0, 1))
    substitute(lookup, rows)
    fx.remove([lookup])
    head.replace_input_with(table, shared)
