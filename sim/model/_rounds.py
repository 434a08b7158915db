"""The short cut for large runs, in which a NIC has one event for a whole round of packets.

A NIC's QPs take turns packet by packet, so over a round each is a steady flow. A round gives every
flow its share, and books that at once on all that lies ahead: memory, links, and the memory at the
other end. Each of those is a queue that drains at its own rate, and a share has arrived when the
slowest has passed it. So a message that ends is known to land at some later time, and the words
that it changes are marked with that time.

    [DOORBELL] -> ROUND -> ... -> ROUND -> ACKED -> [COMPLETED]
                    '-> [RELEASED]

Nothing here assumes that ranks are alike, or start together. `_pace` says which runs may use it.
"""

from typing import Any

from rtl.spec.wire import ACK_BYTES, PACKET_OVERHEAD_BYTES, PAYLOAD_ALIGNMENT, RETH_BYTES
from rtl.spec.wqe import FLAG_BYTES
from sim.model._events import Kind, append_wqe, schedule
from sim.model._launches import source_of, target_of
from sim.model._links import hold, link_from, link_to, spray_both, uplink
from sim.model._memory import SIGNAL, book, change_word, place_of_flag, store_bytes, tier_of
from sim.model._pointers import fetch
from sim.model._records import NONE, compiled, compiled_apart
from sim.model._sender import keep_reading, packets_of
from sim.model._switch import acks_within, first_packet, is_long_wait, return_acks
from sim.model._tables import DOWN, READ, UP, WRITE, State

_FLAG_WIRE_BYTES = PACKET_OVERHEAD_BYTES + RETH_BYTES + FLAG_BYTES


@compiled
def _flow_row(nic: Any, place: int) -> int:
    """Where the flow lies that is so far back in a NIC's ring."""
    place += nic.turn
    return nic.first_flow + (place - nic.qps if place >= nic.qps else place)


@compiled
def _begin(m: State, nic: Any, flow: Any, wqe: int) -> None:
    """Copies what a round needs of a message, so that it need not read the WQE."""
    entry = m.wqes[wqe]
    flow.wqe, flow.left, flow.packets_sent, flow.word = wqe, entry.length, 0, NONE
    flow.source_tier, flow.target_tier = tier_of(m, entry.source), tier_of(m, entry.target)
    if entry.mode & SIGNAL:
        flow.word = place_of_flag(m, entry.operand, m.ranks[nic.rank].number)


@compiled
def on_doorbell(m: State, now: float, qp_row: int, wqe: int) -> None:
    qp = m.qps[qp_row]
    if qp.send_first == NONE:
        nic = m.nics[qp.nic]
        flow = m.flows[_flow_row(nic, nic.flows)]
        flow.qp, flow.receiver, flow.crosses = qp_row, qp.receiver, qp.crosses
        _begin(m, nic, flow, wqe)
        nic.flows += 1
        keep_reading(m, now, qp.nic)
    qp.send_first, qp.send_last = append_wqe(m, qp.send_first, qp.send_last, wqe)


@compiled
def _fetch_ahead(m: State, nic: Any, turns: int, share: int) -> None:
    """The rows at the other ends lie far apart, so it pays to ask for them all at once."""
    for place in range(turns):
        flow = m.flows[_flow_row(nic, place)]
        fetch(m.nics, flow.receiver)
        fetch(m.links, link_from(flow.receiver))
        fetch(m.links, link_to(flow.receiver))
        if flow.left <= share << m.config[0].mtu_bits:
            fetch(m.words, (flow.receiver // m.config[0].nics, flow.word))
            fetch(m.wqes, flow.wqe)
            fetch(m.wqes, m.behind[flow.wqe])
            fetch(m.qps, flow.qp)


@compiled_apart
def on_round(m: State, now: float, row: int) -> None:
    config, nic, link = m.config[0], m.nics[row], m.links[link_from(row)]
    nic.read_pending = False
    if link.paused:
        return
    turns = min(nic.flows, config.round_packets)
    share = min(config.round_packets // turns, config.train_bytes >> config.mtu_bits)
    span = turns * share * config.packet_bytes / config.link_rate
    if config.looks_ahead:
        _fetch_ahead(m, nic, turns, share)
    nic.scheduler_free_at = max(nic.scheduler_free_at, now)
    latency = m.tiers[m.flows[_flow_row(nic, 0)].source_tier].latency
    opens_at = max(link.free_at, now + latency) + m.planes[link.plane].cable_delay

    # What has not left the switch by the end of a full round counts towards a pause. It is all
    # released together, at the mean of the times at which its bytes leave.
    held, byte_cycles = 0.0, 0.0
    for _ in range(turns):
        flow, left = m.flows[_flow_row(nic, 0)], share
        while left > 0 and flow.wqe != NONE:
            packets = min(left, packets_of(m, flow.left))
            wire, through_at = _send(m, now, opens_at, row, flow, packets)
            left -= packets
            excess = through_at - opens_at - span
            if is_long_wait(m, link.plane, excess):
                part = min(excess / span, 1.0)
                held += wire * part
                byte_cycles += wire * part * (through_at - part * span / 2)
        if flow.wqe == NONE:
            nic.flows -= 1
        elif nic.flows < nic.qps:
            m.flows[_flow_row(nic, nic.flows)] = flow
        nic.turn = _flow_row(nic, 1) - nic.first_flow
    if held >= 1:
        hold(m, now, link_from(row), int(held))
        # The round was booked ahead of its time, and so is its release, less PFC's way back.
        released_at = byte_cycles / held - m.planes[link.plane].cable_delay
        schedule(m, released_at, Kind.RELEASED, link_from(row)).offset = int(held)
    nic.next_read_at = link.free_at - config.read_ahead
    keep_reading(m, now, row)


@compiled
def _send(
    m: State, now: float, opens_at: float, row: int, flow: Any, packets: int
) -> tuple[int, float]:
    """Moves packets of one message. Gives their bytes on the wire, and when they leave the switch.

    The round's first bytes reach the switch at `opens_at`.
    """
    config, nic, receiver = m.config[0], m.nics[row], m.nics[flow.receiver]
    size = min(flow.left, packets << config.mtu_bits)
    ends = size == flow.left
    signals = ends and flow.word != NONE
    wire = size + -size % PAYLOAD_ALIGNMENT + packets * PACKET_OVERHEAD_BYTES
    wire += 0 if flow.packets_sent else RETH_BYTES
    if signals:
        wire = wire + _FLAG_WIRE_BYTES if size else _FLAG_WIRE_BYTES
    link, packet = m.links[link_to(flow.receiver)], first_packet(m, wire)
    cable, stored = m.planes[link.plane].cable_delay, packet / config.link_rate

    tail_at = _transmit(m, now, row, flow, size, packets, wire) + cable + stored
    start = max(link.free_at, opens_at + stored)
    waiting = (start - opens_at - config.round_cycles) * config.link_rate
    link.peak_queue_bytes = max(link.peak_queue_bytes, waiting)
    link.free_at = start + wire / config.link_rate
    link.bytes += wire
    through_at = max(tail_at, link.free_at)
    if flow.crosses:
        crossed_at = spray_both(m, opens_at, nic.leaf, receiver.leaf, wire)
        through_at = max(through_at, crossed_at) + 2 * packet / config.uplink_rate
    written_at = _write(m, now, opens_at, through_at, flow, size)

    acks = acks_within(flow.packets_sent, packets - ends) + ends
    if acks:
        return_acks(m, now, flow.qp, row, flow.receiver, flow.crosses, acks)
    nic.sent_bytes += size + FLAG_BYTES * signals
    receiver.received_bytes += size + FLAG_BYTES * signals
    flow.left -= size
    flow.packets_sent += packets
    if ends:
        _land(m, written_at + cable, row, flow, size)
    return wire, through_at


@compiled
def _transmit(
    m: State, now: float, row: int, flow: Any, size: int, packets: int, wire: int
) -> float:
    """When the last packet has left the NIC. The scheduler, memory or the link sets the pace."""
    config, nic, link = m.config[0], m.nics[row], m.links[link_from(row)]
    tier, visit = flow.source_tier, m.costs[0].visit
    cycles_per_byte = book(m, now, nic.rank, tier, READ, size) / config.nic_width
    latency = m.tiers[tier].latency if size else 0.0
    data_at = max(nic.scheduler_free_at + latency, nic.read_free_at)
    nic.scheduler_free_at += visit * packets + m.costs[0].signal * (flow.word != NONE)
    nic.read_free_at = data_at + size * cycles_per_byte
    start = max(link.free_at, data_at + min(size, config.mtu) * cycles_per_byte)
    last_packet = first_packet(m, wire) / config.send_rate
    link.free_at = max(start + wire / config.send_rate, nic.read_free_at + last_packet)
    link.bytes += wire
    return link.free_at


@compiled
def _write(m: State, now: float, opens_at: float, through_at: float, flow: Any, size: int) -> float:
    """When the receiver would have given it all to memory, were its cable of no length."""
    config, nic = m.config[0], m.nics[flow.receiver]
    # Shares come together in an incast, but the link lets memory see no more than its own rate.
    nic.booked_until = max(nic.booked_until, now)
    room = (now + 2 * config.round_cycles - nic.booked_until) * config.link_rate
    booked = min(size, max(int(room), 0))
    nic.booked_until += booked / config.link_rate
    cycles_per_byte = book(m, now, nic.rank, flow.target_tier, WRITE, booked) / config.nic_width
    if booked < size:
        tier = flow.target_tier
        m.channels[nic.rank, tier, WRITE if m.tiers[tier].duplex else READ].bytes += size - booked
    cycles_per_byte = max(cycles_per_byte, config.least_receive_pace)
    nic.write_free_at = max(nic.write_free_at, opens_at) + size * cycles_per_byte

    link = m.links[link_to(flow.receiver)]
    unpaused_at = nic.write_free_at - config.rx_buffer_cycles
    if unpaused_at > link.free_at:
        link.paused_cycles += unpaused_at - link.free_at
        link.free_at = unpaused_at
    tail = size - ((packets_of(m, size) - 1) << config.mtu_bits)
    return max(through_at + tail * cycles_per_byte, nic.write_free_at)


@compiled
def _land(m: State, written_at: float, row: int, flow: Any, size: int) -> None:
    """Ends a message, and turns its flow to the next."""
    config, wqe, nic = m.config[0], flow.wqe, m.nics[row]
    entry, rank = m.wqes[wqe], m.nics[flow.receiver].rank
    tier = flow.target_tier if size else tier_of(m, entry.operand)
    landed_at = written_at + (m.tiers[tier].latency if size or flow.word != NONE else 0.0)
    landed_at += (m.costs[0].beat - 1) * min(size, config.mtu) / config.nic_width
    qp = m.qps[flow.qp]
    landed_at = qp.landed_at = max(landed_at, qp.landed_at)
    store_bytes(m, landed_at, rank, target_of(m, wqe), entry.length, nic.rank, source_of(m, wqe))
    if flow.word != NONE:
        change_word(m, landed_at, rank, flow.word, m.ranks[nic.rank].number)

    way_back = 2 * (ACK_BYTES / config.link_rate + m.planes[entry.nic].cable_delay)
    acked = schedule(m, landed_at + way_back + m.costs[0].acknowledge, Kind.ACKED, wqe)
    acked.wqe, acked.offset = row, m.nics[flow.receiver].leaf if flow.crosses else NONE
    flow.wqe = qp.send_first = m.behind[wqe]
    if flow.wqe != NONE:
        _begin(m, nic, flow, flow.wqe)


@compiled
def ack_delay(m: State, now: float, sender: int, leaf: int) -> float:
    """How long an ACK that is due now has had to queue. It crossed from `leaf`, if any."""
    config, link = m.config[0], m.links[link_to(sender)]
    free_at = link.free_at
    for bundle in range(0 if leaf == NONE else config.bundles):
        down = m.links[uplink(m, m.nics[sender].leaf, bundle, DOWN)]
        free_at = max(free_at, m.links[uplink(m, leaf, bundle, UP)].free_at, down.free_at)
    # Links are booked ahead by the reads, by a cable, and by up to a round.
    ahead = config.read_ahead + m.planes[link.plane].cable_delay + config.round_cycles
    return free_at - now - ahead
