"""A say in which Python functions Dynamo traces into, and which become one node of its graph."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ceiling_scout.compat import torch as private
from ceiling_scout.utils.runtime import patch_attr

SYMBOLS = ("UserFunctionVariable", "TensorVariable", "VariableTracker", "AttrSource", "wrap_fx_proxy")


class TracedCall:
    """A call of a plain function that Dynamo is about to trace into. Arguments go by their parameters' names."""

    def __init__(self, translator: Any, function: FunctionType, arguments: dict[str, Any]) -> None:
        self._translator, self.function, self._arguments = translator, function, arguments

    def tensors(self) -> dict[str, Tensor]:
        """Fake ones. It adds no guard on the other arguments, which the function may never read."""
        return {
            name: each.as_proxy().node.meta["example_value"]
            for name, each in self._arguments.items()
            if (each.is_realized() or issubclass(each.peek_type(), Tensor)) and isinstance(each, private.TensorVariable)
        }

    def constants(self, but: str = "") -> dict[str, Any] | None:
        """All other arguments, or None if one is no constant."""
        given = {name: each for name, each in self._arguments.items() if name != but}
        others = {name: each for name, each in given.items() if not isinstance(each, private.TensorVariable)}
        is_constant = all(each.is_python_constant() for each in others.values())
        return {name: each.as_python_constant() for name, each in others.items()} if is_constant else None

    def value_of(self, name: str) -> Any:
        """The object behind an argument, such as a module; else None."""
        return getattr(self._arguments[name].realize(), "value", None) if name in self._arguments else None

    def trace_instead(self, function: Any) -> Any:
        return private.UserFunctionVariable(function).call_function(self._translator, [], self._arguments)

    def guard_global(self, module: str, name: str) -> None:
        source = private.AttrSource(self._translator.import_source(module), name)
        private.VariableTracker.build(self._translator, getattr(sys.modules[module], name), source).realize()

    def is_called_from(self, file_name: str) -> bool:
        return self._translator.f_code.co_filename.endswith(file_name)

    def guard_attributes(self, name: str) -> bool:
        """Those of an argument that are plain values. False if the trace has made or changed the argument."""
        argument = self._arguments[name].realize()
        if argument.source is None or self._translator.output.side_effects.has_pending_mutation(argument):
            return False
        for key, value in vars(argument.value).items():
            if isinstance(value, int | float | str | list | None):
                private.install_guard(private.AttrSource(argument.source, key).make_guard(private.EQUALS_MATCH))
        return True

    def as_constant(self, value: Any) -> Any:
        """An object that was worked out while tracing."""
        name = self._translator.output.install_global_by_id("constant", value)
        return private.VariableTracker.build(self._translator, value, private.GlobalSource(name))

    def as_node(self, target: Callable[..., Any], names: Sequence[str]) -> Any:
        """Put `target` in the graph, with these tensor arguments. Dynamo calls it once, on fake tensors."""
        operands = tuple(self._arguments[name].as_proxy() for name in names)
        proxy = self._translator.output.create_proxy("call_function", target, operands, {})
        return private.wrap_fx_proxy(self._translator, proxy)


def intercepting_calls(intercept: Callable[[TracedCall], Any]) -> AbstractContextManager[None]:
    """For one trace. `intercept` returns the result of `as_node` or `trace_instead`, or None to leave the call."""
    kind = private.UserFunctionVariable
    trace_into = kind.call_function

    def call_function(variable: Any, translator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arguments = _by_name(variable.fn, args, kwargs) if type(variable) is kind else {}
        result = intercept(TracedCall(translator, variable.fn, arguments)) if arguments else None
        return trace_into(variable, translator, args, kwargs) if result is None else result

    return patch_attr(kind, "call_function", call_function)


def breaking_at_stride_queries(is_unknown: Callable[[Node], bool]) -> AbstractContextManager[None]:
    """Dynamo answers them from the fake tensor. After a graph break, the real one does."""
    trace = private.TensorVariable.call_method

    def call_method(variable: Any, translator: Any, name: str, *rest: Any) -> Any:
        if name in ("is_contiguous", "stride") and is_unknown(variable.as_proxy().node):
            reason = "The strides of a scan's result depend on its length"
            torch._dynamo.exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])
        return trace(variable, translator, name, *rest)

    return patch_attr(private.TensorVariable, "call_method", call_method)


def _by_name(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Empty unless the call could be made with keywords alone."""
    if not isinstance(function, FunctionType) or (code := function.__code__).co_posonlyargcount:
        return {}
    named = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)) | kwargs
    return named if len(named) == len(args) + len(kwargs) and not inspect.isgeneratorfunction(function) else {}
