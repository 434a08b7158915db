"""Matches the calls of different ranks that are one collective, or one message."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from sim.workloads._limits import MAX_STEPS
from sim.workloads._traces.calls import MESSAGES, SEND, Call, Group, alike_pairs
from sim.workloads._traces.trace import Job, Task

TO_ITSELF = "a rank sends it to itself, so it uses no link"

_NO_PEER = "the trace does not say who is at its other end"
_NOT_ON_ALL = "some traced ranks have no record of it, and are taken to be ready for it"
_MOST_SEARCHED = 8

_Calls = dict[int, Task]
"""By rank."""


@dataclass(eq=False)
class Meeting:
    group: Group
    """For a message, its sender and its receiver."""
    tasks: _Calls
    """Of the members that recorded it, with the lowest rank or the sender first."""
    is_message: bool = False
    collective: Collective = field(init=False)

    @property
    def calls(self) -> dict[int, Call]:
        return {rank: _call(task) for rank, task in self.tasks.items()}


def find_meetings(job: Job) -> list[Meeting]:
    """Calls match in order: those of one group, or of one sender, receiver and tag."""
    channels = defaultdict[tuple[Group, str, int | None], dict[int, list[Task]]](dict)
    from_anyone: list[tuple[int, Task]] = []
    calls = (call for trace in job.traces.values() for call in trace.calls)
    unnamed = {call.group for call in calls if not call.group_name}
    for rank, trace in job.traces.items():
        for task in trace.tasks:
            if not (call := task.call) or call.left_out or not (group := call.group):
                continue
            if rank not in group or (call.peer or 0) >= len(group):
                raise HcclError(f"{trace.name}, {call.label}: a rank is not in its process group")
            name = "" if group in unnamed else call.group_name
            if call.kind not in MESSAGES:
                channels[group, name, None].setdefault(rank, []).append(task)
            elif (peer := _peer(rank, group, call)) is None:
                call.left_out = _NO_PEER
                from_anyone += [(rank, task)] * (call.kind != SEND)
            elif peer == rank:
                call.left_out = TO_ITSELF
            else:
                pair = (rank, peer) if call.kind == SEND else (peer, rank)
                channels[pair, name, call.tag].setdefault(rank, []).append(task)

    meetings = [
        Meeting(group, _in_order(group, tasks, tag is not None), tag is not None)
        for (group, _, tag), by_rank in channels.items()
        for tasks in _match(by_rank)
    ]
    if len(meetings) > MAX_STEPS:
        raise HcclError(f"{job.name} has more than the limit of {MAX_STEPS:,} collectives")
    _receive_from_anyone(meetings, from_anyone)
    for meeting in meetings:
        if sum(rank in job.traces for rank in meeting.group) > len(meeting.tasks):
            for call in meeting.calls.values():
                call.doubt(_NOT_ON_ALL)
    return meetings


def _call(task: Task) -> Call:
    assert task.call
    return task.call


def _peer(rank: int, group: Group, call: Call) -> int | None:
    if call.peer is None and len(group) == 2:
        return sum(group) - rank
    return None if call.peer is None else group[call.peer]


def _in_order(group: Group, tasks: _Calls, is_message: bool) -> _Calls:
    return {rank: tasks[rank] for rank in (group if is_message else sorted(tasks)) if rank in tasks}


def _receive_from_anyone(meetings: list[Meeting], receives: list[tuple[int, Task]]) -> None:
    unreceived = defaultdict[tuple[int, int], deque[Meeting]](deque)
    sends = [each for each in meetings if each.is_message and each.group[1] not in each.tasks]
    for meeting in sorted(sends, key=lambda each: each.tasks[each.group[0]].at_us):
        unreceived[meeting.group[1], meeting.calls[meeting.group[0]].tag].append(meeting)
    for rank, task in receives:
        if waiting := unreceived[rank, (call := _call(task)).tag]:
            waiting.popleft().tasks[rank], call.left_out = task, None
            call.doubt("a receive from any rank is taken to get the earliest message")


def _match(by_rank: dict[int, list[Task]]) -> list[_Calls]:
    """Profilers start and stop at different calls on different ranks, and may drop events."""
    lists = list(by_rank.values())
    is_even = len(set(map(len, lists))) == 1
    in_turn = [dict(zip(by_rank, each, strict=True)) for each in zip(*lists, strict=False)]
    calls = [_call(task) for tasks in lists for task in tasks]
    agree = is_even and all(len(set(map(_key, each.values()))) == 1 for each in in_turn)
    if all(call.sequence is not None and call.kind not in MESSAGES for call in calls):
        # Some releases count a rank's messages too, so its numbers run ahead of the others'.
        numbered = _by_sequence(by_rank)
        is_sound = all(len(set(map(_key, each.values()))) == 1 for each in numbered)
        shared = sum(len(each) > 1 for each in numbered)
        if not agree or (is_sound and 2 * shared >= len(in_turn)):
            return numbered
    if agree:
        return in_turn
    if all(call.start_us is not None for call in calls):
        timed = _merge(by_rank, by_time=True)
        if len(timed) < len(calls):
            return timed
    # Ranks that made equally many calls must agree on them, which `describe_meetings` checks.
    is_sure = not any(call.doubts for call in calls)
    return in_turn if is_even and is_sure else _merge(by_rank, by_time=False)


def _key(task: Task) -> object:
    call = _call(task)
    return call.block if call.kind in MESSAGES else call.signature


def _by_sequence(by_rank: dict[int, list[Task]]) -> list[_Calls]:
    found = defaultdict[tuple[int, int], _Calls](dict)
    for rank, tasks in by_rank.items():
        seen = Counter[int]()  # the calls of a batch share a number
        for task in tasks:
            sequence = _call(task).sequence or 0
            found[sequence, seen[sequence]][rank] = task
            seen[sequence] += 1
    return [found[key] for key in sorted(found)]


def _merge(by_rank: dict[int, list[Task]], *, by_time: bool) -> list[_Calls]:
    """Adds each rank's calls to those of the ranks before it, keeping the order of both."""
    merged: list[_Calls] = []
    for rank, tasks in by_rank.items():
        known = [next(iter(each.values())) for each in merged]
        if by_time:
            pairs = _simultaneous_pairs(known, tasks)
        else:
            pairs = alike_pairs(list(map(_key, known)), list(map(_key, tasks)))
        grown, last, last_own = list[_Calls](), 0, 0
        for at, own in [*pairs, (len(merged), len(tasks))]:
            lone = merged[last:at] + [{rank: task} for task in tasks[last_own:own]]
            grown += sorted(lone, key=lambda each: next(iter(each.values())).at_us)
            grown += [each | {rank: tasks[own]} for each in merged[at : at + 1]]
            last, last_own = at + 1, own + 1
        merged = grown
    return merged


def _simultaneous_pairs(known: list[Task], tasks: list[Task]) -> list[tuple[int, int]]:
    pairs, first = list[tuple[int, int]](), 0
    for own, task in enumerate(tasks):
        call = _call(task)
        near = bisect_left(known, call.start_us or 0, first, key=lambda t: _call(t).end_us or 0)
        for at in range(near, min(near + _MOST_SEARCHED, len(known))):
            if _key(known[at]) == _key(task) and call.overlaps(_call(known[at])):
                pairs.append((at, own))
                first = at + 1
                break
    return pairs
