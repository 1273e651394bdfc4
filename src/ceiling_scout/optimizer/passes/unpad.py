"""Run a graph on the real tokens of a padded batch alone, laid end to end. See `padding` for the parts."""

import logging
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from ceiling_scout.compat.torch import require_symbols
from ceiling_scout.kernels.runtime.device import is_capturing
from ceiling_scout.optimizer.distributed import is_sharded
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.checkpoints import checkpoints_in, with_real_checkpoints
from ceiling_scout.optimizer.padding.mask_reader import READING
from ceiling_scout.optimizer.padding.obstacles import Obstacles
from ceiling_scout.optimizer.padding.packed_graph import PADDING_IS_UNREAD, Bands, Batch, PackedGraph
from ceiling_scout.optimizer.padding.padded_call import Usage
from ceiling_scout.optimizer.padding.partition import Unpackable
from ceiling_scout.optimizer.padding.sdpa import attention_calls
from ceiling_scout.optimizer.remedy import Build, Remedy, Runnable
from ceiling_scout.optimizer.runtime.cudagraph import DECODE_STEP
from ceiling_scout.optimizer.runtime.fallback import RECOMPUTING
from ceiling_scout.optimizer.runtime.notices import Notices
from ceiling_scout.utils.user_code import describe_failure

MIN_PADDING = 0.05  # the share below which a batch of a fixed shape is not packed
MAX_CORES = 4  # one for each set of attention windows
MAX_PLAIN_CALLS = 8  # odd batches in a packed stream that run as traced, before the padded graph is worth building
# Each call whose padding is read adds 1 to a score that fades with each call. Three in a row reach the limit.
MAX_READ_SCORE, READ_SCORE_DECAY = 2.0, 0.75
_SHARDED = (
    "The model keeps its padding, since FSDP frees the weights that the padded positions of its outputs are computed "
    'from. With allow="padding" they are zeros.'
)

# A caller that brings a KV cache, as `generate` does, will read it.
_FILLS_A_CACHE = ContextVar("fills_a_cache", default=False)
# If a call has labels and its graph returns only padded tensors, the loss follows outside the trace, as TRL's does.
_HAS_LABELS = ContextVar("has_labels", default=False)


class Unpad(Remedy):
    """With the option `zeros`, which `allow="padding"` sets, padded positions that reach the caller are zeros."""

    name = "unpad"
    redraws = True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._runners: list[_Runner] = []
        self._obstacles = Obstacles()

    def wrap(self, forward: Runnable) -> Runnable:
        def noting_a_cache(*args: Any, **kwargs: Any) -> Any:
            entered = _FILLS_A_CACHE.set(any(hasattr(value, "get_seq_length") for value in kwargs.values()))
            labelled = _HAS_LABELS.set(kwargs.get("labels") is not None)
            try:
                return forward(*args, **kwargs)
            finally:
                _HAS_LABELS.reset(labelled)
                _FILLS_A_CACHE.reset(entered)
                self._obstacles.end_call()

        return noting_a_cache

    def dispatch(self, graph: GraphModule, build: Build) -> Runnable | None:
        if DECODE_STEP.get() or not (attention_calls(graph.graph) or checkpoints_in(graph)):
            return None
        try:
            packed = PackedGraph(graph, zero_padding=bool(self.options.get("zeros")))
        except Unpackable as reason:
            logging.getLogger(__name__).info("A graph keeps its padding: %s.", reason)
            self._obstacles.of_graph = f"the model keeps any padding: {reason}"
            return None
        self._runners.append(_Runner(graph, packed, build, self.notices, self._obstacles, is_sharded(self.model)))
        return self._runners[-1]

    def obstacle(self) -> str | None:
        return self._obstacles.reason()

    def summary(self) -> str | None:
        if any(runner.cores for runner in self._runners):
            return "padding is removed: the layers run on the real tokens alone"
        return None


class _Route(NamedTuple):
    run: Runnable
    is_packed: bool


class _Runner:
    """Decides for each call of one graph whether to pack it."""

    def __init__(
        self, graph: GraphModule, packed: PackedGraph, build: Build, notices: Notices, obstacles: Obstacles,
        is_sharded: bool,
    ) -> None:  # fmt: skip
        self._graph, self._packed, self._build, self._notices = graph, packed, build, notices
        self.cores: dict[Bands, Runnable] = {}
        self._obstacles = obstacles
        self._loses_its_weights = is_sharded and packed.returns_padding
        self._padded: Runnable | None = None
        self._plain: Runnable | None = None
        self._plain_calls = 0
        self._first_shape: tuple[int, int] | None = None
        self._usage, self._has_stopped = Usage(), False
        # By each call's mask: one that is recomputed must draw the same dropout, so it goes the same way.
        self._routes = WeakIdKeyDictionary()

    def __call__(self, *args: Any) -> Any:
        packed, mask = self._packed, args[self._packed.mask_input]
        route: _Route | None = self._routes.get(mask) if RECOMPUTING.get() else None
        may_pack = route.is_packed if route else self._may_pack()
        reading, batch = packed.inspect(args, self._obstacles) if may_pack else (None, None)
        if batch and (route or self._pays(batch)):
            packing, core_args = packed.pack(batch)
            if core := route.run if route else self._core(batch.bands, core_args):
                self._routes[mask] = _Route(core, is_packed=True)
                self._usage.reads *= READ_SCORE_DECAY
                return packed.finish(batch, packing, core(*core_args), self._usage)
        if route is None or route.is_packed:
            route = self._routes[mask] = _Route(self._unpacked(), is_packed=False)
        entered = READING.set(reading)
        try:
            return route.run(*args)
        finally:
            READING.reset(entered)

    def _may_pack(self) -> bool:
        if self._usage.reads >= MAX_READ_SCORE and not self._has_stopped:
            self._obstacles.note_read_outputs()
            self._stop('the padded positions of its outputs keep being read. With allow="padding" they are zeros')
        will_be_read = self._packed.returns_padding and _FILLS_A_CACHE.get() and not PADDING_IS_UNREAD.get()
        return not (self._has_stopped or will_be_read or DECODE_STEP.get() or is_capturing())

    def _pays(self, batch: Batch) -> bool:
        """With little padding, packing still gives batches of many shapes a few CUDA graphs."""
        packed, self._first_shape = self._packed, self._first_shape or batch.shape
        if PADDING_IS_UNREAD.get():
            return not batch.is_padded_on_the_right and (batch.bands in self.cores or len(self.cores) < MAX_CORES)
        feeds_a_loss = packed.embeds and _HAS_LABELS.get()  # one layer of a parted trace feeds the next
        if batch.padding and packed.returns_padding and packed.returns_only_padded and not feeds_a_loss:
            self._obstacles.note_read_outputs()
            return False
        if batch.padding and self._loses_its_weights:
            self._notices.say(_SHARDED)
            return False
        if batch.bands in self.cores:
            return packed.is_symbolic or batch.padding >= MIN_PADDING or self._padded is None
        has_sequences_to_part = len(batch.offsets) - 1 > batch.shape[0]
        may_vary = packed.is_symbolic and (batch.padding > 0 or batch.shape != self._first_shape)
        return len(self.cores) < MAX_CORES and (batch.padding >= MIN_PADDING or has_sequences_to_part or may_vary)

    def _core(self, bands: Bands, args: list[torch.Tensor]) -> Runnable | None:
        if bands not in self.cores:
            try:
                graph = self._packed.core(bands, args)
            except (Unpackable, RuntimeError) as error:
                self._stop(describe_failure(error))
                return None
            graph.meta["bucketed"] = True
            self.cores[bands] = self._build(graph)
            self._packed.epilogue.build(self._build)
        return self.cores[bands]

    def _unpacked(self) -> Runnable:
        if self._padded is None and (is_capturing() or (self.cores and self._plain_calls < MAX_PLAIN_CALLS)):
            self._plain_calls += 1
            self._plain = self._plain or with_real_checkpoints(self._graph)
            return self._plain
        self._padded = self._padded or self._build(fx.copy_of(self._graph))
        return self._padded

    def _stop(self, reason: str) -> None:
        self._has_stopped, self.cores = True, {}
        self._notices.say(f"The plan no longer removes this model's padding: {reason}.")


require_symbols(
    "efficient_attention_forward", "flash_attention_backward", "flash_attention_forward", "make_wrapper_subclass"
)
REMEDY = Unpad
