"""Which inputs of a language model's linear layers are large. Rounding their weights with care saves most of the error.

The large ones are much the same on any text, so seeded random tokens show them, and no data is needed.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ceiling_scout.compat.torch import has_any_global_hook
from ceiling_scout.optimizer.hooks import has_user_hooks

TOKENS = 128
_OPERANDS = {F.linear: slice(0, 2), torch.addmm: slice(1, 3)}  # the input and the weight; GPT-2 calls the second

_known = weakref.WeakKeyDictionary[torch.nn.Module, dict[int, Tensor]]()


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.mean_squares: dict[int, Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _OPERANDS and len(operands := args[_OPERANDS[function]]) == 2:
            x, weight = operands
            if type(weight) is torch.nn.Parameter and x.numel():
                self.mean_squares[id(weight)] = x.reshape(-1, x.shape[-1]).float().square().mean(0)
        return function(*args, **kwargs or {})


def calibrate(model: Any) -> None:
    """Once for a text model of transformers, if nobody could notice the call: in eval mode, with no hooks."""
    if model in _known or getattr(model, "main_input_name", None) != "input_ids":
        return
    if has_user_hooks(model) or has_any_global_hook() or any(module.training for module in model.modules()):
        return
    _known[model] = {}
    with suppress(Exception):  # it needs other inputs, so its weights are rounded to nearest
        table = model.get_input_embeddings().weight
        length = min(TOKENS, getattr(model.config, "max_position_embeddings", TOKENS) // 2)
        ids = torch.randint(len(table), (1, length), generator=torch.Generator().manual_seed(0), device="cpu")
        with torch.no_grad(), torch.random.fork_rng([table.device] * table.is_cuda), _Recorder() as recorder:
            type(model).forward(model, input_ids=ids.to(table.device))
        _known[model] = {key: each for key, each in recorder.mean_squares.items() if each.isfinite().all()}


def importance_for(model: torch.nn.Module, weight: Tensor | None) -> Tensor | None:
    """The mean square of each of the layer's inputs, if `calibrate` has seen it."""
    return _known.get(model, {}).get(id(weight))
