import pytest
import torch
from kernel_checks import DEVICE, DTYPES, assert_close_as_eager, compiled_for_hopper, random

from ceiling_scout.kernels.ops.adam import op

SHAPES = [(33, 136), (8,), (op.BLOCK,), (5, 7), (0,), (2, op.BLOCK + 8)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "options",
    [{"decoupled_weight_decay": True}, {"maximize": True, "betas": (0.8, 0.9)}, {"amsgrad": True}],
    ids=lambda options: next(iter(options)),
)
def test_steps_match_eager(dtype, options):
    start = [random(*shape, dtype=dtype) for shape in SHAPES]
    start.append(random(65, dtype=dtype)[1:])  # not aligned
    eager, exact = ([weight.to(each, copy=True) for weight in start] for each in (dtype, torch.float64))
    optimizers = [torch.optim.Adam(each, lr=0.05, eps=1e-3, weight_decay=0.3, **options) for each in (eager, exact)]
    moments = [[torch.zeros_like(weight) for _ in range(2 + ("amsgrad" in options))] for weight in start]
    for step in (1.0, 2.0, 3.0):
        grads = [torch.randn_like(weight) for weight in start]
        for weights, optimizer in zip((eager, exact), optimizers, strict=True):
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = grad.to(weight.dtype, copy=True)
            optimizer.step()
        rows = [(weight, grad, *state) for weight, grad, state in zip(start, grads, moments, strict=True)]
        op.adam_update(rows, step, optimizers[0].param_groups[0])
        assert all(torch.equal(grad, weight.grad) for grad, weight in zip(grads, eager, strict=True))
    assert_close_as_eager(*(torch.cat([weight.flatten() for weight in each]) for each in (start, eager, exact)))
    for index, name in enumerate(("exp_avg", "exp_avg_sq")):
        theirs = (each.state[weights[0]][name] for each, weights in zip(optimizers, (eager, exact), strict=True))
        if "amsgrad" not in options:  # which is torch's kernel
            assert_close_as_eager(moments[0][index], *theirs, label=name)


@pytest.mark.skipif(DEVICE == "cuda", reason="with a GPU it is compiled and run")
def test_it_compiles_to_wide_loads():
    [kernel] = compiled_for_hopper(
        "from ceiling_scout.kernels.ops.adam.op import adam_update\n"
        "row = [torch.zeros(64, dtype=torch.bfloat16) for _ in range(4)]\n"
        "adam_update([row], 1.0, torch.optim.AdamW(row).param_groups[0])"
    )
    assert not kernel["spilled_bytes"]
    assert (kernel["ptx"].count("ld.global.v4"), kernel["ptx"].count("st.global.v4")) == (4, 3)


@pytest.mark.skipif(DEVICE == "cuda", reason="with a GPU it is compiled and run")
def test_it_compiles_with_counters_on_the_device_and_a_gradient_scaler():
    advance, update = compiled_for_hopper(
        "import numpy\n"
        "from ceiling_scout.kernels.ops.adam.op import AdamLaunch\n"
        "launch = AdamLaunch(weights := [torch.zeros(64)])\n"
        "launch.point_at(numpy.zeros((1, 5), int))\n"
        "launch(None, torch.optim.AdamW(weights).param_groups[0], torch.ones(()), torch.zeros(()))"
    )
    assert not advance["spilled_bytes"] and not update["spilled_bytes"]
    assert (update["ptx"].count("ld.global.v4"), update["ptx"].count("st.global.v4")) == (8, 8)


@pytest.mark.gpu
def test_a_tensor_of_over_two_billion_values():
    row = [torch.full((2**31 + 4096,), value, dtype=torch.bfloat16, device=DEVICE) for value in (1, 1, 0, 0)]
    op.adam_update([row], 1.0, torch.optim.Adam(row[:1], lr=0.5).param_groups[0])
    assert row[0].min() == row[0].max() == 0.5


def test_clipping_compiles_with_wide_loads():
    kernels = compiled_for_hopper(
        "import numpy as np\n"
        "from ceiling_scout.kernels.ops.adam.op import AdamLaunch, Clip, NormLaunch\n"
        "launch = AdamLaunch(weights := [torch.zeros(64)])\n"
        "launch.point_at(np.zeros((1, 5)))\n"
        "launch(1, torch.optim.AdamW(weights).param_groups[0], clip=Clip(NormLaunch(weights)([16]), 2.0))"
    )
    assert [kernel["ptx"].count("ld.global.v4") for kernel in kernels] == [8, 8]
    assert not any(kernel["spilled_bytes"] for kernel in kernels)
