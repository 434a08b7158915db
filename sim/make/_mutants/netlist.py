"""Lowers a design to RTLIL in which each assignment and each branch is a cell with its own line.

`mutate` changes only cells. Yosys would make some from Amaranth's processes, but it would give all
those of one signal the same line.
"""

from dataclasses import dataclass
from typing import Any

from amaranth import ClockDomain, ClockSignal, Const, Instance, Module, ResetSignal
from amaranth.back import rtlil  # pyright: ignore[reportAttributeAccessIssue]
from amaranth.hdl import Fragment, _ast, _ir, _nir

from rtl.common._checks import Check, Kind
from rtl.common.replicate import mark_used
from rtl.export import memories
from rtl.export._netlist import reference
from rtl.export.ports import Port, standard_ports
from rtl.export.verilog import _pin

ASSERTION_MODULE = "mutant_assertion"
"""It is in assertion.v."""

_ALWAYS = _nir.Net.from_const(1)
_HIGH, _LOW = "1'1", "1'0"


@dataclass(frozen=True)
class Netlist:
    top: str
    rtlil: str
    ports: list[str]
    assertions: list[str]
    """The text of each, by the number that it reports when it fails."""


def lower(design: Any, top: str) -> Netlist:
    platform = _Platform()
    mark_used(design)
    m = design.elaborate(platform)
    domain: Any = ClockDomain("sync")
    m.domains.sync = domain
    ports = [Port("clk", True, domain.clk), Port("rst", True, domain.rst), *standard_ports(design)]
    directions = {True: _ir.PortDirection.Input, False: _ir.PortDirection.Output}
    pins: Any = {port.name: (_pin(m, port), directions[port.is_input]) for port in ports}
    fragment = Fragment.get(m, platform)
    memories.trim_initial_zeros(fragment)

    netlist = _ir.build_netlist(fragment, ports=pins, name=top)
    empty, output = rtlil.EmptyModuleChecker(netlist), rtlil.Design()
    for index, module in enumerate(netlist.modules):
        if not empty.is_empty(index):
            builder = output.module(".".join(module.name))
            _Emitter(builder, netlist, module, _ast.SignalDict(), empty_checker=empty).emit()
    return Netlist(top, memories.correct_word_counts(str(output)), list(pins), platform.assertions)


class _Platform:
    """A `CheckingPlatform`."""

    def __init__(self) -> None:
        self.assertions: list[str] = []

    def add_check(self, m: Module, check: Check) -> None:
        if check.kind is not Kind.COVER:
            m.submodules += Instance(
                ASSERTION_MODULE,
                i_clk=ClockSignal(),
                i_rst=ResetSignal(),
                i_number=Const(len(self.assertions), 32),
                i_condition=check.condition,
            )
            self.assertions.append(f"{check.text} ({reference(check.source)})")


class _Emitter(rtlil.ModuleEmitter):
    """The cells that it adds have the attribute `role`, or else have no line and are left alone."""

    def emit(self) -> None:
        self._arms: dict[Any, str] = {_ALWAYS: _HIGH}
        super().emit()

    def emit_assignment_list(self, cell_idx: int, cell: Any) -> None:
        bits = [self.sigspec(net) for net in cell.default]
        for assignment in cell.assignments:
            if not (width := len(assignment.value)):
                continue
            span = slice(assignment.start, assignment.start + width)
            result = self.builder.wire(width).name
            ports = {
                "A": _joined(bits[span]),
                "B": self.sigspec(assignment.value),
                "S": self._is_taken(assignment.cond),
                "Y": result,
            }
            role = "reset" if self._is_reset(assignment.cond) else "assignment"
            self._cell("$mux", ports, {"WIDTH": width}, role, assignment.src_loc)
            bits[span] = [f"{result} [{bit}]" for bit in range(width)]
        self.builder.connect(self.cell_wires[cell_idx].name, _joined(bits))

    def _is_reset(self, arm: Any) -> bool:
        """Amaranth gives the test of a reset the line that made the domain, which is above."""
        return arm != _ALWAYS and self.netlist.cells[arm.cell].src_loc[0] == __file__

    def _is_taken(self, arm: Any) -> str:
        """An arm is one output of a cell that chooses the first of some tests to hold."""
        if arm not in self._arms:
            choice: Any = self.netlist.cells[arm.cell]
            undecided = self._is_taken(choice.en)
            for bit, test in enumerate(choice.inputs):
                holds = _HIGH if test == _ALWAYS else self._matches(self.netlist.cells[test.cell])
                self._arms[_nir.Net.from_cell(arm.cell, bit)] = self._gate("$and", undecided, holds)
                undecided = self._gate("$and", undecided, self._gate("$xor", holds, _HIGH))
        return self._arms[arm]

    def _matches(self, test: Any) -> str:
        any_matches = _LOW
        for pattern in test.patterns:
            wanted = pattern.replace("-", "")
            nets = [net for net, bit in zip(test.value, pattern[::-1], strict=True) if bit != "-"]
            if not nets:
                return _HIGH
            matches = self.builder.wire(1).name
            ports = {"A": self.sigspec(nets), "B": f"{len(nets)}'{wanted}", "Y": matches}
            self._cell("$eq", ports, _binary(len(nets)), "branch", test.src_loc)
            any_matches = self._gate("$or", any_matches, matches)
        return any_matches

    def _gate(self, kind: str, a: str, b: str) -> str:
        result = self.builder.wire(1).name
        self.builder.cell(kind, ports={"A": a, "B": b, "Y": result}, parameters=_binary(1))
        return result

    def _cell(self, kind: str, ports: Any, parameters: Any, role: str, source: Any) -> None:
        self.builder.cell(
            kind, ports=ports, parameters=parameters, attrs={"role": role}, src_loc=source
        )


def _joined(bits: list[str]) -> str:
    return f"{{ {' '.join(reversed(bits))} }}"


def _binary(width: int) -> dict[str, int]:
    return {"A_SIGNED": 0, "B_SIGNED": 0, "A_WIDTH": width, "B_WIDTH": width, "Y_WIDTH": 1}
