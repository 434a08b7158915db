"""The reference engine: what a program computes, bit for bit, with no notion of time."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from hccl_compiler.program import Operation, Program
from sim.reference._machine import Machine, ProgramFaultError
from sim.reference.dtypes import NUMPY_DTYPE
from sim.reference.memory import RankMemory

__all__ = ["ProgramFaultError", "run_on_memories", "run_reference"]


def run_on_memories(
    program: Program, memories: Sequence[RankMemory], *, seed: int | None = None
) -> None:
    """Run `program` on one memory for each rank, which the caller fills first and reads after.

    With a seed, steps happen in a random order among those that the hardware allows.
    Raises `ProgramFaultError` on a deadlock, a bad WQE or an access out of bounds.
    """
    if len(memories) != program.ranks:
        raise ValueError(f"the program has {program.ranks} ranks, but got {len(memories)} memories")
    machine = Machine(program, memories, seed)
    machine.run()
    machine.require_finished()


def run_reference(
    program: Program, inputs: Sequence[Sequence[NDArray[Any]]], *, seed: int | None = None
) -> list[list[NDArray[Any]]]:
    """Run `program` as `run_on_memories` does, and return its outputs.

    Inputs and outputs hold, for each operation, one flat array for each member. The inputs are
    left alone; the outputs are read-only. An operation with a trigger gets its input and its
    trigger only once nothing else can happen, so a program that starts early reads poison.
    """
    if len(inputs) != len(program.operations):
        raise ValueError(
            f"the program has {len(program.operations)} operations, "
            f"but got inputs for {len(inputs)}"
        )
    memories = [RankMemory(program) for _ in range(program.ranks)]
    triggered: dict[tuple[int, int], list[tuple[int, NDArray[Any]]]] = defaultdict(list)
    for operation, arrays in zip(program.operations, inputs, strict=True):
        _check_inputs(operation, arrays)
        members = zip(operation.collective.group, operation.inputs, arrays, strict=True)
        for rank, address, array in members:
            if operation.trigger is None:
                memories[rank].lend(address, array)
            else:
                triggered[rank, operation.trigger].append((address, array))

    machine = Machine(program, memories, seed)
    machine.run()
    triggers = list(triggered)
    if seed is not None:
        random.Random(seed).shuffle(triggers)
    for rank, word in triggers:
        for address, array in triggered[rank, word]:
            memories[rank].lend(address, array)
        machine.store_flag(rank, word, 1)
        machine.run()
    machine.require_finished()
    return [_outputs(operation, memories) for operation in program.operations]


def _check_inputs(operation: Operation, arrays: Sequence[NDArray[Any]]) -> None:
    collective = operation.collective
    dtype = NUMPY_DTYPE[collective.dtype]
    if len(arrays) != collective.members:
        raise ValueError(f"{collective.kind} needs {collective.members} inputs, not {len(arrays)}")
    for member, array in enumerate(arrays):
        count = collective.input_count(member)
        if array.shape != (count,) or (count and array.dtype != dtype):
            raise ValueError(
                f"member {member} of {collective.kind} needs {count} elements of {dtype}, "
                f"not shape {array.shape} of {array.dtype}"
            )


def _outputs(operation: Operation, memories: Sequence[RankMemory]) -> list[NDArray[Any]]:
    collective = operation.collective
    dtype = NUMPY_DTYPE[collective.dtype]
    return [
        memories[rank].read(address, collective.output_count(member) * dtype.itemsize).view(dtype)
        for member, (rank, address) in enumerate(
            zip(collective.group, operation.outputs, strict=True)
        )
    ]
