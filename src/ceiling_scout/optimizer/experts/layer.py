"""What a module that holds experts computes, as a record, and a `forward` that computes it with our kernel."""

import functools
from collections.abc import Callable, Sequence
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
    shared: str | None  # a submodule whose result on every token is added
    widens: bool  # it casts its weight or switches autocast, since 16-bit logits would pick other experts


@dataclass(frozen=True)
class ExpertLayer:
    members: Path | None  # of the list of experts; None if the module's own parameters are stacks
    first: tuple[Path, ...]  # the gate and up weights, or the one that stands for them
    down: Path
    transposed: bool  # a matrix is (inputs, outputs)
    biases: tuple[Path, ...]  # of each of those, or of none
    activation: str
    names: tuple[str, ...]  # of the parameters of `forward`
    roles: tuple[int, ...]  # which of those are x and, with no router, the choices and their weights
    router: Router | None
    ndims: tuple[int, ...] = ()  # that x may have
    skips_unused: bool = False  # an expert with no tokens gets None for a gradient
    syncs: bool = False  # it reads the choices on the host, as a loop does


@graph_op
def stacked_experts(
    x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> Tensor:
    return experts(x, choices, weights, gate_up, down, activation)


@graph_op
def listed_experts(
    x: Tensor, choices: Tensor, weights: Tensor, first: list[Tensor], down: list[Tensor], activation: str,
    first_bias: Tensor | None, down_bias: Tensor | None,
) -> Tensor:  # fmt: skip
    return experts_apart(x, choices, weights, first, down, activation, first_bias, down_bias)


def follow(owner: Any, path: Path) -> Any:
    for name in path:
        owner = getattr(owner, name)
    return owner


def _owner(layer: ExpertLayer, module: nn.Module) -> nn.Module:
    """Of the stacks, or of the first expert's weights."""
    return module if layer.members is None else follow(module, layer.members)[0]


def by_expert(layer: ExpertLayer, module: nn.Module) -> list[Sequence[Tensor]]:
    """Each one's first weights, down weight and biases."""
    paths = (*layer.first, layer.down, *layer.biases)
    if layer.members is None:
        return list(zip(*[follow(module, path).unbind() for path in paths], strict=True))
    return [[follow(member, path) for path in paths] for member in follow(module, layer.members)]


def operands(layer: ExpertLayer, members: list[Sequence[Tensor]], dtype: torch.dtype) -> tuple[Any, ...]:
    """For `experts_apart`, from `first` on."""
    count = len(layer.first)
    first = [each.mT if layer.transposed else each for own in members for each in own[:count]]
    down = [own[count].mT if layer.transposed else own[count] for own in members]
    if len(layer.biases) == 0:
        return first, down, layer.activation, None, None
    first_bias = torch.stack([each for own in members for each in own[count + 1 : -1]]).view(len(members), -1)
    return first, down, layer.activation, first_bias.to(dtype), torch.stack([own[-1] for own in members]).to(dtype)


def compute(layer: ExpertLayer, module: nn.Module, args: list[Any], mix: Callable[..., Tensor]) -> Any:
    """`mix(layer, module, rows, choices, weights)` runs the experts."""
    x, router = args[layer.roles[0]], layer.router
    rows = x.reshape(-1, x.shape[-1])
    if router is None:
        return mix(layer, module, rows, args[layer.roles[1]], args[layer.roles[2]]).to(x.dtype)
    linear = getattr(module, router.name)
    logits = linear(rows.to(linear.weight.dtype))
    scores = logits.float().sigmoid() if router.sigmoid else logits.softmax(-1, dtype=torch.float32)
    choices = (logits if router.ranks_logits else scores).topk(router.top_k)[1]
    weights = scores.gather(-1, choices)
    weights = weights / weights.sum(-1, keepdim=True) if router.normalizes else weights
    y = mix(layer, module, rows, choices, weights).to(x.dtype).view(x.shape)
    y = y + getattr(module, router.shared)(rows).view(x.shape) if router.shared else y
    return (y, logits) if router.returns_logits else y


def _mix(layer: ExpertLayer, module: nn.Module, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    down = follow(_owner(layer, module), layer.down)
    x = x.to(torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else down.dtype)
    if layer.members is None and len(layer.first) == 1:
        gate_up, down = follow(module, layer.first[0]).to(x.dtype), down.to(x.dtype)
        gate_up, down = (gate_up.mT, down.mT) if layer.transposed else (gate_up, down)
        return stacked_experts(x, choices, weights, gate_up, down, layer.activation)
    members = by_expert(layer, module)
    if layer.skips_unused and torch.is_grad_enabled() and any(each.requires_grad for own in members for each in own):
        return _skipping_unused(layer, x, choices, weights, members)
    return listed_experts(x, choices, weights, *operands(layer, members, x.dtype))


@torch.compiler.disable
def _skipping_unused(
    layer: ExpertLayer, x: Tensor, choices: Tensor, weights: Tensor, members: list[Sequence[Tensor]]
) -> Tensor:
    """Optimizers pass over a gradient of None, but not one of zeros. So the host must see the choices, once."""
    used = set(choices.unique().tolist())
    members = [own if index in used else [each.detach() for each in own] for index, own in enumerate(members)]
    return listed_experts(x, choices, weights, *operands(layer, members, x.dtype))


@functools.cache  # Dynamo guards on the function, so layers and trials that share one share their traces
def fused_forward(layer: ExpertLayer) -> Callable[..., Any]:
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Untraced, as in a checkpoint that Dynamo gave up on, it must save what its recomputation will.
        if torch.compiler.is_dynamo_compiling() and set(kwargs) == set(layer.names[len(args) :]):
            given = [*args, *(kwargs[name] for name in layer.names[len(args) :])]
            if len(given) == len(layer.names) and _is_as_probed(layer, module, given):
                return compute(layer, module, given, _mix)
        return type(module).forward(module, *args, **kwargs)

    return forward


def _is_as_probed(layer: ExpertLayer, module: nn.Module, given: list[Any]) -> bool:
    """Only now is it known whether the weights are plain: FSDP gathers its shards just before the call."""
    if any(
        type(follow(_owner(layer, module), path)) not in (nn.Parameter, Tensor) for path in (*layer.first, layer.down)
    ):
        return False
    x, *routing = (given[role] for role in layer.roles)
    if not all(type(each) is Tensor for each in given) or x.ndim not in layer.ndims:
        return False
    if layer.router and layer.router.widens:
        is_narrow = getattr(module, layer.router.name).weight.dtype in (torch.float16, torch.bfloat16)
        if is_narrow or torch.is_autocast_enabled(x.device.type):
            return False
    return len(routing) == 0 or (routing[0].ndim == 2 and routing[0].shape == routing[1].shape)
