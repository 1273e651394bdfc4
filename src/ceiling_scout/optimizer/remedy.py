"""What a remedy is: a few hooks into the one path from a model's `forward` to the code that runs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch.fx import GraphModule

from ceiling_scout.optimizer.runtime.notices import Notices

Runnable = Callable[..., Any]
Build = Callable[[GraphModule], Runnable]

WEIGHTS_MOVE = "FSDP gathers the weights at new addresses, which no CUDA graph can follow"


class Remedy:
    """One instance serves one model. The hooks are listed in the order they act."""

    name: ClassVar[str]
    needs_gpu: ClassVar[bool] = False
    repairs_tracing: ClassVar[bool] = False  # works around a Dynamo regression, so it gains nothing alone
    compiles: ClassVar[bool] = False  # generates its own code for whatever the others leave; slow, so tried last
    for_uneven_batches: ClassVar[bool] = False  # it gains nothing where shapes recur
    goes_idle: ClassVar[bool] = False  # once dropped, what it has built does nothing, so no graph is built again
    only_launches: ClassVar[bool] = False  # it changes no kernel, so it serves a graph too small for the others
    saves_memory: ClassVar[bool] = False  # so it stays unless the step is faster without it
    holds_memory: ClassVar[bool] = False  # between steps, so it must gain more than it raises the peak
    enters_checkpoints: ClassVar[bool] = False  # it adds no input or output to a graph, and draws only by torch's ops
    redraws: ClassVar[bool] = False  # draws other random numbers than eager, so a recomputation needs it too
    unfit_for_fsdp: ClassVar[str | None] = None  # why a sharded model runs without it
    precision: ClassVar[str | None] = None  # the name in `allow` without which it is not used
    price: ClassVar[str] = "it lowers precision"  # why it must be allowed
    tolerance: ClassVar[float] = 0.0  # the relative error that allowing it accepts
    advertised: ClassVar[bool] = False  # when it is not allowed, the plan says what it would gain

    num_matches = 0
    before_a_compiler = False
    is_dropped = False  # by a search, for having done nothing
    strict = False  # in a search, where a failure must be raised and not stepped around
    options: Mapping[str, Any] = MappingProxyType({})  # as in the plan
    optimizer: torch.optim.Optimizer | None = None
    one_time_s = 0.0  # spent on builds that are cached for good, which no search budget counts

    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.notices = model, Notices()

    @classmethod
    def rewrites(cls) -> bool:
        return cls.rewrite is not Remedy.rewrite

    @classmethod
    def needs_tracing(cls) -> bool:
        return cls.rewrites() or cls.build is not Remedy.build or cls.dispatch is not Remedy.dispatch

    def unsupported_reason(self) -> str | None:
        """Why this cannot work on this model or machine, if that is plain beforehand."""
        return "it needs a GPU" if self.needs_gpu and model_device(self.model).type != "cuda" else None

    def while_installed(self) -> AbstractContextManager[object]:
        """For changes outside `forward`. Entered until `undo`, and in a search once a step, so it must be quick."""
        return nullcontext()

    def wrap(self, forward: Runnable) -> Runnable:
        """Wrap the model's whole `forward`, outside anything that is traced."""
        return forward

    def around_call(self) -> AbstractContextManager[object]:
        """Entered for each call of the model's `forward`."""
        return nullcontext()

    def dispatch(self, graph: GraphModule, build: Build) -> Runnable | None:
        """Take a graph over, to choose on each call between variants or parts of it. None leaves it to the others.

        `build` sends one through the later remedies. Its nodes need example values, as Dynamo's have.
        """
        return None

    def rewrite(self, graph: GraphModule) -> None:
        """Edit a traced graph, before autograd has seen it."""

    def build(self, run: Runnable, graph: GraphModule, example_inputs: Sequence[Any]) -> Runnable:
        """Replace or wrap `run`, which is how the graph would be run without this remedy."""
        return run

    def summary(self) -> str | None:
        """What it has done to the model so far; None if it has found nothing to do."""
        raise NotImplementedError

    def obstacle(self) -> str | None:
        """Why it has done nothing, if the model had something for it to do."""
        return None

    def advice(self) -> str | None:
        """What the user should do by hand if no plan is kept, once it has acted."""
        return None

    def can_be_left_out(self) -> bool:
        """Whether a search may time the others without it, once it has acted."""
        return True

    def release(self) -> None:
        """Give back any memory held."""


def model_device(model: torch.nn.Module) -> torch.device:
    tensors = [*model.parameters(), *model.buffers()]
    fallback = "cuda" if not tensors and torch.cuda.is_initialized() else "cpu"
    return next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device(fallback))
