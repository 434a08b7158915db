"""What the hosts store in device memory for a program, and what they read back."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.errors import HcclError
from hccl_compiler.program import GUARD_BYTES, Operation, Program
from rtl.spec.wqe import FLAG_BYTES
from sim.errors import SimulationError
from sim.host.cluster import Cluster
from sim.reference.dtypes import NUMPY_DTYPE, Tensors

_GUARD = bytes(range(0xC0, 0xC0 + GUARD_BYTES))


class MemoryDamage(SimulationError):
    """A run changed memory that it had no business with."""


@dataclass(frozen=True)
class DeviceMemory:
    cluster: Cluster
    program: Program

    def store_guards(self, rank: int) -> None:
        for _, address in _guards(self.program):
            self.cluster.store(rank, address, _GUARD)

    def store_initial(self) -> None:
        for buffer in self.program.buffers:
            if buffer.initial is not None:
                contents = buffer.initial.ljust(buffer.bytes, b"\0")
                for rank in range(self.program.ranks):
                    self.cluster.store(rank, buffer.address, contents)

    def lower_triggers_and_signals(self, ranks: set[int]) -> None:
        for operation in self.program.operations:
            for word in (operation.trigger, operation.signal):
                if word is not None:
                    for rank in ranks.intersection(operation.collective.group):
                        self.cluster.store(rank, word, bytes(FLAG_BYTES))

    def store_inputs(self, ranks: Collection[int], inputs: Tensors, *, trigger: bool) -> None:
        for operation, rank, address, data in _inputs(self.program, inputs, ranks):
            self.cluster.store(rank, address, data)
            if trigger and operation.trigger is not None:
                self.cluster.store(rank, operation.trigger, (1).to_bytes(FLAG_BYTES, "little"))

    def output(self, operation: Operation, member: int) -> NDArray[Any]:
        collective = operation.collective
        length = collective.output_count(member) * collective.element_bytes
        data = self.cluster.load(collective.group[member], operation.outputs[member], length)
        return data.view(NUMPY_DTYPE[collective.dtype])

    def outputs_of(self, rank: int) -> dict[tuple[int, int], NDArray[Any]]:
        """By operation and member."""
        return {
            (index, member): self.output(operation, member)
            for index, operation in enumerate(self.program.operations)
            for member, owner in enumerate(operation.collective.group)
            if owner == rank
        }

    def check(self, ranks: Collection[int], inputs: Tensors) -> None:
        load = self.cluster.load
        for rank in ranks:
            for name, address in _guards(self.program):
                if load(rank, address, GUARD_BYTES).tobytes() != _GUARD:
                    raise MemoryDamage(f"rank {rank} wrote just outside its buffer {name}")
        for operation, rank, address, data in _inputs(self.program, inputs, ranks):
            kept = operation.collective.in_place or np.array_equal(
                load(rank, address, len(data)), data
            )
            if not kept:
                raise MemoryDamage(f"rank {rank} changed the input of {operation.collective.kind}")
            if operation.signal is not None and not load(rank, operation.signal, FLAG_BYTES).any():
                raise MemoryDamage(f"rank {rank} did not signal {operation.collective.kind}'s end")


def _guards(program: Program) -> Iterator[tuple[str, int]]:
    """The name of a buffer, and the address of a guard beside it that no other buffer covers."""
    for buffer in program.buffers:
        for address in (buffer.address - GUARD_BYTES, buffer.address + buffer.bytes):
            if address >= 0 and not any(
                address < other.address + other.bytes and other.address < address + GUARD_BYTES
                for other in program.buffers
            ):
                yield buffer.name, address


def _inputs(
    program: Program, inputs: Tensors, ranks: Collection[int]
) -> Iterator[tuple[Operation, int, int, NDArray[np.uint8]]]:
    if len(inputs) != len(program.operations):
        raise HcclError(f"{len(program.operations)} operations got {len(inputs)} sets of inputs")
    for operation, arrays in zip(program.operations, inputs, strict=True):
        collective, dtype = operation.collective, NUMPY_DTYPE[operation.collective.dtype]
        if len(arrays) != collective.members:
            raise HcclError(
                f"{collective.kind} needs {collective.members} inputs, not {len(arrays)}"
            )
        for member, rank in enumerate(collective.group):
            if rank not in ranks:
                continue
            array, count = np.asarray(arrays[member]), collective.input_count(member)
            if array.shape != (count,) or (count and array.dtype != dtype):
                raise HcclError(
                    f"member {member} of {collective.kind} needs {count} elements of {dtype}, "
                    f"not shape {array.shape} of {array.dtype}"
                )
            data = np.ascontiguousarray(array).view(np.uint8)
            yield operation, rank, operation.inputs[member], data
