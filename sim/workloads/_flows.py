"""Runs a graph as flows: each collective is a known amount of work, which slows when it shares."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from sim.workloads._parts import NONE, Parts
from sim.workloads._sharing import Flow, Need, Sharing

Progress = Callable[[int, int], object]

_STUCK_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class Work:
    """A collective or a task, as it would go alone. Times count from its last member's arrival."""

    ends_us: Sequence[float]
    """Of each member."""
    busy_us: float = 0
    """For how long it uses resources. The rest of its time is latency, which nothing stretches."""
    needs: dict[int, Need] = field(default_factory=dict[int, Need])
    """By place. A member's rank is free again once that member has ended."""


class Costs(Protocol):
    """What a system and an engine say that things take."""

    held: Need | None
    """What a rank loses from its arrival at a collective to its end, even while it waits."""

    def of_task(self, part: int) -> Work | float:
        """Its time, if nothing can slow it."""
        ...

    def of_meeting(self, meeting: int, early_us: Sequence[float]) -> Work:
        """`early_us` is by how much each member came before the last."""
        ...


@dataclass(eq=False, slots=True)
class _Running(Flow):
    stops: list[tuple[float, list[tuple[int, float]]]] = field(default_factory=lambda: [])
    """Amounts of work, the last first, with the parts that end then and the latency of each."""
    done_us: float = 0
    since_us: float = 0
    """When `done_us` was right."""
    turn: int = 0
    """Only the event of its latest turn counts, as each change of pace makes a new one."""


def run_flows(parts: Parts, costs: Costs, progress: Progress | None = None) -> NDArray[np.void]:
    """Gives the spans. `progress` takes the meetings that have started, and all."""
    return _Run(parts, costs, progress).spans()


class _Run:
    def __init__(self, parts: Parts, costs: Costs, progress: Progress | None) -> None:
        self._parts, self._costs, self._progress = parts, costs, progress
        self._rank, self._meeting = _view(parts.rank), _view(parts.meeting)
        self._member, self._is_arrival = _view(parts.member), _view(parts.is_arrival)
        self._on_grid = _view(parts.are("grid"))
        self._ready, self._start, self._end = (_view(np.full(len(parts), -1.0)) for _ in range(3))
        self._awaiting = _view(np.bincount(parts.later, minlength=len(parts)))
        self._followers, self._first_follower = _index(parts.earlier, parts.later, len(parts))
        awaited = parts.meeting[(parts.meeting != NONE) & ~parts.is_arrival]
        self._absent = _view(np.bincount(awaited, minlength=len(parts.collectives)))

        self._now = 0.0
        self._events: list[tuple[float, int, _Running | None, int]] = []
        """A time, a tie-break, and either a flow with its turn or the part that ends."""
        self._order = count()
        self._grids = [deque[int]() for _ in range(parts.ranks)]
        self._sharing = Sharing()
        self._holds: dict[int, tuple[Flow, set[int]]] = {}
        self._met = 0

    def spans(self) -> NDArray[np.void]:
        firsts = (np.asarray(self._awaiting) == 0) & ~self._parts.is_arrival
        self._release(np.flatnonzero(firsts).tolist())
        self._settle()
        events = self._events
        while events:
            self._now, released = events[0][0], list[int]()
            while events and events[0][0] <= self._now:
                _, _, flow, number = heappop(events)
                if flow is None:
                    self._finish(number, released)
                elif number == flow.turn:
                    self._reach_stop(flow)
            self._release(sorted(released))  # tasks that are ready together run in order of row
            self._settle()
        spans = self._parts.empty_spans()
        spans["ready_us"], spans["start_us"], spans["end_us"] = self._ready, self._start, self._end
        if (spans["end_us"] < 0).any():
            raise self._deadlock(spans)
        return spans

    def _release(self, released: list[int]) -> None:
        for part in released:
            self._ready[part] = self._now
            if (meeting := self._meeting[part]) != NONE:
                self._hold(part)
                self._absent[meeting] -= 1
                if not self._absent[meeting]:
                    self._meet(meeting)
            elif self._on_grid[part]:
                grid = self._grids[self._rank[part]]
                grid.append(part)
                if len(grid) == 1:
                    self._compute(part)
            else:
                self._compute(part)

    def _compute(self, part: int) -> None:
        self._start[part] = self._now
        work = self._costs.of_task(part)
        if isinstance(work, Work):
            self._begin(work, [(part, work.ends_us[0])])
        else:
            self._end_in(work, part)

    def _meet(self, meeting: int) -> None:
        guests = self._parts.guests(meeting).tolist()
        early_us = [0.0] * self._parts.collectives[meeting].members
        for part in guests:
            self._start[part] = self._now
            if self._is_arrival[part]:
                self._ready[part] = self._now
                self._hold(part)
            else:
                early_us[self._member[part]] = self._now - self._ready[part]
        work = self._costs.of_meeting(meeting, early_us)
        self._begin(work, [(part, work.ends_us[self._member[part]]) for part in guests])
        self._met += 1
        if self._progress:
            self._progress(self._met, len(self._parts.collectives))

    def _begin(self, work: Work, ends: list[tuple[int, float]]) -> None:
        if not (work.needs and work.busy_us > 0):
            for part, end_us in ends:
                self._end_in(end_us, part)
            return
        stops: dict[float, list[tuple[int, float]]] = {work.busy_us: []}
        for part, end_us in ends:
            at = min(end_us, work.busy_us)
            stops.setdefault(at, []).append((part, end_us - at))
        flow = _Running(dict(work.needs), stops=sorted(stops.items(), reverse=True))
        flow.since_us = self._now
        self._sharing.add(flow)
        self._plan(flow)

    def _plan(self, flow: _Running) -> None:
        flow.turn += 1
        left_us = max(flow.stops[-1][0] - flow.done_us, 0) / flow.pace
        heappush(self._events, (self._now + left_us, next(self._order), flow, flow.turn))

    def _reach_stop(self, flow: _Running) -> None:
        flow.done_us, ending = flow.stops.pop()
        flow.since_us = self._now
        for part, latency_us in ending:
            self._end_in(latency_us, part)
        if flow.stops:
            self._sharing.remove(flow, {self._rank[part] for part, _ in ending} & flow.needs.keys())
            self._plan(flow)
        else:
            self._sharing.remove(flow, list(flow.needs))

    def _settle(self) -> None:
        for flow, old_pace in self._sharing.settle().items():
            if isinstance(flow, _Running):
                flow.done_us += (self._now - flow.since_us) * old_pace
                flow.since_us = self._now
                self._plan(flow)

    def _end_in(self, delay_us: float, part: int) -> None:
        heappush(self._events, (self._now + delay_us, next(self._order), None, part))

    def _finish(self, part: int, released: list[int]) -> None:
        self._end[part] = self._now
        if self._on_grid[part]:
            grid = self._grids[self._rank[part]]
            grid.popleft()
            if grid:
                self._compute(grid[0])
        elif self._holds:
            self._let_go(part)
        for each in self._followers[self._first_follower[part] : self._first_follower[part + 1]]:
            self._awaiting[each] -= 1
            if not self._awaiting[each]:
                released.append(each)

    def _hold(self, part: int) -> None:
        if need := self._costs.held:
            if (rank := self._rank[part]) not in self._holds:
                self._holds[rank] = Flow({rank: need}), set()
                self._sharing.add(self._holds[rank][0])
            self._holds[rank][1].add(part)

    def _let_go(self, part: int) -> None:
        if (rank := self._rank[part]) in self._holds:
            flow, holders = self._holds[rank]
            holders.discard(part)
            if not holders:
                self._sharing.remove(flow, [rank])
                del self._holds[rank]

    def _deadlock(self, spans: NDArray[np.void]) -> HcclError:
        stuck = spans[(spans["ready_us"] >= 0) & (spans["end_us"] < 0)][:_STUCK_SHOWN]
        lines = "".join(
            f"\n  on rank {rank}, {quoted(self._parts.nodes[node].name)} waits for another rank"
            for node, rank in stuck[["node", "rank"]].tolist()
        )
        return HcclError(f"deadlock: the ranks wait for each other, and none can go on{lines}")


def _view(array: NDArray[Any]) -> Any:
    """As compact as the array, and as quick to index as a list."""
    return np.ascontiguousarray(array).data


def _index(keys: NDArray[np.int64], values: NDArray[np.int64], size: int) -> tuple[Any, Any]:
    """The values in order of their keys, and where those of each key begin."""
    order = np.argsort(keys, kind="stable")
    return _view(values[order]), _view(np.searchsorted(keys[order], np.arange(size + 1)))
