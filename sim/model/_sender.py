"""A NIC's sending half, from its doorbell to its wire.

The unit is a train: consecutive packets of one message, which cross the switch one behind the
other. In all but very large runs a train is one packet. It passes three stages, which overlap:

1. The scheduler takes it from a QP. This fixes the order in which trains will leave.
2. The NIC reads its payload from memory, once the transmit buffer has room.
3. It goes on the wire, once its first packet has been read and the wire is free.

Only the second stage is an event. The scheduler is brought up to date whenever its state matters,
and the times on the wire are known as soon as the read starts.

A WRITE that signals has one more train, for its launch flag.
"""

from rtl.spec.wire import IMMEDIATE_BYTES, PACKET_OVERHEAD_BYTES, PAYLOAD_ALIGNMENT, RETH_BYTES
from rtl.spec.wqe import FLAG_BYTES, REMOTE_WRITE_OPCODES, SENDING_OPCODES, Opcode
from sim.model._events import Kind, append_wqe, schedule
from sim.model._memory import SIGNAL, book, throttle, tier_of
from sim.model._records import NONE, compiled
from sim.model._tables import FLAG_TRAIN, NIC_READER, READ, State, train_row


@compiled
def qp_of(m: State, wqe: int) -> int:
    """The row of the QP that a WQE names, or NONE if that is not connected."""
    entry, config = m.wqes[wqe], m.config[0]
    if entry.nic >= config.nics or entry.qp >= config.qps:
        return NONE
    return m.qp_rows[m.subgraphs[m.subgraph_of[wqe]].rank * config.nics + entry.nic, entry.qp]


@compiled
def packets_of(m: State, size: int) -> int:
    """Rounds up. An empty message is still one packet."""
    return max(1, -(-size >> m.config[0].mtu_bits))


@compiled
def train_length(m: State, wqe: int, offset: int) -> int:
    if offset == FLAG_TRAIN:
        return FLAG_BYTES
    return min(m.wqes[wqe].length - offset, m.config[0].train_bytes)


@compiled
def is_last_train(m: State, wqe: int, offset: int, size: int) -> bool:
    """Whether this is the train whose ACK completes the WQE."""
    entry = m.wqes[wqe]
    return offset == FLAG_TRAIN if entry.mode & SIGNAL else offset + size == entry.length


@compiled
def wire_bytes(m: State, wqe: int, offset: int, size: int) -> int:
    """What a train takes on a link."""
    entry, is_first = m.wqes[wqe], offset == 0 or offset == FLAG_TRAIN
    headers = packets_of(m, size) * PACKET_OVERHEAD_BYTES
    headers += RETH_BYTES if is_first and entry.opcode in REMOTE_WRITE_OPCODES else 0
    if entry.opcode == Opcode.WRITE_IMM and offset + size == entry.length:
        headers += IMMEDIATE_BYTES
    return headers + size + -size % PAYLOAD_ALIGNMENT


@compiled
def on_doorbell(m: State, now: float, qp_row: int, wqe: int) -> None:
    qp = m.qps[qp_row]
    if m.wqes[wqe].opcode in SENDING_OPCODES:
        _schedule_until(m, now, qp.port)
        if qp.send_first == NONE:
            _make_ready(m, qp_row)
        qp.send_first, qp.send_last = append_wqe(m, qp.send_first, qp.send_last, wqe)
        keep_reading(m, now, qp.port)
        return
    qp.receive_first, qp.receive_last = append_wqe(m, qp.receive_first, qp.receive_last, wqe)
    if qp.arrived_first != NONE and not qp.retry_pending:
        # A message has been refused for want of this RECV, and its sender has tried again and
        # again since. Each try takes the back-off and a round trip, which is four cables.
        round_trip = 4 * m.planes[m.wqes[wqe].nic].cable_delay
        period = m.config[0].rnr_wait + round_trip + m.costs[0].message
        qp.retry_pending = True
        schedule(m, now + period - (now - qp.rnr_at) % period, Kind.RETRIED, qp_row)


@compiled
def _make_ready(m: State, qp_row: int) -> None:
    qp = m.qps[qp_row]
    port = m.ports[qp.port]
    qp.next = NONE
    if port.ready_first == NONE:
        port.ready_first = qp_row
    else:
        m.qps[port.ready_last].next = qp_row
    port.ready_last = qp_row


@compiled
def _schedule_until(m: State, now: float, port_row: int) -> None:
    """Brings the scheduler up to date. It takes a train from each ready QP, round-robin."""
    config, port = m.config[0], m.ports[port_row]
    full_turn = config.train_bytes >> config.mtu_bits
    while port.scheduler_free_at <= now:
        # A QP rejoins the queue when its turn is over, so behind those that became ready meanwhile.
        if port.requeued != NONE:
            _make_ready(m, port.requeued)
            port.requeued = NONE
        if port.ready_first == NONE or port.unread_packets >= config.packets_ahead:
            break
        qp_row = port.ready_first
        qp = m.qps[qp_row]
        entry = m.wqes[qp.send_first]
        only_flag_is_left = entry.mode & SIGNAL != 0 and qp.send_offset == entry.length
        train = m.trains[train_row(port_row, port.trains_scheduled)]
        train.qp, train.wqe = qp_row, qp.send_first
        train.offset = FLAG_TRAIN if only_flag_is_left else qp.send_offset
        train.length = train_length(m, train.wqe, train.offset)
        packets = packets_of(m, train.length)
        qp.send_offset += train.length
        if is_last_train(m, train.wqe, train.offset, train.length):
            qp.send_first, qp.send_offset = m.behind[qp.send_first], 0
        flag_follows = qp.send_offset > 0 and qp.send_offset == entry.length  # in the same turn

        # As in deficit round-robin, a turn lasts a full train's packets on average. So a QP with
        # short messages gets the share that it would get packet by packet.
        is_drained = qp.send_first == NONE
        counted = 0 if only_flag_is_left and entry.length else packets
        qp.turn_packets = 0 if is_drained else qp.turn_packets + counted
        if is_drained or (qp.turn_packets >= full_turn and not flag_follows):
            port.ready_first = qp.next
            if not is_drained:
                port.requeued = qp_row
                qp.turn_packets -= full_turn
        port.trains_scheduled += 1
        port.unread_packets += packets
        port.scheduler_free_at += (
            m.costs[0].signal if only_flag_is_left else m.costs[0].visit * packets
        )
    port.scheduler_free_at = max(port.scheduler_free_at, now)


@compiled
def _next_train_at(m: State, now: float, port_row: int) -> float:
    """When there is a train to read: now, unless the scheduler has yet to take one."""
    port = m.ports[port_row]
    return now if port.unread_packets else max(now, port.scheduler_free_at)


@compiled
def keep_reading(m: State, now: float, port_row: int) -> None:
    """Schedules the port's next READ, if it has work, is not paused, and has none on its way."""
    port = m.ports[port_row]
    has_work = port.unread_packets or port.ready_first != NONE or port.requeued != NONE
    if has_work and not port.read_pending and not port.paused:
        port.read_pending = True
        schedule(m, max(_next_train_at(m, now, port_row), port.next_read_at), Kind.READ, port_row)


@compiled
def on_read(m: State, now: float, port_row: int) -> None:
    """Reads the next train from memory, and works out when it will be on the wire."""
    config, port = m.config[0], m.ports[port_row]
    port.read_pending = False
    if port.paused:
        return
    _schedule_until(m, _next_train_at(m, now, port_row), port_row)
    train = m.trains[train_row(port_row, port.trains_read)]
    entry, offset, size = m.wqes[train.wqe], train.offset, train.length
    head, packets, tier = min(size, config.mtu), packets_of(m, size), tier_of(m, entry.source)

    # Data comes a latency after it is asked for, and behind that of the train before.
    read = 0 if offset == FLAG_TRAIN else size  # a flag's value is in the work request
    cycles_per_byte = book(m, now, port.rank, tier, READ, read) / config.nic_width
    asked_at = throttle(m, now, NIC_READER, port_row, tier, read)
    data_at = max(asked_at + (m.tiers[tier].latency if read else 0), port.read_free_at)
    port.read_free_at = data_at + size * cycles_per_byte

    # A packet leaves only once all of it has been read. That holds for the train's first packet,
    # and also for its last, which matters if memory is slower than the link.
    wire = wire_bytes(m, train.wqe, offset, size)
    duration = wire / config.send_rate
    packet_time = duration if packets == 1 else (head + PACKET_OVERHEAD_BYTES) / config.send_rate
    start = max(
        port.wire_free_at,
        data_at + head * cycles_per_byte,
        port.read_free_at + packet_time - duration,
    )
    train.start_at, train.end_at, train.bytes_before = start, start + duration, port.sent_bytes
    port.wire_free_at = train.end_at
    port.wire_bytes += wire
    port.sent_bytes += size
    port.unread_packets -= packets
    port.trains_read += 1

    switched_at = start + packet_time + m.planes[entry.nic].cable_delay
    event = schedule(m, switched_at, Kind.SWITCHED, train.qp)
    event.wqe, event.offset = train.wqe, offset
    port.next_read_at = max(asked_at + size * cycles_per_byte, _room_at(m, port_row))
    keep_reading(m, now, port_row)


@compiled
def _room_at(m: State, port_row: int) -> float:
    """When the transmit buffer has room for another packet. Forgets the trains that have left."""
    config, port = m.config[0], m.ports[port_row]
    must_have_left = port.sent_bytes + config.mtu - config.bytes_ahead  # bytes of payload
    while port.trains_sent < port.trains_read:
        train = m.trains[train_row(port_row, port.trains_sent)]
        # Small packets run out of places in the queue before they run out of bytes.
        if port.trains_read - port.trains_sent >= config.packets_buffered:
            port.trains_sent += 1
            return train.start_at
        if must_have_left <= train.bytes_before:
            break
        if must_have_left < train.bytes_before + train.length:  # room comes as this one leaves
            share = (must_have_left - train.bytes_before) / train.length
            return train.start_at + (train.end_at - train.start_at) * share
        port.trains_sent += 1
        port.last_sent_at = train.end_at
    return port.last_sent_at
