"""Replays one workload on several systems and with several seeds."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from hccl_compiler.errors import HcclError
from hccl_compiler.passes._choice import AlgorithmLike
from hccl_compiler.system import System
from sim.results.plots import plot_times
from sim.timing import AnySystem
from sim.workloads._conditions import Conditions
from sim.workloads._iteration import RECORDED
from sim.workloads._limits import MAX_STEPS, MAX_SYSTEMS
from sim.workloads._replay import Replay, TimedStep, checked_engine, replay, timed_steps
from sim.workloads._workload import Workload
from sim.workloads.report import label

Progress = Callable[[str], AbstractContextManager[Callable[[int, int], object]]]
"""Takes what is being counted, and gives a function that takes the steps done, and all."""


class Comparison:
    """`runs` has what is finished so far at any moment, so an interruption loses none of it.

    The options are those of `replay`.
    """

    def __init__(
        self,
        systems: Sequence[AnySystem],
        engine: str,
        *,
        slow: Mapping[int, float] = MappingProxyType({}),
        jitter: float = 0.0,
        compute_scale: float = 1.0,
        algorithm: AlgorithmLike | None = None,
    ) -> None:
        if len(systems) > MAX_SYSTEMS:
            raise HcclError(f"that is more than the limit of {MAX_SYSTEMS} systems to compare")
        # Beside a chip on the RTL, the baseline takes the only engine that it has.
        has_chip = any(isinstance(system, System) for system in systems)
        of_baseline = "model" if has_chip and engine != RECORDED else engine
        self._targets = [
            (system, checked_engine(system, engine if isinstance(system, System) else of_baseline))
            for system in systems
        ]
        self._conditions = Conditions(slow=slow, jitter=jitter, compute_scale=compute_scale)
        self._algorithm = algorithm
        self._runs: list[list[tuple[Replay, list[TimedStep]]]] = []
        """By seed and then by system: a replay, and the steps that have been timed alone for it."""

    @property
    def runs(self) -> list[list[Replay]]:
        """For each seed that has anything timed, a replay on each system."""
        runs = (
            [replace(each, ops=tuple(ops)) if ops else each for each, ops in run]
            for run in self._runs
        )
        return [run for run in runs if any(each.ops or each.is_complete for each in run)]

    def run(self, load: Callable[[int], Workload], seeds: range, progress: Progress) -> None:
        """Each seed draws the workload's splits, and its jitter."""
        first: Workload | None = None
        for seed in seeds:
            workload = load(seed)
            _require_few(workload, len(seeds))
            # Seeds differ only in their splits, and only the times of later seeds are shown. So
            # they keep the steps of the first, and memory does not grow by a matrix for each.
            first = first or workload
            warnings = self._conditions.check(workload)
            run = [
                (
                    Replay(
                        workload=first, system=system, engine=engine, ops=(), _warnings=warnings
                    ),
                    [],
                )
                for system, engine in self._targets
            ]
            self._runs.append(run)
            for index, (system, engine) in enumerate(self._targets):
                with progress(f"collectives on {system.name}, seed {seed}") as show:
                    if workload.nodes:
                        options = vars(self._conditions) | {
                            "seed": seed,
                            "algorithm": self._algorithm,
                        }
                        run[index] = (
                            replay(workload, system, engine=engine, progress=show, **options),
                            [],
                        )
                        continue
                    timed, ops = (
                        timed_steps(workload, system, engine, self._algorithm),
                        run[index][1],
                    )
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


def _require_few(workload: Workload, seeds: int) -> None:
    if (steps := len(workload.nodes or workload.steps)) * seeds > MAX_STEPS:
        raise HcclError(
            f"{seeds:,} seeds of {steps:,} steps are more than the limit of {MAX_STEPS:,} steps "
            "in all"
        )
