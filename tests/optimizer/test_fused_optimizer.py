"""With its update fused, an optimizer trains, saves and is scheduled as it did."""

import copy
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from small_models import DEVICE
from torch import nn, optim

from ceiling_scout.compat import torch as private
from ceiling_scout.optimizer.install import RemediedForward, install, running
from ceiling_scout.optimizer.pipeline import make_remedies
from ceiling_scout.optimizer.runtime import adam_step

OPTIMIZERS = {
    "Adam": lambda weights: optim.Adam(weights, 0.01, weight_decay=0.1, eps=1e-4),
    "AdamW": lambda weights: optim.AdamW([{"params": weights[:2], "lr": 0.02}, {"params": weights[2:]}], eps=1e-4),
    "fused AdamW": lambda weights: optim.AdamW(weights[1:], 0.01, eps=1e-4, fused=True),  # torch's takes no gaps
    "SGD": lambda weights: optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.01, nesterov=True),
    "Adagrad": lambda weights: optim.Adagrad(weights, 0.05, lr_decay=0.1, eps=1e-4),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
        self.head, self.spare = nn.Linear(8, 5), nn.Linear(8, 5)
        self.gapped = nn.Parameter(torch.ones(10, device=DEVICE)[::2])

    def forward(self, x, with_spare):
        x = self.conv(x).mean((2, 3))
        return self.head(x) * self.gapped + (self.spare(x) if with_spare else 0)


def fused(model, optimizer):
    return RemediedForward(model, ["fused-optimizer"], strict=True, optimizer=optimizer)


def trained(make_optimizer, fused_at, scaled=False):
    torch.manual_seed(0)
    model = Net().to(DEVICE)
    optimizer = make_optimizer(list(model.parameters()))
    schedule, forward = optim.lr_scheduler.StepLR(optimizer, 2, 0.5), fused(model, optimizer)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024, enabled=scaled)
    if reason := forward.remedies[0].unsupported_reason():
        assert isinstance(optimizer, optim.Adagrad) and DEVICE == "cuda", reason
        pytest.skip(reason)
    for step, x in enumerate(torch.randn(8, 3, 4, 6, 6, device=DEVICE)):
        with running(model, forward) if step in fused_at else nullcontext():
            loss = model(x, with_spare=step % 3 == 2).square().mean()  # so that step counts differ
            scaler.scale(loss * (torch.inf if scaled and step == 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
    assert bool(forward.remedies[0].summary()) == bool(fused_at) and not forward.traced_anything
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_switching_back_and_forth_trains_as_eager_does(name, scaled):
    weights, saved = trained(OPTIMIZERS[name], {0, 1, 3, 4, 5, 7}, scaled)
    eager_weights, eager_saved = trained(OPTIMIZERS[name], set(), scaled)
    torch.testing.assert_close([weights, saved["state"]], [eager_weights, eager_saved["state"]], rtol=1e-3, atol=1e-4)
    assert saved["param_groups"] == eager_saved["param_groups"]


def linear_job():
    model = nn.Linear(8, 8).to(DEVICE)
    model(torch.randn(4, 8, device=DEVICE)).sum().backward()
    return model, optim.AdamW(model.parameters(), 0.1, weight_decay=0)


def test_hooks_and_closures_come_first_and_undo_leaves_no_trace():
    model, optimizer = linear_job()
    attributes, before = set(vars(optimizer)), model.weight.clone()
    undo = install(model, forward := fused(model, optimizer))
    optimizer.register_step_pre_hook(lambda *_: model.weight.grad.zero_() is None or None)
    version = model.bias._version
    assert optimizer.step(lambda: 7) == 7 and forward.remedies[0].summary()
    assert torch.equal(model.weight, before) and model.bias._version > version
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert "_init_group" not in vars(pickle.loads(pickle.dumps(optimizer)))
    undo()
    assert set(vars(optimizer)) == attributes


def test_a_step_that_the_user_compiles_is_taken_once():
    model, optimizer = linear_job()
    before = model.bias.clone()
    install(model, fused(model, optimizer))
    step = torch.compile(optimizer.step, backend="eager")
    step()
    step()
    torch.testing.assert_close(model.bias, before - 0.2)


def test_sparse_gradients_are_left_to_torch():
    model = nn.Embedding(8, 8, sparse=True).to(DEVICE)
    optimizer, before = optim.SGD(model.parameters(), 1.0), model.weight.clone()
    install(model, fused(model, optimizer))
    model(torch.arange(8, device=DEVICE)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.weight, before - 1)


@pytest.mark.parametrize(("dtype", "rate"), [(torch.float16, 0.5), (torch.float32, np.array(0.5))])
def test_a_group_added_later_that_the_fused_kernel_cannot_take(dtype, rate):
    model, _ = linear_job()
    optimizer, added = optim.SGD(model.parameters(), 0.1), nn.Parameter(torch.ones(64, dtype=dtype))
    install(model, fused(model, optimizer))
    optimizer.add_param_group({"params": [added], "lr": rate})
    added.sum().backward()
    optimizer.step()
    assert (added == 0.5).all()


def unsupported_reason(model, optimizer):
    return make_remedies(["fused-optimizer"], model, optimizer)[0].unsupported_reason()


def test_a_wrong_update_is_caught(monkeypatch):
    launch = adam_step.AdamLaunch.__call__
    model, optimizer = linear_job()
    assert unsupported_reason(model, optimizer) is None
    monkeypatch.setattr(
        adam_step.AdamLaunch, "__call__", lambda self, step, group, clip: launch(self, step + 1, group, clip=clip)
    )
    assert "update has an error of" in unsupported_reason(model, optimizer)


def test_other_optimizers_are_left_alone():
    class Clipping(optim.AdamW):
        def step(self):
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            super().step()

    model, _ = linear_job()
    assert "no fused update for Clipping" in unsupported_reason(model, Clipping(model.parameters()))
    assert "no fused update for RMSprop" in unsupported_reason(model, optim.RMSprop(model.parameters()))
    assert "already fused" in unsupported_reason(model, optim.SGD(model.parameters(), fused=True))


def aliased(kind):
    flat = torch.randn(64, device=DEVICE)
    first, other = nn.Parameter(flat[:32]), nn.Parameter(torch.randn(5, 3, device=DEVICE))
    second = {"twice": first, "tied": flat[:32], "overlapping": flat[16:48], "gapped": flat[::2], "apart": flat[32:]}[
        kind
    ]
    return [first, other, second if second is first else nn.Parameter(second)]


def stepped(make_optimizer, weights, is_fused, between=lambda step, weights, optimizer: None, steps=4):
    optimizer = make_optimizer(weights)
    forward = fused(model := nn.ParameterList(weights), optimizer)
    with running(model, forward) if is_fused else nullcontext():
        for step in range(steps):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            between(step, weights, optimizer)
            optimizer.step()
    assert bool(forward.remedies[0].summary()) == is_fused
    state = optimizer.state_dict()["state"]
    raised = [t._version > 0 for t in (*weights, *(each.get("exp_avg", weights[0]) for each in state.values()))]
    return weights, state, [weight.grad for weight in weights], raised


def assert_as_eager(make_optimizer, make_weights, **options):
    results = []
    for is_fused in (True, False):
        torch.manual_seed(0)
        results.append(stepped(make_optimizer, make_weights(), is_fused, **options))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("kind", ["twice", "tied", "overlapping", "gapped", "apart"])
@pytest.mark.parametrize("cls", [optim.AdamW, optim.SGD])
def test_weights_that_share_memory(cls, kind):
    assert_as_eager(lambda weights: cls(weights, 0.1, weight_decay=0.5, foreach=False), lambda: aliased(kind))


def reload(weights, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def add_a_group(weights, optimizer):
    weights.append(nn.Parameter(torch.randn(9, device=DEVICE)))
    optimizer.add_param_group({"params": weights[-1:], "lr": 0.3})


CHANGES = {
    "no gradient": lambda weights, _: setattr(weights[1], "grad", None),
    "shared gradient": lambda weights, _: setattr(weights[1], "grad", weights[0].grad),
    "strided gradient": lambda weights, _: setattr(weights[1], "grad", weights[1].grad.T.contiguous().T),
    "moved weight": lambda weights, _: setattr(weights[0], "data", weights[0].data * 2),
    "tied later": lambda weights, _: setattr(weights[0], "data", weights[1].data),
    "new moment": lambda weights, optimizer: optimizer.state[weights[0]].update(exp_avg=torch.ones_like(weights[0])),
    "state dropped": lambda weights, optimizer: optimizer.state.pop(weights[0]),
    "counter reset": lambda weights, optimizer: optimizer.state[weights[0]]["step"].zero_(),
    "tensor rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=torch.tensor(0.3)),
    "checkpoint": reload,
    "new group": add_a_group,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_prepared_step_follows_changes(is_fused, change):
    if is_fused and DEVICE == "cuda" and change in ("strided gradient", "tied later"):
        pytest.skip("torch's fused kernel refuses the one and races on the other")
    assert_as_eager(
        lambda weights: optim.AdamW(weights, 0.1, fused=is_fused, foreach=False),
        lambda: [nn.Parameter(torch.randn(shape, device=DEVICE)) for shape in [(4, 4), (4, 4), (3,), (0,)]],
        between=lambda step, *args: step == 2 and CHANGES[change](*args),
    )


def test_fused_adam_is_listed_once_and_leaves_torch_nothing(monkeypatch):
    model = nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 8).half(), nn.Linear(8, 8)).to(DEVICE)
    optimizer, listings = optim.AdamW(model.parameters(), fused=True), []
    install(model, forward := fused(model, optimizer))
    updates = forward.remedies[0]._updates
    listing = updates.original
    updates.original = lambda *args: listings.append(1) or listing(*args)
    monkeypatch.setattr(private, "fused_adamw", None)
    monkeypatch.setattr(torch, "_fused_adamw_", None)
    for _ in range(3):
        for weight in model[:2].parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert len(listings) == 1 and [each["step"] for each in optimizer.state.values()] == [3] * 4


def test_a_channels_last_gradient_of_a_pointwise_filter_is_fused(monkeypatch):
    model = nn.Conv2d(4, 8, 1, bias=False).to(DEVICE)
    eager = copy.deepcopy(model)
    optimizers = [optim.AdamW(each.parameters(), 0.1, fused=True) for each in (eager, model)]
    install(model, fused(model, optimizers[1]))
    grad = torch.randn(8, 1, 1, 4, device=DEVICE).permute(0, 3, 1, 2)
    for each, optimizer in zip((eager, model), optimizers, strict=True):
        each.weight.grad = grad.clone() if each is model else grad.flatten().view(8, 4, 1, 1)
        optimizer.step()
        monkeypatch.setattr(torch, "_fused_adamw_", None)
    assert model.weight.grad.stride() != model.weight.stride()
    torch.testing.assert_close(model.weight, eager.weight)


@pytest.mark.filterwarnings("ignore:DTensor random operators")
def test_sharded_weights_are_left_to_torch():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def weights():
        sharded = DTensor.from_local(torch.randn(4, 4), init_device_mesh("cpu", (1,)), [Shard(0)])
        return [nn.Parameter(sharded), nn.Parameter(torch.randn(8))]

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        found = []
        for is_fused in (True, False):
            torch.manual_seed(0)
            (sharded, plain), *_ = stepped(optim.AdamW, weights(), is_fused)
            found.append((sharded.to_local(), plain))
        torch.testing.assert_close(*found)
    finally:
        torch.distributed.destroy_process_group()


def test_undo_in_any_order_removes_only_what_is_ours():
    model, optimizer = linear_job()
    wrapper = type("Wrapper", (), {"optimizer": optimizer})()  # as accelerate's
    undos = [install(each, fused(each, wrapper)) for each in (model, nn.Identity())]
    optim.lr_scheduler.StepLR(optimizer, 1)
    step = optimizer.step
    for undo in undos:
        assert "_init_group" in vars(optimizer)
        undo()
    assert "_init_group" not in vars(optimizer) and optimizer.step is step

    undo, calls = install(model, forward := fused(model, optimizer)), []
    inner = optimizer._init_group
    optimizer._init_group = lambda *args: calls.append(1) or inner(*args)
    undo()
    optimizer.step()
    assert calls and not forward.remedies[0].summary()


def test_a_copy_of_the_optimizer_steps_its_own_weights():
    class KeepsItsAttributes(optim.AdamW):
        def __getstate__(self):
            return vars(self)

    model, _ = linear_job()
    install(model, fused(model, optimizer := KeepsItsAttributes(model.parameters())))
    twin, before = copy.deepcopy(optimizer), model.bias.clone()
    bias = twin.param_groups[0]["params"][1]
    bias.grad = torch.ones_like(bias)
    twin.step()
    assert torch.equal(model.bias, before) and not optimizer.state and not torch.equal(bias, before)
