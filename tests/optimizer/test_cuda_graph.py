"""The `cuda-graph` remedy. With no GPU, graphs are imitated."""

import copy

import pytest
import torch
from imitated_graphs import imitate_graphs
from small_models import DEVICE, remedied, small_net

from ceiling_scout.kernels.runtime import small
from ceiling_scout.record.live.recorder import record_steps


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    imitate_graphs(monkeypatch)


def test_new_inputs_and_sizes_give_outputs_that_last():
    model, _ = small_net()
    eager = copy.deepcopy(model)
    forward, _ = remedied(model, ["cuda-graph"])
    inputs = [torch.randn(rows, 32, device=DEVICE) for rows in [8] * 5 + [3, 5] * 5]
    with torch.no_grad():
        torch.testing.assert_close([model(x) for x in inputs], [eager(x) for x in inputs])
    assert forward.remedies[0].summary()


@pytest.mark.parametrize("turns", [[[0], [1]] * 3, [[0, 1]] * 4 + [[0], [1]]], ids=["from the start", "once captured"])
def test_a_head_that_sits_out_gets_no_gradient(turns):
    class TwoHeads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.heads = small_net()[0], torch.nn.ModuleList(torch.nn.Linear(32, 1) for _ in range(2))

        def forward(self, x):
            hidden = self.net(x)
            return [head(hidden) for head in self.heads]

    model, x = TwoHeads().to(DEVICE), small_net()[1]
    remedied(model, ["cuda-graph"])
    for used in turns:
        model.zero_grad()
        outputs = model(x)
        sum(outputs[index].sum() for index in used).backward()
        assert [head.bias.grad is not None for head in model.heads] == [0 in used, 1 in used]
        assert all(parameter.grad is not None for parameter in model.net.parameters())


def test_a_replay_follows_changed_and_moved_weights():
    model, x = small_net()
    eager = copy.deepcopy(model)
    forward, _ = remedied(model, ["cuda-graph"])
    with torch.no_grad():
        for change in range(8):
            for each in (model, eager):
                weight = each[1].weight
                weight.data = weight.data + 0.1 if change % 2 else weight.data.mul_(1.1)
            torch.testing.assert_close(model(x), eager(x))
    assert forward.remedies[0].summary()


def test_replays_with_accumulation_two_forwards_and_batch_statistics():
    torch.manual_seed(0)
    model, x = small_net()
    if DEVICE == "cuda":  # the imitation runs what it captures, so it would update the statistics once too often
        model.insert(2, torch.nn.BatchNorm1d(32).cuda())
    eager = copy.deepcopy(model)
    forward, _ = remedied(model, ["cuda-graph"])
    for each in (model, eager):
        for scale in range(1, 7):
            first, second = each(x * scale), each(x.flip(1))
            (first.square().sum() + second.sum()).backward()
    assert forward.remedies[0].summary()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.gpu
def test_a_replay_draws_new_dropout_and_follows_the_seed():
    model, x = small_net()
    model.append(torch.nn.Dropout(0.5))
    forward, _ = remedied(model, ["cuda-graph"])
    with torch.no_grad():
        outputs = [model(x) for _ in range(5)]
        torch.manual_seed(1)
        first = model(x)
        torch.manual_seed(1)
        assert torch.equal(first, model(x)) and not torch.equal(outputs[-1], outputs[-2])
    assert forward.remedies[0].summary()


@pytest.mark.parametrize("hazard", [pytest.param("sync", marks=pytest.mark.gpu), "write"])
def test_what_a_replay_cannot_repeat_is_not_captured(hazard):
    class Hazard(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small_net()[0]

        def forward(self, x):
            return self.net(x.add_(1) if hazard == "write" else x + torch.tensor([1.0] * 32, device=DEVICE))

    model, x = Hazard(), torch.zeros(8, 32, device=DEVICE)
    forward, _ = remedied(model, ["cuda-graph"])
    with torch.no_grad():
        outputs = [model(x) for _ in range(5)]
        torch.testing.assert_close(outputs[-1], model.net(x if hazard == "write" else x + 1))
    assert forward.remedies[0].summary() is None and x.max() == (5 if hazard == "write" else 0)


@pytest.mark.parametrize("effect", ["write through data", "statistics", "new data", "grad mode"])
def test_effects_that_no_version_counter_shows_happen_on_every_call(effect):
    class Effect(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.plain = small_net()[0], torch.ones(2, 32, device=DEVICE)

        def forward(self, x):
            if effect == "write through data":
                self.plain.data.add_(x[:2])
            elif effect == "statistics":
                x = torch.nn.functional.batch_norm(x, self.plain[0], self.plain[1], training=True)
            elif effect == "new data":
                self.net[1].weight.data = self.net[1].weight.data * 0.9
            x = self.net(x)
            torch.set_grad_enabled(effect != "grad mode")
            return x

    model, x = Effect(), small_net()[1]
    eager, found = copy.deepcopy(model), []
    remedied(model, ["cuda-graph"])
    for each in (model, eager):
        for _ in range(5):
            with torch.enable_grad():
                each(x).backward(x)
        found.append([each.plain, each.state_dict(), each.net[1].weight.grad])
    torch.testing.assert_close(*found)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Running without a CUDA graph")
def test_training_goes_on_after_a_failed_capture():
    class SyncsInBackward(torch.nn.Module):
        def forward(self, x):
            return x.sigmoid().prod(-1, keepdim=True) + x

    model, x = small_net()
    model.extend([torch.nn.Dropout(0.5), SyncsInBackward()])
    remedied(model, ["cuda-graph"])
    for _ in range(5):
        model.zero_grad()
        model(x).sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_live_recording_sees_the_ops_of_a_graph():
    model, x = small_net()
    expected = model(x)
    remedied(model, ["cuda-graph"])
    outputs = []
    workload = record_steps(torch.no_grad()(lambda: outputs.append(model(x))), skip=4, steps=1)
    assert workload.graphs_off and not any(kernel.replayed for op in workload.ops for kernel in op.kernels)
    torch.testing.assert_close(outputs, [expected] * 6)


def lenders_of(forward):
    return [runner._lender for remedy in forward.remedies for runner in getattr(remedy, "_runners", ())]


KEEPERS = {
    "nothing": lambda model, loss: loss.backward(),
    "the gradients": lambda model, loss: (loss.backward(), [each.grad for each in model.parameters()])[1],
    "views": lambda model, loss: (loss.backward(), [each.grad.view(-1) for each in model.parameters()])[1],
    "what autograd.grad returns": lambda model, loss: torch.autograd.grad(loss, list(model.parameters())),
}


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("keeper", KEEPERS)
def test_no_replay_overwrites_a_gradient_that_is_held(keeper, accumulated):
    model, x = small_net()
    eager = copy.deepcopy(model)
    forward, undo = remedied(model, ["cuda-graph"])
    kept, loans = {model: [], eager: []}, 0
    for each in kept:
        for step in range(12):
            held = KEEPERS[keeper if step > 3 else "nothing"](each, each(x * (step + 1)).square().sum())
            kept[each] += [*(held or ()), *(p.grad.clone() for p in each.parameters() if p.grad is not None)]
            loans += each is model and lenders_of(forward)[0].loan is not None
            if step % accumulated == 0:
                each.zero_grad()
    undo()
    torch.testing.assert_close(kept[model], kept[eager], rtol=1e-4, atol=1e-4)
    assert loans >= (10 if keeper == "nothing" else 1)


def test_two_weights_with_the_same_gradient_each_get_their_own():
    class Summed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.parts = small_net()[0], torch.nn.ParameterList(torch.randn(8, 32) for _ in range(2))

        def forward(self, x):
            return self.net(self.parts[0] + self.parts[1] + x)

    model, x = Summed().to(DEVICE), small_net()[1]
    remedied(model, ["cuda-graph"])
    for _ in range(5):
        model.zero_grad()
        model(x).square().sum().backward()
    model.parts[0].grad.zero_()
    assert model.parts[1].grad.any()


def test_gradients_outlive_the_plan_and_give_its_pool_back():
    model, x = small_net()
    forward, undo = remedied(model, ["cuda-graph"])
    for _ in range(5):
        model.zero_grad()
        model(x).square().sum().backward()
    grad = model[1].weight.grad
    values, address = grad.clone(), grad.data_ptr()
    assert lenders_of(forward)[0].loan.is_held()
    undo()
    assert grad is model[1].weight.grad and grad.data_ptr() != address and torch.equal(grad, values)


def test_a_gradient_is_laid_out_as_its_weight_within_the_graph():
    class Turned(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.weight = small_net()[0], torch.nn.Parameter(torch.randn(8, 32, device=DEVICE))

        def forward(self, x):
            return self.net(x)[:, :8] * self.weight.T[: len(x)]

    model, x = Turned(), torch.randn(32, 32, device=DEVICE)
    eager, (forward, _) = copy.deepcopy(model), remedied(model, ["cuda-graph"])
    for each in (model, eager) * 4:
        each.zero_grad()
        each(x).sin().sum().backward()
    torch.testing.assert_close(model.weight.grad, eager.weight.grad)
    (replay,) = forward.remedies[0]._runners[0].replays.values()
    assert model.weight.grad.data_ptr() in [grad.data_ptr() for grad in replay.grads._lendable]


@pytest.mark.parametrize(("classes", "runs_as_traced"), [(2, True), (2**14, False)])
def test_a_small_loss_after_a_graph_break_runs_as_it_was_traced(classes, runs_as_traced, monkeypatch):
    class Broken(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.head = small_net()[0], torch.nn.Linear(32, classes, device=DEVICE)

        def forward(self, x, labels):
            logits = self.head(self.net(x))
            torch._dynamo.graph_break()
            return torch.nn.functional.cross_entropy(logits.float(), labels)

    monkeypatch.setattr(small, "EAGER_BELOW", 2**20)
    model, x = Broken(), small_net()[1]
    remedied(model, ["cuda-graph"])
    loss = model(x, torch.zeros(len(x), dtype=torch.int64, device=DEVICE))
    assert ("NllLoss" in loss.grad_fn.name()) == runs_as_traced
