"""The one way to step aside in the backward pass, whatever the remedies have made of a graph.

The fast code keeps an autograd graph of its own, out of the engine's sight. The caller's graph gets a node for each
output, joined to those of the outputs upstream of it, and a node for each group of inputs that the same outputs reach.
So hooks and `None` gradients fall where eager has them. An ordinary backward pass runs the fast one; any other is
answered by recomputing the graph as it was traced.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ceiling_scout.compat.autograd import (
    WideFunction,
    backward_targets,
    gradient_hooks_of,
    has_gradient_hooks,
    noting_node_hooks,
)
from ceiling_scout.compat.torch import (
    current_graph_task_id,
    execution_engine,
    graph_task_keeps_graph,
    top_saved_tensors_hooks,
    versions_of,
)
from ceiling_scout.kernels.runtime.device import is_capturing
from ceiling_scout.optimizer.fx.dataflow import Dataflow
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.fingerprints import Fingerprints, by_the_end
from ceiling_scout.optimizer.runtime.lazy_logits import LazyLogits
from ceiling_scout.optimizer.runtime.notices import Notices
from ceiling_scout.optimizer.runtime.recompute import Modes, OldValues, gradients_up_to, stand_in_for
from ceiling_scout.utils.runtime import ancestors
from ceiling_scout.utils.user_code import describe_failure

RECOMPUTING: ContextVar[bool] = ContextVar("recomputing", default=False)
_GRAD_FN = operator.attrgetter("grad_fn")
_OVERWRITTEN = torch.empty(0, device="cpu")  # stands for an input whose old value is kept elsewhere


class CannotServe(RuntimeError):
    """Raised by a fast backward pass that is not the one it was made for. The message ends "..., since <message>"."""


@dataclass
class Shortcut:
    """A way for fast code to hand over gradients without the engine, which takes microseconds for each.

    Its node takes `anchor` as an input, so that the engine runs it, and adds to `grads`.
    """

    places: dict[int, int]  # of the call's trained inputs, by their id
    anchor: Tensor
    is_taken: bool = False
    is_over: bool = False  # the fast backward pass has been everywhere that it can go
    grads: list[tuple[int, Tensor | None]] = field(default_factory=list)


SHORTCUT: ContextVar[Shortcut | None] = ContextVar("shortcut", default=None)


def watch_for_backward() -> Callable[[], bool]:
    """Within fast code. The result says whether this call's fast backward pass may be yet to come."""
    ours = weakref.ref(shortcut) if (shortcut := SHORTCUT.get()) else lambda: None
    return lambda: (alive := ours()) is not None and not alive.is_over


@dataclass
class Fallback:
    fast: Runnable
    plain: Runnable
    flow: Dataflow
    stored: Sequence[bool]  # whether each input is a weight or a buffer
    redrawn: Runnable  # as plain as can be, while it draws the fast code's random numbers
    notices: Notices
    is_strict: Callable[[], bool]

    def __post_init__(self) -> None:
        self._writes_to_trained = not set(self.flow.written).isdisjoint(self.flow.trained)
        unwritten = [index for index in self.flow.tensors if index not in self.flow.written]
        self.fingerprints = Fingerprints(
            [index for index in unwritten if self.stored[index]],
            [index for index in unwritten if not self.stored[index]],
        )
        self.groups: dict[frozenset[int], list[int]] = {}  # of inputs, by the outputs whose gradient reaches them
        for index in self.flow.trained:
            reaching = frozenset(place for place, output in self.flow.outputs.items() if index in output.trains)
            self.groups.setdefault(reaching, []).append(index)

    def __call__(self, *args: Any) -> Any:
        if not self.flow.trained or not (torch.is_grad_enabled() or self.flow.switches_grad_on):
            return self.fast(*args)
        if self._writes_to_trained or top_saved_tensors_hooks(False):
            reason = (
                "it writes to an input that needs a gradient"
                if self._writes_to_trained
                else "activations are checkpointed or offloaded around it"
            )
            self.notices.step_aside("A part of the model runs", reason)
            return self.plain(*args)
        call = _Call(self, args)
        entered = SHORTCUT.set(call.shortcut)
        try:
            with by_the_end(call.take_fingerprints):
                results = self.fast(*call.on_leaves)
        finally:
            SHORTCUT.reset(entered)
        with torch.enable_grad():
            return _attached(call, results)


class _Call:
    """What is needed to differentiate one call. Its outputs' nodes hold it, until a backward pass uses them up."""

    def __init__(self, graph: Fallback, args: Sequence[Any]) -> None:
        self.graph, self.args, self.on_leaves = graph, list(args), list(args)
        flow = graph.flow
        self._leaves = list(map(args.__getitem__, flow.trained))
        # A plain weight serves as it is: asking for its gradient adds nothing to `.grad`.
        if any(map(_GRAD_FN, self._leaves)) or any(map(has_gradient_hooks, self._leaves)):
            for place, (index, each) in enumerate(zip(flow.trained, self._leaves, strict=True)):
                if each.grad_fn is not None or has_gradient_hooks(each):
                    self.on_leaves[index] = self._leaves[place] = each.detach().requires_grad_()
        self._overwritten = OldValues({index: args[index] for index in flow.written}) if flow.written else None
        for index in flow.written:
            self.args[index] = _OVERWRITTEN
        self.trained, self._versions = flow.trained, self._versions_now()
        self.device = args[flow.trained[-1]].device
        self._modes = Modes(self.device, is_random=flow.is_random)
        self._spent: set[int] = set()  # inputs that the fast backward pass has been to
        self._fingerprints: list[tuple[Sequence[int], Tensor]] = []
        anchor = torch.empty(0, dtype=torch.float32, device=self.device, requires_grad=True)
        self.shortcut = Shortcut(dict(zip(map(id, self._leaves), itertools.count())), anchor)

    def _versions_now(self) -> list[int]:
        return versions_of(list(map(self.args.__getitem__, self.graph.flow.tensors)))

    def take_fingerprints(self) -> None:
        if not is_capturing():  # where nothing could be compared
            self._fingerprints = self.graph.fingerprints(self.args)

    def _has_changed(self, read: set[int]) -> bool:
        versions = zip(self.graph.flow.tensors, self._versions, self._versions_now(), strict=True)
        if any(index in read and then != now for index, then, now in versions):
            return True
        return bool(self._fingerprints and read & self.graph.fingerprints.changed(self.args, self._fingerprints))

    def gradients(self, seeds: Mapping[int, Tensor], roots: Mapping[int, Tensor]) -> list[Tensor | None]:
        """Of the trained inputs. `roots` are the outputs in the fast code's own autograd graph."""
        reached = set().union(*(self.graph.flow.outputs[place].trains for place in seeds))
        try:
            if reached & self._spent:
                raise CannotServe("it is a second one through the same call")
            self._spent |= reached
            self.shortcut.is_over = all(
                output.trains & self._spent for output in self.graph.flow.outputs.values() if output.trains
            )
            if any(map(has_gradient_hooks, self._leaves)):
                raise CannotServe("a weight was given a hook after the forward pass")
            return self._fast_gradients(list(roots.values()), list(seeds.values()))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if self.graph.is_strict() and not isinstance(error, CannotServe) and "inplace operation" not in str(error):
                raise
            reason = str(error) if isinstance(error, CannotServe) else f"ours failed with {describe_failure(error)}"
        return self.recomputed(seeds, [], reason)

    def _fast_gradients(self, roots: list[Tensor], seeds: list[Tensor]) -> list[Tensor | None]:
        shortcut, places = self.shortcut, self._reached_by_the_engine(roots)
        grads: list[Any] = [None] * len(self._leaves)
        try:
            wanted = [*map(self._leaves.__getitem__, places), shortcut.anchor]
            found = torch.autograd.grad(roots, wanted, seeds, allow_unused=True)
            for place, grad in (*zip(places, found, strict=False), *shortcut.grads):
                if grad is not None:
                    grads[place] = grad if grads[place] is None else grads[place] + grad
            return grads
        finally:
            shortcut.grads.clear()

    def _reached_by_the_engine(self, roots: list[Tensor]) -> Sequence[int]:
        """Where the shortcut is taken, few nodes are left, and finding their leaves is quicker than naming all."""
        if not self.shortcut.is_taken or any(type(root) is not Tensor for root in roots):
            return range(len(self._leaves))
        leaves = (getattr(node, "variable", None) for root in roots for node in ancestors(root.grad_fn))
        return sorted({self.shortcut.places[id(leaf)] for leaf in leaves if id(leaf) in self.shortcut.places})

    def recomputed(self, seeds: Mapping[int, Tensor], cuts: Sequence[int], reason: str) -> list[Tensor | None]:
        """The gradients of the trained inputs, and then of the `cuts`: outputs, at which they stop."""
        graph = self.graph
        graph.notices.step_aside("A backward pass runs", reason)
        read = set().union(*(graph.flow.outputs[place].reads for place in seeds))
        if self._has_changed(read):
            raise RuntimeError(
                f"This backward pass must recompute the model's forward pass, since {reason}. But a weight or an input "
                "has been modified by an inplace operation since. Modify it afterwards, or call plan.undo() first."
            )
        args = list(self.args)
        for index, before in self._overwritten.read().items() if self._overwritten else ():
            args[index] = before
        with torch.enable_grad():  # new nodes: the engine stops at them, and fires none of the user's hooks
            for index in self.trained:
                each = args[index]  # it may have been frozen since
                args[index] = each.view_as(each) if each.requires_grad else each.detach().requires_grad_()
        if not graph.flow.is_random:
            values = self._again(graph.plain, args)
        elif not cuts and not torch.is_grad_enabled():
            values = self._again(graph.fast, args)
        else:
            values = self._again(graph.redrawn, args)
            is_cut_off = any(isinstance(values[place], LazyLogits) for place in cuts)
            if is_cut_off or not all(map(_agree, values, self._again(graph.fast, args))):
                raise RuntimeError(
                    f"This backward pass must recompute the model's forward pass, since {reason}. But the plain "
                    "computation cannot repeat the plan's dropout masks. Call model.eval() or plan.undo() first."
                )
        return gradients_up_to(
            [values[place] for place in cuts],
            [values[place] for place in seeds],
            list(seeds.values()),
            [args[index] for index in self.trained],
        )

    def _again(self, run: Runnable, args: list[Any]) -> Sequence[Any]:
        written, marked = self.graph.flow.written, RECOMPUTING.set(True)
        try:
            with self._modes.again():
                return run(*(arg.clone() if index in written else arg for index, arg in enumerate(args)))
        finally:
            RECOMPUTING.reset(marked)


def _agree(one: Any, other: Any) -> bool:
    """Within rounding, even under autocast. Other dropout masks would differ by far more."""
    if type(one) is not Tensor or type(other) is not Tensor or not one.requires_grad:
        return True
    with torch.no_grad():
        return not (one.float() - other.float()).norm() > 0.05 * other.float().norm()


@dataclass
class _Pass:
    """One backward pass through one call. Outputs leave their gradients here, and inputs take theirs."""

    call: _Call
    seeds: dict[int, Tensor] = field(default_factory=dict)
    roots: dict[int, Tensor] = field(default_factory=dict)
    grads: dict[int, Tensor] = field(default_factory=dict)

    @functools.cached_property
    def targets(self) -> list[Any]:
        return backward_targets()

    def add(self, grads: Sequence[Tensor | None]) -> None:
        for index, grad in zip(self.call.trained, grads, strict=False):
            if grad is not None:
                self.grads[index] = self.grads[index] + grad if index in self.grads else grad


@dataclass
class _Upstream:
    """An output as those downstream of it see it."""

    stand_in: Tensor
    tensor: weakref.ref[Tensor]
    node: Any
    hooks: Mapping[int, Any]

    def is_observed(self, this_pass: _Pass) -> bool:
        tensor = self.tensor()
        is_target = any(self.node is target for target in this_pass.targets)
        has_hooks = bool(self.hooks) or hasattr(self.node, "has_hooks")
        return has_hooks or is_target or (tensor is not None and tensor.retains_grad)


def _attached(call: _Call, results: Sequence[Any]) -> tuple[Any, ...]:
    passes: dict[int, _Pass] = {}  # by graph task
    flow, outputs = call.graph.flow, list(results)
    tokens = {
        reaching: _Inputs.apply(passes, indices, call.device, *[call.args[index] for index in indices])
        for reaching, indices in call.graph.groups.items()
        if reaching
    }
    attached, upstream = dict[int, Tensor](), dict[int, _Upstream]()
    is_upstream = {place for output in flow.outputs.values() for place in output.upstream}
    for place, output in flow.outputs.items():
        if not results[place].requires_grad:
            continue
        if results[place] is call.on_leaves[index := next(iter(output.trains), 0)]:
            attached[id(results[place])] = call.args[index]
        same = attached.get(id(results[place]), outputs[output.alias_of] if output.alias_of != place else None)
        if same is not None:
            outputs[place] = same
            continue
        tensor = None if output.view_of is None else _view([*call.args, *outputs][output.view_of], results[place])
        if isinstance(results[place], LazyLogits):
            tensor = results[place].sliced_again(attached)
        if tensor is None:
            before = {other: upstream[other] for other in output.upstream if other in upstream}
            edges = [each.stand_in for each in before.values()]
            edges += [token for reaching, token in tokens.items() if place in reaching]
            tensor = _Output.apply(passes, call, place, [results[place]], before, *edges)
            if tensor.grad_fn is not None:
                is_lazy = isinstance(results[place], LazyLogits)
                tensor.grad_fn.root = results[place] if is_lazy else stand_in_for(results[place])
        outputs[place] = attached[id(results[place])] = tensor
        if place in is_upstream and tensor.requires_grad:
            upstream[place] = _Upstream(
                stand_in_for(tensor), weakref.ref(tensor), tensor.grad_fn, gradient_hooks_of(tensor)
            )
    return tuple(outputs)


def _view(base: Tensor, like: Tensor) -> Tensor | None:
    """One that autograd knows for a view, so that a write to either is in the history of both."""
    if type(like) is not Tensor or isinstance(base, LazyLogits) or like.untyped_storage() is not base.untyped_storage():
        return None
    return base.as_strided(like.shape, like.stride(), like.storage_offset())


@noting_node_hooks
class _Output(WideFunction):
    @staticmethod
    def forward(
        ctx: Any, passes: dict[int, _Pass], call: _Call, place: int, result: list[Tensor],
        upstream: dict[int, _Upstream], *edges: Tensor,
    ) -> Tensor:  # fmt: skip
        ctx.set_materialize_grads(False)
        ctx.passes, ctx.call, ctx.place, ctx.upstream = passes, call, place, upstream
        value = result[0]
        return value.detached_unread() if isinstance(value, LazyLogits) else value.detach()

    @staticmethod
    def backward(ctx: Any, seed: Tensor | None) -> tuple[Tensor | None, ...]:
        call, root, upstream = ctx.call, ctx.root, ctx.upstream
        if not graph_task_keeps_graph():
            ctx.call = ctx.root = None
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if seed is None:
            return tuple(grads)
        if call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True in the first pass."
            )
        if (task := current_graph_task_id()) not in ctx.passes:
            ctx.passes[task] = _Pass(call)
            execution_engine.queue_callback(functools.partial(ctx.passes.pop, task))
        this_pass = ctx.passes[task]
        cuts = [place for place, each in upstream.items() if each.is_observed(this_pass)]
        if not cuts and not torch.is_grad_enabled():
            this_pass.seeds[ctx.place], this_pass.roots[ctx.place] = seed, root
            return tuple(grads)
        reason = "it asks for the gradient of an intermediate result" if cuts else "it has create_graph=True"
        found = call.recomputed({ctx.place: seed}, cuts, reason)
        this_pass.add(found)
        of_cuts = dict(zip(cuts, found[len(call.trained) :], strict=True))
        grads[5 : 5 + len(upstream)] = map(of_cuts.get, upstream)
        return tuple(grads)


class _Inputs(WideFunction):
    """The engine comes here only after every output that reaches these inputs."""

    @staticmethod
    def forward(
        ctx: Any, passes: dict[int, _Pass], indices: list[int], device: torch.device, *inputs: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.passes, ctx.indices = passes, indices
        return torch.empty(0, device=device, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        this_pass = ctx.passes.get(current_graph_task_id())
        if this_pass and this_pass.seeds:
            this_pass.add(this_pass.call.gradients(this_pass.seeds, this_pass.roots))
            this_pass.seeds, this_pass.roots = {}, {}
        grads = this_pass.grads if this_pass else {}
        return None, None, None, *[grads.pop(index, None) for index in ctx.indices]
