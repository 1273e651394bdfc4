"""Hand the rewritten graph to Inductor, region by region, so that a repeated layer is compiled once."""

import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule

from ceiling_scout.compat.dynamo import CompileError, compile_with, inductor, suppressing_errors, symbolic_sizes
from ceiling_scout.optimizer.fx.checkpoints import with_real_checkpoints
from ceiling_scout.optimizer.fx.regions import Region, by_regions
from ceiling_scout.optimizer.remedy import Remedy, Runnable
from ceiling_scout.optimizer.runtime.cudagraph import refuse_while_capturing
from ceiling_scout.optimizer.runtime.stand_ins import is_batch_of_one
from ceiling_scout.utils.user_code import describe_failure

_ARGUMENTS: ContextVar[Sequence[Any]] = ContextVar("arguments")


class Inductor(Remedy):
    name = "torch-compile"
    compiles = True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._ran: set[_Compiled] = set()

    def build(self, run: Runnable, graph: GraphModule, example_inputs: Sequence[Any]) -> Runnable:
        compiled, was_one = by_regions(graph, self._runnable).forward, is_batch_of_one()
        if was_one is None or graph.meta.get("bucketed"):
            return compiled
        # `generate` has one trace for all batch sizes. Inductor would need two, and the second would stall a request.
        return lambda *args: (compiled if is_batch_of_one() == was_one else run)(*args)

    def _runnable(self, region: Region) -> Runnable:
        compiled = _in_use.get(region.key) or _in_use.setdefault(region.key, _Compiled(region))

        def run(*args: Any) -> Any:
            if not compiled.failure:
                try:
                    results = compiled(args)
                    self._ran.add(compiled)
                    return results
                except CompileError as error:
                    if self.strict:
                        raise
                    compiled.failure = describe_failure(getattr(error, "inner_exception", error))
            self.notices.step_aside("A part of the model runs", f"compiling it failed with {compiled.failure}")
            return compiled.plain(*args)

        return run

    def summary(self) -> str | None:
        return "Inductor generates the code around the library calls" if self._ran else None


class _Compiled:
    """Dynamo traces the region again, and so guards all that Inductor assumes of sizes, strides and modes."""

    def __init__(self, region: Region) -> None:
        self.plain, self.failure = with_real_checkpoints(region.graph).forward, ""
        around = functools.partial(_marked, region.symbolic_dims)
        self._compiled = compile_with(region.graph.forward, inductor, around, fullgraph=True)

    def __call__(self, args: Sequence[Any]) -> Any:
        given = _ARGUMENTS.set(args)
        try:
            while True:
                try:
                    return self._compiled(*args)
                except _Overtaken:
                    continue
        finally:
            _ARGUMENTS.reset(given)


class _Overtaken(Exception):
    """Another thread has compiled the region while this one waited. Raised before anything has run."""


@contextmanager
def _marked(symbolic_dims: list[list[int]], frame: Any, is_overtaken: bool) -> Iterator[bool]:
    if is_overtaken:
        raise _Overtaken
    refuse_while_capturing()
    marks = [(arg, dims) for arg, dims in zip(_ARGUMENTS.get(), symbolic_dims, strict=True) if dims]
    with symbolic_sizes(marks), suppressing_errors(False):
        yield True


# Shared by layers, by the trials of a search, and by models of one architecture.
_in_use: weakref.WeakValueDictionary[Hashable, _Compiled] = weakref.WeakValueDictionary()

REMEDY = Inductor
