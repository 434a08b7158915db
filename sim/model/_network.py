"""NICs, links and switches.

The unit is a train: consecutive packets of one message, which cross the switch one behind the
other. In all but very large runs a train is one packet.
"""

from hccl_compiler.system import PACKET_OVERHEAD_BYTES
from rtl.nic.sender import ACK_INTERVAL
from rtl.spec.work import Status
from rtl.spec.wqe import Opcode
from sim.model._events import Kind, append, fail, schedule
from sim.model._memory import book, store_bytes, tier_of
from sim.model._tables import NONE, READ, TRAINS_KEPT, WRITE, State, compiled

ACK_BYTES = PACKET_OVERHEAD_BYTES + 4
_RETH_BYTES, _IMMEDIATE_BYTES = 16, 4
_BRIEF_SHARE = 16  # trains that queue for less than this part of a full buffer cannot fill it


@compiled
def qp_of(m: State, wqe: int) -> int:
    entry, shape = m.wqes[wqe], m.shape[0]
    if entry.nic >= shape.nics or entry.qp >= shape.qps:
        return NONE
    return m.qp_rows[m.subgraphs[m.owners[wqe]].rank * shape.nics + entry.nic, entry.qp]


@compiled
def _make_ready(m: State, index: int) -> None:
    qp = m.qps[index]
    port = m.ports[qp.port]
    qp.link = NONE
    if port.ready == NONE:
        port.ready = index
    else:
        m.qps[port.ready_last].link = index
    port.ready_last = index


@compiled
def _packets(m: State, size: int) -> int:
    return max(1, -(-size >> m.shape[0].mtu_bits))


@compiled
def _pick_until(m: State, now: float, index: int) -> None:
    """Brings the sender up to date. It takes a train from each QP in turn, ahead of the wire."""
    shape, port = m.shape[0], m.ports[index]
    while port.pick_at <= now:
        if port.again != NONE:  # at the end of its visit, so behind those that asked meanwhile
            _make_ready(m, port.again)
            port.again = NONE
        if port.ready == NONE or port.waiting >= shape.packets_ahead:
            break
        row = port.ready
        qp = m.qps[row]
        train = m.trains[index, port.picked % TRAINS_KEPT]
        train.qp, train.wqe, train.offset = row, qp.send, qp.offset
        size = min(m.wqes[qp.send].length - qp.offset, shape.train_bytes)
        qp.offset += size
        if qp.offset == m.wqes[qp.send].length:
            qp.send, qp.offset = m.links[qp.send], 0
        port.ready = qp.link
        port.again = NONE if qp.send == NONE else row
        port.picked += 1
        port.waiting += _packets(m, size)
        port.pick_at += m.costs[0].visit * _packets(m, size)
    port.pick_at = max(port.pick_at, now)


@compiled
def _keep_reading(m: State, now: float, index: int) -> None:
    port = m.ports[index]
    has_work = port.waiting or port.ready != NONE or port.again != NONE
    if has_work and not port.reading and not port.paused:
        port.reading = True
        schedule(m, max(now, port.read_at, 0.0 if port.waiting else port.pick_at), Kind.READ, index)


@compiled
def on_doorbell(m: State, now: float, index: int, wqe: int) -> None:
    qp = m.qps[index]
    if m.wqes[wqe].opcode != Opcode.RECV:
        _pick_until(m, now, qp.port)
        if qp.send == NONE:
            _make_ready(m, index)
        qp.send, qp.send_last = append(m.links, qp.send, qp.send_last, wqe)
        _keep_reading(m, now, qp.port)
        return
    qp.receive, qp.receive_last = append(m.links, qp.receive, qp.receive_last, wqe)
    if qp.inbox != NONE and not qp.retrying:
        period = m.shape[0].rnr_wait + 4 * m.planes[m.wqes[wqe].nic].cable + m.costs[0].message
        qp.retrying = True
        schedule(m, now + period - (now - qp.refused_at) % period, Kind.RETRIED, index)


@compiled
def _wire_bytes(m: State, opcode: int, size: int, first: bool, last: bool) -> int:
    headers = _packets(m, size) * PACKET_OVERHEAD_BYTES
    headers += _RETH_BYTES if first and opcode != Opcode.SEND else 0
    headers += _IMMEDIATE_BYTES if last and opcode == Opcode.WRITE_IMM else 0
    return headers + (size + 3) // 4 * 4


@compiled
def _room_at(m: State, index: int) -> float:
    """When the transmit buffer has room for another packet."""
    shape, port = m.shape[0], m.ports[index]
    must_have_left = port.bytes + shape.mtu - shape.bytes_ahead
    while port.oldest < port.read:
        train = m.trains[index, port.oldest % TRAINS_KEPT]
        if port.read - port.oldest >= shape.packets_ahead:  # of small packets
            port.oldest += 1
            return train.start
        if must_have_left <= train.bytes_before:
            break
        size = min(m.wqes[train.wqe].length - train.offset, shape.train_bytes)
        if must_have_left < train.bytes_before + size:
            share = (must_have_left - train.bytes_before) / size
            return train.start + (train.end - train.start) * share
        port.oldest += 1
        port.room_at = train.end
    return port.room_at


@compiled
def on_read(m: State, now: float, index: int) -> None:
    """Reads the next train from memory, and gives it to the wire."""
    shape, port = m.shape[0], m.ports[index]
    port.reading = False
    if port.paused:
        return
    _pick_until(m, max(now, 0.0 if port.waiting else port.pick_at), index)
    train = m.trains[index, port.read % TRAINS_KEPT]
    entry, offset = m.wqes[train.wqe], train.offset
    size = min(entry.length - offset, shape.train_bytes)
    head, packets, tier = min(size, shape.mtu), _packets(m, size), tier_of(m, entry.source)
    beat = book(m, now, port.rank, tier, READ, size) / shape.nic_width
    reading = max(now + (m.tiers[tier].latency if size else 0), port.read_free_at)
    port.read_free_at = reading + size * beat

    wire = _wire_bytes(m, entry.opcode, size, offset == 0, offset + size == entry.length)
    duration = wire / shape.link_rate
    head_time = duration if packets == 1 else (head + PACKET_OVERHEAD_BYTES) / shape.link_rate
    start = max(port.wire_free_at, reading + head * beat, port.read_free_at + head_time - duration)
    train.start, train.end, train.bytes_before = start, start + duration, port.bytes
    port.wire_free_at = train.end
    port.wire_bytes += wire
    port.bytes += size
    port.waiting -= packets
    port.read += 1
    event = schedule(m, start + head_time + m.planes[entry.nic].cable, Kind.SWITCHED, train.qp)
    event.wqe, event.offset = train.wqe, offset
    port.read_at = max(now + size * beat, _room_at(m, index))
    _keep_reading(m, now, index)


@compiled
def on_switched(m: State, now: float, row: int, wqe: int, offset: int) -> None:
    """Queues a train at the switch's port to the peer, and writes it to memory there."""
    shape, entry, qp = m.shape[0], m.wqes[wqe], m.qps[row]
    plane, peer = m.planes[entry.nic], m.qps[qp.peer]
    source, port = m.ports[qp.port], m.ports[peer.port]
    size = min(entry.length - offset, shape.train_bytes)
    last = offset + size == entry.length
    wire = _wire_bytes(m, entry.opcode, size, offset == 0, last)
    # A receiver that memory holds up pauses the switch.
    start = max(now, port.egress_free_at, port.write_free_at - plane.cable - shape.receive_slack)
    end = port.egress_free_at = start + wire / shape.link_rate
    port.egress_bytes += wire
    port.received_bytes += size
    if (start - now) * shape.link_rate * _BRIEF_SHARE > plane.pause_above:
        source.held_bytes += wire
        source.paused |= source.held_bytes > plane.pause_above
        schedule(m, end, Kind.RELEASED, qp.port).offset = wire

    sent = offset >> shape.mtu_bits
    asked = (sent + _packets(m, size) - last) // ACK_INTERVAL - sent // ACK_INTERVAL
    if asked:  # ACKs within a message take their share of the way back, and end no WQE
        port.wire_bytes += asked * ACK_BYTES
        source.egress_bytes += asked * ACK_BYTES
        port.wire_free_at = max(port.wire_free_at, now) + asked * ACK_BYTES / shape.link_rate
        source.egress_free_at = (
            max(source.egress_free_at, now) + asked * ACK_BYTES / shape.link_rate
        )

    target = entry.target
    if entry.opcode == Opcode.SEND:
        target = entry.source if peer.receive == NONE else m.wqes[peer.receive].target
    tier, tail = tier_of(m, target), size - (_packets(m, size) - 1) * shape.mtu
    beat = book(m, now, port.rank, tier, WRITE, size) / shape.nic_width
    writing = max(port.write_free_at, min(start + shape.mtu / shape.link_rate, end) + plane.cable)
    port.write_free_at = max(writing + size * beat, end + plane.cable + tail * beat)
    latency = m.tiers[tier].latency if size else 0.0
    latency += (m.costs[0].beat - 1) * min(size, shape.mtu) / shape.nic_width
    port.landed_at = max(port.landed_at, port.write_free_at + latency)
    if last:
        schedule(m, port.landed_at, Kind.LANDED, qp.peer).wqe = wqe


@compiled
def on_released(m: State, now: float, index: int, size: int) -> None:
    port, plane = m.ports[index], m.planes[index % m.shape[0].nics]
    port.held_bytes -= size
    if port.paused and port.held_bytes <= plane.resume_below:
        port.paused = False
        port.wire_free_at = max(port.wire_free_at, now + plane.cable)
        _keep_reading(m, now, index)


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
        if entry.opcode != Opcode.WRITE:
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
