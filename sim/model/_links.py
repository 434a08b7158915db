"""The rows of `State.links`, and PFC.

A switch counts a packet against the link by which it came in, until it has left again. When it
holds too much from one link, it pauses that link's sender.
"""

from sim.model._records import compiled
from sim.model._tables import DOWN, UP, State


@compiled
def link_from(nic_row: int) -> int:
    return 2 * nic_row + UP


@compiled
def link_to(nic_row: int) -> int:
    return 2 * nic_row + DOWN


@compiled
def uplink(m: State, leaf: int, bundle: int, direction: int) -> int:
    return 2 * (len(m.nics) + leaf * m.config[0].bundles + bundle) + direction


@compiled
def hold(m: State, now: float, row: int, size: int) -> None:
    """The switch at the end of a link takes in `size` bytes that cannot leave at once."""
    link = m.links[row]
    plane = m.planes[link.plane]
    link.held_bytes += size
    if row < 2 * len(m.nics):
        plane.peak_ingress_bytes = max(plane.peak_ingress_bytes, link.held_bytes)
    if link.held_bytes > plane.pause_above and not link.paused:
        link.paused, link.paused_at = True, now


@compiled
def release(m: State, now: float, row: int, size: int) -> bool:
    """Those bytes have left the switch. Gives whether that ends a pause."""
    link = m.links[row]
    plane = m.planes[link.plane]
    link.held_bytes -= size
    if not link.paused or link.held_bytes > plane.resume_below:
        return False
    resumed_at = now + (plane.cable_delay if row < 2 * len(m.nics) else 0.0)  # PFC's way back
    link.paused_cycles += max(resumed_at - max(link.paused_at, link.free_at), 0.0)
    link.paused, link.free_at = False, max(link.free_at, resumed_at)
    return True


@compiled
def occupy(m: State, now: float, row: int, size: int) -> None:
    """Takes a link of a NIC for some bytes that need no event, such as those of ACKs."""
    link = m.links[row]
    link.free_at = max(link.free_at, now) + size / m.config[0].link_rate
    link.bytes += size


@compiled
def join_queue(m: State, row: int, index: int, size: int) -> None:
    """Has a train wait for a link. `index` is the row of the event that will take it further."""
    link = m.links[row]
    if link.queued_bytes:
        m.events[link.queue_last].next = index
    else:
        link.queue_first = index
    link.queue_last = index
    link.queued_bytes += size


@compiled
def leave_queue(m: State, row: int, size: int) -> None:
    link = m.links[row]
    link.queue_first = m.events[link.queue_first].next
    link.queued_bytes -= size


@compiled
def spray(
    m: State, now: float, leaf: int, other: int, direction: int, size: int, packet: int
) -> tuple[float, float]:
    """Spreads bytes evenly over those of a leaf's uplinks whose spines reach the other leaf too.

    Gives when the first `packet` of them is through, and when all are.
    """
    config, spines = m.config[0], 0
    for bundle in range(config.bundles):
        spines += min(m.widths[leaf, bundle], m.widths[other, bundle])
    head_at, end, each = now, now, size / spines
    for bundle in range(config.bundles):
        if m.widths[leaf, bundle] and m.widths[other, bundle]:
            link = m.links[uplink(m, leaf, bundle, direction)]
            start = max(now, link.free_at)
            waiting = (start - now - config.round_cycles) * config.uplink_rate
            link.peak_queue_bytes = max(link.peak_queue_bytes, waiting)
            link.free_at = start + each / config.uplink_rate
            link.bytes += each
            # The last leaf restores the order, so a short packet does not pass a long one.
            link.head_at = max(link.head_at, start + packet / config.uplink_rate)
            head_at, end = max(head_at, link.head_at), max(end, link.free_at)
    return head_at, max(head_at, end)


@compiled
def spray_both(m: State, now: float, leaf: int, other: int, size: int) -> float:
    """Takes the way up from one leaf and down to the other at once, and gives when it is free."""
    return max(
        spray(m, now, leaf, other, UP, size, 0)[1], spray(m, now, other, leaf, DOWN, size, 0)[1]
    )
