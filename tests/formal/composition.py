"""Finds what, in a whole design, makes each assumption of each proof true."""

import re

from amaranth.hdl import _ir, _nir

from rtl.common._checks import SUBMODULE, Kind
from tests.formal.hierarchy import Hierarchy, inputs_of

_LABELS = {"module_idx", "src_loc", "attributes", "memory"}
"""The fields of a cell that say where it is, and not what it does."""


class Composition:
    """`assumed` has each check of `design` that a proof of its unit assumes.

    One is `unproved` unless the proof of an enclosing unit proves it, or it is the same circuit,
    on the same wires, as a guarantee that is proved of another unit.
    """

    def __init__(self, design, proofs):
        self._design = Hierarchy(design)
        self._netlist = _ir.build_netlist(self._design.fragment, inputs_of(design))
        assumed = self._in_design((proof.unit, c) for proof in proofs for c in proof.assumed)
        proved = self._in_design((proof.unit, c) for proof in proofs for c in proof.proved)
        guaranteed = {self._circuit(check) for check in proved if check.kind is Kind.GUARANTEE}
        self.assumed = assumed
        self.unproved = [
            c for c in assumed if c not in proved and self._circuit(c) not in guaranteed
        ]

    def _in_design(self, checks):
        """The design's own copies of checks, which come each with the unit that it is inside."""
        names = {(type(unit), _unnumbered(check.path, check.text)) for unit, check in checks}
        return [
            check
            for check in self._design.checks
            if any(
                (kind, _unnumbered(check.path[depth:], check.text)) in names
                for depth in range(len(check.path) + 1)
                for kind in type(self._design.units.get(check.path[:depth])).__mro__
            )
        ]

    def _circuit(self, check):
        """A value that is equal for checks that do the same to the same wires of the design."""
        netlist, cells = self._netlist, []

        def describe(thing):
            if isinstance(thing, _nir.Net):
                return (number(thing.cell), thing.bit) if is_of_a_check(thing) else int(thing)
            if isinstance(thing, tuple | list):
                return tuple(map(describe, thing))
            if isinstance(thing, _nir.Cell | _nir.Assignment):
                fields = [value for name, value in vars(thing).items() if name not in _LABELS]
                return type(thing), describe(fields)
            return thing

        def is_of_a_check(net):
            module = netlist.cells[net.cell].module_idx if net.is_cell else 0
            return SUBMODULE in netlist.modules[module].name

        def number(cell):
            if cell not in cells:
                cells.append(cell)
            return cells.index(cell)

        found = [describe(netlist.signals[check.holds])]
        for index in cells:  # which grows as it is read
            cell = netlist.cells[index]
            found.append(describe(cell))
            if isinstance(cell, _nir.AsyncReadPort):
                found.append(describe(self._write_ports(cell.memory)))
        return tuple(found)

    def _write_ports(self, memory):
        ports = (cell for cell in self._netlist.cells if isinstance(cell, _nir.SyncWritePort))
        return [port for port in ports if port.memory == memory]


def _unnumbered(path, text):
    """A proof at a small size stands for every size, and for every port of an array."""
    return re.sub(r"\d+", "", f"{'.'.join(path)}: {text}")
