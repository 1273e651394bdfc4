"""Run linear layers on a few rows as our kernels, with the norm before them and the activation, gate or sum after.

It acts ahead of the remedies for those: with so few rows, each of their kernels would be all launch and no work.
"""

from torch.fx import GraphModule

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.passes._few_rows import few_rows_groups, fuse
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy


class MatrixVector(KernelRemedy):
    name = "matrix-vector"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for layers in few_rows_groups(graph):
            self.num_matches += len(layers) * fuse(layers)

    def summary(self) -> str | None:
        return f"our matrix-vector kernel runs {self.num_matches} linear layers" if self.num_matches else None


REMEDY = MatrixVector
