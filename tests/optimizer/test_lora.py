import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, assert_close_as_eager, random
from rewriting import applies, rewritten, without_code_generation
from small_models import decoder, remedied, tokens
from torch.utils._python_dispatch import TorchDispatchMode

REMEDIES = ["lora", "fused-norm", "gated-act", "rotary"]


def operands():
    shapes = (3, 17, 64), (40, 64), (40,), (8, 64), (40, 8)
    return [random(*shape, dtype=torch.float16, scale=1 if len(shape) == 3 else 0.2) for shape in shapes]


def adapted(x, w, b, down, up):
    return F.linear(x, w, b) + F.linear(F.linear(x, down), up) * 2


def added_in_place(x, w, b, down, up):
    y = F.linear(x, w, b)
    y += 0.5 * (x @ down.T @ up.T)
    return y.mul_(2)


def two_on_one_input(x, w, b, down, up):
    first, second = F.linear(x, w) + F.linear(F.linear(x, down), up), w[:8] * 2
    return first * adapted(x, w, b, down, up), adapted(x, w, b, second, up)


def read_through_a_mask(x, w, b, down, up):
    return F.linear(F.linear(x * (x > 0), down), up) * 3 + F.linear(x, w, b)


def flattened_for_addmm(x, w, b, down, up):
    y = torch.addmm(b, x.view(-1, 64), w.T.contiguous()).view(3, 17, 40)
    return y + F.linear(F.linear(x, down), up) * 2


def restored_otherwise(x, w, b, down, up):
    y = torch.addmm(b, x.transpose(0, 1).reshape(-1, 64), w.T).view(3, 17, 40)
    return y + F.linear(F.linear(x, down), up) * 2


def base_read_again(x, w, b, down, up):
    return (base := F.linear(x, w, b)) + F.linear(F.linear(x, down), up), base


def input_written_between(x, w, b, down, up):
    x = x * 1
    return F.linear(x, w.detach(), b) + F.linear(F.linear(x.mul_(2), down), up) + w.mean()


def scaled_by_a_tensor(x, w, b, down, up):
    return F.linear(x, w) + F.linear(F.linear(x, down), up) * b


@pytest.mark.parametrize(
    ("function", "folds"),
    [(each, True) for each in (adapted, added_in_place, two_on_one_input, read_through_a_mask, flattened_for_addmm)]
    + [(each, False) for each in (restored_otherwise, base_read_again, input_written_between, scaled_by_a_tensor)],
)
def test_spellings(function, folds):
    assert applies("lora", function, *operands()) == folds


class LargeResults(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and torch.is_tensor(result) and result.numel() >= 40 * 51:
            self.names.append(op.overloadpacket.__name__)
        return result


def test_a_frozen_layer_gets_no_work_and_keeps_no_input_for_itself():
    def layer(x, w, narrow, down, up):
        return F.linear(x, w) + F.linear(F.linear(narrow, down), up) * 2

    x, w, _, down, up = operands()
    forward, inputs = rewritten(layer, "lora"), [x.requires_grad_(), w, x.detach() * 2, down, up.requires_grad_()]
    y = forward(*inputs)
    saved = [each.shape for each in y.grad_fn.next_functions[0][0].saved_tensors if each is not None]
    seed = torch.ones_like(y)
    with LargeResults() as large:
        torch.autograd.grad(y, (x, up), seed)
    assert large.names == ["sum_of_gemms"] and (51, 64) not in saved


def with_adapters(adapters=1, family="Llama", **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", **options)
    model = peft.get_peft_model(decoder(family, torch.float16, num_hidden_layers=1), config)
    for name in map(str, range(1, adapters)):
        model.add_adapter(name, config)
        model.base_model.set_adapter(list(model.peft_config))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.float() + 0.05 * torch.randn_like(parameter)
    return model.train()


def logits_and_gradients(run, model, ids, autocast=True):
    torch.manual_seed(1)
    with torch.autocast(DEVICE, torch.float16, enabled=autocast):
        logits = run(ids).logits
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(logits.float().sin().sum(), learning)
    return logits.detach(), torch.cat([grad.flatten() for grad in grads])


@pytest.mark.parametrize(
    ("options", "calls"),
    [({}, (2, 1)), ({"lora_dropout": 0.1}, (7, 0)), ({"adapters": 2}, (4, 0)), ({"use_dora": True}, (0, 0))],
    ids=["plain", "dropout", "two adapters", "DoRA"],
)
def test_pefts_layers_under_autocast(options, calls):
    model, ids, codes = with_adapters(**options), tokens(), []
    forward, _ = remedied(model, REMEDIES)
    forward.remedies[0].build = lambda run, graph, _: codes.append(graph.code) or run
    found, expected = (logits_and_gradients(run, model, ids) for run in (model, forward.original))
    if "lora_dropout" in options:  # float64 draws other masks
        assert all((ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in zip(found, expected, strict=True))
    else:
        exact = logits_and_gradients(forward.original, model.double(), ids, autocast=False)
        for three in zip(found, expected, exact, strict=True):
            assert_close_as_eager(*three)
    assert tuple("".join(codes).count(name) for name in (".lora_linear.", ".lora_mlp.")) == calls
    idle = {remedy.name for remedy in forward.remedies if not remedy.summary()}
    assert idle == ({"lora"} if "use_dora" in options else {"gated-act"} if calls[1] else set())
    assert len(forward.tracer.graphs) == 1


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_adapters_on_conv1d_layers(rate):
    model, ids = with_adapters(family="GPT2", fan_in_fan_out=True, lora_dropout=rate).float().eval(), tokens()
    for name, layer in model.named_modules():
        layer.training = "lora_dropout" in name
    results, summaries = [], []
    for names in (["lora-dropout", "lora"], ["lora-dropout"]):
        forward, undo = remedied(model, names)
        results.append(logits_and_gradients(model, model, ids))
        summaries.append([remedy.num_matches for remedy in forward.remedies])
        undo()
    expected = results[1] if rate else logits_and_gradients(model, model, ids)
    assert all((ours - each).norm() < 0.01 * each.norm() for ours, each in zip(results[0], expected, strict=True))
    assert summaries[0] == [4 * bool(rate), 4]


def test_folded_dropout_is_the_dropout_of_its_remedy_alone():
    model, ids, codes, results = with_adapters(lora_dropout=0.3), tokens(), [], []
    for names in (["lora-dropout", "lora"], ["lora-dropout"]):
        forward, undo = remedied(model, names)
        forward.remedies[0].build = lambda run, graph, _: codes.append(graph.code) or run
        results.append(logits_and_gradients(model, model, ids))
        undo()
    assert all((ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in zip(*results, strict=True))
    assert [code.count(".masked_input.") for code in codes] == [0, 7] and ".lora_mlp." in codes[0]
    assert not any("functional.dropout" in code for code in codes)
    undropped = logits_and_gradients(model.eval(), model, ids)[1]
    assert (results[0][1] - undropped).norm() > 0.2 * undropped.norm()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_kernels_under_a_compiler(checkpointed, monkeypatch):
    without_code_generation(monkeypatch)
    model, ids = with_adapters(), tokens()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    forward, _ = remedied(model, ["lora", "torch-compile"])
    found, expected = (logits_and_gradients(run, model, ids) for run in (model, forward.original))
    assert all((ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in zip(found, expected, strict=True))
    assert all(remedy.summary() for remedy in forward.remedies)


@pytest.mark.gpu
def test_under_the_compiler_and_a_graph():
    model = with_adapters()
    forward, _ = remedied(model, [*REMEDIES, "torch-compile", "cuda-graph"])
    for _ in range(4):
        ids = tokens()
        found, expected = (logits_and_gradients(run, model, ids) for run in (model, forward.original))
        assert all((ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in zip(found, expected, strict=True))
    assert forward.remedies[0].summary()


def test_adapters_that_are_switched_off_or_merged():
    model, ids = with_adapters().float().eval(), tokens()
    forward, _ = remedied(model, ["lora"])

    def logits():
        with torch.no_grad():
            found, expected = model(ids).logits, forward.original(ids).logits
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        return found

    adapted = logits()
    with model.disable_adapter():
        assert not torch.allclose(logits(), adapted, atol=0.01)
    model.merge_adapter()
    torch.testing.assert_close(logits(), adapted, atol=1e-3, rtol=1e-3)
    assert forward.remedies[0].summary()


def test_switching_between_adapters():
    model, ids, seen = with_adapters(adapters=2), tokens(), []
    forward, _ = remedied(model, REMEDIES)
    for name in ("default", "1", "default"):
        model.set_adapter(name)
        found, expected = (logits_and_gradients(run, model, ids) for run in (model, forward.original))
        assert all((ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in zip(found, expected, strict=True))
        seen.append(found[0])
    assert torch.equal(seen[0], seen[2]) and not torch.allclose(seen[0], seen[1], atol=0.01)
    assert forward.remedies[0].num_matches == 14


def test_4_bit_layers_stay_and_what_is_around_them_is_rewritten(tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    bitsandbytes = pytest.importorskip("bitsandbytes")
    decoder(dtype=torch.float16, num_hidden_layers=1).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float16
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=DEVICE)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    assert sum(isinstance(module, bitsandbytes.nn.Linear4bit) for module in model.modules()) == 7
    forward, _ = remedied(model.train(), REMEDIES)
    for ids in (tokens(), tokens(3, 9)):
        found, expected = (logits_and_gradients(run, model, ids) for run in (model, forward.original))
        assert all((ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in zip(found, expected, strict=True))
    assert [remedy.name for remedy in forward.remedies if not remedy.summary()] == ["lora"]
    assert len(forward.tracer.graphs) == 1 and not forward.notices.reasons
