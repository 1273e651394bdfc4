"""Run, time and check the step with a candidate `forward` in place."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ceiling_scout.compat.torch import enabled_sdpa_backends, tree_leaves
from ceiling_scout.hardware.memory import held_bytes, peak_bytes
from ceiling_scout.hardware.timer import Timing, gpu_in_use, time_steps
from ceiling_scout.optimizer.install import RemediedForward, running
from ceiling_scout.optimizer.remedy import Runnable
from ceiling_scout.optimizer.runtime.lazy_logits import LazyLogits
from ceiling_scout.optimizer.search.stream import Stream
from ceiling_scout.optimizer.verify.checker import AccuracyChecker
from ceiling_scout.optimizer.verify.run import Step
from ceiling_scout.optimizer.verify.snapshot import Snapshot

Around = Callable[[], AbstractContextManager[object]]

WARMUP_CALLS = 3  # enough for every remedy to reach its steady state
MAX_WARMUP_PASSES = 12
MIN_GAIN = 1.005
CLOSER_LOOK = 3  # times the rounds, where one side leads but not clearly
TIMING_S = 0.25  # for each side of a comparison
FIRST_ROUNDS = 4
MIN_STEPS = 8
DECIDING_STEPS = 3  # of the stream, for a decision
CLEAR_RATIO = 1.15  # if one side wins each of the first rounds by this much, no more are needed


@dataclass
class Trials:
    model: torch.nn.Module
    stream: Stream
    checkers: list[AccuracyChecker]
    snapshot: Snapshot

    def on(self, steps: list[Step]) -> "Trials":
        return replace(self, stream=replace(self.stream, steps=steps))

    def warm_up(self, forward: RemediedForward) -> None:
        """A remedy may change its mind after a few calls, and the graph that it then builds must not be timed."""
        settled = 0  # steps since the last build
        for count in range(1, MAX_WARMUP_PASSES + 1):
            builds = forward.rewriter.builds
            self.run(forward)
            settled = settled + len(self.stream.steps) if forward.rewriter.builds == builds else 0
            if min(count, settled) >= WARMUP_CALLS:
                return

    def check(self, forward: RemediedForward) -> float:
        """The error of a warm `forward`. Raises DifferentResults if it is too large."""
        if all(checker.checks_what_is_timed for checker in self.checkers):
            return max(checker.check(forward) for checker in self.checkers)
        # It is another graph, and a capture of each would hold the activations twice.
        forward.release()
        counts = [{name: n for name, n in vars(each).items() if type(n) is int} for each in forward.remedies]
        error = max(checker.check(forward, WARMUP_CALLS + 1) for checker in self.checkers)
        for remedy, before in zip(forward.remedies, counts, strict=True):
            vars(remedy).update(before)  # else its summary would count each place twice
        forward.release()
        self.warm_up(forward)
        return error

    def compare(
        self, first: Runnable, second: Runnable, *, to_report: bool = False, around_first: Around = nullcontext,
        expects_gain: bool = False,
    ) -> tuple[Timing, Timing]:  # fmt: skip
        """The mean step of two warm forwards, side by side. A figure to report gets more rounds than a decision."""
        trials = self if to_report else self.on(self.stream.steps[:DECIDING_STEPS])
        passes = {"first": lambda: trials.run(first, around_first), "second": lambda: trials.run(second)}
        steps = len(trials.stream.steps)

        def timed(rounds: int) -> list[Timing]:
            timings = time_steps(passes, rounds=rounds, warmup=0, warns=to_report).values()
            return [_per_step(each, steps) for each in timings]

        is_slow = bool(self.stream.short_steps)  # eager generates for seconds
        one, other = timed(FIRST_ROUNDS if to_report and not is_slow else FIRST_ROUNDS // 2)
        ratios, slower_s = _ratios(one, other), steps * max(one.median_us, other.median_us) / 1e6
        is_plain = min(ratios) > CLEAR_RATIO or max(ratios) < 1 / CLEAR_RATIO
        if is_plain and (not to_report or slower_s > TIMING_S):
            return one, other
        rounds = min(100, max(FIRST_ROUNDS, MIN_STEPS // steps, round((3 if to_report else 1) * TIMING_S / slower_s)))
        if rounds > len(ratios):
            one, other = timed(rounds)
        # Else noise would drop one small gain after another.
        if _leans(one, other) or (_leans(other, one) and not expects_gain):
            one, other = timed(CLOSER_LOOK * rounds)
        return one, other

    def compare_apart(self, first: Runnable, second: RemediedForward, around_first: Around) -> tuple[Timing, Timing]:
        """One after the other, for a `first` that has no room beside the memory that `second` holds."""
        steps = len(self.stream.steps)

        def timed(work: Callable[[], None]) -> Timing:
            timing = time_steps({"only": work}, rounds=max(FIRST_ROUNDS, MIN_STEPS // steps), warmup=1)["only"]
            return _per_step(timing, steps)

        with self.released(second):
            before = timed(lambda: self.run(first, around_first))
        return before, timed(lambda: self.run(second))

    @contextmanager
    def released(self, forward: RemediedForward) -> Iterator[None]:
        """After a step that ran out of memory. The `forward` is warm again at the end."""
        self.model.zero_grad()
        forward.release()
        yield
        self.warm_up(forward)

    def step_us(self, forward: Runnable) -> float:
        timing = time_steps({"only": lambda: self.run(forward)}, rounds=1, warmup=0, warns=False)["only"]
        return timing.median_us / len(self.stream.steps)

    def peak_bytes(self, forward: Runnable) -> int:
        """Of the whole process, on the GPU, in the steady state."""
        if not gpu_in_use():
            return 0
        self.run(forward)  # an optimizer's state is there from the second step on
        return held_bytes() + peak_bytes(lambda: self.run(forward))

    def run(self, forward: Runnable, around: Around = nullcontext) -> None:
        """One step on each batch."""
        self.snapshot.serve_signals()
        spares_cudnn = self.stream.spares_cudnn and not isinstance(forward, RemediedForward)
        with running(self.model, forward), around(), _without_cudnn_attention() if spares_cudnn else nullcontext():
            for step in self.stream.steps:
                for result in tree_leaves(step()):
                    if isinstance(result, LazyLogits):
                        result.detach()  # what a step returns is there to be read, and that takes time


def _per_step(timing: Timing, steps: int) -> Timing:
    return Timing(tuple(us / steps for us in timing.samples_us), timing.warnings)


def _without_cudnn_attention() -> AbstractContextManager[object]:
    others = [backend for backend in enabled_sdpa_backends() if backend != SDPBackend.CUDNN_ATTENTION]
    return sdpa_kernel(others) if SDPBackend.MATH in others else nullcontext()


def is_faster(one: Timing, other: Timing) -> bool:
    """By a margin, and in three of four rounds, or in two standard deviations more than half of many."""
    ratios = _ratios(one, other)
    won = sum(ratio > 1 for ratio in ratios) / len(ratios)
    return statistics.median(ratios) >= MIN_GAIN and won >= min(0.75, 0.5 + len(ratios) ** -0.5)


def leads(one: Timing, other: Timing) -> bool:
    return statistics.median(_ratios(one, other)) >= MIN_GAIN


def _leans(one: Timing, other: Timing) -> bool:
    return leads(one, other) and not is_faster(one, other)


def _ratios(one: Timing, other: Timing) -> list[float]:
    return [theirs / ours for ours, theirs in zip(one.samples_us, other.samples_us, strict=True)]
