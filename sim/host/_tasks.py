"""What the grid models of both harnesses share: a task's load, its effect, and a log of tasks."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.errors import HcclError
from hccl_compiler.grid import PE_WIDTH, PES
from hccl_compiler.program import MAX_TASK_CYCLES, MAX_TASK_STEPS, Program, Task
from hccl_compiler.system import System
from sim.reference._tasks import apply_task


class Load(NamedTuple):
    """With no `steps` a task takes exactly `cycles`. Otherwise a tile moves in equal `beats`."""

    cycles: int = 0
    steps: int = 0
    beats: int = 0
    latency: int = 0
    """From a tile's last beat until computing on it can start."""
    compute_cycles: float = 0
    read: tuple[float, float] = (0, 0)
    """The bytes of one beat, from SRAM and from HBM."""
    written: tuple[float, float] = (0, 0)


def load_of(task: Task, system: System) -> Load:
    def within(what: str, number: int, least: int, most: int) -> int:
        if not least <= number <= most:  # the native harness would take it modulo 2^64
            raise HcclError(
                f"task {task.name!r} must have from {least} to {most:,} {what}, not {number:,}"
            )
        return number

    if (kernel := task.kernel) is None:
        return Load(cycles=within("cycles", task.cycles, 0, MAX_TASK_CYCLES))
    beats = within("cycles of traffic a step", math.ceil(kernel.port_cycles), 1, MAX_TASK_CYCLES)
    farthest = system.memory.hbm if kernel.hbm_read else system.memory.sram
    return Load(
        steps=within("steps", task.steps, 1, MAX_TASK_STEPS),
        beats=beats,
        latency=system.cycles(farthest.latency_ns),
        compute_cycles=kernel.compute_cycles,
        read=(kernel.sram_read / beats, kernel.hbm_read / beats),
        written=(kernel.sram_write / beats, kernel.hbm_write / beats),
    )


def most_task_cycles(program: Program) -> int:
    """The longest that a launch's tasks could take, were those of all ranks to run in turn."""
    system, chip = program.system, program.system.chip
    # At worst, each beat of a kernel waits for one of every other port.
    turn = 2 * (PES * PE_WIDTH + chip.nics * chip.nic.width + 2 * chip.engines * chip.nmc.width)
    slowest = min(tier.gb_per_s for tier in (system.memory.sram, system.memory.hbm))
    beat_cycles = math.ceil(turn * chip.clock_hz / (slowest * 1e9))
    uses, total = Counter[int](program.packets["task"].tolist()), 0
    for index, task in enumerate(program.tasks):
        load = load_of(task, system)
        step = load.beats * beat_cycles + load.latency + math.ceil(load.compute_cycles)
        total += uses[index] * (load.cycles + load.steps * step)
    return total


@dataclass
class TaskLog:
    """Applies the tasks that one chip's grid ends, and remembers those of the present launch."""

    rank: int
    read: Callable[[int, int], Any]
    write: Callable[[int, Any], object]
    program: Program | None = None
    busy_cycles: int = 0
    """Over all launches."""

    def __post_init__(self) -> None:
        self.ended: list[tuple[int, int, int]] = []
        """The number of each task, and the cycles of its start and its end."""
        self.error: HcclError | None = None
        """Why the first that failed did."""

    def clear(self) -> None:
        self.ended, self.error = [], None

    def end(self, number: int, start: int, end: int) -> bool:
        """Says whether the task succeeded."""
        try:
            if self.program is None or number >= len(self.program.tasks):
                raise HcclError(f"the grid of rank {self.rank} knows no task {number}")
            apply_task(self.program, self.program.tasks[number], self.rank, self.read, self.write)
        except HcclError as error:
            self.error = self.error or error
            return False
        self.ended.append((number, start, end))
        self.busy_cycles += end - start
        return True


@runtime_checkable
class HasGrids(Protocol):
    """A cluster whose grids are our models, which the driver must tell what the tasks are."""

    @property
    def _task_logs(self) -> Sequence[TaskLog]: ...

    def _load_tasks(self, program: Program) -> None: ...


def task_cycles(logs: Sequence[TaskLog], origin: int) -> NDArray[np.int64] | None:
    """The rows of `Result.task_cycles`, for a launch that began in the cycle `origin`."""
    rows = [
        (log.rank, number, start - origin, end - origin)
        for log in logs
        for number, start, end in log.ended
    ]
    return np.array(rows, np.int64) if rows else None
