"""Checks the tables of tensors and tasks, and finds what gives each tensor its value."""

import numpy as np

from hccl_compiler.grid import Kernel
from hccl_compiler.program import (
    MAX_TASK_CYCLES,
    MAX_TASK_STEPS,
    Buffer,
    Operation,
    Program,
    Task,
    Tensor,
)
from hccl_compiler.verifier._arrays import NONE, Array, Int, first, ints
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._packets import Packets
from hccl_compiler.verifier._require import (
    MAX_BUFFER_BYTES,
    all_within,
    is_list_of,
    require,
    require_in_buffer,
    within,
)
from hccl_compiler.verifier._titles import operation_title, task_title, tensor_title
from rtl.spec.wqe import ELEMENT_BYTES, DType

COUNT_BYTES = ELEMENT_BYTES[DType.INT32]

HOST = -2
"""As a giver. An operation is its own number, and tasks count down from below this."""


def check_tensors_and_tasks(program: Program, buffers: list[Buffer]) -> None:
    """Each by itself. `buffers` are in order of address."""
    for number, tensor in enumerate(program.tensors):
        require(is_list_of([tensor.name], str), f"tensor {number} needs a name")
        _check_tensor(program, buffers, tensor_title(program, number), tensor)
    for number, tensor in enumerate(program.tensors):
        if tensor.counts is not None:
            _check_slots(program, tensor_title(program, number), tensor, tensor.counts)
    for number, task in enumerate(program.tasks):
        require(is_list_of([task.name], str), f"task {number} needs a name")
        _check_task(program, task_title(program, number), task)


def _check_tensor(program: Program, buffers: list[Buffer], name: str, tensor: Tensor) -> None:
    require(within(tensor.dtype, 0, 255) and tensor.dtype in ELEMENT_BYTES, f"{name} has no type")
    require(
        all_within(tensor.ranks, 0, program.ranks - 1)
        and len(set(tensor.ranks)) == len(tensor.ranks),
        f"{name} needs distinct ranks below {program.ranks}",
    )
    require(
        all_within(tensor.lengths, 0, MAX_BUFFER_BYTES)
        and len(tensor.lengths) == len(tensor.ranks),
        f"{name} needs a length for each of its ranks, none negative",
    )
    require(within(tensor.address, 0, 1 << 62), f"{name} has an impossible address")
    require(is_list_of([tensor.is_input], bool | np.bool_), f"{name} must be an input or not")
    require(
        tensor.most is None or within(tensor.most, 0, 2**31 - 1),
        f"{name} has a `most` that is no count",
    )
    element = ELEMENT_BYTES[tensor.dtype]
    if longest := int(max(tensor.lengths, default=0)):
        require_in_buffer(buffers, name, tensor.address, longest * element, element)


def _check_slots(program: Program, name: str, tensor: Tensor, index: int) -> None:
    require(within(index, 0, len(program.tensors) - 1), f"the counts of {name} are no tensor")
    counts = program.tensors[index]
    require(
        counts.dtype == DType.INT32 and counts.counts is None,
        f"the counts of {name} must be a tensor of int32 that has no counts itself",
    )
    slots = dict(zip(counts.ranks, counts.lengths, strict=True))
    for rank, length in zip(tensor.ranks, tensor.lengths, strict=True):
        require(
            rank in slots and (length % slots[rank] if slots[rank] else length) == 0,
            f"{name} needs an equal slot for each of its counts at rank {rank}",
        )


def _check_task(program: Program, name: str, task: Task) -> None:
    tensors = len(program.tensors)
    require(
        all(all_within(each, 0, tensors - 1) for each in (task.reads, task.writes)),
        f"{name} reads or writes a tensor that is not among the program's {tensors}",
    )
    require(within(task.cycles, 0, MAX_TASK_CYCLES), f"{name} takes an impossible number of cycles")
    require(within(task.steps, 1, MAX_TASK_STEPS), f"{name} takes an impossible number of steps")
    require(is_list_of([task.kernel], Kernel | None), f"{name} has a kernel that is no Kernel")
    require(is_list_of([task.function], str | None), f"{name} must give its function by name")


class Tensors:
    """A row for each tensor on each rank where it is not empty, by rank and then by address."""

    def __init__(self, program: Program, packets: Packets) -> None:
        self._program = program
        rows = sorted(
            (rank, tensor.address, length * ELEMENT_BYTES[tensor.dtype], number)
            for number, tensor in enumerate(program.tensors)
            for rank, length in zip(tensor.ranks, tensor.lengths, strict=True)
            if length
        )
        self.rank, self.address, self.bytes, self.tensor = ints(rows).reshape(-1, 4).T
        self._row = {(number, rank): row for row, (rank, _, _, number) in enumerate(rows)}
        self._first = np.searchsorted(self.rank, np.arange(program.ranks + 1))
        self._check_apart()
        is_input = ints([tensor.is_input for tensor in program.tensors])
        self.giver: Array = np.where(is_input[self.tensor], HOST, NONE)
        """NONE if only WQEs that are part of no operation may write it."""
        self.task_reads, self.task_writes = self._add_tasks(packets)
        """Pairs of a packet and a row."""
        used = [self._add_operation(n) for n in range(len(program.operations)) if program.tensors]
        self.used_by: list[Array] = used
        """For each operation, the rows that hold its data."""

    def name(self, row: Int) -> str:
        return f"{tensor_title(self._program, self.tensor[row])} at rank {self.rank[row]}"

    def giver_name(self, giver: Int) -> str:
        if giver == HOST:
            return "the host"
        if giver < HOST:
            return task_title(self._program, HOST - 1 - giver)
        return operation_title(self._program, giver)

    def counts_of(self, row: Int) -> int:
        """The row that says how much of this one's slots is filled, or NONE."""
        counts = self._tensor_of(row).counts
        return NONE if counts is None else self._row[counts, int(self.rank[row])]

    def _tensor_of(self, row: Int) -> Tensor:
        return self._program.tensors[int(self.tensor[row])]

    def _check_apart(self) -> None:
        ends = self.address + self.bytes
        overlaps = (self.rank[1:] == self.rank[:-1]) & (self.address[1:] < ends[:-1])
        if (row := first(overlaps)) is not None:
            other = tensor_title(self._program, self.tensor[row + 1])
            require(False, f"{self.name(row)} overlaps {other}")

    def _give(self, row: int, giver: int) -> None:
        if self.giver[row] != NONE:
            raise VerificationError(
                f"tensor: {self.name(row)} gets a value from {self.giver_name(self.giver[row])}, "
                f"and another from {self.giver_name(giver)}",
                int(self.rank[row]),
            )
        self.giver[row] = giver

    def _refuse_own_input(self, read: set[int], giver: int) -> None:
        for row in read:
            if self.giver[row] == giver:
                raise VerificationError(
                    f"tensor: {self.giver_name(giver)} needs {self.name(row)}, which it writes",
                    int(self.rank[row]),
                )

    def _add_tasks(self, packets: Packets) -> tuple[Array, Array]:
        reads: list[tuple[int, int]] = []
        writes: list[tuple[int, int]] = []
        for packet in np.flatnonzero(packets.task != NONE).tolist():
            number, rank = int(packets.task[packet]), int(packets.rank[packet])
            task, giver = self._program.tasks[number], HOST - 1 - number
            for row in self._rows_on(rank, task.writes):
                self._give(row, giver)
                writes.append((packet, row))
            read = set(self._rows_on(rank, task.reads))
            read |= {self.counts_of(row) for row in read} - {NONE}  # to see what is filled
            self._refuse_own_input(read, giver)
            reads += [(packet, row) for row in sorted(read)]
        return ints(reads).reshape(-1, 2), ints(writes).reshape(-1, 2)

    def _rows_on(self, rank: int, tensors: tuple[int, ...]) -> list[int]:
        return [self._row[number, rank] for number in tensors if (number, rank) in self._row]

    def _add_operation(self, number: int) -> Array:
        operation, name = self._program.operations[number], operation_title(self._program, number)
        collective, element = operation.collective, operation.collective.element_bytes
        require(not collective.in_place, f"{name} is in place, but the program has tensors")
        used: list[int] = []
        for member, rank in enumerate(collective.group):
            size = collective.input_count(member) * element
            source = self._holder(f"the input of {name}", rank, operation.inputs[member], size)
            size = collective.output_count(member) * element
            output = self._whole(f"the output of {name}", rank, operation.outputs[member], size)
            for row in {source, output} - {NONE}:
                same_type = self._tensor_of(row).dtype == collective.dtype
                require(same_type, f"{name} and {self.name(row)} have different types")
            counts, received = self._counts(name, operation, rank)
            if source != NONE and self.counts_of(source) != NONE:
                size = collective.input_count(member) * element
                if self.counts_of(source) != counts or size != self.bytes[source]:
                    raise VerificationError(
                        f"tensor: {name} may read the unfilled part of a slot of "
                        f"{self.name(source)}, which only a dynamic all_to_all_v with the same "
                        "slots and counts can take",
                        rank,
                    )
            require(
                NONE in (output, received) or self.counts_of(output) == received,
                f"the output of {name} must be a tensor whose counts are its received counts",
            )
            for row in (output, received):
                if row != NONE:
                    self._give(row, number)
            self._refuse_own_input({source, counts} - {NONE}, number)
            used += {source, output, counts, received} - {NONE}
        return ints(sorted(used))

    def _counts(self, name: str, operation: Operation, rank: int) -> tuple[int, int]:
        if operation.counts is None or operation.received is None:
            return NONE, NONE
        size = operation.collective.members * COUNT_BYTES
        counts = self._whole(f"the counts of {name}", rank, operation.counts, size)
        received = self._whole(f"the received counts of {name}", rank, operation.received, size)
        for row in (counts, received):
            tensor = self._tensor_of(row)
            require(
                tensor.dtype == DType.INT32 and tensor.counts is None,
                f"{self.name(row)} holds counts of {name}, so it must be of int32, with no slots",
            )
        return counts, received

    def _holder(self, what: str, rank: int, address: int, size: int) -> int:
        if not size:
            return NONE
        low, high = self._first[rank : rank + 2]
        row = int(low + self.address[low:high].searchsorted(address, "right")) - 1
        require(
            row >= low and address + size <= self.address[row] + self.bytes[row],
            f"at rank {rank}, no tensor holds {what}",
        )
        return row

    def _whole(self, what: str, rank: int, address: int, size: int) -> int:
        row = self._holder(what, rank, address, size)
        if row != NONE:
            require(size == self.bytes[row], f"{what} must be the whole of {self.name(row)}")
        return row
