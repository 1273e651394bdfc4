"""A script that sorts its texts starts with the longest, on which the GPU sets the pace and there is no padding.

A search on those alone would drop what the later batches need most. So it also gets shortened copies of one.
"""

import copy
from collections.abc import MutableMapping
from typing import Any

from torch import Tensor

from ceiling_scout.record.script.calls import Call

MAX_PADDING = 0.2
MIN_LENGTH = 16
SHORTENED_BY = (2, 4, 8)
_MASK = "attention_mask"


def shortened(calls: list[Call]) -> list[Call]:
    """Empty unless `calls`, the latest first, are inference on sorted texts."""
    call, masks = calls[0], [batch[_MASK] for each in calls if (batch := _tokens_of(each))]
    if call.seeds or call.was_training or call.method == "generate" or len(masks) < len(calls):
        return []
    lengths = [mask.shape[1] for mask in masks]
    # Texts that are all cut to the longest allowed show no order, but sentence-transformers always sorts.
    always_sorts = any(cls.__module__.startswith("sentence_transformers.") for cls in type(call.model).__mro__)
    is_sorted = lengths == sorted(lengths) and (always_sorts or lengths[0] < lengths[-1])
    if not is_sorted or any((mask == 0).sum() > MAX_PADDING * mask.numel() for mask in masks):
        return []
    cut = (_cut(call, length) for factor in SHORTENED_BY if (length := lengths[0] // factor) >= MIN_LENGTH)
    return [each for each in cut if _runs(each)]


def _tokens_of(call: Call) -> MutableMapping[str, Any] | None:
    """The keyword arguments, or a dictionary among the arguments, if it has a mask."""
    args, kwargs = call.inputs
    batches = (each for each in (kwargs, *args, *kwargs.values()) if isinstance(each, MutableMapping))
    return next((each for each in batches if isinstance(mask := each.get(_MASK), Tensor) and mask.ndim == 2), None)


def _cut(call: Call, length: int) -> Call:
    short = copy.copy(call)
    short.inputs = copy.deepcopy(call.inputs)
    batch = _tokens_of(short)
    assert batch is not None
    mask = batch[_MASK]
    columns = slice(length) if mask[:, 0].all() else slice(-length, None)
    for name, value in batch.items():
        if isinstance(value, Tensor) and value.shape[:2] == mask.shape:
            batch[name] = value[:, columns].clone()
    return short


def _runs(call: Call) -> bool:
    """A model may need a token that was cut off."""
    try:
        call.again()
    except Exception:
        return False
    return True
