"""Whether a user's code has changed a model between two tokens. Dynamo's guards take longer to tell than a step."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ceiling_scout.compat.torch import versions_of
from ceiling_scout.optimizer.hooks import is_users_hook
from ceiling_scout.optimizer.runtime.weight_cache import has_copies

_HOLDERS = (dict, list, set, PreTrainedConfig)
_PLAIN = (Tensor, torch.nn.Parameter)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def state_of(model: torch.nn.Module) -> "ModelState | None":
    """None if a `forward` is the user's own. That may read anything, and only the guards know what.

    None too while there are copies of weights, since only a checksum sees a write through `.data`.
    """
    forwards = (type(each).forward if each is model else each.forward for each in model.modules())
    return None if has_copies(model) or any(map(is_users_hook, forwards)) else ModelState(model)


class ModelState:
    """The attributes of its modules and configs, the containers among those, and its tensors' memory."""

    def __init__(self, model: torch.nn.Module) -> None:
        tables = [vars(module) for module in model.modules()]
        values = [
            value
            for table in tables
            for name, value in table.items()
            if isinstance(value, _HOLDERS) and (value or name not in _OF_EVERY_MODULE)
        ]
        tables += {id(each): vars(each) for each in values if isinstance(each, PreTrainedConfig)}.values()
        containers = [each for each in values if not isinstance(each, PreTrainedConfig)]
        self._now: list[Any] = [*tables, *containers]
        self._then = [*map(dict, tables), *map(copy.copy, containers)]
        self._tensors = [*model.parameters(), *model.buffers()]
        self._memory = self._current_memory()

    def holds(self) -> bool:
        try:
            return self._now == self._then and self._current_memory() == self._memory  # by identity, where that holds
        except (RuntimeError, ValueError):  # two tensors or arrays were compared
            return False

    def _current_memory(self) -> tuple[list[int], list[int]]:
        return [each.data_ptr() for each in self._tensors if type(each) in _PLAIN], versions_of(self._tensors)
