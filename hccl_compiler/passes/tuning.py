"""Chooses the algorithm, lanes and waves with the least expected time, within the limits.

It surveys each algorithm once, and has the cost model time every number of lanes and of waves
that might win. In the example, the algorithms that need one step beat those that need two:

>>> found = tune_all(problem, chunk_bytes=None, room=1 << 30)
>>> {name: round(tuning.estimate.time / 1000, 1) for name, tuning in found.items()}
{'direct': 2.6, 'ring': 4.2, 'halving_doubling': 4.2, 'tree': 2.6, 'hierarchical': 4.3}
>>> tuning = best_of(found)
>>> tuning.algorithm.name, len(tuning.lanes), tuning.waves
('direct', 1, 1)
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from hccl_compiler.algorithms import BUILT_IN, algorithms_for
from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.passes._fabric_costs import fabric_costs
from hccl_compiler.passes._hardware import costs_of
from hccl_compiler.passes._screening import MODEST_TRANSFERS, least_transfers, screen
from hccl_compiler.passes._wave import sums_narrow_floats, uncontended_nmcs
from hccl_compiler.passes.chunking import Problem, buffer_bytes, chunks_in_block
from hccl_compiler.passes.cost import Estimate, estimate, needs_ready
from hccl_compiler.passes.lanes import (
    Lane,
    engines_used,
    make_lanes,
    on_all_engines,
    on_engines,
    on_more_qps,
)
from hccl_compiler.passes.schedule import MAX_CHUNK_BYTES
from hccl_compiler.passes.survey import Survey, survey
from hccl_compiler.plan import Algorithm
from hccl_compiler.program import MAX_WQES
from hccl_compiler.system import Network

_WORTH_OF_A_MILLION_WQES = 0.015  # of the time; each further million is worth nearly as much
_WORTH_OF_HALF_THE_ERROR = 0.04  # of the time
_WORTH_OF_A_LANE = 0.007  # of the time, as each takes an engine and QPs
_MANY_LANES = 8
_AS_GOOD = 1.002  # nearer than the cost model can tell apart
_WAVES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024)
_LARGE_CHUNK_BYTES = 4 << 20  # larger ones gain nothing, and go long without a sign of progress
_ALL_ENGINES_FROM_BYTES = 1 << 12  # for each lane of a block
_ALL_ENGINES_TO_RANKS = 128
# A WQE's stride and its distance to the alternate address have 32 bits each.
_MOST_ARRIVING_BYTES = _MOST_ALTERNATING_BYTES = 1 << 31
_SMALLEST_TAPERED_BYTES = 256
_DEAL_FROM_RACKS = 32
_WITHIN_ONE_PERCENT = 1.01
_WQE_BUDGET = 8 << 20  # what tuning may spend on more lanes and waves, or if that is more:
_WQE_BUDGET_FOR_EACH_RANK = 4096


@dataclass(frozen=True, kw_only=True)
class Tuning:
    algorithm: Algorithm
    parts: int
    """The chunks that a stripe cuts from each block."""
    lanes: tuple[Lane, ...]
    waves: int
    dealt: bool
    """Whether lanes and waves take whole blocks, not a slice of every block."""
    chunk_bytes: int
    wqes: int
    uses_all_engines: bool
    """It has no bearing on the score."""
    estimate: Estimate
    early_waves: int = 0
    """How many waves have landing space of their own, and so need not wait for their receiver."""
    roundings: int = 1
    """How often a sum is rounded to 16 bits on its way, at most."""

    @property
    def score(self) -> float:
        """The expected time, made worse by many WQEs, lanes and roundings."""
        error = _WORTH_OF_HALF_THE_ERROR * math.log(self.roundings, 4)  # it grows as their root
        millions = self.wqes / 1e6
        size = _WORTH_OF_A_MILLION_WQES * millions ** (0.5 if millions < 1 else 0.9)
        return self.estimate.time * (1 + size + _worth_of(self.lanes) + error)


class _Series(NamedTuple):
    """One set of lanes with ever more waves, which are costed only when they are asked for."""

    least_score: float
    least_wqes: int
    options: Iterator[Tuning]


class _Search:
    """The series of one algorithm, and the options that have been costed so far."""

    def __init__(
        self, problem: Problem, algorithm: Algorithm, chunk_bytes: int | None, room: int, limit: int
    ) -> None:
        parts = chunks_in_block(problem, algorithm)
        if algorithm in BUILT_IN.values():  # each of these spans the group with every chunk
            screen(problem, algorithm, parts, chunk_bytes, limit)
        measured = survey(problem, algorithm, limit)
        _require_room(problem, measured, room)
        self.series = list(_series(problem, algorithm, measured, chunk_bytes, room))
        fewest = min(series.least_wqes for series in self.series)
        if fewest > MAX_WQES:
            raise HcclError(f"it needs about {fewest:,} WQEs, and the limit is {MAX_WQES:,}")
        self._budget = max(
            _WQE_BUDGET, _WQE_BUDGET_FOR_EACH_RANK * problem.members, fewest * _WITHIN_ONE_PERCENT
        )
        if chunk_bytes:  # a user who names the chunk has chosen what to spend
            self._budget = MAX_WQES
        self._costed: list[list[Tuning]] = [[] for _ in self.series]

    def cost(self, index: int) -> float:
        """Costs a series, and gives its best score."""
        options = [each for each in self.series[index].options if each.wqes <= self._budget]
        self._costed[index] = options
        return min((option.score for option in options), default=math.inf)

    @property
    def options(self) -> list[Tuning]:
        return list(chain.from_iterable(self._costed))


def tune_all(
    problem: Problem, chunk_bytes: int | None, room: int, *, only_rivals: bool = False
) -> dict[str, Tuning | str]:
    """The best tuning of each built-in algorithm, or why it has none.

    With `only_rivals`, only what `best_of` would pick is sure to be there, which is far quicker.
    """
    searches: dict[str, _Search] = {}
    found: dict[str, Tuning | str] = {}
    # Even to measure an algorithm with many transfers is slow, so those are a last resort.
    modest = min(MAX_WQES, max(MODEST_TRANSFERS, 2 * least_transfers(problem, 1)))
    for limit in sorted({modest, MAX_WQES}):
        for name in algorithms_for(problem.collective.kind):
            try:
                searches[name] = _Search(problem, BUILT_IN[name], chunk_bytes, room, limit)
                found[name] = "another algorithm is quicker"
            except HcclError as error:
                found[name] = str(error)
        if searches:
            break
    if only_rivals:
        _cost_those_that_may_win(list(searches.values()))
    else:
        for search in searches.values():
            _cost_those_that_may_win([search])
    costed = {name: search.options for name, search in searches.items()}
    return found | {name: _best_with_modest_chunks(x) for name, x in costed.items() if x}


def best_of(found: dict[str, Tuning | str]) -> Tuning:
    """The first tuning that is as good as the best."""
    tunings = [tuning for tuning in found.values() if isinstance(tuning, Tuning)]
    if not tunings:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in found.items())
        raise HcclError(f"no algorithm fits:{reasons}")
    least = min(tuning.score for tuning in tunings)
    return next(tuning for tuning in tunings if tuning.score <= _AS_GOOD * least)


def tune(
    problem: Problem,
    algorithm: Algorithm,
    chunk_bytes: int | None,
    room: int,
    limit: int = MAX_WQES,
) -> Tuning:
    """`room` is the memory left for scratch space, and `limit` caps a stripe's transfers."""
    search = _Search(problem, algorithm, chunk_bytes, room, limit)
    _cost_those_that_may_win([search])
    return _best_with_modest_chunks(search.options)


def _cost_those_that_may_win(searches: list[_Search]) -> None:
    """Takes the series with the lowest bounds first, and stops where no other could be chosen."""
    every = [(search, index) for search in searches for index in range(len(search.series))]
    best = math.inf
    for search, index in sorted(every, key=lambda each: each[0].series[each[1]].least_score):
        if search.series[index].least_score > best * _AS_GOOD * _WITHIN_ONE_PERCENT**2:
            return
        best = min(best, search.cost(index))


def _best_with_modest_chunks(options: list[Tuning]) -> Tuning:
    """The best option, unless one without very large chunks is nearly as good."""
    best = min(options, key=lambda option: option.score)
    modest = [option for option in options if option.chunk_bytes <= _LARGE_CHUNK_BYTES]
    other = min(modest, key=lambda option: option.score, default=best)
    return other if other.score < _WITHIN_ONE_PERCENT * best.score else best


def _require_room(problem: Problem, measured: Survey, room: int) -> None:
    """Refuses early what is sure not to fit. Allocation has the last word."""
    need = measured.total.reduced.item()
    if needs_ready(problem):
        need = measured.received - buffer_bytes(problem.collective)[1]
    if need > room:
        raise HcclError(
            f"it needs {need:,.0f} bytes of scratch space, "
            f"and {problem.system.name} has {room:,} left"
        )


def _series(
    problem: Problem, algorithm: Algorithm, measured: Survey, chunk_bytes: int | None, room: int
) -> Iterator[_Series]:
    """The choices of lanes and waves that have enough QPs. Raises `HcclError` if none has."""
    block = -(-problem.largest_block // measured.parts)
    can_deal = (
        problem.racks >= _DEAL_FROM_RACKS
        and len(problem.blocks.bytes) >= problem.members
        and problem.largest_block <= (chunk_bytes or MAX_CHUNK_BYTES)
    )
    # At worst all that a member receives lands twice over, and is then copied.
    has_room_to_alternate = measured.received < min(room / 4, _MOST_ALTERNATING_BYTES)

    def wqes(lanes: tuple[Lane, ...], dealt: bool, waves: int) -> int:
        return round((1 if dealt else len(lanes) * waves) * measured.wqes)

    def option(lanes: tuple[Lane, ...], dealt: bool, waves: int) -> Tuning:
        share = max(lane.share for lane in lanes)
        expected = estimate(problem, measured, lanes, waves, dealt=dealt)
        may_taper = measured.levels[-1] and waves > 1 and not (dealt or chunk_bytes)
        if may_taper and _fewest_waves(measured, block, share, None) == 1:
            tapered = estimate(problem, measured, lanes, waves, dealt=False, tapered=True)
            last_chunk = tapered.timeline.sizes[-1] * block * share / waves
            if last_chunk >= _SMALLEST_TAPERED_BYTES and not expected.staggered:
                expected = min(expected, tapered, key=lambda each: each.time)
        return Tuning(
            algorithm=algorithm,
            parts=measured.parts,
            lanes=lanes,
            waves=waves,
            dealt=dealt,
            chunk_bytes=block if dealt else math.ceil(block * share / waves),
            wqes=wqes(lanes, dealt, waves),
            uses_all_engines=engines_used(lanes) == problem.system.chip.engines,
            estimate=expected,
            early_waves=expected.early_waves if has_room_to_alternate else 0,
            roundings=max(1, int(measured.levels.sum())) if sums_narrow_floats(problem) else 1,
        )

    qps = problem.system.chip.nic.qps
    shortfall: list[int] = []
    fitted = False
    for lanes in dict.fromkeys(_lane_choices(problem, measured, block)):
        least = _fewest_waves(measured, block, max(lane.share for lane in lanes), chunk_bytes)
        more = [w for w in _WAVES if w > least and w * len(lanes) * measured.wqes <= MAX_WQES]
        sliced = [least] if chunk_bytes or not block else [least, *more]
        # Each wave of each lane must get at least two of the rounds that `deal_blocks` deals out.
        dealt = [w for w in _WAVES if can_deal and 2 * w * len(lanes) <= problem.racks]
        for is_dealt, choices in ((False, sliced), (True, dealt)):
            needed = _qps(problem, measured, lanes, is_dealt)
            if needed > qps:
                shortfall += [needed] if choices else []
                continue
            if choices:
                fitted = True
                yield _Series(
                    least_score=_least_time(problem, measured, lanes) * (1 + _worth_of(lanes)),
                    least_wqes=wqes(lanes, is_dealt, choices[0]),
                    options=_while_promising(map(partial(option, lanes, is_dealt), choices)),
                )
    if not fitted:
        raise HcclError(
            f"it needs {min(shortfall):,} QPs on one NIC, "
            f"and a NIC of {problem.system.name} has {qps:,}"
        )


def _worth_of(lanes: tuple[Lane, ...]) -> float:
    return _WORTH_OF_A_LANE * min(len(lanes), _MANY_LANES)


def _least_time(problem: Problem, measured: Survey, lanes: tuple[Lane, ...]) -> float:
    """No estimate is below this: a launch, the busiest NIC's payload alone, and one hop."""
    costs, payload = costs_of(problem.system), defaultdict[int, float](float)
    for lane in lanes:
        payload[lane.nic] += lane.share * measured.total.local.item()
        payload[lane.bridge] += lane.share * measured.total.remote.item()
    hop = min(costs.hop_in_rack, costs.hop_between_racks) - max(costs.saved_by_sram, 0)
    return costs.launch + max(payload.values()) / costs.link_rate + hop


def _fewest_waves(measured: Survey, block: int, share: float, chunk_bytes: int | None) -> int:
    """For a lane with this share. Staggering can lengthen a wave by half, so its chunks stay well
    below the most that a row of the schedule may hold, and its arrivals within a REDUCE's reach."""
    by_chunk = block * share / min(chunk_bytes or math.inf, MAX_CHUNK_BYTES // 2)
    by_stride = float(measured.steps.reduced.max()) * share / _MOST_ARRIVING_BYTES
    return max(1, math.ceil(by_chunk), math.ceil(by_stride))


def _while_promising(options: Iterator[Tuning]) -> Iterator[Tuning]:
    """Takes ever more waves, until four times as many as the best have brought nothing."""
    best = None
    for option in options:
        yield option
        if best is None or option.score < best.score:
            best = option
        elif option.waves >= 4 * best.waves and option.chunk_bytes <= _LARGE_CHUNK_BYTES:
            return


def _lane_choices(problem: Problem, measured: Survey, block: int) -> Iterator[tuple[Lane, ...]]:
    """Sets of lanes on ever more NICs. `block` is the bytes of a chunk, were there one stripe."""
    system = problem.system
    for lanes in _lanes_by_nics(problem, measured, block):
        packets = block // (len(lanes) * system.mtu)  # a QP should get at least one
        ways = min(system.network.qps_per_connection, packets) if problem.racks > 1 else 1
        yield on_more_qps(lanes, max(1, ways))


def _lanes_by_nics(problem: Problem, measured: Survey, block: int) -> Iterator[tuple[Lane, ...]]:
    system, costs = problem.system, costs_of(problem.system)
    network, total = system.network, measured.total
    # A scale-out NIC takes longer over its last WRITE and over the ACK. But that ACK then hides all
    # of a last reduction, which on a scale-up NIC outlasts it a little.
    handicap = 2 * (costs.hop_between_racks - costs.hop_in_rack)
    handicap -= costs.reduce / 3 * bool(measured.levels[-1])
    uncontended = uncontended_nmcs(problem, measured)
    fabric = fabric_costs(problem)
    for nics, without in _sets_of_nics(network, fabric.damaged, is_empty=not block):
        lanes = make_lanes(
            system,
            nics,
            local=total.local.item(),
            remote=total.remote.item() or float(problem.racks > 1),
            handicap=max(0, handicap) * costs.link_rate,
            without=without,
            bridge_speeds=fabric.bridge_speeds(measured.bridging_members).tolist(),
        )
        is_large = block >= _ALL_ENGINES_FROM_BYTES * nics
        is_large &= nics + len(without) >= network.scale_up_nics
        # Two lanes on a NIC also take twice the QPs and WQEs, which a large group cannot spare.
        if is_large and problem.members <= _ALL_ENGINES_TO_RANKS:
            yield on_all_engines(lanes, system.chip.engines)
        yield lanes
        if uncontended < min(len(lanes), system.chip.engines):
            lanes_on_each = math.ceil(len(lanes) / uncontended)
            yield on_engines(lanes, math.ceil(len(lanes) / lanes_on_each))


def _sets_of_nics(
    network: Network, damaged: frozenset[int], *, is_empty: bool
) -> Iterator[tuple[int, frozenset[int]]]:
    """How many NICs to use, and which to leave out.

    A damaged plane may be left out by all members, or be rerouted for the pairs that lack it.
    """
    for without in dict.fromkeys([damaged, frozenset[int]()]):
        left = [nic for nic in range(network.nics) if nic not in without]
        counts = {1} if is_empty else {1, 2, 4, sum(map(network.is_scale_up, left)), len(left)}
        yield from ((count, without) for count in sorted(counts) if 0 < count <= len(left))


def _qps(problem: Problem, measured: Survey, lanes: tuple[Lane, ...], dealt: bool) -> int:
    """The QPs on the busiest NIC."""
    pairwise = problem.collective.kind in (Kind.ALL_TO_ALL, Kind.ALL_TO_ALL_V)
    used: Counter[int] = Counter()
    for lane in lanes:
        used[lane.nic] += measured.local_peers
        used[lane.bridge] += math.ceil(
            measured.remote_peers * (lane.share if dealt and pairwise else 1)
        )
    return max(used.values())
