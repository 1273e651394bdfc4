"""Run an unchanged step in a wider float type, as the reference that errors are measured against."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from ceiling_scout.compat.modules import own_parameters
from ceiling_scout.compat.patches import autocast_disabled, backward_within, grad_scaler_wrapped
from ceiling_scout.compat.torch import DisableTorchFunction, tree_leaves, tree_map, version_of
from ceiling_scout.hardware.precision import float32_as
from ceiling_scout.utils.runtime import find_instances, patch_attr

MIN_LARGE_VALUES = 2**20
MIN_STREAMED_BYTES = 2**31  # of weights, from which inference makes no wide copy of them all
_NARROWER = {
    torch.float32: (torch.float16, torch.bfloat16),
    torch.float64: (torch.float16, torch.bfloat16, torch.float32),
}
_CAST_METHODS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}
_ON_THE_TENSOR_ITSELF = {"__get__", "__set__", "backward", "grad", "register_hook", "retain_grad", "__hash__"}
_ON_THE_TENSOR_ITSELF |= {"register_post_accumulate_grad_hook", "size", "dim", "numel", "is_floating_point"}
_RANDOM = {"rand", "randn", "rand_like", "randn_like", "normal", "normal_", "uniform_", "exponential_"}
_FROM_A_NUMBER = {"full", "tensor", "scalar_tensor", "as_tensor"}


def reference_dtype(model: torch.nn.Module, autocast: torch.dtype | None) -> torch.dtype:
    is_16_bit = any(parameter.dtype in _NARROWER[torch.float32] for parameter in model.parameters())
    is_float64 = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    return torch.float32 if is_16_bit or (autocast and not is_float64) else torch.float64


class _Widening(TorchFunctionMode):
    """Widens what the weights alone would not: the step's inputs, and the model's own casts."""

    def __init__(self, dtype: torch.dtype, eager_dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype, self._eager_dtype, self._narrower = dtype, eager_dtype, _NARROWER[dtype]
        self.sources = weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]()  # of the weights that it has widened

    def _narrow(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype == self._dtype:
            return value.to(self._eager_dtype)
        return self._eager_dtype if value is self._dtype else value

    def _as_eager(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], written: int) -> Any:
        result = func(*tree_map(self._narrow, args), **tree_map(self._narrow, kwargs))
        return args[0].copy_(result) if written else tree_map(self._widen, result)

    def _into_narrow(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Some ops in place take only one type, as `lerp_` does when it updates an average of the weights."""
        wide = self._widen(tuple(args))
        func(*wide, **kwargs)
        for target, result in zip(tree_leaves(args[0]), tree_leaves(wide[0]), strict=True):
            target.copy_(result)
        return args[0]

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype not in self._narrower:
                return value
            wide = value.to(self._dtype)
            if isinstance(value, torch.nn.Parameter) and value.layout == torch.strided:
                self.sources[wide.untyped_storage()] = value.detach()
            return wide
        if type(value) in (list, tuple):  # by hand, since this is done for every op and `tree_map` is slow
            return type(value)(map(self._widen, value))
        return self._dtype if isinstance(value, torch.dtype) and value in self._narrower else value

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _ON_THE_TENSOR_ITSELF:
            return func(*args, **kwargs)
        written = 1 if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) else 0
        if name in _RANDOM:  # another type would draw other numbers
            return self._as_eager(func, args, kwargs, written)
        if not _holds_a_tensor((*args, *kwargs.values())):
            if name in _FROM_A_NUMBER and any(map(_needs_float64, (*args, *kwargs.values()))):
                kwargs = kwargs | {"dtype": self._widen(kwargs.get("dtype") or torch.float32)}
            return self._widen(func(*args, **kwargs))
        if _CAST_METHODS.get(name) in self._narrower:
            return args[0].to(self._dtype)
        if name == "scaled_dot_product_attention" and kwargs.get("enable_gqa") and len(args) >= 3:
            args, kwargs = (*_with_heads_repeated(*args[:3]), *args[3:]), kwargs | {"enable_gqa": False}
        options = {key: self._widen(value) for key, value in kwargs.items()}
        try:
            return func(*args[:written], *map(self._widen, args[written:]), **options)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            if written and args:
                return self._into_narrow(func, args, options)
            if self._dtype != torch.float64:
                raise
        return self._as_eager(func, args, kwargs, written)  # no float64 kernel, as for a grouped GEMM


def _needs_float64(value: Any) -> bool:
    """As does `finfo(scores.dtype).min`, once the scores are wide."""
    return isinstance(value, float) and torch.finfo(torch.float32).max < abs(value) < math.inf


def _holds_a_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple) and any(map(_holds_a_tensor, value)))


def _with_heads_repeated(query: Tensor, *shared: Tensor) -> list[Tensor]:
    """In float32 no fused kernel takes shared heads, and the plain one keeps a score for every pair of tokens."""
    return [query, *(tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in shared)]


def _activations_on_the_host(mode: _Widening) -> AbstractContextManager[None]:
    """Slow, but only one layer's saved tensors are then on the GPU at a time. Of a weight, nothing more is kept."""

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        is_dense, device = tensor.layout == torch.strided, tensor.device
        narrow = mode.sources.get(tensor.untyped_storage()) if is_dense and not version_of(tensor) else None
        if narrow is not None:
            dtype, layout = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
            return lambda: narrow.to(dtype).as_strided(*layout)
        return functools.partial(tensor.detach().cpu().to, device)

    return torch.autograd.graph.saved_tensors_hooks(_unwidened(pack), _unwidened(lambda unpack: unpack()))


def _large_untrained_weights(model: torch.nn.Module, trains: bool) -> set[Tensor]:
    """A recurrent layer compares its weights' type with its input's."""
    owners = (module for module in model.modules() if not isinstance(module, torch.nn.RNNBase))
    weights = (weight for module in owners for weight in own_parameters(module).values() if weight is not None)
    return {each for each in weights if each.numel() >= MIN_LARGE_VALUES and not (trains and each.requires_grad)}


@contextmanager
def _wide_weights(model: torch.nn.Module, dtype: torch.dtype, left_narrow: set[Tensor]) -> Iterator[None]:
    # Changing a parameter's type cuts it off from DistributedDataParallel's hooks for good, so those get stand-ins.
    wrapped = {weight for wrapper in find_instances(DistributedDataParallel) for weight in wrapper.parameters()}
    stand_ins: dict[Tensor, torch.nn.Parameter] = {}
    with ExitStack() as stack:
        for tensor in (each for each in (*model.parameters(), *model.buffers()) if each.dtype in _NARROWER[dtype]):
            if tensor in left_narrow:
                continue
            if tensor in wrapped:
                stand_ins[tensor] = torch.nn.Parameter(tensor.data.to(dtype), tensor.requires_grad)
            else:
                stack.enter_context(patch_attr(tensor, "data", tensor.data.to(dtype)))
        for module in model.modules():
            for name, weight in list(own_parameters(module).items()):
                if weight in stand_ins:
                    stack.enter_context(patch_attr(module, name, stand_ins[weight]))
        yield


@contextmanager
def widened(model: torch.nn.Module, dtype: torch.dtype, in_little_memory: bool, trains: bool) -> Iterator[None]:
    """`in_little_memory`, activations go to the host, and untrained weights are widened only as they are read."""
    narrow = (parameter.dtype for parameter in model.parameters() if parameter.dtype in _NARROWER[dtype])
    mode = _Widening(dtype, next(narrow, torch.float32))

    with ExitStack() as stack:
        left_narrow = _large_untrained_weights(model, trains)
        if not in_little_memory and (trains or sum(each.nbytes for each in left_narrow) < MIN_STREAMED_BYTES):
            left_narrow = set()
        stack.enter_context(_wide_weights(model, dtype, left_narrow))
        if in_little_memory:
            stack.enter_context(_activations_on_the_host(mode))
        stack.enter_context(autocast_disabled())
        for device in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device, enabled=False)) if torch.is_autocast_enabled(device) else None
        with suppress(RuntimeError):  # `cudnn.flags` raises this once the older switch and the newer disagree
            if torch.backends.cudnn.allow_tf32:
                stack.enter_context(patch_attr(torch.backends.cudnn, "allow_tf32", False))
        stack.enter_context(float32_as("ieee"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # a mode would leave compiled code eager for good
        stack.enter_context(backward_within(mode))
        stack.enter_context(grad_scaler_wrapped(_unwidened))  # its kernels take only float32 factors
        for rnn in (module for module in model.modules() if isinstance(module, torch.nn.RNNBase)):
            # It compares its input's type with its weights' before any op has widened that.
            stack.enter_context(rnn.register_forward_pre_hook(lambda _, args: tree_map(mode._widen, args)))
        stack.enter_context(mode)
        yield


def _unwidened(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with DisableTorchFunction():
            return method(*args, **kwargs)

    return call
