"""The queue of events: a wheel with a bucket for each cycle, so both ends take constant time."""

import enum
from typing import Any

from sim.model._prefetch import fetch
from sim.model._tables import NONE, State, compiled

BUCKETS = 1 << 16
GROUP = 64
"""Buckets that are skipped together when all are empty."""


class Kind(enum.IntEnum):
    OFFER = 0  # the control block looks at its next subgraph
    FINISHED = 1  # a subgraph gives back its slot
    FETCHED = 2
    COMPLETED = 3
    ADVANCE = 4  # the core turns from events to issuing
    STORED = 5  # a SET or REDUCE is in memory
    REDUCE = 6  # the NMC starts on its next piece
    DOORBELL = 7
    READ = 8  # a NIC reads its next train
    SWITCHED = 9  # a train's first packet is in the switch
    RELEASED = 10  # a train that queued has left the switch
    LANDED = 11  # a message is in the peer's memory
    RETRIED = 12  # so is one that had found no RECV
    ACK_SWITCHED = 13
    LOAD = 14  # a processing element asks for its next piece
    WRITE = 15  # a NIC writes its next train


@compiled
def allocate(m: State, time: float, kind: Kind, subject: int) -> int:
    """The row of a new event, which happens only once it is given to `enqueue`."""
    run = m.run[0]
    index = run.spare
    if index == NONE:
        index = run.used
        run.used += 1
    else:
        run.spare = m.events[index].link
        fetch(m.events, run.spare)
    event = m.events[index]
    event.time, event.kind, event.subject, event.link = time, kind.value, subject, NONE
    run.pending += 1
    return index


@compiled
def enqueue(m: State, index: int) -> None:
    """Events of one cycle happen in the order in which they were queued."""
    place = max(int(m.events[index].time), m.run[0].cycle) % BUCKETS
    bucket = m.buckets[place]
    m.events[index].link = NONE
    if bucket.first == NONE:
        bucket.first = index
    else:
        m.events[bucket.last].link = index
    bucket.last = index
    m.occupancy[place // GROUP] += 1


@compiled
def schedule(m: State, time: float, kind: Kind, subject: int) -> Any:
    """Gives the event, for its other fields."""
    index = allocate(m, time, kind, subject)
    enqueue(m, index)
    return m.events[index]


@compiled
def take(m: State) -> Any:
    """The earliest event, of which there must be one. It is valid until the next `schedule`."""
    run = m.run[0]
    while True:
        place = run.cycle % BUCKETS
        bucket, before = m.buckets[place], NONE
        index = bucket.first
        while index != NONE and m.events[index].time >= run.cycle + 1:  # due on a later turn
            before, index = index, m.events[index].link
        if index != NONE:
            break
        run.cycle += 1 if m.occupancy[place // GROUP] else GROUP - place % GROUP
    event = m.events[index]
    if before == NONE:
        bucket.first = event.link
    else:
        m.events[before].link = event.link
    if bucket.last == index:
        bucket.last = before
    m.occupancy[place // GROUP] -= 1
    event.link, run.spare = run.spare, index
    run.pending -= 1
    return event


@compiled
def append(links: Any, first: int, last: int, item: int) -> tuple[int, int]:
    """The two ends of a list, with `item` added."""
    links[item] = NONE
    if first == NONE:
        return item, item
    links[last] = item
    return first, item


@compiled
def fail(m: State, status: Any, wqe: int) -> None:
    """Ends the run after this event."""
    run = m.run[0]
    if not run.fault:
        run.fault, run.faulty_wqe = status.value, wqe
