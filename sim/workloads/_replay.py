"""Times each step of a workload."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.system import System
from sim.errors import SimulationError
from sim.inputs.sizes import bus_factor, size_of
from sim.timing import AnySystem, require_engine, time_collective
from sim.workloads._workload import Step, Workload


@dataclass(frozen=True, kw_only=True)
class TimedStep:
    step: Step
    algorithm: str
    once_us: float
    bottleneck: str | None
    wrong: int | None

    @property
    def time_us(self) -> float:
        """Of all its repeats."""
        return self.once_us * self.step.repeat

    def as_json(self) -> dict[str, Any]:
        collective = self.step.collective
        size = size_of(collective)
        return {
            "name": self.step.name,
            "collective": collective.kind.value,
            "algorithm": self.algorithm,
            "dtype": collective.dtype.name.lower(),
            "ranks": collective.members,
            "bytes": size,
            "repeat": self.step.repeat,
            "time_us": self.time_us,
            "busbw": size * bus_factor(collective) / self.once_us / 1e3 if self.once_us else None,
            "bottleneck": self.bottleneck,
            "wrong": self.wrong,
            "splits": collective.splits,
        }


@dataclass(frozen=True, kw_only=True)
class Replay:
    workload: Workload
    system: AnySystem
    engine: str
    ops: tuple[TimedStep, ...]

    @property
    def total_us(self) -> float:
        """A step starts once all its members are free, so steps on separate groups overlap."""
        free_at = np.zeros(self.workload.ranks)
        for op in self.ops:
            group = list(op.step.collective.group)
            free_at[group] = free_at[group].max() + op.time_us
        return float(free_at.max(initial=0))

    @property
    def wrong(self) -> int | None:
        counts = [op.wrong for op in self.ops if op.wrong is not None]
        return sum(counts) if counts else None

    @property
    def rack_size(self) -> int:
        return (self.system.network if isinstance(self.system, System) else self.system).rack_size

    def as_json(self) -> dict[str, Any]:
        return {
            "system": self.system.name,
            "engine": self.engine,
            "ranks": self.workload.ranks,
            "rack_size": self.rack_size,
            "total_us": self.total_us,
            "wrong": self.wrong,
            "ops": [op.as_json() for op in self.ops],
        }


def replay(
    workload: Workload,
    system: AnySystem,
    *,
    engine: str = "model",
    progress: Callable[[int, int], object] | None = None,
) -> Replay:
    """Times each step alone, on an idle system. `progress` takes the steps done, and all."""
    require_engine(system, engine)
    known: dict[tuple[Collective, str], dict[str, Any]] = {}
    ops: list[TimedStep] = []
    for step in workload.steps:
        # A choice among HCCL's algorithms must not stop a comparison with the baseline.
        algorithm = step.algorithm if isinstance(system, System) else "auto"
        if (key := (step.collective, algorithm)) not in known:
            try:
                result = time_collective(key[0], system, engine=engine, algorithm=algorithm)
            except (HcclError, SimulationError) as error:
                kind = HcclError if isinstance(error, HcclError) else SimulationError
                raise kind(f"{step.name} on {system.name}: {error}") from error
            known[key] = result.as_json()
        found = known[key]
        ops.append(
            TimedStep(
                step=step,
                algorithm=found["algorithm"],
                once_us=found["time_us"],
                bottleneck=found["bottleneck"],
                wrong=found["wrong"],
            )
        )
        if progress:
            progress(len(ops), len(workload.steps))
    return Replay(workload=workload, system=system, engine=engine, ops=tuple(ops))
