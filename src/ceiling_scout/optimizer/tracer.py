"""Send a `forward` through Dynamo, and hand each graph that comes out to whichever rewriter is calling."""

import threading
import weakref
from collections import Counter, UserDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ceiling_scout.compat.dynamo import (
    CompileError,
    compile_with,
    forget_traces,
    leaving_cut_off_checkpoints,
    noting_untraced_checkpoints,
    running_fake_ops_through,
    suppressing_errors,
    symbolic_sizes,
    tracing_data_dependent_sizes,
    without_lru_cache_warning,
)
from ceiling_scout.compat.modules import is_managed_by_fsdp
from ceiling_scout.optimizer.backend import Rewriter
from ceiling_scout.optimizer.fx.checkpoints import with_real_checkpoints
from ceiling_scout.optimizer.fx.fake_memo import FakeMemo
from ceiling_scout.optimizer.fx.nodes import copy_of
from ceiling_scout.optimizer.hf.dora import tracing_through_dora
from ceiling_scout.optimizer.hf.input_gradients import NonReentrant, RepeatedHooks, tracing_through_input_gradients
from ceiling_scout.optimizer.hf.layerdrop import tracing_through_idle_layerdrop
from ceiling_scout.optimizer.hf.logging import tracing_through_warnings
from ceiling_scout.optimizer.hf.recorded_outputs import hook_for_recorded_outputs
from ceiling_scout.optimizer.hf.text_config import tracing_through_text_config
from ceiling_scout.optimizer.patterns.message_passing import has_graph_layers
from ceiling_scout.optimizer.patterns.whole_calls import keeping_calls_whole
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.cudagraph import DECODE_STEP
from ceiling_scout.optimizer.runtime.notices import Notices
from ceiling_scout.optimizer.runtime.stand_ins import REQUEST, NotOneGraph, Request, only_as_a_graph, with_others
from ceiling_scout.utils.runtime import gc_disabled

MAX_TRACES = 48  # of one function
MAX_MISSES = 6  # calls in a row that each needed a new trace: something changes on every call


class _Counts(threading.local):
    """Of one thread, so that a call does not take another's trace for its own."""

    misses = 0  # frames that were traced or refused
    untraced = 0  # frames that we chose to run as written


class Tracer:
    """Dynamo keeps its backends and what they return for good. It gets weak references, or no model could be freed."""

    def __init__(self, forward: Runnable) -> None:
        self._forward, self.compiled = forward, self._compile(forward)
        self._entries: dict[tuple[Runnable, bool], Runnable] = {}  # for requests
        self.graphs: list[GraphModule] = []
        self._traces = Counter[CodeType]()
        self._misses, self._own = 0, _Counts()
        self._why_untraced_checkpoint: str | None = None  # kept, since later trials share the trace
        self._non_reentrant, self._repeated_hooks = NonReentrant(), RepeatedHooks()

    def __call__(self, rewriter: Rewriter, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        request = REQUEST.get() or Request()
        misses, untraced, runs, entered = self._own.misses, self._own.untraced, rewriter.runs, _REWRITER.set(rewriter)
        taken = REQUEST.set(request if request.stand_ins else None)  # the model may call another that has a plan
        try:
            if not request.is_traced:
                return self._forward(*args, **kwargs)
            with self._non_reentrant, self._repeated_hooks:
                result = self._entry(request)(*args, **kwargs)
        except CompileError as error:
            if request.stand_ins and rewriter.runs == runs:
                raise NotOneGraph from error
            raise
        finally:
            REQUEST.reset(taken)
            _REWRITER.reset(entered)
        self._misses = 0 if self._own.misses == misses else self._misses + 1
        if rewriter.runs == runs and self._own.untraced == untraced:
            rewriter.notices.step_aside(
                "Some calls run" if self.graphs else "The model runs", "Dynamo could trace no part of it"
            )
        return result

    def say_what_is_untraced(self, notices: Notices) -> None:
        if self._why_untraced_checkpoint:
            notices.step_aside("A checkpointed layer runs", self._why_untraced_checkpoint)

    def forget(self) -> None:
        """Empty Dynamo's cache for the functions we traced, so that we use up none of the user's recompiles."""
        for code in self._traces:
            forget_traces(code)
        self._traces.clear()
        self.graphs.clear()

    def _entry(self, request: Request) -> Runnable:
        function, is_whole = key = request.part or self._forward, request.stand_ins is not None
        if function is self._forward and not is_whole:
            return self.compiled
        if key not in self._entries:
            entry = only_as_a_graph(function) if is_whole else lambda **inputs: function(**inputs)  # not a module
            self._entries[key] = self._compile(entry, is_whole)
        return self._entries[key]

    def _compile(self, function: Runnable, fullgraph: bool = False) -> Runnable:
        tracer = weakref.proxy(self)
        return compile_with(
            function, lambda *given: tracer._backend(*given), lambda *given: tracer._around(*given), fullgraph=fullgraph
        )

    @contextmanager
    def _around(self, frame: Any, is_overtaken: bool) -> Iterator[bool]:
        rewriter, traced = _REWRITER.get(), self._traces[frame.f_code]
        # Else each worker of a server would repeat the trace. What a decoder makes of this one call, it keeps.
        if is_overtaken and not (REQUEST.get() or DECODE_STEP.get()):
            self._own.untraced += 1
            yield False
            return
        if traced >= MAX_TRACES or (traced and self._misses >= MAX_MISSES):
            self._own.misses += 1
            self._own.untraced += 1
            rewriter.notices.step_aside(
                "Some calls run",
                "each would need a new trace, as when a Python number changes or a hook adds to a list on every call. "
                "Pass such a number as a tensor; TORCH_LOGS=recompiles names the cause",
            )
            yield False
            return
        before = len(self.graphs)
        self._non_reentrant.find_in(rewriter.model)
        self._repeated_hooks.find_in(rewriter.model)
        hook_for_recorded_outputs(rewriter.model, frame.f_locals)
        tokens = [] if DECODE_STEP.get() else list(_integer_tensors(list(frame.f_locals.values())))
        is_on_graphs = has_graph_layers(rewriter.model)  # whose features have a row for each node or edge
        features = [each for each in frame.f_locals.values() if is_on_graphs and _is_features(each)]
        with (
            symbolic_sizes([*((each, range(each.ndim)) for each in tokens), *((each, [0]) for each in features)]),
            running_fake_ops_through(FakeMemo()),
            gc_disabled(),  # a trace makes many objects, and little garbage
            suppressing_errors(not rewriter.strict),
            without_lru_cache_warning(),
            tracing_through_warnings(),
            keeping_calls_whole(),
            tracing_data_dependent_sizes(is_on_graphs),
            leaving_cut_off_checkpoints(),
            noting_untraced_checkpoints(lambda: self._note_untraced_checkpoint(rewriter.model)),
            tracing_through_dora(),
            tracing_through_idle_layerdrop(),
            tracing_through_text_config(),
            tracing_through_input_gradients(rewriter.model, frame.f_locals),
        ):
            yield True
        self.say_what_is_untraced(rewriter.notices)
        self._traces[frame.f_code] += len(self.graphs) > before

    def _note_untraced_checkpoint(self, model: torch.nn.Module) -> None:
        reason = "Dynamo cannot trace it whole; TORCH_LOGS=graph_breaks names the cause"
        if any(map(is_managed_by_fsdp, model.modules())):
            reason += ". If that is FSDP's hooks, put torch's checkpoint_wrapper around each layer before fully_shard"
        self._why_untraced_checkpoint = reason

    def _backend(self, graph: GraphModule, example_inputs: Sequence[Any]) -> Runnable:
        self.graphs.append(copy_of(graph))
        self._own.misses += 1
        traced, plain = weakref.ref(self.graphs[-1]), with_real_checkpoints(copy_of(graph))

        def run(*args: Any) -> Any:
            # Out of recompiles, or under the user's own run-only mode, Dynamo takes any model's entry that fits.
            rewriter, ours = _REWRITER.get(None), traced()
            if (request := REQUEST.get()) and request.stand_ins and request.stand_ins.real:
                args = with_others(plain, args, request.stand_ins.real)
            return rewriter.run(ours, args) if rewriter and ours else plain(*args)

        return run


_REWRITER: ContextVar[Rewriter] = ContextVar("rewriter")


def calling_rewriter() -> Rewriter | None:
    return _REWRITER.get(None)


def _is_features(value: Any) -> bool:
    return type(value) is Tensor and value.is_floating_point() and value.layout == torch.strided and value.ndim > 0


def _integer_tensors(value: Any, depth: int = 4) -> Iterator[Tensor]:
    """Tokens, masks and labels, whose sizes real batches vary. Any other size turns symbolic when it first changes."""
    if type(value) is Tensor:
        if value.ndim <= 2 and value.dtype in (torch.int64, torch.int32, torch.bool, torch.uint8):
            yield value
    elif depth and isinstance(value, dict | UserDict | list | tuple):  # a tokenizer returns a UserDict
        for part in value if isinstance(value, list | tuple) else value.values():
            yield from _integer_tensors(part, depth - 1)
