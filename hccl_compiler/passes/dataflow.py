"""Turns an algorithm's steps into operations that each name the values they read."""

import enum
from dataclasses import dataclass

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


class Action(enum.IntEnum):
    WRITE = 0
    REDUCE = 1
    COPY = 2


@dataclass(frozen=True, kw_only=True)
class Operations:
    action: Ints
    member: Ints
    """Who performs it."""
    holder: Ints
    """Who holds the result."""
    chunk: Ints
    step: Ints
    level: Ints
    """Its height in its step's reduction tree: 0 for a WRITE, and from 1 for a REDUCE."""
    leaf: Ints
    """Its place, from the left, in that tree; 0 if it has none."""
    first: Ints
    second: Ints
    """The values that it reads."""


@dataclass(frozen=True, kw_only=True)
class Dataflow:
    operations: Operations
    """The WRITEs, and then the REDUCEs."""
    landing: Ints
    """For each operation, a WRITE whose landing place can hold its result."""
    result_chunk: Ints
    result_member: Ints
    result_value: Ints
    """A row for each chunk of each member's output."""


class _Versions:
    """The successive values of each chunk at each member."""

    def __init__(self, chunks: Chunks, members: int, steps: int, keys: Ints, values: Ints) -> None:
        self._chunks, self._members, self._times = chunks, members, steps + 1
        self._keys, self._values = joined(np.array([-1]), keys), joined(np.array([INPUT]), values)

    def before(self, chunk: Ints, member: Ints, step: Ints | int) -> Ints:
        """What each member holds of each chunk as a step begins."""
        place = (chunk * self._members + member) * self._times
        latest = np.searchsorted(self._keys, place + step) - 1
        value = np.where(self._keys[latest] >= place, self._values[latest], INPUT)
        source = self._chunks.spans.source[chunk]
        for row in np.flatnonzero((value == INPUT) & (source != EVERYONE) & (source != member))[:1]:
            when = np.broadcast_to(step, chunk.shape)[row]
            what = f"chunk {self._chunks.number[chunk[row]]} of rank {source[row]}"
            if when == self._times - 1:
                raise HcclError(f"rank {member[row]} needs {what}, but never gets it")
            raise HcclError(f"in step {when}, rank {member[row]} sends {what} before it has it")
        return value


def trace_values(steps: list[Step], chunks: Chunks, members: int) -> Dataflow:
    step = np.repeat(np.arange(len(steps)), [len(each.chunk) for each in steps])
    chunk = joined(*(each.chunk for each in steps))
    source = joined(*(each.source for each in steps))
    target = joined(*(each.target for each in steps))
    key = (chunk * members + target) * (len(steps) + 1) + step
    order = stable_order(key * members + source)
    step, chunk, source, target, key = (x[order] for x in (step, chunk, source, target, key))

    # A meeting is the WRITEs of one step that bring one chunk to one member.
    opens = run_starts(key)
    reduces: Mask = np.array([each.reduces for each in steps], bool)[step]
    for row in np.flatnonzero(~opens & ~reduces)[:1]:
        raise HcclError(
            f"in step {step[row]}, ranks {source[row - 1]} and {source[row]} both copy "
            f"chunk {chunks.number[chunk[row]]} to rank {target[row]}"
        )
    writes, merged = len(key), np.flatnonzero(reduces)
    trees = _Trees(opens[merged], source[merged] > target[merged], writes)
    outcome = np.arange(writes)
    outcome[merged[trees.starts]] = trees.roots
    versions = _Versions(chunks, members, len(steps), key[opens], outcome[opens])
    heads = merged[trees.starts]
    own = versions.before(chunk[heads], target[heads], step[heads])
    level, left, right, landing = trees.pair_up(merged, own)

    leaf = np.zeros(writes, np.int64)
    leaf[merged] = trees.number + 1
    result_chunk, result_member = _needed(chunks, members)
    return Dataflow(
        operations=Operations(
            action=np.repeat([Action.WRITE, Action.REDUCE], [writes, len(merged)]),
            member=joined(source, target[merged]),
            holder=joined(target, target[merged]),
            chunk=joined(chunk, chunk[merged]),
            step=joined(step, step[merged]),
            level=joined(np.zeros(writes, np.int64), level),
            leaf=joined(leaf, trees.number + 1),
            first=joined(versions.before(chunk, source, step), left),
            second=joined(np.full(writes, UNUSED), right),
        ),
        landing=joined(np.arange(writes), landing),
        result_chunk=result_chunk,
        result_member=result_member,
        result_value=versions.before(result_chunk, result_member, len(steps)),
    )


class _Trees:
    """The reduction trees of meetings. m arrivals and the member's own value take m REDUCEs.

    The leaves are in order of member, so that members who reduce the same values get the same
    bits. REDUCE k of a meeting folds the subtree that starts at leaf k + 1 into its left neighbour.
    """

    def __init__(self, starts: Mask, after_own: Mask, first_row: int) -> None:
        self.starts = starts
        self.number = offsets_in_runs(starts)
        self._meeting = run_numbers(starts)
        self._after_own = after_own
        self._first_row = first_row
        arrivals = np.bincount(self._meeting)
        last_fold = 1 << np.frexp(arrivals)[1].astype(np.int64) - 1
        self.roots = first_row + np.flatnonzero(starts) + last_fold - 1

    def pair_up(self, arrivals: Ints, own: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Each REDUCE's level, its two values, and a WRITE whose landing place it may reuse."""
        count = len(arrivals)
        shifted = np.arange(count) + self._meeting  # each meeting has one more leaf than rows
        value, landing = np.full((2, count + len(own)), UNUSED)
        value[shifted + self._after_own] = landing[shifted + self._after_own] = arrivals
        value[value == UNUSED] = own

        stride = (self.number + 1) & -(self.number + 1)
        level = np.frexp(stride)[1].astype(np.int64)
        first, second, reused = np.empty((3, count), np.int64)
        for height in range(1, level.max(initial=0) + 1):
            rows = np.flatnonzero(level == height)
            right = shifted[rows] + 1
            left = right - stride[rows]
            first[rows], second[rows] = value[left], value[right]
            value[left] = self._first_row + rows
            landing[left] = reused[rows] = np.maximum(landing[left], landing[right])
        return level, first, second, reused


def _needed(chunks: Chunks, members: int) -> tuple[Ints, Ints]:
    target = chunks.spans.target
    chunk = np.arange(len(target))
    if (target == EVERYONE).any():
        return np.repeat(chunk, members), np.tile(np.arange(members), len(chunk))
    return chunk, target
