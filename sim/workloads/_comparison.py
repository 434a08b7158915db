"""Replays one workload on several systems and with several seeds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from hccl_compiler._names import choose_name
from hccl_compiler.errors import HcclError
from hccl_compiler.passes._choice import AlgorithmLike
from hccl_compiler.system import System
from sim.timing import AnySystem
from sim.workloads._conditions import Conditions
from sim.workloads._iteration import METHODS, RECORDED
from sim.workloads._limits import MAX_PARTS, MAX_STEPS, MAX_SYSTEMS
from sim.workloads._mesh import format_ranks
from sim.workloads._replay import Replay, TimedStep, checked_engine, replay, timed_steps
from sim.workloads._workload import Workload

Show = Callable[[int, int], object]
"""Takes the steps done, and all."""
Progress = Callable[[str], AbstractContextManager[Show]]
"""Takes what is being counted."""


@dataclass
class _Begun:
    replay: Replay
    ops: list[TimedStep] = field(default_factory=list[TimedStep])
    """Of a plain list, the steps that have been timed."""

    @property
    def so_far(self) -> Replay:
        return replace(self.replay, ops=tuple(self.ops)) if self.ops else self.replay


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
        method: str = "auto",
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
        self._algorithm, self._method = algorithm, choose_name("method", method, METHODS)
        if not has_chip or engine == RECORDED:
            for option, value in (("--algorithm", algorithm or "auto"), ("--method", self._method)):
                if value != "auto":
                    raise HcclError(f"{option} has no meaning, as this replay simulates no chip")
        self._runs: list[list[_Begun]] = []
        """By seed, and then by system."""

    @property
    def runs(self) -> list[list[Replay]]:
        """For each seed that has anything timed, a replay on each system."""
        runs = ([begun.so_far for begun in run] for run in self._runs)
        return [run for run in runs if any(each.ops or each.is_complete for each in run)]

    def run(self, load: Callable[[int], Workload], seeds: range, progress: Progress) -> None:
        """Each seed draws the workload's splits, and its jitter."""
        first: Workload | None = None
        for seed in seeds:
            workload = load(seed)
            _require_few(workload, len(seeds), len(self._targets))
            first = first or workload
            warnings = self._conditions.check(workload)
            run = [
                _Begun(Replay(workload=first, system=on, engine=by, ops=(), _warnings=warnings))
                for on, by in self._targets
            ]
            self._runs.append(run)
            for begun in run:
                with progress(f"collectives on {begun.replay.system.name}, seed {seed}") as show:
                    self._finish(begun, workload, seed, show)

    def phrases(self) -> Iterator[str]:
        """What the options have changed, in words."""
        by_factor: dict[float, list[int]] = {}
        for rank, factor in sorted(self._conditions.slow.items()):
            by_factor.setdefault(factor, []).append(rank)
        for factor, ranks in by_factor.items():
            yield f"rank{'s' * (len(ranks) > 1)} {format_ranks(ranks)} slowed {factor:g} times"
        if self._conditions.jitter:
            yield f"jitter of {self._conditions.jitter * 100:g}%"
        if self._conditions.compute_scale != 1:
            yield f"compute scaled by {self._conditions.compute_scale:g}"

    def _finish(self, begun: _Begun, workload: Workload, seed: int, show: Show) -> None:
        system, engine, algorithm = begun.replay.system, begun.replay.engine, self._algorithm
        if workload.nodes:
            options = vars(self._conditions) | {"seed": seed, "method": self._method}
            begun.replay = replay(
                workload, system, engine=engine, progress=show, algorithm=algorithm, **options
            )
            return
        if self._method != "auto":
            raise HcclError("--method needs a graph, but this workload is a plain list")
        # Seeds differ only in their splits, and only the times of later seeds are shown. So they
        # keep the steps of the first, and memory does not grow by a matrix for each.
        steps = begun.replay.workload.steps
        for op, step in zip(timed_steps(workload, system, engine, algorithm), steps, strict=True):
            begun.ops.append(replace(op, step=step))
            show(len(begun.ops), len(steps))


def _require_few(workload: Workload, seeds: int, systems: int) -> None:
    if (steps := len(workload.nodes or workload.steps)) * seeds > MAX_STEPS:
        raise HcclError(
            f"{seeds:,} seeds of {steps:,} steps are more than the limit of {MAX_STEPS:,} steps "
            "in all"
        )
    parts = sum(len(node.ranks) for node in workload.nodes)
    if parts <= MAX_PARTS < parts * seeds * systems:  # one replay refuses more by itself
        raise HcclError(
            f"the rows of this workload are on {parts:,} ranks added together, so "
            f"{seeds * systems:,} replays pass the limit of {MAX_PARTS:,}; use fewer seeds or "
            "systems at a time"
        )
