"""A mapped block, in arrays with a row for each cell.

Row 0 stands for the clock. Then come the logic's starts, its ends, and the gates. A start or an end
is a cell of one input, whose delay is what the register, RAM or neighbour takes of the cycle. So a
path is in time if it leaves its end within the period.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sim.make._timing.assumptions import PERIOD_PS, RAM_ACCESS_PS, RAM_PIN_FF, RAM_SETUP_PS
from sim.make._timing.liberty import FLIP_FLOP, INVERTER, MAX_INPUTS, PORT_DRIVER, Cell, Library
from sim.make._timing.logic import End, Kind, Logic, Start

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

NO_PATH_PS = -1e6
_FLIP_FLOP_SETUP_PS = 12
_RAM_PS_PER_FF = 1.0
"""The stand-in's delay does not grow with its load, but a real RAM's would. So we spare it."""


class Catalogue:
    """The cells that a block may use, by number, with their figures in arrays."""

    def __init__(self, library: Library, logic: Logic) -> None:
        self._library = library
        boundaries = {self._boundary(kind) for kind in map(_kind_of, [*logic.starts, *logic.ends])}
        groups = [*library.sizes(), *([cell] for cell in sorted(boundaries, key=repr))]
        self.cells = [cell for group in groups for cell in group]
        self.numbers = {cell.name: number for number, cell in enumerate(self.cells)}
        self.sizes = [np.array([self.numbers[cell.name] for cell in group]) for group in groups]
        self.inverters = next(group for group in self.sizes if self.numbers[INVERTER] in group)
        self.area = np.array([cell.area for cell in self.cells])
        self.ps_per_ff = np.array([cell.ps_per_ff for cell in self.cells])
        self.unloaded_ps = _padded([cell.unloaded_ps for cell in self.cells], NO_PATH_PS)
        self.input_ff = _padded([cell.input_ff for cell in self.cells], 0)

    def number_of(self, point: Start | End) -> int:
        if isinstance(point, Start) and point.kind == Kind.REGISTER:
            return self.numbers[FLIP_FLOP]
        return self.numbers[repr(_kind_of(point))]

    def _boundary(self, about: tuple[bool, str, int]) -> Cell:
        is_start, kind, handover = about
        driver, flip_flop = self._library.cells[PORT_DRIVER], self._library.cells[FLIP_FLOP]
        cell = Cell(repr(about))
        match is_start, Kind(kind):
            case True, Kind.RAM:
                return replace(cell, unloaded_ps=(RAM_ACCESS_PS,), ps_per_ff=_RAM_PS_PER_FF)
            case True, _:
                return replace(cell, unloaded_ps=(handover,), ps_per_ff=driver.ps_per_ff)
            case _, Kind.RAM:
                return replace(cell, unloaded_ps=(RAM_SETUP_PS,), input_ff=(RAM_PIN_FF,))
            case _, Kind.PORT:
                rest = PERIOD_PS - handover + driver.unloaded_ps[0]
                return replace(cell, unloaded_ps=(rest,), input_ff=driver.input_ff)
            case _:
                data_ff = flip_flop.input_ff[flip_flop.inputs.index("D")]
                return replace(cell, unloaded_ps=(_FLIP_FLOP_SETUP_PS,), input_ff=(data_ff,))


def _kind_of(point: Start | End) -> tuple[bool, str, int]:
    return isinstance(point, Start), point.kind.value, point.handover_ps


def _padded(rows: Sequence[Sequence[float]], filler: float) -> Floats:
    return np.array([[*row, *[filler] * (MAX_INPUTS - len(row))] for row in rows], dtype=float)


@dataclass(frozen=True)
class Netlist:
    logic: Logic
    catalogue: Catalogue
    cells: Integers
    sources: Integers
    """The row that drives each input, or 0."""

    @property
    def starts(self) -> range:
        return range(1, 1 + len(self.logic.starts))

    @property
    def ends(self) -> range:
        return range(self.starts.stop, self.starts.stop + len(self.logic.ends))

    @property
    def gates(self) -> range:
        return range(self.ends.stop, len(self.cells))

    @cached_property
    def levels(self) -> list[Integers]:
        """Every row but the clock's, in groups that depend only on earlier groups."""
        done = np.arange(len(self.cells)) == 0
        levels: list[Integers] = []
        left = np.flatnonzero(~done)
        while len(left):
            ready = done[self.sources[left]].all(axis=1)
            assert ready.any(), "the mapped netlist has a loop"
            levels.append(left[ready])
            done[levels[-1]] = True
            left = left[~ready]
        return levels
