"""What a run found."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._names import suggestion
from hccl_compiler._printable import quoted
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from sim.inputs._launches import Launches
from sim.inputs.sizes import size_of
from sim.reference.dtypes import NUMPY_DTYPE, Tensors
from sim.results._graph_report import shortened, task_rows, tasks_as_json
from sim.results._network_use import NetworkUse
from sim.results.base import BaseResult
from sim.results.trace import Timeline

_LEAST_BOTTLENECK = 0.5


@dataclass(frozen=True, kw_only=True, eq=False)
class Result(BaseResult):
    """A program's run on a chip. What the engine cannot know is None."""

    program: Program
    engine: str
    wall_s: float
    outputs: Tensors | None = None
    """Those of the last launch."""
    wrong: int | None = None
    """Wrong output elements, as `sim.reference.scoreboard.count_wrong` counts, in all launches."""
    cycles: int | None = None
    """From the launch to the last rank's interrupt; or the mean of `launch_cycles`, rounded."""
    launch_cycles: tuple[int, ...] = ()
    """If launches were repeated or skewed, the time of each after the warm-up. It runs from the
    last interrupt of the launch before, or from the start of the run, to its own last interrupt."""
    repeat: int = 1
    warmup: int = 0
    skew_us: float = 0
    counters: Mapping[str, int] = field(default_factory=dict[str, int])
    """The hardware's counters over this run, summed over all blocks and ranks."""
    utilisation: Mapping[str, float] = field(default_factory=dict[str, float])
    """For each kind of resource, the share of the run for which the busiest one was in use."""
    timeline: Timeline | None = None
    """That of the last launch, and only if the run was traced."""
    warnings: tuple[str, ...] = ()
    """Sentences that say why the figures may not be trusted. There are none if they can be."""
    task_cycles: NDArray[np.int64] | None = None
    """A row for each task of the last launch: its rank, its index in `Program.tasks`, and the
    cycles in which the grid began and ended it. They count from the first rank's start of that
    launch. Rows are sorted by rank and start. None if the program has no task."""
    splits: Mapping[int, NDArray[np.int64]] = field(default_factory=dict[int, NDArray[np.int64]])
    """By the index of each dynamic AllToAllv, the splits that it had in the last launch."""
    network: NetworkUse | None = None
    """The load, the deepest queue and the time paused of every link, over all launches."""
    _tensors: Tensors | None = field(default=None, repr=False)
    """Where `outputs` are packed, as they were in device memory."""
    _mean_bytes: int | None = field(default=None, repr=False)
    """Of a lone dynamic AllToAllv, over the timed launches, whose splits may differ."""

    def tensor(self, name: str) -> list[NDArray[Any]]:
        """Its value after the last launch, by rank. A rank that lacks it has an empty array."""
        tensors, outputs = self.program.tensors, self._tensors or self.outputs
        names = [tensor.name for tensor in tensors]
        if name not in names:
            hint = suggestion(str(name), names)
            raise HcclError(f"the program has no tensor {quoted(name)}{hint}")
        if outputs is None:
            raise HcclError(f"this result of the {self.engine} engine holds no data")
        index = names.index(name)
        by_rank = dict(zip(tensors[index].ranks, outputs[index], strict=True))
        absent = np.zeros(0, NUMPY_DTYPE[tensors[index].dtype])
        return [by_rank.get(rank, absent) for rank in range(self.ranks)]

    def as_json(self) -> dict[str, Any]:
        found = super().as_json()
        if self._is_graph:
            found["tasks"] = tasks_as_json(self.program, self.task_cycles)
        return found

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """A dynamic one has the splits that it ran with."""
        collectives = [operation.collective for operation in self.program.operations]
        for index, splits in self.splits.items():
            collectives[index] = replace(collectives[index], splits=splits)
        return tuple(collectives)

    @property
    def algorithms(self) -> tuple[str, ...]:
        return tuple(operation.algorithm for operation in self.program.operations)

    @property
    def system_name(self) -> str:
        return self.program.system.name

    @property
    def ranks(self) -> int:
        return self.program.ranks

    @property
    def time_us(self) -> float | None:
        if self.cycles is None:
            return None
        return self._microseconds(fmean(self.launch_cycles) if self.launch_cycles else self.cycles)

    @property
    def launch_times_us(self) -> tuple[float, ...] | None:
        if self.cycles is None:
            return None
        return tuple(map(self._microseconds, self.launch_cycles or [self.cycles]))

    @property
    def bottleneck(self) -> str | None:
        """The busiest kind of resource, or "latency" if none was in use for half the time."""
        if not self.utilisation:
            return None
        busiest = max(self.utilisation, key=lambda name: self.utilisation[name])
        return busiest if self.utilisation[busiest] >= _LEAST_BOTTLENECK else "latency"

    @property
    def _is_graph(self) -> bool:
        program = self.program
        return bool(program.tasks or (program.tensors and len(program.operations) != 1))

    @property
    def _claims_results(self) -> bool:
        return bool(self.program.operations or self.program.tensors)

    @property
    def _sizes(self) -> list[int]:
        if self._mean_bytes is not None:
            return [self._mean_bytes]
        return [0 if _lacks_splits(each) else size_of(each) for each in self.collectives]

    def _bandwidth(self, moved: float) -> float | None:
        """A graph's time is not that of its communication, so it gives no bandwidth."""
        if self._is_graph or any(map(_lacks_splits, self.collectives)):
            return None
        return super()._bandwidth(moved)

    def _contents(self) -> list[tuple[str, str]]:
        rows = super()._contents()
        if not self._is_graph:
            return rows
        operations = [
            f"{each.name}: {kind}, {text}" if each.name else f"{kind}, {text}"
            for each, (kind, text) in zip(self.program.operations, rows, strict=True)
        ]
        return shortened("operation", operations) + task_rows(self.program, self.task_cycles)

    def _of_launches(self, launches: Launches, interrupts: NDArray[Any] | None = None) -> Self:
        """`interrupts` has a cycle for each launch and rank, counted from the start of the run."""
        found = replace(self, **asdict(launches))
        if interrupts is None:
            return found
        ends = np.ceil(interrupts.max(axis=1)).astype(np.int64)
        timed = tuple(np.diff(ends, prepend=0)[launches.warmup :].tolist())
        return replace(found, cycles=round(fmean(timed)), launch_cycles=timed)

    def _microseconds(self, cycles: float) -> float:
        return cycles / self.program.system.chip.clock_hz * 1e6


def _lacks_splits(collective: Collective) -> bool:
    return collective.capacity is not None and collective.splits is None
