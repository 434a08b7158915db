"""Puts a block's timing into words, with the names that its signals have in the RTL."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sim.make._timing.assumptions import PERIOD_PS
from sim.make._timing.liberty import PORT_DRIVER
from sim.make._timing.logic import End, Kind, Logic, Start
from sim.make._timing.netlist import Netlist
from sim.make._timing.sta import Analysis, Route

_NEAR_MISS_PS = 20
"""A path with less slack than this is shown in full, as the next mapping may make it late."""


@dataclass(frozen=True)
class Result:
    slack_ps: float
    area_um2: float
    """Of gates and flip-flops."""
    flip_flops: int
    ram_bits: int
    late_ends: int
    critical_path: str
    report: str

    @property
    def gigahertz(self) -> float:
        return 1000 / (PERIOD_PS - self.slack_ps)


def _folded(point: Start | End) -> str:
    """Without the number of its bit, or of its word in a memory."""
    return re.sub(r"\[\d+\]", "", _title(point))


def _title(point: Start | End) -> str:
    return point.name if point.kind == Kind.REGISTER else f"{point.kind.value} {point.name}"


def groups_of_ends(logic: Logic) -> list[int]:
    """The same number for all the bits of one register or port."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(_folded(end), len(numbers)) for end in logic.ends]


def summarize(netlist: Netlist, analysis: Analysis, names: dict[int, str]) -> Result:
    logic, catalogue = netlist.logic, netlist.catalogue
    kinds = Counter(end.kind for end in logic.ends)
    port_drivers = kinds[Kind.PORT] * catalogue.area[catalogue.numbers[PORT_DRIVER]]
    writer = _Writer(netlist, analysis, names)
    return Result(
        slack_ps=min(analysis.slacks_ps.values()),
        area_um2=float(catalogue.area[netlist.cells[1:]].sum() + port_drivers),
        flip_flops=kinds[Kind.REGISTER],
        ram_bits=logic.ram_bits,
        late_ends=writer.late_bits.total(),
        critical_path="\n".join(writer.path(analysis.routes[0])),
        report="\n".join([*writer.report(), ""]),
    )


class _Writer:
    def __init__(self, netlist: Netlist, analysis: Analysis, names: dict[int, str]) -> None:
        self._netlist, self._analysis, self._names = netlist, analysis, names
        points: list[Start | End] = [*netlist.logic.starts, *netlist.logic.ends]
        self._points = dict(enumerate(points, start=netlist.starts.start))
        self._inverters = set(netlist.catalogue.inverters.tolist())
        self.late_bits = Counter(
            _folded(self._points[row]) for row, slack in analysis.slacks_ps.items() if slack < 0
        )
        self._loads = self._loads_of_trees()

    def _loads_of_trees(self) -> np.ndarray:
        """How many cells each row drives, directly or through inverters."""
        netlist = self._netlist
        roots = np.arange(len(netlist.cells))
        is_inverter = np.isin(netlist.cells, netlist.catalogue.inverters)
        for rows in netlist.levels:
            rows = rows[is_inverter[rows]]
            roots[rows] = roots[netlist.sources[rows, 0]]
        return np.bincount(roots[netlist.sources[~is_inverter]].ravel(), minlength=len(roots))

    def report(self) -> Iterator[str]:
        routes = self._analysis.routes
        shown = [routes[0], *(route for route in routes[1:] if route.slack_ps < _NEAR_MISS_PS)]
        yield f"Times are in picoseconds, and the period is {PERIOD_PS:.0f}."
        yield "\nEnds that are late or nearly so: slack, late bits, end <- start"
        for route in shown:
            end, start = self._points[route.end], self._points[next(iter(route.arrivals_ps))]
            late = self.late_bits[_folded(end)]
            yield f"{route.slack_ps:6.0f} {late:5}  {_folded(end)} <- {_folded(start)}"

        yield "\nStarts of late paths: slack, start"
        starts: dict[str, float] = {}
        for row, slack in sorted(self._analysis.late_starts_ps.items(), key=lambda each: each[1]):
            starts.setdefault(_folded(self._points[row]), slack)
        yield from (f"{slack:6.0f}  {name}" for name, slack in starts.items())

        yield "\nThe latest path to each of those ends: arrival, gate, its loads, signal"
        for route in shown:
            yield ""
            yield from self.path(route)

        yield "\nAll other ends: slack, end"
        for route in routes[len(shown) :]:
            yield f"{route.slack_ps:6.0f}  {_folded(self._points[route.end])}"

    def path(self, route: Route) -> Iterator[str]:
        """A line for each gate. Its time is that at which the last of its inverters switches."""
        netlist = self._netlist
        steps: dict[int, float] = {}
        gate = 0
        for row, arrival in route.arrivals_ps.items():
            if row not in netlist.ends:
                gate = gate if netlist.cells[row] in self._inverters else row
                steps[gate] = arrival
        start = self._points[next(iter(steps))]
        yield f"{_title(self._points[route.end])} <- {_title(start)}: slack {route.slack_ps:.0f} ps"
        for row, arrival in steps.items():
            cell = netlist.catalogue.cells[netlist.cells[row]].name.split("_")[0]
            kind = start.kind.value if row in netlist.starts else cell
            name = self._names.get(row, "")
            yield f"{arrival:6.0f}  {kind:<12}{self._loads[row]:5}  {name}".rstrip()
