"""Frozen linear layers with low-rank adapters, and a gated MLP of three such layers.

Our kernels write the adapters' terms, and the layers' own GEMMs add to those as they store their tiles. They read the
adapters' matrices as they are stored, so nothing is cast, scaled or concatenated apart. In the MLP, the activation's
kernel does all the work of the adapters on its side, and its product is recomputed for the backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.kernels.ops.lora import launch
from ceiling_scout.kernels.ops.lora.launch import Dropout, Gate
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.kernels.runtime.library import define_op, refuse_second_derivative

MAX_STACKED_RANK = 128  # of adapters that read one input
MAX_RANK = 32  # past it, the parts of the sums take as long to move as the layer's input


def is_supported(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], downs: Sequence[Tensor],
    ups: Sequence[Tensor],
) -> bool:  # fmt: skip
    """Whether our kernels take these layers together."""
    rank, frozen = len(downs[0]), [each for each in (*weights, *biases) if each is not None]
    return (
        x.element_size() == 2
        and can_launch(x, *frozen, *downs, *ups)
        and not any(each.requires_grad for each in frozen)
        and len({(len(down), down.dtype, up.dtype) for down, up in zip(downs, ups, strict=True)}) == 1
        and len({bias is None for bias in biases}) == 1
        and rank <= min(MAX_RANK, MAX_STACKED_RANK // len(downs))
        and all(size % 8 == 0 for each in (*downs, *ups) for size in each.shape)
    )


def adapted_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], downs: Sequence[Tensor],
    ups: Sequence[Tensor], scales: Sequence[float], dropout: Dropout,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`linear(x, weight, bias) + linear(linear(dropout(x), down), up) * scale` for each layer. `x` is a matrix."""
    return _Linear.apply(x, *_frozen(x, weights, biases), _scaled(scales, dropout), *dropout, *downs, *ups)


def adapted_mlp(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], downs: Sequence[Tensor],
    ups: Sequence[Tensor], scales: Sequence[float], dropout: Dropout, activation: str,
) -> Tensor:  # fmt: skip
    """`third(activation(first(x)) * second(x))`, of three layers as in `adapted_linear`."""
    (weights, present), scales = _frozen(x, weights, biases), _scaled(scales, dropout)
    stand_in, hidden, narrow = _Mlp.apply(x, weights, present, scales, activation, *dropout, *downs, *ups)
    return _LastLayer.apply(stand_in, hidden, weights[2], present[2:], narrow, ups[2].detach(), scales[2])


def dropped(x: Tensor, dropout: Dropout) -> Tensor:
    """The very dropout that the kernels apply, for a first adapter."""
    return x * _mask_op(x.detach().flatten(0, -2), *dropout).view(x.shape) * _scaled([1], dropout)[0]


def _scaled(scales: Sequence[float], dropout: Dropout) -> list[float]:
    return [scale / (1 - dropout.threshold / 2**16) for scale in scales]


def _frozen(x: Tensor, *lists: Sequence[Tensor | None]) -> list[list[Tensor]]:
    return [[each.to(x.dtype) for each in tensors if each is not None] for tensors in lists]


def _dense(*lists: Sequence[Tensor]) -> list[list[Tensor]]:
    return [[each.contiguous() for each in tensors] for tensors in lists]


def _narrow_like(x: Tensor, downs: Sequence[Tensor]) -> Tensor:
    return x.new_empty((len(downs), x.shape[0], downs[0].shape[0]))


def _stacked_like(downs: Sequence[Tensor]) -> Tensor:
    return downs[0].new_empty((len(downs), *downs[0].shape))


def _add_products(total: Tensor | None, lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> None:
    if total is not None:
        for pair in zip(lefts, rights, strict=True):
            torch.addmm(total, *pair, out=total)


def _allocate_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], downs: list[Tensor], *_: Any
) -> list[Tensor]:
    """What the adapters' first matrices give, then each layer's result."""
    return [_narrow_like(x, downs), *(x.new_empty((x.shape[0], weight.shape[0])) for weight in weights)]


def _launch_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], downs: list[Tensor], ups: list[Tensor], scales: list[float],
    *dropout: Any,
) -> list[Tensor]:  # fmt: skip
    (x,), biases, downs, ups = _dense([x], biases, downs, ups)
    narrow, *results = _allocate_linear(x, weights, biases, downs)
    launch.down(x, downs, Dropout(*dropout), narrow)
    launch.up(narrow, ups, scales, biases, results)
    for result, weight in zip(results, weights, strict=True):
        _add_products(result, [x], [weight.T])
    return [narrow, *results]


def _allocate_linear_backward(
    x: Tensor, for_x: bool, grads: list[Tensor], narrow: Tensor, weights: list[Tensor], downs: list[Tensor],
    ups: list[Tensor], *_: Any,
) -> list[Tensor]:  # fmt: skip
    """The gradients of x, or no values in its place; of the first matrices, stacked; and of each second one."""
    return [x.new_empty(x.shape if for_x else 0), _stacked_like(downs), *(up.new_empty(up.shape) for up in ups)]


def _launch_linear_backward(
    x: Tensor, for_x: bool, grads: list[Tensor], narrow: Tensor, weights: list[Tensor], downs: list[Tensor],
    ups: list[Tensor], scales: list[float], *dropout: Any,
) -> list[Tensor]:  # fmt: skip
    (x,), grads, downs, ups = _dense([x], grads, downs, ups)
    results, grad_narrow = (
        _allocate_linear_backward(x, for_x, grads, narrow, weights, downs, ups),
        torch.empty_like(narrow),
    )
    grad_x = results[0] if for_x else None
    launch.add_up(launch.up_backward(grads, narrow, ups, scales, grad_narrow, results[2:]))
    launch.add_up(launch.down_backward(grad_narrow, x, downs, Dropout(*dropout), grad_x, results[1]))
    _add_products(grad_x, grads, weights)
    return results


def _allocate_mlp(x: Tensor, weights: list[Tensor], biases: list[Tensor], downs: list[Tensor], *_: Any) -> list[Tensor]:
    """As for the first two layers, whose results lack their adapters' updates here; then the gate's product."""
    return _allocate_linear(x, [*weights[:2], weights[0]], biases, downs)


def _gate(
    factors: Sequence[Tensor], narrow: Tensor, downs: list[Tensor], ups: list[Tensor], scales: list[float],
    activation: str, dropout: Dropout,
) -> Gate:  # fmt: skip
    return Gate(factors, narrow, ups[:2], scales[:2], activation, downs[2], dropout._replace(stream=dropout.stream + 2))


def _launch_mlp(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], downs: list[Tensor], ups: list[Tensor], scales: list[float],
    activation: str, *dropout: Any,
) -> list[Tensor]:  # fmt: skip
    (x,), biases, downs, ups = _dense([x], biases, downs, ups)
    narrow = _narrow_like(x, downs)
    launch.down(x, downs[:2], Dropout(*dropout), narrow[:2])
    factors = [F.linear(x, weights[index], biases[index] if biases else None) for index in (0, 1)]
    hidden = _gate(factors, narrow, downs, ups, scales, activation, Dropout(*dropout)).forward(narrow[2])
    return [narrow, *factors, hidden]


def _allocate_last(hidden: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty((hidden.shape[0], weight.shape[0]))


def _launch_last(
    hidden: Tensor, weight: Tensor, biases: list[Tensor], narrow: Tensor, up: Tensor, scale: float
) -> Tensor:
    y = _allocate_last(hidden, weight)
    launch.up(narrow[2:], [up.contiguous()], [scale], _dense(biases)[0], [y])
    _add_products(y, [hidden], [weight.T])
    return y


def _allocate_mlp_backward(
    x: Tensor, for_x: bool, grad: Tensor, factors: list[Tensor], narrow: Tensor, weights: list[Tensor],
    downs: list[Tensor], ups: list[Tensor], *_: Any,
) -> list[Tensor]:  # fmt: skip
    """As for the first two layers, with the gradient of the third's second matrix, and last that of its first."""
    return [
        *_allocate_linear_backward(x, for_x, [], narrow, weights, downs[:2], ups),
        downs[2].new_empty(downs[2].shape),
    ]


def _launch_mlp_backward(
    x: Tensor, for_x: bool, grad: Tensor, factors: list[Tensor], narrow: Tensor, weights: list[Tensor],
    downs: list[Tensor], ups: list[Tensor], scales: list[float], activation: str, *dropout: Any,
) -> list[Tensor]:  # fmt: skip
    (x, grad), downs, ups = _dense([x, grad], downs, ups)
    results = _allocate_mlp_backward(x, for_x, grad, factors, narrow, weights, downs, ups)
    (_, grad_downs, *grad_ups, grad_last_down), grad_narrow = results, torch.empty_like(narrow)
    grad_x, gate = (
        results[0] if for_x else None,
        _gate(factors, narrow, downs, ups, scales, activation, Dropout(*dropout)),
    )
    launch.add_up(launch.up_backward([grad], narrow[2:], ups[2:], scales[2:], grad_narrow[2:], grad_ups[2:]))
    grads, sums = gate.backward(grad @ weights[2], grad_narrow[2], grad_narrow[:2], grad_ups[:2], grad_last_down)
    launch.add_up(sums)
    launch.add_up(launch.down_backward(grad_narrow, x, downs[:2], Dropout(*dropout), grad_x, grad_downs))
    _add_products(grad_x, grads, weights[:2])
    return results


def _without_autocast(run: Any) -> Any:
    def launch_op(x: Tensor, *rest: Any) -> Any:
        with torch.autocast(x.device.type, enabled=False):
            return run(x, *rest)

    return launch_op


_ADAPTERS, _DROPOUT = "Tensor[] downs, Tensor[] ups, float[] scales", "Tensor? seed, int stream, float rate"
_linear_op = define_op(
    f"lora(Tensor x, Tensor[] weights, Tensor[] biases, {_ADAPTERS}, {_DROPOUT}) -> Tensor[]",
    _launch_linear,
    _allocate_linear,
)
_linear_backward_op = define_op(
    f"lora_backward(Tensor x, bool for_x, Tensor[] grads, Tensor narrow, Tensor[] weights, {_ADAPTERS}, {_DROPOUT})"
    " -> Tensor[]",
    _launch_linear_backward,
    _allocate_linear_backward,
)
_mlp_op = define_op(
    f"lora_gated(Tensor x, Tensor[] weights, Tensor[] biases, {_ADAPTERS}, str activation, {_DROPOUT}) -> Tensor[]",
    _without_autocast(_launch_mlp),
    _allocate_mlp,
)
_last_op = define_op(
    "lora_gated_last(Tensor hidden, Tensor weight, Tensor[] biases, Tensor narrow, Tensor up, float scale) -> Tensor",
    _launch_last,
    _allocate_last,
)
_mlp_backward_op = define_op(
    "lora_gated_backward(Tensor x, bool for_x, Tensor grad, Tensor[] factors, Tensor narrow, Tensor[] weights,"
    f" {_ADAPTERS}, str activation, {_DROPOUT}) -> Tensor[]",
    _without_autocast(_launch_mlp_backward),
    _allocate_mlp_backward,
)
_mask_op = define_op(
    f"lora_dropout_mask(Tensor rows, {_DROPOUT}) -> Tensor",
    lambda rows, *dropout: launch.dropout_mask(rows, Dropout(*dropout)),
    lambda rows, *_: rows.new_empty(rows.shape, dtype=torch.bool),
)


def _in_parts(tensors: Sequence[Tensor], count: int) -> list[list[Tensor]]:
    return [list(tensors[start : start + count]) for start in range(0, len(tensors), count)]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: list[Tensor], biases: list[Tensor], scales: list[float], seed: Tensor | None,
        stream: int, rate: float, *adapters: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        narrow, *results = _linear_op(
            x, weights, biases, *_in_parts(adapters, len(weights)), scales, seed, stream, rate
        )
        ctx.save_for_backward(x, narrow, seed, *weights, *adapters)
        ctx.scales, ctx.dropout = scales, (stream, rate)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("lora")
        (x, narrow, seed, *layers), for_x = ctx.saved_tensors, ctx.needs_input_grad[0]
        grad_x, grad_downs, *grad_ups = _linear_backward_op(
            x, for_x, list(grads), narrow, *_in_parts(layers, len(grads)), ctx.scales, seed, *ctx.dropout
        )
        return grad_x if for_x else None, *[None] * 6, *grad_downs.unbind(), *grad_ups


class _LastLayer(torch.autograd.Function):
    """It saves nothing, and `_Mlp` differentiates it. So a checkpoint's recomputation ends before this GEMM."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, *operands: Any) -> Tensor:
        return _last_op(*operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * 6


class _Mlp(torch.autograd.Function):
    """Gives a stand-in with no values for the result, and what `_LastLayer` makes that from."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: list[Tensor], biases: list[Tensor], scales: list[float], activation: str,
        seed: Tensor | None, stream: int, rate: float, *adapters: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        narrow, *factors, hidden = _mlp_op(
            x, weights, biases, *_in_parts(adapters, 3), scales, activation, seed, stream, rate
        )
        ctx.save_for_backward(x, narrow, seed, *factors, *weights, *adapters)
        ctx.options, ctx.dropout = (scales, activation), (stream, rate)
        ctx.mark_non_differentiable(hidden, narrow)
        ctx.set_materialize_grads(False)
        return _allocate_last(hidden, weights[2]), hidden, narrow

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("lora")
        (x, narrow, seed, gate, value, *layers), for_x = ctx.saved_tensors, ctx.needs_input_grad[0]
        grad_x, grad_downs, *grad_ups, grad_last_down = _mlp_backward_op(
            x, for_x, grad, [gate, value], narrow, *_in_parts(layers, 3), *ctx.options, seed, *ctx.dropout
        )
        return grad_x if for_x else None, *[None] * 7, *grad_downs.unbind(), grad_last_down, *grad_ups
