"""`clip_grad_norm_` over an optimizer's weights: the norm in one launch, and the scaling within Adam's own pass.

The scaling can wait only while nobody sees the gradients. So nobody else may hold one, and until the step, reading a
weight's `.grad` or starting a backward pass first scales them all.
"""

import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ceiling_scout.compat import torch as private
from ceiling_scout.compat.patches import current, patched
from ceiling_scout.kernels.ops.adam.op import NormLaunch
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.runtime.adam_step import Group, grad_of, is_being_recorded

MIN_WAITING_BYTES = 2**27  # less is scaled sooner than the host can check who holds it

_lock = threading.RLock()
_active: list["Clipping"] = []
_patches = ExitStack()
_waiting: "_Scaling | None" = None


class Clipping:
    """For one optimizer. Any other call goes to torch."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self.min_waiting_bytes = optimizer, MIN_WAITING_BYTES
        self._guards: Any = None
        self._launch: NormLaunch | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with _lock:
            if not _active:
                for name, method in (("total_norm", Clipping._norm), ("scale_gradients", Clipping._scale)):
                    _patches.enter_context(patched(name, _tried_first(method, current(name))))
            _active.append(self)
        try:
            yield
        finally:
            with _lock:
                scale_now()
                _active.remove(self)
                if not _active:
                    _patches.close()

    def _grads_if_ours(self, given: Sequence[Any]) -> list[list[Tensor]] | None:
        """By group, if the given ones are just those."""
        groups = [_present(map(grad_of, group["params"])) for group in self._optimizer.param_groups]
        ours = list(map(id, itertools.chain(*groups)))
        return groups if ours and sorted(ours) == sorted(map(id, given)) else None

    def _norm(self, grads: Any, norm_type: Any, error_if_nonfinite: bool, foreach: Any) -> Any:
        is_plain = type(grads) is list and norm_type == 2 and not error_if_nonfinite and foreach is None
        if not (is_plain and self._grads_if_ours(grads) and self._launch_for(grads)):
            return None
        assert self._launch
        return self._launch(np.array(list(map(Tensor.data_ptr, grads)), np.int64))

    def _launch_for(self, grads: list[Tensor]) -> NormLaunch | None:
        if not (self._launch and len(grads) == len(self._launch) and self._guards.check(*grads)):
            are_dense = all(type(grad) is Tensor and can_launch(grad) and grad.is_contiguous() for grad in grads)
            if not (are_dense and len({(grad.device, grad.dtype) for grad in grads}) == 1):
                return None
            self._guards = private.TensorGuards(*grads, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._launch = NormLaunch(grads)
        return self._launch

    def _scale(self, weights: Any, max_norm: float, norm: Tensor, foreach: Any) -> bool | None:
        global _waiting
        if type(weights) is not list or foreach is not None or set(map(type, weights)) != {Parameter}:
            return None
        groups = self._grads_if_ours(_present(weight.grad for weight in weights))
        if not groups or not (launch := self._launch_for(_present(map(grad_of, weights)))):
            return None
        factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
        with _lock:
            if _waiting or launch.nbytes < self.min_waiting_bytes or not _are_held_by_weights_alone(groups):
                private.foreach_mul_(list(itertools.chain(*groups)), factor)
            else:
                _waiting = _Scaling(
                    factor, dict(zip(map(id, self._optimizer.param_groups), groups, strict=True)), weights
                )
        return True


def _tried_first(method: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (is_being_recorded() or kwargs) and len(args) == 4:  # as `clip_grad_norm_` calls both
            for clipping in _active:
                if (result := method(clipping, *args)) is not None:
                    return result
        return original(*args, **kwargs)

    return call


def _present(grads: Iterable[Tensor | None]) -> list[Tensor]:
    return [grad for grad in grads if grad is not None]


def _are_held_by_weights_alone(groups: list[list[Tensor]]) -> bool:
    """And by the list that `clip_grad_norm_` has made. What a count then comes to is read from a stand-in."""
    stand_in = Parameter(torch.empty(1, device="cpu"))
    stand_in.grad = torch.empty_like(stand_in)
    listed = [stand_in.grad]
    return _holders([*groups, list(listed)]) == 1


def _holders(groups: list[list[Tensor]]) -> int:
    """The most different counts that there are: of references to a tensor, or of other users of its memory."""
    grads = list(itertools.chain(*groups))
    storages = list(map(Tensor.untyped_storage, grads))
    shares = Counter(map(private.storage_id, storages))
    others = {private.storage_use_count(storage) - count for storage, count in shares.items()}
    return max(len(others), len(set(map(sys.getrefcount, grads))))


class _Scaling:
    """Gradients that are yet to be multiplied by `factor`, by the id of their group."""

    def __init__(self, factor: Tensor, groups: dict[int, list[Tensor]], weights: list[Parameter]) -> None:
        self.factor, self.groups = factor, {key: grads for key, grads in groups.items() if grads}
        self.stream = torch.cuda.current_stream(factor.device) if factor.is_cuda else None
        self.watch, ids = ExitStack(), set(map(id, weights))
        attribute, run_backward = current("parameter_grad"), current("run_backward")

        def seen(access: Callable[..., Any]) -> Callable[..., Any]:
            def call(weight: Parameter, *value: Any) -> Any:
                if id(weight) in ids:
                    scale_now()
                return access(weight, *value)

            return call

        def backward(*args: Any, **kwargs: Any) -> Any:
            scale_now()
            return run_backward(*args, **kwargs)

        accesses = map(seen, (attribute.__get__, attribute.__set__, attribute.__delete__))
        self.watch.enter_context(patched("parameter_grad", property(*accesses)))  # type: ignore[arg-type]
        self.watch.enter_context(patched("run_backward", backward))


def scale_now() -> None:
    global _waiting
    with _lock:
        scaling, _waiting = _waiting, None
        if scaling:
            scaling.watch.close()
        if scaling and scaling.groups:
            with torch.no_grad(), torch.cuda.stream(scaling.stream):
                private.foreach_mul_(list(itertools.chain(*scaling.groups.values())), scaling.factor)


def step_with_factor(group: Group, step: Callable[[Tensor | None], bool]) -> bool:
    """`step` is to scale the group's gradients by the factor, if there is one. Where it declines, that is done here."""
    with _lock:
        scaling = _waiting
        if not scaling or id(group) not in scaling.groups:
            return step(None)
        if is_taken := step(scaling.factor):
            del scaling.groups[id(group)]
        if not (is_taken and scaling.groups):
            scale_now()
        return is_taken
