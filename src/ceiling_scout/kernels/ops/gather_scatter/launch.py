"""Launch the reductions along edges. A weight is one value an edge, or a row of them with one for each head."""

from typing import NamedTuple

import torch
from torch import Tensor

from ceiling_scout.kernels.ops.gather_scatter.sort import SortedEdges, refuse_past_32_bits, sort_stably
from ceiling_scout.kernels.runtime.autotune import Autotuner
from ceiling_scout.kernels.runtime.device import as_contiguous, as_rows, next_power_of_two
from ceiling_scout.kernels.runtime.launcher import kernels_in, launch_kernel
from ceiling_scout.kernels.runtime.prepared import Launch

_KERNELS = "ceiling_scout.kernels.ops.gather_scatter.kernel"
# Up to here, looking through all the edges for each row should take the GPU less time than a sort takes the host.
MAX_SCANNED_EDGES, MAX_SCANNED_PAIRS = 2**14, 2**25


class Config(NamedTuple):
    block_e: int  # edges of each row that are loaded at once
    block_m: int
    block_n: int
    num_warps: int
    maxnreg: int


def _configs(columns: int, value_bytes: int, few_edges: bool) -> list[Config]:
    def config(edges: int, num_warps: int, slices: int = 1) -> Config:
        """A thread takes 16 bytes of the rows of `edges` edges."""
        narrowed = max(1, columns // slices)
        rows = max(1, num_warps * 512 // max(16, narrowed * value_bytes))
        return Config(edges, rows, narrowed, num_warps, 96 if edges > 4 else 64)

    tiles = [config(4, 2), config(4, 1, 2), config(2, 2) if few_edges else config(8, 1, 2)]
    return list(dict.fromkeys(tiles))


_TUNER = Autotuner("gather_scatter", _configs, __file__)


def reduce_rows(
    mode: str, table: Tensor, index: Tensor, key: Tensor, weight: Tensor | None, rows: int, dtype: torch.dtype,
    edges: SortedEdges | None, is_sorted: bool = False, own: Tensor | None = None, amax: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Rows of `table` at `index`, reduced by `key`. The kernels list the modes. `edges` are those two, if sorted."""
    kernel, table = kernels_in(_KERNELS), as_rows(table)
    count, (table_rows, width), heads = key.shape[0], table.shape, _heads(weight)
    columns, layout = _columns(table, width // heads), (table.stride(0), width, heads, mode)
    refuse_past_32_bits(count, rows, table_rows)
    own = as_contiguous(own)
    if edges is None:
        if scanned := scan(mode, table, count, rows, heads, dtype, is_sorted):
            return scanned(table, index.contiguous(), key.contiguous(), as_contiguous(weight), own, amax)
        edges = sort_stably(key, index, rows, is_sorted)
        if weight is not None and edges.order is not None:  # once, and not for each slice of the columns
            weight, edges = weight[edges.order], edges._replace(order=None)
    inputs = (table, edges.index, None if weight is None else edges.order, as_contiguous(weight), own, amax)

    chunks, narrow = -(-count // kernel.CHUNK.value), min(columns, 64)
    result, partials = (
        table.new_empty((rows, width), dtype=dtype),
        table.new_empty((chunks, width), dtype=torch.float32),
    )
    launch_kernel(
        kernel.reduce_chunks, (-(-chunks // kernel.GROUP.value), heads * -(-width // heads // narrow)),
        (*inputs, edges.key, partials), count, rows, table_rows, *layout, narrow, num_warps=8, **_budget(80),
    )  # fmt: skip

    def run(config: Config) -> None:
        launch_kernel(
            kernel.reduce_edges, (-(-rows // config.block_m), heads * -(-width // heads // config.block_n)),
            (*inputs, edges.bounds, partials, result), rows, table_rows, *layout, *config[:3],
            num_warps=config.num_warps, **_budget(config.maxnreg),
        )  # fmt: skip

    _TUNER.run(table.device, (columns, table.element_size(), count < 8 * rows), run)
    return result


def scan(
    mode: str, table: Tensor, count: int, rows: int, heads: int, dtype: torch.dtype, is_sorted: bool
) -> Launch | None:
    """For a small graph. It takes the table, index, key, weight, own and amax."""
    table_rows, width = table.shape
    columns = _columns(table, width // heads)
    slices = heads * -(-width // heads // columns)
    if count > MAX_SCANNED_EDGES or count * rows * slices > MAX_SCANNED_PAIRS:
        return None
    scalars = (count, table_rows, table.stride(0), width, heads, mode, is_sorted, columns)
    return Launch(kernels_in(_KERNELS).scan_edges, (rows, slices), scalars, (rows, width), dtype)


def weight_gradient(
    grad: Tensor, x: Tensor, source: Tensor, target: Tensor, weight: Tensor, amax: Tensor | None
) -> Tensor:
    grad, x, heads, result = as_rows(grad), as_rows(x), _heads(weight), weight.new_empty(weight.shape)
    columns = _columns(x, x.shape[1] // heads)
    block_e = min(256, 4096 // columns)
    launch_kernel(
        kernels_in(_KERNELS).weight_gradient, (-(-len(weight) // block_e), heads),
        (grad, x, source.contiguous(), target.contiguous(), weight.contiguous(), amax, result),
        len(weight), len(x), len(grad), grad.stride(0), x.stride(0), x.shape[1], heads, block_e, columns,
    )  # fmt: skip
    return result


def _heads(weight: Tensor | None) -> int:
    return 1 if weight is None or weight.ndim == 1 else weight.shape[1]


def _columns(table: Tensor, head_dim: int) -> int:
    """As many as one warp reads at once."""
    return min(next_power_of_two(head_dim), 512 // table.element_size())


def _budget(maxnreg: int) -> dict[str, int]:
    """Given no budget of registers, ptxas saves them by fetching one row at a time."""
    return {} if torch.version.hip else {"maxnreg": maxnreg}
