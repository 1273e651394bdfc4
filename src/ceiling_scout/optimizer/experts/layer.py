"""What a module that holds experts computes, as a record, and a `forward` that computes it with our kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ceiling_scout.kernels.ops.experts.op import experts, experts_apart
from ceiling_scout.optimizer.fx.ops import graph_op

Path = tuple[str, ...]


@dataclass(frozen=True)
class Router:
    """A linear layer, a score for each expert, and the top k."""

    name: str
    top_k: int
    sigmoid: bool  # else softmax
    ranks_logits: bool  # else the scores
    normalizes: bool
    returns_logits: bool


@dataclass(frozen=True)
class ExpertLayer:
    members: Path | None  # of the list of experts; None if the module's own parameters are stacks
    first: tuple[Path, ...]  # the gate and up weights, or the one that stands for them
    down: Path
    transposed: bool  # a matrix is (inputs, outputs)
    activation: str
    names: tuple[str, ...]  # of the parameters of `forward`
    roles: tuple[int, ...]  # which of those are x and, with no router, the choices and their weights
    router: Router | None
    ndims: tuple[int, ...] = ()  # that x may have
    skips_unused: bool = False  # an expert with no tokens gets None for a gradient


@graph_op
def stacked_experts(
    x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> Tensor:
    return experts(x, choices, weights, gate_up, down, activation)  # type: ignore[arg-type]


@graph_op
def listed_experts(
    x: Tensor, choices: Tensor, weights: Tensor, first: list[Tensor], down: list[Tensor], activation: str
) -> Tensor:
    return experts_apart(x, choices, weights, first, down, activation)  # type: ignore[arg-type]


def follow(owner: Any, path: Path) -> Any:
    for name in path:
        owner = getattr(owner, name)
    return owner


def matrices(layer: ExpertLayer, module: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """Each expert's first weights in turn, and each one's down weight, as (outputs, inputs)."""
    if layer.members is None:
        by_expert = list(zip(*[follow(module, path).unbind() for path in (*layer.first, layer.down)], strict=True))
    else:
        members = follow(module, layer.members)
        by_expert = [tuple(follow(member, path) for path in (*layer.first, layer.down)) for member in members]
    if layer.transposed:
        by_expert = [tuple(matrix.mT for matrix in own) for own in by_expert]
    return [matrix for own in by_expert for matrix in own[:-1]], [own[-1] for own in by_expert]


def compute(layer: ExpertLayer, module: nn.Module, args: list[Any], mix: Callable[..., Tensor]) -> Any:
    """`mix(layer, module, rows, choices, weights)` runs the experts."""
    x, router = args[layer.roles[0]], layer.router
    rows = x.reshape(-1, x.shape[-1])
    if router is None:
        return mix(layer, module, rows, args[layer.roles[1]], args[layer.roles[2]]).to(x.dtype)
    logits = getattr(module, router.name)(rows)
    scores = logits.float().sigmoid() if router.sigmoid else logits.softmax(-1, dtype=torch.float32)
    choices = (logits if router.ranks_logits else scores).topk(router.top_k)[1]
    weights = scores.gather(-1, choices)
    weights = weights / weights.sum(-1, keepdim=True) if router.normalizes else weights
    y = mix(layer, module, rows, choices, weights).to(x.dtype).view(x.shape)
    return (y, logits) if router.returns_logits else y


def _mix(layer: ExpertLayer, module: nn.Module, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    if layer.members is None and len(layer.first) == 1:
        gate_up, down = follow(module, layer.first[0]), follow(module, layer.down)
        x = x if torch.is_autocast_enabled(x.device.type) else x.to(down.dtype)
        gate_up, down = gate_up.to(x.dtype), down.to(x.dtype)
        gate_up, down = (gate_up.mT, down.mT) if layer.transposed else (gate_up, down)
        return stacked_experts(x, choices, weights, gate_up, down, layer.activation)
    first, downs = matrices(layer, module)
    x = x if torch.is_autocast_enabled(x.device.type) else x.to(downs[0].dtype)
    if layer.skips_unused and torch.is_grad_enabled() and any(each.requires_grad for each in (*first, *downs)):
        return _skipping_unused(x, choices, weights, first, downs, layer.activation)
    return listed_experts(x, choices, weights, first, downs, layer.activation)


@torch.compiler.disable
def _skipping_unused(
    x: Tensor, choices: Tensor, weights: Tensor, first: list[Tensor], down: list[Tensor], activation: str
) -> Tensor:
    """Optimizers pass over a gradient of None, but not one of zeros. So the host must see the choices, once."""
    used, each = set(choices.unique().tolist()), len(first) // len(down)
    first = [matrix if index // each in used else matrix.detach() for index, matrix in enumerate(first)]
    down = [matrix if index in used else matrix.detach() for index, matrix in enumerate(down)]
    return listed_experts(x, choices, weights, first, down, activation)


@functools.cache  # Dynamo guards on the function, so layers and trials that share one share their traces
def fused_forward(layer: ExpertLayer) -> Callable[..., Any]:
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Untraced, as in a checkpoint that Dynamo gave up on, it must save what its recomputation will.
        if torch.compiler.is_dynamo_compiling() and set(kwargs) == set(layer.names[len(args) :]):
            given = [*args, *(kwargs[name] for name in layer.names[len(args) :])]
            if len(given) == len(layer.names) and _is_as_probed(layer, given):
                return compute(layer, module, given, _mix)
        return type(module).forward(module, *args, **kwargs)

    return forward


def _is_as_probed(layer: ExpertLayer, given: list[Any]) -> bool:
    x, *routing = (given[role] for role in layer.roles)
    if not all(type(each) is Tensor for each in given) or x.ndim not in layer.ndims:
        return False
    return len(routing) == 0 or (routing[0].ndim == 2 and routing[0].shape == routing[1].shape)
