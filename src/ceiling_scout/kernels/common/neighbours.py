"""Read slices of one tensor as that tensor again, with no copy."""

from collections.abc import Sequence

from torch import Tensor


def rejoined(parts: Sequence[Tensor], dim: int) -> Tensor | None:
    """`torch.cat(parts, dim)` as a view, if they lie that way. Never for a compiler's tensors, which have no place."""
    first, offset = parts[0], 0
    if any(type(part) is not Tensor for part in parts):
        return None
    shape, strides = list(first.shape), first.stride()
    for part in parts:
        shape[dim] = part.shape[dim] if part.ndim == first.ndim else -1
        is_alike = (part.dtype, list(part.shape), part.stride()) == (first.dtype, shape, strides)
        is_next = part.storage_offset() == first.storage_offset() + offset * strides[dim]
        if not (is_alike and is_next and part.untyped_storage() is first.untyped_storage()):
            return None
        offset += part.shape[dim]
    shape[dim] = offset
    return first.as_strided(shape, strides)
