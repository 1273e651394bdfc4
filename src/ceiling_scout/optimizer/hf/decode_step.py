"""One token's step. The first of each `generate` goes through Dynamo's guards; the rest only replay what it ran."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from ceiling_scout.compat.torch import foreach_zero_, tree_map_only
from ceiling_scout.kernels.ops.sampling.op import advance
from ceiling_scout.optimizer.hf.any_batch import AnyBatch
from ceiling_scout.optimizer.hf.sampling import Sampler
from ceiling_scout.optimizer.hf.static_cache import Buffers
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.cudagraph import (
    DECODE_STEP,
    GRAPH_LOCK,
    WARMUP_CALLS,
    InferenceReplay,
    Pool,
    taking_turns,
    tensors_in,
    watching_for_syncs,
)
from ceiling_scout.optimizer.runtime.stand_ins import Shown, StandIns
from ceiling_scout.utils.runtime import CUDA_GRAPHS
from ceiling_scout.utils.user_code import describe_failure

# transformers has renamed it.
CACHE = next(name for name in ("cache", "past_key_values") if name in CausalLMOutputWithPast.__dataclass_fields__)
ENCODER_OUTPUTS, ENCODER_STATES = "encoder_outputs", "encoder_last_hidden_state"
CAPTURED_ON = ("cuda",)
_MEDIA_LAYOUT = ("_grid_thw", "_per_grid_ts", "image_sizes", "mm_token_type_ids")

# The thread of each `generate` under way. Its syncs would pass for ours, and its sampling would fail in our capture.
GENERATING: list[int] = []


class InputNames(NamedTuple):
    ids: str
    mask: str
    positions: str
    source_mask: str = ""


def input_names(model: Any) -> InputNames:
    if model.config.is_encoder_decoder:
        return InputNames("decoder_input_ids", "decoder_attention_mask", "decoder_position_ids", "attention_mask")
    return InputNames("input_ids", "attention_mask", "position_ids")


def layout_of(inputs: dict[str, Any], names: InputNames, length: int, device: torch.device) -> Hashable | None:
    """What a step's inputs depend on. None unless they are those of one token after `length` others."""
    if not inputs.get("return_dict"):
        return None
    layout: list[tuple[Any, ...]] = []
    for name, value in inputs.items():
        if name == ENCODER_OUTPUTS and isinstance(value, ModelOutput) and list(value) == ["last_hidden_state"]:
            layout.append((name, type(value), value[0].shape[2:], value[0].dtype, value[0].device))
        elif isinstance(value, Tensor):
            width = value.shape[-1] if name == names.source_mask else length + 1 if name == names.mask else 1
            has_axes = name == names.positions and value.ndim == 3  # images have positions along several axes
            if value.shape[1 + has_axes :] != (width,) or value.device != device:
                return None
            if name == names.source_mask and width != source_length(inputs):  # it is of the encoder's own input
                layout.append((name, width, value.dtype))
            elif name not in (names.mask, names.source_mask) or value.dtype != torch.int64:
                layout.append((name, value.shape[:-2], value.dtype))
        elif not isinstance(value, bool | int | str | None) and name != CACHE:
            return None
        elif name not in (CACHE, names.mask, names.source_mask):
            layout.append((name, value))
    return frozenset(layout)


def without_media_layout(inputs: dict[str, Any], names: InputNames) -> dict[str, Any]:
    """Where the prompt's images lie. A model reads that only to encode them or to work out positions."""
    others = {name: value for name, value in inputs.items() if not name.endswith(_MEDIA_LAYOUT)}
    tensors = {name for name, value in others.items() if isinstance(value, Tensor)}
    is_one_token = names.ids in tensors and inputs[names.ids].shape[1:] == (1,)
    return others if is_one_token and names.positions in tensors and tensors <= set(names) else inputs


def without_stale_mask(inputs: dict[str, Any], names: InputNames) -> dict[str, Any]:
    """Whisper drops the recordings that have ended, but not their rows of the mask, which its decoder never reads."""
    mask, ids = inputs.get(names.source_mask), inputs.get(names.ids)
    is_stale = isinstance(mask, Tensor) and ids is not None and len(mask) not in (1, len(ids))
    return {name: value for name, value in inputs.items() if name != names.source_mask} if is_stale else inputs


def source_length(inputs: dict[str, Any]) -> int:
    encoded = inputs.get(ENCODER_OUTPUTS)
    return encoded[0].shape[1] if isinstance(encoded, ModelOutput) else 0


class Captures:
    """Graphs that never run at once, on one memory pool."""

    def __init__(self) -> None:
        self._pool = Pool()
        self._last: InferenceReplay | None = None  # a pool ends with its last graph

    def __call__(self, run: Runnable, args: Sequence[Any] = ()) -> InferenceReplay:
        try:
            self._last = replay = InferenceReplay(run, args, [isinstance(arg, Tensor) for arg in args], self._pool)
        except RuntimeError:
            self._pool, self._last = Pool(), None
            raise
        return replay


class DecodeStep:
    """For one number of rows and capacity. If the source `is_padded`, a mask hides the end of its buffers."""

    def __init__(
        self, model: Any, buffers: Buffers, inputs: dict[str, Any], is_padded: bool, captures: Captures,
        on_failure: Callable[[str], None],
    ) -> None:  # fmt: skip
        self.buffers, self.is_padded, self._names, self._on_failure = buffers, is_padded, input_names(model), on_failure
        with torch.inference_mode(False):
            self._allocate(model, inputs)
        self._captures, self._stand_ins = captures, StandIns()
        self.replay: InferenceReplay | None = None
        self._replayed_output: type | None = None  # its class, once the guards have passed in this `generate`
        self._loaded: list[Any] = []  # the encoder's states and mask that the buffers hold
        self._can_capture = buffers.position.device.type in CAPTURED_ON
        self._graph: tuple[Runnable, Sequence[Any]] | None = None  # the last that ran, and on what
        self._repeats = 0
        self._results: list[Sequence[Any]] = []  # of each graph in this call
        self._sampling: tuple[Sampler, InferenceReplay | None] | None = None

    def _allocate(self, model: Any, inputs: dict[str, Any]) -> None:
        names, ids, rows = self._names, inputs[self._names.ids], self.buffers.rows
        given = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        source_mask, mask = given.pop(names.source_mask, None), given.pop(names.mask, None)
        self._columns = {name: value.new_zeros((*value.shape[:-2], rows, 1)) for name, value in given.items()}
        self._slots = self.buffers.position.new_zeros(rows)
        self._mask = self._states = self._source_mask = None
        # Later versions of `generate` drop a mask that hides nothing, but ALiBi takes its length from it.
        if mask is not None or names.mask in inspect.signature(model.forward).parameters:
            self._mask = (ids.long() if mask is None else mask).new_zeros((rows, self.buffers.capacity))
        if source_length(inputs):
            states, length = inputs[ENCODER_OUTPUTS][0], self.buffers.cross_capacity
            self._states = states.new_zeros((rows, length, *states.shape[2:]))
            if source_mask is not None or self.is_padded:
                width = length if self.is_padded else source_mask.shape[1]  # type: ignore[union-attr]
                self._source_mask = (ids.long() if source_mask is None else source_mask).new_zeros((rows, width))

    def _inputs(self, inputs: dict[str, Any], shown: Shown) -> dict[str, Any]:
        names, source_dims = self._names, (0, *[1] * self.is_padded)
        ours: dict[str, Any] = {name: shown(column, column.ndim - 2) for name, column in self._columns.items()}
        ours[CACHE] = self.buffers.as_static_cache(inputs[CACHE], shown, (0, *[2] * self.is_padded))
        if self._mask is not None:
            ours[names.mask] = shown(self._mask, 0, 1)
        if self._states is not None:
            ours[ENCODER_OUTPUTS] = type(inputs[ENCODER_OUTPUTS])(last_hidden_state=shown(self._states, *source_dims))
        if self._source_mask is not None:
            ours[names.source_mask] = shown(self._source_mask, *source_dims)
        return dict(sorted((inputs | ours).items()))  # Dynamo guards their order

    def __call__(self, forward: AnyBatch, inputs: dict[str, Any], length: int, may_skip_guards: bool) -> Any:
        batch, rows = self.buffers.batch, self.buffers.rows
        for name, column in self._columns.items():
            (column if batch == rows else column.zero_()[..., :batch, :]).copy_(inputs[name])
        if self._mask is not None:
            _fill(self._mask.zero_()[:batch, : length + 1], inputs.get(self._names.mask))
            if batch < rows:
                self._mask[batch:, length] = 1
        self.buffers.position.fill_(length)
        passed_on = {CACHE: inputs[CACHE]}
        if self._states is not None:
            self._load_source(self._states, inputs)
            passed_on[ENCODER_STATES] = inputs[ENCODER_OUTPUTS][0]
        if may_skip_guards and self.replay and self._replayed_output and not CUDA_GRAPHS.is_off:
            return self._replayed_output(logits=tensors_in(self.replay(()))[0][:batch], **passed_on)
        entered = DECODE_STEP.set(self)
        try:
            output = forward(functools.partial(self._inputs, inputs), self._stand_ins)
        finally:
            DECODE_STEP.reset(entered)
            results, self._results = self._results, []
        made = [tensor for each in results for tensor in tensors_in(each)]
        is_one_graph = len(results) == len(made) == 1 and output.get("logits") is made[0]
        is_all = self.replay and is_one_graph and set(output) == {"logits", *passed_on}
        self._replayed_output = type(output) if is_all else None
        for name, value in list(output.items()):
            if name in passed_on:
                output[name] = passed_on[name]
            elif batch < rows:
                output[name] = tree_map_only(Tensor, lambda x: x[:batch] if x.shape[:1] == (rows,) else x, value)
        return output

    def begin_chain(self, length: int) -> bool:
        """After a call at that length: whether `sample` and `launch` can now take turns, with no call between."""
        if not (self.replay and self._replayed_output) or CUDA_GRAPHS.is_off:
            return False
        self._slots.fill_(length)
        return True

    def feed(self, tokens: Tensor) -> None:
        """In place of those that `sample` has just chosen."""
        self._columns[self._names.ids][: len(tokens)] = tokens

    def launch(self) -> None:
        assert self.replay
        with taking_turns():
            self.replay.graph.replay()

    def sample(self, sampler: Sampler, captures: Captures) -> None:
        """Choose tokens from the logits in the graph's own memory, and write the next step's inputs."""
        assert self.replay
        if not self._sampling or self._sampling[0] is not sampler:
            self._sampling = sampler, None
        elif not self._sampling[1]:
            with GRAPH_LOCK, suppress(RuntimeError):
                if len(set(GENERATING)) <= 1:
                    self._sampling = sampler, captures(functools.partial(self._sample, self.replay, sampler))
        if graph := self._sampling[1]:
            with taking_turns():
                graph.graph.replay()
        else:
            self._sample(self.replay, sampler)

    def _sample(self, replay: InferenceReplay, sampler: Sampler) -> tuple[()]:
        sampler.choose(tensors_in(replay.outputs)[0][:, -1])
        ids, positions = self._columns[self._names.ids], self._columns.get(self._names.positions)
        advance(sampler.state_of_kept_rows(), self._slots, ids, positions, self._mask, self.buffers.position)
        return ()

    def hides_padding(self, forward: AnyBatch, inputs: dict[str, Any], length: int) -> bool:
        """Whether this model applies its mask to cross-attention: other values in the padding must change nothing."""
        before, start = self(forward, inputs, length, False).logits, source_length(inputs)
        padding = [values[:, :, start:] for values in self.buffers.cross[1::2]]
        padding += [] if self._states is None else [self._states[:, start:]]
        for each in padding:
            each.fill_(100)
        after = self(forward, inputs, length, False).logits
        foreach_zero_(padding)
        return torch.equal(before, after)

    def reset(self) -> None:
        """The next token goes through the guards."""
        self._replayed_output, self._loaded = None, []

    def run_graph(self, run: Runnable, args: Sequence[Any]) -> Any:
        """A graph is captured once it has run on the very same tensors a few times, with no other graph between."""
        same = self._graph is not None and self._graph[0] is run and all(map(_is_same, self._graph[1], args))
        if not same or (self.replay and self.replay.is_stale(args)):
            self._graph, self._repeats, self.replay, self._sampling = (run, args), 0, None, None
        results = None
        if self._can_capture and not self.replay:
            with GRAPH_LOCK:
                results = self._warm_up_or_capture(run, args) if len(set(GENERATING)) <= 1 else None
        if results is None:
            results = self.replay(args) if self.replay and not CUDA_GRAPHS.bypass() else run(*args)
        self._results.append(results)
        return results

    def _warm_up_or_capture(self, run: Runnable, args: Sequence[Any]) -> Any:
        """Returns the results, if it has run the graph."""
        self._repeats += 1
        if self._repeats == WARMUP_CALLS:
            with watching_for_syncs() as syncs:
                results = run(*args)
            device = self.buffers.position.device
            if syncs or any(tensor.device != device for tensor in tensors_in([*args, *results])):
                self._give_up("the step waits for the GPU or spans devices")
            return results
        if self._repeats > WARMUP_CALLS:
            try:
                self.replay = self._captures(run, args)
            except RuntimeError as error:
                self._give_up(f"its capture failed with {describe_failure(error)}")
        return None

    def _give_up(self, reason: str) -> None:
        self._can_capture = False
        self._on_failure(reason)

    def _load_source(self, buffer: Tensor, inputs: dict[str, Any]) -> None:
        states, mask = inputs[ENCODER_OUTPUTS][0], inputs.get(self._names.source_mask)
        if self._loaded and self._loaded[0] is states and self._loaded[1] is mask:
            return
        batch, length = states.shape[:2]
        buffer.zero_()[:batch, :length] = states
        if self._source_mask is not None:
            _fill(self._source_mask.zero_()[:batch, : length if self.is_padded else None], mask)
            self._source_mask[batch:, 0] = 1
        self._loaded = [states, mask]


def _fill(buffer: Tensor, mask: Tensor | None) -> None:
    buffer.fill_(1) if mask is None else buffer.copy_(mask)


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (not isinstance(now, Tensor) and before == now)
