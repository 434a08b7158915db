"""Puts the ranks' time stamps on one clock, as the hosts of a job do not share one."""

from collections import defaultdict
from statistics import median

from hccl_compiler.collective import Collective, Kind
from sim.workloads._traces.meetings import Meeting
from sim.workloads._traces.trace import Job, Trace

_END_TOGETHER = (Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL)
_TOLERANCE_US = 10


def align_clocks(job: Job, meetings: list[Meeting]) -> None:
    """Moves a rank's clock only if it shows calls that end before another member has started."""
    by_rank = defaultdict[int, list[Meeting]](list)
    for meeting in meetings:
        calls = meeting.calls
        is_timed = len(calls) > 1 and all(call.start_us is not None for call in calls.values())
        if is_timed and (meeting.is_message or _needs_every_member(meeting.collective)):
            for rank in calls:
                by_rank[rank].append(meeting)
    references: dict[Meeting, int] = {}
    """For each, a member whose clock is settled."""
    unsettled, largest_us = dict.fromkeys(sorted(by_rank)), 0.0
    while unsettled:
        queue = [next(iter(unsettled))]
        del unsettled[queue[0]]
        for rank in queue:
            shared = [(each, references[each]) for each in by_rank[rank] if each in references]
            if ahead_us := _ahead_us(rank, shared):
                _shift(job.traces[rank], -ahead_us)
                largest_us = max(largest_us, abs(ahead_us))
            for meeting in by_rank[rank]:
                if references.setdefault(meeting, rank) == rank:
                    for other in unsettled.keys() & meeting.tasks.keys():
                        queue.append(other)
                        del unsettled[other]
    if largest_us:
        job.guesses.append(
            f"the ranks' clocks differ by up to {largest_us:,.0f} us, so they are set by the ends "
            "of their collectives"
        )


def _needs_every_member(collective: Collective) -> bool:
    """A member need not wait for one from which it gets no data."""
    if collective.splits:
        return all(map(all, collective.splits))
    return collective.kind is Kind.BARRIER or (
        collective.kind in _END_TOGETHER and bool(collective.count)
    )


def _ahead_us(rank: int, shared: list[tuple[Meeting, int]]) -> float:
    differences, is_impossible = list[float](), False
    for meeting, reference in shared:
        own, other = meeting.tasks[rank].call, meeting.tasks[reference].call
        assert own and other
        differences.append((own.end_us or 0) - (other.end_us or 0))
        # A send may end before its receive starts.
        orders = [(own, other), (other, own)]
        if meeting.is_message:
            del orders[rank != meeting.group[0]]
        is_impossible |= any((a.end_us or 0) + _TOLERANCE_US < (b.start_us or 0) for a, b in orders)
    return median(differences) if is_impossible else 0


def _shift(trace: Trace, by_us: float) -> None:
    trace.begin_us = (trace.begin_us or 0) + by_us
    for task in trace.tasks:
        task.at_us += by_us
        if task.call and task.call.start_us is not None:
            task.call.start_us += by_us
