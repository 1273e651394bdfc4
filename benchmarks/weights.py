"""Time the whole `weights` command on 1 GB files, beside a process that only reads them. The target is 5 s.

Files are in the page cache, so the disk is not timed. The results go to benchmarks/results/weights.json, and their
table into docs/speed.md.
"""

import json
import platform
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from trace import cpu_name, run

from ceiling_scout.utils.files import write_atomically

ROOT = Path(__file__).resolve().parents[1]
SHAPE = (8192, 4096)
MIN_BYTES = 10**9
PATTERNS = ("dense", "2:4", "block", "unstructured")
# FP8 has the most values for its bytes, and a sparse matrix takes more work than a dense one.
CASES = (("bfloat16", PATTERNS), ("float8_e4m3fn", PATTERNS[1:]))
READ = "import sys\nwith open(sys.argv[1], 'rb') as file:\n    while file.read(2**26): pass"


def write_file(path, dtype, patterns):
    """Returns each tensor's pattern."""
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import save_file

    random = np.random.default_rng(0)
    kept = {
        "dense": True,
        "2:4": np.tile([True, False, False, True], SHAPE[1] // 4),
        "block": (random.random((SHAPE[0] // 64, SHAPE[1] // 64)) < 0.2).repeat(64, 0).repeat(64, 1),
        "unstructured": random.random(SHAPE, np.float32) < 0.2,
    }
    values = random.standard_normal(SHAPE, np.float32)
    made = {pattern: (values * kept[pattern]).astype(getattr(ml_dtypes, dtype)) for pattern in patterns}
    count = -(-MIN_BYTES // made[patterns[0]].nbytes)
    names = {f"layer{index}": patterns[index % len(patterns)] for index in range(count)}
    save_file({name: made[pattern] for name, pattern in names.items()}, path)
    return names


def measure(dtype, patterns):
    with tempfile.TemporaryDirectory() as folder:
        path, output = Path(folder, "model.safetensors"), Path(folder, "output.json")
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts from its parent's
            expected = pool.submit(write_file, path, dtype, patterns).result()
        peer_us, peer_cpu_us, _ = run([sys.executable, "-c", READ, str(path)], output)
        ours_us, cpu_us, peak = run([sys.executable, "-m", "ceiling_scout", "weights", str(path), "--json"], output)
        text = output.read_text()  # progress comes first
        if {row["name"]: row["pattern"] for row in json.loads(text[text.index("{") :])["tensors"]} != expected:
            sys.exit(f"{dtype}: the patterns found are not those written")
        return {
            "case": f"{dtype}: {', '.join(patterns)}",
            "bytes": path.stat().st_size,
            "largest_tensor_bytes": path.stat().st_size // len(expected),
            "ours_us": round(ours_us),
            "ours_cpu_us": round(cpu_us),
            "ours_peak_bytes": peak,
            "peer": "reading the file",
            "peer_us": round(peer_us),
            "peer_cpu_us": round(peer_cpu_us),
            "floor_us": None,
        }


def publish(name, versions, rows, table, **facts):
    command = f"python benchmarks/{name}.py"
    results = {"gpu": None, "cpu": cpu_name(), "versions": versions, "command": command, **facts, "rows": rows}
    write_atomically(ROOT / f"benchmarks/results/{name}.json", json.dumps(results, indent=2) + "\n")
    libraries = ", ".join(f"{library} {number}" for library, number in versions.items())
    text = "\n".join([*table, "", f"Measured by `{command}` on {results['cpu']}, with {libraries}.", ""])
    docs = ROOT / "docs/speed.md"
    write_atomically(docs, re.sub(rf"(?s)(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", text, docs.read_text()))
    print(text)


def main():
    rows = [measure(*case) for case in CASES]
    lines = [
        "| File | Size | Largest tensor | Wall time | CPU time | CPU time ÷ only reading it | Peak memory |",
        "|---|--:|--:|--:|--:|--:|--:|",
        *(
            f"| {row['case']} | {row['bytes'] / 1e9:.2f} GB | {row['largest_tensor_bytes'] / 1e6:.0f} MB "
            f"| {row['ours_us'] / 1e6:.1f} s | {row['ours_cpu_us'] / 1e6:.1f} s "
            f"| {row['ours_cpu_us'] / row['peer_cpu_us']:.1f} | {row['ours_peak_bytes'] / 1e6:.0f} MB |"
            for row in rows
        ),
    ]
    publish("weights", {"Python": platform.python_version(), "numpy": version("numpy")}, rows, lines)


if __name__ == "__main__":
    main()
