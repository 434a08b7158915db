"""The queue of events: a timing wheel with a bucket for each tick, so both ends are quick.

A tick is one cycle, or with rounds a few. An event that is due more than a turn of the wheel ahead
waits in a heap. So the time that a run takes does not depend on how far apart its events are.
"""

import enum
from typing import Any

from sim.model import _heap as heap
from sim.model._pointers import fetch
from sim.model._records import NONE, compiled
from sim.model._tables import State

BUCKETS = 1 << 16
GROUP = 64
"""Buckets that are skipped together when all are empty."""
MAX_CYCLES = 1 << 48
"""The longest run. Times are floats, which up to here still tell a thirty-second of a cycle."""


class Kind(enum.IntEnum):
    """Each comment gives the event's subject, and then what happens."""

    OFFER = 0  # a stream: it looks at its next entry
    FINISHED = 1  # a subgraph: it gives back its slot and credits
    FETCHED = 2  # a subgraph: more of its WQEs are in context RAM
    COMPLETED = 3  # a WQE: its completion reaches the core
    ADVANCE = 4  # an engine: its core turns from events to issuing
    STORED = 5  # a SET or REDUCE: its result is in memory, and so it completes
    REDUCE = 6  # an engine: its NMC starts on the next piece of work
    DOORBELL = 7  # a QP: it is given a WQE
    READ = 8  # a NIC: it reads the next train from memory
    SWITCHED = 9  # the sending QP: a train's first packet is in the first switch
    RELEASED = 10  # a link: a train that came by it, and had to queue, has left the switch
    LANDED = 11  # the receiving QP: a whole message is in memory
    RETRIED = 12  # the receiving QP: a message that had found no RECV comes again
    CREDIT = 13  # the link to a NIC: it may have credit for the first train that waits
    LOAD = 14  # a processing element: it moves the next piece of its tile
    WRITE = 15  # the sending QP: its peer writes the next train to memory
    TASK_GIVEN = 16  # a rank: the task of one of its streams reaches the grid
    TASK_ENDED = 17  # a packet: the grid has done its task
    REDUCE_GIVEN = 18  # a REDUCE: it reaches the NMC, from a dispatcher that may have been held up
    AT_SPINE = 19  # the sending QP: a train's first packet is in the spine
    AT_LEAF = 20  # the sending QP: and in the last leaf
    SENT = 21  # an uplink: a train of `offset` bytes has passed it, which came by the link `wqe`
    ROUND = 22  # a NIC: it sends a round
    ACKED = 23  # a WQE: its ACK, by the leaf `offset` to the NIC `wqe`, is due if nothing queues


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
def allocate_train(
    m: State, time: float, tail_at: float, kind: Kind, qp_row: int, wqe: int, offset: int
) -> int:
    index = allocate(m, time, kind, qp_row)
    event = m.events[index]
    event.wqe, event.offset, event.tail_at = wqe, offset, tail_at
    return index


@compiled
def discard(m: State, index: int) -> None:
    """Frees the row of an event that is in no queue."""
    run = m.run[0]
    m.events[index].next, run.free_first = run.free_first, index
    run.pending -= 1


@compiled
def enqueue(m: State, index: int) -> None:
    """Events of one tick happen in the order in which they were queued."""
    run, time = m.run[0], m.events[index].time
    tick = int(min(time, MAX_CYCLES)) >> m.config[0].tick_bits
    if not time < MAX_CYCLES:
        run.is_too_long = True
    elif tick < run.tick + BUCKETS:
        _put_in_bucket(m, max(tick, run.tick), index)
    else:
        heap.push(m.distant, run.distant, tick, run.distant_ever, index)
        run.distant += 1
        run.distant_ever += 1


@compiled
def bucket_of(tick: int) -> int:
    return tick & BUCKETS - 1


@compiled
def _put_in_bucket(m: State, tick: int, index: int) -> None:
    place = bucket_of(tick)
    bucket = m.buckets[place]
    m.events[index].next = NONE
    if bucket.first == NONE:
        bucket.first = index
    else:
        m.events[bucket.last].next = index
    bucket.last = index
    m.occupancy[place // GROUP] += 1
    m.run[0].in_buckets += 1


@compiled
def schedule(m: State, time: float, kind: Kind, subject: int) -> Any:
    """Gives the event, so that the caller can set its other fields."""
    index = allocate(m, time, kind, subject)
    enqueue(m, index)
    return m.events[index]


@compiled
def schedule_train(
    m: State, time: float, tail_at: float, kind: Kind, qp_row: int, wqe: int, offset: int
) -> None:
    enqueue(m, allocate_train(m, time, tail_at, kind, qp_row, wqe, offset))


@compiled
def _turn_wheel(m: State) -> None:
    """Moves on from an empty bucket, and brings in the distant events that are then in reach."""
    run = m.run[0]
    place = bucket_of(run.tick)
    if run.in_buckets:
        run.tick += 1 if m.occupancy[place // GROUP] else GROUP - place % GROUP
    else:
        run.tick = m.distant[0].tick
    while run.distant and m.distant[0].tick < run.tick + BUCKETS:
        _put_in_bucket(m, m.distant[0].tick, m.distant[0].event)
        heap.pop(m.distant, run.distant)
        run.distant -= 1


@compiled
def take(m: State) -> Any:
    """The earliest event, of which there must be one. It is valid until the next `schedule`."""
    run = m.run[0]
    while m.buckets[bucket_of(run.tick)].first == NONE:
        _turn_wheel(m)
    place = bucket_of(run.tick)
    index = m.buckets[place].first
    event = m.events[index]
    m.buckets[place].first = event.next
    m.occupancy[place // GROUP] -= 1
    run.in_buckets -= 1
    discard(m, index)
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
