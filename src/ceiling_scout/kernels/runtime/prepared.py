"""A call of one kernel whose checks and launch are worked out once, for all calls on tensors of the same layout."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ceiling_scout.catalog import ALIGNMENT_BYTES
from ceiling_scout.compat import torch as private
from ceiling_scout.compat.autograd import is_forward_ad_active
from ceiling_scout.kernels.runtime.device import is_transformed
from ceiling_scout.kernels.runtime.launcher import launch_kernel
from ceiling_scout.kernels.runtime.library import is_watched, needs_grad

MAX_SHAPES, MAX_LAYOUTS = 4096, 8  # of the first tensor, and of the others beside each


@dataclass
class Launch:
    """The kernel takes the call's tensors, then a new result, then the scalars."""

    kernel: Any
    grid: tuple[int, int]
    scalars: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self._binary: Callable[..., None] | None = None  # for aligned tensors
        self._device, self._strides = -1, tuple[int, ...]()

    def __call__(self, *tensors: Any) -> Tensor:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        is_aligned = math.gcd(ALIGNMENT_BYTES, *addresses) == ALIGNMENT_BYTES
        if is_aligned and self._binary and self._device == private.current_cuda_device():
            result = private.empty_strided_cuda(self.shape, self._strides, self.dtype)
            stream = private.current_raw_stream(self._device)
            self._binary(*self.grid, stream, *addresses, result.data_ptr(), *self.scalars)
            return result
        result = tensors[0].new_empty(self.shape, dtype=self.dtype)
        with torch.cuda.device(device := result.get_device()):
            binary = launch_kernel(self.kernel, self.grid, (*tensors, result), *self.scalars)
        if is_aligned:
            self._device, self._strides, self._binary = device, result.stride(), binary
        return result


def prepared(prepare: Callable[..., Launch | None]) -> Callable[..., Tensor | None]:
    """`prepare(*tensors, *options)` becomes `call(options, *tensors)`, which returns None where it does not serve.

    It serves distinct, contiguous tensors on one device that need no gradient, while nothing watches torch's ops.
    """
    known: dict[Hashable, deque[tuple[Any, Launch | None]]] = {}

    def call(options: tuple[Hashable, ...], *tensors: Any) -> Tensor | None:
        given = [tensor for tensor in tensors if tensor is not None]
        if is_watched(given) or is_forward_ad_active():
            return None
        key = (tensors[0].shape, options, torch.is_grad_enabled(), *map(type, tensors))
        for guards, launch in tuple(known.get(key, ())):  # they also see autocast and torch.func
            if guards.check(*given):
                return launch(*tensors) if launch else None
        if len(set(map(id, given))) < len(given):  # the guards would never pass
            return None
        is_plain = all(type(each) in (Tensor, torch.nn.Parameter) and each.layout == torch.strided for each in given)
        if not is_plain or is_transformed():
            return None
        are_dense = all(each.is_contiguous() and not each.is_neg() and each.device == given[0].device for each in given)
        launch = prepare(*tensors, *options) if are_dense and not needs_grad(*given) else None
        if len(known) >= MAX_SHAPES:
            known.clear()
        guards = private.TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        known.setdefault(key, deque(maxlen=MAX_LAYOUTS)).appendleft((guards, launch))
        return launch(*tensors) if launch else None

    return call
