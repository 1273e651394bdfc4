"""Sends a model's one-token calls of `forward` within `generate` to a `DecodeStep`, and keeps those between calls."""

import functools
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ceiling_scout.compat.modules import forward_hook_tables, modules_in
from ceiling_scout.compat.torch import has_any_global_hook
from ceiling_scout.compat.transformers import attention_implementation, is_output_capturing_hook
from ceiling_scout.optimizer.hf import decode_step, static_cache
from ceiling_scout.optimizer.hf.any_batch import AnyBatch, as_written
from ceiling_scout.optimizer.hf.decode_step import CACHE, Captures, DecodeStep, input_names, source_length
from ceiling_scout.optimizer.hf.model_state import ModelState, state_of
from ceiling_scout.optimizer.hf.prefill import Prefill
from ceiling_scout.optimizer.hf.sampling import Rules, Sampler
from ceiling_scout.optimizer.hf.static_cache import Arena, Buffers, capacity_for, rows_for
from ceiling_scout.optimizer.hooks import is_users_hook
from ceiling_scout.optimizer.install import calls_its_plan_directly, plan_of, reason_not_to_trace
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.notices import Notices
from ceiling_scout.optimizer.runtime.weight_cache import sharing_checks
from ceiling_scout.utils.runtime import CUDA_GRAPHS

MAX_STEPS = 32  # that are kept, each with a CUDA graph
MAX_SAMPLERS = 8
MAX_TOKENS_AHEAD = 256  # that new buffers have room for: most texts end long before their limit
_ATTENTIONS = ("sdpa", "eager")  # these take a mask over the whole cache


@dataclass
class _Call:
    """One run of a decoding loop."""

    cache: Any  # guidance runs a second one, which stays as it is
    max_length: int
    runs_foreign_code: bool  # between tokens, which might change the model
    keeps_cache: bool  # somebody reads it after the loop
    thread: int
    step: DecodeStep | None = None
    widest: DecodeStep | None = None  # the last before rows were dropped
    layout: Hashable = None
    is_given_up: bool = False
    checked: set[object] = field(default_factory=set)  # for the prompt, and so good for the first step
    model_state: ModelState | None = None  # when the guards last passed

    def is_model_unchanged(self) -> bool:
        return not self.runs_foreign_code or (self.model_state is not None and self.model_state.holds())

    length: int = 0  # of the cache, with the steps that it has not yet been shown


class Decoder:
    def __init__(self, model: Any, forward: Runnable, notices: Notices) -> None:
        """`forward` is the model's, through the other remedies."""
        self.model, self._notices, self._names = model, notices, input_names(model)
        self.steps: dict[tuple[Hashable, int], DecodeStep] = {}  # by kind and capacity, the latest last
        self.steps_taken = 0
        self._forward, self._prefill, self._traced_step = forward, Prefill(model, forward), AnyBatch(forward)
        self._samplers: dict[Hashable, Sampler] = {}  # the latest last
        self._captures = Captures(), Captures()  # sampling reads logits that lie in the steps' pool
        self._arena, self._in_use = Arena(), threading.Lock()
        self._call: _Call | None = None
        self._stream: Any = None
        self._hooks_seen, self._has_hooks, self._has_inner_user_hooks = -1, False, False
        self.is_training = False  # any module, when they were last looked through
        self._hides_padding: bool | None = None  # in cross-attention, once that has been tried

    @contextmanager
    def serving(self, cache: Any, max_length: int, runs_foreign_code: bool, keeps_cache: bool) -> Iterator[bool]:
        """Yields whether it does."""
        if not self._in_use.acquire(blocking=False):  # there is one set of buffers
            self._step_aside("another call is under way on the same model")
            yield False
            return
        self._call = call = _Call(cache, max_length, runs_foreign_code, keeps_cache, threading.get_ident())
        try:
            yield True
        finally:
            try:
                self._call, used = None, call.widest or call.step
                self._leave_step(call, keeps_cache)
                if used and self._arena.is_idle_after(used.buffers.tensors):
                    self.release()
            finally:
                self._in_use.release()

    def has_hooks(self, look_again: bool = False) -> bool:
        """Every new hook takes a number, so the modules are seldom looked through."""
        if look_again or self._hooks_seen != RemovableHandle.next_id:
            self._hooks_seen = RemovableHandle.next_id
            modules = modules_in(self.model)
            self.is_training = any(module.training for module in modules)
            hooks = [
                (module, hook)
                for module in modules
                for table in forward_hook_tables(module)
                for hook in table.values()
                if not is_output_capturing_hook(hook)
            ]
            # peft binds its hooks to the rows of one call, as for `adapter_names`.
            self._has_inner_user_hooks = any(
                each is not self.model and (is_users_hook(hook) or isinstance(hook, functools.partial))
                for each, hook in hooks
            )
            self._has_hooks = bool(hooks) or has_any_global_hook()
        return self._has_hooks

    def encode(self, **inputs: Any) -> Any:
        if reason_not_to_trace() or torch.is_grad_enabled() or self.has_hooks(look_again=True):
            return self.model.get_encoder()(**inputs)
        with suppress(torch.OutOfMemoryError):
            return self._prefill.encode(inputs)
        if self._call is None:  # else another thread is using that memory
            (plan_of(self.model) or self).release()
        self._step_aside("the encoder's graph does not fit in memory")
        return self.model.get_encoder()(**inputs)

    def forward(self, *args: Any, **inputs: Any) -> Any:
        call, forward = self._call, self._forward
        if call is None or args or call.thread != threading.get_ident() or inputs.get(CACHE) is not call.cache:
            return forward(*args, **inputs)
        has_hooks, length = self.has_hooks(), static_cache.length_of(call.cache) if call.cache is not None else 0
        if not length and not has_hooks and static_cache.is_dynamic(call.cache):
            return self._first_call(call, inputs)
        if length:
            inputs = decode_step.without_stale_mask(decode_step.without_media_layout(inputs, self._names), self._names)
        step = self._step_for(call, inputs, length) if length and not call.is_given_up else None
        if step and step.is_padded and self._hides_padding is None:
            self._hides_padding = step.hides_padding(self._traced_step, inputs, length)
            if not self._hides_padding:
                self._leave_step(call, True)
                step = self._step_for(call, inputs, length)
        if step is None:
            if call.step:
                call.step.reset()
            return as_written(forward, inputs) if call.is_given_up else forward(**inputs)
        is_unseen, checked, call.checked = not (has_hooks or call.runs_foreign_code), call.checked, set()
        is_unchanged = not has_hooks and call.is_model_unchanged()
        with sharing_checks(checked if is_unseen and self._prefill.is_one_graph else None):
            output = step(self._traced_step, inputs, length, is_unchanged)
        if call.runs_foreign_code and not is_unchanged:
            call.model_state = None if has_hooks else state_of(self.model)
        step.buffers.show(call.cache, length + 1)
        call.length, self.steps_taken = length + 1, self.steps_taken + 1
        return output

    def sampler_for(self, rules: Rules, logits: Tensor) -> Sampler:
        rows = rows_for(len(logits))
        kind = Sampler.kind_of(rules, rows, logits)
        self._samplers[kind] = self._samplers.pop(kind) if kind in self._samplers else Sampler(rules, rows, logits)
        if len(self._samplers) > MAX_SAMPLERS:
            del self._samplers[next(iter(self._samplers))]
        self._wait_for_last_call(logits.device)
        return self._samplers[kind]

    def begin_chain(self) -> bool:
        """Just after a step: whether `sample` and `step_again` can go on from it, with no call of the model."""
        call = self._call
        assert call
        is_unseen = not self.has_hooks() and calls_its_plan_directly(self.model)
        return is_unseen and call.step is not None and call.step.begin_chain(call.length - 1)

    def sample(self, sampler: Sampler) -> None:
        assert self._call and self._call.step
        self._call.step.sample(sampler, self._captures[1])

    def feed(self, tokens: Tensor) -> None:
        assert self._call and self._call.step
        self._call.step.feed(tokens)

    def step_again(self) -> bool:
        """False if the chain ends here, and the model must be called."""
        call = self._call
        assert call and call.step
        is_full = call.length >= call.step.buffers.capacity
        if is_full or self.has_hooks() or CUDA_GRAPHS.is_off or not call.is_model_unchanged():
            call.step.buffers.show(call.cache, call.length)
            return False
        call.step.launch()
        call.length, self.steps_taken = call.length + 1, self.steps_taken + 1
        return True

    def may_drop_rows(self) -> bool:
        """Not if code of the user's could add a hook, which would then see fewer rows than in eager mode."""
        return self._call is not None and not self._call.runs_foreign_code

    def keep_rows(self, rows: Tensor) -> None:
        """Ends the chain. The next call of the model moves these rows to smaller buffers."""
        call = self._call
        assert call and call.step
        call.widest = call.widest or call.step
        call.step.buffers.show(call.cache, call.length)
        call.cache.reorder_cache(rows)

    def release(self) -> None:
        self.steps, self._samplers, self._arena, self._captures = {}, {}, Arena(), (Captures(), Captures())

    def _first_call(self, call: _Call, inputs: dict[str, Any]) -> Any:
        try:
            with sharing_checks(call.checked):
                return self._prefill(inputs, not call.keeps_cache)
        except torch.OutOfMemoryError:
            if static_cache.tensors_of(call.cache):
                raise
        self._make_room(call, "the prompt's graph")
        return as_written(self._forward, inputs)

    def _make_room(self, call: _Call, what: str) -> None:
        """The rest of this call runs as in eager mode, with all the memory that it would have there."""
        call.is_given_up, call.widest = True, None
        self._leave_step(call, False)
        (plan_of(self.model) or self).release()
        self._step_aside(f"{what} does not fit in memory")

    def _step_for(self, call: _Call, inputs: dict[str, Any], length: int) -> DecodeStep | None:
        cache, step = call.cache, call.step
        if (ids := inputs.get(self._names.ids)) is None or ids.shape[1:] != (1,):
            return None  # more of a prompt
        if self._has_inner_user_hooks:
            return self._step_aside("a hook within the model must see the inputs that it sees in eager mode")
        is_loaded = bool(step and step.buffers.are_behind(cache))
        if not is_loaded and not (static_cache.can_back(cache) and self._takes_a_static_cache(inputs)):
            return self._step_aside("its cache, attention or outputs rule out a static cache")
        device = static_cache.layers_of(cache)[0][0].keys.device
        layout = decode_step.layout_of(inputs, self._names, length, device)
        if layout is None or torch.is_grad_enabled():
            return self._step_aside("the model takes inputs that do not fit fixed buffers")
        if step and is_loaded and layout == call.layout and length < step.buffers.capacity:
            return step
        cross = static_cache.layers_of(cache)[1]
        if source_length(inputs) != (cross[0].get_seq_length() if cross else 0):
            return self._step_aside("its cross-attention is not over the encoder's output")
        try:
            return self._switch_step(call, inputs, layout, length)
        except torch.OutOfMemoryError:
            self._make_room(call, "a static cache")
            return None

    def _switch_step(self, call: _Call, inputs: dict[str, Any], layout: Hashable, length: int) -> DecodeStep:
        cache, source = call.cache, source_length(inputs)
        # With room to spare, so that there is always padding to try.
        is_padded = call.step.is_padded if call.step else bool(source) and self._can_pad_source(inputs)
        has_source_mask = is_padded or inputs.get(self._names.source_mask) is not None
        cross_capacity = capacity_for(source + 1) if is_padded else source
        kind = (layout, static_cache.layout_of(cache), cross_capacity, is_padded, has_source_mask)
        wanted = capacity_for(max(length + 1, min(call.max_length - 1, length + MAX_TOKENS_AHEAD)))
        kept = [capacity for each, capacity in self.steps if each == kind and wanted <= capacity <= 4 * wanted]
        has_room = call.step and length < call.step.buffers.capacity
        key = kind, call.step.buffers.capacity if call.step and has_room else min(kept, default=wanted)
        if call.step is not self.steps.get(key):
            self._leave_step(call, True)  # the next buffers lie on the same memory
        step = self.steps.pop(key, None) or self._new_step(cache, inputs, key[1], cross_capacity, is_padded)
        self.steps[key] = step
        if len(self.steps) > MAX_STEPS:
            del self.steps[next(iter(self.steps))]
        self._wait_for_last_call(step.buffers.position.device)
        call.step, call.layout = step, layout
        step.buffers.load(cache)
        return step

    def _new_step(self, cache: Any, inputs: dict[str, Any], capacity: int, cross: int, is_padded: bool) -> DecodeStep:
        shapes, likes = static_cache.buffer_shapes(cache, capacity, cross), static_cache.tensors_of(cache)
        if not self._arena.holds(shapes, likes):
            self.steps, self._captures = {}, (Captures(), Captures())
            self._arena.grow(shapes, likes)
        notices = self._notices
        return DecodeStep(
            self.model, Buffers(cache, self._arena.tensors(shapes)), inputs, is_padded, self._captures[0],
            lambda reason: notices.step_aside("generate() launches each token's kernels", reason),
        )  # fmt: skip

    def _leave_step(self, call: _Call, keeps_cache: bool) -> None:
        if step := call.step:
            call.step = None
            step.reset()
            try:
                step.buffers.let_go(call.cache if keeps_cache else None)
            except torch.OutOfMemoryError:
                self.release()  # the cache keeps the buffers, then

    def _wait_for_last_call(self, device: torch.device) -> None:
        if device.type == "cuda":
            last, self._stream = self._stream, torch.cuda.current_stream(device)
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)

    def _can_pad_source(self, inputs: dict[str, Any]) -> bool:
        """Sources of text vary in length. A query with no key to see would spread over the padding too."""
        mask = inputs.get(self._names.source_mask)
        if self._hides_padding is False or self.model.training:
            return False
        if mask is None:
            return self.model.main_input_name == "input_ids"
        return mask.shape[1] == source_length(inputs) and bool(mask.any(1).all())

    def _takes_a_static_cache(self, inputs: dict[str, Any]) -> bool:
        config = self.model.config
        returns_attention = inputs.get("output_attentions") or getattr(config, "output_attentions", False)
        return attention_implementation(config) in _ATTENTIONS and not returns_attention  # else as long as our cache

    def _step_aside(self, reason: str) -> DecodeStep | None:
        self._notices.step_aside("generate() decodes", reason)
        return None
