"""Everything that running a step can change, kept in host memory so that it can be put back exactly."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ceiling_scout.compat.torch import tree_map
from ceiling_scout.kernels.ops.checksum.op import Checksums
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.verify.hooks import Collected, hooks_on
from ceiling_scout.optimizer.verify.side_effects import Attributes, Writes, holders_of_tensors
from ceiling_scout.optimizer.verify.signals import HeldSignals
from ceiling_scout.utils.runtime import find_instances

MIN_SUMMED_BYTES = 2**23
SUMMED_ON = ("cuda",)


class SavedTensor:
    """Restores in place: a tensor keeps its identity and its address."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._memory = tensor, tensor.detach()
        self._values = tensor.detach().to("cpu", copy=True)

    def restore(self, are_values_intact: bool = False) -> Tensor:
        with torch.inference_mode(self._memory.is_inference()), torch.no_grad():
            is_writable = self._memory.is_sparse or 0 not in self._memory.stride() or self._memory.is_contiguous()
            if is_writable and not are_values_intact:
                self._memory.copy_(self._values)  # a broadcast view cannot be written to, by us or by the step
            self._tensor.data = self._memory
        return self._tensor


class _LargeWeights:
    """A checksum on the GPU reads them hundreds of times as fast as the host could write them back."""

    def __init__(self, tensors: list[SavedTensor]) -> None:
        plain = (each for each in tensors if type(each._memory) is Tensor and each._memory.layout == torch.strided)
        large = [each for each in plain if each._memory.nbytes >= MIN_SUMMED_BYTES and each._memory.is_contiguous()]
        self._saved = [each for each in large if each._memory.device.type in SUMMED_ON and can_launch(each._memory)]
        self._checksums = Checksums()
        self._first = self._sums()

    def intact(self) -> set[SavedTensor]:
        try:
            sums = self._sums()
        except torch.OutOfMemoryError:  # writing them all back takes no GPU memory
            return set()
        return {each for each, then, now in zip(self._saved, self._first, sums, strict=True) if then == now}

    def _sums(self) -> list[int]:
        return self._checksums([each._memory for each in self._saved]).tolist() if self._saved else []


class RandomState:
    def __init__(self) -> None:
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._gpus)

    def torch_has_drawn(self) -> bool:
        now = RandomState()
        return not all(map(torch.equal, [self._cpu, *self._gpus], [now._cpu, *now._gpus]))


class Snapshot:
    def __init__(self, model: torch.nn.Module) -> None:
        self._random, self.signals = RandomState(), HeldSignals()
        self._modules: dict[torch.nn.Module, Attributes] = {}
        self._warm: dict[torch.nn.Module, Attributes] = {}
        self._arguments: dict[int, Attributes] = {}
        self._collected: dict[int, Collected] = {}  # by the id of the hook
        self._writes = Writes()
        self._tensors: list[SavedTensor] = []
        self._grads: dict[Tensor, SavedTensor | None] = {}
        self._optimizers: dict[Optimizer, tuple[dict[Tensor, Any], list[dict[str, Any]]]] = {}
        # Now, since by the time its optimizer steps a scaler is halfway through a turn.
        scalers = find_instances(torch.amp.GradScaler)
        self._companions: list[tuple[Any, dict[str, Any]]] = [(scaler, _attributes(scaler)) for scaler in scalers]
        self.add_module(model)
        self._large = _LargeWeights(self._tensors)

    def add_module(self, root: torch.nn.Module) -> None:
        for module in (module for module in root.modules() if module not in self._modules):
            self._modules[module] = Attributes(module)
            self._add_hooks(module)
            self._writes.pass_over(*module.buffers(recurse=False))
            self._tensors += [SavedTensor(buffer) for buffer in module.buffers(recurse=False)]
            for _, parameter in module.named_parameters(recurse=False):  # some models override `parameters`
                self._add_parameter(parameter)

    def _add_parameter(self, parameter: Tensor) -> None:
        if parameter not in self._grads:
            self._tensors.append(SavedTensor(parameter))
            self._add_hooks(parameter)
            self._writes.pass_over(parameter)
            self._grads[parameter] = None if parameter.grad is None else SavedTensor(parameter.grad)

    def _add_hooks(self, owner: object) -> None:
        for hook in (hook for hook in hooks_on(owner) if id(hook) not in self._collected):
            self._collected[id(hook)] = Collected(hook)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """With the learning-rate schedulers that step beside it."""
        if optimizer in self._optimizers:
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self._add_parameter(parameter)
        state = {parameter: _saved(values) for parameter, values in optimizer.state.items()}
        groups = [_saved({key: group[key] for key in group if key != "params"}) for group in optimizer.param_groups]
        self._optimizers[optimizer] = (state, groups)
        self._add_hooks(optimizer)
        for scheduler in find_instances(LRScheduler):
            if getattr(scheduler, "optimizer", None) is optimizer:
                self._companions.append((scheduler, _attributes(scheduler)))

    def add_arguments(self, arguments: object) -> None:
        for holder in holders_of_tensors(arguments):
            self._arguments.setdefault(id(holder), Attributes(holder))

    @contextmanager
    def first_step(self) -> Iterator[None]:
        """Saves what else the step touches, such as a GAN's critic. Caches that it fills stay until `release`."""
        with (
            register_module_forward_pre_hook(lambda module, _: self.add_module(module)),
            torch.compiler.set_stance("force_eager"),  # a mode would leave compiled code eager for good
            self._writes,
        ):
            yield
        self._warm = {module: Attributes(module) for module in self._modules}

    def serve_signals(self) -> None:
        """Between two steps. A handler that saves a checkpoint finds the script's own state."""
        if self.signals.waiting:
            self.restore()
            self.signals.deliver()

    def release(self) -> None:
        self._warm = {}
        self.restore()

    def restore(self) -> None:
        for collected in reversed(self._collected.values()):  # of two that share a list, the earlier saw it unchanged
            collected.restore()
        for attributes in (*(self._modules | self._warm).values(), *self._arguments.values()):
            attributes.restore()
        intact = self._large.intact()
        for saved in self._tensors:
            saved.restore(saved in intact)
        for parameter, grad in self._grads.items():
            parameter.grad = grad.restore() if grad else None
        self._writes.restore()  # last, since the step may have written to a module before calling it
        for optimizer, (state, groups) in self._optimizers.items():
            optimizer.state.clear()
            optimizer.state.update({parameter: _restored(values) for parameter, values in state.items()})
            for group, saved_group in zip(optimizer.param_groups, groups, strict=False):
                group.update(_restored(saved_group))
        self.restore_companions()
        self._random.restore()

    def restore_companions(self, kind: type = object) -> None:
        for thing, attributes in self._companions:
            if isinstance(thing, kind):
                vars(thing).update({key: _copied(value) for key, value in attributes.items()})


@contextmanager
def preserved(model: torch.nn.Module, optimizer: Optimizer | None) -> Iterator[Snapshot]:
    """However the block ends, state is as it was. An optimizer that was not named is saved when it first steps."""
    snapshot = Snapshot(model)
    if optimizer is not None:
        snapshot.add_optimizer(optimizer)

    def before_step(stepping: Optimizer, *_: Any) -> None:
        snapshot.add_optimizer(stepping)
        snapshot.restore_companions(LRScheduler)  # a search runs more steps than some schedules allow

    with snapshot.signals.holding(ctrl_c_too=False):
        hook = register_optimizer_step_pre_hook(before_step)
        try:
            yield snapshot
        finally:
            with HeldSignals().holding(ctrl_c_too=True):
                hook.remove()
                snapshot.release()


def _saved(values: Any) -> Any:
    return tree_map(lambda value: SavedTensor(value) if isinstance(value, Tensor) else value, values)


def _restored(values: Any) -> Any:
    return tree_map(lambda value: value.restore() if isinstance(value, SavedTensor) else value, values)


def _attributes(thing: object) -> dict[str, Any]:
    return {key: _copied(value) for key, value in vars(thing).items()}


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value) if isinstance(value, list | dict) else value
