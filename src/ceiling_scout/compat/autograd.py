"""What autograd knows and does not tell."""

import operator
import sys
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ceiling_scout.compat import torch as private

GRADIENT_HOOKS = "_backward_hooks"  # the tensor's attribute
VIEW_BASE = "_base"  # likewise
has_gradient_hooks = operator.attrgetter("_backward_hooks")


def is_forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_in_ddp_sink() -> bool:
    """Where DDP looks for unused parameters, it passes on a clone of each output, and does nothing else with that."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_qualname == "_DDPSink.forward" for frame, _ in frames)


def backward_targets() -> list[Any]:
    """The nodes whose gradients a running `autograd.grad` or `backward(inputs=...)` asks for.

    The engine does not tell them from nodes that it merely passes, so they are read from its callers' frames.
    """
    entry, nodes = private.engine_run_backward.__code__, list[Any]()
    for top in sys._current_frames().values():
        frame: Any = top
        while frame:
            for given in frame.f_locals["args"][3:4] if frame.f_code is entry else ():
                nodes += [each.node if isinstance(each, GradientEdge) else each.grad_fn for each in given]
            frame = frame.f_back
    return nodes


class WideFunction(torch.autograd.Function):
    """For hundreds of inputs, none under `torch.func`, which `Function.apply` would look for one by one in Python."""

    @classmethod
    def apply(cls, *args: Any) -> Any:
        return super(torch.autograd.Function, cls).apply(*args)  # type: ignore[misc]


def gradient_hooks_of(tensor: Tensor) -> dict[int, Any]:
    """The live table of the tensor's hooks, which outlasts the tensor itself."""
    tensor.register_hook(lambda _: None).remove()
    return tensor._backward_hooks  # type: ignore[return-value]


def sequence_nr_of(autograd_node: Any) -> int:
    return autograd_node._sequence_nr()


def add_unnoted_prehook(node: Any, hook: Any) -> None:
    """For a hook that marks a moment of the backward pass, and reads no gradient."""
    was_noted = hasattr(node, "has_hooks")
    node.register_prehook(hook)
    if not was_noted and hasattr(node, "has_hooks"):
        del node.has_hooks


def noting_node_hooks(function: Any) -> Any:
    """A node of this function gets `has_hooks` when one is put on it, which torch would not tell."""

    def noting(register: Any) -> Any:
        def method(node: Any, hook: Any) -> Any:
            node.has_hooks = True
            return register(node, hook)

        return method

    for name in ("register_hook", "register_prehook"):
        setattr(function._backward_cls, name, noting(getattr(function._backward_cls, name)))
    return function
