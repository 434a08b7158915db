"""Judges the outputs of a run."""

import numpy as np

from hccl_compiler.program import Program
from sim.reference.dtypes import Tensors, bits_of
from sim.reference.engine import run_reference
from sim.reference.oracle import _RandomInputs, wrong_elements

__all__ = ["count_wrong", "seeded_inputs"]


def seeded_inputs(program: Program, seed: int) -> Tensors:
    """Data that differs at every operation, rank and index."""
    return [list(members) for members in _seeded_on_demand(program, seed)]


def _seeded_on_demand(program: Program, seed: int) -> Tensors:
    """The same data, but none of it is kept. It suits a reader that takes each array once."""
    return [
        _RandomInputs(operation.collective, seed + (index << 32))
        for index, operation in enumerate(program.operations)
    ]


def count_wrong(
    program: Program, inputs: Tensors, outputs: Tensors, *, against_reference: bool = True
) -> int:
    """Elements that plain NumPy rejects, or that differ by a bit from the reference engine's."""
    if not program.operations:
        return 0
    references = run_reference(program, inputs) if against_reference else outputs
    wrong = 0
    for index, operation in enumerate(program.operations):
        masks = wrong_elements(operation.collective, inputs[index], outputs[index])
        for mask, output, reference in zip(masks, outputs[index], references[index], strict=True):
            wrong += int(np.count_nonzero(mask | (bits_of(output) != bits_of(reference))))
    return wrong
