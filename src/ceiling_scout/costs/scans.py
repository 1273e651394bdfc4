"""Our scans and the causal convolution before them. A scan counts as its recurrence, since chunks only add work."""

from ceiling_scout.costs._formulas import Formulas, cost_of, like, tensors_in
from ceiling_scout.costs.cost import Cost
from ceiling_scout.schema.calls import Tensor

FORMULAS = Formulas()

_OPERANDS = "q k v gate beta rate _ _ state"


@FORMULAS.of("ceiling_scout::linear_scan", _OPERANDS)
@FORMULAS.of("ceiling_scout::linear_scan_step", _OPERANDS)
@FORMULAS.of("ceiling_scout::linear_scan_backward", f"grad _ {_OPERANDS}")
def _scan(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor | None = None, rate: Tensor | None = None,
    state: Tensor | None = None, grad: Tensor | None = None,
) -> Cost:  # fmt: skip
    """Each token writes to the state and reads it. The delta rule reads it once more, with the key."""
    (batch, _, heads, value_dim), key_dim = v.shape, k.shape[-1]
    flops, inputs = 2 * v.elements * key_dim * (3 if beta else 2), (q, k, v, gate, beta, rate, state)
    if grad:
        return cost_of("fused", 2 * flops, (grad, *inputs), [like(each) for each in tensors_in(inputs)], dtype=v.dtype)
    return cost_of("fused", flops, inputs, [like(v), Tensor((batch, heads, key_dim, value_dim), "float32")])


@FORMULAS.of("ceiling_scout::causal_conv", "x weight bias")
@FORMULAS.of("ceiling_scout::causal_conv_step", "x weight bias state")
@FORMULAS.of("ceiling_scout::causal_conv_backward", "grad x weight bias")
def _causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, state: Tensor | None = None, grad: Tensor | None = None
) -> Cost:
    results = [like(each) for each in tensors_in((x, weight, bias) if grad else (x, state))]
    return cost_of("fused", (4 if grad else 2) * x.elements * weight.shape[1], (grad, x, weight, bias, state), results)
