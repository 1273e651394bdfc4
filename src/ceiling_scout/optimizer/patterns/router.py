"""A router: a top-k over each token's scores, perhaps after a softmax, and perhaps normalized."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import has_no_external_users, written_by

TOPK: dict[str, Any] = {"input": None, "k": None, "dim": -1, "largest": True, "sorted": True}


class TopK(NamedTuple):
    node: Node
    scores: Node
    k: int
    values: list[Node]
    indices: list[Node]


class Weighting(NamedTuple):
    """The calls that lead from `source` to the routing weights, which are the last of `nodes`."""

    source: Node
    softmax: bool
    normalizes: bool
    nodes: list[Node]


def part_taken(user: Node) -> int | None:
    """0 if the node takes a top-k's values, and 1 for its indices."""
    is_a_part = user.target in (operator.getitem, getattr) and isinstance(user.args[1], int | str)
    return {0: 0, "values": 0, 1: 1, "indices": 1}.get(user.args[1]) if is_a_part else None


def match_top_k(node: Node) -> TopK | None:
    given = fx.named_arguments(node, TOPK)
    if fx.op_name(node) != "topk" or not (_is_last(given["dim"], given["input"]) and given["largest"] is True):
        return None
    values, indices = ([user for user in node.users if part_taken(user) == part] for part in (0, 1))
    is_plain = type(given["k"]) is int and len(values + indices) == len(node.users)
    return TopK(node, given["input"], given["k"], values, indices) if is_plain else None


def match_weighting(top_k: TopK) -> Weighting | None:
    """None unless one kernel at the top-k's place can stand in for all the nodes."""
    if len(top_k.values) != 1:
        return None
    nodes, source = [values := top_k.values[0]], top_k.scores
    division = _normalization(values)
    nodes += division
    if (cast := fx.only_user(nodes[-1])) and fx.op_name(cast) in fx.CASTS and fx.is_float_tensor(cast):
        nodes += [cast] if cast.args[0] is nodes[-1] and fx.example(cast).device == fx.example(values).device else []
    if not has_no_external_users(nodes):
        return None
    given = fx.named_arguments(source, {"input": None, "dim": None})
    softmax = (
        fx.op_name(source) == "softmax"
        and _is_last(given["dim"], source)
        and fx.example(source).dtype == torch.float32  # else its rounding makes ties
        and fx.only_user(source) is top_k.node
        and not any(written_by(each) for each in source.graph.nodes if source < each < top_k.node)
    )
    return Weighting(given["input"] if softmax else source, softmax, bool(division), [source] * softmax + nodes)


def _normalization(values: Node) -> list[Node]:
    match sorted(values.users):
        case [total, division] if fx.op_name(total) == "sum" and division.args == (values, total):
            given = fx.named_arguments(total, {"input": None, "dim": None, "keepdim": False})
            is_row_sum = _is_last(given["dim"], values) and given["keepdim"] is True and "dtype" not in given
            if is_row_sum and fx.op_name(division) in ("truediv", "itruediv", "div", "div_"):
                return [total, division]
    return []


def _is_last(dim: Any, tensor: Node) -> bool:
    return type(dim) is int and dim in (-1, fx.example(tensor).ndim - 1)
