"""Which calls treat each token alone, and how they are made on packed tokens.

A packed tensor has the padded one's dimensions, with a batch of 1 and all the tokens along its length. Only the calls
listed here count. Tokens are followed from a result to its operands, never guessed from a size.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ceiling_scout.optimizer.fx import nodes as fx

ELEMENTWISE = fx.CASTS | fx.ARITHMETIC | fx.CURVES | {
    *("double", "bool", "long", "int", "clone", "detach", "dropout", "iadd", "isub", "imul", "itruediv", "rsub"),
    *("multiply", "divide", "true_divide", "subtract", "lerp", "abs", "sign", "exp", "expm1", "log", "log1p", "cos"),
    *("sin", "clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "nan_to_num", "where", "masked_fill"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "invert", "logical_not", "logical_and", "logical_or"),
    *("mish", "elu", "selu", "leaky_relu", "relu6", "hardswish", "hardtanh", "softplus", "logsigmoid", "log_sigmoid"),
}  # fmt: skip
FILLED_LIKE = frozenset({"zeros_like", "ones_like", "full_like"})
# The place of the argument that names the dimensions worked along, and its default.
ALONG: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("mean", "sum", "var", "std", "amax", "amin", "logsumexp", "softmax", "log_softmax"), (1, None)),
    **dict.fromkeys(("norm", "linalg_vector_norm", "repeat_interleave"), (2, None)),
    **dict.fromkeys(("split", "chunk"), (2, 0)),
    **{"normalize": (2, 1), "glu": (1, -1), "unbind": (1, 0), "topk": (2, -1)},
}
# Our ops that make each row from that row of their first few arguments.
_BY_ROW = {"stacked_experts": 3, "listed_experts": 3, "held_choices": 2}
RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"})
LOSS_PARAMETERS = {
    "input": None, "target": None, "weight": None, "size_average": None, "ignore_index": -100, "reduce": None,
    "reduction": "mean",
}  # fmt: skip


class Axes(NamedTuple):
    """A tensor's dimensions of tokens. `batch` is None if all rows share the tensor, or if it is `flat`."""

    batch: int | None
    length: int
    flat: bool = False  # `length` runs over one row after another

    @property
    def dims(self) -> tuple[int, ...]:
        return (self.length,) if self.batch is None else (self.batch, self.length)


class Call(NamedTuple):
    """A node as it is made on packed tokens. An operand without axes is the same for all tokens."""

    axes: Axes | None
    operands: dict[Node, Axes | None]
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _MixesTokens(Exception):
    pass


def sizes_of(node: Node) -> list[Any]:
    """As integers or SymPy expressions, which compare without a guard. For a tuple, those of its first tensor."""
    value = fx.example(node)
    value = value[0] if isinstance(value, tuple | list) and value else value
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return []
    sizes = (size if isinstance(size, int) else size.node.expr for size in value.shape)
    return [size if isinstance(size, int) or not size.is_number else int(size) for size in sizes]


def has_fixed_size(node: Node, axes: Axes | None) -> bool:
    """But for its tokens."""
    tokens = axes.dims if axes else ()
    return all(isinstance(size, int) for dim, size in enumerate(sizes_of(node)) if dim not in tokens)


def packed_shape(node: Node, axes: Axes, tokens: Any = -1) -> tuple[Any, ...]:
    sizes = enumerate(sizes_of(node))
    return tuple(tokens if dim == axes.length else 1 if dim == axes.batch else size for dim, size in sizes)


def index_by_dim(index: Any, ndim: int) -> list[Any] | None:
    """An index with its ellipsis written out; None if a part could span several dimensions."""
    parts = list(index) if isinstance(index, tuple) else [index]
    for part in parts:
        value = fx.example(part) if isinstance(part, Node) else part
        is_positions = isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32)
        if not (part is None or part is ... or type(value) in (int, torch.SymInt, slice) or is_positions):
            return None
    rest = [slice(None)] * (ndim - sum(part is not None and part is not ... for part in parts))
    place = parts.index(...) if ... in parts else len(parts)
    return [*parts[:place], *rest, *parts[place + 1 :]]


class TokenGrid(NamedTuple):
    """The sizes of the padded batch."""

    batch: Any
    length: Any

    def is_full(self, axes: Axes) -> bool:
        return axes.flat or axes.batch is not None or self.batch == 1

    def possible_axes(self, node: Node) -> Iterator[Axes]:
        sizes = sizes_of(node)
        rows = [None] if self.batch == 1 else [dim for dim, size in enumerate(sizes) if size == self.batch]
        for dim, size in enumerate(sizes):
            if size == self.length:
                yield from (Axes(row, dim) for row in rows if row != dim)
            elif size == self.batch * self.length:
                yield Axes(None, dim, flat=True)

    def packed_call(self, node: Node, axes: Axes) -> Call | None:
        """None unless each token of the result, at `axes`, is made from that token of the operands."""
        name = fx.called(node).rstrip("_")
        if "out" in node.kwargs or not node.args or not has_fixed_size(node, axes):
            return None
        try:
            target, args, kwargs = _packed_arguments(node, name, axes)
            sources: list[Node] = []
            map_arg((args, kwargs), sources.append)
            pairs = list(self._operands(node, name, axes, args, sources))
        except _MixesTokens:
            return None
        operands = dict.fromkeys(sources) | dict(pairs)
        is_consistent = all(operands[source] == at for source, at in pairs)
        are_tensors = all(isinstance(fx.example(source), Tensor | tuple | list) for source in operands)
        if is_consistent and are_tensors and all(has_fixed_size(*each) for each in operands.items()):
            return Call(axes, operands, target, args, kwargs)
        return None

    def _operands(
        self, node: Node, name: str, axes: Axes, args: tuple[Any, ...], sources: list[Node]
    ) -> Iterator[tuple[Node, Axes | None]]:
        ndim, first = len(sizes_of(node)), args[0]
        if name in ELEMENTWISE or name in FILLED_LIKE or name == "expand":
            if not isinstance(fx.example(node), Tensor):
                raise _MixesTokens
            yield from (_broadcast(source, axes, ndim) for source in sources)
        elif name in ("cat", "concat", "stack"):
            dim = args[1] if len(args) > 1 else node.kwargs.get("dim", node.kwargs.get("axis", 0))
            shift = int(name == "stack")
            if not isinstance(dim, int) or not isinstance(first, tuple | list):
                raise _MixesTokens
            if dim % ndim in axes.dims and (shift or len(first) > 1):
                raise _MixesTokens
            yield from (_traced(each, axes, lambda at: at - shift * (at > dim % ndim)) for each in first)
        elif not isinstance(first, Node):
            raise _MixesTokens
        elif name in ("addmm", "mm", "bmm", "matmul") and len(args) == 2 + (name == "addmm"):
            if name == "addmm":
                yield _broadcast(first, axes, ndim)
            yield from _factors(args[-2], args[-1], axes, ndim)
        elif rows := _rows_of(node, name):
            if ndim - 1 in axes.dims:
                raise _MixesTokens
            yield from (_traced(each, axes, lambda dim: dim) for each in rows)
        elif name in RESHAPES and fx.example(first).dtype == fx.example(node).dtype:
            yield first, self._before_reshape(sizes_of(first), sizes_of(node), axes)
        else:
            yield _traced(first, axes, _source_dims(node, name, axes, args).__getitem__)
            yield from ((other, None) for other in sources[1:])

    def _before_reshape(self, old: list[Any], new: list[Any], axes: Axes) -> Axes:
        """A dimension outlives a reshape if it has the same size, after as many elements."""

        def find(outer: Any, size: Any) -> int | None:
            return next((dim for dim, each in enumerate(old) if each == size and math.prod(old[:dim]) == outer), None)

        if axes.flat or axes.batch is not None:
            row_outer = math.prod(new[: axes.length if axes.batch is None else axes.batch])
            outer = row_outer * self.batch if axes.flat else math.prod(new[: axes.length])
            batch, length = find(row_outer, self.batch), find(outer, self.length)
            if batch is not None and length is not None:
                return Axes(batch, length)
            if outer == row_outer * self.batch and (dim := find(row_outer, self.batch * self.length)) is not None:
                return Axes(None, dim, flat=True)
        elif (length := find(math.prod(new[: axes.length]), self.length)) is not None:
            return Axes(None, length)
        raise _MixesTokens


def _packed_arguments(node: Node, name: str, axes: Axes) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The call with no size of the padded batch among its arguments."""
    first: Any = node.args[0]
    if name in RESHAPES - {"unsqueeze"} or name == "expand":
        return name if name in ("view", "expand") else "reshape", (first, packed_shape(node, axes)), {}
    if name == "getitem" and isinstance(fx.example(first), Tensor):
        index = index_by_dim(node.args[1], len(sizes_of(first)))
        if index is None or any(isinstance(part, Node) for part in index):
            raise _MixesTokens
        places = [place for place, part in enumerate(index) if not isinstance(part, int)]
        tokens = [places[dim] for dim in axes.dims]
        if any(index[place] is None or index[place].step is not None for place in tokens):
            raise _MixesTokens
        if any(index[place].start or index[place].stop is not None for place in tokens):  # yet it keeps their size
            return (
                operator.getitem,
                (first, tuple(slice(None) if at in tokens else part for at, part in enumerate(index))),
                {},
            )
    if name in ("cat", "concat") and isinstance(first, tuple | list):
        parts = [each for each in first if sizes_of(each) != [0] or fx.example(each).dtype != fx.example(node).dtype]
        return node.target, (parts, *node.args[1:]), dict(node.kwargs)  # a new KV cache starts with an empty tensor
    return node.target, node.args, dict(node.kwargs)


def _source_dims(node: Node, name: str, axes: Axes, args: tuple[Any, ...]) -> Sequence[int | None]:
    """For each dimension of the result, the one of the first operand that it follows index by index."""
    old, ndim = sizes_of(args[0]), len(sizes_of(node))
    dims: list[Any] = list(range(len(old)))
    if name == "getitem" and not isinstance(fx.example(args[0]), Tensor):
        if not isinstance(args[1], int):
            raise _MixesTokens
    elif name == "getitem":
        sources = iter(dims)
        pairs = [(part, None if part is None else next(sources)) for part in index_by_dim(args[1], len(old)) or ()]
        dims = [dim for part, dim in pairs if not isinstance(part, int)]
    elif name in ("transpose", "swapaxes") and len(args) == 3 and all(isinstance(dim, int) for dim in args[1:]):
        dims[args[1]], dims[args[2]] = dims[args[2]], dims[args[1]]
    elif name == "permute" and len(args) > 1:
        dims = [dims[dim] for dim in (args[1] if isinstance(args[1], tuple | list) else args[1:])]
    elif name == "linear":
        dims[-1] = None
    elif name == "embedding" and fx.is_lookup(node):
        dims.append(None)
    elif name in ("layer_norm", "rms_norm") and len(args) > 1 and isinstance(args[1], tuple | list):
        dims[len(old) - len(args[1]) :] = [None] * len(args[1])
    elif name == "pad" and len(args) > 1 and isinstance(args[1], tuple | list):
        dims[len(old) - len(args[1]) // 2 :] = [None] * (len(args[1]) // 2)
    elif name in ALONG:
        place, default = ALONG[name]
        along = args[place] if len(args) > place else node.kwargs.get("dim", node.kwargs.get("axis", default))
        along = along if isinstance(along, tuple | list) else [along]
        if not old or not along or not all(type(dim) is int for dim in along):
            raise _MixesTokens
        others = [None if dim in along or dim - len(old) in along else dim for dim in dims]
        dims = others if ndim == len(old) else [dim for dim in others if dim is not None]
    else:
        raise _MixesTokens
    new = sizes_of(node)
    if len(dims) != ndim or any(dims[dim] is None or old[dims[dim]] != new[dim] for dim in axes.dims):
        raise _MixesTokens
    return dims


def _rows_of(node: Node, name: str) -> Sequence[Any]:
    """For a call that works along the last dimension of several operands, those."""
    if fx.is_our_op(node):
        return node.args[: _BY_ROW.get(str(node.target).split(".")[1], 0)]
    if name == "gather" and len(node.args) == 3 and node.args[1] in (-1, len(sizes_of(node)) - 1):
        rows: Sequence[Any] = node.args[::2]
        return rows if sizes_of(rows[0])[:-1] == sizes_of(rows[1])[:-1] else ()
    if name == "scatter" and len(node.args) == 4 and not node.kwargs and node.args[1] in (-1, len(sizes_of(node)) - 1):
        rows = [each for each in node.args if isinstance(each, Node)]
        return rows if all(sizes_of(each)[:-1] == sizes_of(node)[:-1] for each in rows) else ()
    return ()


def _factors(left: Any, right: Any, axes: Axes, ndim: int) -> Iterator[tuple[Node, Axes | None]]:
    """Of a matmul: its rows follow the left one, its columns the right one, and the rest broadcasts."""
    for factor, summed in ((left, ndim - 1), (right, ndim - 2)):
        missing = ndim - len(sizes_of(factor))
        if len(sizes_of(factor)) < 2:
            raise _MixesTokens
        dims = [None if dim == summed or dim < missing else dim - missing for dim in range(ndim)]
        yield _traced(factor, axes, dims.__getitem__)


def _broadcast(source: Node, axes: Axes, ndim: int) -> tuple[Node, Axes | None]:
    missing = ndim - len(sizes_of(source))
    return _traced(source, axes, lambda dim: dim - missing if dim >= missing else None)


def _traced(source: Any, axes: Axes, source_dim: Callable[[int], int | None]) -> tuple[Node, Axes | None]:
    if not isinstance(source, Node):
        raise _MixesTokens
    sizes = sizes_of(source)
    batch, length = None if axes.batch is None else source_dim(axes.batch), source_dim(axes.length)
    if any(dim is not None and dim >= len(sizes) for dim in (batch, length)):
        raise _MixesTokens
    batch = None if batch is None or sizes[batch] == 1 else batch
    if batch is None and (length is None or sizes[length] == 1):
        return source, None
    if length is None:
        raise _MixesTokens
    return source, Axes(batch, length, axes.flat)
