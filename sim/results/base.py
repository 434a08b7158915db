"""The figures that a run on a chip and an estimate for the GPU baseline both give."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self, cast

from hccl_compiler._printable import printable
from hccl_compiler.collective import Collective
from sim.inputs._launches import Launches
from sim.inputs.sizes import bus_factor, format_size, size_of
from sim.results._network_use import NetworkUse

_BYTES_PER_US = 1000  # at 1 GB/s


class BaseResult(ABC):
    """What an engine cannot know is None. Bandwidths are in GB/s, as nccl-tests defines them."""

    engine: str
    wall_s: float
    wrong: int | None
    cycles: int | None
    counters: Mapping[str, int]
    utilisation: Mapping[str, float]
    warnings: tuple[str, ...]
    repeat: int = 1
    warmup: int = 0
    skew_us: float = 0
    network: NetworkUse | None = None

    @property
    @abstractmethod
    def collectives(self) -> tuple[Collective, ...]: ...

    @property
    @abstractmethod
    def algorithms(self) -> tuple[str, ...]:
        """One name for each of `collectives`."""

    @property
    @abstractmethod
    def system_name(self) -> str: ...

    @property
    @abstractmethod
    def ranks(self) -> int: ...

    @property
    @abstractmethod
    def time_us(self) -> float | None:
        """The mean of `launch_times_us`."""

    @property
    @abstractmethod
    def bottleneck(self) -> str | None: ...

    @property
    def launch_times_us(self) -> tuple[float, ...] | None:
        """The time of each launch after the warm-up."""
        return None if self.time_us is None else (self.time_us,) * self.repeat

    @property
    def bytes(self) -> int:
        return sum(self._sizes)

    @property
    def algbw(self) -> float | None:
        return self._bandwidth(self.bytes)

    @property
    def busbw(self) -> float | None:
        factors = map(bus_factor, self.collectives)
        return self._bandwidth(sum(map(operator.mul, self._sizes, factors)))

    @property
    def retransmits(self) -> int | None:
        return self.counters.get("nic.retransmits")

    def with_warnings(self, warnings: Iterable[str]) -> Self:
        """A copy that has `warnings` ahead of its own. Every kind of result is a dataclass."""
        return replace(cast(Any, self), warnings=tuple(dict.fromkeys((*warnings, *self.warnings))))

    def as_json(self) -> dict[str, Any]:
        def joined(names: Iterable[str]) -> str | None:
            return ",".join(names) or None

        times = self.launch_times_us
        return {
            "collective": joined(collective.kind.value for collective in self.collectives),
            "algorithm": joined(self.algorithms),
            "dtype": joined(collective.dtype.name.lower() for collective in self.collectives),
            "engine": self.engine,
            "system": self.system_name,
            "ranks": self.ranks,
            "bytes": self.bytes,
            "cycles": self.cycles,
            "time_us": self.time_us,
            "repeat": self.repeat,
            "warmup": self.warmup,
            "skew_us": self.skew_us,
            "launch_times_us": None if times is None else list(times),
            "algbw": self.algbw,
            "busbw": self.busbw,
            "wrong": self.wrong,
            "retransmits": self.retransmits,
            "wall_s": round(self.wall_s, 3),
            "bottleneck": self.bottleneck,
            "utilisation": dict(self.utilisation) or None,
            "network": self.network.as_json() if self.network else None,
            "counters": dict(self.counters) or None,
            "warnings": list(self.warnings),
        }

    def summary(self) -> str:
        """A few lines for a person."""
        rows = self._contents()
        rows.append(("system", self._describe_system()))
        if not (launches := Launches(self.repeat, self.warmup, self.skew_us)).is_single:
            rows.append(("launches", str(launches)))
        if self.wrong is not None:
            rows.append(("result", self._verdict()))
        if self.time_us is not None:
            cycles = "" if self.cycles is None else f" ({self.cycles:,} cycles)"
            times = self.launch_times_us or ()
            span = f" on average, from {min(times):,.2f} to {max(times):,.2f}" * (len(times) > 1)
            rows.append(("time", f"{self.time_us:,.2f} us{cycles}{span}"))
        if self.algbw:
            rows.append(
                ("bandwidth", f"{self.busbw:.2f} GB/s bus, {self.algbw:.2f} GB/s algorithm")
            )
        if self.utilisation:
            shares = ", ".join(f"{name} {share:.0%}" for name, share in self.utilisation.items())
            rows += [("in use", shares), ("bottleneck", str(self.bottleneck))]
        if self.network:
            rows += self.network._rows()
        if self.retransmits:
            rows.append(("retransmits", f"{self.retransmits:,} packets"))
        if self.wall_s:
            rows.append(("wall time", f"{self.wall_s:.1f} s"))
        rows += [("warning", warning) for warning in self.warnings]
        return "\n".join(f"{name:<15}{printable(text)}" for name, text in rows)

    @property
    def _sizes(self) -> list[int]:
        return list(map(size_of, self.collectives))

    def _bandwidth(self, moved: float) -> float | None:
        return moved / self.time_us / _BYTES_PER_US if self.time_us else None

    def _contents(self) -> list[tuple[str, str]]:
        """The rows of the summary that say what ran."""
        return [
            (each.kind.value, _describe(each, size, name))
            for each, size, name in zip(self.collectives, self._sizes, self.algorithms, strict=True)
        ]

    def _describe_system(self) -> str:
        return f"{self.ranks} x {self.system_name}, {self.engine} engine"

    @property
    def _claims_results(self) -> bool:
        return bool(self.collectives)

    def _verdict(self) -> str:
        if not self._claims_results:
            return "completed; the program claims no collective to check"
        if self.wrong:
            return f"WRONG in {self.wrong:,} elements"
        if self.engine == "reference":
            return "right: agrees with NumPy"
        return "right: agrees with NumPy, and bit for bit with the reference engine"


def _describe(collective: Collective, size: int, algorithm: str) -> str:
    dtype = collective.dtype.name.lower()
    if collective.capacity is None:
        return f"{format_size(size)} of {dtype}, {algorithm}"
    amount = dtype if collective.splits is None else f"{format_size(size)} of {dtype}"
    room = format_size(collective.capacity * collective.element_bytes)
    return f"{amount}, {algorithm}, dynamic with room for {room} a pair"
