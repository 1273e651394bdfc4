"""Runs one call of a graph on packed tokens: the prologue, one wait for the masks, the core, and the epilogue."""

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.kernels.ops.varlen_attention.op import is_supported
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.layout import memory_order
from ceiling_scout.optimizer.padding.core import core_graph
from ceiling_scout.optimizer.padding.epilogue import Epilogue
from ceiling_scout.optimizer.padding.exits import Returned, find_exits
from ceiling_scout.optimizer.padding.filled_buffers import concatenate_filled_buffers
from ceiling_scout.optimizer.padding.flat_graph import flattened
from ceiling_scout.optimizer.padding.hazards import add_to_losses_out_of_place, check_effects, check_returned_views
from ceiling_scout.optimizer.padding.lazy_outputs import LazyOutput, lazy_outputs
from ceiling_scout.optimizer.padding.mask_reader import MaskReader, Reading
from ceiling_scout.optimizer.padding.masks import Band
from ceiling_scout.optimizer.padding.obstacles import LABELLED_PADDING, ODD_MASK, READ_PADDING, Obstacles
from ceiling_scout.optimizer.padding.packing import Buckets, Packing
from ceiling_scout.optimizer.padding.padded_call import PaddedCall, Usage
from ceiling_scout.optimizer.padding.partition import Unpackable, partition
from ceiling_scout.optimizer.padding.real_reads import is_slice
from ceiling_scout.optimizer.padding.sdpa import arguments_of
from ceiling_scout.optimizer.padding.shifted_loss import unshift_losses
from ceiling_scout.optimizer.padding.subgraphs import Part, Size, with_ancestors
from ceiling_scout.optimizer.padding.zero_padded import zero_padded
from ceiling_scout.optimizer.runtime.cudagraph import IS_LONG_CALL

Bands = tuple[Band, ...]  # one for each distinct mask
# Set by a caller that reads each row's last position and masks the padding of all else, as `generate` does.
PADDING_IS_UNREAD = ContextVar("padding_is_unread", default=False)


class Batch(NamedTuple):
    """A call that can be packed."""

    values: dict[Node, Any]  # of the inputs and the prologue
    shape: tuple[int, int]
    positions: np.ndarray  # of the real tokens in the flattened batch
    offsets: np.ndarray  # of the sequences among those
    bands: Bands
    picked: dict[Node, np.ndarray]  # for each pick, its places among the real tokens

    @property
    def padding(self) -> float:
        return 1 - len(self.positions) / (self.shape[0] * self.shape[1])

    @property
    def is_padded_on_the_right(self) -> bool:
        return int(np.count_nonzero((self.positions + 1) % self.shape[1] == 0)) < self.shape[0]


class PackedGraph:
    """Raises `Unpackable` if no call of the graph could be packed. Make it in the modes of the trace."""

    def __init__(self, graph: GraphModule, zero_padding: bool) -> None:
        flat = flattened(graph)
        concatenate_filled_buffers(flat)
        unshift_losses(flat)
        add_to_losses_out_of_place(flat)
        self._cut = cut = partition(flat)
        self._exits = exits = find_exits(cut)
        if not zero_padding:
            check_returned_views(cut, {each.place for each in exits.returned if each.index is not ...})
        self._zero_padding = zero_padding
        self._inputs = list(flat.graph.find_nodes(op="placeholder"))
        self._reader = MaskReader(flat, cut.masks.values())
        self.mask_input = self._inputs.index(self._reader.tensor_inputs[0])
        self._attentions = {
            (self._reader.masks.index(mask), value.device, value.dtype, size, dropout, value.requires_grad)
            for node, mask in cut.masks.items()
            for value, given in [(fx.example(node), arguments_of(node))]
            for size, dropout in [(fx.example(given["query"]).shape[-1], given["dropout_p"])]
        }
        attention = next(iter(cut.masks))
        self._device = fx.example(attention).device
        batch, length = (Size.find(flat.graph, size) for size in fx.shape(attention)[0:3:2])
        if not (batch and length) or any(fx.example(node).device != self._device for node, at, _ in cut.inputs if at):
            raise Unpackable("its tokens do not come as one batch on one device")
        if not self._supports(tuple(mask.band for mask in self._reader.masks)):
            raise Unpackable("there is no variable-length kernel for its attention")
        self._sizes, self._buckets = (batch, length), Buckets(self._device)
        self._orders = {node: memory_order(fx.example(node), range(len(fx.shape(node)))) for node in exits.outputs}
        self.is_symbolic = not all(isinstance(size, int) for size in cut.grid)
        self.returns_padding = bool(exits.returned) and not zero_padding
        self.returns_only_padded = not (exits.fills or exits.picks)
        self.embeds = any(fx.op_name(node) == "embedding" for node in flat.graph.nodes)
        self._cut_out_parts()

    def _cut_out_parts(self) -> None:
        cut, exits, flat = self._cut, self._exits, self._cut.graph
        first = [*(each.node for each in cut.inputs), *(node for read in exits.reads for node in read.nodes)]
        ahead = with_ancestors(first)
        check_effects(cut, ahead)
        lazy = {each.place for each in exits.returned}
        results = [None if at in lazy else each for at, each in enumerate(cast(Any, flat.graph.output_node().args[0]))]
        given = {*exits.fills, *exits.picks, *ahead}
        self.epilogue = Epilogue(flat, results, given, set(cut.effects) - set(cut.core), cut.grid.batch)
        needed = dict.fromkeys([*first, *(node for node in self.epilogue.inputs if node in ahead)])
        self._from_prologue = [node for node in needed if node.op != "placeholder"]
        self._prologue = Part(flat, self._from_prologue)
        writes = set(cut.effects) & set(cut.core) if lazy else ()
        self._padded = Part(flat, [each.source for each in exits.returned], effects=writes)
        self._are_weights = [fx.stored_tensor(node) is not None for node in self._padded.inputs]

    def inspect(self, args: Sequence[Any], obstacles: Obstacles) -> tuple[Reading, Batch | None]:
        """No batch if this call has to keep its padding; `obstacles` is then told why."""
        values = dict(zip(self._inputs, args, strict=True))
        values.update(zip(self._from_prologue, self._prologue(values), strict=True))
        shape = self._sizes[0].of(values), self._sizes[1].of(values)
        reading, fetched = self._reader.read_with(values, [read.wanted(values, shape) for read in self._exits.reads])
        seen = [each for each in reading if each is not None]
        bands = tuple(each.band for each in seen)
        if len(seen) < len(reading) or not all(map(seen[0].has_tokens_of, seen[1:])) or not self._supports(bands):
            obstacles.of_batch = ODD_MASK
            return reading, None
        kept = np.broadcast_to(True if seen[0].kept is None else seen[0].kept, shape)
        for place, (read, each) in enumerate(zip(self._exits.reads, fetched, strict=True)):
            if not read.spares_padding(kept, each, values):
                obstacles.of_batch = LABELLED_PADDING if place < len(self._cut.targets) else READ_PADDING
                return reading, None
        positions = np.flatnonzero(kept)
        if (offsets := _offsets(positions, shape, seen[0].starts, bands)) is None:
            obstacles.of_batch = ODD_MASK
            return reading, None
        picked = {}
        for node, read in self._exits.picks.items():
            index = read.on_host(fetched[self._exits.reads.index(read)], values)
            picked[node] = np.asarray(positions.searchsorted(np.arange(kept.size).reshape(shape)[index]))
        return reading, Batch(values, shape, positions, offsets, bands, picked)

    def pack(self, batch: Batch) -> tuple[Packing, list[Tensor]]:
        """Returns the core's arguments too."""
        packing, values = (
            Packing(batch.shape, batch.positions, batch.offsets, self._buckets, self._device),
            batch.values,
        )
        args = [
            packing.pack(values[node], axes, filler) if axes else values[node]
            for node, axes, filler in self._cut.inputs
        ]
        return packing, [*args, packing.cu_seqlens, packing.longest]

    def core(self, bands: Bands, args: Sequence[Tensor]) -> GraphModule:
        return core_graph(self._cut, self._exits.outputs, dict(zip(self._reader.masks, bands, strict=True)), args)

    def finish(self, batch: Batch, packing: Packing, results: Sequence[Tensor], usage: Usage) -> tuple[Any, ...]:
        packed, values = dict(zip(self._exits.outputs, results, strict=True)), batch.values
        for node, fill in self._exits.fills.items():
            axes = self._cut.core[node].axes
            values[node] = packing.unpack(packed[node], axes, fill, self._orders[node]) if axes else packed[node]
        for node, places in batch.picked.items():
            values[node] = packing.pick(packed[node.all_input_nodes[0]], places)
        outputs = self.epilogue(values)
        if PADDING_IS_UNREAD.get() and not batch.is_padded_on_the_right:
            return self._with_zero_padding(outputs, packed, packing)
        returned = [self._returned(each, packed[each.source], packing) for each in self._exits.returned]
        if self.returns_padding and batch.padding:
            args = [values[node] for node in self._padded.inputs]
            call = PaddedCall(self._padded.run, args, self._are_weights, self._device, usage)
            tensors = lazy_outputs(returned, call)
        else:  # fused-loss's logits are to stay uncomputed
            tensors = tuple(
                each.unpack(each.packed, 0) if type(each.packed) is Tensor else lazy_outputs([each], None)[0]
                for each in returned
            )
        pairs = list(zip(self._exits.returned, tensors, strict=True))
        wholes = {each.source: tensor for each, tensor in pairs if each.index is ...}
        for each, tensor in pairs:
            is_view = each.index is not ... and each.source in wholes  # so that a write shows in both
            outputs[each.place] = wholes[each.source][each.index] if is_view else tensor
        return tuple(outputs)

    def _with_zero_padding(self, outputs: list[Any], packed: dict[Node, Tensor], packing: Packing) -> tuple[Any, ...]:
        """A KV cache has many tensors alike, which are unpacked together."""
        groups: dict[tuple[Any, ...], list[Returned]] = {}
        is_large = IS_LONG_CALL.get() and packing.shape[0] > 1  # a launch for each then costs no time
        for each in self._exits.returned:
            tensor = packed[each.source]
            if is_large and each.index is ... and type(tensor) is Tensor:
                outputs[each.place] = zero_padded(packing, tensor, each.axes)
            else:
                groups.setdefault((each.axes, tensor.shape, tensor.dtype), []).append(each)
        for (axes, *_), group in groups.items():
            for each, tensor in zip(group, packing.unpack_all([packed[e.source] for e in group], axes), strict=True):
                outputs[each.place] = tensor if each.index is ... else tensor[each.index]
        return tuple(outputs)

    def _returned(self, returned: Returned, packed: Tensor, packing: Packing) -> LazyOutput:
        shape: Sequence[int] = packing.padded_shape(packed, returned.axes)
        if returned.index is not ...:
            shape = torch.empty(shape, device="meta")[returned.index].shape
        unpack = functools.partial(_unpack, packing, returned, self._orders[returned.source])
        index = (slice(None),) * 2 if returned.index is ... else returned.index
        if returned.axes == (0, 1, False) and type(packed) is Tensor and is_slice(index):
            return LazyOutput(packed, shape, unpack, lambda: packing.kept()[index[:2]])
        return LazyOutput(packed, shape, unpack)

    def _supports(self, bands: Bands) -> bool:
        return all(
            device == self._device and is_supported(device, dtype, size, bands[mask], dropout, trains)
            for mask, device, dtype, size, dropout, trains in self._attentions
        )


def _unpack(packing: Packing, returned: Returned, order: list[int], packed: Tensor, padding: Tensor | float) -> Tensor:
    return packing.unpack(packed, returned.axes, padding, order)[returned.index]


def _offsets(
    positions: np.ndarray, shape: tuple[int, ...], starts: np.ndarray | None, bands: Bands
) -> np.ndarray | None:
    """None for an empty row, whose NaN in a mean reaches every gradient, and for holes that a window would count."""
    batch, length = shape
    rows = np.searchsorted(positions, np.arange(batch + 1) * length)
    counts = np.diff(rows)
    if not counts.all():
        return None
    if starts is not None:
        return np.append(np.searchsorted(positions, np.flatnonzero(np.broadcast_to(starts, shape))), len(positions))
    has_window = any(left is not None or right for left, right in bands)
    return None if has_window and (positions[rows[1:] - 1] - positions[rows[:-1]] >= counts).any() else rows
