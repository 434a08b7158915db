"""Writes a design as RTLIL that says where in `rtl/` each piece of it came from.

Amaranth gives the source of wires and operators, but not of branches, and it drops the names of an
FSM's states. It has no public way to add either, which is why its version is pinned.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from amaranth.back import rtlil
from amaranth.hdl import Fragment, _ast, _ir, _nir

_EXPORT = Path(__file__).parent  # the source of every reset, which would tell nobody anything
_PACKAGE = _EXPORT.parent
_SOURCE = re.compile(r'^( *)attribute \\src "(.*):(\d+)"\n', re.MULTILINE)
_ALWAYS = _nir.Net.from_const(1)
_EVERY_BIT_READS_ALL = ("<<", "u>>", "s>>", "+", "-")


def reference(source: tuple[str, int] | None) -> str:
    """As `rtl/nic/pool.py:12`. It is empty for other code, whose path would be this machine's."""
    path, line = source or ("", 0)
    if not path.startswith(f"{_PACKAGE}/") or path.startswith(f"{_EXPORT}/"):
        return ""
    return f"{_PACKAGE.name}{path.removeprefix(str(_PACKAGE))}:{line}"


def to_rtlil(fragment: Fragment, pins: Any, name: str, *, references: bool) -> str:
    netlist = _build_netlist(fragment.prepare(ports=pins, hierarchy=(name,)))
    for signal in netlist.signals:
        _name_states(signal)
    empty = rtlil.EmptyModuleChecker(netlist)
    design = rtlil.Design(emit_src=references)
    emitter = _BranchEmitter if references else rtlil.ModuleEmitter
    for index, module in enumerate(netlist.modules):
        if not empty.is_empty(index):
            builder = design.module(".".join(module.name), src_loc=module.src_loc)
            emitter(builder, netlist, module, _ast.SignalDict(), empty_checker=empty).emit()
    return _SOURCE.sub(_shorten, str(design))


def _build_netlist(design: Any) -> _nir.Netlist:
    """The steps of Amaranth's `build_netlist`, with a quicker search for combinational loops."""
    netlist = _nir.Netlist()
    _ir._emit_netlist(netlist, design)
    for index, cell in enumerate(netlist.cells):
        if isinstance(cell, _nir.Operator) and cell.operator in _EVERY_BIT_READS_ALL:
            _read_through_first_bit(cell, index)
    netlist.check_comb_cycles()
    netlist.resolve_all_nets()
    _ir._compute_net_flows(netlist)
    _ir._compute_ports(netlist)
    _ir._compute_ionet_dirs(netlist)
    _ir._compute_io_ports(netlist, design.ports)
    return netlist


def _read_through_first_bit(cell: Any, index: int) -> None:
    """The same loops are found, but a shift of 2,000 bits has thousands of edges, not millions."""
    inputs, first_bit = cell.comb_edges_to, [(_nir.Net.from_cell(index, 0), cell.src_loc)]
    cell.comb_edges_to = lambda bit: first_bit if bit else inputs(0)


def _shorten(attribute: re.Match[str]) -> str:
    place = reference((attribute[2], int(attribute[3])))
    return place and f'{attribute[1]}attribute \\src "{place}"\n'


def _name_states(signal: Any) -> None:
    """Gives the state of an FSM the attributes that Amaranth gives an enumeration."""
    decoder = signal.decoder
    if getattr(decoder, "__module__", "") == "amaranth.hdl._dsl":
        signal.attrs["enum_base_type"] = signal.name.removesuffix("_state")
        for value in range(1 << len(signal)):
            with suppress(KeyError):  # the states need not fill the signal
                state = decoder(value).rpartition("/")[0]
                signal.attrs[f"enum_value_{value:0{len(signal)}b}"] = state


class _Switch(rtlil.Switch):
    """Yosys keeps the attributes of a `casez`'s arms but not an `if`'s, so `arms` repeats them."""

    def __init__(self, emitter: rtlil.ModuleEmitter, choice: Any) -> None:
        cells: Any = emitter.netlist.cells
        tests = [None if net == _ALWAYS else cells[net.cell] for net in choice.inputs]
        super().__init__(emitter.sigspec(next((t.value for t in tests if t), _nir.Value())))
        self.arms = [self.case(test.patterns) if test else self.default() for test in tests]
        self._sources = [reference((t or choice).src_loc) for t in tests if not t or t.patterns]

    def emit(self, line: Any) -> None:
        if any(self._sources):
            line(f'attribute \\arms "{",".join(self._sources)}"')
        line(f"switch {self.sel}")
        for case, source in zip(self.cases, self._sources, strict=True):
            if source:
                line(f'attribute \\arm "{source}"')
            case.emit(line)
        line("end")


class _BranchEmitter(rtlil.ModuleEmitter):
    def emit_assignment_list(self, cell_idx: int, cell: Any) -> None:
        target = _nir.Value(_nir.Net.from_cell(cell_idx, bit) for bit in range(len(cell.default)))
        process = self.builder.process()
        process.assign(self.sigspec(target), self.sigspec(cell.default))
        entered: list[tuple[Any, _Switch]] = []  # the arms around the previous assignment
        for assignment in cell.assignments:
            body, path = process, []
            for arm in self._arms_around(assignment.cond):
                previous, switch = entered.pop(0) if entered else (None, None)
                if not (previous and switch and previous.cell == arm.cell and previous <= arm):
                    switch = _Switch(self, self.netlist.cells[arm.cell])
                    body.contents.append(switch)
                if previous != arm:
                    entered = []
                path.append((arm, switch))
                body = switch.arms[arm.bit]
            bits = target[assignment.start : assignment.start + len(assignment.value)]
            body.assign(self.sigspec(bits), self.sigspec(assignment.value))
            entered = path

    def _arms_around(self, condition: Any) -> list[Any]:
        """Outermost first. An arm is one output of a cell that chooses among tests."""
        if condition == _ALWAYS:
            return []
        choice: Any = self.netlist.cells[condition.cell]
        return [*self._arms_around(choice.en), condition]
