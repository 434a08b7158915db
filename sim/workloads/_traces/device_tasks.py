"""Turns the host's program and the device's kernels into tasks."""

from dataclasses import dataclass, field

from sim.workloads._traces.device_dependencies import Block
from sim.workloads._traces.kernels import Kernel
from sim.workloads._traces.trace import HOST, Task, Trace

_LONGEST_RUN = 1 / 500
"""Kernels that follow each other become one task, up to this share of the trace."""
_NEVER_WAITS = (
    "The trace never shows the host waiting for the device, so no system can be much quicker than "
    "the recording. If events were dropped from the trace, the host's time is too long."
)


@dataclass(eq=False)
class _Stretch:
    """The host's time from one wait for the device to the next."""

    start: float
    after: list[Kernel]
    runs: list["_Run"] = field(default_factory=list)


@dataclass(eq=False)
class _Run:
    """Kernels of one stream, between which nothing waits for another stream."""

    stretch: _Stretch
    previous: "_Run | None"
    kernels: list[Kernel] = field(default_factory=list)
    work_us: float = 0
    gaps_us: float = 0
    issue_us: float = 0
    """Launched then and run without a pause, it ends as it would if launched kernel by kernel."""
    launch: Task | None = None
    first: list[Task] = field(default_factory=list)
    last: list[Task] = field(default_factory=list)

    def add(self, kernel: Kernel) -> None:
        if kernel.issue_us is not None:
            self.issue_us = max(self.issue_us, kernel.issue_us - self.work_us - self.gaps_us)
        self.kernels.append(kernel)
        self.work_us += kernel.end - kernel.start
        self.gaps_us += kernel.gap_us


def add_device_tasks(trace: Trace, program: list[Kernel | Block], begin: float, end: float) -> None:
    """`program` is what the host did from `begin` to `end`. Its kernels may end later."""
    trace.length_us = max([end, *(k.end for k in program if isinstance(k, Kernel))]) - begin
    stretches, stops, runs = _cut(program, begin, trace.length_us * _LONGEST_RUN)
    run_of = {kernel: run for run in runs for kernel in run.kernels}

    def ends_of(kernels: list[Kernel]) -> list[Task]:
        return [task for each in kernels if each in run_of for task in run_of[each].last]

    for run in runs:
        trace.tasks += _tasks_of(run)
    # Without launches, the gaps between kernels already hold the host's time.
    if any(kernel.launch for kernel in run_of):
        if not stops and end - begin > 0.95 * trace.length_us:
            trace.warnings.append(_NEVER_WAITS)
        last: list[Task] = []
        for stretch, stop in zip(stretches, [*stops, end], strict=True):
            last = _add_host_tasks(trace, stretch, stop, last + ends_of(stretch.after))
    for run in runs:
        after = ends_of(run.kernels[0].after) + (run.previous.last if run.previous else [])
        for task in run.first:
            task.after = after + ([run.launch] if run.launch else [])


def _cut(
    program: list[Kernel | Block], begin: float, longest_us: float
) -> tuple[list[_Stretch], list[float], list[_Run]]:
    """The host's stretches, when each but the last stops, and the runs."""
    awaited = {kernel for item in program for kernel in item.after}
    stretches, stops, runs = [_Stretch(begin, [])], list[float](), list[_Run]()
    latest: dict[str, _Run] = {}
    for item in program:
        if isinstance(item, Block):
            stops.append(item.start)
            stretches.append(_Stretch(max(item.resume, stretches[-1].start), item.after))
            continue
        run = latest.get(item.stream)
        if item.issue_us is None:  # its gap may reach back into an earlier step
            item.gap_us = min(item.gap_us, max(item.start - begin, 0))
        if (
            not run
            or run.stretch is not stretches[-1]
            or run.kernels[-1] in awaited
            or run.kernels[-1].calls
            or item.calls
            or item.after
            or run.work_us + item.end - item.start > longest_us
        ):
            run = latest[item.stream] = _Run(stretches[-1], run)
            runs.append(run)
            run.stretch.runs.append(run)
        run.add(item)
    return stretches, stops, runs


def _tasks_of(run: _Run) -> list[Task]:
    kernel = run.kernels[0]
    stream, at_us = kernel.stream, kernel.start
    gap = Task(name="gap", stream=stream, after=[], time_us=run.gaps_us, at_us=at_us)
    gaps = [gap] if run.gaps_us else []
    run.last = [
        Task(name=call.name, stream=stream, after=gaps, call=call, at_us=at_us)
        for call in kernel.calls
    ] or [
        Task(
            name=_name(run.kernels),
            stream=stream,
            after=gaps,
            unit="recorded",
            time_us=run.work_us,
            at_us=at_us,
        )
    ]
    run.first = gaps or run.last
    return gaps + run.last


def _name(kernels: list[Kernel]) -> str:
    longest = max(kernels, key=lambda kernel: kernel.end - kernel.start).event.name
    name = longest.removeprefix("void ").replace("(anonymous namespace)::", "")
    name = name.partition("<")[0].partition("(")[0].strip()[:60] or "kernel"
    return name if len(kernels) == 1 else f"{name} and {len(kernels) - 1} more"


def _add_host_tasks(trace: Trace, stretch: _Stretch, stop: float, after: list[Task]) -> list[Task]:
    """A task up to each launch, and one to the stretch's end. Returns that one."""
    launched = [run for run in stretch.runs if any(kernel.launch for kernel in run.kernels)]
    points = sorted(((run.issue_us, run) for run in launched), key=lambda point: point[0])
    now = stretch.start
    for time, run in [*points, (stop, None)]:
        task = Task(name="host", stream=HOST, after=after, time_us=max(time - now, 0), at_us=now)
        trace.tasks.append(task)
        after, now = [task], max(now, time)
        if run:
            run.launch = task
    return after
