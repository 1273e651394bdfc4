"""Run checkpointed layers as plain ones: their activations are kept, and nothing is computed twice."""

from torch.fx import GraphModule

from ceiling_scout.optimizer.fx.checkpoints import checkpoints_in
from ceiling_scout.optimizer.padding.flat_graph import flattened
from ceiling_scout.optimizer.remedy import Build, Remedy, Runnable


class KeepActivations(Remedy):
    name = "keep-activations"
    precision = "memory"
    price = "it turns gradient checkpointing off"
    advertised = True

    _num_inlined = 0

    def dispatch(self, graph: GraphModule, build: Build) -> Runnable | None:
        if not (count := len(checkpoints_in(graph))):
            return None
        flat = flattened(graph)
        for node in flat.graph.nodes:
            node.meta.pop("checkpoint", None)
        self._num_inlined += count - len(checkpoints_in(flat))
        return build(flat)

    def summary(self) -> str | None:
        return f"{self._num_inlined} checkpointed layers keep their activations" if self._num_inlined else None


REMEDY = KeepActivations
