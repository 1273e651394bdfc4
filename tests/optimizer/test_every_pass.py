"""Every pass must find its place in a plain graph, under autocast and with sizes that vary, and keep its contract.

The contract: it adds no guard, and what it inserts has an example and a module, and can be traced again and cached.
"""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, random
from mixtures import Routed
from quantized_checks import round_as_a_gpu_does
from small_models import randomized, remedied
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.autograd_cache import check_node_safe

from ceiling_scout import catalog
from ceiling_scout.kernels.ops.gemm_epilogue import launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.passes import _quantize_linear, gemm_epilogue
from ceiling_scout.optimizer.pipeline import known_remedies

WIDTH = 64


class Block(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.gain = formula, nn.Parameter(torch.ones(WIDTH))
        self.first, self.second, self.odd = (nn.Linear(WIDTH, outputs) for outputs in (WIDTH, WIDTH, 37))
        self.down, self.up = nn.Linear(WIDTH, 8, bias=False), nn.Linear(8, WIDTH, bias=False)
        self.wide = nn.Linear(2 * WIDTH, 2 * WIDTH)
        self.mixture = Routed(WIDTH)
        self.register_buffer("pruned", F.pad(torch.randn(WIDTH, WIDTH) / 8, (0, 0, 0, 7 * WIDTH)))
        self.conv, self.batch_norm = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8).eval()

    def forward(self, x):
        return self.formula(self, x)


def rms(self, x):
    return self.gain * (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def gated_mlp(self, x):
    return F.silu(self.first(x)) * self.second(x)


def heads(self, x):
    return [layer(x).unflatten(-1, (1, WIDTH)).transpose(1, 2) for layer in (self.first, self.second)]


def strided_bias(self, x):
    q, k = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.first, self.second))
    bias = x[0, :, None, :2] - x[0, None, :, 2:4]
    return F.scaled_dot_product_attention(q, k, k, bias.permute(2, 0, 1)[None])


def causal_attention(self, x):
    (q, k), length = heads(self, x), x.shape[1]
    future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
    return (q @ k.mT / 8).masked_fill(future, -torch.inf).softmax(-1, dtype=torch.float32).to(x.dtype) @ k


def biased_attention(self, x):
    q, k = heads(self, x)
    return (q @ k.mT / 8 + x[:, None, None, :, 0]).softmax(-1) @ k


def dropout_attention(self, x):
    q, k = heads(self, x)
    return F.scaled_dot_product_attention(q, k, k, dropout_p=2**-16)


def decode_attention(self, x):
    q, k = heads(self, x)
    return F.scaled_dot_product_attention(q[:, :, -1:], k, k)


def rotary(self, x):
    cos, sin = x[0].detach().cos(), x[0].detach().sin()
    q, k = (y * cos + torch.cat((-y[..., 32:], y[..., :32]), -1) * sin for y in heads(self, x))
    return q @ k.mT / 8


def interleaved_rotary(self, x):
    q = F.rms_norm(self.first(x).unflatten(-1, (1, WIDTH)), (WIDTH,), self.gain, 1e-6)
    even, odd = q.reshape(*q.shape[:-1], -1, 2).unbind(-1)
    return q * x[:1, :, None].cos() + torch.stack([-odd, even], -1).flatten(3) * x[:1, :, None].sin()


def adaptive_norm(self, x):
    gate, scale, shift = (layer(x[:, :1]) for layer in (self.first, self.second, self.first))
    return F.layer_norm(x + gate * self.second(x), (WIDTH,)) * (1 + scale) + shift


def loss(self, x):
    return F.cross_entropy(self.odd(x).float().view(-1, 37), x.flatten(0, 1)[:, :37].argmax(-1))


def image(self, x):
    return self.conv(x.unflatten(-1, (16, 4)).permute(0, 3, 1, 2).contiguous())


def channels_last_image(self, x):
    return F.relu(self.conv(x.unflatten(-1, (16, 4)).permute(0, 3, 1, 2)))


def patches(self, x):
    return F.conv2d(x.unflatten(-1, (16, 4)).permute(0, 3, 1, 2).contiguous(), self.conv.weight, self.conv.bias, 3)


def concatenated(self, x):
    return F.linear(torch.cat([self.second(x), self.first(x)], -1), self.wide.weight[:WIDTH], self.first.bias)


def enlarged_image(self, x):
    image = F.interpolate(x.unflatten(-1, (16, 4)).permute(0, 3, 1, 2), scale_factor=2.0)
    return F.conv2d(image, self.conv.weight, self.conv.bias, padding=1)


def unmasked_attention(self, x):
    q, k = heads(self, x)
    return F.scaled_dot_product_attention(q, k, k)


def normed_image(self, x):
    return F.silu(F.group_norm(self.conv(x.unflatten(-1, (16, 4)).permute(0, 3, 1, 2)), 2))


def message_passing(self, x):
    rows, edges = self.first(x).flatten(0, 1), x.flatten(0, 1)[:, :3].argmax(-1)
    return torch.zeros_like(rows).index_add_(0, edges, rows[edges.flip(0)])


def convolve(x, taps):
    return F.silu(F.conv1d(F.pad(x, (3, 0)), taps[:, None], groups=x.shape[1]))


def delta_rule(q, k, v, g, beta):
    state, outs = 0, []
    for q_t, k_t, v_t, g_t, beta_t in zip(*(each.float().unbind(1) for each in (q, k, v, g, beta)), strict=True):
        state = state * g_t.exp()[..., None, None]
        error = v_t - (k_t[..., None] * state).sum(-2)
        state = state + k_t[..., None] * (beta_t[..., None] * error)[..., None, :]
        outs.append((q_t[..., None] * state).sum(-2) / q.shape[-1] ** 0.5)
    return torch.stack(outs, 1).to(v.dtype)


def linear_attention(self, x):
    k, v = (layer(x).unflatten(-1, (1, WIDTH)) for layer in (self.first, self.second))
    return delta_rule(k, k / 16, v, -x[..., :1].abs(), x[..., 1:2].sigmoid())


def dropped_adapter(self, x):
    """Either mask leaves the result as it is."""
    return F.linear(x, self.pruned[:WIDTH]) + self.up(self.down(F.dropout(x, 0.1))) * 0


def autocast_layer(self, x):
    with torch.autocast(DEVICE, torch.float16):
        return F.linear(x, self.first.weight.float() * 2)


def shifted_vectors(self, x):
    first, second, third = (1 - each.float() for each in (self.gain, self.first.bias, self.second.bias))
    return (x * first + second) * third


# The remedy, its place, whether that is in training, and what the graph then calls.
CASES = [
    ("contiguous-mask", strided_bias, True, "contiguous_mask"),
    ("library-attention", causal_attention, True, "is_causal = True"),
    ("library-attention", biased_attention, True, "blind_queries"),
    ("batch-norm-fold", lambda self, x: self.batch_norm(image(self, x)), False, "fold_batch_norm"),
    ("channels-last", image, True, "torch.channels_last"),
    ("patch-gemm", patches, True, "embed_patches"),
    ("conv-epilogue", channels_last_image, False, "conv_relu"),
    ("conv-epilogue", lambda self, x: self.conv(x.unflatten(-1, (16, 4)).permute(0, 3, 1, 2)), False, "conv_add"),
    ("gemm-epilogue", concatenated, False, "linear_of_two"),
    ("sparse-weights", lambda self, x: F.linear(x, self.pruned), True, "bsr_linear"),
    ("int4", lambda self, x: self.wide(x.repeat(1, 1, 2)), False, "quantized_linear"),
    ("fp8", lambda self, x: self.wide(x.repeat(1, 1, 2)), False, "quantized_linear"),
    ("group-norm", normed_image, False, "group_norm_act"),
    ("upsampled-conv", enlarged_image, False, "upsampled_conv"),
    ("unmasked-attention", unmasked_attention, False, "attend_to_all"),
    ("linear-bias", lambda self, x: self.first(x), False, "biased_layer"),
    ("gather-scatter", message_passing, False, "pass_messages"),
    ("causal-conv", lambda self, x: convolve(self.first(x).mT, self.up.weight[:, :4]), True, "short_conv"),
    ("linear-scan", linear_attention, True, "scout.scan."),
    ("lora-dropout", dropped_adapter, True, "masked_input"),
    ("experts", lambda self, x: self.mixture(x), True, "route_tokens"),
    ("lora", lambda self, x: self.first(x) + self.up(self.down(x)) * 2, True, "lora_linear"),
    ("matrix-vector", lambda self, x: gated_mlp(self, rms(self, x[:, -1:])), False, "gated = True"),
    ("fused-norm", lambda self, x: self.second(rms(self, x + self.first(x))), True, "add_norm"),
    ("adaptive-norm", adaptive_norm, False, "add_norm_modulate"),
    ("interleaved-rotary", interleaved_rotary, False, "norm_join_rotate"),
    ("gated-linear", gated_mlp, True, "gated_layers"),
    ("linear-act", lambda self, x: self.second(F.gelu(self.first(x))), True, "activated_layer"),
    ("gemm-epilogue", lambda self, x: self.second(F.relu(self.first(x))), False, "linear_with_epilogue"),
    ("merged-projections", gated_mlp, True, "merged_linear"),
    ("gated-act", gated_mlp, True, "activate_gate"),
    ("rotary", rotary, True, "rotate_both"),
    ("dropout-attention", dropout_attention, True, "dropout_attention"),
    ("decode-attention", decode_attention, False, "scout.decode_attention"),
    ("padded-gemm", lambda self, x: self.odd(x), True, "padded_linear"),
    ("float32-gradients", autocast_layer, True, "merged_linear"),
    ("embedding-gradient", lambda self, x: x + F.embedding(x.argmax(-1), self.first.weight), True, "look_up"),
    ("batched-weights", shifted_vectors, False, "torch.cat"),
    ("fused-loss", loss, True, "layer_and_loss"),
]


@pytest.fixture(autouse=True)
def any_size_pays(monkeypatch):
    monkeypatch.setattr(catalog, "UNALIGNED_LINEAR", replace(catalog.UNALIGNED_LINEAR, min_side=1, min_flops=1))
    monkeypatch.setattr(_quantize_linear, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(gemm_epilogue, "MIN_CONCATENATED", 1)
    round_as_a_gpu_does(monkeypatch)
    monkeypatch.setattr(catalog, "GATHER_SCATTER", replace(catalog.GATHER_SCATTER, min_values=1))
    monkeypatch.setattr(catalog, "EMBEDDING", replace(catalog.EMBEDDING, min_rows=1))
    monkeypatch.setattr(catalog, "UPSAMPLED_CONV", replace(catalog.UPSAMPLED_CONV, min_flops=1))
    monkeypatch.setattr("ceiling_scout.optimizer.passes.unmasked_attention._kernel_wins", lambda *_: True)
    monkeypatch.setattr(launch, "tiling_for", lambda *_, **__: "any")
    monkeypatch.setattr(launch, "tiling_for_operands", lambda *_: None)


def watched(monkeypatch, name):
    """Copies of the graphs that the remedy leaves, each checked against the contract."""
    remedy, graphs = known_remedies()[name], []
    rewrite = remedy.rewrite

    def checked(self, graph):
        examples = [fx.example(node) for node in graph.graph.nodes]
        shapes = next(each.fake_mode.shape_env for each in examples if torch.is_tensor(each))
        before, guards = set(graph.graph.nodes), (len(shapes.guards), dict(shapes.replacements))
        rewrite(self, graph)
        assert (len(shapes.guards), shapes.replacements) == guards
        for node in set(graph.graph.nodes) - before - set(graph.graph.find_nodes(op="placeholder")):
            assert {"example_value", "nn_module_stack"} <= node.meta.keys(), node
            check_node_safe(node)
        graphs.append(fx.copy_of(graph))

    monkeypatch.setattr(remedy, "rewrite", checked)
    return graphs


def results(run, model, x):
    y = run(x)
    wanted = [x, *model.parameters()]
    return [y, *(torch.autograd.grad(y.float().sin().sum(), wanted, allow_unused=True) if y.requires_grad else ())]


def real_input(node, x, examples):
    if isinstance(fx.example(node), torch.SymInt):
        return fx.size_hint(fx.example(node))
    if node.name.startswith("derived"):
        return examples[list(node.graph.nodes).index(node)]
    return x if fx.stored_tensor(node) is None else fx.stored_tensor(node)


def assert_near(found, expected, name):
    assert [each is None for each in found] == [each is None for each in expected]
    for ours, theirs in (pair for pair in zip(found, expected, strict=True) if pair[0] is not None):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours - theirs).float().norm() <= (
            0.02 + known_remedies()[name].tolerance
        ) * theirs.float().norm() + 0.01


def test_every_pass_has_a_case():
    assert {name for name, remedy in known_remedies().items() if remedy.rewrites()} == {c[0] for c in CASES}


@pytest.mark.parametrize("mode", ["plain", "autocast", "symbolic"])
@pytest.mark.parametrize(("name", "formula", "trains", "call"), CASES, ids=[f"{c[0]} {c[3]}" for c in CASES])
def test_it_finds_its_place(name, formula, trains, call, mode, monkeypatch):
    dtype, graphs = torch.float32 if mode == "autocast" else torch.float16, watched(monkeypatch, name)
    model = randomized(nn.Sequential(Block(formula)), dtype)
    forward, _ = remedied(model, [name])
    with torch.set_grad_enabled(trains), torch.autocast(DEVICE, torch.float16, enabled=mode == "autocast"):
        for sizes in [(3, 5), (6, 7)] if mode == "symbolic" else [(3, 5)]:
            x = random(*sizes, WIDTH, dtype=dtype).requires_grad_(trains)
            if mode == "symbolic":
                torch._dynamo.maybe_mark_dynamic(x, (0, 1))
            assert_near(results(model, model, x), results(forward.original, model, x), name)
    assert forward.remedies[0].summary() and all(call in graph.code for graph in graphs)
    assert len(graphs) == 1 and (mode != "symbolic" or "SymInt" in graphs[0].code)


@pytest.mark.parametrize(("name", "formula", "trains", "call"), CASES, ids=[f"{c[0]} {c[3]}" for c in CASES])
def test_what_it_leaves_can_be_traced_again(name, formula, trains, call, monkeypatch):
    model, graphs = randomized(nn.Sequential(Block(formula)), torch.float16), watched(monkeypatch, name)
    (forward, _), derived = remedied(model, [name]), []
    forward.remedies[0].build = lambda run, graph, examples: derived.extend(examples) or run
    x = random(3, 5, WIDTH, dtype=torch.float16).requires_grad_(trains)
    with torch.enable_grad() if trains else torch.inference_mode():
        expected = results(model, model, x)
        inputs = graphs[0].graph.find_nodes(op="placeholder")
        given = [real_input(node, x, derived) for node in inputs]
        again = torch.compile(torch.fx.GraphModule({}, graphs[0].graph), backend="aot_eager", fullgraph=True)
        assert_near(results(lambda _: again(*given)[0], model, x), expected, name)
    assert forward.remedies[0].summary() and call in graphs[0].code


def test_a_second_compile_comes_from_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counters.clear()
    for _ in range(2):
        torch._dynamo.reset()
        model = randomized(nn.Sequential(Block(lambda self, x: gated_mlp(self, rms(self, x)))), torch.float32)
        forward, _ = remedied(model, ["matrix-vector", "torch-compile"])
        with torch.no_grad():
            torch.testing.assert_close(model(x := random(2, WIDTH)), forward.original(x), atol=1e-4, rtol=1e-4)
    cache = counters["aot_autograd"]
    assert forward.remedies[0].summary() and cache["autograd_cache_hit"] and not cache["autograd_cache_bypass"]
