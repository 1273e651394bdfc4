"""An encoder-decoder's new KV cache deep-copies the model's config, which ends the trace ahead of the decoder.

So the trace takes a copy that is made once, and is guarded on the config's values.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ceiling_scout.compat.dynamo_calls import TracedCall, intercepting_calls
from ceiling_scout.utils.errors import MissingSymbol


def tracing_through_text_config() -> AbstractContextManager[object]:
    if not (base := getattr(sys.modules.get("transformers.configuration_utils"), "PreTrainedConfig", None)):
        return nullcontext()

    def intercept(call: TracedCall) -> Any:
        # A cache only reads the copy.
        if call.function is not base.get_text_config or not call.is_called_from("cache_utils.py"):
            return None
        config = call.value_of("self")
        if not getattr(config, "is_encoder_decoder", False) or not call.guard_attributes("self"):
            return None
        options = call.constants(but="self")
        return None if options is None else call.as_constant(config.get_text_config(**options))

    try:
        return intercepting_calls(intercept)
    except MissingSymbol:
        return nullcontext()
