"""Merges the ranks' tasks into one graph, in an order that suits every rank."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from heapq import heappop, heappush

from hccl_compiler.collective import Collective
from sim.workloads._traces.calls import Group
from sim.workloads._traces.meetings import Meeting
from sim.workloads._traces.stand_ins import StandIns
from sim.workloads._traces.streams import assign_streams
from sim.workloads._traces.trace import HOST, Job, Task
from sim.workloads._workload import Communication, Compute, Node, Receive, Send, Step

_CYCLE = "the ranks seem to wait for each other, so some dependencies are left out"


def build_graph(job: Job, meetings: list[Meeting]) -> tuple[Node, ...]:
    assign_streams(job, meetings)
    _add_late_starts(job)
    return _Merger(job, meetings).nodes()


def _add_late_starts(job: Job) -> None:
    traces = [trace for trace in job.traces.values() if trace.begin_us is not None]
    first_us = min((trace.begin_us or 0 for trace in traces), default=0)
    for trace in traces:
        if late_us := (trace.begin_us or 0) - first_us:
            start = Task(name="late start", stream=HOST, after=[], time_us=late_us, at_us=first_us)
            for task in trace.tasks:
                task.after = task.after or [start]
            trace.tasks.insert(0, start)
    if traces:
        length_us = max((trace.begin_us or 0) - first_us + trace.length_us for trace in traces)
        late_us = max(trace.begin_us or 0 for trace in traces) - first_us
        late = f", and its last rank started {late_us:,.1f} us after its first" if late_us else ""
        job.notes.append(f"the recording took {length_us:,.1f} us{late}")


class _Merger:
    """A topological sort, in which the tasks of a meeting go together, and earlier ones first."""

    def __init__(self, job: Job, meetings: list[Meeting]) -> None:
        self._stand_ins = StandIns(job, meetings)
        self._meeting = {task: each for each in meetings for task in each.tasks.values()}
        self._tasks = {rank: trace.tasks for rank, trace in job.traces.items()}
        self._order = {
            task: (task.at_us, place, rank)
            for rank, tasks in self._tasks.items()
            for place, task in enumerate(tasks)
        }
        self._unmet = {task: len(task.after) for task in self._order}
        self._followers = defaultdict[Task, list[Task]](list)
        for task in self._order:
            for other in task.after:
                self._followers[other].append(task)
        self._ready: list[tuple[float, int, int]] = []
        self._arrived: dict[Meeting, list[Task]] = {}
        """Of the meetings that some member has reached."""
        self._free_us: dict[tuple[int, str], float] = {}
        """When, in the recording, each rank's stream had ended the calls that are placed."""
        self._nodes: list[Node] = []
        self._place: dict[Task, int] = {}

    def nodes(self) -> tuple[Node, ...]:
        self._ready = sorted(order for task, order in self._order.items() if not task.after)
        while self._ready or self._arrived:
            if not self._ready:
                self._break_cycle()
                continue
            _, place, rank = heappop(self._ready)
            if (task := self._tasks[rank][place]) in self._place:
                continue
            if not (meeting := self._meeting.get(task)):
                self._add_task(task, rank)
                continue
            (arrived := self._arrived.setdefault(meeting, [])).append(task)
            if _is_sender(meeting, task) and _is_buffered(meeting):
                self._add_message(meeting, is_buffered=True)
            elif len(arrived) == len(meeting.tasks):
                self._add_meeting(meeting)
        return tuple(self._nodes)

    def _break_cycle(self) -> None:
        """The job did not hang, so a send was buffered, or a dependency was inferred wrongly."""
        for meeting, arrived in self._arrived.items():
            if _is_sender(meeting, arrived[0]):
                self._add_message(meeting, is_buffered=True)
                return
        meeting = next(iter(self._arrived))
        for call in meeting.calls.values():
            call.doubt(_CYCLE)
        self._add_meeting(meeting)

    def _add_task(self, task: Task, rank: int) -> None:
        node = Compute(
            name=task.name,
            ranks=self._stand_ins.ranks_like[rank],
            stream=task.stream or HOST,
            after=self._after([task]),
            time_us=None if task.flops or task.memory_bytes else task.time_us or 0,
            flops=task.flops,
            memory_bytes=task.memory_bytes,
            unit=task.unit,
        )
        self._add(node, [task])

    def _add_meeting(self, meeting: Meeting) -> None:
        if meeting.is_message:
            self._add_message(meeting, is_buffered=False)
            return
        del self._arrived[meeting]
        tasks = list(meeting.tasks.values())
        groups = self._stand_ins.groups_like(meeting.group, tuple(meeting.tasks))
        node = Communication(
            name=tasks[0].name,
            ranks=groups[0] if len(groups) == 1 else tuple(r for each in groups for r in each),
            stream=tasks[0].stream,
            after=self._after(tasks),
            step=Step(name=tasks[0].name, collective=meeting.collective),
            collectives=_on_each(meeting.collective, groups),
            recorded_us=self._recorded_us(meeting),
        )
        self._add(node, tasks)

    def _add_message(self, meeting: Meeting, *, is_buffered: bool) -> None:
        arrived = self._arrived.pop(meeting)
        send, receive = map(meeting.tasks.get, meeting.group)
        first, pairs = (
            next(iter(meeting.tasks.values())),
            self._stand_ins.pairs_like(*meeting.group),
        )
        name = first.name if send else f"send to {first.name}"
        node = Send(
            name=name,
            ranks=tuple(pair[0] for pair in pairs),
            stream=send.stream if send else "send",
            after=self._after([first]),
            step=Step(name=name, collective=meeting.collective),
            collectives=_on_each(meeting.collective, pairs),
            recorded_us=self._recorded_us(meeting),
        )
        self._add(node, [send] if send else [])
        if receive and send and is_buffered:  # a task of no length waits for the data
            del self._meeting[receive]
            receive.after, receive.stream = [*receive.after, send], f"from {meeting.group[0]}"
            if receive in arrived:
                heappush(self._ready, self._order[receive])
        elif receive:
            ranks, sent = tuple(pair[1] for pair in pairs), len(self._nodes) - 1
            after = self._after([receive])
            node = Receive(name=name, ranks=ranks, stream=receive.stream, after=after, send=sent)
            self._add(node, [receive])

    def _recorded_us(self, meeting: Meeting) -> float | None:
        """What the last member to arrive measured. With no time stamps, the shortest time."""
        timed = [call for call in meeting.calls.values() if call.time_us is not None]
        last = max(timed, key=lambda call: (call.start_us or 0, -(call.time_us or 0)), default=None)
        if not last or last.start_us is None or (end_us := last.end_us) is None:
            return last.time_us if last else None
        if meeting.is_message:  # gloo's end only when they are waited for
            end_us = min(call.end_us or 0 for call in timed if call.overlaps(last))
        # gloo runs several calls at once where a stream cannot, so their common time counts once.
        queues = [(rank, task.stream) for rank, task in meeting.tasks.items()]
        start_us = max(last.start_us, *(self._free_us.get(each, 0) for each in queues))
        self._free_us |= dict.fromkeys(queues, max(start_us, end_us))
        return max(end_us - start_us, 0)

    def _after(self, tasks: Iterable[Task]) -> tuple[int, ...]:
        awaited = {other for task in tasks for other in task.after}
        return tuple(sorted({self._place[each] for each in awaited if each in self._place}))

    def _add(self, node: Node, tasks: list[Task]) -> None:
        for task in tasks:
            self._place[task] = len(self._nodes)
            for follower in self._followers[task]:
                self._unmet[follower] -= 1
                if not self._unmet[follower]:
                    heappush(self._ready, self._order[follower])
        self._nodes.append(node)


def _is_sender(meeting: Meeting, task: Task) -> bool:
    return meeting.is_message and meeting.tasks.get(meeting.group[0]) is task


def _is_buffered(message: Meeting) -> bool:
    """Whether the send needs nothing of its receiver, as one that ended first did not."""
    send, *receives = message.calls.values()
    ended_us = math.inf if send.end_us is None else send.end_us
    return send.is_buffered or any(ended_us < (each.start_us or 0) for each in receives)


def _on_each(collective: Collective, groups: list[Group]) -> tuple[Collective, ...]:
    return (collective, *(replace(collective, group=group) for group in groups[1:]))
