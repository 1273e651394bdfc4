"""A script's call of its model, kept so that it can be made again as often as a search needs."""

import copy
import dataclasses
import functools
import threading
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ceiling_scout.compat.torch import DisableTorchFunctionSubclass, graph_task_keeps_graph, tree_leaves, tree_map
from ceiling_scout.utils.runtime import ancestors
from ceiling_scout.utils.user_code import describe_failure

Path = tuple[Any, ...]  # the keys that lead to a tensor within a nested result


class Call:
    """The inputs, the modes, and the gradients that the script's loss later sent into the outputs."""

    def __init__(self, model: torch.nn.Module, method: str, args: Any, kwargs: dict[str, Any]) -> None:
        self.model, self.method, self.was_training = model, method, model.training
        self.thread = threading.get_ident()
        self.seeds: dict[Path, Tensor] = {}
        self.unread: set[Path] = set()  # outputs that the script never looks at, such as an encoder's token states
        self.unsupported_reason: str | None = None  # why the model must be left as it is
        try:
            self.inputs = tree_map(_kept, (args, {key: value for key, value in kwargs.items() if key != "streamer"}))
        except Exception as error:
            self.unsupported_reason = f"passes it something that cannot be copied ({describe_failure(error)})"
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocast = {device: torch.get_autocast_dtype(device) for device in _autocast_devices()}

    def is_like(self, other: "Call") -> bool:
        """Whether the two are the same work, if on other batches."""
        facts = [(each.method, each.was_training, each._grad, each.seeds.keys()) for each in (self, other)]
        return facts[0] == facts[1] and not self.unsupported_reason

    def watch(self, output: Any, on_kept_graph: Callable[[], None]) -> None:
        self._watch_gradients(output, on_kept_graph)
        for path, tensor in _tensors_in(output) if not self._grad and self.method != "generate" else ():
            if path and type(tensor) is Tensor and tensor.is_floating_point():
                self.unread.add(path)
                vars(tensor)["_on_read"] = functools.partial(self.unread.discard, path)
                tensor.__class__ = _Unread

    def _watch_gradients(self, output: Any, on_kept_graph: Callable[[], None]) -> None:
        outputs = {path: tensor for path, tensor in _tensors_in(output) if tensor.grad_fn is not None}
        behind = {path: ancestors(tensor.grad_fn) for path, tensor in outputs.items() if tensor.numel() == 1}
        for path, tensor in outputs.items():
            # Logits get a gradient from the model's own loss, which a repeated backward pass would then add twice.
            losses = {loss for loss, nodes in behind.items() if tensor.grad_fn in nodes}
            tensor.register_hook(functools.partial(self._keep_seed, path, losses, on_kept_graph))

    def _keep_seed(self, path: Path, losses: set[Path], on_kept_graph: Callable[[], None], grad: Tensor | None) -> None:
        if graph_task_keeps_graph():
            on_kept_graph()
        if grad is not None and not losses & self.seeds.keys():
            self.seeds[path] = grad.detach().to("cpu", copy=True)  # the script may have no GPU memory to spare

    def again(self) -> Any:
        args, kwargs = tree_map(_unspent, self.inputs)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            stack.callback(torch.clear_autocast_cache)  # the script's own block, still open, would keep it
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            output = getattr(self.model, self.method)(*args, **kwargs)
        if not self.seeds:
            read = [tensor for path, tensor in _tensors_in(output) if path not in self.unread]
            return read if self.unread and any(tensor.is_floating_point() for tensor in read) else output
        outputs = [functools.reduce(_part, path, output) for path in self.seeds]
        for path, tensor in zip(self.seeds, outputs, strict=True):
            if self.seeds[path].device != tensor.device:
                self.seeds[path] = self.seeds[path].to(tensor.device)
        torch.autograd.backward(outputs, list(self.seeds.values()))
        return [tensor.detach() for tensor in outputs]


class _Unread(Tensor):
    """A plain tensor again from its first use on."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in (each for each in tree_leaves((args, kwargs)) if type(each) is cls):
            tensor.__class__ = Tensor  # type: ignore[assignment]
            vars(tensor).pop("_on_read")()
        with DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def as_step(optimizer: torch.optim.Optimizer | None, batches: int) -> Callable[[Call], Any]:
    def step(call: Call) -> Any:
        for _ in range(batches):
            result = call.again()
        if optimizer is not None:
            with _standing_still(optimizer):
                optimizer.step()
            optimizer.zero_grad()
        elif call.seeds:
            call.model.zero_grad()
        return result

    return step


@contextmanager
def outside_the_scripts_modes() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in _autocast_devices():
            stack.enter_context(torch.autocast(device, enabled=False))
        torch.clear_autocast_cache()
        yield


@contextmanager
def _standing_still(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """The same work at a rate of zero. Fed one gradient for ever, scaled up for float16 too, weights would overflow."""
    rates = [(group, group["lr"]) for group in optimizer.param_groups if isinstance(group.get("lr"), float)]
    for group, _ in rates:
        group["lr"] = 0.0
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate


def _autocast_devices() -> list[str]:
    return [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]


def _kept(value: Any) -> Any:
    if isinstance(value, UserDict):
        return _with_items(value, _kept)
    return value.detach().clone().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else _unspent(value)


def _with_items(batch: UserDict[Any, Any], change: Callable[[Any], Any]) -> UserDict[Any, Any]:
    """A tokenizer's batch also holds each token's text, which takes longer to copy than a model takes to run."""
    batch = copy.copy(batch)
    batch.data = tree_map(change, batch.data)
    return batch


def _unspent(value: Any) -> Any:
    """A call can change an object that it is given, as it does a cache."""
    if isinstance(value, Tensor | torch.nn.Module):
        return value
    if isinstance(value, UserDict):
        return _with_items(value, _unspent)
    with _CopiesDetach():
        return copy.deepcopy(value)


class _CopiesDetach(TorchFunctionMode):
    """`deepcopy` refuses a tensor that has a history, as one in a batch object may."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return _kept(args[0])
        return func(*args, **kwargs or {})


def _tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    keys: Any = ()
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        keys = value if isinstance(value, Mapping) else range(len(value))
    elif dataclasses.is_dataclass(value):
        keys = [field.name for field in dataclasses.fields(value)]
    for key in keys:
        yield from _tensors_in(_part(value, key), (*path, key))


def _part(value: Any, key: Any) -> Any:
    return value[key] if isinstance(value, Mapping | list | tuple) else getattr(value, key)
