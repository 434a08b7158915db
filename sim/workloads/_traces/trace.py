"""One rank's trace, as every format is read into it: tasks, and what each waits for."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from sim.workloads._traces.calls import Call, Group, group_in, whole

HOST = "host"
MAX_TASKS = 4_000_000
"""Of all ranks' traces together. Each takes about a kilobyte."""
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
"""What a reader raises on a value of the wrong shape."""

_STEP = re.compile(r"ProfilerStep#(\d{1,18})\b")
_MOST_US = 1e18
_MOST_LISTED = 8


@dataclass(kw_only=True, eq=False)
class Task:
    name: str
    stream: str
    after: list["Task"]
    """All that must end first, the task before it on its stream included."""
    unit: Literal["grid", "recorded", "host"] = "host"
    time_us: float | None = 0
    flops: float = 0
    memory_bytes: float = 0
    call: Call | None = None
    at_us: float = 0
    """When it was recorded. This orders the nodes of the graph, and times nothing."""


@dataclass(kw_only=True, eq=False)
class Trace:
    name: str
    format: Literal["Kineto", "execution", "Chakra"]
    tasks: list[Task] = field(default_factory=list)
    """The calls come in the order in which the rank made them."""
    rank: int | None = None
    world: int | None = None
    process: int | None = None
    groups: dict[str, Group] = field(default_factory=dict)
    """The rank's process groups by name, in the order of their making."""
    steps: tuple[int, ...] = ()
    """All that the file has, whichever was chosen."""
    begin_us: float | None = None
    """On the rank's own clock."""
    length_us: float = 0
    lost: list[Call] = field(default_factory=list)
    """Calls that have no task."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def calls(self) -> list[Call]:
        return [task.call for task in self.tasks if task.call]

    def learn_groups(self, groups: Iterable[Any]) -> None:
        """From the list that PyTorch gives both profilers, or that Kineto makes of its kernels."""
        for group in groups:
            size = whole(group.get("group_size", group.get("pg_size", 0)), MAX_RANKS)
            members = group.get("ranks") or []
            ranks = group_in(list(members) if isinstance(members, dict) else members, size)
            if not members:  # PyTorch's way to say all ranks
                ranks, self.world = tuple(range(size)), self.world or size or None
            for key in ("pg_name", "pg_id", "backend_id"):
                if key in group and ranks:
                    self.groups[str(group[key])] = ranks


@dataclass(kw_only=True, eq=False)
class Job:
    """The traces of one run."""

    name: str
    traces: dict[int, Trace] = field(default_factory=dict)
    """In order of rank."""
    world: int = 0
    groups: dict[str, Group] = field(default_factory=dict)
    """From the file of groups that goes with Chakra's traces."""
    is_a_list: bool = False
    """Its graph says no more than the order of its collectives."""
    notes: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    """Notes that are warnings too."""

    @property
    def has_compute(self) -> bool:
        tasks = (task for trace in self.traces.values() for task in trace.tasks)
        return any(task.time_us or task.flops or task.memory_bytes for task in tasks)


class Program:
    """Builds the tasks of a rank that does one thing at a time, beside its calls."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._last: list[Task] = []
        self._waited: list[Task] = []

    def spend(self, name: str, time_us: float, at_us: float, *, computes: bool = False) -> None:
        if time_us > 0:
            unit = "recorded" if computes else "host"
            self._add(
                Task(name=name, stream=HOST, after=[], unit=unit, time_us=time_us, at_us=at_us)
            )

    def launch(self, call: Call, at_us: float = 0) -> Task:
        task = Task(name=call.label, stream="", after=self._join(), call=call, at_us=at_us)
        self._trace.tasks.append(task)
        return task

    def wait(self, task: Task) -> None:
        self._waited.append(task)

    def _add(self, task: Task) -> None:
        task.after, self._last, self._waited = self._last + self._waited, [task], []
        self._trace.tasks.append(task)

    def _join(self) -> list[Task]:
        """One task stands for many, or the lists of a long trace would grow without end."""
        if self._waited:
            self._add(Task(name="wait", stream=HOST, after=[], time_us=None))
        return list(self._last)


def step_of(name: str) -> int | None:
    return int(found[1]) if (found := _STEP.match(name)) else None


def span_of_step(starts: dict[int, int], step: int | None) -> tuple[float, float]:
    """The ids of a step's nodes, from the id at which each step starts. All, if it is not there."""
    if step is None or step not in starts:
        return 0, math.inf
    later = [start for start in starts.values() if start > starts[step]]
    return starts[step], min(later, default=math.inf)


def microseconds(value: Any) -> float:
    if not abs(time := float(value)) < _MOST_US:
        raise ValueError(f"{value!r:.40} is not a time")
    return time


def listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _MOST_LISTED:,} more" * (len(items) > _MOST_LISTED)
    return ", ".join(map(str, items[:_MOST_LISTED])) + more


def require_few_tasks(name: str, tasks: int) -> None:
    if tasks > MAX_TASKS:
        raise HcclError(
            f"{name} has more than the limit of {MAX_TASKS:,} tasks; give fewer ranks, or one step"
        )


def malformed(where: str, error: Exception) -> HcclError:
    detail = f"it lacks {error}" if isinstance(error, KeyError) else error
    return HcclError(f"{where}: {detail}")
