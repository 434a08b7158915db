"""Replays one workload on several systems and with several seeds."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from hccl_compiler.errors import HcclError
from hccl_compiler.system import System
from sim.results.plots import plot_times
from sim.timing import AnySystem, require_engine
from sim.workloads._limits import MAX_STEPS, MAX_SYSTEMS
from sim.workloads._replay import Replay, TimedStep, timed_steps
from sim.workloads._workload import Workload
from sim.workloads.report import label

Progress = Callable[[str], AbstractContextManager[Callable[[int, int], object]]]
"""Takes what is being counted, and gives a function that takes the steps done, and all."""


class Comparison:
    """`runs` has what is finished so far at any moment, so an interruption loses none of it."""

    def __init__(self, systems: Sequence[AnySystem], engine: str) -> None:
        if len(systems) > MAX_SYSTEMS:
            raise HcclError(f"that is more than the limit of {MAX_SYSTEMS} systems to compare")
        # Beside a chip on the RTL, the baseline takes the only engine that it has.
        has_chip = any(isinstance(system, System) for system in systems)
        self._targets = [
            (system, "model" if has_chip and not isinstance(system, System) else engine)
            for system in systems
        ]
        for target in self._targets:
            require_engine(*target)
        self._workload: Workload | None = None
        self._timed: list[list[list[TimedStep]]] = []  # by seed, and then by system

    @property
    def runs(self) -> list[list[Replay]]:
        """For each seed that has a step timed, a replay on each system."""
        if (workload := self._workload) is None:
            return []
        return [
            [
                Replay(workload=workload, system=system, engine=engine, ops=tuple(ops))
                for (system, engine), ops in zip(self._targets, by_system, strict=True)
            ]
            for by_system in self._timed
            if any(by_system)
        ]

    def run(self, load: Callable[[int], Workload], seeds: range, progress: Progress) -> None:
        for seed in seeds:
            workload = load(seed)
            if len(workload.steps) * len(seeds) > MAX_STEPS:
                raise HcclError(
                    f"{len(seeds):,} seeds of {len(workload.steps):,} steps are more than the "
                    f"limit of {MAX_STEPS:,} steps in all"
                )
            # Seeds differ only in their splits, and only the times of later seeds are shown. So
            # they keep the steps of the first, and memory does not grow by a matrix for each.
            first = self._workload = self._workload or workload
            self._timed.append([[] for _ in self._targets])
            for (system, engine), ops in zip(self._targets, self._timed[-1], strict=True):
                timed = timed_steps(workload, system, engine)
                with progress(f"collectives on {system.name}, seed {seed}") as show:
                    for op, step in zip(timed, first.steps, strict=True):
                        ops.append(replace(op, step=step))
                        show(len(ops), len(first.steps))

    def plot(self, path: Path) -> None:
        """The time of each step, for the first seed."""
        replays = self.runs[0]
        workload = replays[0].workload
        series = {
            f"{label(each)}: {each.total_us:,.0f} µs": [op.time_us for op in each.ops]
            for each in replays
        }
        steps = [f"{step.name} {step.collective.kind}" for step in workload.steps]
        plot_times(path, f"{workload.name} on {workload.ranks} ranks", steps, series)
