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
    """What `run` has finished stays in `runs`, even if it is interrupted."""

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
        self.runs: list[list[Replay]] = []
        """For each seed that has a step timed, a replay on each system."""

    def run(self, load: Callable[[int], Workload], seeds: range, progress: Progress) -> None:
        for seed in seeds:
            workload = load(seed)
            if len(workload.steps) * len(seeds) > MAX_STEPS:
                raise HcclError(
                    f"{len(seeds):,} seeds of {len(workload.steps):,} steps are more than the "
                    f"limit of {MAX_STEPS:,} steps in all"
                )
            timed: list[list[TimedStep]] = [[] for _ in self._targets]
            try:
                for (system, engine), ops in zip(self._targets, timed, strict=True):
                    with progress(f"collectives on {system.name}, seed {seed}") as show:
                        for op in timed_steps(workload, system, engine):
                            ops.append(op)
                            show(len(ops), len(workload.steps))
            finally:
                if any(timed):
                    self._keep(workload, timed)

    def plot(self, path: Path) -> None:
        """The time of each step, for the first seed."""
        workload = self.runs[0][0].workload
        series = {
            f"{label(each)}: {each.total_us:,.0f} µs": [op.time_us for op in each.ops]
            for each in self.runs[0]
        }
        steps = [f"{step.name} {step.collective.kind}" for step in workload.steps]
        plot_times(path, f"{workload.name} on {workload.ranks} ranks", steps, series)

    def _keep(self, workload: Workload, timed: list[list[TimedStep]]) -> None:
        if self.runs:
            # Seeds differ only in their splits, and only the times of later ones are shown. So
            # they share the steps of the first, and memory does not grow by a matrix a seed.
            workload = self.runs[0][0].workload
            timed = [
                [replace(op, step=step) for op, step in zip(ops, workload.steps, strict=False)]
                for ops in timed
            ]
        self.runs.append(
            [
                Replay(workload=workload, system=system, engine=engine, ops=tuple(ops))
                for (system, engine), ops in zip(self._targets, timed, strict=True)
            ]
        )
