"""Run each expert layer of a mixture of experts as one op, and its router's top-k as another.

A loop over experts cannot be traced, so there is no graph to rewrite. Instead Dynamo is shown another `forward` for
each module that behaves as an expert layer, for the length of the model's call.
"""

import functools
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import MethodType

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from ceiling_scout.compat.modules import hook_tables
from ceiling_scout.kernels.ops.top_k_router import op as router
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.experts.layer import ExpertLayer, fused_forward, listed_experts, stacked_experts
from ceiling_scout.optimizer.experts.miniature import settings
from ceiling_scout.optimizer.experts.probe import match_experts, parts_of
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.router import TopK, match_top_k, match_weighting, part_taken
from ceiling_scout.optimizer.runtime.cudagraph import DECODE_STEP

MAX_PROBES = 12  # of one module: more mean an attribute that changes on every call

_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, ExpertLayer | None]] = weakref.WeakKeyDictionary()
_calls = Counter[nn.Module]()  # under way, of each module that has our `forward`
_LOCK = threading.Lock()


class Experts(KernelRemedy):
    name = "experts"
    repairs_tracing = True  # so it is left out last: a trial without it needs a trace of its own
    enters_checkpoints = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._probes = Counter[nn.Module]()
        self._replaces_a_loop = self._has_decoded = False

    @functools.cached_property
    def _holders(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if module is not self.model and parts_of(module)]

    @contextmanager
    def around_call(self) -> Iterator[None]:
        swapped: list[nn.Module] = []
        try:
            with _LOCK:
                swapped.extend(self._swap_in())  # one by one, since a probe may be interrupted
            self._has_decoded |= DECODE_STEP.get() is not None
            self.num_matches = max(self.num_matches, len(swapped))
            yield
        finally:
            with _LOCK:
                _calls.subtract(swapped)
                for module in (module for module in swapped if not _calls[module]):
                    del _calls[module], vars(module)["forward"]

    def _swap_in(self) -> Iterator[nn.Module]:
        """Each is looked at again on every call, since a hook or a setting may have changed what it does."""
        verdicts, known = _verdicts.setdefault(self.model, {}), dict[int, Hashable]()
        for module in self._holders:
            if not _calls[module]:
                if any(hook_tables(part) for part in module.modules() if part is not module):
                    continue
                if (key := settings(module, known)) not in verdicts:
                    if self._probes[module] >= MAX_PROBES:
                        continue
                    self._probes[module] += 1
                    verdicts[key] = match_experts(module)
                if not (layer := verdicts[key]):
                    continue
                self._replaces_a_loop |= layer.syncs
                vars(module)["forward"] = MethodType(fused_forward(layer), module)
            _calls[module] += 1
            yield module

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        layers = [node for node in graph.graph.nodes if node.target in (stacked_experts, listed_experts)]
        for choices in dict.fromkeys(layer.args[1] for layer in layers):
            if isinstance(choices, Node) and part_taken(choices) == 1:
                top_k = match_top_k(choices.all_input_nodes[0])
                if top_k and _is_ours(top_k):
                    _replace(top_k)
        for layer in layers:  # a loop keeps only the rows that it has gathered, so the model may write to these
            for place, kept in enumerate(layer.args[:3]):
                if isinstance(kept, Node) and not can_keep_for_backward(kept, layer):
                    with inserting_for(layer):
                        layer.update_arg(place, fx.call(graph, "clone", kept))

    def can_be_left_out(self) -> bool:
        """Dynamo would go on using a loop's broken traces, and tracing a generation or compiling again is slow."""
        return not (self._replaces_a_loop or self._has_decoded or self.before_a_compiler)

    def summary(self) -> str | None:
        return f"our grouped GEMMs run {self.num_matches} layers of experts" if self.num_matches else None


@graph_op
def route_tokens(
    scores: Tensor, top_k: int, softmax: bool, normalize: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return router.top_k_router(scores.detach(), top_k, softmax, normalize, dtype)


def _is_ours(top_k: TopK) -> bool:
    count = fx.shape(top_k.scores)[-1]
    fits = isinstance(count, int) and count <= router.MAX_EXPERTS and top_k.k <= router.MAX_TOP_K
    return fits and can_launch(fx.example(top_k.scores))


def _replace(top_k: TopK) -> None:
    """In training only the choices come from the kernel, and autograd sees their scores gathered."""
    graph, scores = top_k.node.graph, top_k.scores
    weighting = None if fx.example(scores).requires_grad else match_weighting(top_k)
    source, softmax, normalizes, _ = weighting or (scores, False, False, None)
    olds = weighting.nodes[-1:] if weighting else top_k.values
    with inserting_for(scores, before=top_k.node):
        dtype = fx.example(olds[0] if olds else scores).dtype
        both = fx.call(graph, route_tokens, source, top_k.k, softmax, normalizes, dtype)
        choices = fx.call(graph, operator.getitem, both, 1)
        if weighting:
            weights = fx.call(graph, operator.getitem, both, 0)
        else:
            weights = fx.call(graph, torch.gather, scores, -1, choices)
    for new, old in [*((weights, each) for each in olds), *((choices, each) for each in top_k.indices)]:
        new.meta["example_value"] = fx.example(old)
        old.replace_all_uses_with(new)
    fx.remove([top_k.node, *top_k.indices, *(weighting.nodes if weighting else olds)])


REMEDY = Experts
