"""transformers hooks its layers in the first call that asks for their outputs, which would end that call's trace."""

from collections.abc import Mapping
from typing import Any

import torch

from ceiling_scout.compat.transformers import add_output_capturing_hooks


def is_asked_for(output: str, model: torch.nn.Module, given: Mapping[str, Any]) -> bool:
    """`given` are the locals of the frame that is traced."""
    name, options = f"output_{output}", [given, *(each for each in given.values() if type(each) is dict)]
    return any(each.get(name) for each in options) or bool(getattr(getattr(model, "config", None), name, False))


def hook_for_recorded_outputs(model: torch.nn.Module, given: Mapping[str, Any]) -> None:
    for module in model.modules():
        outputs = module.can_record_outputs if hasattr(type(module), "can_record_outputs") else ()
        if any(is_asked_for(output, module, given) for output in outputs):
            add_output_capturing_hooks(module)
