"""Settles what each sized WQE does before the run, as the model has no data to read counts from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._binding import Splits, bind, bind_with_reads
from hccl_compiler.columns import Ints, Mask
from hccl_compiler.program import Program
from rtl.spec.wqe import SIZING_FIELDS, Opcode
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
    sizings["is_cut"][rows] = _are_cut(program, splits, rows)
    return Bound(program=plain, posted=posted, sizings=sizings)


def _are_cut(program: Program, splits: Splits | None, rows: Ints) -> Mask:
    """Which of the sized WQEs would move something if they took all slices, but take fewer."""
    whole, has_slices = program.wqes.copy(), np.zeros(len(rows), bool)
    for name in ("first_slice", "omitted_slices"):
        has_slices |= whole[SIZING_FIELDS[name]][rows] != 0
        whole[SIZING_FIELDS[name]][rows] = 0
    if not has_slices.any():
        return has_slices
    is_idle = bind(replace(program, wqes=whole), splits).wqes["opcode"][rows] == Opcode.NOP
    return has_slices & (is_idle == (whole["opcode"][rows] == Opcode.SET))
