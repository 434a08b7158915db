"""Where a run's inputs and outputs lie in device memory, for any program.

A port is one entry of a run's `inputs` or `outputs`. It is a tensor if the program has tensors,
and otherwise one side of an operation.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Operation, Program, Tensor
from rtl.spec.wqe import ELEMENT_BYTES, DType
from sim.reference.dtypes import NUMPY_DTYPE, Tensors

Read = Callable[[int, int], Any]
"""Takes an address and a size on one rank, and gives something like `bytes`."""


@dataclass(frozen=True, kw_only=True)
class Port:
    """A flat array for each member. A member is a place in `ranks`."""

    name: str
    """For messages: a kind of collective, or "tensor 'x'"."""
    dtype: DType
    ranks: tuple[int, ...]
    addresses: tuple[int, ...]
    lengths: tuple[int, ...]
    """In elements."""
    counts: "Port | None" = None
    """How much of each slot is filled, as in `Tensor.counts`."""
    in_place: bool = False
    """Whether a run may overwrite this input."""
    trigger: int | None = None
    """As in `Operation`: the word to set once this input is stored."""

    def size(self, member: int) -> int:
        """In bytes."""
        return self.lengths[member] * ELEMENT_BYTES[self.dtype]

    def read(self, member: int, read: Read) -> NDArray[Any]:
        """It may share memory with what `read` gave. The unfilled part of a slot is zero."""
        size, dtype = self.size(member), NUMPY_DTYPE[self.dtype]
        values = np.frombuffer(read(self.addresses[member], size) if size else b"", dtype)
        if self.counts is None or not size:
            return values
        counts = self.counts.read(self.counts.ranks.index(self.ranks[member]), read)
        return filled_only(values, counts)

    def checked(self, member: int, array: Any) -> NDArray[np.uint8]:
        """The bytes to store for a member's input, which must have the right length and type."""
        array, length, dtype = np.asarray(array), self.lengths[member], NUMPY_DTYPE[self.dtype]
        if array.shape != (length,) or (length and array.dtype != dtype):
            raise HcclError(
                f"member {member} of {self.name} needs {length} elements of {dtype}, "
                f"not shape {array.shape} of {array.dtype}"
            )
        return np.ascontiguousarray(array).view(np.uint8)


def input_ports(program: Program) -> list[Port]:
    if program.tensors:
        # In a graph, others may read an input sooner than the operation that has the trigger.
        alone = len(program.operations) == 1 and not program.tasks
        return [
            replace(port, trigger=program.operations[0].trigger)
            if alone and set(port.ranks) == set(program.operations[0].collective.group)
            else port
            for port in (tensor_port(program, each) for each in program.tensors if each.is_input)
        ]
    return [_side(each, each.inputs, each.collective.input_count) for each in program.operations]


def output_ports(program: Program) -> list[Port]:
    if program.tensors:
        return [tensor_port(program, tensor) for tensor in program.tensors]
    return [_side(each, each.outputs, each.collective.output_count) for each in program.operations]


def tensor_port(program: Program, tensor: Tensor) -> Port:
    counts = None if tensor.counts is None else program.tensors[tensor.counts]
    return Port(
        name=f"tensor {tensor.name!r}",
        dtype=tensor.dtype,
        ranks=tensor.ranks,
        addresses=(tensor.address,) * len(tensor.ranks),
        lengths=tensor.lengths,
        counts=counts and tensor_port(program, counts),
    )


def require_inputs(ports: Sequence[Port], inputs: Tensors) -> None:
    """Checks that there is an array for each member of each port, but looks at none of them."""
    if len(inputs) != len(ports):
        raise HcclError(f"the program takes {len(ports)} sets of inputs, but got {len(inputs)}")
    for port, arrays in zip(ports, inputs, strict=True):
        if len(arrays) != len(port.ranks):
            raise HcclError(f"{port.name} needs {len(port.ranks)} inputs, not {len(arrays)}")


def input_bytes(
    ports: Sequence[Port], inputs: Tensors, ranks: Collection[int]
) -> Iterator[tuple[Port, int, int, NDArray[np.uint8]]]:
    """The port, the rank, the address and the checked data of each input that `ranks` have."""
    require_inputs(ports, inputs)
    for port, arrays in zip(ports, inputs, strict=True):
        for member, rank in enumerate(port.ranks):
            if rank in ranks:
                yield port, rank, port.addresses[member], port.checked(member, arrays[member])


def outputs_of_rank(
    ports: Sequence[Port], rank: int, read: Read
) -> dict[tuple[int, int], NDArray[Any]]:
    """By port and member, as `Ledger.add` takes them."""
    return {
        (index, member): port.read(member, read)
        for index, port in enumerate(ports)
        for member, owner in enumerate(port.ranks)
        if owner == rank
    }


def read_outputs(program: Program, read: Callable[[int, int, int], Any]) -> Tensors:
    """All of a run's outputs. `read` takes a rank, an address and a size."""
    return [
        [
            port.read(member, lambda address, size, rank=rank: read(rank, address, size))
            for member, rank in enumerate(port.ranks)
        ]
        for port in output_ports(program)
    ]


def filled_only(values: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
    """A copy with zeros beyond each slot's count, which the device takes to be unsigned."""
    slots = values.reshape(len(counts), -1)
    filled = np.zeros(slots.shape, slots.dtype)
    for slot, count in enumerate(counts.view(np.uint32).tolist()):
        filled[slot, :count] = slots[slot, :count]
    return filled.reshape(-1)


def _side(operation: Operation, addresses: tuple[int, ...], count: Callable[[int], int]) -> Port:
    collective = operation.collective
    return Port(
        name=str(collective.kind),
        dtype=collective.dtype,
        ranks=collective.group,
        addresses=addresses,
        lengths=tuple(map(count, range(collective.members))),
        in_place=collective.in_place,
        trigger=operation.trigger,
    )
