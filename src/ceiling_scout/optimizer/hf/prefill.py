"""The calls of `generate` that come before its first step: the encoder's, and the prompt's."""

import functools
import inspect
import math
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ceiling_scout.optimizer.hf import recurrent_states
from ceiling_scout.optimizer.hf.any_batch import AnyBatch, as_written
from ceiling_scout.optimizer.hf.decode_step import CACHE, ENCODER_OUTPUTS, input_names, source_length
from ceiling_scout.optimizer.padding.packed_graph import PADDING_IS_UNREAD
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.cudagraph import IS_LONG_CALL

CONV_TAPS = 4  # of most hybrids, which pad a shorter prompt
MIN_UNCAPTURED_WORK = 1.5e12  # multiply-adds for each layer: about 4 ms, or 2 ms if half is padding
_EMBEDDINGS = "inputs_embeds"
_TEXT = ("input_ids", "attention_mask", "position_ids", "token_type_ids", _EMBEDDINGS)


class Prefill:
    def __init__(self, model: Any, forward: Runnable) -> None:
        self._model, self._forward, self._names = model, forward, input_names(model)
        self._takes_mask = "attention_mask" in inspect.signature(type(model).forward).parameters
        self._prompt, self._encoders = AnyBatch(forward), dict[torch.nn.Module, AnyBatch]()

    @property
    def is_one_graph(self) -> bool:
        return self._prompt.is_one_graph

    def encode(self, inputs: dict[str, Any]) -> Any:
        encoder = self._model.get_encoder()
        if not _is_one_batch(inputs):
            return encoder(**inputs)
        if encoder not in self._encoders:
            self._encoders = {encoder: AnyBatch(self._forward, encoder)}
        return self._encoders[encoder].on(inputs, _TEXT.__contains__)

    def __call__(self, inputs: dict[str, Any], is_cache_private: bool) -> Any:
        """For an empty cache. If only `generate` will see that, it needs no keys and values for the padding."""
        tokens = next((each for name in (self._names.ids, _EMBEDDINGS) if (each := inputs.get(name)) is not None), None)
        if tokens is None or torch.is_grad_enabled():
            return self._forward(**inputs)
        is_decoder_only = not self._model.config.is_encoder_decoder
        if is_decoder_only:
            # Images would need a trace for each of their sizes, and so few tokens one of their own.
            is_short = tokens.shape[1] < (CONV_TAPS if recurrent_states.layers_of(inputs.get(CACHE)) else 2)
            if is_short or any(name not in _TEXT and _is_media(value) for name, value in inputs.items()):
                return as_written(self._forward, inputs)
            inputs = self._as_if_padded(inputs, tokens)
        if not _is_one_batch(inputs):
            return self._forward(**inputs)
        is_source_text = self._model.main_input_name == "input_ids"
        entered = PADDING_IS_UNREAD.set(is_cache_private and is_decoder_only)
        timed = IS_LONG_CALL.set(self._hides_the_host(inputs, tokens))
        try:
            return self._prompt.on(inputs, lambda name: name != ENCODER_OUTPUTS or is_source_text)
        finally:
            IS_LONG_CALL.reset(timed)
            PADDING_IS_UNREAD.reset(entered)

    def _hides_the_host(self, inputs: dict[str, Any], tokens: Tensor) -> bool:
        """Whether the prompt, or the encoder before it, takes the GPU longer than launching the layers takes."""
        count = len(tokens) * (source_length(inputs) or tokens.shape[1])
        return count * self._weights_for_each_layer >= MIN_UNCAPTURED_WORK

    @functools.cached_property
    def _weights_for_each_layer(self) -> float:
        """Of the linear layers that all tokens pass through, for each of the decoder's layers."""
        model = self._model
        part, head = model.get_encoder() if model.config.is_encoder_decoder else model, model.get_output_embeddings()
        linears = (each for each in part.modules() if isinstance(each, torch.nn.Linear) and each is not head)
        layers = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", math.inf)
        return sum(each.in_features * each.out_features for each in linears) / layers

    def _as_if_padded(self, inputs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
        """`generate` may drop a mask that hides nothing, and then gives all rows one set of positions."""
        shape, positions = tokens.shape[:2], inputs.get("position_ids")
        if self._takes_mask and inputs.get("attention_mask") is None:
            inputs = inputs | {"attention_mask": torch.ones(shape, dtype=torch.int64, device=tokens.device)}
        if positions is not None and positions.ndim == 2:
            inputs = inputs | {"position_ids": positions.expand(shape)}
        return dict(sorted(inputs.items()))  # Dynamo guards their order


def _is_media(value: Any) -> bool:
    return _holds_more(value) or (isinstance(value, Tensor) and value.is_floating_point())


def _holds_more(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and bool(value)


def _is_one_batch(inputs: dict[str, Any]) -> bool:
    parts = [
        part for value in inputs.values() for part in (value.values() if isinstance(value, ModelOutput) else [value])
    ]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    return (
        not any(map(_holds_more, parts))
        and all(each.ndim == 2 or (each.ndim > 2 and each.is_floating_point()) for each in tensors)
        and len({len(each) for each in tensors}) == 1
    )
