"""Make a tokenizer's tensors through NumPy.

transformers walks every token twice in Python for them. Beside a fast model, that can take longer than the model does.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ceiling_scout.compat.transformers import TOKENS_TO_TENSORS, wrap_for_good
from ceiling_scout.record.script.imports import after_import


def speed_up_tokenizers() -> None:
    after_import(TOKENS_TO_TENSORS[0], functools.partial(wrap_for_good, *TOKENS_TO_TENSORS, through_numpy))


def through_numpy(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Whatever is not a rectangle of integers is left to `convert`, which knows the answer or the message."""

    @functools.wraps(convert)
    def converted(batch: Any, tensor_type: Any = None, prepend_batch_axis: bool = False) -> Any:
        for name, rows in batch.items() if tensor_type == "pt" and not prepend_batch_axis else ():
            if type(rows) is list and rows and type(rows[0]) is list and rows[0] and type(rows[0][0]) is int:
                with suppress(ValueError):  # ragged
                    if (array := np.array(rows)).dtype == np.int64:
                        batch[name] = torch.tensor(array)
        return convert(batch, tensor_type, prepend_batch_axis)

    return converted
