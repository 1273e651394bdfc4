"""A lean loop for greedy decoding and sampling. transformers' own takes longer on the host than a step on the GPU.

It learns that all sequences have ended only after it has launched the next step, so the GPU never waits for the host.
That one step is thrown away, so the loop is used only where nothing could notice it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import generation
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from ceiling_scout.compat.transformers import (
    KWARGS_UPDATE,
    is_users_cache,
    next_model_kwargs,
    only_counts_positions,
    pad_token_of,
    prefill,
)
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.hf.decode_step import CACHE, ENCODER_OUTPUTS, input_names
from ceiling_scout.optimizer.hf.decoder import Decoder
from ceiling_scout.optimizer.hf.live_rows import LiveRows
from ceiling_scout.optimizer.hf.sampling import Sampler, split_processors

_STEPS_OF_THE_LOOP = ("prepare_inputs_for_generation", KWARGS_UPDATE)


def can_decode(model: Any, input_ids: Tensor, options: dict[str, Any]) -> bool:
    """`options` are the keyword arguments of transformers' `_sample`."""
    criteria, config, cache = options["stopping_criteria"], options["generation_config"], options.get(CACHE)
    embedded = None if model.config.is_encoder_decoder else options.get("inputs_embeds")
    uncounted = 0 if embedded is None else embedded.shape[1] - input_ids.shape[1]  # positions, by the criteria
    most = getattr(model.config, "max_position_embeddings", math.inf) - uncounted
    return (
        not options.get("synced_gpus")
        and type(cache) in (DynamicCache, EncoderDecoderCache)
        and not is_users_cache(cache)
        and bool(options.get("use_cache"))
        and (pad_token_of(config) is not None or not _pads(criteria))
        and input_ids.shape[1] < _max_length(criteria) <= most
        and not (config.return_dict_in_generate or config.is_assistant or model.is_remote_code())
        and can_launch(input_ids.new_empty(len(input_ids), dtype=torch.float32))
    )


def decode(
    decoder: Decoder, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any,
    synced_gpus: bool = False, streamer: Any = None, **model_kwargs: Any,
) -> Tensor:  # fmt: skip
    """Once the model has a hook, as one that a processor has added, it takes no step too many."""
    model, steps = decoder.model, _max_length(stopping_criteria) - input_ids.shape[1]
    first_call = functools.partial(prefill, model, input_ids, generation_config, model_kwargs)
    # Reading the rules waits for the GPU, so an encoder's time would otherwise hide nothing.
    early = first_call() if model.config.is_encoder_decoder else None
    ends = [each.eos_token_id for each in stopping_criteria if type(each) is generation.EosTokenCriteria]
    pad = int(pad_token_of(generation_config)) if _pads(stopping_criteria) else 0
    processors, rules, start = split_processors(
        logits_processor, generation_config.do_sample, ends, pad, input_ids.shape[1]
    )
    outputs, early = first_call() if early is None else early, None
    logits = outputs.logits[:, -1].to(input_ids.device)
    # Rows that have ended are fed the pad token, and so are filler rows. It may be -1, if no row is meant to end.
    can_feed_pad = len(input_ids) == 1 or 0 <= pad < logits.shape[-1]
    # A streamer of the user's own may change the model, so it must have its token before the next step runs.
    runs_ahead = can_feed_pad and not is_users_code(streamer)
    runs_users_code = any(map(is_users_code, (streamer, *processors, *stopping_criteria)))
    scores = _processed(processors, input_ids, logits)  # which may cut the vocabulary short
    sampler = decoder.sampler_for(rules, scores.expand(len(input_ids), -1))
    sampler.begin(rules, input_ids, start)
    text = _Text(input_ids, sampler, stopping_criteria, streamer, rules.steps_with_no_end())
    next_inputs, live, is_chained = _NextInputs(model, model_kwargs), LiveRows(len(input_ids)), False
    while True:
        if is_chained:
            sampler.draw()
            decoder.sample(sampler)
        else:
            scores = _processed(processors, text.ids(), logits) if text.steps else scores
            if processors and len(scores) == 1 < len(input_ids):
                sampler.choose_for_all(scores)
            else:
                sampler.draw()
                sampler.choose(scores)
        all_ended = text.add()
        if runs_users_code:  # which may have moved the limit
            steps = _max_length(stopping_criteria) - input_ids.shape[1]
        is_last = text.steps >= steps or decoder.has_hooks() or not runs_ahead
        if is_last and (all_ended() or text.steps >= steps):
            break
        if is_chained and decoder.may_drop_rows() and (places := live.shrink(text.padded_rows, steps - text.steps)):
            kept, is_chained = torch.tensor(places, device=input_ids.device), False
            decoder.keep_rows(kept)
            next_inputs.keep_rows(kept)
            sampler.keep_rows(live.rows)
        if text.may_be_edited:
            sampler.mark_seen(text.ids())
            if is_chained:
                decoder.feed(sampler.of_kept_rows(text.ids()[:, -1:]))
        if not (is_chained := is_chained and decoder.step_again()):
            outputs = model(**next_inputs(outputs, sampler.of_kept_rows(text.ids())), return_dict=True)
            logits = outputs.logits[:, -1].to(input_ids.device)
            is_chained = can_feed_pad and not processors and next_inputs.are_plain and decoder.begin_chain()
        if not is_last and all_ended():
            break
    if streamer is not None:
        streamer.end()
    return text.ids()


def _processed(processors: list[Any], input_ids: Tensor, logits: Tensor) -> Tensor:
    scores = logits.to(torch.float32, copy=True) if processors else logits  # a processor may write in place
    for processor in processors:
        scores = processor(input_ids, scores)
    return scores


class _Text:
    """The sequences so far, and whether they have ended."""

    def __init__(self, prompt: Tensor, sampler: Sampler, criteria: Any, streamer: Any, steps_with_no_end: int) -> None:
        self._ids, self._sampler, self._streamer, self._pads = prompt, sampler, streamer, _pads(criteria)
        self._steps_with_no_end, self.steps, self._steps_in_ids = steps_with_no_end, 0, 0
        self.padded_rows: list[int] = []  # for each row, whether it was last seen to have ended for good
        ours = (generation.MaxLengthCriteria, generation.EosTokenCriteria)
        self._criteria = [each for each in criteria if type(each) not in ours]
        self.may_be_edited = any(map(is_users_code, self._criteria))
        # Without an end token, transformers goes on with a row that a criterion has stopped.
        self._ended = sampler.ended if self._pads or not self._criteria else torch.zeros_like(sampler.ended)

    def ids(self) -> Tensor:
        if self._steps_in_ids < self.steps:
            self._ids = torch.cat([self._ids, self._sampler.tokens(self._steps_in_ids, self.steps)], 1)
            self._steps_in_ids = self.steps
        return self._ids

    def add(self) -> Callable[[], bool]:
        """For the token just chosen. Call the result once: it streams the token, and says whether all have ended."""
        self.steps += 1
        if self.steps % len(self._sampler.state.tokens) == 0:
            self.ids()
        for criterion in self._criteria:
            self._ended.copy_(self._ended.bool() | criterion(self.ids(), None))
        may_end = self._criteria or self.steps > self._steps_with_no_end
        ended = _read_later(self._ended) if may_end else None
        tokens = None if self._streamer is None else _read_later(self._sampler.tokens(self.steps - 1, self.steps)[:, 0])

        def all_ended() -> bool:
            if tokens:
                self._streamer.put(tokens().clone())
            flags = [] if ended is None else ended().tolist()
            self.padded_rows = flags if self._pads else []
            return bool(flags) and all(flags)

        return all_ended


class _NextInputs:
    """The model prepares them. Unless it has its own way to, they follow from the first by the length alone."""

    def __init__(self, model: Any, model_kwargs: dict[str, Any]) -> None:
        self._model, self._model_kwargs, self._names = model, model_kwargs, input_names(model)
        self._inputs: dict[str, Any] = {}
        self._length, self.are_plain = 0, False

    def __call__(self, outputs: Any, input_ids: Tensor) -> dict[str, Any]:
        model, names = self._model, self._names
        if self.are_plain:
            inputs, more = self._inputs | {CACHE: outputs[CACHE]}, input_ids.shape[1] - self._length
            if inputs.get(names.mask) is not None:
                inputs[names.mask] = F.pad(inputs[names.mask], (0, more), value=1)
            if inputs.get(names.positions) is not None:
                inputs[names.positions] = inputs[names.positions] + more
            return inputs | {names.ids: input_ids[:, -1:].clone(memory_format=torch.contiguous_format)}
        self._model_kwargs = next_model_kwargs(model, outputs, self._model_kwargs)
        self._inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **self._model_kwargs)
        self._length, self.are_plain = input_ids.shape[1], CACHE in outputs and self._is_plain(input_ids.device)
        return self._inputs

    def keep_rows(self, rows: Tensor) -> None:
        """Once they `are_plain`. Positions may be one row for all."""
        for name, value in self._inputs.items():
            if name == ENCODER_OUTPUTS and value is not None:
                self._inputs[name] = type(value)(last_hidden_state=value[0][rows])
            elif isinstance(value, Tensor) and value.shape[-2] > 1:
                self._inputs[name] = value.index_select(-2, rows)

    def _is_plain(self, device: torch.device) -> bool:
        methods = {name: getattr(getattr(self._model, name), "__func__", None) for name in _STEPS_OF_THE_LOOP}
        tensors = {name: value for name, value in self._inputs.items() if isinstance(value, Tensor)}
        return (
            all(
                method is getattr(generation.GenerationMixin, name) or only_counts_positions(method)
                for name, method in methods.items()
            )
            and set(tensors) <= set(self._names)
            and all(
                (tensor.ndim == 2 or name == self._names.positions) and tensor.device == device
                for name, tensor in tensors.items()
            )
            and all(
                isinstance(value, Tensor | bool | int | str | None) or name in (CACHE, ENCODER_OUTPUTS)
                for name, value in self._inputs.items()
            )
        )


def is_users_code(callback: Any) -> bool:
    """Of a processor, stopping criterion or streamer."""
    is_stock = callback is None or type(callback).__module__.startswith("transformers.")
    return not is_stock or type(callback) is generation.PrefixConstrainedLogitsProcessor


def _pads(criteria: Any) -> bool:
    return any(hasattr(each, "eos_token_id") for each in criteria)


def _max_length(criteria: Any) -> int:
    return min((each.max_length for each in criteria if type(each) is generation.MaxLengthCriteria), default=0)


def _read_later(tensor: Tensor) -> Callable[[], Tensor]:
    """Reading it then waits for the work launched until now, and for no later work."""
    if not tensor.is_cuda:
        return tensor.clone().detach
    on_host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(tensor.device))

    def read() -> Tensor:
        copied.synchronize()
        return on_host

    return read
