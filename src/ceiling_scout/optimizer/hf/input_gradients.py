"""With checkpointing, transformers hooks the embeddings to make their output require a gradient.

If they are frozen, as under LoRA, that ends the trace before the first layer, and parts the layers from the loss. Only
the reentrant kind of checkpoint needs it, so with the other kind the trace skips that hook.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ceiling_scout.compat.dynamo import skipping_calls_to
from ceiling_scout.compat.modules import hook_tables
from ceiling_scout.compat.transformers import checkpoint_options, is_input_gradient_hook


@contextmanager
def tracing_through_input_gradients(model: torch.nn.Module) -> Iterator[None]:
    kinds = {options.get("use_reentrant") for module in model.modules() if (options := checkpoint_options(module))}
    is_needless = kinds == {False} and any(weight.requires_grad for weight in torch.nn.Module.parameters(model))
    with ExitStack() as stack:
        for module in model.modules() if is_needless else ():
            hooks = [hook for table in hook_tables(module) for hook in table.values()]
            for hook in hooks if all(map(is_input_gradient_hook, hooks)) else ():  # another may want that gradient
                stack.enter_context(skipping_calls_to(hook))
        yield
