"""Round a batch's lengths up where its padding cannot be removed, so that a few CUDA graphs serve every batch."""

from typing import Any

from torch.fx import GraphModule

from ceiling_scout.kernels.runtime.device import is_capturing
from ceiling_scout.optimizer.buckets.extended_graph import ExtendedGraph, lengths_in
from ceiling_scout.optimizer.buckets.filler import NotExtensible
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.checkpoints import with_real_checkpoints
from ceiling_scout.optimizer.remedy import Build, Remedy, Runnable
from ceiling_scout.optimizer.runtime.cudagraph import DECODE_STEP


class PadToBuckets(Remedy):
    name = "pad-to-buckets"
    needs_gpu = True
    for_uneven_batches = True
    redraws = True

    _obstacle: str | None = None

    def dispatch(self, graph: GraphModule, build: Build) -> Runnable | None:
        if DECODE_STEP.get() or graph.meta.get("bucketed") or not lengths_in(graph):
            return None
        try:
            extended = ExtendedGraph(graph)
        except NotExtensible as reason:
            self._obstacle = f"the lengths stay as they are: {reason}"
            return None
        self.num_matches += 1
        run, as_traced = build(extended.graph), with_real_checkpoints(graph)
        fx.let_go_of_weights(graph, as_traced, extended.graph)

        def call(*args: Any) -> Any:
            return as_traced(*args) if is_capturing() else extended.call(run, args)

        return call

    def obstacle(self) -> str | None:
        return self._obstacle

    def summary(self) -> str | None:
        return "lengths are rounded up to a few sizes, and the filler is masked out" if self.num_matches else None


REMEDY = PadToBuckets
