"""A plane that gives each flow one spine, and pauses its links hop by hop.

    SWITCHED -> AT_SPINE -> AT_LEAF
        '-> SENT    '-> SENT    '-> [RELEASED]

A pause holds up all that waits for a link, so these links have queues of trains, and start on one
train at a time.
"""

from sim.model._events import Kind, allocate_train, enqueue, schedule
from sim.model._links import hold, join_queue, leave_queue, link_from, release, uplink
from sim.model._records import compiled, compiled_apart
from sim.model._sender import keep_reading, wire_bytes
from sim.model._switch import first_packet, forward
from sim.model._tables import DOWN, UP, State


@compiled
def _link_before(m: State, qp_row: int, kind: int) -> int:
    """The link by which a QP's train comes to an event of this kind."""
    qp = m.qps[qp_row]
    if kind == Kind.AT_SPINE:
        return uplink(m, m.nics[qp.nic].leaf, m.spines[qp_row], UP)
    if kind == Kind.AT_LEAF:
        return uplink(m, m.nics[qp.receiver].leaf, m.spines[qp_row], DOWN)
    return link_from(qp.nic)


@compiled
def _inlet(m: State, qp_row: int, kind: int) -> int:
    """The link before that one."""
    before = Kind.AT_SPINE.value if kind == Kind.AT_LEAF else Kind.SWITCHED.value
    return _link_before(m, qp_row, before)


@compiled_apart
def send_on(
    m: State, now: float, tail_at: float, kind: Kind, qp_row: int, wqe: int, offset: int
) -> None:
    """Queues a train for the link to its spine or to its last leaf, as `kind` says."""
    row, wire = _link_before(m, qp_row, kind.value), wire_bytes(m, wqe, offset)
    hold(m, now, _inlet(m, qp_row, kind.value), wire)
    join_queue(m, row, allocate_train(m, now, tail_at, kind, qp_row, wqe, offset), wire)
    _start_next(m, now, row)
    link = m.links[row]
    link.peak_queue_bytes = max(link.peak_queue_bytes, link.queued_bytes)


@compiled_apart
def _start_next(m: State, now: float, row: int) -> None:
    link, rate = m.links[row], m.config[0].uplink_rate
    if link.is_busy or link.paused or not link.queued_bytes:
        return
    index = link.queue_first
    train = m.events[index]
    wire, start = wire_bytes(m, train.wqe, train.offset), max(now, link.free_at)
    leave_queue(m, row, wire)
    link.is_busy, link.free_at = True, start + wire / rate
    link.bytes += wire
    sent = schedule(m, link.free_at, Kind.SENT, row)
    sent.wqe, sent.offset = _inlet(m, train.subject, train.kind), wire
    packet_time = first_packet(m, wire) / rate
    train.time, train.tail_at = start + packet_time, max(link.free_at, train.tail_at + packet_time)
    enqueue(m, index)


@compiled_apart
def on_sent(m: State, now: float, row: int, inlet: int, wire: int) -> None:
    m.links[row].is_busy = False
    on_released(m, now, inlet, wire)
    _start_next(m, now, row)


@compiled_apart
def on_released(m: State, now: float, row: int, wire: int) -> None:
    """Bytes have left a switch, which lets their sender go on once enough have."""
    if not release(m, now, row, wire):
        return
    if row < 2 * len(m.nics):
        keep_reading(m, now, row >> 1)
    else:
        _start_next(m, now, row)


@compiled
def on_at_leaf(m: State, now: float, tail_at: float, qp_row: int, wqe: int, offset: int) -> None:
    inlet = _link_before(m, qp_row, Kind.AT_LEAF.value)
    forward(m, now, tail_at, qp_row, wqe, offset, inlet, False)
