"""The expert layer of a mixture of experts: sort, gather, gated MLP and weighted scatter, with no host sync."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.kernels.common import activations
from ceiling_scout.kernels.ops.experts import decode
from ceiling_scout.kernels.ops.experts.launch import Hopper, Portable
from ceiling_scout.kernels.ops.experts.routing import MAX_TILE, max_rows, sort_by_expert, tile_for
from ceiling_scout.kernels.ops.experts.stack import Stack, left_apart, stacked
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.kernels.runtime.gluon_route import GluonRoute
from ceiling_scout.kernels.runtime.library import define_op, needs_grad

ACTIVATIONS = activations.ACTIVATIONS | {"relu2": lambda x: F.relu(x).square()}
MAX_EXPERTS = 4096  # the sort holds a count for each in registers
MAX_PAIRS = catalog.EXPERTS.max_rows


def experts(
    x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str = "silu",
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """For each token, the sum over its `choices` of `weights` times that expert's MLP.

    `x` is (tokens, width); `choices` and `weights` are (tokens, k); `down` is (experts, width, inner). `gate_up` is
    (experts, 2 * inner, width) with the gate's rows first, or (experts, inner, width) for an MLP with no gate.
    A bias has a row for each expert. A choice that names no expert adds nothing.
    """
    _check(x, choices, weights, gate_up, down, activation)
    for bias, weight in ((gate_up_bias, gate_up), (down_bias, down)):
        if bias is not None and (bias.shape, bias.dtype, bias.device) != (weight.shape[:2], x.dtype, x.device):
            raise ValueError(f"A bias must be {tuple(weight.shape[:2])}, with x's dtype and device.")
    if not can_launch(x, weights, gate_up, down):
        return reference(x, choices, weights, gate_up, down, activation, gate_up_bias, down_bias)
    if needs_grad(x, weights, gate_up, down, gate_up_bias):
        y = _Experts.apply(x, choices, weights, gate_up, down, gate_up_bias, activation)
    else:
        y = _forward_op(x, choices, weights, gate_up, down, activation, 0, gate_up_bias)[0]
    return _with_down_bias(y, choices, weights, down_bias)


def experts_apart(
    x: Tensor, choices: Tensor, weights: Tensor, first: list[Tensor], down: list[Tensor], activation: str,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`experts` with no checks, on a tensor for each matrix: `first` has each expert's gate and up in turn.

    They are read where they lie, unless they need a cast to x's dtype or a backward pass.
    """
    matrices = (*first, *down)
    trains = needs_grad(x, weights, gate_up_bias, *matrices)
    if can_launch(x) and all(each.dtype == x.dtype for each in matrices) and not trains:
        y = _apart_op(x, choices, weights, first, down, activation, gate_up_bias)
        return _with_down_bias(y, choices, weights, down_bias)
    stacks = torch.stack(first).view(len(down), -1, x.shape[1]).to(x.dtype), torch.stack(down).to(x.dtype)
    return experts(x, choices, weights, *stacks, activation, gate_up_bias, down_bias)


def reference(
    x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    y = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        token, choice = torch.where(choices == expert)
        biases = [None if each is None else each[expert] for each in (gate_up_bias, down_bias)]
        gate, *up = F.linear(x[token], first, biases[0]).split(down.shape[2], 1)
        hidden = ACTIVATIONS[activation](gate) * up[0] if up else ACTIVATIONS[activation](gate)
        y = y.index_add(0, token, (F.linear(hidden, second, biases[1]) * weights[token, choice, None]).to(y.dtype))
    return y


def _with_down_bias(y: Tensor, choices: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    is_chosen = choices[..., None] == torch.arange(len(bias), device=y.device)
    return torch.addmm(y, (is_chosen * weights[..., None]).sum(1).to(y.dtype), bias)


_FORWARD_ROUTE, _BACKWARD_ROUTE = GluonRoute("experts", __file__), GluonRoute("experts_backward", __file__)


def _run_sorted(
    route: GluonRoute, inputs: tuple[Tensor, Tensor, Tensor, Stack, Stack], activation: str,
    variant: tuple[int, ...], with_groups: bool, work: Callable[[Portable], list[Tensor]],
) -> list[Tensor]:  # fmt: skip
    x, choices, weights, gate_up, down = inputs
    tile = tile_for(choices.numel(), down.shape[0], MAX_TILE if x.element_size() == 2 else 64)
    order = sort_by_expert(choices, weights, down.shape[0], tile, with_groups)
    if not Hopper.takes(x, gate_up, down, tile):
        return work(Portable(order, activation))
    key = (x.dtype, *down.shape, activation, *variant)
    return route.run(
        x.device, key, choices.numel(), lambda gluon: work((Hopper if gluon else Portable)(order, activation))
    )


def _allocate_saved(x: Tensor, choices: Tensor, gate_up: Sequence[int], inner: int, saves: int) -> list[Tensor]:
    """The first `saves` of the hidden activations, their inputs and the gathered tokens."""
    rows = max_rows(choices.numel(), gate_up[0])
    return [x.new_empty((rows, width)) for width in (inner, *gate_up[1:])[:saves]]


def _allocate_forward(
    x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str, saves: int,
    bias: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    return [x.new_empty(x.shape), *_allocate_saved(x, choices, gate_up.shape, down.shape[2], saves)]


def _launch_forward(
    x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str, saves: int,
    bias: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    if not len(x):
        return _allocate_forward(x, choices, weights, gate_up, down, activation, saves, bias)
    return _forward(x, choices, weights, stacked(gate_up, bias), stacked(down), activation, saves)


def _launch_apart(
    x: Tensor, choices: Tensor, weights: Tensor, first: list[Tensor], down: list[Tensor], activation: str,
    bias: Tensor | None,
) -> Tensor:  # fmt: skip
    stacks = left_apart(first, len(down), bias), left_apart(down, len(down))
    return _forward(x, choices, weights, *stacks, activation, 0)[0] if len(x) else x.new_empty(x.shape)


def _forward(
    x: Tensor, choices: Tensor, weights: Tensor, gate_up: Stack, down: Stack, activation: str, saves: int
) -> list[Tensor]:
    x, choices, weights = x.contiguous(), choices.contiguous(), weights.contiguous()
    if not saves and decode.suits(choices, gate_up, down):
        return [decode.run(x, choices, weights, gate_up, down, activation)]
    saved = _allocate_saved(x, choices, gate_up.shape, down.shape[2], max(1, saves))

    def work(steps: Portable) -> list[Tensor]:
        hidden, preact, gathered = (*saved, None, None)[:3]
        assert hidden is not None
        steps.gate(x if gathered is None else steps.gather(x, gathered), gathered is None, gate_up, hidden, preact)
        return [steps.sum_rows(steps.linear(hidden, down), len(x))]

    inputs = (x, choices, weights, gate_up, down)
    return _run_sorted(_FORWARD_ROUTE, inputs, activation, (saves,), False, work) + saved[:saves]


def _allocate_backward(
    grad: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, hidden: Tensor | None,
    preact: Tensor, gathered: Tensor | None, activation: str, wanted: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    shapes = grad.shape, weights.shape, gate_up.shape, down.shape, gate_up.shape[:2]
    grads = zip((grad, weights, grad, grad, grad), shapes, strict=True)
    return [like.new_empty(shape) for like, shape in itertools.compress(grads, wanted)]


def _launch_backward(
    grad: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, hidden: Tensor | None,
    preact: Tensor, gathered: Tensor | None, activation: str, wanted: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    """`hidden` is given for the gradient of `down`, and `gathered` for that of `gate_up`."""
    if not len(grad):
        empty = _allocate_backward(grad, choices, weights, gate_up, down, hidden, preact, gathered, activation, wanted)
        return [each.zero_() for each in empty]
    grad, choices, weights = (each.contiguous() for each in (grad, choices, weights))
    for_x, for_weights, for_gate_up, _, for_bias = wanted

    def work(steps: Portable) -> list[Tensor]:
        grads = grad if hidden is None else steps.gather(grad, grad.new_empty((len(preact), grad.shape[1])))
        of_down = [] if hidden is None else [steps.weight_grad(grads, hidden, len(down))]
        if not (for_x or for_weights or for_gate_up or for_bias):
            return of_down
        grad_preact, dots = steps.gate_grad(grads, hidden is None, stacked(down.mT), preact)
        del grads
        found = [steps.sum_rows(steps.linear(grad_preact, stacked(gate_up.mT)), len(grad))] if for_x else []
        found += [steps.sum_dots(dots, weights)] if for_weights else []
        found += [] if gathered is None else [steps.weight_grad(grad_preact, gathered, len(down))]
        found += of_down
        if for_bias:  # the gradient of a weight whose input is always 1
            ones = grad.new_ones((len(preact), 16))
            found.append(Portable.weight_grad(steps, grad_preact, ones, len(down))[..., 0].contiguous())
        return found

    inputs = (grad, choices, weights, stacked(gate_up), stacked(down))
    return _run_sorted(_BACKWARD_ROUTE, inputs, activation, tuple(wanted), any(wanted[2:]), work)


_INPUTS = "Tensor choices, Tensor weights, Tensor gate_up, Tensor down"
_forward_op = define_op(
    f"experts(Tensor x, {_INPUTS}, str activation, int saves, Tensor? bias) -> Tensor[]",
    _launch_forward,
    _allocate_forward,
)
_apart_op = define_op(
    "experts_apart(Tensor x, Tensor choices, Tensor weights, Tensor[] first, Tensor[] down, str activation, "
    "Tensor? bias) -> Tensor",
    _launch_apart,
    lambda x, *_: x.new_empty(x.shape),
)
_backward_op = define_op(
    f"experts_backward(Tensor grad, {_INPUTS}, Tensor? hidden, Tensor preact, Tensor? gathered, str activation, "
    "bool[] wanted) -> Tensor[]",
    _launch_backward,
    _allocate_backward,
)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, bias: Tensor | None,
        activation: str,
    ) -> Tensor:  # fmt: skip
        for_gate_up, for_down = ctx.needs_input_grad[3:5]
        y, hidden, preact, *more = _forward_op(x, choices, weights, gate_up, down, activation, 2 + for_gate_up, bias)
        saved = hidden if for_down else None, preact, more[0] if for_gate_up else None
        ctx.save_for_backward(x, choices, weights, gate_up, down, bias, *saved)
        ctx.activation = activation
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, hidden, preact, gathered = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative. Views keep one input's gradient out of another's
            x, choices, weights, gate_up, down, bias = inputs = [None if t is None else t.view_as(t) for t in inputs]
            y = reference(x, choices, weights, gate_up, down, ctx.activation, bias)
            leaves = list(itertools.compress(inputs, ctx.needs_input_grad))
            found = iter(torch.autograd.grad(y, leaves, grad, create_graph=True))
        else:
            wanted = [ctx.needs_input_grad[index] for index in (0, 2, 3, 4, 5)]
            found = iter(_backward_op(grad, *inputs[1:5], hidden, preact, gathered, ctx.activation, wanted))
        return tuple(next(found) if wants else None for wants in ctx.needs_input_grad)


def _check(x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"Unknown activation {activation!r}. Use one of: {', '.join(ACTIVATIONS)}.")
    if x.ndim != 2 or down.ndim != 3 or down.shape[1] != x.shape[1]:
        raise ValueError(
            f"x must be (tokens, width) and down (experts, width, inner), not {tuple(x.shape)} and {tuple(down.shape)}."
        )
    count, width, inner = down.shape
    if gate_up.shape not in ((count, 2 * inner, width), (count, inner, width)):
        raise ValueError(
            f"gate_up must be {(count, 2 * inner, width)}, or {(count, inner, width)} with no gate, "
            f"not {tuple(gate_up.shape)}."
        )
    if choices.ndim != 2 or choices.shape[0] != x.shape[0] or weights.shape != choices.shape:
        raise ValueError(
            f"choices and weights must both be (tokens, k), not {tuple(choices.shape)} and {tuple(weights.shape)}."
        )
    if choices.dtype not in (torch.int32, torch.int64) or not weights.is_floating_point():
        raise ValueError(f"choices must be int32 or int64 and weights floats, not {choices.dtype} and {weights.dtype}.")
    if not (x.is_floating_point() and x.dtype == gate_up.dtype == down.dtype):
        raise ValueError(f"x, gate_up and down must share a float dtype, not {x.dtype}, {gate_up.dtype}, {down.dtype}.")
    if any(each.device != x.device for each in (choices, weights, gate_up, down)):
        raise ValueError(f"Every tensor must be on x's device, {x.device}.")
    if count > MAX_EXPERTS or (isinstance(pairs := choices.numel(), int) and pairs > MAX_PAIRS):
        raise ValueError(f"It takes at most {MAX_EXPERTS} experts and {MAX_PAIRS} choices. Split the call.")
