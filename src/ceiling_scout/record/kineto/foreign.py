"""Say what a file is when it is no profiler trace, and how to record one."""

import re
from pathlib import Path

from ceiling_scout.utils.errors import ScoutError

HOW_TO_RECORD = (
    "Record one with `with torch.profiler.profile(record_shapes=True) as prof: step()` and "
    '`prof.export_chrome_trace("trace.json")`, or skip the file: ceiling-scout run SCRIPT.'
)
_EXPORT_CSV = "Give the table that `ncu --import FILE --csv --page raw` prints."
SAVED_RESULT = rb'\s*\{\s*"schema"\s*:\s*\d'
_UNPACK = "Unpack it and give the .json or .json.gz files inside."

# What the first bytes look like, the endings that such files have, what it is, and what to do.
_KINDS = (
    (rb"NVIDIA Tegra Profiler", ".nsys-rep .qdrep .qdstrm", "an Nsight Systems report", HOW_TO_RECORD),
    (rb"NVR\0", ".ncu-rep .nsight-cuprof-report", "an Nsight Compute report", _EXPORT_CSV),
    (rb"SQLite format 3", "", "an SQLite database, such as Nsight Systems, nvprof and rocprof export", HOW_TO_RECORD),
    (rb"PK\x03\x04", "", "a zip archive or a PyTorch checkpoint", _UNPACK),
    (rb".{257}ustar", "", "a tar archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd|BZh\d|\xfd7zXZ|\x1f\x8b", "", "compressed twice, or with something other than gzip", _UNPACK),
    (rb"\x80[\x02-\x05]", "", "a Python pickle, such as a PyTorch memory snapshot", HOW_TO_RECORD),
    (rb"version https://git-lfs", "", "a Git LFS pointer", "Fetch the file itself with: git lfs pull"),
    (None, ".pftrace .perfetto-trace", "a Perfetto protobuf trace", HOW_TO_RECORD),
    (None, ".xplane.pb", "an XLA or TensorFlow profile", HOW_TO_RECORD),
    (rb"(?i:\s*<(!doctype|html))", "", "a web page", "If it was a download, fetch the raw file instead."),
    (rb'\s*\{\s*"schema"\s*:\s*"[^{]*"nodes"', "", "a PyTorch execution trace, which has no times", HOW_TO_RECORD),
    (SAVED_RESULT, "", "a saved Ceiling Scout result", "Show it with: ceiling-scout view FILE"),
    (rb"-{10}.*Self CPU", "", "the profiler's printed table", HOW_TO_RECORD),
)  # fmt: skip


def refuse_known_kinds(path: Path, first_bytes: bytes) -> None:
    is_json = first_bytes.lstrip().startswith((b"{", b"["))  # then its name is beside the point
    for pattern, endings, kind, way_out in _KINDS:
        named_so = not is_json and path.name.lower().endswith(tuple(endings.split()))
        if named_so or (pattern and re.match(pattern, first_bytes, re.DOTALL)):
            raise not_a_trace(path, kind, way_out)


def not_a_trace(path: Path, kind: str, way_out: str = HOW_TO_RECORD) -> ScoutError:
    return ScoutError(f"{path} is not a PyTorch profiler trace: it is {kind}. {way_out}")
