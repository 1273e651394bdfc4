"""Time the whole `trace` command against `json.loads` and HolisticTraceAnalysis, each in a process of its own.

    python benchmarks/trace.py --hta-python /path/to/venv/bin/python

Large traces are made by repeating our recorded ones, with times, ids and step numbers moved on for each copy.
The results go to benchmarks/results/trace.json, and their table into docs/speed.md.
"""

import argparse
import gzip
import itertools
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results/trace.json"
DOCS = ROOT / "docs/speed.md"
MB = 10**6

BARE = "made up, bare events"
# With stacks and memory events; with shapes; with neither; and the most kernels for the bytes.
SOURCES = ("llama_train_3steps_stack", "gpt2_train", "llama_train_no_shapes", BARE)

JSON_LOADS = "import json, sys; json.loads(open(sys.argv[1], 'rb').read())"
HTA = """import os, sys
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_dir=os.path.dirname(sys.argv[1])).get_gpu_kernel_breakdown(visualize=False)"""
HTA_VERSION = "from importlib.metadata import version; print(version('HolisticTraceAnalysis'))"

_MOVED = re.compile(
    r'("(?:ts|id|correlation|External id|Ev Idx|Sequence number|Python id|Python parent id)": |ProfilerStep#)([\d.]+)'
)


def write_repeated(source: str, path: Path, least_bytes: int) -> int:
    """Returns the number of kernels written."""
    text = gzip.decompress((ROOT / f"tests/traces/{source}.json.gz").read_bytes()).decode()
    events = [event for event in json.loads(text)["traceEvents"] if event["ph"] == "X"]
    period_us = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events)
    steps = sum(event["name"].startswith("ProfilerStep#") and event["cat"] == "user_annotation" for event in events)
    start, end = text.index("[", text.index('"traceEvents"')) + 1, text.rindex("]")
    pieces = _MOVED.split(text[start:end].rstrip())
    shifts = {'"ts": ': period_us, "ProfilerStep#": steps}
    copies = -(-least_bytes // (end - start))
    with path.open("w") as file:
        file.write('{"distributedInfo": {"rank": 0},' + text[:start].lstrip()[1:])  # HTA needs a rank
        for copy in range(copies):
            moved = pieces.copy()
            for at in range(2, len(pieces), 3):
                shift = copy * shifts.get(pieces[at - 1], 2_000_000)
                moved[at] = f"{float(pieces[at]) + shift:.3f}" if "." in pieces[at] else str(int(pieces[at]) + shift)
            file.write(("," if copy else "") + "".join(moved))
        file.write(text[end:])
    return copies * sum(event["cat"] == "kernel" for event in events)


def write_bare(path: Path, least_bytes: int) -> int:
    """Our hardest case: every op launches a kernel, events carry few fields, and no step is marked."""
    calls = [("aten::mm", [[1024, 1024]] * 2), ("aten::add", [[1024, 1024]] * 2), ("aten::relu", [[1024, 1024]])]
    with path.open("w") as file:
        file.write('{"distributedInfo": {"rank": 0}, "deviceProperties": [{"id": 0, "name": "H100"}], "traceEvents": [')
        for number, (name, dims) in enumerate(itertools.cycle(calls), start=1):
            common = {"ph": "X", "pid": 1, "tid": 1, "ts": 30 * number, "dur": 20}
            shapes = {"External id": number, "Input Dims": dims, "Input type": ["c10::BFloat16"] * len(dims)}
            ids = {"External id": number, "correlation": number}
            events = [
                common | {"cat": "cpu_op", "name": name, "args": shapes},
                common | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 4, "args": ids},
                common | {"cat": "kernel", "name": f"{name}_kernel", "pid": 0, "args": ids | {"stream": 7}},
            ]
            file.write(json.dumps(events)[1:-1])
            if file.tell() >= least_bytes:
                break
            file.write(",")
        file.write("]}")
    return number


def run(command: list[str], output: Path) -> tuple[float, float, int]:
    """Wall and CPU time in microseconds, and peak resident bytes."""
    with output.open("w") as stdout:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} failed:\n{output.read_text()[-2000:]}")
    return wall_s * 1e6, (usage.ru_utime + usage.ru_stime) * 1e6, usage.ru_maxrss * 1024


def measure(source: str, least_bytes: int, peers: dict[str, list[str]], repeats: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        path, output = Path(folder, "rank0.json"), Path(folder, "output.txt")
        kernels = write_bare(path, least_bytes) if source == BARE else write_repeated(source, path, least_bytes)
        ours = [sys.executable, "-m", "ceiling_scout", "trace"]
        run([*ours, str(path), "--json"], output)  # also warms the page cache
        counted = json.loads(output.read_text())["totals"]["kernel_count"]
        if counted != kernels:
            sys.exit(f"{source}: read {counted} kernels of {kernels}")
        commands = {"ours": ours, **peers}
        runs = [
            {name: run([*command, str(path)], output) for name, command in commands.items()} for _ in range(repeats)
        ]
        row = {
            "case": f"{source}, {path.stat().st_size / MB:,.0f} MB",
            "bytes": path.stat().st_size,
            "kernels": kernels,
        }
    for name in commands:
        medians = (round(statistics.median(column)) for column in zip(*(each[name] for each in runs), strict=True))
        row |= dict(zip((f"{name}_us", f"{name}_cpu_us", f"{name}_peak_bytes"), medians, strict=True))
    return row | {"peer": "json.loads" if peers else None, "peer_us": row.get("json_us"), "floor_us": None}


def table(results: dict) -> str:
    def ratio(row: dict, above: str, below: str) -> str:
        return f"{row[above] / row[below]:.2f}" if row.get(above) and row.get(below) else "-"

    lines = [
        "| Trace | Kernels | Time | Memory | Time ÷ `json.loads` | CPU time ÷ | Memory ÷ | HTA's time ÷ ours |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for row in results["rows"]:
        cells = [row["case"], f"{row['kernels']:,}", f"{row['ours_us'] / 1e6:.2f} s"]
        cells.append(f"{row['ours_peak_bytes'] / MB:,.0f} MB")
        cells += [ratio(row, f"ours_{figure}", f"json_{figure}") for figure in ("us", "cpu_us", "peak_bytes")]
        lines.append(f"| {' | '.join(cells)} | {ratio(row, 'hta_us', 'ours_us')} |")
    versions = ", ".join(f"{name} {number}" for name, number in results["versions"].items())
    growth = f"Ten times the events took {results['time_for_ten_times_the_events']:.1f} times the time."
    return "\n".join([*lines, "", f"{growth} Measured on {results['cpu']}, with {versions}."])


def cpu_name() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hta-python", required=True, help="a Python that has HolisticTraceAnalysis installed")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    hta_version = subprocess.check_output([options.hta_python, "-c", HTA_VERSION], text=True).strip()
    peers = {"json": [sys.executable, "-c", JSON_LOADS], "hta": [options.hta_python, "-c", HTA]}
    rows = [measure(source, 200 * MB, peers, options.repeats) for source in SOURCES]
    rows.append(measure(SOURCES[0], 10 * rows[0]["bytes"] - MB, {}, options.repeats))
    results = {
        "gpu": None,
        "cpu": cpu_name(),
        "versions": {"Python": platform.python_version(), "msgspec": version("msgspec"), "HTA": hta_version},
        "command": f"python benchmarks/trace.py --hta-python PYTHON --repeats {options.repeats}",
        "time_for_ten_times_the_events": round(rows[-1]["ours_us"] / rows[0]["ours_us"], 2),
        "rows": rows,
    }
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=2) + "\n")
    DOCS.write_text(re.sub(r"(?s)(?<=<!-- trace -->\n).*(?=<!-- /trace -->)", table(results) + "\n", DOCS.read_text()))
    print(table(results))


if __name__ == "__main__":
    main()
