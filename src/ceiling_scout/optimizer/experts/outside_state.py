"""Whether a module's `forward` can reach state outside the module, told from its bytecode without running it.

Such as a list of auxiliary losses, which a probe would add to and our `forward` would not.
"""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from ceiling_scout.optimizer.patterns.pure_functions import helpers_if_pure

_LIBRARIES = {"torch", "transformers", "einops", "math", "operator", "functools", "itertools", "typing"}
MIN_CAPACITY = 128  # a number in the code that is this large may be a capacity, which the probe's batch would not meet
_CONSTANTS = int, float, str, type(None), torch.dtype


def reaches_outside(module: nn.Module) -> bool:
    """Any name that the code holds is taken for an attribute of any of the module's parts."""
    parts = list(module.modules())
    kinds = {kind for part in parts for kind in type(part).__mro__ if _package(kind) not in ("torch", "builtins")}
    seen, waiting = set[str](), {"forward", "__call__"}
    while waiting:
        seen.add(name := waiting.pop())
        own = [value for part in parts if callable(value := vars(part).get(name))]
        for value in own + [vars(kind)[name] for kind in kinds if name in vars(kind)]:
            if isinstance(value, MethodType) and any(value.__self__ is part for part in parts):
                value = value.__func__
            value = value.fget if isinstance(value, property) else value
            value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
            while isinstance(value, FunctionType):
                if _package(value) != "torch":
                    if _leaves(value):
                        return True
                    waiting |= {op.argval for op in _instructions(value.__code__) if op.opcode in dis.hasname} - seen
                value = getattr(value, "__wrapped__", None)
            if not _is_inert(value):
                return True
    return False


def _leaves(method: FunctionType) -> bool:
    code, ops = method.__code__, list(_instructions(method.__code__))
    used = [op.argval for op in ops if op.opname == "LOAD_GLOBAL"]
    values = [method.__globals__[name] for name in used if name in method.__globals__]
    if _package(method) not in _LIBRARIES:
        cells = zip(code.co_freevars, method.__closure__ or (), strict=True)
        values += [cell.cell_contents for name, cell in cells if name != "__class__"] + _integers_in(method)
    names_a_class = "type" in used or "__class__" in code.co_names or any(isinstance(each, type) for each in values)
    return (
        any(op.opname in ("STORE_GLOBAL", "STORE_DEREF") and op.argval not in code.co_cellvars for op in ops)
        or any(op.opname == "IMPORT_NAME" and op.argval.partition(".")[0] not in _LIBRARIES for op in ops)
        or (names_a_class and any(op.opname == "STORE_ATTR" for op in ops))
        or "print" in used
        or not all(_is_inert(each) for each in values if each is not getattr(method, "__wrapped__", None))
    )


def _is_inert(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_inert, value))
    if isinstance(value, functools.partial):
        return _is_inert((value.func, *value.args, *value.keywords.values()))
    if isinstance(value, nn.Module | MethodType):  # somebody else's
        return False
    if type(value) is int:
        return value < MIN_CAPACITY
    if isinstance(value, _CONSTANTS) or (isinstance(value, type) and issubclass(value, nn.Module)):  # as for `super`
        return True
    is_a_librarys = (callable(value) or isinstance(value, ModuleType)) and _package(value) in _LIBRARIES
    if is_a_librarys or not isinstance(value, FunctionType) or (helpers := helpers_if_pure(value)) is None:
        return is_a_librarys
    parts = (_integers_in(each) if isinstance(each, FunctionType) else [each] for each in (value, *helpers.values()))
    return all(each < MIN_CAPACITY for part in parts for each in part if type(each) is int)


def _integers_in(function: FunctionType) -> list[int]:
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    literals = (
        op.argval for op in _instructions(function.__code__) if op.opname.startswith(("LOAD_CONST", "LOAD_SMALL"))
    )
    return [each for each in (*defaults, *literals) if type(each) is int]


def _package(value: Any) -> str:
    if isinstance(value, FunctionType):  # a wrapper takes on the `__module__` of what it wraps
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _instructions(inner)
