"""The cost model: how long an algorithm should take with given lanes and waves, in nanoseconds.

It only has to rank choices and order WQEs. It is no substitute for a simulation.
"""

from dataclasses import dataclass

import numpy as np

from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.columns import Floats
from hccl_compiler.passes.chunking import EVERYONE, Problem
from hccl_compiler.passes.lanes import Lane, engines_used
from hccl_compiler.passes.schedule import Timeline
from hccl_compiler.passes.storage import Staging
from hccl_compiler.passes.survey import Load, Survey
from hccl_compiler.system import System

_ISSUE_CYCLES = 60
_WAIT_CYCLES = 80
_NMC_CYCLES = 100
_NIC_CYCLES = 200
_LAUNCH_CYCLES = 600
_NMC_PORTS = 3
_WRITE_WIRE_BYTES = 150  # a first packet's longer header, a part-filled last packet and an ACK
_CROWDED_NMC_EFFICIENCY = 0.75
_CROWDED_LINK_LOSS = 0.5  # while more NMCs work at once than memory can feed beside the NICs
_NEGLIGIBLE = 0.002
_REDUCTION_MARGIN = 1.4  # a REDUCE that ends late idles the link, while another wave costs little
_MOST_SLACK = 4  # in waves
_PACE = 0.75  # waves are issued early, so that a NIC has a queue when a step runs late


@dataclass(frozen=True, kw_only=True)
class Estimate:
    time: float
    limit: str
    """What takes the most time."""
    staging: Staging
    staggered: bool
    timeline: Timeline


class Costs:
    """What single WQEs cost on a system."""

    def __init__(self, system: System) -> None:
        chip, network, memory = system.chip, system.network, system.memory
        cycle = 1e9 / chip.clock_hz
        self.link_rate = min(system.link_payload_gb_per_s, chip.nic.width / cycle)
        self.memory_rate = memory.hbm.gb_per_s
        self.nmc_rate = min(chip.nmc.width / cycle, self.memory_rate / _NMC_PORTS)
        # Memory serves its ports a beat each in turn, and an NMC's beats are the wider.
        spare = self.memory_rate - 2 * network.nics * self.link_rate
        an_nmc = _NMC_PORTS * self.link_rate * chip.nmc.width / chip.nic.width
        self.calm_engines = max(1, int(spare / an_nmc))
        """How many NMCs can work at once without slowing the NICs."""
        self.issue = _ISSUE_CYCLES * cycle
        self.wait = _WAIT_CYCLES * cycle + memory.sram.latency_ns
        self.reduce = _NMC_CYCLES * cycle + 2 * memory.hbm.latency_ns
        self.launch = _LAUNCH_CYCLES * cycle + 3 * memory.sram.latency_ns
        ends = _NIC_CYCLES * cycle + 2 * memory.hbm.latency_ns
        self.near = ends + network.latency_ns(0)
        self.far = ends + network.scale_out_latency_ns


def needs_ready(problem: Problem) -> bool:
    """Whether a member could finish its part before another has started."""
    return problem.collective.kind not in (*REDUCING, Kind.BARRIER)


def estimate(
    problem: Problem, survey: Survey, lanes: tuple[Lane, ...], waves: int, *, dealt: bool
) -> Estimate:
    costs, steps = Costs(problem.system), survey.steps
    work = _Work(costs, lanes, waves, dealt)
    moves = steps.writes > 0
    last = int(np.flatnonzero(moves).max(initial=0))
    hop = np.where(steps.remote > 0, costs.far, costs.near) * moves
    last_hop = float(hop[last])  # the scale-out NICs' shares allow for theirs being longer
    if any(not problem.system.network.is_scale_up(lane.nic) for lane in lanes):
        hop = costs.far * moves

    wire, nmc = work.wire(steps), work.nmc(steps.reduced)
    sending = np.maximum(wire, work.wqes * steps.writes * costs.issue)
    reducing = np.maximum(nmc * _REDUCTION_MARGIN, work.wqes * steps.reductions * costs.issue)
    flight = sending + hop
    reduction = work.wqes * steps.waits * costs.wait + reducing + survey.levels * costs.reduce
    slowest = float(np.max([wire, work.issue(steps), nmc]))
    last_reduction = float(reduction[last]) * bool(survey.levels[last])

    links = work.wire(survey.total).item()
    # A NIC takes turns among QPs, so one wave's long step holds up another's short ones.
    local = wire[moves & (steps.remote == 0)]
    convoy = float(np.ptp(local)) if len(local) and waves > 1 else 0
    filling = max(0, float(wire.sum()) - links) + convoy
    crowding = _crowding(problem, survey, costs, waves) if work.is_crowded else 0
    bounds = {
        "links": waves * links + filling + crowding + last_hop + last_reduction,
        "firmware": waves * work.issue(survey.total).item() + last_hop,
        "reduction": waves * work.nmc(survey.total.reduced).item() + float(flight[0]),
        "latency": float((flight + reduction)[:last].sum() + sending[last])
        + (waves - 1) * slowest
        + last_hop
        + last_reduction,
    }
    limit = max(bounds, key=bounds.__getitem__)

    staging, delay = _choose_staging(problem, survey, work, costs, bounds[limit])
    ending = max(0, last_hop - last_reduction)  # the last ACK's way back
    if staging == Staging.ALL or (problem.collective.in_place and not needs_ready(problem)):
        copy = work.nmc(np.maximum(steps.local, steps.remote))[last]
        ending = max(ending, costs.reduce + float(copy))
    return Estimate(
        time=costs.launch + delay + bounds[limit] + ending,
        limit=limit,
        staging=staging,
        staggered=work.is_crowded and not dealt and not needs_ready(problem),
        timeline=Timeline(
            flight=flight + _slack(steps, sending, waves),
            reduction=reduction,
            levels=survey.levels,
            pace=_PACE * slowest,
        ),
    )


def _slack(steps: Load, sending: Floats, waves: int) -> Floats:
    """Extra time for short steps between racks that follow a long step.

    They take turns with that step's later waves, and to WAIT for them early would idle the links.
    """
    longest = np.maximum.accumulate(sending)
    is_short = (steps.remote > 0) & (sending < longest / 2)
    return is_short * longest * min(_MOST_SLACK, waves / 2) / max(1, int(is_short.sum()))


def _crowding(problem: Problem, survey: Survey, costs: Costs, waves: int) -> float:
    """The time that links lose while many NMCs work at once."""
    collective, blocks = problem.collective, problem.blocks
    if needs_ready(problem):  # every lane starts by copying the member's own block
        own = (blocks.source[:1] == blocks.target[:1]) | (blocks.target[:1] == EVERYONE)
        traffic = 2 * float(blocks.bytes[:1][own].sum()) * (not collective.in_place)
    else:  # staggering keeps lanes apart, until all reach their last wave
        exposed = 1 / waves**2 + 0.5 / waves * (collective.kind != Kind.ALL_REDUCE)
        traffic = _NMC_PORTS * survey.total.reduced.item() * min(exposed, 1)
    return _CROWDED_LINK_LOSS * traffic / costs.memory_rate


def _choose_staging(
    problem: Problem, survey: Survey, work: "_Work", costs: Costs, duration: float
) -> tuple[Staging, float]:
    """How to spend the wait for peers to be ready, and how long the links then stand idle."""
    if not needs_ready(problem):
        return Staging.NONE, 0
    steps = survey.steps
    ready = (costs.far if steps.remote[0] else costs.near) + float(steps.waits[0]) * costs.issue
    if costs.reduce + work.waves * work.nmc(np.array([survey.received])).item() < ready:
        return Staging.ALL, 0
    # A first batch is a small part of the step only if members both send to and hear from many.
    peers = max(1.0, float(min(steps.waits[0], steps.writes[0] / 2)))
    first_wave = float(work.wire(steps)[0])
    copy = costs.reduce + float(work.nmc(steps.local + steps.remote)[0]) / peers
    time_to_copy = duration - first_wave - ready + min(first_wave, ready * peers) * (1 - 1 / peers)
    is_worthwhile = ready > _NEGLIGIBLE * duration and first_wave / peers < duration / 4
    if is_worthwhile and copy < time_to_copy:
        return Staging.FIRST, max(0, ready - first_wave / peers)
    return Staging.NONE, ready


class _Work:
    """The time that one wave keeps the busiest NIC, core or NMC busy."""

    def __init__(self, costs: Costs, lanes: tuple[Lane, ...], waves: int, dealt: bool) -> None:
        self._costs, self.waves = costs, waves
        share = [lane.share for lane in lanes]
        nic, bridge = [lane.nic for lane in lanes], [lane.bridge for lane in lanes]
        engine = [lane.engine for lane in lanes]
        nics = max(nic + bridge) + 1
        self._local, self._remote = np.bincount(nic, share, nics), np.bincount(bridge, share, nics)
        self.is_crowded = engines_used(lanes) > costs.calm_engines
        self._nmc_rate = costs.nmc_rate * (_CROWDED_NMC_EFFICIENCY if self.is_crowded else 1)
        self._engine_share = float(np.bincount(engine, share).max())
        self._lanes_on_nic = np.bincount(nic, minlength=nics) / (len(lanes) * waves if dealt else 1)
        self.wqes = self._engine_share / waves if dealt else float(np.bincount(engine).max())
        """How many stripes' worth of WQEs an engine issues in a wave."""

    def wire(self, load: Load) -> Floats:
        payload = np.outer(self._local, load.local) + np.outer(self._remote, load.remote)
        overhead = np.outer(self._lanes_on_nic, load.writes) * _WRITE_WIRE_BYTES
        return (payload / self.waves + overhead).max(axis=0) / self._costs.link_rate

    def issue(self, load: Load) -> Floats:
        costs = self._costs
        return self.wqes * ((load.writes + load.reductions) * costs.issue + load.waits * costs.wait)

    def nmc(self, size: Floats) -> Floats:
        return size * self._engine_share / self.waves / self._nmc_rate
