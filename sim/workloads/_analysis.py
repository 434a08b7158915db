"""What a schedule's spans say: the time spent computing and waiting, and the critical path."""

import numpy as np
from numpy.typing import NDArray

from sim.workloads._parts import NONE, Parts
from sim.workloads._schedule import Stretch
from sim.workloads._workload import Compute

Spans = NDArray[np.void]


def compute_us(parts: Parts, spans: Spans) -> float:
    """The mean time for which a rank runs some task."""
    tasks = spans[parts.are("grid", "recorded")]
    return _covered(tasks["rank"], tasks["start_us"], tasks["end_us"]) / parts.ranks


def waiting_us(parts: Parts, spans: Spans) -> float:
    """The mean time for which a rank is in some collective whose last member has not arrived."""
    met = spans[parts.meeting != NONE]
    return _covered(met["rank"], met["ready_us"], met["start_us"]) / parts.ranks


def occupied_us(spans: Spans, ranks: int) -> float:
    """The mean time for which a rank is in one of these spans, or waits in it."""
    return _covered(spans["rank"], spans["ready_us"], spans["end_us"]) / ranks


def _covered(
    rank: NDArray[np.int32], start: NDArray[np.float64], end: NDArray[np.float64]
) -> float:
    """The length of the union of each rank's intervals, added up over the ranks."""
    order = np.lexsort((start, rank))
    total = 0.0
    for its in np.split(order, np.flatnonzero(np.diff(rank[order])) + 1):
        reached = np.concatenate([[0], np.maximum.accumulate(end[its])])[:-1]
        total += np.maximum(end[its] - np.maximum(start[its], reached), 0).sum()
    return float(total)


def last_meetings(parts: Parts, spans: Spans) -> dict[int, tuple[int, float, float]]:
    """By node, its meeting that ends last, with the arrival of its last member and its end."""
    attending = parts.meeting != NONE
    start, end = np.zeros((2, len(parts.collectives)))
    np.maximum.at(start, parts.meeting[attending], spans["start_us"][attending])
    np.maximum.at(end, parts.meeting[attending], spans["end_us"][attending])
    by_end = np.lexsort((-np.arange(len(end)), end)).tolist()
    last = dict(zip(parts.node_of_meeting[by_end].tolist(), by_end, strict=True))
    return {node: (each, float(start[each]), float(end[each])) for node, each in last.items()}


def critical_parts(parts: Parts, spans: Spans) -> list[int]:
    """Walks back from the part that ends last, each time to the part that held it up."""
    causes, end_us = _Causes(parts, spans), spans["end_us"]
    part = int(end_us.argmax()) if len(spans) else NONE
    chain: dict[int, None] = {}
    while part != NONE and part not in chain:
        chain[part] = None
        part = causes.of(part)
    return list(reversed(chain))


def critical_path(parts: Parts, spans: Spans) -> tuple[Stretch, ...]:
    path, end_us = list[Stretch](), spans["end_us"]
    for part in critical_parts(parts, spans):
        index = int(parts.node[part])
        node, start_us = parts.nodes[index], path[-1].end_us if path else 0.0
        kind = "communication"
        if isinstance(node, Compute):
            kind = "host" if node.unit == "host" else "compute"
        path.append(
            Stretch(
                node=index,
                name=node.name,
                kind=kind,
                rank=int(parts.rank[part]),
                start_us=start_us,
                end_us=max(start_us, float(end_us[part])),
            )
        )
    return tuple(path)


class _Causes:
    def __init__(self, parts: Parts, spans: Spans) -> None:
        self._parts = parts
        self._ready, self._end = spans["ready_us"], spans["end_us"]
        tasks = np.flatnonzero(parts.are("grid"))
        tasks = tasks[np.lexsort((self._end[tasks], spans["start_us"][tasks], parts.rank[tasks]))]
        is_next = np.diff(parts.rank[tasks]) == 0
        self._before_on_grid = np.full(len(parts), NONE)
        self._before_on_grid[tasks[1:][is_next]] = tasks[:-1][is_next]

    def of(self, part: int) -> int:
        """The part whose end let this one start, or NONE."""
        if (meeting := self._parts.meeting[part]) != NONE:
            guests = self._parts.guests(meeting)
            # A member may end before the last has come, if it needs nothing of that one.
            came = guests[
                ~self._parts.is_arrival[guests] & (self._ready[guests] <= self._end[part])
            ]
            part = int(came[self._ready[came].argmax()]) if len(came) else part
        causes = self._parts.awaited_by(part).tolist()
        if (before := int(self._before_on_grid[part])) != NONE:
            causes.append(before)
        return max(causes, key=self._end.__getitem__, default=NONE)
