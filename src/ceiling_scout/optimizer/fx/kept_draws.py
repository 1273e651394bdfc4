"""A checkpoint repeats its random numbers by rewinding the generator, which a CUDA graph's capture forbids.

So there, what the random ops gave is kept for the recomputation: of a dropout, only the mask.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from ceiling_scout.compat.fx import schema_of
from ceiling_scout.compat.torch import TorchDispatchMode, tree_map_only

_DROPOUT = torch.ops.aten.native_dropout.default


def keeping_and_repeating() -> tuple[Any, Any]:
    """A checkpoint's `context_fn`."""
    kept = deque[Any]()
    return _Draws(kept, repeats=False), _Draws(kept, repeats=True)


class _Draws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, kept: deque[Any], repeats: bool) -> None:
        super().__init__()
        self._kept, self._repeats = kept, repeats

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        parameters = schema_of(op).arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        written = [given[each.name] for each in parameters if each.is_write]
        if not self._repeats:
            result = op(*args, **kwargs)
            self._kept.append(result[1] if op is _DROPOUT else tree_map_only(Tensor, Tensor.clone, (result, written)))
            return result
        if op is _DROPOUT:
            mask, rate = self._kept.popleft(), 0 if given["train"] is False else given["p"]
            return torch.ops.aten.native_dropout_backward(given["input"], mask, 1 / (1 - rate) if rate < 1 else 0), mask
        result, values = self._kept.popleft()
        for target, value in zip(written, values, strict=True):
            target.copy_(value)
        return written[0] if written and schema_of(op).returns[0].alias_info else result
