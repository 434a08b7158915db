"""The switch, the receiving NIC, and the way of an ACK back.

A message of one train meets these events, of which the two in brackets are left out when nothing
holds it up. `_sender` has the first two.

    DOORBELL -> READ -> SWITCHED -> [WRITE] -> LANDED -> ACK_SWITCHED -> COMPLETED
                            '-> [RELEASED]

Each link and memory port serves trains in the order in which they come. So one number, the time at
which it is next free, stands for its whole queue.
"""

from rtl.nic.sender import ACK_INTERVAL
from rtl.spec.wire import ACK_BYTES
from rtl.spec.work import Status
from rtl.spec.wqe import RECV_TAKING_OPCODES, REMOTE_WRITE_OPCODES, Opcode
from sim.model._events import Kind, allocate, append_wqe, enqueue, fail, schedule
from sim.model._launches import source_of, target_of
from sim.model._memory import (
    SIGNAL,
    book,
    is_uncontended,
    raise_flag,
    store_bytes,
    throttle,
    tier_of,
)
from sim.model._records import NONE, compiled
from sim.model._sender import is_last_train, keep_reading, packets_of, train_length, wire_bytes
from sim.model._tables import FLAG_TRAIN, NIC_WRITER, WRITE, State, train_row

_SHORT_QUEUE_SHARE = 16
"""A train that queues behind less than one part in this many of PFC's threshold cannot help to
reach that threshold. It is not counted against its port, which saves a RELEASED event."""


@compiled
def on_switched(m: State, now: float, qp_row: int, wqe: int, offset: int) -> None:
    """Queues a train at the switch's port to the receiver, and then for the memory there."""
    config, entry, qp = m.config[0], m.wqes[wqe], m.qps[qp_row]
    plane = m.planes[entry.nic]
    sender, receiver = m.ports[qp.port], m.ports[m.qps[qp.peer].port]
    size = train_length(m, wqe, offset)
    wire = wire_bytes(m, wqe, offset, size)

    # A NIC whose memory falls behind pauses the switch. So the train may not arrive more than a
    # receive buffer ahead of the time at which all that came before it has been written.
    drained_at = receiver.write_free_at + receiver.unwritten_bytes * receiver.write_cycles_per_byte
    unpaused_at = drained_at - plane.cable_delay - config.rx_buffer_cycles
    start = max(now, receiver.egress_free_at, unpaused_at)
    end = receiver.egress_free_at = start + wire / config.link_rate
    receiver.egress_bytes += wire
    receiver.received_bytes += size

    # Until `end` the train takes room in the switch, which pauses a sender that takes too much.
    queue_bytes = (start - now) * config.link_rate
    if queue_bytes * _SHORT_QUEUE_SHARE > plane.pause_above:
        sender.ingress_bytes += wire
        plane.peak_ingress_bytes = max(plane.peak_ingress_bytes, sender.ingress_bytes)
        sender.paused |= sender.ingress_bytes > plane.pause_above
        schedule(m, end, Kind.RELEASED, qp.port).offset = wire

    # Every ACK_INTERVAL-th packet within a message asks for an ACK. Those ACKs complete no WQE, so
    # they need no event, but they take their share of both links on the way back.
    packets_before = max(offset, 0) >> config.mtu_bits
    ends_message = offset == FLAG_TRAIN or offset + size == entry.length
    packets_after = packets_before + packets_of(m, size) - ends_message
    acks = packets_after // ACK_INTERVAL - packets_before // ACK_INTERVAL
    if acks:
        duration = acks * ACK_BYTES / config.link_rate
        receiver.wire_bytes += acks * ACK_BYTES
        receiver.wire_free_at = max(receiver.wire_free_at, now) + duration
        sender.egress_bytes += acks * ACK_BYTES
        sender.egress_free_at = max(sender.egress_free_at, now) + duration

    head_at = min(start + config.mtu / config.link_rate, end) + plane.cable_delay
    _receive(m, now, head_at, end + plane.cable_delay, qp_row, wqe, offset)


@compiled
def on_released(m: State, now: float, port_row: int, size: int) -> None:
    """A train has left the switch, which lets its sender go on once enough have."""
    port, plane = m.ports[port_row], m.planes[port_row % m.config[0].nics]
    port.ingress_bytes -= size
    if port.paused and port.ingress_bytes <= plane.resume_below:
        port.paused = False
        port.wire_free_at = max(port.wire_free_at, now + plane.cable_delay)  # PFC's way back
        keep_reading(m, now, port_row)


@compiled
def _receive(
    m: State, now: float, head_at: float, tail_at: float, qp_row: int, wqe: int, offset: int
) -> None:
    """Has a train written to memory. Its first and last packets reach the NIC at those times."""
    port = m.ports[m.qps[m.qps[qp_row].peer].port]
    size, tier = train_length(m, wqe, offset), _tier_written(m, qp_row, wqe, offset)
    if not port.write_pending and is_uncontended(m, now, port.rank, tier, WRITE, size):
        # Booking an idle memory early delays nobody, and saves an event.
        _write(m, now, head_at, tail_at, qp_row, wqe, offset)
        return
    index = allocate(m, max(head_at, port.write_free_at), Kind.WRITE, qp_row)
    event = m.events[index]
    event.wqe, event.offset, event.tail_at = wqe, offset, tail_at
    port.unwritten_bytes += size
    # When a write can start depends on how the one before it fared, so they queue at the port.
    if not port.write_pending:
        enqueue(m, index)
    elif port.write_first == NONE:
        port.write_first = index
    else:
        m.events[port.write_last].next = index
    port.write_pending, port.write_last = True, index


@compiled
def on_write(m: State, now: float, qp_row: int, wqe: int, offset: int, tail_at: float) -> None:
    """Writes a train that had to wait, and lets the next in the port's queue follow it."""
    port = m.ports[m.qps[m.qps[qp_row].peer].port]
    port.unwritten_bytes -= _write(m, now, now, tail_at, qp_row, wqe, offset)
    index = port.write_first
    port.write_pending = index != NONE
    if index != NONE:
        event = m.events[index]
        port.write_first, event.time = event.next, max(event.time, port.write_free_at)
        enqueue(m, index)


@compiled
def _tier_written(m: State, qp_row: int, wqe: int, offset: int) -> int:
    """A SEND goes where its RECV says. If it is early, or behind other SENDs, this is a guess."""
    if offset == FLAG_TRAIN:
        return tier_of(m, m.wqes[wqe].operand)
    if m.wqes[wqe].opcode in REMOTE_WRITE_OPCODES:
        return tier_of(m, m.wqes[wqe].target)
    receive = m.qps[m.qps[qp_row].peer].receive_first
    return tier_of(m, m.wqes[wqe].source if receive == NONE else m.wqes[receive].target)


@compiled
def _write(
    m: State, now: float, head_at: float, tail_at: float, qp_row: int, wqe: int, offset: int
) -> int:
    """Books the write of a train, and the landing of the message that it ends. Gives its size."""
    config, peer = m.config[0], m.qps[qp_row].peer
    port, size = m.ports[m.qps[peer].port], train_length(m, wqe, offset)
    tier = _tier_written(m, qp_row, wqe, offset)
    tail = size - (packets_of(m, size) - 1) * config.mtu
    cycles_per_byte = book(m, now, port.rank, tier, WRITE, size) / config.nic_width
    # If the link outruns the NIC, the beats that carry headers slow the payload down.
    cycles_per_byte = max(cycles_per_byte, config.least_receive_pace)
    port.write_cycles_per_byte = min(cycles_per_byte, m.tiers[tier].slowest_forecast)
    start = throttle(m, max(port.write_free_at, head_at), NIC_WRITER, m.qps[peer].port, tier, size)
    # If memory is the slower, it sets the pace from the first packet on. If the link is, only the
    # last packet is left to write when it arrives.
    port.write_free_at = max(start + size * cycles_per_byte, tail_at + tail * cycles_per_byte)
    latency = m.tiers[tier].latency if size else 0.0
    # One cycle of `costs.beat` is the write itself, which is counted above.
    latency += (m.costs[0].beat - 1) * min(size, config.mtu) / config.nic_width
    port.landed_at = max(port.landed_at, port.write_free_at + latency)
    if is_last_train(m, wqe, offset, size):
        schedule(m, port.landed_at, Kind.LANDED, peer).wqe = wqe
    return size


@compiled
def on_landed(m: State, now: float, qp_row: int, wqe: int) -> None:
    """Delivers messages in order, until one finds no RECV. For a retry, `wqe` is NONE."""
    qp = m.qps[qp_row]
    if wqe == NONE:
        qp.retry_pending = False
    else:
        is_held_up = qp.arrived_first != NONE
        qp.arrived_first, qp.arrived_last = append_wqe(m, qp.arrived_first, qp.arrived_last, wqe)
        if is_held_up:
            m.ports[qp.port].refused_bytes += m.wqes[wqe].length
            return
    while qp.arrived_first != NONE:
        wqe = qp.arrived_first
        entry = m.wqes[wqe]
        target = target_of(m, wqe)
        if entry.opcode in RECV_TAKING_OPCODES:
            receive = qp.receive_first
            if receive == NONE:
                qp.rnr_at = now
                m.ports[qp.port].refused_bytes += entry.length
                return
            if entry.opcode == Opcode.SEND:
                target = m.wqes[receive].target
                if entry.length > m.wqes[receive].length:
                    fail(m, Status.LOCAL_LENGTH_ERROR, receive)
            qp.receive_first = m.behind[receive]
            schedule(m, now + m.costs[0].receive, Kind.COMPLETED, receive)
        qp.arrived_first = m.behind[wqe]
        rank, origin = m.ports[qp.port].rank, m.ports[m.qps[qp.peer].port].rank
        store_bytes(m, now, rank, target, entry.length, origin, source_of(m, wqe))
        if entry.mode & SIGNAL:
            raise_flag(m, now, rank, entry.operand, m.ranks[origin].number)
        switched_at = _send_ack(m, now, qp.port) + m.planes[entry.nic].cable_delay
        schedule(m, switched_at, Kind.ACK_SWITCHED, qp.peer).wqe = wqe


@compiled
def _send_ack(m: State, now: float, port_row: int) -> float:
    """Gives when the ACK has left. It goes ahead of all data but the packet on the wire."""
    config, port = m.config[0], m.ports[port_row]
    duration, wait = ACK_BYTES / config.link_rate, 0.0
    # A little more than any packet takes, so that all of a one-packet train is waited for.
    packet_time = (config.mtu + 2 * ACK_BYTES) / config.link_rate
    for number in range(port.trains_read - 1, port.trains_sent - 1, -1):
        train = m.trains[train_row(port_row, number)]
        if train.start_at <= now:
            left = max(train.end_at - now, 0.0)
            wait = left - int(left / packet_time) * packet_time  # without the packets to come
            break
    port.wire_bytes += ACK_BYTES
    port.wire_free_at = max(port.wire_free_at, now) + duration
    return now + wait + duration


@compiled
def on_ack_switched(m: State, now: float, qp_row: int, wqe: int) -> None:
    """The switch gives an ACK no priority, so it queues behind the data for the same NIC."""
    port = m.ports[m.qps[qp_row].port]
    port.egress_free_at = max(now, port.egress_free_at) + ACK_BYTES / m.config[0].link_rate
    port.egress_bytes += ACK_BYTES
    arrival = port.egress_free_at + m.planes[m.wqes[wqe].nic].cable_delay
    schedule(m, arrival + m.costs[0].acknowledge, Kind.COMPLETED, wqe)
