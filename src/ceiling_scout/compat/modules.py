"""The private tables of modules and optimizers: their weights, buffers and hooks."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from ceiling_scout.compat.torch import resolve

INIT_GROUP = "_init_group"  # the optimizer's method that lists a group's tensors for `step`
# A module's live tables, with None for a name that holds nothing, and a tied weight under each of its names.
own_parameters: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
own_buffers: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")

CALL_IMPL = "_call_impl"  # what `Module.__call__` looks up on the instance, and runs


def modules_in(model: torch.nn.Module) -> list[torch.nn.Module]:
    """As `model.modules()`, in another order, and without building each module's name."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Whether it is sharded, or lies within a module that is."""
    return "_is_fsdp_managed_module" in vars(module)


def is_redirected(module: torch.nn.Module) -> bool:
    """To take another method through DDP's wrapper, Lightning and TRL make it the `forward` for one call."""
    code = getattr(vars(module).get("forward"), "__code__", None)
    return code is not None and code.co_name == "wrapped_forward" and "original_forward" in code.co_freevars


def forward_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_hooks, module._forward_pre_hooks


def hook_tables(owner: object) -> list[dict[int, Any]]:
    """Of a module, a parameter or an optimizer."""
    kinds = ("forward", "forward_pre", "backward", "backward_pre", "post_accumulate_grad")
    names = [f"_{kind}_hooks" for kind in (*kinds, "optimizer_step_pre", "optimizer_step_post")]
    return [table for name in names if (table := getattr(owner, name, None))]


def global_hook_tables() -> list[dict[int, Any]]:
    modules = (
        f"nn.modules.module:_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")
    )
    optimizers = (f"optim.optimizer:_global_optimizer_{kind}_hooks" for kind in ("pre", "post"))
    return [resolve(f"torch.{path}") for path in (*modules, *optimizers)]
