import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from kernel_checks import DEVICE, assert_matches_eager, random
from optimizer.test_cuda_graph import graphs  # noqa: F401
from rewriting import rewritten, without_code_generation
from small_models import VOCABULARY, decoder, randomized, remedied, tokens

import ceiling_scout as cs
from ceiling_scout.hardware.timer import Timing
from ceiling_scout.optimizer.install import running
from ceiling_scout.optimizer.runtime.lazy_logits import LazyLogits, lazy_logits
from ceiling_scout.optimizer.search.trials import Trials

CLASSES = 37
REMEDIES = ["no-needless-mask", "fused-loss"]


def layer_inputs(batch, length):
    target = torch.randint(CLASSES, (batch, length), device=DEVICE)
    target[0, :4] = -100
    half = {"dtype": torch.float16}
    return random(batch, length, 16, **half), random(CLASSES, 16, scale=0.3, **half), random(CLASSES, **half), target


def shifted(x, w, b, t):
    logits = F.linear(x, w, b)
    return F.cross_entropy(logits[..., :-1, :].contiguous().view(-1, logits.size(-1)), t[:, 1:].flatten()), logits


def tied(x, w, b, t):
    return F.cross_entropy((x @ w.T).flatten(0, 1), t.flatten(), label_smoothing=0.1, reduction="sum") + b.sum()


def classes_second(x, w, b, t):
    return F.cross_entropy(F.linear(x, w, b).transpose(1, 2), t)


def flat_logits_returned(x, w, b, t):
    logits = F.linear(x, w, b)
    batch, length, classes = logits.shape
    logits = logits.view(batch * length, classes)
    return logits, F.cross_entropy(logits, t.view(-1))


def scaled(x, w, b, t):
    logits = 0.7 * F.linear(x, w) / 3
    return F.cross_entropy(logits.view(-1, CLASSES), t.view(-1)) + b.sum(), logits


def bias_added_apart(x, w, b, t):
    logits = F.linear(x, w) / 2 + b.to(x.device)
    return F.cross_entropy(logits.view(-1, CLASSES), t.view(-1)), logits


def bias_as_a_row(x, w, b, t):
    return F.cross_entropy((b[None] + x @ w.T).view(-1, CLASSES), t.view(-1))


def bias_scaled_too(x, w, b, t):
    return F.cross_entropy((F.linear(x, w, b) / 2).view(-1, CLASSES), t.view(-1))


def bias_for_each_token(x, w, b, t):
    return F.cross_entropy((F.linear(x, w) + b * x[0, :, :1]).view(-1, CLASSES), t.view(-1))


def bias_updated_afterwards(x, w, b, t):
    prior = b.detach().clone()
    return F.cross_entropy((F.linear(x, w) + prior).view(-1, CLASSES), t.view(-1)) + prior.mul_(0.9) @ b


def returned_before_scaling(x, w, b, t):
    logits = F.linear(x, w)
    return F.cross_entropy((logits / 2).view(-1, CLASSES), t.view(-1)) + b.sum(), logits


def capped(x, w, b, t):
    return F.cross_entropy(F.linear(x, w, b).tanh().view(-1, CLASSES), t.view(-1))


def logits_used_again(x, w, b, t):
    logits = F.linear(x, w, b).view(-1, CLASSES)
    return F.cross_entropy(logits, t.view(-1)) + logits.logsumexp(-1).mean()


def a_loss_for_each_token(x, w, b, t):
    return F.cross_entropy(F.linear(x, w, b).permute(0, 2, 1), t, reduction="none")


def classes_mixed_up(x, w, b, t):
    return F.cross_entropy(F.linear(x, w, b).flip(-1).view(-1, CLASSES), t.view(-1))


def logits_overwritten(x, w, b, t):
    logits = F.linear(x, w, b)
    logits[..., 0] = 0
    return F.cross_entropy(logits.view(-1, CLASSES), t.view(-1))


def weighted_classes(x, w, b, t):
    return F.cross_entropy(F.linear(x, w, b).view(-1, CLASSES), t.view(-1), weight=b.detach().abs())


@pytest.mark.parametrize(
    ("function", "change"),
    [(each, "last layer") for each in (shifted, tied, classes_second, flat_logits_returned)]
    + [(each, "last layer") for each in (scaled, bias_added_apart, bias_as_a_row)]
    + [(each, "computes the") for each in (bias_scaled_too, bias_for_each_token, returned_before_scaling)]
    + [(each, "computes the") for each in (capped, logits_used_again, a_loss_for_each_token)]
    + [(bias_updated_afterwards, "last layer")]  # only without autograd
    + [(classes_mixed_up, "computes the"), (logits_overwritten, "computes the"), (weighted_classes, "None")],
)
def test_spellings(function, change):
    forward = rewritten(function, "fused-loss")
    assert_matches_eager(forward, function, layer_inputs(2, 12))
    assert change in str(forward.remedies[0].summary())


@pytest.mark.parametrize("function", [shifted, flat_logits_returned, scaled, bias_added_apart])
def test_other_sizes(function):
    forward = rewritten(function, "fused-loss")
    for sizes in ((2, 12), (3, 9)):
        x, *rest = layer_inputs(*sizes)
        assert_matches_eager(forward, function, [x, *rest])
        assert any(isinstance(output, LazyLogits) for output in forward(x.requires_grad_(), *rest))


def test_a_short_first_batch_does_not_keep_later_logits_in_memory():
    forward, (x, w, b, t) = rewritten(shifted, "fused-loss"), layer_inputs(2, 6)
    for each in (x, t):
        torch._dynamo.maybe_mark_dynamic(each, 1)
    assert isinstance(forward(x.requires_grad_(), w, b, t)[1], LazyLogits)


def test_lazy_logits_have_a_second_derivative():
    inputs = [each.double().requires_grad_() for each in layer_inputs(2, 3)[:3]]

    def penalty(logits):
        first = torch.autograd.grad(logits.sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    torch.testing.assert_close(penalty(lazy_logits(*inputs, torch.float64)), penalty(F.linear(*inputs)))


@pytest.mark.parametrize("count", [100, torch.tensor(100)], ids=["number", "tensor"])
def test_a_sum_over_the_items_of_several_batches(count):
    model, ids = decoder(dtype=torch.float32, num_hidden_layers=1), tokens(4, 16)
    forward, _ = remedied(model, REMEDIES)
    found, expected = (run(ids, labels=ids, num_items_in_batch=count).loss for run in (model, forward.original))
    grads = (torch.autograd.grad(loss, list(model.parameters())) for loss in (found, expected))
    torch.testing.assert_close((found, next(grads)), (expected, next(grads)), atol=1e-4, rtol=1e-4)
    assert "last layer" in forward.remedies[-1].summary()


def test_a_float32_mask_of_classes_stays_finite_under_float16_autocast():
    x, w, _, t = layer_inputs(2, 12)
    inputs = x.float().requires_grad_(), w.float(), -1e9 * (torch.arange(CLASSES, device=DEVICE) > 30), t
    with torch.autocast(DEVICE, torch.float16):
        found, expected = (run(*inputs) for run in (rewritten(bias_added_apart, "fused-loss"), bias_added_apart))
    torch.testing.assert_close([each + 0 for each in found], list(expected), atol=1e-2, rtol=1e-2)


def gpt2():
    config = T.GPT2Config(vocab_size=VOCABULARY + 3, n_embd=32, n_layer=1, n_head=1, use_cache=False)
    return randomized(T.GPT2LMHeadModel(config), torch.float32).eval()


@pytest.fixture(autouse=True)
def imitation_for_transformers(graphs, monkeypatch):  # noqa: F811
    if DEVICE == "cpu":  # an imitated capture really runs, so its tokens must be valid
        monkeypatch.setattr("ceiling_scout.optimizer.runtime.cudagraph._with_same_strides", torch.zeros_like)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def llama():
    return decoder(dtype=torch.float32)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("build", "more"), [(llama, ["cuda-graph"]), (gpt2, ["torch-compile", "cuda-graph"])], ids=["llama", "gpt2"]
)
def test_logits_read_after_later_updates_are_those_of_their_own_call(build, more, monkeypatch):
    without_code_generation(monkeypatch)
    monkeypatch.setattr("ceiling_scout.optimizer.fx.size.MIN_OPS", 1)
    model = build()
    eager = copy.deepcopy(model)
    forward, _ = remedied(model, REMEDIES + more)
    outputs = []
    for _ in range(4):
        ids = tokens(2, model.config.hidden_size // 2)
        outputs.append([each(ids, labels=ids) for each in (model, eager)])
        for each, output in zip((model, eager), outputs[-1], strict=True):
            each.zero_grad()
            (3 * output.loss).backward()
            for parameter in each.parameters():
                parameter.data.mul_(0.9)
        torch.testing.assert_close(gradients(model), gradients(eager), atol=1e-4, rtol=1e-4)
    for found, expected in outputs:
        assert isinstance(found.logits, LazyLogits) and found.logits._computed is None
        torch.testing.assert_close(dict(found) | {"logits": found.logits + 0}, dict(expected), atol=1e-4, rtol=1e-4)
    assert all(remedy.summary() for remedy in forward.remedies)
    assert "_loss_function" not in vars(model)


def test_a_trial_without_it_leaves_the_shared_trace_whole(monkeypatch):
    """Else the trials that follow lose the fusion, and their gains are wrong."""
    model = gpt2()
    ids, skips_logits = tokens(2, model.config.hidden_size // 2), []

    def compare(trials, without, with_it, **_):
        with running(model, with_it):
            skips_logits.append(isinstance(model(ids, labels=ids).logits, LazyLogits))
        return Timing((2.0,) * 8), Timing((1.0,) * 8)

    monkeypatch.setattr(Trials, "compare", compare)
    monkeypatch.setattr(
        "ceiling_scout.optimizer.passes.torch_compile.Inductor.unsupported_reason", lambda _: "too slow for a test"
    )
    plan = cs.optimize(model, lambda: model(ids, labels=ids).loss.backward())
    assert "fused-loss" in [remedy.name for remedy in plan.remedies] and len(skips_logits) > 2 and all(skips_logits)


def test_logits_read_later_in_the_forward_pass():
    def function(x, w, b, t):
        loss, logits = shifted(x, w, b, t)
        torch._dynamo.graph_break()
        return loss + logits.square().mean()

    assert_matches_eager(rewritten(function, "fused-loss"), function, layer_inputs(2, 12))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


@pytest.mark.parametrize("written", [0, 1])
def test_a_write_to_lazy_logits_or_their_unread_copy_leaves_the_other(written):
    values = torch.ones(2, 3, dtype=torch.bfloat16)
    logits = LazyLogits(values.detach, values.shape, values.dtype, values.device)
    pair = logits, logits.float()
    assert logits._computed is None
    pair[written].zero_()
    assert (pair[written].sum(), pair[1 - written].sum()) == (0, 6)


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y.float().softmax(-1),
        lambda y: torch.cat([y, y]),
        lambda y: y.mul_(2) + y,
        lambda y: y * torch.no_grad()(y.amax)(),
        lambda y: y * torch.inference_mode()(y.amax)().item(),
        lambda y: y * torch.tensor(y.tolist(), device=y.device),
        lambda y: y * pickle.loads(pickle.dumps(y)).detach(),
        lambda y: y * bool(y.data_ptr()) * len(repr(y)[:6]),
        Doubled.apply,
    ],
)
def test_lazy_logits_act_as_a_tensor(read):
    x, w, b, _ = layer_inputs(2, 12)
    ours = lambda x, w, b: read(lazy_logits(x, w, b, x.dtype))  # noqa: E731
    assert_matches_eager(ours, lambda x, w, b: read(F.linear(x, w, b)), [x, w, b])


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_gets_the_same_weights_and_reads_no_logits(bf16, tmp_path, monkeypatch):
    def train(model):
        arguments = T.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=2, optim="sgd",
            learning_rate=0.5, bf16=bf16, use_cpu=DEVICE == "cpu", report_to=[], save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        T.Trainer(model, arguments, train_dataset=rows).train()
        return torch.cat([(p - start).flatten() for p, start in zip(model.parameters(), before, strict=True)])

    model = llama()
    eager, before = copy.deepcopy(model), [parameter.detach().clone() for parameter in model.parameters()]
    rows = [{"input_ids": ids, "labels": ids.masked_fill(ids < 40, -100)} for ids in tokens(8, 32).cpu()]
    forward, _ = remedied(model, REMEDIES)
    monkeypatch.setattr(LazyLogits, "read_values", lambda _: pytest.fail("the logits were computed"))
    if bf16 and DEVICE == "cpu":  # the interpreter cannot multiply in bfloat16
        monkeypatch.setattr("ceiling_scout.kernels.ops.linear_cross_entropy.op.can_launch", lambda *_: False)
    found, expected = train(model), train(eager)
    assert (found - expected).norm() < (3e-2 if bf16 else 1e-4) * expected.norm()
    assert "last layer" in forward.remedies[-1].summary()


@pytest.mark.parametrize("padding", [None, 2, -1])
def test_a_tied_embedding_adds_to_the_heads_gradient(padding):
    def language_model(w, ids, t):
        rows = F.embedding(ids, w, padding)
        return F.cross_entropy(F.linear(rows.tanh(), w).view(-1, CLASSES), t.view(-1)), rows * 2

    (_, w, _, t), codes = layer_inputs(4, 30), []
    forward = rewritten(language_model, "fused-loss")
    forward.remedies[0].build = lambda run, graph, _: codes.append(graph.code) or run
    ids = torch.randint(-3, 4, t.shape, device=DEVICE) % CLASSES  # each comes often
    assert_matches_eager(forward, language_model, [w, ids, t])
    assert ".embed_and_share." in codes[0]
    w.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(w, ids, t)[1].sum(), w) for f in (forward, language_model)))
