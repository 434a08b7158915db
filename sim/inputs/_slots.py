"""Converts between the slots of a dynamic AllToAllv and the packed blocks of a static one."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Operation, Program
from sim.reference._ports import Port, require_inputs
from sim.reference._values import Values
from sim.reference.dtypes import NUMPY_DTYPE, Tensors

_MOST_COUNT = 2**32 - 1


def is_one_dynamic(program: Program) -> bool:
    """Whether the program is one dynamic AllToAllv, and nothing else."""
    operations = program.operations
    alone = len(operations) == 1 and not program.tasks
    return alone and operations[0].collective.capacity is not None


def only_dynamic(program: Program, option: str) -> Operation:
    if is_one_dynamic(program) and program.operations[0].collective.splits is None:
        return program.operations[0]
    if any(each.collective.splits for each in program.operations) and not program.tensors:
        reason = "this one was compiled for its splits"
    elif is_one_dynamic(program):
        reason = "this one is bound to its splits"
    elif any(each.collective.capacity is not None for each in program.operations):
        reason = "a graph takes its counts from its input tensors or its tasks"
    else:
        reason = "this one has none"
    raise HcclError(f"{option} needs a program of one dynamic all_to_all_v, and {reason}")


def as_static(collective: Collective, splits: Any) -> Collective:
    return replace(collective, splits=splits, capacity=None)


def checked_splits(collective: Collective, splits: ArrayLike) -> NDArray[np.int64]:
    """They may be over capacity, which is for the device to find."""
    static = as_static(collective, splits)
    rows: Any = static.splits
    if not (isinstance(rows, tuple) and all(isinstance(row, tuple) for row in static.splits or ())):
        raise HcclError("the splits must be a matrix, with a row for each member")
    static.validate()
    matrix = np.array(static.splits, np.int64)
    for sender, receiver in np.argwhere(matrix > _MOST_COUNT)[:1]:
        raise HcclError(
            f"member {sender} sends {matrix[sender, receiver]:,} elements to member {receiver}, "
            f"but a count in device memory is at most {_MOST_COUNT:,}"
        )
    return matrix


def into_slots(
    collective: Collective, splits: NDArray[np.int64], inputs: Tensors
) -> list[NDArray[Any]]:
    """Each member's slots, from the inputs of a static program. What does not fit is left out."""
    room, dtype = collective.capacity or 0, NUMPY_DTYPE[collective.dtype]
    packed = Port(
        name=str(collective.kind),
        dtype=collective.dtype,
        ranks=collective.group,
        addresses=(),
        lengths=tuple(splits.sum(axis=1).tolist()),
    )
    require_inputs([packed], inputs)
    found: list[NDArray[Any]] = []
    for member, row in enumerate(splits):
        blocks = np.split(packed.checked(member, inputs[0][member]).view(dtype), row.cumsum()[:-1])
        slots = np.zeros((collective.members, room), dtype)
        for slot, block in zip(slots, blocks, strict=True):
            slot[: len(block)] = block[:room]
        found.append(slots.reshape(-1))
    return found


def out_of_slots(program: Program, outputs: Tensors) -> list[NDArray[Any]]:
    """Each member's output as a static program gives it, from those of a dynamic one."""
    values, [operation] = Values(program, outputs), program.operations
    room, splits = operation.collective.capacity or 0, values.splits_of(operation)
    return [
        np.concatenate([slot[:n] for slot, n in zip(slots, column, strict=True)])
        for place, column in zip(values.outputs_of(operation), splits.T, strict=True)
        for slots in [values.at(place).reshape(len(column), room)]
    ]
