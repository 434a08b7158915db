"""Simulates the logic and its gates on the same random inputs, which must give the same outputs.

That guards the mapping and the trees. It also finds the gates that compute signals of the RTL.
"""

import random

from sim.make._timing.netlist import Netlist
from sim.tools.process import ToolError

_CASES = 512
"""Of each of three kinds: even odds, mostly ones, and mostly zeros."""
_ONES = (1 << 3 * _CASES) - 1
_TELLING = 12
"""Values that change in fewer cases than this look too alike to be named by them."""


def compare(netlist: Netlist) -> dict[int, str]:
    """Gives the names in the RTL of such rows as have one, taking no notice of inversion."""
    logic, cells = netlist.logic, netlist.catalogue.cells
    generator = random.Random(0)
    nodes, rows = [0] * len(logic.nodes), [0] * len(netlist.cells)
    for start, row in zip(logic.starts[1:], netlist.starts[1:], strict=True):
        a, b, c, d = (generator.getrandbits(_CASES) for _ in range(4))
        nodes[start.node] = rows[row] = a | (b | c | d) << _CASES | (a & b & c) << 2 * _CASES

    def value(literal: int) -> int:
        return nodes[literal >> 1] ^ _ONES if literal & 1 else nodes[literal >> 1]

    for node, inputs in enumerate(logic.nodes):
        if inputs:
            nodes[node] = value(inputs[0]) & value(inputs[-1])
    kinds, sources, gates = netlist.cells.tolist(), netlist.sources.tolist(), netlist.gates
    for level in netlist.levels:
        for row in level[level >= gates.start].tolist():
            rows[row] = cells[kinds[row]].evaluate([rows[each] for each in sources[row]], _ONES)
    for end, row in zip(logic.ends, netlist.ends, strict=True):
        if rows[sources[row][0]] != value(end.literal):
            raise ToolError(f"the gates give another value than the RTL for {end.name}")

    names = {_signature(nodes[node]): name for node, name in logic.names.items()}
    names.pop(0, None)
    named = ((row, names.get(_signature(rows[row]))) for row in (*netlist.starts, *gates))
    return {row: name for row, name in named if name}


def _signature(values: int) -> int:
    values = values ^ _ONES if values & 1 else values
    return values if _TELLING <= values.bit_count() <= 3 * _CASES - _TELLING else 0
