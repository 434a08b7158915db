"""The queue of events: a timing wheel with a bucket for each cycle, so both ends are quick."""

import enum
from typing import Any

from sim.model._prefetch import fetch
from sim.model._records import NONE, compiled
from sim.model._tables import State

BUCKETS = 1 << 16
GROUP = 64
"""Buckets that are skipped together when all are empty."""


class Kind(enum.IntEnum):
    """Each comment gives the event's subject, and then what happens."""

    OFFER = 0  # a rank: its control block looks at the next subgraph
    FINISHED = 1  # a subgraph: it gives back its slot and credits
    FETCHED = 2  # a subgraph: more of its WQEs are in context RAM
    COMPLETED = 3  # a WQE: its completion reaches the core
    ADVANCE = 4  # an engine: its core turns from events to issuing
    STORED = 5  # a SET or REDUCE: its result is in memory, and so it completes
    REDUCE = 6  # an engine: its NMC starts on the next piece of work
    DOORBELL = 7  # a QP: it is given a WQE
    READ = 8  # a port: its NIC reads the next train from memory
    SWITCHED = 9  # the sending QP: a train's first packet is in the switch
    RELEASED = 10  # the sending port: a train that had to queue has left the switch
    LANDED = 11  # the receiving QP: a whole message is in memory
    RETRIED = 12  # the receiving QP: a message that had found no RECV comes again
    ACK_SWITCHED = 13  # the sending QP: the ACK of a message is in the switch
    LOAD = 14  # a processing element: it moves the next piece of its tile
    WRITE = 15  # the sending QP: its peer writes the next train to memory


@compiled
def allocate(m: State, time: float, kind: Kind, subject: int) -> int:
    """The row of a new event, which happens only once it is given to `enqueue`."""
    run = m.run[0]
    index = run.free_first
    if index == NONE:
        index = run.rows_used
        run.rows_used += 1
    else:
        run.free_first = m.events[index].next
        fetch(m.events, run.free_first)
    event = m.events[index]
    event.time, event.kind, event.subject, event.next = time, kind.value, subject, NONE
    run.pending += 1
    return index


@compiled
def enqueue(m: State, index: int) -> None:
    """Events of one cycle happen in the order in which they were queued."""
    place = max(int(m.events[index].time), m.run[0].cycle) % BUCKETS
    bucket = m.buckets[place]
    m.events[index].next = NONE
    if bucket.first == NONE:
        bucket.first = index
    else:
        m.events[bucket.last].next = index
    bucket.last = index
    m.occupancy[place // GROUP] += 1


@compiled
def schedule(m: State, time: float, kind: Kind, subject: int) -> Any:
    """Gives the event, so that the caller can set its other fields."""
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
            before, index = index, m.events[index].next
        if index != NONE:
            break
        run.cycle += 1 if m.occupancy[place // GROUP] else GROUP - place % GROUP
    event = m.events[index]
    if before == NONE:
        bucket.first = event.next
    else:
        m.events[before].next = event.next
    if bucket.last == index:
        bucket.last = before
    m.occupancy[place // GROUP] -= 1
    event.next, run.free_first = run.free_first, index
    run.pending -= 1
    return event


@compiled
def append_wqe(m: State, first: int, last: int, wqe: int) -> tuple[int, int]:
    """The two ends of a queue of WQEs, once `wqe` has joined it."""
    m.behind[wqe] = NONE
    if first == NONE:
        return wqe, wqe
    m.behind[last] = wqe
    return first, wqe


@compiled
def fail(m: State, status: Any, wqe: int) -> None:
    """Ends the run after this event."""
    run = m.run[0]
    if not run.fault:
        run.fault, run.faulty_wqe = status.value, wqe
