"""Run a call of a traced graph again the plain way, in the modes and with the random numbers that it first had."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import sdpa_kernel

from ceiling_scout.compat import torch as private
from ceiling_scout.compat.autograd import WideFunction
from ceiling_scout.compat.torch import enabled_sdpa_backends, foreach_mul


class Modes:
    """All that a graph's results depend on besides its inputs."""

    def __init__(self, device: torch.device, *, is_random: bool) -> None:
        self._grad, self._sdpa = torch.is_grad_enabled(), enabled_sdpa_backends()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in {"cpu", device.type}
        ]
        self._gpus = [device] if device.type == "cuda" else []
        self._random = None
        if is_random and not (self._gpus and torch.cuda.is_current_stream_capturing()):
            self._random = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]

    @contextmanager
    def again(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype, is_enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, is_enabled))
            if self._sdpa != enabled_sdpa_backends():
                stack.enter_context(sdpa_kernel(self._sdpa))
            if self._random:
                stack.enter_context(torch.random.fork_rng(self._gpus))
                torch.set_rng_state(self._random[0])
                for gpu, state in zip(self._gpus, self._random[1], strict=True):
                    torch.cuda.set_rng_state(state, gpu)
            yield


@contextmanager
def modes_restored_on_error() -> Iterator[None]:
    """In a traced graph a `with` block is two plain calls, and an error between them would leave its mode on."""
    grad, depth = torch.is_grad_enabled(), _autocast_depth()
    autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")]
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(grad)
        for kind, dtype, is_enabled in autocast:
            torch.set_autocast_dtype(kind, dtype)
            torch.set_autocast_enabled(kind, is_enabled)
        while _autocast_depth() > depth:  # else its cache of cast weights would never be emptied again
            torch.autocast_decrement_nesting()
        raise


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Clones with no history, in one launch for each dtype."""
    copies: list[Any] = [None] * len(tensors)
    kinds: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    with torch.no_grad():
        for index, tensor in enumerate(tensors):
            if tensor.dtype == torch.bool or tensor.layout != torch.strided:
                copies[index] = tensor.clone()
            else:
                kinds.setdefault((tensor.dtype, tensor.device), []).append(index)
        for indices in kinds.values():
            for index, copy in zip(indices, foreach_mul([tensors[index] for index in indices], 1), strict=True):
                copies[index] = copy
    return copies


class OldValues:
    """Of tensors that are about to be written to, such as BatchNorm's statistics. They are seldom needed again."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        self._alone: dict[int, Tensor] = {}
        self._kinds: dict[tuple[torch.dtype, torch.device], dict[int, Tensor]] = {}
        with torch.no_grad():
            for key, tensor in tensors.items():
                if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_contiguous():
                    self._kinds.setdefault((tensor.dtype, tensor.device), {})[key] = tensor
                else:
                    self._alone[key] = tensor.clone()
            self._shapes = {key: each.shape for kind in self._kinds.values() for key, each in kind.items()}
            self._joined = [_joined(list(kind.values())) for kind in self._kinds.values()]

    def read(self) -> dict[int, Tensor]:
        found = dict(self._alone)
        for keys, joined in zip(self._kinds.values(), self._joined, strict=True):
            parts = joined.split([self._shapes[key].numel() for key in keys])
            found |= {key: part.view(self._shapes[key]) for key, part in zip(keys, parts, strict=True)}
        return found


def _joined(tensors: list[Tensor]) -> Tensor:
    """One copy, in one launch."""
    return private.flatten_dense_tensors(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()


def gradients_up_to(
    cuts: Sequence[Tensor], outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients of the inputs and then of the cuts: intermediate results, at which the backward pass stops."""
    stopped: list[Tensor | None] = [None] * len(cuts)

    def stop(place: int, slot: int, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        stopped[place] = grads[slot]
        return *grads[:slot], None, *grads[slot + 1 :]

    with ExitStack() as hooks:
        for place, (node, slot, *_) in enumerate(map(get_gradient_edge, cuts)):
            hooks.enter_context(node.register_prehook(functools.partial(stop, place, slot)))
        grads = torch.autograd.grad(outputs, inputs, seeds, create_graph=torch.is_grad_enabled(), allow_unused=True)
    return [*grads, *stopped]


def stand_in_for(tensor: Tensor) -> Tensor:
    """Has the tensor's shape and passes its gradient on to it, but holds none of its memory."""
    return _StandIn.apply(tensor)


class _StandIn(WideFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty_strided(tensor.shape, (0,) * tensor.ndim, dtype=tensor.dtype, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad
