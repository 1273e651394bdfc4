"""Writes the core as a graph of its own, on packed tokens. Its sizes are new symbols, unknown to Dynamo."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.weak import WeakIdKeyDictionary

from ceiling_scout.compat.torch import (
    ConstantSource,
    DimDynamic,
    FakeTensorMode,
    LazyGraphModule,
    ShapeEnv,
    enable_python_dispatcher,
)
from ceiling_scout.kernels.ops.varlen_attention.op import forward_op, op_settings
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import written_by
from ceiling_scout.optimizer.fx.fake_memo import FakeMemo
from ceiling_scout.optimizer.padding.flat_graph import with_checkpoints_restored
from ceiling_scout.optimizer.padding.masks import Band, Mask
from ceiling_scout.optimizer.padding.partition import Input, Partition, Unpackable
from ceiling_scout.optimizer.padding.sdpa import arguments_of
from ceiling_scout.optimizer.padding.subgraphs import in_order_with_modes, is_mode_switch
from ceiling_scout.optimizer.padding.tokenwise import packed_shape, sizes_of

_KEPT_META = ("nn_module_stack", "source_fn_stack", "stack_trace", "canonical", "checkpoint")
# Working out the examples takes seconds, so the trials of a search share them. By an example of the traced graph.
_WRITTEN = WeakIdKeyDictionary()


def core_graph(cut: Partition, outputs: list[Node], bands: dict[Mask, Band], args: Sequence[Tensor]) -> GraphModule:
    """`args` are real ones: the partition's inputs, `cu_seqlens`, and an empty tensor as long as `max_seqlen`.

    Call it in the modes that the graph was traced in.
    """
    written = _WRITTEN.setdefault(fx.example(next(iter(cut.masks))), {})
    key = cut.graph.code, tuple(bands.values()), any("checkpoint" in node.meta for node in cut.core)
    if key not in written:
        written[key] = _write(cut, outputs, bands, args)
    graph = fx.copy_of(written[key])
    for node, each in zip(graph.graph.find_nodes(op="placeholder"), cut.inputs, strict=False):
        if each.axes is None and (stored := fx.stored_tensor(each.node)) is not None:
            node.meta["stored"] = stored
    return graph


def _write(cut: Partition, outputs: list[Node], bands: dict[Mask, Band], args: Sequence[Tensor]) -> GraphModule:
    grad_enabled, writer = torch.is_grad_enabled(), _Writer(cut, bands)
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled), enable_python_dispatcher():
        writer.add_inputs(args)
        open_autocasts: list[torch.autocast] = []
        try:
            for node in in_order_with_modes(cut.graph.graph, cut.core, grad_enabled):
                entered = writer.add(node)
                if is_mode_switch(node) and node.all_input_nodes:
                    open_autocasts.pop()
                elif isinstance(entered, torch.autocast):
                    open_autocasts.append(entered)
        finally:
            for autocast in reversed(open_autocasts):
                autocast.__exit__(None, None, None)
    writer.check_writes()
    writer.graph.output(tuple(writer.copies[node] for node in outputs))
    return with_checkpoints_restored(LazyGraphModule({}, writer.graph))


class _Writer:
    def __init__(self, cut: Partition, bands: dict[Mask, Band]) -> None:
        self.graph, self.copies = Graph(), dict[Node, Node]()
        self._cut, self._bands = cut, bands
        self._inputs: dict[Input, Node] = {}
        self._meta: dict[str, Any] = {}  # of the node being written
        self._values: dict[Node, Any] = {}
        self._shapes, self._memo = ShapeEnv(), FakeMemo()
        self._mode = FakeTensorMode(shape_env=self._shapes)
        self._mode.cache_enabled = False  # the memo is quicker

    def add_inputs(self, args: Sequence[Tensor]) -> None:
        *given, cu_seqlens, longest = args
        pairs = list(zip(self._cut.inputs, given, strict=True))
        self._tokens = self._symbol("tokens", next(real.shape[each.axes.length] for each, real in pairs if each.axes))
        for each, real in pairs:
            shape = packed_shape(each.node, each.axes, self._tokens) if each.axes else None
            self._inputs[each] = self._input(each.node.name, real, shape)
        self._cu_seqlens = self._input("cu_seqlens", cu_seqlens, (self._symbol("sequences", len(cu_seqlens)),))
        self._longest = self._input("longest", longest, (self._symbol("max_seqlen", len(longest)), 0))

    def add(self, node: Node) -> Any:
        self._meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        if is_mode_switch(node):
            self.copies[node] = self._call(node.target, *map_arg(node.args, self.copies.__getitem__))
            self.copies[node].meta.pop("example_value")
            return self._values[self.copies[node]]
        call = self._cut.core[node]
        args, kwargs = map_arg((call.args, call.kwargs), lambda operand: self._operand(node, operand))
        if node in self._cut.masks:
            self.copies[node] = self._attention(node, *args)
        else:
            self.copies[node] = self._call(call.target, *args, **kwargs)
        expected = list(packed_shape(node, call.axes, self._tokens.node.expr)) if call.axes else sizes_of(node)
        dtypes = {getattr(fx.example(each), "dtype", None) for each in (node, self.copies[node])}
        if sizes_of(self.copies[node]) != expected or len(dtypes) > 1 or self._tokens.node.expr.is_number:
            raise Unpackable(f"{node.name} changes its size or dtype when packed")
        return None

    def check_writes(self) -> None:
        """With a batch of 1, a call that copied may return a view."""
        for node in self._cut.core:
            for written in written_by(node):
                padded, packed = fx.example(written), fx.example(self.copies[written])
                for other in self._cut.core:
                    if fx.share_memory(fx.example(other), padded) != fx.share_memory(
                        fx.example(self.copies[other]), packed
                    ):
                        raise Unpackable(f"{node.name} would write to other tensors when packed")

    def _operand(self, user: Node, node: Node) -> Node:
        if node in self._cut.core:
            return self.copies[node]
        target = self._cut.targets.get(user)
        return self._inputs[
            target if target and target.node is node else Input(node, self._cut.core[user].operands[node])
        ]

    def _attention(self, node: Node, *operands: Node) -> Node:
        given, dtype, rows = arguments_of(node), fx.example(node).dtype, []
        for each in operands:
            each = each if fx.example(each).dtype == dtype else self._call("to", each, dtype)
            rows.append(self._call("transpose", self._call("squeeze", each, 0), 0, 1))
        size, value_size = sizes_of(rows[0])[-1], sizes_of(rows[2])[-1]
        if value_size < size:  # the kernels take one head size
            rows[2] = self._call(F.pad, rows[2], (0, size - value_size))
        settings = op_settings(self._bands[self._cut.masks[node]], given["dropout_p"], given["scale"], size)
        max_seqlen = self._call("size", self._longest, 0)
        results = self._call(forward_op(given["dropout_p"]), *rows, self._cu_seqlens, max_seqlen, *settings)
        out = self._call(operator.getitem, results, 0)
        if value_size < size:
            out = self._call("contiguous", self._call(operator.getitem, out, (..., slice(value_size))))
        return self._call("transpose", self._call("unsqueeze", out, 0), 1, 2)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        values, options = map_arg((args, kwargs), self._values.__getitem__)
        with self._mode:
            function = getattr(Tensor, target) if isinstance(target, str) else target
            value = self._memo(target, values, options, lambda: function(*values, **options))
        node = self.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
        node.meta = self._meta | {"example_value": value}
        self._values[node] = value
        return node

    def _input(self, name: str, real: Tensor, shape: Sequence[Any] | None) -> Node:
        node = self.graph.placeholder(name)
        node.target = node.name  # a value may be packed in two ways
        value: Tensor
        if shape is None:
            value = self._mode.from_tensor(real, static_shapes=True)
        else:
            with self._mode:
                value = torch.empty(shape, dtype=real.dtype, device=real.device, requires_grad=real.requires_grad)
        node.meta["example_value"] = self._values[node] = value
        return node

    def _symbol(self, name: str, size: int) -> Any:
        source = ConstantSource(name)
        symbol = self._shapes.create_symbol(size, source, dynamic_dim=DimDynamic.DYNAMIC)
        return self._shapes.create_symintnode(symbol, hint=size, source=source)
