"""Hand written-out attention to `scaled_dot_product_attention`, which never stores the scores."""

import json
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.fx import is_erased
from ceiling_scout.compat.torch import FOR_CACHED_WEIGHTS, require_symbols
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.fx.values import is_same_value, is_steady, remove_if_unused
from ceiling_scout.optimizer.padding.sdpa import trains_only_its_mask
from ceiling_scout.optimizer.patterns.attention import AttentionSite, match_attention
from ceiling_scout.optimizer.patterns.causal_mask import is_always_causal
from ceiling_scout.optimizer.remedy import Remedy
from ceiling_scout.optimizer.runtime.attention_mask import blind_queries, masked_operands, shifted_mask

_Masks = list[tuple[Any, list[Node]]]  # what each was made from, and its parts


@graph_op
def as_heads(x: Tensor, transposed: bool, heads: int | None, dtype: torch.dtype) -> Tensor:
    x = (x.mT if transposed else x).to(dtype)
    return x.unflatten(0, (-1, heads) if heads else (1, -1)) if x.ndim == 3 else x


class LibraryAttention(Remedy):
    name = "library-attention"
    redraws = True  # where the weights have dropout

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        masks: _Masks = []
        for node in list(graph.graph.nodes):
            site = None if is_erased(node) else match_attention(node)
            if not site or _has_bias_from_its_queries(site):
                continue
            if not trains_only_its_mask(site.nodes[-1], site.scores.left, site.scores.right, site.values.right):
                _replace(graph, site, masks)
                self.num_matches += 1

    def summary(self) -> str | None:
        return (
            f"written-out attention runs as one library kernel in {self.num_matches} places"
            if self.num_matches
            else None
        )


def _replace(graph: GraphModule, site: AttentionSite, masks: _Masks) -> None:
    end, causal, dtype = site.nodes[-1], _is_causal(site), _working_dtype(site)
    with inserting_for(end):
        q = fx.call(graph, as_heads, site.scores.left, False, site.heads, dtype)
        k = fx.call(graph, as_heads, site.scores.right, not site.scores.right_is_transposed, site.heads, dtype)
        v = fx.call(graph, as_heads, site.values.right, site.values.right_is_transposed, site.heads, dtype)
        q, k, v = (x if can_keep_for_backward(x, end) else fx.call(graph, torch.clone, x) for x in (q, k, v))
        options = {"dropout_p": float(site.dropout), "is_causal": causal, "scale": site.scale}
        if _masking_tensors(site) and not causal:
            shifted = _shared_mask(graph, site, dtype, masks)
            operands = fx.call(graph, masked_operands, q, k, v, shifted)
            seeing, values, mask = (fx.call(graph, operator.getitem, operands, index) for index in range(3))
            result = fx.call(graph, F.scaled_dot_product_attention, seeing, k, values, attn_mask=mask, **options)
            result = fx.call(graph, blind_queries, result, q, k, v, shifted, site.scale, math.nan)
        else:
            result = fx.call(graph, F.scaled_dot_product_attention, q, k, v, attn_mask=None, **options)
        if len(fx.shape(end)) == 3:
            result = fx.call(graph, torch.flatten, result, 0, 1)
        if not can_keep_for_backward(end, end):
            result = fx.call(graph, torch.clone, result)
    substitute(end, result)
    read = {source for node in site.nodes for source in node.all_input_nodes}
    fx.remove(site.nodes)
    for source in read:
        remove_if_unused(source)


def _has_bias_from_its_queries(site: AttentionSite) -> bool:
    """As for relative positions. That is as large as the scores, and a compiler could fuse it into the softmax."""
    queries = fx.before_autocast(site.scores.left)
    reached = {queries}
    for node in (each for each in queries.graph.nodes if queries < each < site.nodes[-1]):
        if fx.is_float_tensor(node) and node not in site.nodes and not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return any(
        fx.shape(each)[-2:] == fx.shape(site.nodes[0])[-2:] for each in reached.intersection(_masking_tensors(site))
    )


def _masking_tensors(site: AttentionSite) -> list[Node]:
    return [term.tensor for term in site.terms if term.tensor]


def _shared_mask(graph: GraphModule, site: AttentionSite, dtype: torch.dtype, masks: _Masks) -> list[Node]:
    """Made once for all the layers that mask alike: with a bias for each head, it is as large as the scores."""
    end, tensors = site.nodes[-1], [term.tensor for term in site.terms]
    steps = [
        (kind, number, ndim, str(its_dtype).removeprefix("torch.")) for kind, _, number, ndim, its_dtype in site.terms
    ]
    trains = fx.example(site.nodes[0]).requires_grad and any(term.kind == "add" for term in site.terms)
    arguments = tensors, json.dumps(steps), site.heads, dtype, fx.example(end).device, trains
    key = arguments, [fx.example(node).requires_grad for node in (end, *_masking_tensors(site))]
    can_share = all(map(is_steady, _masking_tensors(site)))
    for earlier, parts in masks if can_share else ():
        if parts[-1] < end and is_same_value(earlier, key):
            return parts
    mask = fx.call(graph, shifted_mask, *arguments)
    parts = [fx.call(graph, operator.getitem, mask, index) for index in range(len(fx.example(mask)))]
    masks += [(key, parts)] * can_share
    return parts


def _working_dtype(site: AttentionSite) -> torch.dtype:
    """That of the result, unless queries or keys would lose digits in it that the scores had."""
    scores, result = (fx.example(site.nodes[index]).dtype for index in (0, -1))
    fit = all(_was_of(result, each) for each in (site.scores.left, site.scores.right))
    return result if fit else torch.promote_types(scores, result)


def _was_of(dtype: torch.dtype, node: Node) -> bool:
    only_rearranges = node.target is getattr or fx.op_name(node) in fx.CASTS | {"transpose", "permute", "reshape"}
    return fx.example(node).dtype == dtype or (only_rearranges and _was_of(dtype, node.all_input_nodes[0]))


def _is_causal(site: AttentionSite) -> bool:
    terms, (queries, keys) = [term for term in site.terms if term.tensor], fx.shape(site.nodes[0])[-2:]
    if len(terms) != 1 or queries != keys:
        return False
    (kind, mask, number, *_), *_ = terms
    number *= math.prod(term.number for term in site.terms if term.kind == "scale")
    still_hides = kind != "add" or number > 1e-3  # a mask that is added must not be scaled away, or turned round
    return bool(mask and still_hides and is_always_causal(mask, keys, marks_seen=kind == "show"))


require_symbols(*FOR_CACHED_WEIGHTS)
REMEDY = LibraryAttention
