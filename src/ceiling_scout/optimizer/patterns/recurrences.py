"""The forms in which models write a Mamba-2 scan, a gated delta rule or a causal convolution, and our op for each.

The shapes of a call's tensors suggest a role for each. `call_probes` then tests that guess.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ceiling_scout.catalog import CAUSAL_CONV, LINEAR_SCAN
from ceiling_scout.kernels.ops.causal_conv.op import causal_conv
from ceiling_scout.kernels.ops.linear_scan.launch import Scan
from ceiling_scout.kernels.ops.linear_scan.op import run_scan
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.ops import graph_op

Call = Callable[..., Any]  # makes a call, at once or as a node: (target, *args)
Operands = Mapping[str, Any]  # by role

L2NORM_EPS = 1e-6
_PROBE_SIZES = {"b": 2, "h": 4, "g": 2, "p": 6, "n": 5, "c": 7}


@graph_op
def scan(
    state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor | None, rate: Tensor | None,
    gate_bias: Tensor | None, skip: Tensor | None, scale: float, eps: float | None, softplus: bool, low: float,
    high: float, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return run_scan(Scan(q, k, v, gate, beta, rate, gate_bias, skip, state, scale, eps, softplus, low, high, dtype))


@graph_op
def scan_(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor | None, rate: Tensor | None,
    gate_bias: Tensor | None, skip: Tensor | None, scale: float, eps: float | None, softplus: bool, low: float,
    high: float, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    given = Scan(q, k, v, gate, beta, rate, gate_bias, skip, state, scale, eps, softplus, low, high, dtype)
    return run_scan(given, in_place=True)[0]


@graph_op
def short_conv(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    return causal_conv(x, weight, bias, silu=silu)


@graph_op
def short_conv_(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    return causal_conv(x, weight, bias, state, silu=silu)


def _scan(call: Call, writes: bool, *args: Any) -> list[Any]:
    result = call(scan_ if writes else scan, *args)
    return [result] if writes else [call(operator.getitem, result, index) for index in range(2)]


def _mamba2(call: Call, given: Operands, match: "Match", dtype: torch.dtype) -> list[Any]:
    tensors = [given.get(role) for role in ("state", "C", "B", "x", "dt", "beta", "A", "dt_bias", "D")]
    return _scan(call, match.writes, *tensors, 1.0, None, match.option, *match.limits, dtype)


def _mamba2_step(call: Call, given: Operands, match: "Match", dtype: torch.dtype) -> list[Any]:
    """One token with no dimension for it, and each head's numbers broadcast to the state's shape."""
    operands = {}
    for role, tensor in given.items():
        for _ in filter(str.isupper, match.form.roles[role]):
            tensor = call("select", tensor, -1, 0)
        operands[role] = call("unsqueeze", tensor, 1) if role in ("x", "dt", "B", "C") else tensor
    out, *state = _mamba2(call, operands, match, dtype)
    return [call("squeeze", out, 1), *state]


def _delta_rule(call: Call, given: Operands, match: "Match", dtype: torch.dtype) -> list[Any]:
    tensors = [given.get(role) for role in ("state", "q", "k", "v", "g", "beta")]
    shape = (given["q"] if isinstance(given["q"], Tensor) else fx.example(given["q"])).shape
    scale, eps = int(shape[-1]) ** -0.5, L2NORM_EPS if match.option else None
    return _scan(call, match.writes, *tensors, None, None, None, scale, eps, False, 0.0, 0.0, dtype)


def _conv(call: Call, given: Operands, match: "Match", dtype: torch.dtype) -> list[Any]:
    operands = given["x"], given["weight"], given.get("bias"), match.option
    return [call(short_conv_, given["state"], *operands) if "state" in given else call(short_conv, *operands)]


@dataclass(frozen=True, eq=False)
class Form:
    """A letter is a dimension: batch, length, heads, groups, head size p, state size n, channels, taps w, kept s.

    Along a capital one the tensor is broadcast. `lower` gives the output, and the last state unless that is written.
    """

    name: str
    remedy: str | None
    roles: dict[str, str]
    optional: tuple[str, ...]
    lower: Callable[[Call, Operands, "Match", torch.dtype], list[Any]]


_PER_HEAD = ("D", "dt_bias")
FORMS = (
    Form(
        "mamba2_scan", LINEAR_SCAN.remedy,
        {"x": "blhp", "dt": "blh", "A": "h", "B": "blgn", "C": "blgn", "D": "h", "dt_bias": "h", "state": "bhpn"},
        (*_PER_HEAD, "state"), _mamba2,
    ),
    Form(
        "mamba2_step", LINEAR_SCAN.remedy,
        {"state": "bhpn", "x": "bhp", "dt": "bhP", "A": "hPN", "B": "bgn", "C": "bgn", "D": "hP", "dt_bias": "hP"},
        _PER_HEAD, _mamba2_step,
    ),
    Form(
        "delta_rule", LINEAR_SCAN.remedy,
        {"q": "blgn", "k": "blgn", "v": "blhp", "g": "blh", "beta": "blh", "state": "bhnp"}, ("state",), _delta_rule,
    ),
    Form(
        "causal_conv", CAUSAL_CONV.remedy,
        {"x": "bcl", "state": "bcs", "weight": "cw", "bias": "c"}, ("state", "bias"), _conv,
    ),
)  # fmt: skip


@dataclass(frozen=True)
class Guess:
    """A role for each tensor of a call."""

    form: Form
    names: tuple[tuple[str, str], ...]  # each role, and the parameter that has it
    sizes: tuple[tuple[str, int], ...]  # to probe with; a length of 0 stands for any


@dataclass(frozen=True)
class Match:
    form: Form
    option: bool  # softplus on the time step, unit length for q and k, or SiLU
    limits: tuple[float, float]  # of the time step
    writes: bool  # to the state


def guesses(tensors: Mapping[str, Tensor]) -> Iterator[Guess]:
    """Those that the shapes allow and our kernels take, the arguments' own order first."""
    for form in FORMS:
        if len(form.roles) - len(form.optional) <= len(tensors) <= len(form.roles):
            for names, sizes in _assignments(form, list(tensors.items()), {}, {}):
                is_ours = LINEAR_SCAN.accepts(width=sizes.get("n")) and CAUSAL_CONV.accepts(width=sizes.get("w"))
                if is_ours and all(sizes.values()) and sizes.get("h", 1) % sizes.get("g", 1) == 0:
                    small = {dim: _PROBE_SIZES.get(dim, size) for dim, size in sizes.items()}
                    small |= {"g": small["h"]} if sizes.get("g", 0) == sizes.get("h") else {}
                    small |= {"l": int(sizes.get("l", 1) == 1)}
                    yield Guess(form, tuple(names.items()), tuple(small.items()))


def _assignments(
    form: Form, waiting: list[tuple[str, Tensor]], names: dict[str, str], sizes: dict[str, int]
) -> Iterator[tuple[dict[str, str], dict[str, int]]]:
    if not waiting:
        yield from [(names, sizes)] if form.roles.keys() <= {*names, *form.optional} else []
        return
    (name, tensor), *rest = waiting
    shape = list(map(fx.size_hint, tensor.shape))
    for role, dims in form.roles.items():
        if role not in names and len(dims) == len(shape):
            own = dict(zip(dims.lower(), shape, strict=True))
            broadcast = (index for index, dim in enumerate(dims) if dim.isupper() and shape[index] > 1)
            if own | sizes == sizes | own and all(fx.size_hint(tensor.stride(index)) == 0 for index in broadcast):
                yield from _assignments(form, rest, names | {role: name}, sizes | own)


def call_now(target: Callable[..., Any] | str, *args: Any) -> Any:
    return (getattr(Tensor, target) if isinstance(target, str) else target)(*args)
