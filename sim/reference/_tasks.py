"""What a compute task does to memory. This is the one place that calls users' functions."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program, Task, TaskFunction, Tensor
from sim.reference._ports import Read, tensor_port
from sim.reference.dtypes import NUMPY_DTYPE


def apply_task(
    program: Program, task: Task, rank: int, read: Read, write: Callable[[int, Any], object]
) -> None:
    """Reads the task's tensors on `rank`, and stores its results there as arrays of bytes."""
    arguments: list[NDArray[Any]] = []
    for tensor in (program.tensors[index] for index in task.reads if task.function is not None):
        if rank in tensor.ranks:
            arguments.append(tensor_port(program, tensor).read(tensor.ranks.index(rank), read))
        else:
            arguments.append(np.zeros(0, NUMPY_DTYPE[tensor.dtype]))
    for index, values in zip(task.writes, evaluate(program, task, rank, arguments), strict=True):
        if len(values):
            write(program.tensors[index].address, values.view(np.uint8))


def evaluate(
    program: Program, task: Task, rank: int, arguments: Sequence[NDArray[Any]]
) -> list[NDArray[Any]]:
    """A flat array of the right type for each tensor that the task writes."""
    written = [program.tensors[index] for index in task.writes]
    if task.function is None:
        return [np.zeros(_length(each, rank), NUMPY_DTYPE[each.dtype]) for each in written]
    function, who = _function(program, task), f"task {task.name!r} on rank {rank}"
    try:
        returned = function(rank, *(np.array(argument) for argument in arguments))
    except (Exception, SystemExit) as error:
        raise HcclError(f"{who} raised {type(error).__name__}: {error}") from error
    several = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    results = cast(tuple[Any, ...], several)
    if len(results) != len(written):
        tensors = f"{len(written)} tensor{'s' * (len(written) != 1)}"
        raise HcclError(f"{who} writes {tensors}, but its function returned {len(results)}")
    return [_stored(who, each, rank, result) for each, result in zip(written, results, strict=True)]


def require_functions(program: Program) -> None:
    """So that a run does not find one missing only when it gets there."""
    for task in program.tasks:
        if task.function is not None:
            _function(program, task)


def _function(program: Program, task: Task) -> TaskFunction:
    if (function := program.functions.get(task.function or "")) is None:
        raise HcclError(
            f"task {task.name!r} needs the function {task.function!r}, which a program's file does "
            "not hold; give it with --functions, or with load_program(path, functions=)"
        )
    return function


def _length(tensor: Tensor, rank: int) -> int:
    return tensor.lengths[tensor.ranks.index(rank)] if rank in tensor.ranks else 0


def _stored(who: str, tensor: Tensor, rank: int, result: Any) -> NDArray[Any]:
    """Numbers are rounded to a float type, but an integer type must hold them exactly."""
    dtype, length = NUMPY_DTYPE[tensor.dtype], _length(tensor, rank)
    try:
        values = np.asarray(result)
    except (ValueError, TypeError):  # such as rows of several lengths
        values = np.asarray(None)
    if values.dtype.kind not in "biuf" and values.dtype not in NUMPY_DTYPE.values():
        raise HcclError(f"{who} returned no array of real numbers for tensor {tensor.name!r}")
    if values.size != length:
        raise HcclError(
            f"{who} returned shape {values.shape} for tensor {tensor.name!r}, "
            f"which has {length:,} elements"
        )
    values = values.reshape(-1)
    if values.dtype == dtype:
        return np.ascontiguousarray(values)
    if values.dtype.kind not in "biu" and values.dtype != np.float64:
        values = values.astype(np.float64)  # not every pair of narrow floats has a cast
    with np.errstate(all="ignore"):
        stored = values.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(stored, values):
        raise HcclError(
            f"{who} returned {values[stored != values][0]} for tensor {tensor.name!r}, "
            f"which holds {dtype}"
        )
    return stored
