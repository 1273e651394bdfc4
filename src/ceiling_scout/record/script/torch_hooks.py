"""Patch torch to report what can mark a step: an optimizer's step, a request, and a call of a model or a CUDA graph.

The patches stay for the life of the process, since removing one would make compiled code recompile.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ceiling_scout.compat.compiled import keep_from_dynamo
from ceiling_scout.compat.patches import current, patch_for_good
from ceiling_scout.compat.torch import current_graph_task_id, is_capturing
from ceiling_scout.record.live.graphs import CaptureWatch
from ceiling_scout.record.script import loops
from ceiling_scout.record.script.filters import has_weights, ops_are_intercepted
from ceiling_scout.record.script.requests import Requests
from ceiling_scout.record.script.step_detector import Sign, StepDetector

_FOR_LIFE = ExitStack()


def watch_torch(detector: StepDetector) -> None:
    depth = 0  # on the detector's thread
    requests = Requests(detector)
    requests.watch()
    updating: set[int] = set()  # the graphs that hold an optimizer's step
    captured: list[int] = []

    def watched(function: Callable[..., Any], is_method: bool) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            if requests.depth:
                return requests.call(function, args, kwargs)
            if depth or requests.is_serving:
                return function(*args, **kwargs)
            callee: Any = args[0] if is_method else function
            is_model = (not is_method or has_weights(callee)) and not ops_are_intercepted()
            if threading.get_ident() != detector.thread:
                is_served = is_model and current_graph_task_id() == -1  # autograd's threads recompute checkpoints
                return requests.serve(function, args, kwargs) if is_served else function(*args, **kwargs)
            if is_model:
                detector.see(Sign.CALL, id(callee))
            depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                depth -= 1

        return call

    def compile_watched(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile_watched, **options)
        compiled = compile_plain(model, **options)
        keep_from_dynamo(
            torch.nn.Module.__call__, Requests.call, Requests.serve, after_step, loops.announce, after_turn
        )
        return compiled if isinstance(compiled, torch.nn.Module | type) else watched(compiled, is_method=False)

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or depth:
            return
        if is_capturing():
            updating.update(captured)
        elif not ops_are_intercepted():
            detector.see(Sign.OPTIMIZER, id(optimizer))

    def begin_capture(graph: Any, *args: Any, **kwargs: Any) -> None:
        captured[:] = [id(graph)]
        updating.discard(id(graph))
        begin_plain(graph, *args, **kwargs)

    def replay(graph: Any) -> None:
        """A graph that the script replays itself stands for the calls that it captured."""
        is_outermost = not depth and not requests.depth and current_graph_task_id() == -1
        if is_outermost and id(graph) not in updating:
            detector.see(Sign.CALL, id(graph))
        replay_plain(graph)
        if is_outermost and id(graph) in updating:
            detector.see(Sign.OPTIMIZER, id(graph))

    def after_turn(line: int, ended: bool) -> None:
        if not depth and not requests.depth and not ops_are_intercepted() and not detector.see_loop(line, ended):
            loops.muted.add(line)

    def make_optimizer(*args: Any, **kwargs: Any) -> None:
        detector.expects_training = True
        make_plain(*args, **kwargs)

    def prepare_profiler(*args: Any, **kwargs: Any) -> Any:
        detector.give_way()
        return prepare_plain(*args, **kwargs)

    detector.captures = CaptureWatch()
    begin_plain, replay_plain = current("capture_begin"), current("graph_replay")
    prepare_plain, compile_plain = current("prepare_profiler"), current("compile")
    make_plain = current("optimizer_init")
    patch_for_good("capture_begin", begin_capture)
    patch_for_good("graph_replay", replay)
    _FOR_LIFE.enter_context(detector.captures.watching())
    patch_for_good("prepare_profiler", prepare_profiler)
    patch_for_good("compile", functools.wraps(compile_plain)(compile_watched))
    patch_for_good("module_call", watched(current("module_call"), is_method=True))
    patch_for_good("optimizer_init", functools.wraps(make_plain)(make_optimizer))
    register_optimizer_step_post_hook(after_step)
    loops.listeners.append(after_turn)
