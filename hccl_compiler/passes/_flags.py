"""Decides which flags a lane raises, and where their receivers wait for them.

An arrival flag tells a member that a peer's data is there. A ready flag tells a member that a peer
has started the collective, in this launch. Any flag from that peer says as much, so a ready flag is
raised only where no other would do.

In the example, both WRITEs raise a flag, and the root waits for the two before its REDUCE in row 0.
Those members hear nothing else from the root, so nothing would keep them from running launches
ahead of it. They wait for a ready flag after their last row:

>>> flags = plan_flags(schedule, collective)
>>> table(**flags._asdict())
row  sender receiver raised_by awaited_at
  0       0        2        -1          3
  1       0        1        -1          3
  2       2        0         2          0
  3       1        0         1          0
"""

from typing import NamedTuple

import numpy as np

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.columns import (
    Ints,
    joined,
    offsets_in_runs,
    run_numbers,
    run_starts,
    stable_order,
)
from hccl_compiler.passes.dataflow import Action
from hccl_compiler.passes.schedule import Schedule

AT_START = -1
"""In place of a row: the flag has a WRITE of its own, before its sender's first row."""

_ALL_HEAR_FROM_ALL = frozenset(
    {Kind.ALL_REDUCE, Kind.REDUCE_SCATTER, Kind.ALL_GATHER, Kind.ALL_TO_ALL, Kind.BARRIER}
)


class Flags(NamedTuple):
    """Those that a member awaits at the same row are in the order in which they should arrive."""

    sender: Ints
    receiver: Ints
    raised_by: Ints
    """The row of the schedule whose WRITE raises it."""
    awaited_at: Ints
    """The row before which the receiver waits. That may be one past the schedule's last."""


def plan_flags(schedule: Schedule, collective: Collective) -> Flags:
    arrivals = _arrival_flags(schedule, collective.members)
    ready = _ready_flags(schedule, collective, arrivals)
    return Flags(*(joined(*columns) for columns in zip(ready, arrivals, strict=True)))


def _arrival_flags(schedule: Schedule, members: int) -> Flags:
    """A batch is a member's WRITEs to one peer in one time slot.

    A batch raises a flag if the peer reads it, or if it is the last to that peer, which must not
    finish before its output is whole. A QP delivers in order, so that covers earlier batches too.
    """
    count = len(schedule.action)
    is_write = schedule.action == Action.WRITE
    link = schedule.member * members + schedule.holder
    starts = run_starts(link, schedule.moment)  # a slot's REDUCEs and COPYs count as a batch here
    batch = run_numbers(starts)
    first_row, last_row = np.flatnonzero(starts), np.flatnonzero(np.roll(starts, -1))

    # The WAIT goes before the first batch that reads this one, or else after the last row. A batch
    # waits as a whole, and so with one WAIT. Parts that left early would also take the link from
    # more urgent WRITEs.
    first_user = np.full(len(first_row), count)
    user, write = schedule.remote_needs
    np.minimum.at(first_user, batch[write], first_row[batch[user]])
    is_flagged = first_user < count
    by_link = stable_order(link[first_row])
    is_flagged[by_link[np.roll(run_starts(link[first_row][by_link]), -1)]] = True  # its last batch

    flagged = np.flatnonzero(is_flagged & is_write[starts])
    row = last_row[flagged]
    turn = (schedule.holder[row] - schedule.member[row]) % members
    flagged = flagged[stable_order(schedule.moment[row] * members + turn)]
    row = last_row[flagged]
    return Flags(schedule.member[row], schedule.holder[row], row, first_user[flagged])


def _ready_flags(schedule: Schedule, collective: Collective, arrivals: Flags) -> Flags:
    """A writer must hear from each peer before its first WRITE to it that `needs_ready`.

    If it has no such WRITE, it must still hear from that peer before it ends. Or else it could get
    two launches ahead, and overwrite landing space and flags that the peer has yet to read. Where
    all members' outputs depend on all members, that goes without saying.
    """
    members, count = collective.members, len(schedule.action)
    rows = np.flatnonzero(schedule.needs_ready)
    writer, owner, deadline = schedule.member[rows], schedule.holder[rows], rows
    if collective.kind not in _ALL_HEAR_FROM_ALL:
        writer, owner = joined(writer, arrivals.sender), joined(owner, arrivals.receiver)
        deadline = joined(deadline, np.full(len(arrivals.sender), count))

    # Each pair's earliest deadline needs a flag, unless an arrival is awaited by then. A WAIT sorts
    # before a deadline at the same row, as it is listed first and the sort is stable.
    writer, owner = joined(arrivals.receiver, writer), joined(arrivals.sender, owner)
    row = joined(arrivals.awaited_at, deadline)
    pair = owner * members + (owner - writer) % members  # the member below sends to it first
    order = stable_order(pair * (count + 1) + row)
    earliest = order[run_starts(pair[order])]
    needed = earliest[earliest >= len(arrivals.sender)]
    if schedule.turn:  # so that the work of one rack looks like that of the next
        needed = needed[stable_order(schedule.turn(writer[needed], owner[needed]))]
    writer, owner, row = writer[needed], owner[needed], row[needed]
    return Flags(owner, writer, np.full(len(row), AT_START), _gathered(writer, row, count))


def _gathered(writer: Ints, row: Ints, end: int) -> Ints:
    """Moves WAITs forward, so that a member waits for 1, 2, 4, ... ready flags at a time.

    Its first WRITE then leaves as early as it can, and the later ones need few WAITs. Ready flags
    are raised before all else, so to wait sooner for one cannot deadlock.
    """
    order = stable_order(writer * (end + 1) + row)
    order = order[row[order] < end]
    _, doublings = np.frexp(offsets_in_runs(run_starts(writer[order])) + 1)
    starts = run_starts(writer[order], doublings)
    gathered = row.copy()
    gathered[order] = row[order][starts][run_numbers(starts)]
    return gathered
