"""Make Triton's interpreter fail on what a GPU might get wrong, and the interpreter alone would pass.

That is an access outside the launch's tensors, a race between programs, and a use of lanes that a load masked out.
"""

import gc

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

MANY = -1  # in place of a program's number, where several have read a value


class Region:
    """A tensor's memory from its first value to its last, and the program that last wrote or read at each byte."""

    def __init__(self, start, end):
        self.start, self.end = start, end
        self.writer, self.reader = np.zeros(end - start, np.int32), np.zeros(end - start, np.int32)


class Launch:
    def __init__(self, arguments):
        self.tensors = [leaf for leaf in map(_tensor_of, tree_leaves(arguments)) if leaf is not None]
        self.regions = _regions_of(self.tensors)
        self.synchronized = set()  # programs that have made an atomic access, and are trusted from then on

    def visit(self, addresses, size):
        """Each region that is touched, with the offsets in it."""
        if not addresses.size:
            return []
        found = self._find(addresses, size)
        if sum(len(offsets) for _, offsets in found) < len(addresses):
            self.regions += _regions_of(self._named_in_tables(), self.regions)
            found = self._find(addresses, size)
        assert sum(len(offsets) for _, offsets in found) == len(addresses), "an access outside the launch's tensors"
        return found

    def read(self, addresses, size, program):
        for region, offsets in self.visit(addresses, size):
            is_free = program in self.synchronized or _only(program, region.writer[offsets])
            assert is_free, "a race: one program reads what another writes"
            region.reader[offsets] = np.where(np.isin(region.reader[offsets], (0, program)), program, MANY)

    def write(self, addresses, size, program):
        for region, offsets in self.visit(addresses, size):
            is_free = _only(program, region.writer[offsets]) and _only(program, region.reader[offsets])
            assert is_free or program in self.synchronized, "a race: one program writes what another reads or writes"
            region.writer[offsets] = program

    def synchronize(self, addresses, size, program):
        self.visit(addresses, size)
        self.synchronized.add(program)

    def _find(self, addresses, size):
        low, high = int(addresses.min()), int(addresses.max())
        near = (region for region in self.regions if region.start <= high and low < region.end)
        return [(r, addresses[(addresses >= r.start) & (addresses + size <= r.end)] - r.start) for r in near]

    def _named_in_tables(self):
        numbers = {n for table in self.tensors if table.dtype == torch.int64 for n in table.flatten().tolist()}
        alive = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        return [each for each in alive if torch._C._has_storage(each) and _address(each) in numbers]


def _address(tensor):
    try:
        return tensor.data_ptr()
    except RuntimeError:  # a traced tensor has none
        return None


def _tensor_of(argument):
    inner = argument if torch.is_tensor(argument) else getattr(argument, "base", None)  # a descriptor's
    return inner if torch.is_tensor(inner) and inner.numel() else None


def _regions_of(tensors, known=()):
    spans = []
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, end = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
        if spans and start < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        elif not any(start < region.end and region.start < end for region in known):
            spans.append([start, end])
    return [Region(*span) for span in spans]


def _only(program, programs):
    return ((programs == 0) | (programs == program)).all()


def watch(patch):
    builder, launches = interpreter.interpreter_builder, []
    run, load, store = interpreter.GridExecutor.__call__, builder.create_masked_load, builder.create_masked_store
    update, swap = builder.create_atomic_rmw, builder.create_atomic_cas

    def program():
        return 1 + int(np.ravel_multi_index(builder.grid_idx, builder.grid_dim))

    def lanes(pointers, mask):
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        return pointers.data[np.broadcast_to(mask, pointers.data.shape).astype(bool)].astype(np.int64), size

    def watched_run(executor, *args, **kwargs):
        launches[:] = [Launch((args, kwargs))]
        try:
            return run(executor, *args, **kwargs)
        finally:
            launches.clear()

    def watched_load(pointers, mask, other, *options, **named):
        launches[0].read(*lanes(pointers, mask.data), program())
        result = load(pointers, mask, other, *options, **named)
        if other is None:  # a GPU leaves these lanes undefined
            junk = np.nan if result.data.dtype.kind == "f" else 99
            result.data[~np.broadcast_to(mask.data, result.data.shape).astype(bool)] = junk
        return result

    def watched_store(pointers, values, mask, *options):
        launches[0].write(*lanes(pointers, mask.data), program())
        return store(pointers, values, mask, *options)

    def watched_update(op, pointers, values, mask, *options):
        launches[0].synchronize(*lanes(pointers, mask.data), program())
        return update(op, pointers, values, mask, *options)

    def watched_swap(pointers, *rest):
        launches[0].synchronize(*lanes(pointers, True), program())
        return swap(pointers, *rest)

    patch.setattr(interpreter.GridExecutor, "__call__", watched_run)
    patch.setattr(builder, "create_masked_load", watched_load)
    patch.setattr(builder, "create_masked_store", watched_store)
    patch.setattr(builder, "create_atomic_rmw", watched_update)
    patch.setattr(builder, "create_atomic_cas", watched_swap)
