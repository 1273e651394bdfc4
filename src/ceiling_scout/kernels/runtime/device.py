"""Where our kernels can run, and what a launch needs to know of the device."""

import functools
import importlib.util
import os
from typing import Any

import torch

from ceiling_scout.catalog import ALIGNMENT_BYTES
from ceiling_scout.compat import triton
from ceiling_scout.compat.autograd import is_forward_ad_active
from ceiling_scout.compat.torch import functorch_transforms_active
from ceiling_scout.compat.torch import is_capturing as is_capturing

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def can_launch(*tensors: torch.Tensor | None) -> bool:
    """Whether our kernels take these tensors. If not, the op runs its reference."""
    for tensor in tensors:  # a generator would take longer than the tests
        if tensor is not None and tensor.layout != torch.strided:
            return False
    return can_launch_on_dense(*tensors)


def can_launch_on_dense(*tensors: torch.Tensor | None) -> bool:
    """For a backward pass, where Dynamo refuses to read a layout."""
    if not _HAS_TRITON or is_transformed():
        return False
    for tensor in tensors:
        if tensor is not None and not (
            (tensor.is_cuda or (_INTERPRETED and tensor.is_cpu)) and tensor.dtype in FLOATS and tensor.numel() > 0
        ):
            return False
    return True


def is_transformed() -> bool:
    """Our ops have no rules for `torch.func`, and in forward mode their derivative would come out as zero."""
    if torch.compiler.is_compiling():
        return False
    return functorch_transforms_active() or is_forward_ad_active()


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix whose rows are dense, without a copy where the strides allow."""
    rows = tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def as_contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def span_of(tensor: torch.Tensor) -> int:
    """In elements, from its first to its last."""
    if tensor.is_contiguous():  # as an empty one is
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def lie_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    """The stride of a dimension of one does not count: a channels-last gradient of a 1x1 filter has its own."""
    steps = zip(one.shape, one.stride(), other.stride(), strict=False)
    return one.shape == other.shape and all(size == 1 or ours == theirs for size, ours, theirs in steps)


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


@functools.cache
def num_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def runs_gluon(device: torch.device) -> bool:
    """Whether our Gluon kernels may run unchecked. Ops ask a `GluonRoute`, which also serves the other releases."""
    return is_hopper(device) and triton.is_tested()


def is_tma_aligned(tensor: torch.Tensor, stride_bytes: int = ALIGNMENT_BYTES) -> bool:
    """Dense rows that do not overlap, an aligned start, and strides that are multiples of `stride_bytes`."""
    *strides, last = tensor.stride()
    if last != 1 or tensor.data_ptr() % ALIGNMENT_BYTES or (strides and strides[-1] < tensor.shape[-1]):
        return False
    multiple = stride_bytes // tensor.element_size()
    return all(stride > 0 and stride % multiple == 0 for stride in strides)


def tma_descriptor(tensor: torch.Tensor, tile: list[int], use_gluon: bool = False) -> Any:
    """Made on the host. Through it a kernel loads and stores whole tiles."""
    if use_gluon:
        from ceiling_scout.kernels.common.gluon_sm90 import gluon_descriptor

        return gluon_descriptor(tensor, tile)
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(tensor, tile)
