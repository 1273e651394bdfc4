"""A small copy of a module that holds experts, on the CPU, which can be run at no risk to the real one."""

import copy
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ceiling_scout.compat.modules import own_buffers, own_parameters

WIDTH, INNER = 32, 24
_PLAIN = (bool, int, float, str, type(None))
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


def miniature(module: nn.Module, shapes: dict[int, tuple[int, ...]], resized: Callable[[int], int]) -> nn.Module:
    """`shapes` are the new ones, by a parameter's id. Its integers, and those of its config, are `resized`."""
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: tuple[int, ...]) -> nn.Parameter:
        return nn.Parameter(torch.randn(shape, generator=generator, dtype=torch.float32) / WIDTH**0.5)

    def shrink(real: nn.Module) -> nn.Module:
        small = object.__new__(type(real))
        vars(small).update(vars(nn.Module()))
        for name, value in _attributes(real).items():
            vars(small)[name] = _copied(value, 2, resized)
        for name, weight in own_parameters(real).items():
            own_parameters(small)[name] = None if weight is None else drawn(shapes[id(weight)])
        for name, child in real.named_children():
            nn.Module.add_module(small, name, shrink(child))
        return small

    return shrink(module)


def settings(module: nn.Module, known: dict[int, Hashable]) -> tuple[Any, ...]:
    """What its behaviour may depend on, but for its weights' values. `known` spares reading a shared config twice."""
    weights = tuple(None if each is None else (type(each), each.shape) for each in own_parameters(module).values())
    attributes = tuple((name, _state(value, 2, known)) for name, value in _attributes(module).items())
    children = tuple((name, settings(child, known)) for name, child in module.named_children())
    buffers = tuple(own_buffers(module))
    return type(module), type(module).forward, tuple(own_parameters(module)), weights, buffers, attributes, children


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}


def _is_record(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor | ModuleType)


def _copied(value: Any, depth: int, resized: Callable[[int], int]) -> Any:
    if type(value) is int:
        return resized(value)
    if isinstance(value, list | dict | set):
        return copy.copy(value)
    if depth > 1 and _is_record(value):
        twin = copy.copy(value)
        vars(twin).update({name: _copied(each, depth - 1, resized) for name, each in vars(value).items()})
        return twin
    return value


def _state(value: Any, depth: int, known: dict[int, Hashable]) -> Hashable:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple | set | dict):
        parts = value.values() if isinstance(value, dict) else value
        return tuple(_state(each, 0, known) for each in parts) if depth else len(value)
    if depth > 1 and _is_record(value):
        if id(value) not in known:
            known[id(value)] = tuple((name, _state(each, 1, known)) for name, each in vars(value).items())
        return known[id(value)]
    return id(value)
