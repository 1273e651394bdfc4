"""Find a lookup in an embedding table that is trained in the plain way."""

from typing import NamedTuple

from torch.fx import Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, is_ever_written


class Lookup(NamedTuple):
    ids: Node
    table: Node
    padding: int  # -1 for none


def match_trained_lookup(node: Node) -> Lookup | None:
    if not fx.is_lookup(node) or not fx.example(node).requires_grad:
        return None
    given = fx.named_arguments(node, dict.fromkeys(("input", "weight", "padding_idx")))
    ids, table, padding = given["input"], given["weight"], given["padding_idx"]
    if not isinstance(padding, int | None):
        return None
    is_plain = fx.is_float_tensor(table) and [type(size) for size in fx.shape(table)] == [int, int]
    if not is_plain or is_ever_written(table) or not can_keep_for_backward(ids, node):
        return None
    return Lookup(ids, table, -1 if padding is None else padding % fx.example(table).shape[0])
