"""A switch's port to a NIC, which is all that a train meets unless it crosses the spines.

A message of one train meets these events, of which the two in brackets are left out when nothing
holds it up. `_sender` has the first two, and `_receiver` has WRITE and LANDED.

    DOORBELL -> READ -> SWITCHED -> [WRITE] -> LANDED -> SWITCHED (its ACK) -> COMPLETED
                            '-> [RELEASED]

The port serves trains in the order in which they come. So one number, the time at which it is next
free, stands for its whole queue.
"""

from rtl.nic.sender import ACK_INTERVAL
from rtl.spec.wire import ACK_BYTES
from sim.model._events import Kind, schedule
from sim.model._links import hold, link_from, link_to, occupy, spray_both, uplink
from sim.model._receiver import receive
from sim.model._records import NONE, compiled, compiled_apart
from sim.model._sender import packets_of, train_length, wire_bytes
from sim.model._tables import ACK_TRAIN, DOWN, FLAG_TRAIN, UP, State

_SHORT_QUEUE_SHARE = 16


@compiled
def is_long_wait(m: State, plane: int, cycles: float) -> bool:
    """A train that queues behind a small part of PFC's threshold cannot help to reach it.

    Such a train is not counted against the link by which it came, which saves a RELEASED event.
    """
    return cycles * m.config[0].link_rate * _SHORT_QUEUE_SHARE > m.planes[plane].pause_above


@compiled
def first_packet(m: State, wire: int) -> int:
    """The bytes that a switch must have of a train before it can pass any on."""
    return min(wire, m.config[0].packet_bytes)


@compiled_apart
def forward(
    m: State,
    now: float,
    tail_at: float,
    qp_row: int,
    wqe: int,
    offset: int,
    inlet: int,
    is_held: bool,
) -> None:
    """Queues a train at the port to its receiver, and then for the memory there.

    Its last packet is in the switch at `tail_at`. It counts against the link `inlet`, unless that
    is NONE, and `is_held` says whether it does so already.
    """
    config, row = m.config[0], m.qps[qp_row].receiver
    link, receiver = m.links[link_to(row)], m.nics[row]
    cable, wire = m.planes[link.plane].cable_delay, wire_bytes(m, wqe, offset)
    start = max(now, link.free_at)
    if offset != ACK_TRAIN:
        # A NIC whose memory falls behind pauses the switch. So the train may not arrive more than a
        # receive buffer ahead of the time at which all that came before it has been written.
        backlog = receiver.unwritten_bytes * receiver.write_cycles_per_byte
        unpaused_at = receiver.write_free_at + backlog - cable - config.rx_buffer_cycles
        link.paused_cycles += max(unpaused_at - start, 0.0)
        start = max(start, unpaused_at)
    waiting = (start - now) * config.link_rate + link.queued_bytes
    link.peak_queue_bytes = max(link.peak_queue_bytes, waiting)
    link.free_at = start + wire / config.link_rate
    link.bytes += wire
    end = max(link.free_at, tail_at + first_packet(m, wire) / config.link_rate)

    may_count = inlet != NONE and offset != ACK_TRAIN
    if is_held or (may_count and is_long_wait(m, link.plane, start - now)):
        hold(m, now, inlet, 0 if is_held else wire)
        schedule(m, end, Kind.RELEASED, inlet).offset = wire
    if offset == ACK_TRAIN:  # the switch gives it no priority over data
        schedule(m, end + cable + m.costs[0].acknowledge, Kind.COMPLETED, wqe)
        return

    size = train_length(m, wqe, offset)
    receiver.received_bytes += size
    packets_before = max(offset, 0) >> config.mtu_bits
    ends_message = offset == FLAG_TRAIN or offset + size == m.wqes[wqe].length
    acks = acks_within(packets_before, packets_of(m, size) - ends_message)
    if acks:
        return_acks(m, now, qp_row, m.qps[qp_row].nic, row, m.qps[qp_row].crosses, acks)
    head_at = min(start + config.mtu / config.link_rate, end) + cable
    receive(m, now, head_at, end + cable, qp_row, wqe, offset)


@compiled
def acks_within(packets_before: int, packets: int) -> int:
    """Every ACK_INTERVAL-th packet within a message asks for an ACK."""
    return (packets_before + packets) // ACK_INTERVAL - packets_before // ACK_INTERVAL


@compiled
def return_acks(
    m: State, now: float, qp_row: int, sender: int, receiver: int, crosses: int, acks: int
) -> None:
    """Takes their share of the links on the way back, but gives them no event."""
    size, near, far = acks * ACK_BYTES, m.nics[receiver].leaf, m.nics[sender].leaf
    occupy(m, now, link_from(receiver), size)
    occupy(m, now, link_to(sender), size)
    if crosses and m.config[0].sprays:
        spray_both(m, now, near, far, size)
    elif crosses:
        spine = m.spines[m.qps[qp_row].peer]
        m.links[uplink(m, near, spine, UP)].bytes += size
        m.links[uplink(m, far, spine, DOWN)].bytes += size
