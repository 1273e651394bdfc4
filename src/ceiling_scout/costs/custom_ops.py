"""The `ceiling_scout::` ops. The norms are with the library's, in `norm`."""

import math
from functools import partial
from typing import Any

from msgspec.structs import replace

from ceiling_scout.costs._formulas import Formulas, cost_of, like, part_of, tensors_in, wanted
from ceiling_scout.costs.attention import attention_cost, attention_flops
from ceiling_scout.costs.cost import Attention, Cost, Gemm
from ceiling_scout.costs.formats import named_dtype, promoted
from ceiling_scout.costs.gemm import gemm_flops
from ceiling_scout.costs.serving import experts_cost
from ceiling_scout.costs.softmax import SOFTMAX_FLOPS
from ceiling_scout.schema.calls import Arg, Tensor

FORMULAS = Formulas()

# Attention does the same work as the library's.

FORMULAS.of("ceiling_scout::attention", "q k v _ dropout causal")(attention_cost)
FORMULAS.of("ceiling_scout::unmasked_attention", "q k v")(attention_cost)
FORMULAS.of("ceiling_scout::attention_backward", "grad q k v _ _ _ dropout causal")(attention_cost)


# A live recording adds `lengths` and `unmasked` after an op's own arguments.
@FORMULAS.of("ceiling_scout::varlen_attention", "q k v starts _ left right dropout _ lengths")
@FORMULAS.of("ceiling_scout::varlen_attention_seeded", "q k v starts _ left right dropout _ lengths")
@FORMULAS.of("ceiling_scout::varlen_attention_backward", "grad q k v _ _ _ starts _ left right dropout _ lengths")
def _varlen_attention(left: int, right: int, lengths: tuple[int, ...] = (), **operands: Any) -> Cost:
    is_two_sided = right > 0 or (right < 0 <= left)
    if is_two_sided and not lengths:
        raise ValueError("a window that is not causal")
    window = left + 1 if left >= 0 and right == 0 else 0
    cost = attention_cost(**operands, causal=right == 0, window=window, layout="BSHD", flash=True)
    if not lengths:
        return cost
    (_, heads, size), backward = operands["q"].shape, "grad" in operands
    flops_of = partial(attention_flops, 1, heads, head_size=size, backward=backward, value_size=operands["v"].shape[-1])
    if is_two_sided:
        flops = flops_of(1, 1) * sum(each + _pairs_beside(each, left) + _pairs_beside(each, right) for each in lengths)
    else:
        flops = sum(flops_of(each, each, causal=right == 0, window=window) for each in lengths)
    return replace(cost, flops=flops, assumed=None)


def _pairs_beside(length: int, reach: int) -> int:
    """Of a query and a key on one side of it. A negative reach has no limit."""
    reach = length if reach < 0 else min(reach, length)
    return reach * length - reach * (reach + 1) // 2


# Decoding, and merged projections.


@FORMULAS.of("ceiling_scout::matrix_vector", "x weights biases _ norm_weight norm_bias _ _ gated residual")
@FORMULAS.of(
    "ceiling_scout::quantized_matrix_vector",
    "x weights biases _ norm_weight norm_bias _ _ gated residual _ _ quantized max_rows",
)
@FORMULAS.of("ceiling_scout::merged_linear", "x weights biases")
def _several_linears(
    x: Tensor,
    weights: tuple[Tensor, ...],
    gated: bool = False,
    quantized: Arg = None,
    max_rows: int | None = None,
    **also_read: Arg,
) -> Cost:
    problem = Gemm(math.prod(x.shape[:-1]), sum(weight.shape[0] for weight in tensors_in(weights)), x.shape[-1])
    output = Tensor((*x.shape[:-1], problem.n // (1 + gated)), x.dtype)
    flops = gemm_flops(problem.m, problem.n, problem.k)
    is_quantized = quantized and (max_rows is None or problem.m <= max_rows)
    return cost_of(
        "gemm", flops, (x, quantized if is_quantized else weights, *also_read.values()), [output], problem=problem
    )


@FORMULAS.of("ceiling_scout::decode_attention", "q k v mask _ unmasked")
@FORMULAS.of("ceiling_scout::store_and_attend", "q k v mask _ new_key new_value _ unmasked")
@FORMULAS.of("ceiling_scout::rotate_store_attend", "q k v mask _ new_key new_value _ _ _ _ _ _ _ unmasked")
def _decode_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Arg = None, unmasked: int | None = None, **stored: Tensor
) -> Cost:
    """A token that is stored is read where it came from, in place of its row of the cache."""
    (batch, kv_heads, length, size), heads = k.shape, q.shape[1]
    keys = batch * length
    if isinstance(mask, Tensor) and mask.shape:
        if unmasked is None:
            raise ValueError("what is read depends on the mask's values")
        keys = unmasked * (batch * length // mask.elements)
    reads = (q, mask, *(Tensor((keys, kv_heads, size), each.dtype) for each in (k, v)))
    problem = Attention(batch, heads, kv_heads, 1, max(1, keys // batch), size)
    flops, result = attention_flops(1, heads, 1, keys, size), like(q)
    return cost_of("attention", flops, reads, [result], writes=(result, *stored.values()), problem=problem)


# GEMMs with a fused epilogue.


@FORMULAS.of("ceiling_scout::linear_act", "x weight bias residual _ keep")
def _linear_act(x: Tensor, weight: Tensor, bias: Arg = None, residual: Arg = None, keep: bool = False) -> Cost:
    return _gemm_with_epilogue(x, [weight], (bias, residual), results=2 if keep else 1)


@FORMULAS.of("ceiling_scout::gated_linear", "x gate gate_bias up up_bias _ keep")
def _gated_linear(
    x: Tensor, gate: Tensor, up: Tensor, gate_bias: Arg = None, up_bias: Arg = None, keep: bool = False
) -> Cost:
    return _gemm_with_epilogue(x, [gate, up], (gate_bias, up_bias), results=3 if keep else 1)


def _gemm_with_epilogue(x: Tensor, weights: list[Tensor], others: tuple[Arg, ...], results: int) -> Cost:
    n, k = weights[0].shape
    problem = Gemm(math.prod(x.shape[:-1]), n * len(weights), k)
    outputs = [Tensor((*x.shape[:-1], n), x.dtype)] * results
    flops = gemm_flops(problem.m, problem.n, k)
    return cost_of("gemm", flops, (x, *weights, *others), outputs, dtype=x.dtype, problem=problem)


# GEMMs with quantized weights.


@FORMULAS.of("ceiling_scout::weight_only_linear", "x codes scales _ bias _ outputs")
@FORMULAS.of("ceiling_scout::fp8_linear", "x codes scales bias outputs", on_fp8_cores=True)
def _quantized_linear(
    x: Tensor, codes: Tensor, scales: Tensor, outputs: int, bias: Arg = None, on_fp8_cores: bool = False
) -> Cost:
    problem = Gemm(math.prod(x.shape[:-1]), outputs, x.shape[-1])
    flops, y = gemm_flops(problem.m, problem.n, problem.k), Tensor((*x.shape[:-1], outputs), x.dtype)
    dtype = codes.dtype if on_fp8_cores else x.dtype
    return cost_of("gemm", flops, (x, codes, scales, bias), [y], dtype=dtype, problem=problem)


@FORMULAS.of("ceiling_scout::unpack_weight", "codes scales _ _ rows columns dtype")
def _unpack(codes: Tensor, scales: Tensor, rows: int, columns: int, dtype: Arg = None) -> Cost:
    return cost_of("copy", 0, (codes, scales), [Tensor((rows, columns), named_dtype(dtype, "bfloat16"))])


# Sparse GEMMs. Only useful FLOPs count: none is spent on a skipped zero.


def useful_flops(tokens: int, weights: int) -> int:
    """Each token meets each of the weights that are not zero once."""
    return gemm_flops(tokens, weights, 1)


def _kept_values(values: Tensor) -> int:
    if len(values.shape) != 3:
        raise ValueError("blocks read in place: no shape says how many")
    return values.elements


def _sparse_gemm(x: Tensor, weights: int, outputs: int, reads: tuple[Arg, ...], result: Tensor) -> Cost:
    """Its problem is the dense one with as much work, whose best time a sparse kernel can at most hope for."""
    tokens = math.prod(x.shape[:-1])
    problem = Gemm(tokens, outputs, max(1, weights // outputs))
    return cost_of("sparse", useful_flops(tokens, weights), reads, [result], problem=problem)


@FORMULAS.of("ceiling_scout::bsr_matmul", "x values bias _ outputs")
def _bsr_matmul(x: Tensor, values: Tensor, outputs: int, bias: Arg = None) -> Cost:
    return _sparse_gemm(x, _kept_values(values), outputs, (x, values, bias), Tensor((*x.shape[:-1], outputs), x.dtype))


@FORMULAS.of("ceiling_scout::bsr_weight_gradient", "rows columns values")
def _bsr_weight_gradient(rows: Tensor, columns: Tensor, values: Tensor) -> Cost:
    return _sparse_gemm(rows, _kept_values(values), rows.shape[-1], (rows, columns), like(values))


@FORMULAS.of("ceiling_scout::sparse24_matmul", "x compressed bias outputs")
def _sparse24_matmul(x: Tensor, compressed: Tensor, outputs: int, bias: Arg = None) -> Cost:
    result = Tensor((*x.shape[:-1], outputs), x.dtype)
    return _sparse_gemm(x, outputs * x.shape[-1] // 2, outputs, (x, compressed, bias), result)


# Softmax and losses.

_LOSS = Tensor((), "float32")
_LOSS_IS_LAST = "A loss is taken to be the end of the graph, so that the gradient formed with it needs no scaling."


@FORMULAS.of("ceiling_scout::softmax", "x")
def _softmax(x: Tensor) -> Cost:
    return cost_of("softmax", SOFTMAX_FLOPS * x.elements, (x,), [like(x)])


@FORMULAS.of("ceiling_scout::softmax_backward", "grad y")
def _softmax_backward(grad: Tensor, y: Tensor) -> Cost:
    return cost_of("softmax", (SOFTMAX_FLOPS - 1) * y.elements, (grad, y), [like(y)])


@FORMULAS.of("ceiling_scout::cross_entropy", "logits target _ _ reduction with_grad")
def _cross_entropy(logits: Tensor, target: Tensor, reduction: str = "mean", with_grad: bool = False) -> Cost:
    outputs = [like(target, "float32") if reduction == "none" else _LOSS, *wanted([logits], [with_grad])]
    return cost_of("loss", SOFTMAX_FLOPS * logits.elements, (logits, target), outputs)


@FORMULAS.of("ceiling_scout::cross_entropy_backward", "_ upstream logits target _ _ _ _ formed")
def _cross_entropy_backward(upstream: Tensor, logits: Tensor, target: Tensor, formed: bool = False) -> Cost:
    if formed:
        return _scale_unless_one(logits, upstream)
    return cost_of("loss", (SOFTMAX_FLOPS - 1) * logits.elements, (upstream, logits, target), [like(logits)])


@FORMULAS.of("ceiling_scout::scale_unless_one", "values scale")
def _scale_unless_one(values: Tensor, scale: Tensor) -> Cost:
    return cost_of("loss", 0, (scale,), [like(values)], writes=(), assumed=_LOSS_IS_LAST)


@FORMULAS.of("ceiling_scout::linear_cross_entropy", "x weight bias target _ _ _ _ mask")
def _linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, bias: Arg = None, mask: tuple[bool, ...] = ()
) -> Cost:
    """One product for the logits, and one for each of the gradients of x and the weight."""
    problem = Gemm(target.elements, *weight.shape, batch=1 + sum(mask[:2]))  # type: ignore[misc]
    flops = gemm_flops(problem.m, problem.n, problem.k, problem.batch)
    outputs = [_LOSS, *wanted([x, weight, Tensor(weight.shape[:1], weight.dtype)], mask)]
    assumed = "A fused last layer and loss is counted as if every token had a label, though it may skip the others."
    return cost_of("loss", flops, (x, weight, bias, target), outputs, dtype=x.dtype, problem=problem, assumed=assumed)


# Elementwise. The rotary kernel is its own backward: two multiplies and an add for each rotated value.


@FORMULAS.of("ceiling_scout::gated_act", "gate up")
def _gated_act(gate: Tensor, up: Tensor) -> Cost:
    return cost_of("elementwise", 2 * gate.elements, (gate, up), [like(gate, promoted((gate, up)))])


@FORMULAS.of("ceiling_scout::gated_act_backward", "grad gate up")
def _gated_act_backward(grad: Tensor, gate: Tensor, up: Tensor) -> Cost:
    return cost_of("elementwise", 4 * gate.elements, (grad, gate, up), [like(gate), like(up)])


@FORMULAS.of("ceiling_scout::rotary", "q k cos sin dtype")
def _rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: Arg = None) -> Cost:
    rotated = (q.elements + k.elements) // q.shape[-1] * cos.shape[-1]
    return cost_of("elementwise", 3 * rotated, (q, k, cos, sin), [like(x, named_dtype(dtype, x.dtype)) for x in (q, k)])


@FORMULAS.of("ceiling_scout::norm_rotary", "q k q_weight k_weight cos sin _ dtype")
@FORMULAS.of("ceiling_scout::norm_rotary_backward", "q k q_weight k_weight cos sin grad_q grad_k")
def _norm_rotary(q: Tensor, k: Tensor, dtype: Arg = None, **also_read: Tensor) -> Cost:
    flops = (q.elements + k.elements) * (14 if "grad_q" in also_read else 7)
    return cost_of("norm", flops, (q, k, *also_read.values()), [like(x, named_dtype(dtype, x.dtype)) for x in (q, k)])


@FORMULAS.of("ceiling_scout::interleaved_rotary", "cos sin parts weights _ _ dtype")
def _interleaved_rotary(parts: tuple[Tensor, ...], dtype: Arg = None, **also_read: Arg) -> Cost:
    flops = sum(part.elements for part in parts) * (7 if also_read.get("weights") else 3)
    results = [like(part, named_dtype(dtype, part.dtype)) for part in parts]
    return cost_of("elementwise", flops, (parts, *also_read.values()), results)


@FORMULAS.of("ceiling_scout::gated_residual", "x gate residual dtype")
def _gated_residual(x: Tensor, gate: Tensor, residual: Tensor, dtype: Arg = None) -> Cost:
    return cost_of("elementwise", 2 * x.elements, (x, gate, residual), [like(x, named_dtype(dtype, x.dtype))])


# Low-rank adapters with their frozen layers, and a gradient in float32. Each value of a matrix meets each row once.

Matrices = tuple[Tensor, ...]


def _products(x: Tensor, matrices: Matrices, reads: tuple[Arg, ...], outputs: list[Tensor]) -> Cost:
    """Its problem is the one GEMM with as much work."""
    (rows, width), values = x.shape, sum(matrix.elements for matrix in matrices)
    problem = Gemm(rows, max(1, values // width), width)
    return cost_of("gemm", useful_flops(rows, values), (x, *reads), outputs, dtype=x.dtype, problem=problem)


def _results_of(x: Tensor, weights: Matrices) -> list[Tensor]:
    return [Tensor((x.shape[0], weight.shape[0]), x.dtype) for weight in weights]


@FORMULAS.of("ceiling_scout::lora", "x weights _ downs ups")
def _lora(x: Tensor, weights: Matrices, downs: Matrices, ups: Matrices) -> Cost:
    return _products(x, matrices := (*weights, *downs, *ups), matrices, _results_of(x, weights))


@FORMULAS.of("ceiling_scout::lora_gated", "x weights _ downs ups")
def _lora_gated(x: Tensor, weights: Matrices, downs: Matrices, ups: Matrices) -> Cost:
    matrices = (*weights[:2], *downs, *ups[:2])
    return _products(x, matrices, matrices, _results_of(x, (*weights[:2], weights[0])))


@FORMULAS.of("ceiling_scout::lora_gated_last", "x weight _ _ up")
def _lora_gated_last(x: Tensor, weight: Tensor, up: Tensor) -> Cost:
    return _products(x, (weight, up), (weight, up), _results_of(x, (weight,)))


@FORMULAS.of("ceiling_scout::lora_backward", "x for_x grads _ weights downs ups")
@FORMULAS.of("ceiling_scout::lora_gated_backward", "x for_x grads factors _ weights downs ups")
def _lora_backward(
    x: Tensor, for_x: bool, grads: Arg, weights: Matrices, downs: Matrices, ups: Matrices, factors: Matrices = ()
) -> Cost:
    adapters, frozen = (*downs, *ups), weights if for_x else weights[2:] if factors else ()
    outputs = [*wanted([x], [for_x]), *map(like, adapters)]
    return _products(x, (*frozen, *adapters, *adapters), (grads, factors, frozen, adapters), outputs)


@FORMULAS.of("ceiling_scout::weight_gradient", "rows x")
def _weight_gradient(rows: Tensor, x: Tensor) -> Cost:
    problem = Gemm(rows.shape[1], x.shape[1], x.shape[0])
    flops, result = gemm_flops(problem.m, problem.n, problem.k), Tensor((problem.m, problem.n), "float32")
    return cost_of("gemm", flops, (rows, x), [result], dtype=x.dtype, problem=problem)


# Gather and scatter. A row counts once however many edges read it, as if the cache held every one.


@FORMULAS.of("ceiling_scout::gather_scatter", "x source target weight size _ _ dtype")
def _gather_scatter(
    x: Tensor, source: Tensor, target: Tensor, size: int, weight: Arg = None, dtype: Arg = None
) -> Cost:
    carried = source.elements * x.shape[1]
    result = Tensor((size, x.shape[1]), named_dtype(dtype, x.dtype))
    flops = carried * (1 if weight is None else 2)
    return cost_of("gather-scatter", flops, (part_of(x, carried), source, target, weight), [result])


@FORMULAS.of("ceiling_scout::gather_scatter_backward", "grad x source target weight peak _ for_x for_weight")
def _gather_scatter_backward(
    grad: Tensor, x: Tensor, source: Tensor, target: Tensor, weight: Tensor | None = None, peak: Tensor | None = None,
    for_x: bool = True, for_weight: bool = False,
) -> Cost:  # fmt: skip
    carried = source.elements * x.shape[1]
    tables = (grad, peak, x if for_weight or peak else None)
    reads = (*(part_of(table, carried) for table in tables if table), source, target, weight if for_x or peak else None)
    grads = wanted((x, weight), (for_x, for_weight))
    return cost_of("gather-scatter", 2 * carried * len(grads), reads, grads)


@FORMULAS.of("ceiling_scout::embedding_gradient", "total ids rows")
def _embedding_gradient(total: Tensor, ids: Tensor, rows: Tensor) -> Cost:
    reached = part_of(total, rows.elements)
    return cost_of("gather-scatter", rows.elements, (reached, ids, rows), [reached])


@FORMULAS.of("ceiling_scout::sort_edges", "key index rows")
def _sort_edges(key: Tensor, index: Tensor, rows: int) -> Cost:
    results = [Tensor((3, key.elements), "int32"), Tensor((rows + 1, 2), "int32")]
    return cost_of("gather-scatter", 0, (key, index), results)


@FORMULAS.of("ceiling_scout::edge_softmax", "scores order bounds")
def _edge_softmax(scores: Tensor, order: Tensor, bounds: Tensor) -> Cost:
    return cost_of("gather-scatter", scores.elements, (scores, order, bounds), [like(scores)])


# Experts. The forward pass over stacked weights is with the engines', in `serving`.


@FORMULAS.of("ceiling_scout::experts_apart", "x chosen _ first down")
def _experts_apart(x: Tensor, chosen: Tensor, first: tuple[Tensor, ...], down: tuple[Tensor, ...]) -> Cost:
    count, (width, inner) = len(down), down[0].shape
    stacks = Tensor((count, len(first) // count * inner, width), x.dtype), Tensor((count, width, inner), x.dtype)
    return experts_cost(x, *stacks, chosen)


@FORMULAS.of("ceiling_scout::experts_backward", "grad chosen weights up down _ _ _ _ mask")
def _experts_backward(
    grad: Tensor, chosen: Tensor, weights: Tensor, up: Tensor, down: Tensor, mask: tuple[bool, ...]
) -> Cost:
    (for_x, _, for_up, for_down), (count, outputs, width), inner = mask[:4], up.shape, down.shape[2]
    x, rows, through_down = like(grad), chosen.elements, any(mask[:3])
    flops = gemm_flops(rows, outputs * (for_x + for_up) + inner * (for_down + through_down), width)
    used = [
        part_of(each, each.elements // count * min(count, rows)) for each in wanted((up, down), (for_x, through_down))
    ]
    reads = (grad, *wanted((x,), (for_up,)), Tensor((rows, outputs), x.dtype), *used)
    return cost_of("experts", flops, reads, wanted((x, weights, up, down), mask), dtype=x.dtype)


@FORMULAS.of("ceiling_scout::top_k_router", "scores top_k")
def _top_k_router(scores: Tensor, top_k: int) -> Cost:
    shape = (*scores.shape[:-1], top_k)
    return cost_of("reduction", scores.elements, (scores,), [Tensor(shape, scores.dtype), Tensor(shape, "int64")])


# Soft-DTW. A chain of dependent cells sets its time, so it stays far above this floor.

_CELL_FLOPS = 12  # a soft minimum of three, added to a distance


def _cells(x: Tensor, y: Tensor) -> int:
    """Padding counts, since a trace does not hold the lengths."""
    return x.shape[0] * x.shape[1] * y.shape[1]


@FORMULAS.of("ceiling_scout::soft_dtw", "x y x_lengths y_lengths")
def _soft_dtw(x: Tensor, y: Tensor, x_lengths: Arg = None, y_lengths: Arg = None) -> Cost:
    flops = _cells(x, y) * (2 * x.shape[2] + _CELL_FLOPS)
    return cost_of("loss", flops, (x, y, x_lengths, y_lengths), [Tensor(x.shape[:1], "float32")])


@FORMULAS.of("ceiling_scout::soft_dtw_backward", "grad x y x_lengths y_lengths _ _ for_x for_y")
def _soft_dtw_backward(
    grad: Tensor, x: Tensor, y: Tensor, x_lengths: Arg = None, y_lengths: Arg = None, for_x: bool = True,
    for_y: bool = True,
) -> Cost:  # fmt: skip
    grads = wanted((x, y), (for_x, for_y))
    flops = _cells(x, y) * (2 * x.shape[2] * len(grads) + _CELL_FLOPS)
    return cost_of("loss", flops, (grad, x, y, x_lengths, y_lengths), grads, dtype="float32")
