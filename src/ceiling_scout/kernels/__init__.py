"""Our own kernels, as plain functions. `docs/kernels.md` describes each."""

from ceiling_scout.utils.errors import require

require("torch", extra="torch")

from ceiling_scout.kernels.by_hand import (  # noqa: E402
    attention,
    bsr_matmul,
    cross_entropy,
    gated_act,
    gated_linear,
    gather_scatter,
    linear_act,
    linear_cross_entropy,
    norm,
    softmax,
    sparse24_matmul,
)
from ceiling_scout.kernels.ops.bsr_matmul.format import pack_blocks  # noqa: E402
from ceiling_scout.kernels.ops.causal_conv.op import causal_conv  # noqa: E402
from ceiling_scout.kernels.ops.experts.op import experts  # noqa: E402
from ceiling_scout.kernels.ops.fp8_linear.op import fp8_linear  # noqa: E402
from ceiling_scout.kernels.ops.linear_scan.op import gated_delta_rule, mamba2_scan  # noqa: E402
from ceiling_scout.kernels.ops.rotary.op import rotary  # noqa: E402
from ceiling_scout.kernels.ops.soft_dtw.op import soft_dtw  # noqa: E402
from ceiling_scout.kernels.ops.sparse24_matmul.op import pack_two_four  # noqa: E402
from ceiling_scout.kernels.ops.weight_only.op import fp4_linear, int4_linear, mxfp8_matmul  # noqa: E402
from ceiling_scout.kernels.quant.layout import quantize_weight  # noqa: E402

__all__ = [
    "attention",
    "bsr_matmul",
    "causal_conv",
    "cross_entropy",
    "experts",
    "fp4_linear",
    "fp8_linear",
    "gated_act",
    "gated_delta_rule",
    "gated_linear",
    "gather_scatter",
    "int4_linear",
    "linear_act",
    "linear_cross_entropy",
    "mamba2_scan",
    "mxfp8_matmul",
    "norm",
    "pack_blocks",
    "pack_two_four",
    "quantize_weight",
    "rotary",
    "soft_dtw",
    "softmax",
    "sparse24_matmul",
]
