"""`clip_grad_norm_` over an optimizer's weights: the norm in one launch, and the scaling within Adam's own pass.

The scaling can wait only while nobody sees the gradients. So nobody else may hold one, and until `zero_grad`, reading
a weight's `.grad`, calling the model or starting a backward pass first scales them all. If the last step's gradients
were dropped unseen, the update does not write the scaled ones back.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ceiling_scout.compat import torch as private
from ceiling_scout.compat.patches import current, patched
from ceiling_scout.kernels.ops.adam.op import Clip, NormLaunch
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.runtime.adam_step import grad_of, is_being_recorded
from ceiling_scout.optimizer.runtime.lent_gradients import users_of_our_own

_GRAD: Any = Tensor.grad
_lock = threading.RLock()
_active: list["Clipping"] = []
_patches = ExitStack()
_waiting: "_Scaling | None" = None


class Clipping:
    """For one optimizer. `clip_grad_norm_` calls `_norm` and then `_scale`; after a None, torch's own runs."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._guards: Any = None
        self._launch: NormLaunch | None = None
        self._measured: tuple[list[Tensor], Tensor, Tensor] | None = None  # gradients, their norm, and its copy
        self.were_dropped_unseen = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with _lock:
            if not _active:
                for name, method in (("total_norm", Clipping._norm), ("scale_gradients", Clipping._scale)):
                    _patches.enter_context(patched(name, _tried_first(method, current(name))))
                _patches.enter_context(patched("run_backward", _after_scaling(current("run_backward"))))
                for name in ("optimizer_zero_grad", "module_zero_grad"):
                    _patches.enter_context(patched(name, _dropping_unscaled(current(name))))
                _patches.enter_context(patched("parameter_new", _taking_watched(current("parameter_new"))))
            _active.append(self)
        try:
            yield
        finally:
            with _lock:
                scale_now()
                _active.remove(self)
                if not _active:
                    _patches.close()

    def _norm(self, grads: Any, norm_type: Any, error_if_nonfinite: bool, foreach: Any) -> Tensor | None:
        if not (type(grads) is list and grads and norm_type == 2 and not error_if_nonfinite and foreach is None):
            return None
        weights = (weight for group in self._optimizer.param_groups for weight in group["params"])
        if not any(grad_of(weight) is grads[0] for weight in weights) or not (launch := self._launch_for(grads)):
            return None
        norm = launch(list(map(Tensor.data_ptr, grads)))
        self._measured = grads, norm, norm.to(grads[0].dtype, copy=True)
        return self._measured[2]

    def _launch_for(self, grads: list[Tensor]) -> NormLaunch | None:
        if not (self._launch and len(grads) == len(self._launch) and self._guards.check(*grads)):
            are_dense = all(type(grad) is Tensor and can_launch(grad) and grad.is_contiguous() for grad in grads)
            if not (are_dense and len({(grad.device, grad.dtype) for grad in grads}) == 1):
                return None
            self._guards = private.TensorGuards(*grads, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._launch = NormLaunch(grads)
        return self._launch

    def _scale(self, weights: Any, max_norm: float, given: Tensor, foreach: Any) -> bool | None:
        global _waiting
        measured, self._measured = self._measured, None
        if not measured or measured[2] is not given or set(map(type, weights)) != {Parameter}:
            return None
        grads, norm, _ = measured
        with _lock:
            if _waiting or len(set(map(id, grads))) < len(grads) or _holders(grads) != _holders_of_a_lone_gradient():
                return None
            stream = torch.cuda.current_stream(norm.device) if norm.is_cuda else None
            clip = Clip(norm, float(max_norm), is_stored=not self.were_dropped_unseen)
            _waiting = _Scaling(clip, dict(zip(map(id, grads), grads, strict=True)), weights, stream, self)
            self.were_dropped_unseen = False
            for weight in weights:
                weight.__class__ = _Watched
        return True


def _tried_first(method: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (is_being_recorded() or kwargs) and len(args) == 4:
            for clipping in _active:
                if (result := method(clipping, *args)) is not None:
                    return result
        return original(*args, **kwargs)

    return call


def _holders(grads: list[Tensor]) -> tuple[int, int]:
    """The most references to one of them, and how many other tensors use their memory."""
    storages = set(map(private.storage_address, grads))
    users = sum(map(private.storage_use_count, storages)) - users_of_our_own(storages)
    return max(map(sys.getrefcount, grads)), users - len(grads)


@functools.cache
def _holders_of_a_lone_gradient() -> tuple[int, int]:
    """Held by its weight and by one list, as within `clip_grad_norm_`."""
    weight = Parameter(torch.empty(1, device="cpu"))
    weight.grad = torch.empty_like(weight)
    return _holders([weight.grad])


class _Scaling(NamedTuple):
    clip: Clip
    grads: dict[int, Tensor]  # those that are yet to be scaled, by id
    weights: list[Parameter]
    stream: Any
    owner: Clipping

    def stop_watching(self) -> None:
        for weight in self.weights:
            weight.__class__ = Parameter

    def apply_to(self, grads: list[Tensor]) -> None:
        if grads:
            with torch.no_grad(), torch.cuda.stream(self.stream):
                private.foreach_mul_(grads, self.clip.factor(grads[0].dtype))


def _after_scaling(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        scale_now()
        return function(*args, **kwargs)

    return call


class _Watched(Parameter):
    """The class of a weight while its gradient waits."""

    grad: Any = property(_after_scaling(_GRAD.__get__), _after_scaling(_GRAD.__set__), _after_scaling(_GRAD.__delete__))
    _grad = grad
    __deepcopy__ = _after_scaling(Parameter.__deepcopy__)
    __repr__: Any = _after_scaling(Parameter.__repr__)


def _taking_watched(new: Callable[..., Any]) -> Callable[..., Any]:
    """`Parameter(weight)` refuses a subclass, and `type(weight)(data)` would stay watched for good."""

    @functools.wraps(new)
    def call(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        plain = data.detach() if type(data) is _Watched else data
        return new(Parameter if cls is _Watched else cls, plain, requires_grad)

    return staticmethod(call)


def scale_now() -> None:
    global _waiting
    with _lock:
        scaling, _waiting = _waiting, None
        if scaling:
            scaling.stop_watching()
            scaling.apply_to(list(scaling.grads.values()))


def _dropping_unscaled(zero_grad: Callable[..., None]) -> Callable[..., None]:
    """`zero_grad` reads each `.grad`, but only to drop it. Those that it leaves are scaled afterwards."""

    @functools.wraps(zero_grad)
    def call(self: Any, set_to_none: bool = True) -> None:
        global _waiting
        if _waiting is None or not set_to_none:
            return zero_grad(self, set_to_none)
        with _lock:
            if (scaling := _waiting) is None:
                return zero_grad(self, set_to_none)
            _waiting = None
            scaling.stop_watching()
            try:
                return zero_grad(self, set_to_none)
            finally:
                left = [grad for grad in map(grad_of, scaling.weights) if grad is not None]
                scaling.apply_to([grad for grad in left if id(grad) in scaling.grads])
                scaling.owner.were_dropped_unseen = not left

    return call


def step_with_clip(weights: list[Tensor], step: Callable[[Clip | None], bool], unscales: bool) -> bool:
    """`step` is to clip these weights' gradients, if it is told how. Where it declines, that is done here.

    One that `unscales` for a `GradScaler` writes to the gradients anyway.
    """
    with _lock:
        scaling = _waiting
        ids = set(map(id, map(grad_of, weights))) - {id(None)} if scaling else set()
        if not scaling or ids.isdisjoint(scaling.grads):
            return step(None)
        if not ids <= scaling.grads.keys():
            scale_now()
            return step(None)
        clip = scaling.clip._replace(is_stored=True) if unscales else scaling.clip
        if not step(clip):
            scale_now()
            return False
        if clip.is_stored and len(ids) == len(scaling.grads):
            scaling.grads.clear()
        elif clip.is_stored:
            for key in ids:
                del scaling.grads[key]
        return True
