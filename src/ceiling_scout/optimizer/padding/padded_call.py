"""What it takes to run a call's padded graph later: its inputs, its modes, and its weights as they were."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ceiling_scout.compat.torch import version_of, versions_of
from ceiling_scout.kernels.ops.checksum.op import Checksums
from ceiling_scout.optimizer.runtime.fingerprints import checksums_taken, plain_tensors

_STALE = (
    "This output's padded positions are computed when it is first read, but a weight has been written to since the "
    'call. Read the output before that, pass allow="padding" to get zeros there, or take unpad out of the plan.'
)


@dataclass
class Usage:
    """What has become of the earlier calls of one graph."""

    reads: float = 0.0  # 1 is added for each call whose padding is read
    checksums: Checksums = field(default_factory=Checksums)


class PaddedCall:
    def __init__(
        self, run: Callable[..., Sequence[Tensor]], args: Sequence[Any], are_weights: Sequence[bool],
        device: torch.device, usage: Usage,
    ) -> None:  # fmt: skip
        self._run, self._device, self._usage = run, device, usage
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self.args = [
            arg if is_weight or not isinstance(arg, Tensor) else arg.clone()
            for arg, is_weight in zip(args, are_weights, strict=True)
        ]
        places, weights = list(compress(count(), are_weights)), list(compress(args, are_weights))
        # Detached, a weight keeps its memory through `.to()`, and still counts the writes to it.
        self._weights = dict(
            zip(places, zip(map(Tensor.detach, weights), versions_of(weights), strict=True), strict=True)
        )
        # No counter sees a write through `.data`.
        self._checksums = checksums_taken(weights) or (self._current_checksums(), slice(None))
        self._random_state: Tensor | None = None
        self._results: Sequence[Tensor] | None = None
        with _LOCK:
            _watch_optimizers()
            _ALIVE.add(self)

    def results(self) -> Sequence[Tensor]:
        if self._results is None:
            self._results = self.run([arg.detach() if isinstance(arg, Tensor) else arg for arg in self.inputs()])
            self._usage.reads += 1
            if not self._grad_enabled:
                self.args, self._weights = [], {}
        return self._results

    def inputs(self) -> list[Any]:
        args = list(self.args)
        if any(version_of(weight) != version for weight, version in self._weights.values()):
            raise RuntimeError(_STALE)
        sums, places = self._checksums
        if not torch.equal(sums[places], self._current_checksums()):
            raise RuntimeError(_STALE)
        for at, (weight, _) in self._weights.items():
            if _memory(args[at]) != _memory(weight):
                args[at] = weight.detach().requires_grad_(args[at].requires_grad)
        return args

    def run(self, args: Sequence[Any]) -> Sequence[Tensor]:
        autocast = torch.autocast(self._device.type, *self._autocast, cache_enabled=False)
        with self._same_draws(), torch.set_grad_enabled(self._grad_enabled), autocast:
            return self._run(*args)

    def copy_weights(self, updated: set[StorageWeakRef], copies: dict[tuple[Any, ...], Tensor]) -> None:
        """Weights are known by their memory, since a graph may be given aliases of the parameters."""
        for at, (weight, version) in list(self._weights.items()):
            if _memory(weight) in updated and version_of(weight) == version:
                key = _memory(weight), weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
                if key not in copies:
                    copies[key] = weight.clone()
                self._weights[at] = copies[key], 0

    def _current_checksums(self) -> Tensor:
        weights = [weight for weight, _ in self._weights.values()]
        return self._usage.checksums([each for _, each in plain_tensors(weights, range(len(weights)))])

    @contextmanager
    def _same_draws(self) -> Iterator[None]:
        """The backward pass runs the graph again. Neither run moves the user's random stream."""
        is_cuda = self._device.type == "cuda"
        generator = torch.cuda.default_generators[self._device.index] if is_cuda else torch.default_generator
        state = generator.get_state()
        self._random_state = state if self._random_state is None else self._random_state
        generator.set_state(self._random_state)
        try:
            yield
        finally:
            generator.set_state(state)


_ALIVE: weakref.WeakSet[PaddedCall] = weakref.WeakSet()
_LOCK = threading.Lock()


def _memory(weight: Tensor) -> StorageWeakRef:
    return StorageWeakRef(weight.untyped_storage())


def _is_trained(weight: Tensor) -> bool:
    return weight.requires_grad and weight.layout == torch.strided and type(weight) in (Tensor, torch.nn.Parameter)


@functools.cache
def _watch_optimizers() -> None:
    """For good, since an output may outlive the plan."""

    @torch.compiler.disable
    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with _LOCK:
            calls = list(_ALIVE)
        if calls:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            updated = {_memory(weight) for weight in weights if _is_trained(weight)}
            copies: dict[tuple[Any, ...], Tensor] = {}
            for call in calls:
                call.copy_weights(updated, copies)

    register_optimizer_step_pre_hook(before_step)
