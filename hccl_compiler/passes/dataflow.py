"""Turns an algorithm's steps into operations, each of which names the values that it reads.

A step says who sends which chunk to whom, and a member's copy of a chunk changes from step to
step. This pass gives each of those versions a name of its own, as static single assignment (SSA)
form does: a value is known by the row of the operation that makes it. Values have no address yet.

Every transfer becomes a WRITE. Where a step reduces, the WRITEs that bring one chunk to one member
are a fan-in, and a binary tree of REDUCEs combines them with the member's own value.

In the example, members 1 and 2 send their inputs (-1) to member 0. That adds the first arrival
(row 0) to its own input, and the second arrival (row 1) to that sum (row 2):

>>> flow = trace_values(steps, chunks, members=3)
>>> ops = flow.operations
>>> table(action=[Action(code).name for code in ops.action], member=ops.member,
...       holder=ops.holder, level=ops.level, first=ops.first, second=ops.second)
row  action  member  holder   level   first  second
  0   WRITE       1       0       0      -1      -2
  1   WRITE       2       0       0      -1      -2
  2  REDUCE       0       0       1      -1       0
  3  REDUCE       0       0       2       2       1
>>> table(member=flow.result_member, value=flow.result_value)
row  member   value
  0       0       3
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hccl_compiler.columns import (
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


class Action(enum.IntEnum):
    WRITE = 0
    REDUCE = 1
    COPY = 2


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
    """Its number, from 1, among the WRITEs or among the REDUCEs of its tree; 0 if it has none."""
    first: Ints
    second: Ints
    """The values that it reads."""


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


def trace_values(steps: list[Step], chunks: Chunks, members: int) -> Dataflow:
    """Raises `HcclError` if a member sends what it does not have, or never gets what it needs."""
    versions = _Versions(chunks, members, len(steps))
    writes = _sorted_transfers(steps, members, versions)
    write_count = len(writes.step)
    starts_version = run_starts(writes.version)
    _refuse_two_copies(writes, starts_version, chunks)

    # There is one REDUCE for each WRITE that is reduced, so `reduced` indexes the REDUCEs too.
    reduced = np.flatnonzero(writes.reduces)
    trees = _ReductionTrees(
        starts=starts_version[reduced],
        after_own=writes.source[reduced] > writes.target[reduced],
        first_row=write_count,
    )
    first_of_tree = reduced[trees.starts]
    new_value = np.arange(write_count)  # a copy's value is the WRITE, and a fan-in's is its root
    new_value[first_of_tree] = trees.roots
    versions.define(writes.version[starts_version], new_value[starts_version])
    own_values = versions.before(
        writes.chunk[first_of_tree], writes.target[first_of_tree], writes.step[first_of_tree]
    )
    reduces = trees.pair_up(reduced, own_values)

    write_leaf = np.zeros(write_count, np.int64)
    write_leaf[reduced] = trees.number
    result_chunk, result_member = _results_needed(chunks, members)
    return Dataflow(
        operations=Operations(
            action=np.repeat([Action.WRITE, Action.REDUCE], [write_count, len(reduced)]),
            member=joined(writes.source, writes.target[reduced]),
            holder=joined(writes.target, writes.target[reduced]),
            chunk=joined(writes.chunk, writes.chunk[reduced]),
            step=joined(writes.step, writes.step[reduced]),
            level=joined(np.zeros(write_count, np.int64), reduces.level),
            leaf=joined(write_leaf, trees.number),
            first=joined(versions.before(writes.chunk, writes.source, writes.step), reduces.first),
            second=joined(np.full(write_count, UNUSED), reduces.second),
        ),
        landing=joined(np.arange(write_count), reduces.landing),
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
    """The columns of the same names in `Operations` and `Dataflow`, for the REDUCEs alone."""

    level: Ints
    first: Ints
    second: Ints
    landing: Ints


class _ReductionTrees:
    """The binomial trees of all fan-ins, side by side.

    A fan-in of m arrivals has m + 1 leaves, as the member's own value is one too. They stand in
    order of member, so that members who reduce the same values get the same bits. REDUCE k, for k
    from 1 to m, folds the subtree that starts at leaf k into its left neighbour. That neighbour
    starts at leaf k - b, where b is the lowest set bit of k. With five leaves:

        leaf       0   1   2   3   4
        level 1    +---1   +---3
        level 2    +-------2
        level 3    +---------------4
    """

    def __init__(self, *, starts: Mask, after_own: Mask, first_row: int) -> None:
        """Both masks have a row for each arrival: whether it is the first of its fan-in, and
        whether it comes from a higher member. `first_row` is the operation of the first REDUCE."""
        self.starts = starts
        self.number = offsets_in_runs(starts) + 1
        """The k of each REDUCE."""
        self._tree = run_numbers(starts)
        self._after_own = after_own
        self._first_row = first_row
        arrivals = np.bincount(self._tree)
        highest_power_of_two = 1 << _bit_length(arrivals) - 1
        self.roots = first_row + np.flatnonzero(starts) + highest_power_of_two - 1
        """For each tree, the operation of its last REDUCE."""

    def pair_up(self, arrivals: Ints, own_values: Ints) -> _Reduces:
        """The REDUCEs, given the value of each arrival, and the member's own in each tree."""
        count = len(arrivals)
        # `value` and `landing` have a slot for each leaf of each tree. A subtree's result replaces
        # its first leaf. Each earlier tree has one more leaf than it has REDUCEs.
        value, landing = np.full((2, count + len(own_values)), UNUSED)
        slot_of_leaf_k = np.arange(count) + self._tree + 1
        arrival_slot = slot_of_leaf_k - 1 + self._after_own
        value[arrival_slot] = landing[arrival_slot] = arrivals
        value[value == UNUSED] = own_values

        lowest_bit = self.number & -self.number
        level = _bit_length(lowest_bit)
        first, second, result_landing = np.empty((3, count), np.int64)
        for height in range(1, level.max(initial=0) + 1):
            rows = np.flatnonzero(level == height)
            right = slot_of_leaf_k[rows]
            left = right - lowest_bit[rows]
            first[rows], second[rows] = value[left], value[right]
            value[left] = self._first_row + rows
            # The member's own value has no receive buffer, and UNUSED is less than any row.
            landing[left] = result_landing[rows] = np.maximum(landing[left], landing[right])
        return _Reduces(level, first, second, result_landing)


def _bit_length(numbers: Ints) -> Ints:
    return np.frexp(numbers)[1].astype(np.int64)


def _results_needed(chunks: Chunks, members: int) -> tuple[Ints, Ints]:
    """Each chunk with each member whose output holds it, sorted by chunk and then member."""
    target = chunks.spans.target
    chunk = np.arange(len(target))
    if (target == EVERYONE).any():
        return np.repeat(chunk, members), np.tile(np.arange(members), len(chunk))
    return chunk, target
