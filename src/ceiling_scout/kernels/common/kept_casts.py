"""Cast a weight as autocast would, but with no kernel where the running call has an up-to-date copy of it."""

import bisect
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ceiling_scout.kernels.common.neighbours import rejoined
from ceiling_scout.kernels.runtime.device import span_of
from ceiling_scout.kernels.runtime.library import needs_grad


class KeptCasts:
    """Copies of contiguous float32 weights, which are known by their addresses."""

    def __init__(self, addresses: Sequence[int], copies: Sequence[Tensor]) -> None:
        self._copies = {address: copy.detach() for address, copy in zip(addresses, copies, strict=True)}
        self._starts = sorted(self._copies)

    def find(self, weight: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Of a weight, or of any view of one."""
        if type(weight) not in (Tensor, torch.nn.Parameter) or weight.dtype != torch.float32 or not weight.numel():
            return None
        start = self._starts[max(0, bisect.bisect(self._starts, weight.data_ptr()) - 1)]
        copy, offset = self._copies[start], (weight.data_ptr() - start) // 4
        if copy.dtype != dtype or offset < 0 or offset + span_of(weight) > copy.numel():
            return None
        return copy.as_strided(weight.shape, weight.stride(), copy.storage_offset() + offset)


KEPT_CASTS: ContextVar[KeptCasts | None] = ContextVar("kept_casts", default=None)


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`. Nothing may write to the result."""
    if (copy := _kept(weight, dtype)) is None:
        return weight.to(dtype)
    return _Cast.apply(weight, [copy]) if needs_grad(weight) else copy


def cast_and_join(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor | None:
    """Along the first dimension and without autograd, if their copies lie that way already."""
    copies = [copy for part in parts if (copy := _kept(part, dtype)) is not None]
    return rejoined(copies, 0) if len(copies) == len(parts) else None


def _kept(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    if weight.dtype == dtype or torch.compiler.is_compiling() or (kept := KEPT_CASTS.get()) is None:
        return None
    return kept.find(weight, dtype)


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad.float(), None
