"""A NIC's receiving half: it writes trains to memory, delivers messages, and sends their ACKs."""

from rtl.spec.wire import ACK_BYTES
from rtl.spec.work import Status
from rtl.spec.wqe import RECV_TAKING_OPCODES, REMOTE_WRITE_OPCODES, Opcode
from sim.model._events import (
    Kind,
    allocate_train,
    append_wqe,
    enqueue,
    fail,
    schedule,
    schedule_train,
)
from sim.model._launches import source_of, target_of
from sim.model._links import link_from, occupy
from sim.model._memory import (
    SIGNAL,
    book,
    is_uncontended,
    raise_flag,
    store_bytes,
    throttle,
    tier_of,
)
from sim.model._records import NONE, compiled, compiled_apart
from sim.model._sender import is_last_train, packets_of, train_length
from sim.model._tables import ACK_TRAIN, FLAG_TRAIN, NIC_WRITER, WRITE, State, train_row


@compiled
def receive(
    m: State, now: float, head_at: float, tail_at: float, qp_row: int, wqe: int, offset: int
) -> None:
    """Has a train written to memory. Its first and last packets reach the NIC at those times."""
    nic = m.nics[m.qps[qp_row].receiver]
    size, tier = train_length(m, wqe, offset), _tier_written(m, qp_row, wqe, offset)
    if not nic.write_pending and is_uncontended(m, now, nic.rank, tier, WRITE, size):
        # Booking an idle memory early delays nobody, and saves an event.
        _write(m, now, head_at, tail_at, qp_row, wqe, offset)
        return
    due_at = max(head_at, nic.write_free_at)
    index = allocate_train(m, due_at, tail_at, Kind.WRITE, qp_row, wqe, offset)
    nic.unwritten_bytes += size
    # When a write can start depends on how the one before it fared, so they queue at the NIC.
    if not nic.write_pending:
        enqueue(m, index)
    elif nic.write_first == NONE:
        nic.write_first = index
    else:
        m.events[nic.write_last].next = index
    nic.write_pending, nic.write_last = True, index


@compiled
def on_write(m: State, now: float, qp_row: int, wqe: int, offset: int, tail_at: float) -> None:
    """Writes a train that had to wait, and lets the next in the NIC's queue follow it."""
    nic = m.nics[m.qps[qp_row].receiver]
    nic.unwritten_bytes -= _write(m, now, now, tail_at, qp_row, wqe, offset)
    index = nic.write_first
    nic.write_pending = index != NONE
    if index != NONE:
        event = m.events[index]
        nic.write_first, event.time = event.next, max(event.time, nic.write_free_at)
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


@compiled_apart
def _write(
    m: State, now: float, head_at: float, tail_at: float, qp_row: int, wqe: int, offset: int
) -> int:
    """Books the write of a train, and the landing of the message that it ends. Gives its size."""
    config, qp = m.config[0], m.qps[qp_row]
    nic, size = m.nics[qp.receiver], train_length(m, wqe, offset)
    tier = _tier_written(m, qp_row, wqe, offset)
    tail = size - (packets_of(m, size) - 1) * config.mtu
    cycles_per_byte = book(m, now, nic.rank, tier, WRITE, size) / config.nic_width
    # If the link outruns the NIC, the beats that carry headers slow the payload down.
    cycles_per_byte = max(cycles_per_byte, config.least_receive_pace)
    nic.write_cycles_per_byte = min(cycles_per_byte, m.tiers[tier].slowest_forecast)
    start = throttle(m, max(nic.write_free_at, head_at), NIC_WRITER, qp.receiver, tier, size)
    # If memory is the slower, it sets the pace from the first packet on. If the link is, only the
    # last packet is left to write when it arrives.
    nic.write_free_at = max(start + size * cycles_per_byte, tail_at + tail * cycles_per_byte)
    latency = m.tiers[tier].latency if size else 0.0
    # One cycle of `costs.beat` is the write itself, which is counted above.
    latency += (m.costs[0].beat - 1) * min(size, config.mtu) / config.nic_width
    nic.landed_at = max(nic.landed_at, nic.write_free_at + latency)
    if is_last_train(m, wqe, offset, size):
        schedule(m, nic.landed_at, Kind.LANDED, qp.peer).wqe = wqe
    return size


@compiled_apart
def on_landed(m: State, now: float, qp_row: int, wqe: int) -> None:
    """Delivers messages in order, until one finds no RECV. For a retry, `wqe` is NONE."""
    qp = m.qps[qp_row]
    if wqe == NONE:
        qp.retry_pending = False
    else:
        is_held_up = qp.arrived_first != NONE
        qp.arrived_first, qp.arrived_last = append_wqe(m, qp.arrived_first, qp.arrived_last, wqe)
        if is_held_up:
            m.nics[qp.nic].refused_bytes += m.wqes[wqe].length
            return
    while qp.arrived_first != NONE:
        wqe = qp.arrived_first
        entry = m.wqes[wqe]
        target = target_of(m, wqe)
        if entry.opcode in RECV_TAKING_OPCODES:
            receive = qp.receive_first
            if receive == NONE:
                qp.rnr_at = now
                m.nics[qp.nic].refused_bytes += entry.length
                return
            if entry.opcode == Opcode.SEND:
                target = m.wqes[receive].target
                if entry.length > m.wqes[receive].length:
                    fail(m, Status.LOCAL_LENGTH_ERROR, receive)
            qp.receive_first = m.behind[receive]
            schedule(m, now + m.costs[0].receive, Kind.COMPLETED, receive)
        qp.arrived_first = m.behind[wqe]
        rank, origin = m.nics[qp.nic].rank, m.nics[qp.receiver].rank
        store_bytes(m, now, rank, target, entry.length, origin, source_of(m, wqe))
        if entry.mode & SIGNAL:
            raise_flag(m, now, rank, entry.operand, m.ranks[origin].number)
        switched_at = _send_ack(m, now, qp.nic) + m.planes[entry.nic].cable_delay
        schedule_train(m, switched_at, switched_at, Kind.SWITCHED, qp_row, wqe, ACK_TRAIN)


@compiled
def _send_ack(m: State, now: float, nic_row: int) -> float:
    """Gives when the ACK has left. It goes ahead of all data but the packet on the wire."""
    config, nic = m.config[0], m.nics[nic_row]
    duration, wait = ACK_BYTES / config.link_rate, 0.0
    # A little more than any packet takes, so that all of a one-packet train is waited for.
    packet_time = (config.mtu + 2 * ACK_BYTES) / config.link_rate
    for number in range(nic.trains_read - 1, nic.trains_sent - 1, -1):
        train = m.trains[train_row(nic_row, number)]
        if train.start_at <= now:
            left = max(train.end_at - now, 0.0)
            wait = left - int(left / packet_time) * packet_time  # without the packets to come
            break
    occupy(m, now, link_from(nic_row), ACK_BYTES)
    return now + wait + duration
