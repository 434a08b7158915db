"""A NIC, from its doorbell to its wire.

The unit is a train: consecutive packets of one message, which cross the switch one behind the
other. In all but very large runs a train is one packet.
"""

from rtl.spec.wire import IMMEDIATE_BYTES, PACKET_OVERHEAD_BYTES, PAYLOAD_ALIGNMENT, RETH_BYTES
from rtl.spec.wqe import REMOTE_WRITE_OPCODES, SENDING_OPCODES, Opcode
from sim.model._events import Kind, append, schedule
from sim.model._memory import book, tier_of
from sim.model._tables import NONE, READ, TRAINS_KEPT, State, compiled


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
def packets_of(m: State, size: int) -> int:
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
        size = train.length = min(m.wqes[qp.send].length - qp.offset, shape.train_bytes)
        qp.offset += size
        if qp.offset == m.wqes[qp.send].length:
            qp.send, qp.offset = m.links[qp.send], 0
        # A turn lasts a full train's packets on average, so QPs share as they do packet by packet.
        qp.turn = 0 if qp.send == NONE else qp.turn + packets_of(m, size)
        if qp.send == NONE or qp.turn >= shape.train_bytes >> shape.mtu_bits:
            port.ready = qp.link
            if qp.send != NONE:
                port.again = row
                qp.turn -= shape.train_bytes >> shape.mtu_bits
        port.picked += 1
        port.waiting += packets_of(m, size)
        port.pick_at += m.costs[0].visit * packets_of(m, size)
    port.pick_at = max(port.pick_at, now)


@compiled
def keep_reading(m: State, now: float, index: int) -> None:
    port = m.ports[index]
    has_work = port.waiting or port.ready != NONE or port.again != NONE
    if has_work and not port.reading and not port.paused:
        port.reading = True
        schedule(m, max(now, port.read_at, 0.0 if port.waiting else port.pick_at), Kind.READ, index)


@compiled
def on_doorbell(m: State, now: float, index: int, wqe: int) -> None:
    qp = m.qps[index]
    if m.wqes[wqe].opcode in SENDING_OPCODES:
        _pick_until(m, now, qp.port)
        if qp.send == NONE:
            _make_ready(m, index)
        qp.send, qp.send_last = append(m.links, qp.send, qp.send_last, wqe)
        keep_reading(m, now, qp.port)
        return
    qp.receive, qp.receive_last = append(m.links, qp.receive, qp.receive_last, wqe)
    if qp.inbox != NONE and not qp.retrying:
        period = m.shape[0].rnr_wait + 4 * m.planes[m.wqes[wqe].nic].cable + m.costs[0].message
        qp.retrying = True
        schedule(m, now + period - (now - qp.refused_at) % period, Kind.RETRIED, index)


@compiled
def wire_bytes(m: State, opcode: int, size: int, first: bool, last: bool) -> int:
    headers = packets_of(m, size) * PACKET_OVERHEAD_BYTES
    headers += RETH_BYTES if first and opcode in REMOTE_WRITE_OPCODES else 0
    headers += IMMEDIATE_BYTES if last and opcode == Opcode.WRITE_IMM else 0
    return headers + size + -size % PAYLOAD_ALIGNMENT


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
        if must_have_left < train.bytes_before + train.length:
            share = (must_have_left - train.bytes_before) / train.length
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
    entry, offset, size = m.wqes[train.wqe], train.offset, train.length
    head, packets, tier = min(size, shape.mtu), packets_of(m, size), tier_of(m, entry.source)
    beat = book(m, now, port.rank, tier, READ, size) / shape.nic_width
    reading = max(now + (m.tiers[tier].latency if size else 0), port.read_free_at)
    port.read_free_at = reading + size * beat

    wire = wire_bytes(m, entry.opcode, size, offset == 0, offset + size == entry.length)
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
    keep_reading(m, now, index)
