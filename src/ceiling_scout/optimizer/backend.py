"""From a traced graph to the code that runs it with the remedies applied. Also `backend="ceiling_scout"`."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from ceiling_scout.catalog import DOUBTFUL
from ceiling_scout.compat.dynamo import compile_lock, is_static_input
from ceiling_scout.compat.torch import LazyGraphModule
from ceiling_scout.optimizer.fx.canonical import canonicalize
from ceiling_scout.optimizer.fx.checkpoints import own_bodies, with_real_checkpoints
from ceiling_scout.optimizer.fx.dataflow import Dataflow, detaches_in_place, rebinds_data, writes_in_checkpoints
from ceiling_scout.optimizer.fx.nodes import copy_of, let_go_of_weights
from ceiling_scout.optimizer.fx.size import is_trifling
from ceiling_scout.optimizer.fx.views import return_shared_bases
from ceiling_scout.optimizer.hf.layerdrop import take_out_unread_draws
from ceiling_scout.optimizer.hooks import has_user_hooks
from ceiling_scout.optimizer.patterns.whole_calls import keep_gaps_if_they_show
from ceiling_scout.optimizer.pipeline import known_remedies, make_remedies
from ceiling_scout.optimizer.remedy import Remedy, Runnable
from ceiling_scout.optimizer.runtime.fallback import Fallback
from ceiling_scout.optimizer.runtime.notices import Notices
from ceiling_scout.optimizer.runtime.recompute import modes_restored_on_error
from ceiling_scout.optimizer.runtime.weight_cache import DerivedInputs
from ceiling_scout.utils.runtime import gc_disabled
from ceiling_scout.utils.user_code import describe_failure

PRINT_GRAPHS = "CEILING_SCOUT_PRINT_GRAPHS"
# Passes count their matches, and fake tensors are not made for threads. The lock is Dynamo's, since it patches torch
# for all threads while it traces: a graph whose code is generated meanwhile is marked as never to be compiled.
_BUILD_LOCK = compile_lock


@dataclass
class Rewriter:
    """Builds each graph at its first call, when Dynamo has fixed its guards. So one trace serves any remedies."""

    model: torch.nn.Module
    remedies: list[Remedy]
    notices: Notices
    strict: bool = False
    built: dict[tuple[GraphModule, Any], Runnable] = field(default_factory=dict)
    prepare: Callable[[GraphModule], None] | None = None  # a check's own edit, ahead of the remedies
    rewritten: list[GraphModule] | None = None  # set to collect the graphs that the remedies leave
    involved: set[Remedy] = field(default_factory=set)  # those that act on each call of something built
    runs: int = 0
    builds: int = 0

    def run(self, traced: GraphModule, args: Sequence[Any]) -> Any:
        key = traced, self.prepare
        self.runs += 1
        if (run := self.built.get(key)) is None:
            with _BUILD_LOCK, gc_disabled():
                run = self.built[key] = self.built.get(key) or self._build_or_step_aside(traced, args)
        with modes_restored_on_error():
            return run(*args)

    def _build_or_step_aside(self, traced: GraphModule, args: Sequence[Any]) -> Runnable:
        traced = copy_of(traced)
        if self.prepare:
            self.prepare(traced)
        count, draw = return_shared_bases(traced), take_out_unread_draws(traced)
        fastest = self._fastest(traced, args)
        run = (lambda *given: (draw(), fastest(*given))[1]) if draw else fastest
        return run if count == len(traced.graph.output_node().args[0]) else lambda *given: run(*given)[:count]  # type: ignore[arg-type]

    def _fastest(self, traced: GraphModule, args: Sequence[Any]) -> Runnable:
        plain = with_real_checkpoints(traced).forward
        try:
            if keep_gaps_if_they_show(traced):
                reason = (
                    "a scan's result, whose strides depend on its length, leaves the graph or is reshaped and written"
                )
            elif is_trifling(traced):
                return plain
            elif writes_in_checkpoints(traced):
                reason = "a checkpointed layer updates a buffer, which eager does again in the backward pass"
            elif rebinds_data(traced):
                reason = "it assigns to a tensor's `.data`"
            elif detaches_in_place(traced):
                reason = "it calls `detach_()`; use `detach()`"
            else:
                return self._with_fallback(traced, plain, args)
        except Exception as error:
            if self.strict:
                raise
            reason = f"rewriting it failed with {describe_failure(error)}"
        self.notices.step_aside("A part of the model runs", reason)
        return plain

    def _with_fallback(self, traced: GraphModule, plain: Runnable, args: Sequence[Any]) -> Runnable:
        flow, remedies = Dataflow(traced), self.remedies
        buffers = {id(buffer) for buffer in self.model.buffers()}
        stored = [isinstance(arg, torch.nn.Parameter) or id(arg) in buffers for arg in args]
        if flow.is_random and has_user_hooks(self.model):
            # They may ask for an intermediate's gradient, which only the graph as traced can give.
            # With no gradients too: a reentrant checkpoint runs it so first, and needs the same masks both times.
            remedies = [remedy for remedy in remedies if not remedy.redraws]
            if left_out := [remedy.name for remedy in self.remedies if remedy.redraws]:
                self.notices.say(f"Training runs without {', '.join(left_out)}, since it has both dropout and hooks.")

        def build(chosen: Sequence[Remedy], given: Sequence[Any]) -> Runnable:
            graph = copy_of(traced)
            for node, arg, is_stored in zip(graph.graph.find_nodes(op="placeholder"), given, stored, strict=True):
                node.meta |= {"stored": arg} if is_stored else {}
            canonicalize(graph)
            return _build(graph, chosen, self)

        redrawn = _built_at_first_call(lambda given: build([each for each in remedies if each.redraws], given))
        return Fallback(build(remedies, args), plain, flow, stored, redrawn, self.notices, lambda: self.strict)


def _built_at_first_call(build: Callable[[Sequence[Any]], Runnable]) -> Runnable:
    built: list[Runnable] = []

    def run(*args: Any) -> Any:
        if not built:
            built.append(build(args))
        return built[0](*args)

    return run


def _build(graph: GraphModule, remedies: Sequence[Remedy], rewriter: Rewriter) -> Runnable:
    remedies = [remedy for remedy in remedies if remedy in rewriter.remedies]  # a search may have dropped some since
    if graph.meta.get("is_head"):
        remedies = [remedy for remedy in remedies if remedy.only_launches]
    with _BUILD_LOCK:
        for index, remedy in enumerate(remedies):
            later = functools.partial(_build, remedies=remedies[index + 1 :], rewriter=rewriter)
            if run := remedy.dispatch(graph, later):
                rewriter.involved.add(remedy)
                return run
        inputs = list(graph.graph.find_nodes(op="placeholder"))
        examples = [node.meta.get("stored", node.meta.get("example_value")) for node in inputs]
        unchanged = copy_of(graph)
        _rewrite(graph, remedies)
        rewriter.builds += 1
        if rewriter.rewritten is not None:
            rewriter.rewritten.append(graph)
        if os.environ.get(PRINT_GRAPHS):
            print(graph.print_readable(print_output=False), file=sys.stderr)
        derived, run = DerivedInputs(graph), with_real_checkpoints(graph).forward
        for remedy in remedies:
            built = remedy.build(run, graph, [*examples, *derived.examples])
            if built is not run:
                rewriter.involved.add(remedy)
            run = built
        let_go_of_weights(graph, unchanged)
        return derived.supplied_to(run, with_real_checkpoints(unchanged)) if derived.examples else run


def _rewrite(graph: GraphModule, remedies: Sequence[Remedy]) -> None:
    for body in own_bodies(graph):
        canonicalize(body)
        _rewrite(body, [remedy for remedy in remedies if remedy.enters_checkpoints])
    for remedy in remedies:
        remedy.rewrite(graph)
    graph.recompile()
    LazyGraphModule.force_recompile(graph)  # else `forward` is a stub that looks itself up on each call


def torch_compile_backend(graph: GraphModule, example_inputs: Sequence[Any], **_: Any) -> Runnable:
    """The entry point: every remedy that keeps the precision and should pay, with no search."""
    traced, weights = copy_of(graph), torch.nn.Module()
    for index, (node, value) in enumerate(zip(graph.graph.find_nodes(op="placeholder"), example_inputs, strict=True)):
        if isinstance(value, torch.nn.Parameter) or is_static_input(node):
            weights.register_buffer(f"stored_{index}", value)
    usable = [
        remedy.name
        for remedy in make_remedies(known_remedies(), weights)
        if remedy.needs_tracing() and not (remedy.precision or remedy.for_uneven_batches or remedy.name in DOUBTFUL)
        if not remedy.unsupported_reason()
    ]
    remedies = make_remedies(usable, weights)
    rewriter = Rewriter(weights, remedies, remedies[0].notices)
    return lambda *args: rewriter.run(traced, args)
