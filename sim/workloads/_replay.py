"""Times each step of a workload."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hccl_compiler._printable import printable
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
    warnings: tuple[str, ...] = ()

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

    @cached_property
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
    def warnings(self) -> tuple[str, ...]:
        """Those of the workload's reader and of every step, each once."""
        of_steps = (warning for op in self.ops for warning in op.warnings)
        return tuple(dict.fromkeys((*self.workload.warnings, *of_steps)))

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
            "warnings": list(self.warnings),
        }


def replay(
    workload: Workload,
    system: AnySystem,
    *,
    engine: str = "model",
    progress: Callable[[int, int], object] | None = None,
) -> Replay:
    """Times each step alone, on an idle system. `progress` takes the steps done, and all."""
    ops: list[TimedStep] = []
    for op in timed_steps(workload, system, engine):
        ops.append(op)
        if progress:
            progress(len(ops), len(workload.steps))
    return Replay(workload=workload, system=system, engine=engine, ops=tuple(ops))


def timed_steps(workload: Workload, system: AnySystem, engine: str) -> Iterator[TimedStep]:
    """Each step as it is timed. Steps that are alike are run once."""
    require_engine(system, engine)
    known: dict[tuple[Collective, str], TimedStep] = {}
    for step in workload.steps:
        # A choice among HCCL's algorithms must not stop a comparison with the baseline.
        algorithm = step.algorithm if isinstance(system, System) else "auto"
        if (key := (step.collective, algorithm)) not in known:
            known[key] = _time(step, system, engine, algorithm)
        yield replace(known[key], step=step)


def _time(step: Step, system: AnySystem, engine: str, algorithm: str) -> TimedStep:
    try:
        result = time_collective(step.collective, system, engine=engine, algorithm=algorithm)
    except (HcclError, SimulationError) as error:
        kind = HcclError if isinstance(error, HcclError) else SimulationError
        raise kind(f"{printable(f'{step.name} on {system.name}')}: {error}") from error
    assert result.time_us is not None  # `require_engine` admits only engines that keep time
    return TimedStep(
        step=step,
        algorithm=result.algorithms[0],
        once_us=result.time_us,
        bottleneck=result.bottleneck,
        wrong=result.wrong,
        warnings=result.warnings,
    )
