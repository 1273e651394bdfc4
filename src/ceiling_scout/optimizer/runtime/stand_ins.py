"""Dynamo takes a size of 1 apart, so a batch of one would need a trace of its own, which takes many seconds.

Instead Dynamo is shown stand-ins with a batch of two, and the graph that its guards choose runs on the real tensors.
Nothing else may run on the stand-ins, so the call must be one graph.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from ceiling_scout.compat import torch as private
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.remedy import Runnable

STAND_IN_BATCH = 2
Shown = Callable[..., Tensor]  # from a tensor and the dimensions that vary, its batch's first, to what Dynamo sees


class NotOneGraph(Exception):
    """Raised before anything has run."""


def with_symbolic_sizes(tensor: Tensor, *dims: int, is_large: bool = False) -> Tensor:
    for dim in dims:
        if tensor.shape[dim] > 1:
            private.maybe_mark_dynamic(tensor, dim)
    return tensor


class StandIns:
    def __init__(self) -> None:
        self._shown: dict[int, Tensor] = {}
        self.real: dict[int, Tensor] = {}  # by the id of its stand-in
        self.varying: dict[int, tuple[int, ...]] = {}  # dimensions, by the id of the real tensor

    def __call__(self, tensor: Tensor, *dims: int, is_large: bool = False) -> Tensor:
        """For a dense tensor. If it `is_large`, its stand-in only claims to have memory."""
        if (shown := self._shown.get(id(tensor))) is None:
            shown = tensor
            if tensor.shape[dims[0]] == 1:
                shape = [STAND_IN_BATCH if dim == dims[0] else size for dim, size in enumerate(tensor.shape)]
                with torch.inference_mode(tensor.is_inference()):
                    shown = tensor.new_empty(0) if is_large else tensor.new_zeros(shape)
                    if is_large:
                        memory = private.storage_from_pointer(
                            tensor.data_ptr(), tensor.device, STAND_IN_BATCH * tensor.nbytes
                        )
                        shown.set_(memory, 0, shape)  # type: ignore[call-overload]
                self.real[id(shown)] = tensor
            self._shown[id(tensor)], self.varying[id(tensor)] = with_symbolic_sizes(shown, *dims), dims
        return shown


class Request(NamedTuple):
    """How one call is to go through the tracer."""

    part: Runnable | None = None  # of the model, to call in place of its `forward`
    stand_ins: StandIns | None = None  # with these, even if none is needed, the call is traced as one graph
    is_traced: bool = True


REQUEST: ContextVar[Request | None] = ContextVar("request", default=None)


def is_batch_of_one() -> bool | None:
    """None unless this call is traced for all batch sizes."""
    request = REQUEST.get()
    return bool(request.stand_ins.real) if request and request.stand_ins else None


def only_as_a_graph(function: Runnable) -> Runnable:
    def whole(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            raise NotOneGraph
        return function(*args, **kwargs)

    return whole


def with_others(graph: GraphModule, args: Sequence[Any], others: dict[int, Tensor]) -> tuple[Any, ...]:
    """The arguments with other tensors in the places of some, which go by id, and with the sizes that follow."""
    if "inputs" not in graph.meta:
        inputs = graph.graph.find_nodes(op="placeholder")
        graph.meta["inputs"] = [
            fx.shape(node) if isinstance(fx.example(node), Tensor) else str(fx.example(node)) for node in inputs
        ]
    given, names = [others.get(id(arg), arg) for arg in args], graph.meta["inputs"]
    sizes, changed = dict[int | str, int](), {STAND_IN_BATCH}
    for index in (index for index, arg in enumerate(args) if type(arg) is Tensor):
        for name, before, size in zip(names[index], args[index].shape, given[index].shape, strict=True):
            if sizes.setdefault(name, name if isinstance(name, int) else size) != size:
                raise NotOneGraph  # the graph holds for the sizes of its trace alone
            if size != before:
                changed.add(before)
    for index in (index for index, arg in enumerate(args) if type(arg) is int and arg in changed):
        if names[index] not in sizes:
            raise NotOneGraph
        given[index] = sizes[names[index]]
    return tuple(given)
