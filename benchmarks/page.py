"""Weigh the HTML page of a report of 100,000 kernels, and time how long Chromium takes to draw it. Needs no GPU.

    python benchmarks/page.py

The results go to benchmarks/results/page.json, and their table into docs/speed.md.
"""

import json
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from trace import ROOT, cpu_name, write_repeated

import msgspec
from playwright.sync_api import sync_playwright

from ceiling_scout.analysis.distributed import report_trace
from ceiling_scout.render.page.files import save_page

KERNELS = 100_000
REPEATS = 5
DRAWN = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def reports(folder: Path) -> dict:
    path, source = folder / "trace.json", "llama_train_3steps_stack"
    copies = -(-KERNELS // write_repeated(source, path, 1))
    write_repeated(source, path, copies * path.stat().st_size)
    recorded = report_trace(path)
    ops = [msgspec.structs.replace(recorded.ops[0], name=f"op_{number}") for number in range(KERNELS)]
    return {
        f"A Llama training step, repeated to {recorded.totals.kernel_count:,} kernels": recorded,
        f"The same with {KERNELS:,} different ops": msgspec.structs.replace(recorded, ops=ops),
    }


def open_us(browser, path: Path) -> float:
    """In a new context, so with nothing cached, until the frame after the charts are in place."""
    with browser.new_context() as context:
        page, began = context.new_page(), time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_function("[...document.querySelectorAll('.chart')].every(chart => chart.querySelector('svg'))")
        page.evaluate(DRAWN)
        elapsed_s = time.perf_counter() - began
        if not page.locator(".chart svg").count():
            sys.exit("The page has no charts.")
        return elapsed_s * 1e6


def table(results: dict) -> str:
    rows = (f"| {r['case']} | {r['bytes'] / 1e6:.1f} MB | {r['ours_us'] / 1e6:.2f} s |" for r in results["rows"])
    method = f"The median of {REPEATS} cold loads in Chromium {results['versions']['Chromium']}, on {results['cpu']}"
    head = ["| Report | Page | Drawn after |", "|---|--:|--:|"]
    return "\n".join([*head, *rows, "", f"{method}, by `{results['command']}`.", ""])


def main() -> None:
    program = shutil.which("chromium") or sys.exit("This needs Chromium on the PATH.")
    rows = []
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=["--disable-background-networking"])
        for case, report in reports(Path(folder)).items():
            save_page(path := Path(folder, "page.html"), report)
            median_us = statistics.median(open_us(browser, path) for _ in range(REPEATS))
            rows.append({"case": case, "bytes": path.stat().st_size, "ours_us": round(median_us)})
        versions = {"Chromium": browser.version}
    rows = [row | {"peer": None, "peer_us": None, "floor_us": None} for row in rows]
    command = "python benchmarks/page.py"
    results = {"gpu": None, "cpu": cpu_name(), "versions": versions, "command": command, "rows": rows}
    (ROOT / "benchmarks/results/page.json").write_text(json.dumps(results, indent=2) + "\n")
    docs = ROOT / "docs/speed.md"
    docs.write_text(re.sub(r"(?s)(?<=<!-- page -->\n).*(?=<!-- /page -->)", table(results), docs.read_text()))
    print(table(results))


if __name__ == "__main__":
    main()
