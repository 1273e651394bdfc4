"""Layer, RMS, group and batch norms, our fused one among them. Saved statistics are too small to count."""

from collections.abc import Sequence

from ceiling_scout.costs._formulas import Formulas, cost_of, like, wanted
from ceiling_scout.costs.cost import Cost
from ceiling_scout.schema.calls import Arg, Tensor

FORMULAS = Formulas()

# Per element: centre 2, square and sum 2, scale 1, weight 1, bias 1.
LAYER_NORM_FLOPS = 7
RMS_NORM_FLOPS = 4
SCALE_AND_SHIFT_FLOPS = 2


@FORMULAS.of("layer_norm native_layer_norm group_norm", "x _ weight bias")
@FORMULAS.of("native_group_norm instance_norm", "x weight bias")
@FORMULAS.of("rms_norm _fused_rms_norm", "x _ weight", rms=True)
@FORMULAS.of("_weight_norm _weight_norm_interface", "x weight", rms=True)
@FORMULAS.of("ceiling_scout::adaptive_norm", "x _ residual _ _ weight bias _ _ rms _ keep_sum")
@FORMULAS.of("ceiling_scout::group_norm", "x _ weight bias")
@FORMULAS.of("ceiling_scout::branch_norm", "x residual weight bias _ rms", keep_sum=True)
@FORMULAS.of("ceiling_scout::norm_", "x residual weight bias _ rms")
@FORMULAS.of("ceiling_scout::norm", "x residual weight bias _ rms _ keep_sum")
def norm_cost(
    x: Tensor, weight: Arg = None, bias: Arg = None, residual: Arg = None, rms: bool = False, keep_sum: bool = False
) -> Cost:
    flops = (RMS_NORM_FLOPS if rms else LAYER_NORM_FLOPS) + (residual is not None)
    return cost_of("norm", flops * x.elements, (x, residual, weight, bias), [like(x)] * (2 if keep_sum else 1))


@FORMULAS.of(
    "batch_norm _batch_norm_impl_index native_batch_norm cudnn_batch_norm miopen_batch_norm "
    "_native_batch_norm_legit _native_batch_norm_legit_functional",
    "x weight bias mean variance training",
)
@FORMULAS.of("_batch_norm_with_update", "x weight bias mean variance", training=True)
@FORMULAS.of(
    "_batch_norm_no_update _native_batch_norm_legit_no_training batch_norm_elemt", "x weight bias mean variance"
)
def _batch_norm(
    x: Tensor, weight: Arg = None, bias: Arg = None, mean: Arg = None, variance: Arg = None, training: bool = False
) -> Cost:
    flops = LAYER_NORM_FLOPS if training else SCALE_AND_SHIFT_FLOPS
    return cost_of("norm", flops * x.elements, (x, weight, bias, mean, variance), [like(x)])


@FORMULAS.of("batch_norm_stats", "x")
@FORMULAS.of("batch_norm_backward_reduce", "grad x")
def _channel_statistics(x: Tensor, grad: Arg = None) -> Cost:
    """The half of a synchronized batch norm that comes before the collective."""
    return cost_of("norm", RMS_NORM_FLOPS * x.elements, (x, grad), [Tensor(x.shape[1:2], "float32")] * 2)


@FORMULAS.of("native_layer_norm_backward", "grad x _ _ _ weight bias mask")
@FORMULAS.of("_fused_rms_norm_backward", "grad x _ _ weight mask", rms=True)
@FORMULAS.of("_weight_norm_interface_backward", "grad x weight", rms=True)
@FORMULAS.of("ceiling_scout::branch_norm_backward", "grad grad_sum x weight")
@FORMULAS.of("ceiling_scout::norm_backward", "grad grad_sum x weight bias")
def _norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Sequence[bool] = (True, True, True),
    grad_sum: Arg = None,
    rms: bool = False,
) -> Cost:
    flops = 2 * (RMS_NORM_FLOPS if rms else LAYER_NORM_FLOPS) * x.elements
    return cost_of("norm", flops, (grad, grad_sum, x, weight), wanted((x, weight, bias), mask))


@FORMULAS.of("native_batch_norm_backward batch_norm_backward", "grad x weight _ _ _ _ _ _ mask")
@FORMULAS.of("cudnn_batch_norm_backward miopen_batch_norm_backward", "x grad weight")
@FORMULAS.of("native_group_norm_backward", "grad x _ _ weight _ _ _ _ mask")
@FORMULAS.of("batch_norm_backward_elemt", "grad x _ _ weight", mask=(True,))
def _channel_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None = None, mask: Sequence[bool] = (True, True, True)
) -> Cost:
    return _norm_backward(grad, x, weight, bias=weight, mask=mask)
