"""In inference on few tokens, where reading the weights is the cost, run linear layers on INT4 copies of them."""

from contextlib import AbstractContextManager

from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.compat.torch import FOR_CACHED_WEIGHTS, require_symbols
from ceiling_scout.kernels.ops.weight_only import op as weight_only
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.passes._quantize_linear import QuantizedLinears
from ceiling_scout.optimizer.runtime import calibration
from ceiling_scout.optimizer.runtime.cudagraph import DECODE_STEP
from ceiling_scout.optimizer.runtime.stand_ins import is_batch_of_one


class Int4(QuantizedLinears):
    name = "int4"
    precision = "int4"
    tolerance = 0.5

    format = "int4"
    max_tokens = weight_only.MAX_FUSED_TOKENS  # with more, the 16-bit weights are about as fast, and exact
    is_supported = weight_only.is_supported

    def while_installed(self) -> AbstractContextManager[object]:
        calibration.calibrate(self.model)
        return super().while_installed()

    def rewrite(self, graph: GraphModule) -> None:
        """A prompt in `generate` would gain little, and each new length might wait for a kernel to compile."""
        if DECODE_STEP.get() or is_batch_of_one() is None:
            super().rewrite(graph)

    def importance_for(self, weight: Node) -> Tensor | None:
        return calibration.importance_for(self.model, fx.stored_tensor(weight))


require_symbols(*FOR_CACHED_WEIGHTS)
REMEDY = Int4
