"""Memory: the bandwidth that ports share, and the values of the words that WAITs depend on."""

from rtl.spec.wqe import FLAG_BYTES, Compare
from sim.model._events import Kind, schedule
from sim.model._tables import HBM, NONE, READ, SRAM, State, compiled

DATA = -1
"""The value of a word that was overwritten by data, which the model does not have."""


@compiled
def tier_of(m: State, address: int) -> int:
    return SRAM if m.tiers[SRAM].base <= address < m.tiers[SRAM].end else HBM


@compiled
def is_mapped(m: State, address: int, length: int) -> bool:
    tier = m.tiers[tier_of(m, address)]
    return length == 0 or tier.base <= address <= tier.end - length


@compiled
def book(m: State, now: float, rank: int, tier: int, direction: int, size: int) -> float:
    """Takes bandwidth, and gives the factor by which contention slows the port meanwhile.

    A port books a quantum's worth at a time. Once a round of all ports' bookings takes longer
    than that, each moves at the same share of its width, as under a round-robin arbiter.
    """
    channel = m.channels[rank, tier, direction if m.tiers[tier].duplex else READ]
    channel.free_at = max(channel.free_at, now) + size / m.tiers[tier].rate
    channel.bytes += size
    return max(1.0, (channel.free_at - now) / m.shape[0].quantum)


@compiled
def has_room(m: State, now: float, rank: int, tier: int, direction: int, size: int) -> bool:
    """Whether a booking now would leave the memory far from slowing anything."""
    channel = m.channels[rank, tier, direction if m.tiers[tier].duplex else READ]
    return max(channel.free_at - now, 0.0) + size / m.tiers[tier].rate < m.shape[0].quantum / 4


@compiled
def _first_word_from(m: State, address: int) -> int:
    low, high = 0, len(m.addresses)
    if high == 0 or address > m.addresses[high - 1]:
        return high
    while low < high:
        middle = (low + high) >> 1
        if m.addresses[middle] < address:
            low = middle + 1
        else:
            high = middle
    return low


@compiled
def _holds(m: State, wqe: int, value: int) -> bool:
    compare, wanted = m.wqes[wqe].compare, m.wqes[wqe].value
    if value == DATA:
        return True
    if compare == Compare.EQ or compare == Compare.NE:
        return (value == wanted) == (compare == Compare.EQ)
    return (value >= wanted) == (compare == Compare.GE)


@compiled
def _answer(m: State, changed_at: float, wqe: int) -> None:
    """Completes a WAIT by the first poll after `changed_at`, which is half a period on average."""
    subgraph = m.subgraphs[m.owners[wqe]]
    period = m.tiers[tier_of(m, m.wqes[wqe].source)].latency + m.costs[0].poll
    asked = subgraph.polled_at if changed_at <= subgraph.polled_at else changed_at + period / 2
    answered = max(asked + period, m.engines[subgraph.engine].read_free_at)
    schedule(m, answered, Kind.COMPLETED, wqe)


@compiled
def start_wait(m: State, time: float, wqe: int) -> None:
    subgraph = m.subgraphs[m.owners[wqe]]
    subgraph.polled_at = time
    word = m.words[subgraph.rank, _first_word_from(m, m.wqes[wqe].source)]
    if _holds(m, wqe, word.value):
        _answer(m, time, wqe)
    else:
        m.links[wqe], word.waiter = word.waiter, wqe


@compiled
def _change(m: State, now: float, rank: int, index: int, value: int) -> None:
    word = m.words[rank, index]
    wqe = word.waiter
    word.value, word.waiter = value, NONE
    while wqe != NONE:
        following = m.links[wqe]
        if _holds(m, wqe, value):
            _answer(m, now, wqe)
        else:
            m.links[wqe], word.waiter = word.waiter, wqe
        wqe = following


@compiled
def store_word(m: State, now: float, rank: int, address: int, value: int) -> None:
    _change(m, now, rank, _first_word_from(m, address), value)


@compiled
def store_bytes(
    m: State, now: float, rank: int, target: int, length: int, origin: int, source: int
) -> None:
    """Copies the followed words from `source` at rank `origin`; or stores data, if that is NONE."""
    index, count = _first_word_from(m, target), len(m.addresses)
    while index < count and m.addresses[index] + FLAG_BYTES <= target + length:
        address, value = source + m.addresses[index] - target, DATA
        found = _first_word_from(m, address)
        if origin != NONE and found < count and m.addresses[found] == address:
            value = m.words[origin, found].value
        _change(m, now, rank, index, value)
        index += 1
