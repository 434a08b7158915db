"""Gives each call a stream. A collective has the same one on all its ranks."""

from collections import Counter

from sim.workloads._traces.calls import MESSAGES, Call, Group
from sim.workloads._traces.meetings import Meeting
from sim.workloads._traces.trace import Job, Task, Trace


def assign_streams(job: Job, meetings: list[Meeting]) -> None:
    """Also finds whether the job `is_a_list`."""
    names: dict[tuple[Group | None, str], str] = {}

    def stream_of_group(call: Call) -> str:
        return names.setdefault((call.group, call.group_name), f"group {len(names)}")

    for trace in job.traces.values():
        last: dict[str, Task] = {}
        in_batch = Counter[tuple[str, float | None]]()
        for task in trace.tasks:
            if not (call := task.call) or call.left_out:
                continue
            if not task.stream:
                task.stream = str(call.kind) if call.kind in MESSAGES else stream_of_group(call)
                if task.stream in last and call.kind not in MESSAGES:
                    task.after = [*task.after, last[task.stream]]
                last[task.stream] = task
            elif call.kind in MESSAGES and call.start_us is not None:  # those of one kernel overlap
                in_batch[key := (task.stream, call.start_us)] += 1
                task.stream += f".{in_batch[key]}" * (in_batch[key] > 1)
    for meeting in meetings:
        # Each rank numbers its streams in its own way. Their order is in `after` too.
        if not meeting.is_message and len({task.stream for task in meeting.tasks.values()}) > 1:
            for rank, call in meeting.calls.items():
                meeting.tasks[rank].stream = stream_of_group(call)
    job.is_a_list = not job.has_compute and all(map(_is_one_by_one, job.traces.values()))


def _is_one_by_one(trace: Trace) -> bool:
    """Whether it has only collectives with no times, each of which waits for the one before."""
    before: dict[Task, int] = {}
    """The number of calls that must have ended when it does."""
    made = 0
    for task in trace.tasks:
        before[task] = max((before.get(other, 0) for other in task.after), default=0)
        if (call := task.call) and not call.left_out:
            if call.kind in MESSAGES or call.time_us is not None or before[task] < made:
                return False
            before[task] = made = made + 1
    return True
