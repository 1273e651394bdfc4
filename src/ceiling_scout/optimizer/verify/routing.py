"""Hold a run's top-k choices, such as a router's experts, to those of the reference run.

Rounding flips a few near ties, and each flip changes a token's result wholly. Twice such an error would hide any fault.
Each row takes the choices of the reference's row with the nearest scores, so no order of calls or tokens is assumed.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from ceiling_scout.compat.torch import DisableTorchFunction
from ceiling_scout.kernels.runtime.library import define_op
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.checkpoints import own_bodies
from ceiling_scout.optimizer.patterns.router import TOPK, part_taken

MAX_CHOICES = 1024  # beyond any router; a top-k over a vocabulary is a choice of tokens, which are held otherwise
_ROWS_AT_ONCE = 256


class Routing:
    def __init__(self) -> None:
        self._rows: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # scores and choices, by their widths
        _routings[id(self)] = self

    def __bool__(self) -> bool:
        return bool(self._rows)

    def recording(self) -> TorchFunctionMode:
        self._rows.clear()
        return _OnTopK(self._record)

    def holding(self) -> TorchFunctionMode:
        return _OnTopK(lambda scores, found: _with_scores(scores, self.choices(scores, found.indices)))

    def hold_in(self, graph: GraphModule) -> None:
        """As `holding`, for a traced graph."""
        for body in own_bodies(graph):
            self.hold_in(body)
        for node in list(graph.graph.nodes):
            given = fx.named_arguments(node, TOPK)
            if fx.op_name(node) == "topk" and _is_routing(fx.example(given["input"]), given):
                self._hold(node, given)

    def _hold(self, topk: Node, given: dict[str, Any]) -> None:
        """Part by part, so that `unpad` follows the tokens as it does with nothing held."""
        graph, scores, users = topk.graph, given["input"], list(topk.users)
        with graph.inserting_before(topk):
            detached = fx.call(graph, torch.detach, scores)
            found = fx.call(graph, torch.topk, detached, *(given[name] for name in list(TOPK)[1:]))
            held = fx.call(graph, _held_choices, detached, fx.call(graph, operator.getitem, found, 1), id(self))
            parts = fx.call(graph, torch.gather, scores, -1, held), held
            for user in users:
                if (part := part_taken(user)) is None:
                    user.replace_input_with(topk, fx.call(graph, _paired, *parts))
                else:
                    parts[part].meta["example_value"] = fx.example(user)  # which the examples of its views alias
                    user.replace_all_uses_with(parts[part])
                    graph.erase_node(user)
        graph.erase_node(topk)

    def choices(self, scores: Tensor, own: Tensor) -> Tensor:
        if (known := self._rows.get((scores.shape[-1], own.shape[-1]))) is None or not scores.numel():
            return own.clone()
        rows = scores.detach().reshape(-1, scores.shape[-1]).float().nan_to_num(0, 0, 0)
        with torch.autocast(rows.device.type, enabled=False):
            nearest = [torch.cdist(part, known[0]).argmin(1) for part in rows.split(_ROWS_AT_ONCE)]
        return known[1][torch.cat(nearest)].view(own.shape)

    def _record(self, scores: Tensor, found: Any) -> Any:
        with DisableTorchFunction():
            new = scores.detach().flatten(0, -2).float().nan_to_num(0, 0, 0), found.indices.flatten(0, -2)
            old = self._rows.get(key := (scores.shape[-1], found.indices.shape[-1]))
            self._rows[key] = (torch.cat([old[0], new[0]]), torch.cat([old[1], new[1]])) if old else new
        return found


class _OnTopK(TorchFunctionMode):
    def __init__(self, action: Callable[[Tensor, Any], Any]) -> None:
        super().__init__()
        self._action = action

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        found = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return found
        given = TOPK | dict(zip(TOPK, args, strict=False)) | (kwargs or {})
        return self._action(given["input"], found) if _is_routing(given["input"], given) else found


def _is_routing(scores: Tensor, given: dict[str, Any]) -> bool:
    is_by_row = scores.ndim > 1 and given["dim"] in (-1, scores.ndim - 1)
    return is_by_row and scores.is_floating_point() and fx.size_hint(scores.shape[-1]) <= MAX_CHOICES


def _paired(values: Tensor, choices: Tensor) -> Any:
    return torch.return_types.topk((values, choices))


def _with_scores(scores: Tensor, choices: Tensor) -> Any:
    return _paired(scores.gather(-1, choices), choices)


_routings: weakref.WeakValueDictionary[int, Routing] = weakref.WeakValueDictionary()
_held_choices = define_op(
    "held_choices(Tensor scores, Tensor own, int routing) -> Tensor",
    lambda scores, own, routing: _routings[routing].choices(scores, own),
    lambda scores, own, routing: own.new_empty(own.shape),
)
