"""What `sanitize.py` runs: calls at odd sizes that reach our kernels' routes on Hopper."""

import torch
import triton
import triton.language as tl

from ceiling_scout import kernels
from ceiling_scout.kernels.ops.adam.op import adam_update
from ceiling_scout.kernels.ops.adaptive_norm.op import adaptive_norm
from ceiling_scout.kernels.ops.checksum.op import Checksums
from ceiling_scout.kernels.ops.conv_bias_relu.upsampled import upsampled_conv
from ceiling_scout.kernels.ops.decode_attention.op import store_and_attend
from ceiling_scout.kernels.ops.decode_prologue.op import decode_mask, rotary_tables
from ceiling_scout.kernels.ops.gather_scatter import launch as edge_launch
from ceiling_scout.kernels.ops.gather_scatter.op import along_edges
from ceiling_scout.kernels.ops.gather_scatter.softmax import edge_softmax
from ceiling_scout.kernels.ops.gather_scatter.sort import sort_edges
from ceiling_scout.kernels.ops.gemv.op import QUANTIZED_LINEARS, add_or_gate, fused_gemv
from ceiling_scout.kernels.ops.group_norm.op import group_norm
from ceiling_scout.kernels.ops.interleaved_rotary.op import interleaved_rotary
from ceiling_scout.kernels.ops.linear_cross_entropy import op as linear_cross_entropy_op
from ceiling_scout.kernels.ops.lora.launch import Dropout
from ceiling_scout.kernels.ops.lora.op import adapted_mlp
from ceiling_scout.kernels.ops.norm_rotary.op import norm_rotary
from ceiling_scout.kernels.ops.sampling import op as sampling_op
from ceiling_scout.kernels.ops.top_k_router.op import top_k_router
from ceiling_scout.kernels.ops.unmasked_attention.op import unmasked_attention
from ceiling_scout.kernels.ops.varlen_attention.op import varlen_attention
from ceiling_scout.kernels.quant.autograd import dense
from ceiling_scout.kernels.runtime import small
from ceiling_scout.utils.runtime import patch_attr

small.EAGER_BELOW = 0
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random(*shape, dtype=torch.bfloat16, scale=1.0):
    """Made on the CPU, since each of torch's kernels is slow to load under the sanitizer."""
    return (torch.randn(shape) * scale).to(dtype).to(DEVICE)


def leaf(*shape, **options):
    return random(*shape, **options).requires_grad_()


def indices(end, count):
    """The first and the last valid index are always among them."""
    return torch.cat((torch.tensor([end - 1, 0]), torch.randint(end, (count - 2,)))).to(DEVICE)


def backward(*results):
    torch.autograd.backward(results, [random(*result.shape, dtype=result.dtype) for result in results])


@triton.jit
def read_past_the_end(X, Y, length, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(Y + index, tl.load(X + index, index <= length, 0))


def control(length):
    read_past_the_end[(1,)](random(length, dtype=torch.float32), random(1024, dtype=torch.float32), length, 1024)


def norm(rows, width, rms):
    bias, residual, activation = (None, None, None) if rms else (leaf(width), leaf(rows, width), "gelu")
    backward(kernels.norm(leaf(rows, width), leaf(width), bias, residual=residual, rms=rms, activation=activation))


def softmax(rows, width):
    backward(kernels.softmax(leaf(rows, width)))


def cross_entropy(rows, classes, reduction):
    backward(kernels.cross_entropy(leaf(rows, classes), indices(classes, rows), reduction=reduction))


def gated_act(rows, width, halves):
    gate, up = leaf(rows, 2 * width).chunk(2, -1) if halves else (leaf(rows, width), leaf(rows, width))
    backward(kernels.gated_act(gate, up))


def rotary(size, width):
    backward(*kernels.rotary(leaf(2, 5, 37, size), leaf(2, 3, 37, size), random(37, width), random(37, width)))


def scans(key_dim, value_dim):
    q, k, v = leaf(2, 101, 2, key_dim), leaf(2, 101, 2, key_dim), leaf(2, 101, 4, value_dim)
    gate, state = leaf(2, 101, 4).sigmoid(), random(2, 4, key_dim, value_dim, dtype=torch.float32)
    backward(*kernels.gated_delta_rule(q, k, v, -gate, gate, state, l2norm_eps=1e-6))
    with torch.no_grad():
        kernels.gated_delta_rule(*(each[:, -1:] for each in (q, k, v, -gate, gate)), state, in_place=True)


def mamba2_scan(state_dim, head_dim):
    x, dt, B, C = leaf(2, 101, 4, head_dim), leaf(2, 101, 4), leaf(2, 101, 2, state_dim), leaf(2, 101, 2, state_dim)
    backward(*kernels.mamba2_scan(x, dt, -leaf(4).abs(), B, C, leaf(4), leaf(4), dt_softplus=True))


def varlen(size, window):
    q, k, v = (leaf(203, heads, size) for heads in (4, 2, 2))
    backward(varlen_attention(q, k, v, torch.tensor([0, 1, 70, 203]).int().to(DEVICE), 133, window=window, dropout=0.1))


def normed_rotary(size):
    heads, tables = (leaf(2, 37, count, size) for count in (5, 3)), (random(1, 37, size) for _ in range(2))
    backward(*norm_rotary(*heads, leaf(size), leaf(size), *tables, 1e-6, torch.bfloat16))


def image_norm(channels):
    group_norm(random(2, channels, 7, 9), 4, random(channels), random(channels), activation="silu")


def diffusion_block(size):
    rows, vectors = random(2, 2, 37, 5 * size), random(3, 2, 1, 5 * size)
    y, _ = adaptive_norm(rows[0], vectors[0], rows[1], None, None, *vectors[1:], 1, 1e-6, False, *[rows.dtype] * 2)
    parts, tables = list(y.unflatten(-1, (5, size)).split([6, 31], 1)), random(2, 37, 1, size)
    interleaved_rotary(parts, list(random(2, size)), *tables, 1e-6, 2, rows.dtype)


def unmasked(size):
    """Scores this far apart overflow, so tiles are redone too."""
    unmasked_attention(*random(3, 11, 12, 1001, size, scale=8))


def enlarged_image(channels):
    upsampled_conv(random(21, channels, 19, 17), random(120, channels, 3, 3), random(120))


def lora(tokens, width, inner):
    shapes, dropout = [(inner, width), (inner, width), (width, inner)], Dropout(torch.tensor([1]).to(DEVICE), 0, 0.1)
    adapters = [leaf(8, inputs) for _, inputs in shapes], [leaf(outputs, 8) for outputs, _ in shapes]
    weights = [random(*shape) for shape in shapes]
    backward(adapted_mlp(leaf(tokens, width), weights, [None] * 3, *adapters, [2.0] * 3, dropout, "silu"))


def checksums(*lengths):
    Checksums()([random(length) for length in lengths])


def causal_conv(channels):
    x, weight = leaf(2, 37, channels).mT, leaf(channels, 4)
    backward(kernels.causal_conv(x, weight, leaf(channels), silu=True))
    with torch.no_grad():
        kernels.causal_conv(x[..., -1:], weight, None, random(2, channels, 3))


def experts(tokens, width, inner):
    weights = leaf(5, 2 * inner, width, scale=0.03), leaf(5, width, inner, scale=0.03)
    given = leaf(tokens, width), indices(6, 2 * tokens).view(-1, 2), leaf(tokens, 2), *weights  # 5 names no expert
    backward(kernels.experts(*given))
    with torch.no_grad():
        kernels.experts(*given)


def gather_scatter(reduce, width, max_scanned=0):
    target = torch.randint(53, (2501,)).clamp(max=45) + 7  # rows with no edges, and a last one with several chunks
    x, weight = leaf(67, width), leaf(2501)
    with patch_attr(edge_launch, "MAX_SCANNED_EDGES", max_scanned):
        backward(kernels.gather_scatter(x, indices(67, 2501), target.to(DEVICE), weight, size=53, reduce=reduce))


def graph_attention(heads, head_dim):
    source, target = indices(67, 701), indices(53, 701).clamp(max=30)
    by_target, by_source = sort_edges(target, source, 53, 67), sort_edges(source, target, 67, 53, True)
    shares = edge_softmax(leaf(701, heads), target, *by_target[2:])
    backward(along_edges(leaf(67, heads * head_dim), source, target, shares, 53, "sum", False, by_target, by_source))


def small_calls(tokens, outputs, inputs):
    x, (gate, up) = random(tokens, inputs), random(2, outputs, inputs)
    with patch_attr(small, "EAGER_BELOW", 2**20):
        kernels.gated_linear(x, gate, up), kernels.bsr_matmul(x, kernels.pack_blocks(gate, 32))


def soft_dtw(n, m):
    x, y = leaf(2, n, 5, dtype=torch.float32), leaf(2, m, 5, dtype=torch.float32)
    backward(kernels.soft_dtw(x, y, x_lengths=torch.tensor([n // 2, n]).to(DEVICE)))


def attention(size, causal):
    q, k, v = leaf(1, 4, 203, size), leaf(1, 2, 331, size), leaf(1, 2, 331, size)
    backward(kernels.attention(q, k, v, causal=causal, dropout=0.1))


def decode_attention(length, size):
    keys, values, new_key, new_value = (random(2, 3, each, size) for each in (length, length, 1, 1))
    mask, position = torch.ones(2, 1, 1, length, dtype=torch.bool).to(DEVICE), torch.tensor([length - 1]).to(DEVICE)
    store_and_attend(random(2, 9, 1, size), keys, values, mask, 0.1, new_key, new_value, position)


def gemv(rows, width, gated):
    sizes = (77, 77) if gated else (77, 35, 19)
    weights, biases = [random(size, width) for size in sizes], [random(size) for size in sizes]
    options = {"activation": "silu", "gated": True, "residual": random(rows, 77)} if gated else {}
    fused_gemv(random(rows, width), weights, biases, norm="rms", norm_weight=random(width), **options)


def quantized_gemv(format, rows, width, gated):
    weights = [random(48, width) for _ in range(2)]
    options = {"activation": "silu", "gated": True} if gated else {}
    stacked = quantized(format, 96, width)[2:]
    fused_gemv(random(rows, width), weights, [None] * 2, norm="rms", format=format, quantized=stacked, **options)


def between_layers(rows, width):
    x, position = random(rows, width), torch.tensor([width - 1]).to(DEVICE)
    add_or_gate(x, random(rows, width), "silu")
    decode_mask(torch.ones(rows, width, dtype=torch.int64).to(DEVICE), position, 7)
    rotary_tables(position, random(18, dtype=torch.float32), 36, 1.0, x.dtype)
    top_k_router(random(rows, 37), 3, True, True, x.dtype)


def sampling(rows, vocab, samples):
    state = sampling_op.new_state(rows, vocab, torch.device(DEVICE), samples=samples, penalizes=True)
    state.settings.copy_(sampling_op.settings_of(1.1, 0.7, 0.9, 0.01))
    if samples:
        state.noise.copy_(torch.empty(state.noise.shape).exponential_())
    sampling_op.sample(random(rows, vocab), state, 5 * samples)
    slots, ids, positions, mask, position = (
        torch.full(shape, 299).to(DEVICE) for shape in ((rows,), (rows, 1), (rows, 1), (rows, 301), (1,))
    )
    sampling_op.advance(state, slots, ids, positions, mask, position)


def adam(dtype):
    rows = [[torch.rand(length).to(dtype).to(DEVICE) for _ in range(4)] for length in (8, 2056, 5000)]
    adam_update(rows, 1, torch.optim.AdamW(rows[0]).defaults)


def bsr_matmul(block, tokens):
    kept = (torch.rand(8, 3) < 0.6).index_fill(0, torch.tensor(7), True)
    mask = kept.repeat_interleave(block, 0).repeat_interleave(block, 1)[:-8, :-8]
    packed = kernels.pack_blocks((torch.randn(mask.shape) * mask).bfloat16(), block)
    weight = type(packed)(*(tensor.to(DEVICE) for tensor in packed[:-1]), packed.shape)
    weight.values.requires_grad_(block >= 64)  # the gradient of smaller blocks is the library's
    backward(kernels.bsr_matmul(leaf(tokens, mask.shape[1]), weight, random(len(mask))))


def linear_cross_entropy(classes, with_bias, scale):
    """A bias rules out the fused route. A large scale makes that route run its GEMM again."""
    x, weight, bias = leaf(301, 264), leaf(classes, 264, scale=scale), leaf(classes) if with_bias else None
    with patch_attr(linear_cross_entropy_op, "CHUNK_BYTES", 1):  # three chunks
        backward(kernels.linear_cross_entropy(x, weight, indices(classes, 301), bias))


def quantized(format, outputs, inputs):
    return kernels.quantize_weight(torch.randn(outputs, inputs), format).to(DEVICE)


def fp8_linear(tokens, outputs, inputs):
    kernels.fp8_linear(random(tokens, inputs), quantized("fp8-e4m3-block", outputs, inputs), random(outputs))


def weight_only(format, tokens, outputs=203, inputs=1001):
    x, weight = random(tokens, inputs), quantized(format, outputs, inputs)
    if format.startswith("mxfp8"):
        kernels.mxfp8_matmul(x, weight)
    else:
        (kernels.int4_linear if format == "int4" else kernels.fp4_linear)(x, weight, random(outputs))
    dense(weight, x.dtype)  # our share of the backward pass


def fused_linear(gated, trains, m, n, k):
    """Training also stores the pre-activations. The backward pass is the library's, and `gated_act`'s."""
    x = random(m, k).requires_grad_(trains)
    if gated:
        kernels.gated_linear(x, random(n, k), random(n, k), "silu", random(n), random(n))
    else:
        kernels.linear_act(x, random(n, k), random(n), "gelu")


# A case is a kernel that it must launch, a function and its arguments.
GROUPS = {
    "control": [("read_past_the_end", control, 1001)],
    "rows": [
        ("kernel.norm_backward", norm, 37, 1001, False),
        ("kernel.norm_backward", norm, 37, 776, True),
        ("norm_partials", norm, 5, 9001, False),
        *(("softmax_backward", softmax, *shape) for shape in ((37, 101), (7, 1001), (3, 20011), (1, 2**20 + 5))),
        ("cross_entropy_backward", cross_entropy, 37, 101, "none"),
        ("cross_entropy_backward", cross_entropy, 3, 20011, "mean"),
        *(("gated_act_backward", gated_act, 37, 1001, halves) for halves in (False, True)),
        *(("rotate", rotary, *sizes) for sizes in ((128, 128), (80, 36))),
        ("kernel_sm90.norm_backward", norm, 271, 16384, False),
        ("kernel_sm90.norm_backward", norm, 5, 8256, True),
    ],
    "irregular": [
        *(("weight_gradient", gather_scatter, *each) for each in (("sum", 128), ("mean", 37), ("max", 300))),
        ("scan_edges", gather_scatter, "max", 37, 4096),
        ("edge_softmax", graph_attention, 3, 21),
        ("bsr_gemm_small", small_calls, 37, 72, 200),
        ("soft_dtw_gradient", soft_dtw, 71, 45),
    ],
    "attention": [
        *(("adam_update", adam, dtype) for dtype in (torch.bfloat16, torch.float32)),
        *(("sm90.attention_backward", attention, size, causal) for size in (64, 128) for causal in (False, True)),
    ],
    "hybrids": [
        ("down_gemv", experts, 1, 203, 101),
        ("sum_dots", experts, 37, 203, 101),
        ("sm90.grouped_gemm", experts, 301, 1152, 320),
        *(("scan_gradients", scans, *sizes) for sizes in ((40, 72), (136, 24))),
        ("scan_gradients", mamba2_scan, 40, 72),
        ("causal_conv_backward", causal_conv, 301),
    ],
    "decoding": [
        *(("gemv", gemv, *each) for each in ((1, 1001, False), (2, 777, True))),
        *(("skinny_gemm", gemv, *each) for each in ((3, 776, True), (37, 2056, False))),
        *(("gemv", quantized_gemv, name, 1, 1096, gated) for name in QUANTIZED_LINEARS for gated in (False, True)),
        *(("skinny_gemm", quantized_gemv, name, 5, 1096, True) for name in QUANTIZED_LINEARS),
        ("short_attention", decode_attention, 37, 80),
        ("join_splits", decode_attention, 301, 128),
        ("decode_attention", decode_attention, 4099, 128),
        ("top_k_router", between_layers, 3, 301),
        *(("advance", sampling, 3, 5003, samples) for samples in (False, True)),
    ],
    "packed": [
        *(("varlen_attention", varlen, *each) for each in ((64, (None, None)), (128, (31, 0)))),
        ("norm_rotary", normed_rotary, 64),
        ("group_norm", image_norm, 72),
        ("rotate_pairs", diffusion_block, 72),
        *(("redo_overflowed", unmasked, size) for size in (40, 128)),
        ("shuffle_places", enlarged_image, 320),
        ("lora", lora, 203, 72, 136),
        ("checksum", checksums, 6, 1002, 270002),
    ],
    "products": [
        ("bsr_gemm", bsr_matmul, 32, 37),
        ("transpose", bsr_matmul, 16, 301),
        ("bsr_gemm", bsr_matmul, 32, 301),
        *(("bsr_weight_gradient", bsr_matmul, block, 301) for block in (64, 128)),
        ("sm90.bsr_gemm", bsr_matmul, 64, 16201),  # enough tokens for several tiles to a program
        ("add_weight_gradient", linear_cross_entropy, 1001, True, 0.05),
        *(("sm90.gemm_exp", linear_cross_entropy, 1001, False, scale) for scale in (0.05, 2)),
    ],
    "quantized": [
        *(("weight_only_gemm", weight_only, format, 5) for format in ("int4", "nvfp4", "mxfp4-ocp")),
        *(("weight_only_gemm", weight_only, f"mxfp8-{element}-ocp", 37) for element in ("e4m3", "e5m2")),
        ("weight_only_gemm", weight_only, "int4", 201),
        ("weight_only_gemm", weight_only, "int4", 3, 4104, 8200),  # large enough to be streamed
        *(("weight_only_gemm", weight_only, "nvfp4", tokens) for tokens in (1, 3)),  # in slices
        ("weight_only_gemm_sm90", weight_only, "nvfp4", 131, 200, 1000),
        ("weight_only_gemm_sm90", weight_only, "int4", 1001, 4168, 392),
        ("weight_only_gemm_sm90", weight_only, "mxfp8-e4m3-up", 1001, 8264, 392),
        *(("fp8_gemm_split_k", fp8_linear, tokens, 203, 1001) for tokens in (5, 37)),
        ("fp8_gemm", fp8_linear, 131, 203, 1001),
        ("fp8_gemm_sm90", fp8_linear, 2101, 2056, 392),
    ],
    "cutlass": [
        ("cutlass", fused_linear, gated, trains, *shape)
        for shape in ((4099, 2056, 136), (2307, 2440, 264))  # for the narrow tiling and the wide one
        for gated in (False, True)
        for trains in (False, True)
    ],
}
