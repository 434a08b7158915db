"""The NMC, which does one REDUCE at a time.

A REDUCE of n operands takes n - 1 passes over each piece of its data. The first pass reads operands
0 and 1, each later one reads one more, and the last writes the result.
"""

from typing import Any

from rtl.nmc._tiler import TILE_BEATS
from rtl.spec.wqe import DType, ReduceOp
from sim.model._events import Kind, append_wqe, schedule
from sim.model._memory import book, throttle, tier_of
from sim.model._records import NONE, compiled
from sim.model._tables import NMC_READER, NMC_TILE_READER, NMC_WRITER, READ, WRITE, State

_BURST_BYTES = 4096  # the NMC buffers a whole burst before it writes


@compiled
def start_reduce(m: State, time: float, wqe: int) -> None:
    index = m.subgraphs[m.subgraph_of[wqe]].engine
    engine = m.engines[index]
    if engine.reduce_first == NONE:
        schedule(m, max(time, engine.nmc_free_at), Kind.REDUCE, index)
    engine.reduce_first, engine.reduce_last = append_wqe(
        m, engine.reduce_first, engine.reduce_last, wqe
    )


@compiled
def _operands(entry: Any) -> int:
    return 1 if entry.op == ReduceOp.COPY else max(entry.count, 2)


@compiled
def _cycles_a_beat(entry: Any) -> int:
    """A sum of halves that is kept in fp32 needs the adders twice for each beat."""
    is_half = entry.dtype == DType.BF16 or entry.dtype == DType.FP16
    return 2 if is_half and entry.op == ReduceOp.SUM and entry.count > 2 else 1


@compiled
def _tier_of_operand(m: State, entry: Any, number: int) -> int:
    """The first two operands commute, and are read together, so `source` is never operand 0."""
    place = min(max(entry.place, 1), _operands(entry) - 1)
    if number == place:
        return tier_of(m, entry.source)
    return tier_of(m, entry.operand + (number - (number > place)) * entry.value)


@compiled
def _pass_cycles(m: State, entry: Any, beats: int) -> float:
    """Over one tile, if another pass follows. That must wait for this one's first result."""
    return max(beats * _cycles_a_beat(entry), m.costs[0].operand)


@compiled
def _latency(m: State, entry: Any) -> float:
    """What a REDUCE takes beyond its passes."""
    costs, operands, width = m.costs[0], _operands(entry), m.config[0].nmc_width
    if not entry.length:
        return costs.reduce
    # All operands are asked for at once, so the passes before an operand's own hide its latency.
    reading, each_pass = 0.0, _pass_cycles(m, entry, min(-(-entry.length // width), TILE_BEATS))
    for number in range(operands):
        latency = m.tiers[_tier_of_operand(m, entry, number)].latency
        reading = max(reading, latency - max(number - 1, 0) * each_pass)
    writing = m.tiers[tier_of(m, entry.target)].latency + min(entry.length, _BURST_BYTES) / width
    return costs.reduce + (costs.accumulate if operands > 2 else 0.0) + reading + writing


@compiled
def _read_start(m: State, now: float, index: int, entry: Any, size: int) -> float:
    """`throttle` for one pass. Answers come in order, so the farthest tier paces every pass."""
    operands, own, others = (
        _operands(entry),
        tier_of(m, entry.source),
        _tier_of_operand(m, entry, 0),
    )
    kind = NMC_TILE_READER if operands > 2 else NMC_READER
    if m.tiers[others].latency >= m.tiers[own].latency:
        return throttle(m, now, kind, index, others, size)
    depth = m.depths[kind, own]
    if operands > 2 and depth.may_stall:
        # Only one read of each tile is far. So a round trip serves every tile whose far read has
        # room, and the near reads that had none follow at the pace of the lanes.
        tile = (operands - 1) * min(max(entry.length, 1), TILE_BEATS * depth.width)
        served = -(-depth.bytes // tile) * tile
        following = (served - depth.bytes) / depth.width * _cycles_a_beat(entry)
        size = int(size * min((1 + following / depth.round_trip) * depth.bytes / served, 1.0))
    return throttle(m, now, kind, index, own, size)


@compiled
def on_reduce(m: State, now: float, index: int) -> None:
    """Does a time slice of the oldest reduction, which is one pass over one piece.

    The NMC is a pipeline, so the next reduction starts right behind the last beat of this one. The
    latencies of reading and writing delay only the completion.
    """
    config, engine = m.config[0], m.engines[index]
    wqe, rank = engine.reduce_first, index // config.engines
    entry = m.wqes[wqe]
    operands, pace = _operands(entry), _cycles_a_beat(entry)
    piece = max(int(config.time_slice) // pace, 1) * config.nmc_width
    size = min(entry.length - engine.reduced_bytes, piece)
    cycles = float(-(-size // config.nmc_width) * pace)
    number = min(engine.passes + 1, operands - 1)  # the operand that this pass brings in
    if size and number < operands - 1 and engine.reduced_bytes + size == entry.length:
        last_tile = (entry.length - 1) // config.nmc_width % TILE_BEATS + 1
        cycles += _pass_cycles(m, entry, last_tile) - last_tile * pace

    slowed = book(m, now, rank, _tier_of_operand(m, entry, number), READ, size)
    if number == 1:
        slowed = max(slowed, book(m, now, rank, _tier_of_operand(m, entry, 0), READ, size))
    start = _read_start(m, now, index, entry, size)
    engine.passes += 1
    if number == operands - 1:
        target = tier_of(m, entry.target)
        slowed = max(slowed, book(m, now, rank, target, WRITE, size))
        start = throttle(m, start, NMC_WRITER, index, target, size)
        engine.reduced_bytes += size
        engine.passes = 0
    engine.nmc_busy += cycles
    engine.nmc_free_at = max(now + cycles * slowed, start + cycles)

    if engine.reduced_bytes == entry.length and not engine.passes:
        engine.reduce_first, engine.reduced_bytes = m.behind[wqe], 0
        schedule(m, engine.nmc_free_at + _latency(m, entry), Kind.STORED, wqe)
    if engine.reduce_first != NONE:
        schedule(m, engine.nmc_free_at, Kind.REDUCE, index)
