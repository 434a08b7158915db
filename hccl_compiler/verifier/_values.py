"""Runs a race-free program on symbols, to learn what memory holds at the end.

A piece of memory holds a term and a shift: its byte at place p is byte p + shift of the term. A
term is a member's input, or the reduction of two terms at the same offset. Equal terms share a
number, so equal numbers mean equal bits. Negative terms are garbage, and say why.

A REDUCE of many operands makes a chain of terms. In a sum of 16-bit floats, all but the last are
wide: they are not rounded to their type, and so differ from the same terms that are.

A tensor may be the input of several operations, and the output of another. So where there are
tensors, memory holds no input's term: an operation gets it whenever it reads its own input.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hccl_compiler.collective import REDUCING
from hccl_compiler.verifier._accesses import Accesses, Role
from hccl_compiler.verifier._arrays import (
    NONE,
    Array,
    Int,
    expand,
    ints,
    kernel,
    lower_bound,
    offsets,
)
from hccl_compiler.verifier._claims import Claim
from hccl_compiler.verifier._segments import MAX_SEGMENTS, Segments, too_fragmented
from hccl_compiler.verifier._wqes import Wqes, element_bytes
from rtl.spec.wqe import DType, ReduceOp


class Garbage(enum.IntEnum):
    NOT_INPUT = 1
    REDUCED_NOT_INPUT = 2
    OFFSETS_DIFFER = 3
    OPERATIONS_DIFFER = 4
    WRONG_ARITHMETIC = 5
    SPLIT_ELEMENT = 6


GARBAGE_STRIDE = 8
"""A garbage term is -(reason + this * the WQE that made it)."""

_PIECES_ALWAYS_ALLOWED = 1 << 24
_NOT_INPUT = -Garbage.NOT_INPUT.value
_MOVE, _REDUCE = Role.MOVE.value, Role.REDUCE.value

# The columns of a table of pieces, of terms, of segments and of steps.
STOP, TERM, SHIFT = range(3)
LEFT, RIGHT, CLAIM, MAKER, _WIDE = range(5)
_FIRST, _COUNT, _WRITER = range(3)
_ROLE, _WQE, _START, _LENGTH, _LOW, _SOURCE, _SOURCE_LOW, _OPERAND, _OPERAND_LOW, _SUM = range(10)
_ELEMENT, _OPERANDS, _PLACE, _STRIDE = range(10, 14)
_WIDE_SUMS = tuple(dtype.value << 8 | ReduceOp.SUM.value for dtype in (DType.BF16, DType.FP16))


@dataclass(frozen=True)
class Contents:
    """The pieces of memory in order, and the terms that they hold."""

    start: Array
    stop: Array
    term: Array
    shift: Array
    writer: Array
    terms: Array
    """A row for each term. The first are the inputs, by claim and member, with no LEFT."""
    first_input: Array
    """By claim."""


class _State(NamedTuple):
    cuts: Array
    segments: Array
    pieces: Array
    terms: Array
    buckets: Array  # a hash table of terms
    used: Array  # rows of pieces, and of terms


def final_contents(
    wqes: Wqes,
    accesses: Accesses,
    segments: Segments,
    claims: list[Claim],
    inputs: Array,
    inputs_read: tuple[Array, Array] | None,
) -> Contents:
    """`inputs` has the start and stop of each input, both of which must be cuts.

    A program with tensors has `inputs_read`, from `Dataflow`.
    """
    collectives = [claim.collective for claim in claims]
    first_input = offsets(ints([collective.members for collective in collectives]))
    arithmetic = ints([c.dtype << 8 | c.op if c.kind in REDUCING else NONE for c in collectives])
    steps = _steps(wqes, accesses, segments, inputs, inputs_read)
    in_memory = inputs if inputs_read is None else np.zeros_like(inputs)
    written = int((segments.high - segments.low)[accesses.role != Role.READ].sum())
    piece_room = 2 * (len(segments.cuts) + written) + 16
    # A range that one WQE moves holds about a piece for each member at most. But copies of copies
    # can double the pieces with every WQE, and such a program is refused while it is still small.
    largest_group = int(np.diff(first_input).max())
    most_pieces = min(max(piece_room * largest_group, _PIECES_ALWAYS_ALLOWED), MAX_SEGMENTS)
    term_room = 2 * len(inputs) + (1 << 16)
    while True:
        state = _initial_state(segments.cuts, in_memory, first_input, piece_room, term_room)
        if _run(state, steps, arithmetic, np.empty((3, piece_room, 3), np.int64)):
            break
        if state.used[1] == term_room and term_room < MAX_SEGMENTS:
            term_room *= 8
        elif state.used[1] < term_room and piece_room < most_pieces:
            piece_room = min(4 * piece_room, most_pieces)
        else:
            raise too_fragmented(most_pieces)
    table = state.segments
    segment, piece = expand(table[:, _FIRST], table[:, _FIRST] + table[:, _COUNT])
    stop, term, shift = state.pieces[piece].T
    start = np.append(segments.cuts[:1], stop)[:-1]
    terms = state.terms[: state.used[1]]
    return Contents(start, stop, term, shift, table[segment, _WRITER], terms, first_input)


def _steps(
    wqes: Wqes,
    accesses: Accesses,
    segments: Segments,
    inputs: Array,
    inputs_read: tuple[Array, Array] | None,
) -> Array:
    """A read of an input's term has ~term in place of its segment, and an offset for its place."""
    order = segments.in_order
    order = order[np.isin(accesses.role[order], [Role.MOVE, Role.REDUCE, Role.SET])]
    wqe = accesses.wqe[order]
    steps = np.empty((len(order), _STRIDE + 1), np.int64)
    steps[:, _ROLE], steps[:, _WQE] = accesses.role[order], wqe
    steps[:, _START], steps[:, _LOW] = accesses.start[order], segments.low[order]
    steps[:, _LENGTH] = accesses.stop[order] - accesses.start[order]
    for column, places in ((_SOURCE, accesses.source), (_OPERAND, accesses.operand)):
        steps[:, column] = places[order]
        steps[:, column + 1] = np.searchsorted(segments.cuts, places)[order]
    for column, terms in zip((_SOURCE, _OPERAND), inputs_read or (), strict=False):
        rows = np.flatnonzero(terms[order] != NONE)
        term = terms[order[rows]]
        steps[rows, column] -= inputs[term, 0]
        steps[rows, column + 1] = ~term
    steps[:, _SUM] = wqes["dtype"][wqe] << 8 | wqes["op"][wqe]
    steps[:, _ELEMENT] = element_bytes(wqes["dtype"][wqe])
    count, steps[:, _STRIDE] = wqes.operands(wqe)
    steps[:, _OPERANDS] = count + 1
    steps[:, _PLACE] = np.where(count > 1, wqes.few("place", wqe), 0)
    return steps


def _initial_state(
    cuts: Array, inputs: Array, first_input: Array, piece_room: int, term_room: int
) -> _State:
    count = max(len(cuts) - 1, 0)
    segments = np.column_stack([np.arange(count), np.ones(count, np.int64), np.full(count, NONE)])
    pieces = np.empty((piece_room, 3), np.int64)
    pieces[:count, STOP], pieces[:count, TERM], pieces[:count, SHIFT] = cuts[1:], _NOT_INPUT, 0
    term, segment = expand(*np.searchsorted(cuts, inputs.T))
    pieces[segment, TERM], pieces[segment, SHIFT] = term, -inputs[term, 0]
    terms = np.full((term_room, _WIDE + 1), NONE)
    terms[: len(inputs), CLAIM] = expand(first_input[:-1], first_input[1:])[0]
    buckets = np.full(2 * term_room + 1, NONE)
    return _State(cuts, segments, pieces, terms, buckets, ints([count, len(inputs)]))


@kernel
def _append(run: Array, count: int, stop: int, term: int, shift: int) -> int:
    """Add a piece to a run of them, joined to the last if they fit. Returns their number."""
    if term < 0:
        shift = 0
    if count and run[count - 1, TERM] == term and run[count - 1, SHIFT] == shift:
        count -= 1
    run[count, STOP], run[count, TERM], run[count, SHIFT] = stop, term, shift
    return count + 1


@kernel
def _read(state: _State, segment: int, start: int, length: int, run: Array) -> None:
    """The pieces of a range, as if it began at place zero."""
    if segment < 0:
        run[0, STOP], run[0, TERM], run[0, SHIFT] = length, ~segment, start
        return
    count = 0
    while state.cuts[segment] < start + length:
        first = state.segments[segment, _FIRST]
        for piece in range(first, first + state.segments[segment, _COUNT]):
            stop, shift = state.pieces[piece, STOP] - start, state.pieces[piece, SHIFT] + start
            count = _append(run, count, stop, state.pieces[piece, TERM], shift)
        segment += 1


@kernel
def _read_operand(state: _State, step: Array, nth: Int, run: Array) -> None:
    segment, start = step[_SOURCE_LOW], step[_SOURCE]
    if nth != step[_PLACE]:
        start = step[_OPERAND] + (nth - (nth > step[_PLACE])) * step[_STRIDE]
        segment = step[_OPERAND_LOW]
        if start != step[_OPERAND] and segment >= 0:
            segment = lower_bound(state.cuts, segment, len(state.cuts), start)
    _read(state, segment, start, step[_LENGTH], run)


@kernel
def _write(state: _State, segment: int, start: int, length: int, wqe: int, run: Array) -> bool:
    index, used = 0, state.used[0]
    while state.cuts[segment] < start + length:
        first, end, stop = used, state.cuts[segment + 1], NONE
        while stop < end:
            if used == len(state.pieces):
                return False
            stop = run[index, STOP] + start
            state.pieces[used, STOP] = min(stop, end)
            state.pieces[used, TERM] = run[index, TERM]
            state.pieces[used, SHIFT] = run[index, SHIFT] - start
            used += 1
            index += stop <= end
        state.segments[segment, _FIRST] = first
        state.segments[segment, _COUNT] = used - first
        state.segments[segment, _WRITER] = wqe
        segment += 1
    state.used[0] = used
    return True


@kernel
def _term(state: _State, a: int, b: int, wide: bool, wqe: int) -> int:
    """The number of a (op) b, which has the same bits as b (op) a. NONE if there is no room."""
    left, right, terms = min(a, b), max(a, b), state.terms
    bucket = (left * 2_654_435_761 + right * 40_503) % len(state.buckets)
    while state.buckets[bucket] != NONE:
        term = state.buckets[bucket]
        if terms[term, LEFT] == left and terms[term, RIGHT] == right and terms[term, _WIDE] == wide:
            return term
        bucket = (bucket + 1) % len(state.buckets)
    term = state.used[1]
    if term == len(terms):
        return NONE
    terms[term, LEFT], terms[term, RIGHT], terms[term, MAKER] = left, right, wqe
    terms[term, CLAIM], terms[term, _WIDE] = terms[left, CLAIM], wide
    state.buckets[bucket] = term
    state.used[1] += 1
    return term


@kernel
def _combine(
    state: _State, step: Array, arithmetic: Array, wide: bool, a: Array, b: Array, run: Array
) -> bool:
    i = j = count = start = 0
    while start < step[_LENGTH]:
        stop, shift = min(a[i, STOP], b[j, STOP]), a[i, SHIFT]
        left, right, reason = a[i, TERM], b[j, TERM], 0
        term = min(left, right)  # garbage passes on, so that its first cause is blamed
        if term == _NOT_INPUT:
            reason = Garbage.REDUCED_NOT_INPUT.value
        elif term < 0:
            pass
        elif state.terms[left, CLAIM] != state.terms[right, CLAIM]:
            reason = Garbage.OPERATIONS_DIFFER.value
        elif arithmetic[state.terms[left, CLAIM]] != step[_SUM]:
            reason = Garbage.WRONG_ARITHMETIC.value
        elif shift != b[j, SHIFT]:
            reason = Garbage.OFFSETS_DIFFER.value
        elif (start | stop | shift) % step[_ELEMENT]:
            reason = Garbage.SPLIT_ELEMENT.value
        else:
            term = _term(state, left, right, wide, step[_WQE])
            if term == NONE:
                return False
        if reason:
            term = -(reason + GARBAGE_STRIDE * step[_WQE])
        if count == len(run):
            return False
        count = _append(run, count, stop, term, shift)
        i, j, start = i + (a[i, STOP] == stop), j + (b[j, STOP] == stop), stop
    return True


@kernel
def _run(state: _State, steps: Array, arithmetic: Array, runs: Array) -> bool:
    """False if a table ran out of room."""
    result, a, b = runs[0], runs[1], runs[2]
    for index in range(len(steps)):
        step = steps[index]
        length = step[_LENGTH]
        if step[_ROLE] == _MOVE:
            _read(state, step[_SOURCE_LOW], step[_SOURCE], length, result)
        elif step[_ROLE] == _REDUCE:
            _read_operand(state, step, 0, result)
            for nth in range(1, step[_OPERANDS]):
                a, result = result, a
                _read_operand(state, step, nth, b)
                wide = nth < step[_OPERANDS] - 1 and step[_SUM] in _WIDE_SUMS
                if not _combine(state, step, arithmetic, wide, a, b, result):
                    return False
        else:
            result[0, STOP], result[0, TERM], result[0, SHIFT] = length, _NOT_INPUT, 0
        if not _write(state, step[_LOW], step[_START], length, step[_WQE], result):
            return False
    return True
