"""Decide which of the things that repeat in a script is its step, and record that."""

import math
import os
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

from ceiling_scout.schema.workload import Workload
from ceiling_scout.utils.errors import ScoutError

if TYPE_CHECKING:
    from ceiling_scout.record.live.graphs import CaptureWatch
    from ceiling_scout.record.live.recorder import Recorder

OVERTAKEN_AFTER = 3  # turns of another thing of the same sort, while the one we follow made none
MAX_FALLBACKS = 16
SETTLED_LOOP_S = 2.0
MAX_REQUEST_CALLS = 100  # of a model; the profiler's records of more would take minutes to read


class Sign(IntEnum):
    """Weakest first: a stronger sign takes over as soon as it is seen."""

    LOOP = 0
    WORKER = 1
    CALL = 2
    REQUEST = 3
    OPTIMIZER = 4


_A_STEP_IS = {
    Sign.LOOP: "one turn of the loop at line {key} of the script",
    Sign.WORKER: "one call of the model on a worker thread",
    Sign.CALL: "the time from one call of the model to the next",
    Sign.REQUEST: "one request: a whole call of generate or of a pipeline",
    Sign.OPTIMIZER: "the time from one optimizer step to the next",
}


@dataclass
class _Candidate:
    sign: Sign
    key: int
    recorder: "Recorder"
    done_at_s: float | None = None
    note: str = ""

    def workload(self) -> Workload:
        workload = self.recorder.workload(marks_ends=self.sign is Sign.OPTIMIZER)
        workload.notes.append(f"A step is {_A_STEP_IS[self.sign].format(key=self.key)}.")
        workload.notes[:0] = [self.note] * bool(self.note)
        return workload


class StepDetector:
    """Calls `deliver` once. At once for a sure step; at the end for one that a better sign could replace."""

    def __init__(
        self, skip: int, steps: int, deliver: Callable[[Workload], None], fail: Callable[[Exception], None], hurry: bool
    ) -> None:
        self.expects_training = False
        self._skip, self._steps, self._deliver, self._fail, self._hurry = skip, steps, deliver, fail, hurry
        self._process, self.thread = os.getpid(), threading.get_ident()  # data loaders inherit our patches
        self._strongest = Sign.LOOP
        self._following: _Candidate | None = None
        self._fallbacks: dict[tuple[Sign, int], _Candidate] = {}
        self._turns: Counter[int] = Counter()
        self._calls = self._calls_before = 0  # of models, in this optimizer step and the one before
        self._finished = self._busy = self._has_restarted = False
        self.captures: CaptureWatch | None = None
        self._lock = threading.RLock()
        self._requests = self._request_calls = 0
        self._worker_calls = 0  # since the main thread's last call of a model
        self._requesting: int | None = None  # the thread whose request is being recorded or timed

    def see(self, sign: Sign, key: int) -> None:
        self._guarded(self._see, sign, key)

    def begin_request(self) -> None:
        """On any thread, since a request ends on the one where it began."""
        self._guarded(self._begin_request, any_thread=True)

    def begin_worker_call(self) -> None:
        """Ended by `end_request`. A server's threads come and go, so each call stands alone, as a request does."""
        self._guarded(self._begin_worker_call, any_thread=True)

    def see_call_in_request(self) -> None:
        if self._requesting == threading.get_ident():
            self._request_calls += 1
            if self._request_calls > MAX_REQUEST_CALLS and self._following:
                self._following.note = f"The request is cut off after {MAX_REQUEST_CALLS} calls of the model."
                self.end_request()

    def end_request(self) -> None:
        if self._requesting == threading.get_ident():
            self._guarded(self._end_request, any_thread=True)

    def see_loop(self, line: int, ended: bool) -> bool:
        """Whether later turns of this loop can still matter."""
        if self._finished or self._strongest is not Sign.LOOP:
            return False
        self._guarded(self._loop_ended if ended else self._turn, Sign.LOOP, line)
        known = self._fallbacks.get((Sign.LOOP, line))
        return known is None or known.done_at_s is None or (self._hurry and known.done_at_s < math.inf)

    def finish(self) -> bool:
        """The script is over. Whether there was anything to report."""
        self._guarded(self._conclude)
        return self._finished

    def give_way(self) -> None:
        """A profiler is starting. If it is the script's, ours must stop, as two at once crash the process."""
        if not self._busy and not (self.captures and self.captures.is_starting):
            self._guarded(self._refuse_profiler)

    def _refuse_profiler(self) -> None:
        raise ScoutError("The script runs a profiler of its own. Switch that off, or give its file to `trace`.")

    def _guarded(self, action: Callable[..., None], *args: object, any_thread: bool = False) -> None:
        """A fault of ours must not end the user's run."""
        thread = threading.get_ident()
        if self._finished or self._process != os.getpid() or not (any_thread or thread == self.thread):
            return
        with self._lock:
            if self._finished or self._requesting not in (None, thread):  # only that thread can stop its profiler
                return
            self._busy = True
            try:
                action(*args)
            except Exception as error:
                self._finished = True
                self._let_go()
                self._fail(error)
            finally:
                self._busy = False
                if self._finished and self.captures:
                    self.captures.is_paused = True

    def _begin_request(self) -> None:
        """The first is recorded in case it is the only one. After the warm-up, one is recorded and the next timed."""
        on_main = threading.get_ident() == self.thread
        if self._strongest > Sign.REQUEST:
            return self._see(Sign.CALL, 0) if on_main else None
        if self._following and self._following.recorder.is_recording and not on_main:
            return None
        number, self._requests = self._requests, self._requests + 1
        if number in (0, self._skip):
            self._record_one(
                Sign.REQUEST, "This was the script's first request, so its times include warm-up." * (number == 0)
            )
        elif number == self._skip + 1:
            self._time_one(Sign.REQUEST)
        return None

    def _begin_worker_call(self) -> None:
        """These take over only while the main thread calls no model, as once it has warmed a server up."""
        is_taken = self._following and self._following.recorder.is_recording
        if is_taken or self.expects_training or self._strongest > Sign.CALL:
            return
        number, self._worker_calls = self._worker_calls, self._worker_calls + 1
        if number:  # a loop that hands out the work would be recorded without its ops
            self._strongest = max(self._strongest, Sign.WORKER)
        if number == max(self._skip, 1):
            self._record_one(Sign.WORKER)
        else:
            self._time_one(Sign.WORKER)

    def _record_one(self, sign: Sign, note: str = "") -> None:
        self._let_go()
        self._following = _Candidate(sign, 0, self._recorder(skip=0, steps=1), note=note)
        self._following.recorder.boundary()
        self._strongest, self._requesting, self._request_calls = sign, threading.get_ident(), 0

    def _time_one(self, sign: Sign) -> None:
        if self._following and self._following.sign is sign:
            self._following.recorder.restart_clock()
            self._requesting, self._request_calls = threading.get_ident(), 0

    def _end_request(self) -> None:
        self._requesting = None
        if self._following:
            self._following.recorder.boundary()
            if self._following.recorder.is_done and not self.expects_training:
                self._conclude()

    def _see(self, sign: Sign, key: int) -> None:
        self._calls += sign is Sign.CALL
        self._worker_calls = 0
        if sign >= self._strongest:
            self._turn(sign, key)
        elif self._strongest is Sign.OPTIMIZER and self._calls > self._calls_before:
            self._leave_out_step()

    def _leave_out_step(self) -> None:
        """It holds an evaluation or the like, which would skew the report, and fill memory if it is long."""
        candidate = self._following
        if candidate is None or not candidate.recorder.is_recording:
            return
        if candidate.recorder.whole_steps:
            candidate.recorder.cut_short()
        elif not self._has_restarted:  # once only, since every step may be longer than the last
            self._has_restarted = True
            candidate.recorder.finish()
            candidate.recorder = self._recorder(skip=0)

    def _turn(self, sign: Sign, key: int) -> None:
        if (known := self._fallbacks.get((sign, key))) and known.done_at_s:
            if self._hurry and sign is Sign.LOOP and time.monotonic() - known.done_at_s > SETTLED_LOOP_S:
                known.done_at_s = math.inf
                if not self.expects_training:  # else the loop only prepares the data
                    self._conclude()
            return
        if self._following is None or self._following.key != key:
            self._turns[key] += 1
            if self._following and sign == self._strongest and self._turns[key] < OVERTAKEN_AFTER:
                return
            if sign is Sign.LOOP and len(self._fallbacks) >= MAX_FALLBACKS:
                return
            self._follow(sign, key)
        self._turns.clear()
        if sign is Sign.OPTIMIZER:
            self._calls, self._calls_before = 0, self._calls
        self._advance()

    def _follow(self, sign: Sign, key: int) -> None:
        self._let_go()
        steps_gone = self._turns[key] - (sign is not Sign.OPTIMIZER)  # an optimizer marks a step's end
        self._following = _Candidate(sign, key, self._recorder(skip=max(0, self._skip - steps_gone)))
        self._strongest = sign

    def _recorder(self, skip: int, steps: int | None = None) -> "Recorder":
        from ceiling_scout.record.live.recorder import Recorder  # needs torch, which the script must import first

        return Recorder(skip, steps or self._steps, self.captures)

    def _advance(self) -> None:
        candidate = self._following
        assert candidate is not None
        candidate.recorder.boundary()
        if candidate.recorder.is_done:
            candidate.done_at_s = time.monotonic()
            self._let_go()
            if candidate.sign is Sign.OPTIMIZER or (candidate.sign is Sign.CALL and not self.expects_training):
                self._conclude()

    def _loop_ended(self, sign: Sign, line: int) -> None:
        if self._following and self._following.key == line:
            if self._following.recorder.has_recording:
                self._following.recorder.boundary(is_last=True)
                self._following.done_at_s = time.monotonic()  # so that a loop around it gets its turn
            self._let_go()

    def _let_go(self) -> None:
        candidate, self._following = self._following, None
        if candidate and candidate.recorder.has_recording:
            candidate.recorder.finish()
            if candidate.sign is not Sign.OPTIMIZER or candidate.recorder.whole_steps:  # else only the script's tail
                self._fallbacks[candidate.sign, candidate.key] = candidate

    def _conclude(self) -> None:
        self._let_go()

        def merit(candidate: _Candidate) -> tuple[Sign, bool, float]:
            times_us = candidate.recorder.step_times_us()
            return candidate.sign, bool(times_us), statistics.median(times_us or [0])

        for candidate in sorted(self._fallbacks.values(), key=merit, reverse=True):
            workload = candidate.workload()
            if workload.ops:
                self._finished = True
                self._fallbacks.clear()
                self._deliver(workload)
                return
