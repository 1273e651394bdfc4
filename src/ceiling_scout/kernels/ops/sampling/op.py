"""The next token of each row, as transformers chooses it, with all state on the device so that a CUDA graph can.

`torch.multinomial` draws the token with the largest probability / noise, for exponential noise. If a filter drops that
token, it drops all less likely ones too, so the draw is repeated among the likelier ones, with the same noise.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.device import next_power_of_two
from ceiling_scout.kernels.runtime.library import define_op

SCORE_BLOCK = 2048
MAX_FILTER_BLOCK = 8192
HISTORY = 256  # steps whose tokens are kept


class State(NamedTuple):
    settings: Tensor  # as `settings_of` gives them
    hidden_until: Tensor  # for each token, the first step at which it may be chosen
    is_end: Tensor
    pad: Tensor  # the token of a row that has ended
    noise: Tensor | None  # none for greedy decoding
    seen: Tensor | None  # the tokens of each row that take the repetition penalty
    steps: Tensor  # of each row, so that no program waits for another
    ended: Tensor
    is_valid: Tensor  # until a row has had no distribution to draw from
    tokens: Tensor  # a ring of the last steps


def new_state(rows: int, vocab: int, device: torch.device, *, samples: bool, penalizes: bool) -> State:
    def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    return State(
        zeros(torch.float32, 4), zeros(torch.int32, vocab), zeros(torch.int8, vocab), zeros(torch.int64),
        zeros(torch.float32, rows, vocab) if samples else None, zeros(torch.int8, rows, vocab) if penalizes else None,
        zeros(torch.int32, rows), zeros(torch.int8, rows), zeros(torch.int32) + 1, zeros(torch.int64, HISTORY, rows),
    )  # fmt: skip


def settings_of(penalty: float = 1.0, temperature: float = 1.0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    return torch.tensor([penalty, 1 / temperature, 1 - top_p, math.log(min_p) if min_p else -math.inf], device="cpu")


def sample(logits: Tensor, state: State, top_k: int = 0) -> None:
    """One step of the first `len(logits)` rows: penalty, hidden tokens, temperature, top-k, top-p and min-p."""
    _sample(logits, top_k, *state)


def advance(
    state: State, slots: Tensor, ids: Tensor, positions: Tensor | None, mask: Tensor | None, position: Tensor
) -> None:
    """Move a decode step's dense inputs on by the newest token. `slots` holds `position` once for each row."""
    _advance(state.tokens, state.steps, state.ended, slots, ids, positions, mask, position)


def _launch_sample(logits: Tensor, top_k: int, *tensors: Tensor) -> None:
    from ceiling_scout.kernels.ops.sampling import kernel

    state, (rows, vocab) = State(*tensors), logits.shape
    logits, blocks = logits if logits.stride(1) == 1 else logits.contiguous(), -(-vocab // SCORE_BLOCK)
    peaks, winners = state.settings.new_empty((rows, blocks, 2)), state.steps.new_empty((rows, blocks))
    scores = None if state.noise is None else state.noise.new_empty((rows, vocab))
    kernel.score_blocks[blocks, rows](
        logits, state.settings, state.hidden_until, state.seen, state.noise, state.steps, state.ended,
        scores, peaks, winners, logits.stride(0), vocab, SCORE_BLOCK,
    )  # fmt: skip
    kth = scores.topk(top_k, sorted=False).values.amin(1) if scores is not None and 0 < top_k < vocab else None
    block = min(MAX_FILTER_BLOCK // (2 if vocab % 16 else 1), next_power_of_two(vocab))  # unaligned rows would spill
    kernel.choose[(rows,)](
        peaks, winners, scores, state.noise, kth, state.settings, state.is_end, state.pad, state.seen, state.steps,
        state.ended, state.is_valid, state.tokens, blocks, vocab, *state.tokens.shape, next_power_of_two(blocks), block,
        num_warps=1 if scores is None else min(16, max(1, block // 256)),
    )  # fmt: skip


def _launch_advance(
    tokens: Tensor, steps: Tensor, ended: Tensor, slots: Tensor, ids: Tensor, positions: Tensor | None,
    mask: Tensor | None, position: Tensor,
) -> None:  # fmt: skip
    from ceiling_scout.kernels.ops.sampling import kernel

    axes, capacity = 0 if positions is None else positions.numel() // len(ids), 0 if mask is None else mask.shape[1]
    kernel.advance[(len(ids),)](
        tokens, steps, ended, slots, ids, positions, mask, position, *tokens.shape, capacity, axes, 256, num_warps=1
    )


_sample = define_op(
    "sample_tokens(Tensor logits, int top_k, Tensor settings, Tensor hidden_until, Tensor is_end, Tensor pad, "
    "Tensor? noise, Tensor(a!)? seen, Tensor(b!) steps, Tensor(c!) ended, Tensor(d!) is_valid, "
    "Tensor(e!) tokens) -> ()",
    _launch_sample,
    lambda *_: None,
)
_advance = define_op(
    "advance_decoding(Tensor tokens, Tensor steps, Tensor ended, Tensor(a!) slots, Tensor(b!) ids, "
    "Tensor(c!)? positions, Tensor(d!)? mask, Tensor(e!) position) -> ()",
    _launch_advance,
    lambda *_: None,
)
