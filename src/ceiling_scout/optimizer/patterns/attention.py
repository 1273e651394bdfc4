"""Find attention written as two matmuls with a softmax between them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx import probe
from ceiling_scout.optimizer.fx.effects import can_run_at_the_last, has_no_external_users, written_by
from ceiling_scout.optimizer.fx.nodes import named_arguments
from ceiling_scout.optimizer.fx.values import number_in

_HIDING = -1e9  # a score this low has no weight, whatever is added to it
_MIN_SCALE = 1 / 256
_DROPOUT = {"input": None, "p": 0.5, "training": True, "inplace": False}
_BADDBMM = {"input": None, "batch1": None, "batch2": None, "beta": 1, "alpha": 1}
_PLAIN_NAMES = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div", "truediv": "div", "maximum": "max"}


@dataclass
class Matmul:
    left: Node
    right: Node
    right_is_transposed: bool


class Term(NamedTuple):
    """A step of masking: add `tensor * number`, put `number` where `tensor` is true or false, floor or scale by it."""

    kind: Literal["add", "hide", "show", "clamp", "max", "scale"]
    tensor: Node | None
    number: float
    scores_ndim: int
    dtype: torch.dtype

    @classmethod
    def of(cls, node: Node, kind: Any, tensor: Node | None, number: float) -> "Term":
        return cls(kind, tensor, number, len(fx.shape(node)), fx.example(node).dtype)


@dataclass
class AttentionSite:
    scores: Matmul
    values: Matmul
    nodes: list[Node]
    latest: list[Node]  # the scores or weights so far, by each name that a write in place has given them
    scale: float = 1.0
    dropout: float = 0.0
    heads: int | None = None  # if batch and heads are one dimension in some steps, and two in others
    terms: list[Term] = field(default_factory=list)

    def next_reader(self) -> Node | None:
        return min((user for node in self.latest for user in node.users if user not in self.nodes), default=None)

    def follow(self, takes: Callable[[Node, "AttentionSite"], bool], max_nodes: int = 24) -> int:
        """Take in readers for as long as `takes` accepts them. Returns how many it did."""
        for count in range(max_nodes):
            node = self.next_reader()
            if node is None or not fx.is_float_tensor(node) or not takes(node, self):
                return count
            self.advance_to(node)
        return max_nodes

    def advance_to(self, node: Node) -> None:
        self.latest = [*self.latest, node] if written_by(node) else [node]
        self.nodes.append(node)


def match_attention(first: Node) -> AttentionSite | None:
    if not (site := _start(first)):
        return None
    site.follow(_edits_scores)
    if _take_in_max_subtraction(site):
        site.follow(_keeps_values)
    if not site.follow(_is_row_softmax, max_nodes=1):
        return None
    site.follow(_edits_weights)
    last = site.next_reader()
    values = last and _matmul(last)
    if not last or not values or values.left not in site.latest or values.right in site.nodes:
        return None
    site.values = values
    site.nodes.append(last)
    return site if has_no_external_users(site.nodes) and can_run_at_the_last(site.nodes) else None


def _start(node: Node) -> AttentionSite | None:
    if fx.op_name(node) != "baddbmm" or not fx.is_float_tensor(node) or 0 in fx.shape(node):
        return AttentionSite(scores, scores, [node], [node]) if (scores := _matmul(node)) else None
    bias, left, right, *numbers = named_arguments(node, _BADDBMM).values()
    beta, alpha = map(number_in, numbers)
    if beta is None or not alpha or not 0 < alpha < math.inf:
        return None
    scores = Matmul(left, right, False)
    return AttentionSite(
        scores, scores, [node], [node], alpha, terms=[Term.of(node, "add", bias, beta)] if beta else []
    )


def _matmul(node: Node) -> Matmul | None:
    """Whatever its spelling: it is run on small matrices."""
    operands = node.all_input_nodes
    if fx.op_name(node) not in ("matmul", "bmm", "einsum") or len(operands) != 2:
        return None
    if not all(map(fx.is_float_tensor, [node, *operands])) or len(fx.shape(node)) not in (3, 4) or 0 in fx.shape(node):
        return None
    if any(fx.shape(each)[:-2] != fx.shape(node)[:-2] for each in operands):
        return None
    if any(isinstance(arg, torch.dtype) for arg in (*node.args, *node.kwargs.values())):
        return None  # `out_dtype`, which the CPU cannot probe
    with probe.probing() as random:
        left, right = (random(*[3] * len(fx.shape(node))) for _ in operands)
        found = probe.evaluate([node], dict(zip(operands, (left, right), strict=True)))
        ways = [
            transposed for transposed in (False, True) if probe.agree(found, left @ (right.mT if transposed else right))
        ]
    return Matmul(operands[0], operands[1], ways[0]) if ways else None


def _edits_scores(node: Node, site: AttentionSite) -> bool:
    """Whether the node scales, biases or masks the scores, which is then noted in `site`."""
    if _keeps_values(node, site):
        return _rescale(site, node, 1.0)  # a narrower dtype may overflow
    places = [place for place, arg in enumerate(node.args) if arg in site.latest]
    if len(places) != 1 or fx.shape(node) != fx.shape(site.latest[0]) or not set(written_by(node)) <= {*site.latest}:
        return False
    name, others = _plain_name(node), [arg for arg in node.args if arg not in site.latest]
    if name in ("clamp", "clamp_min") and list(node.kwargs) == ["min"] and not others:
        others = [node.kwargs["min"]]
    elif node.kwargs or not others or any(other in site.nodes for other in others):
        return False
    number = number_in(others[-1])
    if name == "mul" or (name == "div" and places == [0]):
        return bool(number and 0 < number < math.inf and _rescale(site, node, 1 / number if name == "div" else number))
    if name == "add" and number == 0:
        return True
    if term := _term(node, name, places[0], others):
        site.terms.append(term)
    return term is not None


def _plain_name(node: Node) -> str:
    name = fx.op_name(node).removesuffix("_")
    return _PLAIN_NAMES.get(name, name)


def _term(node: Node, name: str, place: int, others: list[Any]) -> Term | None:
    """`place` is that of the scores among the node's arguments."""
    number = number_in(others[-1])
    if name == "add" or (name == "sub" and place == 0):
        is_bias = isinstance(others[0], Node) and fx.is_float_tensor(others[0])
        return Term.of(node, "add", others[0], 1.0 if name == "add" else -1.0) if is_bias else None
    if number is None or not number <= max(_HIDING, torch.finfo(fx.example(node).dtype).min):
        return None
    if name == "masked_fill" and place == 0:
        return Term.of(node, "hide", others[0], number)
    if name == "where":  # as a method, it takes the value for true before the condition
        return Term.of(node, "hide" if place == 2 else "show", others[0], number) if _is_boolean(others[0]) else None
    is_floor = len(others) == 1 and (name == "max" or (name in ("clamp", "clamp_min") and place == 0))
    return Term.of(node, "max" if name == "max" else "clamp", None, number) if is_floor else None


def _is_boolean(value: Any) -> bool:
    return isinstance(value, Node) and getattr(fx.example(value), "dtype", None) == torch.bool


def _rescale(site: AttentionSite, node: Node, factor: float) -> bool:
    """Not if hidden scores would come so near zero that they count again."""
    hides = any(term.kind not in ("add", "scale") for term in site.terms)
    if hides and factor != 1 and min(factor, site.scale * factor) < _MIN_SCALE:
        return False
    site.scale *= factor
    if site.terms and (factor != 1 or site.terms[-1].dtype != fx.example(node).dtype):
        site.terms.append(Term.of(node, "scale", None, factor))
    return True


def _take_in_max_subtraction(site: AttentionSite) -> bool:
    """Subtracting each row's max, which a softmax cannot tell."""
    peak, way = site.next_reader(), list[Node]()
    if peak and fx.op_name(peak) == "detach":
        way, peak = [peak], fx.only_user(peak)
    if not peak or fx.op_name(peak) not in ("max", "amax") or not _is_over_rows(peak):
        return False
    way.append(peak)
    while (user := fx.only_user(way[-1])) and _reads_row_max(user):
        way.append(user)
    if not user or _plain_name(user) != "sub" or user.kwargs or user.args[0] not in site.latest:
        return False
    if user.args[1] is not way[-1] or fx.shape(way[-1]) != (*fx.shape(user)[:-1], 1):
        return False
    site.nodes += way
    site.advance_to(user)
    return True


def _reads_row_max(node: Node) -> bool:
    return fx.op_name(node) == "detach" or (fx.op_name(node) == "getitem" and node.args[1:] == (0,))


def _is_over_rows(node: Node) -> bool:
    given = named_arguments(node, {"input": None, "dim": None})
    return isinstance(given["dim"], int) and given["dim"] in (-1, len(fx.shape(given["input"])) - 1)


def _is_row_softmax(node: Node, site: AttentionSite) -> bool:
    return fx.op_name(node) == "softmax" and _is_over_rows(node)


def _edits_weights(node: Node, site: AttentionSite) -> bool:
    if node.target is torch.nn.functional.dropout and not site.dropout:
        options = named_arguments(node, _DROPOUT)
        site.dropout = options["p"] if options["training"] else 0.0
        return isinstance(site.dropout, float | int) and site.dropout < 1
    return _keeps_values(node, site)


def _keeps_values(node: Node, site: AttentionSite) -> bool:
    """A cast, or a view that only joins or parts batch and heads."""
    if not node.args or node.args[0] not in site.latest:
        return False
    old, new = fx.shape(site.latest[0]), fx.shape(node)
    if fx.op_name(node) in fx.CASTS:
        return fx.example(node).device == fx.example(site.latest[0]).device
    if fx.op_name(node) not in ("view", "reshape", "flatten", "unflatten") or old[-2:] != new[-2:]:
        return False
    if fx.example(node).dtype != fx.example(site.latest[0]).dtype or {len(old), len(new)} != {3, 4}:
        return False
    heads = max(old, new, key=len)[1]
    if not isinstance(heads, int) or site.heads not in (None, heads):
        return False
    site.heads = heads
    return True


def heads_line_up(query: Node, key: Node, value: Node) -> bool:
    """As our kernels need them, with heads of one fixed size. The library also broadcasts."""
    q, k, v = map(fx.shape, (query, key, value))
    if not (len(q) == len(k) == 4 and k == v and isinstance(q[1], int) and isinstance(k[1], int)):
        return False
    return q[0] == k[0] and q[3] == k[3] and isinstance(q[3], int) and q[1] % k[1] == 0
