"""Compares what each output holds at the end with what its collective defines."""

from dataclasses import dataclass

import numpy as np

from hccl_compiler.collective import REDUCING, Collective, Kind
from hccl_compiler.verifier._arrays import NONE, Array, expand, first, ints, kernel, run_starts
from hccl_compiler.verifier._claims import Claim
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._memory import Memory
from hccl_compiler.verifier._titles import operation_title
from hccl_compiler.verifier._values import (
    CLAIM,
    GARBAGE_STRIDE,
    LEFT,
    MAKER,
    RIGHT,
    Contents,
    Garbage,
)
from hccl_compiler.verifier._wqes import Wqes
from rtl.spec.wqe import DType, ReduceOp

_EVERYONE = -1
_GARBAGE_TEXT = {
    Garbage.REDUCED_NOT_INPUT: "reduces memory that holds no input",
    Garbage.OFFSETS_DIFFER: "reduces elements of different indices",
    Garbage.OPERATIONS_DIFFER: "reduces the data of two operations",
    Garbage.WRONG_ARITHMETIC: "does not have the type and op of its operation",
    Garbage.SPLIT_ELEMENT: "reduces parts of different elements",
}


def _definition(collective: Collective) -> list[Array]:
    """Blocks of the outputs: the member, start and count of each, and whose input from where."""
    count, root = collective.count, collective.root
    member = np.arange(collective.members)
    taker, giver = member[:, None], member[None, :]
    match collective.kind:
        case Kind.ALL_REDUCE:
            blocks = member, 0, count, _EVERYONE, 0
        case Kind.REDUCE:
            blocks = root, 0, count, _EVERYONE, 0
        case Kind.REDUCE_SCATTER:
            blocks = member, 0, count, _EVERYONE, member * count
        case Kind.BROADCAST:
            blocks = member, 0, count, root, 0
        case Kind.SCATTER:
            blocks = member, 0, count, root, member * count
        case Kind.GATHER:
            blocks = root, member * count, count, member, 0
        case Kind.ALL_GATHER:
            blocks = taker, giver * count, count, giver, 0
        case Kind.ALL_TO_ALL:
            blocks = taker, giver * count, count, giver, taker * count
        case Kind.ALL_TO_ALL_V if (slot := collective.capacity) is not None:
            blocks = taker, giver * slot, ints(collective.splits).T, giver, taker * slot
        case Kind.ALL_TO_ALL_V:
            counts = ints(collective.splits).T
            start, offset = counts.cumsum(axis=1) - counts, counts.cumsum(axis=0) - counts
            blocks = taker, start, counts, giver, offset
        case Kind.SEND_RECV:
            blocks = member, 0, count, (member - 1) % collective.members, 0
        case Kind.BARRIER:
            blocks = member, 0, 0, member, 0
    columns = [column.ravel() for column in np.broadcast_arrays(*map(ints, blocks))]
    return [column[columns[2] > 0] for column in columns]


@dataclass(frozen=True)
class ResultChecker:
    wqes: Wqes
    memory: Memory
    contents: Contents
    claims: list[Claim]
    inputs: Array
    same_bits: bool

    def check(self, number: int) -> None:
        claim, contents = self.claims[number], self.contents
        collective = claim.collective
        element, first_input = collective.element_bytes, contents.first_input[number]
        member, start, count, giver, offset = _definition(collective)
        addresses = [
            address if collective.output_count(m) else 0 for m, address in enumerate(claim.outputs)
        ]
        outputs = self.memory.places(ints(collective.group), ints(addresses), 0)
        start = outputs[member] + start * element
        block, piece, place = self._pieces(start, start + count * element)
        term, index = contents.term[piece], place + contents.shift[piece]
        wanted_index = (offset * element - start)[block] + place
        reduces = collective.kind in REDUCING
        right = (
            self._reduces_everyone(number, term) if reduces else term == first_input + giver[block]
        )
        if (row := first(~right | (index != wanted_index))) is not None:
            whose = "every member" if reduces else f"rank {collective.group[giver[block[row]]]}"
            wanted = self._byte(
                claim, wanted_index[row], whose, named=bool(self.wqes.program.tensors)
            )
            raise self._wrong(piece[row], place[row], wanted)
        if reduces and collective.op == ReduceOp.SUM and collective.dtype != DType.INT32:
            self._check_rounding(collective, piece, place, index, run_starts(block, term))
        if not collective.in_place and not self.wqes.program.tensors:  # which only givers write
            self._check_inputs_kept(number)

    def _pieces(self, start: Array, stop: Array) -> tuple[Array, Array, Array]:
        """Each piece of some ranges: the range, the piece, and the first place in both."""
        stops = self.contents.stop
        low, high = np.searchsorted(stops, start, side="right"), np.searchsorted(stops, stop) + 1
        block, piece = expand(low, high)
        return block, piece, np.maximum(self.contents.start[piece], start[block])

    def _check_inputs_kept(self, number: int) -> None:
        contents = self.contents
        terms = ints(range(contents.first_input[number], contents.first_input[number + 1]))
        terms = terms[self.inputs[terms, 0] < self.inputs[terms, 1]]
        start, stop = self.inputs[terms].T
        block, piece, place = self._pieces(start, stop)
        kept = (contents.term[piece] == terms[block]) & (contents.shift[piece] == -start[block])
        if (row := first(~kept)) is not None:
            problem = f"overwrites an input that is not in place, at {self.memory.name(place[row])}"
            raise self.wqes.error(contents.writer[piece[row]], "wrong result", problem)

    def _check_rounding(
        self, collective: Collective, piece: Array, place: Array, index: Array, changes: Array
    ) -> None:
        """Float sums that are added in different orders have different bits."""
        piece, place, index = piece[changes], place[changes], index[changes]
        term, writer = self.contents.term[piece], self.contents.writer[piece]
        if (row := first(index % collective.element_bytes != 0)) is not None:
            problem = f"joins parts of two sums in one element, at {self.memory.name(place[row])}"
            raise self.wqes.error(writer[row], "wrong result", problem)
        if not self.same_bits or collective.kind != Kind.ALL_REDUCE or not len(piece):
            return
        starts = np.flatnonzero(index == 0)
        model = slice(0, starts[1] if len(starts) > 1 else len(piece))
        for low, high in zip(starts[1:], np.append(starts, len(piece))[2:], strict=True):
            cuts = np.union1d(index[model], index[low:high])
            theirs = np.searchsorted(index[model], cuts, side="right") - 1
            ours = low + np.searchsorted(index[low:high], cuts, side="right") - 1
            if (row := first(term[ours] != term[theirs])) is not None:
                where = self.memory.name(place[ours[row]] + cuts[row] - index[ours[row]])
                problem = (
                    f"leaves at {where} a sum that rank {collective.group[0]} adds in another order"
                )
                raise self.wqes.error(writer[ours[row]], "bits differ", problem)

    def _reduces_everyone(self, number: int, term: Array) -> Array:
        terms, members = self.contents.terms, np.diff(self.contents.first_input)[number]
        distinct, which = np.unique(term, return_inverse=True)
        ours = (distinct >= 0) & (terms[np.maximum(distinct, 0), CLAIM] == number)
        counts = np.zeros(len(distinct), np.int64)
        counts[ours] = self._count_inputs(distinct[ours])[0]
        return (counts == members)[which]

    def _count_inputs(self, roots: Array) -> tuple[Array, Array]:
        """How many inputs each term reduces, or NONE if one twice; and those of the last term."""
        terms = self.contents.terms
        # Zeros cost nothing until they are touched, so a long stream pays only for what it walks.
        counts, last_walk = np.zeros(len(roots), np.int64), np.zeros(len(terms), np.int64)
        _walk(terms, roots, counts, last_walk, np.empty(len(terms) + 1, np.int64))
        return counts, np.flatnonzero(last_walk[: len(self.inputs)] == len(roots))

    def _wrong(self, piece: int, place: int, wanted: str) -> VerificationError:
        contents, wqes, where = self.contents, self.wqes, self.memory.name(place)
        term, writer = int(contents.term[piece]), int(contents.writer[piece])
        maker, reason = divmod(-term, GARBAGE_STRIDE)
        if term < 0 and reason != Garbage.NOT_INPUT:
            problem = f"{_GARBAGE_TEXT[Garbage(reason)]}, and that reaches {where}"
            return wqes.error(maker, "wrong result", problem)
        if term >= 0 and (maker := self._first_to_count_twice(term)) != NONE:
            problem = f"counts an input twice, and that reaches {where}"
            return wqes.error(maker, "wrong result", problem)
        if writer == NONE:
            message = f"wrong result: nothing writes {where}, which must hold {wanted}"
            return VerificationError(message, self.memory.rank(place))
        found = "no input" if term < 0 else self._describe(term, place + contents.shift[piece])
        return wqes.error(writer, "wrong result", f"leaves {found} at {where}, not {wanted}")

    def _first_to_count_twice(self, term: int) -> int:
        terms, maker = self.contents.terms, NONE
        suspects = ints([term])
        while (row := first(self._count_inputs(suspects)[0] == NONE)) is not None:
            maker = int(terms[suspects[row], MAKER])
            suspects = terms[suspects[row], [LEFT, RIGHT]]
        return maker

    def _describe(self, term: int, index: int) -> str:
        number = int(self.contents.terms[term, CLAIM])
        claim = self.claims[number]
        members = self._count_inputs(ints([term]))[1] - self.contents.first_input[number]
        group = ints(claim.collective.group)
        absent = np.delete(group, members)
        if len(members) == 1:
            whose = f"rank {group[members[0]]}"
        elif len(absent):
            others = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
            whose = f"all but rank {absent[0]}{others}"
        else:
            whose = "every member"
        return self._byte(claim, index, whose, named=True)

    def _byte(self, claim: Claim, index: int, whose: str, *, named: bool) -> str:
        program = self.wqes.program
        text = f"byte {index} of the {'counts' if claim.of_counts else 'input'} of {whose}"
        if named and len(program.operations) > 1:
            text += f" in {operation_title(program, claim.operation)}"
        return text


@kernel
def _walk(terms: Array, roots: Array, counts: Array, last_walk: Array, stack: Array) -> None:
    """Walks the tree of each root. `last_walk` marks each term with the walk, counted from 1."""
    for root in range(len(roots)):
        stack[0], depth = roots[root], 1
        while depth:
            depth -= 1
            term = stack[depth]
            if last_walk[term] == root + 1:
                counts[root] = NONE
                break
            last_walk[term] = root + 1
            if terms[term, LEFT] == NONE:
                counts[root] += 1
            else:
                stack[depth], stack[depth + 1] = terms[term, LEFT], terms[term, RIGHT]
                depth += 2
