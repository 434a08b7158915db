"""What a run found."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hccl_compiler.collective import Collective
from hccl_compiler.program import Program
from sim.reference.dtypes import Tensors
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
    wrong: int | None = None
    """Wrong output elements, as `sim.reference.scoreboard.count_wrong` counts them."""
    cycles: int | None = None
    """From the launch to the last rank's interrupt."""
    counters: Mapping[str, int] = field(default_factory=dict[str, int])
    """The hardware's counters over this run, summed over all blocks and ranks."""
    utilisation: Mapping[str, float] = field(default_factory=dict[str, float])
    """For each kind of resource, the share of the run for which the busiest one was in use."""
    timeline: Timeline | None = None
    """Only if the run was traced."""
    warnings: tuple[str, ...] = ()
    """Sentences that say why the figures may not be trusted. There are none if they can be."""

    @property
    def collectives(self) -> tuple[Collective, ...]:
        return tuple(operation.collective for operation in self.program.operations)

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
        return (
            None if self.cycles is None else self.cycles / self.program.system.chip.clock_hz * 1e6
        )

    @property
    def bottleneck(self) -> str | None:
        """The busiest kind of resource, or "latency" if none was in use for half the time."""
        if not self.utilisation:
            return None
        busiest = max(self.utilisation, key=lambda name: self.utilisation[name])
        return busiest if self.utilisation[busiest] >= _LEAST_BOTTLENECK else "latency"
