"""The private parts of torch that we use, each found when first imported from here.

One that a release has moved raises `MissingSymbol`, which costs only the remedies that need it. So a module that the
core imports reads `private.name` as it runs, and each pass that depends on that name calls `require_symbols`.
"""

import operator
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ceiling_scout.utils.errors import MissingSymbol

PRIVATE = {
    # Autograd
    "current_graph_task_id": "torch._C._current_graph_task_id",
    "graph_task_keeps_graph": "torch._C._autograd._get_current_graph_task_keep_graph",
    "top_saved_tensors_hooks": "torch._C._autograd._top_saved_tensors_default_hooks",
    "execution_engine": "torch.autograd:Variable._execution_engine",
    "engine_run_backward": "torch.autograd.graph._engine_run_backward",
    "current_autograd_node": "torch._C._current_autograd_node",
    "next_sequence_nr": "torch._C._autograd._get_sequence_nr",
    # Modes and hooks
    "module_call_impl": "torch.nn:Module._call_impl",
    "jit_tracing_state": "torch._C._get_tracing_state",
    "top_functorch_interpreter": "torch._C:_functorch.peek_interpreter_stack",
    "no_dispatch": "torch.utils._mode_utils.no_dispatch",
    "DisableTorchFunction": "torch._C.DisableTorchFunction",
    "DisableTorchFunctionSubclass": "torch._C.DisableTorchFunctionSubclass",
    "TorchDispatchMode": "torch.utils._python_dispatch.TorchDispatchMode",
    "dispatch_stack_length": "torch._C._len_torch_dispatch_stack",
    "has_any_global_hook": "torch.nn.modules.module._has_any_global_hook",
    "set_grad_enabled": "torch._C._set_grad_enabled",
    "enter_autocast": "torch.amp.autocast_mode._enter_autocast",
    "exit_autocast": "torch.amp.autocast_mode._exit_autocast",
    "enabled_sdpa_backends": "torch.nn.attention._cur_sdpa_kernel_backends",
    "functorch_transforms_active": "torch._C._are_functorch_transforms_active",
    # Dynamo's variables
    "UserFunctionVariable": "torch._dynamo.variables.functions.UserFunctionVariable",
    "TensorVariable": "torch._dynamo.variables.tensor.TensorVariable",
    "VariableTracker": "torch._dynamo.variables.base.VariableTracker",
    "AttrSource": "torch._dynamo.source.AttrSource",
    "GlobalSource": "torch._dynamo.source.GlobalSource",
    "install_guard": "torch._dynamo.guards.install_guard",
    "EQUALS_MATCH": "torch._dynamo.guards:GuardBuilder.EQUALS_MATCH",
    "wrap_fx_proxy": "torch._dynamo.variables.builder.wrap_fx_proxy",
    # The profiler
    "profiler_enabled": "torch.autograd._profiler_enabled",
    "enable_record_function": "torch.autograd._enable_record_function",
    "ExperimentalConfig": "torch.profiler:_ExperimentalConfig",
    "RecordFunctionFast": "torch._C:_profiler._RecordFunctionFast",
    "EventType": "torch._C:_profiler._EventType",
    "TensorMetadata": "torch._C:_profiler._TensorMetadata",
    # Ops
    "addmm_activation": "torch._addmm_activation",
    "assert_async": "torch._assert_async",
    "scaled_mm": "torch._scaled_mm",
    "int_mm": "torch._int_mm",
    "grouped_mm": "torch:ops.aten._grouped_mm.default",
    "to_copy": "torch:ops.aten._to_copy.default",
    "local_scalar_dense": "torch:ops.aten._local_scalar_dense.default",
    "fused_sdp_choice": "torch._fused_sdp_choice",
    "sdpa_flash": "torch:ops.aten._scaled_dot_product_flash_attention",
    "sdpa_cudnn": "torch:ops.aten._scaled_dot_product_cudnn_attention",
    "sdpa_efficient": "torch:ops.aten._scaled_dot_product_efficient_attention",
    "sdpa_math": "torch:ops.aten._scaled_dot_product_attention_math",
    "softmax": "torch._softmax",
    "log_softmax": "torch._log_softmax",
    "nll_loss": "torch._C._nn.nll_loss",
    "cross_entropy_loss": "torch._C._nn.cross_entropy_loss",
    "softmax_backward": "torch._softmax_backward_data",
    "log_softmax_backward": "torch._log_softmax_backward_data",
    "flash_attention_forward": "torch:ops.aten._flash_attention_forward.default",
    "flash_attention_backward": "torch:ops.aten._flash_attention_backward.default",
    "efficient_attention_forward": "torch:ops.aten._efficient_attention_forward.default",
    "cslt_compress": "torch._cslt_compress",
    "cslt_sparse_mm": "torch._cslt_sparse_mm",
    "cslt_search": "torch._C:_cusparselt.mm_search",
    "fused_adam": "torch._fused_adam_",
    "fused_adamw": "torch._fused_adamw_",
    "fused_adagrad": "torch._fused_adagrad_",
    "fused_sgd": "torch._fused_sgd_",
    "foreach_add_": "torch._foreach_add_",
    "foreach_copy_": "torch._foreach_copy_",
    "foreach_zero_": "torch._foreach_zero_",
    "foreach_mul_": "torch._foreach_mul_",
    "flatten_dense_tensors": "torch._C._nn.flatten_dense_tensors",
    "foreach_mul": "torch._foreach_mul",
    # Tensors and memory
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "parse_to": "torch._C:_nn._parse_to",
    "storage_from_pointer": "torch._C._construct_storage_from_data_pointer",
    "clear_cublas_workspaces": "torch._C._cuda_clearCublasWorkspaces",
    "current_raw_stream": "torch._C._cuda_getCurrentRawStream",
    "current_cuda_device": "torch._C._cuda_getDevice",
    "is_stream_capturing": "torch._C._cuda_isCurrentStreamCapturing",
    "storage_address": "torch._C._storage_address",
    "storage_use_count": "torch._C._storage_Use_Count",
    "has_storage": "torch._C._has_storage",
    "empty_strided_cuda": "torch._C._dynamo.guards:_empty_strided_cuda",
    "TensorGuards": "torch._C._dynamo.guards:TensorGuards",
    # Pytrees
    "tree_flatten": "torch.utils._pytree.tree_flatten",
    "tree_leaves": "torch.utils._pytree.tree_leaves",
    "tree_map": "torch.utils._pytree.tree_map",
    "tree_map_only": "torch.utils._pytree.tree_map_only",
    "tree_unflatten": "torch.utils._pytree.tree_unflatten",
    # FX and the dispatcher
    "HigherOrderOperator": "torch._ops.HigherOrderOperator",
    "OperatorBase": "torch._ops.OperatorBase",
    "FakeTensorMode": "torch._subclasses.fake_tensor.FakeTensorMode",
    "ConstantSource": "torch._dynamo.source.ConstantSource",
    "enable_python_dispatcher": "torch._dispatch.python.enable_python_dispatcher",
    "LazyGraphModule": "torch.fx._lazy_graph_module._LazyGraphModule",
    "OpOverload": "torch._ops.OpOverload",
    "OpOverloadPacket": "torch._ops.OpOverloadPacket",
    "FakeTensor": "torch._subclasses.fake_tensor.FakeTensor",
    "is_fake": "torch._subclasses.fake_tensor.is_fake",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor.unset_fake_temporarily",
    "CompileContext": "torch._guards.CompileContext",
    "TracingContext": "torch._guards.TracingContext",
    "maybe_mark_dynamic": "torch._dynamo.maybe_mark_dynamic",
    "log_api_usage_once": "torch._C._log_api_usage_once",
    "tag_activation_checkpoint": "torch._higher_order_ops.wrap.tag_activation_checkpoint",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes.DimDynamic",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes.ShapeEnv",
    "schemas_for_operator": "torch._C._jit_get_schemas_for_operator",
    "scoped_library": "torch.library._scoped_library",
    "DispatchKey": "torch._C.DispatchKey",
    "DispatchKeySet": "torch._C.DispatchKeySet",
    "ExcludeDispatchKeyGuard": "torch._C._ExcludeDispatchKeyGuard",
    # Compilers
    "eval_frame_callback": "torch._C:_dynamo.eval_frame.get_eval_frame_callback",
    "skip_code": "torch._dynamo.eval_frame.skip_code",
    "make_fx": "torch.fx.experimental.proxy_tensor.make_fx",
    "inductor_compile": "torch._inductor:compile",
    "CachingAutotuner": "torch._inductor.runtime.triton_heuristics.CachingAutotuner",
    "cuda_load_module": "torch.cuda._utils._cuda_load_module",
}
CUDA_ONLY = {  # a build for the CPU has none of these
    "clear_cublas_workspaces", "cslt_search", "current_raw_stream", "current_cuda_device", "is_stream_capturing",
}  # fmt: skip


# What the modules that serve several remedies read as they run.
FOR_CUDA_GRAPHS = (
    "clear_cublas_workspaces", "foreach_copy_", "storage_from_pointer", "storage_address", "storage_use_count",
)  # fmt: skip
FOR_CACHED_WEIGHTS = ("TracingContext",)

storage_id: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")


def __getattr__(name: str) -> Any:
    if name not in PRIVATE:
        raise AttributeError(name)
    globals()[name] = found = resolve(PRIVATE[name])
    return found


def resolve(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise MissingSymbol("torch", torch.__version__, path) from error


def require_symbols(*names: str) -> None:
    for name in names:
        if name not in CUDA_ONLY or torch.cuda.is_available():
            resolve(PRIVATE[name])


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def version_of(tensor: Tensor) -> int:
    """Counts the writes in place. Nothing counts those to an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]  # hundreds on every step, so with no test for each
    except RuntimeError:
        return list(map(version_of, tensors))


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()
