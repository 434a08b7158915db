"""Chooses how to time a graph, for any system and engine. docs/iterations.md says why."""

from contextlib import suppress
from dataclasses import replace

from hccl_compiler.errors import HcclError
from hccl_compiler.system import System
from sim.reference._room import require_memory
from sim.timing import AnySystem
from sim.workloads import _effort
from sim.workloads._chip_costs import ChipCosts
from sim.workloads._conditions import Tasks
from sim.workloads._costs import GpuCosts, RecordedCosts
from sim.workloads._doubt import doubt, needless_waits_us
from sim.workloads._flows import Progress, run_flows
from sim.workloads._limits import MAX_RTL_CYCLES, MAX_WHOLE_EFFORT_S
from sim.workloads._parts import Parts
from sim.workloads._schedule import Schedule
from sim.workloads._streams import excess_streams, require_few_streams
from sim.workloads._whole import Whole
from sim.workloads._workload import Communication, sentence

RECORDED = "recorded"
METHODS = ("auto", "whole", "flows")

_TOLERANCE = 0.02
_SMALL_EFFORT_S = 6  # so small a graph is not worth a short cut
_BEARABLE_EFFORT_S = 60  # up to which a short cut in doubt is dropped


def schedule_graph(
    parts: Parts,
    tasks: Tasks,
    system: AnySystem,
    *,
    engine: str,
    method: str,
    progress: Progress | None,
) -> Schedule:
    if engine == RECORDED:
        return _as_flows(parts, RecordedCosts(parts, tasks), progress)
    require_few_streams(parts.nodes)
    if not isinstance(system, System):
        return _on_baseline(parts, GpuCosts(parts, tasks, system), progress)
    if (excess := excess_streams(parts.nodes, system)) and engine != "model":
        raise HcclError(f"{excess}; put some rows on the same stream, or use the model engine")
    schedule = _OnChip(parts, tasks, system, engine, progress).by(method)
    if engine == "reference":
        note = "the reference engine checked the data, and the times are the model's"
        schedule = replace(schedule, notes=(*schedule.notes, note))
    if excess:
        warning = f"{sentence(excess)} The model runs them all at once, which that chip could not."
        schedule = _with_warning(schedule, warning)
    return schedule


def _on_baseline(parts: Parts, costs: GpuCosts, progress: Progress | None) -> Schedule:
    schedule = _as_flows(parts, costs, progress)
    schedule = replace(schedule, notes=costs.assumptions(schedule.spans))
    waits_us, total_us = needless_waits_us(parts, schedule.spans), schedule.spans["end_us"].max()
    if waits_us <= _TOLERANCE * total_us:
        return schedule
    return _with_warning(
        schedule,
        f"The baseline's total may be up to {waits_us / total_us:.0%} too long, as it holds every "
        "member of a collective until the last has come, even one that needs nothing of the last.",
    )


class _OnChip:
    def __init__(
        self, parts: Parts, tasks: Tasks, system: System, engine: str, progress: Progress | None
    ) -> None:
        self._parts, self._tasks, self._system = parts, tasks, system
        self._engine, self._progress = engine, progress
        self._effort_s = _effort.of_whole(parts, tasks, system)
        self._is_trace = parts.are("recorded", "host").any()

    def by(self, method: str) -> Schedule:
        if method == "flows":
            return self._checked(*self._flows())
        if method == "whole" or (self._engine != "model" and not self._is_trace):
            return self._run(self._required_whole())
        if self._engine == "model" and not self._parts.collectives:
            return self._flows()[0]  # which is exact
        if self._engine == "model" and self._effort_s <= _SMALL_EFFORT_S:
            return self._whole_if_possible() or self._checked(*self._flows())
        schedule, share = self._flows()
        if share > _TOLERANCE and self._engine == "model" and self._effort_s <= _BEARABLE_EFFORT_S:
            return self._whole_if_possible() or self._checked(schedule, share)
        return self._checked(schedule, share)

    def _flows(self) -> tuple[Schedule, float]:
        """Gives also the share by which its total may be off."""
        costs = ChipCosts(self._parts, self._tasks, self._system, self._engine)
        schedule = _as_flows(self._parts, costs, self._progress)
        if self._engine != "model":
            note = f"each distinct collective ran alone on the {self._engine} engine"
            schedule = replace(schedule, notes=(note,))
        return schedule, doubt(self._parts, self._tasks, costs, schedule.spans)

    def _checked(self, schedule: Schedule, share: float) -> Schedule:
        if share <= _TOLERANCE:
            return schedule
        warning = (
            f"The graph was timed as flows, and its total may be off by about {share:.0%}, as the "
            "flows only estimate what collectives take if they overlap or start unevenly."
        )
        if not self._is_trace and self._effort_s <= MAX_WHOLE_EFFORT_S:
            warning += ' The method "whole" avoids that.'
        return _with_warning(schedule, warning)

    def _whole_if_possible(self) -> Schedule | None:
        """If the cause is a bad row, the flows fail on it too, and name it."""
        with suppress(HcclError):
            return self._run(Whole(self._parts, self._tasks, self._system))

    def _required_whole(self) -> Whole:
        advice = 'use a smaller workload, or the model engine with the method "auto"'
        if self._engine != "model":
            require_memory(_output_bytes(self._parts), "this graph", advice)
        if self._effort_s > MAX_WHOLE_EFFORT_S:
            raise HcclError(
                f"this graph is too large to run as one program: that would be about "
                f"{self._effort_s:,.0f} seconds of work for the compiler and the model, and the "
                f"limit is {MAX_WHOLE_EFFORT_S}; {advice}"
            )
        cycles = self._tasks.time_us.sum() * self._system.chip.clock_hz / 1e6
        if self._engine == "rtl" and cycles > MAX_RTL_CYCLES:
            raise HcclError(
                f"this graph is too long for the RTL: its ranks compute for {cycles:.2g} cycles in "
                f"all, and the limit is {MAX_RTL_CYCLES:.2g}; {advice}"
            )
        try:
            return Whole(self._parts, self._tasks, self._system)
        except HcclError as error:
            raise HcclError(f"this graph cannot run as one program: {error}") from error

    def _run(self, whole: Whole) -> Schedule:
        schedule = whole.run(self._engine, self._progress)
        if self._progress and self._engine != "rtl":  # which counts bytes as they arrive
            self._progress(len(self._parts.collectives), len(self._parts.collectives))
        return schedule


def _as_flows(parts: Parts, costs: RecordedCosts, progress: Progress | None) -> Schedule:
    return Schedule(
        spans=run_flows(parts, costs, progress),
        method="flows",
        outcomes=costs.outcomes,
        wrong=costs.wrong,
        warnings=tuple(costs.warnings),
    )


def _with_warning(schedule: Schedule, warning: str) -> Schedule:
    return replace(schedule, warnings=(*schedule.warnings, warning))


def _output_bytes(parts: Parts) -> int:
    """One program keeps the output of every collective."""
    return sum(
        node.step.repeat * each.element_bytes * sum(map(each.output_count, range(each.members)))
        for node in parts.nodes
        if isinstance(node, Communication)
        for each in node.collectives
    )
