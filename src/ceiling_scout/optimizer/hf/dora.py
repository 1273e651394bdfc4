"""peft's DoRA asks of each weight whether it is quantized, in a way that ends the trace at every layer.

So for a plain linear layer, the trace takes the answer without the question.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ceiling_scout.compat.dynamo_calls import TracedCall, intercepting_calls
from ceiling_scout.utils.errors import MissingSymbol


def tracing_through_dora() -> AbstractContextManager[object]:
    if not (dequantize := getattr(sys.modules.get("peft.utils.integrations"), "dequantize_module_weight", None)):
        return nullcontext()

    def intercept(call: TracedCall) -> Any:
        module = call.value_of("module") if call.function is dequantize else None
        is_plain = type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter
        return call.trace_instead(_weight_of) if is_plain else None

    try:
        return intercepting_calls(intercept)
    except MissingSymbol:
        return nullcontext()


def _weight_of(module: torch.nn.Linear) -> torch.Tensor:
    return module.weight
