"""The ops of vLLM (`_C::`, `vllm::`), SGLang (`sgl_kernel::`), AITER and FlashInfer, apart from attention."""

import math

from ceiling_scout.costs._formulas import Formulas, cost_of, like, part_of, tensors_in
from ceiling_scout.costs.cost import Cost, Gemm
from ceiling_scout.costs.gemm import gemm_flops
from ceiling_scout.costs.norm import norm_cost
from ceiling_scout.schema.calls import Arg, Tensor

FORMULAS = Formulas()

_EVEN_EXPERTS = "Tokens are taken to be spread evenly over the experts."
_GATED = " ".join(
    f"{library}::{activation}_and_mul"
    for library in ("_C", "sgl_kernel", "aiter", "flashinfer")
    for activation in ("silu", "gelu", "gelu_tanh")
)


@FORMULAS.of("_C::rms_norm _C::rms_norm_static_fp8_quant aiter::rmsnorm flashinfer::rmsnorm", "out x weight")
@FORMULAS.of("sgl_kernel::rmsnorm sgl_kernel::gemma_rmsnorm flashinfer::gemma_rmsnorm", "out x weight")
@FORMULAS.of("aiter::rms_norm aiter::rmsnorm2d_fwd vllm::rocm_aiter_rms_norm", "x weight")
@FORMULAS.of("_C::fused_add_rms_norm vllm::rocm_aiter_rmsnorm2d_fwd_with_add", "x residual weight")
@FORMULAS.of("sgl_kernel::fused_add_rmsnorm sgl_kernel::gemma_fused_add_rmsnorm", "x residual weight")
@FORMULAS.of("flashinfer::fused_add_rmsnorm flashinfer::gemma_fused_add_rmsnorm", "x residual weight")
@FORMULAS.of("_C::fused_add_rms_norm_static_fp8_quant", "out x residual weight")
@FORMULAS.of("aiter::add_rmsnorm aiter::rmsnorm2d_fwd_with_add_ck", "out x residual _ weight")
def _rms_norm(x: Tensor, weight: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Cost:
    if weight.shape != x.shape[-1:]:
        raise ValueError("another order of arguments")
    outputs = [like(out or x), *([like(residual)] if residual else [])]
    return cost_of("norm", norm_cost(x, residual=residual, rms=True).flops, (x, residual, weight), outputs)


@FORMULAS.of(f"{_GATED} _C::mul_and_silu _C::swigluoai_and_mul _C::silu_and_mul_quant", "out x")
@FORMULAS.of("_C::gelu_new _C::gelu_fast _C::gelu_quick", "out x")
@FORMULAS.of("_C::static_scaled_fp8_quant _C::dynamic_scaled_fp8_quant _C::dynamic_per_token_scaled_fp8_quant", "out x")
@FORMULAS.of("_C::static_scaled_int8_quant _C::dynamic_scaled_int8_quant", "out x")
@FORMULAS.of("_C::per_token_group_fp8_quant sgl_kernel::sgl_per_token_quant_fp8", "x out")
def _into(out: Tensor, x: Tensor) -> Cost:
    return cost_of("elementwise", x.elements, [x], [like(out)], dtype=x.dtype)


@FORMULAS.of("_C::rotary_embedding sgl_kernel::rotary_embedding", "positions q k head_size table")
def _rotary(positions: Tensor, q: Tensor, head_size: int, table: Tensor, k: Tensor | None = None) -> Cost:
    """In place, on the first `table.shape[-1]` values of each head."""
    rotated = [Tensor((each.elements // head_size, table.shape[-1]), each.dtype) for each in (q, k) if each]
    return cost_of("elementwise", 3 * sum(each.elements for each in rotated), (positions, *rotated), rotated)


@FORMULAS.of("_C_cache_ops::reshape_and_cache _C_cache_ops::reshape_and_cache_flash", "k v k_cache v_cache slots")
@FORMULAS.of("sglang::store_cache", "k v k_cache v_cache slots")
def _store_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Cost:
    new = [Tensor((slots.elements, *each.shape[1:]), each.dtype) for each in (k, v)]
    return cost_of("gather-scatter", 0, (*new, slots), [like(new[0], k_cache.dtype), like(new[1], v_cache.dtype)])


@FORMULAS.of("_C::marlin_gemm _C::gptq_marlin_gemm sgl_kernel::gptq_marlin_gemm", "x *rest")
def _marlin(x: Tensor, rest: tuple[Arg, ...]) -> Cost:
    """In every version, weights in tiles of 16 rows come before the `[groups, n]` scales."""
    m, k = x.shape
    matrices = [each for each in tensors_in(rest) if len(each.shape) == 2]
    at = next((at for at, each in enumerate(matrices) if each.dtype == "int32" and each.shape[0] * 16 == k), None)
    if at is None:
        raise ValueError("no packed weights")
    packed, scales = matrices[at : at + 2]
    n = scales.shape[1]
    result = Tensor((m, n), x.dtype)
    return cost_of("gemm", gemm_flops(m, n, k), (x, packed, scales), [result], problem=Gemm(m, n, k))


@FORMULAS.of("_C::cutlass_scaled_mm", "out a b")
@FORMULAS.of("sgl_kernel::fp8_scaled_mm sgl_kernel::int8_scaled_mm sgl_kernel::fp8_blockwise_scaled_mm", "a b")
def _scaled_mm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Cost:
    (m, k), (inner, n) = a.shape, b.shape
    if k != inner:
        raise ValueError("inner sizes differ")
    result = Tensor((m, n), out.dtype if out else "bfloat16")
    return cost_of("gemm", gemm_flops(m, n, k), (a, b), [result], dtype=a.dtype, problem=Gemm(m, n, k))


@FORMULAS.of("vllm::inplace_fused_experts vllm::outplace_fused_experts", "x up down _ chosen *rest")
@FORMULAS.of("sglang::inplace_fused_experts sglang::outplace_fused_experts", "x up down _ chosen *rest")
@FORMULAS.of("vllm::moe_forward", "x _ _ _ up down chosen")  # the last three as the trace's reader restores them
@FORMULAS.of("ceiling_scout::experts", "x chosen _ up down")
def experts_cost(x: Tensor, up: Tensor, down: Tensor, chosen: Tensor, rest: tuple[Arg, ...] = ()) -> Cost:
    """`up` is `[experts, width (twice if gated), hidden]`. Packed weights have a shorter last side."""
    (tokens, hidden), (experts, outputs, packed_hidden), (_, top_k) = x.shape, up.shape, chosen.shape
    if any(len(each.shape) == 1 and each.dtype == "int32" for each in tensors_in(rest)):
        raise ValueError("an expert map: only the tokens of this rank's experts are worked on")
    width, rows = down.shape[2] * hidden // packed_hidden, tokens * top_k
    used = min(experts, rows)
    flops = gemm_flops(rows, outputs, hidden) + gemm_flops(rows, down.shape[1], width)
    weights = [part_of(each, each.elements // experts * used) for each in (up, down)]
    problem = Gemm(math.ceil(rows / used), outputs + width, hidden, used)
    dtype = up.dtype if up.dtype.startswith(("float8", "int8")) else x.dtype
    return cost_of("experts", flops, (x, *weights), [like(x)], dtype=dtype, problem=problem, assumed=_EVEN_EXPERTS)
