"""The cost model: how long an algorithm should take with given lanes and waves.

It only has to rank choices and to order WQEs, and is no substitute for a simulation. Times are in
nanoseconds. `make auto-bench` judges it by the model.

The waves of a lane pass through the algorithm's steps as through a pipeline. The collective cannot
end before its busiest NIC, core or NMC has done all its work, nor before the last wave has come
through every step. The estimate is the greatest of those bounds, plus a start and an end.

The example is so small that latency bounds it. It takes a launch, one hop and the ACK, and cutting
it into waves only adds WQEs:

>>> for waves in (1, 4):
...     found = estimate(problem, measured, lanes, waves, dealt=False)
...     print(waves, round(found.time, -2), found.limit)
1 2600.0 latency
4 3100.0 latency
"""

from dataclasses import dataclass

import numpy as np

from hccl_compiler._kinds import ROOTED
from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.columns import Floats
from hccl_compiler.passes._hardware import Costs
from hccl_compiler.passes._wave import Wave, nmc_ports
from hccl_compiler.passes.chunking import Problem
from hccl_compiler.passes.lanes import Lane
from hccl_compiler.passes.schedule import Timeline
from hccl_compiler.passes.storage import Staging
from hccl_compiler.passes.survey import Survey

__all__ = ["Costs", "Estimate", "estimate", "needs_ready"]

_CONTENDED_LINK_LOSS = 0.5  # the share of the time in which NMCs hog memory that the links lose
_MOST_SLACK_WAVES = 4
_PACE = 0.75  # waves are issued early, so that a NIC has a queue when a step runs late
_NEGLIGIBLE_SHARE = 0.002  # of the whole time: a wait that is not worth memory or a copy to avoid


@dataclass(frozen=True, kw_only=True)
class Estimate:
    time: float
    limit: str
    """What takes most of that time: links, firmware, reduction or latency."""
    staging: Staging
    staggered: bool
    """Whether the lanes should end their waves at different times, to take turns at memory."""
    timeline: Timeline
    early_waves: int = 0
    """How many waves leave before their sender can know that its peers have started."""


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
    wave = Wave(problem, survey, lanes, waves, dealt=dealt, tapered=tapered)
    timeline = Timeline(
        flight=wave.flight + _slack(survey, wave),
        reduction=wave.reduction,
        levels=survey.levels,
        pace=_PACE * wave.interval,
        sizes=tuple(wave.sizes.tolist()) if tapered else (),
    )
    # Each bound runs until the last data has arrived, and has been reduced.
    duration = max(
        _link_bound(problem, survey, wave, timeline),
        _firmware_bound(wave, timeline),
        _reduction_bound(wave),
        _latency_bound(wave),
        _order_bound(problem, survey, wave, timeline),
    )
    # Each bound holds some latencies too, so a resource is named only if it is mostly busy.
    busy = {"links": wave.link_total, "firmware": wave.core_total, "reduction": wave.nmc_total}
    busiest = max(busy, key=busy.__getitem__)
    limit = busiest if waves * busy[busiest] > duration / 2 else "latency"
    times = _times_by_staging(problem, survey, wave, duration)
    staging = min(times, key=times.__getitem__)

    early_waves = timeline.waves_before_first_arrival(waves)
    if staging == Staging.ALL:
        early_waves = waves
    elif staging == Staging.NONE and wave.costs.hop_between_racks < _NEGLIGIBLE_SHARE * duration:
        early_waves = 0
    start = wave.costs.launch + (wave.subgraphs - 1) * wave.costs.subgraph
    return Estimate(
        time=start + times[staging],
        limit=limit,
        staging=staging,
        staggered=wave.is_contended and not dealt and not needs_ready(problem),
        timeline=timeline,
        early_waves=early_waves,
    )


def _link_bound(problem: Problem, survey: Survey, wave: Wave, timeline: Timeline) -> float:
    """The busiest NIC's time for all its bytes, and the time for which it stands idle."""
    # Where steps load different links, as along a chain, a wave spends longer on all the links than
    # on the busiest. The difference is the time to fill and drain the pipeline.
    fill_and_drain = max(0, float(wave.on_link.sum()) - wave.link_total) * wave.sizes[-1]
    # A NIC serves its QPs round robin, so one wave's long step holds up another's short ones.
    in_rack = wave.on_link[(survey.steps.writes > 0) & (survey.steps.remote == 0)]
    blocking = float(np.ptp(in_rack)) if len(in_rack) and wave.count > 1 else 0
    contention = _contention(problem, survey, wave) if wave.is_contended else 0
    busy = wave.count * wave.link_total + fill_and_drain + blocking
    pipelined = _resource_bound(wave.mean_on_link, wave.link_total, wave, timeline)
    return max(busy + wave.last_hop + wave.last_reduction, pipelined) + contention


def _firmware_bound(wave: Wave, timeline: Timeline) -> float:
    """What the core does for the last wave's arrivals and ACKs does not hold up its WRITEs."""
    afterwards = float((wave.on_core - wave.issuing)[wave.last])
    return _resource_bound(wave.on_core, wave.core_total, wave, timeline) - afterwards


def _resource_bound(work: Floats, total: float, wave: Wave, timeline: Timeline) -> float:
    """For a resource that each step gives `work`, and that one wave keeps busy for `total`.

    It starts when the first wave reaches its first heavy step, and is busy until the last wave has
    passed its last. That wave must then still go through the steps that are left.
    """
    if not total:
        return 0
    first, last = np.flatnonzero(work >= work.max() / 2)[[0, -1]]
    lasts = timeline.flight + timeline.reduction
    waves_behind = (np.cumsum(lasts) - lasts - lasts[:last].sum()) / timeline.pace
    # Of the lighter steps, it can do the earlier ones while it waits to start, and need not have
    # done the later ones' last waves.
    waves_done = np.clip(wave.count - waves_behind, 0, wave.count)
    waves_done[:first] = np.clip(wave.count - lasts[:first].sum() / timeline.pace, 0, None)
    busy = float(work @ waves_done) * total / work.sum()
    before = float((wave.flight + wave.reduction)[:first].sum())
    return before + busy + _from_departure(wave, last)


def _from_departure(wave: Wave, step: int) -> float:
    """From the time that the last wave has left in this step until it has been through them all."""
    if step >= wave.last:
        return wave.last_hop + wave.last_reduction
    lasts = wave.flight + wave.reduction - wave.head_start
    between = lasts[step : wave.last].sum() - wave.sending[step]
    return float(between + wave.sending[wave.last]) + wave.last_hop + wave.last_reduction


def _reduction_bound(wave: Wave) -> float:
    """The busiest NMC reduces all its bytes, but cannot start before the first have arrived."""
    if not wave.nmc_total:
        return 0
    first_arrival = wave.flight[0] + (wave.sizes[0] - 1) * wave.on_link[0]
    return float(first_arrival + wave.count * wave.nmc_total + wave.costs.reduce)


def _latency_bound(wave: Wave) -> float:
    """The first wave passes through every step, and each other one follows an interval later."""
    return float(wave.sending[0]) + _from_departure(wave, 0) + (wave.count - 1) * wave.interval


def _order_bound(problem: Problem, survey: Survey, wave: Wave, timeline: Timeline) -> float:
    """A subgraph issues in order, so all that follows its last WAIT for a first step is held.

    That counts only where the members of the first step also take the later ones. Around a root,
    they do so only if that step is an exchange among many.
    """
    is_exchange = min(survey.details.senders[0], survey.details.receivers[0]) > 1
    if not wave.last or (problem.collective.kind in ROOTED and not is_exchange):
        return 0
    planned = timeline.flight + timeline.reduction
    last_wait = (wave.count - 1) * timeline.pace + timeline.flight[0]
    waves_before = np.ceil((last_wait - np.cumsum(planned)[: wave.last]) / timeline.pace)
    waves_held = np.minimum(wave.count - waves_before, wave.count)  # at each step but the first
    lasts = (wave.flight + wave.reduction - wave.head_start)[1 : wave.last]
    until_last_step = np.append(np.cumsum(lasts[::-1])[::-1], 0)
    rest = until_last_step + waves_held * wave.mean_on_link[wave.last] * wave.sizes[-1]
    arrived = wave.count * wave.mean_on_link[0] + wave.flight[0] - wave.sending[0]
    return float(arrived + rest[waves_held > 0].max(initial=0)) + _from_departure(wave, wave.last)


def _contention(problem: Problem, survey: Survey, wave: Wave) -> float:
    """The time that the links lose while many NMCs use memory at once."""
    if needs_ready(problem):
        traffic = 2 * problem.copied_bytes  # every lane starts with that copy
    else:
        # Staggering keeps the lanes' REDUCEs apart until all reach their last wave, so the share
        # that coincides shrinks as waves get shorter. This rule of thumb adds half of the last wave
        # where the collective ends with its reduction, as all but an AllReduce do.
        ends_by_reducing = problem.collective.kind != Kind.ALL_REDUCE
        coinciding = min(1, 1 / wave.count**2 + 0.5 / wave.count * ends_by_reducing)
        traffic = nmc_ports(problem, survey) * survey.total.reduced.item() * coinciding
    return _hogging(wave, traffic)


def _hogging(wave: Wave, traffic: float) -> float:
    return _CONTENDED_LINK_LOSS * traffic / wave.costs.memory_rate


def _times_by_staging(
    problem: Problem, survey: Survey, wave: Wave, duration: float
) -> dict[Staging, float]:
    """The time to the end, for each way to spend the wait for the peers' ready flags.

    A WRITE into landing space need not wait for the flag, but its data must be copied afterwards.
    """
    costs, load, details = wave.costs, survey.steps, survey.details
    acknowledged = duration + _wait_for_acknowledgements(survey, wave)
    if problem.collective.kind in ROOTED:  # a root's ready flags are acknowledged too
        announcing = wave.stripes * float(details.senders.max()) * costs.issue
        is_far = wave.uses_scale_out or load.remote[details.senders.argmax()] > 0
        acknowledged = max(acknowledged, announcing + costs.round_trip(is_far))
    last_bytes = float((load.local + load.remote)[wave.last])
    if not needs_ready(problem):
        copied = duration + costs.reduce + wave.copy_time(last_bytes)
        return {Staging.NONE: max(acknowledged, copied * problem.collective.in_place)}

    own_copy = wave.count * wave.copy_time(problem.copied_bytes)
    is_far = load.remote[0] or wave.uses_scale_out
    senders, receivers = float(details.senders[0]), float(details.receivers[0])
    # A member raises a flag at each of its senders, and waits for ever more of them at a time.
    ready = (costs.hop_between_racks if is_far else costs.hop_in_rack) - 2 * costs.saved_by_sram
    ready += costs.notice + min(senders, receivers) * costs.issue
    times = {Staging.NONE: max(ready + acknowledged, own_copy)}
    if ready < _NEGLIGIBLE_SHARE * duration:
        return times

    peers = max(1.0, receivers)  # a batch is a wave's WRITEs to one of them
    first_batch = float(wave.mean_on_link[0]) / peers
    staged_bytes = float(load.local[0] + load.remote[0]) / peers
    contention = _hogging(wave, 2 * staged_bytes / wave.count) if wave.is_contended else 0
    times[Staging.FIRST] = max(
        max(0, ready - first_batch) + senders * costs.issue + contention + acknowledged,
        max(own_copy, float(wave.flight[0])) + wave.copy_time(staged_bytes) + costs.reduce,
    )

    issuing = wave.stripes * _copies_of_a_stripe(problem, survey, wave) * costs.local
    copying = max(issuing, wave.copy_time(survey.received))
    last_copies = copying * min(1, last_bytes / max(survey.received, 1)) + costs.reduce
    first_wave = float(wave.sending[0]) + _from_departure(wave, 0)
    times[Staging.ALL] = max(
        acknowledged,
        duration + last_copies,
        max(first_wave, own_copy) + (wave.count - 1) * copying + last_copies,
        first_wave + (wave.count - 1) * (wave.core_total + issuing) + last_copies,
    )
    return times


def _wait_for_acknowledgements(survey: Survey, wave: Wave) -> float:
    """How long after the last result the last ACK comes. One from another rack takes longest."""
    wait, costs = wave.last_acknowledgement - wave.last_reduction, wave.costs
    for step in np.flatnonzero(survey.steps.remote)[-1:]:
        wait = max(wait, costs.round_trip(is_far=True) - _from_departure(wave, step))
    return max(0, wait)


def _copies_of_a_stripe(problem: Problem, survey: Survey, wave: Wave) -> int:
    """Each block of an output takes a COPY, unless it merges with its neighbours.

    In a relay's landing space, those that it passes on lie between those that it keeps.
    """
    kind = problem.collective.kind
    is_pairwise = kind in (Kind.ALL_TO_ALL, Kind.ALL_TO_ALL_V)
    if not wave.is_contiguous:
        return problem.members if is_pairwise or kind in (Kind.ALL_GATHER, Kind.GATHER) else 1
    return int(survey.details.senders[0]) if is_pairwise and wave.last else 1


def _slack(survey: Survey, wave: Wave) -> Floats:
    """Extra time in the timeline for each short step between racks that follows a long step.

    Such a step takes turns on the links with the long step's later waves, so it runs late, and a
    WAIT for it that came too early would hold up the WRITEs behind it. The short steps share a
    slack of half the waves, but no more than a few.
    """
    longest_so_far = np.maximum.accumulate(wave.sending)
    is_short = (survey.steps.remote > 0) & (wave.sending < longest_so_far / 2)
    slack_waves = min(_MOST_SLACK_WAVES, wave.count / 2)
    return is_short * longest_so_far * slack_waves / max(1, int(is_short.sum()))
