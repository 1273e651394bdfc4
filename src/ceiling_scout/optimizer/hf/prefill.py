"""The calls of `generate` that come before its first step: the encoder's, and the prompt's."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ceiling_scout.optimizer.hf.any_batch import AnyBatch, as_written
from ceiling_scout.optimizer.hf.decode_step import ENCODER_OUTPUTS, input_names
from ceiling_scout.optimizer.padding.packed_graph import PADDING_IS_UNREAD
from ceiling_scout.optimizer.remedy import Runnable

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
            # Images would need a trace for each of their sizes, and a lone token one of its own.
            if tokens.shape[1] == 1 or any(name not in _TEXT and _is_media(value) for name, value in inputs.items()):
                return as_written(self._forward, inputs)
            inputs = self._as_if_padded(inputs, tokens)
        if not _is_one_batch(inputs):
            return self._forward(**inputs)
        is_source_text = self._model.main_input_name == "input_ids"
        entered = PADDING_IS_UNREAD.set(is_cache_private and is_decoder_only)
        try:
            return self._prompt.on(inputs, lambda name: name != ENCODER_OUTPUTS or is_source_text)
        finally:
            PADDING_IS_UNREAD.reset(entered)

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
