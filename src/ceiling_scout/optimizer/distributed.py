"""A plan under the wrappers that spread a model over GPUs: DistributedDataParallel, and FSDP2's `fully_shard`."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ceiling_scout.compat.autograd import GRADIENT_HOOKS, add_unnoted_prehook
from ceiling_scout.compat.dynamo import UserCompile
from ceiling_scout.compat.modules import is_managed_by_fsdp
from ceiling_scout.compat.torch import tree_leaves
from ceiling_scout.optimizer.install import RemediedForward
from ceiling_scout.optimizer.remedy import Build, Remedy
from ceiling_scout.utils.errors import ScoutError


def within_ddp(model: Module) -> Module:
    """What DistributedDataParallel wraps, compiled or not. Any other model is returned as it is."""
    wrapper = UserCompile(model).model if isinstance(model, Module) else None
    return wrapper.module if isinstance(wrapper, DistributedDataParallel) else model


def own_class(module: Module) -> type:
    """`fully_shard` gives a module a new class, whose last base is the one that it had."""
    return type(module).__bases__[-1] if _is_instance(module, "fsdp", "FSDPModule") else type(module)


def is_sharded(model: Module) -> bool:
    return any(own_class(module) is not type(module) or is_managed_by_fsdp(module) for module in model.modules())


def _is_instance(value: object, package: str, name: str) -> bool:
    """Without the slow import: until that is done, there is no such instance."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{package}"), name, ()))


def check_wrappers(model: Module) -> None:
    for cls in map(own_class, model.modules()):
        if issubclass(cls, DistributedDataParallel):
            raise ScoutError("A part of this model is inside DistributedDataParallel. Pass the module within that.")
        homes = (base.__module__ for base in cls.__mro__ if "checkpoint" not in base.__module__)
        if any(home.startswith(("torch.distributed", "torch.nn.parallel")) for home in homes):
            raise ScoutError(
                f"A model inside {cls.__name__} cannot run a plan. Use DistributedDataParallel or FSDP2's fully_shard."
            )
    weights: list[Any] = [weight for weight in Module.parameters(model) if _is_instance(weight, "tensor", "DTensor")]
    splits = [sum(not placement.is_replicate() for placement in weight.placements) for weight in weights]
    if splits and (max(splits) > 1 or not is_sharded(model)):
        raise ScoutError("A tensor-parallel model cannot run a plan. Use DistributedDataParallel or fully_shard alone.")


def check_searchable(model: Module) -> None:
    """A search runs steps that other ranks would not take part in."""
    if within_ddp(model) is not model:
        way_out = "Compile the model before wrapping it" if UserCompile(model) else "Pass the module within"
        raise ScoutError(f"A model inside DistributedDataParallel cannot be searched as a whole. {way_out}.")
    if isinstance(model, Module) and is_sharded(model):
        raise ScoutError(
            "A model that FSDP has sharded cannot be searched. Search in one process, without fully_shard, "
            "and give the plan to every rank with --plan or ceiling_scout.apply."
        )


def watch_for_sharding(forward: RemediedForward) -> None:
    """It may come after the plan. The model is then traced again, so it is enough to look when a graph is built."""
    forward.rewriter.remedies = [_ShardingWatch(forward), *forward.remedies]


class _ShardingWatch(Remedy):
    name = "sharding"  # in no plan

    def __init__(self, forward: RemediedForward) -> None:
        super().__init__(forward.rewriter.model)
        self._remedies, self._installation, self._has_seen = forward.remedies, forward.installation, False

    def dispatch(self, graph: GraphModule, build: Build) -> None:
        if self._has_seen or not is_sharded(self.model):
            return
        self._has_seen = True
        self._installation.enter_context(self.model.register_forward_hook(_move_fsdp_hooks))
        for remedy in (each for each in self._remedies if each.unfit_for_fsdp):
            vars(remedy)["dispatch"] = lambda *_: None
        for remedy in (each for each in self._remedies if each.unfit_for_fsdp and each.only_launches):
            vars(remedy)["build"] = lambda run, *_: run  # a replayed backward pass would read freed weights
            remedy.notices.say(f"The model runs without {remedy.name}: {remedy.unfit_for_fsdp}.")


def _move_fsdp_hooks(_model: Module, _inputs: Any, output: Any) -> None:
    """From the outputs to their nodes. FSDP reads no gradient, but a hook on the logits would force a recomputation."""
    for tensor in tree_leaves(output):
        if not isinstance(tensor, Tensor) or tensor.grad_fn is None:
            continue
        hooks = getattr(tensor, GRADIENT_HOOKS) or {}
        for key, hook in list(hooks.items()):
            if (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp"):
                add_unnoted_prehook(tensor.grad_fn, functools.partial(_call_hook, hooks.pop(key), tensor.output_nr))


def _call_hook(hook: Callable[[Tensor], object], place: int, grads: Sequence[Tensor]) -> None:
    hook(grads[place])
