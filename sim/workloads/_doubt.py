"""Estimates how far the time of a graph that ran as flows may be from that of the whole program.

Each part gets a margin for what the flows simplify. The graph is then timed again with every part
longer by its margin, so a margin counts only as far as nothing hides it.
"""

from collections.abc import Sequence

import numpy as np

from hccl_compiler.collective import Collective, Kind
from sim.workloads._analysis import Spans, critical_parts
from sim.workloads._chip_costs import ChipCosts
from sim.workloads._conditions import Floats, Tasks
from sim.workloads._flows import Work, run_flows
from sim.workloads._parts import NONE, Parts
from sim.workloads._sharing import Need

_OF_STRETCH = 0.3  # of the time that sharing added to a part
_OF_OVERLAP = 0.3  # of the time in which a collective had other traffic beside it on some member

_NEED_EVERYONE = (
    Kind.ALL_REDUCE,
    Kind.ALL_GATHER,
    Kind.REDUCE_SCATTER,
    Kind.ALL_TO_ALL,
    Kind.BARRIER,
)


def doubt(parts: Parts, tasks: Tasks, costs: ChipCosts, spans: Spans) -> float:
    """As a share of the total time."""
    if not (total_us := spans["end_us"].max(initial=0)):
        return 0
    took_us = spans["end_us"] - spans["start_us"]
    attends = parts.meeting != NONE
    meeting = parts.meeting[attends]
    crowding_us = np.zeros(len(parts.collectives))
    np.maximum.at(crowding_us, meeting, _crowding_us(parts, tasks, costs, spans)[attends])
    margin_us = _OF_STRETCH * np.maximum(took_us - costs.alone_us, 0)
    margin_us[attends] += (costs.doubt_us + crowding_us)[meeting]
    longer = run_flows(parts, _Fixed(parts, took_us + margin_us))
    return float((longer["end_us"].max() + needless_waits_us(parts, spans)) / total_us - 1)


def _crowding_us(parts: Parts, tasks: Tasks, costs: ChipCosts, spans: Spans) -> Floats:
    """The margin of each part for the other traffic on its rank."""
    attends = parts.meeting != NONE
    overlap_us = _beside_us(spans, spans[attends | tasks.streams], more_than=1)
    # The first member to come may send to all the others at once. That slows nothing in the flows,
    # so it counts in full.
    meeting, early = parts.meeting[attends], spans[attends]
    first_us = np.full(len(parts.collectives), np.inf)
    np.minimum.at(first_us, meeting, early["ready_us"])
    early["end_us"] = np.minimum(first_us[meeting] + costs.alone_us[attends], early["start_us"])
    early["start_us"] = first_us[meeting]
    return _OF_OVERLAP * overlap_us + _beside_us(spans, early, more_than=0)


def _beside_us(spans: Spans, others: Spans, *, more_than: int) -> Floats:
    """For how much of each span more than so many of `others` are under way on its rank."""
    both = np.concatenate([spans, others])
    times = np.concatenate([both["start_us"], both["end_us"]])
    order = np.lexsort((times, np.tile(both["rank"], 2)))
    counts = np.repeat([0, 1], [len(spans), len(others)])
    under_way = np.concatenate([counts, -counts])[order].cumsum()
    so_far_us = np.zeros(len(times))
    so_far_us[order[1:]] = (np.diff(times[order]) * (under_way[:-1] > more_than)).cumsum()
    at_start, at_end = so_far_us.reshape(2, -1)[:, : len(spans)]
    return at_end - at_start


def needless_waits_us(parts: Parts, spans: Spans) -> float:
    """On the critical path. The flows hold every member until the last has come, but a chip lets
    one go that needs nothing of the last, as a Gather does with all but its root."""
    waited_us = spans["start_us"] - spans["ready_us"]
    return sum(
        waited_us[part]
        for part in critical_parts(parts, spans)
        if parts.meeting[part] != NONE
        and waited_us[part]
        and not _needs_everyone(parts.collectives[parts.meeting[part]], parts.member[part])
    )


def _needs_everyone(collective: Collective, member: int) -> bool:
    """A member needs those that it sends to as well, as it waits until they are ready."""
    if splits := collective.splits:
        peers = (peer for peer in range(collective.members) if peer != member)
        return all(splits[member][peer] or splits[peer][member] for peer in peers)
    return collective.kind in _NEED_EVERYONE or collective.members == 2


class _Fixed:
    """Costs that are given for each part."""

    held: Need | None = None

    def __init__(self, parts: Parts, time_us: Floats) -> None:
        self._parts, self._time_us = parts, time_us

    def of_task(self, part: int) -> float:
        return self._time_us.item(part)

    def of_meeting(self, meeting: int, early_us: Sequence[float]) -> Work:
        guests, ends_us = self._parts.guests(meeting), np.zeros(len(early_us))
        ends_us[self._parts.member[guests]] = self._time_us[guests]
        return Work(ends_us=ends_us.tolist())
