"""Launch after launch: when a rank starts one, and what the launch's number changes."""

from rtl.spec.wqe import FLAG_BYTES, Mode
from sim.model._events import Kind, schedule
from sim.model._memory import tier_of, word_at
from sim.model._records import compiled
from sim.model._tables import State, Stop

_WORD_MASK = (1 << 8 * FLAG_BYTES) - 1
_SOURCE, _OPERAND = int(Mode.ALTERNATE_SOURCE), int(Mode.ALTERNATE_OPERAND)
_TARGET = int(Mode.ALTERNATE_TARGET)


@compiled
def start_stream(m: State, time: float, row: int) -> None:
    """`time` is when its first packet has been read."""
    stream = m.streams[row]
    stream.free_at, stream.stop = time, Stop.DUE.value
    m.ranks[stream.rank].running += 1
    schedule(m, time, Kind.OFFER, row)


@compiled
def start_launch(m: State, idle_from: float, row: int) -> None:
    """After the rank's delay, its control block reads the first packet and the launch counter."""
    rank, config, costs = m.ranks[row], m.config[0], m.costs[0]
    main = m.streams[row * config.streams]
    for each in range(row * config.streams, (row + 1) * config.streams):
        m.streams[each].packet = m.streams[each].first_packet  # which clears its semaphore
    read_at = idle_from + m.delays[rank.launches, row]
    read_at += costs.launch + m.tiers[config.code_tier].latency
    if config.has_counter and main.first_packet != main.end_packet:
        rank.numbered_at = read_at + costs.counter + m.tiers[tier_of(m, config.counter)].latency
        if main.first_read:
            rank.numbered_at = read_at + main.first_read
        odd, even = word_at(m, row, config.counter), word_at(m, row, config.counter + FLAG_BYTES)
        last = odd if odd == (even + 1) & _WORD_MASK else even
        rank.number = (last + 1) & _WORD_MASK
    start_stream(m, read_at, row * config.streams)


@compiled
def end_launch(m: State, row: int) -> None:
    rank = m.ranks[row]
    interrupt_at = rank.ended_at + m.costs[0].interrupt
    m.interrupts[rank.launches, row] = interrupt_at
    rank.launches += 1
    if rank.launches < len(m.delays):
        start_launch(m, interrupt_at, row)


@compiled
def number_of(m: State, wqe: int) -> int:
    """The number of the launch that a WQE is in flight for."""
    return m.ranks[m.subgraphs[m.subgraph_of[wqe]].rank].number


@compiled
def _shift(m: State, wqe: int, mode: int) -> int:
    entry = m.wqes[wqe]
    return entry.alternate if entry.mode & mode and not number_of(m, wqe) & 1 else 0


@compiled
def source_of(m: State, wqe: int) -> int:
    return m.wqes[wqe].source + _shift(m, wqe, _SOURCE)


@compiled
def operand_of(m: State, wqe: int) -> int:
    return m.wqes[wqe].operand + _shift(m, wqe, _OPERAND)


@compiled
def target_of(m: State, wqe: int) -> int:
    return m.wqes[wqe].target + _shift(m, wqe, _TARGET)
