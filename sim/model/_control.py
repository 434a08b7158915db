"""The control block, whose streams hand subgraphs to the engines and tasks to the grid."""

from typing import Any

from rtl.spec.firmware import Hold
from sim.model._events import Kind, schedule
from sim.model._firmware import accept, retire
from sim.model._launches import end_launch, start_stream
from sim.model._records import NONE, compiled
from sim.model._tables import State, Stop

# These are exact, as they decide which of the streams that one packet releases gets the grid first.
_ENTRY_CYCLES = 4  # for a stream to take one entry of a packet
_AWAIT_LEAD_CYCLES = (
    2  # by which it passes an AWAIT before the awaited stream takes its next header
)


@compiled
def _wake(m: State, time: float, row: int) -> None:
    m.streams[row].stop = Stop.DUE.value
    schedule(m, time, Kind.OFFER, row)


@compiled
def _wake_all(m: State, time: float, rank: int, stop: Stop) -> None:
    """Has each of a rank's streams that `stop` holds look again."""
    streams = m.config[0].streams
    for row in range(rank * streams, (rank + 1) * streams):
        if m.streams[row].stop == stop:
            _wake(m, time, row)


@compiled
def _start_others(m: State, main: int) -> None:
    """The packets of all streams come through one memory port, in the order of their STARTs."""
    stream, config = m.streams[main], m.config[0]
    latency = m.costs[0].start + m.tiers[config.code_tier].latency
    port_free_at = stream.free_at + stream.first_beats
    stream.free_at += m.costs[0].packet
    for row in range(main + 1, main + config.streams):
        other = m.streams[row]
        if other.first_packet != other.end_packet:
            stream.free_at += _ENTRY_CYCLES
            read_at = max(stream.free_at + latency, port_free_at)
            port_free_at = read_at + other.first_beats
            start_stream(m, read_at, row)


@compiled
def _open(m: State, row: int) -> None:
    """Takes a packet's header, and any STARTs."""
    stream = m.streams[row]
    packet = m.packets[stream.packet]
    stream.is_open, stream.has_task_left = True, packet.task != NONE
    stream.next_await, stream.next_subgraph = packet.first_await, packet.first_subgraph
    if stream.packet == stream.first_packet and row % m.config[0].streams == 0:
        _start_others(m, row)
    else:
        stream.free_at += m.costs[0].packet
    packet.started_at = stream.free_at


@compiled
def _take_entries(m: State, now: float, stream: Any) -> Stop:
    """Takes as many of the open packet's entries as it can, and gives what stops it."""
    packet, costs = m.packets[stream.packet], m.costs[0]
    while stream.next_await != packet.end_await:
        row = m.awaits[stream.next_await]
        awaited = m.packets[row]
        if m.streams[awaited.stream].packet <= row:
            return Stop.SEMAPHORE
        passed_at = awaited.ended_at + costs.packet - _AWAIT_LEAD_CYCLES
        stream.free_at = max(stream.free_at + _ENTRY_CYCLES, passed_at)
        stream.next_await += 1
        packet.started_at = stream.free_at
    if stream.has_task_left:
        stream.has_task_left = False
        stream.running += 1
        stream.free_at += _ENTRY_CYCLES
        stream.offers_task, stream.offered_at = True, stream.free_at + costs.task
        schedule(m, stream.offered_at, Kind.TASK_GIVEN, stream.rank)
    while stream.next_subgraph != packet.end_subgraph:
        s = m.subgraphs[stream.next_subgraph]
        engine = m.engines[s.engine]
        if not engine.slots or engine.credits < s.window:
            s.held = Hold.ADMISSION.value
            return Stop.ADMISSION
        stream.free_at += _ENTRY_CYCLES
        accept(m, now, stream.free_at, stream.next_subgraph)
        stream.next_subgraph += 1
        stream.running += 1
    return Stop.BARRIER


@compiled
def on_offer(m: State, now: float, row: int) -> None:
    """Takes a stream as far as semaphores, slots, credits and the end of its packet allow."""
    stream = m.streams[row]
    rank = m.ranks[stream.rank]
    stream.free_at = max(stream.free_at, now)
    while stream.packet != stream.end_packet:
        if not stream.is_open:
            _open(m, row)
        stop = _take_entries(m, now, stream)
        if stop != Stop.BARRIER or stream.running:
            stream.stop = stop.value
            return
        stream.free_at = max(stream.free_at, rank.numbered_at)
        if stream.free_at >= now + 1:  # it has run ahead of the others, with no work to wait for
            _wake(m, stream.free_at, row)
            return
        m.packets[stream.packet].ended_at = stream.free_at
        stream.packet += 1
        stream.is_open, stream.stop = False, Stop.DUE.value
        _wake_all(m, stream.free_at, stream.rank, Stop.SEMAPHORE)
    stream.stop = Stop.IDLE.value
    rank.ended_at = max(rank.ended_at, stream.free_at)
    rank.running -= 1
    if not rank.running:
        end_launch(m, stream.rank)


@compiled
def on_finished(m: State, now: float, index: int) -> int:
    """Gives the subgraph's own stream, which is to look at its next entry at once."""
    retire(m, index)
    stream = m.streams[m.subgraphs[index].stream]
    stream.running -= 1
    stream.stop = Stop.DUE.value
    _wake_all(m, now, stream.rank, Stop.ADMISSION)
    return m.subgraphs[index].stream


@compiled
def on_task_ended(m: State, now: float, row: int) -> None:
    stream = m.streams[row]
    stream.running -= 1
    if stream.stop == Stop.BARRIER and not stream.running:
        _wake(m, now + m.costs[0].task_done, row)
