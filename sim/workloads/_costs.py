"""What tasks and collectives take as flows, as recorded in a trace and on the GPU baseline."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache

from hccl_compiler._printable import printable, quoted
from hccl_compiler.collective import REDUCING, Collective
from hccl_compiler.errors import HcclError
from sim.baseline.collectives import _links_us, estimate
from sim.baseline.system import GpuSystem
from sim.errors import SimulationError
from sim.timing import AnySystem
from sim.workloads._analysis import Spans
from sim.workloads._conditions import Tasks
from sim.workloads._flows import Work
from sim.workloads._parts import Parts
from sim.workloads._roofline import hbm_bytes_per_us
from sim.workloads._schedule import Outcome
from sim.workloads._sharing import Need
from sim.workloads._workload import Communication

_FIRST = 1e6  # the weight of one who is served before a task
_ROUNDING = 1e-6
_LINKS = ("NVLink out", "NVLink in", "NIC out", "NIC in")


@contextmanager
def naming(name: str, system: AnySystem) -> Iterator[None]:
    """Says in an error which row it was that failed."""
    try:
        yield
    except (HcclError, SimulationError) as error:
        kind = HcclError if isinstance(error, HcclError) else SimulationError
        raise kind(f"{printable(f'{name} on {system.name}')}: {error}") from error


class RecordedCosts:
    """Everything takes the time that it is given, whatever runs beside it."""

    held: Need | None = None

    def __init__(self, parts: Parts, tasks: Tasks) -> None:
        self._parts, self._tasks = parts, tasks
        self.outcomes: dict[int, Outcome] = {}
        self.warnings: dict[str, None] = {}

    @property
    def wrong(self) -> int | None:
        return None

    def of_task(self, part: int) -> Work | float:
        return self._tasks.time_us.item(part)

    def of_meeting(self, meeting: int, early_us: Sequence[float]) -> Work:
        node = self._node(meeting)
        if node.recorded_us is None:
            raise HcclError(
                f"{quoted(node.name)} has no recorded time, so the recorded engine cannot replay "
                "it; use a profiler's trace, or the model engine"
            )
        self.outcomes[meeting] = _RECORDED
        return Work(ends_us=[node.recorded_us * node.step.repeat] * len(early_us))

    def _node(self, meeting: int) -> Communication:
        node = self._parts.nodes[self._parts.node_of_meeting[meeting]]
        assert isinstance(node, Communication)
        return node


_RECORDED = Outcome(algorithm="recorded")


class GpuCosts(RecordedCosts):
    """Collectives share links evenly, and take compute units and memory ahead of tasks."""

    def __init__(self, parts: Parts, tasks: Tasks, system: GpuSystem) -> None:
        super().__init__(parts, tasks)
        self._system = system
        self._alone = cache(self._estimate)
        if tasks.arithmetic.any():
            self.held = Need({"units": (system.collective_units / system.compute_units, _FIRST)})

    def of_task(self, part: int) -> Work | float:
        tasks = self._tasks
        time_us, shares = tasks.time_us.item(part), (tasks.arithmetic[part], tasks.memory[part])
        if not any(shares):
            return time_us
        needs = {self._parts.rank.item(part): _task_need(*shares)}
        return Work(ends_us=[time_us], busy_us=time_us, needs=needs)

    def of_meeting(self, meeting: int, early_us: Sequence[float]) -> Work:
        node = self._node(meeting)
        with naming(node.name, self._system):
            work, self.outcomes[meeting] = self._alone(
                self._parts.collectives[meeting], node.step.repeat
            )
        return work

    def assumptions(self, spans: Spans) -> tuple[str, ...]:
        """A note, if the compute units that collectives held made some task longer."""
        tasks, system = self._tasks, self._system
        took_us = spans["end_us"] - spans["start_us"]
        if not ((took_us > tasks.time_us * (1 + _ROUNDING)) & (tasks.arithmetic > 0)).any():
            return ()
        return (
            f"on {system.name}, a collective is assumed to hold {system.collective_units} of the "
            f"{system.compute_units} compute units (collective_units), and so to slow tasks",
        )

    def _estimate(self, collective: Collective, repeat: int) -> tuple[Work, Outcome]:
        found = estimate(collective, self._system)
        self.warnings.update(dict.fromkeys(found.warnings))
        outcome = Outcome(algorithm=found.algorithm, bottleneck=found.bottleneck)
        ends_us = [found.time_us * repeat] * collective.members
        if not (busy_us := max(found.nvlink_us, found.nic_us)):
            return Work(ends_us=ends_us), outcome
        accesses = 3 if collective.kind in REDUCING else 2
        moved = accesses * (found.busbw or 0) * 1e3 * found.time_us
        memory = min(moved / busy_us / hbm_bytes_per_us(self._system), 0.99)
        shares = (_links_us(found).reshape(len(_LINKS), -1).T / busy_us).tolist()
        needs = {
            rank: _collective_need(memory, *its)
            for rank, its in zip(collective.group, shares, strict=True)
        }
        return Work(ends_us=ends_us, busy_us=busy_us * repeat, needs=needs), outcome


@lru_cache(maxsize=1 << 14)
def _collective_need(memory: float, *links: float) -> Need:
    """`memory` is the busiest member's share of HBM. A lighter member needs less."""
    of_links = {name: (share, 1) for name, share in zip(_LINKS, links, strict=True)}
    return Need({**of_links, "hbm": (memory * max(links), _FIRST)})


def _task_need(arithmetic: float, memory: float) -> Need:
    return Need({"units": (arithmetic, 1), "hbm": (memory, 1)})
