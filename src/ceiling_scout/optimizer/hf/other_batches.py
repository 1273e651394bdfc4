"""Our kernels take a second each to compile, and differ with the number of rows. No new batch size should wait."""

import contextvars
import functools
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.dataflow import is_random, written_inputs
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.recompute import Modes
from ceiling_scout.optimizer.runtime.stand_ins import REQUEST, with_others

BATCHES = (1, 16, 32, 64)
LENGTH = 256
_LOG = logging.getLogger(__name__)
WARMED_ON = ("cuda",)


def compile_for_other_batches(graph: GraphModule, run: Runnable, args: Sequence[Any], position: Tensor) -> None:
    """Run a decode step on zeros at each size, side by side. It must be the whole step, and change only its cache."""
    request, nodes = REQUEST.get(), graph.graph.nodes
    if not (request and request.stand_ins and position.device.type in WARMED_ON and any(map(fx.is_our_op, nodes))):
        return
    varying = request.stand_ins.varying
    if any(map(is_random, nodes)) or not all(id(args[index]) in varying for index in written_inputs(graph)):
        return
    modes, stream = Modes(position.device, is_random=False), position.is_cuda and torch.cuda.current_stream()

    def step(batch: int) -> None:
        zeros = functools.cache(functools.partial(torch.zeros, device=position.device))  # the layers share one cache
        try:
            with modes.again(), torch.cuda.StreamContext(stream or None):
                scratch = {id(position): torch.zeros_like(position)}
                for arg in (arg for arg in args if id(arg) in varying):
                    sizes = dict(zip(varying[id(arg)], (batch, LENGTH), strict=False))
                    shape = tuple(sizes.get(dim, size) for dim, size in enumerate(arg.shape))
                    scratch[id(arg)] = zeros(shape, dtype=arg.dtype)
                run(*with_others(graph, args, scratch))
        except Exception as error:  # such as too little memory; that size then compiles when it comes
            _LOG.info("No step could be run at a batch of %d: %r", batch, error)

    with ThreadPoolExecutor(len(BATCHES) if position.is_cuda else 1) as pool:
        for batch in BATCHES:
            pool.submit(contextvars.copy_context().run, step, batch)
