"""Launch a Triton kernel past the JIT's front end, which takes the host longer than the launch itself."""

import functools
import importlib
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from ceiling_scout.catalog import ALIGNMENT_BYTES
from ceiling_scout.compat import torch as private
from ceiling_scout.compat import triton

_Picker = Callable[[Sequence[Any]], Any]
_INT32 = 2**31

# By the kernel's id, since its hash takes a lock: which scalars are compiled in, which are sizes, and its binaries.
_kernels: dict[int, tuple[_Picker, _Picker, dict[Hashable, Callable[..., None]]]] = {}


# A module of kernels imports Triton, so ops load it late. An import statement would cost each call more than this.
kernels_in: Callable[[str], Any] = functools.cache(importlib.import_module)


def launch_kernel(
    kernel: Any, grid: tuple[int, int], tensors: Sequence[Tensor | None], *scalars: Any, **options: Any
) -> Callable[..., None] | None:
    """`kernel[grid](*tensors, *scalars, **options)`, on the current device, which all the tensors must be on.

    Every parameter is given by position. Those in `do_not_specialize` are sizes; any other scalar takes few values.
    Returns the binary, as `compat.triton.launcher_of` gives it, where there is one.
    """
    device = tensors[0].get_device()  # type: ignore[union-attr]
    if (known := _kernels.get(id(kernel))) is None:
        if device < 0 or not triton.is_tested():
            kernel[grid](*tensors, *scalars, **options)
            return None
        known = _kernels[id(kernel)] = (*_pickers(kernel, len(tensors), len(scalars)), {})
    constants, sizes, binaries = known
    addresses, dtypes, bits = [], [], 0
    for tensor in tensors:
        addresses.append(address := 0 if tensor is None else tensor.data_ptr())
        dtypes.append(None if tensor is None else tensor.dtype)
        bits |= address
    key = (device, constants(scalars), *dtypes, *options.items())
    if bits % ALIGNMENT_BYTES:
        key += (tuple(address % ALIGNMENT_BYTES == 0 for address in addresses),)
    is_usual = max(sizes((*scalars, 0))) < _INT32
    if binary := binaries.get(key) if is_usual else None:
        binary(*grid, private.current_raw_stream(device), *addresses, *scalars)
    elif (compiled := kernel[grid](*tensors, *scalars, **options)) and is_usual:
        binary = binaries[key] = triton.launcher_of(compiled)
    return binary


def _pickers(kernel: Any, tensors: int, scalars: int) -> tuple[_Picker, _Picker]:
    is_size = triton.unspecialized(kernel)[tensors:]
    assert len(is_size) == scalars
    constants, sizes = ([place for place, each in enumerate(is_size) if each == wanted] for wanted in (False, True))
    return operator.itemgetter(*constants), operator.itemgetter(*sizes, -1, -1)  # a tuple, even of no sizes
