"""Judges the outputs of a run."""

from collections.abc import Iterable
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Program
from sim.reference._graph_check import rejected_in_graph
from sim.reference._ports import input_ports
from sim.reference._random import RandomArrays
from sim.reference.dtypes import Tensors, bits_of
from sim.reference.engine import run_reference
from sim.reference.oracle import wrong_elements

__all__ = ["count_wrong", "seeded_inputs"]


def seeded_inputs(program: Program, seed: int) -> Tensors:
    """Data that differs at every operation or input tensor, rank and index."""
    return [list(members) for members in _seeded_on_demand(program, seed)]


def _seeded_on_demand(program: Program, seed: int) -> Tensors:
    """The same data, but none of it is kept. It suits a reader that takes each array once."""
    limits = [tensor.most for tensor in program.tensors if tensor.is_input]
    return [
        RandomArrays(port.dtype, port.lengths, seed + (index << 32), most)
        for index, (port, most) in enumerate(zip_longest(input_ports(program), limits))
    ]


def count_wrong(
    program: Program, inputs: Tensors, outputs: Tensors, *, against_reference: bool = True
) -> int:
    """Elements that plain NumPy rejects, or that differ by a bit from the reference engine's."""
    if not (program.operations or program.tensors):
        return 0
    references = run_reference(program, inputs) if against_reference else outputs
    wrong = 0
    for index, masks in enumerate(_rejected(program, inputs, outputs)):
        for mask, output, reference in zip(masks, outputs[index], references[index], strict=True):
            wrong += int(np.count_nonzero(mask | (bits_of(output) != bits_of(reference))))
    return wrong


def _rejected(
    program: Program, inputs: Tensors, outputs: Tensors
) -> Iterable[list[NDArray[np.bool_]]]:
    """For each output and member, the elements that plain NumPy rejects."""
    if program.tensors:
        return rejected_in_graph(program, inputs, outputs)
    return (
        wrong_elements(operation.collective, inputs[index], outputs[index])
        for index, operation in enumerate(program.operations)
    )
