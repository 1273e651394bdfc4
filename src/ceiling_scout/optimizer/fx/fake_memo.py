"""With symbolic sizes, working out an op's fake result takes milliseconds. Each layer repeats the first one's."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import SymInt, Tensor

from ceiling_scout.compat.autograd import WideFunction, is_forward_ad_active
from ceiling_scout.compat.fx import schema_of
from ceiling_scout.compat.torch import FakeTensor, OpOverload, functorch_transforms_active

# Each writes nothing, and its result's layout follows from its operands' layouts alone.
_OPS = frozenset((
    "linear", "matmul", "addmm", "layer_norm", "rms_norm", "softmax", "mean", "sum", "add", "sub", "mul", "truediv",
    "neg", "pow", "rsqrt", "exp", "sigmoid", "tanh", "silu", "gelu", "softplus", "cat", "to", "float", "type_as",
    "contiguous", "view", "reshape", "transpose", "permute", "expand", "unsqueeze", "squeeze", "getitem",
))  # fmt: skip
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_CONSTANTS = (int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)

Remake = Callable[[list[Tensor]], Any]  # from an op's tensors to its result


class FakeMemo:
    """The first op of a kind has added any guards, but only to its fake mode: a trace that restarts gets another."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Remake] = {}

    def __call__(self, target: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """What `run` gives, which calls the target, or the method of that name."""
        if args and drops_nothing(target, args, kwargs):
            return args[0]  # as in eager mode. Its fake result would be a copy, which hides writes
        operands: list[Tensor] = []
        given = _frozen((args, list(kwargs.items())), operands) if _is_pure(target, args, kwargs) else None
        if given is None or not operands or functorch_transforms_active() or is_forward_ad_active():
            return run()
        device = operands[0].device.type
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        modes = casts and torch.get_autocast_dtype(device), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        if remake := self._known.get(key := (target, given, modes, torch.is_grad_enabled())):
            return remake(operands)
        result = run()
        if remake := _remaker(result, operands):
            self._known[key] = remake
        return result


def drops_nothing(target: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether it is a dropout that is switched off, or has a rate of zero."""
    if target not in _DROPOUTS:
        return False
    given = {"p": 0.5, "training": True} | dict(zip(("input", "p", "training"), args, strict=False)) | dict(kwargs)
    return given["training"] is False or (isinstance(given["p"], int | float) and given["p"] == 0)


def _is_pure(target: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if isinstance(target, OpOverload):
        return target.namespace == "ceiling_scout" and not schema_of(target).is_mutable
    name, package = getattr(target, "__name__", target), str(getattr(target, "__module__", "")).split(".")[0]
    if not (isinstance(target, str) or package in ("torch", "_operator")) or name not in _OPS:
        return False
    if name == "getitem":  # a mask would give a size that is not known
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        return isinstance(args[0], Tensor) and not any(isinstance(each, Tensor | list | bool) for each in index)
    return not ("out" in kwargs or kwargs.get("inplace") or (name == "silu" and args[1:] and args[1]))


def _frozen(value: Any, operands: list[Tensor]) -> Any:
    """A key for the value, whose tensors are added to `operands`. None if it holds anything unusual."""
    if isinstance(value, SymInt):
        return value.node.expr
    if isinstance(value, _CONSTANTS):
        return type(value), value
    if isinstance(value, slice | tuple | list):
        parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        keys = [_frozen(part, operands) for part in parts]
        return None if any(key is None for key in keys) else (type(value), *keys)
    if not _is_plain(value):
        return None
    operands.append(value)
    layout = _frozen((*value.shape, *value.stride(), value.storage_offset()), operands)
    return value.fake_mode, value.dtype, value.device, value.requires_grad, value.is_inference(), layout


def _is_plain(value: Any) -> bool:
    return (
        type(value) is FakeTensor
        and value.layout == torch.strided
        and value.constant is None
        and not (value.is_complex() or value.is_neg() or value.is_nested or value.is_quantized)
    )


def _remaker(result: Any, operands: list[Tensor]) -> Remake | None:
    """For a new tensor, a view of the first operand, or several such."""
    if type(result) in (tuple, list):
        kind, parts = type(result), [remake for part in result if (remake := _remaker(part, operands))]
        are_apart = len(parts) == len(result) == len({id(each.untyped_storage()) for each in result if _is_plain(each)})
        return (lambda given: kind(remake(given) for remake in parts)) if are_apart else None
    if not _is_plain(result):
        return None
    shape, stride, offset = result.shape, result.stride(), result.storage_offset()
    shared = [each.untyped_storage() is result.untyped_storage() for each in operands]
    dtype, device = result.dtype, result.device
    if any(shared[1:]):
        return None
    if result is operands[0]:
        return lambda given: given[0]
    if shared[0]:
        is_alike = (dtype, result.requires_grad) == (operands[0].dtype, operands[0].requires_grad)
        return (lambda given: given[0].as_strided(shape, stride, offset)) if is_alike else None
    if not isinstance(offset, int) or offset or (result.requires_grad and result.is_leaf):
        return None
    make = functools.partial(torch.empty_strided, shape, stride, dtype=dtype, device=device)
    return (lambda given: _WithHistory.apply(make, *given)) if result.requires_grad else lambda _: make()


class _WithHistory(WideFunction):
    """A result that needs a gradient, and is no leaf. No backward pass runs on examples."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], *operands: Tensor) -> Tensor:
        return make()
