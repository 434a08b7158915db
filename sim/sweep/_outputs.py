"""The table and the plots of a sweep."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from hccl_compiler._printable import printable
from hccl_compiler.collective import Collective
from sim.results.plots import plot_bandwidth
from sim.sweep._point import Point, Row
from sim.timing import link_ceiling
from sim.tools.files import replacing

MAX_PLOTS = 100

_FORMULA_STARTS = ("=", "+", "-", "@")

Measured = tuple[Point, Row]


def write_table(path: Path, rows: list[Row]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(rows[0] if rows else [])
        writer.writerows(map(_cell, row.values()) for row in rows)


def _cell(value: object) -> object:
    """A spreadsheet would run text such as =1+1, unless an apostrophe comes first."""
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def plot_name(point: Point) -> str:
    return f"{point.kind.value}-{point.ranks}.png"


def group_for_plots(measured: Iterable[Measured]) -> dict[str, list[Measured]]:
    """The points of each plot, by its file's name: one for each collective and number of ranks."""
    groups: defaultdict[str, list[Measured]] = defaultdict(list)
    for point, row in measured:
        if row["busbw"] and not row["error"]:
            groups[plot_name(point)].append((point, row))
    return groups


def write_plot(path: Path, members: list[Measured]) -> None:
    """A line for each variant."""
    settings = [point.as_row() for point, _ in members]
    names = dict.fromkeys(name for each in settings for name in each if name != "size")
    varied = [name for name in names if len({each[name] for each in settings if name in each}) > 1]
    series: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    for setting, (_, row) in zip(settings, members, strict=True):
        series[_label(setting, varied)].append((row["bytes"], row["busbw"]))
    kind, ranks = members[0][0].kind, members[0][0].ranks
    collective = Collective(kind=kind, group=tuple(range(ranks)))  # a ceiling needs no sizes
    ceilings = {round(link_ceiling(point.system, collective), 6) for point, _ in members}
    shared = ceilings.pop() if len(ceilings) == 1 else None
    plot_bandwidth(path, f"{kind.value} on {ranks} ranks", series, shared)


def _label(setting: Row, varied: list[str]) -> str:
    names = [name for name in varied if name != "system" and name in setting]
    ends = [name.rpartition(".")[2] for name in names]
    # sram.latency_ns and hbm.latency_ns need more than their last parts to be told apart.
    shown = ends if len(set(ends)) == len(ends) else names
    parts = (f"{short} {setting[name]}" for short, name in zip(shown, names, strict=True))
    return ", ".join([setting["system"], *parts])
