"""Reads of a returned padded tensor that meet only real tokens, such as `states[:, :-1][labels != -100]`.

They are answered without computing the padding. Any other use goes to the whole tensor, as it would anyway.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ceiling_scout.optimizer.runtime.lazy_logits import LazyIndexing, LazyLogits


class RealPart(NamedTuple):
    values: Callable[[], Tensor]  # with zeros for the padding
    kept: Callable[[], Tensor]  # [batch, length]


class PaddedTokens(LazyLogits):
    """[batch, length, ...], or a slice of that."""

    real_part: RealPart
    _slice_of: tuple["PaddedTokens", Any] | None = None

    def _is_unread(self) -> bool:
        return self._computed is None and (self._slice_of is None or self._slice_of[0]._is_unread())

    def _owner(self) -> LazyLogits:
        return self._slice_of[0]._owner() if self._slice_of else self

    def _clone_unread(self) -> LazyLogits:
        clone = cast(PaddedTokens, self._copy_unread(PaddedTokens, self.dtype))
        clone.real_part = self.real_part
        return clone

    def detached_unread(self) -> LazyLogits:
        detached = cast(PaddedTokens, super().detached_unread())
        detached.real_part = self.real_part
        return detached

    def sliced_again(self, replacements: Mapping[int, Tensor]) -> Tensor | None:
        whole, index = self._slice_of or (None, None)
        return replacements[id(whole)][index] if id(whole) in replacements else None

    def _read(self) -> Tensor:
        if self._real is None and self._slice_of:  # a true view, so that a write shows in both
            whole, index = self._slice_of
            self.read_values()
            with torch.inference_mode(False), torch.enable_grad():
                self._real = whole._read()[index]
        return super()._read()

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 2 and not kwargs and isinstance(tokens := args[0], cls) and tokens._is_unread():
            given = args[1]
            if func is Tensor.to and isinstance(given, torch.device) and given == tokens.device:
                return tokens
            if func is Tensor.__getitem__ and is_slice(given) and (torch.is_grad_enabled() or not tokens.requires_grad):
                return _Indexed.apply(tokens, given)
            if func is Tensor.__getitem__ and _is_mask_for(given, tokens) and (given <= tokens.real_part.kept()).all():
                return _Indexed.apply(tokens, given)
        return LazyLogits.__torch_function__(func, types, args, kwargs)


def is_slice(index: Any) -> bool:
    if type(index) is not tuple or len(index) < 2 or any(type(each) is not slice for each in index):
        return False
    return all(type(bound) in (int, type(None)) for each in index for bound in (each.start, each.stop, each.step))


def _is_mask_for(index: Any, tokens: Tensor) -> bool:
    return type(index) is Tensor and (index.dtype, index.shape, index.device) == (
        torch.bool,
        tokens.shape[:2],
        tokens.device,
    )


class _Indexed(LazyIndexing):
    """Its gradient goes through the lazy tensor, whose hooks so see it."""

    @staticmethod
    def forward(ctx: Any, tokens: PaddedTokens, index: Any) -> Tensor:
        whole, ctx.shape = tokens.real_part, tokens.shape
        ctx.set_materialize_grads(False)
        if isinstance(index, Tensor):
            ctx.index = index.nonzero(as_tuple=True)
            return whole.values()[ctx.index]
        ctx.index, shape = index, torch.empty(tokens.shape, device="meta")[index].shape
        part = PaddedTokens(lambda: tokens.read_values()[index], shape, tokens.dtype, tokens.device)
        part.real_part = RealPart(lambda: whole.values()[index], lambda: whole.kept()[index[:2]])
        part._slice_of = tokens, index
        return part
