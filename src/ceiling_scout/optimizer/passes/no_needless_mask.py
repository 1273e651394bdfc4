"""Leave out an attention mask that hides nothing, or only the future, as transformers does in eager mode.

It cannot read a mask's values while being traced, so it always builds one, and that rules out the fastest attention
kernels. Here the mask is read ahead of each call, which then runs a variant of the graph with or without it.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from ceiling_scout.kernels.runtime.device import is_capturing
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.checkpoints import checkpoints_in, with_real_checkpoints
from ceiling_scout.optimizer.fx.replace import cast, inserting_for
from ceiling_scout.optimizer.padding.flat_graph import flattened, with_checkpoints_restored
from ceiling_scout.optimizer.padding.mask_reader import READING, MaskReader
from ceiling_scout.optimizer.padding.masks import CAUSAL, FULL, Band, Mask, find_masks
from ceiling_scout.optimizer.padding.sdpa import arguments_of, attention_calls, grouped_heads
from ceiling_scout.optimizer.padding.subgraphs import is_repeatable, with_ancestors
from ceiling_scout.optimizer.remedy import Build, Remedy, Runnable
from ceiling_scout.optimizer.runtime.cudagraph import DECODE_STEP

MAX_GQA_HEAD_DIM = 256  # of the fused kernels that take grouped heads; they are 16-bit only

Verdicts = tuple[Band | None, ...]  # for each distinct mask, what can stand in for it


class NoNeedlessMask(Remedy):
    name = "no-needless-mask"
    repairs_tracing = True
    redraws = True  # another attention kernel lays out its dropout otherwise
    goes_idle = True

    _has_read = False

    def dispatch(self, graph: GraphModule, build: Build) -> Runnable | None:
        if DECODE_STEP.get() or not (attention_calls(graph.graph) or checkpoints_in(graph)):
            return None  # a static cache needs its mask
        flat = flattened(graph)
        masks = list(dict.fromkeys(find_masks(flat.graph).values()))
        if not masks:
            return None
        if all(not mask.operands and mask.band in (FULL, CAUSAL) for mask in masks):
            self.num_matches += 1
            return build(_without_masks(graph, tuple(mask.band for mask in masks)))
        self._has_read = True
        return _Variants(self, graph, flat, masks, build)

    def summary(self) -> str | None:
        return "an attention mask is built only for batches that need one" if self.num_matches else None

    def obstacle(self) -> str | None:
        return "every batch needed its attention mask" if self._has_read else None


class _Variants:
    def __init__(self, remedy: Remedy, graph: GraphModule, flat: GraphModule, masks: list[Mask], build: Build) -> None:
        self._remedy, self._graph, self._build = remedy, graph, build
        self._inputs = list(flat.graph.find_nodes(op="placeholder"))
        self._reader = MaskReader(flat, masks)
        self._masked: Verdicts = (None,) * len(masks)
        self._built: dict[Verdicts, Runnable] = {}

    def __call__(self, *args: Any) -> Any:
        reading = None if self._remedy.is_dropped else READING.get()
        if reading is None and not (DECODE_STEP.get() or self._remedy.is_dropped):
            reading = self._reader.read(dict(zip(self._inputs, args, strict=True)))
        verdicts = tuple(each and each.unmasked for each in reading) if reading else self._masked
        if verdicts not in self._built:
            if is_capturing():  # building would tune kernels, which a capture forbids
                return with_real_checkpoints(self._graph)(*args)
            is_masked = verdicts == self._masked
            variant = fx.copy_of(self._graph) if is_masked else _without_masks(self._graph, verdicts)
            self._built[verdicts] = self._build(variant)
            self._remedy.num_matches += not is_masked
        return self._built[verdicts](*args)


def _without_masks(graph: GraphModule, verdicts: Verdicts) -> GraphModule:
    flat = flattened(graph)
    masks = find_masks(flat.graph)
    bands = dict(zip(dict.fromkeys(masks.values()), verdicts, strict=True))
    sources = with_ancestors(masks)
    for attention, mask in masks.items():
        if bands[mask] is not None:
            given = arguments_of(attention) | {"attn_mask": None, "is_causal": bands[mask] == CAUSAL}
            if (grouped := grouped_heads(attention)) and _takes_grouped_heads(attention, *grouped):
                key, value = (_in_dtype_of(attention, each) for each in grouped)
                given |= {"key": key, "value": value, "enable_gqa": True}
            attention.args = tuple(given.pop(name) for name in ("query", "key", "value"))
            attention.kwargs = given
    for node in sorted(sources, reverse=True):
        if not node.users and node.op != "placeholder" and is_repeatable(node):
            flat.graph.erase_node(node)
    return with_checkpoints_restored(flat)


def _in_dtype_of(attention: Node, operand: Node) -> Node:
    if fx.example(operand).dtype == fx.example(attention).dtype:
        return operand
    with inserting_for(attention):
        narrowed = cast(operand, fx.example(attention).dtype)
    narrowed.meta |= {"canonical": "autocast", "checkpoint": attention.meta.get("checkpoint")}
    return narrowed


def _takes_grouped_heads(attention: Node, key: Node, value: Node) -> bool:
    result, size = fx.example(attention), fx.shape(key)[-1]
    return (
        size == fx.shape(value)[-1]
        and isinstance(size, int)
        and size <= MAX_GQA_HEAD_DIM
        and (result.is_cpu or result.dtype in (torch.float16, torch.bfloat16))
    )


REMEDY = NoNeedlessMask
