"""Gives every value an address.

A value that ends up in an output is made there when that is safe. Any other lands in scratch
space that nothing else uses, so a sender never has to ask for room.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hccl_compiler.collective import REDUCING
from hccl_compiler.columns import Ints, Mask, joined, offsets_in_runs, run_starts, stable_order
from hccl_compiler.passes.chunking import EVERYONE, Chunks, Problem
from hccl_compiler.passes.dataflow import INPUT, UNUSED, Action, Dataflow, Operations

LAST_LEVEL = 14
"""The level of a COPY that ends its step: above the reduction tree of 4,096 ranks."""


class Staging(enum.Enum):
    """Which WRITEs go through scratch space, so as not to wait for their target to be ready."""

    NONE = enum.auto()
    FIRST = enum.auto()  # each member's first batch, which fills its link while the others wait
    ALL = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Placed:
    operations: Operations
    """Those of the dataflow, and then COPYs into the outputs."""
    source: Ints
    operand: Ints
    target: Ints
    needs_ready: Mask
    """The WRITEs into an output whose member is not otherwise known to have started."""
    overwriter: Ints
    reader: Ints
    """Pairs of an operation that overwrites an input, and one that must have read it first."""


def place_values(
    problem: Problem,
    chunks: Chunks,
    flow: Dataflow,
    *,
    inputs: Ints,
    outputs: Ints,
    staging: Staging,
    allocate_scratch: Callable[[int], int],
) -> Placed:
    ops, spans, members = flow.operations, chunks.spans, problem.members
    chunk, member, value = flow.result_chunk, flow.result_member, flow.result_value
    reducing = problem.collective.kind in REDUCING
    output = outputs[member] + spans.output_offset[chunk]
    has_input = (spans.source[chunk] == EVERYONE) | (spans.source[chunk] == member)
    aliased = has_input & (output == inputs[member] + spans.input_offset[chunk])

    # A reduction's result depends on the member's input, so it comes after that input's only
    # REDUCE. It need not come after a WRITE, which may read its source again until it is ACKed.
    reader, result = _input_readers(ops, chunk * members + member, aliased, members)
    hold = np.bincount(result, np.where(ops.action[reader] == Action.WRITE, 2, 1), len(chunk))
    clobbers: Mask = aliased & (hold > 1) if reducing else aliased
    copied = np.where(value == INPUT, ~aliased, clobbers)
    copied |= np.append(_staged(ops, chunks, members, staging), False)[value]
    copied &= spans.bytes[chunk] > 0
    direct = ~copied & (value != INPUT)

    in_scratch = ops.action == Action.WRITE
    in_scratch[value[direct]] = False
    target = _land(chunks, ops, in_scratch, allocate_scratch)[flow.landing]
    target[value[direct]] = output[direct]
    needs_ready = (ops.action == Action.WRITE) & ~in_scratch & (not reducing)
    needs_ready &= spans.bytes[ops.chunk] > 0

    copies = np.flatnonzero(copied)
    ops = _with_copies(ops, chunk[copies], member[copies], value[copies])
    target = joined(target, output[copies])
    own_input = inputs[ops.member] + spans.input_offset[ops.chunk]

    def address(value: Ints) -> Ints:
        return np.where(value >= 0, target[np.maximum(value, 0)], own_input * (value == INPUT))

    overwriter = len(flow.landing) + np.cumsum(copied) - 1
    return Placed(
        operations=ops,
        source=address(ops.first),
        operand=address(ops.second),
        target=target,
        needs_ready=np.append(needs_ready, np.zeros(len(copies), bool)),
        overwriter=overwriter[result[copied[result]]],
        reader=reader[copied[result]],
    )


def _staged(ops: Operations, chunks: Chunks, members: int, staging: Staging) -> Mask:
    staged = (ops.action == Action.WRITE) & (staging != Staging.NONE)
    if staging == Staging.FIRST:
        staged &= (ops.step == 0) & (chunks.wave[ops.chunk] == 0)
        turn, first_turn = (ops.holder - ops.member) % members, np.full(members, members)
        np.minimum.at(first_turn, ops.member[staged], turn[staged])
        staged &= turn == first_turn[ops.member]
    return staged


def _input_readers(ops: Operations, places: Ints, wanted: Mask, members: int) -> tuple[Ints, Ints]:
    """The operations that read an input at a wanted place, each with the index of that place."""
    rows = np.flatnonzero(wanted)
    if not len(rows):
        return rows, rows
    reader = np.flatnonzero((ops.first == INPUT) | (ops.second == INPUT))
    place = ops.chunk[reader] * members + ops.member[reader]
    found = rows[np.minimum(np.searchsorted(places[rows], place), len(rows) - 1)]
    hit = places[found] == place
    return reader[hit], found[hit]


def _land(
    chunks: Chunks, ops: Operations, in_scratch: Mask, allocate: Callable[[int], int]
) -> Ints:
    """Scratch addresses, in the order that lets neighbouring chunks move in one WQE."""
    rows = np.flatnonzero(in_scratch)
    key = ops.holder[rows]
    for column in (chunks.wave[ops.chunk[rows]], ops.step[rows], ops.leaf[rows]):
        key = key * (column.max(initial=0) + 1) + column
    rows = rows[stable_order(key)]
    size = chunks.spans.bytes[ops.chunk[rows]]
    offset = offsets_in_runs(run_starts(ops.holder[rows]), size)
    address = np.zeros(len(in_scratch), np.int64)
    if size.any():
        address[rows] = allocate(int((offset + size).max())) + offset
    return address


def _with_copies(ops: Operations, chunk: Ints, member: Ints, value: Ints) -> Operations:
    """A member's own chunk is copied at once, and any other as the step that makes it ends."""
    count = len(chunk)
    return Operations(
        action=joined(ops.action, np.full(count, Action.COPY)),
        member=joined(ops.member, member),
        holder=joined(ops.holder, member),
        chunk=joined(ops.chunk, chunk),
        step=joined(ops.step, np.append(ops.step, 0)[value]),
        level=joined(ops.level, np.where(value == INPUT, 0, LAST_LEVEL)),
        leaf=joined(ops.leaf, np.zeros(count, np.int64)),
        first=joined(ops.first, value),
        second=joined(ops.second, np.full(count, UNUSED)),
    )
