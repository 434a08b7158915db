"""The cost model: how long an algorithm should take with given lanes and waves, in nanoseconds.

It only has to rank choices and order WQEs. It is no substitute for a simulation.
"""

from dataclasses import dataclass

import numpy as np

from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.columns import Floats
from hccl_compiler.passes.chunking import Problem
from hccl_compiler.passes.lanes import Lane
from hccl_compiler.passes.schedule import Timeline
from hccl_compiler.passes.survey import Load, Survey
from hccl_compiler.system import System

_ISSUE_CYCLES = 60
_WAIT_CYCLES = 80
_NMC_CYCLES = 100
_NIC_CYCLES = 200
_LAUNCH_CYCLES = 600
_WRITE_WIRE_BYTES = 150  # a first packet's longer header, a part-filled last packet and an ACK
_NMC_EFFICIENCY = 0.75  # when all engines contend for memory
_PACE = 0.75  # waves are issued early, so that a NIC has a queue when a step runs late


@dataclass(frozen=True, kw_only=True)
class Estimate:
    time: float
    limit: str
    """What takes the most time."""
    eager: bool
    """Whether it is quicker to receive into scratch and copy than to ask if a peer is ready."""
    timeline: Timeline


class Costs:
    """What single WQEs cost on a system."""

    def __init__(self, system: System) -> None:
        chip, network, memory = system.chip, system.network, system.memory
        cycle = 1e9 / chip.clock_hz
        self.link_rate = min(system.link_payload_gb_per_s, chip.nic.width / cycle)
        self.nmc_rate = min(_NMC_EFFICIENCY * chip.nmc.width / cycle, memory.hbm.gb_per_s / 3)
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
    wire, issue, nmc = work.wire(steps), work.issue(steps), work.nmc(steps.reduced)
    uses_scale_out = any(not problem.system.network.is_scale_up(lane.nic) for lane in lanes)
    hop = np.where((steps.remote > 0) | uses_scale_out, costs.far, costs.near) * (steps.writes > 0)
    # The scale-out NICs' shares already allow for their latency at the start and the end.
    last_hop = float(np.where(steps.remote > 0, costs.far, costs.near)[-1])

    sending = np.maximum(wire, work.wqes * steps.writes * costs.issue)
    waiting = work.wqes * steps.waits * costs.wait
    reducing = np.maximum(nmc, work.wqes * steps.reductions * costs.issue)
    flight, reduction = sending + hop, waiting + reducing + survey.levels * costs.reduce
    slowest = float(np.max([wire, issue, nmc]))
    total = survey.total
    busy = {
        "links": work.wire(total).item(),
        "firmware": work.issue(total).item(),
        "reduction": work.nmc(total.reduced).item(),
    }
    fill = (
        max(0, sending.sum() - max(busy.values()))
        + last_hop
        + reduction[-1] * survey.levels[-1].clip(0, 1)
    )
    bounds = {name: waves * time + fill for name, time in busy.items()}
    bounds["latency"] = float((flight + reduction).sum()) + (waves - 1) * slowest
    limit = max(bounds, key=bounds.__getitem__)

    copy = costs.reduce + work.nmc(np.maximum(steps.local, steps.remote))[-1]
    ask = last_hop + waiting[0]
    eager = needs_ready(problem) and bool(waves * copy < ask)
    ending = last_hop - reduction[-1] * (survey.levels[-1] > 0)  # the last ACK's way back
    if eager or problem.collective.in_place:
        ending = max(ending, copy)
    start = costs.launch + (ask if needs_ready(problem) and not eager else 0)
    return Estimate(
        time=float(start + bounds[limit] + max(ending, 0)),
        limit=limit,
        eager=eager,
        timeline=Timeline(
            flight=flight,
            reduction=reduction,
            levels=survey.levels,
            pace=_PACE * slowest,
        ),
    )


class _Work:
    """The time that one wave keeps the busiest NIC, core or NMC busy."""

    def __init__(self, costs: Costs, lanes: tuple[Lane, ...], waves: int, dealt: bool) -> None:
        self._costs, self._waves = costs, waves
        share = [lane.share for lane in lanes]
        nic, bridge = [lane.nic for lane in lanes], [lane.bridge for lane in lanes]
        engine = [lane.engine for lane in lanes]
        nics = max(nic + bridge) + 1
        self._local, self._remote = np.bincount(nic, share, nics), np.bincount(bridge, share, nics)
        self._engine_share = float(np.bincount(engine, share).max())
        self._lanes_on_nic = np.bincount(nic, minlength=nics) / (len(lanes) * waves if dealt else 1)
        self.wqes = self._engine_share / waves if dealt else float(np.bincount(engine).max())
        """How many stripes' worth of WQEs an engine issues in a wave."""

    def wire(self, load: Load) -> Floats:
        payload = np.outer(self._local, load.local) + np.outer(self._remote, load.remote)
        overhead = np.outer(self._lanes_on_nic, load.writes) * _WRITE_WIRE_BYTES
        return (payload / self._waves + overhead).max(axis=0) / self._costs.link_rate

    def issue(self, load: Load) -> Floats:
        costs = self._costs
        return self.wqes * ((load.writes + load.reductions) * costs.issue + load.waits * costs.wait)

    def nmc(self, size: Floats) -> Floats:
        return size * self._engine_share / self._waves / self._costs.nmc_rate
