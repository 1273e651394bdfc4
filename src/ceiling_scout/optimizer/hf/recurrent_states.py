"""The part of a hybrid's cache that does not grow: each linear layer's convolution window and recurrent state.

The model updates these in place, so a step must run once for each token.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from transformers.cache_utils import LinearAttentionAndFullAttentionLayer, LinearAttentionLayer

from ceiling_scout.compat.torch import foreach_add_, foreach_zero_

KINDS = (LinearAttentionLayer, LinearAttentionAndFullAttentionLayer)
_TABLES = ("conv_states", "recurrent_states")
_COUNTER = "cumulative_length_linear"  # of tokens, on the device, in later releases


def layers_of(cache: Any) -> list[Any]:
    return [layer for layer in getattr(cache, "layers", ()) if isinstance(layer, LinearAttentionLayer)]


def _places(layers: Sequence[Any]) -> Iterator[tuple[dict[int, Any], int]]:
    tables = (getattr(layer, name) for layer in layers for name in _TABLES)
    return ((table, key) for table in tables for key, state in table.items() if state is not None)


def states_of(cache: Any) -> list[Tensor]:
    return [table[key] for table, key in _places(layers_of(cache))]


def put_states(layers: Sequence[Any], states: Sequence[Tensor]) -> None:
    for (table, key), state in zip(list(_places(layers)), states, strict=True):
        table[key] = state


def set_length(cache: Any, length: int) -> None:
    used = (layer for layer in layers_of(cache) if layer.has_previous_state[0])
    if counters := [getattr(layer, _COUNTER) for layer in used if hasattr(layer, _COUNTER)]:
        foreach_zero_(counters)
        foreach_add_(counters, length)


class StateLayer(LinearAttentionLayer):
    """Serves one step. It counts no tokens, since the host sets the position."""

    position: Tensor

    def take_after(self, layer: Any, position: Tensor) -> None:
        for name, value in vars(layer).items():
            if name not in (*vars(self), _COUNTER):
                setattr(self, name, dict(value) if isinstance(value, dict) else value)
        self.position, self.is_counted = position, False

    def increase_count(self, state_idx: int) -> None:
        self.is_counted = True

    def get_seq_length(self) -> Any:
        return self.position[0] + 1 if self.is_counted else self.position[0]
