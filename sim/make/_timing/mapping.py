"""Has Yosys's ABC restructure a block's logic for speed, and choose its gates."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sim.make._timing.assumptions import PERIOD_PS
from sim.make._timing.liberty import INVERTER, MAX_INPUTS, Cell, Library
from sim.make._timing.logic import Logic
from sim.make._timing.netlist import Catalogue, Netlist
from sim.tools.cache import cached
from sim.tools.process import ToolError, run_logged
from sim.tools.yosys import yosys_programs

_BALANCE = "if -g -K 4 -C 4 -F 1 -A 1; strash"
"""Rewrites each four-input function on a late path as a tree that favours its latest input."""
# The old BLIF reader and the old commands are those that heed the times of inputs and outputs.
_SCRIPT = (
    f"read_genlib cells.genlib; read_blif -n logic.blif; strash; {_BALANCE}; {_BALANCE}; "
    "&get -n; &nf -C 8; &put; write_blif gates.blif"
)

_LEVEL_PS = 11
"""About what each level of two-input ANDs takes, once they are merged into gates."""
_USUAL_FANOUT, _USUAL_INPUT_FF, _USUAL_PS_PER_FF = 2, 0.6, 5
_PS_PER_UM2 = 20
"""What a larger size must save to be the one that ABC is shown."""
_FANOUT_PS = 12
"""What a tree of inverters takes for each factor of e."""
_EASY_PS = 200
"""Logic is made as fast as it can be, unless it has this much of the cycle to spare."""


def map_to_gates(logic: Logic, library: Library) -> tuple[Netlist, NDArray[np.bool_]]:
    """A netlist with no inverter or buffer, and which inputs of its cells need inverting."""
    catalogue = Catalogue(library, logic)
    cuts = [node for node, inputs in enumerate(logic.nodes) if len(inputs) == 1]
    inputs = [*(start.node for start in logic.starts[1:]), *cuts]
    required = _required_ps(logic, catalogue, cuts)
    problem = "\n".join(_blif(logic, inputs, _arrivals_ps(logic, catalogue), required))
    gates, program = _genlib(library), yosys_programs() / "yosys-abc"

    def run(folder: Path) -> None:
        (folder / "logic.blif").write_text(problem)
        (folder / "cells.genlib").write_text(gates)
        run_logged([program, "-s", "-c", _SCRIPT], log=folder / "abc.log")
        if not (folder / "gates.blif").exists():  # ABC exits with success whatever happens
            raise ToolError(f"ABC failed; its whole output is in {folder / 'abc.log'}")

    folder = cached("mapping", [problem, gates, _SCRIPT, str(program)], run)
    return _read_gates((folder / "gates.blif").read_text(), logic, catalogue, cuts, list(required))


def _usual_delays_ps(cell: Cell) -> list[float]:
    """From each input, with a usual load, and with what an unusual input costs the gate before."""
    driving = _USUAL_FANOUT * _USUAL_INPUT_FF * cell.ps_per_ff
    return [
        unloaded + driving + _USUAL_FANOUT * _USUAL_PS_PER_FF * (load - _USUAL_INPUT_FF)
        for unloaded, load in zip(cell.unloaded_ps, cell.input_ff, strict=True)
    ]


def _genlib(library: Library) -> str:
    """One size of each gate, in the format of ABC's that has no loads."""
    lines = ["GATE zero 0 Y=CONST0;", "GATE one 0 Y=CONST1;"]
    for sizes in library.sizes():
        if sizes[0].products:
            cell = min(sizes, key=lambda c: max(_usual_delays_ps(c)) + _PS_PER_UM2 * c.area)
            function = "+".join(
                "*".join("!" * inverted + cell.inputs[index] for index, inverted in product)
                for product in cell.products
            )
            lines.append(f"GATE {cell.name} {100 * cell.area:.2f} Y={function};")
            for pin, delay in zip(cell.inputs, _usual_delays_ps(cell), strict=True):
                lines.append(f"  PIN {pin} UNKNOWN 1 999 {delay:.1f} 0 {delay:.1f} 0")
    return "\n".join([*lines, ""])


def _arrivals_ps(logic: Logic, catalogue: Catalogue) -> list[float]:
    """A guess for each node, from the graph as it stands."""
    fanouts = Counter(literal >> 1 for inputs in logic.nodes for literal in inputs)
    arrivals = [0.0] * len(logic.nodes)
    for start in logic.starts:
        arrivals[start.node] = catalogue.cells[catalogue.number_of(start)].unloaded_ps[0]
    for node, inputs in enumerate(logic.nodes):
        if len(inputs) == 2:
            arrivals[node] = max(arrivals[inputs[0] >> 1], arrivals[inputs[1] >> 1]) + _LEVEL_PS
        else:
            arrivals[node] += arrivals[inputs[0] >> 1] if inputs else 0
            arrivals[node] += _FANOUT_PS * math.log(max(fanouts[node], 1))
    return arrivals


def _required_ps(logic: Logic, catalogue: Catalogue, cuts: list[int]) -> dict[int, float]:
    """For each literal that ABC is to give. A time that is too early means as soon as it can."""
    required = dict.fromkeys((logic.nodes[cut][0] for cut in cuts), 1.0)
    for end in logic.ends:
        taken = catalogue.cells[catalogue.number_of(end)].unloaded_ps[0]
        latest = max(PERIOD_PS - _EASY_PS - taken, 1.0)
        required[end.literal] = min(required.get(end.literal, latest), latest)
    return required


def _blif(
    logic: Logic, inputs: list[int], arrivals: list[float], required: dict[int, float]
) -> Iterator[str]:
    """Node 7 is the net `n7`, and the output that gives literal 15 is `o15`."""
    yield ".model logic"
    yield f".inputs {' '.join(f'n{node}' for node in inputs)}"
    yield f".outputs {' '.join(f'o{literal}' for literal in required)}"
    yield f".and_gate_delay {_LEVEL_PS}"
    for node in inputs:
        yield f".input_arrival n{node} {arrivals[node]:.0f} {arrivals[node]:.0f}"
    for literal, time in required.items():
        yield f".output_required o{literal} {time:.0f} {time:.0f}"
    yield ".names n0"
    for node, fanins in enumerate(logic.nodes):
        if len(fanins) == 2:
            a, b = fanins
            yield f".names n{a >> 1} n{b >> 1} n{node}\n{~a & 1}{~b & 1} 1"
    for literal in required:
        yield f".names n{literal >> 1} o{literal}\n{~literal & 1} 1"
    yield ".end\n"


def _read_gates(
    blif: str, logic: Logic, catalogue: Catalogue, cuts: list[int], outputs: list[int]
) -> tuple[Netlist, NDArray[np.bool_]]:
    lines = [line.split() for line in blif.replace("\\\n", " ").splitlines() if line]
    input_names, output_names = (
        next((line[1:] for line in lines if line[0] == word), [])
        for word in (".inputs", ".outputs")
    )
    name_of = dict(zip(outputs, output_names, strict=True))
    clock = catalogue.numbers[INVERTER]  # any cell would do for row 0
    cells = [clock, *map(catalogue.number_of, [*logic.starts, *logic.ends])]
    feeds: list[list[str]] = [[]] * (1 + len(logic.starts))
    feeds += [[name_of[end.literal]] for end in logic.ends]

    # Each net is driven by a row, or is another net, perhaps inverted.
    start_names = ["constant", *input_names[: len(logic.starts) - 1]]
    rows = {name: row for row, name in enumerate(start_names, start=1)}
    cut_sources = ((name_of[logic.nodes[cut][0]], False) for cut in cuts)
    copies = dict(zip(input_names[len(logic.starts) - 1 :], cut_sources, strict=True))
    for word, kind, *pins in (line for line in lines if line[0] in (".gate", ".barbuf")):
        if word == ".barbuf":
            copies[pins[0]] = kind, False
            continue
        nets = dict(pin.split("=") for pin in pins)
        if len(nets) == 1:
            copies[nets["Y"]] = "constant", kind == "one"
        elif len(nets) == 2:
            copies[nets["Y"]] = nets["A"], kind.startswith("INV")
        else:
            rows[nets["Y"]] = len(cells)
            cells.append(catalogue.numbers[kind])
            feeds.append([nets[pin] for pin in catalogue.cells[cells[-1]].inputs])

    def literal(net: str) -> int:
        return 2 * rows[net] if net in rows else literal(copies[net][0]) ^ copies[net][1]

    literals = np.array([[*map(literal, nets), *[0] * (MAX_INPUTS - len(nets))] for nets in feeds])
    return Netlist(logic, catalogue, np.array(cells), literals >> 1), (literals & 1).astype(bool)
