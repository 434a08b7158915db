"""A model of the compute grid, for a chip's task port. docs/simulation.md is its manual."""

from collections import deque
from dataclasses import dataclass

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from rtl.spec.layout import pack, unpack
from rtl.spec.task import GridTask, TaskDone
from sim.host._tasks import Load, TaskLog, load_of
from sim.testbench._kernel import RunningKernel
from sim.testbench.bench import Driven
from sim.testbench.memory import Memory, Tier
from sim.testbench.streams import ChannelSink

__all__ = ["Grid"]


@dataclass
class _Running:
    started: int
    cycles: int
    kernel: RunningKernel | None

    def has_ended(self, cycle: int) -> bool:
        return self.kernel.has_ended(cycle) if self.kernel else cycle >= self.started + self.cycles


class Grid:
    """Serves the ports `{name}_tasks_*`, `{name}_done_*` and `{name}_cancel` of the design.

    It runs the tasks of the program given to `load`, one at a time and in the order of their
    arrival. A kernel takes its share of the bandwidth of `memory`, and a task's function is applied
    to `memory` at its end. The grid refuses a task for a cycle with the probability `stall`.
    """

    def __init__(self, memory: Memory, name: str = "grid", *, stall: float = 0) -> None:
        self._memory = memory
        self._bench = bench = memory.bench
        self._log = TaskLog(0, memory.read, lambda at, data: memory.write(at, bytes(data)))
        self._tasks: deque[dict[str, int]] = deque()  # the first is the one that runs
        self._running: _Running | None = None
        self._done: deque[int] = deque()
        self._done_valid = Driven(bench.dut[f"{name}_done_valid"])
        self._done_payload = Driven(bench.dut[f"{name}_done_payload"])
        self._cancel = bench.dut[f"{name}_cancel"]
        ChannelSink(bench, f"{name}_tasks_", ["payload"], self._take, stall=stall)
        bench.each_cycle(self._step)
        bench.each_cycle(self._move, first=True)

    def load(self, program: Program, rank: int) -> None:
        """Says what the tasks' numbers mean, and which rank this is. It also clears `ended`."""
        self._log.program, self._log.rank = program, rank
        self._log.clear()

    @property
    def ended(self) -> list[tuple[int, int, int]]:
        """For each task that has ended well, its number and the cycles of its start and its end."""
        return self._log.ended

    @property
    def error(self) -> HcclError | None:
        """Why a task failed. The chip reports only that one did, as the fault TASK_FAILED."""
        return self._log.error

    def _take(self, bits: int) -> None:
        task = unpack(GridTask, bits)
        if any(other["stream"] == task["stream"] for other in self._tasks):
            raise AssertionError(f"stream {task['stream']} has two tasks outstanding")
        self._tasks.append(task)

    def _move(self) -> None:
        if self._running and self._running.kernel:
            self._running.kernel.move(self._bench.cycle)

    def _step(self) -> None:
        cycle = self._bench.cycle
        while self._tasks:
            self._memory.last_write = cycle  # a run is not stuck while a task runs
            number, failed = self._tasks[0]["number"], False
            if not self._cancel.value:
                self._running = self._running or self._start(number)
                if not self._running.has_ended(cycle):
                    break
                failed = not self._log.end(number, self._running.started, cycle)
            self._done.append(pack(TaskDone, stream=self._tasks.popleft()["stream"], failed=failed))
            self._running = None
        self._done_valid.set(int(bool(self._done)))
        if self._done:
            self._done_payload.set(self._done.popleft())

    def _start(self, number: int) -> _Running:
        program, load, kernel = self._log.program, Load(), None  # an unknown task fails at once
        if program and number < len(program.tasks):
            load, tiers = load_of(program.tasks[number], program.system), program.system.memory
            if load.steps:
                kernel = RunningKernel(load, [self._tier(t.base) for t in (tiers.sram, tiers.hbm)])
        return _Running(self._bench.cycle, load.cycles, kernel)

    def _tier(self, address: int) -> Tier:
        for tier in self._memory.tiers:
            if address in tier.addresses:
                return tier
        raise HcclError(f"a kernel needs the system's memory at {address:#x}; see `tiers_of`")
