"""transformers hooks its layers in the first call that asks for their outputs, which would end that call's trace."""

from collections.abc import Mapping
from typing import Any

import torch

from ceiling_scout.compat.transformers import add_output_capturing_hooks, captured_outputs


def is_asked_for(output: str, model: torch.nn.Module, given: Mapping[str, Any]) -> bool:
    """`given` are the locals of the frame that is traced."""
    name, options = f"output_{output}", [given, *(each for each in given.values() if type(each) is dict)]
    values = [*(each.get(name) for each in options), getattr(getattr(model, "config", None), name, None)]
    return any(isinstance(value, int | list | tuple | set) and value for value in values)


def hook_for_recorded_outputs(model: torch.nn.Module, given: Mapping[str, Any]) -> None:
    for module in model.modules():
        if any(is_asked_for(output, module, given) for output in captured_outputs(module)):
            add_output_capturing_hooks(module)
