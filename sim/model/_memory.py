"""Memory: the bandwidth that ports share, and the values of the words that WAITs depend on."""

from rtl.spec.wqe import FLAG_BYTES, LAUNCH_FLAG_BYTES, Compare, Mode
from sim.model._events import Kind, schedule
from sim.model._records import NONE, compiled, compiled_apart
from sim.model._tables import HBM, READ, SRAM, State

SIGNAL = int(Mode.SIGNAL)
DATA = -1
"""The value of a word that was overwritten by data, which the model does not have."""
_UNCONTENDED_SHARE = 0.25  # of a time slice, where a backlog of a whole one begins to slow ports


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

    A port books what it can move in one time slice, and comes back when it has moved that. While
    the memory serves all ports' bookings within a slice, none is slowed. If it needs 1.5 slices,
    each port moves at its width divided by 1.5, as it would under a round-robin arbiter.
    """
    channel = m.channels[rank, tier, direction if m.tiers[tier].duplex else READ]
    channel.free_at = max(channel.free_at, now) + size / m.tiers[tier].rate
    channel.bytes += size
    return max(1.0, (channel.free_at - now) / m.config[0].time_slice)


@compiled
def is_uncontended(m: State, now: float, rank: int, tier: int, direction: int, size: int) -> bool:
    """Whether a booking now would leave the memory far from slowing anything."""
    channel = m.channels[rank, tier, direction if m.tiers[tier].duplex else READ]
    backlog = max(channel.free_at - now, 0.0) + size / m.tiers[tier].rate
    return backlog < _UNCONTENDED_SHARE * m.config[0].time_slice


@compiled
def throttle(m: State, now: float, kind: int, row: int, tier: int, size: int) -> float:
    """When a port can start on `size` bytes, if it is then to move them at its full width.

    A port has only so much outstanding. If that does not cover the memory's latency, it moves one
    batch of that size in each round trip, and stands idle for the rest of it.
    """
    depth = m.depths[kind, tier]
    if not depth.may_stall:
        return now
    batch = m.batches[kind, row]
    if now >= batch.started_at + batch.round_trip:
        batch.started_at, batch.bytes, batch.round_trip = now, 0, 0.0
    if batch.bytes + size > depth.bytes:  # so one flag can cost a batch a whole packet
        batch.bytes += -batch.bytes % depth.burst_bytes
    if batch.bytes < depth.bytes:
        batch.round_trip = max(batch.round_trip, depth.round_trip)
    batch.bytes += size
    while batch.bytes > depth.bytes:
        batch.started_at += batch.round_trip
        batch.round_trip = depth.round_trip
        batch.bytes -= depth.bytes
    return max(now, batch.started_at + (batch.bytes - size) / depth.width)


@compiled
def _first_word_from(m: State, address: int) -> int:
    """The place of the first followed word at or above `address`."""
    low, high = 0, len(m.addresses)
    if high == 0 or address > m.addresses[high - 1]:
        return high
    guess = m.guesses[address >> 2 & len(m.guesses) - 1]
    if m.addresses[guess] == address:
        return guess
    while low < high:
        middle = (low + high) >> 1
        if m.addresses[middle] < address:
            low = middle + 1
        else:
            high = middle
    return low


@compiled
def word_at(m: State, rank: int, address: int) -> int:
    """The value of a word, which must be a followed one."""
    return m.words[rank, _first_word_from(m, address)].value


@compiled
def word_of_flag(flag: int, number: int) -> int:
    """The address of the word that the launch of this number uses, in a launch flag."""
    return flag if number & 1 else flag + FLAG_BYTES


@compiled
def place_of_flag(m: State, flag: int, number: int) -> int:
    return _first_word_from(m, word_of_flag(flag, number))


@compiled
def _holds(m: State, wqe: int, value: int) -> bool:
    """Whether `value` satisfies a WAIT that compares."""
    compare, wanted = m.wqes[wqe].compare, m.wqes[wqe].value
    if value == DATA:
        return True
    if compare == Compare.EQ or compare == Compare.NE:
        return (value == wanted) == (compare == Compare.EQ)
    return (value >= wanted) == (compare == Compare.GE)


@compiled
def _missing_word(m: State, rank: int, wqe: int) -> tuple[int, float]:
    """The place of a word that must change before a WAIT can end; or NONE, and since when."""
    entry = m.wqes[wqe]
    if not entry.mode:
        index = _first_word_from(m, entry.source)
        word = m.words[rank, index]
        return NONE if _holds(m, wqe, word.value) else index, word.changed_at + 0.0
    # Flags tend to rise in order, so to watch the last that is missing saves most looks.
    number, changed_at = m.ranks[rank].number, 0.0
    first = word_of_flag(entry.source, number)
    index = _first_word_from(m, first + (entry.count - 1) * LAUNCH_FLAG_BYTES)
    while index >= 0 and m.addresses[index] >= first:
        if (m.addresses[index] - first) % LAUNCH_FLAG_BYTES == 0:
            word = m.words[rank, index]
            if word.value != number and word.value != DATA:
                return index, 0.0
            changed_at = max(changed_at, word.changed_at)
        index -= 1
    return NONE, changed_at


@compiled
def _poll_beats(m: State, wqe: int) -> int:
    return m.wqes[wqe].count if m.wqes[wqe].mode else 1


@compiled
def _answer(m: State, changed_at: float, wqe: int) -> None:
    """Completes a WAIT by the first poll after `changed_at`, which is half a period on average."""
    subgraph, beats = m.subgraphs[m.subgraph_of[wqe]], _poll_beats(m, wqe)
    engine = m.engines[subgraph.engine]
    period = m.tiers[tier_of(m, m.wqes[wqe].source)].latency + m.costs[0].poll + beats - 1
    period = max(period, engine.poll_beats)  # the polls of all its WAITs take turns at one port
    engine.poll_beats -= beats
    first_poll_at = subgraph.first_poll_at
    asked = first_poll_at if changed_at <= first_poll_at else changed_at + period / 2
    # The poll's data shares that port with fetches of WQEs, and comes behind any that is under way.
    answered = max(asked + period, engine.read_free_at + beats - 1)
    schedule(m, answered, Kind.COMPLETED, wqe)


@compiled_apart
def _watch(m: State, now: float, rank: int, wqe: int) -> None:
    """Answers a WAIT, or else leaves it with one of the words that it still waits for."""
    index, changed_at = _missing_word(m, rank, wqe)
    if index == NONE:
        _answer(m, max(now, changed_at), wqe)
    else:
        word = m.words[rank, index]
        m.behind[wqe], word.waiter = word.waiter, wqe


@compiled
def start_wait(m: State, time: float, wqe: int) -> None:
    subgraph = m.subgraphs[m.subgraph_of[wqe]]
    subgraph.first_poll_at = time
    m.engines[subgraph.engine].poll_beats += _poll_beats(m, wqe)
    _watch(m, time, subgraph.rank, wqe)


@compiled
def change_word(m: State, now: float, rank: int, index: int, value: int) -> None:
    """Gives a word a new value, and answers the WAITs that it satisfies."""
    word = m.words[rank, index]
    wqe = word.waiter
    word.value, word.waiter = value, NONE
    word.changed_at = now if m.config[0].round_packets else 0.0
    while wqe != NONE:
        following = m.behind[wqe]
        _watch(m, now, rank, wqe)
        wqe = following


@compiled
def store_word(m: State, now: float, rank: int, address: int, value: int) -> None:
    change_word(m, now, rank, _first_word_from(m, address), value)


@compiled
def raise_flag(m: State, now: float, rank: int, flag: int, number: int) -> None:
    store_word(m, now, rank, word_of_flag(flag, number), number)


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
        change_word(m, now, rank, index, value)
        index += 1
