"""Draws mutants: lines of Amaranth at random, and then one fault in each.

Every line that makes logic is as likely as any other, so wide data paths, whose faults are the
easiest to catch, do not crowd out control. The draw hashes names that hold no line number, where
`mutate -list` would count positions. So an edit changes only the mutants of the lines that it
touches, and what has been written about the others stays true of them.
"""

import json
import linecache
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rtl.common._checks import SUBMODULE
from sim.make._mutants.blocks import Build
from sim.make._mutants.netlist import Netlist
from sim.make._mutants.yosys import run_on_netlist
from sim.tools.cache import digest

Bit = int | str
"""As Yosys's JSON has it: the number of a net, or a constant."""

_MODES = {
    "inv": "inverted",
    "const0": "stuck at 0",
    "const1": "stuck at 1",
    "cnot0": "inverted while bit {} is 0",
    "cnot1": "inverted while bit {} is 1",
}
_OPERATOR_PORTS = {"A": "first operand", "B": "second operand", "S": "select", "Y": "result"}
_MEMORY_PORTS = {"ADDR": "address", "DATA": "data", "EN": "enable"}
_PORTS = {
    "assignment": {"B": "value", "S": "condition"},
    "reset": {"B": "value", "S": "condition"},
    "branch": {"A": "tested value", "B": "pattern", "Y": "outcome"},
    "register": {"Q": "output"},
    "RAM read": _MEMORY_PORTS,
    "RAM write": _MEMORY_PORTS,
}
"""The ports that may be mutated, by the kind of cell. Any other kind is an operator."""
_KINDS = {"$dff": "register", "$memrd_v2": "RAM read", "$memwr_v2": "RAM write"}


@dataclass(frozen=True)
class Line:
    root: Path
    file: Path
    """From `root`."""
    number: int

    @property
    def text(self) -> str:
        return self._text_at(self.number)

    @property
    def name(self) -> str:
        """It stays the same when lines are added around this one."""
        twins_above = sum(self._text_at(above) == self.text for above in range(1, self.number))
        return f"{self.file} {self.text} {twins_above}"

    def _text_at(self, number: int) -> str:
        return linecache.getline(str(self.root / self.file), number).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass(frozen=True)
class Site:
    """A cell that may be mutated."""

    name: str
    """The same in every build that has this logic."""
    line: Line
    unit: str
    kind: str
    ports: Mapping[str, Sequence[Bit]]
    module: "_Module"
    cell: str


@dataclass(frozen=True)
class Mutant:
    site: Site
    port: str
    bit: int
    mode: str
    control_bit: int | None

    @property
    def key(self) -> str:
        identity = self.site.name, self.port, self.bit, self.mode, self.control_bit
        return digest(map(str, identity))[:8]

    @property
    def signal(self) -> str:
        """The nearest named signal that the faulty cell drives."""
        site = self.site
        return ".".join(filter(None, (site.unit, site.module.signal_after(site.cell))))

    @property
    def fault(self) -> str:
        site, bits = self.site, self.site.ports[self.port]
        what = f"{site.kind}: {_PORTS.get(site.kind, _OPERATOR_PORTS)[self.port]}"
        if len(bits) > 1:
            what += f" bit {self.bit}"
        if name := site.module.name_of_bit(bits[self.bit]):
            what += f" ({name})"
        return f"{what} {_MODES[self.mode].format(self.control_bit)}"

    def options(self, sites: Mapping[str, Site]) -> str | None:
        """For `mutate`, in the build that has these `sites`. None if it lacks this logic."""
        site = sites.get(self.site.name)
        if site is None or len(site.ports.get(self.port, ())) != len(self.site.ports[self.port]):
            return None
        control = "" if self.control_bit is None else f" -ctrlbit {self.control_bit}"
        return (
            f"-mode {self.mode} -module {site.module.name} -cell {site.cell} "
            f"-port {self.port} -portbit {self.bit}{control}"
        )


def find_sites(netlist: Netlist, build: Build, *, sources: Path) -> dict[str, Site]:
    """The cells in the scope of `build` that files under `sources` made, but not for checks."""
    folder = run_on_netlist(netlist, "write_json netlist.json")
    scope = [netlist.top, *filter(None, build.scope.split("."))]
    sites: list[Site] = []
    for name, contents in json.loads((folder / "netlist.json").read_text())["modules"].items():
        path = _plain(name).split(".")
        if path[: len(scope)] == scope and SUBMODULE not in path:
            unit = ".".join(filter(None, (build.place, *path[len(scope) :])))
            sites += _Module(name, contents).sites(unit, sources)
    return {site.name: site for site in sites}


def draw(sites: Iterable[Site], seed: str, count: int) -> list[Mutant]:
    """A shorter draw is the start of a longer one."""

    def rank(name: str) -> str:
        return digest([seed, name])

    by_line: dict[Line, list[Site]] = defaultdict(list)
    for site in sites:
        by_line[site.line].append(site)
    lines = sorted(by_line, key=lambda line: rank(line.name))[:count]
    chosen = (min(by_line[line], key=lambda site: rank(site.name)) for line in lines)
    return [_draw_fault(site, random.Random(rank(site.name))) for site in chosen]


def _draw_fault(site: Site, rng: random.Random) -> Mutant:
    port = rng.choice(sorted(site.ports))
    bits = site.ports[port]
    bit = rng.randrange(len(bits))
    if isinstance(bits[bit], str):  # to be stuck is no fault in a constant
        return Mutant(site, port, bit, "inv", None)
    others = [at for at, net in enumerate(bits) if isinstance(net, int) and net != bits[bit]]
    mode = rng.choice([mode for mode in _MODES if others or not mode.startswith("cnot")])
    return Mutant(site, port, bit, mode, rng.choice(others) if mode.startswith("cnot") else None)


def _plain(name: str) -> str:
    """Without the number by which Amaranth tells it from a namesake, which any edit may change."""
    return re.sub(r"(?<!U)\$\d+", "", name)  # U$1 is a submodule that has no other name


class _Module:
    """One module of Yosys's JSON."""

    def __init__(self, name: str, contents: Any) -> None:
        self.name = name
        # Amaranth numbers cells in the order of the source.
        numbered = (cell for cell in contents["cells"] if re.fullmatch(r"\$\d+", cell))
        self._cells = {c: contents["cells"][c] for c in sorted(numbered, key=lambda c: int(c[1:]))}
        self._signals: list[tuple[str, list[Bit]]] = [
            (_plain(signal), net["bits"])
            for signal, net in contents["netnames"].items()
            if not signal.startswith(("$", "\\$", "port$"))
        ]

    def sites(self, unit: str, sources: Path) -> Iterator[Site]:
        alike: dict[tuple[Line, str], list[str]] = defaultdict(list)
        for name, cell in self._cells.items():
            file, _, number = cell["attributes"].get("src", "").rpartition(":")
            if Path(file).is_relative_to(sources) and cell["type"] != "$meminit_v2":
                line = Line(sources.parent, Path(file).relative_to(sources.parent), int(number))
                kind = (
                    cell["attributes"].get("role") or _KINDS.get(cell["type"]) or cell["type"][1:]
                )
                alike[line, kind].append(name)
        for (line, kind), cells in alike.items():
            prefix = f"{unit} {line.name} {kind}"
            for index, cell in enumerate(cells):
                if ports := self._ports(cell, kind):
                    name = f"{prefix} {index} of {len(cells)}"
                    yield Site(name, line, unit, kind, ports, self, cell)

    def _ports(self, cell: str, kind: str) -> dict[str, list[Bit]]:
        return {
            port: bits
            for port, bits in self._cells[cell]["connections"].items()
            if port in _PORTS.get(kind, _OPERATOR_PORTS) and bits
            if (port, bits) != ("EN", ["1"])  # a RAM may have no way to do otherwise
        }

    def name_of_bit(self, bit: Bit) -> str:
        """Its place in the narrowest signal or field that has it, if any does."""
        holders = [(name, bits) for name, bits in self._signals if bit in bits]
        if isinstance(bit, str) or not holders:
            return ""
        name, bits = min(holders, key=lambda holder: (len(holder[1]), len(holder[0])))
        return f"{name}[{bits.index(bit)}]" if len(bits) > 1 else name

    def signal_after(self, cell: str) -> str:
        reached = [cell]
        for name in reached:
            if memory := self._cells[name]["parameters"].get("MEMID"):
                return memory.removeprefix("\\")
            driven = self._bits(name, "output")
            # The signal that has most of these bits, and the fewest others.
            if fits := [
                (-len(common), len(bits), len(signal), signal)
                for signal, bits in self._signals
                if (common := driven.intersection(bits))
            ]:
                return min(fits)[-1]
            reached += [
                other
                for other in self._cells
                if other not in reached and driven & self._bits(other, "input")
            ]
        return ""

    def _bits(self, cell: str, direction: str) -> set[Bit]:
        directions = self._cells[cell].get("port_directions", {})
        connections = self._cells[cell]["connections"]
        return {
            b for port, way in directions.items() if way == direction for b in connections[port]
        }
