"""Fixed buffers behind a growing KV cache.

`generate` keeps its own cache, which is always valid: after each step its layers are views of the filled part of the
buffers. So beams, cropping and whatever else reads or replaces them need no code here.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    StaticCache,
    StaticLayer,
)

from ceiling_scout.compat.torch import foreach_copy_, foreach_zero_
from ceiling_scout.kernels.runtime.device import next_power_of_two
from ceiling_scout.optimizer.hf import recurrent_states
from ceiling_scout.optimizer.padding.zero_padded import copy_onto_zeros
from ceiling_scout.optimizer.runtime.stand_ins import Shown

MIN_CAPACITY = 256
MAX_IDLE_CALLS = 16  # in a row that need under a quarter of the memory, which is then given back

Shape = tuple[int, ...]
_KINDS = (DynamicLayer, DynamicSlidingWindowLayer, *recurrent_states.KINDS)


def capacity_for(length: int) -> int:
    """Multiples of 256 up to 2048, and then four for each doubling."""
    unit = max(MIN_CAPACITY, next_power_of_two(length) // 8)
    return -(-length // unit) * unit


def rows_for(batch: int) -> int:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96..."""
    unit = min(next_power_of_two(batch), max(8, next_power_of_two(batch) // 4))
    return -(-batch // unit) * unit


def is_dynamic(cache: Any) -> bool:
    own = cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache
    return type(own) is DynamicCache and not own.offloading and all(type(layer) in _KINDS for layer in own.layers)


def can_back(cache: Any) -> bool:
    """Only plain caches that hold something: subclasses keep state that we know nothing of."""
    if type(cache) is not EncoderDecoderCache:
        return _is_plain(cache, _KINDS)
    return can_back(cache.self_attention_cache) and _is_plain(cache.cross_attention_cache, (DynamicLayer,))


def _is_plain(cache: Any, kinds: tuple[type, ...]) -> bool:
    if type(cache) is not DynamicCache or cache.offloading or any(type(layer) not in kinds for layer in cache.layers):
        return False
    if not (filled := _filled(cache)) or any(getattr(layer, "record_past", False) for layer in cache.layers):
        return False
    length = length_of(cache)
    return length > 0 and all(layer.get_seq_length() == length for layer in _with_keys(cache)[: len(filled)])


def length_of(cache: Any) -> int:
    """A hybrid's linear layers count on the device, if at all."""
    layers = _with_keys(cache) if recurrent_states.layers_of(cache) else []
    return (layers[0] if layers else cache).get_seq_length()


def layers_of(cache: Any) -> tuple[list[Any], list[Any]]:
    """Those of self-attention, and those of cross-attention."""
    if isinstance(cache, EncoderDecoderCache):
        return _filled(cache.self_attention_cache), _filled(cache.cross_attention_cache)
    return _filled(cache), []


def _filled(cache: Any) -> list[Any]:
    """A decoder's cache may have as many layers as its deeper encoder."""
    return [layer for layer in _with_keys(cache) if layer.keys is not None]


def _with_keys(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if hasattr(layer, "keys")]


def tensors_of(cache: Any) -> list[Tensor]:
    return _keys_and_values(cache) + recurrent_states.states_of(cache)


def _keys_and_values(cache: Any) -> list[Tensor]:
    return [tensor for layers in layers_of(cache) for layer in layers for tensor in (layer.keys, layer.values)]


def layout_of(cache: Any) -> tuple[tuple[object, ...], ...]:
    pairs = zip(buffer_shapes(cache, 0, 0), tensors_of(cache), strict=True)
    return tuple((shape, each.dtype, each.device) for shape, each in pairs)


def buffer_shapes(cache: Any, capacity: int, cross_capacity: int) -> list[Shape]:
    own = 2 * len(layers_of(cache)[0])
    lengths = ((each, capacity if at < own else cross_capacity) for at, each in enumerate(_keys_and_values(cache)))
    shapes = [(rows_for(len(each)), each.shape[1], length, each.shape[3]) for each, length in lengths]
    return shapes + [(rows_for(len(each)), *each.shape[1:]) for each in recurrent_states.states_of(cache)]


class Arena:
    """The memory that the buffers of all batch sizes and capacities share: one of them is in use at a time."""

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        self._idle_calls = 0

    def holds(self, shapes: Sequence[Shape], likes: Sequence[Tensor]) -> bool:
        return self._is_for(likes) and all(map(operator.le, map(math.prod, shapes), map(len, self._blocks)))

    def grow(self, shapes: Sequence[Shape], likes: Sequence[Tensor]) -> None:
        """Buffers made before keep the old memory, so drop them first."""
        sizes = list(map(math.prod, shapes))
        sizes = list(map(max, sizes, map(len, self._blocks))) if self._is_for(likes) else sizes
        self._blocks, self._idle_calls = [], 0
        with torch.inference_mode(False):  # a later call may be outside it
            pairs = zip(likes, sizes, strict=True)
            self._blocks = [torch.empty(size, dtype=like.dtype, device=like.device) for like, size in pairs]

    def tensors(self, shapes: Sequence[Shape]) -> list[Tensor]:
        """Not views, of which Dynamo would guard the base too."""
        with torch.inference_mode(False):
            pairs = zip(self._blocks, shapes, strict=True)
            return [block.new_empty(0).set_(block.untyped_storage()).resize_(shape) for block, shape in pairs]

    def is_idle_after(self, used: Sequence[Tensor]) -> bool:
        is_small = 4 * sum(map(Tensor.numel, used)) < sum(map(len, self._blocks))
        self._idle_calls = self._idle_calls + 1 if is_small else 0
        return self._idle_calls >= MAX_IDLE_CALLS

    def _is_for(self, likes: Sequence[Tensor]) -> bool:
        return [(each.dtype, each.device) for each in likes] == [(each.dtype, each.device) for each in self._blocks]


class Buffers:
    """Cross-attention's keys and values are copied in once, and padded with zeros. Rows past the batch are filler."""

    def __init__(self, cache: Any, tensors: list[Tensor]) -> None:
        own, both = 2 * len(layers_of(cache)[0]), len(_keys_and_values(cache))
        self.tensors, self.own, self.cross, self.states = tensors, tensors[:own], tensors[own:both], tensors[both:]
        self.capacity, self.cross_capacity = tensors[0].shape[2], self.cross[0].shape[2] if self.cross else 0
        with torch.inference_mode(False):
            self.position = torch.zeros(1, dtype=torch.int64, device=tensors[0].device)
        self._views: list[Tensor] = []
        self.rows = self.batch = len(tensors[0])

    def are_behind(self, cache: Any) -> bool:
        """Whether the cache is still as the last step left it."""
        now = tensors_of(cache)
        return len(self._views) == len(now) and all(map(operator.is_, self._views, now))

    def load(self, cache: Any) -> None:
        if is_cleared := not self._views:
            foreach_zero_(self.tensors)  # a mask does not hide a NaN that an earlier sequence left
        length, held = length_of(cache), tensors_of(cache)
        self.batch = len(held[0])
        places = [
            self._real_rows(buffer).narrow(2, length - tensor.shape[2] if index < len(self.own) else 0, tensor.shape[2])
            for index, (buffer, tensor) in enumerate(zip(self.own + self.cross, held, strict=False))
        ]
        states = list(map(self._real_rows, self.states))
        self._views = places + states
        left = [pair for pair in zip(self._views, held, strict=True) if not (is_cleared and copy_onto_zeros(*pair))]
        if left:
            foreach_copy_(*map(list, zip(*left, strict=True)))
        recurrent_states.put_states(recurrent_states.layers_of(cache), states)
        for index, layer in enumerate(itertools.chain(*layers_of(cache))):
            layer.keys, layer.values = places[2 * index : 2 * index + 2]

    def as_static_cache(self, cache: Any, shown: Shown, cross_dims: Sequence[int]) -> Any:
        own = [shown(each, 0, 2, is_large=True) for each in self.own]
        pairs = zip(own[::2], own[1::2], layers_of(cache)[0], strict=True)
        static = _Static([_Layer(keys, values, self.position, layer.is_sliding) for keys, values, layer in pairs])
        if recurrent_states.layers_of(cache):
            static.layers = self._among_states(static.layers, cache, shown)
        if not self.cross:
            return static
        cross = Cache(layers=[DynamicLayer() for _ in self.cross[::2]])
        for layer, keys, values in zip(cross.layers, self.cross[::2], self.cross[1::2], strict=True):
            layer.keys, layer.values = (shown(each, *cross_dims, is_large=True) for each in (keys, values))
            layer.is_initialized = True
        return EncoderDecoderCache(static, cross)

    def show(self, cache: Any, length: int) -> None:
        views: list[Tensor] = []
        own = list(map(self._real_rows, self.own))
        for layer, keys, values in zip(layers_of(cache)[0], own[::2], own[1::2], strict=True):
            count = length
            if layer.is_sliding:
                layer.cumulative_length, count = length, min(length, layer.sliding_window - 1)
            layer.keys, layer.values = keys.narrow(2, length - count, count), values.narrow(2, length - count, count)
            views += (layer.keys, layer.values)
        self._views[: len(views)] = views
        recurrent_states.set_length(cache, length)

    def let_go(self, cache: Any | None) -> None:
        """The cache, if anyone will read it again, gets memory of its own."""
        for layer in () if cache is None else itertools.chain(*layers_of(cache)):
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        recurrent_states.put_states(
            recurrent_states.layers_of(cache), [state.clone() for state in recurrent_states.states_of(cache)]
        )
        self._views = []

    def _among_states(self, attention: list[Any], cache: Any, shown: Shown) -> list[Any]:
        """A hybrid's layers, in their order."""
        layers, waiting = list[Any](), iter(attention)
        for layer in cache.layers:
            ours: Any = next(waiting) if hasattr(layer, "keys") else object.__new__(recurrent_states.StateLayer)
            if type(layer) in recurrent_states.KINDS:
                ours = _BothLayer(ours.keys, ours.values, self.position, False) if hasattr(layer, "keys") else ours
                ours.take_after(layer, self.position)
            layers.append(ours)
        states = [shown(each, 0, is_large=True) for each in self.states]
        recurrent_states.put_states([each for each in layers if isinstance(each, recurrent_states.StateLayer)], states)
        return layers

    def _real_rows(self, buffer: Tensor) -> Tensor:
        return buffer if self.batch == self.rows else buffer[: self.batch]


class _Layer(StaticLayer):
    """Serves one step. The host sets the position, so running the step twice does no harm.

    A sliding layer keeps every token too, and its mask hides the old ones.
    """

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor, is_sliding: bool) -> None:
        self.keys, self.values, self.position, self.is_sliding = keys, values, position, is_sliding
        self.is_initialized, self.is_written = True, False

    @property
    def max_cache_len(self) -> int:
        return self.keys.shape[2]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.position, key_states.to(self.keys.dtype))
        self.values.index_copy_(2, self.position, value_states.to(self.values.dtype))
        self.is_written = True
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.position[0] + 1 if self.is_written else self.position[0]


class _BothLayer(_Layer, recurrent_states.StateLayer):
    """For attention and a scan side by side."""


class _Static(StaticCache):
    def __init__(self, layers: list[Any]) -> None:
        Cache.__init__(self, layers=layers)
