"""A plane that sprays packets over its spines, and admits them by credits.

    SWITCHED -> [CREDIT] -> AT_SPINE -> AT_LEAF

Only so many bytes may be on their way to one NIC. A train beyond that waits in its first leaf,
where it counts against its own sender and holds up no train for another NIC.
"""

import math

from sim.model._events import Kind, allocate_train, discard, schedule, schedule_train
from sim.model._links import hold, join_queue, leave_queue, link_from, link_to, spray
from sim.model._records import NONE, compiled, compiled_apart
from sim.model._sender import wire_bytes
from sim.model._switch import first_packet, forward, is_long_wait
from sim.model._tables import DOWN, UP, State


@compiled
def _credit_at(m: State, row: int, wire: int) -> float:
    """When the link to a NIC will have credit for a train, as far as that is known yet."""
    config, link = m.config[0], m.links[row]
    room = config.credit_bytes - link.admitted_bytes - wire
    if room < 0 and link.admitted_bytes:
        return math.inf
    return link.free_at - max(room, 0) / config.link_rate


@compiled
def _await_credit(m: State, now: float, row: int) -> None:
    link = m.links[row]
    if link.queued_bytes and not link.is_busy:
        train = m.events[link.queue_first]
        due_at = _credit_at(m, row, wire_bytes(m, train.wqe, train.offset))
        if due_at < math.inf:  # or else the next train to reach the last leaf looks again
            link.is_busy = True
            schedule(m, max(now, due_at), Kind.CREDIT, row)


@compiled_apart
def on_switched(m: State, now: float, tail_at: float, qp_row: int, wqe: int, offset: int) -> None:
    qp, wire = m.qps[qp_row], wire_bytes(m, wqe, offset)
    row = link_to(qp.receiver)
    if not m.links[row].queued_bytes and _credit_at(m, row, wire) <= now:
        _admit(m, now, tail_at, qp_row, wqe, offset, False)
        return
    hold(m, now, link_from(qp.nic), wire)
    join_queue(m, row, allocate_train(m, now, tail_at, Kind.SWITCHED, qp_row, wqe, offset), wire)
    _await_credit(m, now, row)


@compiled_apart
def on_credit(m: State, now: float, row: int) -> None:
    link = m.links[row]
    link.is_busy, index = False, link.queue_first
    train = m.events[index]
    tail_at, qp_row, wqe, offset = train.tail_at, train.subject, train.wqe, train.offset
    wire = wire_bytes(m, wqe, offset)
    if _credit_at(m, row, wire) <= now:
        leave_queue(m, row, wire)
        discard(m, index)
        _admit(m, now, tail_at, qp_row, wqe, offset, True)
    _await_credit(m, now, row)


@compiled_apart
def _admit(
    m: State, now: float, tail_at: float, qp_row: int, wqe: int, offset: int, is_held: bool
) -> None:
    qp, wire = m.qps[qp_row], wire_bytes(m, wqe, offset)
    near, far, inlet = m.nics[qp.nic].leaf, m.nics[qp.receiver].leaf, link_from(qp.nic)
    if not qp.crosses:
        forward(m, now, now, qp_row, wqe, offset, inlet, is_held)
        return
    m.links[link_to(qp.receiver)].admitted_bytes += wire
    head_at, tail_at = _cross(m, now, tail_at, near, far, UP, wire)
    if is_held or is_long_wait(m, m.links[inlet].plane, head_at - now):
        hold(m, now, inlet, 0 if is_held else wire)
        schedule(m, tail_at, Kind.RELEASED, inlet).offset = wire
    schedule_train(m, head_at, tail_at, Kind.AT_SPINE, qp_row, wqe, offset)


@compiled
def _cross(
    m: State, now: float, tail_at: float, leaf: int, other: int, direction: int, wire: int
) -> tuple[float, float]:
    """When a train's first and last packets have passed a leaf's uplinks."""
    packet = first_packet(m, wire)
    head_at, end = spray(m, now, leaf, other, direction, wire, packet)
    return head_at, max(end, tail_at + packet / m.config[0].uplink_rate)


@compiled_apart
def on_at_spine(m: State, now: float, tail_at: float, qp_row: int, wqe: int, offset: int) -> None:
    qp = m.qps[qp_row]
    near, far = m.nics[qp.nic].leaf, m.nics[qp.receiver].leaf
    head_at, tail_at = _cross(m, now, tail_at, far, near, DOWN, wire_bytes(m, wqe, offset))
    schedule_train(m, head_at, tail_at, Kind.AT_LEAF, qp_row, wqe, offset)


@compiled_apart
def on_at_leaf(m: State, now: float, tail_at: float, qp_row: int, wqe: int, offset: int) -> None:
    row = link_to(m.qps[qp_row].receiver)
    m.links[row].admitted_bytes -= wire_bytes(m, wqe, offset)
    forward(m, now, tail_at, qp_row, wqe, offset, NONE, False)
    _await_credit(m, now, row)
