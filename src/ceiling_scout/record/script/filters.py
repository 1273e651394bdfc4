"""Tell a call that is part of a script's work from one that only looks like it."""

import torch

from ceiling_scout.compat.modules import own_parameters
from ceiling_scout.compat.torch import dispatch_stack_length, is_capturing, jit_tracing_state, top_functorch_interpreter


def has_weights(module: torch.nn.Module) -> bool:
    """Losses and transforms have none. Not by `parameters()`, which people override."""
    return any(weight is not None for part in module.modules() for weight in own_parameters(part).values())


def ops_are_intercepted() -> bool:
    """Under a tracer, `vmap`, a FLOP counter or a capture, times mean nothing and our ops would pass for its own."""
    return (
        jit_tracing_state() is not None
        or top_functorch_interpreter() is not None
        or dispatch_stack_length() > 0
        or is_capturing()
    )
