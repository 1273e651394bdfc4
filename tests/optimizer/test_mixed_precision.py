"""Float32 weights under autocast."""

import copy

import pytest
import torch
from imitated_graphs import imitate_graphs
from kernel_checks import DEVICE, assert_close_as_eager
from small_models import decoder, padding_mask, remedied, small_net, tokens
from torch.utils._python_dispatch import TorchDispatchMode

from ceiling_scout.kernels.ops.checksum.op import Checksums
from ceiling_scout.kernels.ops.checksum.recast import Recast
from ceiling_scout.optimizer.passes import cast_once
from ceiling_scout.optimizer.runtime.weight_casts import ChecksumsWithCasts

REMEDIES = ["fused-norm", "merged-projections", "gated-act", "rotary", "fused-loss", "float32-gradients"]


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._to_copy.default:
            self.shapes.append(args[0].shape)
        return op(*args, **(kwargs or {}))


def gradients(run, model, ids, autocast=True):
    with torch.autocast(DEVICE, torch.float16, enabled=autocast):
        loss = run(ids, labels=ids).loss
    with Casts() as casts:
        return torch.autograd.grad(
            loss * 256, [each for each in model.parameters() if each.requires_grad]
        ), casts.shapes


@pytest.mark.parametrize("names", [REMEDIES, REMEDIES[1:]], ids=["all", "norms as traced"])
def test_no_gradient_of_a_weight_or_of_a_head_is_cast(names):
    model, ids, codes = decoder("Qwen3", torch.float32, num_hidden_layers=1, num_key_value_heads=2), tokens(2, 40), []
    forward, _ = remedied(model.train(), names)
    forward.remedies[0].build = lambda run, graph, _: codes.append(graph.code) or run
    (found, casts), (expected, eagers_casts) = (gradients(run, model, ids) for run in (model, forward.original))
    exact, _ = gradients(forward.original, model.double(), ids, autocast=False)
    for three in zip(found, expected, exact, strict=True):
        assert_close_as_eager(*three)
    shapes = {weight.shape for weight in model.parameters()} | {(2, 2, 40, 32), (2, 40, 2, 32)}
    assert not shapes.intersection(casts) and shapes.intersection(eagers_casts)
    assert ".norm_and_rotate_both." in codes[0] and ".layer_and_loss." in codes[0]


def test_packed_and_grouped_heads_are_rotated_into_16_bits():
    model, ids, codes = decoder("Qwen3", torch.float32, num_hidden_layers=1).train(), tokens(), []
    forward, _ = remedied(model, ["unpad", "rotary"])
    forward.remedies[1].build = lambda run, graph, _: codes.append(graph.code) or run
    labels = ids.masked_fill(padding_mask() == 0, -100)
    with torch.autocast(DEVICE, torch.float16):
        losses = [run(ids, attention_mask=padding_mask(), labels=labels).loss for run in (model, forward.original)]
    torch.testing.assert_close(*losses, rtol=2e-3, atol=0)
    assert "torch.float16" in next(line for line in codes[0].splitlines() if ".norm_and_rotate_both." in line)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_frozen_weights_are_cast_once_and_every_write_is_seen(checkpointed, monkeypatch):
    monkeypatch.setattr(cast_once, "MIN_VALUES", 1024)
    imitate_graphs(monkeypatch)
    model, ids = decoder(dtype=torch.float32, num_hidden_layers=1).train(), tokens()
    for weight in model.parameters():
        weight.requires_grad_(weight.ndim == 1)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    forward, _ = remedied(model, ["cast-once", "cuda-graph"])
    weight = model.model.layers[0].mlp.up_proj.weight
    writes = [
        lambda: weight.data[-1, -1:].add_(5),
        lambda: weight.data.copy_(weight.flip(0)),
        lambda: setattr(weight, "data", -weight.data),
    ]
    for write in [lambda: None] * 3 + writes:
        write()
        (found, _), (expected, _) = (gradients(run, model, ids) for run in (model, forward.original))
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)
    assert "8 frozen" in forward.remedies[0].summary() and forward.remedies[1].summary()


@pytest.mark.parametrize("are_trained", [False, True])
@pytest.mark.parametrize("names", [["cast-once"], ["cast-once", "cuda-graph"]])
def test_a_backward_pass_reads_the_weights_of_its_own_call(names, are_trained, monkeypatch):
    monkeypatch.setattr(cast_once, "MIN_VALUES", 1024)
    imitate_graphs(monkeypatch)
    model, x = small_net()
    model[1:].requires_grad_(are_trained)
    eager, grads = copy.deepcopy(model), []
    forward, _ = remedied(model, names)
    for each in (model, eager):
        for factors in [[1]] * 3 + [[1, -2], [1, 1]]:
            losses = []
            for factor in factors:
                each[-1].weight.data.mul_(factor)
                with torch.autocast(DEVICE, torch.float16):
                    losses.append(each(x).sum())
            sum(losses).backward()
        grads.append(each[0].weight.grad)
    torch.testing.assert_close(*grads, rtol=1e-2, atol=1e-2)
    assert all(remedy.summary() for remedy in forward.remedies) and not forward.notices.reasons


@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_attention_hands_its_projections_one_gradient(family, monkeypatch):
    monkeypatch.setattr(cast_once, "MIN_VALUES", 1024)
    model = decoder(family, torch.float32, num_hidden_layers=1, is_decoder=True).eval()
    forward, _ = remedied(model, ["unpad", "cast-once", "merged-projections", "float32-gradients"])
    ids, mask, width = tokens(), padding_mask(), model.config.hidden_size
    labels, results = ids.masked_fill(mask == 0, -100), []
    for run in (forward.original, model):
        with torch.autocast(DEVICE, torch.float16):
            loss = run(ids, attention_mask=mask, labels=labels).loss
        with torch.profiler.profile(record_shapes=True) as profile:
            results.append(torch.autograd.grad(loss * 256, list(model.parameters())))
    largest = max(each.norm() for each in results[0])  # the keys' bias has no gradient but for rounding
    assert all((ours - each).norm() < 0.01 * each.norm() + 1e-4 * largest for each, ours in zip(*results, strict=True))
    gemms = [each.input_shapes[0][1] for each in profile.events() if each.name == "ceiling_scout::weight_gradient"]
    assert forward.remedies[0].summary() and (family == "GPT2" or gemms.count(3 * width) == 1)


def test_only_the_blocks_that_changed_are_cast_again():
    tensors = [torch.randn(size, device=DEVICE) for size in (140000, 8)]
    recast = Recast(tensors, torch.float16)
    assert all(map(torch.equal, recast.copies, (each.half() for each in tensors)))
    recast.copies[0].zero_()
    tensors[0][70000] += 1
    recast()
    assert recast.copies[0].nonzero().flatten().tolist() == list(range(2**16, 2**16 + 2**13))


def test_one_pass_gives_the_checksums_and_the_copies():
    weights = [torch.randn(size, device=DEVICE) for size in (20000, 3, 8, 64)]
    recast, summed = Recast([weights[2], weights[0]], torch.float16, joined=True), ChecksumsWithCasts()
    foreign = Recast([weights[3], torch.ones(8, device=DEVICE)], torch.float16)
    for each in (recast, foreign):
        summed.adopt(each, weights)
    weights[0].neg_()
    found = summed(weights)
    assert torch.equal(found.sums, Checksums()(weights)) and found.recasts == [recast]
    assert torch.equal(recast.copies[1], weights[0].half())
    assert not summed(weights[::-1]).recasts


@pytest.mark.parametrize(("family", "checkpointed"), [("Qwen3", False), ("Qwen3", True), ("GPT2", False)])
def test_trained_weights_are_cast_by_no_call_and_every_write_is_seen(family, checkpointed, monkeypatch):
    monkeypatch.setattr(cast_once, "MIN_VALUES", 1024)
    imitate_graphs(monkeypatch)
    model, ids = decoder(family, torch.float32, num_hidden_layers=1).train(), tokens(2, 15)
    for layer in model.modules():
        layer.train(not isinstance(layer, torch.nn.Dropout) and family != "GPT2")
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    forward, _ = remedied(model, ["cast-once", "merged-projections", "float32-gradients", "cuda-graph"])
    matrices = [weight for name, weight in model.named_parameters() if weight.ndim == 2 and "wpe" not in name]
    optimizer = torch.optim.SGD(matrices, 1e-3)
    writes = [
        lambda: None,
        lambda: [weight.data.mul_(1.5) for weight in matrices],
        lambda: model.load_state_dict({name: -value for name, value in model.state_dict().items()}),
        optimizer.step,
        lambda: setattr(matrices[2], "data", -matrices[2].data),
    ]
    for write in writes:
        write()
        (found, _), (expected, _) = (gradients(run, model, ids) for run in (model, forward.original))
        assert all((ours - each).norm() <= 0.01 * each.norm() for ours, each in zip(found, expected, strict=True))
        for weight in matrices:
            weight.grad = torch.randn_like(weight)
    model.zero_grad()
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast(DEVICE, torch.float16):
        model(ids, labels=ids)
    copied = {tuple(event.input_shapes[0]) for event in profile.events() if event.name == "aten::copy_"}
    assert copied and not copied.intersection(weight.shape for weight in matrices)
    assert "trained" in forward.remedies[0].summary() and not forward.notices.reasons


WRITES_IN_FORWARD = {
    ".data": lambda weight: weight.data.mul_(-1),
    "a view": lambda weight: weight.detach()[:8].neg_(),
    "max_norm": lambda weight: torch.nn.functional.embedding(torch.arange(64, device=DEVICE), weight, max_norm=0.1),
    "max_norm of bags": lambda weight: torch.nn.functional.embedding_bag(
        torch.arange(64, device=DEVICE)[None], weight, None, 0.1
    ),
}


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("write", WRITES_IN_FORWARD.values(), ids=WRITES_IN_FORWARD)
def test_a_weight_that_forward_writes_to_is_cast_after_that(write, is_trained, monkeypatch):
    class Constrained(torch.nn.Linear):
        def forward(self, x):
            write(self.weight)
            return super().forward(x)

    monkeypatch.setattr(cast_once, "MIN_VALUES", 1024)
    model, x = Constrained(64, 64).to(DEVICE), torch.randn(5, 64, device=DEVICE)
    model.weight.requires_grad_(is_trained)
    eager = copy.deepcopy(model)
    remedied(model, ["cast-once"])
    for _ in range(2):
        with torch.autocast(DEVICE, torch.float16):
            torch.testing.assert_close(model(x), eager(x))


@pytest.mark.parametrize("writes", [False, True])
def test_a_result_that_is_written_to_after_an_idle_dropout(writes):
    nn, x = torch.nn, torch.randn(5, 64, device=DEVICE)
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.0), nn.Hardtanh(inplace=writes)).to(DEVICE)
    forward, _ = remedied(model, ["float32-gradients"])
    with torch.autocast(DEVICE, torch.float16):
        results = [run(x).sum() for run in (model, forward.original)]
    torch.testing.assert_close(*(torch.autograd.grad(y, model[0].weight) for y in results), atol=1e-2, rtol=1e-2)
    assert forward.remedies[0].num_matches == (not writes)
