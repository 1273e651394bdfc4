"""Programs that work in eager give eager's results under a plan: unusual backward passes, threads, copies, wrappers."""

import copy
import gc
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from imitated_graphs import imitate_graphs
from rewriting import without_code_generation
from small_models import DEVICE, remedied
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ceiling_scout.optimizer.backend import Rewriter

pytestmark = pytest.mark.filterwarnings("ignore:Ceiling Scout")
EVERYTHING = ["fused-norm", "torch-compile", "cuda-graph", "fused-loss"]


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    imitate_graphs(monkeypatch)
    without_code_generation(monkeypatch)


class Net(nn.Module):
    """Returns a loss, the logits and hidden states upstream of it, and a side branch whose slope can be infinite."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(16, 16), nn.Tanh())))
        self.norm, self.head, self.side = nn.LayerNorm(16), nn.Linear(16, 8), nn.Linear(16, 4)
        self.register_buffer("labels", torch.arange(24) % 8)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        hidden = self.dropout(self.body(x)) + x
        logits = self.head(self.norm(hidden))
        return F.cross_entropy(logits, self.labels), logits, hidden, self.side(hidden).relu().sqrt()


def twice_with_retain_graph(model, x):
    loss = model(x)[0]
    loss.backward(retain_graph=True)
    loss.backward()


def on_another_output(model, x):
    model(x)[1].square().sum().backward()


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    torch.autograd.grad(model(x)[0], x, create_graph=True)[0].square().sum().backward()
    return x.grad


def of_intermediates(model, x):
    loss, logits, hidden, _ = model(x)
    return torch.autograd.grad(
        loss + hidden.square().mean() + logits.square().mean(), [hidden, logits, model.head.bias]
    )


def with_retained_gradients(model, x):
    loss, logits, hidden, _ = model(x)
    hidden.retain_grad(), logits.retain_grad()
    loss.backward()
    return hidden.grad, logits.grad


def with_a_hook_that_scales(model, x):
    loss, _, hidden, _ = model(x)
    hidden.register_hook(lambda grad: grad * 3)
    del hidden
    loss.backward()


def with_a_weights_hook_on_an_idle_head(model, x):
    calls = []
    with model.side.weight.register_hook(calls.append):
        model(x)[0].backward()
    return len(calls)


def grad_cam(model, x):
    kept = {}
    with model.body[4].register_forward_hook(lambda _, args, output: kept.update(features=output)):
        loss = model(x)[0]
    kept["features"].retain_grad()
    loss.backward()
    return kept["features"].grad


def scaled_in_place(model, x):
    loss = model(x)[0]
    loss /= 4
    loss.backward()


def two_forwards_then_one_backward(model, x):
    (model(x)[0] + 2 * model(-x)[0]).backward()


PROGRAMS = [
    *(twice_with_retain_graph, on_another_output, gradient_penalty, of_intermediates, with_retained_gradients),
    *(with_a_hook_that_scales, with_a_weights_hook_on_an_idle_head, grad_cam, scaled_in_place),
    two_forwards_then_one_backward,
]


@pytest.mark.parametrize(
    ("names", "dropout"),
    [
        (EVERYTHING, 0),
        (["cuda-graph"], 0),
        (["fused-norm", "torch-compile", *["cuda-graph"] * (DEVICE == "cuda")], 0.3),
    ],
    ids=["everything", "cuda-graph", "with dropout"],
)
def test_any_backward_pass_gives_eagers_gradients(names, dropout):
    model, x = Net(dropout).to(DEVICE), torch.randn(24, 16, device=DEVICE)
    eager = copy.deepcopy(model)
    for program in PROGRAMS:
        forward, undo = remedied(model, names)
        found = []
        for each in (model, eager):
            torch.manual_seed(1)
            for _ in range(4):
                each(x)[0].backward()
            assert each is eager or [r.name for r in forward.remedies if not r.summary()] == []
            each.zero_grad()
            found.append([program(each, x), {name: weight.grad for name, weight in each.named_parameters()}])
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5, msg=lambda text, p=program: f"{p.__name__}: {text}")
        undo()


@pytest.mark.parametrize("name", ["cuda-graph", "torch-compile"])
def test_two_towers_are_trained_apart_with_an_update_between(name):
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Net().body, Net().body

        def forward(self, x):
            first = self.first(x)
            return first, self.second(first.detach())

    model, x = Towers().to(DEVICE), torch.randn(4, 16, device=DEVICE)
    eager = copy.deepcopy(model)
    remedied(model, [name])
    for each in (model, eager):
        optimizers = [torch.optim.AdamW(tower.parameters(), 0.01) for tower in (each.first, each.second)]
        for _ in range(5):
            for output, optimizer in zip(each(x), optimizers, strict=True):
                output.square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_weight_that_is_frozen_or_thawed_later_is_treated_so():
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    remedied(model, ["fused-norm"])
    for is_trained in (False, False, False, True, True, True, False):
        model.zero_grad()
        model.head.bias.requires_grad_(is_trained)
        model(x)[0].backward()
        assert (model.head.bias.grad is not None) == is_trained


@pytest.mark.parametrize("names", [["fused-norm"], EVERYTHING], ids=["one", "all"])
def test_a_weight_that_is_frozen_between_the_passes_gets_no_gradient(names):
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    eager, (forward, _) = copy.deepcopy(model), remedied(model, names)
    forward.set_strict(False)
    for _ in range(5):
        for each in (model, eager):
            each.requires_grad_().zero_grad()
            loss = each(x)[0]
            each.head.requires_grad_(False)  # as a GAN's loop does to its discriminator
            loss.backward()
        found = ([weight.grad for weight in each.parameters()] for each in (model, eager))
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert model.head.weight.grad is None


def test_a_hook_that_a_weight_gets_after_the_forward_pass_runs_once():
    model, x, calls = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE), []
    remedied(model, ["fused-norm"])
    loss = model(x)[0]
    model.head.weight.register_hook(calls.append)
    loss.backward()
    assert len(calls) == 1 and torch.equal(calls[0], model.head.weight.grad)


def test_a_recomputation_refuses_an_input_that_has_changed():
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    remedied(model, ["fused-norm"])
    loss = model(x)[0]
    loss.backward(retain_graph=True)
    x.add_(1)
    with pytest.raises(RuntimeError, match="Modify it afterwards"):
        loss.backward()


def test_a_loss_that_is_kept_does_not_keep_its_batch():
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    remedied(model, ["fused-norm"])
    model(x)
    batch = x.clone()
    loss, alive = model(batch)[0], weakref.ref(batch)
    loss.backward()
    del batch
    assert alive() is None


@pytest.mark.parametrize("name", ["fused-norm", "torch-compile"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_batch_norm_is_updated_as_in_eager(name, is_checkpointed):
    class Block(nn.Sequential):
        def forward(self, x):
            run = super().forward
            return checkpoint(self[0], x, use_reentrant=False) if is_checkpointed else run(x)

    model = Block(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())).to(DEVICE)
    eager, x = copy.deepcopy(model), torch.randn(2, 3, 4, 4, device=DEVICE)
    remedied(model, [name])
    for each in (model, eager):
        loss = each(x).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    found = [[each.state_dict(), [weight.grad for weight in each.parameters()]] for each in (model, eager)]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_an_error_within_the_models_own_with_block_leaves_no_mode_on():
    class Lookup(nn.Embedding):
        def forward(self, ids):
            with torch.no_grad(), torch.autocast("cpu"):
                found = F.embedding(ids, self.weight)  # Dynamo fails on `super()` within two blocks
            return found + 1

    model = Lookup(4, 4)
    remedied(model, ["fused-norm"])
    model(torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        model(torch.tensor([0, 9]))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_each_thread_gets_its_own_answer():
    model = Net().to(DEVICE).requires_grad_(False)
    inputs = torch.randn(4, 24, 16, device=DEVICE)
    expected, right = [model(x)[1] for x in inputs], []
    forward, _ = remedied(model, ["cuda-graph"])

    def work(index):
        with torch.cuda.stream(streams[index]) if streams and index % 2 else nullcontext(), torch.no_grad():
            right.extend(torch.allclose(model(inputs[index])[1], expected[index], atol=1e-4) for _ in range(200))

    streams = [torch.cuda.Stream() for _ in range(4) if DEVICE == "cuda"]
    torch.cuda.synchronize() if streams else None
    threads, interval = [threading.Thread(target=work, args=(index,)) for index in range(4)], sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert right == [True] * 800 and forward.remedies[0].summary()


def served_at_once(model, x, workers=8):
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(torch.no_grad()(lambda each: model(each)[1]), [x] * workers))


def test_workers_that_wait_for_a_trace_do_not_repeat_it():
    torch.manual_seed(0)
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    expected = model(x)[1]
    forward, _ = remedied(model, ["fused-norm"])
    torch.testing.assert_close(served_at_once(model, x), [expected] * 8)
    assert len(forward.tracer.graphs) <= 2 and not forward.notices.reasons  # one may come as the trace is being stored


def test_workers_that_wait_for_a_compile_do_not_repeat_it(monkeypatch):
    torch.manual_seed(0)
    model, x, compiled = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE), []
    expected = model(x)[1]

    def compile_slowly(graph, _):
        compiled.append(graph.code)
        time.sleep(0.2)
        return graph.forward

    monkeypatch.setattr("ceiling_scout.optimizer.passes.torch_compile.inductor", compile_slowly)
    monkeypatch.setattr("ceiling_scout.optimizer.passes.torch_compile._in_use", {})
    forward, _ = remedied(model, ["torch-compile"])
    with torch.no_grad():
        forward.tracer(Rewriter(model, [], forward.notices), [x], {})  # so that the workers meet at the compile
    torch.testing.assert_close(served_at_once(model, x), [expected] * 8)
    assert 0 < len(compiled) <= len(set(compiled)) + 2


def test_no_graph_is_built_while_another_thread_traces():
    """Dynamo would never compile its code."""
    model, x, builds = Net().to(DEVICE), torch.zeros(24, 16, device=DEVICE), []
    forward, _ = remedied(model, ["fused-norm"])
    served_at_once(model, x, workers=1)
    forward.retire()
    with ThreadPoolExecutor(1) as pool:

        def meanwhile(graph, _):
            call = pool.submit(served_at_once, model, x, workers=1)
            wait([call], timeout=1)
            builds.append(len(forward.rewriter.built))
            return graph.forward

        torch.compile(lambda x: x + 1, backend=meanwhile)(x)
    assert builds == [0] and len(forward.rewriter.built) == 1


def with_mixed_precision(model):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=DEVICE == "cpu", mixed_precision="bf16")
    accelerator.prepare(model)
    return accelerator


@pytest.fixture
def fresh_accelerate():
    yield
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_a_deep_copy_of_a_wrapped_model_is_independent(wrapped_first, fresh_accelerate):
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    steps = [lambda: remedied(model, ["fused-norm"]), lambda: with_mixed_precision(model)]
    [step() for step in (reversed(steps) if wrapped_first else steps)]
    del steps
    twin = copy.deepcopy(model)
    before = twin(x)[1]
    nn.init.zeros_(model.head.weight)
    assert torch.equal(twin(x)[1], before) and not torch.allclose(model(x)[1], before)
    original, model = weakref.ref(model), None
    gc.collect()
    assert original() is None or not wrapped_first


@pytest.mark.parametrize("clone", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_its_own_modules(clone):
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    remedied(model, ["fused-norm"])
    twin = clone(model)
    twin._modules = dict(model._modules, norm=nn.Identity())
    torch.testing.assert_close(twin(x), Net.forward(twin, x))


def test_a_shallow_copy_is_plain_though_its_class_makes_its_own_state():
    class Stateful(Net):
        def __getstate__(self):
            return dict(self.__dict__)

    model = Stateful().to(DEVICE)
    remedied(model, ["fused-norm"])
    twin = copy.copy(model)
    assert twin.forward.__self__ is twin and not {"forward", "__getstate__"} & set(vars(twin))


def test_undo_leaves_a_later_wrapper_and_another_plan_can_follow(fresh_accelerate):
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    first, undo = remedied(model, ["fused-norm"])
    accelerator = with_mixed_precision(model)
    undo()
    seen = []
    with model.head.register_forward_hook(lambda _, args, output: seen.append(output.dtype)):
        expected = model(x)[0]
    assert seen == [torch.bfloat16] and not first.traced_anything
    second, undo = remedied(model, ["fused-norm"])
    torch.testing.assert_close(model(x)[0], expected, rtol=0.02, atol=0)
    assert second.remedies[0].summary()
    undo()
    torch.testing.assert_close(accelerator.unwrap_model(model, keep_fp32_wrapper=False)(x), Net.forward(model, x))


def said(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught if "Ceiling Scout" in str(each.message)]


def is_rewritten(model, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return any("ceiling_scout::" in event.name for event in profile.events())


def test_observers_see_every_call_and_the_plan_comes_back():
    model, x, modules = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE), []
    remedied(model, ["fused-norm"])
    with FlopCounterMode(display=False) as counter:
        assert ["FlopCounterMode" in text for text in said(lambda: (model(x), model(x)))] == [True]
    assert counter.get_total_flops() == 2 * 2 * 24 * 16 * (8 * 16 + 8 + 4) and is_rewritten(model, x)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: modules.append(module)):
        assert len(said(lambda: model(x))) == 1
    assert set(modules) == set(model.modules()) and is_rewritten(model, x)


def test_a_later_torch_compile_says_that_it_takes_over():
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    remedied(model, ["fused-norm"])
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert ["torch.compile" in text for text in said(lambda: (compiled(x), compiled(x)))] == [True]
    assert is_rewritten(model, x)


@pytest.mark.parametrize("cause", ["float", "hook"])
def test_what_changes_on_every_call_is_traced_a_few_times_and_named(cause):
    class Tempered(Net):
        def forward(self, x, temperature=1.0):
            return super().forward(x / temperature)

    model, x, log = Tempered().to(DEVICE), torch.randn(24, 16, device=DEVICE), []
    forward, _ = remedied(model, ["fused-norm"])
    hook = model.norm.register_forward_hook(
        lambda _, args, y: log.append(y.detach().mean()) if cause == "hook" else None
    )
    temperatures, found = [1 + step / 10 * (cause == "float") for step in range(20)], []
    notices = said(lambda: found.extend(model(x, each)[0] for each in temperatures))
    assert len(notices) == 1 and "new trace" in notices[0] and len(forward.tracer.graphs) <= 8
    assert len(log) == 20 * (cause == "hook")
    hook.remove()
    torch.testing.assert_close(found, [Net.forward(model, x / each)[0] for each in temperatures])


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)

    def hidden(self, x):
        return self.norm(self.first(x)) * 2


def assert_as_in_eager(forward, program, names=("fused-norm",)):
    """Returns the plan's notices."""
    model, x = type("Model", (Small,), {"forward": forward})().to(DEVICE), torch.randn(4, 8, device=DEVICE)
    eager, found = copy.deepcopy(model), []
    planned, undo = remedied(model, names)
    for each in (model, eager):
        torch.manual_seed(1), np.random.seed(1)
        found.append([program(each, x), {name: weight.grad for name, weight in each.named_parameters()}])
    assert planned.remedies[0].summary()
    undo()
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    return planned.notices.reasons


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize("name", ["fused-norm", "torch-compile"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: (hidden := self.hidden(x), hidden[:, 0]),
        lambda self, x: ((hidden := self.hidden(x))[:2], hidden.T[1:]),
        lambda self, x: (x[:2], self.hidden(x + 1)),
    ],
    ids=["of a result", "of one tensor", "of an input"],
)
def test_a_write_to_a_view_is_in_the_history_of_all_that_share_its_memory(forward, name):
    def program(model, x):
        x = model.last(x)
        written, other = model(x)
        written.mul_(3)
        (x.sin().sum() + other.sin().sum()).backward()

    assert_as_in_eager(forward, program, [name])


def test_views_keep_their_own_gradients():
    def forward(self, x):
        rows = (hidden := self.hidden(x))[:2]
        return self.last(row := rows[0]), row, rows, hidden, Reversal.apply(hidden)

    def program(model, x):
        results = model(x)
        [each.retain_grad() for each in results]
        sum(each.sin().sum() for each in results).backward()
        return [each.grad for each in results]

    assert_as_in_eager(forward, program)


def test_a_hook_on_a_results_node_sees_the_whole_gradient():
    def program(model, x):
        (hidden, loss), seen = model(x), []
        hidden.grad_fn.register_prehook(lambda grads: seen.append(grads[0]))
        loss.backward()
        return seen

    assert_as_in_eager(lambda self, x: (hidden := self.hidden(x), self.last(hidden).sin().sum()), program)


def test_indices_and_dtypes_carry_no_gradient():
    def forward(self, x):
        hidden = self.hidden(x)
        return hidden, self.last(x)[hidden.max(0)[1]].type_as(self.norm.bias).sin().sum()

    def program(model, x):
        (hidden, loss), calls = model(x), []
        with model.norm.bias.register_hook(lambda _: calls.append(1)):
            loss.backward()
        hidden.sin().sum().backward()
        return len(calls)

    assert_as_in_eager(forward, program)


@torch.library.custom_op("same_behaviour::untagged", mutates_args=())
def untagged(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


untagged.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "draw",
    [untagged, lambda x: torch.empty_like(x).geometric_(0.5), lambda x: float(np.random.rand())],
    ids=["a library's op", "a rare sampler", "numpy"],
)
def test_any_random_numbers_are_eagers_in_both_backward_passes(draw):
    def program(model, x):
        loss = model(x)
        loss.backward(retain_graph=True)
        loss.backward()

    assert_as_in_eager(lambda self, x: (self.hidden(x) * draw(x)).sin().sum(), program)


def test_a_recomputation_refuses_a_weight_that_was_written_through_data():
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    remedied(model, ["fused-norm"])
    loss = model(x)[0]
    loss.backward(retain_graph=True)
    model.norm.bias.data.add_(1)
    with pytest.raises(RuntimeError, match="Modify it afterwards"):
        loss.backward()


def test_a_model_may_call_itself():
    def forward(self, x, depth=2):
        return self(self.last(x), depth - 1) if depth else self.hidden(x)

    assert assert_as_in_eager(forward, lambda model, x: model(x).sin().sum().backward()) == []


def test_a_plan_within_another_says_so():
    inner, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    outer, expected = nn.Sequential(inner), inner(x)
    remedied(inner, ["fused-norm"]), remedied(outer, ["fused-norm"])
    assert ["has a plan too" in text for text in said(lambda: outer(x))] == [True]
    torch.testing.assert_close(outer(x), expected)


def test_a_deep_copy_of_a_parametrized_model_is_plain():
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    remedied(model, ["fused-norm"])
    nn.utils.parametrize.register_parametrization(model, "labels", nn.Identity())
    twin, before = copy.deepcopy(model), model(x)
    nn.init.zeros_(model.head.weight)
    torch.testing.assert_close(twin(x), before)


def test_calls_that_dynamo_leaves_alone_are_named_after_others_were_traced():
    model, x = Net().to(DEVICE), torch.randn(24, 16, device=DEVICE)
    remedied(model, ["fused-norm"])
    assert said(lambda: model(x)) == []
    with torch.compiler.set_stance("force_eager"):
        assert ["Some calls run" in text for text in said(lambda: model(x))] == [True]


@pytest.mark.parametrize("rows", [24, 24 * 1024], ids=["small input", "large input"])
@pytest.mark.parametrize("written", ["weight", "frozen weight", "buffer", "input", "nothing that it reads"])
def test_a_recomputation_sees_a_write_through_data_before_the_first_backward_pass(written, rows):
    model, x = Net().to(DEVICE), torch.randn(16, rows, device=DEVICE).T
    model.norm.requires_grad_(False)
    model.labels = model.labels.repeat(rows // 24)
    remedied(model, ["cuda-graph"])
    for _ in range(4):
        model(x)[0].backward()
    loss = model(x)[0]
    tensors = {"weight": model.head.weight, "frozen weight": model.norm.weight, "buffer": model.labels, "input": x}
    values = tensors.get(written, model.side.weight).data
    values[1] = 0 if written == "buffer" else -values[1]  # which keeps a norm as it was
    with pytest.raises(RuntimeError, match="has been modified") if written in tensors else nullcontext():
        torch.autograd.grad(loss, model.head.bias, create_graph=True)
