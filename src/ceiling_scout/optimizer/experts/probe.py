"""Tell by its behaviour whether a module is an expert layer, however it is spelled: grouped, batched or as a loop.

A miniature of it runs on a few batches. It matches a record only if its results and gradients are the record's, on
inputs large enough to meet a clamp and with an expert so overloaded as to meet a capacity, and if it changes nothing.
"""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ceiling_scout.kernels.ops.experts.op import ACTIVATIONS, MAX_EXPERTS, reference
from ceiling_scout.optimizer.experts.layer import ExpertLayer, Path, Router, by_expert, compute, follow, operands
from ceiling_scout.optimizer.experts.miniature import INNER, WIDTH, miniature, settings
from ceiling_scout.optimizer.experts.outside_state import reaches_outside

_TOLERANCE = 3e-5  # of each row; GELU's two forms differ by more
_OVERLOAD = 256  # tokens
_CASTS = (Tensor.float, Tensor.double, Tensor.to, Tensor.type)
_SYNCS = (torch.nonzero, Tensor.nonzero, Tensor.tolist, Tensor.item, Tensor.__bool__, Tensor.__int__, Tensor.__index__)


class Parts(NamedTuple):
    members: Path | None
    weights: dict[Path, Tensor]  # the stacks, or those of the first expert
    experts: int
    biases: list[Path]
    router: str | None
    shared: str | None


def parts_of(module: nn.Module) -> Parts | None:
    """From its parameters alone: two or three matrices for each expert, and perhaps a router and a shared expert."""
    own, children = dict(module.named_parameters(recurse=False)), dict(module.named_children())
    lists: dict[Path, nn.ModuleList] = {
        (name,): child for name, child in children.items() if isinstance(child, nn.ModuleList)
    }
    stacks: dict[Path, Tensor] = {(name,): weight for name, weight in own.items() if weight.ndim == 3}
    if isinstance(module, nn.ModuleList) and type(module).forward is not nn.ModuleList.forward:
        lists, children = {(): module}, {}
    if len(stacks) == len(own) and len({weight.shape[0] for weight in own.values()}) == 1 and not lists:
        members, weights, count = None, stacks, next(iter(own.values())).shape[0]
    elif len(lists) == 1 and not own and len(listed := next(iter(lists.values()))) > 1:
        members, count = next(iter(lists)), len(listed)
        weights = {tuple(name.split(".")): weight for name, weight in listed[0].named_parameters()}
    else:
        return None
    others = [name for name, child in children.items() if (name,) != members and list(child.parameters())]
    routers = [name for name in others if _is_router(children[name], count)]
    shared = [name for name in others if name not in routers]
    biases = [path for path, each in weights.items() if each.ndim == 1]
    weights = {path: each for path, each in weights.items() if path not in biases}
    if (
        len(weights) in (2, 3)
        and all(each.ndim == 2 + (members is None) for each in weights.values())
        and (not biases or set(biases) == set(map(_bias_of, weights)))
        and len(shared) <= len(routers) <= 1
        and 1 < count <= MAX_EXPERTS
    ):
        return Parts(members, weights, count, biases, next(iter(routers), None), next(iter(shared), None))
    return None


def _bias_of(weight: Path) -> Path:
    return (*weight[:-1], "bias")


def _is_router(module: nn.Module, count: int) -> bool:
    return type(module) is nn.Linear and module.out_features == count


def match_experts(module: nn.Module) -> ExpertLayer | None:
    parts = parts_of(module)
    if parts is None or not _can_be_probed(module, parts):
        return None
    with ThreadPoolExecutor(1) as thread:  # which is under none of the caller's modes
        return thread.submit(_match, module, parts).result()


def _can_be_probed(module: nn.Module, parts: Parts) -> bool:
    weights = list(module.parameters())
    if any(not each.is_floating_point() or each.itemsize < 2 for each in weights):
        return False
    if len(weights) != len(list(module.named_parameters(remove_duplicate=False))):
        return False
    attributes = [each for part in module.modules() for each in vars(part).values()]
    if list(module.buffers()) or any(isinstance(each, Tensor) for each in attributes):
        return False  # such as a balancing bias, which does nothing while it is zero
    if any(callable(vars(part).get("forward")) for part in module.modules()) or reaches_outside(module):
        return False
    return parts.members is None or len({settings(member, {}) for member in follow(module, parts.members)}) == 1


def _match(module: nn.Module, parts: Parts) -> ExpertLayer | None:
    parameters = inspect.signature(type(module).forward).parameters.values()
    names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)[1:]
    if len(names) != (1 if parts.router else 3):
        return None
    with torch.random.fork_rng(devices=[]):
        for first, down, transposed, width, inner in _layouts(parts):
            biases = tuple(_bias_of(path) for path in (*first, down) if parts.biases)
            shape = ExpertLayer(parts.members, first, down, transposed, biases, "", names, (), None)
            try:
                found = _Probe(_shrunk(module, parts, shape, width, inner), parts).match(shape)
            except Exception:  # it is the user's code, on arguments that we guessed
                continue
            if found:
                return found
    return None


def _layouts(parts: Parts) -> Iterator[tuple[tuple[Path, ...], Path, bool, int, int]]:
    """Each way that the weights' shapes allow of taking them for an MLP, with its width and inner width."""
    for transposed, (*first, down) in itertools.product((False, True), itertools.permutations(parts.weights)):
        sides = {path: tuple(each.shape[-2:])[:: -1 if transposed else 1] for path, each in parts.weights.items()}
        width, inner = sides[down]
        allowed = [(inner, width), (2 * inner, width)] if len(first) == 1 else [(inner, width)]
        if all(sides[path] in allowed for path in first):
            yield tuple(first), down, transposed, width, inner


def _shrunk(module: nn.Module, parts: Parts, layer: ExpertLayer, width: int, inner: int) -> nn.Module:
    small_inner = WIDTH if inner == width else WIDTH // 2 if 2 * inner == width else INNER
    sizes = {width: WIDTH, inner: small_inner, 2 * inner: 2 * small_inner}
    shapes = {
        id(each): (*each.shape[:-2], *(sizes.get(size, size) for size in each.shape[-2:]))
        for each in module.parameters()
    }
    if parts.router:
        router = getattr(module, parts.router)
        shapes |= {id(each): (parts.experts, WIDTH)[: each.ndim] for each in router.parameters()}
    sides = {side // share for each in module.parameters() for side in each.shape for share in (1, 2)}

    def resized(number: int) -> int:
        """One that is no weight's size may be a capacity, which the overloaded expert must meet."""
        if number == parts.experts:
            return number
        return sizes.get(number, number if number in sides else min(number, _OVERLOAD // 2))

    small = miniature(module, shapes, resized)
    if parts.router:
        getattr(small, parts.router).weight.data /= 30  # so that the largest inputs do not saturate its scores
    return small


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.top_ks: list[tuple[Tensor, int]] = []
        self.syncs = False
        self.widened: set[int] = set()  # the ids of tensors that are cast, or read inside an autocast context

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.syncs |= func in _SYNCS or (func is torch.where and len(args) == 1)
        if _is_in_autocast_context() or func in _CASTS:
            self.widened.update(map(id, args[:1] if func in _CASTS else args))
        if func in (torch.topk, Tensor.topk) and args:
            self.top_ks.append((args[0], result[1].shape[-1]))
        return result


def _is_in_autocast_context() -> bool:
    """For any device, and even one that turns it off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


class _Probe:
    def __init__(self, small: nn.Module, parts: Parts) -> None:
        self.small, self.parts, self.random = small, parts, torch.Generator().manual_seed(1)
        self.before, self.random_state = settings(small, {}), torch.get_rng_state()

    def match(self, shape: ExpertLayer) -> ExpertLayer | None:
        for layer, top_k, args, outputs in self._calls(shape):
            for candidate in self._candidates(layer, args, outputs):
                with torch.no_grad():
                    if not _are_close(_listed(compute(candidate, self.small, args, _reference)), outputs):
                        continue
                return self._confirmed(candidate, top_k, args[layer.roles[0]].ndim)
        return None

    def _calls(self, shape: ExpertLayer) -> Iterator[tuple[ExpertLayer, int, list[Tensor], list[Tensor]]]:
        """The ways of calling it that raise nothing. Its own attributes may fix the number of choices."""
        own = [each for each in vars(self.small).values() if type(each) is int and 0 < each < self.parts.experts]
        orders = list(itertools.permutations(range(len(shape.names))))
        ways = [(2, 3), (2, 2)] if self.parts.router else [(top_k, 2) for top_k in dict.fromkeys([2, *own])]
        for (top_k, ndim), roles in itertools.product(ways, orders):
            layer = replace(shape, roles=roles)
            args, self.watcher = self._batch(layer, 12, top_k, ndim, False), _Watcher()
            try:
                with torch.no_grad(), self.watcher:
                    outputs = _listed(self.small.forward(*args))
            except Exception:
                continue
            yield layer, top_k, args, outputs
            return

    def _candidates(self, layer: ExpertLayer, args: list[Tensor], outputs: list[Tensor]) -> Iterator[ExpertLayer]:
        routers: list[Router | None] = [None]
        if name := self.parts.router:
            ((ranked, top_k),) = self.watcher.top_ks
            ranks_logits = torch.allclose(ranked.flatten(), getattr(self.small, name)(args[0]).flatten(), atol=1e-5)
            widens = id(getattr(self.small, name).weight) in self.watcher.widened
            routers = [
                Router(name, top_k, sigmoid, ranks_logits, normalizes, len(outputs) == 2, self.parts.shared, widens)
                for sigmoid, normalizes in itertools.product((False, True), (True, False))
            ]
        for activation, router in itertools.product(sorted(ACTIVATIONS, reverse=True), routers):
            yield replace(layer, activation=activation, router=router)

    def _confirmed(self, layer: ExpertLayer, top_k: int, ndim: int) -> ExpertLayer | None:
        ndims, skips = [ndim], set[bool]()
        for tokens, is_overloaded in ((48, False), (_OVERLOAD, True)):
            args = self._batch(layer, tokens, top_k, ndim, is_overloaded)
            theirs = self._results(args, self.small.forward(*args))
            ours = self._results(args, compute(layer, self.small, args, _reference))
            skips |= {any(each is None for each in theirs)}
            filled = [torch.zeros_like(own) if each is None else each for each, own in zip(theirs, ours, strict=True)]
            if not _are_close(ours[:1], filled[:1]) or not _are_close(
                map(torch.flatten, ours), map(torch.flatten, filled)
            ):
                return None
        if settings(self.small, {}) != self.before or (True in skips and layer.members is None):
            return None
        if not torch.get_rng_state().equal(self.random_state):  # a draw that seldom matters, as for dropping a layer
            return None
        syncs = self.watcher.syncs or layer.members is not None
        if layer.router and ndim == 3 and self._takes_rows(layer):
            ndims.append(2)
        return replace(layer, ndims=tuple(ndims), skips_unused=True in skips, syncs=syncs)

    def _takes_rows(self, layer: ExpertLayer) -> bool:
        args = self._batch(layer, 12, 2, 2, False)
        try:
            return _are_close(_listed(compute(layer, self.small, args, _reference)), _listed(self.small.forward(*args)))
        except Exception:
            return False

    def _batch(self, layer: ExpertLayer, tokens: int, top_k: int, ndim: int, is_overloaded: bool) -> list[Tensor]:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=self.random, dtype=torch.float32)

        distinct = 1 if is_overloaded else tokens
        x = normal(distinct, WIDTH) * torch.logspace(-0.3, 2, distinct, dtype=torch.float32)[:, None]
        x = x.expand(tokens, WIDTH).reshape(*[2] * (ndim == 3), -1, WIDTH).clone()
        choices = normal(distinct, self.parts.experts).topk(top_k)[1].expand(tokens, top_k).clone()
        weights = normal(tokens, top_k).abs() + 0.1
        weights[::4, -1] *= 1e-4  # below a threshold at which an expert may be skipped
        given = [x.requires_grad_(), choices, weights.requires_grad_()]
        return [given[layer.roles.index(place)] for place in range(len(layer.roles))]

    def _results(self, args: list[Tensor], result: Any) -> list[Any]:
        outputs, seeded = _listed(result), torch.Generator().manual_seed(2)
        seeds = [torch.randn(each.shape, generator=seeded, dtype=each.dtype) for each in outputs]
        leaves = [each for each in (*args, *self.small.parameters()) if each.requires_grad]
        return [*outputs, *torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)]


def _reference(layer: ExpertLayer, module: nn.Module, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    first, down, *rest = operands(layer, by_expert(layer, module), x.dtype)
    gate_up = torch.stack(first).view(len(down), -1, x.shape[1])
    return reference(x, choices, weights, gate_up, torch.stack(down), *rest)


def _listed(result: Any) -> list[Tensor]:
    outputs = list(result) if type(result) is tuple and len(result) == 2 else [result]
    if not all(isinstance(each, Tensor) for each in outputs):
        raise TypeError("It returns something other than tensors.")
    return outputs


def _are_close(ours: Any, theirs: Any) -> bool:
    return all(
        own.shape == their.shape and bool(((own - their).norm(dim=-1) <= _TOLERANCE * their.norm(dim=-1)).all())
        for own, their in zip(ours, theirs, strict=True)
    )
