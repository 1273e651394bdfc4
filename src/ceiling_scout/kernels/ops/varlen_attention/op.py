"""Variable-length attention: our kernels on Hopper, PyTorch's on other GPUs, and the plain formula elsewhere.

`torch.nn.attention.varlen` has no dropout, nor grouped heads before torch 2.13, so the ops beneath it are called.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ceiling_scout.compat import torch as private
from ceiling_scout.kernels.common.neighbours import rejoined
from ceiling_scout.kernels.ops.varlen_attention import launch
from ceiling_scout.kernels.runtime.library import define_op

Window = tuple[int | None, int | None]

MAX_HEAD_DIM = 256
MAX_BACKWARD_HEAD_DIM = 192  # past it, FlashAttention's backward needs the shared memory of an A100 or H100
_ALIGNMENT = 8  # elements


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, *, window: Window = (None, None),
    dropout: float = 0.0, scale: float | None = None,
) -> Tensor:  # fmt: skip
    """q is [tokens, heads, size]; k and v may have fewer heads. See `is_supported`.

    `cu_seqlens` (int32) rises from 0 to the number of tokens, by at most `max_seqlen` and possibly by 0.
    Query i sees keys i - window[0] to i + window[1] of its sequence, so (None, 0) is causal.
    """
    return forward_op(dropout)(q, k, v, cu_seqlens, max_seqlen, *op_settings(window, dropout, scale, q.shape[-1]))[0]


def forward_op(dropout: float) -> Any:
    return _SEEDED_OP if dropout else _PLAIN_OP


def op_settings(window: Window, dropout: float, scale: float | None, head_dim: int) -> tuple[int, int, float, float]:
    left, right = (-1 if bound is None else bound for bound in window)
    return left, right, float(dropout), float(head_dim**-0.5 if scale is None else scale)


def is_supported(
    device: torch.device, dtype: torch.dtype, head_dim: int, window: Window, dropout: float, trains: bool
) -> bool:
    if not 0 <= dropout < 1:
        return False
    if device.type != "cuda":
        return device.type == "cpu"
    if torch.version.hip or head_dim % _ALIGNMENT or head_dim > MAX_HEAD_DIM:
        return False
    if dtype == torch.float32:
        is_plain = window in ((None, None), (None, 0)) and not dropout and not trains
        return is_plain and torch.backends.cuda.mem_efficient_sdp_enabled()
    capability = torch.cuda.get_device_capability(device)
    return (
        dtype in (torch.float16, torch.bfloat16)
        and torch.backends.cuda.flash_sdp_enabled()
        and capability >= (8, 0)
        and (not trains or head_dim <= MAX_BACKWARD_HEAD_DIM or capability in ((8, 0), (9, 0)))
    )


def _forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, left: int, right: int, dropout: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    is_ours = launch.takes(q, dropout, scale)
    if q.is_cuda and q.dtype != torch.float32 and not is_ours:
        out, lse, rng_state, *_ = private.flash_attention_forward(
            *map(_aligned, (q, k, v)), cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout,
            (left, right) == (-1, 0), False, scale=scale, window_size_left=left, window_size_right=right,
        )  # fmt: skip
        return out.contiguous(), lse, rng_state.view(torch.int64)
    lse, rng_state = _allocate_saved(q)
    if dropout:
        rng_state.random_()  # on the device, so that a replayed graph draws anew
    if is_ours:
        q, k, v = map(_aligned, (q, k, v))
        return launch.forward(q, k, v, lse, cu_seqlens, rng_state, left, right, dropout, scale), lse, rng_state
    if q.is_cuda and not dropout and left < 0 and right <= 0:
        out, *_ = private.efficient_attention_forward(
            *(_aligned(_repeat_heads(x, q))[None] for x in (q, k, v)), None, cu_seqlens, cu_seqlens, max_seqlen,
            max_seqlen, 0.0, int(right == 0), False, scale=scale,
        )  # fmt: skip
        return out[0].contiguous(), lse, rng_state
    with torch.autocast(q.device.type, enabled=False):
        sequences = _sequences((q, k, v), cu_seqlens, rng_state, left, right, dropout, scale)
        out = torch.cat([(weights * gain) @ values for (_, _, values), weights, gain in sequences], 1)
    return out.transpose(0, 1).to(q.dtype).contiguous(), lse, rng_state


@torch.library.custom_op("ceiling_scout::varlen_attention_backward", mutates_args=())
def _backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor, cu_seqlens: Tensor,
    max_seqlen: int, left: int, right: int, dropout: float, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    if launch.takes(q, dropout, scale):
        grad_out, q, k, v = map(_aligned, (grad_out, q, k, v))
        return launch.backward(grad_out, q, k, v, out, lse, cu_seqlens, rng_state, left, right, dropout, scale)
    if not q.is_cuda or q.dtype == torch.float32:
        return _reference_backward(grad_out, q, k, v, rng_state, cu_seqlens, left, right, dropout, scale)
    grad_q, grad_k, grad_v = private.flash_attention_backward(
        *map(_aligned, (grad_out, q, k, v, out)), lse, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout,
        (left, right) == (-1, 0), rng_state.view(torch.uint64), q.new_empty(0), scale=scale, window_size_left=left,
        window_size_right=right,
    )  # fmt: skip
    return grad_q.contiguous(), grad_k.contiguous(), grad_v.contiguous()


def _allocate_joined(grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1] + k.shape[1] + v.shape[1], q.shape[2]))


def _launch_joined(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor, cu_seqlens: Tensor,
    max_seqlen: int, *settings: Any,
) -> Tensor:  # fmt: skip
    joined = _allocate_joined(grad_out, q, k, v)
    into = _parts_of(joined, (q, k, v))
    launch.backward(*map(_aligned, (grad_out, q, k, v)), out, lse, cu_seqlens, rng_state, *settings, into=into)
    return joined


def _parts_of(joined: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The heads of each input, which lie in the same order as theirs."""
    order = sorted(range(len(inputs)), key=lambda index: inputs[index].storage_offset())
    parts = joined.split([inputs[index].shape[1] for index in order], 1)
    return [parts[order.index(index)] for index in range(len(inputs))]


def _are_one_projection(inputs: Sequence[Tensor]) -> bool:
    return type(inputs[0]) is Tensor and rejoined(sorted(inputs, key=Tensor.storage_offset), 1) is not None


# The three gradients side by side, so that the projection that made the inputs has one GEMM for each of its own.
_backward_joined = define_op(
    "varlen_attention_backward.joined(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor"
    " rng_state, Tensor cu_seqlens, SymInt max_seqlen, int left, int right, float dropout, float scale) -> Tensor",
    _launch_joined,
    _allocate_joined,
)


def _allocate_saved(q: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's logsumexp, and the random state."""
    return q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32), q.new_empty(2, dtype=torch.int64)


def _aligned(x: Tensor) -> Tensor:
    fits = x.stride(2) == 1 and not (x.stride(0) % _ALIGNMENT or x.stride(1) % _ALIGNMENT or x.data_ptr() % 16)
    fits = fits and x.stride(0) < 2**23  # for 32-bit offsets within a tile
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _sequences(
    tensors: tuple[Tensor, ...], cu_seqlens: Tensor, rng_state: Tensor, left: int, right: int, dropout: float,
    scale: float,
) -> Iterator[tuple[list[Tensor], Tensor, Tensor | float]]:  # fmt: skip
    """For each: its part of q, k and the rest as [heads, length, size], its softmax, and what dropout multiplies by."""
    q = tensors[0]
    wide = [_repeat_heads(x, q).transpose(0, 1).to(torch.promote_types(q.dtype, torch.float32)) for x in tensors]
    generator = torch.Generator(q.device).manual_seed(int(rng_state[0]) if dropout else 0)
    for start, end in itertools.pairwise(cu_seqlens.unique().tolist()):
        parts = [x[:, start:end] for x in wide]
        seen = torch.ones(end - start, end - start, dtype=torch.bool, device=q.device)
        seen = seen.tril(right if right >= 0 else end).triu(-left if left >= 0 else -end)
        weights = (parts[0] @ parts[1].mT * scale).masked_fill(~seen, -torch.inf).softmax(-1)
        gain = (
            torch.empty_like(weights).bernoulli_(1 - dropout, generator=generator) / (1 - dropout) if dropout else 1.0
        )
        yield parts, weights, gain


def _reference_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, rng_state: Tensor, cu_seqlens: Tensor, left: int, right: int,
    dropout: float, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    grads = []
    with torch.autocast(q.device.type, enabled=False):
        sequences = _sequences((q, k, v, grad_out), cu_seqlens, rng_state, left, right, dropout, scale)
        for (queries, keys, values, grad), weights, gain in sequences:
            grad_weights = grad @ values.mT * gain
            grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True)) * scale
            grads.append((grad_scores @ keys, grad_scores.mT @ queries, (weights * gain).mT @ grad))
        grad_q, grad_k, grad_v = (
            torch.cat(parts, 1).unflatten(0, (x.shape[1], -1)).sum(1).transpose(0, 1).to(x.dtype).contiguous()
            for x, parts in zip((q, k, v), zip(*grads, strict=True), strict=True)
        )
    return grad_q, grad_k, grad_v


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, cu_seqlens, *ctx.settings = inputs
    ctx.save_for_backward(q, k, v, *output, cu_seqlens)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_out: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 9
    q, k, v, _out, _lse, rng_state, cu_seqlens = saved = ctx.saved_tensors
    if torch.is_grad_enabled():  # for a second derivative
        return *_reference_backward(grad_out, q, k, v, rng_state, cu_seqlens, *_redrawable(q, ctx)), *(None,) * 6
    if _are_one_projection((q, k, v)) and launch.takes(q, *ctx.settings[3:]):
        return *_parts_of(_backward_joined(grad_out, *saved, *ctx.settings), (q, k, v)), *(None,) * 6
    return *_backward(grad_out, *saved, *ctx.settings), *(None,) * 6


def _redrawable(q: Tensor, ctx: Any) -> tuple[int, int, float, float]:
    _, left, right, dropout, scale = ctx.settings
    if dropout and q.dtype != torch.float32 and (q.is_cuda or launch.takes(q, dropout, scale)):
        raise RuntimeError("FlashAttention with dropout has no second derivative. Take unpad out of the plan.")
    return left, right, dropout, scale


def _define_forward(name: str, *tags: torch.Tag) -> Any:
    op = torch.library.custom_op(f"ceiling_scout::{name}", _forward, mutates_args=(), tags=tags)
    op.register_fake(lambda q, *_: (q.new_empty(q.shape), *_allocate_saved(q)))
    op.register_autograd(_gradients, setup_context=_save)
    return getattr(torch.ops.ceiling_scout, name).default


_backward.register_fake(lambda grad_out, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
_PLAIN_OP = _define_forward("varlen_attention")
# With the tag, a checkpoint's recomputation gets the same random state; but no CUDA graph can then hold it.
_SEEDED_OP = _define_forward("varlen_attention_seeded", torch.Tag.nondeterministic_seeded)
