"""Turns an algorithm's steps into operations, each of which names the values that it reads.

A step says who sends which chunk to whom, and a member's copy of a chunk changes from step to
step. This pass gives each of those versions a name of its own, as static single assignment (SSA)
form does: a value is known by the row of the operation that makes it. Values have no address yet.

Every transfer becomes a WRITE. Where a step reduces, the WRITEs that bring one chunk to one member
are a fan-in, and one REDUCE combines them with the member's own value. A fan-in that is too wide
for one REDUCE takes a tree of them.

In the example, members 1 and 2 send their inputs (-1) to member 0. That adds its own input, the
first arrival (row 0) and one more operand, which is the second arrival (row 1):

>>> flow = trace_values(steps, chunks, members=3, operands=32)
>>> ops = flow.operations
>>> table(action=[Action(code).name for code in ops.action], member=ops.member,
...       holder=ops.holder, level=ops.level, first=ops.first, second=ops.second)
row  action  member  holder   level   first  second
  0   WRITE       1       0       0      -1      -2
  1   WRITE       2       0       0      -1      -2
  2  REDUCE       0       0       1      -1       0
>>> table(reduce=ops.more.operation, value=ops.more.value)
row  reduce   value
  0       2       1
>>> table(member=flow.result_member, value=flow.result_value)
row  member   value
  0       0       2
"""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hccl_compiler.columns import (
    NO_ROWS,
    Ints,
    Mask,
    joined,
    offsets_in_runs,
    run_numbers,
    run_starts,
    stable_order,
)
from hccl_compiler.errors import HcclError
from hccl_compiler.passes.chunking import EVERYONE, Chunks
from hccl_compiler.plan import Step

INPUT = -1
"""As a value, the member's own input. Any other value is the row of the operation that made it."""
UNUSED = -2
"""In place of the second value of an operation that reads only one."""
_OWN = -3  # the value that a member brings to a fan-in, until that is known


class Action(enum.IntEnum):
    WRITE = 0
    REDUCE = 1
    COPY = 2


class _MoreOperands(NamedTuple):
    """A row for each operand that a REDUCE has beyond two, in order."""

    operation: Ints = NO_ROWS
    value: Ints = NO_ROWS
    place: Ints = NO_ROWS
    """Where that REDUCE's `first` stands among all its operands."""


@dataclass(frozen=True, kw_only=True)
class Operations:
    """A row for each operation on one chunk."""

    action: Ints
    member: Ints
    """Who performs it."""
    holder: Ints
    """Who holds the result: the receiver of a WRITE, and otherwise the same member."""
    chunk: Ints
    step: Ints
    level: Ints
    """Its height in its step's reduction tree: 0 for a WRITE, and from 1 for a REDUCE."""
    leaf: Ints
    """Its number, from 1, in its level of its tree; 0 if it has none."""
    first: Ints
    second: Ints
    """The values that it reads. `second` and `more` are the operands that lie a stride apart."""
    more: _MoreOperands = field(default_factory=_MoreOperands)


@dataclass(frozen=True, kw_only=True)
class Dataflow:
    operations: Operations
    """The WRITEs, and then the REDUCEs."""
    landing: Ints
    """For each operation, the WRITE whose receive buffer can hold its result. For a WRITE that is
    itself. A REDUCE overwrites an arrival that it has consumed, so it needs no other space."""
    result_chunk: Ints
    result_member: Ints
    result_value: Ints
    """These three have a row for each chunk of each member's output."""


class _Transfers(NamedTuple):
    """All the steps' transfers, sorted by chunk, target, step and source."""

    step: Ints
    chunk: Ints
    source: Ints
    target: Ints
    reduces: Mask
    version: Ints
    """The key of the version that the transfer makes. The transfers of a fan-in share one."""


def trace_values(steps: list[Step], chunks: Chunks, members: int, operands: int = 2) -> Dataflow:
    """`operands` is the most that one REDUCE may have.

    Raises `HcclError` if a member sends what it does not have, or never gets what it needs.
    """
    versions = _Versions(chunks, members, len(steps))
    writes = _sorted_transfers(steps, members, versions)
    write_count = len(writes.step)
    starts_version = run_starts(writes.version)
    _refuse_two_copies(writes, starts_version, chunks)

    reduced = np.flatnonzero(writes.reduces)
    starts_fan_in = starts_version[reduced]
    fan_in = reduced[starts_fan_in]  # the first WRITE of each
    after_own = writes.source[reduced] > writes.target[reduced]
    reduces = _reduction_trees(reduced, starts_fan_in, after_own, operands, first_row=write_count)

    new_value = np.arange(write_count)  # a copy's value is the WRITE, and a fan-in's is its root
    np.maximum.at(new_value, fan_in[reduces.tree], write_count + np.arange(len(reduces.tree)))
    versions.define(writes.version[starts_version], new_value[starts_version])
    own = versions.before(writes.chunk[fan_in], writes.target[fan_in], writes.step[fan_in])
    first_operand = np.where(reduces.first == _OWN, own[reduces.tree], reduces.first)

    write_leaf = np.zeros(write_count, np.int64)
    write_leaf[reduced] = offsets_in_runs(starts_fan_in) + 1
    like = fan_in[reduces.tree]  # for each REDUCE, a WRITE of the same chunk, holder and step
    result_chunk, result_member = _results_needed(chunks, members)
    return Dataflow(
        operations=Operations(
            action=np.repeat([Action.WRITE, Action.REDUCE], [write_count, len(like)]),
            member=joined(writes.source, writes.target[like]),
            holder=joined(writes.target, writes.target[like]),
            chunk=joined(writes.chunk, writes.chunk[like]),
            step=joined(writes.step, writes.step[like]),
            level=joined(np.zeros(write_count, np.int64), reduces.level),
            leaf=joined(write_leaf, reduces.leaf),
            first=joined(versions.before(writes.chunk, writes.source, writes.step), first_operand),
            second=joined(np.full(write_count, UNUSED), reduces.second),
            more=reduces.more,
        ),
        landing=joined(np.arange(write_count), like + reduces.arrival),
        result_chunk=result_chunk,
        result_member=result_member,
        result_value=versions.before(result_chunk, result_member, len(steps)),
    )


class _Versions:
    """The successive values of each chunk at each member, in a table that is sorted by key."""

    def __init__(self, chunks: Chunks, members: int, steps: int) -> None:
        self._chunks, self._members, self._steps = chunks, members, steps
        # A first row below every key, so that each search finds some earlier row.
        self._keys: Ints = np.array([-1])
        self._values: Ints = np.array([INPUT])

    def key(self, chunk: Ints, member: Ints, step: Ints | int) -> Ints:
        """One number that sorts by chunk, member and step. The end counts as one more step."""
        return (chunk * self._members + member) * (self._steps + 1) + step

    def define(self, keys: Ints, values: Ints) -> None:
        self._keys, self._values = joined(self._keys, keys), joined(self._values, values)

    def before(self, chunk: Ints, member: Ints, step: Ints | int) -> Ints:
        """What each member holds of each chunk as a step begins."""
        first_key = self.key(chunk, member, 0)
        latest = np.searchsorted(self._keys, first_key + step) - 1
        value = np.where(self._keys[latest] >= first_key, self._values[latest], INPUT)
        source = self._chunks.spans.source[chunk]
        has_no_input = (source != EVERYONE) & (source != member)
        for row in np.flatnonzero((value == INPUT) & has_no_input)[:1]:
            when = np.broadcast_to(step, chunk.shape)[row]
            what = f"chunk {self._chunks.number[chunk[row]]} of rank {source[row]}"
            if when == self._steps:
                raise HcclError(f"rank {member[row]} needs {what}, but never gets it")
            raise HcclError(f"in step {when}, rank {member[row]} sends {what} before it has it")
        return value


def _sorted_transfers(steps: list[Step], members: int, versions: _Versions) -> _Transfers:
    step = np.repeat(np.arange(len(steps)), [len(each.chunk) for each in steps])
    chunk = joined(*(each.chunk for each in steps))
    source = joined(*(each.source for each in steps))
    target = joined(*(each.target for each in steps))
    version = versions.key(chunk, target, step)
    order = stable_order(version * members + source)
    step = step[order]
    reduces = np.array([each.reduces for each in steps], bool)[step]
    return _Transfers(step, chunk[order], source[order], target[order], reduces, version[order])


def _refuse_two_copies(writes: _Transfers, starts_version: Mask, chunks: Chunks) -> None:
    for row in np.flatnonzero(~starts_version & ~writes.reduces)[:1]:
        raise HcclError(
            f"in step {writes.step[row]}, ranks {writes.source[row - 1]} and {writes.source[row]} "
            f"both copy chunk {chunks.number[writes.chunk[row]]} to rank {writes.target[row]}"
        )


class _Reduces(NamedTuple):
    """The REDUCEs of all fan-ins, level by level. Most columns are as in `Operations`."""

    tree: Ints
    level: Ints
    leaf: Ints
    first: Ints
    second: Ints
    arrival: Ints
    """Which of its fan-in's arrivals it overwrites."""
    more: _MoreOperands


def _reduction_trees(
    arrivals: Ints, starts: Mask, after_own: Mask, operands: int, *, first_row: int
) -> _Reduces:
    """The trees of all fan-ins, side by side. `first_row` is the operation of the first REDUCE.

    The masks have a row for each arrival: whether it is the first of its fan-in, and whether it
    comes from a higher member. A tree's leaves are its arrivals and the member's own value, in
    order of member, so that members who reduce the same values get the same bits. Each level
    reduces them in groups of `operands`. With three operands:

        leaf       a0   a1   own  a2   a3   a4   a5
        level 1    +----+----+    +----+----+    |     into a0 and a3
        level 2    +--------------+--------------+     into a0

    Arrivals lie evenly spaced, and so do the results of a level. A group has at most one value that
    lies elsewhere: the member's own, or its last, if that has passed a level alone. That is
    `first`, which a REDUCE can read from anywhere.
    """
    arrival_tree = run_numbers(starts)
    tree = np.repeat(np.arange(np.count_nonzero(starts)), np.bincount(arrival_tree) + 1)
    value = np.full(len(tree), _OWN)
    value[np.arange(len(arrivals)) + arrival_tree + after_own] = arrivals

    levels: list[tuple[Ints, ...]] = [(NO_ROWS,) * 6]
    more = [_MoreOperands()]
    while len(tree):
        level = len(levels)
        number, place = np.divmod(offsets_in_runs(run_starts(tree)), operands)
        leads = place == 0
        group = run_numbers(leads)
        size = np.bincount(group)
        is_reduced = size > 1
        row = first_row + np.cumsum(is_reduced) - 1
        first_row += int(is_reduced.sum())

        first_place = size - 1
        first_place[group[value == _OWN]] = place[value == _OWN]
        is_first = place == first_place[group]
        is_second = ~is_first & (place == (first_place == 0)[group])
        rest = ~is_first & ~is_second
        more.append(_MoreOperands(row[group[rest]], value[rest], first_place[group[rest]]))
        number = number[leads][is_reduced]
        levels.append(
            (
                *(tree[leads][is_reduced], np.full(len(number), level), number + 1),
                *(value[is_first][is_reduced], value[is_second], number * operands**level),
            )
        )

        tree, value = tree[leads], np.where(is_reduced, row, value[leads])
        unfinished = np.bincount(tree)[tree] > 1
        tree, value = tree[unfinished], value[unfinished]
    columns = (joined(*column) for column in zip(*levels, strict=True))
    return _Reduces(*columns, more=_MoreOperands(*(joined(*x) for x in zip(*more, strict=True))))


def _results_needed(chunks: Chunks, members: int) -> tuple[Ints, Ints]:
    """Each chunk with each member whose output holds it, sorted by chunk and then member."""
    target = chunks.spans.target
    chunk = np.arange(len(target))
    if (target == EVERYONE).any():
        return np.repeat(chunk, members), np.tile(np.arange(members), len(chunk))
    return chunk, target
