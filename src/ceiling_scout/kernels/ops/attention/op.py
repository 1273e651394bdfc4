"""Attention with dropout fused in. Without dropout the library is at its best, and is called instead."""

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout import catalog
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.kernels.runtime.device import can_launch, is_tma_aligned, tma_descriptor
from ceiling_scout.kernels.runtime.gluon_route import GluonRoute
from ceiling_scout.kernels.runtime.library import define_op, needs_grad, refuse_second_derivative

HEAD_DIMS = catalog.DROPOUT_ATTENTION.widths or ()
_PATTERNS = 2**16  # of the random bits that decide on one weight
_MAX_RATE = 0.95  # the patterns that are NaN as float16, 3%, are always kept
_L2_SHARE_BYTES = 16 * 2**20  # for the heads that are scheduled together


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, dropout: float = 0.0, scale: float | None = None
) -> Tensor:
    """`dropout(softmax(q @ k.mT * scale)) @ v` on [batch, heads, length, head_dim]; k and v may have fewer heads.

    With `causal`, query i sees keys 0 to i. `scale` is 1 / sqrt(head_dim) unless given.
    """
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    _check(q, k, v, dropout)
    if not _is_supported(q, k, v, dropout, scale):
        return reference(q, k, v, causal, dropout, scale)
    seed = torch.randint(2**62, (1,), device=q.device)  # on the device, so that a replayed graph draws anew
    arguments = (q, k, v, seed, dropout, causal, q.shape[-1] ** -0.5 if scale is None else scale)
    return _Attention.apply(*arguments) if needs_grad(q, k, v) else _forward_op(*arguments)[0]


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, scale: float | None) -> Tensor:
    return F.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=causal, scale=scale, enable_gqa=bool(q.shape[1] != k.shape[1])
    )


def is_supported_rate(dropout: float) -> bool:
    return 1 / _PATTERNS <= dropout <= _MAX_RATE


def _is_supported(q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None) -> bool:
    return (
        is_supported_rate(dropout)
        and (scale is None or scale > 0)
        and can_launch(q, k, v)
        and q.dtype != torch.float32
        and q.shape[-1] in HEAD_DIMS
        and v.shape[-1] == q.shape[-1]
        and (q.is_cpu or (torch.version.hip is None and torch.cuda.get_device_capability(q.device)[0] >= 8))
        and not torch.are_deterministic_algorithms_enabled()  # dQ is summed by atomics
    )


class Config(NamedTuple):
    block_m: int  # queries in a tile
    block_n: int
    num_warps: int
    num_stages: int
    tma: bool = True  # load by TMA
    tma_reduce: bool = True  # and accumulate dQ by TMA reduce-add
    maxnreg: int | None = None
    use_gluon: bool = False  # `kernel_sm90.py`


# The first of each list is for Hopper; the last fits the smallest shared memory of any supported card.
_FORWARD_CONFIGS = {
    64: [Config(64, 128, 4, 2, maxnreg=168), Config(128, 64, 8, 3, tma=False), Config(64, 64, 4, 3, tma=False)],
    128: [Config(128, 128, 8, 2, use_gluon=True), Config(128, 64, 4, 2), Config(64, 64, 4, 2, tma=False)],
}
_BACKWARD_CONFIGS = {
    64: [
        Config(32, 128, 4, 3, use_gluon=True),
        Config(32, 128, 4, 3),
        Config(64, 64, 4, 2, tma=False, tma_reduce=False),
    ],
    128: [
        Config(64, 128, 8, 2, use_gluon=True),
        Config(64, 128, 8, 3),
        Config(32, 64, 4, 2, tma=False, tma_reduce=False),
    ],
}


def _configs(by_head_dim: dict[int, list[Config]], head_dim: int, use_gluon: bool) -> list[Config]:
    return [config for config in by_head_dim[head_dim] if use_gluon or not config.use_gluon]


_FORWARD = Autotuner("attention_forward", partial(_configs, _FORWARD_CONFIGS), __file__)
_BACKWARD = Autotuner("attention_backward", partial(_configs, _BACKWARD_CONFIGS), __file__)
_FORWARD_ROUTE = GluonRoute("attention_forward", __file__)
_BACKWARD_ROUTE = GluonRoute("attention_backward", __file__)


def _allocate_forward(
    q: Tensor, k: Tensor, v: Tensor, seed: Tensor, dropout: float, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    return _empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)  # and each row's logsumexp, in base 2


def _launch_forward(
    q: Tensor, k: Tensor, v: Tensor, seed: Tensor, dropout: float, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    launch = partial(_forward, q, k, v, seed, dropout, causal, scale)
    return _FORWARD_ROUTE.run(q.device, (q.dtype, q.shape[3], causal), q.numel() * k.shape[2], launch)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, seed: Tensor, dropout: float, causal: bool, scale: float, use_gluon: bool
) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_forward(q, k, v, seed, dropout, causal, scale)
    q, k, v = map(_aligned, (q, k, v))
    batch, heads, query_length, head_dim = q.shape
    group, key_length = heads // k.shape[1], k.shape[2]
    l2_heads = max(1, _L2_SHARE_BYTES // (4 * key_length * head_dim)) * group

    def run(config: Config) -> None:
        _kernels(config).attention_forward[(batch * heads * -(-query_length // config.block_m),)](
            _tiled(q, config.block_m, config), _tiled(k, config.block_n, config), _tiled(v, config.block_n, config),
            _strided(out), lse, seed, heads, group, query_length, key_length, min(l2_heads, batch * heads),
            scale, *dropout_scale_and_threshold(dropout), causal, head_dim, **_constants(config),
        )  # fmt: skip

    _FORWARD.run(q.device, (head_dim, use_gluon), run)
    return out, lse


def _allocate_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, seed: Tensor, dropout: float,
    causal: bool, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _empty_like(q), _empty_like(k), _empty_like(v)


def _launch_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, seed: Tensor, dropout: float,
    causal: bool, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    launch = partial(_backward, grad_out, q, k, v, out, lse, seed, dropout, causal, scale)
    return _BACKWARD_ROUTE.run(q.device, (q.dtype, q.shape[3], causal), q.numel() * k.shape[2], launch)


def _backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, seed: Tensor, dropout: float,
    causal: bool, scale: float, use_gluon: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    from ceiling_scout.kernels.ops.attention.kernel import attention_finish, attention_prepare

    grad_q, grad_k, grad_v = _allocate_backward(grad_out, q, k, v, out, lse, seed, dropout, causal, scale)
    grad_out, q, k, v = map(_aligned, (grad_out, q, k, v))
    batch, heads, query_length, head_dim = q.shape
    _, kv_heads, key_length, _ = k.shape
    l2_heads = min(max(1, _L2_SHARE_BYTES // (8 * query_length * head_dim)), batch * kv_heads)
    dropout_scale, threshold = dropout_scale_and_threshold(dropout)

    def run(config: Config) -> None:
        tiles = batch * heads * -(-query_length // config.block_m)
        tma_reduce = config.use_gluon or (config.tma_reduce and q.is_cuda)  # the interpreter has no TMA reduce-add
        transposed = head_dim > config.block_m  # the tensor cores want the longer side first
        tile = [head_dim, config.block_m] if transposed else [config.block_m, head_dim]
        tile = [head_dim * config.block_m // 32, 32] if config.use_gluon else tile
        stats, dq_acc = lse.new_empty((2 * tiles, config.block_m)), lse.new_empty((tiles * tile[0], tile[1]))
        attention_prepare[(tiles,)](
            _strided(grad_out), _strided(out), lse, stats, dq_acc, heads, query_length, dropout_scale, head_dim,
            config.block_m,
        )  # fmt: skip
        reducing = {} if config.use_gluon else {"TMA_REDUCE": tma_reduce}
        stats_tile = (stats.view(-1), [config.block_m]) if config.use_gluon else (stats, [1, config.block_m])
        _kernels(config).attention_backward[(batch * kv_heads * -(-key_length // config.block_n),)](
            _tiled(q, config.block_m, config), _strided(k), _strided(v), _tiled(grad_out, config.block_m, config),
            _strided(grad_k), _strided(grad_v), tma_descriptor(*stats_tile, config.use_gluon) if config.tma else stats,
            tma_descriptor(dq_acc, tile, config.use_gluon) if tma_reduce else dq_acc, seed,
            heads, heads // kv_heads, query_length, key_length, l2_heads, scale, dropout_scale, threshold,
            causal, head_dim, TRANSPOSED=transposed, **reducing, **_constants(config),
        )  # fmt: skip
        attention_finish[(tiles,)](
            dq_acc, _strided(grad_q), heads, query_length, scale * dropout_scale, head_dim, config.block_m, transposed,
            config.use_gluon,
        )  # fmt: skip

    _BACKWARD.run(q.device, (head_dim, use_gluon), run)
    return grad_q, grad_k, grad_v


_forward_op = define_op(
    "attention(Tensor q, Tensor k, Tensor v, Tensor seed, float dropout, bool causal, float scale) -> (Tensor, Tensor)",
    _launch_forward,
    _allocate_forward,
)
_backward_op = define_op(
    "attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor seed,"
    " float dropout, bool causal, float scale) -> (Tensor, Tensor, Tensor)",
    _launch_backward,
    _allocate_backward,
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, seed: Tensor, dropout: float, causal: bool, scale: float
    ) -> Tensor:
        out, lse = _forward_op(q, k, v, seed, dropout, causal, scale)
        ctx.save_for_backward(q, k, v, out, lse, seed)
        ctx.settings = dropout, causal, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("attention")
        return *_backward_op(grad_out, *ctx.saved_tensors, *ctx.settings), None, None, None, None


def _check(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {dropout}.")
    if not q.is_floating_point() or any(x.dtype != q.dtype or x.device != q.device for x in (k, v)):
        found = ", ".join(f"{x.dtype} on {x.device}" for x in (q, k, v))
        raise ValueError(f"q, k and v must hold floats of one dtype on one device, not {found}.")
    if (
        any(x.ndim != 4 for x in (q, k, v))
        or k.shape[:3] != v.shape[:3]
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
    ):
        found = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v must be [batch, heads, length, size] and fit each other, not {found}.")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"The {q.shape[1]} heads of q must be a multiple of the {k.shape[1]} of k and v.")


def dropout_scale_and_threshold(dropout: float) -> tuple[float, int]:
    """What kept weights are multiplied by, and the bits of the float16 that has that share of patterns below it."""
    dropped, negatives = round(dropout * _PATTERNS), 0x7C01  # from -inf, which is 0xFC00, to -0
    return 1 / (1 - dropped / _PATTERNS), 0xFC00 - dropped if dropped < negatives else dropped - negatives


def _empty_like(x: Tensor) -> Tensor:
    """Heads stay inside positions if they were, so that merging them afterwards needs no copy."""
    if x.stride(1) < x.stride(2):
        return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)
    return x.new_empty(x.shape)


def _aligned(x: Tensor) -> Tensor:
    """Dense rows that start at multiples of 32 bytes, and lie near enough for 32-bit offsets within a tile."""
    return x if is_tma_aligned(x, 32) and x.stride(2) < 2**23 else x.new_empty(x.shape).copy_(x)


def _strided(x: Tensor) -> tuple[Any, ...]:
    return x, *x.stride()[:3]


def _tiled(x: Tensor, rows: int, config: Config) -> Any:
    return tma_descriptor(x, [1, 1, rows, x.shape[3]], config.use_gluon) if config.tma else _strided(x)


def _kernels(config: Config) -> ModuleType:
    return import_module("ceiling_scout.kernels.ops.attention.kernel" + "_sm90" * config.use_gluon)


def _constants(config: Config) -> dict[str, Any]:
    loading = (
        {"STAGES": config.num_stages} if config.use_gluon else {"TMA": config.tma, "num_stages": config.num_stages}
    )
    return loading | {
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "num_warps": config.num_warps,
        "maxnreg": config.maxnreg,
    }
