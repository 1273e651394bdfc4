"""The host's time for one call of each public kernel on a small input, against the eager ops that it replaces."""

import statistics
import sys
import time
import traceback
from functools import partial

import sharing
import torch
import torch.nn.functional as F
from harness import save

from ceiling_scout import kernels
from ceiling_scout.kernels.ops.soft_dtw.op import reference as soft_dtw
from ceiling_scout.kernels.runtime import small
from ceiling_scout.utils.runtime import patch_attr

FORMATS = {"int4_linear": "int4", "fp4_linear": "nvfp4", "mxfp8_matmul": "mxfp8-e4m3-ocp"}
FORMATS |= {"fp8_linear": "fp8-e4m3-block"}
ROWS, WIDTH = 16, 512
CALLS, ROUNDS = 30, 11  # few calls, so that the GPU's queue never fills and makes the host wait


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def rotary(q, k, cos, sin):
    def rotated(x):
        return x * cos + torch.cat((-x[..., 32:], x[..., :32]), -1) * sin

    return rotated(q), rotated(k)


def cases():
    """Each is ours, and eager's."""
    x, other, w, up, bias = random(ROWS, WIDTH), random(ROWS, WIDTH), *random(2, WIDTH, WIDTH), random(WIDTH)
    target, (q, k, v), (cos, sin) = torch.randint(WIDTH, (ROWS,)).cuda(), random(3, 1, 8, 32, 64), random(2, 32, 64)
    (source, sink), gain = torch.randint(ROWS, (2, 256)).cuda(), random(WIDTH)
    sparse = w * (torch.arange(WIDTH).cuda() % 4 < 2)
    blocks, two_four, points = kernels.pack_blocks(w, 64), kernels.pack_two_four(sparse), random(2, 8, 16).float()
    yield "softmax", lambda: kernels.softmax(x), lambda: F.softmax(x, -1)
    yield (
        "norm",
        lambda: kernels.norm(x, gain, bias, residual=other),
        lambda: F.layer_norm(x + other, (WIDTH,), gain, bias),
    )
    yield "gated_act", lambda: kernels.gated_act(x, other), lambda: F.silu(x) * other
    yield "rotary", lambda: kernels.rotary(q, k, cos, sin), lambda: rotary(q, k, cos, sin)
    yield "cross_entropy", lambda: kernels.cross_entropy(x, target), lambda: F.cross_entropy(x.float(), target)
    yield (
        "linear_cross_entropy",
        lambda: kernels.linear_cross_entropy(x, w, target),
        lambda: F.cross_entropy(F.linear(x, w).float(), target),
    )
    yield (
        "attention",
        lambda: kernels.attention(q, k, v, dropout=0.1),
        lambda: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1),
    )
    yield (
        "gather_scatter",
        lambda: kernels.gather_scatter(x, source, sink, size=ROWS),
        lambda: torch.zeros_like(x).index_add_(0, sink, x[source]),
    )
    signal, taps = random(1, WIDTH, 32), random(WIDTH, 4)
    filters = taps[:, None]
    yield (
        "causal_conv",
        lambda: kernels.causal_conv(signal, taps, bias, silu=True),
        lambda: F.silu(F.conv1d(signal, filters, bias, padding=3, groups=WIDTH)[..., :32]),
    )
    yield "soft_dtw", lambda: kernels.soft_dtw(points, points), lambda: soft_dtw(points, points)
    yield "bsr_matmul", lambda: kernels.bsr_matmul(x, blocks), lambda: F.linear(x, w)
    yield "sparse24_matmul", lambda: kernels.sparse24_matmul(x, two_four), lambda: F.linear(x, sparse)
    for name, each in FORMATS.items():
        weight = kernels.quantize_weight(w, each)
        yield name, partial(getattr(kernels, name), x, weight), lambda w=weight: F.linear(x, w.dequantize(x.dtype))
    yield "linear_act", lambda: kernels.linear_act(x, w, bias), lambda: F.gelu(F.linear(x, w, bias))
    yield "gated_linear", lambda: kernels.gated_linear(x, w, up), lambda: F.silu(F.linear(x, w)) * F.linear(x, up)


def host_us(call):
    call()  # or it pays for the caches that the one before has left cold
    torch.cuda.synchronize()
    started_s = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - started_s) * 1e6 / CALLS


def forced_us(call):
    with patch_attr(small, "EAGER_BELOW", 0):
        return host_us(call)


def main():
    timers, rows, failed = {}, [], False
    for name, ours, eager in cases():
        each = {"ours_us": partial(host_us, ours), "peer_us": partial(host_us, eager)}
        if name not in ("linear_act", "gated_linear"):  # for which nvcc would take a minute
            each["kernel_us"] = partial(forced_us, ours)
        try:
            for timer in each.values():
                timer()
            timers[name] = each
        except Exception:
            traceback.print_exc()
            failed = True
    with sharing.alone():
        for name, each in timers.items():
            rounds = [[timer() for timer in each.values()] for _ in range(ROUNDS)]
            medians = [round(statistics.median(times), 1) for times in zip(*rounds, strict=True)]
            rows.append({"case": name, "peer": "eager", "floor_us": None} | dict(zip(each, medians, strict=True)))
            print(rows[-1], flush=True)
    save("host_cost", rows, "python benchmarks/host_cost.py")
    sys.exit(failed)


if __name__ == "__main__":
    main()
