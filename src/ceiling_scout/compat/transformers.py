"""The private parts of transformers and diffusers that we use, and our patches of them. Neither is imported sooner."""

import importlib.metadata
import inspect
import pkgutil
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ceiling_scout.utils.errors import MissingSymbol
from ceiling_scout.utils.runtime import patch_attr

PRIVATE = {
    "sample_loop": "transformers.generation:GenerationMixin._sample",
    "beam_search_loop": "transformers.generation:GenerationMixin._beam_search",
    "prefill_step": "transformers.generation:GenerationMixin._prefill",
    "kwargs_update": "transformers.generation:GenerationMixin._update_model_kwargs_for_generation",
    "get_model_conversion_mapping": "transformers.conversion_mapping:get_model_conversion_mapping",
    "WeightRenaming": "transformers.core_model_loading:WeightRenaming",
    "no_init_weights": "transformers.initialization:no_init_weights",
}
GENERATION = "transformers.generation.utils"
# A module, a class in it, and the method that serves a whole request.
REQUEST_ENTRIES = (
    (GENERATION, "GenerationMixin", "generate"),
    ("diffusers.pipelines.pipeline_utils", "DiffusionPipeline", "__call__"),
)
TOKENS_TO_TENSORS = ("transformers.tokenization_utils_base", "BatchEncoding", "convert_to_tensors")
SAMPLE_LOOP = "_sample"  # greedy decoding too
KWARGS_UPDATE = "_update_model_kwargs_for_generation"
# What calls the encoder, before and after its renaming. Without either, the encoder runs as written.
ENCODING = ("_prepare_encoder_decoder_kwargs_for_generation", "_prepare_text_encoder_decoder_kwargs_for_generation")
_LOOPS = (SAMPLE_LOOP, "_beam_search", *ENCODING)
_OUTPUT_CAPTURING = "transformers.utils.output_capturing"
_HAS_CAPTURING_HOOKS = "_output_capturing_hooks_installed"

Loop = Callable[..., Any]


def __getattr__(name: str) -> Any:
    if name not in PRIVATE:
        raise AttributeError(name)
    return resolve(PRIVATE[name])


def resolve(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise MissingSymbol("transformers", importlib.metadata.version("transformers"), path) from error


def require_generation_loops() -> None:
    for name in ("sample_loop", "beam_search_loop", "prefill_step", "kwargs_update"):
        resolve(PRIVATE[name])


class LoopPatch:
    """`generate` looks its decoding loop and its call of the encoder up on the class, so that is where ours go."""

    def __init__(self, wrap: Callable[[Loop, str], Loop]) -> None:
        self._wrap, self._mixin = wrap, resolve("transformers.generation:GenerationMixin")
        self._patched: dict[str, tuple[Loop, Loop]] = {}  # ours, and the loop that it replaced

    def install(self) -> None:
        for name in (set(_LOOPS) & set(vars(self._mixin))) - set(self._patched):
            loop = getattr(self._mixin, name)
            self._patched[name] = self._wrap(loop, name), loop
            setattr(self._mixin, name, self._patched[name][0])

    def remove(self) -> None:
        for name, (ours, loop) in list(self._patched.items()):
            if getattr(self._mixin, name) is ours:  # else someone has wrapped it since
                setattr(self._mixin, name, loop)
                del self._patched[name]


def generate_wrapped(wrap: Callable[[Loop], Loop]) -> AbstractContextManager[None]:
    mixin = sys.modules[GENERATION].GenerationMixin
    return patch_attr(mixin, "generate", wrap(mixin.generate))


def wrap_for_good(module: str, name: str, method: str, wrap: Callable[[Loop], Loop]) -> None:
    """A method, such as one of REQUEST_ENTRIES: in its class, and in each later subclass that has its own."""
    base = getattr(sys.modules[module], name)

    def wrap_in(cls: type) -> None:
        if callable(plain := vars(cls).get(method)):
            setattr(cls, method, wrap(plain))

    def on_subclass(cls: type, /, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)
        wrap_in(cls)

    wrap_in(base)
    if "__init_subclass__" not in vars(base):
        base.__init_subclass__ = classmethod(on_subclass)


def attention_replaced(attention: Callable[..., Any]) -> AbstractContextManager[None]:
    """In every model that looks its attention function up by name."""
    interface = resolve("transformers.modeling_utils:AttentionInterface")
    return patch_attr(interface, "get_interface", lambda *_, **__: attention)


def constructor_from_config(model_class: Any) -> Callable[..., Any]:
    return model_class._from_config


def is_checkpointable_diffuser(model: Any) -> bool:
    return hasattr(model, "enable_gradient_checkpointing") and model._supports_gradient_checkpointing


def prefill(model: Any, input_ids: Any, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    return model._prefill(input_ids, generation_config, model_kwargs)


def next_model_kwargs(model: Any, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    return model._update_model_kwargs_for_generation(
        outputs, model_kwargs, is_encoder_decoder=model.config.is_encoder_decoder
    )


def only_counts_positions(prepare: Any) -> bool:
    """Whether this `prepare_inputs_for_generation` is the usual one, but for taking positions from the mask."""
    return getattr(prepare, "__module__", "") == "transformers.models.whisper.modeling_whisper"


def pad_token_of(generation_config: Any) -> Any:
    """A tensor, or None."""
    return generation_config._pad_token_tensor


def is_users_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def takes_static_cache(model: Any) -> bool:
    """Layers with both attention and a scan say no only because transformers once had no static cache for them."""
    return getattr(model, "_can_compile_fullgraph", False) or "hybrid" in (
        getattr(getattr(model, "config", None), "layer_types", None) or ()
    )


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def is_output_capturing_hook(hook: object) -> bool:
    """transformers' own, which is idle unless the call asks for hidden states or attention weights."""
    return getattr(hook, "__module__", "") == _OUTPUT_CAPTURING


def captured_outputs(model: Any) -> list[str]:
    """Those for which its own `forward` adds hooks. A model around it may list them too, and reach a layer twice."""

    def captures(function: Any) -> bool:
        return getattr(function, "__globals__", {}).get("__name__") == _OUTPUT_CAPTURING

    forward = inspect.unwrap(type(model).forward, stop=captures)
    return list(getattr(model, "can_record_outputs", ())) if captures(forward) else []


def add_output_capturing_hooks(model: Any) -> None:
    if not any(vars(module).get(_HAS_CAPTURING_HOOKS) for module in model.modules()):  # a part would get them twice
        resolve(f"{_OUTPUT_CAPTURING}:maybe_install_capturing_hooks")(model)


def note_output_capturing_hooks(model: Any) -> Callable[[], None]:
    """transformers adds them in the first call that needs them. The result puts the very same ones back."""
    found = [
        (module, {key: hook for key, hook in module._forward_hooks.items() if is_output_capturing_hook(hook)})
        for module in model.modules()
    ]
    flagged = [module for module in model.modules() if vars(module).get(_HAS_CAPTURING_HOOKS)]

    def put_back() -> None:
        for module, hooks in found:
            module._forward_hooks.update(hooks)
        for module in flagged:
            setattr(module, _HAS_CAPTURING_HOOKS, True)

    return put_back


def is_input_gradient_hook(hook: object) -> bool:
    return getattr(hook, "__qualname__", "").endswith("enable_input_require_grads.<locals>.make_inputs_require_grads")


def checkpoint_options(module: Any) -> dict[str, Any]:
    """What the module passes to `torch.utils.checkpoint`; empty if it checkpoints nothing."""
    own = vars(module)
    return getattr(own.get("_gradient_checkpointing_func"), "keywords", {}) if own.get("gradient_checkpointing") else {}
