"""Judges a program with tensors by plain NumPy, a step at a time.

Every tensor keeps its value to the end of a launch. So each operation and task is judged on the
inputs that it really had, and the rounding of one sum is not held against those that follow it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Operation, Program
from rtl.spec.wqe import ELEMENT_BYTES
from sim.reference._ports import output_ports
from sim.reference._tasks import evaluate
from sim.reference._values import Key, Place, Values, task_runs
from sim.reference.dtypes import NUMPY_DTYPE, Tensors, bits_of
from sim.reference.oracle import wrong_elements


def rejected_in_graph(
    program: Program, inputs: Tensors, outputs: Tensors
) -> list[list[NDArray[np.bool_]]]:
    """For each tensor and each of its ranks, which elements are wrong."""
    for port, arrays in zip(output_ports(program), outputs, strict=True):
        shapes = [(length,) for length in port.lengths]
        if [array.shape for array in arrays] != shapes or any(
            len(array) and array.dtype != NUMPY_DTYPE[port.dtype] for array in arrays
        ):
            raise ValueError(f"{port.name} must have lengths {port.lengths} of {port.dtype.name}")
    judge = _Judge(Values(program, outputs))
    given = [index for index, tensor in enumerate(program.tensors) if tensor.is_input]
    for index, arrays in zip(given, inputs, strict=True):
        for rank, array in zip(program.tensors[index].ranks, arrays, strict=True):
            judge.expect((index, rank), np.asarray(array))
    for task, rank in task_runs(program):
        results = evaluate(program, task, rank, judge.values.arguments(task, rank))
        for index, result in zip(task.writes, results, strict=True):
            judge.expect((index, rank), result)
    for operation in program.operations:
        judge.operation(operation)
    return [
        [judge.masks[index, rank] for rank in tensor.ranks]
        for index, tensor in enumerate(program.tensors)
    ]


class _Judge:
    def __init__(self, values: Values) -> None:
        self.values = values
        self.masks = {key: np.zeros(len(array), np.bool_) for key, array in values.known.items()}

    def expect(self, key: Key, expected: NDArray[Any]) -> None:
        if len(expected):
            differs = bits_of(self.values.known[key]) != bits_of(self.values.visible(key, expected))
            if differs.any():  # pages of a mask that are never written take no memory
                self.masks[key] |= differs

    def operation(self, operation: Operation) -> None:
        values, places = self.values, self.values.outputs_of(operation)
        if (capacity := operation.collective.capacity) is not None:
            splits = values.splits_of(operation)
            received = values.counts_at(operation, operation.received)
            for place, sent in zip(received, splits.T, strict=True):
                self._reject(place, (values.at(place).view(np.uint32) != sent) | (sent > capacity))
            if splits.max() > capacity:  # it should have been a fault, and has no right result
                return
        inputs = [values.at(place) for place in values.inputs_of(operation)]
        masks = wrong_elements(values.as_run(operation), inputs, list(map(values.at, places)))
        for place, mask in zip(places, masks, strict=True):
            self._reject(place, mask)

    def _reject(self, place: Place, mask: NDArray[np.bool_]) -> None:
        if place.key is not None and mask.any():
            offsets = place.span.start + np.flatnonzero(mask) * ELEMENT_BYTES[place.dtype]
            self.masks[place.key][offsets // self.values.known[place.key].itemsize] = True
