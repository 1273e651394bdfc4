"""What we need of Dynamo beyond `torch.compile`: settings that hold only while it traces, and a say in when it does."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.convert_frame import compile_lock as compile_lock
from torch._dynamo.pgo import CodeId, get_code_state
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ceiling_scout.compat.torch import resolve, tag_activation_checkpoint, tree_leaves
from ceiling_scout.utils.runtime import patch_attr

shape_config = resolve("torch.fx.experimental._config")
CompileError = torch._dynamo.exc.TorchDynamoException
# Entered with a frame that had no fitting trace, and whether another thread has made one since, which may fit.
# It yields whether to trace the frame, or else to run it as written.
AroundTrace = Callable[[Any, bool], AbstractContextManager[bool]]

_SETTINGS = {
    "recompile_limit": 256,  # per function, so all models of a class share it; each has a limit of its own
    "accumulated_recompile_limit": 1024,
    "skip_nnmodule_hook_guards": False,  # else a hook added later would never run
    # Else a weight is not looked at again while its module holds it, though it is frozen, thawed or cast.
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "optimize_ddp": False,  # else it cuts the graph up
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # else setting any attribute there ends the trace
    "fake_tensor_cache_enabled": False,  # with symbolic sizes it costs more than it saves
    "specialize_float": True,  # else a changed dropout rate becomes a CPU tensor, which no CUDA graph takes
    "use_numpy_random_stream": True,  # else np.random draws from torch's generator
}
_TRIES_DATA_DEPENDENT_SIZES = ContextVar("tries_data_dependent_sizes", default=False)


def compile_with(function: Callable[..., Any], backend: Any, around: AroundTrace, *, fullgraph: bool = False) -> Any:
    """`torch.compile`, with nothing patched on the calls that trace nothing."""
    context: Any = torch._dynamo.optimize(backend, nopython=fullgraph)
    if callable(getattr(context, "callback", None)):  # not if the environment has switched Dynamo off
        context.callback = _FrameCallback(context.callback, around)
    compiled = context(function)
    context.fullgraph = False  # its tracing still is; else each call counts frames in a counter that threads share
    return compiled


class _FrameCallback:
    def __init__(self, convert: Any, around: AroundTrace) -> None:
        self._torchdynamo_orig_backend, self._around, self.hooks = convert, around, convert.hooks
        self._finished = 0

    def __call__(self, frame: Any, *rest: Any) -> Any:
        finished = self._finished  # Dynamo does not look in its cache again after waiting for the lock
        with compile_lock, self._around(frame, self._finished != finished) as is_wanted:
            if not is_wanted:
                return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)
            converted = self._convert(frame, *rest)
            self._finished += converted.guarded_code is not None
            return converted

    def _convert(self, frame: Any, *rest: Any) -> Any:
        # Sizes that happen to be equal in the first batch must not be taken for one.
        with torch._dynamo.config.patch(_SETTINGS), shape_config.patch(use_duck_shape=False):
            if _TRIES_DATA_DEPENDENT_SIZES.get():
                settings = {"capture_dynamic_output_shape_ops": True, "suppress_errors": False}
                with suppress(CompileError, GuardOnDataDependentSymNode), torch._dynamo.config.patch(settings):
                    return self._torchdynamo_orig_backend(frame, *rest)
            return self._torchdynamo_orig_backend(frame, *rest)


def running_fake_ops_through(call: Callable[..., Any]) -> AbstractContextManager[None]:
    """`call` gets each traced op's target, arguments and keywords, and a function that runs it."""
    run_node = resolve("torch._dynamo.utils.run_node")

    def run(tracer: Any, node: torch.fx.Node, args: Any, kwargs: Any, module: Any) -> Any:
        plainly = functools.partial(run_node, tracer, node, args, kwargs, module)
        return call(node.target, args, kwargs, plainly) if node.op in ("call_function", "call_method") else plainly()

    return patch_attr(torch._dynamo.utils, "run_node", run)


def without_lru_cache_warning() -> AbstractContextManager[None]:
    """It is eight lines about a library's code, in the midst of a search's progress."""
    warn = torch._dynamo.utils.warn_once

    def warn_of_others(message: str, stacklevel: int = 1) -> None:
        if "lru_cache" not in message:
            warn(message, stacklevel + 1)

    return patch_attr(torch._dynamo.utils, "warn_once", warn_of_others)


@contextmanager
def tracing_data_dependent_sizes(is_wanted: bool) -> Iterator[None]:
    """Such as that of `x[mask]`, which is otherwise a graph break. A frame that cannot be traced so keeps its break."""
    entered = _TRIES_DATA_DEPENDENT_SIZES.set(is_wanted)
    try:
        yield
    finally:
        _TRIES_DATA_DEPENDENT_SIZES.reset(entered)


def suppressing_errors(is_wanted: bool) -> AbstractContextManager[object]:
    return torch._dynamo.config.patch(suppress_errors=is_wanted)


@contextmanager
def skipping_calls_to(log: Callable[..., None]) -> Iterator[None]:
    config = torch._dynamo.config
    with (
        config.patch(ignore_logging_functions={*config.ignore_logging_functions, log}),
        patch_attr(torch._dynamo.utils, "_get_dynamo_config_for_logging", lambda: None),  # in 2.11 it chokes on that
    ):
        yield


@contextmanager
def settling_less_than(is_false: Callable[[torch.fx.Node, float], bool]) -> Iterator[None]:
    """For one trace. Where `tensor < number` is known to be false, a branch on it is no graph break."""
    handlers = torch._dynamo.symbolic_convert.compare_op_handlers
    compare = handlers["<"]

    def less_than(translator: Any, args: Any, kwargs: Any) -> Any:
        tensor, number = args
        is_draw = tensor.is_realized() and tensor.is_tensor() and tensor.as_proxy().node.target is torch.rand
        if is_draw and number.is_python_constant() and is_false(tensor.as_proxy().node, number.as_python_constant()):
            return torch._dynamo.variables.ConstantVariable.create(False)
        return compare(translator, args, kwargs)

    handlers["<"] = less_than
    try:
        yield
    finally:
        handlers["<"] = compare


def leaving_cut_off_checkpoints() -> AbstractContextManager[None]:
    """If no argument of a reentrant checkpoint needs a gradient, its weights get none. Traced, they would."""
    trace = CheckpointHigherOrderVariable._call_function

    def needs_a_gradient(node: torch.fx.Node) -> bool:
        return any(isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(node.meta["example_value"]))

    def call_function(variable: Any, translator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_reentrant = "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant() is not False
        result = trace(variable, translator, args, kwargs)
        if is_reentrant and not any(needs_a_gradient(each.as_proxy().node) for each in args[1:] if each.is_tensor()):
            nodes = translator.output.graph.find_nodes(op="call_function", target=tag_activation_checkpoint)
            if torch.is_grad_enabled() and nodes and needs_a_gradient(nodes[-1]):
                reason = "A reentrant checkpoint has no argument that needs a gradient"
                torch._dynamo.exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])
        return result

    return patch_attr(CheckpointHigherOrderVariable, "_call_function", call_function)


def noting_untraced_checkpoints(note: Callable[[], None]) -> AbstractContextManager[None]:
    """A graph break within a checkpoint leaves all of its function untraced."""
    trace = CheckpointHigherOrderVariable._call_function

    def call_function(*args: Any) -> Any:
        try:
            return trace(*args)
        except torch._dynamo.exc.Unsupported:
            note()
            raise

    return patch_attr(CheckpointHigherOrderVariable, "_call_function", call_function)


@contextmanager
def symbolic_sizes(marks: Sequence[tuple[Tensor, Sequence[int]]]) -> Iterator[None]:
    """Have these dimensions traced as symbols. The tensors are left with no mark."""
    before = [(tensor, dict(vars(tensor))) for tensor, _ in marks]
    try:
        for tensor, dims in marks:
            for dim in dims:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        yield
    finally:
        for tensor, attributes in before:
            vars(tensor).clear()
            vars(tensor).update(attributes)


def forget_traces(code: CodeType) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)
    get_code_state().pop(CodeId.make(code), None)  # else the next model's sizes count as changes of these


def is_static_input(node: torch.fx.Node) -> bool:
    """Whether Dynamo took this input from a module, as a parameter or a buffer."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def inductor(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
    """A backend that draws eager's random numbers, so that the plain graph can recompute what it computed."""
    from torch._inductor.compile_fx import compile_fx

    with _short_op_logs():
        return compile_fx(graph, example_inputs, config_patches={"fallback_random": True})


def _short_op_logs() -> AbstractContextManager[None]:
    """On first meeting an op, torch 2.11 prints its arguments' whole history, in time exponential in their depth."""
    return patch_attr(resolve("torch._inductor.exc.OperatorIssue"), "operator_str", lambda target, *_: str(target))


class UserCompile:
    """The user's own `torch.compile` of a model, in any of its three forms, and the way to switch it off."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model: Any = model
        self._swaps: list[tuple[object, str, object]] = []
        if isinstance(model, torch._dynamo.OptimizedModule):
            self.model = model._orig_mod
            self._swaps.append((model, "forward", functools.partial(_call, self.model)))
        if getattr(self.model, "_compiled_call_impl", None):
            self._swaps.append((self.model, "_compiled_call_impl", None))
        forward = vars(self.model).get("forward")
        if forward and (plain := torch._dynamo.eval_frame.innermost_fn(forward)) is not forward:
            self._swaps.append((self.model, "forward", plain))
        self._own = [(owner, name, vars(owner)[name]) for owner, name, _ in self._swaps]

    def __bool__(self) -> bool:
        return bool(self._swaps)

    def suspended(self) -> AbstractContextManager[None]:
        return _swapped(self._swaps)

    def resumed(self) -> AbstractContextManager[None]:
        return _swapped(self._own)


def _call(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


@contextmanager
def _swapped(swaps: Sequence[tuple[object, str, object]]) -> Iterator[None]:
    before = [vars(owner).get(name) for owner, name, _ in swaps]
    for owner, name, value in swaps:
        vars(owner)[name] = value
    try:
        yield
    finally:
        for (owner, name, value), earlier in zip(swaps, before, strict=True):
            if vars(owner).get(name) is value:  # else someone has wrapped it since
                vars(owner)[name] = earlier
