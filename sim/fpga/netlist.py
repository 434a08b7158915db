"""Measures the cells of one module in Yosys's JSON netlist for UltraScale+."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from graphlib import TopologicalSorter
from typing import Any, Self

from sim.tools.process import ToolError

Cell = dict[str, Any]

_LUT = re.compile(r"LUT[1-6]|INV")
_BETWEEN_LUTS = re.compile(r"MUXF[789]|CARRY[48]")
_LUTS_IN_RAM = {
    **dict.fromkeys(("SRL16E", "SRLC32E", "RAM32X1S", "RAM64X1S"), 1),
    **dict.fromkeys(("RAM32X1D", "RAM64X1D", "RAM128X1S"), 2),
    **dict.fromkeys(("RAM32M", "RAM64M", "RAM128X1D", "RAM256X1S"), 4),
    **dict.fromkeys(("RAM32M16", "RAM64M8", "RAM32X16DR8", "RAM64X8SW"), 8),
    **dict.fromkeys(("RAM256X1D", "RAM512X1S"), 8),
}
_RAMB36_SHARE = {"RAMB36E2": 1, "RAMB18E2": 0.5}
_FLIP_FLOPS = ("FDRE", "FDSE")


@dataclass(frozen=True)
class Resources:
    luts: int = 0
    """Those used as RAM or shift registers included."""
    ram_luts: int = 0
    flip_flops: int = 0
    ramb36: float = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, count: int) -> Self:
        return type(self)(*(figure * count for figure in astuple(self)))


def resources(cells: Iterable[Cell]) -> Resources:
    """Submodules are left out. Any other cell that has no price here, as a latch, is an error."""
    total = Resources()
    for kind, count in Counter(cell["type"] for cell in cells).items():
        if _LUT.fullmatch(kind):
            total += Resources(luts=count)
        elif kind in _LUTS_IN_RAM:
            total += Resources(luts=count, ram_luts=count) * _LUTS_IN_RAM[kind]
        elif kind in _FLIP_FLOPS:
            total += Resources(flip_flops=count)
        elif kind in _RAMB36_SHARE:
            total += Resources(ramb36=count * _RAMB36_SHARE[kind])
        elif not _BETWEEN_LUTS.fullmatch(kind) and not kind.startswith(("mtia", "$scopeinfo")):
            raise ToolError(f"the netlist has {count} cells of the unexpected type {kind}")
    return total


def _nets(cell: Cell, direction: str) -> Iterator[int]:
    for port, bits in cell["connections"].items():
        if cell["port_directions"][port] == direction:
            yield from (bit for bit in bits if isinstance(bit, int))  # constants are strings


def lut_levels(cells: Sequence[Cell]) -> int:
    """The most LUTs on a path between registers, RAMs and ports. Carry chains count for nothing."""
    logic = [c for c in cells if _LUT.fullmatch(c["type"]) or _BETWEEN_LUTS.fullmatch(c["type"])]
    drivers = {net: index for index, cell in enumerate(logic) for net in _nets(cell, "output")}
    feeds = {
        index: {drivers[net] for net in _nets(cell, "input") if net in drivers}
        for index, cell in enumerate(logic)
    }
    levels: dict[int, int] = {}
    for index in TopologicalSorter(feeds).static_order():
        before = max((levels[driver] for driver in feeds[index]), default=0)
        levels[index] = before + bool(_LUT.fullmatch(logic[index]["type"]))
    return max(levels.values(), default=0)
