"""Times a workload: the whole graph if it has one, and otherwise each step alone."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._names import choose_name
from hccl_compiler.compiler import compile_program
from hccl_compiler.errors import HcclError
from hccl_compiler.passes._choice import AlgorithmLike
from hccl_compiler.system import System
from sim.inputs.sizes import bus_factor, size_of
from sim.run import ENGINES, run_program
from sim.timing import AnySystem, require_engine, time_collective
from sim.workloads import _analysis
from sim.workloads._algorithms import with_algorithm
from sim.workloads._conditions import Conditions
from sim.workloads._costs import naming
from sim.workloads._flows import Progress
from sim.workloads._in_turn import Turns
from sim.workloads._iteration import METHODS, RECORDED, schedule_graph
from sim.workloads._parts import Parts
from sim.workloads._schedule import Method, Schedule, Stretch
from sim.workloads._workload import Communication, Node, Send, Step, Workload


@dataclass(frozen=True, kw_only=True)
class TimedStep:
    """If a step has several groups, the one that ends last stands for it."""

    step: Step
    algorithm: str
    once_us: float
    bottleneck: str | None
    wrong: int | None
    warnings: tuple[str, ...] = ()
    start_us: float = 0
    """When its last member arrived."""
    groups: int = 1
    is_send: bool = False

    @property
    def time_us(self) -> float:
        """Of all its repeats."""
        return self.once_us * self.step.repeat

    @property
    def end_us(self) -> float:
        return self.start_us + self.time_us

    def as_json(self) -> dict[str, Any]:
        collective = self.step.collective
        size = size_of(collective)
        moved = size if self.is_send else size * bus_factor(collective)
        return {
            "name": self.step.name,
            "collective": "send" if self.is_send else collective.kind.value,
            "algorithm": self.algorithm,
            "dtype": collective.dtype.name.lower(),
            "ranks": collective.members,
            "groups": self.groups,
            "bytes": size,
            "repeat": self.step.repeat,
            "start_us": self.start_us,
            "end_us": self.end_us,
            "time_us": self.time_us,
            "busbw": moved / self.once_us / 1e3 if self.once_us else None,
            "bottleneck": self.bottleneck,
            "wrong": self.wrong,
            "splits": None if self.is_send else collective.splits,
        }


@dataclass(frozen=True, kw_only=True)
class Replay:
    """`compute_us`, `exposed_us`, `waiting_us` and `idle_us` are means over the ranks."""

    workload: Workload
    system: AnySystem
    engine: str
    ops: tuple[TimedStep, ...]
    _graph: tuple[Parts, Schedule] | None = field(default=None, repr=False, compare=False)
    _warnings: tuple[str, ...] = field(default=(), repr=False)

    @property
    def is_complete(self) -> bool:
        """False if it was interrupted. It then lacks some `ops`, or all if it is of a graph."""
        if self.workload.nodes:
            return self._graph is not None
        return len(self.ops) == len(self.workload.steps)

    @property
    def method(self) -> Method:
        return self._graph[1].method if self._graph else "alone"

    @cached_property
    def total_us(self) -> float:
        """When the last rank ends."""
        return float(self.spans["end_us"].max(initial=0)) if self._graph else self._turns.total_us

    @cached_property
    def compute_us(self) -> float:
        return _analysis.compute_us(self._graph[0], self.spans) if self._graph else 0.0

    @property
    def exposed_us(self) -> float:
        """The time in which a rank runs no compute."""
        return max(self.total_us - self.compute_us, 0.0)

    @cached_property
    def waiting_us(self) -> float:
        """The time that a rank spends in collectives before their last member arrives."""
        if self._graph:
            return _analysis.waiting_us(self._graph[0], self.spans)
        return self._turns.waiting_us

    @cached_property
    def idle_us(self) -> float:
        """The part of `exposed_us` in which a rank is in no communication either."""
        if not self._graph:
            return self._turns.idle_us
        parts = self._graph[0]
        occupied_us = _analysis.occupied_us(self.spans[~parts.are("host")], parts.ranks)
        return max(self.total_us - occupied_us, 0.0)

    @cached_property
    def critical_path(self) -> tuple[Stretch, ...]:
        """The chain of work, from 0 to `total_us`, in which each held up the next."""
        if self._graph:
            return _analysis.critical_path(self._graph[0], self.spans)
        return self._turns.critical_path()

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Those of the workload, or if it has none then one for each step."""
        return self.workload.nodes or tuple(
            Communication(
                name=each.name,
                ranks=each.collective.group,
                step=each,
                collectives=(each.collective,),
            )
            for each in self.workload.steps
        )

    @cached_property
    def spans(self) -> NDArray[np.void]:
        """When each of `nodes` ran on each rank, as `SPAN_DTYPE` says."""
        return self._graph[1].spans if self._graph else self._turns.spans()

    @property
    def wrong(self) -> int | None:
        if self._graph:
            return self._graph[1].wrong
        counts = [op.wrong for op in self.ops if op.wrong is not None]
        return sum(counts) if counts else None

    @property
    def notes(self) -> tuple[str, ...]:
        """What the engine had to assume. The workload has notes of its own."""
        return self._graph[1].notes if self._graph else ()

    @property
    def warnings(self) -> tuple[str, ...]:
        """Those of the workload's reader, of the engine and of every step, each once."""
        of_steps = (warning for op in self.ops for warning in op.warnings)
        return tuple(dict.fromkeys((*self.workload.warnings, *self._warnings, *of_steps)))

    @property
    def rack_size(self) -> int:
        return (self.system.network if isinstance(self.system, System) else self.system).rack_size

    def as_json(self) -> dict[str, Any]:
        return {
            "system": self.system.name,
            "engine": self.engine,
            "method": self.method,
            "ranks": self.workload.ranks,
            "rack_size": self.rack_size,
            "total_us": self.total_us,
            "compute_us": self.compute_us,
            "exposed_us": self.exposed_us,
            "waiting_us": self.waiting_us,
            "idle_us": self.idle_us,
            "wrong": self.wrong,
            "ops": [op.as_json() for op in self.ops],
            "critical_path": [asdict(each) for each in self.critical_path],
            "notes": [*self.workload.notes, *self.notes],
            "warnings": list(self.warnings),
        }

    @cached_property
    def _turns(self) -> Turns:
        turns = Turns(self.workload.ranks)
        for op in self.ops:
            turns.take(op.step, op.time_us)
        return turns


def replay(
    workload: Workload,
    system: AnySystem,
    *,
    engine: str = "model",
    progress: Progress | None = None,
    slow: Mapping[int, float] = MappingProxyType({}),
    jitter: float = 0.0,
    seed: int = 1,
    compute_scale: float = 1.0,
    algorithm: AlgorithmLike | None = None,
    method: str = "auto",
) -> Replay:
    """Runs the workload's graph. If it has none, each step is timed alone, on an idle system.

    `progress` takes the work done, and all. Each task's time is multiplied by `compute_scale`, by
    its rank's factor in `slow`, and by a seeded factor within `jitter` of 1. `algorithm` replaces
    `auto` wherever it can. The engine "recorded" gives each collective the time that a trace has.
    On a chip, `method` may insist that a graph runs "whole", as one program, or as "flows".
    """
    engine, method = checked_engine(system, engine), choose_name("method", method, METHODS)
    if method == "whole" and not workload.nodes:
        raise HcclError('the method "whole" needs a graph, but this workload is a plain list')
    conditions = Conditions(slow=slow, jitter=jitter, seed=seed, compute_scale=compute_scale)
    found = Replay(
        workload=workload,
        system=system,
        engine=engine,
        ops=(),
        _warnings=conditions.check(workload),
    )
    if workload.nodes:
        return _replay_graph(found, conditions, algorithm, method, progress)
    ops: list[TimedStep] = []
    for op in timed_steps(workload, system, engine, algorithm):
        ops.append(op)
        if progress:
            progress(len(ops), len(workload.steps))
    return replace(found, ops=tuple(ops))


def checked_engine(system: AnySystem, engine: str) -> str:
    """A graph can run on the reference engine, though `timed_steps` refuses it."""
    engine = choose_name("engine", engine, (*ENGINES, RECORDED))
    if engine != RECORDED and not isinstance(system, System):
        require_engine(system, engine)
    return engine


def _replay_graph(
    begun: Replay,
    conditions: Conditions,
    algorithm: AlgorithmLike | None,
    method: str,
    progress: Progress | None,
) -> Replay:
    workload, system = begun.workload, begun.system
    parts = Parts(with_algorithm(workload, algorithm) if isinstance(system, System) else workload)
    tasks = conditions.tasks(parts, system)
    schedule = schedule_graph(
        parts, tasks, system, engine=begun.engine, method=method, progress=progress
    )
    last, ops = _analysis.last_meetings(parts, schedule.spans), list[TimedStep]()
    for index, node in enumerate(workload.nodes):
        if isinstance(node, Communication):
            meeting, start_us, end_us = last[index]
            ops.append(
                TimedStep(
                    step=node.step,
                    once_us=(end_us - start_us) / node.step.repeat,
                    start_us=start_us,
                    groups=len(node.collectives),
                    is_send=isinstance(node, Send),
                    **vars(schedule.outcomes[meeting]),
                )
            )
    warnings = (*begun.warnings, *schedule.warnings)
    return replace(begun, ops=tuple(ops), _graph=(parts, schedule), _warnings=warnings)


def timed_steps(
    workload: Workload, system: AnySystem, engine: str, algorithm: AlgorithmLike | None = None
) -> Iterator[TimedStep]:
    """Each step as it is timed alone. Steps that are alike are run once."""
    if engine == RECORDED:
        raise HcclError(
            "this workload has no recorded times, so the recorded engine cannot replay it; use a "
            "profiler's trace, or the model engine"
        )
    require_engine(system, engine)
    # A choice among HCCL's algorithms must not stop a comparison with the baseline.
    chosen = with_algorithm(workload, algorithm) if isinstance(system, System) else workload
    known: dict[object, TimedStep] = {}
    turns = Turns(workload.ranks)
    for given, step in zip(workload.steps, chosen.steps, strict=True):
        # A user's algorithm may not be hashable.
        name = step.algorithm if isinstance(step.algorithm, str) else id(step.algorithm)
        if (key := (step.collective, name, step.chunk_bytes)) not in known:
            known[key] = _time(step, system, engine)
        op = replace(known[key], step=given)
        yield replace(op, start_us=turns.take(given, op.time_us))


def _time(step: Step, system: AnySystem, engine: str) -> TimedStep:
    with naming(step.name, system):
        if not isinstance(system, System):
            result = time_collective(step.collective, system)
        elif step.chunk_bytes is None:
            result = time_collective(
                step.collective, system, engine=engine, algorithm=step.algorithm
            )
        else:
            program = compile_program(
                step.collective, system, algorithm=step.algorithm, chunk_bytes=step.chunk_bytes
            )
            result = run_program(program, engine=engine)
    assert result.time_us is not None  # `require_engine` admits only engines that keep time
    return TimedStep(
        step=step,
        algorithm=result.algorithms[0],
        once_us=result.time_us,
        bottleneck=result.bottleneck,
        wrong=result.wrong,
        warnings=result.warnings,
    )
