"""What the report and the optimizer both know of each pattern: its finding, remedy, kernel and shape limits.

No torch here. Dtypes go by name ("bfloat16"), and a `torch.dtype` is taken as its name.
"""

import math
from dataclasses import dataclass

ALIGNMENT_BYTES = 16  # of every row, for TMA, cp.async and the library's tensor-core kernels
PAD_MULTIPLE = 64  # also fills whole cache lines and tiles
MAX_PAD_SHARE = 0.05  # of the work, added for that

HALVES = ("bfloat16", "float16")
FLOATS = (*HALVES, "float32")
NO_LIMIT = 2**63


def is_aligned(length: int, element_bytes: int = 2) -> bool:
    """Whether rows of this many elements all start where a wide load can."""
    return length * element_bytes % ALIGNMENT_BYTES == 0


def padded_size(size: int) -> int:
    """What an odd size is rounded up to. It is aligned in any dtype."""
    wide = size + -size % PAD_MULTIPLE
    return wide if wide <= size * (1 + MAX_PAD_SHARE) else size + -size % ALIGNMENT_BYTES


def has_library_epilogue(activation: str, dtype: object) -> bool:
    """cuBLASLt has ReLU and GELU's tanh form. That is within 5e-4 of the exact one, which bfloat16's rounding hides."""
    return activation in ("relu", "gelu_tanh") or (activation == "gelu" and _name(dtype) == "bfloat16")


@dataclass(frozen=True)
class Pattern:
    """Limits are on an input of `rows` x `width`, and the `outputs` of a GEMM on it: M, K and N."""

    name: str
    finding: str | None  # its code in a report
    remedy: str | None  # its name in a plan
    kernel: str | None = None  # in `ceiling_scout.kernels`

    dtypes: tuple[str, ...] | None = None
    min_rows: int = 0
    max_rows: int = NO_LIMIT
    max_width: int = NO_LIMIT
    widths: tuple[int, ...] | None = None
    aligned: tuple[str, ...] = ()  # which of "width" and "outputs" must be, as 16-bit values
    min_side: int = 0
    min_values: int = 0  # of the input
    min_flops: float = 0
    needs_hopper: bool = False
    inference_only: bool = False

    def accepts(
        self, dtype: object = None, *, rows: int | None = None, width: int | None = None, outputs: int | None = None
    ) -> bool:
        """Whether the fix applies at this dtype and these sizes. What is left out is taken to fit."""
        sides = {"rows": rows, "width": width, "outputs": outputs}
        known = {name: size for name, size in sides.items() if size is not None}
        return (
            (dtype is None or self.dtypes is None or _name(dtype) in self.dtypes)
            and (rows is None or self.min_rows <= rows <= self.max_rows)
            and (width is None or (width <= self.max_width and (self.widths is None or width in self.widths)))
            and all(is_aligned(known[name]) for name in self.aligned if name in known)
            and all(size >= self.min_side for size in known.values())
            and (rows is None or width is None or rows * width >= self.min_values)
            and (len(known) < len(sides) or 2 * math.prod(known.values()) >= self.min_flops)
        )


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


_BOTH = ("width", "outputs")

# A wider row does not fit in an SM's registers.
NORM = Pattern("norm", "fusible-chain", "fused-norm", "norm", FLOATS, max_width=16384)
# With fewer rows a pair of tiles is not filled, and with fewer FLOPs no gain is worth a build.
LINEAR_ACT = Pattern(
    "linear-act", "fusible-chain", "linear-act", "linear_act", HALVES,
    min_rows=256, aligned=_BOTH, min_flops=2e9, needs_hopper=True,
)  # fmt: skip
# `outputs` are those of one of the two GEMMs, so the pair has twice the FLOPs.
GATED_LINEAR = Pattern(
    "gated-linear", "fusible-chain", "gated-linear", "gated_linear", HALVES,
    min_rows=LINEAR_ACT.min_rows, aligned=_BOTH, min_flops=LINEAR_ACT.min_flops / 2, needs_hopper=True,
)  # fmt: skip
LIBRARY_EPILOGUE = Pattern("library-epilogue", "fusible-chain", "gemm-epilogue", None, HALVES, inference_only=True)
GATED_ACT = Pattern("gated-act", "fusible-chain", "gated-act", "gated_act", FLOATS)
ROTARY = Pattern("rotary", "fusible-chain", "rotary", "rotary", FLOATS, max_width=1024)
LINEAR_LOSS = Pattern("linear-loss", "fusible-chain", "fused-loss", "linear_cross_entropy", FLOATS, aligned=("width",))
LOSS = Pattern("loss", "fusible-chain", "fused-loss", "cross_entropy", FLOATS)
# Each part of a row reads a word from every other.
SOFTMAX = Pattern("softmax", "fusible-chain", None, "softmax", FLOATS, max_width=2**24)
# Edges and nodes are numbered in 32 bits, a tile past the end included. With fewer values, the sort and the launches
# should take longer than the messages did.
GATHER_SCATTER = Pattern(
    "gather-scatter", "fusible-chain", "gather-scatter", "gather_scatter", FLOATS,
    max_rows=2**31 - 2**12 - 1, max_width=2**20, min_values=2**23, inference_only=True,
)  # fmt: skip
# A row is one choice of one token. Rows are numbered in 32 bits, with their padding.
EXPERTS = Pattern("experts", None, "experts", "experts", FLOATS, max_rows=2**30)
GROUP_NORM = Pattern("group-norm", None, "group-norm", None, FLOATS, max_width=8192, inference_only=True)  # channels
ADAPTIVE_NORM = Pattern("adaptive-norm", None, "adaptive-norm", max_width=NORM.max_width, inference_only=True)
INTERLEAVED_ROTARY = Pattern(
    "interleaved-rotary", None, "interleaved-rotary", max_width=ROTARY.max_width, inference_only=True
)
# The width is that of a key. With a wider one the state does not fit in registers.
LINEAR_SCAN = Pattern("linear-scan", "scan-fallback", "linear-scan", None, FLOATS, max_width=256)
CAUSAL_CONV = Pattern("causal-conv", None, "causal-conv", None, FLOATS, max_width=16)  # taps, which are unrolled
CHAIN = Pattern("chain", "fusible-chain", "torch-compile")

WRITTEN_OUT_ATTENTION = Pattern("written-out-attention", "written-out-attention", "library-attention")
STRIDED_MASK = Pattern("strided-mask", None, "contiguous-mask")
NEEDLESS_MASK = Pattern("needless-mask", "slow-attention-backend", "no-needless-mask")
DROPOUT_ATTENTION = Pattern("dropout-attention", None, "dropout-attention", "attention", HALVES, widths=(64, 128))
# Its weights need the range of float32's exponents. Narrower heads would be mostly padding.
UNMASKED_ATTENTION = Pattern(
    "unmasked-attention", None, "unmasked-attention", None, ("bfloat16",),
    widths=(40, 48, 56, 64, 112, 120, 128), needs_hopper=True, inference_only=True,
)  # fmt: skip
UPSAMPLED_CONV = Pattern("upsampled-conv", None, "upsampled-conv", min_flops=1e10, inference_only=True)
# Of a linear layer whose weight has an odd side. With a shorter side, copying an operand takes longer than the slow
# GEMM did; fewer FLOPs are mostly latency, aligned or not.
UNALIGNED_LINEAR = Pattern(
    "unaligned-linear", "unaligned-gemm", "padded-gemm", None, HALVES, min_side=128, min_flops=2e9
)
NCHW_CONV2D = Pattern("nchw-conv2d", "nchw-layout", "channels-last")
PATCH_EMBEDDING = Pattern("patch-embedding", None, "patch-gemm", None, HALVES, max_width=7)  # channels
FP32_MATMUL = Pattern("fp32-matmul", "fp32-matmul", "tf32", None, ("float32",))
SPARSE_WEIGHT = Pattern("sparse-weight", "sparse-weights", "sparse-weights", "bsr_matmul", HALVES, aligned=_BOTH)
UNFUSED_OPTIMIZER = Pattern("unfused-optimizer", "unfused-optimizer", "fused-optimizer")
LAUNCH_BOUND = Pattern("launch-bound", "launch-bound", "cuda-graph")
CHECKPOINT = Pattern("checkpoint", None, "keep-activations")
PADDING = Pattern("padding", "padding", "unpad")
DECODE_LOOP = Pattern("decode-loop", "launch-bound", "static-cache")
# With more rows the library's GEMMs are as fast.
GEMV = Pattern(
    "gemv", None, "matrix-vector", None, FLOATS, max_rows=64, max_width=32768, aligned=("width",), inference_only=True
)
LORA = Pattern("lora", None, "lora", max_width=256)  # the width is the rank
LORA_DROPOUT = Pattern("lora-dropout", None, "lora-dropout")
FROZEN_CAST = Pattern("frozen-cast", None, "cast-once")
EMBEDDING = Pattern("embedding", None, "embedding-gradient", min_rows=1024)
AUTOCAST_LINEAR = Pattern("autocast-linear", None, "float32-gradients")
SHARED_INPUT = Pattern("shared-input", None, "merged-projections", aligned=("outputs",))

# Remedies that lose about as often as they gain, so that only a timing can justify them.
DOUBTFUL = frozenset(each.remedy for each in (SHARED_INPUT, LIBRARY_EPILOGUE, SPARSE_WEIGHT))

PATTERNS = {pattern.name: pattern for pattern in list(globals().values()) if isinstance(pattern, Pattern)}


def of_kernel(kernel: str) -> Pattern:
    return next(pattern for pattern in PATTERNS.values() if pattern.kernel == kernel)
