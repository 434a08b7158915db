"""Decides which plots a sweep has, and draws them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hccl_compiler.collective import Collective
from sim.inputs.sizes import format_size
from sim.results.plots import _plot_against, plot_bandwidth
from sim.sweep._point import AnyPoint, Point, Row
from sim.sweep._table import varied
from sim.timing import link_ceiling

MAX_PLOTS = 100

_SIZE = ("size",)
_NEVER_AN_AXIS = ("size", "engine", "dtype")
_LAST_RESORT = ("system", "algorithm")
"""A line for each says as much, if there is anything else to put on the axis."""
_LONGEST_NAME = 100

_Measured = tuple[AnyPoint, Row]


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    axis: tuple[str, ...]
    """The setting along it, or several that were varied together."""
    members: list[int]
    """The indices of its points."""

    def draw(self, path: Path, points: Sequence[AnyPoint], rows: Sequence[Row]) -> bool:
        """False if no point gave anything to draw."""
        measured = [(points[i], rows[i]) for i in self.members if not rows[i]["error"]]
        if self.axis == _SIZE:
            measured = [(point, row) for point, row in measured if row["busbw"]]
        if measured:
            (self._against_size if self.axis == _SIZE else self._against_setting)(path, measured)
        return bool(measured)

    def _against_size(self, path: Path, measured: list[_Measured]) -> None:
        lines = self._lines(measured)

        def series(column: str) -> dict[str, list[tuple[int, float]]]:
            return {
                name: [(r["bytes"], r[column]) for _, r in line] for name, line in lines.items()
            }

        ceilings = {_ceiling(point) for point, _ in measured if isinstance(point, Point)}
        shared = ceilings.pop() if len(ceilings) == 1 else None
        plot_bandwidth(path, self.title, series("busbw"), shared, series("time_us"))

    def _against_setting(self, path: Path, measured: list[_Measured]) -> None:
        series = {
            name: [(self._place(row), row[point.TIME]) for point, row in line]
            for name, line in self._lines(measured).items()
        }
        _plot_against(path, self.title, " / ".join(self.axis), series)

    def _place(self, row: Row) -> Any:
        values = [_shown(name, row[name]) for name in self.axis]
        if all(value is None for value in values):
            return None
        return values[0] if len(values) == 1 else " / ".join(map(str, values))

    def _lines(self, measured: list[_Measured]) -> dict[str, list[_Measured]]:
        """One for each combination of the settings that are not on the axis."""
        settings = [point.as_row() for point, _ in measured]
        others = [name for name in varied(settings) if name not in self.axis]
        lines: defaultdict[str, list[_Measured]] = defaultdict(list)
        for setting, member in zip(settings, measured, strict=True):
            label = _label(setting, others)
            name = label if self.axis == ("system",) else _led_by_system(setting, label)
            lines[name].append(member)
        return lines


def plan_plots(points: Sequence[AnyPoint]) -> list[Plot]:
    """Each collective against size; then each collective or workload against what was swept."""
    settings = [point.as_row() for point in points]
    of_size: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    of_subject: defaultdict[str, list[int]] = defaultdict(list)
    for index, point in enumerate(points):
        of_subject[point.subject].append(index)
        if isinstance(point, Point):
            of_size[point.subject, point.ranks].append(index)
    plots = [
        Plot(f"{kind}-{ranks}.png", f"{kind} on {ranks} ranks", _SIZE, members)
        for (kind, ranks), members in of_size.items()
    ]
    taken: set[str] = set()
    for subject, members in of_subject.items():
        own = [settings[index] for index in members]
        for axis in _axes(own):
            name = re.sub(r"[^\w.-]+", "_", f"{subject}-by-{axis[0]}")[-_LONGEST_NAME:].lstrip(".")
            name = f"{name}-{len(taken)}" if name.lower() in taken else name
            taken.add(name.lower())
            plots.append(Plot(f"{name}.png", _title(subject, own), axis, members))
    return plots


def _title(subject: str, settings: list[Row]) -> str:
    """It has the size and the ranks if all share them, as the legend then leaves them out."""
    differing, first = varied(settings), settings[0]
    has_size = first.get("size") and "size" not in differing
    size = f" of {format_size(first['size'])}" if has_size else ""
    return subject + size + ("" if "ranks" in differing else f" on {first['ranks']} ranks")


def _axes(settings: list[Row]) -> list[tuple[str, ...]]:
    """Settings that only ever change together, as the two sides of a NIC split do, share one."""
    names = [name for name in varied(settings) if name not in _NEVER_AN_AXIS]
    is_collective = "size" in settings[0]
    chosen = [name for name in names if name not in _LAST_RESORT] or (
        [] if is_collective else names
    )
    axes: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for name in chosen:
        numbers: dict[object, int] = {}
        pattern = tuple(numbers.setdefault(each.get(name), len(numbers)) for each in settings)
        axes[pattern].append(name)
    return list(map(tuple, axes.values()))


def _ceiling(point: Point) -> float:
    collective = Collective(kind=point.kind, group=point.groups[0])  # a ceiling needs no sizes
    return round(link_ceiling(point.system, collective), 6)


def _shown(name: str, value: Any) -> Any:
    return format_size(value) if name in ("size", "chunk") and isinstance(value, int) else value


def _label(setting: Row, varied_names: list[str]) -> str:
    names = [name for name in varied_names if name != "system" and name in setting]
    ends = [name.rpartition(".")[2] for name in names]
    # sram.latency_ns and hbm.latency_ns need more than their last parts to be told apart.
    shorts = ends if len(set(ends)) == len(ends) else names
    pairs = zip(shorts, names, strict=True)
    return ", ".join(f"{short} {_shown(name, setting[name])}" for short, name in pairs)


def _led_by_system(setting: Row, label: str) -> str:
    return f"{setting['system']}, {label}" if label else setting["system"]
