"""Simulates the logic and its gates on the same random inputs, which must give the same outputs.

That guards the mapping and the trees. It also finds the gates that compute signals of the RTL.
"""

import random
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from sim.make._timing.netlist import Netlist
from sim.tools.process import ToolError

T = TypeVar("T")

_CASES = 512
"""Of each of three kinds: even odds, mostly ones, and mostly zeros."""
_ONES = (1 << 3 * _CASES) - 1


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

    names = _unique(
        (nodes[node], logic.names.get(node, ""))
        for node, inputs in enumerate(logic.nodes)
        if len(inputs) != 1
    )
    inverters = set(netlist.catalogue.inverters.tolist())
    owners = _unique((rows[row], row) for row in gates if kinds[row] not in inverters)
    named = {row: names.get(values, "") for values, row in owners.items()}
    starts = zip(logic.starts, netlist.starts, strict=True)
    return named | {row: logic.names.get(start.node, "") for start, row in starts}


def _unique(things: Iterable[tuple[int, T]]) -> dict[int, T]:
    """By their values, without regard to inversion. Those that the cases confuse are left out."""
    pairs = [(values ^ _ONES if values & 1 else values, thing) for values, thing in things]
    counts = Counter(values for values, _ in pairs)
    return {values: thing for values, thing in pairs if counts[values] == 1}
