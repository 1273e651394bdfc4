"""Expert layers are found by what they do, however they are spelled, and near misses are left alone."""

import copy
import random as chance
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from imitated_graphs import imitate_graphs
from kernel_checks import DEVICE, random
from mixtures import Loop, Mlp, Routed, Stacks, WithShared, plain_mlp
from padded_batches import texts
from small_models import decoder, randomized, remedied, tokens
from torch import nn

from ceiling_scout.optimizer import backend
from ceiling_scout.optimizer.experts.probe import match_experts
from ceiling_scout.optimizer.hf import decode_step
from ceiling_scout.optimizer.install import RemediedForward
from ceiling_scout.optimizer.verify.checker import AccuracyChecker
from ceiling_scout.optimizer.verify.snapshot import preserved


@pytest.fixture
def built(monkeypatch):
    """The code of each graph, as the remedies leave it."""
    codes, rewrite = [], backend._rewrite
    monkeypatch.setattr(backend, "_rewrite", lambda graph, *rest: (rewrite(graph, *rest), codes.append(graph.code)))
    return codes


def qwen(implementation="grouped_mm", dtype=torch.float32, **options):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 1}
    model = decoder("Qwen3Moe", dtype, norm_topk_prob=True, **sizes | options)
    model.set_experts_implementation(implementation)
    return model


def results(run, model, *args, **kwargs):
    y = run(*args, **kwargs)
    y = y if torch.is_tensor(y) else y[0]
    return y, *torch.autograd.grad(y.sin().sum(), list(model.parameters()), allow_unused=True)


def assert_as_eager(model, forward, *args, **kwargs):
    found, expected = (results(each, model, *args, **kwargs) for each in (model, forward.original))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    return found


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_each_of_transformers_spellings_is_one_op_in_one_graph(implementation, built):
    model, ids = qwen(implementation).train(), tokens(2, 5)
    forward, undo = remedied(model, ["experts"])
    assert_as_eager(model, forward, ids, labels=ids)
    assert len(built) == 1 and "stacked_experts" in built[0] and "route_tokens" in built[0]
    assert forward.remedies[0].can_be_left_out() == (implementation != "eager")
    undo()
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("family", ["Mixtral", "Olmoe", "Qwen2Moe"])
def test_other_families_match(family):
    model = decoder(family, num_hidden_layers=1, eos_token_id=0, moe_intermediate_size=16)
    assert [name for name, module in model.named_modules() if match_experts(module)] == ["model.layers.0.mlp.experts"]


@pytest.mark.parametrize("make", [WithShared, lambda: Loop(expert=plain_mlp), Routed], ids=["loop", "biases", "stacks"])
def test_hand_written_layers(make, built):
    model, x = nn.Sequential(make()).to(DEVICE), random(2, 5, 64)
    forward, _ = remedied(model, ["experts"])
    assert_as_eager(model, forward, x)
    with torch.no_grad():
        torch.testing.assert_close(model(x[:1, :1]), forward.original(x[:1, :1]))
    assert len(built) == 2 and all("_experts" in code and "topk" not in code for code in built)


def test_an_expert_that_the_loop_skips_gets_no_gradient():
    model = nn.Sequential(Loop(skips=True)).to(DEVICE)
    model[0].router.bias.data[1] = -99
    forward, _ = remedied(model, ["experts"])
    found = assert_as_eager(model, forward, random(2, 5, 64))
    assert sum(each is None for each in found) == 3 and forward.remedies[0].summary()


def test_an_input_that_is_written_to_afterwards():
    class Residual(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            return hidden.add_(self[1](hidden))

    model, x = Residual(nn.Linear(64, 64), Loop()).to(DEVICE), random(2, 5, 64)
    model[1].router.requires_grad_(False)
    forward, _ = remedied(model, ["experts"])
    found, expected = (torch.autograd.grad(run(x).sum(), model[0].weight) for run in (model, forward.original))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert forward.remedies[0].summary() and not forward.notices.reasons


class WithoutAutocast(Loop):
    def route(self, rows):
        with torch.autocast(DEVICE, enabled=False):
            return super().route(rows)


class Widened(Loop):
    def route(self, rows):
        logits, choices = F.linear(rows.float(), self.router.weight.float(), self.router.bias.float()).topk(2)
        return logits.softmax(-1), choices


@pytest.mark.parametrize(("make", "dtype"), [(WithoutAutocast, torch.float32), (Widened, torch.float16)])
def test_a_router_that_is_kept_in_float32(make, dtype):
    model, x = nn.Sequential(make()).to(DEVICE, dtype), random(2, 5, 64, dtype=dtype)
    model[0].router.bias.data += 1000  # so that 16 bits cannot tell the logits apart
    forward, _ = remedied(model, ["experts"])
    with torch.no_grad(), torch.autocast(DEVICE, torch.float16, enabled=dtype == torch.float32):
        torch.testing.assert_close(model(x), forward.original(x), atol=5e-3, rtol=5e-3)


def test_experts_that_are_skipped_for_a_small_weight_are_left_alone():
    class Thresholded(Stacks):
        def forward(self, rows, weights, choices):
            return super().forward(rows, weights * (weights > 0.01), choices)

    assert match_experts(Stacks()) and not match_experts(Thresholded())


def test_a_hook_or_a_change_after_the_plan_is_honoured():
    model, x, seen = nn.Sequential(Loop()).to(DEVICE), random(1, 3, 64), []
    forward, _ = remedied(model, ["experts"])
    assert_as_eager(model, forward, x)
    hook = model[0].experts[0].register_forward_hook(lambda *_: seen.append(1))
    model(x)
    hook.remove()
    assert seen == [1]
    for expert in model[0].experts:
        expert.act = nn.ReLU()
    assert_as_eager(model, forward, x)


def test_ctrl_c_during_a_probe_leaves_no_forward_of_ours(monkeypatch):
    def match_only_the_first(module):
        if module is model[1]:
            raise KeyboardInterrupt
        return match_experts(module)

    model = nn.Sequential(Loop(), Loop(count=3)).to(DEVICE)
    monkeypatch.setattr("ceiling_scout.optimizer.passes.experts.match_experts", match_only_the_first)
    remedied(model, ["experts"])
    with pytest.raises(KeyboardInterrupt):
        model(random(1, 3, 64))
    assert "forward" not in vars(model[0])


class Clamped(Mlp):
    def forward(self, x):
        return self.w2(self.act(self.w3(x).clamp(max=7)) * self.w1(x))


class Detached(Mlp):
    def forward(self, x):
        return self.w2(self.act(self.w3(x.detach())) * self.w1(x))


class Dropped(Mlp):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.01, self.training)


class WithCapacity(Loop):
    def tokens_of(self, choices, index):
        return [each[: max(16, 3 * len(choices) // 4)] for each in super().tokens_of(choices, index)]


class KeepsItsLoss(Loop):
    def route(self, rows):
        self.aux_loss = self.router(rows).square().mean()
        return super().route(rows)


LOSSES = []


class ReportsItsLoss(Loop):
    def route(self, rows):
        LOSSES.append(self.router(rows).square().mean())
        return super().route(rows)


def report(loss):
    LOSSES.append(loss)


class Ledger:
    losses = LOSSES


class ReportsByAFunction(Loop):
    def route(self, rows):
        report(rows.mean())
        return super().route(rows)


class ReportsToAClass(Loop):
    def route(self, rows):
        Ledger.losses.append(rows.mean())
        return super().route(rows)


class ReportsToItsClass(Loop):
    losses = LOSSES

    def route(self, rows):
        self.losses.append(rows.mean())
        return super().route(rows)


class ReportsByACallback(Loop):
    def __init__(self):
        super().__init__()
        self.report = LOSSES.append

    def route(self, rows):
        self.report(rows.mean())
        return super().route(rows)


class WithAFixedCapacity(Loop):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(capacity=512)

    def tokens_of(self, choices, index):
        return [each[: self.config.capacity] for each in super().tokens_of(choices, index)]


class WithALiteralCapacity(Loop):
    def tokens_of(self, choices, index):
        return [each[:512] for each in super().tokens_of(choices, index)]


CAPACITY = 512


class WithAGlobalCapacity(Loop):
    def tokens_of(self, choices, index):
        return [each[:CAPACITY] for each in super().tokens_of(choices, index)]


class SeldomDropped(Loop):
    def forward(self, x):
        return x * 0 if torch.rand(()) < 1e-4 else super().forward(x)


class SeldomDroppedByPython(Loop):
    def forward(self, x):
        return x * 0 if chance.random() < 1e-4 else super().forward(x)


class Balanced(Loop):
    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.zeros(4))

    def route(self, rows):
        logits, choices = (self.router(rows) + self.bias).topk(2)
        return logits.softmax(-1), choices


NEAR_MISSES = [Clamped, Detached, Dropped, WithCapacity, WithAFixedCapacity, Balanced, SeldomDropped]
NEAR_MISSES += [SeldomDroppedByPython, KeepsItsLoss, ReportsItsLoss, ReportsByAFunction, ReportsToAClass]
NEAR_MISSES += [ReportsToItsClass, ReportsByACallback, WithALiteralCapacity, WithAGlobalCapacity]


def swiglu(gate, up):
    return F.silu(gate) * up


class WithAHelper(Mlp):
    def forward(self, x):
        return self.w2(swiglu(self.w3(x), self.w1(x)))


def test_a_helper_that_only_computes_is_no_obstacle():
    assert match_experts(Loop(expert=WithAHelper))


@pytest.mark.parametrize("kind", NEAR_MISSES)
def test_near_misses_are_left_alone(kind):
    module = Loop(expert=kind) if issubclass(kind, Mlp) else kind()
    before, state = set(vars(module)), torch.get_rng_state()
    assert match_experts(module) is None
    assert set(vars(module)) == before and not LOSSES and torch.get_rng_state().equal(state)
    assert match_experts(Loop())


@pytest.mark.parametrize(("checkpoints", "aux_loss"), [(False, False), (True, False), (False, True)])
def test_padding_is_removed_through_it_also_while_the_routing_is_held(checkpoints, aux_loss, built):
    model, batch = qwen("eager", torch.float16, output_router_logits=aux_loss).train(), texts([9, 3, 5])
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def step():
        loss = model(**batch, labels=labels).loss
        loss.backward()
        return loss.detach()

    forward = RemediedForward(model, ["unpad", "experts", "fused-loss"], strict=True)
    with preserved(model, None) as snapshot:
        AccuracyChecker(model, step, snapshot).check(forward)
    assert any(all(name in code for name in ("varlen_attention", "stacked_experts", "held_choices")) for code in built)
    assert all(remedy.summary() for remedy in forward.remedies)


def test_generate_gives_the_same_tokens_with_a_fused_router(built, monkeypatch):
    model, ids = qwen(use_cache=True).eval(), tokens(1, 4)
    expected = copy.deepcopy(model).generate(ids, max_new_tokens=3, do_sample=False)
    imitate_graphs(monkeypatch)
    monkeypatch.setattr(decode_step, "CAPTURED_ON", (DEVICE,))
    forward, _ = remedied(model, ["experts", "static-cache"])
    assert model.generate(ids, max_new_tokens=3, do_sample=False).equal(expected)
    assert built and all("stacked_experts" in code and "softmax" not in code for code in built)
    assert all(remedy.summary() for remedy in forward.remedies)


@pytest.mark.parametrize("are_trained", [True, False])
def test_float32_experts_are_cast_only_when_they_change(are_trained, monkeypatch):
    monkeypatch.setattr("ceiling_scout.optimizer.passes.cast_once.MIN_VALUES", 4096)
    model, ids = qwen("eager").train(), tokens()
    for name, weight in model.named_parameters():
        weight.requires_grad_(weight.ndim == 1 or (are_trained and "experts" in name))
    stacks = list(model.model.layers[0].mlp.experts.parameters())
    forward, _ = remedied(model, ["cast-once", "experts"])
    for factor in (1, -3):
        stacks[1].data.mul_(factor)
        with torch.autocast(DEVICE, torch.float16):
            with torch.profiler.profile(record_shapes=True) as profile:
                found = model(ids).logits
            expected = forward.original(ids).logits
        assert (found - expected).norm() < 0.01 * expected.norm()
    cast = {tuple(event.input_shapes[0]) for event in profile.events() if event.name == "aten::_to_copy"}
    assert cast and not cast.intersection(each.shape for each in stacks)


def test_under_autocast_and_aot_autograd(built):
    model, x = randomized(nn.Sequential(Routed()), torch.float32), random(2, 5, 64)
    forward, _ = remedied(model, ["experts"])
    forward.remedies[0].build = lambda run, graph, _: torch.compile(graph, backend="aot_eager", fullgraph=True)
    with torch.autocast(DEVICE, torch.float16):
        found, expected = (results(each, model, x) for each in (model, forward.original))
    assert "stacked_experts" in built[0]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_loop_trains_in_cuda_graphs_with_its_balancing_loss(is_padded):
    model = qwen("eager", torch.bfloat16, output_router_logits=True).train()
    batch = texts([40, 9, 23]) if is_padded else {"input_ids": tokens(3, 40)}
    batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)
    eager_loss = model(**batch).loss
    expected = torch.autograd.grad(eager_loss, model.lm_head.weight)[0]
    forward, _ = remedied(model, ["unpad", "experts", "fused-loss", "cuda-graph"])
    for _ in range(6):
        model.zero_grad()
        (loss := model(**batch).loss).backward()
    assert abs(loss - eager_loss) < 0.02 and (model.lm_head.weight.grad - expected).norm() < 0.1 * expected.norm()
    assert sum(bool(remedy.summary()) for remedy in forward.remedies) == 3 + is_padded
