"""The linear layers of Llama-1B and Llama-8B as they are in decoding."""

from functools import partial

import torch
import torch.nn.functional as F
from harness import Case, main
from kernel_checks import assert_close_as_eager, random
from torch.utils._pytree import tree_map_only

from ceiling_scout.kernels.ops.gemv.op import fused_gemv


def plain(x, weight):
    return F.linear(x, weight)


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def check(ours, eager, inputs):
    assert_close_as_eager(ours()[0], eager(*inputs), eager(*tree_map_only(torch.Tensor, torch.Tensor.double, inputs)))


def cases():
    torch._dynamo.config.recompile_limit = 64
    shapes = [(2048, 2048), (2048, 8192), (128256, 2048), (4096, 14336)]
    layers = [(1, *shape, plain) for shape in shapes] + [(1, 8192, 2048, gated)]
    batches = [(4, 4096, 4096, plain), (32, 2048, 8192, plain), (8, 14336, 4096, gated), (64, 14336, 4096, gated)]
    for rows, outputs, width, eager in layers + batches:
        x = random(rows, width, dtype=torch.bfloat16)
        weights = [random(outputs, width, dtype=x.dtype, scale=width**-0.5) for _ in range(1 + (eager is gated))]
        options = {"activation": "silu", "gated": True} if eager is gated else {}
        ours = partial(fused_gemv, x, weights, [None] * len(weights), **options)
        # With this option Inductor writes a GEMV as a reduction of its own, and tunes it.
        tuned = torch.compile(eager, dynamic=False, options={"coordinate_descent_tuning": True})
        yield Case(
            f"{'SwiGLU, ' if options else ''}{rows}x{outputs}x{width}",
            ours,
            {"eager": partial(eager, x, *weights), "torch.compile": partial(tuned, x, *weights)},
            partial(check, ours, eager, [x, *weights]),
            sum(each.nbytes for each in (x, *weights)) + rows * outputs * x.element_size(),
        )


if __name__ == "__main__":
    main("matrix_vector", cases)
