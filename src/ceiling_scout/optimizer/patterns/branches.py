"""What lies around a residual norm in training: the branch's dropout and bias, and autocast's copy of the result."""

from typing import NamedTuple

import torch.nn.functional as F
from torch.fx import Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_ever_written, no_side_effects_between
from ceiling_scout.optimizer.patterns.linear import match_linear
from ceiling_scout.optimizer.patterns.norms import NormSite


class Branch(NamedTuple):
    end: Node  # what is added
    residual: Node
    dropout: Node | None  # `end`, if that is a dropout that is on
    rate: float
    linear: Node | None  # whose bias is trained, and whose result goes nowhere else
    copies: list[Node]  # casts of the norm's result to the branch's dtype


def match_branch(site: NormSite) -> Branch | None:
    """None unless there is something for one kernel to take over."""
    result = site.nodes[-1]
    if not site.addends or site.activation or not fx.example(result).requires_grad:
        return None
    found = (_as_branch(end, residual, result) for end, residual in (site.addends, site.addends[::-1]))
    return next(filter(None, found), None)


def _as_branch(end: Node, residual: Node, result: Node) -> Branch | None:
    value = fx.example(end)
    if end is residual or value.element_size() != 2 or not (value.requires_grad and fx.only_user(end)):
        return None
    source, rate = end, 0.0
    if end.target is F.dropout and fx.op_name(end):
        given = fx.named_arguments(end, {"input": None, "p": 0.5, "training": True})
        source, rate = given["input"], given["p"] if given["training"] else 0.0
        if not (isinstance(rate, int | float) and rate < 1 and no_side_effects_between(end, result)):
            return None
    while fx.op_name(source) in ("view", "reshape") and fx.only_user(source) and _keeps_rows(source):
        source = source.all_input_nodes[0]
    layer = match_linear(source) if source.target is F.linear and fx.only_user(source) else None
    has_bias = layer and layer.bias and fx.example(layer.bias).requires_grad and not is_ever_written(source)
    copies = [
        user
        for user in result.users
        if user.meta.get("canonical") == "autocast"
        and fx.example(user).dtype == value.dtype
        and no_side_effects_between(result, user)
    ]
    if not (rate or has_bias or copies or value.dtype != fx.example(residual).dtype):
        return None
    return Branch(end, residual, end if rate else None, float(rate), source if has_bias else None, copies)


def _keeps_rows(view: Node) -> bool:
    before = view.all_input_nodes[0]
    return fx.shape(before)[-1:] == fx.shape(view)[-1:] and fx.example(before).dtype == fx.example(view).dtype
