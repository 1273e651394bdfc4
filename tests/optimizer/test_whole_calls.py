"""Which functions are taken for a scan or a causal convolution, and which must be left alone."""

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import random
from rewriting import rewritten
from small_models import remedied
from torch.utils.checkpoint import checkpoint

from ceiling_scout.optimizer.patterns.whole_calls import whole_call

SEEN = []


def squash(x):
    return F.silu(x)


def convolve(taps, signal):
    return squash(F.conv1d(F.pad(signal, (taps.shape[1] - 1, 0)), taps[:, None], groups=len(taps)))


def looks_ahead(taps, signal):
    return convolve(taps, signal.roll(-1, -1))


def clipped(taps, signal):
    return convolve(taps, signal).clamp(max=100)


def spiking(taps, signal):
    return convolve(taps, signal) * (signal < 100)


def half_detached(taps, signal):
    return convolve(taps.detach(), signal)


def noisy(taps, signal):
    return convolve(taps, signal) + 1e-9 * torch.randn_like(signal)


def overwriting(taps, signal):
    return convolve(taps, signal.mul_(2) / 2)


def recorded(taps, signal):
    SEEN.append(signal.shape)
    return convolve(taps, signal)


def recurrence(left, step, inputs, right, rates, least=None):
    """Mamba-2's scan with other names, in another order, and with the time step's limits written in."""
    state, outs, step = 0, [], F.softplus(step)
    step = step.clamp(0.1, 0.9) if least is None else (step * rates).clamp(min=least) / rates
    for token in range(inputs.shape[1]):
        dt = step[:, token, :, None, None]
        state = state * (dt * rates[:, None, None]).exp() + dt * inputs[:, token, ..., None] * right[:, token, :, None]
        outs.append((state * left[:, token, :, None]).sum(-1))
    return torch.stack(outs, 1)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, torch.nn.Parameter(random(1))

    def forward(self, *args):
        return self.function(*(each.clone() for each in args)) * self.gain


def matched(function, *args, remedies=("causal-conv", "linear-scan")):
    forward, _ = remedied(model := Calls(function), remedies)
    torch.testing.assert_close(model(*args), forward.original(*args), atol=1e-4, rtol=1e-4)
    calls = (whole_call(node) for graph in forward.tracer.graphs for node in graph.graph.nodes)
    return [call.function for call in calls if call]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on overflow
@pytest.mark.parametrize("outer", [convolve, looks_ahead, clipped, spiking, half_detached, noisy, overwriting])
def test_only_the_convolution_itself_is_taken(outer):
    assert matched(outer, random(6, 3), random(2, 6, 9) * 200) == [convolve]


def test_a_function_with_a_side_effect_is_not_probed():
    SEEN.clear()
    assert matched(recorded, random(6, 3), random(2, 6, 9)) == [convolve] and SEEN == [(2, 6, 9)] * 2


def test_roles_and_limits_come_from_behaviour():
    left, right = random(2, 2, 5, 3, 8)
    given = left, random(2, 5, 3) * 3, random(2, 5, 3, 4), right, -random(3).abs()
    assert matched(recurrence, *given) == [recurrence]
    assert matched(lambda *each: recurrence(*each, least=-1e3), *given) == []  # a limit on the decay is another thing


def test_without_the_remedy_the_function_itself_runs():
    given = random(6, 3), random(2, 6, 9)
    forward, _ = remedied(model := Calls(convolve), ["linear-scan"])
    assert torch.equal(model(*given), forward.original(*given)) and not forward.remedies[0].summary()


def test_a_helper_that_is_replaced_later_takes_effect(monkeypatch):
    given = random(6, 3), random(2, 6, 9)
    forward, _ = remedied(model := Calls(convolve), ["causal-conv"])
    before = model(*given)
    monkeypatch.setitem(globals(), "squash", lambda x: x.tanh())
    torch.testing.assert_close(model(*given), forward.original(*given))
    assert not torch.allclose(model(*given), before)


@pytest.mark.filterwarnings("ignore:Ceiling Scout")
def test_a_second_derivative_comes_from_the_function_itself():
    forward, _ = remedied(model := Calls(convolve), ["causal-conv"])
    taps, signal, results = random(6, 3).requires_grad_(), random(2, 6, 9), []
    for run in model, forward.original:
        (grad,) = torch.autograd.grad(run(taps, signal).sum(), taps, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), taps))
    torch.testing.assert_close(*results)


def shifted_sums(taps, signal):
    """Its result has the order in memory that `signal` has."""
    total = signal * taps[:, -1:]
    for lag in range(1, taps.shape[1]):
        total = total + F.pad(signal, (lag, 0))[..., :-lag] * taps[:, -1 - lag, None]
    return total


def viewing(taps, signal):
    rows = F.pad(signal.view(-1, signal.shape[-1]), (taps.shape[1] - 1, 0))
    return F.conv1d(rows.view(*signal.shape[:2], -1), taps[:, None], groups=len(taps))


def heads_first(left, step, inputs, right, rates):
    return recurrence(left, step, inputs, right, rates).transpose(1, 2).contiguous().transpose(1, 2)


def past_a_break(x):
    torch._dynamo.graph_break()
    return x.view(-1)


def written_copy(x):
    return x.mT.contiguous().mul_(2).sum() + x.sum()


READERS = {
    "returned": lambda x: x,
    "transposed": lambda x: x.mT,
    "scaled": lambda x: x * 2,
    "viewed": lambda x: x.view(-1).sin(),
    "viewed after an op": lambda x: x.sin().view(-1),
    "viewed past a break": past_a_break,
    "asked": lambda x: x.sum() * x.is_contiguous(),
    "strided": lambda x: x.as_strided((5,), (2,)).sin(),
    "a copy is written to": written_copy,
    "viewed by a whole call": lambda x: viewing(x.new_ones(6, 2), x),
}


def assert_laid_out_as_eager(function, remedy, *given):
    forward = rewritten(function, remedy)
    try:
        found, expected = forward(*given), function(*given)
        assert any(whole_call(node) for graph in forward.tracer.graphs for node in graph.graph.nodes)
    finally:
        forward.forget()
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, check_stride=True)
    return forward.remedies[0].summary()


@pytest.mark.parametrize("remedy", ["causal-conv", "linear-scan"])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_convolution_has_eagers_strides_wherever_they_show(read, remedy):
    given = random(6, 3).requires_grad_(), random(2, 6, 9)
    summary = assert_laid_out_as_eager(lambda *each: read(convolve(*each)), remedy, *given)
    assert bool(summary) == (remedy == "causal-conv")


def sliced(taps, signal):
    return F.conv1d(signal, taps[:, None], groups=len(taps), padding=taps.shape[1] - 1)[..., : signal.shape[-1]]


@pytest.mark.parametrize("remedy", ["causal-conv", "linear-scan"])
@pytest.mark.parametrize(
    "read",
    [lambda x: x, lambda x: x.contiguous().mul_(2) + x, lambda x: x.reshape(-1).mul_(2).sum() + x, torch.sin],
    ids=["returned", "contiguous", "reshape", "read"],
)
def test_a_slice_keeps_its_gaps_so_that_a_copy_of_it_is_one(read, remedy):
    given = random(6, 3).requires_grad_(), random(2, 6, 9)
    summary = assert_laid_out_as_eager(lambda *each: read(sliced(*each)), remedy, *given)
    assert bool(summary) == (remedy == "causal-conv")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_strides_that_follow_the_input(is_transposed):
    signal = random(2, 9, 6).mT if is_transposed else random(2, 6, 9)
    assert assert_laid_out_as_eager(lambda *each: shifted_sums(*each), "causal-conv", random(6, 3), signal)


@pytest.mark.parametrize("read", [lambda x: x, lambda x: x.transpose(1, 2).view(-1)], ids=["returned", "viewed"])
def test_a_scan_has_eagers_strides(read):
    left, right = random(2, 2, 5, 3, 8)
    given = left, random(2, 5, 3), random(2, 5, 3, 4), right, -random(3).abs()
    assert assert_laid_out_as_eager(lambda *each: read(heads_first(*each)), "linear-scan", *given)


def in_chunks(left, step, inputs, right, rates):
    """As transformers' Mamba-2, it cuts off what filled the last chunk."""
    out = recurrence(left, step, inputs, right, rates)
    return F.pad(out, (0, 0, 0, 0, 0, -out.shape[1] % 4))[:, : out.shape[1]]


def checkpointed(x, read):
    return checkpoint(lambda *each: read(in_chunks(*each)), *x, use_reentrant=False)


@pytest.mark.filterwarnings("ignore:Ceiling Scout")
@pytest.mark.parametrize("run", [lambda x, read: read(in_chunks(*x)), checkpointed], ids=["plain", "checkpointed"])
@pytest.mark.parametrize(
    ("read", "shows"),
    [
        (lambda x: x, True),
        (lambda x: x.contiguous().mul_(2) + x, True),
        (lambda x: x.reshape(-1).mul_(2).sum() + x, True),
        (lambda x: (x if x.is_contiguous() else x.clone()).mul_(2) + x, True),
        (lambda x: x.flatten(2).sin(), False),
        (lambda x: x.add_(1).sin(), False),
    ],
    ids=["returned", "contiguous", "reshape", "asked", "read", "written"],
)
def test_a_scan_with_gaps_at_some_lengths_gets_the_kernel_only_where_they_cannot_show(read, shows, run):
    def function(*given):
        return run(given, read)

    forward = rewritten(function, "linear-scan")
    for length in (5, 8, 7):
        left, right = random(2, 2, length, 3, 8)
        given = left, random(2, length, 3), random(2, length, 3, 4), right, -random(3).abs()
        torch.testing.assert_close(forward(*given), function(*given), atol=1e-3, rtol=1e-3, check_stride=True)
    assert bool(forward.notices.reasons) == shows != bool(forward.remedies[0].summary())


def in_pairs(left, step, inputs, right, rates):
    out = recurrence(left, step, inputs, right, rates)
    return F.pad(out, (0, 0, 0, 0, 0, out.shape[1] % 2))[:, : out.shape[1]]


@pytest.mark.filterwarnings("ignore:Ceiling Scout")
def test_the_shortest_chunk_leaves_gaps_too():
    left, right = random(2, 2, 5, 3, 8)
    given = left, random(2, 5, 3), random(2, 5, 3, 4), right, -random(3).abs()
    assert_laid_out_as_eager(lambda *each: in_pairs(*each), "linear-scan", *given)


def with_its_last_state(left, step, inputs, right, rates):
    state, states, step = 0, [], F.softplus(step)
    for token in range(inputs.shape[1]):
        dt = step[:, token, :, None, None]
        state = state * (dt * rates[:, None, None]).exp() + dt * inputs[:, token, ..., None] * right[:, token, :, None]
        states.append(state)
    states = torch.stack(states, 1)
    return (states * left[..., None, :]).sum(-1), states[:, -1]


@pytest.mark.parametrize("remedy", ["causal-conv", "linear-scan"])
def test_a_copy_of_the_last_of_several_states_is_one(remedy):
    def function(*given):
        state = with_its_last_state(*given)[1]
        return state.contiguous().mul_(2) + state

    left, right = random(2, 2, 5, 3, 8)
    given = left, random(2, 5, 3), random(2, 5, 3, 4), right, -random(3).abs()
    assert bool(assert_laid_out_as_eager(function, remedy, *given)) == (remedy == "linear-scan")


@pytest.mark.parametrize(
    ("read", "copies"),
    [(lambda x: x.mT.contiguous(), 0), (lambda x: (x.transpose(1, 2) * 2).view(2, 9, 2, 3).sum(), 0), (torch.sin, 1)],
)
def test_a_copy_is_made_only_where_the_strides_show(read, copies, monkeypatch, capsys):
    monkeypatch.setenv("CEILING_SCOUT_PRINT_GRAPHS", "1")
    assert assert_laid_out_as_eager(lambda *each: read(convolve(*each)), "causal-conv", random(6, 3), random(2, 6, 9))
    assert capsys.readouterr().err.count("scout.in_memory_order.") == copies


@pytest.mark.parametrize("noise", [torch.randn_like, lambda x: F.alpha_dropout(x, 0.5, True)], ids=["randn", "dropout"])
def test_noise_falls_on_the_elements_that_it_does_in_eager(noise):
    def noised(taps, signal):
        result = convolve(taps, signal)
        return (result + noise(result)).mT.contiguous()

    torch.manual_seed(0)
    forward, given, results = rewritten(noised, "causal-conv"), (random(6, 3), random(2, 6, 9)), []
    for run in (forward, noised):
        torch.manual_seed(1)
        results.append(run(*given))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    assert forward.remedies[0].summary()
