"""The switch, the receiving NIC, and the way of an ACK back."""

from rtl.nic.sender import ACK_INTERVAL
from rtl.spec.wire import ACK_BYTES
from rtl.spec.work import Status
from rtl.spec.wqe import RECV_TAKING_OPCODES, REMOTE_WRITE_OPCODES, Opcode
from sim.model._events import Kind, allocate, append, enqueue, fail, schedule
from sim.model._memory import book, has_room, store_bytes, tier_of
from sim.model._sender import keep_reading, packets_of, wire_bytes
from sim.model._tables import NONE, TRAINS_KEPT, WRITE, State, compiled

_BRIEF_SHARE = 16  # trains that queue for less than this part of a full buffer cannot fill it


@compiled
def on_switched(m: State, now: float, row: int, wqe: int, offset: int) -> None:
    """Queues a train at the switch's port to the peer, and then for the memory there."""
    shape, entry, qp = m.shape[0], m.wqes[wqe], m.qps[row]
    plane, peer = m.planes[entry.nic], m.qps[qp.peer]
    source, port = m.ports[qp.port], m.ports[peer.port]
    size = min(entry.length - offset, shape.train_bytes)
    last = offset + size == entry.length
    wire = wire_bytes(m, entry.opcode, size, offset == 0, last)
    # A receiver that memory holds up pauses the switch.
    drained_at = port.write_free_at + port.unwritten * port.write_beat
    start = max(now, port.egress_free_at, drained_at - plane.cable - shape.receive_slack)
    end = port.egress_free_at = start + wire / shape.link_rate
    port.egress_bytes += wire
    port.received_bytes += size
    if (start - now) * shape.link_rate * _BRIEF_SHARE > plane.pause_above:
        source.held_bytes += wire
        source.paused |= source.held_bytes > plane.pause_above
        schedule(m, end, Kind.RELEASED, qp.port).offset = wire

    sent = offset >> shape.mtu_bits
    asked = (sent + packets_of(m, size) - last) // ACK_INTERVAL - sent // ACK_INTERVAL
    if asked:  # ACKs within a message take their share of the way back, and end no WQE
        port.wire_bytes += asked * ACK_BYTES
        source.egress_bytes += asked * ACK_BYTES
        port.wire_free_at = max(port.wire_free_at, now) + asked * ACK_BYTES / shape.link_rate
        source.egress_free_at = (
            max(source.egress_free_at, now) + asked * ACK_BYTES / shape.link_rate
        )

    head_at, whole_at = (
        min(start + shape.mtu / shape.link_rate, end) + plane.cable,
        end + plane.cable,
    )
    if not port.writing and has_room(m, now, port.rank, _tier_written(m, row, wqe), WRITE, size):
        _write(m, now, head_at, whole_at, row, wqe, offset)  # early, which saves an event
        return
    index = allocate(m, max(head_at, port.write_free_at), Kind.WRITE, row)
    event = m.events[index]
    event.wqe, event.offset, event.whole_at = wqe, offset, whole_at
    port.unwritten += size
    if not port.writing:
        enqueue(m, index)
    elif port.writes == NONE:
        port.writes = index
    else:
        m.events[port.writes_last].link = index
    port.writing, port.writes_last = True, index


@compiled
def _tier_written(m: State, row: int, wqe: int) -> int:
    """For a SEND that is early, or behind others, this is a guess."""
    if m.wqes[wqe].opcode in REMOTE_WRITE_OPCODES:
        return tier_of(m, m.wqes[wqe].target)
    receive = m.qps[m.qps[row].peer].receive
    return tier_of(m, m.wqes[wqe].source if receive == NONE else m.wqes[receive].target)


@compiled
def _write(
    m: State, now: float, head_at: float, whole_at: float, row: int, wqe: int, offset: int
) -> int:
    """Writes a train, whose first and last packets arrive at those times. Gives its size."""
    shape, peer, length = m.shape[0], m.qps[row].peer, m.wqes[wqe].length
    port, size = m.ports[m.qps[peer].port], min(length - offset, shape.train_bytes)
    tier, tail = _tier_written(m, row, wqe), size - (packets_of(m, size) - 1) * shape.mtu
    beat = port.write_beat = book(m, now, port.rank, tier, WRITE, size) / shape.nic_width
    port.write_free_at = max(max(port.write_free_at, head_at) + size * beat, whole_at + tail * beat)
    latency = m.tiers[tier].latency if size else 0.0
    latency += (m.costs[0].beat - 1) * min(size, shape.mtu) / shape.nic_width
    port.landed_at = max(port.landed_at, port.write_free_at + latency)
    if offset + size == length:
        schedule(m, port.landed_at, Kind.LANDED, peer).wqe = wqe
    return size


@compiled
def on_write(m: State, now: float, row: int, wqe: int, offset: int, whole_at: float) -> None:
    port = m.ports[m.qps[m.qps[row].peer].port]
    port.unwritten -= _write(m, now, now, whole_at, row, wqe, offset)
    index = port.writes
    port.writing = index != NONE
    if index != NONE:
        event = m.events[index]
        port.writes, event.time = event.link, max(event.time, port.write_free_at)
        enqueue(m, index)


@compiled
def on_released(m: State, now: float, index: int, size: int) -> None:
    port, plane = m.ports[index], m.planes[index % m.shape[0].nics]
    port.held_bytes -= size
    if port.paused and port.held_bytes <= plane.resume_below:
        port.paused = False
        port.wire_free_at = max(port.wire_free_at, now + plane.cable)
        keep_reading(m, now, index)


@compiled
def on_landed(m: State, now: float, row: int, wqe: int) -> None:
    """Delivers messages in order, until one finds no RECV. For a retry, `wqe` is NONE."""
    qp = m.qps[row]
    if wqe == NONE:
        qp.retrying = False
    else:
        held_up = qp.inbox != NONE
        qp.inbox, qp.inbox_last = append(m.links, qp.inbox, qp.inbox_last, wqe)
        if held_up:
            return
    while qp.inbox != NONE:
        wqe = qp.inbox
        entry = m.wqes[wqe]
        target = entry.target
        if entry.opcode in RECV_TAKING_OPCODES:
            receive = qp.receive
            if receive == NONE:
                qp.refused_at = now
                return
            if entry.opcode == Opcode.SEND:
                target = m.wqes[receive].target
                if entry.length > m.wqes[receive].length:
                    fail(m, Status.LOCAL_LENGTH_ERROR, receive)
            qp.receive = m.links[receive]
            schedule(m, now + m.costs[0].receive, Kind.COMPLETED, receive)
        qp.inbox = m.links[wqe]
        rank, origin = m.ports[qp.port].rank, m.ports[m.qps[qp.peer].port].rank
        store_bytes(m, now, rank, target, entry.length, origin, entry.source)
        sent = _send_ack(m, now, qp.port)
        schedule(m, sent + m.planes[entry.nic].cable, Kind.ACK_SWITCHED, qp.peer).wqe = wqe


@compiled
def _send_ack(m: State, now: float, index: int) -> float:
    """An ACK waits only for the packet that is on the wire. Gives when it has left."""
    shape, port = m.shape[0], m.ports[index]
    duration, wait = ACK_BYTES / shape.link_rate, 0.0
    packet_time = (shape.mtu + 2 * ACK_BYTES) / shape.link_rate
    for number in range(port.read - 1, port.oldest - 1, -1):
        train = m.trains[index, number % TRAINS_KEPT]
        if train.start <= now:
            left = max(train.end - now, 0.0)
            wait = left - int(left / packet_time) * packet_time
            break
    port.wire_bytes += ACK_BYTES
    port.wire_free_at = max(port.wire_free_at, now) + duration
    return now + wait + duration


@compiled
def on_ack_switched(m: State, now: float, row: int, wqe: int) -> None:
    port = m.ports[m.qps[row].port]
    port.egress_free_at = max(now, port.egress_free_at) + ACK_BYTES / m.shape[0].link_rate
    port.egress_bytes += ACK_BYTES
    arrival = port.egress_free_at + m.planes[m.wqes[wqe].nic].cable
    schedule(m, arrival + m.costs[0].acknowledge, Kind.COMPLETED, wqe)
