"""Run attention for one new token as our kernel: no repeated keys, no reads of an empty cache, no separate writes.

It acts ahead of the remedies for norms and RoPE, since it takes over those of the query and the new key.
"""

import operator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ceiling_scout.kernels.ops.decode_attention.op import is_supported
from ceiling_scout.kernels.runtime.device import can_launch
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import has_no_external_users, no_side_effects_between
from ceiling_scout.optimizer.fx.nodes import named_arguments, size_hint
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.fx.values import are_interchangeable
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.norms import norm_ending_at
from ceiling_scout.optimizer.patterns.rotary import RotarySite, rotary_ending_at

_ATTEND = torch.ops.ceiling_scout.decode_attention.default
_STORE_AND_ATTEND = torch.ops.ceiling_scout.store_and_attend.default
ROTATE_STORE_ATTEND = torch.ops.ceiling_scout.rotate_store_attend.default
_PARAMETERS = dict.fromkeys(("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"))


class DecodeAttention(KernelRemedy):
    name = "decode-attention"

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in graph.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            self.num_matches += _replace(node)

    def summary(self) -> str | None:
        return f"our kernel attends from one token in {self.num_matches} places" if self.num_matches else None


def _replace(node: Node) -> bool:
    q, key, value, mask, dropout, causal, scale, _ = named_arguments(node, _PARAMETERS).values()
    if dropout or causal or isinstance(scale, Node) or fx.example(node).requires_grad:
        return False
    repeats = [_repetition(key, node), _repetition(value, node)]
    if not all(repeats):
        repeats = [[], []]
    keys, values = (steps[0].all_input_nodes[0] for steps in repeats) if all(repeats) else (key, value)
    if not _fits(node, q, keys, values, mask):
        return False
    writes = _writes(keys, values, node, [*repeats[0], *repeats[1]])
    if not is_supported(*map(fx.example, (q, keys, *(write.all_input_nodes[-1] for write in writes)))):
        writes = []
    scale = fx.example(q).shape[3] ** -0.5 if scale is None else scale
    replaced = {node, *repeats[0], *repeats[1], *writes}
    with inserting_for(node):
        if writes and (heads := _rotated_heads(q, node, writes)):
            query, key = heads
            stored = (key.source(), writes[1].args[3], writes[0].args[2])
            before = (query.rotary.cos, query.rotary.sin, query.weight, key.weight, query.eps)
            new = fx.call(node.graph, ROTATE_STORE_ATTEND, query.source(), keys, values, mask, scale, *stored, *before)
            replaced |= {*query.nodes, *key.nodes}
        else:
            scale *= _drop_scaling(q, node)
            operands = (named_arguments(node, _PARAMETERS)["query"], keys, values, mask, scale)
            token = (writes[0].args[3], writes[1].args[3], writes[0].args[2]) if writes else ()
            new = fx.call(node.graph, _STORE_AND_ATTEND if writes else _ATTEND, *operands, *token)
    substitute(node, new)
    fx.remove(replaced)
    return True


@dataclass
class _Heads:
    """Queries or keys on their way to attention: through an RMSNorm, perhaps, and RoPE."""

    rotary: RotarySite
    input: Node
    nodes: list[Node]
    weight: Node | None = None
    eps: float | None = None
    is_transposed: bool = False

    def source(self) -> Node:
        return fx.call(self.input.graph, "transpose", self.input, 1, 2) if self.is_transposed else self.input


def _rotated_heads(q: Node, reader: Node, writes: list[Node]) -> list[_Heads] | None:
    """The query's and the new key's, if the kernel can take over their RoPE."""
    ends = {q: reader, writes[0].all_input_nodes[-1]: writes[0]}
    sites = [site for end, user in ends.items() if fx.only_user(end) is user and (site := rotary_ending_at(end))]
    if len(sites) != 2 or not all(map(are_interchangeable, *((site.cos, site.sin) for site in sites))):
        return None
    plain = [_Heads(site, site.input, site.nodes) for site in sites]
    normed = [each for heads in plain if (each := _with_norm(heads))]
    both = normed if len(normed) == 2 and normed[0].eps == normed[1].eps else plain
    table = (1, 1, *fx.shape(sites[0].cos))[-4:]
    fits = (
        not any(any(site.angles) for site in sites)
        and table[1:3] == (1, 1)
        and can_launch(fx.example(sites[0].cos), fx.example(sites[0].sin))
        and all(is_supported(fx.example(q), fx.example(q), fx.example(heads.input)) for heads in both)
        and max(both[0].nodes + both[1].nodes) < min(writes)
        and no_side_effects_between(min(both[0].nodes + both[1].nodes), min(writes))
    )
    return both if fits else None


def _with_norm(heads: _Heads) -> _Heads | None:
    start = heads.input
    is_transposed = fx.op_name(start) == "transpose" and start.args[1:] in ((1, 2), (2, 1))
    norm = norm_ending_at(start.all_input_nodes[0] if is_transposed else start)
    if norm is None or not norm.rms or norm.bias or fx.example(norm.input).dtype != fx.example(start).dtype:
        return None
    nodes = [*norm.nodes, *[start] * is_transposed, *heads.nodes]
    normed = _Heads(heads.rotary, norm.input, nodes, norm.weight, norm.eps, is_transposed)
    return normed if has_no_external_users(nodes) else None


def _drop_scaling(q: Node, reader: Node) -> float:
    """Removes the `* factor` between a projection and the queries, as in Whisper, and gives the factor."""
    while fx.only_user(q) is reader and fx.op_name(q) in ("view", "reshape", "transpose", "contiguous"):
        q, reader = q.all_input_nodes[0], q
    if fx.only_user(q) is not reader or fx.op_name(q) != "mul" or q.kwargs or not isinstance(q.args[1], float):
        return 1.0
    source, factor = q.all_input_nodes[0], q.args[1]
    is_result = source.target is F.linear or (
        source.target is operator.getitem and fx.is_our_op(source.all_input_nodes[0])
    )
    if not is_result or fx.only_user(source) is not q or not fx.example(source).is_contiguous():
        return 1.0
    source.meta["example_value"] = fx.example(q)  # the examples of the views share this one's memory
    q.replace_all_uses_with(source)
    fx.remove([q])
    return factor


def _fits(node: Node, q: Node, keys: Node, values: Node, mask: Node | None) -> bool:
    if len(_sizes(q)) != 4 or len(_sizes(keys)) != 4 or _sizes(keys) != _sizes(values):
        return False
    (batch, heads, queries, size), (key_batch, kv_heads, length, key_size) = _sizes(q), _sizes(keys)
    masks = [(each, 1, 1, length) for each in (batch, 1)]
    return (
        (batch, queries, size) == (key_batch, 1, key_size)
        and all(isinstance(each, int) for each in (*fx.shape(q)[1:], fx.shape(keys)[1]))
        and heads % kv_heads == 0
        and len({fx.example(each).dtype for each in (node, q, keys, values)}) == 1
        and is_supported(*map(fx.example, (q, keys, values)))
        and (mask is None or (fx.example(mask).dtype == torch.bool and _sizes(mask) in masks))
    )


def _sizes(node: Node) -> tuple[int, ...]:
    """Sizes that vary may go by several names. None of them is ever 1, so attention itself needs them to be equal."""
    return tuple(map(size_hint, fx.example(node).shape))


def _repetition(repeated: Node, reader: Node) -> list[Node]:
    """The three steps that give each query head a copy of its key or value head, if `repeated` comes from those."""
    steps = [repeated]
    while len(steps) < 4 and steps[0].all_input_nodes and fx.is_float_tensor(steps[0].all_input_nodes[0]):
        steps.insert(0, steps[0].all_input_nodes[0])
    if len(steps) < 4 or [len(fx.shape(step)) for step in steps] != [4, 5, 5, 4]:
        return []
    source, widened, expanded, _ = steps
    (batch, heads, *rest), copies = fx.shape(source), fx.example(expanded).shape[2]
    only_adds_an_axis = fx.op_name(widened) == "unsqueeze" or (
        widened.target is operator.getitem
        and isinstance(widened.args[1], tuple)
        and all(part in (None, ..., slice(None)) for part in widened.args[1])
    )
    is_repetition = (
        only_adds_an_axis
        and (fx.op_name(expanded), fx.op_name(repeated)) == ("expand", "reshape")
        and fx.shape(widened) == (batch, heads, 1, *rest)
        and fx.shape(expanded) == (batch, heads, copies, *rest)
        and (fx.shape(repeated)[0], *fx.shape(repeated)[2:]) == (batch, *rest)
        and has_no_external_users([*steps[1:], reader])
        and no_side_effects_between(widened, reader)
    )
    return steps[1:] if is_repetition else []


def _writes(keys: Node, values: Node, reader: Node, steps: list[Node]) -> list[Node]:
    """The two writes of this token into a static cache, if they can wait until `reader`."""
    writes = []
    for cache in (keys, values):
        others = [user for user in cache.users if user not in (reader, *steps) and fx.op_name(user) != "size"]
        if cache.op != "placeholder" or len(others) != 1 or not _writes_one_token(others[0], cache):
            return []
        writes += others
    first, second = sorted(writes)
    can_wait = (
        first < second < reader
        and no_side_effects_between(first.next, second)
        and no_side_effects_between(second.next, reader)
    )
    return writes if can_wait and first.args[2] is second.args[2] else []


def _writes_one_token(node: Node, cache: Node) -> bool:
    is_write = fx.op_name(node) == "index_copy_" and len(node.args) == 4 and node.args[:2] == (cache, 2)
    return is_write and not node.users and fx.shape(node.all_input_nodes[1]) == (1,)


REMEDY = DecodeAttention
