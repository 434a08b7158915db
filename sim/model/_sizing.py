"""Settles what each sized WQE does before the run, as the model has no data to read counts from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._binding import Splits, bind_with_reads
from hccl_compiler.program import Program
from rtl.spec.wqe import Opcode
from sim.model._records import table
from sim.model._tables import HBM, SRAM, Sizing


@dataclass(frozen=True, kw_only=True, eq=False)
class Bound:
    program: Program
    """A plain one, in which a sized WQE that has nothing to do is a NOP."""
    posted: NDArray[np.void]
    """Its WQEs, but with their own opcodes, as the firmware posts them without knowing a count."""
    sizings: Any
    """The table of `State`."""


def bind_for_timing(program: Program, splits: Splits | None) -> Bound:
    plain, rows, addresses = bind_with_reads(program, splits)
    if not len(rows) or program.launch_counter is None:  # with none, a sized WQE is a bad one
        return Bound(program=plain, posted=program.wqes, sizings=table(Sizing, 0))
    sram = program.system.memory.sram
    posted, sizings = plain.wqes.copy(), table(Sizing, len(plain.wqes))
    posted["opcode"] = program.wqes["opcode"]
    is_near = (sram.base <= addresses) & (addresses < sram.end)
    sizings["count_tier"][rows] = np.where(is_near, SRAM, HBM)
    sizings["is_empty"][rows] = plain.wqes["opcode"][rows] == Opcode.NOP
    return Bound(program=plain, posted=posted, sizings=sizings)
