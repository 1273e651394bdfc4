"""Every attribute of torch that we replace, and the ways to replace one. A patch's own logic stays with its user."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from ceiling_scout.compat.torch import resolve
from ceiling_scout.utils.runtime import patch_attr

PATCHED = {
    # To check or compile a candidate
    "autocast_enter": "torch:autocast.__enter__",
    "run_backward": "torch:autograd._engine_run_backward",
    "interpret_node": "torch.fx:Interpreter.run_node",
    **{f"scaler_{name}": f"torch.amp:GradScaler.{name}" for name in ("scale", "unscale_", "step", "update")},
    # To clip gradients within the update
    "total_norm": "torch.nn.utils:clip_grad._get_total_norm",
    "scale_gradients": "torch.nn.utils:clip_grad._clip_grads_with_norm_",
    "optimizer_zero_grad": "torch.optim:Optimizer.zero_grad",
    "module_zero_grad": "torch.nn:Module.zero_grad",
    "parameter_new": "torch.nn:Parameter.__new__",
    # To follow a script
    "module_call": "torch.nn:Module.__call__",
    "compile": "torch:compile",
    "optimizer_init": "torch.optim:Optimizer.__init__",
    "prepare_profiler": "torch.autograd.profiler:profile._prepare_trace",
    "capture_begin": "torch.cuda:CUDAGraph.capture_begin",
    "capture_end": "torch.cuda:CUDAGraph.capture_end",
    "graph_replay": "torch.cuda:CUDAGraph.replay",
    "inductor_graph_run": "torch._inductor.cudagraph_trees:CUDAGraphTreeManager._run",
    # To predict with no GPU
    "synchronize": "torch:cuda.synchronize",
    "autocast_init": "torch:autocast.__init__",
    "module_apply": "torch.nn:Module._apply",
    "has_foreach_support": "torch.nn.utils:clip_grad._has_foreach_support",
}

Function = Callable[..., Any]


def current(name: str) -> Any:
    """What is there now: torch's own, or a patch of it."""
    return resolve(PATCHED[name])


def patched(name: str, replacement: Function) -> AbstractContextManager[None]:
    return patch_attr(*_place(name), replacement)


def patch_for_good(name: str, replacement: Function) -> None:
    setattr(*_place(name), replacement)


def _place(name: str) -> tuple[object, str]:
    current(name)  # for its message, if it is gone
    module, _, path = PATCHED[name].partition(":")
    owner, _, attribute = path.rpartition(".")
    return resolve(f"{module}:{owner}"), attribute


def autocast_disabled() -> AbstractContextManager[None]:
    """Every `torch.autocast` that is entered meanwhile is as if made with `enabled=False`."""
    enter = current("autocast_enter")

    def enter_disabled(autocast: torch.autocast) -> object:
        with patch_attr(autocast, "_enabled", False):  # not for good: as a decorator, it is entered again on each call
            return enter(autocast)

    return patched("autocast_enter", enter_disabled)


def backward_within(mode: AbstractContextManager[object]) -> AbstractContextManager[None]:
    """`backward` leaves a torch function mode, and checkpointing runs the model again inside it."""
    run_backward = current("run_backward")

    def run_backward_within(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return run_backward(*args, **kwargs)

    return patched("run_backward", run_backward_within)


@contextmanager
def grad_scaler_wrapped(wrap: Callable[[Function], Function]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in (name for name in PATCHED if name.startswith("scaler_")):
            stack.enter_context(patched(name, wrap(current(name))))
        yield


def before_each_interpreted_node(action: Callable[[], None]) -> AbstractContextManager[None]:
    run_node = current("interpret_node")

    def run_node_after(interpreter: torch.fx.Interpreter, node: torch.fx.Node) -> Any:
        action()
        return run_node(interpreter, node)

    return patched("interpret_node", run_node_after)
