"""The control block, whose streams hand subgraphs to the engines and tasks to the grid."""

from typing import Any

from rtl.spec.firmware import Hold
from sim.model._events import Kind, schedule
from sim.model._firmware import accept, retire
from sim.model._launches import end_launch, start_stream
from sim.model._records import NONE, compiled, compiled_apart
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
    """Each START takes an entry's time. `_first_reads` has found when the packets then come."""
    stream = m.streams[main]
    opened_at = stream.free_at
    for row in range(main + 1, main + m.config[0].streams):
        other = m.streams[row]
        if other.first_packet != other.end_packet:
            stream.free_at += _ENTRY_CYCLES
            start_stream(m, opened_at + other.first_read, row)


@compiled
def _open(m: State, row: int) -> None:
    """Takes a packet's header, and any STARTs."""
    stream = m.streams[row]
    packet = m.packets[stream.packet]
    stream.is_open, stream.has_task_left = True, packet.task != NONE
    stream.next_await, stream.next_subgraph = packet.first_await, packet.first_subgraph
    if stream.packet == stream.first_packet and row % m.config[0].streams == 0:
        _start_others(m, row)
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
        if not stream.offers_subgraph:
            stream.free_at += _ENTRY_CYCLES
        # An engine takes one offer at a time, so streams that share it must take turns.
        due_at = stream.free_at if stream.free_at >= now + 1 else engine.offer_free_at
        stream.offers_subgraph = m.config[0].streams > 1 and due_at >= now + 1
        if stream.offers_subgraph:
            stream.free_at = due_at
            return Stop.DUE
        accept(m, now, stream.free_at, stream.next_subgraph)
        stream.next_subgraph += 1
        stream.running += 1
    return Stop.BARRIER


@compiled_apart
def on_offer(m: State, now: float, row: int) -> None:
    """Takes a stream as far as semaphores, slots, credits and the end of its packet allow."""
    stream = m.streams[row]
    rank = m.ranks[stream.rank]
    stream.free_at = max(stream.free_at, now)
    while stream.packet != stream.end_packet:
        if not stream.is_open:
            _open(m, row)
        stop = _take_entries(m, now, stream)
        if stop == Stop.BARRIER and not stream.running:
            stream.free_at = max(stream.free_at, rank.numbered_at)
            # With no work to wait for, it may have run ahead of the other streams.
            stop = Stop.DUE if stream.free_at >= now + 1 else Stop.IDLE
        if stop == Stop.DUE:
            schedule(m, stream.free_at, Kind.OFFER, row)
        if stop != Stop.IDLE:
            stream.stop = stop.value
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
    """Gives the subgraph's own stream if that is to look at its next entry at once, or NONE."""
    retire(m, index)
    stream = m.streams[m.subgraphs[index].stream]
    stream.running -= 1
    was_due, stream.stop = stream.stop == Stop.DUE, Stop.DUE.value
    _wake_all(m, now, stream.rank, Stop.ADMISSION)
    return NONE if was_due else m.subgraphs[index].stream


@compiled
def on_task_ended(m: State, now: float, row: int) -> None:
    stream = m.streams[row]
    stream.running -= 1
    if stream.stop == Stop.BARRIER and not stream.running:
        _wake(m, now + m.costs[0].task_done, row)
