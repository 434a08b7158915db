"""Turns Yosys's netlist into a `Logic`, working back from the outputs.

So what no output depends on is left out, as synthesis would leave it: gates, registers and the
columns of RAMs. Whatever cannot be timed is refused: a loop, a latch, a second clock, a wire that
nothing drives, or a cell of an unknown kind.
"""

import re
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from sim.make._timing.assumptions import RAM_COLUMNS, handover_ps
from sim.make._timing.logic import FALSE, TRUE, End, Kind, Logic
from sim.make._timing.synthesis import REGISTER_MARK
from sim.tools.process import ToolError

Bit = int | str
"""A net's number, or a constant."""
Json = dict[str, Any]

_WIDE_BITS = 16
_UNDER_WAY = -1
_SERIAL_NUMBER = re.compile(r"\$\d+")


def extract(module: Json, without: Sequence[str]) -> Logic:
    return _Extraction(module, without).logic


def _parameter(cell: Json, name: str) -> int:
    return int(cell["parameters"].get(name, "0"), 2)


def _bit_name(name: str, index: int, width: int) -> str:
    return f"{name}[{index}]" if width > 1 else name


class _Extraction:
    def __init__(self, module: Json, without: Sequence[str]) -> None:
        self.logic = Logic()
        self._literals: dict[Bit, int] = {"0": FALSE, "1": TRUE, "x": FALSE}
        self._drivers: dict[Bit, tuple[Json, int]] = {}
        self._inputs: dict[Bit, tuple[str, int]] = {}
        self._outputs: list[tuple[str, Bit, int]] = []
        self._waiting: deque[tuple[Kind, str, Bit, int, int]] = deque()
        self._columns = Counter[tuple[str, int]]()
        self._ram_pins: set[object] = set()
        self._clock = module["ports"]["clk"]["bits"]
        self._read_names(module["netnames"])

        for port, about in module["ports"].items():
            self._add_port(port, about["bits"], enters=about["direction"] == "input")
        for instance, cell in module["cells"].items():
            for port, bits in cell["connections"].items():
                drives = cell["port_directions"][port] == "output"
                if cell["type"] in without:
                    self._add_port(f"{instance}.{port}", bits, enters=drives)
                elif drives:
                    self._drivers |= {bit: (cell, index) for index, bit in enumerate(bits)}
            if not cell["type"].startswith("$") and cell["type"] not in without:
                raise ToolError(f"{instance} is a black box, of the module {cell['type']}")
        self._trace()

    def _read_names(self, wires: Json) -> None:
        """Of a net's names, the narrowest wire's says most, as it is a field and not a record."""
        self._names: dict[Bit, str] = {}
        self._register_names: dict[Bit, str] = {}
        named = [
            (_SERIAL_NUMBER.sub("", name), wire)
            for name, wire in wires.items()
            if not wire["hide_name"] and not re.search(r"(^|\.)\\?\$", name)
        ]
        named.sort(key=lambda each: (len(each[1]["bits"]), -each[0].count("."), each[0]))
        for name, wire in reversed(named):
            bits = wire["bits"]
            names = {bit: _bit_name(name, index, len(bits)) for index, bit in enumerate(bits)}
            self._names |= names
            if REGISTER_MARK in wire["attributes"]:
                self._register_names |= names

    def _add_port(self, port: str, bits: list[Bit], *, enters: bool) -> None:
        handover = handover_ps(port)
        for index, bit in enumerate(bits):
            name = _bit_name(_SERIAL_NUMBER.sub("", port), index, len(bits))
            if enters:
                self._inputs[bit] = name, handover
                self._names[bit] = name
            else:
                self._outputs.append((name, bit, handover))

    def _trace(self) -> None:
        # A wire from one port to another takes no time here, and the blocks at its ends time it.
        for name, bit, handover in sorted(self._outputs, key=lambda output: output[0]):
            if bit not in self._inputs:
                self._waiting.append((Kind.PORT, name, bit, handover, 0))
            elif self._inputs[bit][1] > handover:
                raise ToolError(f"{name} is due before {self._inputs[bit][0]}, which drives it")
        while self._waiting:
            kind, name, bit, handover, start = self._waiting.popleft()
            literal = self._literal(bit)
            if literal > TRUE or kind == Kind.REGISTER:
                self.logic.ends.append(End(kind, name, literal, handover, start))
        for bit, literal in self._literals.items():
            if literal > TRUE and bit in self._names:
                self.logic.names.setdefault(literal >> 1, self._names[bit])

    def _literal(self, bit: Bit) -> int:
        literal = self._literals.get(bit)
        if literal is None:
            self._literals[bit] = _UNDER_WAY
            literal = self._literals[bit] = self._work_out(bit)
        elif literal == _UNDER_WAY:
            raise ToolError(f"a combinational loop runs through {self._name(bit)}")
        return literal

    def _name(self, bit: Bit) -> str:
        return self._register_names.get(bit) or self._names.get(bit, "an unnamed signal")

    def _work_out(self, bit: Bit) -> int:
        logic = self.logic
        if bit in self._inputs:
            return logic.start(Kind.PORT, *self._inputs[bit])
        if bit not in self._drivers:
            if bit in self._names:
                raise ToolError(f"nothing drives {self._name(bit)}")
            return FALSE  # Yosys's own wire, for a word past the end of a memory
        cell, index = self._drivers[bit]
        pins = cell["connections"]
        match cell["type"]:
            case "$not" | "$_NOT_":
                return self._operand(cell, "A", index) ^ 1
            case "$and" | "$_AND_":
                return logic.both(self._operand(cell, "A", index), self._operand(cell, "B", index))
            case "$or" | "$_OR_":
                a, b = self._operand(cell, "A", index), self._operand(cell, "B", index)
                return logic.either(a, b)
            case "$xor" | "$_XOR_" | "$_XNOR_":
                a, b = self._operand(cell, "A", index), self._operand(cell, "B", index)
                return logic.choose(a, b ^ 1, b) ^ (cell["type"] == "$_XNOR_")
            case "$mux" | "$_MUX_" | "$pmux":
                return self._multiplexer(pins, index)
            case "$dff":
                self._require_clock(pins["CLK"], _parameter(cell, "CLK_POLARITY"), bit)
                inverted = logic.start(Kind.REGISTER, name := self._name(bit))
                self._waiting.append((Kind.REGISTER, name, pins["D"][index], 0, inverted >> 1))
                return inverted ^ 1
            case "$mem_v2":
                return self._ram_output(cell, *divmod(index, _parameter(cell, "WIDTH")), bit)
            case kind:
                raise ToolError(f"{self._name(bit)} comes from a {kind}, which cannot be timed")

    def _operand(self, cell: Json, port: str, index: int) -> int:
        bits = cell["connections"][port]
        if index < len(bits):
            return self._literal(bits[index])
        return self._literal(bits[-1]) if _parameter(cell, f"{port}_SIGNED") else FALSE

    def _multiplexer(self, pins: Json, index: int) -> int:
        """Gives A, unless a bit of S chooses its word of B. No two of them do."""
        logic, width = self.logic, len(pins["Y"])

        def steer(select: int) -> int:
            return logic.cut(select) if width >= _WIDE_BITS else select

        selects = [self._literal(bit) for bit in pins["S"]]
        words = [self._literal(bit) for bit in (pins["A"][index], *pins["B"][index::width])]
        if len(selects) == 1:
            return logic.choose(steer(selects[0]), words[1], words[0])
        choices = zip([logic.any_of(selects) ^ 1, *selects], words, strict=True)
        return logic.any_of([logic.both(steer(select), word) for select, word in choices])

    def _require_clock(self, clocks: list[Bit], rising: int, bit: Bit) -> None:
        if set(clocks) != set(self._clock) or rising.bit_count() != len(clocks):
            raise ToolError(f"{self._name(bit)} is not clocked by the rising edge of clk")

    def _ram_output(self, cell: Json, reader: int, column: int, bit: Bit) -> int:
        """Each read port has a copy of the columns that it uses, and all copies are written."""
        pins = cell["connections"]
        name = _SERIAL_NUMBER.sub("", cell["parameters"]["MEMID"].lstrip("\\"))
        self._require_clock(pins["RD_CLK"], _parameter(cell, "RD_CLK_POLARITY"), bit)
        self._require_clock(pins["WR_CLK"], _parameter(cell, "WR_CLK_POLARITY"), bit)
        resets = {*pins["RD_SRST"], *pins["RD_ARST"]} - {"0"}
        if resets or _parameter(cell, "RD_TRANSPARENCY_MASK") or len(pins["WR_CLK"]) > 1:
            raise ToolError(f"{name} has a bypass, a reset or two write ports, as no RAM here has")

        copy = cell["parameters"]["MEMID"], reader
        macro = self._columns[copy] // RAM_COLUMNS
        self._columns[copy] += 1
        self.logic.ram_bits += _parameter(cell, "SIZE")
        address_bits = _parameter(cell, "ABITS")
        address = pins["RD_ADDR"][reader * address_bits :][:address_bits]
        read = f"{name}:read{reader if len(pins['RD_CLK']) > 1 else ''}"
        for pin, source in (
            *((f"{read}_address[{index}]", each) for index, each in enumerate(address)),
            *((f"{name}:write_address[{i}]", each) for i, each in enumerate(pins["WR_ADDR"])),
            (f"{read}_enable", pins["RD_EN"][reader]),
            (f"{name}:write_enable", pins["WR_EN"][column]),
            (f"{name}:write_data[{column}]", pins["WR_DATA"][column]),
        ):
            if (copy, macro, pin, source) not in self._ram_pins:
                self._ram_pins.add((copy, macro, pin, source))
                self._waiting.append((Kind.RAM, pin, source, 0, 0))
        return self.logic.start(Kind.RAM, f"{read}_data[{column}]")
