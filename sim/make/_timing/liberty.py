"""Finds ASAP7's Liberty files, and reads from them what mapping and sizing need."""

import gzip
import pickle
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np

from hccl_compiler.errors import HcclError
from sim.tools.cache import cached

MAX_INPUTS = 6
"""ABC matches no wider gate."""

_GROUPS = ("AO", "INVBUF", "OA", "SEQ", "SIMPLE")
_MAX_FILE_BYTES = 200 << 20
_SUFFIX = "_ASAP7_75t_R"
FLIP_FLOP, INVERTER, PORT_DRIVER = (name + _SUFFIX for name in ("DFFHQNx1", "INVx1", "BUFx3"))
_FLIP_FLOPS = "DFFHQNx"
_FOR_CLOCKS_AND_HOLD = ("CKINV", "HB")

_USUAL_SLEW_PS = 20
_DELAY_PER_SLEW = 0.22
"""About what a gate loses for each picosecond more that its input takes to switch."""

_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_STATEMENT = re.compile(r'(\w+)\s*(?::\s*"?([^";\n]*)"?|\(([^)]*)\)\s*(\{)?)|\}')
_NUMBER = re.compile(r"-?[\d.]+(?:e[-+]?\d+)?")

Product = tuple[tuple[int, bool], ...]
"""Inputs, by number, that are ANDed. With each is whether it is inverted."""


@dataclass(frozen=True)
class Cell:
    """Its delays are straight lines fitted to the tables. They steer the flow and judge nothing."""

    name: str
    area: float = 0
    """In square micrometres."""
    inputs: tuple[str, ...] = ()
    products: tuple[Product, ...] = ()
    """The output is the OR of these."""
    input_ff: tuple[float, ...] = ()
    unloaded_ps: tuple[float, ...] = ()
    """From each input. It and `ps_per_ff` include what the output's slew costs the next gate."""
    ps_per_ff: float = 0

    def evaluate(self, inputs: list[int], ones: int) -> int:
        """Works on many cases at once, one in each bit that `ones` has."""
        total = 0
        for product in self.products:
            term = ones
            for index, inverted in product:
                term &= inputs[index] ^ ones if inverted else inputs[index]
            total |= term
        return total


@dataclass(frozen=True)
class Library:
    files: list[Path]
    """Plain copies, in a folder whose name depends on their contents."""
    cells: dict[str, Cell]

    def sizes(self) -> list[list[Cell]]:
        """The cells in groups that can stand in for each other, each with its smallest first."""
        groups: dict[object, list[Cell]] = {}
        for cell in sorted(self.cells.values(), key=lambda cell: (cell.area, cell.ps_per_ff)):
            function = frozenset(map(frozenset, cell.products))
            groups.setdefault((cell.inputs, function), []).append(cell)
        return list(groups.values())


def load_library(folder: Path) -> Library:
    sources = _find(folder)

    def read(into: Path) -> None:
        cells: dict[str, Cell] = {}
        for group, source in sources.items():
            try:
                with (gzip.open if source.suffix == ".gz" else open)(source, "rb") as file:
                    content = file.read(_MAX_FILE_BYTES)
                found = {cell.name: cell for cell in _cells(_parse(content.decode()))}
            except (OSError, EOFError, zlib.error, ValueError, LookupError) as error:
                raise HcclError(f"cannot read {source} as a Liberty file: {error}") from error
            if not found:
                raise HcclError(f"{source} has none of ASAP7's cells")
            cells |= found
            (into / f"{group}.lib").write_bytes(content)
        for name in (FLIP_FLOP, INVERTER, PORT_DRIVER):
            if name not in cells:
                raise HcclError(f"the Liberty files in {folder} lack the cell {name}")
        (into / "cells.pickle").write_bytes(pickle.dumps(cells))

    key = [path.read_bytes() for path in (Path(__file__), *sources.values())]
    copies = cached("liberty", key, read)
    cells = pickle.loads((copies / "cells.pickle").read_bytes())
    return Library([copies / f"{group}.lib" for group in _GROUPS], cells)


def _find(folder: Path) -> dict[str, Path]:
    """Other corners and thresholds may lie beside ours. Of two releases, the later is taken."""
    if not folder.is_dir():
        raise HcclError(f"{folder} is not a folder; name the one that has ASAP7's Liberty files")
    found: dict[str, Path] = {}
    for group in _GROUPS:
        pattern = f"*_{group}_RVT_TT_nldm*.lib"
        matches = [*folder.glob(pattern), *folder.glob(f"{pattern}.gz")]
        if not (visible := [path for path in matches if not path.name.startswith(".")]):
            raise HcclError(
                f"{folder} has no file like asap7sc7p5t_{group}_RVT_TT_nldm.lib, plain or gzipped; "
                f"timing needs ASAP7's {', '.join(_GROUPS)} libraries, as docs/timing.md says"
            )
        found[group] = max(visible)
        if found[group].stat().st_size > _MAX_FILE_BYTES:
            raise HcclError(f"{found[group]} is larger than {_MAX_FILE_BYTES >> 20} MiB")
    return found


@dataclass
class _Group:
    kind: str
    name: str
    values: dict[str, str] = field(default_factory=dict[str, str])
    groups: list["_Group"] = field(default_factory=list["_Group"])

    def each(self, kind: str) -> list["_Group"]:
        return [group for group in self.groups if group.kind == kind]

    def numbers(self, name: str) -> list[float]:
        return [float(number) for number in _NUMBER.findall(self.values[name])]


def _parse(text: str) -> _Group:
    nest = [_Group("file", "")]
    for statement in _STATEMENT.finditer(_COMMENT.sub("", text)):
        name, value, arguments, opens = statement.groups()
        if opens:
            nest[-1].groups.append(group := _Group(name, arguments.strip('" ')))
            nest.append(group)
        elif name:
            nest[-1].values[name] = (value or arguments or "").strip()
        elif len(nest) > 1:
            nest.pop()
    if len(nest) > 1:
        raise ValueError(f"it ends inside a {nest[-1].kind} group")
    return nest[0]


def _cells(file: _Group) -> Iterator[Cell]:
    for cell in (cell for library in file.each("library") for cell in library.each("cell")):
        inputs, outputs = (
            [pin for pin in cell.each("pin") if pin.values["direction"] == direction]
            for direction in ("input", "output")
        )
        is_flip_flop = cell.name.startswith(_FLIP_FLOPS)
        is_gate = len(outputs) == 1 and outputs[0].name == "Y" and len(inputs) <= MAX_INPUTS
        if not (is_flip_flop or is_gate) or cell.name.startswith(_FOR_CLOCKS_AND_HOLD):
            continue
        (output,) = outputs
        names = tuple(pin.name for pin in inputs)
        lines = [_delay_line(output, name) for name in (["CLK"] if is_flip_flop else names)]
        yield Cell(
            name=cell.name,
            area=float(cell.values["area"]),
            inputs=names,
            products=() if is_flip_flop else _products(output.values["function"], names),
            input_ff=tuple(float(pin.values["capacitance"]) for pin in inputs),
            unloaded_ps=tuple(unloaded for unloaded, _ in lines),
            ps_per_ff=fmean(slope for _, slope in lines),
        )


def _products(function: str, inputs: tuple[str, ...]) -> tuple[Product, ...]:
    """ASAP7 writes each function as a sum of products."""
    return tuple(
        tuple((inputs.index(name), bool(bar)) for bar, name in re.findall(r"(!?)(\w+)", product))
        for product in function.split("+")
    )


def _delay_line(output: _Group, source: str) -> tuple[float, float]:
    """The delay with no load, and its slope: the mean of the worst rise and the worst fall."""
    arcs = [arc for arc in output.each("timing") if arc.values["related_pin"] == source]
    loads = np.zeros(2)
    edges: list[np.ndarray] = []
    for edge in ("rise", "fall"):
        costs: list[np.ndarray] = []
        for arc in arcs:
            tables = arc.each(f"cell_{edge}"), arc.each(f"{edge}_transition")
            for delay, slew in zip(*tables, strict=True):
                loads = np.array(delay.numbers("index_2"))[[0, 3]]
                cost = _row(delay) + _DELAY_PER_SLEW * (_row(slew) - _USUAL_SLEW_PS)
                costs.append(cost[[0, 3]])
        edges.append(np.max(costs, axis=0))
    light, heavy = np.mean(edges, axis=0)
    slope = (heavy - light) / (loads[1] - loads[0])
    return float(light - slope * loads[0]), float(slope)


def _row(table: _Group) -> np.ndarray:
    slews = table.numbers("index_1")
    return np.reshape(table.numbers("values"), (len(slews), -1))[slews.index(_USUAL_SLEW_PS)]
