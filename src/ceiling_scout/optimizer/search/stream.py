"""The steps that a search runs: one for each of a few batches."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ceiling_scout.optimizer.verify.run import Step
from ceiling_scout.utils.errors import ScoutError

MAX_BATCHES = 6


@dataclass
class Stream:
    steps: list[Step]  # the largest first
    to_check: list[Step]  # the user's first, and the one least like it in size
    is_uneven: bool  # most batches have shapes of their own
    short_steps: list[Step] | None = None  # if the steps generate text: the same, cut to a few tokens
    spares_cudnn: bool = False  # in timing eager: its attention takes a second to plan for each new shape


def stream_of(step: Callable[..., Any], batches: Iterable[Any] | None) -> Stream:
    if batches is None:
        return Stream([step], [step], is_uneven=False)
    if isinstance(batches, Mapping | str) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise ScoutError(
            f"batches must yield one batch after another, as a list or a DataLoader does, but is a "
            f"{type(batches).__name__}. For a single batch, pass [batch]."
        )
    if not (taken := list(itertools.islice(batches, MAX_BATCHES))):
        raise ScoutError("batches is empty. Pass a list or a DataLoader, or an iterator that has not been used up.")
    steps: list[Step] = [functools.partial(_on_a_copy, step, batch) for batch in taken]
    shapes = [tuple(_shapes_in(batch)) for batch in taken]
    sizes = [sum(map(math.prod, each)) for each in shapes]
    others = [index for index, each in enumerate(shapes) if each != shapes[0]]
    unlike = [max(others, key=lambda index: abs(sizes[index] - sizes[0]))] if others else []
    to_check = [steps[index] for index in (0, *unlike)]
    # Code is tuned for the sizes that it sees first, and smaller CUDA graphs then fit into the first one's memory.
    steps.insert(0, steps.pop(sizes.index(max(sizes))))
    return Stream(steps, to_check, is_uneven=len(set(shapes)) > max(1, len(taken) / 2))


def _on_a_copy(step: Callable[[Any], Any], batch: Any) -> Any:
    """A step may take the labels out of its batch."""
    return step(copy.copy(batch) if isinstance(batch, Mapping | list) else batch)


def _shapes_in(value: Any, depth: int = 6) -> Iterator[tuple[int, ...]]:
    if isinstance(value, str):  # the step will tokenize it
        yield (len(value),)
    elif isinstance(getattr(value, "shape", None), tuple):
        yield tuple(value.shape)
    elif depth and not isinstance(value, torch.nn.Module):
        parts = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from _shapes_in(part, depth - 1)
