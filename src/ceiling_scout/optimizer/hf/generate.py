"""Takes over the loops within transformers' `generate`, for the models that have a `Decoder`.

`generate` looks its loop up on the class. So while any model has one, the class has our loops, which pass all other
models on. Nothing is set on the model: its copies are plain, and wrappers around its `generate` keep their place.
"""

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.generation import GenerationMixin

from ceiling_scout.compat.transformers import ENCODING, SAMPLE_LOOP, LoopPatch, is_users_cache
from ceiling_scout.optimizer.hf.decode_loop import can_decode, decode, is_users_code
from ceiling_scout.optimizer.hf.decode_step import CACHE, GENERATING
from ceiling_scout.optimizer.hf.decoder import Decoder
from ceiling_scout.optimizer.hf.sampling import has_users_rule
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.cudagraph import GRAPH_LOCK

_decoders: weakref.WeakValueDictionary[int, Decoder] = weakref.WeakValueDictionary()  # by the id of its model
_lock = threading.RLock()


@contextmanager
def decoding_with(decoder: Decoder) -> Iterator[None]:
    with _lock:
        _decoders[key := id(decoder.model)] = decoder
        _loops.install()
    try:
        yield
    finally:
        with _lock:
            if _decoders.get(key) is decoder:
                del _decoders[key]
            if not _decoders:
                _loops.remove()


def _in_place_of(method: Runnable, name: str) -> Runnable:
    return functools.wraps(method)(_planned_encoding(method) if name in ENCODING else _planned_loop(method, name))


def _planned_loop(loop: Runnable, name: str) -> Runnable:
    is_stock = loop.__module__ == GenerationMixin.__module__

    def planned_loop(model: Any, *args: Any, **options: Any) -> Any:
        with _counted():
            if (decoder := _decoders.get(id(model))) is None or len(args) != 1:
                return loop(model, *args, **options)
            is_watched = decoder.has_hooks(look_again=True) or decoder.is_training or not is_stock
            cache, max_length = options.get(CACHE), options["stopping_criteria"].max_length or 0
            config, has_foreign_code = options["generation_config"], _has_foreign_code(options)
            keeps_cache = is_watched or is_users_cache(cache) or config.return_dict_in_generate
            may_change = is_watched or (has_foreign_code and has_users_rule(options["logits_processor"], config))
            with decoder.serving(cache, max_length, has_foreign_code, keeps_cache) as is_served:
                if is_served and name == SAMPLE_LOOP and not may_change and can_decode(model, args[0], options):
                    return decode(decoder, args[0], **options)
                return loop(model, *args, **options)

    return planned_loop


def _planned_encoding(encoding: Runnable) -> Runnable:
    def planned_encoding(model: Any, *args: Any, **options: Any) -> Any:
        with _counted():
            decoder = None if hasattr(model, "hf_device_map") else _decoders.get(id(model))
            return encoding(_WithPlannedEncoder(decoder) if decoder else model, *args, **options)

    return planned_encoding


class _WithPlannedEncoder:
    """The model, but for its encoder. `generate` calls that directly, which would pass the plan by."""

    def __init__(self, decoder: Decoder) -> None:
        self._planned = decoder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._planned.model, name)

    def get_encoder(self) -> Runnable:
        encoder: Any = functools.partial(self._planned.encode)
        encoder.forward = self._planned.model.get_encoder().forward  # for its signature
        return encoder


_loops = LoopPatch(_in_place_of)


@contextmanager
def _counted() -> Iterator[None]:
    with GRAPH_LOCK:  # so it waits for a capture to end
        GENERATING.append(thread := threading.get_ident())
    try:
        yield
    finally:
        GENERATING.remove(thread)


def _has_foreign_code(options: dict[str, Any]) -> bool:
    called = [*options["logits_processor"], *options["stopping_criteria"], options.get("streamer")]
    return any(map(is_users_code, called))
