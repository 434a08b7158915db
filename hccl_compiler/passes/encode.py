"""Adds flow control to a schedule, and encodes it as WQEs.

Data moves by WRITE. The last WRITE of a batch also raises a launch flag, and the receiver waits for
all the flags that a row needs with one WAIT. No RECV is needed, so a late rank cannot cause RNR
back-off.

In the example, let the flags lie at 4096. The root's four WQEs come first: two ready flags, a WAIT
for two arrivals, and the REDUCE. Each of the other members has a WRITE and a WAIT. Mode 1 is
SIGNAL, and the higher bits mark the addresses that lie in landing space:

>>> class OneQp:
...     def between(self, member, peer): return 0, 0
...     def rkey(self, address): return 0
>>> wqes, counts = encode(schedule, collective, OneQp(), window=16, allocate_flags=lambda n: 4096,
...                       landing=range(3000, 3512))
>>> counts.tolist()
[4, 2, 2]
>>> table(opcode=[Opcode(code).name for code in wqes["opcode"]], **{name: wqes[name] for name in
...       ("mode", "source", "operand", "target", "length", "count", "alternate")})
row  opcode    mode  source operand  target  length   count alternate
  0   WRITE       1       0    4096       0       0       0       0
  1   WRITE       1       0    4096       0       0       0       0
  2    WAIT       1    4096       0       0       0       2       0
  3  REDUCE       4    1000    3000    2000     256       3     512
  4   WRITE       9    1000    4104    3000     256       0     512
  5    WAIT       1    4096       0       0       0       1       0
  6   WRITE       9    1000    4096    3256     256       0     512
  7    WAIT       1    4096       0       0       0       1       0
"""

import enum
from collections.abc import Callable
from typing import NamedTuple, Protocol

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
from hccl_compiler.errors import HcclError
from hccl_compiler.passes._flags import AT_START, Flags, plan_flags
from hccl_compiler.passes.dataflow import Action
from hccl_compiler.passes.schedule import Schedule
from rtl.spec.wqe import (
    ALTERNATES,
    FLAG_PAGE_BYTES,
    LAUNCH_FLAG_BYTES,
    MAX_AWAITED_FLAGS,
    WQE_DTYPE,
    Mode,
    Opcode,
    ReduceOp,
)

RAISED = 1
"""What the first launch stores in a flag."""

_MAX_STRIDE = np.iinfo(WQE_DTYPE["value"]).max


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


class _Waits(NamedTuple):
    flag: Ints
    """For each WAIT, the first of its flags."""
    flags: Ints
    """And how many it has."""


def encode(
    schedule: Schedule,
    collective: Collective,
    links: Links,
    *,
    window: int,
    allocate_flags: Callable[[int], int],
    landing: range = range(0),
) -> tuple[NDArray[np.void], Ints]:
    """The WQEs of one subgraph for each member, back to back, and how many each has.

    Even launches use the addresses that follow `landing` in place of those within it.
    """
    members, count = collective.members, len(schedule.action)

    def at(member: Ints, row: Ints | int, place: _Place) -> Ints:
        """A key that sorts WQEs by member, row and place. A row past the last one is allowed."""
        return (member * (count + 1) + row) * len(_Place) + place

    flags = plan_flags(schedule, collective)
    flag_address, waits = _lay_out(flags, count, allocate_flags)
    is_announced = flags.raised_by == AT_START
    has_wqe = schedule.length > 0  # a barrier's rows are empty, and leave only their flags
    has_wqe[flags.raised_by[~is_announced]] = True
    rows = np.flatnonzero(has_wqe)
    user, needed, on_nop = _completions(schedule, window)
    nops = user[on_nop]
    keys = [
        at(schedule.member[rows], rows, _Place.ROW),
        at(schedule.member[nops], nops, _Place.NOP),
        at(flags.sender[is_announced], 0, _Place.ANNOUNCE),
        at(flags.receiver[waits.flag], flags.awaited_at[waits.flag], _Place.WAIT),
    ]
    key = joined(*keys)
    # Where in `wqes` each WQE of those four lists goes.
    row_index, nop_index, announce_index, wait_index = np.split(
        positions(stable_order(key)), np.cumsum([len(each) for each in keys])[:-1]
    )
    index = np.zeros(count, np.int64)
    index[rows] = row_index
    wqes = np.zeros(len(key), WQE_DTYPE)
    _encode_rows(wqes, index, schedule, rows, collective, links)
    _encode_alternation(wqes, row_index, schedule, rows, landing)

    raiser = index[flags.raised_by]
    raiser[is_announced] = announce_index
    wqes["opcode"][announce_index] = Opcode.WRITE
    wqes["nic"][announce_index], wqes["qp"][announce_index] = links.between(
        flags.sender[is_announced], flags.receiver[is_announced]
    )
    wqes["mode"][joined(raiser, wait_index)] |= Mode.SIGNAL.value
    wqes["operand"][raiser], wqes["value"][raiser] = flag_address, links.rkey(flag_address)
    wqes["opcode"][wait_index] = Opcode.WAIT
    wqes["source"][wait_index], wqes["count"][wait_index] = flag_address[waits.flag], waits.flags

    carrier = index[user]  # the WQE whose wqe_sync holds each dependency
    carrier[on_nop] = nop_index
    distance = carrier - index[needed]
    wqes["opcode"][nop_index] = Opcode.NOP
    # A WQE that is a whole window back has completed already, so it needs no wqe_sync.
    wqes["wqe_sync"][carrier] = distance * (distance < window)
    return wqes, np.bincount(key // (len(_Place) * (count + 1)), minlength=members)


def _lay_out(flags: Flags, rows: int, allocate: Callable[[int], int]) -> tuple[Ints, _Waits]:
    """Each flag's address, and the WAITs. A member's flags lie in the order of its WAITs."""
    order = stable_order(flags.receiver * (rows + 1) + flags.awaited_at)
    receiver = flags.receiver[order]
    address = offsets_in_runs(run_starts(receiver)) * LAUNCH_FLAG_BYTES
    if len(order):
        address += allocate(int(address.max()) + LAUNCH_FLAG_BYTES)
    starts = run_starts(receiver, flags.awaited_at[order], address // FLAG_PAGE_BYTES)
    starts |= offsets_in_runs(starts) % MAX_AWAITED_FLAGS == 0
    return address[positions(order)], _Waits(order[starts], np.bincount(run_numbers(starts)))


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
    index_of_row: Ints,
    schedule: Schedule,
    rows: Ints,
    collective: Collective,
    links: Links,
) -> None:
    index, action = index_of_row[rows], schedule.action[rows]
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

    wide = schedule.wide
    if wide.stride.max(initial=0) > _MAX_STRIDE:
        raise HcclError("the operands of a REDUCE lie over 4 GiB apart; use smaller chunks")
    has_bytes = schedule.length[wide.row] > 0
    for name, column in (("count", wide.operands), ("place", wide.place), ("value", wide.stride)):
        wqes[name][index_of_row[wide.row[has_bytes]]] = column[has_bytes]


def _encode_alternation(
    wqes: NDArray[np.void], index: Ints, schedule: Schedule, rows: Ints, landing: range
) -> None:
    mode = np.zeros(len(rows), np.uint8)
    for name, bit in ALTERNATES.items():
        address = getattr(schedule, name)[rows]
        mode[(landing.start <= address) & (address < landing.stop)] |= bit.value
    wqes["mode"][index] = mode
    wqes["alternate"][index[mode != 0]] = len(landing)
