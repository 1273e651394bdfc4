"""The search on a stream, on a compiled model, and out of the sight of the script's hooks and handlers."""

import copy
import signal
import time
from contextlib import nullcontext

import pytest
import torch
import transformers as T
from optimizer.test_optimize import Dawdler, stand_ins, training_job  # noqa: F401
from small_models import DEVICE, VOCABULARY, bert, randomized, remedied, tokens
from torch import nn

import ceiling_scout as cs
from ceiling_scout.compat import torch as private
from ceiling_scout.optimizer import pipeline
from ceiling_scout.optimizer.install import RemediedForward, plan_of, remedied_within
from ceiling_scout.optimizer.passes.no_cudnn_attention import NoCudnnAttention
from ceiling_scout.optimizer.search import strategy
from ceiling_scout.optimizer.search.prospect import prospect_of
from ceiling_scout.optimizer.search.stream import stream_of
from ceiling_scout.optimizer.verify import checker
from ceiling_scout.optimizer.verify.checker import AccuracyChecker, DifferentResults
from ceiling_scout.optimizer.verify.snapshot import preserved

pytestmark = pytest.mark.usefixtures("stand_ins")


def test_a_stream_is_timed_whole_and_the_first_step_after_it_traces_nothing():
    model, seen = Dawdler().to(DEVICE).eval(), set()
    batches = ({"x": torch.randn(rows, 32, device=DEVICE), "tag": rows} for rows in range(4, 100))

    def step(batch):
        seen.add(batch.pop("tag"))
        return model(batch["x"])

    plan = cs.optimize(model, step, batches=batches, quiet=True)
    assert seen == set(range(4, 10)) and plan.batches == 6 and plan.speedup > 1
    assert plan.payback_steps == pytest.approx(plan.compile_s * 1e6 / (plan.before_us - plan.after_us), abs=1)
    traces = len(plan_of(model).tracer.graphs)
    step(next(batches))
    assert len(plan_of(model).tracer.graphs) == traces


def test_the_largest_batch_is_run_first_and_the_users_first_is_checked():
    stream = stream_of(len, [torch.empty(rows) for rows in (5, 2, 6, 4)])
    assert [[step() for step in steps] for steps in (stream.steps, stream.to_check)] == [[6, 5, 2, 4], [5, 2]]


def test_a_remedy_that_is_wrong_on_another_shape_is_not_kept(monkeypatch):
    class WrongWhenLong(pipeline.known_remedies()["tracing"]):
        def build(self, run, graph, example_inputs):
            return lambda *args: [y * (1.01 if len(y) > 8 else 1) for y in run(*args)]

    monkeypatch.setitem(pipeline.known_remedies(), "tracing", WrongWhenLong)
    model = Dawdler().to(DEVICE).eval()
    plan = cs.optimize(model, model, batches=[torch.randn(rows, 32, device=DEVICE) for rows in (4, 5, 20)], quiet=True)
    assert not plan.remedies and "it changed the results" in plan.rejected[-1].reason


def crowded(monkeypatch, is_released):
    """A step that runs out of memory in eager mode, while a remedy holds a pool."""
    pools, model, x = set(), Dawdler().to(DEVICE).eval(), torch.randn(8, 32, device=DEVICE)

    class Pooled(pipeline.known_remedies()["tracing"]):
        def build(self, run, graph, example_inputs):
            built = super().build(run, graph, example_inputs)
            return lambda *args: (pools.add(self), built(*args))[1]

        def release(self):
            if is_released:
                pools.discard(self)

    def step():
        if pools and not (plan_of(model) or remedied_within(model.forward)):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return model(x)

    monkeypatch.setitem(pipeline.known_remedies(), "tracing", Pooled)
    return model, step, pools


def test_eager_is_timed_apart_where_it_has_no_room_beside_the_plan(monkeypatch):
    model, step, pools = crowded(monkeypatch, is_released=True)
    plan = cs.optimize(model, step, quiet=True)
    assert "tracing" in [remedy.name for remedy in plan.remedies] and plan.speedup > 1
    assert pools  # so it is warm again


def test_running_out_of_memory_for_good_gets_a_message_and_leaves_the_model_alone(monkeypatch):
    model, step, _ = crowded(monkeypatch, is_released=False)
    with pytest.raises(cs.ScoutError, match="ran out of memory during the search"):
        cs.optimize(model, step, quiet=True)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(("batches", "message"), [([], "is empty"), ({"x": 1}, r"pass \[batch\]"), (3, "is a int")])
def test_what_is_no_stream_is_refused(batches, message):
    with pytest.raises(cs.ScoutError, match=message):
        cs.optimize(model := nn.Linear(2, 2), model, batches=batches)


@pytest.mark.parametrize("form", ["wrapper", "in place", "forward"])
@pytest.mark.parametrize("is_slow", [True, False])
def test_a_compiled_model_sets_the_time_to_beat(form, is_slow):
    calls = []

    def backend(graph, _):
        return lambda *args: (calls.append(1), is_slow and time.sleep(0.02), graph(*args))[-1]

    inner, x = Dawdler().to(DEVICE).eval(), torch.randn(8, 32, device=DEVICE)
    model = torch.compile(inner, backend=backend) if form == "wrapper" else inner
    if form == "in place":
        inner.compile(backend=backend)
    elif form == "forward":
        inner.forward = torch.compile(inner.forward, backend=backend)
    plan = cs.optimize(model, lambda: model(x), quiet=True)
    assert plan.baseline == "torch.compile" and bool(plan.remedies) == is_slow and plan.before_us < 30_000
    calls.clear()
    model(x)
    assert bool(calls) != is_slow
    plan.undo()
    model(x)
    assert calls


def test_the_users_hooks_never_see_the_search():
    model, step, optimizer, _ = training_job()
    model.net[0].register_forward_hook(lambda *_: print("forward", file=Log()))
    model.net[0].weight.register_hook(lambda _: print("gradient", file=Log()))
    optimizer.register_step_post_hook(lambda *_: print("update", file=Log()))
    Log.lines = 0
    plan = cs.optimize(model, step, optimizer, quiet=True)
    assert Log.lines == 0 and "hooks (3) were off" in plan.notes[-1]
    step()
    assert Log.lines == 3


class Log:
    """Stands for a file, which nothing can rewind."""

    lines = 0

    def write(self, text):
        type(self).lines += text == "\n"


def test_a_signal_handler_finds_the_scripts_own_state():
    model, step, optimizer, _ = training_job()
    before, saved, calls = copy.deepcopy(model.state_dict()), [], iter(range(1000))

    def preempted_step():
        loss = step()
        if next(calls) in (2, 14):
            signal.raise_signal(signal.SIGTERM)
        return loss

    def save(*_):
        saved.append(copy.deepcopy((model.state_dict(), dict(optimizer.state))))

    earlier = signal.signal(signal.SIGTERM, save)
    try:
        assert cs.optimize(model, preempted_step, optimizer, quiet=True).remedies
        assert signal.getsignal(signal.SIGTERM) is save
    finally:
        signal.signal(signal.SIGTERM, earlier)
    torch.testing.assert_close(saved, [(before, {})] * 2, rtol=0, atol=0)


def test_a_compile_that_would_not_repay_itself_is_dropped(monkeypatch):
    monkeypatch.setattr(pipeline.known_remedies()["tracing"], "compiles", True)
    monkeypatch.setattr(strategy, "PAYBACK_S", 1e-6)
    model, step, optimizer, _ = training_job()
    assert "does not repay" in cs.optimize(model, step, optimizer, quiet=True).rejected[-1].reason


def test_a_plan_fits_its_architecture_at_other_sizes():
    def net(depth, labels):
        return nn.ModuleDict(
            {"layers": nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth))), "head": nn.Linear(8, labels)}
        )

    class Net(nn.Module):
        def __init__(self, *sizes):
            super().__init__()
            self.parts = net(*sizes)

        def forward(self, x):
            return self.parts.head(self.parts.layers(x))

    model = Net(2, 3)
    plan = cs.optimize(model, lambda: model(torch.ones(4, 8)), budget_s=0.001, quiet=True)
    with pytest.warns(UserWarning, match="other sizes"):
        cs.apply(Net(5, 7), plan)
    with pytest.raises(cs.ScoutError, match="differs in"):
        cs.apply(Net(2, 3).half(), plan)
    shallow, deep = (nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth))) for depth in (2, 3))
    with pytest.warns(UserWarning, match="other sizes"):
        cs.apply(deep, cs.optimize(shallow, lambda: shallow(torch.ones(4, 8)), budget_s=0.001, quiet=True))


def checked(model, step, change):
    def forward(*args, plain=model.forward, **kwargs):
        return change(plain(*args, **kwargs))

    with preserved(model, None) as snapshot:
        checker = AccuracyChecker(model, step, snapshot)
        return checker.check(forward), checker


def test_the_check_sees_extra_gradients_and_buffers_and_forgives_a_few_roundings():
    model, x = Dawdler().to(DEVICE), torch.randn(300, 32, device=DEVICE)
    model.idle = nn.Parameter(torch.ones((), device=DEVICE))

    def step():
        (y := model(x)).square().sum().backward()
        return y

    assert checked(model, step, lambda y: y * (1 + 6e-7))[0] > 0
    with pytest.raises(DifferentResults, match="gradient of idle, where eager has none"):
        checked(model, step, lambda y: y + 0 * model.idle)
    with pytest.raises(DifferentResults, match=r"buffer net.1.num_batches_tracked"):
        checked(model, step, lambda y: (model.net[1].num_batches_tracked.add_(1), y)[1])


def test_experts_are_held_to_the_references_so_that_a_fault_shows():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = T.MixtralConfig(vocab_size=VOCABULARY, num_hidden_layers=2, num_local_experts=16, use_cache=False, **sizes)
    model, ids = randomized(T.MixtralModel(config), torch.bfloat16).eval(), tokens(8, 64)
    for layer in model.layers:  # so that the experts are most of the result
        layer.mlp.experts.down_proj.data *= 30
    step = torch.no_grad()(lambda: model(ids)[0])
    with preserved(model, None) as snapshot:
        checker = AccuracyChecker(model, step, snapshot)
        with torch.no_grad():
            free = (step().float() - checker._reference["output"].to(DEVICE)).norm() / checker._reference[
                "output"
            ].norm()
        assert checker.eager_error < free / 2
        assert checker.check(RemediedForward(model, ["tracing"], strict=True)) < 1.5 * checker.eager_error


def test_a_missing_private_symbol_costs_one_remedy(monkeypatch):
    monkeypatch.setitem(private.PRIVATE, "gone", "torch._C._no_such_thing")
    monkeypatch.setattr(
        pipeline.importlib,
        "import_module",
        lambda name, real=pipeline.importlib.import_module: private.gone if name.endswith("rotary") else real(name),
    )
    assert "has no torch._C._no_such_thing" in pipeline._load("rotary")(nn.Identity()).unsupported_reason()
    assert pipeline._load("gated-act").rewrites()


def test_a_compiler_promises_more_the_more_is_left_to_fuse():
    def prospect(*layers, repeats=1):
        model = nn.Sequential(*(nn.Sequential(*copy.deepcopy(layers)) for _ in range(repeats))).to(DEVICE).eval()
        forward = RemediedForward(model, ["tracing"], strict=True)
        forward.rewriter.rewritten = []
        with torch.no_grad():
            forward(torch.randn(4096, 64, device=DEVICE))
        forward.forget()
        return prospect_of(forward.rewriter.rewritten)

    gemms = prospect(*[nn.Linear(64, 64), nn.Dropout(), nn.Flatten()] * 4)
    chain, repeated = (prospect(*[nn.Linear(64, 64), nn.Tanh()] * 4, repeats=repeats) for repeats in (1, 6))
    assert gemms.fusible_us == 0 and not gemms.repays(1, 600)
    assert chain.repays(100, 600) and not chain.repays(1e5, 600)
    assert (repeated.compile_s, repeated.fusible_us) == pytest.approx((chain.compile_s, 6 * chain.fusible_us))


@pytest.mark.parametrize("lengths", [(5, 7, 9), (5, 5, 5)])
def test_attention_avoids_cudnn_only_where_its_shapes_vary(lengths, monkeypatch):
    class Attending(Dawdler):
        def forward(self, ids):
            x = super().forward(ids.flatten()[:, None].expand(-1, 32).float()).view(len(ids), 1, -1, 32).bfloat16()
            return nn.functional.scaled_dot_product_attention(x, x, x)

    monkeypatch.setitem(pipeline.known_remedies(), NoCudnnAttention.name, NoCudnnAttention)
    monkeypatch.setattr(NoCudnnAttention, "unsupported_reason", lambda _: None)
    monkeypatch.setattr(checker, "reference_dtype", lambda *_: torch.float32)
    for name in ("wrong", "crashing"):
        monkeypatch.delitem(pipeline.known_remedies(), name)
    model, varies = Attending().to(DEVICE).eval(), len(set(lengths)) > 1
    plan = cs.optimize(model, model, batches=[tokens(2, length) % 3 for length in lengths], quiet=True)
    assert (NoCudnnAttention.name in [each.name for each in plan.remedies]) == varies
    assert torch.backends.cuda.cudnn_sdp_enabled() != varies
    plan.undo()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_gradients_too_noisy_to_check_by_leave_only_torchs_own_kernels(monkeypatch):
    class Noisy(Dawdler):
        def forward(self, x):
            y = super().forward(x)
            return y if y.dtype == torch.float64 else 1.4 * y - 0.4 * y.detach()

    monkeypatch.setattr(strategy, "LEAVE_THE_MATH_TO_TORCH", ["tracing"])
    model, x = Noisy().to(DEVICE).eval(), torch.randn(8, 32, device=DEVICE)
    plan = cs.optimize(model, lambda: model(x).square().sum().backward(), quiet=True)
    assert [each.name for each in plan.remedies] == ["tracing"]
    assert ["too inexact" in each.reason for each in plan.rejected] == [True, True]


@pytest.mark.parametrize(("eagers", "ours", "passes"), [(1, 3, True), (1, 9, False), (100, 300, False)])
def test_a_gradient_of_a_few_values_is_not_rejected_by_chance(eagers, ours, passes):
    class Skewed(nn.Linear):
        def forward(self, x, skew=eagers):
            errors = [0, 0] if x.dtype == torch.float64 or self.weight.dtype == torch.float64 else [1e-3, skew * 1e-4]
            pairs = zip(self.parameters(), errors, strict=True)
            return sum((each + error * (each - each.detach())).sum() for each, error in pairs)

    model, x = Skewed(64, 2).to(DEVICE), torch.ones(1, device=DEVICE)
    with preserved(model, None) as snapshot:
        checked = AccuracyChecker(model, lambda: model(x).backward(), snapshot)
        with nullcontext() if passes else pytest.raises(DifferentResults, match="gradient of bias"):
            checked.check(lambda x: Skewed.forward(model, x, ours))


def test_the_first_step_traces_nothing_where_transformers_adds_hooks_on_demand():
    class Slow(Dawdler):
        def __init__(self):
            super().__init__()
            self.body = bert(torch.float32)

        def forward(self, ids):
            return super().forward(self.body(ids, output_hidden_states=True).hidden_states[1][:, 0, :32])

    model, ids = Slow().to(DEVICE).eval(), tokens()
    cs.optimize(model, lambda: model(ids), quiet=True)
    traces = len(plan_of(model).tracer.graphs)
    model(ids)
    assert len(plan_of(model).tracer.graphs) == traces > 0


def test_a_length_that_no_input_of_a_region_has_is_compiled_once():
    class Counting(nn.Linear):
        def forward(self, ids):
            length, x = ids.shape[1], super().forward(self.bias.expand(2, -1))
            with torch.no_grad():  # a region of its own
                return x + torch.arange(length, device=x.device).sum()

    model = Counting(4, 4).to(DEVICE)
    forward, _ = remedied(model, ["torch-compile"])
    model(tokens(2, 5))
    compiled, ids = torch._dynamo.utils.counters["stats"]["unique_graphs"], tokens(2, 9)
    torch.testing.assert_close(model(ids), forward.original(ids))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compiled
