"""Times one wave of a collective on its way through the algorithm's steps.

In the example's one step, the root's link takes a few nanoseconds for its 512 bytes. Nearly all of
the wave's time is latency:

>>> wave = Wave(problem, measured, lanes, waves=1, dealt=False, tapered=False)
>>> table(on_link=wave.on_link.round(), flight=wave.flight.round(-2),
...       reduction=wave.reduction.round(-2))
row on_link  flight reduction
  0     9.0  1300.0   500.0
"""

import numpy as np

from hccl_compiler.collective import REDUCING
from hccl_compiler.columns import Floats, Ints
from hccl_compiler.passes._fabric_costs import fabric_costs
from hccl_compiler.passes._hardware import NMC_PORTS, costs_of
from hccl_compiler.passes.chunking import Problem
from hccl_compiler.passes.lanes import Lane, engines_used, window_of
from hccl_compiler.passes.survey import Load, Survey
from rtl.spec.wire import ACK_BYTES, PACKET_OVERHEAD_BYTES, RETH_BYTES
from rtl.spec.wqe import FLAG_BYTES, DType, ReduceOp

SMALL_SCRATCH_BYTES = 1 << 18
"""So little, for one lane, that it may have SRAM, where data lands and is read sooner."""

# A longer first header, a part-filled last packet, and an ACK.
_WRITE_WIRE_BYTES = RETH_BYTES + PACKET_OVERHEAD_BYTES / 2 + ACK_BYTES
_FLAG_WIRE_BYTES = PACKET_OVERHEAD_BYTES + RETH_BYTES + FLAG_BYTES

_REDUCTION_MARGIN = 1.3  # a REDUCE that ends late idles the link, while another wave costs little
_DEALT_UNEVENNESS = 1.06  # whole blocks do not divide evenly among lanes and waves
_COPY_PORTS = 2
_TAPER_MARGIN = 1.05
_TAPERS = 0.5, 0.9  # the least and the greatest size of a wave, over that of the one before
_TINY = 1e-9  # in place of a zero that is divided by


def sums_narrow_floats(problem: Problem) -> bool:
    collective = problem.collective
    is_sum = collective.kind in REDUCING and collective.op == ReduceOp.SUM
    return is_sum and collective.dtype in (DType.BF16, DType.FP16)


def nmc_speeds(problem: Problem, survey: Survey) -> Floats:
    """For each step, the share of an NMC's peak rate at which it takes in arrivals.

    To keep a sum in fp32, a lane of the NMC takes one narrow element in place of two.
    """
    is_wide = (survey.details.fan_in > 1) & (problem.system.chip.nmc.operands > 2)
    return np.where(is_wide & sums_narrow_floats(problem), 0.5, 1)


def nmc_ports(problem: Problem, survey: Survey) -> float:
    """The bytes that the busiest step's REDUCEs read and write, for each byte of arrivals."""
    fan_in = int(survey.details.fan_in[survey.steps.reduced.argmax()])
    return 1 + 2 / min(fan_in, problem.system.chip.nmc.operands - 1) if fan_in else _COPY_PORTS


def uncontended_nmcs(problem: Problem, survey: Survey) -> int:
    """How many NMCs can work on this algorithm at once without slowing the NICs."""
    speed = nmc_speeds(problem, survey)[survey.steps.reduced.argmax()]
    lighter = NMC_PORTS / (nmc_ports(problem, survey) * speed)
    return int(costs_of(problem.system).uncontended_nmcs * lighter)


class Wave:
    """How long a wave of mean size keeps the busiest NIC, core and NMC busy, and how long it waits.

    An array has an entry for each step. A `total` is the busiest member's time over all steps,
    which is less than their sum if they load different members.
    """

    def __init__(
        self,
        problem: Problem,
        survey: Survey,
        lanes: tuple[Lane, ...],
        waves: int,
        *,
        dealt: bool,
        tapered: bool,
    ) -> None:
        self.costs = costs = costs_of(problem.system)
        self.count = waves
        self._survey, self._lanes = survey, lanes
        self._network, self._fabric = problem.system.network, fabric_costs(problem)
        load, peak = survey.steps, survey.details.peak
        share, engine = [lane.share for lane in lanes], [lane.engine for lane in lanes]
        stripe_share = max(share) / waves
        self.engines = engines_used(lanes)
        self.engine_share = float(np.bincount(engine, share).max()) / waves
        """The busiest engine's fraction of the collective, in one wave."""
        self.subgraphs = int(np.bincount(engine).max())
        self.is_contended = self.engines > uncontended_nmcs(problem, survey)
        self.uses_scale_out = any(not problem.system.network.is_scale_up(x.nic) for x in lanes)
        self._window = window_of(problem.system.chip, self.subgraphs)
        is_far = self.uses_scale_out or bool(load.remote.any())
        self._round_trip = costs.round_trip(is_far)

        # When blocks are sliced, every wave of every lane is a stripe, with all of a stripe's WQEs.
        # When they are dealt out whole, the lanes and waves share the WQEs of a single stripe.
        self._stripes_in_lane = 1 / (len(lanes) * waves) if dealt else 1
        self.stripes = self.engine_share if dealt else self.subgraphs
        """How many stripes' worth of WQEs the busiest engine issues in a wave."""
        self.is_contiguous = len(problem.blocks.bytes) == 1 or dealt or len(lanes) * waves == 1
        """Whether a wave's chunks follow each other in memory, so that they can merge."""
        merging = survey.details.merging if self.is_contiguous else np.ones(len(load.writes))
        mean_merging = float(np.average(merging, weights=load.writes + _TINY))
        batches = survey.details.receivers

        lane_writes = survey.total.writes.item() * mean_merging * self._stripes_in_lane * waves
        self._fills_window = lane_writes > self._window
        uneven = _DEALT_UNEVENNESS if dealt else 1
        self.mean_on_link = uneven * self._link_time(load, merging, batches)
        self.link_total = uneven * self._link_time(survey.total, mean_merging, batches.sum()).item()
        self.on_core = self._core_time(load, merging)
        self.core_total = self._core_time(survey.total, mean_merging).item()

        nmc_rate = min(costs.nmc_rate, self._fair_rate(nmc_ports(problem, survey)))
        nmc_rates = nmc_rate * nmc_speeds(problem, survey)
        self.on_nmc = load.reduced * self.engine_share / nmc_rates
        self.nmc_total = self.on_nmc.sum() * survey.total.reduced.item()
        self.nmc_total /= max(load.reduced.sum(), _TINY)
        self.interval = float(np.max([self.mean_on_link, self.on_core, self.on_nmc]))
        """The longest that any step holds any resource, so the least time from wave to wave."""

        # One stripe may load some members far more than the mean of all stripes does. So may one
        # block that is dealt out, as a single lane sends or reduces all its copies.
        block = problem.largest_block * dealt
        fan_in, fan_out = survey.details.fan_in, survey.details.fan_out
        stripe_bytes = np.maximum(peak.local, peak.remote) * stripe_share
        stripe_bytes = np.maximum(stripe_bytes, np.maximum(fan_in, fan_out) * block)
        stripe_reduced = np.maximum(peak.reduced * stripe_share, fan_in * block)
        stripe_on_nmc = np.maximum(self.on_nmc, stripe_reduced / nmc_rates)
        self.on_link = np.maximum(self.mean_on_link, stripe_bytes / costs.link_rate)
        writes = np.maximum(peak.writes * merging * self._stripes_in_lane, fan_out)
        full_windows, others = np.divmod(np.maximum(writes - 1, 0), self._window)
        self.issuing = np.maximum(
            np.maximum(self.stripes * peak.writes * merging, fan_out) * costs.issue,
            full_windows * self._round_trip + others * costs.issue,
        )
        self.sending = np.maximum(self.on_link, self.issuing)
        """From the first WRITE until the last has left: the link's time, or the core's if more."""

        self.sizes = np.ones(waves)
        """For each wave, its size over the mean."""
        if tapered:  # each wave is then reduced in the time that the next takes to arrive
            ratio = _TAPER_MARGIN * self.on_nmc.sum() / max(self.on_link.sum(), _TINY)
            self.sizes = np.clip(ratio, *_TAPERS) ** np.arange(waves)
            self.sizes /= self.sizes.mean()

        sends = load.writes > 0
        self.last = last = int(np.flatnonzero(sends).max(initial=0))
        """The last step that sends anything."""
        self.is_in_sram = 2 * survey.received * max(share) <= SMALL_SCRATCH_BYTES
        write_bytes = (peak.local + peak.remote) * stripe_share
        write_bytes /= np.maximum(peak.writes * merging * self._stripes_in_lane, 1)
        beyond_cable = np.minimum(write_bytes, problem.system.mtu) * costs.forwarding
        beyond_cable -= costs.saved_by_sram * (self.is_in_sram & (survey.levels > 0))
        hop = np.where(load.remote > 0, costs.hop_between_racks, costs.hop_in_rack)
        # A scale-out NIC has its long latency even within a rack. That does not lengthen the last
        # hop, as `make_lanes` gives such a NIC a smaller share, with which it finishes in time.
        self.last_hop = float(hop[last] + beyond_cable[last])
        self.last_acknowledgement = costs.round_trip(load.remote[last] > 0) - float(hop[last])
        self.head_start = np.zeros(len(hop))
        """If the last hop leaves the rack anyway, that share makes up for two earlier hops."""
        if self.uses_scale_out:
            in_rack = np.flatnonzero(sends & (load.remote == 0))[-2:]
            longer = costs.hop_between_racks - costs.hop_in_rack
            self.head_start[in_rack] = longer * (load.remote[last] > 0)
            hop = np.full(len(hop), costs.hop_between_racks)
        self.flight = self.sending + (hop + beyond_cable) * sends
        """From the first WRITE until the last has arrived."""

        reductions = _after_merging(peak.reductions, merging) - survey.levels
        issuing = self.stripes * np.maximum(reductions, 0) * costs.local
        latency = costs.notice * sends + survey.levels * costs.reduce  # each level awaits the last
        self.reduction = latency + np.maximum(stripe_on_nmc * _REDUCTION_MARGIN, issuing)
        """From then until the step's result is ready."""
        last_on_nmc = stripe_on_nmc[last] * self.sizes[-1]
        self.last_reduction = float(latency[last] + max(last_on_nmc, issuing[last]))

    def copy_time(self, size: float) -> float:
        """For the busiest NMC to copy its part of one wave's share of `size` bytes."""
        return size * self.engine_share / min(self.costs.nmc_rate, self._fair_rate(_COPY_PORTS))

    def _fair_rate(self, ports: float) -> float:
        return self.costs.memory_rate / (ports * self.engines)

    def _link_time(self, load: Load, merging: Floats | float, batches: Ints | float) -> Floats:
        """The tables here have a row for each NIC and a column for each step."""
        costs, share = self.costs, [lane.share for lane in self._lanes]
        writes = load.writes * merging * self._stripes_in_lane
        flags = np.minimum(load.writes * merging, batches) * self._stripes_in_lane
        overhead = writes * _WRITE_WIRE_BYTES + flags * _FLAG_WIRE_BYTES
        starting = writes * costs.packet + flags * costs.flag

        local, remote = [x.nic for x in self._lanes], [x.bridge for x in self._lanes]
        nics, total = self._network.nics, np.maximum(load.local + load.remote, _TINY)
        payload, lanes = np.zeros((2, nics, len(total)))
        for nic, size, peers in (
            (local, load.local, self._survey.local_peers),
            (remote, load.remote, self._survey.remote_peers),
        ):
            # Where there is no scale-out NIC, the lanes' bridge is one past the last NIC.
            shares, count = (_totals(nic, each, nics) for each in (share, None))
            shares = self._fabric.rerouted(shares, count * peers, is_near=nic is local)
            payload += np.outer(shares, size / self.count)
            lanes += np.outer(count, size / total)
        on_wire = (payload + lanes * overhead) / costs.link_rate
        at_nic = np.maximum(on_wire, lanes * starting).max(axis=0)
        return np.maximum(at_nic, self._uplink_time(load))

    def _uplink_time(self, load: Load) -> Floats | float:
        if not self._fabric.has_uplinks:
            return 0
        planes, survey = self._network.scale_out_nics, self._survey
        plane = [lane.bridge - self._network.scale_up_nics for lane in self._lanes]
        shares = _totals(plane, [lane.share for lane in self._lanes], planes)
        flows = _totals(plane, None, planes) * survey.remote_peers * survey.bridging_members
        return load.of_rack / self.count * self._fabric.uplink_time(shares, flows)

    def _core_time(self, load: Load, merging: Floats | float) -> Floats:
        costs = self.costs
        issuing = load.writes * merging * costs.write
        issuing += _after_merging(load.reductions, merging) * costs.local
        held = load.waits * costs.wait + np.minimum(load.reductions, 1) * costs.hold
        wqes = (load.writes + load.reductions) * merging * self._stripes_in_lane
        in_window = wqes * self._round_trip / self._window  # each waits for a place in it
        return np.maximum(self.stripes * issuing + held, in_window * self._fills_window)


def _totals(bins: list[int], weights: list[float] | None, count: int) -> Floats:
    return np.bincount(bins, weights, count)[:count].astype(float)


def _after_merging(wqes: Floats, merging: Floats | float) -> Floats:
    return np.maximum(wqes * merging, np.minimum(wqes, 1))
