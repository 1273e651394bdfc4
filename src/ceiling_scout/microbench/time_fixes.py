"""Time a fix beside what it replaces, on random data of the real shapes."""

import inspect
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from ceiling_scout import kernels
from ceiling_scout.costs import tensor_bytes
from ceiling_scout.hardware.timer import Work
from ceiling_scout.kernels.ops.cross_entropy.op import cross_entropy
from ceiling_scout.kernels.ops.linear_cross_entropy.op import linear_cross_entropy
from ceiling_scout.microbench.chains import chain_work
from ceiling_scout.microbench.libraries import routes_for
from ceiling_scout.microbench.operands import CannotRun, Operands
from ceiling_scout.microbench.session import attempt, rounds_within, timed, undisturbed, warmed_up
from ceiling_scout.schema.calls import Arg, Tensor
from ceiling_scout.schema.microbench import Chain, FusedUpdate, KernelCall, Loss, PinnedCopy, Problem, Run

ROUNDS = 11
TIMING_S = 0.5  # for one finding
_PLAIN_LOSS_BYTES = 14  # for each logit: itself, and three fp32 tensors


def time_runs(groups: Sequence[Sequence[Run]], device: str, deadline_s: float) -> dict[Run, float | str]:
    """Each run's time for one call, or why it has none. A group is timed whole or not at all."""
    with undisturbed(device):
        return _time_runs(groups, device, deadline_s)


def _time_runs(groups: Sequence[Sequence[Run]], device: str, deadline_s: float) -> dict[Run, float | str]:
    works: dict[Run, Work] = {}
    failures: dict[Run, float | str] = {}
    round_s = 0.0
    for group in groups:
        try:
            if time.monotonic() > deadline_s:
                raise CannotRun("the time for proofs ran out")
            ready = {run: attempt(partial(_prepared, run, device)) for run in group if run not in works}
        except CannotRun as error:
            failures |= dict.fromkeys(group, str(error))
            continue
        works |= {run: work for run, (work, _) in ready.items()}
        round_s += sum(seconds for _, seconds in ready.values())
    try:
        timings = attempt(partial(timed, works, device, rounds_within(TIMING_S, round_s, ROUNDS))) if works else {}
    except CannotRun as error:
        return failures | dict.fromkeys(works, str(error))
    return failures | {run: timing.median_us for run, timing in timings.items()}


def _prepared(run: Run, device: str) -> tuple[Work, float]:
    return warmed_up(lambda: work_for(run, Operands(device)))


def work_for(run: Run, operands: Operands) -> Work:
    match run:
        case Problem():
            return routes_for(run, operands)[0].make()
        case Chain():
            return chain_work(run, operands)
        case KernelCall():
            return _kernel(run, operands)
        case Loss():
            return _loss(run, operands)
        case FusedUpdate():
            return _update(run, operands)
        case PinnedCopy():
            return _copy(run, operands)


def _kernel(run: KernelCall, operands: Operands) -> Work:
    def real(arg: Arg) -> object:
        return operands.new(arg).requires_grad_(run.phase != "inference") if isinstance(arg, Tensor) else arg

    args, options = [real(arg) for arg in run.args], {name: real(arg) for name, arg in run.options}
    if run.name == "rotary":  # its tables are constants
        args[2:] = [table.detach() for table in args[2:] if isinstance(table, torch.Tensor)]
    kernel = inspect.unwrap(getattr(kernels, run.name))  # at any size, as a plan would run it
    forward: Callable[[], torch.Tensor] = torch.enable_grad()(lambda: kernel(*args, **options))
    if run.phase != "backward":
        return forward
    result, leaves = forward(), [arg for arg in args if isinstance(arg, torch.Tensor)]
    seed = operands.new(Tensor(tuple(result.shape), str(result.dtype).removeprefix("torch.")))
    return lambda: torch.autograd.grad(result, leaves, seed, retain_graph=True)


def _loss(run: Loss, operands: Operands) -> Work:
    tokens, width = run.hidden.shape
    operands.check_room(tokens * run.classes * (_PLAIN_LOSS_BYTES if run.kernel is None else 4))
    hidden = operands.new(run.hidden).requires_grad_(run.trains)
    weight = operands.new(Tensor((run.classes, width), run.hidden.dtype)).div_(width**0.5).requires_grad_(run.trains)
    labels = operands.labels(tokens, run.classes)

    def forward() -> torch.Tensor:
        if run.kernel == "linear_cross_entropy":
            return linear_cross_entropy(hidden, weight, labels)
        if run.kernel == "cross_entropy":
            return cross_entropy(F.linear(hidden, weight), labels)
        return F.cross_entropy(F.linear(hidden, weight).to(torch.float32 if run.widened else hidden.dtype), labels)

    return torch.enable_grad()(lambda: torch.autograd.grad(forward(), (hidden, weight))) if run.trains else forward


def _update(run: FusedUpdate, operands: Operands) -> Work:
    operands.check_room(4 * sum(map(tensor_bytes, run.parameters)))
    parameters = [operands.new(tensor.laid_out()).detach() for tensor in run.parameters]
    for parameter, tensor in zip(parameters, run.parameters, strict=True):
        parameter.grad = operands.new(tensor.laid_out())
    options = {"momentum": 0.9} if run.optimizer == "SGD" else {}
    return getattr(torch.optim, run.optimizer)(parameters, fused=True, **options).step


def _copy(run: PinnedCopy, operands: Operands) -> Work:
    on_gpu = operands.new(Tensor((run.bytes,), "uint8"))
    pinned = torch.zeros(run.bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    return partial(on_gpu.copy_, pinned) if run.upload else partial(pinned.copy_, on_gpu)
