"""Simulates one collective alone, and keeps what the flows need to know of it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._topology import Topology
from hccl_compiler.collective import Collective
from hccl_compiler.graph._one_sided import arrival
from hccl_compiler.system import System
from sim.results.result import Result
from sim.workloads._lowering import Operations
from sim.workloads._packets import Floats, Packets
from sim.workloads._roofline import hbm_bytes_per_us
from sim.workloads._schedule import Outcome
from sim.workloads._sharing import Need
from sim.workloads._traffic import FIRST_RACK, Loads, link_loads
from sim.workloads._workload import Step

_LEAD_US = 1  # a task that comes first, so that the launch is over when the collective starts
_NEGLIGIBLE_SHARE = 0.005


@dataclass(frozen=True, kw_only=True)
class Case:
    """A collective, and all else that decides its time alone."""

    collective: Collective
    system: System
    algorithm_key: object
    """A user's algorithm may not be hashable, so this stands for that of `step`."""
    chunk_bytes: int | None
    is_put: bool
    streams: int
    """It is compiled as it would be in a graph in which so many communicate."""
    step: Step = field(compare=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class Profile:
    ends_us: Floats
    """Of each member, if all arrive together."""
    busy_us: float
    needs: dict[int, Need]
    outcome: Outcome
    warnings: tuple[str, ...]

    @property
    def time_us(self) -> float:
        return float(self.ends_us.max())


class Compiled:
    def __init__(self, case: Case) -> None:
        group = self._group = list(case.collective.group)
        operations = Operations(case.system, max(group) + 1)
        graph = operations.graph
        lead = graph.compute("lead", ranks=group, time_us=_LEAD_US)
        if case.is_put:
            put = operations.put(case.step, case.collective)
            last = [put, arrival(graph, put, lead.stream)]
        else:
            last = [operations.collective(case.step, [case.collective])] * len(group)
        for stream in range(1, case.streams):
            graph.barrier(group=group[:1], stream=str(stream))  # which has no work
        self._packets = Packets(graph)
        self._rows = self._packets.rows(group * 2, [lead] * len(group) + last).reshape(2, -1)

    def run(self, engine: str, early_us: Floats) -> tuple[Result, Floats]:
        """Each member arrives so long before the last. Gives also their ends, counted from then."""
        late_us = np.zeros(self._packets.program.ranks)
        late_us[self._group] = early_us.max() - early_us
        result, ended = self._packets.run(engine, late_us=late_us)
        arrived, ends = ended[self._rows]
        return result, np.maximum(ends - arrived.max(), 0)


def profile_of(case: Case, engine: str) -> Profile:
    """The model's answers are kept, for replays that differ only in their compute."""
    is_lasting = engine == "model" and isinstance(case.algorithm_key, str)
    return (_kept if is_lasting else _simulate)(case, engine)


def _simulate(case: Case, engine: str) -> Profile:
    group = np.array(case.collective.group)
    result, ends_us = Compiled(case).run(engine, np.zeros(len(group)))
    bottleneck, busy_us, needs = _demands(result, ends_us, group)
    of_fewer_ranks = Topology(case.system, result.ranks).warnings
    return Profile(
        ends_us=ends_us,
        busy_us=busy_us,
        needs=needs,
        outcome=Outcome(algorithm=result.algorithms[0], bottleneck=bottleneck, wrong=result.wrong),
        warnings=tuple(each for each in result.warnings if each not in of_fewer_ranks),
    )


_kept = lru_cache(maxsize=256)(_simulate)


def _demands(
    result: Result, ends_us: Floats, group: NDArray[np.int64]
) -> tuple[str, float, dict[int, Need]]:
    """The bottleneck, for how long the busiest resource is in use, and the needs meanwhile."""
    loads, time_us = link_loads(result.program), float(ends_us.max())
    busy = {name: share * (result.time_us or 0) for name, share in result.utilisation.items()}
    busy.pop("grid", None)
    _add_chip_loads(loads, busy, result)
    busy_us = min(max((us for its in loads.values() for us, _ in its.values()), default=0), time_us)
    until = dict(zip(group.tolist(), np.minimum(ends_us, busy_us).tolist(), strict=True))
    needs: dict[int, Need] = {}
    for place, its in loads.items():
        span_us = until.get(place, busy_us)
        shares = ((name, min(us / span_us, 1), weight) for name, (us, weight) in its.items())
        needs[place] = _need(
            *(
                (name, round(share, 3), round(w, 1))
                for name, share, w in shares
                if share > _NEGLIGIBLE_SHARE
            )
        )
    busiest = max(busy, key=busy.__getitem__)
    return busiest if 2 * busy[busiest] >= time_us else "latency", busy_us, needs


def _add_chip_loads(loads: Loads, busy: dict[str, float], result: Result) -> None:
    """The run says how busy the busiest rank was. The others' loads go with their traffic."""
    system = result.program.system
    chip = system.chip
    traffic = {
        rank: sum(us for us, _ in its.values()) for rank, its in loads.items() if rank < FIRST_RACK
    }
    engines = len(np.unique(result.program.subgraphs["engine"])) / chip.engines
    link_bytes_per_us = min(
        system.network.link_gbit_per_s * 125, chip.nic.width * chip.clock_hz / 1e6
    )
    for rank, its_us in traffic.items():
        part = its_us / max(traffic.values())
        links_us = max(us for us, _ in loads[rank].values())
        for name in ("NMC", "firmware"):
            loads[rank][name] = busy.get(name, 0) * part * engines, 1
        # Memory serves ports by their widths, and a NIC's port is wider than its link.
        hbm_us = busy.get("HBM", 0) * part
        ports = hbm_us / links_us * hbm_bytes_per_us(system) / link_bytes_per_us
        loads[rank]["HBM"] = hbm_us, max(ports * chip.nic.width, 1)


@lru_cache(maxsize=1 << 14)
def _need(*uses: tuple[Hashable, float, float]) -> Need:
    return Need({name: (share, weight) for name, share, weight in uses})
