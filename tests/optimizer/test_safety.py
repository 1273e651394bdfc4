"""What people build around a model goes on working after a search, and with a plan installed."""

import copy
import signal

import pytest
import torch
import transformers as T
from small_models import DEVICE, decoder, tokens, training_step
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ceiling_scout as cs
from ceiling_scout.optimizer.install import RemediedForward, install
from ceiling_scout.optimizer.pipeline import known_remedies, make_remedies
from ceiling_scout.optimizer.verify import checker, reference
from ceiling_scout.optimizer.verify.snapshot import SavedTensor, preserved


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, 8, bias=False), nn.Linear(8, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + 0.5 * self.up(self.down(x))


def small(**options):
    model = decoder(dtype=torch.float32, **options).train()
    del model.model.layers[1:]
    return model


def tied():
    return small(tie_word_embeddings=True)


def with_lora():
    model = small().requires_grad_(False)
    layer = model.model.layers[0]
    for owner, name in [(layer.self_attn, "q_proj"), (layer.self_attn, "v_proj"), (layer.mlp, "up_proj")]:
        setattr(owner, name, Lora(getattr(owner, name)).to(DEVICE))
    return model


def with_hooks():
    model = small()
    layer = model.model.layers[0]
    layer.mlp.gate_proj.register_forward_hook(lambda module, args, output: output * 0.5)
    layer.post_attention_layernorm.register_forward_pre_hook(lambda module, args: (args[0] + 0.1,))
    model.lm_head.register_forward_hook(lambda module, args, output: output.tanh())
    return model


def tied_and_checkpointed():
    model = tied()
    model.gradient_checkpointing_enable()
    return model


def with_plan(model, optimizer=None):
    """Every remedy that keeps the precision, but for the compiler, which would take minutes."""
    names = [
        remedy.name
        for remedy in make_remedies(known_remedies(), model, optimizer)
        if not (remedy.precision or remedy.compiles or remedy.unsupported_reason())
    ]
    install(model, forward := RemediedForward(model, names, strict=True, optimizer=optimizer))
    return forward


def rewrote(forward):
    return any(remedy.rewrites() and remedy.summary() for remedy in forward.remedies)


@pytest.mark.parametrize("build", [tied_and_checkpointed, with_lora, with_hooks])
def test_training_and_loading_follow_eager(build):
    model = build()
    eager, start, weights = copy.deepcopy(model), copy.deepcopy(model.state_dict()), list(model.parameters())
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, eager)]
    forward = with_plan(model, optimizers[0])
    for step in range(5 if DEVICE == "cuda" else 2):
        ids = tokens(2, 32)
        ours, theirs = (training_step(*each, ids)() for each in zip((model, eager), optimizers, strict=True))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0, msg=f"the loss of step {step}")
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)
    for each in (model, eager):
        each.load_state_dict(start)
    torch.testing.assert_close(model(ids, labels=ids).logits + 0, eager(ids).logits, rtol=1e-3, atol=1e-4)
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True)) and rewrote(forward)


def test_the_trainer_accumulates_evaluates_and_saves(tmp_path):
    pytest.importorskip("accelerate")

    def train(model):
        torch.manual_seed(0)
        data = [{"input_ids": row, "labels": row, "unused": 0} for row in tokens(8, 32).cpu()]
        options = {"max_steps": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.1, "optim": "sgd"}
        options |= {"per_device_train_batch_size": 2, "dataloader_pin_memory": False, "disable_tqdm": True}
        trainer = T.Trainer(model, T.TrainingArguments(tmp_path, report_to=[], **options), train_dataset=data)
        losses = trainer.train().training_loss, trainer.evaluate(data[:2])["eval_loss"]
        trainer.save_model(tmp_path / "saved")
        return losses, T.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").lm_head.weight

    model = tied()
    model.config.num_hidden_layers = 1
    expected = train(copy.deepcopy(model))
    forward = with_plan(model)
    torch.testing.assert_close(train(model), expected, rtol=1e-3, atol=1e-4)
    assert rewrote(forward)


def test_an_autocast_decorator_is_still_on_after_a_search():
    model, x = nn.Linear(64, 64).to(DEVICE), torch.randn(8, 64, device=DEVICE)
    model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)  # as Accelerate does
    assert cs.optimize(model, lambda: model(x), budget_s=0.001, quiet=True).eager_error > 1e-3
    assert model(x).dtype == torch.bfloat16


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_ddp_still_reduces_after_a_search_of_the_model_within(one_rank):
    def reduce(calls, bucket):
        calls.append(bucket.index())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    model, x, calls = nn.Linear(8, 8), torch.randn(4, 8), []
    wrapper = DistributedDataParallel(model)
    wrapper.register_comm_hook(calls, reduce)
    with pytest.raises(cs.ScoutError, match="inside DistributedDataParallel"):
        cs.optimize(wrapper, lambda: wrapper(x))
    with pytest.raises(cs.ScoutError, match="Call the model itself"):
        cs.optimize(model, lambda: wrapper(x))
    plan = cs.optimize(model, lambda: model(x).square().sum().backward(), budget_s=0.001, quiet=True)
    assert 0 < plan.eager_error < 1e-5 and not calls
    wrapper(x).sum().backward()
    assert calls == [0]


def test_a_plan_runs_inside_ddp_with_many_buckets(one_rank):
    model = nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(512, 512), nn.LayerNorm(512))))
    eager, x = copy.deepcopy(model.to(DEVICE)), torch.randn(4, 512, device=DEVICE)
    forward = with_plan(model)
    for each in (DistributedDataParallel(model, bucket_cap_mb=1), eager) * (5 if DEVICE == "cuda" else 1):
        (each(x) * x).sum().backward()
    torch.testing.assert_close(*([w.grad for w in each.parameters()] for each in (model, eager)), rtol=1e-3, atol=1e-4)
    assert rewrote(forward)


def test_a_sharded_model_is_not_searched(one_rank):
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(8, 8))
    fully_shard(model[0], mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    with pytest.raises(cs.ScoutError, match="Search in one process, without fully_shard"):
        cs.optimize(model, lambda: model(torch.ones(8)))


def test_a_second_ctrl_c_waits_until_state_is_restored(monkeypatch):
    model, restore = nn.Linear(4, 4), SavedTensor.restore
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(SavedTensor, "restore", lambda *args: signal.raise_signal(signal.SIGINT) or restore(*args))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), preserved(model, None):
            model.bias.data.add_(1)
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, handler)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_short_of_memory_the_reference_keeps_no_wide_copy_of_a_frozen_weight(checkpoints, monkeypatch):
    monkeypatch.setattr(reference, "MIN_LARGE_VALUES", 1024)
    model, ids, moved, to_host = decoder(dtype=torch.float16).train(), tokens(2, 9), [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: moved.append(tensor.numel()) or to_host(tensor))
    learned = [weight for weight in model.parameters() if weight.requires_grad_(weight.ndim == 1).requires_grad]
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def gradients(in_little_memory):
        with reference.widened(model, torch.float32, in_little_memory, trains=True):
            assert (model.lm_head.weight.dtype == torch.float16) == in_little_memory
            return torch.autograd.grad(model(ids, labels=ids).loss, learned)

    torch.testing.assert_close(gradients(True), gradients(False))
    assert moved and max(moved) < 64 * 64


def test_a_reference_that_runs_out_of_memory_is_made_with_activations_on_the_host():
    model, ids = small(), tokens()
    step = training_step(model, torch.optim.SGD(model.parameters()), ids)

    def step_on_a_small_gpu():
        if model.dtype == torch.float64 and not torch._C._autograd._top_saved_tensors_default_hooks(False):
            raise torch.OutOfMemoryError
        return step()

    with preserved(model, None) as snapshot:
        errors = [checker.AccuracyChecker(model, each, snapshot).eager_error for each in (step, step_on_a_small_gpu)]
    assert 0 < errors[1] == pytest.approx(errors[0], rel=0.1)


def test_large_weights_are_written_back_only_if_they_have_changed(monkeypatch):
    monkeypatch.setattr("ceiling_scout.optimizer.verify.snapshot.MIN_SUMMED_BYTES", 0)
    monkeypatch.setattr("ceiling_scout.optimizer.verify.snapshot.SUMMED_ON", ("cpu", "cuda"))
    model = torch.nn.Linear(8, 8)
    bias = model.bias.detach().clone()
    with preserved(model, None):
        version = model.weight._version
        model.bias.data[3] += 1
    assert torch.equal(model.bias, bias) and model.weight._version == version


def test_large_weights_are_written_back_when_the_gpu_has_no_room_for_their_checksums(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("ceiling_scout.optimizer.verify.snapshot.MIN_SUMMED_BYTES", 0)
    monkeypatch.setattr("ceiling_scout.optimizer.verify.snapshot.SUMMED_ON", ("cpu", "cuda"))
    model = torch.nn.Linear(8, 8)
    bias = model.bias.detach().clone()
    with preserved(model, None):
        model.bias.data[3] += 1
        monkeypatch.setattr("ceiling_scout.optimizer.verify.snapshot.Checksums.__call__", out_of_memory)
    assert torch.equal(model.bias, bias)
