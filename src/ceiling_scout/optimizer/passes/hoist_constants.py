"""Make ahead of the call what `forward` makes on the CPU: copying it over is a sync, and rules out a CUDA graph."""

from typing import Any

from torch.fx import GraphModule

from ceiling_scout.kernels.runtime.device import is_capturing
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.host_values import has_host_values, take_out_host_values
from ceiling_scout.optimizer.padding.flat_graph import flattened, with_checkpoints_restored
from ceiling_scout.optimizer.remedy import Build, Remedy, Runnable
from ceiling_scout.optimizer.runtime.cudagraph import DECODE_STEP


class HoistConstants(Remedy):
    name = "hoist-constants"
    needs_gpu = True

    def dispatch(self, graph: GraphModule, build: Build) -> Runnable | None:
        if DECODE_STEP.get() or not has_host_values(graph):
            return None
        if not (supply := take_out_host_values(flat := flattened(graph))):
            return None
        self.num_matches += 1
        restored = with_checkpoints_restored(flat)
        restored.meta.update(graph.meta)
        run, captured = build(restored), []
        fx.let_go_of_weights(graph, flat)

        def call(*args: Any) -> Any:
            values = supply(args)
            if is_capturing():  # the user's own CUDA graph goes on reading them
                captured.append(values)
            return run(*args, *values)

        return call

    def summary(self) -> str | None:
        return "tensors from the CPU are copied once for each shape" if self.num_matches else None


REMEDY = HoistConstants
