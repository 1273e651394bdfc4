"""In transformers' `generate`, keep the cache at fixed addresses and replay each token's step as one CUDA graph."""

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule

from ceiling_scout.compat.torch import FOR_CUDA_GRAPHS, require_symbols
from ceiling_scout.compat.transformers import require_generation_loops, takes_static_cache
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.hf.dependent_launches import launch_as_dependents
from ceiling_scout.optimizer.hf.early_reads import allow_early_reads
from ceiling_scout.optimizer.hf.other_batches import compile_for_other_batches
from ceiling_scout.optimizer.hf.prologue import fuse_prologue
from ceiling_scout.optimizer.remedy import WEIGHTS_MOVE, Remedy, Runnable, model_device
from ceiling_scout.optimizer.runtime.cudagraph import DECODE_STEP, why_not_capturable
from ceiling_scout.utils.errors import MissingSymbol

if TYPE_CHECKING:
    from ceiling_scout.optimizer.hf.decoder import Decoder


class StaticCache(Remedy):
    name = "static-cache"
    goes_idle = True
    unfit_for_fsdp = WEIGHTS_MOVE

    decoder: "Decoder | None" = None

    def unsupported_reason(self) -> str | None:
        if not hasattr(self.model, "generate") or not hasattr(self.model, "generation_config"):
            return "the model has no generate() from transformers"
        if not takes_static_cache(self.model):
            return "it needs a decoder that takes a static cache"
        return why_not_capturable(model_device(self.model)) or _missing_symbol()

    def while_installed(self) -> AbstractContextManager[object]:
        from ceiling_scout.optimizer.hf.decoder import Decoder  # these import transformers
        from ceiling_scout.optimizer.hf.generate import decoding_with

        self.decoder = self.decoder or Decoder(self.model, self._forward, self.notices)
        return decoding_with(self.decoder)

    def wrap(self, forward: Runnable) -> Runnable:
        self._forward = forward

        def decoding_forward(*args: Any, **inputs: Any) -> Any:
            return self.decoder.forward(*args, **inputs) if self.decoder else forward(*args, **inputs)

        return decoding_forward

    @classmethod
    def rewrites(cls) -> bool:
        return False  # that is the least of it, so a search must not drop it with the rewrites

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        if DECODE_STEP.get():
            fuse_prologue(graph)
            if not self.before_a_compiler:
                allow_early_reads(graph)
                launch_as_dependents(graph)

    def build(self, run: Runnable, graph: GraphModule, example_inputs: Sequence[Any]) -> Runnable:
        cold = [graph] if DECODE_STEP.get() and not self.before_a_compiler else []

        def run_graph(*args: Any) -> Any:
            if not (step := DECODE_STEP.get()):
                return run(*args)
            if cold:
                compile_for_other_batches(cold.pop(), run, args, step.buffers.position)
            return step.run_graph(run, args)

        return run_graph

    def summary(self) -> str | None:
        if self.decoder and self.decoder.steps_taken:
            return "generate() decodes over a static cache, replaying one CUDA graph for each token"
        return None

    def release(self) -> None:
        if self.decoder:
            self.decoder.release()


def _missing_symbol() -> str | None:
    """Not looked up on import, which would load transformers for every model."""
    try:
        require_generation_loops()
        importlib.import_module("ceiling_scout.optimizer.hf.generate")
    except MissingSymbol as missing:
        return missing.reason
    except ImportError as error:
        return f"this release of transformers is not supported: {error}"
    return None


require_symbols(*FOR_CUDA_GRAPHS)
REMEDY = StaticCache
