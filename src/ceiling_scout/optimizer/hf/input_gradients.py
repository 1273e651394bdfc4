"""With checkpointing, transformers hooks the embeddings to make their output require a gradient.

If they are frozen, as under LoRA, that ends the trace before the first layer, and parts the layers from the loss. Only
the reentrant kind of checkpoint needs it, so calls under a plan take the other kind, and the trace skips that hook.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ceiling_scout.compat.dynamo import skipping_calls_to
from ceiling_scout.compat.modules import hook_tables
from ceiling_scout.compat.transformers import checkpoint_options, is_input_gradient_hook
from ceiling_scout.optimizer.hf.recorded_outputs import is_asked_for
from ceiling_scout.optimizer.hooks import has_user_hooks


class NonReentrant:
    """Within the block, the reentrant checkpoints that it has found are of the other kind."""

    def __init__(self) -> None:
        self._found: dict[int, dict[str, Any]] = {}  # their options, by id
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        self._set(False)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self._set(not self._depth)

    def find_in(self, model: torch.nn.Module) -> None:
        is_hooked = self._depth and _is_hooked_throughout(model, False)  # else the kinds differ in what they train
        for options in map(checkpoint_options, model.modules() if is_hooked else ()):
            if options.get("use_reentrant"):
                self._found[id(options)], options["use_reentrant"] = options, False

    def _set(self, is_reentrant: bool) -> None:
        for options in self._found.values():
            options["use_reentrant"] = is_reentrant


class RepeatedHooks:
    """Within the block, an embedding has that hook once. TRL adds another in each step, and each needs a new trace."""

    def __init__(self) -> None:
        self._tables: dict[int, dict[int, Any]] = {}  # by id
        self._hidden: list[tuple[dict[int, Any], dict[int, Any]]] = []
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        self._hide()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        while self._hidden and not self._depth:
            table, hooks = self._hidden.pop()
            table.update(hooks)

    def find_in(self, model: torch.nn.Module) -> None:
        tables = (table for module in model.modules() for table in hook_tables(module)) if self._depth else ()
        self._tables |= {id(table): table for table in tables if any(map(is_input_gradient_hook, table.values()))}
        self._hide()

    def _hide(self) -> None:
        for table in self._tables.values():
            if len(table) > 1 and all(map(is_input_gradient_hook, table.values())):  # among others, order matters
                self._hidden.append((table, {key: table.pop(key) for key in list(table)[1:]}))


def _is_hooked_throughout(module: torch.nn.Module, is_hooked: bool) -> bool:
    """Whether each checkpoint lies in a model or tower whose own embeddings have the hook."""
    if hasattr(module, "get_input_embeddings"):
        hooks = (hook for part in module.modules() for table in hook_tables(part) for hook in table.values())
        is_hooked = any(map(is_input_gradient_hook, hooks))
    is_own = is_hooked or not checkpoint_options(module) or hasattr(module, "get_input_embeddings")
    return is_own and all(_is_hooked_throughout(child, is_hooked) for child in module.children())


@contextmanager
def tracing_through_input_gradients(model: torch.nn.Module, given: Mapping[str, Any]) -> Iterator[None]:
    """`given` are the locals of the frame that is traced."""
    kinds = {options.get("use_reentrant") for module in model.modules() if (options := checkpoint_options(module))}
    is_needless = kinds == {False} and any(weight.requires_grad for weight in torch.nn.Module.parameters(model))
    is_needless = is_needless and not _may_show_embeddings(model, given)
    with ExitStack() as stack:
        for module in model.modules() if is_needless else ():
            hooks = [hook for table in hook_tables(module) for hook in table.values()]
            for hook in hooks if all(map(is_input_gradient_hook, hooks)) else ():  # another may want that gradient
                stack.enter_context(skipping_calls_to(hook))
        yield


def _may_show_embeddings(model: torch.nn.Module, given: Mapping[str, Any]) -> bool:
    """Whoever sees them may ask for their gradient, as a saliency map or adversarial training does."""
    return is_asked_for("hidden_states", model, given) or has_user_hooks(model)
