"""What things take as flows on a chip. Collectives that are placed alike are simulated once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hccl_compiler._topology import Topology
from hccl_compiler.collective import Collective
from hccl_compiler.grid import PE_WIDTH, PES
from hccl_compiler.system import System
from sim.workloads._arrivals import Arrivals, Budget
from sim.workloads._conditions import Tasks
from sim.workloads._costs import RecordedCosts, naming
from sim.workloads._flows import Work
from sim.workloads._parts import NONE, Parts
from sim.workloads._profile import Case, Profile, profile_of
from sim.workloads._sharing import Need
from sim.workloads._streams import talking_streams
from sim.workloads._traffic import FIRST_RACK
from sim.workloads._workload import Send, Step

_STREAMING = Need({"HBM": (1, PES * PE_WIDTH)})
_PATTERNS_EFFORT_S = 6
_ECMP_DOUBT = 0.25  # of its time, as in one program its QPs have other numbers, and so other paths


@dataclass(frozen=True)
class _Placed:
    profile: Profile
    arrivals: Arrivals
    needs: dict[int, Need]
    doubt_us: float


class ChipCosts(RecordedCosts):
    def __init__(self, parts: Parts, tasks: Tasks, system: System, engine: str) -> None:
        super().__init__(parts, tasks)
        self._system, self._engine = system, engine
        self._streams = min(talking_streams(parts.nodes), system.chip.streams)
        self._received = set(parts.meeting[(parts.member == 1) & ~parts.is_arrival].tolist())
        self._compute_us = tasks.time_us.sum() / max(np.count_nonzero(parts.meeting != NONE), 1)
        self._budget = Budget(0 if engine == "rtl" else _PATTERNS_EFFORT_S)
        self._placed: dict[object, _Placed] = {}
        self._simulated: dict[Case, tuple[Profile, Arrivals]] = {}
        self.warnings.update(dict.fromkeys(Topology(system, parts.ranks).warnings))

        self.alone_us = tasks.time_us.copy()
        """By part, what it would take from its start if nothing ran beside it."""
        self.doubt_us = np.zeros(len(parts.collectives))
        """By meeting, by how much that may be off."""

    @property
    def wrong(self) -> int | None:
        counts = [profile.outcome.wrong for profile, _ in self._simulated.values()]
        return None if self._engine == "model" else sum(filter(None, counts))

    def of_task(self, part: int) -> Work | float:
        time_us = self._tasks.time_us.item(part)
        if not self._tasks.streams[part]:
            return time_us
        needs = {self._parts.rank.item(part): _STREAMING}
        return Work(ends_us=[time_us], busy_us=time_us, needs=needs)

    def of_meeting(self, meeting: int, early_us: Sequence[float]) -> Work:
        parts, node = self._parts, self._node(meeting)
        step, collective = node.step, parts.collectives[meeting]
        is_put = isinstance(node, Send) and meeting not in self._received
        # Hashing a collective is slow, and a user's algorithm may not be hashable at all.
        key = id(collective), id(step.algorithm), step.chunk_bytes, is_put
        with naming(node.name, self._system):
            if key not in self._placed:
                self._placed[key] = self._place(step, collective, is_put)
            placed = self._placed[key]
            ends_us, doubt_us = placed.arrivals.ends(np.array(early_us))
            if again := step.repeat - 1:
                # Each repeat finds the members as far apart as the one before has left them.
                lead_us = ends_us.max() - ends_us
                later_us, later_doubt_us = placed.arrivals.ends(lead_us)
                drift_us = np.abs(later_us.max() - later_us - lead_us).max()
                ends_us = ends_us.max() + (again - 1) * later_us.max() + later_us
                doubt_us += again * (later_doubt_us + drift_us)
        self.outcomes[meeting] = placed.profile.outcome
        self.doubt_us[meeting] = doubt_us + step.repeat * placed.doubt_us
        guests = parts.guests(meeting)
        self.alone_us[guests] = ends_us[parts.member[guests]]
        busy_us = min(placed.profile.busy_us * step.repeat, ends_us.max())
        return Work(ends_us=ends_us.tolist(), busy_us=float(busy_us), needs=placed.needs)

    def _place(self, step: Step, collective: Collective, is_put: bool) -> _Placed:
        system, places = _moved_to_front(self._system, collective.group)
        group = [places[rank] for rank in collective.group]
        case = Case(
            collective=replace(collective, group=group, in_place=False),
            system=system,
            algorithm_key=step.algorithm if isinstance(step.algorithm, str) else id(step.algorithm),
            chunk_bytes=step.chunk_bytes,
            is_put=is_put,
            streams=self._streams,
            step=step,
        )
        if not (found := self._simulated.get(case)):
            profile = profile_of(case, self._engine)
            arrivals = Arrivals(case, profile, self._budget, self._compute_us)
            found = self._simulated[case] = profile, arrivals
            self.warnings.update(dict.fromkeys(profile.warnings))
        profile, arrivals = found
        needs = {own: profile.needs[at] for own, at in places.items() if at in profile.needs}
        is_hashed = system.network.routing == "ecmp" and max(needs, default=0) >= FIRST_RACK
        return _Placed(profile, arrivals, needs, _ECMP_DOUBT * profile.time_us * is_hashed)


def _moved_to_front(system: System, group: Sequence[int]) -> tuple[System, dict[int, int]]:
    """Where a group's ranks and racks would be if it had the first of each, and on which system.

    A group stays where it is if that matters: beside a failure, or between racks under ECMP.
    """
    network, size = system.network, system.network.rack_size
    racks, rack = np.unique(np.array(group) // size, return_inverse=True)
    failed = {rank // size for rank, _ in network.failed_nics}
    failed |= {each for each, _, _ in network.failed_uplinks}
    if not failed.isdisjoint(racks.tolist()) or (network.routing == "ecmp" and len(racks) > 1):
        return system, {each: each for each in (*group, *(FIRST_RACK + racks).tolist())}
    places = {FIRST_RACK + own: FIRST_RACK + number for number, own in enumerate(racks.tolist())}
    taken = [0] * len(racks)
    for rank, number in sorted(zip(group, rack.tolist(), strict=True)):
        places[rank] = number * size + taken[number]
        taken[number] += 1
    if failed:
        system = replace(system, network=replace(network, failed_nics=(), failed_uplinks=()))
    return system, places
