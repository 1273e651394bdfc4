"""Run every kernel of ours once under compute-sanitizer's memcheck.

Each group runs twice: plainly, to fill the caches of compiled kernels, then under the sanitizer. The control group
reads out of bounds on purpose, and must be caught.
"""

import argparse
import faulthandler
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress

import torch
from sanitized_cases import DEVICE, GROUPS
from triton.runtime.jit import KernelInterface

from ceiling_scout.kernels.ops.gemm_epilogue import launch as fused_gemm
from ceiling_scout.kernels.runtime import launcher as quick_launcher

ERROR_STATUS = 86
LIBRARY_KERNELS = ("at6native", "at_cuda_detail", "nvjet", "cublas", "xmma")  # parts of their mangled names
FLAGS = [
    "--tool=memcheck",
    f"--error-exitcode={ERROR_STATUS}",
    "--padding=4096",  # or an overrun could land in the next tensor
    "--destroy-on-device-error=kernel",
    "--report-api-errors=no",  # libraries probe with calls that fail, and torch raises on the failures that matter
    "--target-processes=application-only",
    "--launch-timeout=0",  # importing torch can outlast the default
    "--show-backtrace=device",
    "--print-limit=1000",
    *(f"--kernel-name-exclude=kns={part}" for part in LIBRARY_KERNELS),
]


def label(case):
    _, function, *arguments = case
    return f"{function.__name__}({', '.join(map(str, arguments))})"


def record_launches(launched):
    """Triton's own hook gives no module, and a kernel in Gluon has the name of its twin in Triton."""
    launcher_of, launch_gemm = KernelInterface.__getitem__, fused_gemm.launch

    def record(name):
        if name not in launched:
            launched.add(name)
            print(f"@launched {name}")

    def launcher(kernel, grid):
        record(f"{kernel.fn.__module__.split('.', 3)[-1]}.{kernel.fn.__name__}")
        return launcher_of(kernel, grid)

    def gemm(epilogue, tiling, operands):
        record(f"cutlass.{epilogue.name}, {tiling.label}{', saving pre-activations' * epilogue.save_preact}")
        return launch_gemm(epilogue, tiling, operands)

    KernelInterface.__getitem__, fused_gemm.launch = launcher, gemm


def work(cases, patience_s):
    launched = set()
    record_launches(launched)
    torch.set_num_threads(2)  # the groups share the cores
    synchronize = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    synchronize()
    for case in cases:
        expected, function, *arguments = case
        print(f"@started {label(case)}")
        faulthandler.dump_traceback_later(patience_s, exit=True)
        launched.clear()
        quick_launcher._kernels.clear()  # a binary that it holds is launched unrecorded
        torch.manual_seed(0)
        try:
            function(*arguments)
            synchronize()
            assert any(expected in name for name in launched), f"{expected} was not launched"
            print(f"@passed {label(case)}")
        except Exception:
            traceback.print_exc(limit=-3)
            synchronize()  # ends the process if the GPU's context is lost


def follow(command, environment, timeout_s, prefix):
    """Its status and output. Progress is shown as it comes, and only the start of the sanitizer's reports."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, env=os.environ | environment, start_new_session=True, **options) as process:

        def stop():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer, lines, reports, start_s = threading.Timer(timeout_s, stop), [], 0, time.monotonic()
        timer.start()
        for line in process.stdout:
            lines.append(line)
            reports += (is_report := line.startswith("====="))
            if not line.startswith(("@launched", "@passed")) and (not is_report or reports <= 12):
                sys.stdout.write(f"{prefix} {time.monotonic() - start_s:.0f} s: {line.removeprefix('@started ')}")
        timer.cancel()
    return process.returncode, "".join(lines)


def run_group(group, wrapper, timeout_s):
    """When a case hangs or ends its process, a new process takes the cases after it."""
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if wrapper else {}  # each tensor is its own allocation
    patience_s, deadline_s = timeout_s / 3 if wrapper else timeout_s, time.monotonic() + timeout_s
    first, status, output = 0, None, ""
    while first < len(GROUPS[group]) and (left_s := deadline_s - time.monotonic()) > 0:
        command = [*wrapper, sys.executable, "-u", __file__, group, f"--worker={first}", f"--timeout={patience_s}"]
        status, text = follow(command, environment, left_s, group if wrapper else f"{group}, plain")
        output += text
        first += text.count("@started ") or len(GROUPS[group])
    return status, output


def check(group, sanitizer, timeout_s):
    run_group(group, [], timeout_s)
    port = 49152 + 100 * list(GROUPS).index(group)  # so that no sanitizer attaches to another's process
    status, output = run_group(group, [sanitizer, *FLAGS, f"--port={port}"], timeout_s)
    failed = [label(case) for case in GROUPS[group] if f"@passed {label(case)}" not in output]
    summaries = [int(count) for count in re.findall(r"ERROR SUMMARY: (\d+) errors?\s*\n", output)]
    # A sanitizer that is stopped prints no summary.
    reports = re.findall(r"=+ (\S.*)\n=+ +at (?:0x\w+ in )?(.*)", output)
    return {
        "case": group,
        "kernels": sorted(set(re.findall(r"@launched (.*)", output))),
        "errors": max(sum(summaries), len(reports), int(status == ERROR_STATUS)),
        "finished": not failed and bool(summaries) and status in (0, ERROR_STATUS),
        "failed": failed,
        "reports": sorted({f"{what} at {where}" for what, where in reports})[:20],
    }


def is_as_expected(row):
    if row["case"] == "control":
        return any(re.match(r"Invalid __global__ read.*read_past_the_end", report) for report in row["reports"])
    return row["finished"] and not row["errors"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{', '.join(GROUPS)}; control always runs")
    parser.add_argument("--timeout", type=float, default=200, help="seconds for each of a group's two runs")
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)  # the first case to run in this process
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no group is called {', '.join(sorted(unknown))}")
    if options.worker is not None:
        return work(GROUPS[options.groups[0]][options.worker :], options.timeout)
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    toolkits = [f"{home}/bin" for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if home]
    if not (sanitizer := shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), *toolkits]))):
        parser.error("this needs compute-sanitizer, on PATH or in CUDA_HOME")
    from harness import now, save, saved_rows  # the workers need none of what it imports

    sys.stdout.reconfigure(line_buffering=True)
    groups, rows = [group for group in GROUPS if group in ("control", *(options.groups or GROUPS))], []
    with ThreadPoolExecutor(len(groups)) as pool:
        for done in as_completed([pool.submit(check, group, sanitizer, options.timeout) for group in groups]):
            rows.append(done.result() | {"measured": now(), "gpu": torch.cuda.get_device_name()})
            kept = {row["case"]: row for row in (*saved_rows("sanitizer"), *rows)}
            save(
                "sanitizer",
                [kept[name] for name in GROUPS if name in kept],
                "python benchmarks/sanitize.py",
                flags=FLAGS,
            )
    for row in rows:
        print(row | {"kernels": len(row["kernels"])})
    failed = [row["case"] for row in rows if not is_as_expected(row)]
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
