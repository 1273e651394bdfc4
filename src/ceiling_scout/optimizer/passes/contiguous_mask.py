"""Copy an attention mask whose rows are strided, as T5's position bias is. Only the math backend takes such a mask."""

import math
import operator

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import (
    can_keep_for_backward,
    is_ever_written,
    is_written,
    no_side_effects_between,
)
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.fx.values import are_interchangeable, remove_if_unused
from ceiling_scout.optimizer.padding.sdpa import arguments_of, attention_calls, trains_only_its_mask
from ceiling_scout.optimizer.patterns.attention import heads_line_up
from ceiling_scout.optimizer.remedy import Remedy
from ceiling_scout.optimizer.runtime.attention_mask import blind_queries, contiguous_mask

_Copies = dict[Node, tuple[Node, object, list[Node]]]  # by the attention that came first: its mask, modes and parts


class ContiguousMask(Remedy):
    name = "contiguous-mask"
    redraws = True  # another attention kernel lays out its dropout otherwise
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        copies: _Copies = {}
        calls = list(filter(_is_held_back_by_its_mask, attention_calls(graph.graph)))
        for node in calls:
            _replace(node, _shared_copy(node, copies))
        masks = [arguments_of(node)["attn_mask"] for node in calls]
        fx.remove(calls)
        for mask in masks:
            remove_if_unused(mask)
        self.num_matches += len(calls)

    def summary(self) -> str | None:
        change = f"attention gets a contiguous mask, and so a fused kernel, in {self.num_matches} places"
        return change if self.num_matches else None


def _is_held_back_by_its_mask(node: Node) -> bool:
    q, k, v, mask, dropout, causal, scale, _ = arguments_of(node).values()
    return (
        all(isinstance(each, Node) and fx.is_float_tensor(each) for each in (q, k, v, mask))
        and heads_line_up(q, k, v)
        and fx.example(node).element_size() <= 4
        and not any(isinstance(setting, Node) for setting in (dropout, causal, scale))
        and not causal
        and fx.shape(q)[1] == fx.shape(k)[1]
        and fx.shape(q)[2] != 1  # one query's scores are few
        and fx.shape(mask)[-1:] == fx.shape(k)[2:3]
        and fx.size_hint(fx.example(mask).stride(-1)) > 1
        and not trains_only_its_mask(node, q, k, v)
        and all(can_keep_for_backward(each, node) for each in (q, k, v, node))
    )


def _shared_copy(node: Node, copies: _Copies) -> list[Node]:
    mask, result = arguments_of(node)["attn_mask"], fx.example(node)
    modes = result.dtype, result.requires_grad
    for first, (earlier, its_modes, parts) in copies.items():
        casts_alike = fx.example(mask).dtype == result.dtype or no_side_effects_between(first, node)  # by autocast
        is_alike = its_modes == modes and casts_alike and are_interchangeable(earlier, mask)
        if is_alike and not (is_ever_written(mask) and is_written(mask, after=first)):
            return parts
    with inserting_for(node):
        copy = fx.call(node.graph, contiguous_mask, mask, *modes)
        parts = [fx.call(node.graph, operator.getitem, copy, index) for index in range(len(fx.example(copy)))]
    copies[node] = mask, modes, parts
    return parts


def _replace(node: Node, parts: list[Node]) -> None:
    q, k, v, _, dropout, _, scale, _ = arguments_of(node).values()
    (mask, blind, *_), graph = parts, node.graph
    scale = 1 / math.sqrt(int(fx.shape(q)[3])) if scale is None else scale
    with inserting_for(node):
        seeing = fx.call(graph, torch.where, blind, 0, q)
        result = fx.call(graph, F.scaled_dot_product_attention, seeing, k, v, mask, dropout, scale=scale)
        result = fx.call(graph, blind_queries, result, q, k, v, parts, scale, 0.0)
    substitute(node, result)


REMEDY = ContiguousMask
