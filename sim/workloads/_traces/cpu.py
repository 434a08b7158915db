"""Makes tasks of a Kineto trace of a job that ran on CPUs, with gloo or with our backend."""

import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hccl_compiler.collective import Kind
from sim.workloads._traces import records
from sim.workloads._traces.calls import EXCHANGES, MESSAGES, Call, kind_of
from sim.workloads._traces.events import OPERATION, Event, Site, tensors_of
from sim.workloads._traces.records import OPERATOR, OURS, RECORD
from sim.workloads._traces.trace import Program, Task, Trace, step_of

NEEDS_GRADIENTS = re.compile(r"torch.distributed.ddp.reducer::copy_bucket_to_grad|Optimizer.step#")
"""By these events DDP has waited for its AllReduces, which leaves no record."""

_WORK = re.compile(r"(gloo|mpi):")
_WAIT_TENSOR = "_c10d_functional::wait_tensor"
_MOST_QUEUED = 1000
_LONG_IDLE_US = 200
"""Longer than Python takes from one operator to the next."""

Span = tuple[float, float]


@dataclass(eq=False)
class _Launch:
    call: Call
    event: Event
    blocked: Span | None = None
    """When the program waited for it."""


def find_works(host: Iterable[Event]) -> list[Event]:
    """The labels with which gloo marks the running of a call, mostly on threads of its own."""
    return [event for event in host if _WORK.match(event.name)]


def describe_calls(sites: list[Site], works: list[Event]) -> None:
    """Gives each call the times and the type that its work has."""
    sites = [site for site in sites if not site.is_for_a_device]
    started = [(site.event.start, call) for site in sites for call in site.calls]
    made_us = {call: time for time, call in started}
    waiting = deque[Call](maxlen=_MOST_QUEUED)
    in_parts, seen = None, 0
    for work in works:
        while seen < len(started) and started[seen][0] <= work.start:
            waiting.append(call := started[seen][1])
            in_parts = call if call.kind == Kind.REDUCE_SCATTER else in_parts
            seen += 1
        tensors = tensors_of(work)
        call = next((c for c in waiting if _performs(work.name, tensors.total, c)), None)
        if call:
            waiting.remove(call)
            call.start_us, call.time_us = made_us[call], work.end - made_us[call]
            call.dtype = call.dtype or tensors.dtype
            call.worker = None if call.kind in MESSAGES else work.thread
            if not call.is_sized:
                call.input_count = tensors.total
        elif in_parts and in_parts.start_us is not None:  # an AllReduce for each share of a list
            in_parts.time_us = max(in_parts.time_us or 0, work.end - in_parts.start_us)


def _guess_groups(trace: Trace, calls: list[Call]) -> None:
    """gloo starts two threads for each group, so their ids rise in the order of the groups."""
    threads = {call.worker for call in calls if isinstance(call.worker, tuple)}
    in_order = sorted(threads, key=lambda thread: (len(thread[1]), thread[1]))
    places: dict[object, int] = {each: at for at, each in enumerate(in_order)}
    groups = tuple(trace.groups.values())
    for call in calls:
        if (at := places.get(call.worker)) is not None:
            call.likely_groups = groups[at // 2 : len(groups) - (len(places) - 1 - at) // 2]


def _performs(work: str, count: int | None, call: Call) -> bool:
    kind = kind_of(work)
    if call.kind == Kind.REDUCE_SCATTER:
        return kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER)
    if kind in (Kind.ALL_REDUCE, Kind.BROADCAST) and None not in (count, call.input_count):
        return kind == call.kind and count == call.input_count
    return kind == call.kind or (kind in EXCHANGES and call.kind in EXCHANGES)


def add_cpu_tasks(
    trace: Trace, host: list[Event], sites: list[Site], works: list[Event], window: Span
) -> None:
    """Operators are compute. The time between them is the host's, unless it waits for a call."""
    describe_calls(sites, works)
    launches = [_Launch(call, site.event) for site in sites for call in site.calls]
    for launch in launches:
        if "monitored_barrier" in launch.event.name:  # it runs in its caller, with no work
            start, end = launch.blocked = launch.event.start, launch.event.end
            launch.call.start_us, launch.call.time_us = start, end - start
    _guess_groups(trace, [launch.call for launch in launches])
    launches += _our_launches(trace, host)
    launches.sort(key=lambda launch: launch.event.start)
    callers = {launch.event.thread for launch in launches}
    workers = {work.thread for work in works} - callers
    events = [e for e in host if e.thread not in workers and not _WORK.match(e.name)]
    waits = _Waits(events)
    for launch in launches:
        launch.blocked = launch.blocked or waits.blocked_by(launch)

    is_idle = [(e.start, e.end) for e in events if e.name.startswith(OURS)]
    is_idle += [launch.blocked for launch in launches if launch.blocked]
    calling = [(e.start, e.end) for e in events if e.name.startswith((OPERATOR, RECORD))]
    operators = [
        (e.start, e.end) for e in events if e.category == OPERATION and step_of(e.name) is None
    ]
    clock = _Clock(operators, calling, is_idle)

    launches = [launch for launch in launches if window[0] <= launch.event.start < window[1]]
    moments = [(launch.event.start, False, launch) for launch in launches]
    moments += [(min(e.blocked[1], window[1]), True, e) for e in launches if e.blocked]
    program, tasks, now = Program(trace), dict[_Launch, Task](), window[0]
    for time, is_wait, launch in [*sorted(moments, key=lambda m: m[:2]), (window[1], False, None)]:
        compute_us, host_us = clock.between(now, time)
        program.spend("host", host_us, now)
        program.spend("operators", compute_us, now, computes=True)
        if launch and is_wait:
            program.wait(tasks[launch])
        elif launch:
            tasks[launch] = program.launch(launch.call, time)
        now = time
    trace.length_us = window[1] - window[0]
    trace.notes.append("compute is the time of the operators on the CPU that was traced")
    if any(site.calls and site.is_for_a_device for site in sites):
        trace.warnings.append(
            "The trace has no GPU's kernels, so it shows neither the device's compute nor what "
            "waits for a collective. On GPUs, profile with ProfilerActivity.CUDA too."
        )


def _our_launches(trace: Trace, host: list[Event]) -> list[_Launch]:
    """The lengths of our backend's events are the simulator's own time, which means nothing."""
    launches: dict[str, _Launch] = {}
    for event in host:
        if event.name.startswith(OURS):
            name, facts = event.name.split()[0].removeprefix(OURS), records.facts_of(event.name)
            if name == "call":
                launches[facts["id"]] = _Launch(records.from_facts(facts, trace), event)
            elif launch := launches.get(facts.get("id", "")):
                if name == "wait":
                    launch.blocked = launch.blocked or (event.start, event.end)
                elif name == "source":
                    launch.call.peer = int(facts["peer"])
    records.warn_of_gaps(trace, launches)
    return list(launches.values())


class _Waits:
    """Infers when the program waited for a call, as gloo does not record it."""

    def __init__(self, events: list[Event]) -> None:
        self._marks = sorted(time for event in events for time in (event.start, event.end))
        self._starts = [event.start for event in events]
        self._busy = _Cover([(e.start, e.end) for e in events if e.name.startswith("aten::")])
        needs = [e.start for e in events if NEEDS_GRADIENTS.match(e.name)]
        needs += [e.end for e in events if e.name == _WAIT_TENSOR or step_of(e.name) is not None]
        self._needs = sorted(needs)

    def blocked_by(self, launch: _Launch) -> Span | None:
        call, returned = launch.call, launch.event.end
        if call.end_us is None:  # nothing shows its end, so it ran until its result was needed
            if call.blocks or call.blocks is None:
                return returned, returned
            needed = self._next(self._needs, returned)
            return None if needed is None else self._idle_before(needed, returned)
        ended = max(call.end_us, returned)
        if call.blocks:
            # gloo's thread may close its label after the caller has gone on.
            return returned, min(ended, self._next(self._starts, returned) or ended)
        start, _ = idle = self._idle_before(ended, returned)
        if call.kind in MESSAGES:  # their labels end when `wait` returns
            return idle
        is_first_gap = (self._next(self._starts, returned) or ended) >= ended
        if is_first_gap or (ended - start > _LONG_IDLE_US and not self._busy.covers(ended)):
            return idle
        needed = self._next(self._needs, ended)
        return None if needed is None else (needed, needed)

    def _idle_before(self, time: float, earliest: float) -> Span:
        at = bisect_left(self._marks, time)
        return max(self._marks[at - 1] if at else 0, earliest), time

    @staticmethod
    def _next(times: list[float], after: float) -> float | None:
        at = bisect_left(times, after)
        return times[at] if at < len(times) else None


class _Cover:
    """The union of some spans of time."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._edges: list[float] = []
        for start, end in sorted(spans):
            if self._edges and start <= self._edges[-1]:
                self._edges[-1] = max(self._edges[-1], end)
            else:
                self._edges += start, end
        inside = np.diff(self._edges, prepend=0) * (np.arange(len(self._edges)) % 2)
        self._sums: list[float] = np.cumsum(inside).tolist()

    def covers(self, time: float) -> bool:
        return bisect_right(self._edges, time) % 2 == 1

    def between(self, start: float, end: float) -> float:
        return self._until(end) - self._until(start)

    def _until(self, time: float) -> float:
        at = bisect_right(self._edges, time)
        return self._sums[at - 1] + at % 2 * (time - self._edges[at - 1]) if at else 0


class _Clock:
    """Divides time into compute, the host's work and idleness."""

    def __init__(self, operators: list[Span], calling: list[Span], idle: list[Span]) -> None:
        self._idle = _Cover(idle)
        self._no_compute = _Cover(idle + calling)
        self._all = _Cover(idle + calling + operators)

    def between(self, start: float, end: float) -> tuple[float, float]:
        compute = self._all.between(start, end) - self._no_compute.between(start, end)
        host = end - start - compute - self._idle.between(start, end)
        return round(compute, 3), round(host, 3)
