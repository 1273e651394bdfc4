"""Logits that are computed only if somebody reads them, from a copy of the weights as they were in the forward pass."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.compat import torch as private
from ceiling_scout.compat.autograd import GRADIENT_HOOKS, VIEW_BASE, is_in_ddp_sink
from ceiling_scout.compat.torch import DisableTorchFunctionSubclass, tree_map_only, version_of

_DESCRIPTIONS = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "is_floating_point", "is_complex", "element_size"}
    | {"device", "is_cuda", "is_cpu", "is_meta", "layout", "is_sparse", "is_nested", "requires_grad"}
    | {VIEW_BASE}  # FSDP asks each output for it
)
# Other outputs' gradients pass through the lazy tensor, and not through the real one that is made from it.
_AUTOGRAD = frozenset({"grad_fn", "output_nr", "register_hook", GRADIENT_HOOKS, "retain_grad", "retains_grad", "grad"})


def lazy_logits(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`F.linear(x, weight, bias).to(dtype)`, computed in the dtype of x. The caller must not write to x."""
    # Copied, since no counter sees every update: a write through `.data` leaves no trace.
    weight, bias = weight.to(x.dtype, copy=True), None if bias is None else bias.to(x.dtype, copy=True)
    return _Linear.apply(x, weight, bias, dtype)


class LazyLogits(Tensor):
    """Has a shape and a place in autograd, but no memory. Any use but a description goes to the real tensor."""

    _compute: Callable[[], Tensor]
    _computed: Tensor | None = None
    _real: Tensor | None = None
    _copies: tuple[weakref.ref["LazyLogits"], ...] = ()

    @staticmethod
    def __new__(
        cls: type["LazyLogits"], compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any
    ) -> "LazyLogits":
        lazy = private.make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        lazy._compute = compute
        return lazy

    def read_values(self) -> Tensor:
        if self._computed is None:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                self._computed = self._compute().to(self.dtype)
        return self._computed

    def _is_unread(self) -> bool:
        """Once it is read, it may have been written to."""
        return self._computed is None

    def _owner(self) -> "LazyLogits":
        """Of its memory. Any write comes after a `_read` of that."""
        return self

    def _copy_unread(self, cls: type["LazyLogits"], dtype: torch.dtype) -> "LazyLogits":
        copy = cls(lambda: self.read_values().to(dtype, copy=True), self.shape, dtype, self.device)
        self._owner()._copies += (weakref.ref(copy),)
        return copy

    def _clone_unread(self) -> "LazyLogits":
        return self._copy_unread(LazyLogits, self.dtype)

    def _read(self) -> Tensor:
        if self._real is None:
            for copy in (each() for each in self._copies):
                if copy is not None:
                    copy.read_values()
            self._real = self._continued(self.read_values().detach)
        return self._real

    def detached_unread(self) -> "LazyLogits":
        return type(self)(lambda: self.detach(), self.shape, self.dtype, self.device)

    def sliced_again(self, replacements: Mapping[int, Tensor]) -> Tensor | None:
        """If it is a slice of a lazy tensor that has a replacement, by its id: the same slice of that."""
        return None

    def _continued(self, make: Callable[[], Tensor]) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():  # whatever mode the first reader happens to be in
            return _SameValues.apply(self, make)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func.__self__ if getattr(func, "__name__", "") == "__get__" else func, "__name__", "")
        if func in (torch.autograd.grad, torch.autograd.backward):
            args, kwargs = _with_edges_as_inputs(func, args, kwargs or {})
        elif (name in _DESCRIPTIONS and args and args[0]._real is None) or (name in _AUTOGRAD and _is_as_made(args[0])):
            with DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func is Tensor.float and args[0]._is_unread() and torch.is_grad_enabled() and not kwargs:
            lazy = args[0]  # mixed-precision trainers widen every output, read or not
            widened = functools.partial(lazy._copy_unread, cls, torch.float32)
            return lazy if lazy.dtype == torch.float32 else lazy._continued(widened)
        if func is Tensor.clone and args[0]._is_unread() and is_in_ddp_sink():
            return args[0]._clone_unread()
        args, kwargs = tree_map_only(cls, lambda each: each._read(), (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only by callers in C++, with autograd already seen to."""
        args, kwargs = tree_map_only(cls, cls.read_values, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_as_made(value: Any) -> bool:
    return isinstance(value, LazyLogits) and (value._real is None or not version_of(value._real))


def _with_edges_as_inputs(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    def edge(each: Any) -> Any:
        if _is_as_made(each) and func is torch.autograd.backward:
            each.retain_grad()
        return torch.autograd.graph.get_gradient_edge(each) if _is_as_made(each) else each

    def root(each: Any) -> Any:
        """Given its gradient, an output's values play no part. `get_gradient_edge` would read them."""
        is_seeded = kwargs.get("grad_outputs") is not None and not kwargs.get("is_grads_batched")
        is_unread = is_seeded and isinstance(each, LazyLogits) and each._real is None and each.grad_fn
        return torch.autograd.graph.GradientEdge(each.grad_fn, each.output_nr) if is_unread else each

    if func is torch.autograd.grad:
        return (tuple(map(root, args[0])), tuple(map(edge, args[1])), *args[2:]), kwargs
    return args, kwargs | {"inputs": tree_map_only(LazyLogits, edge, kwargs.get("inputs"))}


class LazyIndexing(torch.autograd.Function):
    """Its `forward` takes a lazy tensor and an index, and notes their `shape` and `index`."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        whole = grad.new_zeros(ctx.shape)
        whole[ctx.index] = grad
        return whole, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.layer = x, weight, bias  # with their history, for a second derivative
        ctx.set_materialize_grads(False)
        return LazyLogits(functools.partial(F.linear, *ctx.layer), (*x.shape[:-1], len(weight)), dtype, x.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (x, weight, _), wanted = ctx.layer, ctx.needs_input_grad
        rows = grad.to(x.dtype).flatten(0, -2)
        return (
            (rows @ weight).view(x.shape) if wanted[0] else None,
            rows.T @ x.flatten(0, -2) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
        )


class _SameValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None
