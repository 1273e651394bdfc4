"""Replay each traced graph as a CUDA graph, so that the host launches once where it launched hundreds of times.

Dynamo's guards have already settled everything that Python decides, so a replay can only go stale through addresses
and shapes, which are checked on each call. Whenever a replay would be unsafe, the graph simply runs.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import noop_context_fn

from ceiling_scout.compat.fx import checkpoint_context_fn
from ceiling_scout.compat.torch import FOR_CUDA_GRAPHS, current_graph_task_id, require_symbols
from ceiling_scout.optimizer.fx.checkpoints import checkpoints_in
from ceiling_scout.optimizer.fx.dataflow import is_random, written_inputs
from ceiling_scout.optimizer.fx.host_values import made_on_the_host
from ceiling_scout.optimizer.fx.nodes import example, is_our_op, is_registered_op, stored_tensor
from ceiling_scout.optimizer.fx.size import has_few_ops
from ceiling_scout.optimizer.remedy import WEIGHTS_MOVE, Remedy, Runnable, model_device
from ceiling_scout.optimizer.runtime.cudagraph import (
    DECODE_STEP,
    GRAPH_LOCK,
    IS_LONG_CALL,
    WARMUP_CALLS,
    InferenceReplay,
    NeedsWarmup,
    Pool,
    Replay,
    TrainingReplay,
    as_in_a_capture,
    tensors_in,
    watching_for_syncs,
    why_not_capturable,
)
from ceiling_scout.optimizer.runtime.fallback import RECOMPUTING
from ceiling_scout.optimizer.runtime.lent_gradients import Lender
from ceiling_scout.optimizer.runtime.notices import Notices
from ceiling_scout.utils.runtime import CUDA_GRAPHS
from ceiling_scout.utils.user_code import describe_failure

MAX_SHAPES = 8  # of a graph whose sizes are not rounded up to buckets
MAX_BUCKETS = 96
MAX_MOVES = 16  # of the weights, each of which ends all graphs


class CudaGraph(Remedy):
    """With the option `buckets_only`, shapes that vary freely are not captured: they would seldom come again."""

    name = "cuda-graph"
    holds_memory = only_launches = True
    unfit_for_fsdp = WEIGHTS_MOVE

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._runners: list[GraphRunner] = []

    def unsupported_reason(self) -> str | None:
        return why_not_capturable(model_device(self.model))

    def build(self, run: Runnable, graph: GraphModule, example_inputs: Sequence[Any]) -> Runnable:
        inputs = zip(graph.graph.find_nodes(op="placeholder"), example_inputs, strict=True)
        fixed = [isinstance(value, torch.nn.Parameter) or stored_tensor(node) is not None for node, value in inputs]
        is_bucketed = bool(graph.meta.get("bucketed"))
        if not _can_capture(graph, fixed, model_device(self.model)):
            return run
        getters = (node.all_input_nodes[0] for node in checkpoints_in(graph))
        for body in (getattr(graph, str(getter.target)) for getter in getters if is_random(getter)):
            if self.before_a_compiler or not _can_keep_draws(body):
                return run  # it would rewind the random state, which a capture forbids
            body.meta["keeps_draws"] = True
        is_head = graph.meta.get("is_head")  # only its batch size varies, and little is lost if it runs uncaptured
        if self.options.get("buckets_only") and not (is_bucketed or is_head) and _has_symbolic_sizes(graph):
            return run
        self._runners.append(GraphRunner(run, fixed, is_bucketed, Notices(is_quiet=True) if is_head else self.notices))
        return self._runners[-1].__call__

    def summary(self) -> str | None:
        if any(runner.replays for runner in self._runners):
            return "the model's kernels are launched as a CUDA graph"
        return None

    def release(self) -> None:
        for runner in self._runners:
            runner.release()


def _can_capture(graph: GraphModule, fixed: list[bool], device: torch.device) -> bool:
    nodes = list(graph.graph.nodes)
    returned = graph.graph.output_node().all_input_nodes
    scalars = {
        node for node in made_on_the_host(graph) if not getattr(example(node), "ndim", 0) and node not in returned
    }
    tensors = tensors_in([example(node) for node in nodes if node not in scalars])  # those go into kernels' arguments
    return (
        not has_few_ops(graph)
        and all(tensor.device == device for tensor in tensors)
        and all(fixed[index] for index in written_inputs(graph))  # a write to any other would hit our copy
        and not any("c10d" in str(node.target) for node in nodes)
    )


def _can_keep_draws(body: GraphModule) -> bool:
    """Other libraries' ops may draw unseen, and so may a nested graph."""
    nodes = body.graph.nodes
    is_foreign = (is_registered_op(node) and not is_our_op(node) and is_random(node) for node in nodes)
    has_nested = any(node.op == "get_attr" and is_random(node) for node in nodes)
    return not (any(is_foreign) or has_nested) and checkpoint_context_fn(body) is noop_context_fn


def _has_symbolic_sizes(graph: GraphModule) -> bool:
    inputs = tensors_in([example(node) for node in graph.graph.find_nodes(op="placeholder")])
    return not all(str(size).isdigit() for tensor in inputs for size in tensor.shape)


class GraphRunner:
    """Decides for each call of one traced graph whether to run it, capture it or replay it."""

    def __init__(self, run: Runnable, fixed: list[bool], is_bucketed: bool, notices: Notices) -> None:
        self._run, self._fixed, self._is_bucketed, self._notices = run, fixed, is_bucketed, notices
        self._copied = [index for index, stays in enumerate(fixed) if not stays]
        self.replays: dict[Hashable, Replay] = {}
        self._pool, self._lender = Pool(), Lender()
        self._seen: set[Hashable] = set()  # shapes that have run uncaptured
        self._failures = Counter[Hashable]()
        self._plain_calls = self._moves = 0
        self._trains = self._has_given_up = False
        self._seeded: dict[int, set[int]] = {}  # the outputs that each of the last backward passes started from

    def __call__(self, *args: Any) -> Any:
        if self._has_given_up or DECODE_STEP.get() or RECOMPUTING.get() or torch.cuda.is_current_stream_capturing():
            return self._run(*args)
        if IS_LONG_CALL.get() or (self.replays and CUDA_GRAPHS.bypass()):
            return self._run(*args)
        key = tuple(_layout(args[index]) for index in self._copied)
        with GRAPH_LOCK:
            try:
                replay = None if self._pool.awaiting_backward else self._replay_for(key, args)
            except NeedsWarmup:
                replay, args = (
                    None,
                    tuple(a if f else as_in_a_capture(a) for a, f in zip(args, self._fixed, strict=True)),
                )
            if replay:
                return replay(args)
            if len(self._seen) > 4096:
                self._seen.clear()
            self._seen.add(key)
            self._plain_calls += 1
            if self._plain_calls == WARMUP_CALLS:
                return self._note_gradients(self._observe(args))
        return self._note_gradients(self._run(*args))

    def release(self) -> None:
        with GRAPH_LOCK:
            self._lender.take_back()
            self.replays.clear()
            self._pool = Pool()

    def _replay_for(self, key: Hashable, args: Sequence[Any]) -> Replay | None:
        if not self._lender.take_back():
            self.release()
        replay = self.replays.get(key)
        if getattr(replay, "is_outgrown", False):
            self._give_up("its backward passes start from different outputs")
            return None
        if replay and replay.is_stale(args):
            self.release()
            self._moves += 1
            if self._moves > MAX_MOVES:
                self._give_up("its weights keep moving")
                return None
        elif replay:
            return replay
        is_warm = self._plain_calls >= WARMUP_CALLS and (not self._trains or self._seeded)
        # A bucket is sure to come again, and an uncaptured run would hold its activations beside the pool.
        if not is_warm or not (self._is_bucketed or key in self._seen):
            return None
        if len(self.replays) >= (MAX_BUCKETS if self._is_bucketed else MAX_SHAPES):
            self._notices.step_aside("New shapes run", f"there are CUDA graphs for {len(self.replays)} already")
            return None
        return self._capture(key, args)

    def _capture(self, key: Hashable, args: Sequence[Any]) -> Replay | None:
        seeded = {tuple(sorted(outputs)) for outputs in self._seeded.values()}
        if len(seeded) > 1:
            self._give_up("its backward passes start from different outputs")
            return None
        if not self._pool.fits(args, self._fixed):
            self.release()
        try:
            if self._trains:
                outputs = list(seeded.pop())
                self.replays[key] = TrainingReplay(self._run, args, self._fixed, self._pool, outputs, self._lender)
            else:
                self.replays[key] = InferenceReplay(self._run, args, self._fixed, self._pool)
        except RuntimeError as error:
            self._failures[key] += 1
            if self._failures[key] > 1 or (key in self._seen and not isinstance(error, NeedsWarmup)):
                self._give_up(f"capturing a CUDA graph failed with {describe_failure(error)}")
                return None
            self.release()
            raise NeedsWarmup from None
        return self.replays.get(key)

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        self.release()
        self._notices.step_aside("A part of the model is launched", reason)

    def _observe(self, args: Sequence[Any]) -> Any:
        """A plain call, watched for what a replay could not repeat."""
        before = _host_state(args)
        with watching_for_syncs() as syncs:
            outputs = self._run(*args)
        results = [tensor.untyped_storage().data_ptr() for tensor in tensors_in(outputs)]
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args)}
        has_views = len(set(results) - given) < len(results)  # copies of outputs would no longer be views
        if syncs or has_views or _host_state(args) != before:
            self._give_up(
                "it waits for the GPU" if syncs else "no CUDA graph can return views or change the host's state"
            )
        return outputs

    def _note_gradients(self, outputs: Sequence[Any]) -> Sequence[Any]:
        watched = list(outputs)
        for index, output in enumerate(outputs):
            if getattr(output, "grad_fn", None) is not None:
                self._trains = True
                with torch.enable_grad():  # a hook on the output itself would also see what reaches it from another
                    watched[index] = output.view_as(output)
                watched[index].register_hook(functools.partial(self._note_seed, index))
        return tuple(watched)

    def _note_seed(self, index: int, grad: torch.Tensor | None) -> None:
        if grad is not None:
            self._seeded.setdefault(current_graph_task_id(), set()).add(index)
            self._seeded = dict(list(self._seeded.items())[-2 * WARMUP_CALLS :])


def _layout(arg: Any) -> Hashable:
    return (arg.shape, arg.stride()) if isinstance(arg, torch.Tensor) else arg


def _host_state(args: Sequence[Any]) -> tuple[bool, list[int]]:
    """What `set_grad_enabled(...)` and `weight.data = ...` change, with no kernel for a replay to repeat."""
    return torch.is_grad_enabled(), [tensor.data_ptr() for tensor in tensors_in(args)]


require_symbols(*FOR_CUDA_GRAPHS)
REMEDY = CudaGraph
