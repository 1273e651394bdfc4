"""The step that is found in a running script repeats what the script did."""

import threading
import time
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from small_models import DEVICE, decoder, tokens
from torch import nn

from ceiling_scout.record.script.find_model import StepFinder


@pytest.fixture
def failures():
    return []


@pytest.fixture
def found(failures):
    delivered, plain = [], nn.Module.__call__
    finder = StepFinder(2, delivered.append, failures.append)
    yield delivered
    closed_itself = nn.Module.__call__ is plain
    finder._hooks.close()
    assert not failures and closed_itself


@pytest.mark.parametrize("loss_outside", [False, True])
def test_a_training_step_repeats_the_scripts_gradients(found, loss_outside):
    model, teacher, ids = decoder(dtype=torch.float32).train(), decoder(dtype=torch.float32), tokens()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for _ in range(3):
        with torch.no_grad():
            teacher(ids), model(ids[:1])
        output = model(ids, labels=ids)
        (output.logits.square().mean() if loss_outside else output.loss / 3).backward()
        expected = model.lm_head.weight.grad
        optimizer.step()
        optimizer.zero_grad()
    [tunable], seen = found, []
    assert tunable.model is model and tunable.optimizer is optimizer
    optimizer.param_groups[0]["lr"], before = 0.5, model.lm_head.weight.clone()
    optimizer.register_step_pre_hook(lambda *_: seen.append(model.lm_head.weight.grad))
    tunable.step(tunable.calls[0])
    torch.testing.assert_close(seen, [expected])
    assert torch.equal(model.lm_head.weight, before) and optimizer.param_groups[0]["lr"] == 0.5


@pytest.fixture
def no_optimizers(monkeypatch):
    """Other tests' may be about."""
    monkeypatch.setattr("ceiling_scout.record.script.find_model.find_instances", lambda cls: [])


def test_inference_takes_the_largest_model_in_its_modes(no_optimizers, found):
    small, large = nn.Linear(4, 4).to(DEVICE), nn.Linear(4, 64).to(DEVICE)
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        for x in torch.randn(3, 2, 4, device=DEVICE):
            expected = large(small(x))
    [tunable] = found
    assert (
        tunable.model is large
        and tunable.step(tunable.calls[0]).is_inference()
        and torch.equal(tunable.step(tunable.calls[0]), expected)
    )


def test_generate_is_one_step(no_optimizers, found):
    model = decoder(use_cache=True).eval()
    expected = model.generate(tokens(1, 4), max_new_tokens=3, do_sample=False)
    assert torch.equal(found[0].step(found[0].calls[0]), expected)


class TakesObject(nn.Linear):
    def forward(self, batch):
        return super().forward(batch.x)


def test_a_batch_object_is_copied_without_its_history(found):
    first, model = nn.Linear(4, 4), TakesObject(4, 64)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.randn(3, 2, 4):
        model(SimpleNamespace(x=first(x))).sum().backward()
        optimizer.step()
    first.zero_grad()
    found[0].step(found[0].calls[0])
    assert found[0].model is model and first.weight.grad is None


@pytest.mark.parametrize("width", [1, 64])
def test_what_cannot_be_copied_matters_only_for_the_chosen_model(no_optimizers, found, failures, width):
    awkward, other = TakesObject(4, width), nn.Linear(4, 4)
    for x in torch.randn(3, 2, 4):
        awkward(SimpleNamespace(x=x, lock=threading.Lock())), other(x)
    assert found[0].model is other if width == 1 else "cannot be copied" in str(failures.pop())


def test_a_model_with_a_gradient_penalty_is_left_alone(found, failures):
    critic = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(critic.parameters(), 0.1)
    for _ in range(3):
        x = torch.randn(2, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        (slope.square().sum() + critic(x.detach()).sum()).backward()
        optimizer.step()
    assert not found and "create_graph" in str(failures.pop())


def test_an_optimizer_that_needs_a_closure_is_not_stepped(found):
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=1)

    def closure():
        loss = model(x).square().sum()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    assert found[0].optimizer is None and found[0].step(found[0].calls[0])


class Slow(nn.Linear):
    def forward(self, x):
        time.sleep(0.005)
        return super().forward(x)

    def generate(self, x):
        return self.weight.sum() + 0 * x


@pytest.mark.parametrize("method", ["__call__", "generate"])
def test_a_servers_other_requests_never_see_the_search(no_optimizers, failures, method):
    model, x, searching, delivered = Slow(4, 4).requires_grad_(False), torch.ones(4), threading.Event(), []
    expected = model(x), getattr(model, method)(x)

    def search(found):
        delivered.append(threading.current_thread())
        model.weight.neg_()
        searching.set()
        time.sleep(0.1)
        assert not torch.equal(found.step(found.calls[0]), expected[0])
        model.weight.neg_()

    StepFinder(2, search, failures.append)
    with ThreadPoolExecutor(5) as pool:
        late = pool.submit(lambda: searching.wait(30) and getattr(model, method)(x))
        assert all(torch.equal(each, expected[0]) for each in pool.map(model, [x] * 12))
    assert torch.equal(late.result(), expected[1]) and not failures
    assert len(delivered) == 1 and delivered != [threading.main_thread()]
    assert not {"_call_impl", "generate"} & vars(model).keys()


def test_a_branch_that_runs_on_a_pool_is_no_model_of_its_own(no_optimizers, found):
    class FansOut(nn.Sequential):
        def forward(self, x):
            with ThreadPoolExecutor(2) as pool:
                return sum(pool.map(self[0], [x] * 4))

    model = FansOut(nn.Linear(4, 4))
    for x in torch.randn(3, 4):
        model(x)
    assert [each.model for each in found] == [model]


def test_a_model_that_several_threads_train_is_left_alone(found, failures):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(torch.ones(4)).backward()
        optimizer.step()

    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            step(), pool.submit(step).result()
    assert not found and "several threads" in str(failures.pop())


@pytest.mark.filterwarnings("ignore")
def test_a_diffusers_pipeline_gives_its_denoiser(no_optimizers, found):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=4, **blocks)
    diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())(num_inference_steps=4)
    [tunable] = found
    assert tunable.model is unet and len(tunable.calls) == 3 and tunable.step(tunable.calls[0]).sample.shape[-1] == 8


@pytest.mark.parametrize(
    ("lengths", "searched"),
    [([90, 80, 64], [64, 80, 90, 32, 16]), ([64, 64, 64], [64, 64, 64]), ([64, 90, 80], [80, 90, 64])],
)
def test_sorted_texts_are_searched_at_shorter_lengths_too(no_optimizers, found, lengths, searched):
    class Encoder(nn.Embedding):
        def forward(self, batch):
            return super().forward(batch["input_ids"]) * batch["attention_mask"][..., None]

    model = Encoder(4, 4).eval().requires_grad_(False)
    for length in lengths:
        model(dict.fromkeys(("input_ids", "attention_mask"), torch.ones(2, length, dtype=torch.long)))
    assert [found[0].step(call).shape[1] for call in found[0].calls] == searched


def test_only_the_items_of_a_tokenizers_batch_are_copied(no_optimizers, found):
    class Pooled(nn.Linear):
        def forward(self, batch):
            return super().forward(batch.pop("x"))

    model, x = Pooled(4, 4), torch.ones(4)
    for _ in range(3):
        batch = UserDict(x=x)
        batch.texts = threading.Lock()  # it would raise if it were copied
        expected = model(batch)
    x.zero_()
    assert all(torch.equal(found[0].step(found[0].calls[0]), expected) for _ in range(2))
