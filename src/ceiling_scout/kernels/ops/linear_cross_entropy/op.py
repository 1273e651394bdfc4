"""The last layer and its loss, a chunk of tokens at a time, so that the logits are never all held."""

from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.kernels.common.kept_casts import cast_weight
from ceiling_scout.kernels.common.linear_operands import aligned_rows, mm_into
from ceiling_scout.kernels.common.row_reduce import tile_key, tiles
from ceiling_scout.kernels.ops.cross_entropy.op import MAX_CLASSES, check_loss, row_losses, row_share
from ceiling_scout.kernels.ops.cross_entropy.op import reference as cross_entropy_reference
from ceiling_scout.kernels.ops.linear_cross_entropy.gemm_exp import GemmExp
from ceiling_scout.kernels.ops.linear_cross_entropy.labelled import input_gradient, labelled_first
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.kernels.runtime.device import can_launch, is_hopper, next_power_of_two, num_sms, tma_descriptor
from ceiling_scout.kernels.runtime.gluon_route import GluonRoute
from ceiling_scout.kernels.runtime.library import define_op, needs_grad, refuse_second_derivative

# Of logits; with fewer, the GEMMs are too small to run at full speed. The fused route takes twice as many for dW.
CHUNK_BYTES = 2**29


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum"] = "mean",
) -> Tensor:
    """`cross_entropy(F.linear(x, weight, bias), target)`."""
    check_loss(x, "x", target, label_smoothing, reduction, ("mean", "sum"))
    if x.device.type in ("cuda", "cpu") and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    else:
        dtype = weight.dtype
    _check_layer(x, weight, bias, dtype)
    return layer_loss(x, weight, bias, target, ignore_index, label_smoothing, reduction)


def layer_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, smoothing: float, reduction: str
) -> Tensor:
    """With no checks, for rewritten graphs. A float32 weight is cast to the dtype of x, but its gradient never is."""
    options = ignore_index, smoothing, reduction
    if not can_launch(x, weight, bias) or weight.shape[0] > MAX_CLASSES or not catalog.is_aligned(weight.shape[1]):
        return reference(x, weight.to(x.dtype), bias, target, *options)
    weight = weight if weight.dtype == torch.float32 else weight.to(x.dtype)
    if needs_grad(x, weight, bias):
        return _LinearCrossEntropy.apply(x, weight, bias, target, *options)
    return _op(x, weight, bias, target, *options, None, [False] * 3)[0]


def reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, smoothing: float, reduction: str
) -> Tensor:
    return cross_entropy_reference(F.linear(x, weight, bias), target, ignore_index, smoothing, reduction)


class Config(NamedTuple):
    block_m: int  # of a tile of the weight gradient; 0 leaves that GEMM to cuBLAS, with a float32 accumulator
    block_n: int = 0
    block_k: int = 64
    num_warps: int = 8
    num_stages: int = 3
    persistent: bool = False


def _configs(hidden: int, value_bytes: int) -> list[Config]:
    if value_bytes == 4:
        return [Config(0)]
    own, library = Config(128, 256, persistent=True), Config(0)
    return [*([own, library] if hidden < 2048 else [library, own]), Config(128, 128, num_warps=4)]


LABELLED_DW = Config(128, 256, persistent=True)
_TUNER = Autotuner("linear_cross_entropy", _configs, __file__)
_ROUTE = GluonRoute("linear_cross_entropy", __file__)


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, smoothing: float,
    reduction: str, grad_loss: Tensor | None, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    """The loss, then those of the gradients of x, weight and bias that are wanted."""
    grads = [t.new_empty(t.shape) for t, want in zip((x, weight, bias), wanted, strict=True) if want and t is not None]
    return [x.new_empty((), dtype=torch.float32), *grads]


def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, smoothing: float,
    reduction: str, grad_loss: Tensor | None, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    hidden, plain = weight.shape[1], x.dtype == torch.bfloat16 and bias is None and not smoothing
    if _skips_ignored(x, plain):
        skipping = partial(_on_labelled_rows, x, weight, target, ignore_index, reduction, grad_loss, wanted)
        return _ROUTE.run(x.device, (hidden,), x.numel() * len(weight), skipping)
    return _in_chunks(x, weight, bias, target, ignore_index, smoothing, reduction, grad_loss, wanted)


def _in_chunks(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, smoothing: float,
    reduction: str, grad_loss: Tensor | None, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    loss, *grads = _allocate(x, weight, bias, target, ignore_index, smoothing, reduction, grad_loss, wanted)
    unclaimed = iter(grads)
    grad_x, grad_weight, grad_bias = (next(unclaimed) if want else None for want in wanted)
    classes, hidden = weight.shape
    x, target = aligned_rows(x.contiguous()), target.contiguous().view(-1)
    share = row_share(target, classes, ignore_index, reduction)
    share = share if grad_loss is None else share * grad_loss
    weight = layer = aligned_rows(cast_weight(weight, x.dtype).contiguous())
    if classes % 16:  # the library's fast kernels need every row of logits to start on a 16-byte boundary
        padding = -classes % 64
        layer = torch.cat([weight, weight.new_zeros(padding, hidden)])
        bias = None if bias is None else F.pad(bias, (0, padding))

    def run(config: Config) -> None:
        chunk = _chunk_tokens(len(x), len(layer) * x.element_size(), CHUNK_BYTES)
        buffer = x.new_empty((chunk, len(layer)))
        terms, bias_sums, carry = [], [], None
        for start in range(0, len(x), chunk):
            tokens = slice(start, start + chunk)
            inputs = x[tokens]
            logits = buffer[: len(inputs)]
            if bias is None:
                torch.mm(inputs, layer.T, out=logits)
            else:
                torch.addmm(bias, inputs, layer.T, out=logits)
            tile, grad_logits = tiles(*tile_key(logits))[0], logits if grads else None  # written over them
            terms.append(
                row_losses(tile, logits, classes, target[tokens], share, ignore_index, smoothing, None, grad_logits)
            )
            if grad_x is not None:
                torch.mm(logits, layer, out=grad_x.view(-1, hidden)[tokens])
            if grad_weight is not None:
                carry = _add_weight_gradient(config, grad_weight, carry, logits, inputs, start + chunk >= len(x))
            if grad_bias is not None:
                bias_sums.append(logits.sum(0, dtype=torch.float32))
        torch.sum(torch.cat(terms), (0, 1), out=loss)
        if grad_bias is not None:
            grad_bias.copy_(torch.stack(bias_sums).sum(0)[:classes])

    if grad_weight is None:
        run(Config(0))
    else:
        _TUNER.run(x.device, (hidden, x.element_size()), run)
    return [loss, *grads]


def _skips_ignored(x: Tensor, plain: bool) -> bool:
    return plain and is_hopper(x.device) and x.shape[-1] >= 256


def _on_labelled_rows(
    x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, reduction: str, grad_loss: Tensor | None,
    wanted: list[bool], use_gluon: bool,
) -> list[Tensor]:  # fmt: skip
    """The labelled tokens are moved to the front. Their number stays on the device, where the GEMMs read it."""
    loss, *grads = _allocate(x, weight, None, target, ignore_index, 0, reduction, grad_loss, wanted)
    (classes, hidden), target = weight.shape, target.contiguous().view(-1)
    share = row_share(target, classes, ignore_index, reduction)
    share = share if grad_loss is None else share * grad_loss
    width = classes + -classes % 64
    # As long as can be, since the later ones are often empty.
    chunk = min(len(target), _max_tokens(width * x.element_size(), CHUNK_BYTES * (1 + wanted[1])))
    order, counts = labelled_first(target, ignore_index, chunk)
    x, weight = x.reshape(-1, hidden).index_select(0, order), aligned_rows(cast_weight(weight, x.dtype).contiguous())
    fused = GemmExp(x, weight, target.index_select(0, order), share, ignore_index, use_gluon)
    # Of few sizes, so that the CUDA graphs of a pool can share it.
    buffer, terms, carry = x.new_empty(next_power_of_two(chunk * width))[: chunk * width].view(chunk, width), [], None
    for start, count in zip(range(0, len(x), chunk), counts, strict=True):
        tokens, exps = slice(start, start + chunk), buffer[: len(x) - start]
        term, inputs = fused.fill(exps, tokens, count)
        terms.append(term)
        if wanted[0]:
            input_gradient(fused, exps, tokens, count, order, grads[0])
        if wanted[1]:
            is_last = start + chunk >= len(x)
            carry = _add_weight_gradient(LABELLED_DW, grads[-1], carry, exps, inputs, is_last, count)
    if wanted[1]:
        fused.finish_weight_gradient(grads[-1])
    torch.sum(torch.cat(terms), (0, 1), out=loss)
    return [loss, *grads]


def _max_tokens(row_bytes: int, max_bytes: int) -> int:
    return max(128, max_bytes // row_bytes // 128 * 128)


def _chunk_tokens(tokens: int, row_bytes: int, max_bytes: int) -> int:
    """Chunks of about one size, in whole tiles of 128."""
    chunks = -(-tokens // _max_tokens(row_bytes, max_bytes))
    return min(tokens, -(-tokens // (128 * chunks)) * 128)


def _add_weight_gradient(
    config: Config, grad: Tensor, carry: Tensor | None, grad_logits: Tensor, x: Tensor, last: bool,
    count: Tensor | None = None,
) -> Tensor | None:  # fmt: skip
    """`carry` holds what 16 bits cannot of the sum so far. It is None for the first chunk."""
    from ceiling_scout.kernels.ops.linear_cross_entropy.kernel import add_weight_gradient

    (classes, hidden), first = grad.shape, carry is None
    is_wide = grad.dtype == torch.float32
    if is_wide and not config.block_m:
        return mm_into(grad, grad_logits[:, :classes].T, x, accumulate=not first)
    if first and last and not config.block_m:
        even = classes if classes == grad_logits.shape[1] else classes - classes % 64  # an odd size is a third slower
        torch.mm(grad_logits[:, :even].T, x, out=grad[:even])
        if even < classes:
            grad[even:] = torch.mm(grad_logits[:, even:].T, x, out_dtype=torch.float32)[: classes - even]
        return None
    if not config.block_m:
        if carry is None:
            carry = torch.mm(grad_logits.T, x, out_dtype=torch.float32)
        else:
            torch.addmm(carry, grad_logits.T, x, out_dtype=torch.float32, out=carry)
        if last:
            grad.copy_(carry[:classes])
        return carry
    if first and not last and not is_wide:
        carry = torch.empty_like(grad, dtype=torch.uint8)
    tiles = -(-classes // config.block_m) * -(-hidden // config.block_n)
    add_weight_gradient[(min(tiles, num_sms(x.device)) if config.persistent else tiles,)](
        tma_descriptor(grad_logits, [config.block_k, config.block_m]),
        tma_descriptor(x, [config.block_k, config.block_n]),
        grad, None if is_wide else carry, count, len(x), classes, int(first), int(last), hidden, config.block_m,
        config.block_n, config.block_k, config.persistent, num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
    return grad if is_wide else carry


def _launch_scale(values: Tensor, scale: Tensor) -> None:
    from ceiling_scout.kernels.ops.linear_cross_entropy.kernel import scale_unless_one

    scale_unless_one[(8 * num_sms(values.device),)](values, scale, values.numel(), 4096, num_warps=8)


_op = define_op(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, float smoothing,"
    " str reduction, Tensor? grad_loss, bool[] wanted) -> Tensor[]",
    _launch,
    _allocate,
)
_scale_op = define_op("scale_unless_one(Tensor(a!) values, Tensor scale) -> ()", _launch_scale, lambda *_: None)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, smoothing: float,
        reduction: str,
    ) -> Tensor:  # fmt: skip
        ctx.options = ignore_index, smoothing, reduction
        ctx.wanted = [tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)]
        # Float16 gradients would underflow if they were computed before the loss scale is known.
        early = [want and x.dtype != torch.float16 for want in ctx.wanted]
        loss, *ctx.precomputed = _op(x, weight, bias, target, *ctx.options, None, early)
        ctx.save_for_backward(x, weight, bias, target)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_cross_entropy")
        if not ctx.precomputed:
            _, *grads = _op(*ctx.saved_tensors, *ctx.options, grad_loss, ctx.wanted)
        elif torch.compiler.is_compiling():
            grads = [(grad.float() * grad_loss).to(grad.dtype) for grad in ctx.precomputed]
        else:
            grads, ctx.precomputed = ctx.precomputed, []  # now the caller's, so a second backward computes its own
            for grad in grads:
                _scale_op(grad, grad_loss)
        return *(grads.pop(0) if want else None for want in ctx.wanted), None, None, None, None


def _check_layer(x: Tensor, weight: Tensor, bias: Tensor | None, weight_dtype: torch.dtype) -> None:
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight must have shape (classes, {x.shape[-1]}), not {tuple(weight.shape)}.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape ({weight.shape[0]},), not {tuple(bias.shape)}.")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and (
            (weight_dtype if tensor is weight else tensor.dtype) != x.dtype or tensor.device != x.device
        ):
            raise ValueError(f"{name} must be {x.dtype} on {x.device} as x is, not {tensor.dtype} on {tensor.device}.")
