"""The calls that `generate` makes, each traced once for all lengths and batch sizes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.utils import ModelOutput

from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.stand_ins import (
    REQUEST,
    NotOneGraph,
    Request,
    Shown,
    StandIns,
    with_symbolic_sizes,
)


class AnyBatch:
    """For one kind of call. If that turns out not to be one graph, a batch of one gets its own trace after all."""

    def __init__(self, forward: Runnable, part: Runnable | None = None) -> None:
        self._forward, self._part, self._is_one_graph = forward, part, True

    @property
    def is_one_graph(self) -> bool:
        return self._is_one_graph

    def __call__(self, inputs_of: Callable[[Shown], dict[str, Any]], stand_ins: StandIns | None = None) -> Any:
        if self._is_one_graph:
            stand_ins = stand_ins or StandIns()
            try:
                output = _requested(self._forward, Request(self._part, stand_ins), inputs_of(stand_ins))
            except NotOneGraph:
                self._is_one_graph = False
            else:
                for name, value in list(output.items()) if isinstance(output, dict) else ():
                    if id(value) in stand_ins.real:
                        output[name] = stand_ins.real[id(value)]
                return output
        return _requested(self._forward, Request(self._part), inputs_of(with_symbolic_sizes))

    def on(self, inputs: dict[str, Any], has_lengths: Callable[[str], bool]) -> Any:
        """For inputs that each have the batch first."""

        def inputs_of(shown: Shown) -> dict[str, Any]:
            def of(name: str, value: Any) -> Any:
                if isinstance(value, ModelOutput):
                    return type(value)(**{key: of(name, part) for key, part in value.items()})
                if not isinstance(value, Tensor):
                    return value
                return shown(value.detach().contiguous(), 0, *[1] * has_lengths(name))

            return {name: of(name, value) for name, value in inputs.items()}

        return self(inputs_of)


def as_written(forward: Runnable, inputs: dict[str, Any]) -> Any:
    return _requested(forward, Request(is_traced=False), inputs)


def _requested(forward: Runnable, request: Request, inputs: dict[str, Any]) -> Any:
    entered = REQUEST.set(request)
    try:
        return forward(**inputs)
    finally:
        REQUEST.reset(entered)
