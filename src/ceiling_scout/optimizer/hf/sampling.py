"""transformers' logits processors and end tokens, as settings of our sampling kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation

from ceiling_scout.compat.torch import assert_async
from ceiling_scout.kernels.ops.sampling import op

_FOR_GOOD = 2**31 - 1
# Those that only hide some tokens: which, and for how many steps from a given length. None if that is no one span.
_HIDING: dict[type, tuple[str, Callable[[Any, int], int | None]]] = {
    generation.MinLengthLogitsProcessor: ("eos_token_id", lambda each, length: each.min_length - length),
    generation.MinNewTokensLengthLogitsProcessor: (
        "eos_token_id",
        lambda each, length: each.min_new_tokens + each.prompt_length_to_skip - length,
    ),
    generation.SuppressTokensLogitsProcessor: ("suppress_tokens", lambda each, length: _FOR_GOOD),
    generation.SuppressTokensAtBeginLogitsProcessor: (
        "begin_suppress_tokens",
        lambda each, length: int(each.begin_index == length) if each.begin_index <= length else None,
    ),
}
# In the order in which the kernels apply them, each with the attribute that sets it.
_WARPERS: dict[type, str] = {
    generation.TemperatureLogitsWarper: "temperature",
    generation.TopKLogitsWarper: "top_k",
    generation.TopPLogitsWarper: "top_p",
    generation.MinPLogitsWarper: "min_p",
}
# The option from which `generate` makes each.
_OPTIONS = _WARPERS | {
    generation.RepetitionPenaltyLogitsProcessor: "repetition_penalty",
    generation.MinLengthLogitsProcessor: "min_length",
    generation.MinNewTokensLengthLogitsProcessor: "min_new_tokens",
    generation.SuppressTokensLogitsProcessor: "suppress_tokens",
    generation.SuppressTokensAtBeginLogitsProcessor: "begin_suppress_tokens",
}


class Rules(NamedTuple):
    """What the kernels do in one call of `generate`."""

    samples: bool
    ends: tuple[int, ...]
    pad: int
    hidden: tuple[tuple[int, tuple[int, ...]], ...]  # a number of steps, and the tokens that are hidden in them
    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def steps_with_no_end(self) -> int:
        spans = (max((steps for steps, tokens in self.hidden if end in tokens), default=0) for end in self.ends)
        return min(spans, default=_FOR_GOOD)


def split_processors(
    processors: Sequence[Any], samples: bool, ends: list[Tensor], pad: int, length: int
) -> tuple[list[Any], Rules, Tensor | int]:
    """Those that must run as they are, the rules that stand for the rest, and where in the prompt a penalty starts."""
    rest, settings, hidden = list(processors), dict[str, Any](), []
    for kind, name in reversed(_WARPERS.items()) if samples else ():
        if rest and type(rest[-1]) is kind and _is_plain(rest[-1]):
            settings[name] = getattr(rest.pop(), name)
    while rest and type(rest[-1]) in _HIDING:
        name, span = _HIDING[type(rest[-1])]
        if (steps := span(rest[-1], length)) is None:
            break
        hidden.append((min(max(steps, 0), _FOR_GOOD), _listed([getattr(rest.pop(), name)])))
    start: Any = 0
    if rest and type(rest[-1]) is generation.RepetitionPenaltyLogitsProcessor:
        start = 0 if rest[-1].prompt_ignore_length is None else rest[-1].prompt_ignore_length
        settings |= {"penalty": rest.pop().penalty} if torch.as_tensor(start).max() <= length else {}
    return rest, Rules(samples, _listed(ends), pad, tuple(hidden), **settings), start


def has_users_rule(processors: Sequence[Any], config: Any) -> bool:
    """A processor that the kernels read once, and that `generate` did not make. The user's code may change it."""
    for each in processors:
        if option := _OPTIONS.get(type(each)):
            asked, own = getattr(config, option), vars(each).get(option.removeprefix("repetition_"))
            is_off = not asked or (asked == 1 and isinstance(own, float))
            if is_off or (type(each) not in _HIDING and own != asked):
                return True
    return False


def _is_plain(processor: Any) -> bool:
    usual = {"filter_value": -math.inf, "min_tokens_to_keep": 1}
    return all(getattr(processor, name, value) == value for name, value in usual.items())


def _listed(tensors: list[Tensor]) -> tuple[int, ...]:
    return tuple(int(token) for each in tensors for token in each.flatten().tolist())


class Sampler:
    """The kernels' state, at fixed addresses. It serves one call after another whose `kind` is the same."""

    def __init__(self, rules: Rules, rows: int, logits: Tensor) -> None:
        self.kind, self._top_k = self.kind_of(rules, rows, logits), rules.top_k
        with torch.inference_mode(False):
            self.state = op.new_state(
                rows, logits.shape[-1], logits.device, samples=rules.samples, penalizes=rules.penalty != 1
            )
            self._kept, self._places = (self.state.tokens.new_zeros(rows) for _ in range(2))
        self._kept_count = 0  # of the rows that the model runs on, unless it runs on all
        self._rules: Rules | None = None
        self._noise: Tensor | None = None

    @staticmethod
    def kind_of(rules: Rules, rows: int, logits: Tensor) -> tuple[object, ...]:
        return rows, logits.shape[-1], logits.device, rules.samples, rules.penalty != 1, rules.top_k

    def begin(self, rules: Rules, input_ids: Tensor, penalty_start: Tensor | int) -> None:
        state, batch, self._kept_count = self.state, len(input_ids), 0
        if rules != self._rules:
            self._rules = None
            self._load(rules)
            self._rules = rules
        state.steps.zero_()
        self.ended = state.ended[:batch].zero_()
        if batch < len(state.ended):
            state.ended[batch:] = 1
        if state.seen is not None:
            self._penalty_start = torch.as_tensor(penalty_start).to(input_ids.device).view(-1, 1)
            self.mark_seen(input_ids)
        if state.noise is not None:
            self._noise = state.noise[:batch]
            state.is_valid.fill_(1)

    def mark_seen(self, input_ids: Tensor) -> None:
        """The penalty is for this text's tokens, and no others."""
        if (seen := self.state.seen) is None:
            return
        (batch, length), vocab = input_ids.shape, len(self.state.is_end)
        counts = (torch.arange(length, device=input_ids.device) >= self._penalty_start) & (input_ids < vocab)
        counts &= input_ids >= 0  # a row that has ended may be padded with -1
        marks = seen.new_zeros((batch, vocab + 1)).scatter_(1, torch.where(counts, input_ids.long(), vocab), 1)
        seen[:batch] = marks[:, :vocab]

    def draw(self) -> None:
        """What `torch.multinomial` would. How much that is depends on the real batch, so no graph holds this."""
        if self._noise is not None:
            self._noise.exponential_()

    def keep_rows(self, rows: list[int]) -> None:
        """From now on there are logits for these alone. The others have ended, and keep their share of the noise."""
        self._kept_count = len(rows)
        kept = self._kept[: len(rows)].copy_(torch.tensor(rows, device="cpu"))
        self._places.zero_()[kept] = torch.arange(len(rows), device=kept.device)

    def of_kept_rows(self, tensor: Tensor, dim: int = 0) -> Tensor:
        return tensor.index_select(dim, self._kept[: self._kept_count]) if self._kept_count else tensor

    def state_of_kept_rows(self) -> op.State:
        """As far as `advance` reads it."""
        state, kept = self.state, self.of_kept_rows
        return state._replace(tokens=kept(state.tokens, 1), steps=kept(state.steps), ended=kept(state.ended))

    def choose(self, logits: Tensor) -> None:
        op.sample(logits.index_select(0, self._places) if self._kept_count else logits, self.state, self._top_k)
        if self._noise is not None:
            assert_async(self.state.is_valid, "probability tensor contains either `inf`, `nan` or element < 0")

    def choose_for_all(self, scores: Tensor) -> None:
        """From one row, into which a processor has pooled the batch. transformers draws once, and broadcasts."""
        if self._noise is not None:
            self._noise[1:] = self._noise[:1].exponential_()
        self.choose(scores.repeat(len(self.ended), 1))

    def tokens(self, start: int, stop: int) -> Tensor:
        """A view of those steps' tokens, a row for each sequence. It must not wrap around the history."""
        first = start % len(self.state.tokens)
        return self.state.tokens[first : first + stop - start, : len(self.ended)].T

    def _load(self, rules: Rules) -> None:
        state, vocab = self.state, len(self.state.is_end)
        hidden_until, is_end = (torch.zeros_like(each, device="cpu") for each in (state.hidden_until, state.is_end))
        for steps, tokens in sorted(rules.hidden):
            hidden_until[[token for token in tokens if 0 <= token < vocab]] = steps
        is_end[[token for token in rules.ends if 0 <= token < vocab]] = 1
        state.settings.copy_(op.settings_of(rules.penalty, rules.temperature, rules.top_p, rules.min_p))
        state.hidden_until.copy_(hidden_until)
        state.is_end.copy_(is_end)
        state.pad.fill_(rules.pad)
