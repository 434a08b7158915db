"""The cost model: how long an algorithm should take with given lanes and waves.

It only has to rank choices and to order WQEs, and is no substitute for a simulation. Times are in
nanoseconds, and rates in bytes a nanosecond, which is GB/s.

The waves of a lane pass through the algorithm's steps as through a pipeline. The collective cannot
end before its busiest NIC, core or NMC has done all its work, nor before the last wave has come
through every step. The estimate is the greatest of those four bounds, plus a start and an end.

The example is so small that latency bounds it. It takes a launch, one hop and a tree of two
REDUCEs, and cutting it into waves only adds WQEs:

>>> costs = Costs(system)
>>> round(costs.launch), round(costs.hop_in_rack), round(costs.reduce)
(436, 1405, 353)
>>> for waves in (1, 4):
...     found = estimate(problem, measured, lanes, waves, dealt=False)
...     print(waves, round(found.time), found.limit)
1 3309 latency
4 4276 latency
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

# Round figures for the hardware, without the latency of memory.
_ISSUE_CYCLES = 60  # for the firmware to issue a WRITE or a REDUCE
_WAIT_CYCLES = 80  # for it to pass a WAIT whose flag is already raised
_NMC_CYCLES = 100  # for the shortest REDUCE to pass through an NMC
_NIC_CYCLES = 200  # for the shortest WRITE to pass through the NICs at both ends
_LAUNCH_CYCLES = 600  # from the launch to the first WQE, and from the last to the interrupt
_LAUNCH_READS = 3  # of SRAM, each of which needs the one before

_NMC_PORTS = 3  # a REDUCE reads two bytes and writes one for each byte of its length
_WRITE_WIRE_BYTES = 150  # a first packet's longer header, a part-filled last packet and an ACK

# Memory is contended while more NMCs work at once than it can feed beside the NICs.
_CONTENDED_NMC_EFFICIENCY = 0.75  # the share of its peak rate that an NMC then keeps
_CONTENDED_LINK_LOSS = 0.5  # the share of that time for which the links stand idle

_REDUCTION_MARGIN = 1.4  # a REDUCE that ends late idles the link, while another wave costs little
_MOST_SLACK_WAVES = 4
_PACE = 0.75  # waves are issued early, so that a NIC has a queue when a step runs late
_NEGLIGIBLE_SHARE = 0.002  # of the whole time: a wait that is not worth a copy to avoid
_LARGEST_STAGED_SHARE = 0.25  # of the whole time: a longer first batch is not worth copying


@dataclass(frozen=True, kw_only=True)
class Estimate:
    time: float
    limit: str
    """The bound that is greatest: links, firmware, reduction or latency."""
    staging: Staging
    staggered: bool
    """Whether the lanes should end their waves at different times, to take turns at memory."""
    timeline: Timeline


class Costs:
    """What single WQEs cost on a system."""

    def __init__(self, system: System) -> None:
        chip, network, memory = system.chip, system.network, system.memory
        cycle = 1e9 / chip.clock_hz
        self.link_rate = min(system.link_payload_gb_per_s, chip.nic.width / cycle)
        self.memory_rate = memory.hbm.gb_per_s
        self.nmc_rate = min(chip.nmc.width / cycle, self.memory_rate / _NMC_PORTS)

        # Each NIC reads what it sends and writes what it receives. Memory serves its ports round
        # robin, a beat each, so while a NIC gets its full rate, each port of a busy NMC gets as
        # many beats, and those are wider.
        left_by_nics = self.memory_rate - 2 * network.nics * self.link_rate
        taken_by_nmc = _NMC_PORTS * self.link_rate * chip.nmc.width / chip.nic.width
        self.uncontended_nmcs = max(1, int(left_by_nics / taken_by_nmc))
        """How many NMCs can work at once without slowing the NICs."""

        read_and_write = 2 * memory.hbm.latency_ns
        self.issue = _ISSUE_CYCLES * cycle
        self.wait = _WAIT_CYCLES * cycle + memory.sram.latency_ns
        self.reduce = _NMC_CYCLES * cycle + read_and_write
        self.launch = _LAUNCH_CYCLES * cycle + _LAUNCH_READS * memory.sram.latency_ns
        both_ends = _NIC_CYCLES * cycle + read_and_write
        self.hop_in_rack = both_ends + network.latency_ns(0)
        self.hop_between_racks = both_ends + network.scale_out_latency_ns


def needs_ready(problem: Problem) -> bool:
    """Whether senders must hear that a member has started before they write to its output.

    A reduction's result holds that member's own input, so it cannot exist any earlier.
    """
    return problem.collective.kind not in (*REDUCING, Kind.BARRIER)


def estimate(
    problem: Problem, survey: Survey, lanes: tuple[Lane, ...], waves: int, *, dealt: bool
) -> Estimate:
    """With `dealt`, each wave takes whole blocks, and not a slice of every block."""
    costs = Costs(problem.system)
    wave = _Wave(costs, lanes, waves, dealt)
    steps = _step_times(problem, survey, lanes, wave)
    bounds = {
        "links": _link_bound(problem, survey, wave, steps),
        "firmware": _firmware_bound(survey, wave, steps),
        "reduction": _reduction_bound(survey, wave, steps),
        "latency": _latency_bound(wave, steps),
    }
    limit = max(bounds, key=bounds.__getitem__)
    staging, wait_for_ready = _choose_staging(problem, survey, wave, bounds[limit])
    ending = _ending(problem, survey, wave, steps, staging)
    return Estimate(
        time=costs.launch + wait_for_ready + bounds[limit] + ending,
        limit=limit,
        staging=staging,
        staggered=wave.is_contended and not dealt and not needs_ready(problem),
        timeline=Timeline(
            flight=steps.flight + _slack(survey.steps, steps.sending, waves),
            reduction=steps.reduction,
            levels=survey.levels,
            pace=_PACE * steps.interval,
        ),
    )


class _Wave:
    """Turns a load into the time for which one wave of it keeps the busiest NIC, core or NMC busy.

    A load counts the bytes of the whole collective, and the WQEs of one stripe.
    """

    def __init__(self, costs: Costs, lanes: tuple[Lane, ...], waves: int, dealt: bool) -> None:
        self.costs, self.count = costs, waves
        share = [lane.share for lane in lanes]
        engine = [lane.engine for lane in lanes]
        local_nic, remote_nic = [lane.nic for lane in lanes], [lane.bridge for lane in lanes]
        nics = max(local_nic + remote_nic) + 1
        self._local_share_by_nic = np.bincount(local_nic, share, nics)
        self._remote_share_by_nic = np.bincount(remote_nic, share, nics)
        self._busiest_engine_share = float(np.bincount(engine, share).max())
        self.is_contended = engines_used(lanes) > costs.uncontended_nmcs
        self._nmc_rate = costs.nmc_rate * (_CONTENDED_NMC_EFFICIENCY if self.is_contended else 1)

        # When blocks are sliced, every wave of every lane is a stripe, with all of a stripe's WQEs.
        # When they are dealt out whole, the lanes and waves share the WQEs of a single stripe.
        lanes_by_nic = np.bincount(local_nic, minlength=nics)
        self._stripes_by_nic = lanes_by_nic / (len(lanes) * waves if dealt else 1)
        self.stripes = (
            self._busiest_engine_share / waves if dealt else float(np.bincount(engine).max())
        )
        """How many stripes' worth of WQEs the busiest engine issues in a wave."""

    def link_time(self, load: Load) -> Floats:
        """The tables here have a row for each NIC and a column for each step."""
        local = np.outer(self._local_share_by_nic, load.local)
        remote = np.outer(self._remote_share_by_nic, load.remote)
        overhead = np.outer(self._stripes_by_nic, load.writes) * _WRITE_WIRE_BYTES
        return ((local + remote) / self.count + overhead).max(axis=0) / self.costs.link_rate

    def firmware_time(self, load: Load) -> Floats:
        issuing = (load.writes + load.reductions) * self.costs.issue
        return self.stripes * (issuing + load.waits * self.costs.wait)

    def nmc_time(self, size: Floats) -> Floats:
        return size * self._busiest_engine_share / self.count / self._nmc_rate


@dataclass(frozen=True, kw_only=True)
class _StepTimes:
    """One wave's way through the algorithm. Each array has an entry for each step."""

    on_link: Floats
    sending: Floats
    """From the first WRITE until the last has left: the link's time, or the firmware's if more."""
    flight: Floats
    """From the first WRITE until the last has arrived."""
    reduction: Floats
    """From then until the step's result is ready."""
    interval: float
    """The longest that any step holds any resource, so the least time from wave to wave."""
    last: int
    """The last step that sends anything."""
    last_hop: float
    last_reduction: float
    """These two come after the links have fallen idle, so nothing hides them."""


def _step_times(
    problem: Problem, survey: Survey, lanes: tuple[Lane, ...], wave: _Wave
) -> _StepTimes:
    costs, load = wave.costs, survey.steps
    sends = load.writes > 0
    last = int(np.flatnonzero(sends).max(initial=0))
    hop = np.where(load.remote > 0, costs.hop_between_racks, costs.hop_in_rack) * sends
    # A scale-out NIC has its long latency even within a rack. That does not lengthen the last hop,
    # as `make_lanes` gives such a NIC a smaller share, with which it finishes as early as the rest.
    last_hop = float(hop[last])
    if any(not problem.system.network.is_scale_up(lane.nic) for lane in lanes):
        hop = costs.hop_between_racks * sends

    on_link, on_nmc = wave.link_time(load), wave.nmc_time(load.reduced)
    sending = np.maximum(on_link, wave.stripes * load.writes * costs.issue)
    waiting = wave.stripes * load.waits * costs.wait
    reducing = np.maximum(on_nmc * _REDUCTION_MARGIN, wave.stripes * load.reductions * costs.issue)
    reduction = waiting + reducing + survey.levels * costs.reduce  # each level awaits the last
    return _StepTimes(
        on_link=on_link,
        sending=sending,
        flight=sending + hop,
        reduction=reduction,
        interval=float(np.max([on_link, wave.firmware_time(load), on_nmc])),
        last=last,
        last_hop=last_hop,
        last_reduction=float(reduction[last]) * bool(survey.levels[last]),
    )


def _link_bound(problem: Problem, survey: Survey, wave: _Wave, steps: _StepTimes) -> float:
    """The busiest NIC's time for all its bytes, and the time for which it stands idle."""
    busy = wave.link_time(survey.total).item()
    # Where steps load different links, as along a chain, a wave spends longer on all the links than
    # on the busiest. The difference is the time to fill and drain the pipeline.
    fill_and_drain = max(0, float(steps.on_link.sum()) - busy)
    # A NIC serves its QPs round robin, so one wave's long step holds up another's short ones.
    in_rack = steps.on_link[(survey.steps.writes > 0) & (survey.steps.remote == 0)]
    blocking = float(np.ptp(in_rack)) if len(in_rack) and wave.count > 1 else 0
    idle = fill_and_drain + blocking
    contention = _contention(problem, survey, wave) if wave.is_contended else 0
    return wave.count * busy + idle + contention + steps.last_hop + steps.last_reduction


def _firmware_bound(survey: Survey, wave: _Wave, steps: _StepTimes) -> float:
    """The busiest core issues all its WQEs, and then the last of them must still arrive."""
    return wave.count * wave.firmware_time(survey.total).item() + steps.last_hop


def _reduction_bound(survey: Survey, wave: _Wave, steps: _StepTimes) -> float:
    """The busiest NMC reduces all its bytes, but cannot start before the first have arrived."""
    return wave.count * wave.nmc_time(survey.total.reduced).item() + float(steps.flight[0])


def _latency_bound(wave: _Wave, steps: _StepTimes) -> float:
    """The first wave passes through every step, and each other one follows an interval later."""
    earlier_steps = (steps.flight + steps.reduction)[: steps.last].sum()
    first_wave_sent = float(earlier_steps + steps.sending[steps.last])
    other_waves = (wave.count - 1) * steps.interval
    return first_wave_sent + other_waves + steps.last_hop + steps.last_reduction


def _contention(problem: Problem, survey: Survey, wave: _Wave) -> float:
    """The time that the links lose while many NMCs use memory at once."""
    collective, blocks = problem.collective, problem.blocks
    if needs_ready(problem):
        # Every lane starts by copying the member's own block to its output, unless it is in place.
        # The first member's block stands for all, and a copy both reads and writes it.
        is_own = (blocks.source[:1] == blocks.target[:1]) | (blocks.target[:1] == EVERYONE)
        traffic = 2 * float(blocks.bytes[:1][is_own].sum()) * (not collective.in_place)
    else:
        # Staggering keeps the lanes' REDUCEs apart until all reach their last wave, so the share
        # that coincides shrinks as waves get shorter. This rule of thumb adds half of the last wave
        # where the collective ends with its reduction, as all but an AllReduce do.
        ends_by_reducing = collective.kind != Kind.ALL_REDUCE
        coinciding = 1 / wave.count**2 + 0.5 / wave.count * ends_by_reducing
        traffic = _NMC_PORTS * survey.total.reduced.item() * min(coinciding, 1)
    return _CONTENDED_LINK_LOSS * traffic / wave.costs.memory_rate


def _choose_staging(
    problem: Problem, survey: Survey, wave: _Wave, duration: float
) -> tuple[Staging, float]:
    """How to spend the wait for the peers' ready flags, and how long the links then stand idle.

    A WRITE into scratch space need not wait for the flag, but its data must be copied afterwards.
    """
    if not needs_ready(problem):
        return Staging.NONE, 0
    costs, load = wave.costs, survey.steps
    senders = load.waits[0]
    hop = costs.hop_between_racks if load.remote[0] else costs.hop_in_rack
    ready = hop + float(senders) * costs.issue  # a member raises a flag at each of its senders
    copy_everything = costs.reduce + wave.count * wave.nmc_time(np.array([survey.received])).item()
    if copy_everything < ready:
        return Staging.ALL, 0

    # A batch is a wave's WRITEs to one peer. The first batch is a small part of the first wave only
    # if members both send to many and hear from many.
    receivers = load.writes[0] / 2  # each gets one WRITE of data and one of a flag
    peers = max(1.0, float(min(senders, receivers)))
    first_wave = float(wave.link_time(load)[0])
    first_batch = first_wave / peers
    copy_batch = costs.reduce + float(wave.nmc_time(load.local + load.remote)[0]) / peers
    # The copy is free if it hides behind what the links have yet to send when it starts: the later
    # waves, and some of the first wave's other batches.
    other_batches = min(first_wave, ready * peers) * (1 - 1 / peers)
    time_to_hide_in = duration - first_wave - ready + other_batches
    if (
        ready > _NEGLIGIBLE_SHARE * duration
        and first_batch < _LARGEST_STAGED_SHARE * duration
        and copy_batch < time_to_hide_in
    ):
        return Staging.FIRST, max(0, ready - first_batch)
    return Staging.NONE, ready


def _ending(
    problem: Problem, survey: Survey, wave: _Wave, steps: _StepTimes, staging: Staging
) -> float:
    """The last ACK's way back, which a last reduction hides, or a last copy if that is longer."""
    acknowledgement = max(0, steps.last_hop - steps.last_reduction)
    reduces_in_place = problem.collective.in_place and not needs_ready(problem)
    if staging != Staging.ALL and not reduces_in_place:
        return acknowledgement
    copy = wave.nmc_time(np.maximum(survey.steps.local, survey.steps.remote))[steps.last]
    return max(acknowledgement, wave.costs.reduce + float(copy))


def _slack(load: Load, sending: Floats, waves: int) -> Floats:
    """Extra time in the timeline for each short step between racks that follows a long step.

    Such a step takes turns on the links with the long step's later waves, so it runs late, and a
    WAIT for it that came too early would hold up the WRITEs behind it. The short steps share a
    slack of half the waves, but no more than a few.
    """
    longest_so_far = np.maximum.accumulate(sending)
    is_short = (load.remote > 0) & (sending < longest_so_far / 2)
    slack_waves = min(_MOST_SLACK_WAVES, waves / 2)
    return is_short * longest_so_far * slack_waves / max(1, int(is_short.sum()))
