"""Batches with padding, and a way to see which graphs a dispatching remedy hands on."""

import torch
from small_models import DEVICE, VOCABULARY

from ceiling_scout.optimizer.fx.canonical import canonicalize
from ceiling_scout.optimizer.fx.checkpoints import with_real_checkpoints
from ceiling_scout.optimizer.fx.nodes import copy_of
from ceiling_scout.optimizer.hf.logging import tracing_through_warnings
from ceiling_scout.optimizer.pipeline import known_remedies


class Dispatched:
    """Calls `model.forward` through the named remedies alone, with batch and length symbolic unless `static`."""

    def __init__(self, model, *names, static=False, allowed=()):
        self.remedies = [known_remedies()[name](model) for name in names]
        for remedy in self.remedies:
            remedy.options = {"zeros": "padding" in allowed}
        self.built, self.ran, self.traces = [], [], 0
        self._static = static
        self._compiled = torch.compile(model.forward, backend=self._backend, dynamic=False if static else None)

    def __call__(self, *args, **kwargs):
        for value in () if self._static else (*args, *kwargs.values()):
            for dim in range(min(2, value.ndim) if torch.is_tensor(value) else 0):
                torch._dynamo.maybe_mark_dynamic(value, dim)
        with (
            torch._dynamo.config.patch(specialize_float=True, skip_fwd_side_effects_in_bwd_under_checkpoint=True),
            tracing_through_warnings(),
        ):
            return self._compiled(*args, **kwargs)

    def _backend(self, graph, inputs):
        self.traces += 1
        for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
            if isinstance(value, torch.nn.Parameter):
                node.meta["stored"] = value
        graph = copy_of(graph)
        canonicalize(graph)
        return self._build(graph, self.remedies)

    def _build(self, graph, remedies):
        if graph.meta.get("is_head"):
            return graph.forward
        if remedies:
            later = lambda each: self._build(each, remedies[1:])  # noqa: E731
            return remedies[0].dispatch(graph, later) or later(graph)
        self.built.append(graph)
        runnable = with_real_checkpoints(graph)

        def run(*args):
            self.ran.append((graph, args))
            return runnable(*args)

        return run

    def last_calls(self, name):
        """The nodes, with `name` in their target, of the graph that ran last."""
        graphs = [each for each in self.ran[-1][0].modules() if isinstance(each, torch.fx.GraphModule)]
        return [node for graph in graphs for node in graph.graph.nodes if name in str(node.target)]


def texts(lengths, side="right", width=None):
    lengths = torch.tensor(lengths, device=DEVICE)
    mask = (torch.arange(width or int(lengths.max()), device=DEVICE) < lengths[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape, device=DEVICE) * mask, "attention_mask": mask}
