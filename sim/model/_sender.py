"""A NIC's sending half, from its doorbell to its wire.

The unit is a train: consecutive packets of one message, which cross the switch one behind the
other. Most runs have trains of one packet. It passes three stages, which overlap:

1. The scheduler takes it from a QP. This fixes the order in which trains will leave.
2. The NIC reads its payload from memory, once the transmit buffer has room.
3. It goes on the wire, once its first packet has been read and the wire is free.

Only the second stage is an event. The scheduler is brought up to date whenever its state matters,
and the times on the wire are known as soon as the read starts.

A WRITE that signals has one more train, for its launch flag.
"""

from rtl.spec.wire import (
    ACK_BYTES,
    IMMEDIATE_BYTES,
    PACKET_OVERHEAD_BYTES,
    PAYLOAD_ALIGNMENT,
    RETH_BYTES,
)
from rtl.spec.wqe import FLAG_BYTES, REMOTE_WRITE_OPCODES, SENDING_OPCODES, Opcode
from sim.model._events import Kind, append_wqe, schedule, schedule_train
from sim.model._links import link_from
from sim.model._memory import SIGNAL, book, throttle, tier_of
from sim.model._records import NONE, compiled
from sim.model._tables import ACK_TRAIN, FLAG_TRAIN, NIC_READER, READ, State, train_row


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
def wire_bytes(m: State, wqe: int, offset: int) -> int:
    """What a train takes on a link."""
    if offset == ACK_TRAIN:
        return ACK_BYTES
    size = train_length(m, wqe, offset)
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
        _schedule_until(m, now, qp.nic)
        if qp.send_first == NONE:
            _make_ready(m, qp_row)
        qp.send_first, qp.send_last = append_wqe(m, qp.send_first, qp.send_last, wqe)
        keep_reading(m, now, qp.nic)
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
    nic = m.nics[qp.nic]
    qp.next = NONE
    if nic.ready_first == NONE:
        nic.ready_first = qp_row
    else:
        m.qps[nic.ready_last].next = qp_row
    nic.ready_last = qp_row


@compiled
def _schedule_until(m: State, now: float, nic_row: int) -> None:
    """Brings the scheduler up to date. It takes a train from each ready QP, round-robin."""
    config, nic = m.config[0], m.nics[nic_row]
    full_turn = config.train_bytes >> config.mtu_bits
    while nic.scheduler_free_at <= now:
        # A QP rejoins the queue when its turn is over, so behind those that became ready meanwhile.
        if nic.requeued != NONE:
            _make_ready(m, nic.requeued)
            nic.requeued = NONE
        if nic.ready_first == NONE or nic.unread_packets >= config.packets_ahead:
            break
        qp_row = nic.ready_first
        qp = m.qps[qp_row]
        entry = m.wqes[qp.send_first]
        only_flag_is_left = entry.mode & SIGNAL != 0 and qp.send_offset == entry.length
        train = m.trains[train_row(nic_row, nic.trains_scheduled)]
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
            nic.ready_first = qp.next
            if not is_drained:
                nic.requeued = qp_row
                qp.turn_packets -= full_turn
        nic.trains_scheduled += 1
        nic.unread_packets += packets
        nic.scheduler_free_at += (
            m.costs[0].signal if only_flag_is_left else m.costs[0].visit * packets
        )
    nic.scheduler_free_at = max(nic.scheduler_free_at, now)


@compiled
def _next_train_at(m: State, now: float, nic_row: int) -> float:
    """When there is a train to read: now, unless the scheduler has yet to take one."""
    nic = m.nics[nic_row]
    return now if nic.unread_packets else max(now, nic.scheduler_free_at)


@compiled
def keep_reading(m: State, now: float, nic_row: int) -> None:
    """Schedules a NIC's next READ or ROUND, if it has work, is not paused, and has none coming."""
    nic = m.nics[nic_row]
    has_work = nic.flows or nic.unread_packets or nic.ready_first != NONE or nic.requeued != NONE
    if has_work and not nic.read_pending and not m.links[link_from(nic_row)].paused:
        nic.read_pending = True
        due_at = max(_next_train_at(m, now, nic_row), nic.next_read_at)
        schedule(m, due_at, Kind.ROUND if nic.flows else Kind.READ, nic_row)


@compiled
def on_read(m: State, now: float, nic_row: int) -> None:
    """Reads the next train from memory, and works out when it will be on the wire."""
    config, nic, link = m.config[0], m.nics[nic_row], m.links[link_from(nic_row)]
    nic.read_pending = False
    if link.paused:
        return
    _schedule_until(m, _next_train_at(m, now, nic_row), nic_row)
    train = m.trains[train_row(nic_row, nic.trains_read)]
    entry, offset, size = m.wqes[train.wqe], train.offset, train.length
    head, packets, tier = min(size, config.mtu), packets_of(m, size), tier_of(m, entry.source)

    # Data comes a latency after it is asked for, and behind that of the train before.
    read = 0 if offset == FLAG_TRAIN else size  # a flag's value is in the work request
    cycles_per_byte = book(m, now, nic.rank, tier, READ, read) / config.nic_width
    asked_at = throttle(m, now, NIC_READER, nic_row, tier, read)
    data_at = max(asked_at + (m.tiers[tier].latency if read else 0), nic.read_free_at)
    nic.read_free_at = data_at + size * cycles_per_byte

    # A packet leaves only once all of it has been read. That holds for the train's first packet,
    # and also for its last, which matters if memory is slower than the link.
    wire = wire_bytes(m, train.wqe, offset)
    duration = wire / config.send_rate
    packet_time = duration if packets == 1 else (head + PACKET_OVERHEAD_BYTES) / config.send_rate
    start = max(
        link.free_at,
        data_at + head * cycles_per_byte,
        nic.read_free_at + packet_time - duration,
    )
    train.start_at, train.end_at, train.bytes_before = start, start + duration, nic.sent_bytes
    link.free_at = train.end_at
    link.bytes += wire
    nic.sent_bytes += size
    nic.unread_packets -= packets
    nic.trains_read += 1

    switched_at = start + packet_time + m.planes[entry.nic].cable_delay
    tail_at = switched_at + duration - packet_time
    schedule_train(m, switched_at, tail_at, Kind.SWITCHED, train.qp, train.wqe, offset)
    nic.next_read_at = max(asked_at + size * cycles_per_byte, _room_at(m, nic_row))
    keep_reading(m, now, nic_row)


@compiled
def _room_at(m: State, nic_row: int) -> float:
    """When the transmit buffer has room for another packet. Forgets the trains that have left."""
    config, nic = m.config[0], m.nics[nic_row]
    must_have_left = nic.sent_bytes + config.mtu - config.bytes_ahead  # bytes of payload
    while nic.trains_sent < nic.trains_read:
        train = m.trains[train_row(nic_row, nic.trains_sent)]
        # Small packets run out of places in the queue before they run out of bytes.
        if nic.trains_read - nic.trains_sent >= config.packets_buffered:
            nic.trains_sent += 1
            return train.start_at
        if must_have_left <= train.bytes_before:
            break
        if must_have_left < train.bytes_before + train.length:  # room comes as this one leaves
            share = (must_have_left - train.bytes_before) / train.length
            return train.start_at + (train.end_at - train.start_at) * share
        nic.trains_sent += 1
        nic.last_sent_at = train.end_at
    return nic.last_sent_at
