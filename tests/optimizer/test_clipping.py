"""Clipping within Adam's pass trains as torch's does, and nobody can see a gradient that is not clipped."""

import copy

import pytest
import torch
from imitated_graphs import imitate_graphs
from small_models import DEVICE, small_net
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

from ceiling_scout.optimizer.install import RemediedForward, install
from ceiling_scout.optimizer.runtime import clipping


class Job:
    def __init__(self, planned, fused=True, dtype=torch.float32):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(96, 96), nn.Linear(96, 3)).to(DEVICE, dtype)
        self.weights, self.x = list(self.model.parameters()), torch.randn(5, 96, device=DEVICE, dtype=dtype)
        groups = [{"params": self.weights[1::2]}, {"params": self.weights[::2], "weight_decay": 0.1}]
        self.optimizer = optim.AdamW(groups, 0.01, eps=1e-3, fused=fused)
        names = ["fused-optimizer"] * planned
        self.undo = install(self.model, RemediedForward(self.model, names, strict=True, optimizer=self.optimizer))

    def backward(self):
        self.model(self.x).square().sum().backward()

    def train(self, before_clip=lambda job: None, after_clip=lambda job, held: None, max_norms=(0.5, 0.5, 1e9, 0.5)):
        seen, self.waited = [], []
        for max_norm in max_norms:
            self.optimizer.zero_grad()
            self.backward()
            held = before_clip(self)
            norm = clip_grad_norm_(self.model.parameters(), max_norm)
            self.waited.append(clipping._waiting is not None)
            look = after_clip(self, held)
            self.optimizer.step()
            seen.append([norm, look, [weight.grad.clone() for weight in self.weights]])
            assert clipping._waiting is None and set(map(type, self.weights)) == {nn.Parameter}
        self.undo()
        return seen, self.weights


@pytest.mark.parametrize("fused", [True, False])
def test_the_update_does_the_scaling(fused, monkeypatch):
    expected, scalings, multiply = Job(False, fused).train(), [], clipping.private.foreach_mul_
    monkeypatch.setattr(clipping.private, "foreach_mul_", lambda *args: scalings.append(multiply(*args)))
    torch.testing.assert_close((job := Job(True, fused)).train(), expected, rtol=1e-4, atol=1e-5)
    assert all(job.waited) and len(scalings) == 1  # the first step, which makes the state


LOOKS = {
    "reads .grad": (lambda job: None, lambda job, _: torch.tensor(job.weights[2].grad.tolist()), True),
    "reads ._grad": (lambda job: None, lambda job, _: job.weights[2]._grad.clone(), True),
    "prints a weight": (lambda job: None, lambda job, _: "Watched" in repr(job.weights[0]), True),
    "sets .grad": (lambda job: None, lambda job, _: setattr(job.weights[1], "grad", job.x[0].clone()), True),
    "runs a backward pass": (lambda job: job.model(job.x).mean(), lambda job, loss: loss.backward(), True),
    "clips again": (lambda job: None, lambda job, _: clip_grad_norm_(job.weights, 0.1), True),
    "copies the optimizer": (lambda job: None, lambda job, _: len(copy.deepcopy(job.optimizer).param_groups), True),
    "copies a weight": (lambda job: None, lambda job, _: type(copy.deepcopy(job.weights[0])) is nn.Parameter, True),
    "calls the model": (lambda job: None, lambda job, _: [job.model(job.x), clipping._waiting is None], True),
    "holds one": (lambda job: job.weights[0].grad, lambda job, held: held.clone(), False),
    "holds all": (lambda job: [each.grad for each in job.weights], lambda job, held: held[0].clone(), False),
    "holds an alias": (lambda job: job.weights[0].grad.data, lambda job, held: held.clone(), False),
}


@pytest.mark.parametrize(("before", "after", "waits"), LOOKS.values(), ids=LOOKS)
def test_whoever_looks_sees_clipped_gradients(before, after, waits):
    expected = Job(False).train(before, after)
    torch.testing.assert_close((job := Job(True)).train(before, after), expected, rtol=1e-3, atol=1e-4)
    assert set(job.waited) == {waits}


MAKERS = {
    "by place": lambda weight: nn.Parameter(weight, False),
    "by name": lambda weight: nn.Parameter(data=weight),
    "of a subclass": lambda weight: Tagged(weight),
    "of its own type": lambda weight: type(weight)(weight.data, requires_grad=False),
}


class Tagged(nn.Parameter):
    pass


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_parameter_made_from_a_weight_whose_gradient_waits(make):
    def look(job, _):
        made = make(job.weights[0])
        kinds.append((type(made), made.requires_grad, made.grad, made.data_ptr() == job.weights[0].data_ptr()))

    kinds, before = [], vars(nn.Parameter)["__new__"]
    expected = Job(False).train(after_clip=look)
    torch.testing.assert_close((job := Job(True)).train(after_clip=look), expected, rtol=1e-3, atol=1e-4)
    assert all(job.waited) and len(set(kinds)) == 1 and vars(nn.Parameter)["__new__"] is before


AFTER_THE_STEP = {
    "reads .grad": lambda job: job.weights[0].grad.clone(),
    "steps again": lambda job: job.optimizer.step(),
    "accumulates": lambda job: job.backward() or job.weights[0].grad.clone(),
    "drops one layer's": lambda job: job.model[0].zero_grad() or job.weights[2].grad.clone(),
    "zeroes them": lambda job: job.optimizer.zero_grad(set_to_none=False) or job.weights[2].grad.clone(),
    "ends the plan": lambda job: job.undo() or clipping.grad_of(job.weights[0]).clone(),
}


@pytest.mark.parametrize("look", AFTER_THE_STEP.values(), ids=AFTER_THE_STEP)
def test_gradients_that_are_dropped_unseen_are_never_scaled_in_memory(look):
    def trained(job):
        were_written = []
        for dropper in (job.optimizer, job.model, job.optimizer, job.model):
            dropper.zero_grad()
            job.backward()
            before = job.weights[0].grad.clone()
            clip_grad_norm_(job.weights, 0.5)
            job.optimizer.step()
            were_written.append(not torch.equal(before, clipping.grad_of(job.weights[0])))
        seen = look(job)
        job.undo()
        return were_written, (seen, job.weights)

    (_, expected), (were_written, found) = trained(Job(False)), trained(Job(True))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert were_written == [True, True, False, False]  # the first step makes the state, and the second shows the habit


def test_other_norms_and_a_part_of_the_weights_and_undo_leaves_no_trace():
    def torchs():
        return vars(torch.nn.utils.clip_grad).copy(), torch.autograd._engine_run_backward, nn.Module.zero_grad

    before, first, second, eager = torchs(), Job(True), Job(True), Job(False)
    for options in ({"norm_type": 1}, {"error_if_nonfinite": True}, {}):
        for weights in (slice(2), slice(None)):
            norms = [job.backward() or clip_grad_norm_(job.weights[weights], 0.5, **options) for job in (eager, first)]
            torch.testing.assert_close(*norms)
    assert clipping._waiting
    for job in (first, eager, second):
        job.undo()
    torch.testing.assert_close(*([weight.grad for weight in job.weights] for job in (first, eager)))
    assert torchs() == before


def test_a_step_that_a_scaler_skips():
    def trained(job):
        scaler, grads = torch.amp.GradScaler(DEVICE, init_scale=4), []
        for factor in (1, 1, torch.inf, 1):
            job.optimizer.zero_grad()
            scaler.scale(job.model(job.x).square().sum() * factor).backward()
            scaler.unscale_(job.optimizer)
            clip_grad_norm_(job.weights, 0.5)
            scaler.step(job.optimizer)
            scaler.update()
            grads.append(job.weights[0].grad.clone())
        job.undo()
        return grads, job.weights

    torch.testing.assert_close(trained(Job(True)), trained(Job(False)), rtol=1e-4, atol=1e-5, equal_nan=True)


def test_16_bit_gradients_are_rounded_as_torch_rounds_them():
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float16
    waited, at_once = (Job(True, dtype=dtype).train(before) for before in (lambda job: None, LOOKS["holds one"][0]))
    torch.testing.assert_close(waited, at_once, rtol=0, atol=0)


@pytest.mark.parametrize("clipped", [slice(1), slice(0, None, 2), slice(1, None)])
def test_a_step_after_only_some_were_clipped(clipped):
    def trained(job):
        for _ in range(3):
            job.optimizer.zero_grad()
            job.backward()
            clip_grad_norm_(job.weights[clipped], 0.5).zero_()
            job.optimizer.step()
        job.undo()
        return job.weights, [weight.grad for weight in job.weights]

    torch.testing.assert_close(trained(Job(True)), trained(Job(False)), rtol=1e-4, atol=1e-5)


def test_gradients_that_a_cuda_graph_has_lent_wait_too(monkeypatch):
    imitate_graphs(monkeypatch)
    model, x = small_net()
    optimizer = optim.AdamW(model.parameters())
    undo = install(model, RemediedForward(model, ["fused-optimizer", "cuda-graph"], strict=True, optimizer=optimizer))
    waited = []
    for is_viewed in [False] * 4 + [True]:
        optimizer.zero_grad()
        model(x).square().sum().backward()
        _view = model[1].weight.grad[0] if is_viewed else None
        clip_grad_norm_(model.parameters(), 0.5)
        waited.append(clipping._waiting is not None)
        optimizer.step()
    undo()
    assert waited == [True] * 4 + [False]
