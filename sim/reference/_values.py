"""The values of a program's tensors, as its operations and tasks address them."""

from bisect import bisect_right
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._printable import quoted
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.program import NONE, Operation, Program, Task
from rtl.spec.wqe import ELEMENT_BYTES, DType
from sim.reference._ports import filled_only
from sim.reference.dtypes import NUMPY_DTYPE, Tensors

Key = tuple[int, int]
"""The index of a tensor, and a rank."""


class Place(NamedTuple):
    """Elements that lie within one tensor. If there are none, there is no tensor."""

    key: Key | None
    span: slice
    """In bytes."""
    dtype: DType


class Values:
    def __init__(self, program: Program, outputs: Tensors = ()) -> None:
        """`outputs`, if given, has the value of every tensor."""
        self._program = program
        self.known: dict[Key, NDArray[Any]] = {
            (index, rank): array
            for index, arrays in enumerate(outputs)
            for rank, array in zip(program.tensors[index].ranks, arrays, strict=True)
        }
        self._extents: list[list[tuple[int, int, int]]] = [[] for _ in range(program.ranks)]
        for index, tensor in enumerate(program.tensors):
            for rank, length in zip(tensor.ranks, tensor.lengths, strict=True):
                if size := length * ELEMENT_BYTES[tensor.dtype]:
                    self._extents[rank].append((tensor.address, tensor.address + size, index))
        for extents in self._extents:
            extents.sort()

    def inputs_of(self, operation: Operation) -> list[Place]:
        each = operation.collective
        return [
            self._place(rank, operation.inputs[member], each.input_count(member), each.dtype)
            for member, rank in enumerate(each.group)
        ]

    def outputs_of(self, operation: Operation) -> list[Place]:
        each = operation.collective
        return [
            self._place(rank, operation.outputs[member], each.output_count(member), each.dtype)
            for member, rank in enumerate(each.group)
        ]

    def counts_at(self, operation: Operation, address: int | None) -> list[Place]:
        """Each member's counts, given `Operation.counts` or `Operation.received`."""
        if address is None:
            raise HcclError("a dynamic all_to_all_v must say where its counts are")
        group = operation.collective.group
        return [self._place(rank, address, len(group), DType.INT32) for rank in group]

    def splits_of(self, operation: Operation) -> NDArray[np.int64]:
        """As the device reads them, so a negative count is a huge one."""
        rows = [self.at(place) for place in self.counts_at(operation, operation.counts)]
        return np.array(rows).view(np.uint32).astype(np.int64)

    def as_run(self, operation: Operation) -> Collective:
        """The collective, with the splits that it had if it is dynamic."""
        collective = operation.collective
        if collective.capacity is None:
            return collective
        return replace(collective, splits=self.splits_of(operation))

    def at(self, place: Place) -> NDArray[Any]:
        dtype = NUMPY_DTYPE[place.dtype]
        if place.key is None:
            return np.zeros(0, dtype)
        return np.ascontiguousarray(self.known[place.key]).view(np.uint8)[place.span].view(dtype)

    def store(self, place: Place, values: NDArray[Any]) -> None:
        if (key := place.key) is not None:
            dtype = NUMPY_DTYPE[self._program.tensors[key[0]].dtype]
            if key not in self.known:
                self.known[key] = np.zeros(self.length(key), dtype)
            self.known[key].view(np.uint8)[place.span] = values.view(np.uint8)

    def length(self, key: Key) -> int:
        tensor, rank = self._program.tensors[key[0]], key[1]
        return tensor.lengths[tensor.ranks.index(rank)] if rank in tensor.ranks else 0

    def visible(self, key: Key, values: NDArray[Any]) -> NDArray[Any]:
        """`values` for that tensor, with zeros in the unfilled part of each slot."""
        counts = self._program.tensors[key[0]].counts
        if counts is None or not len(values):
            return values
        return filled_only(values, self.known[counts, key[1]])

    def arguments(self, task: Task, rank: int) -> list[NDArray[Any]]:
        tensors = self._program.tensors
        return [
            self.visible((index, rank), self.known[index, rank])
            if (index, rank) in self.known
            else np.zeros(0, NUMPY_DTYPE[tensors[index].dtype])
            for index in task.reads
        ]

    def _place(self, rank: int, address: int, length: int, dtype: DType) -> Place:
        size, extents = length * ELEMENT_BYTES[dtype], self._extents[rank]
        if not size:
            return Place(None, slice(0), dtype)
        for at in reversed(range(bisect_right(extents, address, key=lambda extent: extent[0]))):
            start, end, index = extents[at]
            if address + size <= end:
                return Place((index, rank), slice(address - start, address - start + size), dtype)
        raise HcclError(
            f"an operation has {size:,} bytes at {address:#x} on rank {rank}, "
            "which lie in none of the program's tensors"
        )


def over_capacity(operation: Operation, sender: int, receiver: int, count: int) -> str:
    where = f"in {quoted(operation.name)}, " if operation.name else ""
    negative = f" (or {count - 2**32:,})" if count >= 2**31 else ""
    return (
        f"OVER_CAPACITY: {where}member {sender} sends {count:,}{negative} elements to member "
        f"{receiver}, but each pair has room for {operation.collective.capacity:,}"
    )


def task_runs(program: Program) -> list[tuple[Task, int]]:
    """Each task, with each rank that runs it."""
    rows = program.packets[program.packets["task"] != NONE]
    return [(program.tasks[task], rank) for task, rank in rows[["task", "rank"]].tolist()]
