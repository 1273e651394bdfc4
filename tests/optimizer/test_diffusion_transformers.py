import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, DTYPES, assert_close_as_eager, random
from rewriting import rewritten
from small_models import randomized, remedied
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from ceiling_scout.optimizer.passes import unmasked_attention

WIDTH = 24


def calls(name, function, *inputs):
    """What the rewritten graph calls. Its results are held to eager's error and strides."""
    forward = rewritten(function, name)
    graphs = forward.rewriter.rewritten = []
    with torch.no_grad():
        exact = function(*(each.double() for each in inputs))
        expected, found = (run(*(each.clone() for each in inputs)) for run in (function, forward))
    forward.forget()
    for ours, eager, right in zip(*map(tree_leaves, (found, expected, exact)), strict=True):
        assert_close_as_eager(ours, eager, right)
        assert ours.stride() == eager.stride()
    nodes = [node for graph in graphs for node in graph.graph.nodes if node.op.startswith("call")]
    return [getattr(node.target, "__name__", node.target).split(".")[0] for node in nodes]


def norm(x):
    return F.layer_norm(x, (WIDTH,), eps=1e-6)


def block(x, branch, gate, scale, shift):
    x = x + gate * branch
    return norm(x) * (1 + scale) + shift, x


def rms_with_no_shift(x, branch, gate, scale, shift):
    return scale * F.rms_norm(branch + x, (WIDTH,), gate[0, 0], 1e-6)


def one_vector_for_all_samples(x, branch, gate, scale, shift):
    return shift[:1] + F.layer_norm(x[:, 1:], (WIDTH,), gate[0, 0], gate[1, 0]) * (scale[:1] + 2)


def sum_that_is_read_early(x, branch, gate, scale, shift):
    x = x + gate * branch
    return norm(x) * (1 + x.mean(1, keepdim=True)) + shift


def scale_that_is_overwritten(x, branch, gate, scale, shift):
    factor = 1 + scale
    scale.zero_()
    return norm(x) * factor + shift


def sliced_and_rejoined(x, branch, gate, scale, shift):
    x = x + gate * branch
    return norm(torch.cat([x[:, :2], x[:, 2:]], 1)) * scale


def sliced_and_swapped(x, branch, gate, scale, shift):
    x = x + gate * branch
    return norm(torch.cat([x[:, 2:], x[:, :2]], 1)) * scale


def scale_for_each_token(x, branch, gate, scale, shift):
    return norm(x) * (1 + branch)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (block, "add_norm_modulate"),
        (rms_with_no_shift, "add_norm_modulate"),
        (one_vector_for_all_samples, "add_norm_modulate"),
        (sum_that_is_read_early, "add_gated mean add_norm_modulate"),
        (scale_that_is_overwritten, "add zero_ add_norm_modulate"),
        (sliced_and_rejoined, "add_norm_modulate"),
        (sliced_and_swapped, "add_gated cat add_norm_modulate"),
        (scale_for_each_token, "layer_norm add mul"),
    ],
)
def test_adaptive_norm(function, expected, dtype):
    rows, vectors = random(2, 3, 5, WIDTH, dtype=dtype), random(3, 1, 3 * WIDTH, dtype=dtype).chunk(3, -1)
    found = calls("adaptive-norm", function, *rows, *vectors)
    assert [name for name in found if name not in ("getitem", "to")] == expected.split()


def turn(x, cos, sin):
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return (x * cos + torch.stack([-odd, even], -1).flatten(3) * sin).to(x.dtype)


def rms(x, weight):
    return F.rms_norm(x, (WIDTH,), weight, 1e-6)


def joined(text, image, weights, cos, sin):
    return turn(torch.cat([rms(text, weights[0]), rms(image, weights[1])], 1), cos[:, None], sin[:, None])


def heads_first(text, image, weights, cos, sin):
    return turn(torch.cat([text.transpose(1, 2), image.transpose(1, 2)], dim=2), cos, sin)


def by_strided_slices(text, image, weights, cos, sin):
    x = rms(image, weights[0])
    return x * cos[2:, None] + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin[2:, None]


def one_part_is_normed(text, image, weights, cos, sin):
    return turn(torch.cat([text, rms(image, weights[1])], 1), cos[:, None], sin[:, None])


def norm_that_is_returned(text, image, weights, cos, sin):
    return turn(x := rms(image, weights[0]), cos[2:, None], sin[2:, None]), x


def the_other_way(text, image, weights, cos, sin):
    return image * cos[2:, None] + torch.stack((image[..., 1::2], -image[..., ::2]), -1).flatten(-2) * sin[2:, None]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("function", "left"),
    [
        (joined, ""),
        (heads_first, ""),
        (by_strided_slices, ""),
        (one_part_is_normed, "rms_norm"),
        (norm_that_is_returned, "rms_norm"),
        (the_other_way, "stack"),
    ],
)
def test_interleaved_rotary(function, left, dtype):
    text, image = (random(2, length, 3, WIDTH, dtype=dtype) for length in (2, 5))
    found = calls("interleaved-rotary", function, text, image, *(random(n, WIDTH, dtype=dtype) for n in (2, 7, 7)))
    assert [name for name in found if name in ("rms_norm", "cat", "stack")] == left.split()


def test_flux_is_left_with_no_elementwise_op_on_its_tokens():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6), "in_channels": 8}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=2, joint_attention_dim=8, pooled_projection_dim=8, **sizes
    )
    model = randomized(model, torch.float32).eval()
    given = random(2, 5, 8), random(2, 3, 8), random(2, 8), torch.rand(2, device=DEVICE), random(5, 3), random(3, 3)
    with torch.no_grad():
        expected = model(*given).sample
        forward, _ = remedied(model, ["adaptive-norm", "interleaved-rotary"])
        graphs = forward.rewriter.rewritten = []
        torch.testing.assert_close(model(*given).sample, expected, atol=1e-4, rtol=1e-4)
    assert [remedy.num_matches for remedy in forward.remedies] == [7, 6]
    assert not any(name in graphs[0].code for name in ("layer_norm(", "rms_norm(", "stack("))


@pytest.mark.parametrize(
    ("after", "applies"),
    [
        (lambda y: y.transpose(1, 2).contiguous().view(2, 5, -1), True),
        (lambda y: y.permute(0, 2, 1, 3).flatten(2), True),
        (lambda y: y.view(6, 5, -1), False),
    ],
)
def test_our_attention_is_never_followed_by_a_copy(after, applies, monkeypatch):
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):  # whose result has each head's positions together
            return after(F.scaled_dot_product_attention(q, k, v))

    monkeypatch.setattr(unmasked_attention, "_kernel_wins", lambda *_: True)
    found = calls("unmasked-attention", attend, *random(3, 2, 3, 5, WIDTH, dtype=DTYPES[-1]))
    assert ("attend_to_all" in found) == applies and "in_memory_order" not in found


def test_a_scale_that_was_offset_under_no_grad_passes_no_gradient():
    def modulated(x, scale):
        with torch.no_grad():
            factor = 1 + scale
        return (norm(x) * factor).sin() * scale

    x, scale = random(2, 5, WIDTH), random(2, 1, WIDTH).requires_grad_()
    runs = rewritten(modulated, "adaptive-norm"), modulated
    torch.testing.assert_close(*(torch.autograd.grad(run(x, scale).sum(), scale) for run in runs))


def test_heads_that_were_merged_under_no_grad_can_be_written_to(monkeypatch):
    def shifted(q, k, v, bias):
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            out = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(2, 5, -1)
        return out.add_(bias)

    monkeypatch.setattr(unmasked_attention, "_kernel_wins", lambda *_: True)
    given = *random(3, 2, 3, 5, 8), random(WIDTH).requires_grad_()
    torch.testing.assert_close(rewritten(shifted, "unmasked-attention")(*given), shifted(*given))


def rejoined_under_no_grad(x, scale):
    with torch.no_grad():
        whole = torch.cat([x[:, :2], x[:, 2:]], 1)
    return norm(x.detach()) * scale.detach() + (whole + x) * scale


def detached_in_place(x, scale):
    y = norm(x) * scale
    doubled = y * 2
    return doubled + y.detach_()


@pytest.mark.filterwarnings("ignore:Ceiling Scout")
@pytest.mark.parametrize("function", [rejoined_under_no_grad, detached_in_place])
def test_gradients_stop_where_they_do_in_eager(function):
    given = random(2, 5, WIDTH).requires_grad_(), random(2, 1, WIDTH).requires_grad_()
    runs = rewritten(function, "adaptive-norm"), function
    torch.testing.assert_close(*(torch.autograd.grad(run(*given).sum(), given) for run in runs), atol=1e-4, rtol=1e-4)
