"""Times a graph on any system and engine. docs/iterations.md says how."""

from hccl_compiler.system import System
from sim.timing import AnySystem
from sim.workloads._chip_costs import ChipCosts
from sim.workloads._conditions import Tasks
from sim.workloads._costs import GpuCosts, RecordedCosts
from sim.workloads._flows import Progress, run_flows
from sim.workloads._parts import Parts
from sim.workloads._schedule import Schedule

RECORDED = "recorded"


def schedule_graph(
    parts: Parts, tasks: Tasks, system: AnySystem, engine: str, progress: Progress | None
) -> Schedule:
    if engine == RECORDED:
        costs = RecordedCosts(parts, tasks)
    elif isinstance(system, System):
        costs = ChipCosts(parts, tasks, system, engine)
    else:
        costs = GpuCosts(parts, tasks, system)
    spans = run_flows(parts, costs, progress)
    counts = [each.wrong for each in costs.outcomes.values() if each.wrong is not None]
    return Schedule(
        spans=spans,
        method="flows",
        outcomes=costs.outcomes,
        wrong=sum(counts) if counts else None,
        notes=tuple(costs.notes),
        warnings=tuple(costs.warnings),
    )
