"""The launches of the scan's kernels, as `torch.ops`. Tiles follow from the sizes, so nothing is tuned at first use."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ceiling_scout.kernels.common.pdl import pdl_options, supports_pdl
from ceiling_scout.kernels.runtime.device import is_hopper, next_power_of_two
from ceiling_scout.kernels.runtime.library import define_op

NUM_TENSORS = 9  # the first fields of `Scan`
_NUM_FACTORS = 5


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


def _sizes(scan: Scan) -> dict[str, int]:
    heads, (groups, key_dim) = scan.v.shape[2], scan.k.shape[2:]
    return {
        "HEADS": heads,
        "GROUP": heads // groups,
        "KEY_DIM": key_dim,
        "BLOCK_K": max(16, next_power_of_two(key_dim)),
    }


def _walk_config(scan: Scan) -> Config:
    if _operand_dtype(scan) == torch.float32:
        return Config(16, 4, 1)
    return Config(64, 4, 2 if is_hopper(scan.v.device) else 1)


def _step_config(scan: Scan) -> Config:
    return Config(16, 4, 1)


def _gradients_config(scan: Scan) -> Config:
    return Config(16, 4, 1) if _operand_dtype(scan) == torch.float32 else Config(32, 8, 1)


def _dense(scan: Scan) -> Scan:
    rows = [each if each.stride(-1) == 1 else each.contiguous() for each in scan[:3]]
    small = [None if each is None else each.contiguous() for each in (scan.rate, scan.gate_bias, scan.skip, scan.state)]
    return Scan(*rows, scan.gate, scan.beta, *small, *scan[NUM_TENSORS:])  # type: ignore[arg-type, call-arg]


def _strides(*tensors: Tensor | None, dims: tuple[int, ...] = (0, 1, 2)) -> list[int]:
    return [0 if tensor is None else tensor.stride(dim) for tensor in tensors for dim in dims]


def _gating(scan: Scan) -> dict[str, Any]:
    numbers = {"scale": scan.scale, "eps": scan.eps or 0.0, "low": scan.low, "high": scan.high}
    return numbers | {"NORMALIZE": scan.eps is not None, "SOFTPLUS": scan.softplus}


class _Chunks:
    """One call's chunks, with what `scan_prepare` makes for each."""

    def __init__(self, scan: Scan) -> None:
        from ceiling_scout.kernels.ops.linear_scan.kernel import scan_prepare

        self.scan, (batch, self.length, heads, _), dtype = scan, scan.v.shape, _operand_dtype(scan)
        size = 64 if dtype == torch.bfloat16 else 16  # with no tensor cores, small chunks do the least work
        self.count, self.sizes = batch * heads * -(-self.length // size), _sizes(scan) | {"CHUNK": size}
        self.scores = scan.v.new_empty(self.count, size, size, dtype=dtype)
        self.inverses = None if scan.beta is None else torch.empty_like(self.scores)
        self.factors = scan.v.new_empty(self.count, _NUM_FACTORS, size, dtype=torch.float32)
        scan_prepare[(self.count,)](
            scan.q, scan.k, scan.gate, scan.beta, scan.rate, scan.gate_bias, self.scores, self.inverses, self.factors,
            *_strides(scan.q, scan.k, scan.gate, scan.beta), self.length, **_gating(scan), **self.sizes, num_warps=4,
        )  # fmt: skip

    def walk(self, kernel: Any, values: Tensor, tensors: list[Tensor | None], strided: list[Tensor]) -> None:
        scan, (batch, _, heads, value_dim), config = self.scan, values.shape, _walk_config(self.scan)
        kernel[(batch * heads * -(-value_dim // config.block_v),)](
            scan.q, scan.k, values, scan.skip, self.scores, self.inverses, self.factors, *tensors,
            *_strides(scan.q, scan.k, *strided), self.length, **self.sizes, VALUE_DIM=value_dim,
            BLOCK_V=config.block_v, KEY_MAJOR=scan.beta is None, STAGES=config.stages, num_warps=config.num_warps,
        )  # fmt: skip


def _step(scan: Scan, out: Tensor, final: Tensor) -> None:
    from ceiling_scout.kernels.ops.linear_scan.kernel import scan_step

    (batch, _, heads, value_dim), config = scan.v.shape, _step_config(scan)
    scan_step[(batch * heads * -(-value_dim // config.block_v),)](
        *scan[:NUM_TENSORS], out, final, *_strides(*scan[:5], dims=(0, 2)), **_gating(scan), **_sizes(scan),
        VALUE_DIM=value_dim, BLOCK_V=config.block_v, KEY_MAJOR=scan.beta is None, num_warps=config.num_warps,
        **pdl_options(supports_pdl(out.device)),
    )  # fmt: skip


def _allocate_forward(*args: Any) -> tuple[Tensor, Tensor]:
    scan = Scan(*args)
    return _allocate_step(*args), scan.v.new_empty(scan.state_shape, dtype=torch.float32)


def _launch_forward(*args: Any) -> tuple[Tensor, Tensor]:
    from ceiling_scout.kernels.ops.linear_scan.kernel import scan_forward

    scan, (out, final) = _dense(Scan(*args)), _allocate_forward(*args)
    if scan.v.shape[1] == 1 and scan.state is not None:
        _step(scan, out, final)
    else:
        _Chunks(scan).walk(scan_forward, scan.v, [scan.state, out, final, None, None], [scan.v])
    return out, final


def _allocate_step(*args: Any) -> Tensor:
    scan = Scan(*args)
    return scan.v.new_empty(scan.v.shape, dtype=scan.dtype)


def _launch_step(*args: Any) -> Tensor:
    state: Any = Scan(*args).state
    scan, out = _dense(Scan(*args)), _allocate_step(*args)
    _step(scan, out, scan.state)  # type: ignore[arg-type]
    if scan.state is not state:
        state.copy_(scan.state)
    torch.autograd.graph.increment_version(state)
    return out


def _allocate_backward(grad_out: Tensor, grad_final: Tensor | None, *args: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in args[:NUM_TENSORS] if each is not None]


def _launch_backward(grad_out: Tensor, grad_final: Tensor | None, *args: Any) -> list[Tensor]:
    """The gradient of each tensor that was given. The forward pass keeps nothing, so its states are made again."""
    from ceiling_scout.kernels.ops.linear_scan.backward_kernel import scan_backward, scan_gradients
    from ceiling_scout.kernels.ops.linear_scan.kernel import scan_forward

    scan = _dense(Scan(*args))
    q, k, v, gate, beta, rate, gate_bias, _, state = scan[:9]
    chunks, config, dtype = _Chunks(scan), _gradients_config(scan), _operand_dtype(scan)
    grad_out, grad_final = grad_out.contiguous(), None if grad_final is None else grad_final.contiguous()
    states, grad_states = (v.new_empty(chunks.count, v.shape[-1], k.shape[-1], dtype=dtype) for _ in range(2))
    updates, solved = (None if beta is None else v.new_empty(v.shape, dtype=dtype) for _ in range(2))
    grad_v, grad_state = v.new_empty(v.shape), v.new_empty(scan.state_shape, dtype=torch.float32)
    grad_q, grad_k = (v.new_empty(*gate.shape, k.shape[-1], dtype=dtype) for _ in range(2))
    grad_gate, grad_weight, grad_skip = (v.new_empty(gate.shape, dtype=torch.float32) for _ in range(3))
    chunks.walk(scan_forward, v, [state, None, None, states, updates], [v])
    chunks.walk(scan_backward, grad_out, [grad_final, grad_v, grad_state, grad_states, solved], [])
    scan_gradients[(chunks.count,)](
        q, k, v, gate, rate, gate_bias, chunks.factors, grad_out, states, grad_states, updates, solved,
        grad_q, grad_k, grad_gate, grad_weight, grad_skip, *_strides(q, k, v, gate), chunks.length,
        **_gating(scan), **chunks.sizes, VALUE_DIM=v.shape[-1], BLOCK_V=config.block_v,
        num_warps=config.num_warps, num_stages=config.stages,
    )  # fmt: skip
    if k.shape[2] != v.shape[2]:
        grad_q, grad_k = (each.unflatten(2, (k.shape[2], -1)).sum(3) for each in (grad_q, grad_k))
    per_head: Any = [None] * 3
    if rate is not None:
        grad_gate, grad_rate = _through_time_step(scan, grad_gate * rate + grad_weight, grad_gate)
        per_head = [each.sum((0, 1)) for each in (grad_rate, grad_gate, grad_skip)]
    grads = grad_q, grad_k, grad_v, grad_gate, grad_weight, *per_head, grad_state
    return [grad.to(given.dtype) for grad, given in zip(grads, args, strict=False) if given is not None]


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
    f"linear_scan_backward(Tensor grad_out, Tensor? grad_final, {_ARGUMENTS.format('Tensor?')}) -> Tensor[]",
    _launch_backward,
    _allocate_backward,
)
