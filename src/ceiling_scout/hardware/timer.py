"""The one timer: wall time for steps, device time for kernels. Variants take turns, so that drift hits all alike."""

import bisect
import itertools
import math
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import msgspec
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from ceiling_scout.compat.torch import profiler_enabled
from ceiling_scout.hardware import nvml
from ceiling_scout.utils.errors import ScoutError

Work = Callable[[], object]

SHARED_GPU = "Another process is using this GPU, so times read high."
_WINDOW = "ceiling_scout timed call"
_DRIVER_CALL = re.compile(r"(cuda|cu|hip)[A-Z]")


class Timing(msgspec.Struct, frozen=True):
    samples_us: tuple[float, ...]  # one a round, so two variants' samples pair up
    warnings: tuple[str, ...] = ()

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def spread_us(self) -> float:
        """The width of the middle half of the samples."""
        if len(self.samples_us) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.samples_us, n=4, method="inclusive")
        return high - low


def gpu_in_use() -> bool:
    return torch.cuda.is_initialized()


def synchronize() -> None:
    if gpu_in_use():
        torch.cuda.synchronize()


def time_steps(
    steps: Mapping[str, Work], *, rounds: int = 20, warmup: int = 1, peak_us: float = 0.0, warns: bool = True
) -> dict[str, Timing]:
    """Synchronized wall time. `peak_us` is the least time the datasheet allows; a faster one is flagged."""
    for _ in range(warmup):
        for step in steps.values():
            step()
    conditions = Conditions(warns)
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for name in _turns(steps, rounds):
        synchronize()
        start = time.perf_counter()
        steps[name]()
        synchronize()
        samples[name].append((time.perf_counter() - start) * 1e6)
        conditions.look()
    return {name: _timing(times, conditions, peak_us) for name, times in samples.items()}


def time_kernels(
    calls: Mapping[str, Work], *, cold_l2: bool = True, rounds: int = 20, peak_us: float = 0.0
) -> dict[str, Timing]:
    """The time in which each call keeps the device busy, on any stream, without the cost of launching.

    On a CPU, which has no launches to leave out, this is wall time.
    """
    for call in calls.values():
        call()
    if not gpu_in_use():
        return time_steps(calls, rounds=rounds, warmup=0, peak_us=peak_us)
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    # Written rather than read: a call then pays for evicting as many dirty lines as it can leave behind.
    evictor = torch.empty(4 * l2_bytes if cold_l2 else 0, dtype=torch.uint8, device="cuda")
    conditions = Conditions()
    order = list(_turns(calls, rounds))
    with profiling() as profiler:
        for name in order:
            evictor.zero_()
            torch.cuda.synchronize()
            with record_function(_WINDOW):
                calls[name]()
                torch.cuda.synchronize()
            conditions.look()
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name, busy_us in zip(order, _busy_us_by_window(profiler), strict=True):
        if busy_us:  # the profiler can drop a record
            samples[name].append(busy_us)
    for name, times in samples.items():
        if not times:
            raise ScoutError(f"The profiler saw no GPU work from {name}. Stop any other profiler, such as Nsight.")
    return {name: _timing(times, conditions, peak_us) for name, times in samples.items()}


class Laps:
    """Times a loop that is running anyway, without stalling it: the host stays free to run ahead of the GPU."""

    def __init__(self) -> None:
        self._host_s: list[float] = []
        self._events: list[torch.cuda.Event] = []

    def mark(self) -> None:
        self._host_s.append(time.perf_counter())
        if gpu_in_use():
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()

    def times_us(self) -> list[float]:
        if len(self._events) < len(self._host_s):
            return [(end - start) * 1e6 for start, end in itertools.pairwise(self._host_s)]
        synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(self._events)]


class Conditions:
    """Watches for what spoils a measurement: other work on the card, and throttled clocks."""

    def __init__(self, watches: bool = True) -> None:
        synchronize()
        watches = watches and gpu_in_use()  # asking the driver can take a second
        self._card = f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}" if watches else ""
        self._shared = bool(self._card) and nvml.busy_with_other_work(self._card)
        self._throttles: set[str] = set()
        self._looked_s = -math.inf

    def look(self) -> None:
        if self._card and time.monotonic() - self._looked_s > 0.1:
            self._throttles |= nvml.throttle_causes(self._card)
            self._looked_s = time.monotonic()

    def warnings(self) -> list[str]:
        found = [f"The GPU's clock was held down by {cause} while it was timed." for cause in sorted(self._throttles)]
        return found + [SHARED_GPU] * self._shared


@contextmanager
def profiling(**options: bool) -> Iterator[profile]:
    """The PyTorch profiler, without its chatter."""
    if profiler_enabled():
        raise ScoutError("Another PyTorch profiler is running, and only one can. Stop it first.")
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * gpu_in_use()
    with ExitStack() as stack:
        with warnings.catch_warnings(), ExitStack() as while_starting:
            warnings.simplefilter("ignore")
            if "KINETO_LOG_LEVEL" not in os.environ:  # read once, when the first profiler starts
                os.environ["KINETO_LOG_LEVEL"] = "6"
                while_starting.callback(os.environ.pop, "KINETO_LOG_LEVEL")
            profiler = stack.enter_context(profile(activities=activities, **options))  # type: ignore[arg-type]
        stack.callback(synchronize)
        yield profiler


def detach_profiler() -> None:
    """Once used, CUPTI stays attached and adds a third to the cost of every launch, unless it is torn down.

    An empty recording does that, so that no real one is at stake. Before CUDA 12.6 it breaks CUDA graphs.
    """
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if not gpu_in_use() or cuda < (12, 6) or "TEARDOWN_CUPTI" in os.environ:
        return
    os.environ["TEARDOWN_CUPTI"] = "1"
    try:
        with profiling():
            pass
        for _ in range(5):  # the teardown finishes on another thread, at some later CUDA call
            time.sleep(0.01)
            torch.cuda.synchronize()
    finally:
        del os.environ["TEARDOWN_CUPTI"]


def _turns(variants: Mapping[str, Work], rounds: int) -> Iterator[str]:
    """Each round starts with another variant, so that none always follows the same one."""
    names = list(variants)
    for index in range(rounds):
        first = index % len(names)
        yield from names[first:] + names[:first]


def _timing(samples_us: list[float], conditions: Conditions, peak_us: float) -> Timing:
    found = conditions.warnings()
    median_us = statistics.median(samples_us)
    if median_us < peak_us:
        found.append(f"Impossible: {median_us:.4g} µs beats the {peak_us:.4g} µs that the GPU's peak allows.")
    return Timing(tuple(samples_us), tuple(found))


def _busy_us_by_window(profiler: profile) -> list[float]:
    """Device work belongs to the window that launched it; the two clocks are too loosely tied to compare."""
    assert profiler.profiler is not None and profiler.profiler.kineto_results is not None
    events = profiler.profiler.kineto_results.events()
    host = [event for event in events if event.device_type() == DeviceType.CPU]
    windows = sorted((event.start_ns(), event.end_ns()) for event in host if event.name() == _WINDOW)
    launched_ns = {event.correlation_id(): event.start_ns() for event in host if _DRIVER_CALL.match(event.name())}
    busy_ns, busy_until_ns = [0] * len(windows), 0
    device = (event for event in events if event.device_type() != DeviceType.CPU and not event.is_user_annotation())
    for event in sorted(device, key=lambda event: event.start_ns()):
        launch_ns = launched_ns.get(event.correlation_id(), event.start_ns())
        index = bisect.bisect(windows, (launch_ns, math.inf)) - 1
        if index >= 0 and launch_ns <= windows[index][1]:
            busy_ns[index] += max(0, event.end_ns() - max(event.start_ns(), busy_until_ns))
            busy_until_ns = max(busy_until_ns, event.end_ns())
    return [ns / 1e3 for ns in busy_ns]
