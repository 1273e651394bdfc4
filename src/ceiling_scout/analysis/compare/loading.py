"""A run is a saved report, a trace, or a folder of ranks' traces."""

import os
import re
from pathlib import Path

from ceiling_scout.analysis.distributed import report_trace
from ceiling_scout.analysis.settings import Settings
from ceiling_scout.hardware.gpus import Gpu
from ceiling_scout.schema.report import REPORT_SCHEMA, Report
from ceiling_scout.schema.stored import load
from ceiling_scout.utils.errors import ScoutError
from ceiling_scout.utils.files import first_bytes

HEAD_BYTES = 4096
_REPORT_KEY = re.compile(rb'"(schema|roofs_basis|totals|findings)"\s*:')


def load_run(path: Path, gpu: Gpu | None, settings: Settings) -> Report:
    report = _read(path, gpu, settings)
    if not report.ops and not report.totals.step_us:
        raise ScoutError(f"{path} holds no timed work, so there is nothing to compare. Record a step and try again.")
    return report


def _read(path: Path, gpu: Gpu | None, settings: Settings) -> Report:
    if os.path.isdir(path):  # noqa: PTH112  (never raises)
        from ceiling_scout.analysis.distributed.folders import report_traces

        return report_traces([path], gpu, settings, None, lambda _: None)
    if _REPORT_KEY.search(first_bytes(path, HEAD_BYTES)):
        return load(path, Report, schema=REPORT_SCHEMA, noun="report")
    return report_trace(path, gpu, settings)
