"""Test a guess of what a function is: on small random tensors it must agree with our reference."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ceiling_scout.compat.torch import FakeTensorMode, tree_leaves, unset_fake_temporarily
from ceiling_scout.optimizer.fx.layout import memory_order
from ceiling_scout.optimizer.fx.probe import probing
from ceiling_scout.optimizer.patterns.recurrences import Guess, Match, call_now

MAX_CHUNK = 512  # any integer may be a chunk's size, which a probe must pass to see what happens between chunks
TOLERANCE = 1e-4  # of a float32 scan against float64
# What acts only on some values could act on none of a probe's.
_NOT_SMOOTH = re.compile(
    r"_*(clamp|clip|a?max|a?min|fmax|fmin|nan|(leaky_)?relu|hard|thresh|round|floor|ceil|trunc|sign|sort|topk|rand"
    r"|abs|[cp]?elu|copysign|cumm|renorm|f?mod|remainder|frac|dropout|item|tolist|numpy|bool__|float__|int__)"
)


class _Watch(TorchFunctionMode):
    """Stops at an op that is not smooth. One clamp of the time step may pass, and its bounds are noted."""

    def __init__(self, probes: Mapping[str, Tensor]) -> None:
        super().__init__()
        step = probes["dt"] + probes.get("dt_bias", 0) if "dt" in probes else None
        self._steps, self.limits = [] if step is None else [step, F.softplus(step)], (-math.inf, math.inf)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        on_floats = any(isinstance(each, Tensor) and each.is_floating_point() for each in tree_leaves((args, kwargs)))
        if name in ("clamp", "clip") and any(_agree(args[0], step) for step in self._steps):
            given = dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
            bounds = {key: float(bound) for key, bound in given.items() if bound is not None}
            self._steps, self.limits = [], (bounds.get("min", -math.inf), bounds.get("max", math.inf))
        elif on_floats and _NOT_SMOOTH.match(name):
            raise ValueError(name)
        result = func(*args, **kwargs)
        is_discrete = isinstance(result, Tensor) and not result.is_floating_point()
        if on_floats and is_discrete and not name.startswith("new_") and not name.endswith("_like"):
            raise ValueError(name)
        return result


def _probes(guess: Guess, length: int, random: Callable[..., Tensor]) -> dict[str, Tensor]:
    """Decays from next to none to next to all, and some keys so short that the norm's epsilon shows."""
    sizes, probes = dict(guess.sizes), {}
    sizes["l"] = sizes["l"] or length
    for role, _ in guess.names:
        dims = guess.form.roles[role]
        value = random(*(1 if dim.isupper() else sizes[dim] for dim in dims))
        if role in ("A", "g"):
            value = -(2 * value - 2).exp()
        elif role == "beta":
            value = value.sigmoid()
        elif role in ("dt", "dt_bias"):
            value = value.abs()
        elif role in ("q", "k"):
            value = value / 4
            value[0, :, 0] /= 500
        probes[role] = value.expand([sizes[dim] for dim in dims.lower()])
    return probes


@functools.lru_cache(maxsize=1024)
def confirmed(function: FunctionType, constants: tuple[tuple[str, Any], ...], guess: Guess, used: Any) -> Match | None:
    """The last argument is whatever else the function's result depends on."""
    if (chunk := _largest_integer((32, function, constants, used))) > MAX_CHUNK:
        return None
    with probing() as random, torch.random.fork_rng([]), torch.device("cpu"):
        before = _probes(guess, chunk + 9, random)
        after = {role: each.clone() for role, each in before.items()}
        try:
            with _Watch(before) as watch:
                result = function(**{name: after[role] for role, name in guess.names}, **dict(constants))
        except Exception:  # the roles are wrong, or it is some other function
            return None
        found = [each for each in (result if type(result) is tuple else [result]) if each is not None]
        written = [role for role in before if not torch.equal(before[role], after[role])]
        if written not in ([], ["state"]) or not found or not all(isinstance(each, Tensor) for each in found):
            return None
        if {"weight", "state"} <= before.keys() and not written:
            return None
        for option in (True, False):
            match = Match(guess.form, option, watch.limits, bool(written))
            wide = {role: each.double() for role, each in before.items()}
            expected = guess.form.lower(call_now, wide, match, torch.float64)
            pairs = [*zip(found, expected, strict=False), *((after[role], wide[role]) for role in written)]
            if len(found) <= len(expected) and all(itertools.starmap(_agree, pairs)):
                return match
    return None


def _largest_integer(value: Any) -> int:
    if isinstance(value, FunctionType):
        value = value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).values()
    elif isinstance(value, CodeType):
        value = value.co_consts
    if type(value) is tuple:
        return max(map(_largest_integer, value), default=0)
    return abs(value) if type(value) is int else 0


def _agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= TOLERANCE * expected.norm())


class Gap(NamedTuple):
    """What was sliced off a result, such as a convolution's extra outputs."""

    dim: int
    size: int


class Kind(NamedTuple):
    dtype: torch.dtype
    order: tuple[int, ...]  # of the dimensions in memory, outermost first
    gap: Gap | None = None
    has_gaps_at_times: bool = False  # as where a scan cuts off what filled its last chunk. A trace cannot follow that

    @classmethod
    def of(cls, tensor: Tensor) -> "Kind":
        return cls(tensor.dtype, tuple(memory_order(tensor, range(tensor.ndim))))

    @classmethod
    def of_result(cls, tensor: Tensor) -> "Kind":
        kind = cls.of(tensor)
        wide = [dim for dim in kind.order if tensor.shape[dim] > 1 and tensor.stride(dim)]
        gaps = (
            Gap(dim, tensor.stride(outer) // tensor.stride(dim) - tensor.shape[dim])
            for outer, dim in itertools.pairwise(wide)
        )
        return kind._replace(gap=next((gap for gap in gaps if gap.size > 0), None))


@functools.lru_cache(maxsize=1024)
def result_kinds(
    function: FunctionType, constants: tuple[tuple[str, Any], ...], guess: Guess, kinds: tuple[Kind, ...],
    device: torch.device, used: Any, _: Any,
) -> tuple[tuple[Kind | None, ...], bool]:  # fmt: skip
    """For each of the function's results; and whether it returns a tuple. The last argument is autocast's state."""
    call = functools.partial(_kinds_at, functools.partial(function, **dict(constants)), guess, kinds, device)
    is_one_token = dict(guess.sizes)["l"] == 1
    # Longer than any chunk, and a multiple of none.
    length = 1 if is_one_token else int(sympy.nextprime(_largest_integer((2, function, constants, used))))
    found, is_tuple = call(length)
    for place, kind in enumerate(found):
        if kind and kind.gap and not is_one_token:
            filled = call(length + kind.gap.size)[0][place]
            found[place] = kind if filled and filled.gap else kind._replace(gap=None, has_gaps_at_times=True)
    return tuple(found), is_tuple


def _kinds_at(
    function: Callable[..., Any], guess: Guess, kinds: tuple[Kind, ...], device: torch.device, length: int
) -> tuple[list[Kind | None], bool]:
    sizes = dict(guess.sizes) | {"l": length}
    with unset_fake_temporarily(), FakeTensorMode(), torch.no_grad():
        tensors = {}
        for (role, name), kind in zip(guess.names, kinds, strict=True):
            shape = [sizes[dim] for dim in guess.form.roles[role].lower()]
            tensors[name] = torch.empty_permuted(shape, kind.order, dtype=kind.dtype, device=device)
        try:
            result = function(**tensors)
        except (RuntimeError, ValueError):  # a view that needs sizes of 1, as the real call has and a probe has not
            result = function(**{name: each.contiguous() for name, each in tensors.items()})
    results = result if (is_tuple := type(result) is tuple) else [result]
    return [None if each is None else Kind.of_result(each) for each in results], is_tuple
