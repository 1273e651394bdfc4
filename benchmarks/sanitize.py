"""Run every kernel of ours once under compute-sanitizer's memcheck, at odd sizes that reach each route on Hopper.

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
import triton
import triton.language as tl
from triton.runtime.jit import KernelInterface

from ceiling_scout import kernels
from ceiling_scout.kernels import fused_gemm, linear_cross_entropies
from ceiling_scout.kernels.adam import adam_update
from ceiling_scout.kernels.decode_attending import store_and_attend
from ceiling_scout.kernels.matrix_vectors import fused_matrix_vector
from ceiling_scout.kernels.quantized_products import dense
from ceiling_scout.support.swapping import swapped

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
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


def random(*shape, dtype=torch.bfloat16, scale=1.0):
    """Made on the CPU, since each of torch's kernels is slow to load under the sanitizer."""
    return (torch.randn(shape) * scale).to(dtype).to(DEVICE)


def leaf(*shape, **options):
    return random(*shape, **options).requires_grad_()


def indices(end, count):
    """The first and the last valid index are always among them."""
    return torch.cat((torch.tensor([end - 1, 0]), torch.randint(end, (count - 2,)))).to(DEVICE)


def backward(*results):
    torch.autograd.backward(results, [random(*result.shape, dtype=result.dtype) for result in results])


@triton.jit
def read_past_the_end(X, Y, length, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(Y + index, tl.load(X + index, index <= length, 0))


def control(length):
    read_past_the_end[(1,)](random(length, dtype=torch.float32), random(1024, dtype=torch.float32), length, 1024)


def norm(rows, width, rms):
    bias, residual, activation = (None, None, None) if rms else (leaf(width), leaf(rows, width), "gelu")
    backward(kernels.norm(leaf(rows, width), leaf(width), bias, residual=residual, rms=rms, activation=activation))


def softmax(rows, width):
    backward(kernels.softmax(leaf(rows, width)))


def cross_entropy(rows, classes, reduction):
    backward(kernels.cross_entropy(leaf(rows, classes), indices(classes, rows), reduction=reduction))


def gated_act(rows, width, halves):
    gate, up = leaf(rows, 2 * width).chunk(2, -1) if halves else (leaf(rows, width), leaf(rows, width))
    backward(kernels.gated_act(gate, up))


def rotary(size, width):
    backward(*kernels.rotary(leaf(2, 5, 37, size), leaf(2, 3, 37, size), random(37, width), random(37, width)))


def gather_scatter(reduce, width):
    target = torch.randint(53, (2501,)).clamp(max=45) + 7  # rows with no edges, and a last one with several chunks
    x, weight = leaf(67, width), leaf(2501)
    backward(kernels.gather_scatter(x, indices(67, 2501), target.to(DEVICE), weight, size=53, reduce=reduce))


def soft_dtw(n, m):
    x, y = leaf(2, n, 5, dtype=torch.float32), leaf(2, m, 5, dtype=torch.float32)
    backward(kernels.soft_dtw(x, y, x_lengths=torch.tensor([n // 2, n]).to(DEVICE)))


def attention(size, causal):
    q, k, v = leaf(1, 4, 203, size), leaf(1, 2, 331, size), leaf(1, 2, 331, size)
    backward(kernels.attention(q, k, v, causal=causal, dropout=0.1))


def decode_attention(length, size):
    keys, values, new_key, new_value = (random(2, 3, each, size) for each in (length, length, 1, 1))
    mask, position = torch.ones(2, 1, 1, length, dtype=torch.bool).to(DEVICE), torch.tensor([length - 1]).to(DEVICE)
    store_and_attend(random(2, 9, 1, size), keys, values, mask, 0.1, new_key, new_value, position)


def matrix_vector(rows, width, gated):
    sizes = (77, 77) if gated else (77, 35, 19)
    weights, biases = [random(size, width) for size in sizes], [random(size) for size in sizes]
    options = {"activation": "silu", "gated": True, "residual": random(rows, 77)} if gated else {}
    fused_matrix_vector(random(rows, width), weights, biases, norm="rms", norm_weight=random(width), **options)


def adam(dtype):
    rows = [[torch.rand(length).to(dtype).to(DEVICE) for _ in range(4)] for length in (8, 2056, 5000)]
    adam_update(rows, 1, torch.optim.AdamW(rows[0]).defaults)


def bsr_matmul(block, tokens):
    kept = (torch.rand(8, 3) < 0.6).index_fill(0, torch.tensor(7), True)
    mask = kept.repeat_interleave(block, 0).repeat_interleave(block, 1)[:-8, :-8]
    packed = kernels.pack_blocks((torch.randn(mask.shape) * mask).bfloat16(), block)
    weight = type(packed)(*(tensor.to(DEVICE) for tensor in packed[:-1]), packed.shape)
    weight.values.requires_grad_(block >= 64)  # the gradient of smaller blocks is the library's
    backward(kernels.bsr_matmul(leaf(tokens, mask.shape[1]), weight, random(len(mask))))


def linear_cross_entropy(classes, with_bias, scale):
    """A bias rules out the fused route. A large scale makes that route run its product again."""
    x, weight, bias = leaf(301, 264), leaf(classes, 264, scale=scale), leaf(classes) if with_bias else None
    with swapped(linear_cross_entropies, "CHUNK_BYTES", 1):  # three chunks
        backward(kernels.linear_cross_entropy(x, weight, indices(classes, 301), bias))


def quantized(format, outputs, inputs):
    return kernels.quantize_weight(torch.randn(outputs, inputs), format).to(DEVICE)


def fp8_linear(tokens, outputs, inputs):
    kernels.fp8_linear(random(tokens, inputs), quantized("fp8-e4m3-block", outputs, inputs), random(outputs))


def weight_only(format, tokens, outputs=203, inputs=1001):
    x, weight = random(tokens, inputs), quantized(format, outputs, inputs)
    if format.startswith("mxfp8"):
        kernels.mxfp8_matmul(x, weight)
    else:
        (kernels.int4_linear if format == "int4" else kernels.fp4_linear)(x, weight, random(outputs))
    dense(weight, x.dtype)  # our share of the backward pass


def fused_linear(gated, trains, m, n, k):
    """Training makes the kernel store its sums too. The backward pass is the library's, and `gated_act`'s."""
    x = random(m, k).requires_grad_(trains)
    if gated:
        kernels.gated_linear(x, random(n, k), random(n, k), "silu", random(n), random(n))
    else:
        kernels.linear_act(x, random(n, k), random(n), "gelu")


# A case is a kernel that it must launch, a function and its arguments.
GROUPS = {
    "control": [("read_past_the_end", control, 1001)],
    "rows": [
        ("norms.norm_backward", norm, 37, 1001, False),
        ("norms.norm_backward", norm, 37, 776, True),
        ("norm_parts", norm, 5, 9001, False),
        *(("softmax_backward", softmax, *shape) for shape in ((37, 101), (7, 1001), (3, 20011), (1, 2**20 + 5))),
        ("cross_entropy_backward", cross_entropy, 37, 101, "none"),
        ("cross_entropy_backward", cross_entropy, 3, 20011, "mean"),
        *(("gated_act_backward", gated_act, 37, 1001, halves) for halves in (False, True)),
        *(("rotate", rotary, *sizes) for sizes in ((128, 128), (80, 36))),
        ("norms_hopper.norm_backward", norm, 271, 16384, False),
        ("norms_hopper.norm_backward", norm, 5, 8256, True),
    ],
    "irregular": [
        *(("weight_gradient", gather_scatter, *each) for each in (("sum", 128), ("mean", 37), ("max", 300))),
        ("warp_gradient", soft_dtw, 71, 45),
    ],
    "attention": [
        *(("adam_update", adam, dtype) for dtype in (torch.bfloat16, torch.float32)),
        *(("matrix_vector", matrix_vector, *each) for each in ((1, 1001, False), (3, 776, True))),
        ("decode_attention", decode_attention, 37, 80),
        ("join_splits", decode_attention, 301, 128),
        *(("hopper.attention_backward", attention, size, causal) for size in (64, 128) for causal in (False, True)),
    ],
    "products": [
        ("multiply_blocks", bsr_matmul, 32, 37),
        ("transpose", bsr_matmul, 16, 301),
        ("multiply_blocks", bsr_matmul, 32, 301),
        *(("block_gradients", bsr_matmul, block, 301) for block in (64, 128)),
        ("sparse_hopper.multiply_blocks", bsr_matmul, 64, 16201),  # enough tokens for several tiles to a program
        ("add_weight_gradient", linear_cross_entropy, 1001, True, 0.05),
        *(("hopper.exponentiate", linear_cross_entropy, 1001, False, scale) for scale in (0.05, 2)),
    ],
    "quantized": [
        *(("weight_only_product", weight_only, format, 5) for format in ("int4", "nvfp4", "mxfp4-ocp")),
        *(("weight_only_product", weight_only, f"mxfp8-{element}-ocp", 37) for element in ("e4m3", "e5m2")),
        ("weight_only_product", weight_only, "int4", 201),
        ("weight_only_product", weight_only, "int4", 3, 4104, 8200),  # large enough to be streamed
        *(("fp8_few_tokens", fp8_linear, tokens, 203, 1001) for tokens in (5, 37)),
        ("fp8_many_tokens", fp8_linear, 131, 203, 1001),
        ("fp8_many_tokens_on_hopper", fp8_linear, 2101, 2056, 392),
    ],
    "cutlass": [
        ("cutlass", fused_linear, gated, trains, *shape)
        for shape in ((4099, 2056, 136), (2307, 2440, 264))  # for the narrow tiling and the wide one
        for gated in (False, True)
        for trains in (False, True)
    ],
}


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
        record(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")
        return launcher_of(kernel, grid)

    def gemm(fusion, tiling, operands):
        record(f"cutlass.{fusion.name}, {tiling.label}{', keeping sums' * fusion.keeps_sums}")
        return launch_gemm(fusion, tiling, operands)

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
    from harness import save  # the workers need none of what it imports

    sys.stdout.reconfigure(line_buffering=True)
    groups, rows = [group for group in GROUPS if group in ("control", *(options.groups or GROUPS))], []
    with ThreadPoolExecutor(len(groups)) as pool:
        for done in as_completed([pool.submit(check, group, sanitizer, options.timeout) for group in groups]):
            rows = sorted([*rows, done.result()], key=lambda row: groups.index(row["case"]))
            save("sanitizer", rows, " ".join(["python benchmarks/sanitize.py", *options.groups]), flags=FLAGS)
    for row in rows:
        print(row | {"kernels": len(row["kernels"])})
    failed = [row["case"] for row in rows if not is_as_expected(row)]
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
