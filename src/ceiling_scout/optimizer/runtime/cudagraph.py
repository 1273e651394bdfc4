"""A captured CUDA graph that behaves like a function: inputs are copied in, and results are copied out.

Nothing lives in a graph's memory between calls, but for activations that await their backward pass and gradients on
loan. So the graphs for all shapes of one function share a pool, which is as large as the largest needs.
"""

import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ceiling_scout.compat import torch as private
from ceiling_scout.compat.autograd import WideFunction
from ceiling_scout.kernels.runtime.device import lie_alike, span_of
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.fallback import SHORTCUT, CannotServe
from ceiling_scout.optimizer.runtime.lent_gradients import GraphGradients, Lender
from ceiling_scout.optimizer.runtime.recompute import modes_restored_on_error
from ceiling_scout.utils.runtime import gc_disabled

WARMUP_CALLS = 2  # before the first capture: they load kernels and tune, which a capture forbids
HEADROOM = 1.3  # of a pool's input buffers, so that not every longer batch starts a new pool
MIN_SHARED_BYTES = 2**16  # a smaller input has a buffer for each graph
MAX_GROUPED_BYTES = 2**20  # a larger tensor is copied faster alone
# Set while `generate` takes a step over a static cache. That step captures its graph itself, and needs it in one piece.
DECODE_STEP: ContextVar[Any] = ContextVar("decode_step", default=None)

# Set for a call that keeps the GPU busy by itself, so that a graph's pool would be memory spent for nothing.
IS_LONG_CALL = ContextVar("is_long_call", default=False)

# One for the process: CUDA allows one capture at a time, and all graphs share our kernels' split-K counters.
GRAPH_LOCK = threading.RLock()
_last_streams: dict[Any, Any] = {}
_IS_CAPTURING: ContextVar[bool] = ContextVar("is_capturing", default=False)


class NeedsWarmup(RuntimeError):
    pass


def refuse_while_capturing() -> None:
    if _IS_CAPTURING.get():
        raise NeedsWarmup("this shape must be compiled before it is captured")


def why_not_capturable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "it needs a GPU"
    return None if device.index in (None, torch.cuda.current_device()) else "the model is not on the current GPU"


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


@contextmanager
def taking_turns() -> Iterator[None]:
    """Replays follow one another on the GPU too, whatever their threads and streams."""
    with GRAPH_LOCK:
        # Given no device, it checks on each call that CUDA is available.
        stream = torch.cuda.current_stream(torch.cuda.current_device() if torch.cuda.is_initialized() else None)
        last = _last_streams.setdefault(device := getattr(stream, "device", None), stream)
        if last != stream:
            stream.wait_stream(last)
            _last_streams[device] = stream
        yield


class Pool:
    """The memory of one function's graphs."""

    def __init__(self) -> None:
        self.handle: Any = None
        self.awaiting_backward: weakref.WeakSet[Any] = weakref.WeakSet()  # while it holds one, nothing may replay
        self._buffers: dict[int, Tensor] = {}

    def fits(self, args: Sequence[Any], fixed: Sequence[bool]) -> bool:
        """Blocks that were cut for smaller shapes would lie idle beside those of a much larger one."""
        room = {index: buffer.nbytes for index, buffer in self._buffers.items()}
        return self.handle is None or all(
            span_of(arg) * arg.element_size() <= room.get(index, MIN_SHARED_BYTES * HEADROOM)
            for index, arg in enumerate(args)
            if isinstance(arg, Tensor) and not fixed[index]
        )

    def buffer_like(self, index: int, tensor: Tensor) -> Tensor:
        with torch.inference_mode(tensor.is_inference()):  # compiled code tells the two kinds apart
            if self.handle is None and span_of(tensor) * tensor.element_size() > MIN_SHARED_BYTES:
                self._buffers[index] = tensor.new_empty(int(span_of(tensor) * HEADROOM))
            if index not in self._buffers or self._buffers[index].numel() < span_of(tensor):
                return _with_same_strides(tensor)
            return _on_memory(self._buffers[index].untyped_storage(), tensor, offset=0)


class Replay:
    """`fixed` marks the arguments, such as weights, that are read where they lie."""

    def __init__(self, args: Sequence[Any], fixed: Sequence[bool], pool: Pool | None) -> None:
        self.graph, self.pool = torch.cuda.CUDAGraph(), pool or Pool()
        self.outputs: Sequence[Any] = ()
        self._fixed = [index for index, stays in enumerate(fixed) if stays]
        self._addresses = self._addresses_of(args)
        self._buffers = {
            index: self.pool.buffer_like(index, arg)
            for index, arg in enumerate(args)
            if isinstance(arg, Tensor) and not fixed[index]
        }
        self._small: dict[torch.dtype, dict[int, Tensor]] = {}  # each group is filled in one launch
        self._others: dict[int, Tensor] = {}
        for index, buffer in self._buffers.items():
            if buffer.is_inference() or not _can_be_grouped(buffer):
                self._others[index] = buffer
            else:
                self._small.setdefault(buffer.dtype, {})[index] = buffer

    def is_stale(self, args: Sequence[Any]) -> bool:
        return self._addresses_of(args) != self._addresses

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return self.replay_forward(args)

    def replay_forward(self, args: Sequence[Any]) -> tuple[Any, ...]:
        with taking_turns(), torch.no_grad():
            self._copy_in(args)
            self.graph.replay()
            return self._copy_out()

    def _copy_out(self) -> tuple[Any, ...]:
        """A prompt's call returns two tensors for each layer, so the small ones share a launch."""
        copies, groups = list(self.outputs), dict[torch.dtype, list[int]]()
        for place, output in enumerate(copies):
            if isinstance(output, Tensor) and _can_be_grouped(output):
                groups.setdefault(output.dtype, []).append(place)
                copies[place] = _with_same_strides(output)
            elif isinstance(output, Tensor):
                copies[place] = _copy_of(output)
        for places in groups.values():
            private.foreach_copy_([copies[place] for place in places], [self.outputs[place] for place in places])
        return tuple(copies)

    def _copy_in(self, args: Sequence[Any]) -> None:
        for group in self._small.values():
            private.foreach_copy_(list(group.values()), [args[index] for index in group])
        for index, buffer in self._others.items():
            with torch.inference_mode() if buffer.is_inference() else nullcontext():
                _unbroadcast(buffer).copy_(_unbroadcast(args[index]))

    def _inputs(self, args: Sequence[Any]) -> list[Any]:
        with taking_turns(), torch.no_grad():
            self._copy_in(args)
        return [self._buffers.get(index, arg) for index, arg in enumerate(args)]

    def _addresses_of(self, args: Sequence[Any]) -> list[int]:
        return [args[index].data_ptr() for index in self._fixed]


class InferenceReplay(Replay):
    def __init__(self, run: Runnable, args: Sequence[Any], fixed: Sequence[bool], pool: Pool | None) -> None:
        super().__init__(args, fixed, pool)
        inputs = self._inputs(args)
        with _capturing(self.graph, self.pool.handle):
            outputs = run(*inputs)
        self.outputs, self.pool.handle = list(map(_unowned, outputs)), self.graph.pool()


class TrainingReplay(Replay):
    """Two graphs, with the saved activations held between them. `seeded` are the outputs the loss depends on."""

    def __init__(
        self, run: Runnable, args: Sequence[Any], fixed: Sequence[bool], pool: Pool, seeded: list[int], lender: Lender
    ) -> None:
        super().__init__(args, fixed, pool)
        self.seeded, self.lender, self.is_outgrown, inputs = seeded, lender, False, self._inputs(args)
        self.trained = [index for index, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad]
        for index in self.trained:  # new leaves on the same memory: capturing then fires none of the user's hooks
            leaf, is_weight = inputs[index].detach(), type(inputs[index]) is torch.nn.Parameter
            inputs[index] = torch.nn.Parameter(leaf) if is_weight else leaf.requires_grad_()  # compiled code checks
        with _capturing(self.graph, pool.handle):
            outputs = run(*inputs)
        with torch.no_grad():
            self.seeds = [pool.buffer_like(-1 - index, _dense(outputs[index])).zero_() for index in seeded]
        self.backward_graph = torch.cuda.CUDAGraph()
        # We are inside the model's forward, and so inside the user's autocast, which their backward is not.
        # Autograd's own thread might be waiting for our lock.
        with (
            _capturing(self.backward_graph, self.graph.pool()),
            torch.autocast(self.seeds[0].device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            leaves = [inputs[index] for index in self.trained]
            grads = torch.autograd.grad([outputs[index] for index in seeded], leaves, self.seeds, allow_unused=True)
            grads = tuple(map(_laid_out_as, grads, leaves))
        self.differentiable = [isinstance(output, Tensor) and output.requires_grad for output in outputs]
        self.outputs = list(map(_unowned, outputs))
        self.grads = GraphGradients(
            list(map(_unowned, grads)),
            [args[index] for index in self.trained],
            [*tensors_in(inputs), *self.seeds],
            self.backward_graph,
        )
        pool.handle = self.graph.pool()

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        trained, shortcut = [args[index] for index in self.trained], SHORTCUT.get()
        places = list(map(shortcut.places.get, map(id, trained))) if shortcut else [None] * len(trained)
        edges = [each for each, place in zip(trained, places, strict=True) if place is None]
        return _Replayed.apply((self, args, trained, shortcut, places), shortcut and shortcut.anchor, *edges)


class _Replayed(WideFunction):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *edges: Tensor | None) -> tuple[Any, ...]:
        replay, args, trained, ctx.shortcut, ctx.places = call
        ctx.replay, ctx.args = replay, args  # the backward graph reads weights and their copies where they lie
        if ctx.shortcut:
            ctx.shortcut.is_taken = True
        ctx.set_materialize_grads(False)
        ctx.trained, ctx.versions = trained, private.versions_of(trained)
        replay.pool.awaiting_backward.add(ctx)
        outputs = replay.replay_forward(args)
        plain = (output for output, flows in zip(outputs, replay.differentiable, strict=True) if not flows)
        ctx.mark_non_differentiable(*tensors_in(plain))
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Tensor | None, ...]:
        replay: TrainingReplay = ctx.replay
        with taking_turns():
            if ctx not in replay.pool.awaiting_backward:
                raise CannotServe("it is a second one through the same call")
            replay.pool.awaiting_backward.discard(ctx)
            trained, args, ctx.trained, ctx.args = ctx.trained, ctx.args, (), ()
            if private.versions_of(trained) != ctx.versions or replay.is_stale(args):
                raise CannotServe("a weight was updated after the forward pass")
            if [index for index, seed in enumerate(seeds) if seed is not None] != replay.seeded:
                replay.is_outgrown = True
                raise CannotServe("it starts from other outputs than the one that was captured")
            for index, target in zip(replay.seeded, replay.seeds, strict=True):
                target.copy_(seeds[index])
            replay.backward_graph.replay()
            grads = replay.lender.hand_over(replay.grads)
        found = list(zip(ctx.places, grads, strict=True))
        if ctx.shortcut:
            ctx.shortcut.grads += [(place, grad) for place, grad in found if place is not None]
        return None, None, *[grad for place, grad in found if place is None]


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    stream = torch.cuda.current_stream()
    torch.clear_autocast_cache()  # else a cast of the weights made earlier would be replayed after they change
    marked = _IS_CAPTURING.set(True)
    with GRAPH_LOCK:
        # cuBLAS would reuse a workspace that lies in an earlier graph's memory, and is freed with that graph.
        private.clear_cublas_workspaces()
        try:
            # Thread-local, so that a data loader pinning memory meanwhile does not break the capture.
            # Collecting another model's CUDA graph would.
            with (
                gc_disabled(),
                torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"),
                modes_restored_on_error(),
            ):
                yield
        except RuntimeError:
            torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                torch.zeros(1, device=stream.device)  # only a capture that succeeds resets the random generator
            raise
        finally:
            private.clear_cublas_workspaces()
            torch.clear_autocast_cache()  # the capture's own casts have not been computed
            _IS_CAPTURING.reset(marked)


@contextmanager
def watching_for_syncs() -> Iterator[list[warnings.WarningMessage]]:
    syncs: list[warnings.WarningMessage] = []
    with GRAPH_LOCK, warnings.catch_warnings(record=True) as caught:
        mode = torch.cuda.get_sync_debug_mode()
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    syncs += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


def _can_be_grouped(tensor: Tensor) -> bool:
    return 0 < tensor.nbytes <= MAX_GROUPED_BYTES and 0 not in tensor.stride()


def _unowned(value: Any) -> Any:
    """The same memory, which the pool may then also hand to the next capture."""
    if not isinstance(value, Tensor):
        return value
    if value.layout != torch.strided:
        raise RuntimeError("a sparse result has a size that only the GPU knows")
    storage = value.untyped_storage()
    memory = private.storage_from_pointer(storage.data_ptr(), value.device, storage.nbytes())
    return _on_memory(memory, value, value.storage_offset())


def as_in_a_capture(value: Any) -> Any:
    """A copy that is no view, for code that is about to be compiled for the inputs of a capture."""
    if not isinstance(value, Tensor) or (value.requires_grad and 0 in value.stride()):
        return value
    with torch.inference_mode(value.is_inference()), torch.set_grad_enabled(value.requires_grad):
        return _copy_of(value)


def _on_memory(storage: torch.UntypedStorage, like: Tensor, offset: Any) -> Tensor:
    return torch.empty(0, dtype=like.dtype, device=like.device).set_(storage, offset, like.shape, like.stride())


def _laid_out_as(grad: Any, leaf: Tensor) -> Any:
    """Else autograd would copy it after each replay, with a launch for each weight."""
    is_weight = type(leaf) is torch.nn.Parameter and span_of(leaf) == leaf.numel()
    if not is_weight or type(grad) is not Tensor or grad.layout != torch.strided or lie_alike(grad, leaf):
        return grad
    return _with_same_strides(leaf).copy_(grad)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_contiguous() else torch.empty_like(tensor)


def _unbroadcast(tensor: Tensor) -> Tensor:
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def _with_same_strides(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _copy_of(tensor: Tensor) -> Tensor:
    copy = _with_same_strides(tensor)
    _unbroadcast(copy).copy_(_unbroadcast(tensor))
    return copy
