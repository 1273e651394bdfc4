"""Returned tensors whose padded positions are computed, by the padded graph, only if somebody reads them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ceiling_scout.optimizer.padding.padded_call import PaddedCall
from ceiling_scout.optimizer.padding.real_reads import PaddedTokens, RealPart
from ceiling_scout.optimizer.runtime.lazy_logits import LazyLogits


class LazyOutput(NamedTuple):
    packed: Tensor
    shape: Sequence[int]
    unpack: Callable[[Tensor, Tensor | float], Tensor]  # takes the packed tensor and the padding
    kept: Callable[[], Tensor] | None = None  # which of [batch, length] are real, if those are its first dimensions


def lazy_outputs(outputs: Sequence[LazyOutput], call: PaddedCall | None) -> tuple[Tensor, ...]:
    """Without a call, the padding is zeros."""
    trained = [at for at, arg in enumerate(call.args if call else ()) if getattr(arg, "requires_grad", False)]
    trained = trained if torch.is_grad_enabled() else []
    weights = [call.args[at] for at in trained] if call else []
    return _Deferred.apply(outputs, call, trained, *(each.packed for each in outputs), *weights)


def _values(output: LazyOutput, call: PaddedCall | None, place: int) -> Tensor:
    return output.unpack(output.packed.detach(), call.results()[place] if call else 0)


def _lazy(output: LazyOutput, call: PaddedCall | None, place: int) -> LazyLogits:
    described = functools.partial(_values, output, call, place), output.shape, output.packed.dtype, output.packed.device
    if not (call and output.kept):
        return LazyLogits(*described)
    tokens = PaddedTokens(*described)
    tokens.real_part = RealPart(functools.partial(_values, output, None, place), output.kept)
    return tokens


def _reaches_padding(output: LazyOutput, grad: Any) -> bool:
    return not output.kept or bool(grad[~output.kept()].any())


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, outputs: Sequence[LazyOutput], call: PaddedCall | None, trained: list[int], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.state = outputs, call, trained
        ctx.set_materialize_grads(False)
        lazy = tuple(_lazy(each, call, place) for place, each in enumerate(outputs))
        ctx.mark_non_differentiable(
            *(ours for ours, each in zip(lazy, outputs, strict=True) if not each.packed.requires_grad)
        )
        return lazy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (outputs, call, trained), is_higher_order = ctx.state, torch.is_grad_enabled()
        places = [place for place, grad in enumerate(grads) if grad is not None and outputs[place].packed.requires_grad]
        if not places:
            return (None,) * (3 + len(outputs) + len(trained))
        skipped: list[None] = []
        if call and not is_higher_order and not any(_reaches_padding(outputs[at], grads[at]) for at in places):
            call, trained, skipped = None, [], [None] * len(trained)
        with torch.enable_grad():  # through views, at which the inner pass stops
            packed = {place: outputs[place].packed.view_as(outputs[place].packed) for place in places}
            args = call.inputs() if call else []
            for at in trained:
                args[at] = args[at].view_as(args[at])
            padded = call.run(args) if call else [0] * len(outputs)
            results = [outputs[place].unpack(packed[place], padded[place]) for place in places]
        sources = [*packed.values(), *(args[at] for at in trained)]
        found = torch.autograd.grad(
            results, sources, [grads[place] for place in places], allow_unused=True, create_graph=is_higher_order
        )
        by_place = dict(zip(places, found, strict=False))
        return None, None, None, *map(by_place.get, range(len(outputs))), *found[len(places) :], *skipped
