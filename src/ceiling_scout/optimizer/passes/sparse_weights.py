"""Skip the zeros of 16-bit weights that are sparse in blocks or 2:4, or that a pruning mask makes so.

A weight that learns is taken only through its mask: without one, its zeros have gradients and fill in at once.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.analysis.sparsity import our_blocks
from ceiling_scout.compat.torch import FOR_CACHED_WEIGHTS, require_symbols
from ceiling_scout.hardware.features import is_searchable
from ceiling_scout.kernels.ops.bsr_matmul import op as bsr
from ceiling_scout.kernels.ops.bsr_matmul.format import BLOCKS, block_mask, index_tables
from ceiling_scout.kernels.ops.sparse24_matmul import op as sparse24
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx import probe
from ceiling_scout.optimizer.fx.effects import can_keep_for_backward, no_side_effects_between
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.patterns.linear import Linear, as_layer, match_linear
from ceiling_scout.optimizer.remedy import Remedy
from ceiling_scout.optimizer.runtime.weight_cache import derive

MAX_DENSITY = 0.75  # no route pays with more of the values kept


class SparseWeights(Remedy):
    name = "sparse-weights"
    needs_gpu = True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self.by_format: Counter[str] = Counter()

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in list(graph.graph.nodes):
            linear = match_linear(node)
            if linear is None or (dtype := fx.example(node).dtype) not in (torch.bfloat16, torch.float16):
                continue
            factors = _stored_factors(linear.weight) if can_keep_for_backward(linear.x, node) else []
            fixed = [
                each for each in factors if not (fx.example(node).requires_grad and fx.example(each).requires_grad)
            ]
            if found := fixed and _sparse_route(linear, fixed, len(fixed) == len(factors), dtype):
                kernel, function, arguments = found
                with inserting_for(node):
                    substitute(node, fx.call(graph, function, *linear, dtype, *arguments))
                fx.remove([node])
                self.by_format[kernel] += 1

    def summary(self) -> str | None:
        return ", ".join(f"{count} GEMMs run as {kernel}" for kernel, count in self.by_format.items()) or None


def _stored_factors(weight: Node) -> list[Node]:
    """The weight itself, or the tensors that it is the elementwise product of. None may be written in the graph."""
    if fx.stored_tensor(weight) is not None:
        is_plain = type(fx.stored_tensor(weight)) in (Tensor, torch.nn.Parameter)
        return [weight] if is_plain and all(no_side_effects_between(user, user.next) for user in weight.users) else []
    if not all(no_side_effects_between(user, user.next) or user.op == "output" for user in weight.users):
        return []
    if fx.op_name(weight) in fx.CASTS:
        return _stored_factors(weight.all_input_nodes[0])
    operands = weight.all_input_nodes
    if fx.op_name(weight) != "mul" or len(operands) != 2:
        return []
    left, right = (_stored_factors(operand) for operand in operands)
    return left + right if left and right and fx.shape(left[0]) == fx.shape(right[0]) else []


def _sparse_route(
    linear: Linear, fixed: list[Node], is_whole: bool, dtype: torch.dtype
) -> tuple[str, Callable[..., Tensor], list[object]] | None:
    """`fixed` are the factors that do not learn; `is_whole` if that is all of them."""
    with probe.probing():
        nonzero = _nonzero([fx.stored_tensor(factor) for factor in fixed])
        if any(side % 8 for side in nonzero.shape) or not 0 < nonzero.count_nonzero() <= MAX_DENSITY * nonzero.numel():
            return None
        block = min(BLOCKS, key=lambda block: _share_of_dense_time(block_mask(nonzero, block), block))
    if found := derive(_BlockTables(block), *fixed):
        return "bsr_matmul", bsr_linear, [block, *found]
    outputs, inputs = nonzero.T.shape if linear.transposed else nonzero.shape
    is_tuned = is_searchable(outputs, inputs, str(dtype).removeprefix("torch."))  # untuned, it gains nothing
    if is_whole and is_tuned and (found := derive(_Compressed(linear.transposed, dtype), *fixed)):
        return "sparse24_matmul", sparse24_linear, [*found]
    return None


def _nonzero(factors: list[Tensor | None]) -> Tensor:
    return reduce(torch.logical_and, (factor != 0 for factor in factors if factor is not None))


def _share_of_dense_time(kept: Tensor, block: int) -> float:
    return our_blocks(block, int(kept.count_nonzero()) / kept.numel()).time


@dataclass(frozen=True)
class _BlockTables:
    block: int

    def __call__(self, *factors: Tensor) -> tuple[Tensor, Tensor] | None:
        kept = block_mask(_nonzero(list(factors)), self.block)
        return index_tables(kept) if _share_of_dense_time(kept, self.block) < 1 else None


@dataclass(frozen=True)
class _Compressed:
    transposed: bool
    dtype: torch.dtype

    def __call__(self, *factors: Tensor) -> tuple[Tensor] | None:
        weight = reduce(torch.mul, factors).to(self.dtype)
        weight = weight.T if self.transposed else weight
        compressed = sparse24.compress(weight) if sparse24.is_two_four(weight) else None
        return None if compressed is None else (compressed,)


@graph_op
def bsr_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype, block: int, by_row: Tensor,
    by_column: Tensor,
) -> Tensor:  # fmt: skip
    x, weight, bias = as_layer(x, weight, bias, False, dtype)
    if not bsr.is_supported(x, weight, weight.shape):
        return torch.nn.functional.linear(x, weight.T if transposed else weight, bias)
    return bsr.bsr_matmul_unpacked(x, weight, bias, by_row, by_column, block, transposed)


@graph_op
def sparse24_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype, compressed: Tensor
) -> Tensor:
    x, weight, bias = as_layer(x, weight, bias, transposed, dtype)
    return sparse24.sparse24_matmul(x, sparse24.TwoFour(weight, compressed), bias)


require_symbols(*FOR_CACHED_WEIGHTS, "cslt_compress", "cslt_search", "cslt_sparse_mm")
REMEDY = SparseWeights
