"""The launches of the scan's kernels, as `torch.ops`. Tiles follow from the sizes, so nothing is tuned at first use."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.catalog import ALIGNMENT_BYTES
from ceiling_scout.kernels.common.pdl import pdl_options, supports_pdl
from ceiling_scout.kernels.runtime.device import is_hopper, is_tma_aligned, next_power_of_two, tma_descriptor
from ceiling_scout.kernels.runtime.library import define_op

NUM_TENSORS = 9  # the first fields of `Scan`
_NUM_FACTORS = 4
_STEP_BLOCK_V = 32


class Scan(NamedTuple):
    """Either scan's arguments. Mamba-2 has no `beta`, and its log decay is `rate` times the time step made from `gate`.

    A delta rule with a `rate` makes its log decay the same way, and its `beta` has yet to go through a sigmoid.
    """

    q: Tensor  # (batch, length, groups, key_dim), as is k
    k: Tensor
    v: Tensor  # (batch, length, heads, value_dim)
    gate: Tensor  # (batch, length, heads), as is beta
    beta: Tensor | None
    rate: Tensor | None  # (heads,), as are the next two
    gate_bias: Tensor | None
    skip: Tensor | None
    state: Tensor | None
    scale: float
    eps: float | None  # with it, q and k are scaled to unit length
    softplus: bool
    low: float
    high: float
    dtype: torch.dtype  # of the output

    @property
    def state_shape(self) -> tuple[int, ...]:
        (batch, _, heads, value_dim), key_dim = self.v.shape, self.k.shape[-1]
        return (batch, heads, key_dim, value_dim) if self.beta is not None else (batch, heads, value_dim, key_dim)

    def time_step(self) -> Tensor:
        step = self.gate.to(torch.promote_types(self.gate.dtype, torch.float32))
        step = step if self.gate_bias is None else step + self.gate_bias
        return (F.softplus(step) if self.softplus else step).clamp(self.low, self.high)

    def with_gates_applied(self) -> "Scan":
        """Of the delta rule's kernels, only that for one token applies them itself."""
        if self.beta is None or self.rate is None:
            return self
        return self._replace(gate=self.time_step() * self.rate, beta=self.beta.sigmoid(), rate=None, gate_bias=None)


class Config(NamedTuple):
    block_v: int
    num_warps: int
    stages: int


def _operand_dtype(scan: Scan) -> torch.dtype:
    """A state can outgrow float16, so that is widened."""
    return torch.bfloat16 if scan.q.dtype == scan.k.dtype == scan.v.dtype == torch.bfloat16 else torch.float32


def _key_block(scan: Scan) -> int:
    return max(16, next_power_of_two(scan.k.shape[-1]))


def _has_room(scan: Scan) -> bool:
    """For several chunks' tiles in shared memory."""
    return is_hopper(scan.v.device) and _key_block(scan) <= 128


def _chunk_size(scan: Scan) -> int:
    """With no tensor cores, small chunks do less work."""
    return 16 if _operand_dtype(scan) == torch.float32 else 64 if _has_room(scan) else 32


def _walk_config(scan: Scan) -> Config:
    if _operand_dtype(scan) == torch.float32:
        return Config(16, 8, 1)
    return Config(64, 4, 2) if _has_room(scan) else Config(16, 4, 1)


def _gradients_config(scan: Scan) -> Config:
    return Config(32, 4, 1) if _chunk_size(scan) == 64 else Config(16, 4, 1)


def _prepare_options(scan: Scan) -> dict[str, int]:
    """So that three programs fit on an SM."""
    return {"maxnreg": 168} if _chunk_size(scan) == 64 else {}


def _dense(scan: Scan) -> Scan:
    rows = [each if each.stride(-1) == 1 else each.contiguous() for each in scan[:3]]
    small = [None if each is None else each.contiguous() for each in (scan.rate, scan.gate_bias, scan.skip, scan.state)]
    return Scan(*rows, scan.gate, scan.beta, *small, *scan[NUM_TENSORS:])  # type: ignore[arg-type, call-arg]


def _strides(*tensors: Tensor | None, dims: tuple[int, ...] = (0, 1, 2)) -> list[int]:
    return [0 if tensor is None else tensor.stride(dim) for tensor in tensors for dim in dims]


def _gating(scan: Scan) -> dict[str, Any]:
    numbers = {"scale": scan.scale, "eps": scan.eps or 0.0, "low": scan.low, "high": scan.high}
    return numbers | {"NORMALIZE": scan.eps is not None, "SOFTPLUS": scan.softplus}


def _heads(scan: Scan) -> dict[str, int]:
    return {"HEADS": scan.v.shape[2], "GROUP": scan.v.shape[2] // scan.k.shape[2]}


def _state_tiles(scan: Scan, block_v: int) -> dict[str, int]:
    sizes = {"KEY_DIM": scan.k.shape[-1], "BLOCK_K": _key_block(scan), "VALUE_DIM": scan.v.shape[-1]}
    return sizes | {"BLOCK_V": block_v, "KEY_MAJOR": scan.beta is None}


def _state_grid(scan: Scan, block_v: int) -> tuple[int]:
    batch, _, heads, value_dim = scan.v.shape
    return (batch * heads * -(-value_dim // block_v),)


def _empty_for_tma(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Dense, unless its rows must be padded."""
    *outer, width = shape
    rows = like.new_empty(*outer, width + -width % (ALIGNMENT_BYTES // dtype.itemsize), dtype=dtype)
    return rows if rows.shape[-1] == width else rows[..., :width]


def _for_tma(tensor: Tensor) -> Tensor:
    return tensor if is_tma_aligned(tensor) else _empty_for_tma(tensor, tensor.shape, tensor.dtype).copy_(tensor)


def _tiles(tensor: Tensor | None, rows: int, columns: int) -> Any:
    return None if tensor is None else tma_descriptor(tensor, [1, rows, 1, columns])


class _Chunks:
    """One call's chunks, with what `scan_prepare` makes for each. States of chunks are (chunk, values, 1, keys)."""

    def __init__(self, scan: Scan, out_dtype: torch.dtype) -> None:
        from ceiling_scout.kernels.ops.linear_scan.kernel import scan_prepare

        self.scan, (batch, self.length, heads, _), dtype = scan, scan.v.shape, _operand_dtype(scan)
        self.size = size = _chunk_size(scan)
        terms = 3 if dtype == torch.bfloat16 else 1
        self.terms = {"OUT_TERMS": 1 if out_dtype == dtype else terms, "TERMS": terms}
        self.count, self.sizes = batch * heads * -(-self.length // size), _heads(scan) | {"CHUNK": size}
        self.q, self.k = (_tiles(_for_tma(each), size, _key_block(scan)) for each in (scan.q, scan.k))
        self.squares = [
            tma_descriptor(scan.v.new_empty(self.count * each * size, size, dtype=dtype), [size, size])
            if each
            else None
            for each in (self.terms["OUT_TERMS"], 0 if scan.beta is None else terms)
        ]
        self.factors = scan.v.new_empty(self.count * _NUM_FACTORS, size, dtype=torch.float32)
        scan_prepare[(self.count,)](
            self.q, self.k, scan.gate, scan.beta, scan.rate, scan.gate_bias, *self.squares, self.factors,
            *_strides(scan.gate, scan.beta), self.length, **_gating(scan), **self.sizes, **self.terms,
            **_prepare_options(scan),
        )  # fmt: skip

    def walk(
        self, kernel: Any, values: Tensor, first: Tensor | None, last: Tensor | None, results: Tensor | None,
        states: Tensor | None, *more: Tensor | None,
    ) -> None:  # fmt: skip
        scan, size, (block_v, num_warps, stages) = self.scan, self.size, _walk_config(self.scan)
        kernel[_state_grid(scan, block_v)](
            self.q, self.k, _tiles(values, size, block_v), scan.skip, *self.squares,
            tma_descriptor(self.factors, [1, size]), self.factors, first, last, _tiles(results, size, block_v),
            _tiles(states, block_v, _key_block(scan)), *(_tiles(each, size, block_v) for each in more), self.length,
            **self.sizes, **self.terms, **_state_tiles(scan, block_v), STAGES=stages, num_warps=num_warps,
        )  # fmt: skip


def _step(scan: Scan, final: Tensor | None) -> Tensor:
    from ceiling_scout.kernels.ops.linear_scan.kernel import scan_step

    out = _allocate_step(*scan)
    scan_step[_state_grid(scan, _STEP_BLOCK_V)](
        *scan[:NUM_TENSORS], out, final, *_strides(*scan[:5], dims=(0, 2)), **_gating(scan), **_heads(scan),
        **_state_tiles(scan, _STEP_BLOCK_V), **pdl_options(supports_pdl(out.device)),
    )  # fmt: skip
    return out


def _allocate_forward(*args: Any) -> tuple[Tensor, Tensor]:
    scan = Scan(*args)
    return _allocate_step(*args), scan.v.new_empty(scan.state_shape, dtype=torch.float32)


def _launch_forward(*args: Any) -> tuple[Tensor, Tensor]:
    from ceiling_scout.kernels.ops.linear_scan.kernel import scan_forward

    scan = _dense(Scan(*args))
    final = scan.v.new_empty(scan.state_shape, dtype=torch.float32)
    if scan.v.shape[1] == 1 and scan.state is not None:
        return _step(scan, final), final
    out = _empty_for_tma(scan.v, scan.v.shape, scan.dtype)
    _Chunks(scan, scan.dtype).walk(scan_forward, _for_tma(scan.v), scan.state, final, out, None, None)
    return out.contiguous(), final


def _allocate_step(*args: Any) -> Tensor:
    scan = Scan(*args)
    return scan.v.new_empty(scan.v.shape, dtype=scan.dtype)


def _launch_step(*args: Any) -> Tensor:
    state: Any = Scan(*args).state
    scan = _dense(Scan(*args))
    out = _step(scan, scan.state)
    if scan.state is not state:
        state.copy_(scan.state)
    torch.autograd.graph.increment_version(state)
    return out


def _allocate_backward(grad_out: Tensor, grad_final: Tensor, *args: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in args[:NUM_TENSORS] if each is not None]


def _launch_backward(grad_out: Tensor, grad_final: Tensor, *args: Any) -> list[Tensor]:
    """The gradient of each tensor that was given. The forward pass keeps nothing, so its states are made again."""
    from ceiling_scout.kernels.ops.linear_scan.backward_kernel import scan_backward, scan_gradients
    from ceiling_scout.kernels.ops.linear_scan.kernel import scan_forward

    scan = _dense(Scan(*args))
    (_, k, v, gate, beta, rate, gate_bias, _, state), wide = scan[:9], torch.float32
    chunks, (block_v, num_warps, stages), dtype = _Chunks(scan, wide), _gradients_config(scan), _operand_dtype(scan)
    v, grad_out, key_dim, block_k = _for_tma(v), _for_tma(grad_out), k.shape[-1], _key_block(scan)
    states, grad_states = (_empty_for_tma(v, (chunks.count, v.shape[-1], 1, key_dim), wide) for _ in range(2))
    updates, grad_v = v if beta is None else _empty_for_tma(v, v.shape, wide), _empty_for_tma(v, v.shape, wide)
    grad_state = v.new_empty(scan.state_shape, dtype=torch.float32)
    grad_q, grad_k = (_empty_for_tma(v, (*gate.shape, key_dim), dtype) for _ in range(2))
    grad_gate, grad_weight, grad_skip = (v.new_empty(gate.shape, dtype=torch.float32) for _ in range(3))
    chunks.walk(scan_forward, v, state, None, None, states, None if beta is None else updates)
    chunks.walk(scan_backward, grad_out, grad_final.contiguous(), grad_state, grad_v, grad_states)
    scan_gradients[(chunks.count,)](
        chunks.q, chunks.k, *(_tiles(each, chunks.size, block_v) for each in (updates, grad_out, grad_v)),
        *(_tiles(each, block_v, block_k) for each in (states, grad_states)),
        *(_tiles(each, chunks.size, block_k) for each in (grad_q, grad_k)), gate, beta, rate, gate_bias,
        chunks.factors, grad_gate, grad_weight, grad_skip, *_strides(gate, beta), chunks.length,
        **_gating(scan), **chunks.sizes, VALUE_DIM=v.shape[-1], BLOCK_V=block_v, num_warps=num_warps,
        num_stages=stages,
    )  # fmt: skip
    if k.shape[2] != v.shape[2]:
        grad_q, grad_k = (each.unflatten(2, (k.shape[2], -1)).sum(3) for each in (grad_q, grad_k))
    per_head: Any = [None] * 3
    if rate is not None:
        grad_gate, grad_rate = _through_time_step(scan, grad_gate * rate + grad_weight, grad_gate)
        per_head = [each.sum((0, 1)) for each in (grad_rate, grad_gate, grad_skip)]
    grads = grad_q, grad_k, grad_v, grad_gate, grad_weight, *per_head, grad_state
    return [grad.to(given.dtype).contiguous() for grad, given in zip(grads, args, strict=False) if given is not None]


def _through_time_step(scan: Scan, grad_step: Tensor, grad_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's gradients of the gate and of the rate."""
    free = scan._replace(low=-torch.inf, high=torch.inf).time_step().contiguous()
    step = free.clamp(scan.low, scan.high)
    grad = torch.where(step == free, grad_step, 0)
    return grad * -torch.expm1(-free) if scan.softplus else grad, grad_decay * step


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor gate, Tensor? beta, Tensor? rate, Tensor? gate_bias, Tensor? skip, "
    "{} state, float scale, float? eps, bool softplus, float low, float high, ScalarType dtype"
)
forward_op = define_op(
    f"linear_scan({_ARGUMENTS.format('Tensor?')}) -> (Tensor, Tensor)", _launch_forward, _allocate_forward
)
step_op = define_op(f"linear_scan_step({_ARGUMENTS.format('Tensor(a!)')}) -> Tensor", _launch_step, _allocate_step)
backward_op = define_op(
    f"linear_scan_backward(Tensor grad_out, Tensor grad_final, {_ARGUMENTS.format('Tensor?')}) -> Tensor[]",
    _launch_backward,
    _allocate_backward,
)
