"""Step in just before a script enters a model: an outermost call of a module with weights, or of its `generate`."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ceiling_scout.compat.compiled import keep_from_dynamo
from ceiling_scout.compat.modules import is_redirected
from ceiling_scout.compat.patches import current, patched
from ceiling_scout.compat.torch import current_graph_task_id, tree_map_only
from ceiling_scout.compat.transformers import GENERATION, generate_wrapped
from ceiling_scout.record.script.filters import has_weights, ops_are_intercepted
from ceiling_scout.record.script.imports import after_import
from ceiling_scout.record.script.threads import ModelTraffic
from ceiling_scout.utils.runtime import find_instances

# Given the model, the method and its arguments. May return a function that is then given the result.
Listener = Callable[[torch.nn.Module, str, Any, dict[str, Any]], Callable[[Any], None] | None]
_TRAFFIC = (ModelTraffic.is_inside, ModelTraffic.enter, ModelTraffic.leave)


class ModelHooks:
    """After `close`, torch is as it was. A fault in the listener closes it too, and the script goes on.

    The listener hears of the calls of every thread, one at a time.
    """

    def __init__(self, listener: Listener, fail: Callable[[Exception], None]) -> None:
        self._listener, self._fail = listener, fail
        self._process = os.getpid()  # data loaders inherit our patches
        self._closed = False
        self.traffic = ModelTraffic()
        self.patches = ExitStack()
        self.patches.enter_context(patched("module_call", self._watched("__call__", current("module_call"))))
        after_import(GENERATION, self._patch_generate)

    def close(self) -> None:
        self._closed = True
        self.patches.close()

    def _patch_generate(self) -> None:
        if not self._closed:
            self.patches.enter_context(generate_wrapped(functools.partial(self._watched, "generate")))

    def _watched(self, method: str, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def entry(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Not by `is_compiling`, which sees other threads.
            if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting() or not self._is_outermost():
                return plain(model, *args, **kwargs)
            keep_from_dynamo(entry, ModelHooks._is_outermost, ModelHooks._guarded, is_redirected, *_TRAFFIC)
            inner, on_result = model.module if isinstance(model, DistributedDataParallel) else model, None
            if is_redirected(inner):  # to the script's own step, which then calls the model
                return plain(model, *args, **kwargs)
            try:
                with self.traffic.lock:
                    if (
                        self.traffic.enter(model)
                        and not self._closed
                        and has_weights(inner)
                        and not ops_are_intercepted()
                    ):
                        on_result = self._guarded(self._tell, model, inner, method, (args, kwargs))
                result = plain(model, *args, **kwargs)
                if on_result:
                    self._guarded(on_result, result)
                return result
            finally:
                self.traffic.leave()

        return entry

    def _tell(self, model: torch.nn.Module, inner: torch.nn.Module, method: str, inputs: Any) -> Any:
        if isinstance(model, DistributedDataParallel) and model.device_ids:  # it would move them to its GPU
            inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(model.device), inputs)
        return self._listener(inner, method, *inputs)

    def _is_outermost(self) -> bool:
        in_backward = current_graph_task_id() != -1  # checkpointing calls layers from there
        return not (in_backward or self.traffic.is_inside()) and self._process == os.getpid()

    def _guarded(self, action: Callable[..., Any], *args: object) -> Any:
        try:
            return action(*args)
        except Exception as error:
            self.close()
            self._fail(error)
            return None


def optimizer_of(model: torch.nn.Module) -> torch.optim.Optimizer | None:
    """Of those that exist, the one with most of this model's weights."""
    weights = set(torch.nn.Module.parameters(model))

    def share(optimizer: torch.optim.Optimizer) -> int:
        groups = vars(optimizer).get("param_groups", ())  # a wrapper has none of its own
        return sum(weight.numel() for group in groups for weight in group["params"] if weight in weights)

    return max(filter(share, find_instances(torch.optim.Optimizer)), key=share, default=None)
