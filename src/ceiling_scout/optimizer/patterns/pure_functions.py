"""Whether a Python function does nothing but compute on its arguments, told from its bytecode without running it.

Only such a function may be called on probes, and only such a one may be replaced: no call of it is then missed.
"""

import builtins
import dis
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

_BUILTINS = {"abs", "all", "any", "bool", "enumerate", "float", "int", "isinstance", "len", "list", "max", "min"}
_BUILTINS |= {"range", "reversed", "slice", "sum", "tuple", "zip"}
_COMPUTING = {"math", "torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg"}
_COMPUTING |= {"einops.einops"}
_CONSTANTS = bool, int, float, str, type(None), torch.dtype, torch.memory_format
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"}
_ON_AUTOGRAD = {"data", "detach", "detach_", "grad", "register_hook", "retain_grad", "requires_grad_", "backward"}
_ASKS_THE_COMPILER = {"torch", "compiler", "is_exporting", "Exception"}  # all the names in a function that does so


class _Impure(Exception):
    pass


def helpers_if_pure(function: FunctionType) -> dict[tuple[str, str], Any] | None:
    """The globals that its result depends on, by module and name. None if it may have a side effect or hidden input."""
    found: dict[tuple[str, str], Any] = {}
    try:
        _visit(function, found)
    except _Impure:
        return None
    return found


def _visit(function: FunctionType, found: dict[tuple[str, str], Any]) -> None:
    module, defaults = function.__globals__.get("__name__", ""), function.__defaults__ or ()
    if set(function.__code__.co_names) == _ASKS_THE_COMPILER:
        return
    if function.__closure__ or getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
        raise _Impure
    if not all(map(_is_constant, (*defaults, *(function.__kwdefaults__ or {}).values()))):
        raise _Impure
    for name, *attributes in _global_paths(function.__code__):
        if name not in function.__globals__:
            if name in _BUILTINS or (hasattr(builtins, name) and name.endswith("Error")):
                continue
            raise _Impure
        value = function.__globals__[name]
        if isinstance(value, ModuleType):
            for attribute in attributes:
                value = getattr(value, attribute, _Impure) if isinstance(value, ModuleType) else value
            if not (_is_constant(value) or _computes(value)):
                raise _Impure
        elif not (_computes(value) or _is_table_of_layers(value) or (module, name) in found):
            found[module, name] = value
            if isinstance(value, FunctionType):
                _visit(value, found)
            elif not _is_constant(value):
                raise _Impure


def _global_paths(code: CodeType) -> Iterator[list[str]]:
    """Each global that is read, with the attributes that are then read from it."""
    path: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname in _WRITES or step.opname == "IMPORT_NAME":
            raise _Impure
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if step.argval in _ON_AUTOGRAD:
                raise _Impure
            path += [step.argval] if path else []
        elif step.opname != "EXTENDED_ARG":
            yield from [path] if path else []
            path = [step.argval] if step.opname == "LOAD_GLOBAL" else []
    for inner in code.co_consts:
        yield from _global_paths(inner) if isinstance(inner, CodeType) else ()


def _is_constant(value: object) -> bool:
    return isinstance(value, _CONSTANTS) or (type(value) is tuple and all(map(_is_constant, value)))


def _computes(value: object) -> bool:
    is_setting = getattr(value, "__name__", "").startswith(("set_", "use_"))
    return callable(value) and getattr(value, "__module__", None) in _COMPUTING and not is_setting


def _is_table_of_layers(value: object) -> bool:
    """Such as that of activations by name: classes, some with their options."""
    entries = dict.values(value) if isinstance(value, dict) else value.values() if isinstance(value, Mapping) else ()
    return bool(entries) and all(callable(each[0] if type(each) is tuple and each else each) for each in entries)
