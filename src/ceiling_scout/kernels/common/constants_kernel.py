"""Constants of the kernels in both Triton and Gluon."""

import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # exp(x) is exp2(x * LOG2_E)
