"""What a run found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hccl_compiler.program import Program
from sim.inputs.sizes import bus_factor, format_size, size_of
from sim.reference.dtypes import Tensors
from sim.results.trace import Timeline

_LEAST_BOTTLENECK = 0.5


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """What an engine cannot know is None. Bandwidths are in GB/s, as nccl-tests defines them."""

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
    def bytes(self) -> int:
        return sum(size_of(operation.collective) for operation in self.program.operations)

    @property
    def time_us(self) -> float | None:
        return (
            None if self.cycles is None else self.cycles / self.program.system.chip.clock_hz * 1e6
        )

    @property
    def algbw(self) -> float | None:
        return self.bytes / self.time_us / 1e3 if self.time_us else None

    @property
    def busbw(self) -> float | None:
        collectives = [operation.collective for operation in self.program.operations]
        moved = sum(size_of(collective) * bus_factor(collective) for collective in collectives)
        return moved / self.time_us / 1e3 if self.time_us else None

    @property
    def retransmits(self) -> int | None:
        return self.counters.get("nic.retransmits")

    @property
    def bottleneck(self) -> str | None:
        """The busiest kind of resource, or "latency" if none was in use for half the time."""
        if not self.utilisation:
            return None
        busiest = max(self.utilisation, key=lambda name: self.utilisation[name])
        return busiest if self.utilisation[busiest] >= _LEAST_BOTTLENECK else "latency"

    def as_json(self) -> dict[str, Any]:
        operations = self.program.operations

        def joined(names: list[str]) -> str | None:
            return ",".join(names) or None

        return {
            "collective": joined([operation.collective.kind.value for operation in operations]),
            "algorithm": joined([operation.algorithm for operation in operations]),
            "dtype": joined([operation.collective.dtype.name.lower() for operation in operations]),
            "engine": self.engine,
            "system": self.program.system.name,
            "ranks": self.program.ranks,
            "bytes": self.bytes,
            "cycles": self.cycles,
            "time_us": self.time_us,
            "algbw": self.algbw,
            "busbw": self.busbw,
            "wrong": self.wrong,
            "retransmits": self.retransmits,
            "wall_s": round(self.wall_s, 3),
            "bottleneck": self.bottleneck,
            "utilisation": dict(self.utilisation) or None,
            "counters": dict(self.counters) or None,
        }

    def summary(self) -> str:
        """A few lines for a person."""
        program = self.program
        rows = [
            (
                operation.collective.kind.value,
                f"{format_size(size_of(operation.collective))} of "
                f"{operation.collective.dtype.name.lower()}, {operation.algorithm}",
            )
            for operation in program.operations
        ]
        rows.append(("system", f"{program.ranks} x {program.system.name}, {self.engine} engine"))
        if self.wrong is not None:
            rows.append(("result", self._verdict()))
        if self.cycles is not None:
            rows.append(("time", f"{self.time_us:,.2f} us ({self.cycles:,} cycles)"))
        if self.algbw:
            rows.append(
                ("bandwidth", f"{self.busbw:.2f} GB/s bus, {self.algbw:.2f} GB/s algorithm")
            )
        if self.utilisation:
            shares = ", ".join(f"{name} {share:.0%}" for name, share in self.utilisation.items())
            rows += [("in use", shares), ("bottleneck", str(self.bottleneck))]
        if self.retransmits:
            rows.append(("retransmits", f"{self.retransmits:,} packets"))
        rows.append(("wall time", f"{self.wall_s:.1f} s"))
        return "\n".join(f"{name:<15}{text}" for name, text in rows)

    def _verdict(self) -> str:
        if not self.program.operations:
            return "completed; the program claims no collective to check"
        if self.wrong:
            return f"WRONG in {self.wrong:,} elements"
        if self.engine == "reference":
            return "right: agrees with NumPy"
        return "right: agrees with NumPy, and bit for bit with the reference engine"
