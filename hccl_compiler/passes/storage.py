"""Gives every value an address.

A result, which is a value that belongs in an output, is made right there when that is safe. Every
other value lies in scratch space, and a result that had to be made there gets a COPY into its
output. A member may write to a peer's output or scratch space only once that peer is ready: until
then, an earlier collective or launch may still be using it. So that the first waves need not wait
for that, they have landing space of their own, which alternates from launch to launch.

In the example, let the inputs lie at 1000, the outputs at 2000 and landing space at 3000. The two
arrivals land side by side, and the REDUCE writes straight into the output:

>>> placed = place_values(problem, chunks, flow, inputs=np.full(3, 1000), outputs=np.full(3, 2000),
...                       staging=Staging.NONE, allocate_scratch=lambda size: 5000,
...                       early_waves=1, allocate_landing=lambda size: 3000)
>>> table(action=[Action(code).name for code in placed.operations.action],
...       source=placed.source, operand=placed.operand, target=placed.target)
row  action  source operand  target
  0   WRITE    1000       0    3000
  1   WRITE    1000       0    3256
  2  REDUCE    1000    3000    2000
>>> table(**placed.wide._asdict())
row     row operands   place  stride
  0       2       3       0     256
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.collective import REDUCING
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
from hccl_compiler.passes.chunking import EVERYONE, Chunks, Problem
from hccl_compiler.passes.dataflow import INPUT, UNUSED, Action, Dataflow, Operations

LAST_LEVEL = 14
"""The level of a COPY that ends its step: above the reduction tree of 4,096 ranks."""


class Staging(enum.Enum):
    """Which WRITEs go through scratch space, so as not to wait for their target to be ready."""

    NONE = enum.auto()
    FIRST = enum.auto()  # each member's first batch, which fills its link while the others wait
    ALL = enum.auto()


class WideReduces(NamedTuple):
    """The REDUCEs of more than two operands, with the fields of their WQEs."""

    row: Ints = NO_ROWS
    operands: Ints = NO_ROWS
    place: Ints = NO_ROWS
    stride: Ints = NO_ROWS


@dataclass(frozen=True, kw_only=True)
class Placed:
    operations: Operations
    """Those of the dataflow, and then the COPYs into the outputs."""
    source: Ints
    operand: Ints
    target: Ints
    """For each operation, the addresses of its first value, its second value and its result."""
    needs_ready: Mask
    """The WRITEs that must wait until their receiver is known to have started."""
    overwriter: Ints
    reader: Ints
    """Write-after-read hazards, in pairs: a COPY that overwrites an input in place, and an
    operation that must have finished reading that input first."""
    wide: WideReduces = field(default_factory=WideReduces)


class _InputReads(NamedTuple):
    """Pairs of an operation that reads an input, and the result that will replace that input."""

    operation: Ints
    result: Ints


def place_values(
    problem: Problem,
    chunks: Chunks,
    flow: Dataflow,
    *,
    inputs: Ints,
    outputs: Ints,
    staging: Staging,
    allocate_scratch: Callable[[int], int],
    early_waves: int = 0,
    allocate_landing: Callable[[int], int] | None = None,
) -> Placed:
    """`inputs` and `outputs` hold each member's address. The two functions take a size.

    The first `early_waves` waves use landing space in place of scratch space.
    """
    ops, spans, members = flow.operations, chunks.spans, problem.members
    reducing = problem.collective.kind in REDUCING

    # These columns have a row for each result.
    chunk, member, value = flow.result_chunk, flow.result_member, flow.result_value
    output = outputs[member] + spans.output_offset[chunk]
    has_input = (spans.source[chunk] == EVERYONE) | (spans.source[chunk] == member)
    replaces_input = has_input & (output == inputs[member] + spans.input_offset[chunk])
    reads = _input_reads(flow, replaces_input, members)
    is_hazard: Mask = (
        replaces_input & _may_still_be_read(flow, reads) if reducing else replaces_input
    )
    # A result that is the member's own input needs a COPY unless it is in place already.
    is_copied: Mask = np.where(value == INPUT, ~replaces_input, is_hazard)
    is_copied |= _of_maker(_staged(ops, chunks, members, staging), value, if_input=False)
    is_copied &= spans.bytes[chunk] > 0
    is_direct = ~is_copied & (value != INPUT)

    # These have a row for each operation.
    is_write = ops.action == Action.WRITE
    lands_in_scratch = is_write.copy()
    lands_in_scratch[value[is_direct]] = False
    is_early = chunks.wave[ops.chunk] < early_waves
    target = _scratch_addresses(chunks, ops, lands_in_scratch & ~is_early, allocate_scratch)
    if allocate_landing:
        target += _scratch_addresses(chunks, ops, lands_in_scratch & is_early, allocate_landing)
    target = target[flow.landing]
    target[value[is_direct]] = output[is_direct]
    # A reduction's result holds its receiver's own input, so that member has started.
    needs_ready = np.where(lands_in_scratch, ~is_early, is_write & (not reducing))
    needs_ready &= spans.bytes[ops.chunk] > 0

    copies = np.flatnonzero(is_copied)
    copy_of_result = len(ops.action) + np.cumsum(is_copied) - 1
    ops = _with_copies(ops, chunk[copies], member[copies], value[copies])
    target = joined(target, output[copies])
    own_input = inputs[ops.member] + spans.input_offset[ops.chunk]

    made_at = np.append(target, [0, 0])  # UNUSED and INPUT are negative, and so pick these zeros

    def address(value: Ints) -> Ints:
        """A value lies where its operation put it. An unused one gets zero."""
        return made_at[value] + own_input * (value == INPUT)

    read_before_copy = is_copied[reads.result]
    return Placed(
        operations=ops,
        source=address(ops.first),
        operand=address(ops.second),
        target=target,
        needs_ready=np.append(needs_ready, np.zeros(len(copies), bool)),
        overwriter=copy_of_result[reads.result[read_before_copy]],
        reader=reads.operation[read_before_copy],
        wide=_wide_reduces(ops, target),
    )


def _wide_reduces(ops: Operations, target: Ints) -> WideReduces:
    starts = run_starts(ops.more.operation)
    row = ops.more.operation[starts]
    stride = target[ops.more.value[starts]] - target[ops.second[row]]
    return WideReduces(row, 2 + np.bincount(run_numbers(starts)), ops.more.place[starts], stride)


def _input_reads(flow: Dataflow, replaces_input: Mask, members: int) -> _InputReads:
    """Joins the operations that read an input with the results, on their chunk and member."""
    results = np.flatnonzero(replaces_input)
    if not len(results):
        return _InputReads(results, results)
    ops = flow.operations
    readers = np.flatnonzero(ops.first == INPUT)  # the other operands have all arrived
    reader_key = ops.chunk[readers] * members + ops.member[readers]
    result_key = flow.result_chunk[results] * members + flow.result_member[results]  # is sorted
    nearest = np.minimum(np.searchsorted(result_key, reader_key), len(results) - 1)
    matches = result_key[nearest] == reader_key
    return _InputReads(readers[matches], results[nearest[matches]])


def _may_still_be_read(flow: Dataflow, reads: _InputReads) -> Mask:
    """For each result of a reduction, whether its input may still be read once the result exists.

    The result depends on that input. So if just one REDUCE reads the input, that has finished. A
    WRITE may not have, as the NIC reads its source again to retransmit, until the ACK comes.
    """
    results = len(flow.result_value)
    by_write = flow.operations.action[reads.operation] == Action.WRITE
    is_sent = np.bincount(reads.result[by_write], minlength=results) > 0
    return is_sent | (np.bincount(reads.result, minlength=results) > 1)


def _staged(ops: Operations, chunks: Chunks, members: int, staging: Staging) -> Mask:
    """The WRITEs that land in scratch space even if they bring a result."""
    staged = (ops.action == Action.WRITE) & (staging != Staging.NONE)
    if staging == Staging.FIRST:
        staged &= (ops.step == 0) & (chunks.wave[ops.chunk] == 0)
        turn, first_turn = (
            chunks.turn(ops.member, ops.holder, members),
            np.full(members, members**2),
        )
        np.minimum.at(first_turn, ops.member[staged], turn[staged])
        staged &= turn == first_turn[ops.member]
    return staged


def _scratch_addresses(
    chunks: Chunks, ops: Operations, lands_in_scratch: Mask, allocate: Callable[[int], int]
) -> Ints:
    """An address for each operation that is marked, and zero for the others.

    Each member's space is laid out by wave, step, width of fan-in and leaf. Chunks that travel
    together thus lie together, and `schedule` can merge them into one WQE. And the arrivals of a
    fan-in are evenly spaced, as each leaf of one width has the same chunks.
    """
    rows = np.flatnonzero(lands_in_scratch)
    fan_in = run_numbers(ops.leaf[rows] <= 1)
    width = np.bincount(fan_in)[fan_in]
    key = ops.holder[rows]
    for column in (chunks.wave[ops.chunk[rows]], ops.step[rows], width, ops.leaf[rows]):
        key = key * (column.max(initial=0) + 1) + column
    rows = rows[stable_order(key)]
    size = chunks.spans.bytes[ops.chunk[rows]]
    offset = offsets_in_runs(run_starts(ops.holder[rows]), size)
    address = np.zeros(len(lands_in_scratch), np.int64)
    if size.any():
        address[rows] = allocate(int((offset + size).max())) + offset
    return address


def _with_copies(ops: Operations, chunk: Ints, member: Ints, value: Ints) -> Operations:
    """A member's own input is copied at once, and any other value at the end of its step."""
    count = len(chunk)
    return Operations(
        action=joined(ops.action, np.full(count, Action.COPY)),
        member=joined(ops.member, member),
        holder=joined(ops.holder, member),
        chunk=joined(ops.chunk, chunk),
        step=joined(ops.step, _of_maker(ops.step, value, if_input=0)),
        level=joined(ops.level, np.where(value == INPUT, 0, LAST_LEVEL)),
        leaf=joined(ops.leaf, np.zeros(count, np.int64)),
        first=joined(ops.first, value),
        second=joined(ops.second, np.full(count, UNUSED)),
        more=ops.more,
    )


def _of_maker(column: NDArray[Any], value: Ints, *, if_input: int) -> NDArray[Any]:
    """The entry of `column` for the operation that made each value."""
    return np.append(column, if_input)[value]  # INPUT is -1, so it picks the appended entry
