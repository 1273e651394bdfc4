"""An embedding table's gradient in three launches, where torch takes about forty. It is the same on each run."""

import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.kernels.runtime.launcher import kernels_in, launch_kernel
from ceiling_scout.kernels.runtime.library import define_op

MAX_TOKENS = 2**14  # our sort compares every pair
MAX_CLASSES = 2**31 - 2
OWN, OTHERS, PIECE_COLUMNS, RUN_COLUMNS = 16, 256, 1024, 128  # of one program


def add_embedding_gradient(total: Tensor, ids: Tensor, grad: Tensor, padding: int) -> Tensor:
    """In place. `grad` has a row for each id. Those of the id `padding`, if it is not -1, are left out."""
    ids, rows = ids.reshape(-1), grad.reshape(-1, grad.shape[-1])
    fits = 0 < len(ids) <= MAX_TOKENS and len(total) <= MAX_CLASSES and total.is_contiguous()
    if fits and can_launch(total, rows):
        _op(total, ids.contiguous(), rows.contiguous(), padding)
        return total
    return reference(total, ids.long(), rows, padding)


def reference(total: Tensor, ids: Tensor, rows: Tensor, padding: int) -> Tensor:
    """Each class's rows are first summed at its first token, so that no result depends on the order of atomics."""
    count, tokens = len(ids), torch.arange(len(ids), device=ids.device)
    first = ids.new_full(total.shape[:1], count).scatter_reduce_(0, ids, tokens, "amin")
    if padding >= 0:
        first[padding].fill_(count)
    sums = torch.ops.aten.embedding_dense_backward(rows, first[ids], count + 1, count, False)
    return total.index_add_(0, ids, sums[:count])


def _launch(total: Tensor, ids: Tensor, rows: Tensor, padding: int) -> None:
    kernel, (tokens, width) = kernels_in("ceiling_scout.kernels.ops.embedding.kernel"), rows.shape
    chunks = -(-tokens // kernel.CHUNK.value)
    in_order, order = (ids.new_empty(tokens, dtype=torch.int32) for _ in range(2))
    partials = rows.new_empty((chunks, 2, width), dtype=torch.float32)
    launch_kernel(kernel.sort_by_rank, (-(-tokens // OWN), 1), (ids, in_order, order), tokens, OWN, OTHERS)
    for step, programs, block, tensors in (
        (kernel.sum_pieces, tokens, PIECE_COLUMNS, (rows, in_order, order, total, partials)),
        (kernel.sum_long_runs, chunks, RUN_COLUMNS, (in_order, total, partials)),
    ):
        launch_kernel(step, (programs, -(-width // block)), tensors, tokens, padding, width, block)


_op = define_op(
    "embedding_gradient(Tensor(a!) total, Tensor ids, Tensor rows, int padding) -> ()", _launch, lambda *_: None
)
