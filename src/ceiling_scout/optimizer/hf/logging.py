"""transformers logs a warning as it picks a default loss, or drops the cache for checkpointing, which ends the trace.

So the trace skips such lines, whatever the remedies: Dynamo would go on using a parted trace for later trials.
"""

import sys
from contextlib import AbstractContextManager, nullcontext

from ceiling_scout.compat.dynamo import skipping_calls_to


def tracing_through_warnings() -> AbstractContextManager[object]:
    logging = sys.modules.get("transformers.utils.logging")
    return skipping_calls_to(logging.warning_once) if logging else nullcontext()
