"""The calls of `scaled_dot_product_attention` in a graph."""

from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import is_ever_written, stops_gradients

_PARAMETERS = {
    "query": None, "key": None, "value": None, "attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None,
    "enable_gqa": False,
}  # fmt: skip


def attention_calls(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention))


def arguments_of(attention: Node) -> dict[str, Any]:
    return fx.named_arguments(attention, _PARAMETERS)


def trains_only_its_mask(result: Node, *operands: Node) -> bool:
    """The library's fused kernel then saves no log-sum-exp, and its backward pass reads a null pointer."""
    return fx.example(result).requires_grad and not any(fx.example(each).requires_grad for each in operands)


def grouped_heads(attention: Node) -> tuple[Node, Node] | None:
    """The keys and values before each of their heads was repeated for a group of query heads."""
    given = arguments_of(attention)
    key, value = _before_repeat(given["key"]), _before_repeat(given["value"])
    if not (key and value) or fx.shape(key)[:3] != fx.shape(value)[:3] or any(map(is_ever_written, (key, value))):
        return None
    is_cut_off = stops_gradients(key, given["key"], attention) or stops_gradients(value, given["value"], attention)
    return None if is_cut_off else (key, value)


def _before_repeat(node: Node) -> Node | None:
    """A cast after the repeat is left for the caller to redo."""
    if is_ever_written(node):
        return None
    if fx.op_name(node) in fx.CASTS and fx.example(node).device == fx.example(node.all_input_nodes[0]).device:
        source = node.all_input_nodes[0]
        return _before_repeat(source) if fx.is_float_tensor(source) and _is_redone(node, source) else None
    if fx.op_name(node) == "repeat_interleave":
        given = fx.named_arguments(node, dict.fromkeys(("input", "repeats", "dim")))
        return given["input"] if isinstance(given["repeats"], int) and given["dim"] in (1, -3) else None
    if fx.op_name(node) not in ("reshape", "flatten") or fx.op_name(expanded := node.all_input_nodes[0]) != "expand":
        return None
    spread = expanded.all_input_nodes[0]
    if fx.op_name(spread) not in ("getitem", "unsqueeze") or len(fx.shape(spread)) != 5 or not only_adds_dims(spread):
        return None
    source, (batch, heads, group, length, size) = spread.all_input_nodes[0], fx.shape(expanded)[-5:]
    is_repeat = (
        isinstance(heads, int)
        and isinstance(group, int)
        and fx.shape(source) == (batch, heads, length, size)
        and fx.shape(spread) == (batch, heads, 1, length, size)
        and fx.shape(node) == (batch, heads * group, length, size)
    )
    return source if is_repeat else None


def _is_redone(cast: Node, source: Node) -> bool:
    """A rounding may be passed over only if attention itself does the same one."""
    dtype = fx.example(cast).dtype
    return dtype == fx.example(source).dtype or all(
        user.target is F.scaled_dot_product_attention and fx.example(user).dtype == dtype for user in cast.users
    )


def only_adds_dims(node: Node) -> bool:
    index = node.args[1] if fx.op_name(node) == "getitem" else ()
    return isinstance(index, tuple) and all(part in (None, ..., slice(None)) for part in index)
