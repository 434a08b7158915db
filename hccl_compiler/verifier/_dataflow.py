"""Shows that each tensor gets its value from its one giver, before anything else reads it.

So every operation can be judged by itself, on fresh symbols for whatever its input holds.
"""

import numpy as np

from hccl_compiler.verifier._accesses import Accesses, Role
from hccl_compiler.verifier._arrays import NONE, Array, Int, expand, find, first, ints
from hccl_compiler.verifier._claims import Claim
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._messages import Messages
from hccl_compiler.verifier._tensors import Tensors
from hccl_compiler.verifier._titles import operation_title
from hccl_compiler.verifier._wqes import Wqes


class Dataflow:
    def __init__(self, wqes: Wqes, accesses: Accesses, tensors: Tensors) -> None:
        self._wqes, self._accesses, self._tensors = wqes, accesses, tensors
        self._start = accesses.memory.places(tensors.rank, tensors.address, tensors.bytes)
        self._stop = self._start + tensors.bytes
        self._access, self._row = expand(
            np.searchsorted(self._stop, accesses.start, side="right"),
            np.searchsorted(self._start, accesses.stop),
        )
        """Pairs of an access and a row of `tensors` that it touches."""
        wqe = accesses.wqe[self._access]
        self._by_wqe, self._reads = wqe != NONE, accesses.role[self._access] == Role.READ
        self._owner = np.append(wqes.operation, NONE)[wqe]
        self._of_count = self._access < len(wqes.sized)
        # A giver may read back what it has written so far, but a count is bound to its last value.
        own = self._by_wqe & (self._owner == tensors.giver[self._row]) & ~self._of_count
        self._needs_value = self._rows_by_access(self._reads & ~own)
        prepares = accesses.role[self._access] == Role.PREPARE
        self._has_no_giver = self._rows_by_access(prepares & (tensors.giver[self._row] == NONE))

    def check_users(self) -> None:
        """Only a tensor's giver writes it, and an operation reads no tensors but its own."""
        tensors, row, owner = self._tensors, self._row, self._owner
        strays = self._by_wqe & ~self._reads & (owner != tensors.giver[row])
        if (pair := first(strays)) is not None:
            giver = tensors.giver[row[pair]]
            problem = (
                f"is not an output of {operation_title(self._wqes.program, owner[pair])}"
                if giver == NONE
                else f"gets its value from {tensors.giver_name(giver)} alone"
            )
            problem = f"changes {tensors.name(row[pair])}, which {problem}"
            raise self._error(self._access[pair], row[pair], problem)
        rows = len(tensors.rank)
        used = np.concatenate([ints([]), *(n * rows + r for n, r in enumerate(tensors.used_by))])
        of_data = self._by_wqe & self._reads & ~self._of_count & (owner != NONE)
        if (pair := first(of_data & (find(used, owner * rows + row) == NONE))) is not None:
            operation = operation_title(self._wqes.program, owner[pair])
            problem = f"takes {tensors.name(row[pair])}, which is not an input of {operation}"
            raise self._error(self._access[pair], row[pair], problem)

    def check_slots(self) -> None:
        """No WQE reads what the splits leave unfilled."""
        program, tensors = self._wqes.program, self._tensors
        pairs = np.flatnonzero(self._by_wqe & self._reads & ~self._of_count)
        slotted = ints([tensor.counts is not None for tensor in program.tensors])[tensors.tensor]
        for pair in pairs[(self._owner[pairs] == NONE) & (slotted[self._row[pairs]] > 0)][:1]:
            raise self._unfilled(self._access[pair], self._row[pair])
        for number, operation in enumerate(program.operations):
            collective = operation.collective
            if not collective.capacity:
                continue
            ours, group = pairs[self._owner[pairs] == number], ints(collective.group)
            filled = ints(collective.splits) * collective.element_bytes
            slot = collective.capacity * collective.element_bytes
            for addresses, by_slot in ((operation.inputs, filled), (operation.outputs, filled.T)):
                bases = self._accesses.memory.places(group, ints(addresses), 0)
                starts = bases[:, None] + slot * np.arange(len(group))
                self._refuse_reads((starts + by_slot).ravel(), starts.ravel() + slot, ours)

    def check_order(self, earlier: Array, later: Array) -> None:
        """For a batch of `Segments.conflicts`, each pair of which is known to be ordered."""
        accesses, tensors = self._accesses, self._tensors
        role = accesses.role[later]
        early = (self._needs_value[earlier] != NONE) & (role != Role.RELEASE)
        if (pair := first(early)) is not None:
            row = self._needs_value[earlier[pair]]
            problem = f"comes before {accesses.name(later[pair])}, which gives it its value"
            raise self._error(earlier[pair], row, f"takes {tensors.name(row)}, but {problem}")
        unset = (self._has_no_giver[earlier] != NONE) & (self._accesses.role[later] == Role.READ)
        if (pair := first(unset)) is not None:
            row = self._has_no_giver[earlier[pair]]
            problem = f"takes {self._tensors.name(row)}, which nothing has given a value"
            raise self._error(later[pair], row, problem)

    def inputs_read(
        self, messages: Messages, claims: list[Claim], inputs: Array
    ) -> tuple[Array, Array]:
        """For the `source` and the `operand` of each access: the row of `inputs` that holds it, if
        that is an input of the operation that reads it, or else NONE."""
        accesses, wqes, ranks = self._accesses, self._wqes, self._wqes.program.ranks
        chosen = np.flatnonzero(accesses.source != NONE)
        reader = np.arange(wqes.count)
        matched = messages.receive != NONE
        reader[messages.receive[matched]] = messages.send[matched]  # a RECV has the landing
        wqe = reader[accesses.wqe[chosen]]
        length = (accesses.stop - accesses.start)[chosen]
        count, stride = wqes.operands(wqe)
        reach = length + np.where(accesses.role[chosen] == Role.REDUCE, (count - 1) * stride, 0)

        def key(operation: Int, rank: Int, of_counts: bool) -> Int:
            return (operation * ranks + rank) * 2 + of_counts

        keys = ints([key(c.operation, r, c.of_counts) for c in claims for r in c.collective.group])
        order = np.argsort(keys)
        found = np.full((2, len(accesses.role)), NONE)
        for of_counts in (False, True):
            index = find(keys[order], key(wqes.operation[wqe], wqes.rank[wqe], of_counts))
            row = order[index]
            start, stop = inputs[row].T
            for side, (places, size) in enumerate(
                ((accesses.source, length), (accesses.operand, reach))
            ):
                inside = (index != NONE) & (places[chosen] >= start)
                inside &= places[chosen] + size <= stop
                found[side, chosen[inside]] = row[inside]
        return found[0], found[1]

    def _rows_by_access(self, pairs: Array) -> Array:
        rows = np.full(len(self._accesses.role), NONE)
        rows[self._access[pairs]] = self._row[pairs]
        return rows

    def _refuse_reads(self, start: Array, stop: Array, pairs: Array) -> None:
        """`start` and `stop` bound ranges that do not overlap, and may be empty."""
        order = np.flatnonzero(start < stop)
        order = order[np.argsort(start[order])]
        access = self._access[pairs]
        begun = np.searchsorted(start[order], self._accesses.stop[access])
        over = np.searchsorted(stop[order], self._accesses.start[access], side="right")
        for pair in pairs[begun > over][:1]:
            raise self._unfilled(self._access[pair], self._row[pair])

    def _unfilled(self, access: Int, row: Int) -> VerificationError:
        problem = f"may take the unfilled part of a slot of {self._tensors.name(row)}"
        return self._error(access, row, problem)

    def _error(self, access: Int, row: Int, problem: str) -> VerificationError:
        message = f"tensor: {self._accesses.name(access)} {problem}"
        if (wqe := int(self._accesses.wqe[access])) == NONE:
            return VerificationError(message, int(self._tensors.rank[row]))
        return VerificationError(message, int(self._wqes.rank[wqe]), wqe)
