"""Find the fastest set of remedies that keeps the results: all together, then without each, then with a compiler.

Starting from all of them finds gains that show only together: a faster kernel is hidden while the host is the limit.
"""

import time
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule

from ceiling_scout.catalog import DOUBTFUL
from ceiling_scout.hardware.timer import Timing, gpu_in_use
from ceiling_scout.optimizer.fx.checkpoints import checkpoints_in
from ceiling_scout.optimizer.install import RemediedForward
from ceiling_scout.optimizer.pipeline import known_remedies, make_remedies
from ceiling_scout.optimizer.remedy import Remedy, Runnable
from ceiling_scout.optimizer.search.compile_timeout import CompileTimeout, compiling_until
from ceiling_scout.optimizer.search.prospect import prospect_of
from ceiling_scout.optimizer.search.trials import FIRST_ROUNDS, Around, Trials, is_faster, leads
from ceiling_scout.optimizer.tracer import Tracer
from ceiling_scout.optimizer.verify.checker import DifferentResults
from ceiling_scout.schema.plan import KeptRemedy, RejectedRemedy
from ceiling_scout.utils.stages import Stages
from ceiling_scout.utils.text import duration
from ceiling_scout.utils.user_code import describe_failure

Recipe = frozenset[str]

IDLE = "it found nothing in this model to apply to"
FIRST_COMPILE_S = 25  # a guess, until one has been timed
PRUNING_S, PRUNING_SHARE = 80, 0.4  # into the search, or that share of the budget if it is more
PAYBACK_S = 600  # of running, in which a compile must have repaid itself
PROOF_PASSES = 12  # over the batches at eager's speed, about what the final proof takes
FREE_GROWTH = 1.1  # of peak memory, over eager's
LEAVE_THE_MATH_TO_TORCH = ("hoist-constants", "no-cudnn-attention", "channels-last", "torch-compile", "cuda-graph")
# Where the step generates text, which takes eager seconds:
GENERATION_S = 60  # for improving on the first plan that works, or a third of the budget if that is more
EAGER_PASS_S = 3  # eager runs on as many batches as fit, and on one at least
# What these gain on new prompts, a few old ones do not show.
FOR_ANY_PROMPT = ("static-cache", "unpad", "pad-to-buckets", "cuda-graph")


class Rejected(Exception):
    pass


class OutOfTime(Rejected):
    pass


@dataclass
class Search:
    trials: Trials
    optimizer: torch.optim.Optimizer | None
    allowed: Collection[str]
    started_s: float  # on the monotonic clock
    budget_s: float
    progress: Stages

    recipe: Recipe = frozenset()
    reasons: dict[str, str] = field(default_factory=dict)  # why a remedy is not in the recipe
    gains: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.eager_trials = self.trials  # those in which eager runs
        self.model, self.deadline_s = self.trials.model, self.started_s + self.budget_s
        self.options = {"cuda-graph": {"buckets_only": True}} if self.trials.stream.is_uneven else {}
        self.options |= {"unpad": {"zeros": True}} if "padding" in self.allowed else {}
        self.compile_s = 0.0  # what the first calls of the plan cost, from cold caches
        self._eager: Runnable = self.model.forward
        self._best: RemediedForward | None = None
        self._error = 0.0  # of the best
        self._winner: RemediedForward | None = None
        self._tracer = Tracer(self._eager)
        self._forwards: list[RemediedForward] = []
        self._cost_s = {False: 0.0, True: float(FIRST_COMPILE_S)}  # of the last trial, by whether it compiled
        self._reserve_s = 0.0  # for proving the winner
        self._needless: set[str] = set()
        self.advice: list[str] = []
        self._warm_up_s = 0.0  # of the last trial
        self._rewritten: dict[RemediedForward, list[GraphModule]] = {}

    def run(self) -> None:
        remedies = make_remedies(known_remedies(), self.model, self.optimizer)
        self.reasons = {remedy.name: reason for remedy in remedies if (reason := remedy.unsupported_reason())}
        barred = [r for r in remedies if r.name not in self.reasons and r.precision not in (None, *self.allowed)]
        self.reasons |= {r.name: f"{r.price}, so it needs allow={r.precision!r}" for r in barred}
        if not all(checker.can_judge_gradients for checker in self.trials.checkers):
            ours = (r.name for r in remedies if r.needs_tracing() and r.name not in LEAVE_THE_MATH_TO_TORCH)
            self.reasons = dict.fromkeys(ours, "eager's own gradients are too inexact to check it by") | self.reasons
        short_steps = self.trials.stream.short_steps
        if not self.trials.stream.is_uneven:
            self.reasons = {remedy.name: IDLE for remedy in remedies if remedy.for_uneven_batches} | self.reasons
        usable = [remedy for remedy in remedies if remedy.name not in self.reasons]
        eager_bytes = self.trials.on(short_steps or self.trials.stream.steps).peak_bytes(self._eager)
        # There is seldom time to leave these out again.
        later = [remedy.name for remedy in usable if short_steps and remedy.name in DOUBTFUL]
        try:
            self.progress.begin("Checking which remedies keep the results")
            self._admit([remedy.name for remedy in usable if not remedy.compiles and remedy.name not in later])
            if short_steps:
                self.budget_s = max(min(self.budget_s, GENERATION_S), self.budget_s / 3)
                self.deadline_s = self.started_s + self.budget_s
            self.progress.begin("Timing each remedy")
            not_worth_it = self._weigh_compiling()
            self._prune(spare_s=self._spare_s() + (0 if not_worth_it else self._cost_s[True]))
            for name in (remedy.name for remedy in barred if remedy.advertised and self._could_gain(remedy)):
                self._advertise(name)
            self.progress.begin("Trying a compiler on top")
            for name in (remedy.name for remedy in usable if remedy.compiles):
                if not_worth_it:
                    self.reasons[name] = not_worth_it
                else:
                    self._add_compiler(name)
            self._add_if_faster(later)
            holders = [name for name in self._active() if known_remedies()[name].holds_memory]
            weighed = [name for name in holders if self._weigh_memory(name, eager_bytes)]
            self._prune(self._spare_s(), known=weighed if _compiles(self.recipe) else tuple(self.gains))
            idle = self.recipe - set(self._active())
            obstacles = {remedy.name: remedy.obstacle() for remedy in self._best.remedies} if self._best else {}
            self.reasons |= {name: obstacles.get(name) or IDLE for name in idle}
            self.recipe -= idle
            self.advice = [advice for each in (self._best.remedies if self._best else ()) if (advice := each.advice())]
            if self.recipe and self._best and self._best.keep_only(self.recipe):
                self._winner = self._best
        finally:
            for forward in self._forwards:
                if forward is not self._winner:
                    forward.retire()

    def winner(self) -> RemediedForward | None:
        """It has the search's traces and compiled regions, so the user's first call builds nothing."""
        if self.recipe:
            self._winner = self._winner or self._forward(self.recipe)
            self._winner.set_strict(False)
        return self._winner

    def forget(self) -> None:
        if self._winner:
            self._winner.retire()
        self._tracer.forget()

    def prove(self, forward: Runnable, around_before: Around) -> tuple[Timing, Timing, float]:
        """The time without the plan, then the time and error of the very `forward` that the user is handed."""
        if forward is self._best:  # it is warm, and has been checked
            error = self._error
        elif isinstance(forward, RemediedForward):
            self.trials.warm_up(forward)
            error = self.trials.check(forward)
        else:
            error = max(checker.eager_error for checker in self.trials.checkers)
        self.trials.run(forward)
        trials = self.eager_trials
        try:
            return *trials.compare(self._eager, forward, to_report=True, around_first=around_before), error
        except torch.OutOfMemoryError:  # left before the second try, since the error holds the first's tensors
            if not isinstance(forward, RemediedForward):
                raise
        timings = trials.compare_apart(self._eager, forward, around_before)
        self.trials.warm_up(forward)  # on all the batches
        return *timings, error

    def kept(self, forward: RemediedForward) -> list[KeptRemedy]:
        return [
            KeptRemedy(
                name=r.name,
                change=r.summary() or "",
                gain=self.gains.get(r.name),
                error=self.errors[r.name],
                options=dict(r.options),
            )
            for r in forward.remedies
        ]

    def rejected(self) -> list[RejectedRemedy]:
        return [
            RejectedRemedy(name=name, reason=self.reasons[name]) for name in known_remedies() if name not in self.recipe
        ]

    def _admit(self, names: Sequence[str]) -> None:
        """Take in all of these that work and keep the results, halving the list to find those that do not."""
        acted = names
        try:
            with self._trial(self.recipe | set(names), f"Trying {_listed(names)}") as forward:
                acted = [name for name in names if _has_changed(forward, name)] or names
                self._adopt(forward)
        except Rejected as rejection:
            if len(acted) <= 1 or isinstance(rejection, OutOfTime):
                self.reasons |= dict.fromkeys(acted, str(rejection))
            else:
                self._admit(acted[: len(acted) // 2])
                self._admit(acted[len(acted) // 2 :])
            if idle := [name for name in names if name not in acted]:
                self._admit(idle)
        else:
            self.compile_s = max(self.compile_s, self._warm_up_s)
            self._reserve_s = self._proof_s()
            # That paid for the trace, which the next trials share. Those that generate still build several graphs.
            self._cost_s[False] = self._warm_up_s / 8 if self.trials.stream.short_steps else 0

    def _proof_s(self) -> float:
        """Eager's activations may not fit beside a plan's CUDA graphs."""
        with suppress(torch.OutOfMemoryError):
            return self._proof_s_from_eager()
        assert self._best
        with self.trials.released(self._best):
            return self._proof_s_from_eager()

    def _proof_s_from_eager(self) -> float:
        started_s, steps = self._now_s(), self.trials.stream.steps
        if not self.trials.stream.short_steps:
            self.trials.run(self._eager)
            return PROOF_PASSES * (self._now_s() - started_s) + self.compile_s / 4
        for count, step in enumerate(steps, 1):
            self.trials.on([step]).run(self._eager)
            self.eager_trials = self.trials.on(steps[:count])
            if (self._now_s() - started_s) * (count + 1) / count > EAGER_PASS_S:
                break
        return (FIRST_ROUNDS // 2 + 1) * (self._now_s() - started_s)

    def _prune(self, spare_s: float, known: Collection[str] = ()) -> None:
        """Leave out each remedy in turn, the doubtful first. An idle one may then take its places."""
        done = {*known, *(name for name in self.recipe if known_remedies()[name].compiles)}
        done |= set(FOR_ANY_PROMPT) if self.trials.stream.short_steps and "static-cache" in self._active() else set()
        done |= {each.name for each in (self._best.remedies if self._best else ()) if not each.can_be_left_out()}
        while waiting := [name for name in self._active() if name not in done]:
            name = min(
                waiting,
                key=lambda name: (
                    known_remedies()[name].repairs_tracing,
                    name not in DOUBTFUL,
                    self.gains.get(name, 1),
                ),
            )
            done.add(name)
            try:
                is_unproven = name in DOUBTFUL and name not in self.gains  # so it must not stay untimed
                with self._trial(
                    self.recipe - {name}, f"Trying without {name}", 0 if is_unproven else spare_s
                ) as forward:
                    helps, times = self._weigh(name, with_it=self._best or self._eager, without=forward)
                    if helps:
                        raise Rejected(f"it is needed: {times}")
                    self._adopt(forward)
                    self.reasons[name] = f"no clear gain: {times}"
                    self._needless.add(name)
            except OutOfTime:
                return
            except Rejected:
                continue

    def _weigh_compiling(self) -> str | None:
        """Why not to try a compiler: only if that would make the search long, and little is left for it to fuse."""
        if not (self._best and self._best.needs_tracing and gpu_in_use()):
            return None
        prospect = prospect_of(self._rewritten[self._best])
        self._cost_s[True] = min(prospect.compile_s, self.budget_s / 3)  # a guess must not rule it out
        fits = self._now_s() + prospect.compile_s + self._reserve_s + self._spare_s() <= self.deadline_s
        is_captured = "cuda-graph" in self._active()  # else fusing also spares the host, by more than can be told
        traced = self.trials.on(self.trials.stream.steps[:1])  # the prospect is for its sizes
        if fits or not is_captured or prospect.repays(traced.step_us(self._best), PAYBACK_S):
            return None
        return f"it would take about {prospect.compile_s:.0f} s to compile, and little is left for it to fuse"

    def _weigh_memory(self, name: str, eager_bytes: int) -> bool:
        """Past FREE_GROWTH, a remedy stays only if it gains more than it raises the peak. False if it is not past."""
        best = self._best
        assert best
        if (with_bytes := self.trials.peak_bytes(best)) <= FREE_GROWTH * eager_bytes:
            return False
        with suppress(Rejected), self._trial(self.recipe - {name}, f"Trying without {name}, for memory") as forward:
            helps, times = self._weigh(name, with_it=best, without=forward)
            best.release()
            try:
                growth = with_bytes / max(eager_bytes, self.trials.peak_bytes(forward))
                if helps and (growth <= FREE_GROWTH or self.gains[name] > growth):
                    raise Rejected(f"it is needed: {times}")
                self._adopt(forward)
            finally:
                if self._best is best:
                    self.trials.warm_up(best)
            cause = f"it raises peak memory by {growth - 1:.0%}" if helps else "no clear gain"
            self.reasons[name] = f"{cause}: {times}"
        return True

    def _could_gain(self, remedy: Remedy) -> bool:
        if remedy.precision == "memory":
            return any(map(checkpoints_in, self._tracer.graphs))
        return not self.trials.checkers[0].autocast

    def _advertise(self, name: str) -> None:
        try:
            with self._trial(self.recipe | {name}, f"Timing {name}, which is not allowed", self._cost_s[True]) as trial:
                if _has_changed(trial, name) and self._weigh(name, trial, self._best or self._eager)[0]:
                    self.reasons[name] += f"; it would make the step {self.gains[name]:.2f}x as fast"
        except Rejected:
            pass

    def _add_if_faster(self, names: Sequence[str]) -> None:
        if not names:
            return
        try:
            with self._trial(self.recipe | set(names), f"Trying {_listed(names)}", self._spare_s()) as forward:
                if not any(_has_changed(forward, name) for name in names):
                    raise Rejected(IDLE)
                helps, times = self._weigh(names[0], with_it=forward, without=self._best or self._eager)
                del self.gains[names[0]]  # it is theirs together
                if not helps:
                    raise Rejected(f"no clear gain: {times}")
                self._adopt(forward)
        except Rejected as rejection:
            self.reasons |= dict.fromkeys(names, str(rejection))

    def _add_compiler(self, name: str) -> None:
        """First on top of our rewrites; failing that, without them, since they can stand in its way."""
        # A CUDA graph that gained nothing before may gain now that the kernels are shorter.
        recipe = self.recipe | {name} | {each for each in self._needless if not known_remedies()[each].rewrites()}
        rewrites = {each for each in self._active() if known_remedies()[each].rewrites()}
        alone = frozenset(each for each in recipe if each == name or not known_remedies()[each].rewrites())
        has_run = False  # on top of our rewrites; it seldom does better without them
        for candidate in [recipe, alone] if rewrites else [recipe]:
            message = f"Trying {name}" + ("" if candidate is recipe else " without our rewrites")
            try:
                spare_s = self._spare_s() if candidate is not recipe and has_run else 0
                with self._trial(candidate, message, spare_s) as forward:
                    has_run = True
                    helps, times = self._weigh(name, with_it=forward, without=self._best or self._eager)
                    if not helps:
                        raise Rejected(f"no clear gain: {times}")
                    if (1 - 1 / self.gains[name]) * PAYBACK_S < (warm_up_s := self._warm_up_s):
                        raise Rejected(f"its gain does not repay {warm_up_s:.0f} s of compiling: {times}")
                    left_out = self.recipe - candidate
                    self._adopt(forward)
                    self.compile_s += warm_up_s
                    self.reasons |= dict.fromkeys(left_out, f"{name} is faster without our rewrites")
                    return
            except Rejected as rejection:
                self.reasons.setdefault(name, str(rejection))

    @contextmanager
    def _trial(self, recipe: Recipe, message: str, spare_s: float = 0) -> Iterator[RemediedForward]:
        """Yields the recipe's `forward`, warm. Any failure, within the block too, comes out as Rejected."""
        started_s, compiles = self._now_s(), _compiles(recipe)
        if started_s + self._cost_s[compiles] + self._reserve_s + spare_s > self.deadline_s:
            raise OutOfTime("too little of the time budget was left to try it")
        self.progress.doing(message)
        forward = self._forward(recipe)
        self._forwards.append(forward)
        try:
            with compiling_until(lambda: compiles and self._is_late()):
                self._rewritten[forward] = forward.rewriter.rewritten = []
                self.trials.warm_up(forward)
                forward.rewriter.rewritten = None
                self._warm_up_s = self._now_s() - started_s
                if forward.needs_tracing and not forward.traced_anything:
                    raise Rejected("Dynamo could trace no part of the model")
                yield forward
        except Exception as error:
            explained = isinstance(error, Rejected | DifferentResults | CompileTimeout)
            reason = str(error) if explained else f"it failed with {describe_failure(_root_cause(error))}"
            traceback.clear_frames(error.__traceback__)  # they hold the failed step's tensors
            self.model.zero_grad()
            reason = f"it changed the results: {reason}" if isinstance(error, DifferentResults) else reason
            raise Rejected(reason) from None
        finally:
            if forward is not self._best:
                forward.retire()
                self._rewritten.pop(forward, None)
            self._cost_s[compiles] = self._now_s() - started_s

    def _forward(self, recipe: Recipe) -> RemediedForward:
        forward = RemediedForward(
            self.model, recipe, strict=True, optimizer=self.optimizer, tracer=self._tracer, options=self.options
        )
        forward.notices.is_quiet = True
        self._tracer.say_what_is_untraced(forward.notices)
        return forward

    def _spare_s(self) -> float:
        """Leaving remedies out seldom gains much, so it gets only the start of a long budget."""
        return max(0, self.budget_s - max(PRUNING_S, PRUNING_SHARE * self.budget_s))

    def _weigh(self, name: str, with_it: Runnable, without: Runnable) -> tuple[bool, str]:
        remedy = known_remedies()[name]
        expects_gain = remedy.rewrites() and not (name in DOUBTFUL or remedy.precision)  # and costs nothing to keep
        before, after = self.trials.compare(without, with_it, expects_gain=expects_gain)
        self.gains[name] = before.median_us / after.median_us
        gains = leads(after, before) if expects_gain else is_faster(after, before)
        helps = not is_faster(before, after) if remedy.saves_memory else gains
        return helps, f"{duration(after.median_us)} with it, {duration(before.median_us)} without"

    def _adopt(self, forward: RemediedForward) -> None:
        self._error = self.trials.check(forward)
        if self._best:
            self._best.retire()
        self._best, self.recipe = forward, frozenset(remedy.name for remedy in forward.remedies)
        self.errors |= dict.fromkeys(self.recipe, self._error)

    def _active(self) -> list[str]:
        return [remedy.name for remedy in self._best.remedies if remedy.summary()] if self._best else []

    def _is_late(self) -> bool:
        """Asked for each node that a compiler visits, so the plain clock, which is never behind ours, goes first."""
        latest_s = self.deadline_s - self._reserve_s
        return time.monotonic() > latest_s and self._now_s() > latest_s

    def _now_s(self) -> float:
        """The clock stands still for one-time builds."""
        return time.monotonic() - sum(remedy.one_time_s for each in self._forwards for remedy in each.remedies)


def _has_changed(forward: RemediedForward, name: str) -> bool:
    return any(remedy.name == name and remedy.summary() for remedy in forward.remedies)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) if 0 < len(names) < 4 else f"{len(names)} remedies together"


def _compiles(recipe: Recipe) -> bool:
    return any(known_remedies()[name].compiles for name in recipe)


def _root_cause(error: BaseException) -> BaseException:
    """Dynamo wraps a backend's error in a page of advice."""
    return getattr(error, "inner_exception", error)
