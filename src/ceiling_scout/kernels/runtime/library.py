"""How kernels become `torch.ops`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from ceiling_scout.compat import torch as private

_LIBRARY = torch.library.Library("ceiling_scout", "FRAGMENT")
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype})
_launches: dict[object, Callable[..., Any]] = {}


def define_op(schema: str, launch: Callable[..., Any], allocate: Callable[..., Any]) -> Callable[..., Any]:
    """An op that the profiler names and the compiler can trace; `allocate` makes its outputs and runs nothing.

    `torch.library.custom_op` would cost three times the host time per call.
    """
    _LIBRARY.define(schema)
    name = schema.partition("(")[0]

    def launch_on_its_device(first: torch.Tensor, *rest: Any) -> Any:
        if not first.is_cuda or first.get_device() == private.current_cuda_device():
            return launch(first, *rest)
        with torch.cuda.device(first.device):  # Triton launches on the current device, whatever the tensors'
            return launch(first, *rest)

    _LIBRARY.impl(name, launch_on_its_device, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ceiling_scout::{name}", allocate, lib=_LIBRARY)
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.ceiling_scout, packet), overload or "default")
    _launches[op] = launch_on_its_device
    return op


def direct(op: Callable[..., Any]) -> Callable[..., Any]:
    """Calls an op of `define_op`, past the dispatcher while no compiler, mode, subclass or profiler would see it."""
    launch = _launches[op]

    def call(*arguments: Any) -> Any:
        is_seen = is_dynamo_compiling() or not _PLAIN.issuperset(map(type, arguments)) or is_watched(arguments)
        return op(*arguments) if is_seen else launch(*arguments)

    return call


def is_watched(arguments: Sequence[Any]) -> bool:
    """By a mode, a tracer or a profiler, which see only what goes through the dispatcher."""
    return bool(
        has_torch_function(arguments)
        or private.dispatch_stack_length()
        or private.profiler_enabled()
        or private.jit_tracing_state()
    )


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    for tensor in tensors:  # a generator would take longer than the tests
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def refuse_second_derivative(name: str) -> None:
    """Call it in a backward pass."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"Ceiling Scout's {name} has no second derivative. Use torch ops where you need one.")
