"""What the hosts store in device memory for a program, and what they read back."""

from bisect import bisect, bisect_left
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import GUARD_BYTES, Program
from rtl.spec.wqe import FLAG_BYTES
from sim.errors import SimulationError
from sim.host.cluster import Cluster
from sim.reference._ports import input_bytes, input_ports, output_ports, outputs_of_rank
from sim.reference.dtypes import Tensors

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

    def store_initial(self, ranks: Collection[int]) -> None:
        for buffer in self.program.buffers:
            if buffer.initial is not None:
                contents = buffer.initial.ljust(buffer.bytes, b"\0")
                for rank in ranks:
                    self.cluster.store(rank, buffer.address, contents)

    def lower_triggers_and_signals(self, ranks: set[int]) -> None:
        for operation in self.program.operations:
            for word in (operation.trigger, operation.signal):
                if word is not None:
                    for rank in ranks.intersection(operation.collective.group):
                        self.cluster.store(rank, word, bytes(FLAG_BYTES))

    def store_inputs(self, ranks: Collection[int], inputs: Tensors, *, trigger: bool) -> None:
        for _, rank, address, data in input_bytes(input_ports(self.program), inputs, ranks):
            self.cluster.store(rank, address, data)
        for operation in self.program.operations:
            if trigger and operation.trigger is not None:
                for rank in set(ranks).intersection(operation.collective.group):
                    self.cluster.store(rank, operation.trigger, (1).to_bytes(FLAG_BYTES, "little"))

    def outputs_of(self, rank: int) -> dict[tuple[int, int], NDArray[Any]]:
        """By port and member."""
        return outputs_of_rank(output_ports(self.program), rank, partial(self.cluster.load, rank))

    def check(self, ranks: Collection[int], inputs: Tensors) -> None:
        load, guards = self.cluster.load, _guards(self.program)
        for rank in ranks:
            for name, address in guards:
                if load(rank, address, GUARD_BYTES).tobytes() != _GUARD:
                    raise MemoryDamage(f"rank {rank} wrote just outside its buffer {name}")
        for port, rank, address, data in input_bytes(input_ports(self.program), inputs, ranks):
            if not (port.in_place or np.array_equal(load(rank, address, len(data)), data)):
                raise MemoryDamage(f"rank {rank} changed the input of {port.name}")
        for operation in self.program.operations:
            collective, signal = operation.collective, operation.signal
            for rank in sorted(set(ranks).intersection(collective.group)):
                if signal is not None and not load(rank, signal, FLAG_BYTES).any():
                    raise MemoryDamage(f"rank {rank} did not signal {collective.kind}'s end")


def _guards(program: Program) -> list[tuple[str, int]]:
    """The name of a buffer, and the address of a guard beside it that no other buffer covers."""
    starts = sorted(buffer.address for buffer in program.buffers)
    ends = sorted(buffer.address + buffer.bytes for buffer in program.buffers)
    return [
        (buffer.name, address)
        for buffer in program.buffers
        for address in (buffer.address - GUARD_BYTES, buffer.address + buffer.bytes)
        # Every buffer that starts before the guard's end must also end before its start.
        if address >= 0 and bisect_left(starts, address + GUARD_BYTES) == bisect(ends, address)
    ]
