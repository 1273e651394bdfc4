"""Reads, ahead of a call, which keys its masks let each query see. It waits for the device once at most."""

from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.kernels.runtime.device import is_capturing
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.padding.mask_ops import simplify
from ceiling_scout.optimizer.padding.masks import CAUSAL, FULL, Band, Factor, Mask
from ceiling_scout.optimizer.padding.subgraphs import Part, Size
from ceiling_scout.optimizer.runtime.fingerprints import use_the_wait

MAX_PAIRS = 2**24  # of queries and keys that are compared at once
MAX_REMEMBERED_SHAPES = 1024
_HIDDEN = -1e9  # an additive mask at or below this hides a key


class Visibility(NamedTuple):
    """A kept token sees the kept tokens of its own sequence that lie in the band. Arrays are [batch or 1, length]."""

    band: Band
    kept: np.ndarray | None = None  # None if all are
    starts: np.ndarray | None = None  # of the sequences; None if each row is one
    unmasked: Band | None = None  # FULL or CAUSAL, if that is all there is to the mask

    def has_tokens_of(self, other: "Visibility") -> bool:
        pairs: Any = (self.kept, other.kept), (self.starts, other.starts)
        return all(np.array_equal(*pair) for pair in pairs)


Reading = list[Visibility | None]  # for each distinct mask; None where it has no such form
# Set by a remedy that has read this call's masks, for the one that it hands the graph on to.
READING: ContextVar[Reading | None] = ContextVar("mask_reading", default=None)


class MaskReader:
    def __init__(self, graph: GraphModule, masks: Iterable[Mask]) -> None:
        self.masks = list(dict.fromkeys(masks))
        self._operands = list(dict.fromkeys(node for mask in self.masks for node in mask.operands))
        self._part = Part(graph, self._operands, edit=simplify)
        self._lengths = [
            [Size.find(graph.graph, size) for size in (mask.query_length, mask.key_length)] for mask in self.masks
        ]
        inputs = (node for node in self._part.inputs if isinstance(fx.example(node), Tensor))
        self.tensor_inputs = sorted(inputs, key=lambda node: fx.stored_tensor(node) is not None)  # buffers last
        self._by_sizes: dict[tuple[Any, ...], Reading] = {}

    def read(self, values: dict[Node, Any]) -> Reading | None:
        """None under a stream capture, unless the sizes settle it."""
        if self.tensor_inputs:
            return None if is_capturing() else self.read_with(values, [])[0]
        lengths = (size.of(values) for pair in self._lengths for size in pair if size)
        sizes = (*map(values.__getitem__, self._part.inputs), *lengths)
        reading = self._by_sizes.get(sizes)
        if reading is None and not is_capturing():
            reading = [each and Visibility(each.band, unmasked=each.unmasked) for each in self.read_with(values, [])[0]]
            if len(self._by_sizes) >= MAX_REMEMBERED_SHAPES:
                self._by_sizes.clear()
            self._by_sizes[sizes] = reading
        return reading

    def read_with(self, values: dict[Node, Any], others: list[list[Tensor]]) -> tuple[Reading, list[list[np.ndarray]]]:
        """The other tensors are fetched in the same wait."""
        operands = dict(zip(self._operands, self._part(values), strict=True))
        lengths = [[size.of(values) if size else 0 for size in pair] for pair in self._lengths]
        groups = [_summarize(mask, operands, *pair) for mask, pair in zip(self.masks, lengths, strict=True)] + others
        arrays = _fetch([tensor for group in groups for tensor in group])
        fetched = [[next(arrays) for _ in group] for group in groups]
        reading = [
            _interpret(mask, each, *pair) for mask, each, pair in zip(self.masks, fetched, lengths, strict=False)
        ]
        return reading, fetched[len(reading) :]


def _fetch(tensors: Sequence[Tensor]) -> Iterator[np.ndarray]:
    distinct = {id(tensor): tensor for tensor in tensors}
    copies = {key: tensor.to("cpu", non_blocking=tensor.is_cuda) for key, tensor in distinct.items()}
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    copied = [torch.cuda.current_stream(device).record_event() for device in devices]
    use_the_wait()
    for event in copied:
        event.synchronize()
    return (copies[id(tensor)].numpy() for tensor in tensors)


def _summarize(mask: Mask, operands: dict[Node, Tensor], queries: int, keys: int) -> list[Tensor]:
    """The visible keys, or each query's span of them; then, for each additive factor, whether it only hides."""
    only_hides: list[Tensor] = []

    def visible(factors: Sequence[Factor], rows: slice) -> Tensor:
        seen = []
        for factor in factors:
            parts = [operands[node] for node in factor.operands]
            parts = [part[..., rows, :] if part.ndim > 1 and part.shape[-2] > 1 else part for part in parts]
            seen.append(factor.compare(*parts) if factor.compare else parts[0])
            if seen[-1].is_floating_point():
                added, seen[-1] = seen[-1], seen[-1] == 0
                only_hides.append((seen[-1] | (added <= max(_HIDDEN, torch.finfo(added.dtype).min))).all())
        while len(seen) > 1:
            seen.append(seen.pop() & seen.pop())
        return seen[0]

    if not mask.pairs:
        return [visible(mask.keys, slice(None)), *only_hides] if mask.keys else []
    batch = max(len(operands[node]) if operands[node].ndim == 4 else 1 for node in mask.operands)
    spans, step = [], max(1, MAX_PAIRS // (batch * keys))
    for first in range(0, queries, step):
        seen = visible((*mask.pairs, *mask.keys), slice(first, first + step))
        seen = seen.expand(batch, 1, min(step, queries - first), keys)[:, 0]
        seen = seen if mask.band.right is None else seen.tril(first + mask.band.right)
        seen = (seen if mask.band.left is None else seen.triu(first - mask.band.left)).to(torch.uint8)
        spans.append(torch.stack([seen.argmax(-1), keys - seen.flip(-1).argmax(-1), seen.sum(-1, dtype=torch.int32)]))
    return [torch.cat(spans, -1), *only_hides]


def _interpret(mask: Mask, summary: list[np.ndarray], queries: int, keys: int) -> Visibility | None:
    """The lengths are known only if the mask has pairs or a window."""
    if not all(summary[1:]):
        return None
    if mask.pairs:
        first, end, count = summary[0]
        return _from_spans(mask.band, first, end, count, keys)
    if any(bound is not None and bound < 0 for bound in mask.band):
        return None
    if summary and not summary[0].all():
        kept = np.atleast_1d(summary[0])
        return Visibility(mask.band, kept.reshape(-1, kept.shape[-1]))
    left, right = mask.band
    if left is not None and left < queries - 1:
        return Visibility(mask.band)
    if right == 0:
        return Visibility(mask.band, unmasked=CAUSAL)
    return Visibility(mask.band, unmasked=FULL if right is None or right >= keys - 1 else None)


def _from_spans(band: Band, first: np.ndarray, end: np.ndarray, count: np.ndarray, keys: int) -> Visibility | None:
    """Each query sees `count` keys, from `first` to just before `end`. `band` is what the graph suggests."""
    own = np.arange(first.shape[1])
    if (count == keys).all():
        return Visibility(band, unmasked=FULL)
    if (count == own + 1).all() and (end == count).all():
        return Visibility(band if band.right == 0 else CAUSAL, unmasked=CAUSAL)
    kept = (count > 0) & (first <= own) & (own < end)
    starts = kept & (first == own)
    if len(own) != keys or (kept & (end - first != count)).any() or (kept & ~starts)[:, 1:][~kept[:, :-1]].any():
        return None
    start = np.maximum.accumulate(np.where(starts, own, 0), axis=1)
    stops = np.pad(np.where(starts | ~kept, own, keys)[:, 1:], ((0, 0), (0, 1)), constant_values=keys)
    stop = np.minimum.accumulate(stops[:, ::-1], axis=1)[:, ::-1]
    first, end, start, stop, own = (np.broadcast_to(each, kept.shape)[kept] for each in (first, end, start, stop, own))
    behind, ahead = (int(each.max(initial=0)) for each in (own - first, end - 1 - own))
    left = band.left if (first == start).all() else behind
    right = band.right if ahead and (end == stop).all() else ahead
    fits = (first == (start if left is None else np.maximum(start, own - left))).all()
    fits &= (end == (stop if right is None else np.minimum(stop, own + right + 1))).all()
    return Visibility(Band(left, right), kept, starts) if fits and kept.any() else None
