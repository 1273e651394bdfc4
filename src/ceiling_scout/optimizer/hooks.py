"""Tell the user's hooks from those with which libraries build a model, and keep the former from seeing a search."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ceiling_scout.compat.modules import global_hook_tables, hook_tables
from ceiling_scout.utils.runtime import find_instances

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "diffusers", "timm", "ceiling_scout")


def is_users_hook(hook: Any) -> bool:
    while inner := hook.func if isinstance(hook, functools.partial) else getattr(hook, "hook", None):
        hook = inner  # torch wraps some kinds
    return (getattr(hook, "__module__", None) or "").partition(".")[0] not in _LIBRARIES


def has_user_hooks(model: torch.nn.Module) -> bool:
    """On its submodules."""
    parts = (module for module in model.modules() if module is not model)
    return any(is_users_hook(hook) for part in parts for table in hook_tables(part) for hook in table.values())


@contextmanager
def users_hooks_off(model: torch.nn.Module) -> Iterator[int]:
    """On the model, its weights and their optimizers, and the global ones. Yields how many there were."""
    weights = set(torch.nn.Module.parameters(model))
    optimizers = [
        optimizer
        for optimizer in find_instances(torch.optim.Optimizer)
        if any(not weights.isdisjoint(group["params"]) for group in vars(optimizer).get("param_groups", ()))
    ]
    tables = [table for owner in (*model.modules(), *weights, *optimizers) for table in hook_tables(owner)]
    before = [(table, dict(table)) for table in (*tables, *global_hook_tables())]
    muted = [(table, key) for table, hooks in before for key, hook in hooks.items() if is_users_hook(hook)]
    try:
        for table, key in muted:
            del table[key]
        yield len(muted)
    finally:
        for table, hooks in before:
            hooks |= table  # in their old order
            table.clear()
            table.update(hooks)
