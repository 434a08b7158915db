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

from hccl_compiler._calibration import calibrated_cycles
from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.columns import Floats
from hccl_compiler.passes.chunking import EVERYONE, Problem
from hccl_compiler.passes.lanes import Lane, engines_used
from hccl_compiler.passes.schedule import Timeline
from hccl_compiler.passes.storage import Staging
from hccl_compiler.passes.survey import Load, Survey
from hccl_compiler.system import System
from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.firmware import FETCH_WQES
from rtl.spec.wire import ACK_BYTES, PACKET_OVERHEAD_BYTES, RETH_BYTES
from rtl.spec.wqe import FLAG_BYTES, WQE_BYTES, DType, ReduceOp

_NMC_PORTS = 3  # a REDUCE of two operands reads two bytes and writes one for each of its length
_FLAG_WIRE_BYTES = PACKET_OVERHEAD_BYTES + RETH_BYTES + FLAG_BYTES
_TAPER_MARGIN = 1.05
_TAPERS = 0.5, 0.9  # the least and the greatest size of a wave, over that of the one before

# Memory is contended while more NMCs work at once than it can feed beside the NICs.
_CONTENDED_NMC_EFFICIENCY = 0.75  # the share of its peak rate that an NMC then keeps
_CONTENDED_LINK_LOSS = 0.5  # the share of that time for which the links stand idle

_REDUCTION_MARGIN = 1.3  # a REDUCE that ends late idles the link, while another wave costs little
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
    early_waves: int = 0
    """How many waves leave before their sender can know that its peers have started."""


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

        step = {name: cycles * cycle for name, cycles in calibrated_cycles().items()}
        sram, hbm = memory.sram.latency_ns, memory.hbm.latency_ns
        fetch = sram + step["fetch"] + FETCH_WQES * WQE_BYTES / CONTROL_WIDTH * cycle
        poll = sram + step["poll"]
        wake = step["completion"] + step["resume"]
        checked = step["check"] + step["post"] + step["dispatch"]

        self.issue = max(step["post"], (fetch + step["fetched"]) / FETCH_WQES)
        """From one WRITE of a run to the next."""
        self.wqe = step["post"] + step["completion"] + step["fetched"] / FETCH_WQES
        """All of the core's work for a WRITE."""
        self.wait = checked + poll + wake
        """For a subgraph to pass a WAIT whose flags are raised already."""
        self.notice = 1.5 * poll + wake
        """From a flag's landing until the WQE after its WAIT: half a poll is missed, on average."""
        self.reduce = checked + step["reduce"] + 2 * hbm + wake
        counting = sram + step["check"] + step["post"]
        first_wqe = step["launch"] + sram + step["offer"] + fetch + step["fetched"] + step["resume"]
        self.launch = first_wqe + counting + step["dispatch"] + wake + step["interrupt"]
        both_ends = step["message"] + 2 * hbm
        self.hop_in_rack = both_ends + network.latency_ns(0)
        self.hop_between_racks = both_ends + network.scale_out_latency_ns
        self.acknowledging = step["acknowledge"] - both_ends
        """What an ACK takes, less what a hop does. It is negative, as an ACK uses no memory."""
        self.nearer = hbm - sram
        """What each access saves where data lands in SRAM."""
        self.mtu = chip.nic.mtu
        self.forwarding = (1 + calibrated_cycles()["beat"]) * cycle / chip.nic.width
        self.forwarding += 1 / self.link_rate
        """For each byte of a packet, which both NICs and the switch take in whole."""


def sums_narrow_floats(problem: Problem) -> bool:
    collective = problem.collective
    is_sum = collective.kind in REDUCING and collective.op == ReduceOp.SUM
    return is_sum and collective.dtype in (DType.BF16, DType.FP16)


def _nmc_speeds(problem: Problem, survey: Survey) -> Floats:
    """For each step, the share of an NMC's peak rate at which it takes in arrivals."""
    is_wide = (survey.details.fan_in > 1) & (problem.system.chip.nmc.operands > 2)
    return np.where(is_wide & sums_narrow_floats(problem), 0.5, 1)


def _nmc_ports(problem: Problem, survey: Survey) -> float:
    """The bytes that the busiest step's REDUCEs read and write, for each byte of arrivals."""
    step = survey.steps.reduced.argmax()
    return 1 + 2 / max(1, min(survey.details.fan_in[step], problem.system.chip.nmc.operands - 1))


def uncontended_nmcs(problem: Problem, survey: Survey) -> int:
    """How many NMCs can work on this algorithm at once without slowing the NICs."""
    speed = _nmc_speeds(problem, survey)[survey.steps.reduced.argmax()]
    lighter = _NMC_PORTS / (_nmc_ports(problem, survey) * speed)
    return int(Costs(problem.system).uncontended_nmcs * lighter)


def needs_ready(problem: Problem) -> bool:
    """Whether senders must hear that a member has started before they write to its output.

    A reduction's result holds that member's own input, so it cannot exist any earlier.
    """
    return problem.collective.kind not in (*REDUCING, Kind.BARRIER)


def estimate(
    problem: Problem,
    survey: Survey,
    lanes: tuple[Lane, ...],
    waves: int,
    *,
    dealt: bool,
    tapered: bool = False,
) -> Estimate:
    """With `dealt`, each wave takes whole blocks, and not a slice of every block.

    With `tapered`, each wave is smaller than the one before, so that the last is quickly reduced.
    """
    costs = Costs(problem.system)
    wave = _Wave(costs, problem, survey, lanes, waves, dealt)
    steps = _step_times(problem, survey, lanes, wave, tapered)
    bounds = {
        "links": _link_bound(problem, survey, wave, steps),
        "firmware": _firmware_bound(survey, wave, steps),
        "reduction": _reduction_bound(survey, wave, steps),
        "latency": _latency_bound(wave, steps),
    }
    limit = max(bounds, key=bounds.__getitem__)
    staging, wait_for_ready = _choose_staging(problem, survey, wave, bounds[limit])
    ending = _ending(problem, survey, wave, steps, staging)
    timeline = Timeline(
        flight=steps.flight + _slack(survey.steps, steps.sending, waves),
        reduction=steps.reduction,
        levels=survey.levels,
        pace=_PACE * steps.interval,
        sizes=tuple(steps.sizes.tolist()) if tapered else (),
    )
    early_waves = timeline.waves_before_first_arrival(waves)
    if staging == Staging.ALL:
        early_waves = waves
    elif staging == Staging.NONE and costs.hop_between_racks < _NEGLIGIBLE_SHARE * bounds[limit]:
        early_waves = 0
    return Estimate(
        time=costs.launch + wait_for_ready + bounds[limit] + ending,
        limit=limit,
        staging=staging,
        staggered=wave.is_contended and not dealt and not needs_ready(problem),
        timeline=timeline,
        early_waves=early_waves,
    )


class _Wave:
    """Turns a load into the time for which one wave of it keeps the busiest NIC, core or NMC busy.

    A load counts the bytes of the whole collective, and the WQEs of one stripe.
    """

    def __init__(
        self,
        costs: Costs,
        problem: Problem,
        survey: Survey,
        lanes: tuple[Lane, ...],
        waves: int,
        dealt: bool,
    ) -> None:
        self.costs, self.count = costs, waves
        share = [lane.share for lane in lanes]
        engine = [lane.engine for lane in lanes]
        local_nic, remote_nic = [lane.nic for lane in lanes], [lane.bridge for lane in lanes]
        nics = max(local_nic + remote_nic) + 1
        self._local_share_by_nic = np.bincount(local_nic, share, nics)
        self._remote_share_by_nic = np.bincount(remote_nic, share, nics)
        self._busiest_engine_share = float(np.bincount(engine, share).max())
        self.stripe_share = max(share) / waves
        self.is_contended = engines_used(lanes) > uncontended_nmcs(problem, survey)
        self._nmc_rate = costs.nmc_rate * (_CONTENDED_NMC_EFFICIENCY if self.is_contended else 1)
        self.nmc_speeds = _nmc_speeds(problem, survey)

        # When blocks are sliced, every wave of every lane is a stripe, with all of a stripe's WQEs.
        # When they are dealt out whole, the lanes and waves share the WQEs of a single stripe.
        self._stripes_in_lane = 1 / (len(lanes) * waves) if dealt else 1
        self._local_lanes_by_nic = np.bincount(local_nic, minlength=nics)
        self._remote_lanes_by_nic = np.bincount(remote_nic, minlength=nics)
        self.stripes = (
            self._busiest_engine_share / waves if dealt else float(np.bincount(engine).max())
        )
        """How many stripes' worth of WQEs the busiest engine issues in a wave."""
        is_contiguous = len(problem.blocks.bytes) == 1 or dealt or len(lanes) * waves == 1
        self.merging = survey.details.merging if is_contiguous else np.ones(len(survey.levels))
        self._mean_merging = float(np.average(self.merging, weights=survey.steps.writes + 1e-9))
        self._batches = survey.details.receivers

    def link_time(self, load: Load) -> Floats:
        """The tables here have a row for each NIC and a column for each step."""
        local = np.outer(self._local_share_by_nic, load.local)
        remote = np.outer(self._remote_share_by_nic, load.remote)
        writes = self.writes(load)
        # A WRITE has a longer first header, a part-filled last packet and an ACK.
        extra = writes * (RETH_BYTES + PACKET_OVERHEAD_BYTES / 2 + ACK_BYTES)
        batches = self._batches if len(writes) > 1 else self._batches.sum()
        extra += np.minimum(writes, batches) * _FLAG_WIRE_BYTES
        crossing = load.remote / np.maximum(load.local + load.remote, 1e-9)
        lanes = np.outer(self._local_lanes_by_nic, 1 - crossing)
        lanes += np.outer(self._remote_lanes_by_nic, crossing)
        overhead = lanes * self._stripes_in_lane * extra
        return ((local + remote) / self.count + overhead).max(axis=0) / self.costs.link_rate

    def writes(self, load: Load) -> Floats:
        return load.writes * self._merged(load)

    def reductions(self, load: Load) -> Floats:
        return np.maximum(load.reductions * self._merged(load), np.minimum(load.reductions, 1))

    def _merged(self, load: Load) -> Floats | float:
        return self.merging if len(load.writes) == len(self.merging) else self._mean_merging

    def firmware_time(self, load: Load) -> Floats:
        wqes = self.writes(load) + 2 * self.reductions(load)
        return self.stripes * wqes * self.costs.wqe + load.waits * self.costs.wait

    def nmc_time(self, size: Floats) -> Floats:
        return size * self._busiest_engine_share / self.count / self._nmc_rate


@dataclass(frozen=True, kw_only=True)
class _StepTimes:
    """One wave's way through the algorithm. Each array has an entry for each step."""

    sizes: Floats
    """Unlike the others, this has an entry for each wave: its size over the mean."""
    on_link: Floats
    on_nmc: Floats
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
    last_acknowledgement: float


def _step_times(
    problem: Problem, survey: Survey, lanes: tuple[Lane, ...], wave: _Wave, tapered: bool
) -> _StepTimes:
    costs, load, peak = wave.costs, survey.steps, survey.details.peak
    sends = load.writes > 0
    last = int(np.flatnonzero(sends).max(initial=0))
    hop = np.where(load.remote > 0, costs.hop_between_racks, costs.hop_in_rack)
    # A scale-out NIC has its long latency even within a rack. That does not lengthen the last hop,
    # as `make_lanes` gives such a NIC a smaller share, with which it finishes as early as the rest.
    last_hop = float(hop[last])
    if any(not problem.system.network.is_scale_up(lane.nic) for lane in lanes):
        hop = np.full(len(hop), costs.hop_between_racks)
    chunk_bytes = (peak.local + peak.remote) * wave.stripe_share
    packet_bytes = np.minimum(chunk_bytes / np.maximum(wave.writes(peak), 1), costs.mtu)
    is_near = survey.total.reduced.item() * wave.stripe_share * wave.count < 1 << 17
    extra = packet_bytes * costs.forwarding - costs.nearer * (is_near & (survey.levels > 0))
    hop = (hop + extra) * sends

    # One stripe may load some members far more than the mean of all stripes does.
    on_link = np.maximum(
        wave.link_time(load),
        np.maximum(peak.local, peak.remote) * wave.stripe_share / costs.link_rate,
    )
    on_nmc = wave.nmc_time(load.reduced) / wave.nmc_speeds
    sending = np.maximum(on_link, wave.stripes * wave.writes(peak) * costs.issue)
    slowest_nmc = np.maximum(
        on_nmc, peak.reduced * wave.stripe_share / costs.nmc_rate / wave.nmc_speeds
    )
    issuing = wave.stripes * np.maximum(wave.reductions(peak) - survey.levels, 0) * costs.wqe
    latency = costs.notice * sends + survey.levels * costs.reduce  # each level awaits the last
    sizes = np.ones(wave.count)
    if tapered:
        # Each wave is then reduced in the time that the next takes to arrive.
        ratio = np.clip(_TAPER_MARGIN * on_nmc.sum() / max(on_link.sum(), 1e-9), *_TAPERS)
        sizes = ratio ** np.arange(wave.count)
        sizes /= sizes.mean()
    last_reduction = latency[last] + max(slowest_nmc[last] * sizes[-1], issuing[last])
    return _StepTimes(
        sizes=sizes,
        on_link=on_link,
        on_nmc=on_nmc,
        sending=sending,
        flight=sending + hop,
        reduction=latency + np.maximum(slowest_nmc * _REDUCTION_MARGIN, issuing),
        interval=float(np.max([wave.link_time(load), wave.firmware_time(load), on_nmc])),
        last=last,
        last_hop=last_hop + float(extra[last]),
        last_reduction=float(last_reduction),
        last_acknowledgement=last_hop + costs.acknowledging,
    )


def _link_bound(problem: Problem, survey: Survey, wave: _Wave, steps: _StepTimes) -> float:
    """The busiest NIC's time for all its bytes, and the time for which it stands idle."""
    busy = wave.link_time(survey.total).item()
    # Where steps load different links, as along a chain, a wave spends longer on all the links than
    # on the busiest. The difference is the time to fill and drain the pipeline.
    fill_and_drain = max(0, float(steps.on_link.sum()) - busy) * steps.sizes[-1]
    # A NIC serves its QPs round robin, so one wave's long step holds up another's short ones.
    in_rack = steps.on_link[(survey.steps.writes > 0) & (survey.steps.remote == 0)]
    blocking = float(np.ptp(in_rack)) if len(in_rack) and wave.count > 1 else 0
    idle = fill_and_drain + blocking
    contention = _contention(problem, survey, wave) if wave.is_contended else 0
    return wave.count * busy + idle + contention + steps.last_hop + steps.last_reduction


def _firmware_bound(survey: Survey, wave: _Wave, steps: _StepTimes) -> float:
    """The busiest core issues all its WQEs, and then the last of them must still arrive."""
    last_wave = wave.stripes * wave.writes(survey.total).item() * wave.costs.issue
    return (wave.count - 1) * wave.firmware_time(survey.total).item() + last_wave + steps.last_hop


def _reduction_bound(survey: Survey, wave: _Wave, steps: _StepTimes) -> float:
    """The busiest NMC reduces all its bytes, but cannot start before the first have arrived."""
    slowness = steps.on_nmc.sum() / max(wave.nmc_time(survey.steps.reduced).sum(), 1e-9)
    busy = wave.count * wave.nmc_time(survey.total.reduced).item() * slowness
    first_arrival = steps.flight[0] + (steps.sizes[0] - 1) * steps.on_link[0]
    return float(busy + first_arrival + wave.costs.reduce * (busy > 0))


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
        traffic = _nmc_ports(problem, survey) * survey.total.reduced.item() * min(coinciding, 1)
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
    senders = survey.details.senders[0]
    hop = costs.hop_between_racks if load.remote[0] else costs.hop_in_rack
    ready = hop + float(senders) * costs.issue  # a member raises a flag at each of its senders
    copy_everything = costs.reduce + wave.count * wave.nmc_time(np.array([survey.received])).item()
    if copy_everything < ready:
        return Staging.ALL, 0

    # A batch is a wave's WRITEs to one peer. The first batch is a small part of the first wave only
    # if members both send to many and hear from many.
    receivers = survey.details.receivers[0]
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
    acknowledgement = max(0, steps.last_acknowledgement - steps.last_reduction)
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
