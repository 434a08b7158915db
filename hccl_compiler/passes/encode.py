"""Adds flow control to a schedule, and encodes it as WQEs.

Data moves by WRITE. A 4-byte WRITE behind it on the same QP raises a flag, on which the receiver
WAITs. Each flag is raised once. No RECV is needed, so a late rank cannot cause RNR back-off.

In the example, let the flags lie at 4000. The root, whose four WQEs come first, WAITs before each
REDUCE. Its second REDUCE also waits for the first, two WQEs back, to complete. Each of the other
members follows its data with a flag:

>>> class OneQp:
...     def between(self, member, peer): return 0, 0
...     def rkey(self, address): return 0
>>> wqes, counts = encode(schedule, collective, OneQp(), window=16, allocate_flags=lambda n: 4000)
>>> counts.tolist()
[4, 2, 2]
>>> table(opcode=[Opcode(code).name for code in wqes["opcode"]], source=wqes["source"],
...       target=wqes["target"], length=wqes["length"], sync=wqes["wqe_sync"])
row  opcode  source  target  length    sync
  0    WAIT    4004       0       0       0
  1  REDUCE    1000    3000     256       0
  2    WAIT    4008       0       0       0
  3  REDUCE    3000    2000     256       2
  4   WRITE    1000    3000     256       0
  5   WRITE    4000    4004       4       0
  6   WRITE    1000    3256     256       0
  7   WRITE    4000    4008       4       0
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.collective import Collective
from hccl_compiler.columns import (
    Ints,
    Mask,
    joined,
    offsets_in_runs,
    positions,
    run_numbers,
    run_starts,
    stable_order,
)
from hccl_compiler.passes.dataflow import Action
from hccl_compiler.passes.schedule import Schedule
from rtl.spec.wqe import FLAG_BYTES, WQE_DTYPE, Compare, Opcode, ReduceOp

RAISED = 1
"""The value of a flag once raised. The word before a lane's flags holds it, as their source."""


class Links(Protocol):
    def between(self, member: Ints, peer: Ints) -> tuple[Ints, Ints]:
        """The NIC and QP by which each member reaches its peer."""
        ...

    def rkey(self, address: Ints) -> Ints:
        """The key of the memory region that holds each address."""
        ...


class _Place(enum.IntEnum):
    """Where a WQE goes, beside the row of the schedule that it serves."""

    ANNOUNCE = 0  # a WRITE that raises a ready flag, before the member's first row
    WAIT = 1
    NOP = 2  # carries a wqe_sync for which the row's own WQE has no room
    ROW = 3
    FLAG = 4  # a WRITE that tells the peer that the row has arrived


@dataclass(frozen=True)
class _Flags:
    sender: Ints
    receiver: Ints
    raise_at: Ints
    await_at: Ints
    """Sort keys of the WRITE and of the WAIT."""


def encode(
    schedule: Schedule,
    collective: Collective,
    links: Links,
    *,
    window: int,
    allocate_flags: Callable[[int], int],
) -> tuple[NDArray[np.void], Ints]:
    """The WQEs of one subgraph for each member, back to back, and how many each has."""
    members, count = collective.members, len(schedule.action)

    def at(member: Ints, row: Ints | int, place: _Place) -> Ints:
        """A key that sorts WQEs by member, row and place. A row past the last one is allowed."""
        return (member * (count + 1) + row) * len(_Place) + place

    flags = _join(_ready_flags(schedule, members, at), _arrival_flags(schedule, members, at))
    rows = np.flatnonzero(schedule.length)  # a barrier's rows are empty, and leave only flags
    user, needed, on_nop = _completions(schedule, window)
    nops = user[on_nop]
    keys = [
        at(schedule.member[rows], rows, _Place.ROW),
        at(schedule.member[nops], nops, _Place.NOP),
        flags.raise_at,
        flags.await_at,
    ]
    key = joined(*keys)
    # Where in `wqes` each WQE of those four lists goes.
    row_index, nop_index, raise_index, await_index = np.split(
        positions(stable_order(key)), np.cumsum([len(each) for each in keys])[:-1]
    )
    wqes = np.zeros(len(key), WQE_DTYPE)
    _encode_rows(wqes, row_index, schedule, rows, collective, links)
    if len(flags.sender):
        _encode_flags(wqes, raise_index, await_index, flags, links, allocate_flags)

    index = np.zeros(count, np.int64)
    index[rows] = row_index
    carrier = index[user]  # the WQE whose wqe_sync holds each dependency
    carrier[on_nop] = nop_index
    distance = carrier - index[needed]
    wqes["opcode"][nop_index] = Opcode.NOP
    # A WQE that is a whole window back has completed already, so it needs no wqe_sync.
    wqes["wqe_sync"][carrier] = distance * (distance < window)
    return wqes, np.bincount(key // (len(_Place) * (count + 1)), minlength=members)


_Key = Callable[[Ints, Ints | int, _Place], Ints]


def _ready_flags(schedule: Schedule, members: int, at: _Key) -> _Flags:
    """As it starts, a member tells those who will write to its output that they may."""
    rows = np.flatnonzero(schedule.needs_ready)
    writer, owner = schedule.member[rows], schedule.holder[rows]
    # One flag for each pair, which the writer awaits before its first WRITE. The owner tells first
    # the member just below it, as that one sends to it first.
    _, first = np.unique(owner * members + (owner - writer) % members, return_index=True)
    rows, writer, owner = rows[first], writer[first], owner[first]
    return _Flags(owner, writer, at(owner, 0, _Place.ANNOUNCE), at(writer, rows, _Place.WAIT))


def _arrival_flags(schedule: Schedule, members: int, at: _Key) -> _Flags:
    """A batch is a member's WRITEs to one peer in one time slot.

    A flag follows a batch if the peer reads it, or if it is the last to that peer, which must not
    finish before its output is whole. A QP delivers in order, so that covers earlier batches too.
    """
    count = len(schedule.action)
    writes = np.flatnonzero(schedule.action == Action.WRITE)
    link = schedule.member[writes] * members + schedule.holder[writes]
    starts = run_starts(link, schedule.moment[writes])
    batch = np.zeros(count, np.int64)
    batch[writes] = run_numbers(starts)
    last_row = writes[np.roll(starts, -1)]

    # The WAIT goes before the first row that reads the batch, or else after the last row.
    first_user = np.full(len(last_row), count)
    user, write = schedule.remote_needs
    # A batch waits as a whole. Parts that left early would take the link from more urgent WRITEs.
    leader = np.arange(count)
    leader[writes] = writes[starts][batch[writes]]
    np.minimum.at(first_user, batch[write], leader[user])
    is_read = first_user < count
    is_flagged = is_read.copy()
    _, from_end = np.unique(link[starts][::-1], return_index=True)  # each link's last batch
    is_flagged[len(last_row) - 1 - from_end] = True

    # WAITs before the same row go in the order in which their flags should arrive.
    flagged = np.flatnonzero(is_flagged)
    row = last_row[flagged]
    arrival = (schedule.holder[row] - schedule.member[row]) % members
    flagged = flagged[stable_order(schedule.moment[row] * members + arrival)]
    row, first_user = last_row[flagged], first_user[flagged]
    sender, receiver = schedule.member[row], schedule.holder[row]
    return _Flags(
        sender, receiver, at(sender, row, _Place.FLAG), at(receiver, first_user, _Place.WAIT)
    )


def _join(first: _Flags, second: _Flags) -> _Flags:
    return _Flags(
        joined(first.sender, second.sender),
        joined(first.receiver, second.receiver),
        joined(first.raise_at, second.raise_at),
        joined(first.await_at, second.await_at),
    )


def _completions(schedule: Schedule, window: int) -> tuple[Ints, Ints, Mask]:
    """Which row waits for which to complete, and whether that takes a NOP before it.

    WQEs issue in order, so only the first user of a result need wait, and not even that one if it
    is a whole window later. A WQE has one wqe_sync, so all but a row's last wait go on NOPs.
    """
    count = len(schedule.action)
    user, needed = schedule.local_needs
    first_user = np.full(count, count)
    np.minimum.at(first_user, needed, user)
    is_near = first_user - np.arange(count) < window
    needed = np.flatnonzero((first_user < count) & is_near & (schedule.length > 0))
    needed = needed[stable_order(first_user[needed])]
    user = first_user[needed]
    return user, needed, ~np.roll(run_starts(user), -1)


def _encode_rows(
    wqes: NDArray[np.void],
    index: Ints,
    schedule: Schedule,
    rows: Ints,
    collective: Collective,
    links: Links,
) -> None:
    action = schedule.action[rows]
    is_write = action == Action.WRITE
    wqes["opcode"][index] = np.where(is_write, Opcode.WRITE, Opcode.REDUCE)
    wqes["length"][index] = schedule.length[rows]
    wqes["source"][index] = schedule.source[rows]
    wqes["target"][index] = schedule.target[rows]

    local, write = index[~is_write], rows[is_write]
    wqes["operand"][local] = schedule.operand[rows[~is_write]]
    wqes["dtype"][local] = collective.dtype
    wqes["op"][local] = np.where(action[~is_write] == Action.COPY, ReduceOp.COPY, collective.op)
    remote = index[is_write]
    wqes["nic"][remote], wqes["qp"][remote] = links.between(
        schedule.member[write], schedule.holder[write]
    )
    wqes["rkey"][remote] = links.rkey(schedule.target[write])


def _encode_flags(
    wqes: NDArray[np.void],
    raises: Ints,
    waits: Ints,
    flags: _Flags,
    links: Links,
    allocate: Callable[[int], int],
) -> None:
    # Each receiver numbers its flags from 1, in the order of its WAITs. Word 0 holds RAISED.
    order = stable_order(waits)
    word = np.empty(len(order), np.int64)
    word[order] = offsets_in_runs(run_starts(flags.receiver[order])) + 1
    base = allocate(int(word.max() + 1) * FLAG_BYTES)
    address = base + word * FLAG_BYTES

    wqes["opcode"][raises] = Opcode.WRITE
    wqes["length"][raises] = FLAG_BYTES
    wqes["source"][raises] = base
    wqes["target"][raises] = address
    wqes["nic"][raises], wqes["qp"][raises] = links.between(flags.sender, flags.receiver)
    wqes["rkey"][raises] = links.rkey(address)

    wqes["opcode"][waits] = Opcode.WAIT
    wqes["source"][waits] = address
    wqes["compare"][waits] = Compare.GE
    wqes["value"][waits] = RAISED
